//! One member's connection manager: it keeps one end of a lane set running for each `LaneSet` that names the member,
//! and for each that it [works out](super::pairs) with a peer.
//!
//! Observations may be stale or repeated. Each one ends in a comparison of what is with what should be, so none has to
//! arrive in time.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use fastrand::Rng;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use laneway_crds::provider::NodeSupport;
use laneway_crds::{Config, Epoch, LaneSet, Provider, Side, TransportMember, TransportStatus};
use laneway_dataplane::route::{Distances, RegistrationRequest};
use laneway_engine::Report;
use laneway_ipc::Geometry;
use laneway_ipc::descriptor::LaneSetId;
use laneway_ipc::message::{Identity, Incarnation, MemberConfig, PeerRole, ToMember};

use super::action::{Action, Attempt, Progress};
use super::ahead;
use super::announcement::Announcement;
use super::lane_set_ids::LaneSetIds;
use super::lanes::{self, LaneSetEnd};
use super::local_member::LocalMember;
use super::pairs::Pairs;
use super::peer_nodes::PeerNodes;
use super::recorded::{Recorded, RecordedPeer};
use super::roster::Roster;
use super::summary::Summary;
use crate::node::{Inventory, Location};

/// `C` is a connected lane, which the manager only passes from its driver on to the engine.
pub struct ConnectionManager<C> {
    local: LocalMember<C>,
    roster: Roster,
    /// The newest object seen for each peer.
    sets: BTreeMap<Incarnation, Arc<LaneSet>>,
    pairs: Pairs,
    summary: Summary,
    has_tcp: bool,
    has_inventory: bool,
    ends: BTreeMap<Incarnation, LaneSetEnd>,
    /// An id is free again once its end is finished.
    ids: LaneSetIds,
    timers: BTreeSet<(Instant, Incarnation)>,
    nodes: PeerNodes,
    recorded: Recorded,
    /// [`Self::peers_to_record`] may have changed.
    record_changed: bool,
}

impl<C> ConnectionManager<C> {
    /// `member` is the object of `me`, and `clock` is one moment on both clocks.
    pub fn new(
        me: Identity,
        member: &TransportMember,
        (epoch, config): (Epoch, Config),
        clock: (Instant, Timestamp),
        random: u64,
    ) -> Self {
        let config = Arc::new(config);
        let inventory = Inventory::default();
        let actions = VecDeque::new();
        Self {
            local: LocalMember {
                me,
                end: member.end(),
                transport: member.spec.transport.clone(),
                transport_uid: member.spec.transport_uid.clone(),
                epoch,
                config,
                inventory,
                near: Location::default(),
                actions,
                serial: random,
                rng: Rng::with_seed(random),
                in_band: false,
                rebuilds: Vec::new(),
                clock,
            },
            roster: Roster::default(),
            sets: BTreeMap::new(),
            pairs: Pairs::default(),
            summary: Summary::default(),
            has_tcp: false,
            has_inventory: false,
            ends: BTreeMap::new(),
            ids: LaneSetIds::default(),
            timers: BTreeSet::new(),
            nodes: PeerNodes::default(),
            recorded: Recorded::default(),
            record_changed: false,
        }
    }

    /// What the member's lanes should be close to. Without it, all ports are equally near.
    #[must_use]
    pub fn near(mut self, location: Location) -> Self {
        self.local.near = location;
        self
    }

    /// Whether the agent has an address for `Tcp` lanes.
    #[must_use]
    pub fn with_tcp(mut self, has_tcp: bool) -> Self {
        self.has_tcp = has_tcp;
        self
    }

    pub fn next_action(&mut self) -> Option<Action<C>> {
        self.local.actions.pop_front()
    }

    pub fn member_config(&self) -> MemberConfig {
        let config = &self.local.config;
        let me = &self.local.me.role;
        let connected = config.roles.iter().filter(|role| config.connection(me, &role.name).is_some());
        let roles = connected
            .map(|role| PeerRole { name: role.name.clone(), slot_sizes: self.local.slot_sizes(me, &role.name) });
        let dma_bufs = config.fabric.providers.contains(&Provider::Verbs);
        MemberConfig { request_timeout: config.request_timeout, roles: roles.collect(), dma_bufs }
    }

    pub fn registration_request(&self) -> RegistrationRequest {
        ahead::registration_request(&self.local)
    }

    pub fn distances(&self, gpu: &Location) -> Option<Distances> {
        ahead::distances(&self.local, gpu)
    }

