//! What each row must hold, given how many updates it has had.
//!
//! A row's values are a hash of the run, its key and that count, as integers
//! below 2^23. A gradient is the step from one count's values to the next's. So
//! `f32` arithmetic is exact however long the run, and no two updates are alike.
//! Updates only add, so the error from a lost or doubled one stays until it is read.

use anyhow::bail;

use crate::route::mix;

/// A power of two, so that scaling by it is exact.
pub const RATE: f32 = 0.5;

/// The account of a range of keys. It holds only while nobody else writes to them.
pub struct Ledger {
    run: u64,
    first_key: u64,
    dim: u32,
    updates: Vec<u64>,
}

impl Ledger {
    /// `run` tells these rows from those that an earlier process left under the same keys.
    pub fn new(run: u64, first_key: u64, rows: usize, dim: u32) -> Self {
        Self { run, first_key, dim, updates: vec![0; rows] }
    }

    pub fn keys(&self) -> Vec<u64> {
        (self.first_key..).take(self.updates.len()).collect()
    }

    /// Writes what the rows of `keys` hold now.
    pub fn fill(&self, keys: &[u64], rows: &mut [f32]) {
        for (&key, row) in keys.iter().zip(rows.chunks_exact_mut(self.dim as usize)) {
            for (out, value) in row.iter_mut().zip(self.row(key, self.updates[self.index(key)])) {
                *out = value;
            }
        }
    }

    /// Writes the next gradient of each key, and counts it as applied.
    pub fn advance(&mut self, keys: &[u64], gradients: &mut [f32]) {
        for (&key, gradient) in keys.iter().zip(gradients.chunks_exact_mut(self.dim as usize)) {
            let index = self.index(key);
            let count = self.updates[index];
            for (slope, (now, next)) in gradient.iter_mut().zip(self.row(key, count).zip(self.row(key, count + 1))) {
                *slope = (now - next) / RATE;
            }
            self.updates[index] += 1;
        }
    }

    /// Compares every value of `rows` with what it must be.
    pub fn check(&self, keys: &[u64], rows: &[f32]) -> anyhow::Result<()> {
        for (&key, row) in keys.iter().zip(rows.chunks_exact(self.dim as usize)) {
            let count = self.updates[self.index(key)];
            if !equal(row, self.row(key, count)) {
                bail!("key {key:#x} is wrong after {count} updates: {}", self.diagnose(key, count, row));
            }
        }
        Ok(())
    }

    fn diagnose(&self, key: u64, count: u64, row: &[f32]) -> String {
        if let Some(before) = count.checked_sub(1) {
            if equal(row, self.row(key, before)) {
                return "the last one was lost, or the row is stale".into();
            }
            if equal(row, self.row(key, before).zip(self.row(key, count)).map(|(old, new)| new + (new - old))) {
                return "the last one was applied twice".into();
            }
        }
        first_difference(row, self.row(key, count)).unwrap_or_default()
    }

    #[expect(clippy::cast_possible_truncation, reason = "the key is one of this ledger's")]
    fn index(&self, key: u64) -> usize {
        (key - self.first_key) as usize
    }

    /// One hash for a row and one multiplication for a value, so that checking does not set the pace.
    #[expect(clippy::cast_possible_truncation, reason = "both halves of the hash are used")]
    fn row(&self, key: u64, count: u64) -> impl Iterator<Item = f32> + use<> {
        let hash = mix(mix(self.run ^ mix(key)) ^ count);
        let first = hash as u32;
        let step = (hash >> 32) as u32;
        // With the count's parity as its lowest bit, every value changes in every update.
        let parity = (count & 1) as u32;
        (0..self.dim).map(move |column| ((first.wrapping_add(step.wrapping_mul(column)) >> 10 << 1) | parity) as f32)
    }
}

