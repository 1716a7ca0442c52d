//! Everything that a member knows, behind one lock: its peers, its operations and
//! their deadlines. No I/O and no clock, so the simulator drives it as it ships.

mod alarms;
mod fetch;
mod mail;
mod moving;
mod peers;
mod waits;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use laneway_ipc::BlockId;
use laneway_ipc::descriptor::{Descriptor, LaneSetId};
use laneway_ipc::message::{Incarnation, MemberConfig, Phase, RankGrant, ToAgent};
use slotmap::SlotMap;

use self::alarms::Alarms;
use self::fetch::Errand;
use self::mail::Mail;
pub use self::mail::Pattern;
pub use self::moving::{Heap, Local, Motion};
pub use self::peers::{Change, PeerKey, Subscription};
use self::peers::{PeerState, Subscriber};
use self::waits::Wait;
pub use self::waits::{Goal, Ticket, Value};
use crate::bulk::Contact;
use crate::bulk::pool::{Extent, Pool};
use crate::bulk::transfers::Transfers;
use crate::calls::{Effects, Micros, NEVER};
use crate::{Error, ErrorKind};

pub fn micros(duration: Duration) -> Micros {
    duration.as_micros().try_into().unwrap_or(NEVER)
}

/// A file descriptor that goes with a message.
type Enclosure = Arc<dyn AsFd + Send + Sync>;

pub struct State {
    pub phase: Phase,
    /// Both are set by the first join.
    pub grant: Option<RankGrant>,
    pub config: MemberConfig,
    contact: Contact,
    /// Why there is no agent, for the errors of those who wait.
    pub stalled: String,
    /// What has yet to go over the socket.
    pub outbox: VecDeque<(ToAgent, Option<Enclosure>)>,
    /// Set once, when the membership ends.
    pub closed: Option<Error>,
    /// The program is closing it. No more bodies are fetched, and their senders will hear that it has gone.
    recalled: bool,
    /// The driver wakes by this time. Work that cannot wait so long kicks it.
    pub alarm: Micros,
    pub kick: bool,
    /// To be woken once the lock is released.
    pub wakers: Vec<Waker>,

    peers: SlotMap<PeerKey, PeerState>,
    by_incarnation: BTreeMap<Incarnation, PeerKey>,
    by_link: BTreeMap<LaneSetId, PeerKey>,
    /// Gone is final. Having forgotten a peer's calls, we could not tell a resumed one from a new one.
    gone: BTreeSet<Incarnation>,
    /// The peers with requests waiting, which are served in turn.
    serving: VecDeque<PeerKey>,
    servers: Vec<Waker>,
    subscribers: SlotMap<Subscription, Subscriber>,
    /// When to look for idle on-demand lane sets.
    next_sweep: Micros,

    waits: SlotMap<Ticket, Wait>,
    /// The waits that are met by the state of things, and not by an event of their own.
    conditions: Vec<Ticket>,
    /// Those that have ended with nobody to take their results.
    forgotten: Vec<Ticket>,
    deadlines: Alarms<Ticket>,
    effects: Effects<Ticket>,
    transfers: Transfers<Errand>,
    mail: Mail,
    /// The blocks that the present agent has been sent.
    blocks: BTreeSet<BlockId>,
}

impl State {
    /// `random` gives the tokens of exports.
    pub fn new(phase: Phase, pool: Pool, random: Box<dyn FnMut() -> u64 + Send>) -> Self {
        Self {
            phase,
            grant: None,
            config: MemberConfig { request_timeout: Duration::ZERO, roles: Vec::new(), dma_bufs: false },
            contact: Contact::None,
            stalled: "the agent has not answered".into(),
            outbox: VecDeque::new(),
            closed: None,
            recalled: false,
            alarm: 0,
            kick: false,
            wakers: Vec::new(),
            peers: SlotMap::with_key(),
            by_incarnation: BTreeMap::new(),
            by_link: BTreeMap::new(),
            gone: BTreeSet::new(),
            serving: VecDeque::new(),
            servers: Vec::new(),
            subscribers: SlotMap::with_key(),
            next_sweep: NEVER,
            waits: SlotMap::with_key(),
            conditions: Vec::new(),
            forgotten: Vec::new(),
            deadlines: Alarms::new(),
            effects: Effects::new(pool, random),
            transfers: Transfers::default(),
            mail: Mail::default(),
            blocks: BTreeSet::new(),
        }
    }

    /// Queues a message for the present agent. The next one learns all at the join.
    fn tell(&mut self, message: ToAgent, fd: Option<Enclosure>) {
        if self.contact == Contact::Connected {
            self.outbox.push_back((message, fd));
            self.kick = true;
        }
    }

    /// Phases only go forward.
    pub fn advance(&mut self, phase: Phase) {
        if phase > self.phase {
            self.phase = phase;
            self.tell(ToAgent::Phase(phase), None);
        }
        if phase == Phase::Draining {
            self.peers.values_mut().for_each(|peer| peer.conversation.drain());
            self.wakers.append(&mut self.servers);
        }
    }

    pub fn on_descriptor(&mut self, descriptor: Descriptor, now: Micros) {
        let Effects { descriptors: out, exports, .. } = &mut self.effects;
        match descriptor {
            Descriptor::Ended { lane_set, id, status, touched } => {
                self.transfers.on_ended(lane_set, id, status, touched, out)
            }
            Descriptor::Revoked(token) => exports.on_revoked(token),
            Descriptor::Ask(token) => exports.on_ask(token, out),
            _ => {
                if let Some(&key) = descriptor.lane_set().and_then(|lane_set| self.by_link.get(&lane_set)) {
                    self.on_peer_descriptor(key, descriptor, now);
                }
            }
        }
    }

