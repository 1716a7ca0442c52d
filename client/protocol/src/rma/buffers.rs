//! What one transfer is to move, as the agent takes it.

use laneway_ipc::bulk::{Direction, Segment, Segments, Token};
use laneway_ipc::message::Incarnation;
use zerocopy::IntoBytes;

use crate::Error;
use crate::memory::{Extent, Pool};

/// What a transfer does with an export.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Target {
    pub peer: Incarnation,
    pub token: Token,
    pub direction: Direction,
    /// It fetches a body that did not fit its slot.
    pub overflow: bool,
}

/// The pool's memory that one transfer lends to the agent: the data, and the table of its segments if it needs one.
pub(crate) struct TransferBuffers {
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
