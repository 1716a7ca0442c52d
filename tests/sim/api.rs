//! The API server: objects with versions, and watches that lag.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use fastrand::Rng;
use kube::ResourceExt;
use kube::api::ObjectMeta;
use laneway_crds::{
    LaneRecords, LaneSet, LaneState, LaneSummary, REBUILD_ANNOTATION, RESTART_ANNOTATION, Transport, TransportMember,
    TransportSpec,
};
use serde_json::json;

use crate::world::{MS, Process, Queue, Time, World};

pub const TRANSPORT_UID: &str = "transport-uid";

#[derive(Clone)]
pub enum Object {
    Transport(Arc<Transport>),
    Member(Arc<TransportMember>),
    LaneSet(Arc<LaneSet>),
    Summary(Arc<LaneSummary>),
}

impl Object {
    /// Without the fields that the release's types lack.
    pub fn as_released(&self) -> Self {
        match self {
            Self::Transport(transport) => {
                let mut transport = Transport::clone(transport);
                let active = transport.status.iter_mut().flat_map(|status| &mut status.active);
                active.chain([&mut transport.spec]).for_each(|spec| spec.lane_records = LaneRecords::All);
                Self::Transport(Arc::new(transport))
            }
            Self::LaneSet(set) => {
                let mut set = LaneSet::clone(set);
                set.spec.pair_id = None;
                Self::LaneSet(Arc::new(set))
            }
            other => other.clone(),
        }
    }
}

/// An object and whether it exists, or else the end of a list.
type WatchEvent = Option<(Object, bool)>;

pub struct Api {
    pub transport: Arc<Transport>,
    pub members: BTreeMap<String, Arc<TransportMember>>,
    pub lane_sets: BTreeMap<String, Arc<LaneSet>>,
    pub summaries: BTreeMap<String, Arc<LaneSummary>>,
    pub away_until: Time,
    /// The events of watches that wait for the API server to come back, in order.
    held: Vec<(Process, Queue, WatchEvent)>,
    /// The processes that have started since it went away.
    unlisted: BTreeSet<Process>,
    version: u64,
}

/// A mesh, so that every member calls and serves every other.
pub fn random_spec(rng: &mut Rng) -> TransportSpec {
    let selector = json!({"matchLabels": {"app": "node"}});
    let role = json!({"name": "node", "selector": selector, "replicas": 3, "connectsTo": [{"role": "node"}]});
    let spec = json!({
        "roles": [role],
        "lanes": rng.u32(1..=3),
        "slotsPerLane": rng.u32(1..=3),
        "requestSlotSize": rng.usize(64..2500),
        "responseSlotSize": rng.usize(1200..2500),
        "fabric": {"trafficClass": rng.u8(..2)},
        "laneRecords": rng.choice(["All", "Unhealthy"]),
    });
    serde_json::from_value(spec).unwrap()
}

pub fn metadata(name: &str) -> ObjectMeta {
    ObjectMeta { name: Some(name.into()), namespace: Some("default".into()), ..ObjectMeta::default() }
}

impl Api {
    pub fn new(rng: &mut Rng) -> Self {
        let metadata = ObjectMeta { uid: Some(TRANSPORT_UID.into()), generation: Some(1), ..metadata("job") };
        let transport = Arc::new(Transport { metadata, spec: random_spec(rng), status: None });
        Self {
            transport,
            members: BTreeMap::new(),
            lane_sets: BTreeMap::new(),
            summaries: BTreeMap::new(),
            away_until: 0,
            held: Vec::new(),
            unlisted: BTreeSet::new(),
            version: 0,
        }
    }

    /// `sets` are the objects, and the lane sets that have none.
    pub fn is_at_rest(&self, members: usize, sets: &[Arc<LaneSet>], is_operator_old: bool) -> bool {
        let Some(status) = &self.transport.status else { return false };
        let is_ready = |set: &Arc<LaneSet>| {
            let settled = |lane: usize| {
                let spec = &set.spec.lanes[lane];
                spec.requested_rebuilds == status.requested_rebuilds && set.generation(lane) == Some(spec.generation)
            };
            Some(set.spec.epoch) == status.epoch
                && (0..set.spec.lanes.len()).all(|lane| settled(lane) && set.lane_state(lane) == LaneState::Ready)
        };
        let is_adopted = |active: &TransportSpec| {
            let lane_records = if is_operator_old { active.lane_records } else { self.transport.spec.lane_records };
            *active == TransportSpec { lane_records, ..self.transport.spec.clone() }
        };
        status.active.as_ref().is_some_and(is_adopted)
            && status.restart_request == self.transport.request(RESTART_ANNOTATION)
            && status.rebuild_request == self.transport.request(REBUILD_ANNOTATION)
            && (self.members.len(), sets.len()) == (members, members * (members - 1) / 2)
            && sets.iter().all(is_ready)
            && status.ready_lanes as usize == sets.iter().map(|set| set.spec.lanes.len()).sum::<usize>()
            && status.lanes == status.ready_lanes
    }

    fn stamp(&mut self, metadata: &mut ObjectMeta) {
        self.version += 1;
        metadata.resource_version = Some(self.version.to_string());
        metadata.uid.get_or_insert_with(|| format!("uid-{}", self.version));
    }
}

impl World {
    pub fn store_transport(&mut self, mut transport: Transport) {
        self.api.stamp(&mut transport.metadata);
        self.api.transport = Arc::new(transport);
        self.announce(&Object::Transport(self.api.transport.clone()), true);
    }

