//! `laneway lanes`: one entry for each lane.

use std::collections::{HashMap, HashSet};

use kube::ResourceExt;
use laneway_crds::{Epoch, Generation, LaneSet, LaneState, Provider, Side, group_of, short_member_name};
use serde::Serialize;

use crate::output::{self, or_dash};
use crate::query::Query;
use crate::{cluster, unrecorded};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    query: Query,
    /// Only lanes with an end on this node
    #[arg(long, value_parser = cluster::name)]
    node: Option<String>,
    /// Only lanes that are not Ready
    #[arg(long)]
    not_ready: bool,
}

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

impl Lane {
    pub fn group(&self) -> Option<&str> {
        group_of(&self.ends[0].member)
    }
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
    pub gid: Option<String>,
    pub mtu: Option<u32>,
}

pub async fn run(Args { query, node, not_ready }: Args) -> anyhow::Result<()> {
    let columns = Columns { namespace: query.scope.all_namespaces, wide: query.is_wide() };
    let is_wanted = |lane: &Lane| {
        node.as_ref().is_none_or(|node| lane.ends.iter().any(|end| end.node == *node))
            && !(not_ready && lane.state == LaneState::Ready)
    };
    let mut shown: Option<Vec<Lane>> = None;
    query
        .observe(async |cluster, snapshot| {
            let all = of(unrecorded::all_lane_sets(cluster, snapshot).await?.0.iter().map(AsRef::as_ref));
            let lanes: Vec<_> = all.iter().filter(|lane| is_wanted(lane)).cloned().collect();
            if shown.as_ref() == Some(&lanes) {
                return Ok(());
            }
            if query.is_json() {
                output::print(serde_json::to_string_pretty(&lanes)?)?;
            } else if shown.is_some() || !lanes.is_empty() {
                print_changes(shown.as_deref().unwrap_or_default(), &lanes, &all, columns)?;
            } else if !all.is_empty() {
                output::note(format_args!("None of the {} lanes fits.", all.len()));
            } else if !snapshot.transports.is_empty() && snapshot.summaries.iter().all(|it| it.spec.lanes == 0) {
                output::note("No lanes yet: `laneway status` says what is missing.");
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
        (
            lane.namespace.clone(),
            lane.transport.clone(),
            lane.group().map(String::from),
            lane.ends.clone().map(|end| (end.role, end.rank)),
        )
    });
    lanes
}

fn lanes_of(set: &LaneSet) -> impl Iterator<Item = Lane> {
    let spec = &set.spec;
    spec.lanes.iter().enumerate().map(move |(index, lane)| {
        let end = |side| {
            let end = spec.end(side);
            let present = set.report(side, index);
            End {
                member: end.member.clone(),
                role: end.role.clone(),
                rank: end.rank,
                node: end.node.clone(),
                state: present.map(|status| status.state),
                device: present.and_then(|status| status.device.clone()),
                port: present.and_then(|status| status.port),
                qpn: present.and_then(|status| status.qpn),
                gid: present.and_then(|status| status.gid.clone()),
                mtu: present.and_then(|status| status.mtu),
            }
        };
        Lane {
            namespace: set.namespace().unwrap_or_default(),
            transport: spec.transport.clone(),
            lane_set: set.name_any(),
            lane: index,
            epoch: spec.epoch,
            generation: set.generation(index).unwrap_or(lane.generation),
            state: set.lane_state(index),
            provider: spec.provider,
            ends: Side::BOTH.map(end),
            last_error: set.last_error(index).map(str::to_owned),
        }
    })
}

pub fn table(lanes: &[Lane]) -> String {
    let columns = Columns::default();
    output::table(&columns.header(), lanes.iter().map(|lane| columns.row(lane, None)))
}

/// Prints the rows that are new, changed or gone, under a header if they are the first. A lane that is still among
/// `all` is shown once more when it stops fitting.
fn print_changes(before: &[Lane], now: &[Lane], all: &[Lane], columns: Columns) -> anyhow::Result<()> {
    let id = |lane: &Lane| (lane.namespace.clone(), lane.lane_set.clone(), lane.lane);
    let row = |lane| columns.row(lane, None);
    let old_rows: HashSet<_> = before.iter().map(|lane| (id(lane), row(lane))).collect();
    let present: HashSet<_> = now.iter().map(id).collect();
    let all: HashMap<_, _> = all.iter().map(|lane| (id(lane), lane)).collect();

    let last_row = |lane| all.get(&id(lane)).map_or_else(|| columns.row(lane, Some("Deleted")), |lane| row(lane));
    let gone = before.iter().filter(|lane| !present.contains(&id(lane))).map(|lane| (true, last_row(lane)));
    let kept = now.iter().map(|lane| (!old_rows.contains(&(id(lane), row(lane))), row(lane)));
    let (changed, rows): (Vec<_>, Vec<_>) = gone.chain(kept).unzip();

    // Unchanged rows are laid out too, so that the columns stay where they were.
    let table = output::coloured(&output::table(&columns.header(), rows));
    let wanted = [before.is_empty() && !now.is_empty()].into_iter().chain(changed);
    table.lines().zip(wanted).filter(|(_, wanted)| *wanted).try_for_each(|(line, _)| output::print(line))
}

#[derive(Clone, Copy, Default)]
struct Columns {
    namespace: bool,
    wide: bool,
}

impl Columns {
    fn pick<T>(self, namespace: T, usual: [T; 9], wide: [T; 5], last: T) -> Vec<T> {
        let namespace = self.namespace.then_some(namespace).into_iter();
        namespace.chain(usual).chain(wide.into_iter().filter(|_| self.wide)).chain([last]).collect()
    }

    fn header(self) -> Vec<&'static str> {
        let usual = ["TRANSPORT", "A", "B", "LANE", "EPOCH", "GENERATION", "STATE", "PROVIDER", "PORTS"];
        self.pick("NAMESPACE", usual, ["NODES", "QPNS", "GIDS", "MTUS", "LANE SET"], "LAST ERROR")
    }

    fn row(self, lane: &Lane, state: Option<&str>) -> Vec<String> {
        let [a, b] = lane.ends.each_ref().map(|end| short_member_name(&end.role, end.rank, group_of(&end.member)));
        let both = |field: fn(&End) -> Option<String>| {
            let values = lane.ends.each_ref().map(field);
            or_dash(values.iter().any(Option::is_some).then(|| values.map(or_dash).join(",")))
        };
        let usual = [
            lane.transport.clone(),
            a,
            b,
            lane.lane.to_string(),
            lane.epoch.to_string(),
            lane.generation.to_string(),
            // As wide as the widest state, for the sake of `--watch`.
            format!("{:10}", state.map_or_else(|| lane.state.to_string(), str::to_owned)),
            lane.provider.to_string(),
            both(|end| Some(format!("{}/{}", end.device.as_ref()?, end.port?))),
        ];
        let wide = [
            both(|end| Some(end.node.clone())),
            both(|end| Some(end.qpn?.to_string())),
            both(|end| end.gid.clone()),
            both(|end| Some(end.mtu?.to_string())),
            lane.lane_set.clone(),
        ];
        self.pick(lane.namespace.clone(), usual, wide, lane.last_error.clone().unwrap_or_default())
    }
}
