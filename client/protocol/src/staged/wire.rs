//! The bodies of the calls about a staged piece, which one library writes and the other reads.
//!
//! A request is a [`RequestHeader`], its ranges and, for a write that goes inside its call, the data. A reply is a
//! [`ReplyHeader`] and then the data of such a read, or the text of a failure.

use std::ops::Range;

use laneway_ipc::bulk::{Direction, Segment, Token};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::memory::{Body, Pool};
use crate::{Error, ErrorKind};

/// The most ranges of a piece.
pub const MOST_RANGES: usize = 256;
pub const REPLY_HEADER: usize = size_of::<ReplyHeader>();

#[derive(FromBytes, Immutable, IntoBytes, KnownLayout)]
#[repr(C)]
struct RequestHeader {
    verb: U32,
    ranges: U32,
    /// Of the export or, in a release, of the staging buffer.
    token: U64,
    /// Where the whole read or write ends in the export, so that one that does not fit is refused before any of it moves.
    reach: U64,
}

const READ: u32 = 1;
const WRITE: u32 = 2;
const READ_INLINE: u32 = 3;
const WRITE_INLINE: u32 = 4;
const RELEASE: u32 = 5;
const ABANDON: u32 = 6;

/// An offset in the export, and a length.
type PackedRange = [U64; 2];

