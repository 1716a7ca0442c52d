//! Copies between the program's memory and the pool. They wait in a queue, from which one thread takes them and runs
//! them without the member's lock.
//!
//! A copy that waits names its memory and does not hold it. So an operation or an export that ends has only the one
//! copy under way to wait for, and its others fail when their turn comes.

use std::collections::VecDeque;
use std::ops::Range;

use laneway_ipc::bulk::Token;
use laneway_ipc::memcpy::copy_slice;

use crate::memory::{Body, LocalMemory};
use crate::{CallId, Error, ErrorKind, OpId, PeerKey, PieceId};

/// A longer copy is worth waking a thread for.
const QUICK: usize = 32 << 10;

/// Whose memory a copy touches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holder {
    Op(OpId),
    Export(Token),
}

/// What waits for a copy.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Waiter {
    Piece(PieceId),
    Call(PeerKey, CallId),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Way {
    ToBuffer,
    FromBuffer,
}

#[derive(Debug)]
pub(crate) struct Copy {
    pub holder: Holder,
    pub waiter: Waiter,
    pub way: Way,
    /// In the holder's memory. They lie end to end in the buffer, from `start` on.
    pub ranges: Vec<Range<usize>>,
    pub buffer: Body,
    pub start: usize,
    /// The rest of the buffer is zeroed, because a peer will be able to read it.
    pub clear: bool,
}

impl Copy {
    pub fn len(&self) -> usize {
        self.ranges.iter().map(Range::len).sum()
    }

    fn run(&mut self, memory: &LocalMemory) -> Result<(), Error> {
        let mut position = self.start;
        let mut batch = Vec::with_capacity(self.ranges.len());
        let mut part = 0;
        for mut range in std::mem::take(&mut self.ranges) {
            while !range.is_empty() {
                let next = memory.part_at(range.start);
                if next != part {
                    position = self.run_on_part(&memory.parts()[part], &batch, position)?;
                    batch.clear();
                    part = next;
                }
                let bounds = memory.part_range(part);
                let end = range.end.min(bounds.end);
                batch.push(range.start - bounds.start..end - bounds.start);
                range.start = end;
            }
        }
        if let Some(last) = memory.parts().get(part) {
            position = self.run_on_part(last, &batch, position)?;
        }
        if self.clear {
            self.buffer.fill(|bytes| bytes[position..].fill(0));
        }
        Ok(())
    }

    /// Gives the position in the buffer at which the next part's bytes lie.
    fn run_on_part(&mut self, part: &LocalMemory, ranges: &[Range<usize>], start: usize) -> Result<usize, Error> {
        let place = start..start + ranges.iter().map(Range::len).sum::<usize>();
        if place.is_empty() {
            return Ok(start);
        }
        match (part, self.way) {
            (LocalMemory::Copied(memory) | LocalMemory::Either(_, memory), way) => {
                if let Body::Pooled(extent) = &self.buffer {
                    memory.pin(extent.pool_block());
                }
                match way {
                    Way::ToBuffer => self.buffer.fill(|bytes| memory.gather(ranges, &mut bytes[place.clone()]))?,
                    Way::FromBuffer => memory.scatter(ranges, &self.buffer[place.clone()])?,
                }
            }
            (LocalMemory::Pooled(extent), Way::ToBuffer) if extent.is_mapped() => self.buffer.fill(|bytes| {
                for (range, place) in places(ranges, start) {
                    extent.read_at(range.start, &mut bytes[place]);
                }
            }),
            (LocalMemory::Pooled(extent), Way::FromBuffer) if extent.is_mapped() => {
                for (range, place) in places(ranges, start) {
                    extent.write_at(range.start, &self.buffer[place]);
                }
            }
            _ => return Err(not_copyable()),
        }
        Ok(place.end)
    }
}

pub(crate) fn not_copyable() -> Error {
    Error::new(ErrorKind::Unsupported, "that needs a copy of GPU memory: register it with staging")
}

/// Each range, with where it lies when they are put end to end from `start` on.
pub fn places(ranges: &[Range<usize>], mut start: usize) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
    ranges.iter().map(move |range| {
        start += range.len();
        (range.clone(), start - range.len()..start)
    })
}

/// [`CopiedMemory::gather`](crate::memory::CopiedMemory::gather) for a slice.
pub fn gather(memory: &[u8], ranges: &[Range<usize>], into: &mut [u8]) {
    for (range, place) in places(ranges, 0) {
        copy_slice(&memory[range], &mut into[place]);
    }
}

/// [`CopiedMemory::scatter`](crate::memory::CopiedMemory::scatter) for a slice.
pub fn scatter(memory: &mut [u8], ranges: &[Range<usize>], from: &[u8]) {
    for (range, place) in places(ranges, 0) {
        copy_slice(&from[place], &mut memory[range]);
    }
}

