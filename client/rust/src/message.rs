//! Receiving tagged messages.

use std::fmt;

use crate::calls::Letter;
use crate::state::{Pattern, Value};
use crate::{Member, Operation, Peer};

/// What a peer gave to [`Peer::send`], or as the `notify` of a write.
pub struct Message {
    peer: Peer,
    letter: Letter,
}

impl Message {
    /// The whole tag, as it was sent.
    pub fn tag(&self) -> u64 {
        self.letter.tag
    }

    /// The body, of no particular alignment.
    pub fn body(&self) -> &[u8] {
        &self.letter.body
    }

    /// The sender.
    pub fn peer(&self) -> &Peer {
        &self.peer
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Message(tag {:#x}, {} bytes, from {})", self.tag(), self.body().len(), self.peer)
    }
}

impl Member {
    /// Waits for a message with this tag, from any peer. Dropping the operation loses none.
    pub fn recv(&self, tag: u64) -> Operation<Message> {
        self.recv_matching(tag, u64::MAX, None)
    }

    /// Waits for a message whose tag agrees with `tag` in the bits of `mask`, from `peer` if one is given.
    /// One peer's messages are matched in the order that it sent them, and receives in the order that they were made.
    pub fn recv_matching(&self, tag: u64, mask: u64, peer: Option<&Peer>) -> Operation<Message> {
        let pattern = Pattern { tag, mask, peer: peer.map(|peer| peer.key) };
        let ticket = self.shared().with(|state, now| state.receive(pattern, self.timeout, now));
        Operation::new(self.shared(), ticket, |shared, value| match value {
            Value::Message(key, identity, letter) => {
                Some(Message { peer: Peer::new(shared.clone(), key, identity), letter })
            }
            _ => None,
        })
    }
}
