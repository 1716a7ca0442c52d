//! What a receive asks for, and what of a message it is compared with.

use crate::PeerKey;

#[derive(Clone, Copy, Debug)]
pub struct Pattern {
    pub tag: u64,
    /// The bits of the tag that must agree.
    pub mask: u64,
    /// `None` for any.
    pub peer: Option<PeerKey>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Envelope {
    pub tag: u64,
    pub sender: PeerKey,
}

impl Pattern {
    pub(super) fn matches(self, envelope: Envelope) -> bool {
        (self.tag ^ envelope.tag) & self.mask == 0 && self.peer.is_none_or(|peer| peer == envelope.sender)
    }
}
