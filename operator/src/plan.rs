//! From what the operator has observed to what it should write.
//!
//! Pure: the time and randomness are passed in. Any part of the view may be stale, so every write is either
//! conditional on what was seen or undone by a later plan. Planning again on the result of a plan's writes ends
//! in a plan with none.

mod adopt;
mod epoch;
mod lanes;
mod members;
mod nodes;
mod pairs;
mod quota;
mod records;
mod summary;
#[cfg(test)]
mod tests;
mod usage;
mod view;
mod write;

use fastrand::Rng;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use laneway_crds::{CONTESTED_ANNOTATION, LaneSet};

use self::{epoch::ActiveEpoch, nodes::MemberNodes, summary::LaneCounts};
pub use self::{
    quota::NamespaceQuota,
    usage::Usage,
    view::{Observed, TransportKey, TransportObjects},
    write::{Deletion, Event, Guard, Kind, Plan, Write},
};

/// Plans for every Transport.
pub fn all(observed: &Observed, now: Timestamp, rng: &mut Rng) -> Plan {
    let mut plan = Plan::default();
    let usage = Usage::of(observed);
    for key in observed.transports.keys() {
        plan.merge(transport(observed, &usage, key, now, rng));
    }
    plan
}

/// Plans for one Transport, in time linear in its members and in the lane sets that it has or should have.
pub fn transport(observed: &Observed, usage: &Usage, key: &TransportKey, now: Timestamp, rng: &mut Rng) -> Plan {
    let Some(objects) = observed.transports.get(key) else { return Plan::default() };
    let mut plan = of_readable(observed, usage, (key, objects), now, rng);
    plan.writes.retain(|write| !objects.concerns_unreadable(write));
    plan
}

fn of_readable(
    observed: &Observed,
    usage: &Usage,
    (key, objects): (&TransportKey, &TransportObjects),
    now: Timestamp,
    rng: &mut Rng,
) -> Plan {
    let mut plan = Plan { writes: orphans(key, objects), wake: None };
    let Some(transport) =
        objects.transport.as_ref().filter(|transport| transport.metadata.deletion_timestamp.is_none())
    else {
        return plan;
    };

    let quota = || NamespaceQuota::of(observed, usage, &key.namespace);
    let adoption = adopt::adopt(transport, objects, observed, quota());
    if let Some(config) = &adoption.config {
        let contested = objects.present().filter(|(_, member)| member.annotations().contains_key(CONTESTED_ANNOTATION));
        plan.writes
            .extend(contested.map(|(_, member)| Write::ResolveContest(Box::new((member.clone(), config.clone())))));
    }
    let mut counts = LaneCounts::default();
    let running = adoption.config.as_ref().map(|config| ActiveEpoch::new(transport, &adoption.status, config));
    let nodes = running.as_ref().map(|running| MemberNodes::new(observed, objects, &running.config.fabric));
    if let Some((running, nodes)) = running.as_ref().zip(nodes.as_ref()) {
        let lane_sets = pairs::plan(quota(), objects, running, nodes, &mut counts, now, rng);
        // Lane sets follow an epoch only once it is stored: until then another spec could still take its number.
        if !adoption.changed {
            plan.merge(lane_sets);
        }
    }
    plan.writes.extend(summary::write(transport, objects, &adoption, nodes.as_ref(), &counts, now));
    plan
}

/// The part of [`transport`] that rebuilds one lane set's lanes, in constant time.
pub fn lane_set(objects: &TransportObjects, set: &LaneSet, now: Timestamp, rng: &mut Rng) -> Plan {
    let status = objects.transport.as_ref().and_then(|transport| transport.status.as_ref());
    match status.filter(|status| status.epoch == Some(set.spec.epoch)) {
        Some(status) if objects.owns(&set.spec.transport_uid) && objects.departed(set).is_none() => {
            lanes::rebuild(set, status, now, rng)
        }
        _ => Plan::default(),
    }
}

/// Deletes what a deleted Transport has left. Members belong to their pods, and the garbage collector is slow.
fn orphans(key: &TransportKey, objects: &TransportObjects) -> Vec<Write> {
    let members = objects.members.values().map(|member| (Kind::Member, &member.metadata, &member.spec.transport_uid));
    let lane_sets = objects.lane_sets.values().map(|set| (Kind::LaneSet, &set.metadata, &set.spec.transport_uid));
    let summaries = objects.summaries.values().map(|it| (Kind::Summary, &it.metadata, &it.spec.transport_uid));
    members
        .chain(lane_sets)
        .chain(summaries)
        .filter(|(_, metadata, uid)| !objects.owns(uid) && metadata.deletion_timestamp.is_none())
        .map(|(kind, metadata, uid)| {
            Write::delete(kind, metadata, Some(Guard::Transport { name: key.name.clone(), uid: uid.clone() }))
        })
        .collect()
}