/// It never stops early, which lets the compiler vectorize it.
fn equal(row: &[f32], wanted: impl Iterator<Item = f32>) -> bool {
    row.iter().zip(wanted).fold(0, |bits, (value, wanted)| bits | (value.to_bits() ^ wanted.to_bits())) == 0
}

/// Describes the first value whose bits are not the wanted ones.
pub fn first_difference(row: &[f32], wanted: impl Iterator<Item = f32>) -> Option<String> {
    let mut pairs = row.iter().zip(wanted).enumerate();
    let (column, (value, wanted)) = pairs.find(|(_, (value, wanted))| value.to_bits() != wanted.to_bits())?;
    Some(format!("column {column} is {value}, not {wanted}"))
}

#[cfg(test)]
mod tests {
    use zerocopy::IntoBytes;

    use super::*;
    use crate::store::{Store, TableId};

    const KEYS: [u64; 2] = [100, 101];
    const VALUES: usize = 10;

    /// A ledger, and a real store that it keeps the account of.
    struct Fixture(Ledger, Store);

    impl Fixture {
        fn new() -> Self {
            let ledger = Ledger::new(7, KEYS[0], KEYS.len(), 5);
            let mut store = Store::default();
            let mut rows = [0.; VALUES];
            ledger.fill(&KEYS, &mut rows);
            let id = store.create("rows", 5).unwrap();
            store.table_mut(id).unwrap().put(KEYS.into_iter(), rows.as_bytes()).unwrap();
            Self(ledger, store)
        }

        /// One update, which reaches the store that many times.
        fn update(&mut self, times: usize) -> &mut Self {
            let mut gradients = [0.; VALUES];
            self.0.advance(&KEYS, &mut gradients);
            let table = self.1.table_mut(TableId(0)).unwrap();
            for _ in 0..times {
                table.update(KEYS.into_iter(), RATE, gradients.as_bytes()).unwrap();
            }
            self
        }

        fn rows(&self) -> [f32; VALUES] {
            let mut rows = [0.; VALUES];
            self.1.table(TableId(0)).unwrap().get(KEYS.into_iter()).unwrap().gather(rows.as_mut_bytes());
            rows
        }

        fn complaint(&self) -> String {
            self.0.check(&KEYS, &self.rows()).unwrap_err().to_string()
        }
    }

    #[test]
    fn values_stay_exact_through_a_million_updates() {
        let mut fixture = Fixture::new();
        for _ in 0..1_000_000 {
            fixture.update(1);
        }
        fixture.0.check(&KEYS, &fixture.rows()).unwrap();
    }

    #[test]
    fn a_lost_update_is_caught() {
        assert!(Fixture::new().update(1).update(0).complaint().contains("was lost"));
    }

    #[test]
    fn a_doubled_update_is_caught() {
        assert!(Fixture::new().update(1).update(2).complaint().contains("applied twice"));
    }

    #[test]
    fn later_updates_do_not_hide_a_fault() {
        for (first, second) in [(0, 1), (2, 1), (0, 2), (2, 0), (0, 0)] {
            let mut fixture = Fixture::new();
            fixture.update(first).update(second);
            for _ in 0..100 {
                assert!(fixture.update(1).complaint().contains("key 0x64 is wrong"));
            }
        }
    }

    #[test]
    fn a_misplaced_row_or_any_one_wrong_value_is_caught() {
        let fixture = Fixture::new();
        assert!(fixture.0.check(&[101, 100], &fixture.rows()).is_err());
        for position in 0..VALUES {
            let mut rows = fixture.rows();
            rows[position] = f32::from_bits(rows[position].to_bits() ^ 1);
            let text = fixture.0.check(&KEYS, &rows).unwrap_err().to_string();
            assert!(text.contains(&format!("column {}", position % 5)), "{text}");
        }
    }

    #[test]
    fn the_rows_of_an_earlier_run_are_caught() {
        assert!(Ledger::new(8, KEYS[0], KEYS.len(), 5).check(&KEYS, &Fixture::new().rows()).is_err());
    }
}
