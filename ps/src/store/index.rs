//! Where each key's row starts: a hash table with linear probing.
//!
//! A lookup in a large `HashMap` misses the caches twice, and cannot be started ahead. Here it mostly reads one line,
//! whose address follows from the key.

use std::collections::TryReserveError;

use super::memory::{prefetch, reserve};

/// The start in an entry that has no key.
const VACANT: usize = usize::MAX;
/// How many entries are on their way from memory while one is looked at.
const LOOK_AHEAD: usize = 16;

pub struct Index {
    /// Keys and starts. Their number is a power of two, and more than a quarter are vacant.
    entries: Vec<(u64, usize)>,
    len: usize,
}

impl Default for Index {
    fn default() -> Self {
        Self { entries: vec![(0, VACANT)], len: 0 }
    }
}

impl Index {
    pub fn len(&self) -> usize {
        self.len
    }

    /// Makes room for so many more keys.
    pub fn reserve(&mut self, more: usize) -> Result<(), TryReserveError> {
        let needed = self.len.saturating_add(more).saturating_mul(4) / 3 + 1;
        if needed > self.entries.len() {
            let (mut entries, size) = (Vec::new(), needed.checked_next_power_of_two().unwrap_or(usize::MAX));
            reserve(&mut entries, size)?;
            entries.resize(size, (0, VACANT));
            for (key, start) in std::mem::replace(&mut self.entries, entries).into_iter().filter(|it| it.1 != VACANT) {
                let place = self.place_of(key);
                self.entries[place] = (key, start);
            }
        }
        Ok(())
    }

    /// One folded multiplication. It is not the routing hash, whose top bits all of a shard's keys share.
    #[expect(clippy::cast_possible_truncation, reason = "both halves of the product are used")]
    #[inline]
    fn home_of(&self, key: u64) -> usize {
        let product = u128::from(key) * 0x9e37_79b9_7f4a_7c15;
        let folded = product as u64 ^ (product >> 64) as u64;
        // Linear probing needs every bit to count, whatever the keys' stride.
        (folded.wrapping_mul(0x9e37_79b9_7f4a_7c15).swap_bytes() as usize) & (self.entries.len() - 1)
    }

    /// Where a key is, or would be put.
    #[inline]
    fn place_of(&self, key: u64) -> usize {
        let mut place = self.home_of(key);
        while self.entries[place].0 != key && self.entries[place].1 != VACANT {
            place = (place + 1) & (self.entries.len() - 1);
        }
        place
    }

    #[inline]
    pub fn get(&self, key: u64) -> Option<usize> {
        Some(self.entries[self.place_of(key)].1).filter(|&start| start != VACANT)
    }

    /// Fails with the first key that is missing.
    pub fn get_all(&self, keys: impl Iterator<Item = u64>) -> Result<Vec<usize>, u64> {
        let keys = Vec::from_iter(keys);
        let fetch = |&key: &u64| prefetch(&self.entries[self.home_of(key)]);
        let (mut starts, mut ahead) = (Vec::with_capacity(keys.len()), keys.iter());
        ahead.by_ref().take(LOOK_AHEAD).for_each(fetch);
        for &key in &keys {
            ahead.next().into_iter().for_each(fetch);
            starts.push(self.get(key).ok_or(key)?);
        }
        Ok(starts)
    }

    /// There must be room, if the key is new.
    pub fn get_or_insert(&mut self, key: u64, start: usize) -> usize {
        let place = self.place_of(key);
        if self.entries[place].1 == VACANT {
            self.entries[place] = (key, start);
            self.len += 1;
        }
        self.entries[place].1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_of_any_stride_are_found_near_their_homes_however_the_index_has_grown() {
        for stride in (0..48).map(|bits| 1_u64 << bits).chain([3, 1000, 832_040, u64::MAX]) {
            let keys = Vec::from_iter((0..6000).map(|index| stride.wrapping_mul(index)));
            let mut index = Index::default();
            for (start, &key) in keys.iter().enumerate() {
                assert_eq!(index.get(key), None);
                index.reserve(1).unwrap();
                assert_eq!([start, 7].map(|offered| index.get_or_insert(key, offered)), [start; 2]);
            }
            assert_eq!(index.get_all(keys.iter().copied()), Ok(Vec::from_iter(0..index.len())));
            let missing = stride.wrapping_mul(6000);
            assert_eq!(index.get_all([0, missing, stride].into_iter()), Err(missing));
            let steps = |&key: &u64| index.place_of(key).wrapping_sub(index.home_of(key)) % index.entries.len();
            assert!(keys.iter().map(steps).sum::<usize>() < 3 * keys.len(), "stride {stride}");
        }
    }
}