/// A copy that is under way. It must be run, and then given back to the endpoint.
pub struct CopyJob {
    copy: Copy,
    memory: LocalMemory,
}

impl CopyJob {
    pub fn holder(&self) -> Holder {
        self.copy.holder
    }

    /// It lets go of the memory, so that the holder can give that back whole.
    pub fn run(mut self) -> Copied {
        let result = self.copy.run(&self.memory);
        Copied { waiter: self.copy.waiter, buffer: self.copy.buffer, result }
    }
}

/// A copy that has ended.
pub struct Copied {
    pub(crate) waiter: Waiter,
    pub(crate) buffer: Body,
    pub(crate) result: Result<(), Error>,
}

#[derive(Default)]
pub struct CopyQueue {
    waiting: VecDeque<Copy>,
    under_way: Option<Holder>,
    ended: VecDeque<Copied>,
}

impl CopyQueue {
    pub(crate) fn push(&mut self, copy: Copy) {
        self.waiting.push_back(copy);
    }

    /// Like [`Self::push`], but a short copy of plain memory is made at once.
    pub(crate) fn push_or_run(&mut self, copy: Copy, memory: &LocalMemory) {
        if memory.is_plain() && copy.len() <= QUICK {
            self.ended.push_back(CopyJob { copy, memory: memory.clone() }.run());
        } else {
            self.push(copy);
        }
    }

    /// Whether [`Self::start_next`] has something to do.
    #[inline]
    pub(crate) fn has_next(&self) -> bool {
        !self.waiting.is_empty() && self.under_way.is_none()
    }

    pub(crate) fn under_way(&self) -> Option<Holder> {
        self.under_way
    }

    /// `memory_of` gives nothing for a holder that has ended, or is ending.
    pub(crate) fn start_next(&mut self, memory_of: impl Fn(Holder) -> Option<LocalMemory>) -> Option<CopyJob> {
        while self.under_way.is_none() {
            let copy = self.waiting.pop_front()?;
            if let Some(memory) = memory_of(copy.holder) {
                self.under_way = Some(copy.holder);
                return Some(CopyJob { copy, memory });
            }
            let result = Err(Error::new(ErrorKind::Revoked, "the memory has been taken back"));
            self.ended.push_back(Copied { waiter: copy.waiter, buffer: copy.buffer, result });
        }
        None
    }

    /// Gives the holder whose memory is free again.
    pub(crate) fn on_copied(&mut self, copied: Copied) -> Option<Holder> {
        self.ended.push_back(copied);
        self.under_way.take()
    }

    #[inline]
    pub(crate) fn has_ended(&self) -> bool {
        !self.ended.is_empty()
    }

    #[inline]
    pub(crate) fn pop_ended(&mut self) -> Option<Copied> {
        self.ended.pop_front()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{self, Bytes};

    fn copy(way: Way, ranges: Vec<Range<usize>>, buffer: &[u8]) -> Copy {
        let holder = Holder::Export(Token(1));
        let waiter = Waiter::Piece(PieceId::default());
        Copy { holder, waiter, way, ranges, buffer: Body::Owned(buffer.into()), start: 1, clear: way == Way::ToBuffer }
    }

    #[test]
    fn ranges_cross_the_parts_of_a_list_in_both_directions() {
        let pooled = testing::pool().alloc(3).unwrap();
        let parts = vec![Bytes::memory(vec![0; 2]), Bytes::memory(Vec::new()), LocalMemory::Pooled(pooled)];
        let list = LocalMemory::list(parts);
        copy(Way::FromBuffer, vec![4..5, 0..4], b"-eabcd").run(&list).unwrap();
        let mut out = copy(Way::ToBuffer, vec![1..5, 0..1], b"--------");
        out.run(&list).unwrap();
        assert_eq!(&*out.buffer, b"-bcdea\0\0");
    }

    #[test]
    fn one_copy_is_under_way_at_a_time_and_those_whose_memory_has_gone_fail() {
        let mut queue = CopyQueue::default();
        for _ in 0..2 {
            queue.push(copy(Way::ToBuffer, Vec::new(), b"-"));
        }
        let memory = |_| Some(Bytes::memory(Vec::new()));
        let job = queue.start_next(memory).unwrap();
        assert!(queue.start_next(memory).is_none() && !queue.has_next());
        assert_eq!(queue.on_copied(job.run()), Some(Holder::Export(Token(1))));
        assert!(queue.start_next(|_| None).is_none());
        assert_eq!([(); 2].map(|()| queue.pop_ended().unwrap().result.is_ok()), [true, false]);
    }
}
