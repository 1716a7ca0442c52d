//! A Transport's counts, conditions and events.
//!
//! A message says what is missing and what to do. It is built from the view alone, so an unchanged job gives an
//! unchanged status, which is not written.

use std::collections::BTreeSet;

use k8s_openapi::{
    apimachinery::pkg::apis::meta::v1::{Condition, Time},
    jiff::Timestamp,
};
use kube::ResourceExt;
use laneway_crds::{
    Config, LaneSet, LaneState, LaneSummarySpec, Phase, Provider, Transport,
    condition::{self, reason},
    group_of, provider,
};

use super::{
    Event, TransportObjects, Write, adopt::Adoption, epoch::ActiveEpoch, lanes, members::Groups, nodes::MemberNodes,
};

/// It must not be release 0.1.0's. After a rollback that operator then writes the status at once, which drops `inBand`.
const ADOPTED: &str = "this spec is the one that runs";

/// The state of the lanes that a job should have, with the first example of each trouble.
#[derive(Default)]
pub(super) struct LaneCounts<'a> {
    lanes: u32,
    ready: u32,
    failed: u32,
    first_failed: Option<(&'a LaneSet, usize)>,
    first_waiting: Option<(&'a LaneSet, usize)>,
    /// Two nodes that should have a lane set and share no provider.
    blocked: Option<(&'a str, &'a str)>,
    /// The first limit that keeps a lane set from being made, as a reason and a message.
    withheld: Option<(&'static str, String)>,
    /// The groups in which a lane set is missing, or has a lane that is not Ready.
    groups_waiting: BTreeSet<Option<&'a str>>,
    fallbacks: u32,
    /// With the nodes of its ends.
    first_fallback: Option<(Provider, &'a str, &'a str)>,
}

impl<'a> LaneCounts<'a> {
    /// A lane set with a `pairId` is counted in a summary, and is only an example here.
    pub fn count(&mut self, set: &'a LaneSet, running: &ActiveEpoch) {
        let spec = &set.spec;
        let weight = u32::from(spec.pair_id.is_none());
        self.lanes = self.lanes.saturating_add(weight * running.config.lanes);
        let is_current = lanes::is_current(set, running);
        if !is_current || (0..spec.lanes.len()).any(|index| set.lane_state(index) != LaneState::Ready) {
            self.groups_waiting.insert(group_of(&spec.a.member));
        }
        if !is_current {
            return;
        }
        if provider::preferred(&running.config.fabric, spec.a.node == spec.b.node) != spec.provider {
            self.fallbacks += weight;
            self.first_fallback.get_or_insert((spec.provider, &spec.a.node, &spec.b.node));
        }
        for index in 0..spec.lanes.len() {
            match set.lane_state(index) {
                LaneState::Ready => self.ready += weight,
                LaneState::Failed => {
                    self.failed += weight;
                    self.first_failed.get_or_insert((set, index));
                }
                _ => self.first_waiting = self.first_waiting.or(Some((set, index))),
            }
        }
    }

    /// `least_lane_sets` stands in for summaries that are missing or behind.
    pub fn add_summaries(&mut self, summaries: &[&'a LaneSummarySpec], least_lane_sets: u64, running: &ActiveEpoch) {
        for summary in summaries {
            self.lanes = self.lanes.saturating_add(summary.lanes);
            self.ready = self.ready.saturating_add(summary.ready_lanes);
            let failed = summary.counts.iter().filter(|count| count.state == LaneState::Failed);
            self.failed = failed.fold(self.failed, |sum, count| sum.saturating_add(count.lanes));
            if let Some(fallback) = &summary.fallback {
                self.fallbacks = self.fallbacks.saturating_add(fallback.lane_sets);
                self.first_fallback.get_or_insert((fallback.provider, &summary.node, &fallback.node));
            }
        }
        let least_lanes = least_lane_sets.saturating_mul(running.config.lanes.into());
        self.lanes = self.lanes.max(least_lanes.try_into().unwrap_or(u32::MAX));
    }

    pub fn withhold(&mut self, reason: &'static str, why: String) {
        self.withheld.get_or_insert_with(|| (reason, format!("lane sets are withheld: {why}")));
    }

    pub fn count_missing(&mut self, running: &ActiveEpoch, group: Option<&'a str>) {
        self.groups_waiting.insert(group);
        self.lanes = self.lanes.saturating_add(running.config.lanes);
    }

    pub fn block(&mut self, node: &'a str, other: &'a str) {
        self.blocked.get_or_insert((node, other));
    }
}

/// A condition's status, reason and message.
type Finding = (bool, &'static str, String);

/// The write that brings the Transport's status up to date, if it is not.
pub(super) fn write(
    transport: &Transport,
    objects: &TransportObjects,
    adoption: &Adoption,
    nodes: Option<&MemberNodes>,
    counts: &LaneCounts,
    now: Timestamp,
) -> Option<Write> {
    let mut status = adoption.status.clone();
    let count = |count: usize| u32::try_from(count).unwrap_or(u32::MAX);
    status.members = count(objects.present().count());
    status.ready_members = count(objects.present().filter(|(_, member)| member.spec.phase == Phase::Ready).count());
    status.lanes = counts.lanes;
    status.ready_lanes = counts.ready;
    let groups = adoption.config.as_ref().map(|config| Groups::new(objects, config));
    let declared = groups.as_ref().filter(|_| adoption.config.as_ref().is_some_and(|it| !it.group_by.is_empty()));
    status.groups = declared.map(|groups| count(groups.count()));
    status.ready_groups =
        declared.map(|groups| count(groups.complete().filter(|group| !counts.groups_waiting.contains(group)).count()));

    let accepted = match (&adoption.refusal, status.epoch) {
        (None, _) => (true, reason::ADOPTED, ADOPTED.into()),
        (Some((reason, why)), Some(epoch)) => {
            (false, *reason, format!("{why}. Epoch {epoch} runs on with the earlier spec"))
        }
        (Some((reason, why)), None) => (false, *reason, why.clone()),
    };
    let mut findings = match adoption.config.as_ref().zip(nodes).zip(groups.as_ref()) {
        Some(((config, nodes), groups)) => vec![
            (condition::READY, ready(transport, objects, groups, nodes, counts)),
            (condition::ACCEPTED, accepted),
            (condition::FALLBACK, fallback(transport, config, nodes, counts)),
            (condition::WITHIN_LIMITS, within_limits(objects, counts)),
        ],
        None => vec![(condition::READY, accepted.clone()), (condition::ACCEPTED, accepted)],
    };
    if let Some(warning) = nodes.and_then(MemberNodes::unmatched_devices) {
        findings.push((condition::DEVICES_MATCHED, (false, reason::NO_SUCH_DEVICE, warning)));
    }

    let mut events = adoption.events.clone();
    status.conditions.clear();
    for (type_, (holds, reason, message)) in findings {
        let old = transport.condition(type_);
        let truth = if holds { "True" } else { "False" };
        let is_news = old.is_none_or(|old| {
            old.reason != reason
                || (type_ == condition::ACCEPTED && old.observed_generation != transport.metadata.generation)
        });
        if is_news && let Some(warning) = is_warning(type_, reason) {
            events.push(Event { warning, reason, note: message.clone() });
        }
        let since = old.filter(|old| old.status == truth).map_or(Time(now), |old| old.last_transition_time.clone());
        status.conditions.push(Condition {
            type_: type_.into(),
            status: truth.into(),
            reason: reason.into(),
            message,
            observed_generation: transport.metadata.generation,
            last_transition_time: since,
        });
    }

    // Not part of the adoption, which lane sets wait for: an older CRD drops it.
    status.in_band = true;
    if transport.status.as_ref() == Some(&status) {
        return None;
    }
    Some(Write::TransportStatus {
        transport: Box::new(Transport { status: Some(status), ..transport.clone() }),
        adopts: adoption.changed,
        events,
    })
}

/// Whether a condition's new reason makes a Warning or a Normal event. `None` if it makes none.
fn is_warning(type_: &str, why: &str) -> Option<bool> {
    match (type_, why) {
        (_, reason::ALL_READY) => Some(false),
        (condition::ACCEPTED, reason::INVALID_SPEC | reason::NOT_ALLOWED)
        | (condition::WITHIN_LIMITS, reason::LIMIT_EXCEEDED)
        | (condition::DEVICES_MATCHED, _)
        | (
            _,
            reason::NO_USABLE_PROVIDER
            | reason::AGENT_LOST
            | reason::AGENT_TOO_OLD
            | reason::LANES_FAILED
            | reason::PROVIDER_FALLBACK,
        ) => Some(true),
        _ => None,
    }
}

/// Of several troubles, tells the one that may be the cause of the others.
fn ready(
    transport: &Transport,
    objects: &TransportObjects,
    groups: &Groups,
    nodes: &MemberNodes,
    counts: &LaneCounts,
) -> Finding {
    let see_lanes = || format!("see {}", command("lanes", transport));
    let example = |(set, index): (&LaneSet, usize)| {
        let error = set.last_error(index).map(|error| format!(" ({error})")).unwrap_or_default();
        format!("lane {index} of {} is {}{error}", set.name_any(), set.lane_state(index))
    };

    if let Some(node) = nodes.lost().next() {
        let others = others(nodes.lost().count());
        let message = format!(
            "the agent of node {node}{others} has stopped renewing its Lease: check the node and its laneway-agent pod"
        );
        return (false, reason::AGENT_LOST, message);
    }
    if let Some(message) = groups.why_ungrouped() {
        return (false, reason::AGENT_TOO_OLD, message);
    }
    if let Some(node) = nodes.unusable().next() {
        let message = match nodes.unusable().count() {
            1 => nodes.explain(node),
            count => format!("{count} nodes can use no listed provider; {}", nodes.explain(node)),
        };
        return (false, reason::NO_USABLE_PROVIDER, message);
    }
    if let Some((a, b)) = counts.blocked {
        return (false, reason::NO_USABLE_PROVIDER, nodes.explain_pair(a, b));
    }
    if let refusal @ (false, ..) = within_limits(objects, counts)
        && (counts.ready < counts.lanes || counts.withheld.is_some())
    {
        return refusal;
    }
    if let Some(lane) = counts.first_failed {
        let failed = counts.failed.max(1);
        let lanes = counts.lanes;
        let message =
            format!("{failed} of {lanes} lanes have Failed, and are still retried: {}; {}", example(lane), see_lanes());
        return (false, reason::LANES_FAILED, message);
    }
    if let Some(mut message) = groups.what_is_missing() {
        if let Some(node) = nodes.example_if_none_usable() {
            message += &format!(". No node can use a listed provider; {}", nodes.explain(node));
        }
        return (false, reason::WAITING_FOR_MEMBERS, message);
    }
    let lanes = format!("{} of {} lanes are Ready", counts.ready, counts.lanes);
    if counts.ready < counts.lanes {
        let example = counts.first_waiting.map(|lane| format!(": {}", example(lane))).unwrap_or_default();
        return (false, reason::WAITING_FOR_LANES, format!("{lanes}{example}; {}", see_lanes()));
    }
    (true, reason::ALL_READY, format!("every expected member and {lanes}"))
}

fn within_limits(objects: &TransportObjects, counts: &LaneCounts) -> Finding {
    let memory =
        || objects.present().find_map(|(_, member)| Some((reason::LIMIT_EXCEEDED, member.spec.refused.clone()?)));
    match counts.withheld.clone().or_else(memory) {
        Some((reason, message)) => (false, reason, message),
        None => (true, reason::NOTHING_REFUSED, "no lane set is withheld, and nothing has been refused lately".into()),
    }
}

fn fallback(transport: &Transport, config: &Config, nodes: &MemberNodes, counts: &LaneCounts) -> Finding {
    let Some((used, a, b)) = counts.first_fallback else {
        return (false, reason::FIRST_PROVIDER, "each lane set uses the first provider listed that is for it".into());
    };
    let first = provider::preferred(&config.fabric, a == b);
    let message = format!(
        "{} lane set(s) use {used} instead of {first}; {}. To choose again, run {}",
        counts.fallbacks,
        nodes.explain_provider(a, b, first),
        command("restart", transport),
    );
    (true, reason::PROVIDER_FALLBACK, message)
}

fn command(verb: &str, transport: &Transport) -> String {
    format!("laneway {verb} {} -n {}", transport.name_any(), transport.namespace().unwrap_or_default())
}

fn others(count: usize) -> String {
    if count > 1 { format!(" (and of {} more)", count - 1) } else { String::new() }
}