    /// The names of the peers that the member wants on demand and needs the operator for, if they may have changed.
    pub fn changed_wants(&mut self) -> Option<Vec<String>> {
        self.roster.changed_wants(|node| self.local.config.lane_records.is_all() || self.summary.is_unreachable(node))
    }

    pub fn on_want(&mut self, peer: Incarnation, wanted: bool, now: Instant) {
        self.roster.want(peer, wanted);
        self.reconcile(peer, now);
    }

    /// The lane sets that need have no object, and of which the member is end a.
    pub fn lane_sets(&self) -> impl Iterator<Item = LaneSet> {
        self.pairs.iter().filter(|(_, pair)| pair.side == Side::A).filter_map(|(peer, pair)| {
            let mut set = self.ends.get(peer)?.view()?.clone();
            set.metadata.name = pair.set.as_ref()?.metadata.name.clone();
            Some(set)
        })
    }

    /// The lane set that a peer's end should serve.
    fn set(&self, peer: Incarnation) -> Option<&Arc<LaneSet>> {
        match self.local.config.lane_records.is_all() {
            true => self.sets.get(&peer),
            false => self.pairs.get(peer)?.set.as_ref(),
        }
    }

    /// The geometry that a region for this lane set must have, and its provider, if one has been asked for.
    pub fn awaited_region(&self, lane_set: LaneSetId) -> Option<(Geometry, Provider)> {
        self.ends.get(&self.ids.peer(lane_set)?)?.awaited_region()
    }

    /// The name of a lane set, unless it is being taken down.
    pub fn running_lane_set(&self, lane_set: LaneSetId) -> Option<&str> {
        let peer = self.ids.peer(lane_set)?;
        self.set(peer).filter(|_| self.ends.get(&peer).is_some_and(LaneSetEnd::is_active))?.metadata.name.as_deref()
    }

    pub fn on_transport(&mut self, (epoch, config): (Epoch, Config), now: Instant) {
        if epoch < self.local.epoch || (epoch == self.local.epoch && config == *self.local.config) {
            return;
        }
        self.local.epoch = epoch;
        self.local.config = Arc::new(config);
        self.local.act(Action::Tell(ToMember::Config(self.member_config())));
        self.roster.introduce_all(&mut self.local);
        self.pairs.on_config(&self.local);
        self.record_changed = true;
        self.summary.on_change(&self.pairs, now);
        self.review_support();
        self.reconcile_all(now);
    }

    /// What the Transport's status says beside its settings.
    pub fn on_status(&mut self, status: &TransportStatus, now: Instant) {
        if (self.local.in_band, &self.local.rebuilds) != (status.in_band, &status.rebuilds) {
            self.local.in_band = status.in_band;
            self.local.rebuilds.clone_from(&status.rebuilds);
            self.reconcile_all(now);
        }
    }

    pub fn on_inventory(&mut self, inventory: Inventory, now: Instant) {
        self.local.inventory = inventory;
        self.has_inventory = true;
        self.review_support();
        self.reconcile_all(now);
    }

    fn review_support(&mut self) {
        let LocalMember { inventory, config, .. } = &self.local;
        self.pairs.support = (self.has_inventory && !config.lane_records.is_all())
            .then(|| NodeSupport::new(&inventory.ports, &inventory.spec, self.has_tcp, &config.fabric));
    }

    pub fn on_member(&mut self, member: &TransportMember, exists: bool, now: Instant) {
        for peer in self.roster.observe(member, exists, now, &mut self.local) {
            self.record_changed |= self.sets.contains_key(&peer) || self.set(peer).is_some();
            self.recorded.on_member(peer);
            self.reconcile(peer, now);
        }
    }

    /// Every member that exists has been given to [`Self::on_member`].
    pub fn on_members_synced(&mut self, now: Instant) {
        for member in self.recorded.on_members_listed() {
            self.on_member(&member, false, now);
        }
        self.roster.synced(now);
    }

    pub fn on_lane_set(&mut self, set: Arc<LaneSet>, exists: bool, now: Instant) {
        let Some((peer, _)) = self.other_end(&set) else { return };
        let known = self.sets.get(&peer).filter(|known| known.metadata.uid == set.metadata.uid);
        if exists {
            self.record_changed |= known.is_none_or(|known| known.spec != set.spec);
            self.recorded.on_lane_set(peer);
            self.sets.insert(peer, set);
        } else if known.is_some() {
            self.record_changed = true;
            self.recorded.forget(peer);
            self.sets.remove(&peer);
        }
        self.reconcile(peer, now);
    }

