//! From what the operator has observed to what it should write.
//!
//! Pure: the time and randomness are passed in. Any part of the view may be stale, so every write is either
//! conditional on what was seen or undone by a later plan. Planning again on the result of a plan's writes ends
//! in a plan with none.

mod adopt;
mod lanes;
mod nodes;
mod pairs;
mod room;
mod summary;
#[cfg(test)]
mod tests;
mod view;
mod write;

use fastrand::Rng;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use laneway_crds::{CONTESTED_ANNOTATION, Config, Epoch, LaneSet, Transport, TransportStatus};

use self::{nodes::Nodes, summary::Tally};
pub use self::{
    room::Room,
    view::{Job, JobKey, Observed},
    write::{Deletion, Guard, Kind, Notice, Write},
};

/// What to write now, and when to plan again even if nothing changes. No two writes are to one object.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Plan {
    pub writes: Vec<Write>,
    pub wake: Option<Timestamp>,
}

impl Plan {
    fn wake_by(&mut self, time: Timestamp) {
        self.wake = Some(self.wake.map_or(time, |wake| wake.min(time)));
    }

    fn absorb(&mut self, other: Self) {
        self.writes.extend(other.writes);
        if let Some(time) = other.wake {
            self.wake_by(time);
        }
    }
}

/// Plans for every job.
pub fn all(observed: &Observed, now: Timestamp, rng: &mut Rng) -> Plan {
    let mut plan = Plan::default();
    for key in observed.jobs.keys() {
        plan.absorb(job(observed, key, now, rng));
    }
    plan
}

/// Plans for one job, in time linear in its members and in the lane sets that it has or should have.
pub fn job(observed: &Observed, key: &JobKey, now: Timestamp, rng: &mut Rng) -> Plan {
    let Some(job) = observed.jobs.get(key) else { return Plan::default() };
    let mut plan = Plan { writes: orphans(key, job), wake: None };
    let Some(transport) = job.transport.as_ref().filter(|transport| transport.metadata.deletion_timestamp.is_none())
    else {
        return plan;
    };

    let contested = job.present().filter(|(_, member)| member.annotations().contains_key(CONTESTED_ANNOTATION));
    plan.writes.extend(contested.map(|(_, member)| Write::Judge(Box::new(member.clone()))));

    let adoption = adopt::adopt(transport, job, observed);
    let mut tally = Tally::default();
    let running = adoption.config.as_ref().map(|config| Running::new(transport, &adoption.status, config));
    let nodes = running.as_ref().map(|running| Nodes::judge(observed, job, &running.config.fabric));
    if let Some((running, nodes)) = running.as_ref().zip(nodes.as_ref()) {
        let lane_sets = pairs::plan(observed, job, running, nodes, &mut tally, now, rng);
        // Lane sets follow an epoch only once it is stored: until then another spec could still take its number.
        if !adoption.changed {
            plan.absorb(lane_sets);
        }
    }
    plan.writes.extend(summary::write(transport, job, &adoption, nodes.as_ref(), &tally, now));
    plan
}

/// The part of [`job`] that rebuilds one lane set's lanes, in constant time.
pub fn lane_set(job: &Job, set: &LaneSet, now: Timestamp, rng: &mut Rng) -> Plan {
    let status = job.transport.as_ref().and_then(|transport| transport.status.as_ref());
    match status.filter(|status| status.epoch == Some(set.spec.epoch)) {
        Some(status) if job.owns(&set.spec.transport_uid) && job.departed(set).is_none() => {
            lanes::rebuild(set, status, now, rng)
        }
        _ => Plan::default(),
    }
}

/// Deletes what a deleted Transport has left. Members belong to their pods, and the garbage collector is slow.
fn orphans(key: &JobKey, job: &Job) -> Vec<Write> {
    let members = job.members.values().map(|member| (Kind::Member, &member.metadata, &member.spec.transport_uid));
    let lane_sets = job.lane_sets.values().map(|set| (Kind::LaneSet, &set.metadata, &set.spec.transport_uid));
    members
        .chain(lane_sets)
        .filter(|(_, metadata, uid)| !job.owns(uid) && metadata.deletion_timestamp.is_none())
        .map(|(kind, metadata, uid)| {
            Write::delete(kind, metadata, Some(Guard::Transport { name: key.name.clone(), uid: uid.clone() }))
        })
        .collect()
}

/// The epoch that lane sets should be in.
struct Running<'a> {
    transport: &'a Transport,
    config: &'a Config,
    epoch: Epoch,
    config_digest: String,
    fabric_digest: String,
    status: &'a TransportStatus,
}

impl<'a> Running<'a> {
    fn new(transport: &'a Transport, status: &'a TransportStatus, config: &'a Config) -> Self {
        Self {
            transport,
            config,
            epoch: status.epoch.unwrap_or_default(),
            config_digest: config.config_digest(),
            fabric_digest: config.fabric_digest(),
            status,
        }
    }
}
