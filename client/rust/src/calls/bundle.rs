//! Small messages that had to wait for their turn, packed to travel as one.

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// A longer message goes alone.
pub const LARGEST_PART: usize = 1024;
/// These also bound what a receiver takes in beyond its limit.
pub const MOST_PARTS: usize = 256;
pub const MOST_BYTES: usize = 32 << 10;

#[derive(FromBytes, Immutable, IntoBytes, KnownLayout)]
#[repr(C)]
struct Label {
    tag: U64,
    len: U32,
}

pub fn packed_len(body: usize) -> usize {
    size_of::<Label>() + body
}

#[expect(clippy::cast_possible_truncation, reason = "it is at most LARGEST_PART")]
pub fn push(bundle: &mut Vec<u8>, tag: u64, parts: &[&[u8]]) {
    let len = super::body::total_len(parts) as u32;
    bundle.extend_from_slice(Label { tag: tag.into(), len: len.into() }.as_bytes());
    parts.iter().for_each(|part| bundle.extend_from_slice(part));
}

/// Each tag with its body.
pub fn unpack(mut bundle: &[u8]) -> impl Iterator<Item = (u64, &[u8])> {
    let next = move || {
        let (label, rest) = Label::read_from_prefix(bundle).ok()?;
        let body;
        (body, bundle) = rest.split_at_checked(label.len.get() as usize)?;
        Some((label.tag.get(), body))
    };
    std::iter::from_fn(next).take(MOST_PARTS)
}

pub fn remove(bundle: &mut Vec<u8>, index: usize) {
    let end_of = |count| unpack(bundle).take(count).map(|(_, body)| packed_len(body.len())).sum::<usize>();
    let range = end_of(index)..end_of(index + 1);
    bundle.drain(range);
}
