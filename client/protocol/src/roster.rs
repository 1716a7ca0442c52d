//! The member's peers: who is there, who is ready, and who has gone.
//!
//! The member itself has a key too, so that it can be called. It is found when it is asked for, and is never listed.
//!
//! Gone is final. Having forgotten a peer's calls, we could not tell a resumed one from a new one.

mod lookups;
mod on_demand;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use laneway_ipc::message::{Identity, Incarnation, PeerRole, Phase};
use slotmap::SlotMap;

use self::lookups::Lookups;
use self::on_demand::OnDemand;
use crate::agent::Agent;
use crate::ops::{OpKind, Ops, Output};
use crate::{Error, ErrorKind, Micros, OpId, PeerKey, PeerQuery, PeerRef};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PeerEvent {
    Ready,
    Draining,
    Gone,
    Down,
    Up,
}

pub struct PeerState {
    pub identity: Arc<Identity>,
    pub phase: Phase,
    pub is_up: bool,
    /// Of its latest lane set.
    pub provider: Option<String>,
    has_been_up: bool,
    on_demand: bool,
    /// The present agent has named it.
    confirmed: bool,
}

impl PeerState {
    fn is_ready(&self) -> bool {
        self.phase == Phase::Ready && (self.on_demand || self.has_been_up)
    }
}

#[derive(Default)]
pub struct Roster {
    peers: SlotMap<PeerKey, PeerState>,
    by_incarnation: BTreeMap<Incarnation, PeerKey>,
    by_rank: BTreeMap<String, BTreeMap<u32, PeerKey>>,
    own: Option<PeerKey>,
    gone: BTreeSet<Incarnation>,
    lookups: Lookups,
    on_demand: OnDemand,
    events: VecDeque<(PeerEvent, PeerRef)>,
}

impl Roster {
    pub fn get(&self, key: PeerKey) -> Option<&PeerState> {
        self.peers.get(key)
    }

    pub fn peer_ref(&self, key: PeerKey) -> Option<PeerRef> {
        self.peers.get(key).map(|peer| PeerRef { key, identity: peer.identity.clone() })
    }

    pub fn key_of(&self, incarnation: Incarnation) -> Option<PeerKey> {
        self.by_incarnation.get(&incarnation).copied()
    }

    pub fn find(&self, query: &PeerQuery) -> Option<PeerKey> {
        match query {
            PeerQuery::Rank { role, rank } => self.by_rank.get(role)?.get(rank).copied(),
            PeerQuery::Incarnation(incarnation) => self.key_of(*incarnation),
        }
    }

    pub fn is_gone(&self, incarnation: Incarnation) -> bool {
        self.gone.contains(&incarnation)
    }

    /// In order of role and rank.
    pub fn ready_peers(&self) -> impl Iterator<Item = PeerRef> {
        self.by_rank.keys().flat_map(|role| self.ready_peers_of(role))
    }

