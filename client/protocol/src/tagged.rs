//! Matching tagged messages with the receives that wait for them.
//!
//! A message goes to the oldest receive that matches it, and a receive takes the oldest message that it matches.
//! Each peer may have only so much here that no receive has matched. Beyond that its next message is left
//! unacknowledged, so that its sends wait, and it is told why. No message is dropped unless the program asks for that.
//! What gone peers have left behind has a bound of its own, which holds back all the others.

mod backlog;
mod held_back;
mod pattern;
mod posted;
#[cfg(test)]
mod tests;
mod unmatched;

use std::collections::VecDeque;

use self::backlog::Backlogs;
use self::held_back::HeldBack;
use self::pattern::Envelope;
pub use self::pattern::Pattern;
use self::posted::PostedReceives;
use self::unmatched::Unmatched;
use crate::ops::{OpKind, Ops, Output, TaggedMessage};
use crate::rpc::{Below, InboundMessage, Rpc};
use crate::seq_queue::Seq;
use crate::{Error, Micros, OpId, PeerKey, PeerRef};

#[derive(Default)]
pub(crate) struct TagMatcher {
    posted: PostedReceives,
    unmatched: Unmatched<TaggedMessage>,
    backlogs: Backlogs,
    held_back: HeldBack,
}

fn envelope(message: &TaggedMessage) -> Envelope {
    Envelope { tag: message.tag, sender: message.sender.key }
}

impl TagMatcher {
    pub fn add_peer(&mut self, peer: PeerKey) {
        self.backlogs.add_peer(peer);
    }

    /// Ends `op` with a message that has arrived already, if one matches.
    pub fn try_receive(&mut self, op: OpId, pattern: Pattern, rpc: &mut Rpc, below: &mut Below) -> bool {
        let Some(message) = self.unmatched.find(pattern).and_then(|seq| self.unmatched.remove(seq)) else {
            return false;
        };
        let sender = message.sender.key;
        let gone_were_full = self.backlogs.gone_are_full();
        self.backlogs.remove(sender, message.body.len());
        below.base.ops.complete(op, Ok(Output::Message(message)));

        if gone_were_full && !self.backlogs.gone_are_full() {
            self.take_in_held_back(rpc, below);
        } else if self.held_back.contains(sender) && self.backlogs.backpressure(sender).is_none() {
            self.take_in(sender, rpc, below);
        }
        true
    }

    /// Has `op` wait for a message.
    pub fn post(&mut self, op: OpId, pattern: Pattern, rpc: &mut Rpc, below: &mut Below) {
        below.base.ops.assign(op, OpKind::Receive(self.posted.push(pattern, op)));
        if let Some(sender) = self.held_back.find(pattern) {
            self.take_in(sender, rpc, below);
        }
    }

    pub fn withdraw(&mut self, receive: Seq) {
        self.posted.remove(receive);
    }

    /// Takes in as many of a peer's messages as are wanted, or have room.
    pub fn take_in(&mut self, peer: PeerKey, rpc: &mut Rpc, below: &mut Below) {
        let Some(sender) = below.base.roster.peer_ref(peer) else { return };
        let mut progressed = false;
        let mut batch_has_room = false;
        while let Some(next) = rpc.peek_message(peer) {
            let envelope = Envelope { tag: next.tag, sender: peer };
            // A batch that found room is taken whole, since its sends end together.
            let backpressure = self.backlogs.backpressure(peer).filter(|_| !(batch_has_room && next.continues_batch));
            batch_has_room = backpressure.is_none();
            let receive = self.posted.take_match(envelope);
            if let (Some(cause), None) = (backpressure, receive) {
                return self.held_back.hold(envelope, cause, progressed, below.now);
            }
            let Some(message) = rpc.take_message(peer, below) else { break };
            let message = self.number(&sender, message);
            self.deliver(message, receive, &mut below.base.ops);
            progressed = true;
        }
        if self.held_back.release(peer) {
            rpc.send_backpressure(peer, None, below);
        }
    }

    fn take_in_held_back(&mut self, rpc: &mut Rpc, below: &mut Below) {
        for peer in self.held_back.peers() {
            self.take_in(peer, rpc, below);
        }
    }

    fn number(&mut self, sender: &PeerRef, message: InboundMessage) -> TaggedMessage {
        TaggedMessage {
            sender: sender.clone(),
            tag: message.tag,
            body: message.body,
            arrival: self.unmatched.reserve(),
        }
    }

    fn deliver(&mut self, message: TaggedMessage, receive: Option<OpId>, ops: &mut Ops) {
        match receive {
            Some(op) => ops.complete(op, Ok(Output::Message(message))),
            None => {
                self.backlogs.add(message.sender.key, message.body.len());
                self.unmatched.insert(message.arrival, envelope(&message), message);
            }
        }
    }

    /// Gives a message to a receive, or keeps it in its place in the order of arrival, whatever the bounds. This is
    /// also for one whose receive was dropped before the program looked at it.
    pub fn put(&mut self, message: TaggedMessage, ops: &mut Ops) {
        let receive = self.posted.take_match(envelope(&message));
        self.deliver(message, receive, ops);
    }

    /// What a peer that has gone had sent is still delivered. Then the receives that wait for it alone fail.
    pub fn remove_peer(&mut self, peer: &PeerRef, last: VecDeque<InboundMessage>, ops: &mut Ops) {
        self.backlogs.remove_peer(peer.key);
        self.held_back.release(peer.key);
        for message in last {
            let message = self.number(peer, message);
            self.put(message, ops);
        }
        for op in self.posted.take_for_peer(peer.key) {
            ops.complete(op, Err(Error::peer_gone(peer)));
        }
    }

    /// Once the member is closed nobody is held back, and the messages that have arrived can still be received.
    pub fn close(&mut self) {
        self.held_back = HeldBack::default();
    }

    /// Drops the messages of gone peers that nobody has received, and tells how many there were.
    pub fn discard_gone(&mut self, rpc: &mut Rpc, below: &mut Below) -> usize {
        let discarded = self.unmatched.remove_if(|envelope| !self.backlogs.is_live(envelope.sender));
        for message in &discarded {
            self.backlogs.remove(message.sender.key, message.body.len());
        }
        self.take_in_held_back(rpc, below);
        discarded.len()
    }

    /// How many peers' messages are waiting for room.
    pub fn peers_held_back(&self) -> usize {
        self.held_back.len()
    }

    #[inline]
    pub fn next_timeout(&self) -> Micros {
        self.held_back.next_timeout()
    }

    pub fn tick(&mut self, rpc: &mut Rpc, below: &mut Below) {
        while let Some((peer, cause)) = self.held_back.pop_announcement(below.now, &below.base.roster) {
            rpc.send_backpressure(peer, Some(cause), below);
        }
    }

    pub fn poll_warning(&mut self) -> Option<String> {
        self.held_back.poll_warning()
    }
}