    /// Every lane set that exists has been given to [`Self::on_lane_set`].
    pub fn on_lane_sets_synced(&mut self, now: Instant) {
        for peer in self.recorded.on_lane_sets_listed(|peer| self.sets.contains_key(peer)) {
            self.record_changed = true;
            self.sets.remove(&peer);
            self.reconcile(peer, now);
        }
    }

    /// The peers of the agent before this one. It comes before every observation.
    pub fn on_record(&mut self, peers: Vec<RecordedPeer>, now: Instant) {
        for recorded in peers {
            if let Some((peer, _)) = self.other_end(&recorded.lane_set) {
                self.recorded.insert(peer, recorded);
                self.reconcile(peer, now);
            }
        }
    }

    pub fn take_record_changed(&mut self) -> bool {
        std::mem::take(&mut self.record_changed)
    }

    /// What the next agent needs for [`Self::on_record`].
    pub fn peers_to_record(&self) -> Vec<RecordedPeer> {
        let unconfirmed = self.recorded.all_unconfirmed().map(|(peer, recorded)| (*peer, recorded.clone()));
        let mut peers = BTreeMap::from_iter(unconfirmed);
        let worked_out = self.pairs.iter().filter_map(|(peer, pair)| Some((peer, pair.set.as_ref()?)));
        for (&peer, set) in self.sets.iter().chain(worked_out) {
            if let Some(phase) = self.roster.phase(peer).or(peers.get(&peer).map(|it| it.phase)) {
                peers.insert(peer, RecordedPeer { phase, lane_set: set.clone() });
            }
        }
        peers.into_values().collect()
    }

    /// The control connection to a node has come up, perhaps in place of another, or has gone down.
    pub fn on_control(&mut self, node: &str, is_up: bool, now: Instant) {
        for peer in self.nodes.on_control(node, is_up, now) {
            self.reconcile(peer, now);
        }
    }

    /// `node` is the one whose agent has sent it.
    pub fn on_announcement(&mut self, node: &str, announcement: Announcement, now: Instant) {
        let peer = announcement.from;
        if announcement.transport_uid == self.local.transport_uid && self.nodes.hear(node, announcement) {
            self.confirm(peer, now);
            self.reconcile(peer, now);
        }
    }

    /// A recorded peer's own agent has shown that it lives. The record stands in for what no watch has given yet.
    fn confirm(&mut self, peer: Incarnation, now: Instant) {
        let Some(recorded) = self.recorded.forget(peer) else { return };
        let member = recorded.member(peer);
        if !self.roster.is_held(&member.name_any()) && self.recorded.stand_in_for_member(peer, &member) {
            self.roster.observe(&member, true, now, &mut self.local);
        }
        let had_object = recorded.lane_set.metadata.uid.is_some();
        if had_object && !self.sets.contains_key(&peer) && self.recorded.stand_in_for_lane_set(peer) {
            self.sets.insert(peer, recorded.lane_set);
        }
    }