    /// In order of rank.
    pub fn ready_peers_of(&self, role: &str) -> impl Iterator<Item = PeerRef> + use<'_> {
        let keys = self.by_rank.get(role).into_iter().flat_map(BTreeMap::values);
        keys.filter(|&&key| self.peers[key].is_ready()).filter_map(|&key| self.peer_ref(key))
    }

    pub(crate) fn poll_event(&mut self) -> Option<(PeerEvent, PeerRef)> {
        self.events.pop_front()
    }

    /// Adds a peer that is not ready yet. Whoever had its rank must have been removed.
    pub(crate) fn insert(&mut self, identity: Arc<Identity>) -> PeerKey {
        let key = self.peers.insert(PeerState {
            identity: identity.clone(),
            phase: Phase::Joining,
            is_up: false,
            provider: None,
            has_been_up: false,
            on_demand: false,
            confirmed: false,
        });
        self.by_incarnation.insert(identity.incarnation, key);
        self.by_rank.entry(identity.role.clone()).or_default().insert(identity.rank, key);
        key
    }

    pub(crate) fn insert_own(&mut self, identity: Arc<Identity>) -> PeerKey {
        let incarnation = identity.incarnation;
        let state = PeerState {
            identity,
            phase: Phase::Ready,
            is_up: true,
            provider: None,
            has_been_up: true,
            on_demand: false,
            confirmed: true,
        };
        let key = self.peers.insert(state);
        self.by_incarnation.insert(incarnation, key);
        *self.own.insert(key)
    }

    pub(crate) fn is_own(&self, key: PeerKey) -> bool {
        self.own == Some(key)
    }

    fn find_own(&self, query: &PeerQuery) -> Option<PeerRef> {
        let own = self.peer_ref(self.own?)?;
        let is_asked_for = match query {
            PeerQuery::Rank { role, rank } => *role == own.identity.role && *rank == own.identity.rank,
            PeerQuery::Incarnation(incarnation) => *incarnation == own.identity.incarnation,
        };
        is_asked_for.then_some(own)
    }

    pub(crate) fn on_present(&mut self, key: PeerKey, phase: Phase, on_demand: bool, ops: &mut Ops) {
        self.update(key, ops, |peer| {
            peer.phase = phase;
            peer.on_demand = on_demand;
            peer.confirmed = true;
        });
    }

    pub(crate) fn set_provider(&mut self, peer: Incarnation, name: String) {
        if let Some(key) = self.key_of(peer) {
            self.peers[key].provider = Some(name);
        }
    }

    pub(crate) fn set_up(&mut self, key: PeerKey, is_up: bool, ops: &mut Ops) {
        self.update(key, ops, |peer| {
            peer.is_up = is_up;
            peer.has_been_up |= is_up;
        });
    }

    /// Changes a peer, and reports whatever that comes to.
    fn update(&mut self, key: PeerKey, ops: &mut Ops, change: impl FnOnce(&mut PeerState)) {
        let Some(peer) = self.peers.get_mut(key) else { return };
        let was_up = peer.is_up;
        let was_ready = peer.is_ready();
        let was_draining = peer.phase == Phase::Draining;
        change(peer);

        let peer_ref = PeerRef { key, identity: peer.identity.clone() };
        if peer.is_up != was_up {
            self.events.push_back((if peer.is_up { PeerEvent::Up } else { PeerEvent::Down }, peer_ref.clone()));
        }
        if peer.is_ready() && !was_ready {
            self.events.push_back((PeerEvent::Ready, peer_ref.clone()));
            let Identity { role, rank, incarnation } = Identity::clone(&peer.identity);
            for query in [PeerQuery::Rank { role, rank }, PeerQuery::Incarnation(incarnation)] {
                for op in self.lookups.take(&query) {
                    ops.complete(op, Ok(Output::Peer(peer_ref.clone())));
                }
            }
        }
        if peer.phase == Phase::Draining && !was_draining {
            self.events.push_back((PeerEvent::Draining, peer_ref));
        }
    }

    /// Notes that an incarnation has gone, and gives the peer if it was one.
    pub(crate) fn remove(&mut self, incarnation: Incarnation, ops: &mut Ops) -> Option<PeerRef> {
        self.gone.insert(incarnation);
        for op in self.lookups.take(&PeerQuery::Incarnation(incarnation)) {
            ops.complete(op, Err(Error::peer_gone(format_args!("member {incarnation}"))));
        }
        let key = self.by_incarnation.remove(&incarnation)?;
        let identity = self.peers.remove(key)?.identity;
        self.by_rank.get_mut(&identity.role)?.remove(&identity.rank);
        self.on_demand.forget(key);
        let peer = PeerRef { key, identity };
        self.events.push_back((PeerEvent::Gone, peer.clone()));
        Some(peer)
    }

    /// Forgets every peer without an event, for when this member is closed.
    pub(crate) fn clear(&mut self) {
        self.peers.clear();
        self.by_incarnation.clear();
        self.by_rank.clear();
        self.on_demand = OnDemand::default();
    }

    pub(crate) fn on_agent_connected(&self, agent: &mut Agent) {
        self.on_demand.repeat_wants(agent);
    }

    /// The next agent must name each peer again.
    pub(crate) fn on_agent_lost(&mut self) {
        for (key, peer) in &mut self.peers {
            peer.confirmed = self.own == Some(key);
        }
    }

    /// The peers that the present agent has not named. Once its roster is complete, they have gone.
    pub(crate) fn unconfirmed(&self) -> Vec<Incarnation> {
        self.peers.values().filter(|peer| !peer.confirmed).map(|peer| peer.identity.incarnation).collect()
    }

    /// Ends `op` when the peer is ready. `roles` are those that this member's role is connected to.
    pub(crate) fn look_up(&mut self, op: OpId, query: PeerQuery, roles: &[PeerRole], ops: &mut Ops) {
        let ready = self.find(&query).filter(|&key| self.peers[key].is_ready());
        if let Some(own) = self.find_own(&query) {
            ops.complete(op, Ok(Output::Peer(own)));
        } else if let Err(error) = self.check_query(&query, roles) {
            ops.complete(op, Err(error));
        } else if let Some(peer) = ready.and_then(|key| self.peer_ref(key)) {
            ops.complete(op, Ok(Output::Peer(peer)));
        } else {
            ops.assign(op, OpKind::FindPeer(Box::new(query.clone())));
            self.lookups.insert(query, op);
        }
    }

    pub(crate) fn withdraw_lookup(&mut self, op: OpId, query: &PeerQuery) {
        self.lookups.remove(query, op);
    }

    /// Fails the lookups of roles that are no longer connected.
    pub(crate) fn on_roles(&mut self, roles: &[PeerRole], ops: &mut Ops) {
        for query in self.lookups.queries() {
            let Err(error) = self.check_query(&query, roles) else { continue };
            for op in self.lookups.take(&query) {
                ops.complete(op, Err(error.clone()));
            }
        }
    }

    /// Fails if no peer can ever answer the query.
    fn check_query(&self, query: &PeerQuery, roles: &[PeerRole]) -> Result<(), Error> {
        match query {
            PeerQuery::Rank { role, .. } if !roles.iter().any(|known| known.name == *role) => {
                let known: Vec<_> = roles.iter().map(|role| &role.name).collect();
                let message = format!(
                    "this member's role is not connected to a role {role:?}, only to {known:?}; \
                     see connectsTo in the Transport"
                );
                Err(Error::new(ErrorKind::Denied, message))
            }
            PeerQuery::Incarnation(id) if self.is_gone(*id) => Err(Error::peer_gone(format_args!("member {id}"))),
            _ => Ok(()),
        }
    }

    /// Called for each call and transfer. It also covers a peer that an edit makes on-demand later.
    #[inline]
    pub(crate) fn note_use(&mut self, key: PeerKey, now: Micros, agent: &mut Agent) {
        if let Some(peer) = self.peers.get(key).filter(|_| !self.is_own(key)) {
            self.on_demand.note_use(key, peer.identity.incarnation, now, agent);
        }
    }

    #[inline]
    pub(crate) fn has_events(&self) -> bool {
        !self.events.is_empty()
    }

    pub(crate) fn next_timeout(&self) -> Micros {
        self.on_demand.next_sweep()
    }

    /// Lets go of the on-demand lane sets that have been idle for long enough.
    pub(crate) fn tick(&mut self, now: Micros, is_busy: impl Fn(PeerKey, Incarnation) -> bool, agent: &mut Agent) {
        self.on_demand.sweep(now, is_busy, agent);
    }
}
