//! One shard's tables of `f32` rows. It knows no transport.
//!
//! Rows go in and out as bytes of any alignment, so that they can stay in the
//! buffer that they travel in. An operation that fails changes nothing.

mod index;
mod memory;

use zerocopy::IntoBytes;

use self::index::Index;
use self::memory::{prefetch, reserve};

/// The most values in a row.
pub const MAX_DIM: u32 = 1 << 20;
const MAX_NAME: usize = 128;
/// How many rows of a get are on their way from memory while one is copied.
const LOOK_AHEAD: usize = 8;
/// The processor finds the rest of a longer row by itself.
const PREFETCHED_VALUES: usize = 256;
const VALUES_IN_A_LINE: usize = 16;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Error {
    #[error("a table's name has 1 to {MAX_NAME} bytes, not {0}")]
    BadName(usize),
    #[error("a row has 1 to {MAX_DIM} values, not {0}")]
    BadDim(u32),
    #[error("table {table:?} exists with rows of {has} values, not {wanted}; use another name")]
    OtherDim { table: String, has: u32, wanted: u32 },
    #[error("there is no table {table:?}; the tables are {known:?}")]
    UnknownName { table: String, known: Vec<String> },
    #[error("there is no table number {0}; create or open the table first")]
    UnknownId(u32),
    #[error("table {table:?} has no key {key}; put it first")]
    MissingKey { table: String, key: u64 },
    #[error("{keys} keys of table {table:?} need {row_bytes} bytes each, but {bytes} bytes came with them")]
    BadLength { table: String, keys: usize, row_bytes: usize, bytes: usize },
    #[error("there is no memory for {rows} more rows of table {table:?}; use more shards")]
    Full { table: String, rows: usize },
}

/// Names a table within one store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TableId(pub u32);

#[derive(Default)]
pub struct Store {
    tables: Vec<Table>,
}

impl Store {
    /// Makes an empty table with rows of `dim` values, unless just such a table exists.
    pub fn create(&mut self, name: &str, dim: u32) -> Result<TableId, Error> {
        if !(1..=MAX_NAME).contains(&name.len()) {
            return Err(Error::BadName(name.len()));
        }
        if !(1..=MAX_DIM).contains(&dim) {
            return Err(Error::BadDim(dim));
        }
        if !self.tables.iter().any(|table| table.name == name) {
            self.tables.push(Table { name: name.into(), dim, index: Index::default(), values: Vec::new() });
        }
        let id = self.open(name)?;
        match self.table(id)?.dim {
            has if has == dim => Ok(id),
            has => Err(Error::OtherDim { table: name.into(), has, wanted: dim }),
        }
    }

    pub fn open(&self, name: &str) -> Result<TableId, Error> {
        let found = (0..).zip(&self.tables).find(|(_, table)| table.name == name);
        found.map(|(id, _)| TableId(id)).ok_or_else(|| Error::UnknownName {
            table: name.into(),
            known: self.tables.iter().map(|table| table.name.clone()).collect(),
        })
    }

    pub fn table(&self, id: TableId) -> Result<&Table, Error> {
        self.tables.get(id.0 as usize).ok_or(Error::UnknownId(id.0))
    }

    pub fn table_mut(&mut self, id: TableId) -> Result<&mut Table, Error> {
        self.tables.get_mut(id.0 as usize).ok_or(Error::UnknownId(id.0))
    }
}

pub struct Table {
    name: String,
    dim: u32,
    /// Where each key's row starts in `values`.
    index: Index,
    values: Vec<f32>,
}

impl Table {
    /// The values in a row.
    pub fn dim(&self) -> u32 {
        self.dim
    }

    pub fn rows(&self) -> usize {
        self.index.len()
    }

    fn row_bytes(&self) -> usize {
        self.dim as usize * size_of::<f32>()
    }

    /// Makes room for more rows, so that a load of known size allocates once.
    pub fn reserve(&mut self, rows: usize) -> Result<(), Error> {
        let values = reserve(&mut self.values, rows.saturating_mul(self.dim as usize));
        values.and_then(|()| self.index.reserve(rows)).map_err(|_| Error::Full { table: self.name.clone(), rows })
    }

    /// Finds the rows of `keys`, ready to be copied out.
    pub fn get(&self, keys: impl ExactSizeIterator<Item = u64>) -> Result<Found<'_>, Error> {
        Ok(Found { table: self, starts: self.locate(keys)? })
    }

    /// Adds or replaces one row for each key.
    pub fn put(&mut self, keys: impl ExactSizeIterator<Item = u64> + Clone, rows: &[u8]) -> Result<(), Error> {
        self.check_length(keys.len(), rows)?;
        self.reserve(keys.clone().filter(|&key| self.index.get(key).is_none()).count())?;
        let dim = self.dim as usize;
        for (key, row) in keys.zip(rows.chunks_exact(self.row_bytes())) {
            let end = self.values.len();
            match self.index.get_or_insert(key, end) {
                start if start == end => self.values.extend(floats(row)),
                start => self.values[start..start + dim].as_mut_bytes().copy_from_slice(row),
            }
        }
        Ok(())
    }

    /// `row -= rate * gradient`, for each key as often as it is named.
    pub fn update(
        &mut self,
        keys: impl ExactSizeIterator<Item = u64>,
        rate: f32,
        gradients: &[u8],
    ) -> Result<(), Error> {
        self.check_length(keys.len(), gradients)?;
        let dim = self.dim as usize;
        for (start, gradient) in self.locate(keys)?.into_iter().zip(gradients.chunks_exact(self.row_bytes())) {
            for (value, slope) in self.values[start..start + dim].iter_mut().zip(floats(gradient)) {
                *value -= rate * slope;
            }
        }
        Ok(())
    }

    /// A pass of its own, so that a missing key is found before any row is
    /// touched, and so that the cache misses of the lookups overlap.
    fn locate(&self, keys: impl ExactSizeIterator<Item = u64>) -> Result<Vec<usize>, Error> {
        self.index.get_all(keys).map_err(|key| Error::MissingKey { table: self.name.clone(), key })
    }

    fn check_length(&self, keys: usize, rows: &[u8]) -> Result<(), Error> {
        let row_bytes = self.row_bytes();
        let bytes = rows.len();
        if keys.checked_mul(row_bytes) == Some(bytes) {
            return Ok(());
        }
        Err(Error::BadLength { table: self.name.clone(), keys, row_bytes, bytes })
    }
}

