//! What one transfer is to move, as the agent takes it.

use laneway_ipc::bulk::{Direction, Segment, Segments, Token};
use laneway_ipc::message::Incarnation;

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
    /// `segments` lie within `memory`, and none is empty. The export must reach as far as they do, and to `reach`.
    #[inline]
    pub fn new(
        pool: &Pool,
        memory: Extent,
        segments: impl ExactSizeIterator<Item = Segment>,
        mut reach: u64,
    ) -> Result<Self, Error> {
        let count = segments.len();
        let start = memory.range.start as u64;
        let mut segments = segments.map(|segment| Segment { local: segment.local + start, ..segment });
        let Some(first) = segments.next() else {
            let segments = Segments::One(Segment { remote: reach, local: 0, len: 0 });
            return Ok(Self { memory, segments, _table: None });
        };
        if count == 1 && first.remote + first.len >= reach {
            return Ok(Self { memory, segments: Segments::One(first), _table: None });
        }
        let mut table = pool.alloc(count * size_of::<Segment>())?;
        let mut write = |entry: &mut [u8; size_of::<Segment>()], segment: Segment| {
            *entry = zerocopy::transmute!(segment);
            reach = reach.max(segment.remote + segment.len);
        };
        if let [head, rest @ ..] = table.bytes_mut().as_chunks_mut().0 {
            write(head, first);
            rest.iter_mut().zip(segments).for_each(|(entry, segment)| write(entry, segment));
        }
        let offset = table.range.start as u64;
        let segments = Segments::Table { block: table.block(), offset, count: count as u64, reach };
        Ok(Self { memory, segments, _table: Some(table) })
    }

    pub fn whole(memory: Extent) -> Self {
        let segment = Segment { remote: 0, local: memory.range.start as u64, len: memory.size() as u64 };
        Self { memory, segments: Segments::One(segment), _table: None }
    }
}
