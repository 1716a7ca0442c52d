//! Matching tagged messages with those who wait for them.
//!
//! A message goes to the oldest receive that matches it, and a receive takes the oldest
//! message that it matches. Each peer may have only so much unmatched. Beyond that its
//! next message is left unacknowledged, and so its sends wait. What gone peers have left
//! behind is never dropped, but has a bound of its own, which holds back all the others.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use laneway_ipc::message::Identity;

use super::peers::peer_gone;
use super::{Goal, PeerKey, State, Ticket, Value};
use crate::calls::{Letter, Micros};

const UNMATCHED_MESSAGES: usize = 1024;
const UNMATCHED_BYTES: usize = 16 << 20;
/// Gone peers may together have left as much as this many live ones may hold.
const GONE_SHARES: usize = 16;

#[derive(Clone, Copy, Debug)]
pub struct Pattern {
    pub tag: u64,
    /// The bits of the tag that must agree.
    pub mask: u64,
    pub peer: Option<PeerKey>,
}

impl Pattern {
    fn matches(self, key: PeerKey, letter: &Letter) -> bool {
        (self.tag ^ letter.tag) & self.mask == 0 && self.peer.is_none_or(|peer| peer == key)
    }
}

/// How much of one peer's is unmatched.
#[derive(Default)]
pub(super) struct Backlog {
    messages: usize,
    bytes: usize,
}

impl Backlog {
    fn add(&mut self, letter: &Letter) {
        (self.messages, self.bytes) = (self.messages + 1, self.bytes + letter.body.len());
    }

    fn remove(&mut self, letter: &Letter) {
        (self.messages, self.bytes) = (self.messages - 1, self.bytes - letter.body.len());
    }

    fn fills(&self, shares: usize) -> bool {
        self.messages >= shares * UNMATCHED_MESSAGES || self.bytes >= shares * UNMATCHED_BYTES
    }
}

#[derive(Default)]
pub(super) struct Mail {
    of_the_gone: Backlog,
    /// Both oldest first.
    receives: VecDeque<(Ticket, Pattern)>,
    unmatched: VecDeque<(PeerKey, Arc<Identity>, Letter)>,
    /// The peers whose next message has found no room.
    held_back: BTreeSet<PeerKey>,
}

impl Mail {
    pub fn withdraw(&mut self, ticket: Ticket) {
        self.receives.iter().position(|(waiting, _)| *waiting == ticket).and_then(|at| self.receives.remove(at));
    }

    /// Counts what these peers have left unmatched as the gone peers'.
    pub fn orphan(&mut self, is_going: impl Fn(PeerKey) -> bool) {
        self.unmatched
            .iter()
            .filter(|(from, ..)| is_going(*from))
            .for_each(|(.., letter)| self.of_the_gone.add(letter));
    }

    fn receiver(&self, key: PeerKey, letter: &Letter) -> Option<usize> {
        self.receives.iter().position(|(_, pattern)| pattern.matches(key, letter))
    }
}

impl State {
    pub fn receive(&mut self, pattern: Pattern, timeout: Option<Duration>, now: Micros) -> Ticket {
        let ticket = self.start(Goal::Message(pattern), timeout, None, now);
        let found = self.mail.unmatched.iter().position(|(key, _, letter)| pattern.matches(*key, letter));
        let sender_gone = pattern.peer.filter(|&key| !self.peers.contains_key(key)).map(|_| peer_gone(&"the sender"));
        if let Some((key, identity, letter)) = found.and_then(|at| self.mail.unmatched.remove(at)) {
            self.backlog(key).remove(&letter);
            self.finish(ticket, Ok(Value::Message(key, identity, letter)));
        } else if let Some(error) = self.closed.clone().or(sender_gone) {
            self.finish(ticket, Err(error));
        } else {
            self.mail.receives.push_back((ticket, pattern));
        }
        if !self.mail.held_back.is_empty() {
            std::mem::take(&mut self.mail.held_back).into_iter().for_each(|key| self.collect_mail(key));
        }
        ticket
    }

    /// Takes in as many of a peer's messages as are wanted, or have room.
    pub(super) fn collect_mail(&mut self, key: PeerKey) {
        let mut full = true;
        while let Some(peer) = self.peers.get_mut(key)
            && let Some(letter) = peer.conversation.peek_letter()
        {
            // A bundle that found room is taken whole, since its sends end together.
            full = (full || !letter.follows) && (peer.backlog.fills(1) || self.mail.of_the_gone.fills(GONE_SHARES));
            if full && self.mail.receiver(key, letter).is_none() {
                self.mail.held_back.insert(key);
                return;
            }
            let Some(letter) = peer.conversation.take_letter(&mut self.effects) else { return };
            let identity = peer.identity.clone();
            self.sort(key, identity, letter, VecDeque::push_back);
        }
    }

    fn backlog(&mut self, key: PeerKey) -> &mut Backlog {
        self.peers.get_mut(key).map_or(&mut self.mail.of_the_gone, |peer| &mut peer.backlog)
    }

    fn sort(&mut self, key: PeerKey, identity: Arc<Identity>, letter: Letter, keep: Keep) {
        match self.mail.receiver(key, &letter).and_then(|at| self.mail.receives.remove(at)) {
            Some((ticket, _)) => self.finish(ticket, Ok(Value::Message(key, identity, letter))),
            None => {
                self.backlog(key).add(&letter);
                keep(&mut self.mail.unmatched, (key, identity, letter));
            }
        }
    }

    /// For a message whose receive was dropped before it was looked at.
    pub(super) fn put_back(&mut self, key: PeerKey, identity: Arc<Identity>, letter: Letter) {
        // Several may be put back, in any order.
        self.sort(key, identity, letter, |unmatched, back| {
            let earlier =
                unmatched.iter().rposition(|(key, _, letter)| *key == back.0 && letter.number < back.2.number);
            unmatched.insert(earlier.map_or(0, |at| at + 1), back);
        });
    }

    /// What a peer that has gone had sent is still delivered. Then those who wait for it alone are told.
    pub(super) fn close_mail(&mut self, key: PeerKey, identity: &Arc<Identity>, last: impl Iterator<Item = Letter>) {
        self.mail.orphan(|from| from == key);
        last.for_each(|letter| self.sort(key, identity.clone(), letter, VecDeque::push_back));
        let (theirs, others) =
            std::mem::take(&mut self.mail.receives).into_iter().partition(|(_, it)| it.peer == Some(key));
        self.mail.receives = others;
        VecDeque::into_iter(theirs).for_each(|(ticket, _)| self.finish(ticket, Err(peer_gone(identity))));
    }
}

type Keep = fn(&mut VecDeque<(PeerKey, Arc<Identity>, Letter)>, (PeerKey, Arc<Identity>, Letter));
