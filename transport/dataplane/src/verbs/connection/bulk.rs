//! The one-sided work of a connection: chunks, and the keys that let its peer post them.

use std::ops::Range;

use laneway_engine::frame::RemoteKey;
use laneway_engine::provider::{Chunk, FlowLimits, Outcome};
use laneway_engine::{ConnectionId, Fault};
use laneway_ipc::BlockId;
use laneway_ipc::bulk::{Direction, RegistrationError};
use rustix::io::Errno;

use super::super::backlog::{Duty, Request};
use super::super::errands::{Errands, unpinnable};
use super::super::keys::Steps;
use super::super::memory::Access;
use super::super::stores::Store;
use super::{Connection, State};

pub(in crate::verbs) const FLOW_LIMITS: FlowLimits = FlowLimits {
    chunk_bytes: 512 << 10,
    bytes_in_flight: 4 << 20,
    bytes_in_flight_beside_calls: 4 << 20,
    chunks_in_flight: 64,
};

/// A connection, with the store of its device.
pub(in crate::verbs) struct Bulk<'a> {
    pub id: ConnectionId,
    pub connection: &'a mut Connection,
    pub store: &'a mut Store,
    pub errands: &'a Errands,
}

impl Connection {
    pub(in crate::verbs) fn flow_limits(&self) -> FlowLimits {
        FlowLimits { chunk_bytes: FLOW_LIMITS.chunk_bytes.min(self.0.resources.largest_message), ..FLOW_LIMITS }
    }

    pub(in crate::verbs) fn send_entries(&self) -> u64 {
        self.0.backlog.outstanding()
    }
}

impl Bulk<'_> {
    pub fn transfer(&mut self, block: BlockId, chunk: Chunk) -> Option<Outcome> {
        let piece = self.store.pieces.get(block, chunk.offset);
        let Some((piece, local)) = piece.and_then(|it| Some((it, it.sge(chunk.offset, chunk.len.into())?))) else {
            return self.connection.fail(Fault::permanent("a chunk lay outside the registered pieces of its block"));
        };
        let flush = match chunk.direction {
            Direction::Read => self.connection.attachment().context().limits.cuts_reads_short,
            Direction::Write => chunk.needs_flush,
        };
        self.connection.0.backlog.push_chunk(chunk, piece, local, flush);
        None
    }

    pub fn grant_key(
        &mut self,
        block: BlockId,
        range: Range<u64>,
        writable: bool,
    ) -> Result<Option<RemoteKey>, RegistrationError> {
        let (inner, len) = (&mut *self.connection.0, range.end.saturating_sub(range.start));
        let piece = self.store.pieces.get(block, range.start);
        let Some((piece, bytes)) = piece.and_then(|it| Some((it, it.sge(range.start, len)?))) else {
            return Err(unpinnable(&Errno::INVAL.into()));
        };
        let access = piece.mr.access;
        let key = match access.has(Access::WINDOWS).then(|| self.store.pool.take(self.id, self.errands)) {
            Some(Ok(None)) => return Ok(None),
            Some(Ok(Some(mut window))) => {
                let (binding, key) = (window.next_binding(&piece.mr, bytes, writable), window.key);
                inner.resources.qp.windows.insert(key, window);
                inner.keys.give_window(key, piece);
                inner.backlog.push_bind(binding, inner.resources.attachment.context().limits.repeats_binds);
                key
            }
            Some(Err(why)) if !access.has(Access::PEER_READS_AND_WRITES) => return Err(why),
            Some(Err(_)) | None => inner.keys.give_whole(piece),
        };
        Ok(Some(RemoteKey { address: bytes.0.addr, rkey: key }))
    }

    pub fn invalidate(&mut self, key: u32, mut report: impl FnMut(Outcome)) -> bool {
        let State::Live = self.connection.0.state else { return false };
        let Some(steps) = self.connection.0.keys.force(key) else { return false };
        self.follow(key, steps, &mut report);
        true
    }

    pub fn close(&mut self, key: u32, mut report: impl FnMut(Outcome)) {
        let steps = self.connection.0.keys.close(key);
        self.follow(key, steps, &mut report);
    }

    /// Does what is due for the requests that have completed.
    pub fn retire(&mut self, mut report: impl FnMut(Outcome)) {
        let mut moved = 0;
        while let Some(duty) = self.connection.0.backlog.next_duty() {
            match duty {
                Duty::Moved { piece, chunks } => {
                    moved += chunks;
                    piece.into_iter().for_each(|piece| self.errands.release(piece));
                }
                Duty::Bound => {}
                Duty::Invalidated { key } => {
                    let steps = self.connection.0.keys.invalidated(key);
                    self.follow(key, steps, &mut report);
                }
            }
        }
        if moved > 0 {
            report(Outcome::Transferred { chunks: moved });
        }
    }

    fn follow(&mut self, key: u32, steps: Steps, report: &mut impl FnMut(Outcome)) {
        let inner = &mut *self.connection.0;
        if steps.invalidate {
            inner.backlog.push_with(Request::Invalidate { key }, Duty::Invalidated { key });
        }
        if steps.report {
            report(Outcome::Invalidated { rkey: key });
        }
        if steps.free_window
            && let Some(window) = inner.resources.qp.windows.remove(&key)
        {
            self.store.pool.put(window, self.errands);
        }
        if let Some(piece) = steps.release {
            self.errands.release(piece);
        }
    }
}
