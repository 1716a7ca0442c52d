//! A FIFO queue from which any entry can be taken by its sequence number.
//!
//! Pushing and popping cost what a `VecDeque`'s do. An entry that is taken from the middle leaves a tombstone, and
//! the queue is compacted when half of it is tombstones. The first entry is never one.

use std::collections::VecDeque;

use crate::CallId;

/// The room for more entries than this, which a burst has needed, is given back after it.
const KEPT_WHEN_EMPTY: usize = 8192;

/// An entry's place in the order of pushes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Seq(u64);

impl From<CallId> for Seq {
    fn from(CallId(id): CallId) -> Self {
        Self(id)
    }
}

impl From<Seq> for CallId {
    fn from(Seq(id): Seq) -> Self {
        Self(id)
    }
}

impl Seq {
    pub const FIRST: Self = Self(0);
    pub const LAST: Self = Self(u64::MAX);
}

#[derive(Debug)]
pub struct SeqQueue<T> {
    entries: VecDeque<(Seq, Option<T>)>,
    len: usize,
    next: Seq,
}

impl<T> Default for SeqQueue<T> {
    fn default() -> Self {
        Self { entries: VecDeque::new(), len: 0, next: Seq::FIRST }
    }
}

impl<T> SeqQueue<T> {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The number that the next push will get.
    pub fn next_seq(&self) -> Seq {
        self.next
    }

    /// Uses up a number, for an entry that may be given to [`Self::insert`] later.
    pub fn reserve(&mut self) -> Seq {
        let seq = self.next;
        self.next.0 += 1;
        seq
    }

    pub fn push(&mut self, value: T) -> Seq {
        let seq = self.reserve();
        self.entries.push_back((seq, Some(value)));
        self.len += 1;
        seq
    }

    /// Puts an entry in its place, under a number that no other has. That costs by its distance from the nearer end, or
    /// from a tombstone ahead of it.
    #[inline]
    pub fn insert(&mut self, seq: Seq, value: T) {
        if self.entries.back().is_none_or(|(last, _)| *last < seq) {
            self.entries.push_back((seq, Some(value)));
        } else if self.entries.front().is_some_and(|(first, _)| seq < *first) {
            self.entries.push_front((seq, Some(value)));
        } else {
            self.insert_within(seq, value);
        }
        self.len += 1;
    }

    #[inline(never)]
    fn insert_within(&mut self, seq: Seq, value: T) {
        let index = self.index_of(seq);
        if let Some((_, tombstone)) = self.entries.get_mut(index).filter(|(found, _)| *found == seq) {
            *tombstone = Some(value);
            return;
        }
        // Behind an old entry that stays, the front is far, but a tombstone is near.
        let mut nearer_than_the_back = (0..index).rev().take(self.entries.len() - index);
        match nearer_than_the_back.find(|&earlier| self.entries[earlier].1.is_none()) {
            Some(tombstone) => {
                (tombstone + 1..index).for_each(|later| self.entries.swap(later - 1, later));
                self.entries[index - 1] = (seq, Some(value));
            }
            None => self.entries.insert(index, (seq, Some(value))),
        }
    }

    #[inline]
    pub fn get(&self, seq: Seq) -> Option<&T> {
        self.entries[self.find(seq)?].1.as_ref()
    }

