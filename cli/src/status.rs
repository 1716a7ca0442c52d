//! `laneway status`: each transport's epoch, conditions, members and lanes, and what is wrong.
//!
//! Lanes are counted from the lane sets and summaries themselves, so the counts hold while the operator is away.

mod cause;
mod fabric;
mod matrix;
mod pods_and_nodes;
mod waiting;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::ResourceExt;
use laneway_crds::{
    Epoch, LaneSet, LaneState, LaneSummarySpec, Phase, Provider, Transport, TransportExt, TransportStatus, condition,
    short_member_name,
};
use serde::Serialize;

use self::fabric::Trouble;
pub use self::pods_and_nodes::PodsAndNodes;
use self::pods_and_nodes::Unjoined;
use self::waiting::Waiting;
use crate::lanes;
use crate::output::{self, or_dash};
use crate::query::{Query, REFRESH, Snapshot};

pub type Args = Query;

/// The most members or lanes that the text shows of one transport.
const MAX_ROWS: usize = 32;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    namespace: String,
    name: String,
    ready: bool,
    likeliest_cause: Option<String>,
    epoch: Option<Epoch>,
    config_digest: Option<String>,
    fabric_digest: Option<String>,
    conditions: Vec<Condition>,
    #[serde(skip_serializing_if = "Option::is_none")]
    groups: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    ready_groups: Option<u32>,
    members: Vec<Member>,
    /// Those of the members' nodes.
    node_troubles: Vec<Trouble>,
    unjoined_pods: Vec<Unjoined>,
    waiting_members: Vec<Waiting>,
    providers: Vec<Provider>,
    lanes: usize,
    ready_lanes: usize,
    lane_sets: usize,
    multi_rail_lane_sets: usize,
    #[serde(skip)]
    not_ready: Vec<lanes::Lane>,
    #[serde(skip)]
    matrix: Option<String>,
}

#[derive(Serialize)]
struct Member {
    #[serde(skip_serializing_if = "Option::is_none")]
    group: Option<String>,
    role: String,
    rank: u32,
    phase: Phase,
    pod: String,
    node: String,
    incarnation: String,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let mut shown = BTreeMap::new();
    let mut shown_json = String::new();
    let mut pods_and_nodes = PodsAndNodes::default();
    let mut read_at = None::<Instant>;
    args.observe(async |cluster, snapshot| {
        if read_at.is_none_or(|time| time.elapsed() >= REFRESH) {
            pods_and_nodes = PodsAndNodes::read(cluster, snapshot).await;
            read_at = Some(Instant::now());
        }
        let all = Status::all(snapshot, &pods_and_nodes);
        if args.is_json() {
            let json = serde_json::to_string_pretty(&all)?;
            if json != shown_json {
                output::print(&json)?;
                shown_json = json;
            }
            return Ok(());
        }
        let mut now: BTreeMap<_, _> = all.iter().map(|status| (status.title(), status.text())).collect();
        if args.scope.all_namespaces && !pods_and_nodes.nodes.is_empty() {
            // It sorts before every transport.
            now.insert("nodes".into(), indented(&overview(&all, &pods_and_nodes)));
        }
        for title in shown.keys().filter(|title| !now.contains_key(*title)) {
            output::print(format_args!("{title} is deleted\n"))?;
        }
        for (title, text) in now.iter().filter(|(title, text)| shown.get(*title) != Some(*text)) {
            output::print(format_args!("{title}\n{}", output::coloured(text)))?;
        }
        shown = now;
        Ok(())
    })
    .await
}

impl Status {
    pub fn all(snapshot: &Snapshot, pods_and_nodes: &PodsAndNodes) -> Vec<Self> {
        snapshot.transports.iter().map(|transport| Self::new(transport, snapshot, pods_and_nodes)).collect()
    }

