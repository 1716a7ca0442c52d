//! A read or write of the program's, from its start to its notify.
//!
//! Registered memory is one transfer. Ordinary memory is copied through the pool in
//! pieces, several at a time, so that the copies overlap with the wire.

use std::any::Any;
use std::collections::{BTreeMap, VecDeque};
use std::ops::DerefMut;
use std::time::Duration;

use laneway_ipc::bulk::{Direction, Segment, TransferId};

use super::fetch::Errand;
use super::peers::peer_gone;
use super::{Goal, State, Ticket, Value};
use crate::bulk::pool::Extent;
use crate::bulk::transfers::{Ended, Load, Target};
use crate::calls::{Body, Micros, Purpose, Source};
use crate::{Error, ErrorKind};

const PIECE_BYTES: u64 = 512 << 10;
const PIECES: usize = 8;
/// A handle can arrive before the news of its owner, but not by this long.
const UNKNOWN_OWNER: Micros = 5_000_000;

/// Ordinary memory, which is only ever copied.
pub trait Heap: DerefMut<Target = [u8]> + Any + Send + Sync {}

impl<T: DerefMut<Target = [u8]> + Any + Send + Sync> Heap for T {}

/// The local side of a transfer.
pub enum Local {
    Pooled(Extent),
    Heap(Box<dyn Heap>),
}

impl Local {
    pub fn size(&self) -> usize {
        match self {
            Self::Pooled(extent) => extent.size(),
            Self::Heap(bytes) => bytes.len(),
        }
    }
}

impl std::fmt::Debug for Local {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} bytes", self.size())
    }
}

/// A read or write to start.
pub struct Motion {
    pub target: Target,
    /// They lie within the memory, none is empty, and all end by `reach` in the export.
    pub segments: VecDeque<Segment>,
    pub reach: u64,
    /// A tag and a body.
    pub notify: Option<(u64, Body)>,
}

impl Motion {
    /// Checks rows of (remote offset, local offset, length) against memory of `size` bytes.
    pub fn new(target: Target, ranges: &[(u64, u64, u64)], size: usize) -> Result<Self, Error> {
        let mut motion = Self { target, segments: VecDeque::with_capacity(ranges.len()), reach: 0, notify: None };
        for (index, &(remote, local, len)) in ranges.iter().enumerate() {
            let fits = local.checked_add(len).is_some_and(|end| end <= size as u64);
            let Some(end) = remote.checked_add(len).filter(|_| fits) else {
                let message =
                    format!("range {index}, ({remote}, {local}, {len}), overflows or leaves a buffer of {size} bytes");
                return Err(Error::new(ErrorKind::OutOfRange, message));
            };
            motion.reach = motion.reach.max(end);
            motion.segments.extend((len > 0).then_some(Segment { remote, local, len }));
        }
        Ok(motion)
    }
}

pub struct Moving {
    pub target: Target,
    motion: Motion,
    /// The transfers in flight. For ordinary memory, each has the rows that lie end to end in its piece.
    parts: BTreeMap<TransferId, Vec<Segment>>,
}

impl Moving {
    pub fn parts(&self) -> impl Iterator<Item = TransferId> {
        self.parts.keys().copied()
    }
}

#[expect(clippy::cast_possible_truncation, reason = "the row lies within memory that is mapped")]
fn up_seq(segment: &Segment) -> std::ops::Range<usize> {
    segment.local as usize..(segment.local + segment.len) as usize
}

impl State {
    pub fn transfer(&mut self, motion: Motion, memory: Local, timeout: Option<Duration>, now: Micros) -> Ticket {
        let target = motion.target;
        let gone = self.gone.contains(&target.peer).then(|| peer_gone(&"the owner of that export"));
        if let Some(error) = self.closed.clone().or(gone) {
            return self.refuse(error, Some(memory), now);
        }
        let goal = Goal::Transfer(Box::new(Moving { target, motion, parts: BTreeMap::new() }));
        let ticket = self.start(goal, timeout, Some(memory), now);
        match self.by_incarnation.get(&target.peer) {
            Some(&key) => self.note_use(key, now),
            None => self.set_alarm(ticket, self.waits[ticket].deadline.min(now + UNKNOWN_OWNER)),
        }
        // Even with no rows there is one part, which checks the handle.
        self.start_parts(ticket, true, now);
        ticket
    }

