//! Small messages that had to wait for their turn, packed to travel as one.

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::memory::total_len;

/// A longer message goes alone.
pub const LARGEST_MESSAGE: usize = 1024;
/// These also bound what a receiver takes in beyond its limit.
pub const MOST_MESSAGES: usize = 256;
pub const MOST_BYTES: usize = 32 << 10;

#[derive(FromBytes, Immutable, IntoBytes, KnownLayout)]
#[repr(C)]
struct Prefix {
    tag: U64,
    len: U32,
}

pub fn packed_len(body: usize) -> usize {
    size_of::<Prefix>() + body
}

#[expect(clippy::cast_possible_truncation, reason = "it is at most LARGEST_MESSAGE")]
pub fn push(batch: &mut Vec<u8>, tag: u64, parts: &[&[u8]]) {
    let len = total_len(parts) as u32;
    batch.extend_from_slice(Prefix { tag: tag.into(), len: len.into() }.as_bytes());
    for part in parts {
        batch.extend_from_slice(part);
    }
}

/// Each tag with its body.
pub fn unpack(mut batch: &[u8]) -> impl Iterator<Item = (u64, &[u8])> {
    let next = move || {
        let (prefix, rest) = Prefix::read_from_prefix(batch).ok()?;
        let (body, rest) = rest.split_at_checked(prefix.len.get() as usize)?;
        batch = rest;
        Some((prefix.tag.get(), body))
    };
    std::iter::from_fn(next).take(MOST_MESSAGES)
}

pub fn remove(batch: &mut Vec<u8>, index: usize) {
    let end_of = |count| unpack(batch).take(count).map(|(_, body)| packed_len(body.len())).sum::<usize>();
    let range = end_of(index)..end_of(index + 1);
    batch.drain(range);
}
