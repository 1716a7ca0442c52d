//! The free ranges of the blocks that small allocations share.
//!
//! An allocation takes the smallest range that fits, which is found by an index and not by a scan. Adjacent free
//! ranges of a block are always merged.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use laneway_ipc::BlockId;

const CACHE_LINE: usize = 64;
const PAGE: usize = 4096;

fn alignment(size: usize) -> usize {
    if size < PAGE { CACHE_LINE } else { PAGE }
}

/// What an allocation of `len` bytes takes.
pub(super) fn rounded(len: usize) -> usize {
    len.max(1).next_multiple_of(alignment(len))
}

#[derive(Default)]
pub(super) struct FreeList {
    /// The end of each range, by its block and start.
    ends: BTreeMap<(BlockId, usize), usize>,
    /// Each range by its length, and by its length from its first page boundary on.
    by_len: BTreeSet<(usize, BlockId, usize)>,
    by_aligned_len: BTreeSet<(usize, BlockId, usize)>,
}

fn aligned_len(range: &Range<usize>) -> usize {
    range.end.saturating_sub(range.start.next_multiple_of(PAGE))
}

impl FreeList {
    /// `size` has been [`rounded`].
    pub fn take(&mut self, size: usize) -> Option<(BlockId, Range<usize>)> {
        let index = if size < PAGE { &self.by_len } else { &self.by_aligned_len };
        let &(_, block, start) = index.range((size, BlockId(0), 0)..).next()?;
        let free = self.remove(block, start)?;
        let start = free.start.next_multiple_of(alignment(size));
        self.insert(block, free.start..start);
        self.insert(block, start + size..free.end);
        Some((block, start..start + size))
    }

    pub fn put(&mut self, block: BlockId, mut range: Range<usize>) {
        if let Some(after) = self.remove(block, range.end) {
            range.end = after.end;
        }
        if let Some((&(_, start), &end)) = self.ends.range((block, 0)..(block, range.start)).next_back()
            && end == range.start
        {
            self.remove(block, start);
            range.start = start;
        }
        self.insert(block, range);
    }

    pub fn remove_block(&mut self, block: BlockId) {
        while let Some((&(_, start), _)) = self.ends.range((block, 0)..(block, usize::MAX)).next() {
            self.remove(block, start);
        }
    }

    fn insert(&mut self, block: BlockId, range: Range<usize>) {
        if !range.is_empty() {
            self.ends.insert((block, range.start), range.end);
            self.by_len.insert((range.len(), block, range.start));
            self.by_aligned_len.insert((aligned_len(&range), block, range.start));
        }
    }

    fn remove(&mut self, block: BlockId, start: usize) -> Option<Range<usize>> {
        let range = start..self.ends.remove(&(block, start))?;
        self.by_len.remove(&(range.len(), block, start));
        self.by_aligned_len.remove(&(aligned_len(&range), block, start));
        Some(range)
    }
}
