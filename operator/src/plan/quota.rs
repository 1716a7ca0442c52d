//! How many more lane sets and queue pairs a namespace may have.
//!
//! Each end of a lane counts as a queue pair whatever its provider, since a restart may move it to `Verbs`.
//! A limit withholds what is new, and never takes down what runs.
//!
//! The operator does not make the lane sets of a job with `laneRecords: Unhealthy`. So such a job holds all that it
//! could have from its adoption on, and its agents hold it to the queue pairs.

use std::collections::{BTreeMap, HashMap};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;
use laneway_crds::{Config, LaneSetSpec, Limit, Transport, resolve};

use super::usage::{JobUsage, NamespaceUsage};
use super::{Observed, TransportKey, TransportObjects, Usage};

pub struct NamespaceQuota<'a> {
    pub(super) observed: &'a Observed,
    namespace: &'a str,
    used: &'a NamespaceUsage,
    max_lane_sets: Option<Limit<u64>>,
    max_queue_pairs: Option<Limit<u64>>,
    /// With those that have been taken or kept back here.
    lane_sets: u64,
    /// By node, beyond those that are used.
    more_queue_pairs: HashMap<String, u64>,
}

impl<'a> NamespaceQuota<'a> {
    /// `usage` is that of `observed`.
    pub fn of(observed: &'a Observed, usage: &'a Usage, namespace: &'a str) -> Self {
        let used = usage.namespace(namespace);
        Self {
            observed,
            namespace,
            used,
            max_lane_sets: observed.policy.lane_sets(namespace),
            max_queue_pairs: observed.policy.queue_pairs(namespace),
            lane_sets: used.lane_sets(),
            more_queue_pairs: HashMap::new(),
        }
    }

    fn held(&self, transport: &str) -> u64 {
        self.used.job(transport).map_or(0, JobUsage::held)
    }

    /// Refuses a job that could never be Ready, and would only keep quota from others.
    pub fn check_total(&self, config: &Config) -> Result<(), String> {
        match (config.eager_lane_sets(), &self.max_lane_sets) {
            (count, Some(Limit { value, source })) if count > *value => Err(format!(
                "spec.roles come to {count} lane sets, and namespace {:?} may have {value} ({source})",
                self.namespace
            )),
            _ => Ok(()),
        }
    }

    /// Refuses a job with `laneRecords: Unhealthy` if all that it could have does not fit beside the others.
    pub fn check_reservation(&self, transport: &Transport, config: &Config) -> Result<(), String> {
        let Self { observed, namespace, .. } = *self;
        let Some(Limit { value, source }) = self.max_lane_sets.clone() else { return Ok(()) };
        let mut taken = self.lane_sets.saturating_sub(self.held(&transport.name_any()));
        // Older jobs have first pick. So no two are given the same room while the watch is yet to show an adoption.
        let jobs = observed.transports_in(namespace).filter_map(|(_, it)| Some((age(it.transport.as_ref()?), it)));
        for ((_, name), objects) in BTreeMap::from_iter(jobs).range(..age(transport)) {
            let needed = needed(objects).filter(|needed| *needed <= value).unwrap_or(0);
            let with_it = taken.saturating_add(needed.saturating_sub(self.held(name)));
            taken = if with_it <= value || objects.present().next().is_some() { with_it } else { taken };
        }
        match config.expected_lane_sets() {
            Some(count) if count.saturating_add(taken) > value => Err(format!(
                "spec.roles can come to {count} lane sets, which laneRecords Unhealthy takes at once, and namespace \
                 {namespace:?} may have {value}, of which other jobs have {taken} ({source})"
            )),
            _ => Ok(()),
        }
    }

