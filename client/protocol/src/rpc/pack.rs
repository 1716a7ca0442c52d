//! Small calls that had to wait for a slot, packed to share one.
//!
//! A pack is a call like any other, and is resumed like one. The callee gives its calls to the handlers in order and one at
//! a time, so a slot still stands for one running request. The response tells how many were started, and holds the
//! answers. A call that was started and has no answer there is resumed by its own id. The others are sent again.
//!
//! A callee that leaves cannot count on that resume, since the caller may be stopped. It sends such a *late answer* as a
//! call of its own, which the caller looks at only when the callee has gone.

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::failure;
use super::header::Kind;
use super::skew::Offset;
use super::types::{Incoming, Reply};
use crate::memory::{Body, total_len};
use crate::{CallId, Error, Micros};

/// A longer request or answer goes alone.
pub(super) const LARGEST_BODY: usize = 1024;
pub(super) const MOST_CALLS: usize = 64;
/// How long a callee keeps a pack's answers back for the rest.
pub(super) const HOLD: Micros = 1000;

#[derive(FromBytes, Immutable, IntoBytes, KnownLayout)]
#[repr(C)]
struct Prefix {
    call: U64,
    word: U64,
    code: U32,
    len: U32,
}

/// A request or an answer in a pack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Entry<'a> {
    pub call: CallId,
    /// A request's deadline on the caller's clock, or an answer's [`Kind`].
    pub word: u64,
    /// A request's operation, or a failure's code.
    pub code: u32,
    pub body: &'a [u8],
}

pub(super) fn packed_len(body: usize) -> usize {
    size_of::<Prefix>() + body
}

/// Appends an [`Entry`] whose body is given in parts.
#[expect(clippy::cast_possible_truncation, reason = "it fits a slot")]
#[inline]
pub(super) fn append(pack: &mut Vec<u8>, call: CallId, word: u64, code: u32, parts: &[&[u8]]) {
    let len = total_len(parts) as u32;
    pack.extend_from_slice(
        Prefix { call: call.0.into(), word: word.into(), code: code.into(), len: len.into() }.as_bytes(),
    );
    for part in parts {
        pack.extend_from_slice(part);
    }
}

impl<'a> Entry<'a> {
    #[inline]
    pub fn take_from(pack: &mut &'a [u8]) -> Option<Self> {
        let (Prefix { call, word, code, len }, rest) = Prefix::read_from_prefix(pack).ok()?;
        let body;
        (body, *pack) = rest.split_at_checked(len.get() as usize)?;
        Some(Self { call: CallId(call.get()), word: word.get(), code: code.get(), body })
    }

    #[inline]
    pub fn kind(self) -> Option<Kind> {
        Kind::from_code(self.word.try_into().ok()?)
    }

    /// Of an answer from `peer`.
    #[inline(always)]
    pub fn to_result(self, peer: &str) -> Result<Reply, Error> {
        match self.kind() {
            Some(Kind::Reply) => Ok(Reply::Local(Body::copied(&[self.body]), None)),
            kind => Err(failure::to_error(peer, kind, self.code, self.body)),
        }
    }
}

/// A pack that a callee is working through.
#[derive(Debug)]
pub(super) struct OpenPack {
    requests: Body,
    /// How much of those has been read.
    read: usize,
    offset: Offset,
    pub started: u32,
    /// The call that a handler has.
    pub running: Option<CallId>,
    pub answers: Vec<u8>,
    room: usize,
}

impl OpenPack {
    /// The answers may take `room` bytes.
    pub fn new(requests: Body, offset: Offset, room: usize) -> Self {
        let answers = Vec::with_capacity(requests.len());
        Self { requests, read: 0, offset, started: 0, running: None, answers, room }
    }

    /// Whether another call can be started: there is one, and there is room to say how it ended.
    #[inline]
    pub fn has_next(&self) -> bool {
        self.read < self.requests.len() && self.has_room(0) && (self.started as usize) < MOST_CALLS
    }

    #[inline]
    pub fn has_room(&self, answer: usize) -> bool {
        answer <= LARGEST_BODY && self.answers.len() + packed_len(answer) <= self.room
    }

    /// Starts the next call that has not expired. Its handler knows it by the `pack`'s id.
    #[inline]
    pub fn start_next(&mut self, pack: CallId, now: Micros) -> Option<Incoming> {
        while self.has_next() {
            let mut rest = &self.requests[self.read..];
            let unread = rest.len();
            let Entry { call, word, code, body } = Entry::take_from(&mut rest)?;
            self.read += unread - rest.len();
            self.started += 1;
            self.running = Some(call);
            let deadline = self.offset.apply(word);
            if now < deadline {
                return Some(Incoming { id: pack, op: code, body: Body::copied(&[body]), deadline });
            }
            self.answer(Kind::Expired, 0, &[]);
        }
        None
    }

    /// Answers the call that is running. There must be room.
    #[inline]
    pub fn answer(&mut self, kind: Kind, code: u32, body: &[u8]) {
        if let Some(call) = self.running.take() {
            append(&mut self.answers, call, kind as u64, code, &[body]);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_keeps_its_bytes_and_one_that_is_cut_short_is_not_read() {
        let (entry, mut pack) = (Entry { call: CallId(1), word: 2, code: 3, body: b"ab" }, Vec::new());
        append(&mut pack, CallId(1), 2, 3, &[b"a", b"b"]);
        assert_eq!(pack, b"\x01\0\0\0\0\0\0\0\x02\0\0\0\0\0\0\0\x03\0\0\0\x02\0\0\0ab");
        assert_eq!(Entry::take_from(&mut &pack[..]), Some(entry));
        assert!((0..pack.len()).all(|len| Entry::take_from(&mut &pack[..len]).is_none()));
    }
}
