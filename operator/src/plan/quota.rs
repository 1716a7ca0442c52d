//! How many more lane sets and queue pairs a namespace may have.
//!
//! Each end of a lane counts as a queue pair whatever its provider, since a restart may move it to `Verbs`.
//! A limit withholds what is new, and never takes down what runs.

use std::collections::HashMap;

use kube::ResourceExt;
use laneway_crds::{Config, LaneSetSpec, Limit, Transport, TransportExt};

use super::{Observed, TransportObjects};

pub struct NamespaceQuota<'a> {
    namespace: &'a str,
    max_lane_sets: Option<Limit<u64>>,
    max_queue_pairs: Option<Limit<u64>>,
    lane_sets: u64,
    /// By node.
    queue_pairs: HashMap<String, u64>,
}

impl<'a> NamespaceQuota<'a> {
    /// Takes no time where nothing is limited.
    pub fn of(observed: &Observed, namespace: &'a str) -> Self {
        let max_lane_sets = observed.policy.lane_sets(namespace);
        let max_queue_pairs = observed.policy.queue_pairs(namespace);
        let mut quota = Self { namespace, max_lane_sets, max_queue_pairs, lane_sets: 0, queue_pairs: HashMap::new() };
        if quota.is_limited() {
            for (_, objects) in observed.transports_in(namespace) {
                // A lane set that is yet to enter its epoch has been promised that epoch's lanes.
                let active =
                    objects.transport.as_ref().and_then(|transport| transport.status.as_ref()?.active.as_ref());
                let promised = active.map_or(0, |spec| spec.lanes.into());
                for set in objects.lane_sets.values() {
                    quota.count(&set.spec, lanes(&set.spec).max(promised));
                }
            }
        }
        quota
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

    /// Keeps back what older jobs that have begun still need, so that two jobs never wait for each other's half.
    pub fn reserve_for_older(&mut self, observed: &Observed, transport: &Transport) {
        let Some(limit) = self.max_lane_sets.as_ref().map(|limit| limit.value) else { return };
        let age = |transport: &Transport| (transport.creation_timestamp(), transport.name_any());
        let need = |objects: &TransportObjects| {
            let other = objects.transport.as_ref()?;
            let has_begun = objects.present().next().is_some();
            if age(other) >= age(transport) || !has_begun {
                return None;
            }
            let (_, config) = other.active_config()?;
            let wanted = config.eager_lane_sets();
            if wanted > limit {
                return None;
            }
            wanted.checked_sub(objects.lane_sets.len() as u64)
        };
        self.lane_sets += observed.transports_in(self.namespace).filter_map(|(_, objects)| need(objects)).sum::<u64>();
    }

    /// Keeps back the lanes that other jobs' edits ask for, since the watch may be yet to show their adoption.
    pub fn reserve_for_edits(&mut self, observed: &Observed, transport: &Transport) {
        for (_, objects) in observed.transports_in(self.namespace).filter(|(key, _)| key.name != transport.name_any()) {
            let more = |other: &Transport| other.spec.lanes.checked_sub(other.status.as_ref()?.active.as_ref()?.lanes);
            let more = objects.transport.as_ref().and_then(more).unwrap_or(0);
            for set in objects.lane_sets.values() {
                self.count_lanes(&set.spec, more.into());
            }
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
        self.take_lanes(set, lanes(set))?;
        self.lane_sets += 1;
        Ok(())
    }

    /// Likewise for more lanes in a lane set.
    pub fn take_lanes(&mut self, set: &LaneSetSpec, lanes: u64) -> Result<(), String> {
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
