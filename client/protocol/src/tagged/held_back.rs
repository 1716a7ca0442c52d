//! The peers whose next message has found no room, and telling them and the program so.
//!
//! A fast sender is held back many times a second, and that is no news. So a peer is told only once it has lasted for
//! a moment, and the program is warned only if it has taken none of that peer's messages for a second.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::backlog::{GONE_LIMIT, PEER_LIMIT};
use super::pattern::{Envelope, Pattern};
use super::unmatched::Unmatched;
use crate::roster::Roster;
use crate::rpc::Backpressure;
use crate::seq_queue::Seq;
use crate::{Micros, NEVER, PeerKey, PeerRef};

const ANNOUNCE_AFTER: Micros = 10_000;
const WARN_AFTER: Micros = 1_000_000;

struct Hold {
    /// Its entry in [`HeldBack::next_messages`].
    next_message: Seq,
    cause: Backpressure,
    /// What the peer has been told.
    announced: Option<Backpressure>,
    /// When one of its messages was last taken in.
    progressed_at: Micros,
    /// Its entry in [`HeldBack::timers`], or [`NEVER`] once the program has been warned.
    timer: Micros,
}

#[derive(Default)]
pub(super) struct HeldBack {
    holds: BTreeMap<PeerKey, Hold>,
    /// The next message of each of those peers, which a new receive may match.
    next_messages: Unmatched<PeerKey>,
    timers: BTreeSet<(Micros, PeerKey)>,
    warnings: VecDeque<String>,
}

impl Hold {
    fn set_timer(&mut self, peer: PeerKey, time: Micros, timers: &mut BTreeSet<(Micros, PeerKey)>) {
        timers.remove(&(self.timer, peer));
        self.timer = time;
        if time != NEVER {
            timers.insert((time, peer));
        }
    }
}

impl HeldBack {
    pub fn len(&self) -> usize {
        self.holds.len()
    }

    pub fn contains(&self, peer: PeerKey) -> bool {
        self.holds.contains_key(&peer)
    }

    pub fn peers(&self) -> Vec<PeerKey> {
        self.holds.keys().copied().collect()
    }

    /// A peer whose next message matches.
    pub fn find(&mut self, pattern: Pattern) -> Option<PeerKey> {
        let seq = self.next_messages.find(pattern)?;
        self.next_messages.get(seq).copied()
    }

    /// Notes that the message `next` has no room. `progressed` if some before it have just been taken in.
    pub fn hold(&mut self, next: Envelope, cause: Backpressure, progressed: bool, now: Micros) {
        let peer = next.sender;
        if !progressed && self.holds.get(&peer).is_some_and(|hold| hold.cause == cause) {
            return;
        }
        let next_message = self.next_messages.reserve();
        self.next_messages.insert(next_message, next, peer);
        let new = Hold { next_message, cause, announced: None, progressed_at: now, timer: NEVER };
        let hold = self.holds.entry(peer).or_insert(new);
        if hold.next_message != next_message {
            self.next_messages.remove(hold.next_message);
            hold.next_message = next_message;
        }
        if hold.timer == NEVER || hold.cause != cause {
            hold.set_timer(peer, now + ANNOUNCE_AFTER, &mut self.timers);
        }
        hold.cause = cause;
        hold.progressed_at = now;
    }

    /// Ends a peer's hold, if it has one. True if the peer had been told of it.
    pub fn release(&mut self, peer: PeerKey) -> bool {
        let Some(hold) = self.holds.remove(&peer) else { return false };
        self.next_messages.remove(hold.next_message);
        self.timers.remove(&(hold.timer, peer));
        hold.announced.is_some()
    }

    #[inline]
    pub fn next_timeout(&self) -> Micros {
        self.timers.first().map_or(NEVER, |&(time, _)| time)
    }

    /// Runs the timers that are due, until there is a peer to tell.
    pub fn pop_announcement(&mut self, now: Micros, roster: &Roster) -> Option<(PeerKey, Backpressure)> {
        loop {
            let &(_, peer) = self.timers.first().filter(|&&(time, _)| time <= now)?;
            let hold = self.holds.get_mut(&peer)?;
            let warn_at = hold.progressed_at + WARN_AFTER;
            if now < warn_at {
                hold.set_timer(peer, warn_at, &mut self.timers);
            } else {
                hold.set_timer(peer, NEVER, &mut self.timers);
                self.warnings.extend(roster.peer_ref(peer).map(|sender| warning(&sender, hold.cause)));
            }
            if hold.announced.replace(hold.cause) != Some(hold.cause) {
                return Some((peer, hold.cause));
            }
        }
    }

    pub fn poll_warning(&mut self) -> Option<String> {
        self.warnings.pop_front()
    }
}

fn warning(sender: &PeerRef, cause: Backpressure) -> String {
    let (limit, whose, remedy) = match cause {
        Backpressure::SenderBacklog => (PEER_LIMIT, "its messages", "receive them"),
        Backpressure::GoneBacklog => {
            (GONE_LIMIT, "messages from peers that have gone", "receive them, or call discard_gone_messages()")
        }
    };
    format!(
        "the sends of {sender} are waiting, because this member holds its limit of {whose} that nobody has received \
         ({} messages or {} MiB): {remedy}",
        limit.messages,
        limit.bytes >> 20
    )
}
