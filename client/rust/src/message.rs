//! A tagged message that has been received.

use std::fmt;

use laneway_protocol::memory::Body;

use crate::Peer;

/// What a peer gave to [`Peer::send`], or as the `notify` of a write.
pub struct Message {
    pub(crate) peer: Peer,
    pub(crate) tag: u64,
    pub(crate) body: Body,
}

impl Message {
    /// The whole tag, as it was sent.
    pub fn tag(&self) -> u64 {
        self.tag
    }

    /// The body, of no particular alignment.
    pub fn body(&self) -> &[u8] {
        &self.body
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
