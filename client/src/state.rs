//! Everything that a member knows, behind one lock: its peers, its operations and
//! their deadlines. It reads no clock, and its only I/O is the rings.

mod peers;
mod waits;

use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use laneway_ipc::descriptor::{Descriptor, LinkId};
use laneway_ipc::message::{Grant, Incarnation, Phase, Terms, ToAgent};
use laneway_ipc::ring::{Bell, Rings};
use slotmap::SlotMap;

pub(crate) use self::peers::{Change, PeerKey, Subscription};
use self::peers::{PeerState, Subscriber};
use self::waits::Wait;
pub(crate) use self::waits::{Goal, Ticket, Value};
use crate::calls::{Effects, Micros, NEVER};
use crate::{Error, ErrorKind};

/// Nothing signals room in a full ring, so it is looked at this often.
const BACKED_UP_POLL: Micros = 200;

pub(crate) fn micros(duration: Duration) -> Micros {
    duration.as_micros().try_into().unwrap_or(NEVER)
}

/// The rings to the present agent.
pub(crate) struct Channel {
    pub rings: Rings,
    pub bell: Arc<Bell>,
}

pub(crate) struct State {
    pub phase: Phase,
    /// Both are set by the first join.
    pub grant: Option<Grant>,
    pub terms: Terms,
    pub channel: Option<Channel>,
    /// Why there is no channel, for the errors of those who wait.
    pub stalled: String,
    /// What the driver has yet to send over the socket.
    pub outbox: VecDeque<(ToAgent, Vec<OwnedFd>)>,
    /// Set once, when the membership ends.
    pub closed: Option<Error>,
    /// The driver wakes by this time. Work that cannot wait so long kicks it.
    pub alarm: Micros,
    pub kick: bool,
    /// To be woken once the lock is released.
    pub wakers: Vec<Waker>,

    peers: SlotMap<PeerKey, PeerState>,
    by_incarnation: HashMap<Incarnation, PeerKey>,
    by_link: HashMap<LinkId, PeerKey>,
    /// Gone is final. Having forgotten a peer's calls, we could not tell a resumed one from a new one.
    gone: HashSet<Incarnation>,
    /// The peers with requests waiting, which are served in turn.
    serving: VecDeque<PeerKey>,
    servers: Vec<Waker>,
    subscribers: SlotMap<Subscription, Subscriber>,
    /// When to look for idle on-demand lane sets.
    next_sweep: Micros,

    waits: SlotMap<Ticket, Wait>,
    /// The waits that are not calls.
    conditions: Vec<Ticket>,
    deadlines: BTreeSet<(Micros, Ticket)>,
    effects: Effects<Ticket>,
}

impl State {
    pub fn new(phase: Phase) -> Self {
        Self {
            phase,
            grant: None,
            terms: Terms { request_timeout: Duration::ZERO, roles: Vec::new() },
            channel: None,
            stalled: "the agent has not answered".into(),
            outbox: VecDeque::new(),
            closed: None,
            alarm: 0,
            kick: false,
            wakers: Vec::new(),
            peers: SlotMap::with_key(),
            by_incarnation: HashMap::new(),
            by_link: HashMap::new(),
            gone: HashSet::new(),
            serving: VecDeque::new(),
            servers: Vec::new(),
            subscribers: SlotMap::with_key(),
            next_sweep: NEVER,
            waits: SlotMap::with_key(),
            conditions: Vec::new(),
            deadlines: BTreeSet::new(),
            effects: Effects::default(),
        }
    }

    /// Queues a message for the present agent. The next one learns all at the join.
    pub fn tell(&mut self, message: ToAgent, fds: Vec<OwnedFd>) {
        if self.channel.is_some() {
            self.outbox.push_back((message, fds));
            self.kick = true;
        }
    }

    /// Phases only go forward.
    pub fn advance(&mut self, phase: Phase) {
        if phase > self.phase {
            self.phase = phase;
            self.tell(ToAgent::Phase(phase), Vec::new());
        }
        if phase == Phase::Draining {
            self.peers.values_mut().for_each(|peer| peer.conversation.drain());
            self.wakers.append(&mut self.servers);
        }
    }

    /// Handles what the agent has put in the ring. True if there was anything.
    pub fn pump(&mut self, now: Micros) -> bool {
        let mut any = false;
        while let Some(channel) = &mut self.channel {
            match channel.rings.pop() {
                Ok(Some(descriptor)) => self.on_descriptor(descriptor, now),
                Ok(None) => break,
                Err(corrupt) => return self.fail_rings(corrupt),
            }
            any = true;
        }
        any
    }

    fn fail_rings(&mut self, corrupt: laneway_ipc::ring::Corrupt) -> bool {
        self.channel = None;
        self.close(Error::new(ErrorKind::Unsupported, format!("this member's memory was overwritten: {corrupt}")));
        false
    }

    fn on_descriptor(&mut self, descriptor: Descriptor, now: Micros) {
        if let Some(&key) = self.by_link.get(&descriptor.link()) {
            self.on_peer_descriptor(key, descriptor, now);
        }
    }

    /// Ends what is overdue, and sets the next alarm.
    pub fn tick(&mut self, now: Micros) {
        self.expire(now);
        if now >= self.next_sweep {
            self.release_idle_peers(now);
        }
        // An alarm that is still ahead stays, so that the next call need not kick the driver.
        let kept = if self.alarm > now { self.alarm } else { NEVER };
        self.alarm = self.deadlines.first().map_or(NEVER, |&(deadline, _)| deadline).min(self.next_sweep).min(kept);
    }

    fn wake_driver_by(&mut self, time: Micros) {
        if time < self.alarm {
            (self.alarm, self.kick) = (time, true);
        }
    }

    /// Carries out what the last steps asked for. Gives the bell if it must be rung.
    pub fn settle(&mut self, now: Micros) -> Option<Arc<Bell>> {
        self.settle_waits();
        let Some(channel) = &mut self.channel else {
            self.effects.descriptors.clear();
            return None;
        };
        self.effects.descriptors.drain(..).for_each(|descriptor| channel.rings.push(descriptor));
        match channel.rings.flush() {
            Ok(asleep) => {
                let bell = asleep.then(|| channel.bell.clone());
                if channel.rings.is_backed_up() {
                    self.wake_driver_by(now + BACKED_UP_POLL);
                }
                bell
            }
            Err(corrupt) => {
                self.fail_rings(corrupt);
                self.settle_waits();
                None
            }
        }
    }

    /// Ends the membership and everything that waits on it.
    pub fn close(&mut self, error: Error) {
        if self.closed.is_some() {
            return;
        }
        for (_, peer) in self.peers.drain() {
            peer.conversation.end(&error, &mut self.effects);
        }
        self.by_link.clear();
        self.by_incarnation.clear();
        self.wakers.append(&mut self.servers);
        self.wakers.extend(self.subscribers.values_mut().flat_map(|subscriber| subscriber.waker.take()));
        (self.closed, self.kick) = (Some(error), true);
    }
}
