//! One member's side of the control path: from what the API says, to what its
//! library, its engine and its providers should do, and back.
//!
//! No I/O and no clock. Observations may be stale or repeated. Each ends in a
//! comparison of what is with what should be, so none has to arrive in time.

mod end;
mod publish;
mod rail;
mod roster;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use laneway_crds::{Config, Epoch, Generation, Half, LaneSet, LaneStatus, Provider, Side, TransportMember};
use laneway_dataplane::route::Route;
use laneway_engine::{Command, ConnectionId, Fault, Report};
use laneway_ipc::descriptor::LaneSetId;
use laneway_ipc::message::{Identity, Incarnation, MemberConfig, PeerRole, ToMember};
use laneway_ipc::{Geometry, SlotSizes};

use self::end::End;
use self::roster::Roster;
use crate::node::Inventory;
use crate::topology::Place;

/// One try at making a lane's connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Attempt {
    pub connection: ConnectionId,
    /// Never repeats, unlike the link's id and the lane's generation.
    pub serial: u64,
}

#[derive(Clone, Debug)]
pub struct Opening {
    pub attempt: Attempt,
    /// With the lane, these three are its identity.
    pub lane_set_uid: String,
    pub epoch: Epoch,
    pub generation: Generation,
    pub provider: Provider,
    /// For `Verbs`.
    pub route: Option<Route>,
    /// What end a has published, at end b.
    pub peer: Option<LaneStatus>,
}

/// How far an attempt has got.
#[derive(Debug)]
pub enum Progress<W> {
    /// What to publish. At end b, the connection can receive from now on.
    Opened(LaneStatus),
    Connected(W),
    Failed(Fault),
}

#[derive(Clone, Debug)]
pub struct Publication {
    pub lane_set: LaneSetId,
    pub name: String,
    pub uid: String,
    pub side: Side,
    pub half: Half,
}

#[derive(Debug)]
pub enum Action<W> {
    Tell(ToMember),
    Command(Command<W>),
    /// Answer with [`Lanes::on_progress`].
    Open(Opening),
    /// What end b has published, for an attempt of end a's that is open.
    Connect(Attempt, LaneStatus),
    Abort(Attempt),
    /// Answer with [`Lanes::on_published`].
    Publish(Publication),
    /// The link's region is no longer needed.
    Release(LaneSetId),
}

/// What all the ends of a member work with.
struct Context<W> {
    me: Identity,
    transport_uid: String,
    epoch: Epoch,
    config: Arc<Config>,
    inventory: Inventory,
    near: Place,
    actions: VecDeque<Action<W>>,
    /// Starts at a random number.
    serial: u64,
}

impl<W> Context<W> {
    fn next_serial(&mut self) -> u64 {
        self.serial = self.serial.wrapping_add(1);
        self.serial
    }

    fn act(&mut self, action: Action<W>) {
        self.actions.push_back(action);
    }

    fn slot_sizes(&self, caller: &str, callee: &str) -> SlotSizes {
        let (request, response) = self.config.slot_sizes(caller, callee);
        SlotSizes { request, response }
    }

    fn geometry(&self, peer_role: &str) -> Geometry {
        Geometry {
            slots: self.config.lanes * self.config.slots_per_lane,
            outgoing: self.slot_sizes(&self.me.role, peer_role),
            incoming: self.slot_sizes(peer_role, &self.me.role),
        }
    }
}

pub struct Lanes<W> {
    cx: Context<W>,
    roster: Roster,
    /// The newest lane set seen for each peer.
    sets: BTreeMap<Incarnation, Arc<LaneSet>>,
    ends: BTreeMap<Incarnation, End>,
    /// The peer of each link. An id is free again once its end is finished.
    lane_sets: Vec<Option<Incarnation>>,
    timers: BTreeSet<(Instant, Incarnation)>,
}

impl<W> Lanes<W> {
    pub fn new(me: Identity, transport_uid: String, (epoch, config): (Epoch, Config), random: u64) -> Self {
        let (config, inventory, actions) = (Arc::new(config), Inventory::default(), VecDeque::new());
        Self {
            cx: Context {
                me,
                transport_uid,
                epoch,
                config,
                inventory,
                near: Place::default(),
                actions,
                serial: random,
            },
            roster: Roster::default(),
            sets: BTreeMap::new(),
            ends: BTreeMap::new(),
            lane_sets: Vec::new(),
            timers: BTreeSet::new(),
        }
    }

    /// What the member's lanes should be close to. Without it, all ports are equally near.
    #[must_use]
    pub fn near(mut self, place: Place) -> Self {
        self.cx.near = place;
        self
    }

    pub fn next_action(&mut self) -> Option<Action<W>> {
        self.cx.actions.pop_front()
    }

    pub fn member_config(&self) -> MemberConfig {
        let (config, me) = (&self.cx.config, &self.cx.me.role);
        let connected = config.roles.iter().filter(|role| config.connection(me, &role.name).is_some());
        let roles =
            connected.map(|role| PeerRole { name: role.name.clone(), slot_sizes: self.cx.slot_sizes(me, &role.name) });
        let dma_bufs = config.fabric.providers.contains(&Provider::Verbs);
        MemberConfig { request_timeout: config.request_timeout, roles: roles.collect(), dma_bufs }
    }

    /// The names of the peers that the member wants, and that are connected on demand, if they may have changed.
    pub fn changed_wants(&mut self) -> Option<Vec<String>> {
        self.roster.changed_wants()
    }

    pub fn on_want(&mut self, peer: Incarnation, wanted: bool) {
        self.roster.want(peer, wanted);
    }