    pub(super) fn check_owner(&mut self, ticket: Ticket, now: Micros) {
        let Some(wait) = self.pending(ticket) else { return };
        let deadline = wait.deadline;
        // It may have got as far as its notify.
        let Goal::Transfer(moving) = &wait.goal else { return self.set_alarm(ticket, deadline) };
        let peer = moving.target.peer;
        if self.by_incarnation.contains_key(&peer) {
            self.set_alarm(ticket, deadline);
        } else if self.contact != crate::bulk::Contact::Connected {
            self.set_alarm(ticket, deadline.min(now + UNKNOWN_OWNER));
        } else {
            let message = format!(
                "the handle's owner, member {peer}, is no peer of ours: it has gone, or its role is not connected to ours"
            );
            self.give_up(ticket, Error::new(ErrorKind::Revoked, message), now);
        }
    }

    fn start_parts(&mut self, ticket: Ticket, mut first: bool, now: Micros) {
        while let Some(wait) = self.waits.get_mut(ticket)
            && let (Goal::Transfer(moving), Some(memory)) = (&mut wait.goal, &wait.memory)
            && (std::mem::take(&mut first) || (!moving.motion.segments.is_empty() && moving.parts.len() < PIECES))
        {
            let (Motion { target, segments, reach, .. }, pool) = (&mut moving.motion, &self.effects.pool);
            let mut taken = Vec::new();
            let load = match memory {
                Local::Pooled(extent) => {
                    Load::new(pool, extent.clone(), std::mem::take(segments).make_contiguous(), *reach)
                }
                Local::Heap(bytes) => {
                    let (mut packed, mut filled) = (Vec::new(), 0);
                    while let Some(segment) = segments.front_mut().filter(|_| filled < PIECE_BYTES) {
                        let front = segment.split_off(PIECE_BYTES - filled);
                        segments.pop_front_if(|segment| segment.len == 0);
                        packed.push(Segment { local: filled, ..front });
                        taken.push(front);
                        filled += front.len;
                    }
                    pool.alloc(packed.last().map_or(0, |segment| up_seq(segment).end)).and_then(|mut piece| {
                        for (from, to) in taken.iter().zip(&packed).filter(|_| target.direction == Direction::Write) {
                            piece.bytes_mut()[up_seq(to)].copy_from_slice(&bytes[up_seq(from)]);
                        }
                        Load::new(pool, piece, &packed, *reach)
                    })
                }
            };
            match load {
                Ok(load) => {
                    let id = self.transfers.start(Errand::Part(ticket), *target, load, &mut self.effects.descriptors);
                    moving.parts.insert(id, taken);
                }
                Err(error) => return self.give_up(ticket, error, now),
            }
        }
    }

    pub(super) fn on_part_ended(
        &mut self,
        ticket: Ticket,
        ended: Ended<Errand>,
        outcome: Result<(), Error>,
        now: Micros,
    ) {
        let gone = self.gone.contains(&ended.target.peer);
        let Some(wait) = self.pending(ticket) else { return };
        let Goal::Transfer(moving) = &mut wait.goal else { return };
        let segments = moving.parts.remove(&ended.id).unwrap_or_default();
        wait.touched |= ended.touched;
        if let (Ok(()), Some(Local::Heap(bytes)), Direction::Read) =
            (&outcome, &mut wait.memory, ended.target.direction)
        {
            let mut piece = ended.memory.bytes();
            for place in segments.iter().map(up_seq) {
                bytes[place.clone()].copy_from_slice(piece.split_off(..place.len()).unwrap_or_default());
            }
        }
        drop(ended.memory);

        let (idle, more) = (moving.parts.is_empty(), !moving.motion.segments.is_empty());
        match (outcome, wait.doom.take_if(|_| idle)) {
            (_, Some(doom)) => self.finish(ticket, Err(doom)),
            _ if wait.doom.is_some() => {}
            (Err(error), None) => self.give_up(ticket, error, now),
            (Ok(()), None) if more && gone => self.give_up(ticket, peer_gone(&"the owner of that export"), now),
            (Ok(()), None) if more => self.start_parts(ticket, false, now),
            (Ok(()), None) if !idle => {}
            (Ok(()), None) => {
                let Some((tag, body)) = moving.motion.notify.take() else {
                    return self.finish(ticket, Ok(Value::Nothing));
                };
                wait.touched = true;
                let key = self.by_incarnation.get(&ended.target.peer).copied();
                if !key
                    .is_some_and(|key| self.place_call(ticket, key, Purpose::Message { tag }, Source::Whole(body), now))
                {
                    self.finish(ticket, Err(peer_gone(&"the owner of that export")));
                }
            }
        }
    }
}
