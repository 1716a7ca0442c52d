//! One piece of a read or write, and the ranges and requests that it is turned into.

use std::ops::Range;

use laneway_ipc::bulk::{Direction, Segment, Token, TransferId};

use super::flows::FlowKey;
use super::spec::{Route, Subject, in_memory, push_or_merge};
use crate::copy::{Copy, Holder, Waiter, Way};
use crate::memory::{Body, LocalMemory, Pool};
use crate::rma::{Target, TransferBuffers};
use crate::staged::wire;
use crate::{Error, Limits, OpId, PieceId};

/// A piece goes through these in order, and skips those that its route does not need.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    /// A write's bytes are copied to the bounce buffer.
    CopyIn,
    WaitToStage,
    Stage,
    Transfer(TransferId),
    /// The owner copies a write in.
    Release,
    /// A read's bytes are copied from the bounce buffer.
    CopyOut,
}

pub(super) struct Piece {
    pub op: OpId,
    pub subject: Subject,
    pub route: Route,
    pub segments: Vec<Segment>,
    pub len: usize,
    /// Where the whole operation ends in the export, if that has yet to be checked.
    pub reach: u64,
    pub step: Step,
    /// The bytes of a write, once they have been copied in. If it goes inside its call, this is the whole request.
    pub bounce: Option<Body>,
    /// The owner's buffer, until that is released.
    pub staging: Option<Token>,
}

impl Piece {
    pub fn is_write(&self) -> bool {
        self.subject.direction == Direction::Write
    }

    pub fn is_inline(&self, limits: Limits) -> bool {
        self.route.is_staged() && self.route.part.is_none() && (self.subject.is_own || self.len <= limits.inline())
    }

    pub fn flow(&self) -> FlowKey {
        FlowKey { owner: self.subject.owner, staged: self.route.is_staged() }
    }

    pub fn bounce_bytes(&self) -> usize {
        if self.route.part.is_none() { self.len } else { 0 }
    }

    /// Up to its data.
    pub fn stage_request(&self, limits: Limits) -> Vec<u8> {
        wire::stage(self.subject.export, self.subject.direction, self.is_inline(limits), &self.segments, self.reach)
    }

    /// The copy between the program's memory and `buffer`, in which the bytes lie from `start` on.
    pub fn copy(&self, id: PieceId, buffer: Body, start: usize) -> Copy {
        let range =
            |segment: &Segment| -> Range<usize> { in_memory(segment.local)..in_memory(segment.local + segment.len) };
        Copy {
            holder: Holder::Op(self.op),
            waiter: Waiter::Piece(id),
            way: if self.is_write() { Way::ToBuffer } else { Way::FromBuffer },
            ranges: self.segments.iter().map(range).collect(),
            buffer,
            start,
            clear: false,
        }
    }

    /// The copy with which a write starts.
    pub fn copy_in(&self, id: PieceId, pool: &Pool, limits: Limits) -> Result<Copy, Error> {
        if !self.is_inline(limits) {
            return Ok(self.copy(id, Body::Pooled(pool.alloc(self.len)?), 0));
        }
        let request = self.stage_request(limits);
        let mut body = Body::with_len(pool, request.len() + self.len)?;
        body.fill(|bytes| bytes[..request.len()].copy_from_slice(&request));
        Ok(self.copy(id, body, request.len()))
    }

    /// What the agent is to move. In a bounce buffer or a staging buffer, the segments lie end to end.
    pub fn transfer(&mut self, memory: &LocalMemory, pool: &Pool) -> Result<(Target, TransferBuffers), Error> {
        let part = self.route.part.and_then(|part| Some((memory.parts()[part].extent()?, memory.part_range(part))));
        let (extent, local_start) = match (part, self.bounce.take()) {
            (Some((extent, range)), _) => (extent.clone(), Some(range.start as u64)),
            (None, Some(Body::Pooled(filled))) => (filled, None),
            (None, _) => (pool.alloc(self.len)?, None),
        };
        let mut position = 0;
        let placed = self.segments.iter().map(|&Segment { remote, local, len }| {
            let at = position;
            position += len;
            let remote = self.route.run.map_or(at, |run| remote - run.start);
            Segment { remote, local: local_start.map_or(at, |start| local - start), len }
        });
        let buffers = if self.route.is_staged() {
            let mut merged = Vec::new();
            placed.for_each(|segment| push_or_merge(&mut merged, segment));
            TransferBuffers::new(pool, extent, merged.into_iter(), 0)?
        } else {
            TransferBuffers::new(pool, extent, placed, self.reach)?
        };
        let token = self.route.run.map(|run| run.token).or(self.staging).unwrap_or(self.subject.export);
        let target = Target { peer: self.subject.owner, token, direction: self.subject.direction, overflow: false };
        Ok((target, buffers))
    }
}
