//! The member's peers: their coming and going, and their requests.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::task::{Poll, Waker};

use laneway_ipc::Region;
use laneway_ipc::descriptor::{Descriptor, LaneSetId};
use laneway_ipc::message::{Identity, Incarnation, Phase, ToAgent};

use super::mail::Backlog;
use super::{State, Ticket};
use crate::blocking::is_nobody;
use crate::calls::{Answer, Body, CallId, Conversation, Effects, Incoming, Micros, NEVER};
use crate::{Error, ErrorKind};

/// An on-demand lane set is let go after between one and two of these without a call.
const IDLE: Micros = 60_000_000;

slotmap::new_key_type! {
    pub struct PeerKey;
    pub struct Subscription;
}

pub(super) struct PeerState {
    pub identity: Arc<Identity>,
    pub phase: Phase,
    pub conversation: Conversation<Ticket>,
    pub backlog: Backlog,
    on_demand: bool,
    /// When it was last called, while we want a lane set to it on demand.
    used: Option<Micros>,
    has_been_up: bool,
    /// The present agent has named it.
    confirmed: bool,
    /// It is in [`State::serving`].
    queued: bool,
}

impl PeerState {
    fn is_ready(&self) -> bool {
        self.phase == Phase::Ready && (self.on_demand || self.has_been_up)
    }
}

#[derive(Clone, Copy)]
pub enum Change {
    Ready,
    Draining,
    Gone,
    Down,
    Up,
}

#[derive(Default)]
pub(super) struct Subscriber {
    queue: VecDeque<(Change, PeerKey, Arc<Identity>)>,
    pub waker: Option<Waker>,
}

pub(super) fn peer_gone(peer: &dyn std::fmt::Display) -> Error {
    Error::new(ErrorKind::PeerGone, format!("{peer} has left, crashed or been replaced; ask for the peer again"))
}

impl State {
    pub fn ready_peers(&self) -> impl Iterator<Item = (PeerKey, &Arc<Identity>)> {
        self.peers.iter().filter(|(_, peer)| peer.is_ready()).map(|(key, peer)| (key, &peer.identity))
    }

    fn announce(&mut self, change: Change, key: PeerKey, identity: &Arc<Identity>) {
        for subscriber in self.subscribers.values_mut() {
            subscriber.queue.push_back((change, key, identity.clone()));
            self.wakers.extend(subscriber.waker.take());
        }
    }

    /// Changes a peer, and announces whatever that comes to.
    pub(super) fn update(&mut self, key: PeerKey, change: impl FnOnce(&mut PeerState, &mut Effects<Ticket>)) {
        let Some(peer) = self.peers.get_mut(key) else { return };
        let view = |peer: &PeerState| [peer.conversation.is_up(), peer.is_ready(), peer.phase == Phase::Draining];
        let before = view(peer);
        change(peer, &mut self.effects);
        peer.has_been_up |= peer.conversation.is_up();
        if peer.conversation.has_requests() && !std::mem::replace(&mut peer.queued, true) {
            self.serving.push_back(key);
            self.wakers.append(&mut self.servers);
        }
        let after = view(peer);
        if before != after {
            let identity = peer.identity.clone();
            let rose = |index: usize| after[index] && !before[index];
            let fell = before[0] && !after[0];
            for (happened, change) in
                [(fell, Change::Down), (rose(0), Change::Up), (rose(1), Change::Ready), (rose(2), Change::Draining)]
            {
                if happened {
                    self.announce(change, key, &identity);
                }
            }
        }
        self.fetch_requests(key);
        self.collect_mail(key);
    }

    pub(super) fn on_peer_descriptor(&mut self, key: PeerKey, descriptor: Descriptor, now: Micros) {
        if let (Descriptor::Up { lane_set, up_seq }, Some(peer)) = (descriptor, self.peers.get(key)) {
            self.transfers.on_up(peer.identity.incarnation, lane_set, up_seq, &mut self.effects.descriptors);
        }
        match (descriptor, self.peers.get(key)) {
            (Descriptor::Left { .. }, Some(peer)) => self.on_gone(peer.identity.incarnation),
            _ => self.update(key, |peer, effects| peer.conversation.handle(descriptor, now, effects)),
        }
    }