    /// The agent before this one must be known to be fenced.
    pub fn on_agent_found(&mut self) {
        if self.closed.is_some() {
            return;
        }
        self.on_agent_fenced();
        self.effects.descriptors.clear();
        self.set_contact(Contact::Connected);
        self.tell(ToAgent::Phase(self.phase), None);
        self.repeat_wants();
        self.send_blocks();
    }

    /// Every region is let go: the old agent's queue pairs may outlive its socket.
    pub fn on_agent_lost(&mut self) {
        if self.contact == Contact::Connected {
            self.set_contact(Contact::Lost);
            self.outbox.clear();
            self.blocks.clear();
            self.transfers.on_agent_lost();
            self.doubt_peers();
        }
    }

    /// The agent that was lost can touch nothing any more.
    pub fn on_agent_fenced(&mut self) {
        self.set_contact(Contact::None);
        self.transfers.on_fenced(None, &mut self.effects.descriptors);
    }

    fn set_contact(&mut self, contact: Contact) {
        self.contact = contact;
        self.effects.exports.on_contact(contact, &mut self.effects.descriptors);
    }

    pub fn on_block_refused(&mut self, id: BlockId) {
        self.effects.pool.refuse(id);
    }

    pub fn on_shortage(&mut self) {
        self.effects.pool.drop_idle();
    }

    fn send_blocks(&mut self) {
        if self.contact != Contact::Connected {
            return;
        }
        let ready = self.effects.pool.ready_blocks();
        for id in self.blocks.extract_if(.., |id| !ready.contains_key(id)).collect::<Vec<_>>() {
            self.tell(ToAgent::DropBlock { id }, None);
        }
        for (id, owned) in ready {
            match self.blocks.insert(id) {
                true if owned.is_refused() => self.tell(ToAgent::RefusedBlock { id }, None),
                true => self.tell(ToAgent::AddBlock { id, len: owned.block.len, kind: owned.kind() }, Some(owned)),
                false => {}
            }
        }
    }

    /// Ends what is overdue, and sets the next alarm.
    pub fn tick(&mut self, now: Micros) {
        self.expire(now);
        if now >= self.next_sweep {
            self.release_idle_peers(now);
        }
        self.settle(now);
        // An alarm that is still ahead stays, so that the next call need not kick the driver.
        let kept = if self.alarm > now { self.alarm } else { NEVER };
        self.alarm = self.deadlines.next().min(self.next_sweep).min(self.effects.exports.next_expiry()).min(kept);
    }

    pub fn wake_driver_by(&mut self, time: Micros) {
        if time < self.alarm {
            (self.alarm, self.kick) = (time, true);
        }
    }

    /// Follows up what the last steps have set off, until nothing is left.
    pub fn settle(&mut self, now: Micros) {
        loop {
            if let Some((ticket, result)) = self.effects.finished.pop_front() {
                self.on_call_finished(ticket, result, now);
            } else if let Some(ended) = self.transfers.ended.pop_front() {
                self.on_transfer_ended(ended, now);
            } else if let Some(ticket) = self.forgotten.pop() {
                self.forget(ticket, now);
            } else {
                break;
            }
        }
        self.effects.exports.collect(now, &mut self.effects.descriptors);
        while let Some(ticket) = self.effects.exports.revoked.pop() {
            self.finish(ticket, Ok(Value::Nothing));
        }
        self.settle_conditions();
        if self.effects.pool.take_change() {
            self.send_blocks();
        }
    }

    /// For the ring, in order. With no agent they are to be dropped.
    pub fn descriptors(&mut self) -> std::vec::Drain<'_, Descriptor> {
        self.effects.descriptors.drain(..)
    }

    /// Asks for all the program's memory back, before a close. Wait for [`Goal::Released`].
    pub fn recall(&mut self, now: Micros) {
        self.recalled = true;
        self.give_up_all(&closed_by_the_program(), now);
        self.transfers.stop_all(None, &mut self.effects.descriptors);
        self.effects.exports.revoke_the_programs(&mut self.effects.descriptors);
    }

    /// For when this is dropped: what the agent has not given back must not look free.
    pub fn strand(&self) {
        if self.contact != Contact::None {
            self.effects.exports.memory().chain(self.transfers.given_memory()).for_each(Extent::strand);
        }
    }

    /// Ends the membership and everything that waits on it. Memory that the agent
    /// may still touch is never given back, since no word will come about it.
    pub fn close(&mut self, error: Error, now: Micros) {
        if self.closed.is_some() {
            return;
        }
        self.give_up_all(&error, now);
        self.settle(now);
        self.waits.keys().collect::<Vec<_>>().into_iter().for_each(|ticket| self.declare_unfenced(ticket, &error));
        self.mail.orphan(|key| self.peers.contains_key(key));
        self.peers.clear();
        self.by_link.clear();
        self.by_incarnation.clear();
        self.wakers.append(&mut self.servers);
        self.wakers.extend(self.subscribers.values_mut().flat_map(|subscriber| subscriber.waker.take()));
        (self.closed, self.kick) = (Some(error), true);
    }
}

pub fn closed_by_the_program() -> Error {
    Error::new(ErrorKind::Cancelled, "this member has been closed")
}