#[derive(FromBytes, Immutable, IntoBytes, KnownLayout)]
#[repr(C)]
struct ReplyHeader {
    /// Zero, or a [`Refusal`].
    status: U64,
    /// Of the staging buffer, if there is one.
    token: U64,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Stage {
    pub export: Token,
    pub direction: Direction,
    /// Set if the data goes inside the call: where it starts in the request of a write.
    pub inline: Option<usize>,
    pub ranges: Vec<Range<usize>>,
    pub reach: u64,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Request {
    Stage(Stage),
    Release { buffer: Token, complete: bool },
}

#[derive(Debug)]
pub enum Refusal {
    /// Ask again when one of your pieces has been released.
    Busy,
    Revoked,
    OutOfRange,
    ReadOnly,
    NotForUs,
    Unreadable,
    /// The owner has no memory, or its copy failed.
    Failed(Error),
}

/// A `Stage` request, up to its data.
#[expect(clippy::cast_possible_truncation, reason = "there are at most MOST_RANGES")]
pub fn stage(export: Token, direction: Direction, inline: bool, segments: &[Segment], reach: u64) -> Vec<u8> {
    let verb = match (direction, inline) {
        (Direction::Read, false) => READ,
        (Direction::Write, false) => WRITE,
        (Direction::Read, true) => READ_INLINE,
        (Direction::Write, true) => WRITE_INLINE,
    };
    let ranges = (segments.len() as u32).into();
    let mut bytes =
        RequestHeader { verb: verb.into(), ranges, token: export.0.into(), reach: reach.into() }.as_bytes().to_vec();
    for segment in segments {
        bytes.extend_from_slice([segment.remote, segment.len].map(U64::new).as_bytes());
    }
    bytes
}

/// `complete` says that the piece's transfer has succeeded.
pub fn release(buffer: Token, complete: bool) -> Body {
    let verb = if complete { RELEASE } else { ABANDON };
    let header = RequestHeader { verb: verb.into(), ranges: U32::ZERO, token: buffer.0.into(), reach: U64::ZERO };
    Body::Owned(header.as_bytes().into())
}

pub fn parse(body: &[u8]) -> Option<Request> {
    let (header, rest) = RequestHeader::read_from_prefix(body).ok()?;
    let token = Token(header.token.get());
    let (direction, inline) = match header.verb.get() {
        READ => (Direction::Read, false),
        WRITE => (Direction::Write, false),
        READ_INLINE => (Direction::Read, true),
        WRITE_INLINE => (Direction::Write, true),
        verb @ (RELEASE | ABANDON) => return Some(Request::Release { buffer: token, complete: verb == RELEASE }),
        _ => return None,
    };
    let count = Some(header.ranges.get() as usize).filter(|&count| count <= MOST_RANGES)?;
    let (packed, data) = <[PackedRange]>::ref_from_prefix_with_elems(rest, count).ok()?;
    let range = |[offset, len]: &PackedRange| {
        Some(usize::try_from(offset.get()).ok()?..usize::try_from(offset.get().checked_add(len.get())?).ok()?)
    };
    let ranges = packed.iter().map(range).collect::<Option<_>>()?;
    let inline = inline.then(|| body.len() - data.len());
    Some(Request::Stage(Stage { export: token, direction, inline, ranges, reach: header.reach.get() }))
}

fn reply(status: u64, token: Option<Token>, text: &str) -> Body {
    let header = ReplyHeader { status: status.into(), token: token.map_or(0, |token| token.0).into() };
    Body::Owned([header.as_bytes(), text.as_bytes()].concat())
}

pub fn done(buffer: Option<Token>) -> Body {
    reply(0, buffer, "")
}

/// A reply with room for `len` bytes of data.
pub fn done_with_room(pool: &Pool, len: usize) -> Result<Body, Error> {
    let mut body = Body::with_len(pool, REPLY_HEADER + len)?;
    body.fill(|bytes| bytes[..REPLY_HEADER].fill(0));
    Ok(body)
}

impl Refusal {
    pub fn to_reply(&self) -> Body {
        let (status, text) = match self {
            Self::Busy => (1, ""),
            Self::Revoked => (2, ""),
            Self::OutOfRange => (3, ""),
            Self::ReadOnly => (4, ""),
            Self::NotForUs => (5, ""),
            Self::Unreadable => (6, ""),
            Self::Failed(error) if error.kind == ErrorKind::LimitExceeded => (7, &*error.message),
            Self::Failed(error) => (8, &*error.message),
        };
        reply(status, None, text)
    }
}

/// Gives the token of the staging buffer, which means nothing unless one was asked for.
pub fn parse_reply(body: &[u8]) -> Result<Token, Refusal> {
    let (header, text) = ReplyHeader::read_from_prefix(body).map_err(|_| Refusal::Unreadable)?;
    let failed = |kind| Refusal::Failed(Error::new(kind, String::from_utf8_lossy(text)));
    Err(match header.status.get() {
        0 => return Ok(Token(header.token.get())),
        1 => Refusal::Busy,
        2 => Refusal::Revoked,
        3 => Refusal::OutOfRange,
        4 => Refusal::ReadOnly,
        5 => Refusal::NotForUs,
        7 => failed(ErrorKind::LimitExceeded),
        8 => failed(ErrorKind::Unsupported),
        _ => Refusal::Unreadable,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words<const N: usize>(words: [u64; N]) -> Vec<u8> {
        words.map(u64::to_le_bytes).concat()
    }

    #[test]
    fn requests_and_replies_keep_their_bytes() {
        let request = stage(Token(7), Direction::Write, true, &[Segment { remote: 8, local: 0, len: 9 }], 20);
        assert_eq!(request, words([1 << 32 | 4, 7, 20, 8, 9]));
        let ranges = Vec::from_iter(Some(8..17));
        let parsed = Stage { export: Token(7), direction: Direction::Write, inline: Some(40), ranges, reach: 20 };
        assert_eq!(parse(&request), Some(Request::Stage(parsed)));
        assert_eq!(*release(Token(7), true), words([5, 7, 0]));
        assert_eq!(*release(Token(7), false), words([6, 7, 0]));
        assert_eq!(*done(Some(Token(7))), words([0, 7]));
        for status in 1..=8 {
            assert_eq!(*parse_reply(&words([status, 0])).unwrap_err().to_reply(), words([status, 0]));
        }
    }

    #[test]
    fn ranges_that_are_missing_overflow_or_are_too_many_are_unreadable() {
        assert_eq!(parse(&words([2 << 32 | 1, 7, 0, 8, 9])), None);
        assert_eq!(parse(&words([1 << 32 | 1, 7, 0, u64::MAX, 9])), None);
        assert_eq!(parse(&stage(Token(7), Direction::Read, false, &[Segment::default(); MOST_RANGES + 1], 0)), None);
    }
}