    fn new(transport: &Transport, snapshot: &Snapshot, pods_and_nodes: &PodsAndNodes) -> Self {
        let uid = transport.uid().unwrap_or_default();
        let members = snapshot.members.iter().filter(|member| member.spec.transport_uid == uid);
        let members = members.map(|member| (member.group(), member.spec.clone())).map(|(group, member)| Member {
            group: group.map(Into::into),
            role: member.role,
            rank: member.rank,
            phase: member.phase,
            pod: member.pod,
            node: member.node,
            incarnation: member.incarnation,
        });
        let mut members: Vec<_> = members.collect();
        members.sort_by(|a, b| (&a.group, &a.role, a.rank).cmp(&(&b.group, &b.role, b.rank)));

        let sets: Vec<&LaneSet> =
            snapshot.lane_sets.iter().map(AsRef::as_ref).filter(|set| set.spec.transport_uid == uid).collect();
        let all = lanes::of(sets.iter().copied());
        let recorded: Vec<_> = sets.iter().copied().filter(|set| set.spec.pair_id.is_none()).collect();
        let states = || recorded.iter().flat_map(|set| (0..set.spec.lanes.len()).map(|lane| set.lane_state(lane)));
        let mut summarized = LaneSummarySpec::default();
        let status = transport.status.clone().unwrap_or_default();
        for summary in snapshot.summaries.iter().map(|summary| &summary.spec) {
            if summary.transport_uid == uid && Some(summary.epoch) == status.epoch {
                summarized.add(summary);
            }
        }
        let providers = all.iter().map(|lane| lane.provider).chain(summarized.counts.iter().map(|it| it.provider));
        let providers = BTreeSet::from_iter(providers).into_iter().collect();
        let mut lanes = states().count() + summarized.lanes as usize;
        let mut ready_lanes =
            states().filter(|state| *state == LaneState::Ready).count() + summarized.ready_lanes as usize;
        if transport.is_summarized() {
            // A summary may be missing, or be a dead agent's.
            lanes = lanes.max(status.lanes as usize);
            ready_lanes =
                ready_lanes.min(lanes - all.iter().filter(|lane| lane.state != LaneState::Ready).count().min(lanes));
        }
        let matrix = (!transport.is_summarized() && lanes > 0).then(|| matrix::draw(&all));
        let not_ready: Vec<_> = all.into_iter().filter(|lane| lane.state != LaneState::Ready).collect();

        let unjoined_pods = pods_and_nodes.unjoined(transport, &snapshot.members);
        let TransportStatus { epoch, config_digest, fabric_digest, conditions, groups, ready_groups, .. } = status;
        let nodes: BTreeSet<_> = members.iter().map(|member| &member.node).collect();
        let fabric = transport.active_config().map(|(_, config)| config.fabric).unwrap_or_default();
        let is_felt =
            |it: &&Trouble| nodes.contains(&it.node) && (!it.is_rdma || fabric.providers.contains(&Provider::Verbs));
        let namespace = transport.namespace().unwrap_or_default();
        let name = transport.name_any();
        let waiting = pods_and_nodes.waiting.iter().filter(|it| it.namespace == namespace && it.transport == name);
        Self {
            node_troubles: pods_and_nodes.troubles.iter().filter(is_felt).cloned().collect(),
            groups,
            ready_groups,
            waiting_members: waiting.cloned().collect(),
            namespace,
            name,
            ready: transport.condition(condition::READY).is_some_and(|ready| ready.status == "True"),
            likeliest_cause: cause::likeliest(transport, &sets, &unjoined_pods, &pods_and_nodes.nodes),
            unjoined_pods,
            matrix,
            epoch,
            config_digest,
            fabric_digest,
            conditions,
            members,
            providers,
            lanes,
            ready_lanes,
            lane_sets: recorded.len() + summarized.lane_sets as usize,
            multi_rail_lane_sets: recorded.iter().filter(|set| set.rails() > 1).count()
                + summarized.multi_rail_lane_sets as usize,
            not_ready,
        }
    }

    pub fn title(&self) -> String {
        format!("transport {}/{}", self.namespace, self.name)
    }

