//! Messages that wait for a receive, oldest first.
//!
//! Usually the oldest one matches. When it does not, the messages are indexed by the bits that the receive looks at.
//! That index serves every later receive with the same mask, until no message is left.

use std::collections::BTreeSet;

use super::pattern::{Envelope, Pattern};
use crate::PeerKey;
use crate::seq_queue::{Seq, SeqQueue};

/// Each index makes every message dearer, so receives with yet other masks search from the front.
const MOST_INDEXES: usize = 16;

/// For the receives that have one mask, and that either all name a peer or all do not.
struct Index {
    mask: u64,
    by_peer: bool,
    entries: BTreeSet<(u64, Option<PeerKey>, Seq)>,
}

impl Index {
    fn key(&self, envelope: Envelope, seq: Seq) -> (u64, Option<PeerKey>, Seq) {
        (envelope.tag & self.mask, self.by_peer.then_some(envelope.sender), seq)
    }

    fn serves(&self, pattern: Pattern) -> bool {
        self.mask == pattern.mask && self.by_peer == pattern.peer.is_some()
    }

    fn oldest(&self, pattern: Pattern) -> Option<Seq> {
        let tag = pattern.tag & self.mask;
        self.entries.range((tag, pattern.peer, Seq::FIRST)..=(tag, pattern.peer, Seq::LAST)).next().map(|key| key.2)
    }
}

pub(super) struct Unmatched<T> {
    queue: SeqQueue<(Envelope, T)>,
    indexes: Vec<Index>,
}

impl<T> Default for Unmatched<T> {
    fn default() -> Self {
        Self { queue: SeqQueue::default(), indexes: Vec::new() }
    }
}

impl<T> Unmatched<T> {
    /// The next place in the order of arrival.
    pub fn reserve(&mut self) -> Seq {
        self.queue.reserve()
    }

    pub fn insert(&mut self, seq: Seq, envelope: Envelope, value: T) {
        self.queue.insert(seq, (envelope, value));
        for index in &mut self.indexes {
            index.entries.insert(index.key(envelope, seq));
        }
    }

    pub fn remove(&mut self, seq: Seq) -> Option<T> {
        let (envelope, value) = self.queue.remove(seq)?;
        if self.queue.is_empty() {
            self.indexes.clear();
        }
        for index in &mut self.indexes {
            index.entries.remove(&index.key(envelope, seq));
        }
        Some(value)
    }

    pub fn remove_if(&mut self, unwanted: impl Fn(Envelope) -> bool) -> Vec<T> {
        let found = self.queue.iter_from(Seq::FIRST).filter(|(_, (envelope, _))| unwanted(*envelope));
        let found: Vec<_> = found.map(|(seq, _)| seq).collect();
        found.into_iter().filter_map(|seq| self.remove(seq)).collect()
    }

    pub fn get(&self, seq: Seq) -> Option<&T> {
        self.queue.iter_from(seq).next().filter(|(found, _)| *found == seq).map(|(_, (_, value))| value)
    }

    /// The oldest that matches.
    pub fn find(&mut self, pattern: Pattern) -> Option<Seq> {
        let (oldest, (envelope, _)) = self.queue.front()?;
        if pattern.matches(*envelope) {
            return Some(oldest);
        }
        if let Some(index) = self.indexes.iter().find(|index| index.serves(pattern)) {
            return index.oldest(pattern);
        }
        let mut all = self.queue.iter_from(Seq::FIRST).map(|(seq, (envelope, _))| (seq, *envelope));
        if self.indexes.len() == MOST_INDEXES {
            return all.find(|&(_, envelope)| pattern.matches(envelope)).map(|(seq, _)| seq);
        }
        let mut index = Index { mask: pattern.mask, by_peer: pattern.peer.is_some(), entries: BTreeSet::new() };
        index.entries = all.map(|(seq, envelope)| index.key(envelope, seq)).collect();
        let found = index.oldest(pattern);
        self.indexes.push(index);
        found
    }
}
