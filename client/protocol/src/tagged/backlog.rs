//! How much is held that no receive has matched, of each live peer and of all gone ones together, and the bounds.

use slotmap::SecondaryMap;

use crate::PeerKey;
use crate::rpc::Backpressure;

pub(super) const PEER_LIMIT: Backlog = Backlog { messages: 1024, bytes: 16 << 20 };
/// Gone peers may together have left as much as sixteen live ones may hold.
pub(super) const GONE_LIMIT: Backlog = Backlog { messages: 16 * PEER_LIMIT.messages, bytes: 16 * PEER_LIMIT.bytes };

#[derive(Clone, Copy, Default)]
pub(super) struct Backlog {
    pub messages: usize,
    pub bytes: usize,
}

impl Backlog {
    fn reaches(self, limit: Self) -> bool {
        self.messages >= limit.messages || self.bytes >= limit.bytes
    }
}

#[derive(Default)]
pub(super) struct Backlogs {
    live: SecondaryMap<PeerKey, Backlog>,
    gone: Backlog,
}

impl Backlogs {
    pub fn add_peer(&mut self, peer: PeerKey) {
        self.live.insert(peer, Backlog::default());
    }

    pub fn remove_peer(&mut self, peer: PeerKey) {
        let left = self.live.remove(peer).unwrap_or_default();
        self.gone.messages += left.messages;
        self.gone.bytes += left.bytes;
    }

    pub fn is_live(&self, peer: PeerKey) -> bool {
        self.live.contains_key(peer)
    }

    fn of(&mut self, sender: PeerKey) -> &mut Backlog {
        self.live.get_mut(sender).unwrap_or(&mut self.gone)
    }

    /// Counts a message with a body of `len` bytes.
    pub fn add(&mut self, sender: PeerKey, len: usize) {
        let backlog = self.of(sender);
        backlog.messages += 1;
        backlog.bytes += len;
    }

    pub fn remove(&mut self, sender: PeerKey, len: usize) {
        let backlog = self.of(sender);
        backlog.messages -= 1;
        backlog.bytes -= len;
    }

    pub fn gone_are_full(&self) -> bool {
        self.gone.reaches(GONE_LIMIT)
    }

    /// Why there is no room for another message of this peer's.
    pub fn backpressure(&self, sender: PeerKey) -> Option<Backpressure> {
        if self.gone_are_full() {
            Some(Backpressure::GoneBacklog)
        } else if self.live.get(sender)?.reaches(PEER_LIMIT) {
            Some(Backpressure::SenderBacklog)
        } else {
            None
        }
    }
}
