//! The table that both stores serve.

pub const ROWS: u64 = 1_000_000;
pub const DIM: usize = 128;

pub fn row_of(key: u64) -> [f32; DIM] {
    [key as f32; DIM]
}
