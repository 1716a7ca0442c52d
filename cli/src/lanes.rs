//! `laneway lanes`: one entry for each lane.

use std::collections::HashSet;

use kube::ResourceExt;
use laneway_crds::{Epoch, Generation, LaneSet, LaneState, Provider, Side};
use serde::Serialize;

use crate::cluster::Query;
use crate::output::{self, or_dash};

pub type Args = Query;

#[derive(Clone, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Lane {
    pub namespace: String,
    pub transport: String,
    pub lane_set: String,
    pub lane: usize,
    pub epoch: Epoch,
    pub generation: Generation,
    pub state: LaneState,
    pub provider: Provider,
    pub ends: [End; 2],
    pub last_error: Option<String>,
}

#[derive(Clone, PartialEq, Serialize)]
pub struct End {
    pub member: String,
    pub role: String,
    pub rank: u32,
    pub node: String,
    /// These describe the lane's present generation, so they are absent until this end has published it.
    pub state: Option<LaneState>,
    pub device: Option<String>,
    pub port: Option<u8>,
    pub qpn: Option<u32>,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let mut shown: Option<Vec<Lane>> = None;
    args.observe(|snapshot| {
        let lanes = of(snapshot.lane_sets.iter().map(AsRef::as_ref));
        if shown.as_ref() == Some(&lanes) {
            return Ok(());
        }
        if args.output.is_some() {
            output::print(serde_json::to_string_pretty(&lanes)?)?;
        } else if shown.is_none() && lanes.is_empty() && !snapshot.transports.is_empty() {
            output::note("No lanes yet: `laneway status` says what is missing.");
        } else {
            print_changes(shown.as_deref().unwrap_or_default(), &lanes, args.all_namespaces)?;
        }
        shown = Some(lanes);
        Ok(())
    })
    .await
}

/// The lanes of some lane sets, in the order of their ends.
pub fn of<'a>(sets: impl IntoIterator<Item = &'a LaneSet>) -> Vec<Lane> {
    let mut lanes: Vec<_> = sets.into_iter().flat_map(lanes_of).collect();
    lanes.sort_by_cached_key(|lane| {
        (lane.namespace.clone(), lane.transport.clone(), lane.ends.clone().map(|end| (end.role, end.rank)))
    });
    lanes
}

fn lanes_of(set: &LaneSet) -> impl Iterator<Item = Lane> {
    let spec = &set.spec;
    spec.lanes.iter().enumerate().map(move |(index, lane)| {
        let end = |side| {
            let (end, present) = (spec.end(side), set.report(side, index));
            End {
                member: end.member.clone(),
                role: end.role.clone(),
                rank: end.rank,
                node: end.node.clone(),
                state: present.map(|status| status.state),
                device: present.and_then(|status| status.device.clone()),
                port: present.and_then(|status| status.port),
                qpn: present.and_then(|status| status.qpn),
            }
        };
        Lane {
            namespace: set.namespace().unwrap_or_default(),
            transport: spec.transport.clone(),
            lane_set: set.name_any(),
            lane: index,
            epoch: spec.epoch,
            generation: lane.generation,
            state: set.lane_state(index),
            provider: spec.provider,
            ends: Side::BOTH.map(end),
            last_error: set.last_error(index).map(str::to_owned),
        }
    })
}

const HEADER: [&str; 11] =
    ["NAMESPACE", "TRANSPORT", "A", "B", "LANE", "EPOCH", "GENERATION", "STATE", "PROVIDER", "PORTS", "LAST ERROR"];

pub fn table(lanes: &[Lane]) -> String {
    output::table(&HEADER[1..], lanes.iter().map(|lane| row(lane, None).split_off(1)))
}

/// Prints the rows that are new, changed or gone, under a header if they are the first.
fn print_changes(before: &[Lane], now: &[Lane], namespaces: bool) -> anyhow::Result<()> {
    let id = |lane: &Lane| (lane.namespace.clone(), lane.lane_set.clone(), lane.lane);
    let old_rows: HashSet<_> = before.iter().map(|lane| (id(lane), row(lane, None))).collect();
    let present: HashSet<_> = now.iter().map(id).collect();

    let gone = before.iter().filter(|lane| !present.contains(&id(lane))).map(|lane| (true, row(lane, Some("Deleted"))));
    let kept = now.iter().map(|lane| (!old_rows.contains(&(id(lane), row(lane, None))), row(lane, None)));
    let (changed, rows): (Vec<_>, Vec<_>) = gone.chain(kept).unzip();

    // Unchanged rows are laid out too, so that the columns stay where they were.
    let skip = usize::from(!namespaces);
    let table = output::table(&HEADER[skip..], rows.into_iter().map(|mut row| row.split_off(skip)));
    let wanted = [before.is_empty() && !now.is_empty()].into_iter().chain(changed);
    table.lines().zip(wanted).filter(|(_, wanted)| *wanted).try_for_each(|(line, _)| output::print(line))
}

fn row(lane: &Lane, state: Option<&str>) -> Vec<String> {
    let [a, b] = lane.ends.each_ref().map(|end| format!("{}-{}", end.role, end.rank));
    let ports = lane.ends.each_ref().map(|end| Some(format!("{}/{}", end.device.as_ref()?, end.port?)));
    vec![
        lane.namespace.clone(),
        lane.transport.clone(),
        a,
        b,
        lane.lane.to_string(),
        lane.epoch.to_string(),
        lane.generation.to_string(),
        // As wide as the widest state, for the sake of `--watch`.
        format!("{:10}", state.map_or_else(|| lane.state.to_string(), str::to_owned)),
        lane.provider.to_string(),
        or_dash(ports.iter().any(Option::is_some).then(|| ports.map(or_dash).join(","))),
        lane.last_error.clone().unwrap_or_default(),
    ]
}
