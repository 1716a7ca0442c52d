//! Serving the exports that lanes cannot reach, by copying them a piece at a time.
//!
//! A piece is two calls from its user around one ordinary transfer. `Stage` has the owner check the rights and the
//! ranges, take a staging buffer that only this user can reach, and fill it if this is a read. `Release` has it copy a
//! write in, and take the buffer back. A small piece goes inside one call. Calls and transfers survive every fault, so
//! nothing here is ever retried, and no call is parked: it is answered `Busy` instead.

mod buffers;
pub(crate) mod wire;

use std::collections::BTreeMap;
use std::ops::Range;

use laneway_ipc::bulk::{Direction, Token};

use self::buffers::{StagingBuffer, StagingBuffers};
use self::wire::{Refusal, Request, Stage};
use crate::copy::{self, Copied, Copy, Holder, Waiter, Way};
use crate::exports::Exports;
use crate::memory::Body;
use crate::rpc::{Answer, Below, Rpc};
use crate::{CallId, Error, ErrorKind, Micros, PeerKey};

/// A piece between its `Stage` and its `Release`.
struct OpenPiece {
    buffer: StagingBuffer,
    export: Token,
    /// Where a write goes. A read has none.
    destination: Option<Vec<Range<usize>>>,
}

/// What is left to do for a call once its copy has ended.
enum AfterCopy {
    /// The copy's buffer is the reply.
    Reply,
    Open(OpenPiece),
    /// A write is in place. It had this buffer, unless it came inside its call.
    Written(Option<StagingBuffer>),
}

#[derive(Default)]
pub(crate) struct Stager {
    buffers: StagingBuffers,
    /// By the user, and the token of the buffer.
    open: BTreeMap<(PeerKey, Token), OpenPiece>,
    copying: BTreeMap<(PeerKey, CallId), AfterCopy>,
}

impl Stager {
    pub fn buffer_bytes(&self) -> usize {
        self.buffers.bytes()
    }

    pub fn on_call(
        &mut self,
        peer: PeerKey,
        call: CallId,
        body: Body,
        exports: &Exports,
        rpc: &mut Rpc,
        below: &mut Below,
    ) {
        let answer = match wire::parse(&body) {
            Some(Request::Stage(stage)) => self.stage(peer, call, stage, body, exports, below),
            Some(Request::Release { buffer, complete }) => self.release(peer, call, buffer, complete, below),
            None => Err(Refusal::Unreadable),
        };
        if let Some(reply) = answer.unwrap_or_else(|refusal| Some(refusal.to_reply())) {
            rpc.answer(peer, call, Answer::Reply(reply), below);
        }
    }

    /// Gives the reply, unless a copy must come first.
    fn stage(
        &mut self,
        peer: PeerKey,
        call: CallId,
        stage: Stage,
        body: Body,
        exports: &Exports,
        below: &mut Below,
    ) -> Result<Option<Body>, Refusal> {
        let len = check(&stage, peer, exports, below)?;
        let copy = |way, ranges, buffer, start, clear| Copy {
            holder: Holder::Export(stage.export),
            waiter: Waiter::Call(peer, call),
            way,
            ranges,
            buffer,
            start,
            clear,
        };
        let (copy, after) = match (stage.inline, stage.direction) {
            _ if len == 0 => return Ok(Some(wire::done(None))),
            (Some(_), Direction::Read) => {
                let reply = wire::done_with_room(&below.base.pool, len).map_err(Refusal::Failed)?;
                (copy(Way::ToBuffer, stage.ranges, reply, wire::REPLY_HEADER, false), AfterCopy::Reply)
            }
            (Some(start), Direction::Write) if body.len() == start + len => {
                (copy(Way::FromBuffer, stage.ranges, body, start, false), AfterCopy::Written(None))
            }
            (Some(_), Direction::Write) => return Err(Refusal::Unreadable),
            (None, direction) => {
                let buffer = self.buffers.take(peer, len, below.base)?;
                let is_new = buffer.token().is_none();
                let memory = Body::Pooled(buffer.memory.clone());
                let (source, destination) = match direction {
                    Direction::Read => (stage.ranges, None),
                    Direction::Write => (Vec::new(), Some(stage.ranges)),
                };
                let piece = OpenPiece { buffer, export: stage.export, destination };
                if source.is_empty() && !is_new {
                    return self.open(peer, piece, below).map(Some);
                }
                (copy(Way::ToBuffer, source, memory, 0, is_new), AfterCopy::Open(piece))
            }
        };
        below.base.copies.push(copy);
        self.copying.insert((peer, call), after);
        Ok(None)
    }