    /// Keeps back what older jobs that have begun still need, so that two jobs never wait for each other's half.
    pub fn reserve_for_older(&mut self, transport: &Transport) {
        let Some(limit) = self.max_lane_sets.as_ref().map(|limit| limit.value) else { return };
        let mut key = TransportKey::new(&transport.metadata, "");
        for (name, job) in self.used.jobs().filter(|(_, job)| job.held() < job.eager && job.eager <= limit) {
            key.name.clone_from(name);
            let Some(objects) = self.observed.transports.get(&key) else { continue };
            let is_older = objects.transport.as_ref().is_some_and(|other| age(other) < age(transport));
            if is_older && objects.present().next().is_some() {
                self.lane_sets = self.lane_sets.saturating_add(job.eager - job.held());
            }
        }
    }

    /// Keeps back the lanes that other jobs' edits ask for, since the watch may be yet to show their adoption.
    pub fn reserve_for_edits(&mut self, transport: &Transport) {
        for (_, objects) in
            self.observed.transports_in(self.namespace).filter(|(key, _)| key.name != transport.name_any())
        {
            let more = |other: &Transport| other.spec.lanes.checked_sub(other.status.as_ref()?.active.as_ref()?.lanes);
            let more = objects.transport.as_ref().and_then(more).unwrap_or(0);
            for set in objects.lane_sets.values().take_while(|_| more > 0) {
                self.count_lanes(&set.spec, more.into());
            }
        }
    }

    pub fn is_limited(&self) -> bool {
        self.max_lane_sets.is_some() || self.max_queue_pairs.is_some()
    }

    fn count_lanes(&mut self, set: &LaneSetSpec, lanes: u64) {
        for end in [&set.a, &set.b].into_iter().filter(|_| self.max_queue_pairs.is_some() && set.pair_id.is_none()) {
            *self.more_queue_pairs.entry(end.node.clone()).or_default() += lanes;
        }
    }

    /// Refuses unless so many more lane sets would fit.
    pub fn check_room(&self, count: u64) -> Result<(), String> {
        match self.max_lane_sets.as_ref().filter(|max| count > max.value.saturating_sub(self.lane_sets)) {
            Some(Limit { value, source }) => Err(format!(
                "namespace {:?} may have {value} lane sets, of which older jobs have first pick ({source})",
                self.namespace
            )),
            None => Ok(()),
        }
    }

    /// Counts a new lane set, or says which limit forbids it.
    pub fn take(&mut self, set: &LaneSetSpec) -> Result<(), String> {
        let reserved = self.used.job(&set.transport).and_then(|job| job.reserved.as_ref());
        if reserved.is_some_and(|(uid, _)| *uid == set.transport_uid) {
            return self.take_lanes(set, lanes(set));
        }
        self.check_room(1)?;
        self.take_lanes(set, lanes(set))?;
        self.lane_sets += 1;
        Ok(())
    }

    /// Likewise for more lanes in a lane set.
    pub fn take_lanes(&mut self, set: &LaneSetSpec, lanes: u64) -> Result<(), String> {
        if let Some(Limit { value, source }) = self.max_queue_pairs.as_ref().filter(|_| set.pair_id.is_none()) {
            let more = if set.a.node == set.b.node { 2 * lanes } else { lanes };
            let is_full = |node: &&String| {
                self.used.queue_pairs(node) + self.more_queue_pairs.get(*node).unwrap_or(&0) + more > *value
            };
            if let Some(node) = [&set.a.node, &set.b.node].into_iter().find(is_full) {
                return Err(format!(
                    "namespace {:?} may have {value} queue pairs on node {node} ({source})",
                    self.namespace
                ));
            }
        }
        self.count_lanes(set, lanes);
        Ok(())
    }
}

fn lanes(set: &LaneSetSpec) -> u64 {
    set.lanes.len() as u64
}

fn age(transport: &Transport) -> (Option<&Time>, &str) {
    (transport.metadata.creation_timestamp.as_ref(), transport.metadata.name.as_deref().unwrap_or_default())
}

/// The lane sets that a job's spec asks for now.
fn needed(objects: &TransportObjects) -> Option<u64> {
    let config = resolve(&objects.transport.as_ref()?.spec).ok()?;
    match config.lane_records.is_all() {
        true => objects.present().next().map(|_| config.eager_lane_sets()),
        false => config.expected_lane_sets(),
    }
}
