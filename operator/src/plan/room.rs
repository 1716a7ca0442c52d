//! How many more lane sets and queue pairs a namespace may have.
//!
//! Each end of a lane counts as a queue pair whatever its provider, since a restart may move it to `Verbs`.
//! A limit withholds what is new, and never takes down what runs.

use std::collections::HashMap;

use kube::ResourceExt;
use laneway_crds::{Config, LaneSetSpec, Limit, Transport};

use super::{Job, Observed};

pub struct Room<'a> {
    namespace: &'a str,
    max_lane_sets: Option<Limit<u64>>,
    max_queue_pairs: Option<Limit<u64>>,
    lane_sets: u64,
    /// By node.
    queue_pairs: HashMap<String, u64>,
}

impl<'a> Room<'a> {
    /// Takes no time where nothing is limited.
    pub fn of(observed: &Observed, namespace: &'a str) -> Self {
        let (max_lane_sets, max_queue_pairs) =
            (observed.policy.lane_sets(namespace), observed.policy.queue_pairs(namespace));
        let mut room = Self { namespace, max_lane_sets, max_queue_pairs, lane_sets: 0, queue_pairs: HashMap::new() };
        if room.is_limited() {
            for (_, job) in observed.jobs_in(namespace) {
                // A lane set that is yet to enter its epoch has been promised that epoch's lanes.
                let active = job.transport.as_ref().and_then(|transport| transport.status.as_ref()?.active.as_ref());
                let promised = active.map_or(0, |spec| spec.lanes.into());
                job.lane_sets.values().for_each(|set| room.count(&set.spec, lanes(&set.spec).max(promised)));
            }
        }
        room
    }

    /// Refuses a job that could never be Ready, and would only keep room from others.
    pub fn holds(&self, config: &Config) -> Result<(), String> {
        match (config.eager_lane_sets(), &self.max_lane_sets) {
            (count, Some(Limit { value, source })) if count > *value => Err(format!(
                "spec.roles come to {count} lane sets, and namespace {:?} may have {value} ({source})",
                self.namespace
            )),
            _ => Ok(()),
        }
    }

    /// Keeps back what older jobs that have begun still need, so that two jobs never wait for each other's half.
    pub fn yield_to_older(&mut self, observed: &Observed, transport: &Transport) {
        let Some(limit) = self.max_lane_sets.as_ref().map(|limit| limit.value) else { return };
        let age = |transport: &Transport| (transport.creation_timestamp(), transport.name_any());
        let need = |job: &Job| {
            let older =
                job.transport.as_ref().filter(|other| age(other) < age(transport) && job.present().next().is_some())?;
            Some(older.active_config()?.1.eager_lane_sets())
                .filter(|all| *all <= limit)?
                .checked_sub(job.lane_sets.len() as u64)
        };
        self.lane_sets += observed.jobs_in(self.namespace).filter_map(|(_, job)| need(job)).sum::<u64>();
    }

    /// Keeps back the lanes that other jobs' edits ask for, since the watch may be yet to show their adoption.
    pub fn yield_to_edits(&mut self, observed: &Observed, transport: &Transport) {
        for (_, job) in observed.jobs_in(self.namespace).filter(|(key, _)| key.name != transport.name_any()) {
            let more = |other: &Transport| other.spec.lanes.checked_sub(other.status.as_ref()?.active.as_ref()?.lanes);
            let more = job.transport.as_ref().and_then(more).unwrap_or(0);
            job.lane_sets.values().for_each(|set| self.count_lanes(&set.spec, more.into()));
        }
    }

    pub fn is_limited(&self) -> bool {
        self.max_lane_sets.is_some() || self.max_queue_pairs.is_some()
    }

    fn count(&mut self, set: &LaneSetSpec, lanes: u64) {
        self.lane_sets += 1;
        self.count_lanes(set, lanes);
    }

    fn count_lanes(&mut self, set: &LaneSetSpec, lanes: u64) {
        for end in [&set.a, &set.b].into_iter().filter(|_| self.max_queue_pairs.is_some()) {
            *self.queue_pairs.entry(end.node.clone()).or_default() += lanes;
        }
    }

    /// Counts a new lane set, or says which limit forbids it.
    pub fn take(&mut self, set: &LaneSetSpec) -> Result<(), String> {
        if let Some(Limit { value, source }) = self.max_lane_sets.as_ref().filter(|max| self.lane_sets >= max.value) {
            return Err(format!(
                "namespace {:?} may have {value} lane sets, of which older jobs have first pick ({source})",
                self.namespace
            ));
        }
        self.widen(set, lanes(set))?;
        self.lane_sets += 1;
        Ok(())
    }

    /// Likewise for more lanes in a lane set.
    pub fn widen(&mut self, set: &LaneSetSpec, lanes: u64) -> Result<(), String> {
        if let Some(Limit { value, source }) = &self.max_queue_pairs {
            let more = if set.a.node == set.b.node { 2 * lanes } else { lanes };
            let is_full = |node: &&String| self.queue_pairs.get(*node).unwrap_or(&0) + more > *value;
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