    fn open(&mut self, peer: PeerKey, mut piece: OpenPiece, below: &mut Below) -> Result<Body, Refusal> {
        match piece.buffer.export_to(peer, below) {
            Ok(token) => {
                self.open.insert((peer, token), piece);
                Ok(wire::done(Some(token)))
            }
            Err(error) => {
                self.buffers.discard(peer, piece.buffer);
                Err(Refusal::Failed(error))
            }
        }
    }

    fn release(
        &mut self,
        peer: PeerKey,
        call: CallId,
        buffer: Token,
        complete: bool,
        below: &mut Below,
    ) -> Result<Option<Body>, Refusal> {
        let piece = self.open.remove(&(peer, buffer)).ok_or(Refusal::Revoked)?;
        match piece.destination {
            // A transfer that was given up may still land, so its buffer must never carry another piece.
            _ if !complete => self.buffers.discard(peer, piece.buffer),
            None => self.buffers.put_back(peer, piece.buffer, below),
            Some(ranges) => {
                below.base.copies.push(Copy {
                    holder: Holder::Export(piece.export),
                    waiter: Waiter::Call(peer, call),
                    way: Way::FromBuffer,
                    ranges,
                    buffer: Body::Pooled(piece.buffer.memory.clone()),
                    start: 0,
                    clear: false,
                });
                self.copying.insert((peer, call), AfterCopy::Written(Some(piece.buffer)));
                return Ok(None);
            }
        }
        Ok(Some(wire::done(None)))
    }

    pub fn on_copied(&mut self, peer: PeerKey, call: CallId, copied: Copied, rpc: &mut Rpc, below: &mut Below) {
        let Some(after) = self.copying.remove(&(peer, call)) else { return };
        let refusal =
            |error: Error| if error.kind == ErrorKind::Revoked { Refusal::Revoked } else { Refusal::Failed(error) };
        let reply = match (after, copied.result.map_err(refusal)) {
            (AfterCopy::Reply, Ok(())) => Ok(copied.buffer),
            (AfterCopy::Open(piece), Ok(())) => self.open(peer, piece, below),
            (AfterCopy::Written(buffer), Ok(())) => {
                if let Some(buffer) = buffer {
                    self.buffers.put_back(peer, buffer, below);
                }
                Ok(wire::done(None))
            }
            (AfterCopy::Open(OpenPiece { buffer, .. }) | AfterCopy::Written(Some(buffer)), Err(refusal)) => {
                self.buffers.discard(peer, buffer);
                Err(refusal)
            }
            (AfterCopy::Reply | AfterCopy::Written(None), Err(refusal)) => Err(refusal),
        };
        rpc.answer(peer, call, Answer::Reply(reply.unwrap_or_else(|refusal| refusal.to_reply())), below);
    }

    pub fn remove_peer(&mut self, peer: PeerKey) {
        self.open.extract_if((peer, Token(0))..=(peer, Token(u64::MAX)), |_, _| true).for_each(drop);
        self.copying.extract_if((peer, CallId(0))..=(peer, CallId(u64::MAX)), |_, _| true).for_each(drop);
        self.buffers.remove_peer(peer);
    }

    /// For a member that is closing, whose exports have all been revoked. The pieces that are open fail.
    pub fn drop_buffers(&mut self) {
        for ((peer, _), piece) in std::mem::take(&mut self.open) {
            self.buffers.discard(peer, piece.buffer);
        }
        self.buffers.close();
    }

    pub fn next_timeout(&self) -> Micros {
        self.buffers.next_sweep()
    }

    pub fn tick(&mut self, now: Micros) {
        self.buffers.sweep(now);
    }
}

/// Gives the piece's length, if the peer may move it.
fn check(stage: &Stage, peer: PeerKey, exports: &Exports, below: &Below) -> Result<usize, Refusal> {
    let export = exports.live(stage.export).ok_or(Refusal::Revoked)?;
    let user = below.base.roster.get(peer).ok_or(Refusal::Revoked)?.identity.incarnation;
    let is_own = below.base.roster.is_own(peer);
    let size = export.memory.size();
    let len = stage.ranges.iter().fold(0, |sum, range| range.len().saturating_add(sum));
    let limits = below.base.limits;
    if export.rights.to.is_some_and(|only| only != user) {
        Err(Refusal::NotForUs)
    } else if stage.direction == Direction::Write && !export.rights.writable {
        Err(Refusal::ReadOnly)
    } else if stage.reach > size as u64 || stage.ranges.iter().any(|range| range.end > size) {
        Err(Refusal::OutOfRange)
    } else if len > if stage.inline.is_some() && !is_own { limits.inline() } else { limits.piece } {
        Err(Refusal::Unreadable)
    } else if is_own && !export.memory.is_copyable() {
        Err(Refusal::Failed(copy::not_copyable()))
    } else {
        Ok(len)
    }
}
