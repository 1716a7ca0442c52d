//! What clients and shards say to each other. Numbers are little-endian, and need no alignment.
//!
//! | Op | Request | Reply |
//! |---|---|---|
//! | [`CREATE`], [`OPEN`] | [`TableRequest`], the table's name | [`Description`] |
//! | [`GET`] | [`Batch`], keys | a row for each key |
//! | [`PUT`], [`UPDATE`] | [`Batch`], keys, a row for each key | nothing |

use zerocopy::little_endian::{F32, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

pub const CREATE: u32 = 1;
pub const OPEN: u32 = 2;
pub const GET: u32 = 3;
pub const PUT: u32 = 4;
pub const UPDATE: u32 = 5;

/// The codes that a shard fails a call with, which [`laneway::Error::code`] gives back.
pub mod code {
    pub const MALFORMED: u32 = 1;
    pub const UNKNOWN_TABLE: u32 = 2;
    pub const MISSING_KEY: u32 = 3;
    /// The row size or the number of shards is not the shard's.
    pub const MISMATCH: u32 = 4;
    pub const FULL: u32 = 5;
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct TableRequest {
    /// How many shards the client spreads keys over.
    pub shards: U32,
    /// The values in a row. Only [`CREATE`] reads it.
    pub dim: U32,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Description {
    /// This shard's number for the table.
    pub table: U32,
    pub dim: U32,
    /// How many rows this shard holds.
    pub rows: U64,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Batch {
    pub table: U32,
    /// The learning rate. Only [`UPDATE`] reads it.
    pub rate: F32,
    /// How many keys follow.
    pub keys: U64,
}

impl TableRequest {
    /// Splits a request into its header and the table's name.
    pub fn parse(body: &[u8]) -> Option<(&Self, &str)> {
        let (table_request, name) = Self::ref_from_prefix(body).ok()?;
        Some((table_request, str::from_utf8(name).ok()?))
    }
}

impl Batch {
    /// Splits a request into its header, its keys and its rows.
    pub fn parse(body: &[u8]) -> Option<(&Self, &[U64], &[u8])> {
        let (batch, rest) = Self::ref_from_prefix(body).ok()?;
        let (keys, rows) = <[U64]>::ref_from_prefix_with_elems(rest, batch.keys.get().try_into().ok()?).ok()?;
        Some((batch, keys, rows))
    }
}
