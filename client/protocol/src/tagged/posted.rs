//! The receives that wait for a message, oldest first.
//!
//! Usually the oldest one matches. Only when it does not are the others indexed, each of them once. Finding a match
//! then takes two look-ups for each distinct mask, however many receives there are.

use std::collections::BTreeSet;

use super::pattern::{Envelope, Pattern};
use crate::seq_queue::{Seq, SeqQueue};
use crate::{OpId, PeerKey};

/// A receive's mask, the bits of its tag within that, its peer, and its place in the queue.
type IndexKey = (u64, u64, Option<PeerKey>, Seq);

fn index_key(pattern: Pattern, seq: Seq) -> IndexKey {
    (pattern.mask, pattern.tag & pattern.mask, pattern.peer, seq)
}

#[derive(Default)]
pub(super) struct PostedReceives {
    queue: SeqQueue<(Pattern, OpId)>,
    by_pattern: BTreeSet<IndexKey>,
    by_peer: BTreeSet<(PeerKey, Seq)>,
    /// The indexes have the receives before this one.
    unindexed: Seq,
}

impl PostedReceives {
    pub fn push(&mut self, pattern: Pattern, op: OpId) -> Seq {
        self.queue.push((pattern, op))
    }

    pub fn remove(&mut self, seq: Seq) -> Option<OpId> {
        let (pattern, op) = self.queue.remove(seq)?;
        if seq < self.unindexed {
            self.by_pattern.remove(&index_key(pattern, seq));
            if let Some(peer) = pattern.peer {
                self.by_peer.remove(&(peer, seq));
            }
        }
        Some(op)
    }

    /// Removes the oldest receive that matches.
    pub fn take_match(&mut self, envelope: Envelope) -> Option<OpId> {
        let (oldest, (pattern, _)) = self.queue.front()?;
        let found = if pattern.matches(envelope) { oldest } else { self.search(envelope)? };
        self.remove(found)
    }

    /// Removes the receives that name this peer.
    pub fn take_for_peer(&mut self, peer: PeerKey) -> Vec<OpId> {
        self.index();
        let found: Vec<_> = self.by_peer.range((peer, Seq::FIRST)..=(peer, Seq::LAST)).map(|&(_, seq)| seq).collect();
        found.into_iter().filter_map(|seq| self.remove(seq)).collect()
    }

    fn search(&mut self, envelope: Envelope) -> Option<Seq> {
        self.index();
        let mask_from = |least: u64| self.by_pattern.range((least, 0, None, Seq::FIRST)..).next().map(|key| key.0);
        let masks = std::iter::successors(mask_from(0), |mask| mask_from(mask.checked_add(1)?));
        let oldest = |pattern| {
            let matching = index_key(pattern, Seq::FIRST)..=index_key(pattern, Seq::LAST);
            self.by_pattern.range(matching).next().map(|key| key.3)
        };
        let patterns = |mask| [None, Some(envelope.sender)].map(|peer| Pattern { tag: envelope.tag, mask, peer });
        masks.flat_map(patterns).filter_map(oldest).min()
    }

    fn index(&mut self) {
        for (seq, &(pattern, _)) in self.queue.iter_from(self.unindexed) {
            self.by_pattern.insert(index_key(pattern, seq));
            if let Some(peer) = pattern.peer {
                self.by_peer.insert((peer, seq));
            }
        }
        self.unindexed = self.queue.next_seq();
    }
}
