//! What each namespace holds of the things that a policy limits. Namespaces without such a limit are left out.
//!
//! It is kept up to date object by object, so that neither a plan nor a creation costs a pass over the namespace.

use std::collections::{BTreeMap, HashMap};

use laneway_crds::{LaneSetSpec, Transport, TransportExt};

use super::{Kind, Observed, TransportKey, TransportObjects};

#[derive(Debug, Default, PartialEq)]
pub struct Usage(HashMap<String, NamespaceUsage>);

#[derive(Debug, Default, PartialEq)]
pub(super) struct NamespaceUsage {
    /// The sum of what the jobs hold.
    lane_sets: u128,
    /// By node.
    queue_pairs: BTreeMap<String, u64>,
    /// By name.
    jobs: BTreeMap<String, JobUsage>,
}

#[derive(Debug, Default, PartialEq)]
pub(super) struct JobUsage {
    /// With `laneRecords: Unhealthy`: the Transport's UID, and all the lane sets that it could have.
    pub reserved: Option<(String, u64)>,
    /// The lane sets that it is sure to want.
    pub eager: u64,
    /// A lane set that is yet to enter its epoch has been promised that epoch's lanes.
    lanes: u64,
    objects: u64,
    summarized: u64,
}

impl JobUsage {
    /// The lane sets that count against its namespace.
    pub fn held(&self) -> u64 {
        self.reserved.as_ref().map_or(0, |(_, count)| *count).max(self.summarized).max(self.objects)
    }
}

/// Adds or subtracts.
type Step = fn(u64, u64) -> u64;

impl NamespaceUsage {
    pub fn lane_sets(&self) -> u64 {
        self.lane_sets.try_into().unwrap_or(u64::MAX)
    }

    pub fn queue_pairs(&self, node: &str) -> u64 {
        self.queue_pairs.get(node).copied().unwrap_or(0)
    }

    pub fn job(&self, name: &str) -> Option<&JobUsage> {
        self.jobs.get(name)
    }

    pub fn jobs(&self) -> impl Iterator<Item = (&String, &JobUsage)> {
        self.jobs.iter()
    }

    fn count_queue_pairs(&mut self, node: &str, count: u64, step: Step) {
        match step(self.queue_pairs(node), count) {
            0 => self.queue_pairs.remove(node),
            total => self.queue_pairs.insert(node.into(), total),
        };
    }

    /// Those of a lane set with a `pairId` are in the summaries.
    fn count_lanes(&mut self, set: &LaneSetSpec, promised: u64, step: Step) {
        for end in [&set.a, &set.b].into_iter().filter(|_| set.pair_id.is_none()) {
            self.count_queue_pairs(&end.node, promised.max(set.lanes.len() as u64), step);
        }
    }

    fn follow_transport(&mut self, job: &mut JobUsage, objects: Option<&TransportObjects>) {
        let transport = objects.and_then(|objects| objects.transport.as_ref());
        let config = transport.and_then(Transport::active_config).map(|(_, config)| config);
        let unrecorded = config.as_ref().filter(|config| !config.lane_records.is_all());
        job.reserved = transport.and_then(|it| it.metadata.uid.clone().zip(unrecorded?.expected_lane_sets()));
        job.eager = config.as_ref().map_or(0, |config| config.eager_lane_sets());
        let before = std::mem::replace(&mut job.lanes, config.map_or(0, |config| config.lanes.into()));
        for set in objects.filter(|_| before != job.lanes).into_iter().flat_map(|objects| objects.lane_sets.values()) {
            self.count_lanes(&set.spec, before, u64::saturating_sub);
            self.count_lanes(&set.spec, job.lanes, u64::saturating_add);
        }
    }
}

impl Usage {
    /// Counts a whole view afresh.
    pub fn of(observed: &Observed) -> Self {
        let mut usage = Self::default();
        for (key, objects) in &observed.transports {
            objects.lane_sets.keys().for_each(|name| usage.add(observed, key, Kind::LaneSet, name));
            objects.summaries.keys().for_each(|name| usage.add(observed, key, Kind::Summary, name));
            usage.add(observed, key, Kind::Transport, &key.name);
        }
        usage
    }

    pub(super) fn namespace(&self, name: &str) -> &NamespaceUsage {
        static NONE: NamespaceUsage =
            NamespaceUsage { lane_sets: 0, queue_pairs: BTreeMap::new(), jobs: BTreeMap::new() };
        self.0.get(name).unwrap_or(&NONE)
    }

    /// Comes just before an object of the view is made, replaced or deleted.
    pub fn remove(&mut self, observed: &Observed, key: &TransportKey, kind: Kind, name: &str) {
        self.count(observed, key, (kind, name), u64::saturating_sub);
    }

    /// Comes just after that.
    pub fn add(&mut self, observed: &Observed, key: &TransportKey, kind: Kind, name: &str) {
        self.count(observed, key, (kind, name), u64::saturating_add);
    }

    fn count(&mut self, observed: &Observed, key: &TransportKey, (kind, name): (Kind, &str), step: Step) {
        if kind == Kind::Member || !observed.limits_lanes(&key.namespace) {
            return;
        }
        let objects = observed.transports.get(key);
        let namespace = self.0.entry(key.namespace.clone()).or_default();
        let mut job = namespace.jobs.remove(&key.name).unwrap_or_default();
        namespace.lane_sets -= u128::from(job.held());
        match kind {
            Kind::Transport => namespace.follow_transport(&mut job, objects),
            Kind::LaneSet => {
                if let Some(set) = objects.and_then(|objects| objects.lane_sets.get(name)) {
                    job.objects = step(job.objects, 1);
                    namespace.count_lanes(&set.spec, job.lanes, step);
                }
            }
            Kind::Summary => {
                if let Some(summary) = objects.and_then(|objects| objects.summaries.get(name)) {
                    job.summarized = step(job.summarized, summary.spec.lane_sets.into());
                    namespace.count_queue_pairs(&summary.spec.node, summary.spec.queue_pairs.into(), step);
                }
            }
            Kind::Member => {}
        }
        namespace.lane_sets += u128::from(job.held());
        if job != JobUsage::default() {
            namespace.jobs.insert(key.name.clone(), job);
        }
        if *namespace == NamespaceUsage::default() {
            self.0.remove(&key.namespace);
        }
    }
}