    pub fn text(&self) -> String {
        let ready_members = self.members.iter().filter(|member| member.phase == Phase::Ready).count();
        let providers: Vec<_> = self.providers.iter().map(Provider::to_string).collect();
        let rails = self
            .providers
            .contains(&Provider::Verbs)
            .then(|| format!("{} of {} lane sets span more than one", self.multi_rail_lane_sets, self.lane_sets));
        let mut parts = vec![
            [
                format!("epoch         {}", or_dash(self.epoch)),
                format!("configDigest  {}", or_dash(self.config_digest.as_ref())),
                format!("fabricDigest  {}", or_dash(self.fabric_digest.as_ref())),
                format!("members       {ready_members} of {} Ready", self.members.len()),
                format!("lanes         {} of {} Ready", self.ready_lanes, self.lanes),
                format!("providers     {}", or_dash((!providers.is_empty()).then(|| providers.join(", ")))),
                format!("rails         {}", or_dash(rails)),
            ]
            .join("\n"),
        ];
        if let Some((ready, groups)) = self.ready_groups.zip(self.groups) {
            parts[0] += &format!("\ngroups        {ready} of {groups} Ready");
        }
        parts.extend(self.likeliest_cause.iter().map(|cause| format!("Likeliest cause: {}", output::plain(cause))));
        if !self.waiting_members.is_empty() {
            let row = |it: &Waiting| {
                vec![
                    it.member.clone(),
                    it.operations.to_string(),
                    format!("{:.0}s", it.oldest_seconds),
                    it.peer.clone(),
                ]
            };
            let rows = self.waiting_members.iter().take(MAX_ROWS).map(row);
            let table = output::table(&["WAITING MEMBER", "PENDING", "OLDEST", "WAITS FOR"], rows);
            parts.push(table + &more(self.waiting_members.len(), "laneway top"));
        }
        if !self.conditions.is_empty() {
            let rows = self.conditions.iter().cloned().map(|c| vec![c.type_, c.status, c.reason, c.message]);
            parts.push(output::table(&["CONDITION", "STATUS", "REASON", "MESSAGE"], rows));
        }
        if !self.members.is_empty() {
            let mut members: Vec<_> = self.members.iter().collect();
            members.sort_by_key(|member| member.phase == Phase::Ready);
            let row = |m: &&Member| {
                vec![
                    short_member_name(&m.role, m.rank, m.group.as_deref()),
                    m.phase.to_string(),
                    m.pod.clone(),
                    m.node.clone(),
                ]
            };
            let table = output::table(&["MEMBER", "PHASE", "POD", "NODE"], members.iter().take(MAX_ROWS).map(row));
            parts.push(table + &more(members.len(), "kubectl get tm"));
        }
        if !self.unjoined_pods.is_empty() {
            let rows = self.unjoined_pods.iter().take(MAX_ROWS).cloned().map(|it| vec![it.pod, it.role, it.reason]);
            let table = output::table(&["POD NOT JOINED", "ROLE", "WHY"], rows);
            parts.push(table + &more(self.unjoined_pods.len(), "laneway status -o json"));
        }
        parts.extend(self.matrix.clone());
        if !self.not_ready.is_empty() {
            let table = lanes::table(&self.not_ready[..self.not_ready.len().min(MAX_ROWS)]);
            parts.push(table + &more(self.not_ready.len(), "laneway lanes --not-ready"));
        }
        indented(&parts.join("\n\n"))
    }
}

fn overview(all: &[Status], pods_and_nodes: &PodsAndNodes) -> String {
    let mut jobs = BTreeMap::<_, Vec<_>>::new();
    for status in all {
        for trouble in &status.node_troubles {
            let state = if status.ready { "" } else { " (not Ready)" };
            jobs.entry(trouble).or_default().push(format!("{}/{}{state}", status.namespace, status.name));
        }
    }
    fabric::text(&pods_and_nodes.nodes, &pods_and_nodes.troubles, &jobs)
}

fn indented(text: &str) -> String {
    text.lines().map(|line| if line.is_empty() { "\n".into() } else { format!("  {line}\n") }).collect()
}

fn more(rows: usize, command: &str) -> String {
    if rows > MAX_ROWS { format!("\nand {} more: see `{command}`", rows - MAX_ROWS) } else { String::new() }
}