    pub fn on_present(&mut self, identity: Identity, phase: Phase, on_demand: bool, now: Micros) {
        if self.closed.is_some() || self.gone.contains(&identity.incarnation) {
            return;
        }
        let awaited = self.transfers.any_for(identity.incarnation);
        let key = self.by_incarnation.get(&identity.incarnation).copied().unwrap_or_else(|| self.add_peer(identity));
        self.update(key, |peer, _| (peer.phase, peer.on_demand, peer.confirmed) = (phase, on_demand, true));
        if awaited {
            self.note_use(key, now);
        }
    }

    fn add_peer(&mut self, identity: Identity) -> PeerKey {
        let same_rank = |peer: &&PeerState| peer.identity.role == identity.role && peer.identity.rank == identity.rank;
        if let Some(replaced) = self.peers.values().find(same_rank) {
            self.on_gone(replaced.identity.incarnation);
        }
        let mut conversation = Conversation::new(&identity);
        if self.phase == Phase::Draining {
            conversation.drain();
        }
        let incarnation = identity.incarnation;
        let key = self.peers.insert(PeerState {
            identity: Arc::new(identity),
            phase: Phase::Joining,
            conversation,
            backlog: Backlog::default(),
            on_demand: false,
            used: None,
            has_been_up: false,
            confirmed: false,
            queued: false,
        });
        self.by_incarnation.insert(incarnation, key);
        key
    }

    pub fn on_gone(&mut self, incarnation: Incarnation) {
        self.gone.insert(incarnation);
        self.transfers.stop_all(Some(incarnation), &mut self.effects.descriptors);
        let Some(key) = self.by_incarnation.remove(&incarnation) else { return };
        let Some(peer) = self.peers.remove(key) else { return };
        if let Some(lane_set) = peer.conversation.lane_set() {
            self.by_link.remove(&lane_set);
        }
        let last = peer.conversation.end(&peer_gone(&peer.identity), &mut self.effects);
        self.close_mail(key, &peer.identity, last);
        self.wake_draining_servers();
        self.announce(Change::Gone, key, &peer.identity);
    }

    /// Whoever the new agent has not named left while no agent was there.
    pub fn on_roster_complete(&mut self) {
        let missing = self.peers.values().filter(|peer| !peer.confirmed).map(|peer| peer.identity.incarnation);
        missing.collect::<Vec<_>>().into_iter().for_each(|incarnation| self.on_gone(incarnation));
    }

    pub fn on_attach(&mut self, lane_set: LaneSetId, peer: &Identity, region: std::io::Result<(Region, OwnedFd)>) {
        let reason = match (self.by_incarnation.get(&peer.incarnation), region) {
            (Some(&key), Ok((region, fd))) => {
                if let Some(before) = self.peers.get(key).and_then(|peer| peer.conversation.lane_set()) {
                    self.by_link.remove(&before);
                }
                self.by_link.insert(lane_set, key);
                self.update(key, |peer, _| peer.conversation.attach(lane_set, Arc::new(region)));
                return self.tell(ToAgent::Region { lane_set }, Some(Arc::new(fd)));
            }
            (None, _) => format!("it was told that {peer} is gone, which is final; restart {peer}"),
            (_, Err(error)) => format!("it cannot allocate its slots: {error}; raise the pod's memory limit"),
        };
        self.tell(ToAgent::NoRegion { lane_set, reason }, None);
    }

    pub fn on_detach(&mut self, lane_set: LaneSetId) {
        self.transfers.on_fenced(Some(lane_set), &mut self.effects.descriptors);
        self.drop_region(lane_set);
    }

    fn drop_region(&mut self, lane_set: LaneSetId) {
        if let Some(key) = self.by_link.remove(&lane_set) {
            self.update(key, |peer, _| peer.conversation.detach());
        }
    }

    pub(super) fn repeat_wants(&mut self) {
        let wanted = self.peers.values().filter(|peer| peer.used.is_some()).map(|peer| peer.identity.incarnation);
        for peer in wanted.collect::<Vec<_>>() {
            self.tell(ToAgent::Want { peer, wanted: true }, None);
        }
    }