    pub fn store_member(&mut self, mut member: TransportMember) {
        member.metadata.uid = self.api.members.get(&member.name_any()).and_then(|stored| stored.uid());
        self.api.stamp(&mut member.metadata);
        let member = Arc::new(member);
        self.api.members.insert(member.name_any(), member.clone());
        self.announce(&Object::Member(member), true);
    }

    pub fn store_lane_set(&mut self, mut set: LaneSet) {
        if let Some(before) = self.api.lane_sets.get(&set.name_any()) {
            let mut lanes = before.spec.lanes.iter().zip(&set.spec.lanes);
            assert!(
                before.spec.epoch <= set.spec.epoch
                    && lanes.all(|(before, after)| before.generation <= after.generation)
            );
        }
        self.api.stamp(&mut set.metadata);
        let set = Arc::new(set);
        self.api.lane_sets.insert(set.name_any(), set.clone());
        self.announce(&Object::LaneSet(set), true);
    }

    pub fn delete_member(&mut self, name: &str) {
        if let Some(member) = self.api.members.remove(name) {
            self.announce(&Object::Member(member), false);
        }
    }

    pub fn delete_lane_set(&mut self, name: &str) {
        if let Some(set) = self.api.lane_sets.remove(name) {
            self.announce(&Object::LaneSet(set), false);
        }
    }

    /// `None` deletes it.
    pub fn store_summary(&mut self, name: &str, summary: Option<LaneSummary>) {
        match summary {
            Some(mut summary) => {
                self.api.stamp(&mut summary.metadata);
                self.api.summaries.insert(name.into(), Arc::new(summary));
                self.announce(&Object::Summary(self.api.summaries[name].clone()), true);
            }
            None => {
                let deleted = self.api.summaries.remove(name);
                deleted.into_iter().for_each(|summary| self.announce(&Object::Summary(summary), false));
            }
        }
    }

    fn announce(&mut self, object: &Object, exists: bool) {
        let operators = (0..self.operators.len()).map(Process::Operator);
        for watcher in operators.chain(self.agents.keys().copied().map(Process::Agent)).collect::<Vec<_>>() {
            self.show(watcher, object.clone(), exists);
        }
    }

    /// Starts a process's watches.
    pub fn list(&mut self, watcher: Process) {
        self.api.held.retain(|(earlier, ..)| *earlier != watcher);
        if self.now < self.api.away_until {
            self.api.unlisted.insert(watcher);
            return;
        }
        self.api.unlisted.remove(&watcher);
        let members = self.api.members.values().cloned().map(Object::Member);
        let sets = self.api.lane_sets.values().cloned().map(Object::LaneSet);
        let summaries = self.api.summaries.values().cloned().map(Object::Summary);
        let transport = Object::Transport(self.api.transport.clone());
        for object in members.chain(sets).chain(summaries).chain([transport]).collect::<Vec<_>>() {
            self.show(watcher, object, true);
        }
        self.on_watch(watcher, Queue::Members, None);
        self.on_watch(watcher, Queue::LaneSets, None);
    }

    fn show(&mut self, watcher: Process, object: Object, exists: bool) {
        let queue = match object {
            Object::Transport(_) => Queue::Transports,
            Object::Member(_) => Queue::Members,
            Object::LaneSet(_) => Queue::LaneSets,
            Object::Summary(_) => Queue::Summaries,
        };
        self.on_watch(watcher, queue, Some((object, exists)));
    }

    fn on_watch(&mut self, watcher: Process, queue: Queue, event: WatchEvent) {
        if self.api.unlisted.contains(&watcher) {
            return;
        }
        if self.now < self.api.away_until || !self.api.held.is_empty() {
            return self.api.held.push((watcher, queue, event));
        }
        self.send(watcher, queue, 5 * MS, move |world| match (watcher, event) {
            (Process::Operator(index), Some((object, exists))) => world.operator_sees(index, object, exists),
            (Process::Operator(_), None) => {}
            (Process::Agent(index) | Process::Library(index), Some((object, exists))) => {
                world.agent_sees(index, object, exists)
            }
            (Process::Agent(index) | Process::Library(index), None) => world.agent_has_listed(index, queue),
        });
    }

    pub fn take_api_away_until(&mut self, time: Time) {
        self.api.away_until = time;
        if time < Time::MAX {
            self.after(time - self.now, |world| {
                for (watcher, queue, event) in std::mem::take(&mut world.api.held) {
                    world.on_watch(watcher, queue, event);
                }
                for watcher in world.api.unlisted.clone() {
                    world.list(watcher);
                }
            });
        }
    }

    /// A request takes effect some time after it is made, even if its maker has died
    /// since. It may fail without effect, or take effect and be reported as failed.
    pub fn request<T: 'static>(
        &mut self,
        by: Process,
        effect: impl FnOnce(&mut Self) -> Option<T> + 'static,
        answer: impl FnOnce(&mut Self, Option<T>) + 'static,
    ) {
        let outcome = std::rc::Rc::new(std::cell::Cell::new(None));
        let result = outcome.clone();
        let there = self.delay(2 * MS);
        let back = self.delay(2 * MS);
        self.after(there, move |world| {
            if world.now >= world.api.away_until {
                result.set(effect(world).filter(|_| world.calm || !world.one_in(30)));
            }
        });
        self.within(by, there + back, move |world| answer(world, outcome.take()));
    }
}
