//! What is left of one transfer's segments. A table of them lies in the member's memory and is read one entry at a
//! time.

use laneway_ipc::bulk::{Segment, Segments, Status};
use laneway_ipc::{Block, BlockId};
use zerocopy::FromBytes;

use crate::blocks::Blocks;

#[derive(Debug)]
pub(super) struct SegmentCursor {
    source: Segments,
    /// The bytes of the segments read so far that have yet to be posted. The last goes first.
    unposted: Vec<Segment>,
    next_in_table: u64,
}

pub(super) enum Next {
    Segment(Segment),
    /// The table's block has not arrived.
    AwaitsBlock(BlockId),
    Exhausted,
}

impl SegmentCursor {
    pub fn new(source: Segments) -> Self {
        let unposted = match source {
            Segments::One(segment) => vec![segment],
            Segments::Table { .. } => Vec::new(),
        };
        Self { source, unposted, next_in_table: 0 }
    }

    /// How far into the export the transfer says that it reaches.
    #[inline]
    pub fn reach(&self) -> u64 {
        match self.source {
            Segments::One(segment) => segment.remote.saturating_add(segment.len),
            Segments::Table { reach, .. } => reach,
        }
    }

    #[inline]
    pub fn is_exhausted(&self) -> bool {
        self.unposted.is_empty() && !matches!(self.source, Segments::Table { count, .. } if self.next_in_table < count)
    }

    /// The bytes to post next. They stay next until they are taken.
    #[inline]
    pub fn peek(&mut self, blocks: &Blocks) -> Result<Next, Status> {
        if self.unposted.is_empty()
            && let Segments::Table { block, offset, count, .. } = self.source
        {
            let Some(table) = blocks.get(block).map_err(Status::LocalMemory)? else {
                return Ok(Next::AwaitsBlock(block));
            };
            let segment = read_segment(table, offset, self.next_in_table);
            let segment = segment.filter(|segment| self.next_in_table < count && segment.len > 0);
            self.unposted.push(segment.ok_or(Status::OutOfRange)?);
            self.next_in_table += 1;
        }
        Ok(self.unposted.last().map_or(Next::Exhausted, |&segment| Next::Segment(segment)))
    }

    /// Takes the first `len` bytes of what [`Self::peek`] gave.
    #[inline]
    pub fn take(&mut self, len: u64) -> Segment {
        let front = self.unposted.last_mut().map(|segment| segment.split_off(len)).unwrap_or_default();
        self.unposted.pop_if(|segment| segment.len == 0);
        front
    }

    /// Has bytes that were taken go again, ahead of all others.
    pub fn put_back(&mut self, segment: Segment) {
        self.unposted.push(segment);
    }
}

/// Copies an entry out of the table, so that the member cannot change it after it has been checked.
fn read_segment(table: &Block, offset: u64, index: u64) -> Option<Segment> {
    let size = size_of::<Segment>() as u64;
    let start = offset.checked_add(index.checked_mul(size)?)?;
    let end = start.checked_add(size).filter(|&end| end <= table.len)?;
    Segment::read_from_bytes(table.shared()?.view(start.try_into().ok()?..end.try_into().ok()?)).ok()
}