    /// The geometry that a region for this link must have, if one has been asked for.
    pub fn awaited_geometry(&self, lane_set: LaneSetId) -> Option<Geometry> {
        self.ends.get(&(*self.lane_sets.get(lane_set.index())?)?)?.awaited_geometry()
    }

    /// The name of a link's lane set, unless that is being taken down.
    pub fn running_lane_set(&self, lane_set: LaneSetId) -> Option<&str> {
        let peer = (*self.lane_sets.get(lane_set.index())?)?;
        self.sets.get(&peer).filter(|_| self.ends.get(&peer).is_some_and(End::is_active))?.metadata.name.as_deref()
    }

    pub fn on_transport(&mut self, (epoch, config): (Epoch, Config), now: Instant) {
        if epoch < self.cx.epoch || (epoch == self.cx.epoch && config == *self.cx.config) {
            return;
        }
        (self.cx.epoch, self.cx.config) = (epoch, Arc::new(config));
        self.cx.act(Action::Tell(ToMember::Terms(self.member_config())));
        self.roster.introduce_all(&mut self.cx);
        self.reconcile_all(now);
    }

    pub fn on_inventory(&mut self, inventory: Inventory, now: Instant) {
        self.cx.inventory = inventory;
        self.reconcile_all(now);
    }

    pub fn on_member(&mut self, member: &TransportMember, exists: bool, now: Instant) {
        for peer in self.roster.observe(member, exists, now, &mut self.cx) {
            self.reconcile(peer, now);
        }
    }

    /// Every member that exists has been given to [`Self::on_member`].
    pub fn on_members_synced(&mut self, now: Instant) {
        self.roster.synced(now);
    }

    pub fn on_lane_set(&mut self, set: Arc<LaneSet>, exists: bool, now: Instant) {
        let Some(side) = end::side_of(&set, &self.cx) else { return };
        let Ok(peer) = set.spec.end(side.other()).incarnation.parse() else { return };
        if exists {
            self.sets.insert(peer, set);
        } else if self.sets.get(&peer).is_some_and(|known| known.metadata.uid == set.metadata.uid) {
            self.sets.remove(&peer);
        }
        self.reconcile(peer, now);
    }

    /// The member's answer to [`ToMember::Attach`].
    pub fn on_region(&mut self, lane_set: LaneSetId, outcome: Result<(), String>, now: Instant) {
        self.with_end(lane_set, now, |end, cx| end.on_region(outcome, now, cx));
    }

    pub fn on_progress(&mut self, attempt: Attempt, progress: Progress<W>, now: Instant) {
        self.with_end(attempt.connection.lane_set, now, |end, cx| end.on_progress(attempt, progress, cx));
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
        self.timers.first().map(|&(time, _)| time).into_iter().chain(self.roster.deadline()).min()
    }

    pub fn tick(&mut self, now: Instant) {
        let mut due = self.roster.tick(now, &mut self.cx);
        while self.timers.first().is_some_and(|&(time, _)| time <= now) {
            due.extend(self.timers.pop_first().map(|(_, peer)| peer));
        }
        due.into_iter().for_each(|peer| self.reconcile(peer, now));
    }

    fn with_end(&mut self, lane_set: LaneSetId, now: Instant, step: impl FnOnce(&mut End, &mut Context<W>)) {
        let Some(&Some(peer)) = self.lane_sets.get(lane_set.index()) else { return };
        if let Some(end) = self.ends.get_mut(&peer) {
            step(end, &mut self.cx);
        }
        self.reconcile(peer, now);
    }

    fn reconcile_all(&mut self, now: Instant) {
        self.sets.keys().copied().collect::<Vec<_>>().into_iter().for_each(|peer| self.reconcile(peer, now));
    }

    /// An end serves one UID and epoch of a lane set. For any other it is closed, and a new one follows.
    fn reconcile(&mut self, peer: Incarnation, now: Instant) {
        let (set, identity) = (self.sets.get(&peer), self.roster.identity(peer));
        let current = identity.and(set);
        // Until the Transport has been seen in the lane set's epoch, the settings for it are unknown.
        let startable = current.filter(|set| set.spec.epoch == self.cx.epoch);

        if let Some(end) = self.ends.get_mut(&peer) {
            match current {
                Some(set) if end.serves(set) && !end.wants_another_try(set, now) => {
                    end.reconcile(set, now, &mut self.cx)
                }
                Some(set) if end.precedes(set) && startable.is_none() => {}
                _ => end.close(&mut self.cx),
            }
            if !end.is_finished() {
                return self.timers.extend(end.deadline().filter(|&time| time > now).map(|time| (time, peer)));
            }
            let lane_set = end.lane_set();
            self.cx.act(Action::Tell(ToMember::Detach { lane_set }));
            self.cx.act(Action::Release(lane_set));
            self.lane_sets[lane_set.index()] = None;
            self.ends.remove(&peer);
        }
        if let (Some(set), Some(identity)) = (startable, identity)
            && let Some(side) = end::side_of(set, &self.cx)
        {
            let index = self.lane_sets.iter().position(Option::is_none).unwrap_or(self.lane_sets.len());
            let Ok(lane_set) = index.try_into().map(LaneSetId) else { return };
            self.lane_sets.resize(self.lane_sets.len().max(index + 1), None);
            self.lane_sets[index] = Some(peer);
            let mut end = End::new(lane_set, set, side, identity, now, &mut self.cx);
            end.reconcile(set, now, &mut self.cx);
            self.timers.extend(end.deadline().filter(|&time| time > now).map(|time| (time, peer)));
            self.ends.insert(peer, end);
        }
    }
}