/// The rows that a get has found.
pub struct Found<'a> {
    table: &'a Table,
    starts: Vec<usize>,
}

impl Found<'_> {
    /// The size of all the rows together.
    pub fn bytes(&self) -> usize {
        self.starts.len().saturating_mul(self.table.row_bytes())
    }

    /// Copies the rows, in the order of their keys, to the [`bytes`](Self::bytes) of `out`.
    pub fn gather(&self, out: &mut [u8]) {
        let values = &self.table.values[..];
        let dim = self.table.dim as usize;
        let fetch = |&start: &usize| {
            let row = &values[start..start + dim.min(PREFETCHED_VALUES)];
            row.iter().step_by(VALUES_IN_A_LINE).chain(row.last()).for_each(prefetch);
        };
        let mut ahead = self.starts.iter();
        ahead.by_ref().take(LOOK_AHEAD).for_each(fetch);
        for (&start, row) in self.starts.iter().zip(out.chunks_exact_mut(self.table.row_bytes())) {
            ahead.next().into_iter().for_each(fetch);
            row.copy_from_slice(values[start..start + dim].as_bytes());
        }
    }
}

fn floats(bytes: &[u8]) -> impl Iterator<Item = f32> {
    bytes.as_chunks().0.iter().map(|&value| f32::from_le_bytes(value))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Keys 10 and 20.
    fn store() -> (Store, TableId) {
        let mut store = Store::default();
        let id = store.create("words", 2).unwrap();
        store.table_mut(id).unwrap().put([10, 20].into_iter(), [1f32, 2., 3., 4.].as_bytes()).unwrap();
        (store, id)
    }

    fn read(table: &Table, keys: &[u64]) -> Vec<f32> {
        let found = table.get(keys.iter().copied()).unwrap();
        let mut bytes = vec![0; found.bytes()];
        found.gather(&mut bytes);
        floats(&bytes).collect()
    }

    #[test]
    fn rows_come_back_in_the_order_of_the_keys() {
        let (store, id) = store();
        assert_eq!(read(store.table(id).unwrap(), &[20, 10, 20]), [3., 4., 1., 2., 3., 4.]);
    }

    #[test]
    fn creating_again_keeps_the_rows_and_needs_the_same_shape() {
        let (mut store, id) = store();
        assert_eq!(store.create("words", 2), Ok(id));
        assert_eq!(store.create("words", 3), Err(Error::OtherDim { table: "words".into(), has: 2, wanted: 3 }));
        assert_eq!(store.table(id).unwrap().rows(), 2);
        assert_ne!(store.create("other", 3).unwrap(), id);
    }

    #[test]
    fn a_table_that_is_refused_is_not_made() {
        let (mut store, _) = store();
        assert_eq!(store.create("flat", 0), Err(Error::BadDim(0)));
        assert_eq!(store.create("flat", u32::MAX), Err(Error::BadDim(u32::MAX)));
        assert_eq!(store.create("", 1), Err(Error::BadName(0)));
        assert_eq!(store.open("flat"), Err(Error::UnknownName { table: "flat".into(), known: vec!["words".into()] }));
    }

    #[test]
    fn a_put_replaces_a_row_in_place() {
        let (mut store, id) = store();
        let table = store.table_mut(id).unwrap();
        table.put([20, 30, 30].into_iter(), [5f32, 6., 0., 0., 7., 8.].as_bytes()).unwrap();
        assert_eq!(read(table, &[10, 20, 30]), [1., 2., 5., 6., 7., 8.]);
        assert_eq!(table.values.len(), 6);
    }

    #[test]
    fn an_update_applies_each_time_its_key_is_named() {
        let (mut store, id) = store();
        let table = store.table_mut(id).unwrap();
        table.update([20, 20].into_iter(), 0.5, [2f32, 4., 2., -8.].as_bytes()).unwrap();
        assert_eq!(read(table, &[10, 20]), [1., 2., 1., 6.]);
    }

    #[test]
    fn a_write_that_fails_changes_nothing() {
        let (mut store, id) = store();
        let table = store.table_mut(id).unwrap();
        let missing = table.update([10, 11].into_iter(), 1., [1f32; 4].as_bytes());
        assert_eq!(missing, Err(Error::MissingKey { table: "words".into(), key: 11 }));
        assert!(matches!(table.update([10].into_iter(), 1., &[1; 9]), Err(Error::BadLength { .. })));
        assert!(matches!(table.put([10, 11].into_iter(), &[1; 8]), Err(Error::BadLength { .. })));
        assert!(matches!(table.reserve(usize::MAX), Err(Error::Full { .. })));
        assert_eq!((table.rows(), read(table, &[10, 20])), (2, vec![1., 2., 3., 4.]));
    }
}