    /// When the agent has gone: no link is left, and the next agent must name each peer again.
    pub(super) fn doubt_peers(&mut self) {
        self.by_link.keys().copied().collect::<Vec<_>>().into_iter().for_each(|lane_set| self.drop_region(lane_set));
        self.peers.values_mut().for_each(|peer| peer.confirmed = false);
    }

    /// Called for each call. It also covers a peer that an edit makes on-demand later.
    pub(super) fn note_use(&mut self, key: PeerKey, now: Micros) {
        let Some(peer) = self.peers.get_mut(key) else { return };
        if peer.used.replace(now).is_none() {
            let peer = peer.identity.incarnation;
            self.tell(ToAgent::Want { peer, wanted: true }, None);
            self.next_sweep = self.next_sweep.min(now + IDLE);
            self.wake_driver_by(self.next_sweep);
        }
    }

    pub(super) fn release_idle_peers(&mut self, now: Micros) {
        let mut idle = Vec::new();
        for peer in self.peers.values_mut() {
            let busy = peer.conversation.is_calling() || self.transfers.any_for(peer.identity.incarnation);
            if peer.used.is_some_and(|used| used + IDLE <= now) && !busy {
                peer.used = None;
                idle.push(peer.identity.incarnation);
            }
        }
        idle.into_iter().for_each(|peer| self.tell(ToAgent::Want { peer, wanted: false }, None));
        self.next_sweep = if self.peers.values().any(|peer| peer.used.is_some()) { now + IDLE } else { NEVER };
    }

    /// The next request of any peer. `None` once no more can come.
    pub fn poll_request(&mut self, waker: &Waker, now: Micros) -> Poll<Option<(PeerKey, Arc<Identity>, Incoming)>> {
        while let Some(key) = self.serving.pop_front() {
            let Some(peer) = self.peers.get_mut(key) else { continue };
            let incoming = peer.conversation.next_request(now, &mut self.effects);
            peer.queued = peer.conversation.has_requests();
            if peer.queued {
                self.serving.push_back(key);
            }
            let identity = peer.identity.clone();
            self.fetch_requests(key);
            if let Some(incoming) = incoming {
                return Poll::Ready(Some((key, identity, incoming)));
            }
        }
        let is_last = || self.peers.values().all(|peer| !peer.conversation.awaits_bodies());
        if self.closed.is_some() || (self.phase == Phase::Draining && is_last()) {
            return Poll::Ready(None);
        }
        if !is_nobody(waker) && !self.servers.iter().any(|known| known.will_wake(waker)) {
            self.servers.push(waker.clone());
        }
        Poll::Pending
    }

    /// They wait only for the last bodies to be fetched.
    pub(super) fn wake_draining_servers(&mut self) {
        if self.phase == Phase::Draining {
            self.wakers.append(&mut self.servers);
        }
    }

    pub fn reserve(&mut self, key: PeerKey, id: CallId, len: usize) -> Result<Body, Error> {
        match self.peers.get_mut(key) {
            Some(peer) => peer.conversation.reserve(id, len, &self.effects.pool),
            None if self.closed.as_ref().is_some_and(|why| why.kind() == ErrorKind::Forked) => Err(Error::forked()),
            None => crate::calls::body::room(&self.effects.pool, len).map(Body::Pooled),
        }
    }

    pub fn answer(&mut self, key: PeerKey, id: CallId, answer: Answer) {
        if let Some(peer) = self.peers.get_mut(key) {
            peer.conversation.answer(id, answer, &mut self.effects);
        }
    }

    pub fn subscribe(&mut self) -> Subscription {
        let queue = self.ready_peers().map(|(key, identity)| (Change::Ready, key, identity.clone())).collect();
        self.subscribers.insert(Subscriber { queue, waker: None })
    }

    pub fn unsubscribe(&mut self, subscription: Subscription) {
        self.subscribers.remove(subscription);
    }

    pub fn poll_change(&mut self, key: Subscription, waker: &Waker) -> Poll<Option<(Change, PeerKey, Arc<Identity>)>> {
        let Some(subscriber) = self.subscribers.get_mut(key) else { return Poll::Ready(None) };
        if subscriber.queue.is_empty() && self.closed.is_none() {
            if !is_nobody(waker) {
                subscriber.waker = Some(waker.clone());
            }
            return Poll::Pending;
        }
        Poll::Ready(subscriber.queue.pop_front())
    }
}