    /// The peer of a lane set that has this member at one end, and its node.
    fn other_end<'a>(&self, set: &'a LaneSet) -> Option<(Incarnation, &'a str)> {
        let end = set.spec.end(lanes::side_of(set, &self.local)?.other());
        let peer = end.incarnation.parse().ok()?;
        (!self.roster.is_of_another(peer, &end.member)).then_some((peer, &end.node))
    }

    /// The member's answer to [`ToMember::Attach`].
    pub fn on_region(&mut self, lane_set: LaneSetId, outcome: Result<(), String>, now: Instant) {
        self.with_end(lane_set, now, |end, local| end.on_region(outcome, now, local));
    }

    pub fn on_progress(&mut self, attempt: Attempt, progress: Progress<C>, now: Instant) {
        self.with_end(attempt.connection.lane_set, now, |end, local| end.on_progress(attempt, progress, local));
    }

    /// `version` is the object's resourceVersion after the write, or `None` if that failed.
    pub fn on_published(&mut self, lane_set: LaneSetId, version: Option<&str>, now: Instant) {
        self.with_end(lane_set, now, |end, _| end.on_published(version, now));
    }

    pub fn on_report(&mut self, report: Report, now: Instant) {
        match report {
            Report::LaneReady { lane_set, .. }
            | Report::LaneDown { lane_set, .. }
            | Report::PeerLeft { lane_set }
            | Report::Detached { lane_set } => self.with_end(lane_set, now, |end, _| end.on_report(report)),
            Report::Parted | Report::Expelled { .. } => {}
        }
    }

    /// When [`Self::tick`] is due.
    pub fn deadline(&self) -> Option<Instant> {
        let timer = self.timers.first().map(|&(time, _)| time);
        [timer, self.roster.deadline(), self.summary.deadline()].into_iter().flatten().min()
    }

    pub fn tick(&mut self, now: Instant) {
        let mut due = self.roster.tick(now, &mut self.local);
        while self.timers.first().is_some_and(|&(time, _)| time <= now) {
            due.extend(self.timers.pop_first().map(|(_, peer)| peer));
        }
        for peer in due {
            self.reconcile(peer, now);
        }
        if self.summary.deadline().is_some_and(|time| time <= now) {
            let view = |peer| self.ends.get(&peer)?.view();
            if self.summary.pass(&self.pairs, &self.nodes, view, now, &mut self.local) {
                self.roster.review_wants();
            }
        }
    }

    fn with_end(&mut self, lane_set: LaneSetId, now: Instant, step: impl FnOnce(&mut LaneSetEnd, &mut LocalMember<C>)) {
        let Some(peer) = self.ids.peer(lane_set) else { return };
        if let Some(end) = self.ends.get_mut(&peer) {
            step(end, &mut self.local);
        }
        self.reconcile(peer, now);
    }

    fn reconcile_all(&mut self, now: Instant) {
        let peers = self.sets.keys().chain(self.ends.keys()).copied().chain(self.roster.peers());
        for peer in peers.chain(self.recorded.all_unconfirmed().map(|(peer, _)| *peer)).collect::<BTreeSet<_>>() {
            self.reconcile(peer, now);
        }
    }

    /// Brings up to date which node a peer is reached at, and its lane set if that needs no object.
    fn review_pair(&mut self, peer: Incarnation, now: Instant) {
        let before = self.pairs.get(peer).and_then(|pair| pair.set.clone());
        self.pairs.admit(peer, &self.roster, &self.local);
        let object = self.sets.get(&peer);
        let named = object.or(self.recorded.unconfirmed(peer).map(|recorded| &recorded.lane_set));
        let node = named.and_then(|set| self.other_end(set)).map(|(_, node)| node);
        self.nodes.place(peer, node.or(self.pairs.get(peer).map(|pair| pair.node())), now, &mut self.local);
        if !self.local.config.lane_records.is_all() {
            self.pairs.update(peer, object, self.nodes.heard(peer), &self.roster, &self.local);
            self.record_changed |= before.as_ref().map(Arc::as_ptr) != self.set(peer).map(Arc::as_ptr);
            self.summary.on_change(&self.pairs, now);
        }
    }

    /// An end serves one identity and epoch of a lane set. For any other it is closed, and a new one follows.
    fn reconcile(&mut self, peer: Incarnation, now: Instant) {
        self.review_pair(peer, now);
        let set = self.set(peer).cloned();
        let mut control = self.nodes.control(peer, self.pairs.offer(peer, &self.roster, &self.local));
        let identity = self.roster.identity(peer);
        let current = identity.and(set.as_ref());
        // Until the Transport has been seen in the lane set's epoch, the settings for it are unknown.
        let startable = current.filter(|set| set.spec.epoch == self.local.epoch);

        if let Some(end) = self.ends.get_mut(&peer) {
            match current.zip(control.as_mut()) {
                Some((set, control)) if end.serves(set) => end.reconcile(set, control, now, &mut self.local),
                Some((set, _)) if end.precedes(set) && startable.is_none() => {}
                _ => end.close(&mut self.local),
            }
            if !end.is_finished() {
                self.timers.extend(end.next_timer(now).map(|time| (time, peer)));
                return;
            }
            let lane_set = end.lane_set();
            self.local.act(Action::Tell(ToMember::Detach { lane_set }));
            self.local.act(Action::Release(lane_set));
            self.ids.release(lane_set);
            self.ends.remove(&peer);
        }
        let Some(mut control) = control else { return };
        if let (Some(set), Some(identity)) = (startable, identity)
            && let Some(side) = lanes::side_of(set, &self.local)
        {
            let Some(lane_set) = self.ids.allocate(peer) else { return };
            let is_recorded = set.metadata.uid.is_some() && self.recorded.stands_in_for_lane_set(peer);
            let mut end = LaneSetEnd::new(lane_set, set, is_recorded, side, identity, now, &mut self.local);
            end.reconcile(set, &mut control, now, &mut self.local);
            self.timers.extend(end.next_timer(now).map(|time| (time, peer)));
            self.ends.insert(peer, end);
        } else {
            control.announce(None, &mut self.local);
        }
    }
}
