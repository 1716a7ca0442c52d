//! What is left of one transfer's segments. A table of them lies in the member's memory and is read one entry at a
//! time.

use std::ops::Range;

use laneway_ipc::BlockId;
use laneway_ipc::bulk::{Segment, Segments, Status};

use crate::blocks::Blocks;

#[derive(Debug)]
pub(super) struct SegmentCursor {
    source: Segments,
    /// The bytes to post next.
    next: Option<Segment>,
    /// What follows those, ahead of the table's rest. The last goes first.
    put_back: Vec<Segment>,
    next_in_table: u64,
    left_in_table: u64,
}

pub(super) enum Next {
    Segment(Segment),
    /// The table's block has not arrived.
    AwaitsBlock(BlockId),
    Exhausted,
}

/// What may be taken at once.
pub(super) struct Bounds {
    pub local: Range<u64>,
    pub remote: Range<u64>,
    pub bytes: u64,
    pub segments: usize,
}

type Entry = [u8; size_of::<Segment>()];

/// Copies an entry out of a table, so that the member cannot change it after it has been checked.
#[inline]
fn read(entry: &Entry) -> Segment {
    // This keeps the compiler from reading the member's memory again in place of the copy.
    zerocopy::transmute!(std::hint::black_box(*entry))
}

impl SegmentCursor {
    pub fn new(source: Segments) -> Self {
        let (next, left_in_table) = match source {
            Segments::One(segment) => (Some(segment), 0),
            Segments::Table { count, .. } => (None, count),
        };
        Self { source, next, put_back: Vec::new(), next_in_table: 0, left_in_table }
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
        self.next.is_none() && self.left_in_table == 0
    }

    /// The bytes to post next. They stay next until they are taken.
    #[inline]
    pub fn peek(&mut self, blocks: &Blocks) -> Result<Next, Status> {
        if self.next.is_none()
            && let Segments::Table { block, .. } = self.source
        {
            if blocks.get(block).map_err(Status::LocalMemory)?.is_none() {
                return Ok(Next::AwaitsBlock(block));
            }
            let segment = self.rest_of_table(blocks).first().map(read).filter(|segment| segment.len > 0);
            self.next = Some(segment.ok_or(Status::OutOfRange)?);
            self.pass(1);
        }
        Ok(self.next.map_or(Next::Exhausted, Next::Segment))
    }

    /// It ends early where the table leaves its block.
    fn rest_of_table<'a>(&self, blocks: &'a Blocks) -> &'a [Entry] {
        let entries = || {
            let Segments::Table { block, offset, .. } = self.source else { return None };
            let block = blocks.get(block).ok()??;
            let bytes = block.shared()?.view(0..block.len.try_into().ok()?).get(offset.try_into().ok()?..)?;
            let rest = bytes.as_chunks().0.get(usize::try_from(self.next_in_table).ok()?..)?;
            Some(rest.get(..self.left_in_table.try_into().ok()?).unwrap_or(rest))
        };
        entries().unwrap_or_default()
    }

    fn pass(&mut self, entries: usize) {
        self.next_in_table += entries as u64;
        self.left_in_table -= entries as u64;
    }

    /// Takes as much of what [`Self::peek`] gave as is within the bounds, in which it must start. If that is all of it,
    /// the table's next segments follow for as long as they are wholly within them.
    pub fn take(&mut self, bounds: &Bounds, blocks: &Blocks, taken: &mut Vec<Segment>) {
        let Some(next) = &mut self.next else { return };
        let first =
            next.split_off((bounds.local.end - next.local).min(bounds.remote.end - next.remote).min(bounds.bytes));
        taken.push(first);
        if next.len > 0 {
            return;
        }
        self.next = self.put_back.pop();
        if self.next.is_some() || self.left_in_table == 0 {
            return;
        }
        let is_within = |start, len, range: &Range<u64>| range.contains(&start) && len <= range.end - start;
        let mut bytes_left = bounds.bytes - first.len;
        let before = taken.len();
        for segment @ Segment { remote, local, len } in
            self.rest_of_table(blocks).iter().take(bounds.segments - 1).map(read)
        {
            if !(1..=bytes_left).contains(&len)
                || !is_within(local, len, &bounds.local)
                || !is_within(remote, len, &bounds.remote)
            {
                break;
            }
            bytes_left -= len;
            taken.push(segment);
        }
        self.pass(taken.len() - before);
    }

    /// Has bytes that were taken go again, ahead of all others.
    pub fn put_back(&mut self, segment: Segment) {
        self.put_back.extend(self.next.replace(segment));
    }
}
