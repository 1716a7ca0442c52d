//! Cutting one read or write of the program's into transfers, and copying ordinary memory through bounce buffers.

use std::collections::BTreeMap;
use std::ops::Range;

use laneway_ipc::bulk::{Direction, Segment, TransferId};

use super::queue::{EndedTransfer, TransferQueue};
use super::spec::{Notify, TransferBuffers, TransferSpec};
use crate::agent::Agent;
use crate::memory::{LocalMemory, Pool};
use crate::{Error, OpId};

const BOUNCE_BYTES: u64 = 512 << 10;
const BOUNCE_BUFFERS: usize = 8;

pub(super) struct TransferOp {
    /// With the segments that no transfer has yet.
    spec: TransferSpec,
    /// Even with no segments there is one transfer, which checks the handle.
    started: bool,
    /// For ordinary memory, each has the segments that lie end to end in its bounce buffer.
    in_flight: BTreeMap<TransferId, Vec<Segment>>,
}

#[expect(clippy::cast_possible_truncation, reason = "the segment lies within memory that is mapped")]
fn local_range(segment: &Segment) -> Range<usize> {
    segment.local as usize..(segment.local + segment.len) as usize
}

impl TransferOp {
    pub fn new(spec: TransferSpec) -> Self {
        Self { spec, started: false, in_flight: BTreeMap::new() }
    }

    pub fn in_flight(&self) -> impl Iterator<Item = TransferId> {
        self.in_flight.keys().copied()
    }

    pub fn is_idle(&self) -> bool {
        self.in_flight.is_empty()
    }

    pub fn has_more(&self) -> bool {
        !self.started || !self.spec.segments.is_empty()
    }

    pub fn into_notify(self) -> Option<Notify> {
        self.spec.notify
    }

    pub fn submit(
        &mut self,
        op: OpId,
        memory: &LocalMemory,
        pool: &Pool,
        queue: &mut TransferQueue,
        agent: &mut Agent,
    ) -> Result<(), Error> {
        while self.has_more() && self.in_flight.len() < BOUNCE_BUFFERS {
            self.started = true;
            let (buffers, bounced) = match memory {
                LocalMemory::Pooled(extent) => {
                    let segments = Vec::from(std::mem::take(&mut self.spec.segments));
                    (TransferBuffers::new(pool, extent.clone(), &segments, self.spec.reach)?, Vec::new())
                }
                LocalMemory::Heap(bytes) => self.next_bounce_buffer(bytes, pool)?,
            };
            self.in_flight.insert(queue.start(Some(op), self.spec.target, buffers, agent), bounced);
        }
        Ok(())
    }

    /// Takes as many segments as fill a bounce buffer, and copies their bytes in if this is a write.
    fn next_bounce_buffer(&mut self, bytes: &[u8], pool: &Pool) -> Result<(TransferBuffers, Vec<Segment>), Error> {
        let mut in_memory = Vec::new();
        let mut in_buffer = Vec::new();
        let mut filled = 0;
        while filled < BOUNCE_BYTES
            && let Some(segment) = self.spec.segments.front_mut()
        {
            let front = segment.split_off(BOUNCE_BYTES - filled);
            self.spec.segments.pop_front_if(|segment| segment.len == 0);
            in_memory.push(front);
            in_buffer.push(Segment { local: filled, ..front });
            filled += front.len;
        }
        let buffer = pool.alloc(in_buffer.last().map_or(0, |segment| local_range(segment).end))?;
        if self.spec.target.direction == Direction::Write {
            for (from, to) in in_memory.iter().zip(&in_buffer) {
                buffer.write_at(local_range(to).start, &bytes[local_range(from)]);
            }
        }
        Ok((TransferBuffers::new(pool, buffer, &in_buffer, self.spec.reach)?, in_memory))
    }

    /// `ordinary` is the operation's memory, if that is ordinary and the transfer has succeeded.
    pub fn on_ended(&mut self, ended: EndedTransfer, ordinary: Option<&mut [u8]>) {
        let segments = self.in_flight.remove(&ended.id).unwrap_or_default();
        let (Some(bytes), Direction::Read) = (ordinary, ended.target.direction) else { return };
        let mut offset = 0;
        for range in segments.iter().map(local_range) {
            let len = range.len();
            ended.memory.read_at(offset, &mut bytes[range]);
            offset += len;
        }
    }
}
