//! The memory that the program gives to an operation or an export, and gets back afterwards.

use std::any::Any;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use super::block::PoolBlock;
use super::pool::Extent;
use crate::{Error, ErrorKind};

/// Memory that no lane can reach, so that it is only ever copied: the program's own, or a GPU's.
///
/// The ranges that it is given lie within it, and are as long together as the bytes.
pub trait CopiedMemory: Any + Send + Sync {
    fn size(&self) -> usize;

    /// Copies the ranges out, end to end.
    fn gather(&self, ranges: &[Range<usize>], into: &mut [u8]) -> Result<(), Error>;

    /// Fills the ranges, one after another.
    fn scatter(&self, ranges: &[Range<usize>], from: &[u8]) -> Result<(), Error>;

    /// Where it starts in the process's address space, unless nothing else can overlap it.
    fn address(&self) -> Option<usize> {
        None
    }

    /// Whether a copy is a bare `memcpy`, which runs no code of the program's and waits for nothing.
    fn is_plain(&self) -> bool {
        false
    }

    fn is_read_only(&self) -> bool {
        false
    }

    /// Called before each copy to or from a block of the pool.
    fn pin(&self, _: &PoolBlock) {}
}

#[derive(Clone)]
pub enum LocalMemory {
    Pooled(Extent),
    Copied(Arc<dyn CopiedMemory>),
    /// A dma-buf, and the way to copy the same bytes where the lanes cannot reach it.
    Either(Extent, Arc<dyn CopiedMemory>),
    List(Arc<PartList>),
}

/// Parts that stand for their bytes in a row. None of them is a list.
pub struct PartList {
    parts: Vec<LocalMemory>,
    /// Where each part starts, and where the last ends.
    offsets: Vec<usize>,
    is_plain: bool,
    is_copyable: bool,
}

impl PartList {
    pub fn into_parts(self) -> Vec<LocalMemory> {
        self.parts
    }
}

impl LocalMemory {
    pub fn list(parts: Vec<Self>) -> Self {
        let mut offsets = vec![0];
        for part in &parts {
            offsets.push(offsets[offsets.len() - 1] + part.size());
        }
        let is_plain = parts.iter().all(Self::is_plain);
        let is_copyable = parts.iter().all(Self::is_copyable);
        Self::List(Arc::new(PartList { parts, offsets, is_plain, is_copyable }))
    }

    pub fn size(&self) -> usize {
        match self {
            Self::Pooled(extent) | Self::Either(extent, _) => extent.size(),
            Self::Copied(memory) => memory.size(),
            Self::List(list) => list.offsets[list.parts.len()],
        }
    }

    /// What is not a list is its own only part.
    pub fn parts(&self) -> &[Self] {
        match self {
            Self::List(list) => &list.parts,
            _ => std::slice::from_ref(self),
        }
    }

    pub(crate) fn part_range(&self, index: usize) -> Range<usize> {
        match self {
            Self::List(list) => list.offsets[index]..list.offsets[index + 1],
            _ => 0..self.size(),
        }
    }

    /// The part that has the byte at `offset`.
    pub(crate) fn part_at(&self, offset: usize) -> usize {
        match self {
            Self::List(list) => list.offsets.partition_point(|&start| start <= offset) - 1,
            _ => 0,
        }
    }

    /// What a lane can reach of a part.
    pub fn extent(&self) -> Option<&Extent> {
        match self {
            Self::Pooled(extent) | Self::Either(extent, _) => Some(extent),
            Self::Copied(_) | Self::List(_) => None,
        }
    }

    /// Whether the agent can have been given any of it.
    pub(crate) fn is_lendable(&self) -> bool {
        self.parts().iter().any(|part| part.extent().is_some())
    }

    /// Only a dma-buf without staging is not.
    pub(crate) fn is_copyable(&self) -> bool {
        match self {
            Self::Pooled(extent) => extent.is_mapped(),
            Self::Copied(_) | Self::Either(..) => true,
            Self::List(list) => list.is_copyable,
        }
    }

    /// See [`CopiedMemory::is_plain`].
    pub(crate) fn is_plain(&self) -> bool {
        match self {
            Self::Pooled(extent) => extent.is_mapped(),
            Self::Copied(memory) | Self::Either(_, memory) => memory.is_plain(),
            Self::List(list) => list.is_plain,
        }
    }

    /// Refuses to have it written to if a part is read-only, or two parts share a byte.
    pub fn check_destination(&self) -> Result<(), Error> {
        let is_read_only = |part: &Self| matches!(part, Self::Copied(memory) if memory.is_read_only());
        if self.parts().iter().any(is_read_only) {
            return Err(Error::new(ErrorKind::Denied, "the memory is read-only, and would be written to"));
        }
        let Self::List(list) = self else { return Ok(()) };
        let place = |(index, part): (usize, &Self)| {
            // Only the process's address space has no block's id.
            let start = match part {
                Self::Pooled(extent) if extent.is_mapped() => (None, extent.bytes().as_ptr().addr()),
                Self::Pooled(extent) => (Some(extent.block()), extent.range.start),
                Self::Copied(memory) | Self::Either(_, memory) => (None, memory.address()?),
                Self::List(_) => return None,
            };
            (part.size() > 0).then_some((start, part.size(), index))
        };
        let mut places: Vec<_> = list.parts.iter().enumerate().filter_map(place).collect();
        places.sort_unstable();
        for (&((space, start), len, first), &(next, _, second)) in places.iter().zip(places.iter().skip(1)) {
            if next < (space, start + len) {
                let message = format!(
                    "parts {} and {} of the list overlap, and both would be written to: give those bytes once",
                    first.min(second),
                    first.max(second)
                );
                return Err(Error::new(ErrorKind::OutOfRange, message));
            }
        }
        Ok(())
    }
}

impl fmt::Debug for LocalMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes", self.size())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{self, Bytes};

    #[test]
    fn an_offset_is_found_in_its_part_past_empty_ones() {
        let list = LocalMemory::list([0, 3, 0, 0, 2, 0].map(|len| Bytes::memory(vec![0; len])).into());
        assert_eq!([0, 2, 3, 4].map(|offset| list.part_at(offset)), [1, 1, 4, 4]);
        assert_eq!((list.size(), list.part_range(4)), (5, 3..5));
    }

    #[test]
    fn parts_that_share_a_byte_are_named_and_those_that_only_touch_are_taken() {
        let extent = testing::pool().alloc(100).unwrap();
        let list = |ranges: [Range<usize>; 3]| {
            LocalMemory::list(ranges.map(|range| LocalMemory::Pooled(extent.slice(range))).into()).check_destination()
        };
        assert!(list([50..100, 20..20, 0..50]).is_ok());
        assert!(list([49..100, 20..20, 0..50]).unwrap_err().message.starts_with("parts 0 and 2 "));
    }
}
