//! What passes over a connection: a header, and for some kinds the bytes that it counts.

use std::ops::Range;
use std::sync::Arc;

use laneway_ipc::{Block, Region, SharedMemory};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Bytes for an offset in the inbox. The word is the immediate data.
    Message = 1,
    Frame = 2,
    /// Bytes for an export, answered by `Written`. The word is the key.
    Write = 3,
    Written = 4,
    /// Asks for bytes of an export, which `Data` brings. The word is the key.
    Read = 5,
    Data = 6,
    /// The address is how many bytes of the connection have been read.
    Consumed = 7,
}

#[derive(FromBytes, Immutable, IntoBytes, KnownLayout)]
#[repr(C)]
pub struct Record {
    kind: U32,
    len: U32,
    pub address: U64,
    pub word: U32,
}

impl Record {
    pub fn new(kind: Kind, address: u64, len: u32, word: u32) -> Self {
        Self { kind: (kind as u32).into(), len: len.into(), address: address.into(), word: word.into() }
    }

    pub fn kind(&self) -> Option<Kind> {
        use Kind::*;
        [Message, Frame, Write, Written, Read, Data, Consumed].into_iter().find(|&kind| kind as u32 == self.kind.get())
    }

    pub fn len(&self) -> u32 {
        self.len.get()
    }
}

/// A range of member memory: of a block, or of the connection's region if there is no block.
#[derive(Debug)]
pub struct MemoryRange {
    pub block: Option<Arc<Block>>,
    pub range: Range<usize>,
}

impl MemoryRange {
    #[expect(clippy::cast_possible_truncation, reason = "the offset lies in a block that is mapped")]
    pub fn of(block: &Arc<Block>, offset: u64, len: u32) -> Self {
        Self { block: Some(block.clone()), range: offset as usize..offset as usize + len as usize }
    }

    pub fn memory<'a>(&'a self, region: &'a Region) -> &'a SharedMemory {
        self.block
            .as_ref()
            .map_or(&region.memory, |block| block.shared().expect("`register` admits only mapped blocks"))
    }

    /// Takes up to `len` bytes off the front, and tells how many.
    pub fn advance(&mut self, len: usize) -> usize {
        let taken = len.min(self.range.len());
        self.range.start += taken;
        taken
    }
}