    #[inline]
    pub fn get_mut(&mut self, seq: Seq) -> Option<&mut T> {
        let index = self.find(seq)?;
        self.entries[index].1.as_mut()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (Seq, &mut T)> {
        self.entries.iter_mut().filter_map(|(seq, value)| Some((*seq, value.as_mut()?)))
    }

    #[inline]
    pub fn front(&self) -> Option<(Seq, &T)> {
        let (seq, value) = self.entries.front()?;
        Some((*seq, value.as_ref()?))
    }

    #[inline]
    pub fn pop(&mut self) -> Option<T> {
        let (_, value) = self.entries.pop_front()?;
        self.on_taken();
        value
    }

    #[inline]
    pub fn remove(&mut self, seq: Seq) -> Option<T> {
        match self.find(seq)? {
            0 => self.pop(),
            index => self.entries[index].1.take().inspect(|_| self.on_taken()),
        }
    }

    /// Like [`Self::remove`], for an entry that is only to be looked at as it goes, and need not be moved.
    #[inline]
    pub fn remove_with<R>(&mut self, seq: Seq, look: impl FnOnce(&mut T) -> R) -> Option<R> {
        let index = self.find(seq)?;
        let entry = &mut self.entries[index].1;
        let result = look(entry.as_mut()?);
        *entry = None;
        if index == 0 {
            self.entries.pop_front();
        }
        self.on_taken();
        Some(result)
    }

    /// The entries from `first` on, in order.
    pub fn iter_from(&self, first: Seq) -> impl Iterator<Item = (Seq, &T)> {
        self.entries.range(self.index_of(first)..).filter_map(|(seq, value)| Some((*seq, value.as_ref()?)))
    }

    /// Where there are no gaps, a number tells its index.
    #[inline]
    fn find(&self, seq: Seq) -> Option<usize> {
        let has_it = |index: &usize| self.entries.get(*index).is_some_and(|(found, _)| *found == seq);
        let distance = seq.0.checked_sub(self.entries.front()?.0.0)?;
        distance.try_into().ok().filter(has_it).or_else(|| Some(self.index_of(seq)).filter(has_it))
    }

    /// Of the first entry whose number is `seq` or higher.
    #[inline(never)]
    fn index_of(&self, seq: Seq) -> usize {
        match (self.entries.front(), self.entries.back()) {
            (Some((first, _)), _) if seq <= *first => 0,
            (_, Some((last, _))) if seq > *last => self.entries.len(),
            _ => self.entries.partition_point(|(other, _)| *other < seq),
        }
    }

    #[inline]
    fn on_taken(&mut self) {
        self.len -= 1;
        if self.entries.len() > self.len {
            self.drop_tombstones();
        }
        if self.len == 0 && self.entries.capacity() > KEPT_WHEN_EMPTY {
            self.entries = VecDeque::new();
        }
    }

    #[inline(never)]
    fn drop_tombstones(&mut self) {
        while self.entries.front().is_some_and(|(_, value)| value.is_none()) {
            self.entries.pop_front();
        }
        if self.entries.len() > 2 * self.len {
            self.entries.retain(|(_, value)| value.is_some());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn it_agrees_with_an_ordered_map_and_is_never_mostly_tombstones() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut queue = SeqQueue::default();
        let mut model = BTreeMap::new();
        let mut absent = Vec::new();
        for value in 0..5000 {
            match random.u8(..6) {
                0 | 1 => assert_eq!(model.insert(queue.push(value), value), None),
                2 => assert_eq!(queue.pop(), model.pop_first().map(|(_, value)| value)),
                3 => absent.push(queue.reserve()),
                4 if !absent.is_empty() => {
                    let seq = absent.swap_remove(random.usize(..absent.len()));
                    assert_eq!(queue.remove(seq), None);
                    queue.insert(seq, value);
                    model.insert(seq, value);
                }
                _ => {
                    let Some(&seq) = random.choice(model.keys()) else { continue };
                    let removed =
                        if random.bool() { queue.remove(seq) } else { queue.remove_with(seq, |value| *value) };
                    assert_eq!(removed, model.remove(&seq));
                    absent.push(seq);
                }
            }
            assert!(queue.iter_from(Seq::FIRST).eq(model.iter().map(|(seq, value)| (*seq, value))));
            assert_eq!(queue.front(), model.first_key_value().map(|(seq, value)| (*seq, value)));
            assert!(model.iter().all(|(&seq, value)| queue.get(seq) == Some(value)));
            assert!(absent.iter().all(|&seq| queue.get(seq).is_none()));
            assert!(queue.entries.len() <= 2 * model.len());
        }
    }
}
