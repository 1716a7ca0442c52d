//! What a read or write is to move: as the program gives it, and as the agent takes it.

use std::collections::VecDeque;

use laneway_ipc::bulk::{Direction, Segment, Segments, Token};
use laneway_ipc::message::Incarnation;
use zerocopy::IntoBytes;

use crate::memory::{Body, Extent, Pool};
use crate::{Error, ErrorKind};

/// What a transfer does with an export.
#[derive(Clone, Copy, Debug)]
pub struct Target {
    pub peer: Incarnation,
    pub token: Token,
    pub direction: Direction,
    /// It fetches a body that did not fit its slot.
    pub overflow: bool,
}

/// The message that follows a write.
pub struct Notify {
    pub tag: u64,
    pub body: Body,
}

/// A read or write to start.
pub struct TransferSpec {
    pub(super) target: Target,
    /// They lie within the memory, none is empty, and all end by `reach` in the export.
    pub(super) segments: VecDeque<Segment>,
    pub(super) reach: u64,
    pub notify: Option<Notify>,
}

impl TransferSpec {
    /// Checks ranges of (remote offset, local offset, length) against memory of `size` bytes.
    pub fn new(target: Target, ranges: &[(u64, u64, u64)], size: usize) -> Result<Self, Error> {
        let mut spec = Self { target, segments: VecDeque::with_capacity(ranges.len()), reach: 0, notify: None };
        for (index, &(remote, local, len)) in ranges.iter().enumerate() {
            let fits = local.checked_add(len).is_some_and(|end| end <= size as u64);
            let Some(end) = remote.checked_add(len).filter(|_| fits) else {
                let message =
                    format!("range {index}, ({remote}, {local}, {len}), overflows or leaves a buffer of {size} bytes");
                return Err(Error::new(ErrorKind::OutOfRange, message));
            };
            spec.reach = spec.reach.max(end);
            if len > 0 {
                spec.segments.push_back(Segment { remote, local, len });
            }
        }
        Ok(spec)
    }
}

/// The pool's memory that one transfer lends to the agent: the data, and the table of its segments if it needs one.
pub(super) struct TransferBuffers {
    pub memory: Extent,
    pub segments: Segments,
    _table: Option<Extent>,
}

impl TransferBuffers {
    /// `segments` lie within `memory`, and end by `reach` in the export. None is empty.
    pub fn new(pool: &Pool, memory: Extent, segments: &[Segment], reach: u64) -> Result<Self, Error> {
        let in_block = |segment: &Segment| Segment { local: segment.local + memory.range.start as u64, ..*segment };
        let (segments, table) = match segments {
            [] => (Segments::One(Segment { remote: reach, local: 0, len: 0 }), None),
            [segment] if segment.remote + segment.len == reach => (Segments::One(in_block(segment)), None),
            _ => {
                let mut table = pool.alloc(size_of_val(segments))?;
                for (entry, segment) in table.bytes_mut().chunks_exact_mut(size_of::<Segment>()).zip(segments) {
                    entry.copy_from_slice(in_block(segment).as_bytes());
                }
                let offset = table.range.start as u64;
                (Segments::Table { block: table.block(), offset, count: segments.len() as u64, reach }, Some(table))
            }
        };
        Ok(Self { memory, segments, _table: table })
    }

    pub fn whole(memory: Extent) -> Self {
        let segment = Segment { remote: 0, local: memory.range.start as u64, len: memory.size() as u64 };
        Self { memory, segments: Segments::One(segment), _table: None }
    }
}
