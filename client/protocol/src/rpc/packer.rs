//! The caller's side of [packs](super::pack): which calls go in one, and what became of each.

use std::collections::BTreeMap;

use super::header::Kind;
use super::pack::{self, Entry, HOLD, LARGEST_BODY, MOST_CALLS};
use crate::memory::total_len;
use crate::{CallId, Micros, OpId};

#[derive(Debug)]
pub(super) struct Pack {
    /// Of its calls, in order. `None` for one that was aborted after the pack had left.
    ops: Vec<Option<OpId>>,
    pub requests: Vec<u8>,
}

/// What became of one call of a pack.
pub(super) enum Fate<'a> {
    Answered(Entry<'a>),
    /// The callee holds it, or its answer. The last that was started may still be running.
    Started {
        is_last: bool,
    },
    NotStarted,
    /// The response could not be read.
    Unknown,
}

/// What the callee has said of a pack.
#[derive(Clone, Copy)]
pub(super) struct Response<'a> {
    pub kind: Option<Kind>,
    pub started: u32,
    pub answers: &'a [u8],
}

impl Response<'_> {
    /// For a pack that will not be sent after all.
    pub const UNSENT: Self = Self { kind: Some(Kind::Missing), started: 0, answers: &[] };
}

impl Pack {
    pub fn len(&self) -> usize {
        self.ops.len()
    }

    /// Each call's request, operation and fate.
    #[inline]
    pub fn calls<'a>(&'a self, response: Response<'a>) -> impl Iterator<Item = (Entry<'a>, Option<OpId>, Fate<'a>)> {
        let (mut requests, mut answers) = (&self.requests[..], response.answers);
        (1..).zip(&self.ops).map_while(move |(count, &op)| {
            let request = Entry::take_from(&mut requests)?;
            let fate = match response.kind {
                Some(Kind::Answers) if count <= response.started => match Entry::take_from(&mut answers) {
                    Some(answer) if answer.call == request.call => Fate::Answered(answer),
                    _ => Fate::Started { is_last: count == response.started },
                },
                Some(Kind::Answers | Kind::Missing | Kind::Unreadable) => Fate::NotStarted,
                _ => Fate::Unknown,
            };
            Some((request, op, fate))
        })
    }

    /// Forgets an operation, and its request too unless the pack `has_left`.
    pub fn abort(&mut self, op: OpId, has_left: bool) {
        let Some(index) = self.ops.iter().position(|&packed| packed == Some(op)) else { return };
        if has_left {
            self.ops[index] = None;
            return;
        }
        let end_of =
            |count| self.calls(Response::UNSENT).take(count).map(|(it, ..)| pack::packed_len(it.body.len())).sum();
        let range: std::ops::Range<usize> = end_of(index)..end_of(index + 1);
        self.requests.drain(range);
        self.ops.remove(index);
    }

    pub fn into_ops(self) -> impl Iterator<Item = OpId> {
        self.ops.into_iter().flatten()
    }
}

pub(super) struct Added {
    pub call: CallId,
    /// Its pack, if that is new.
    pub new: Option<CallId>,
    pub is_full: bool,
}

#[derive(Debug)]
pub(super) struct Packer {
    /// Those that have not been answered. A pack's id is lower than its calls', and those than the next pack's.
    packs: BTreeMap<CallId, Pack>,
    /// The last has not left, and takes more calls.
    is_filling: bool,
    /// How many calls go in a pack. It doubles while they are answered quickly and briefly, so a peer whose handlers take their
    /// time gets no packs.
    size: usize,
    largest_size: usize,
}

impl Default for Packer {
    fn default() -> Self {
        Self { packs: BTreeMap::new(), is_filling: false, size: 1, largest_size: MOST_CALLS }
    }
}

impl Packer {
    /// Whether a request of this length that must wait for a slot of `room` bytes goes in a pack.
    #[inline]
    pub fn takes(&self, len: usize, room: usize) -> bool {
        self.size > 1 && len <= LARGEST_BODY && 2 * pack::packed_len(len) <= room
    }

    /// Whether enough packs are on their way to keep the callee at work. A request then joins a pack even if a slot is free.
    /// That costs it little, since no pack is held for long.
    #[inline]
    pub fn is_busy(&self) -> bool {
        self.packs.len() >= 2 + usize::from(self.is_filling)
    }

    /// The pack that should go on filling, rather than take a slot.
    pub fn held(&self) -> Option<CallId> {
        let (id, pack) = self.packs.last_key_value().filter(|_| self.is_filling && self.is_busy())?;
        (pack.len() < self.size).then_some(*id)
    }

    /// Adds a request to the pack that is filling, or else to a new one.
    #[inline]
    pub fn add(
        &mut self,
        op: OpId,
        (code, deadline, parts): (u32, Micros, &[&[u8]]),
        room: usize,
        mut next_id: impl FnMut() -> CallId,
    ) -> Added {
        let len = pack::packed_len(total_len(parts));
        let has_room =
            |pack: &&mut Pack| self.is_filling && pack.len() < self.size && pack.requests.len() + len <= room;
        let (pack, new) = match self.packs.last_entry().map(|last| last.into_mut()).filter(has_room) {
            Some(pack) => (pack, None),
            None => {
                let (ops, requests) = (Vec::with_capacity(self.size), Vec::with_capacity(room.min(self.size * len)));
                let id = next_id();
                self.is_filling = true;
                (self.packs.entry(id).or_insert(Pack { ops, requests }), Some(id))
            }
        };
        let call = next_id();
        pack::append(&mut pack.requests, call, deadline, code, parts);
        pack.ops.push(Some(op));
        Added { call, new, is_full: pack.len() >= self.size }
    }

    /// Gives the requests of a pack that is about to leave, unless they had better go each by itself.
    pub fn seal(&mut self, id: CallId) -> Option<&[u8]> {
        self.is_filling &= self.packs.last_key_value().is_some_and(|(last, _)| *last != id);
        self.packs.get(&id).filter(|pack| pack.len() > 1 && self.size > 1).map(|pack| &pack.requests[..])
    }

    /// The pack that an operation's call is in, if it is in one.
    pub fn holding(&mut self, call: CallId, op: OpId) -> Option<(CallId, &mut Pack)> {
        let (id, pack) = self.packs.range_mut(..call).next_back()?;
        pack.ops.contains(&Some(op)).then_some((*id, pack))
    }

    pub fn remove(&mut self, id: CallId) -> Option<Pack> {
        self.seal(id);
        self.packs.remove(&id)
    }

    /// So many calls that shared a slot were answered after `time`, in `len` bytes of the slot's `room`.
    #[inline]
    pub fn on_answered(&mut self, calls: usize, time: Micros, len: usize, room: usize) {
        let has_spare = time < HOLD / 2 && 2 * len <= room;
        self.size = if has_spare { self.size.max(2 * calls).min(self.largest_size) } else { self.size.min(calls) };
    }

    /// A call was too slow for its pack, or an answer too long for one.
    pub fn back_off(&mut self) {
        self.size = 1;
    }

    /// For a peer whose library cannot read a pack.
    pub fn disable(&mut self) {
        (self.size, self.largest_size) = (1, 1);
    }
}
