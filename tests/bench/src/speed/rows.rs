//! The table that both stores serve.

use laneway_ps::store::{Store, TableId};
use zerocopy::IntoBytes;

pub const ROWS: u64 = 1_000_000;
pub const DIM: usize = 128;

pub fn row_of(key: u64) -> [f32; DIM] {
    [key as f32; DIM]
}

pub fn store(rows: u64) -> anyhow::Result<(Store, TableId)> {
    let mut store = Store::default();
    let id = store.create("bench", DIM.try_into()?)?;
    for key in 0..rows {
        store.table_mut(id)?.put([key].into_iter(), row_of(key).as_bytes())?;
    }
    Ok((store, id))
}
