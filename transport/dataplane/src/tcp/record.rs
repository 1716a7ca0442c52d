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
    /// From version 2. It ends a table, and the bodies of the table's records follow, end to end.
    Bodies = 8,
}

/// From version 2, in the kind of a `Message`, a `Write` or a `Data`: its body comes only after the next `Bodies`. Such
/// records make a table, with no other among them, from which the receiver knows where a whole run of bodies goes.
const IN_TABLE: u32 = 1 << 8;
pub const LONGEST_TABLE: usize = 64;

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

    #[must_use]
    pub fn for_table(self) -> Self {
        Self { kind: (self.kind.get() | IN_TABLE).into(), ..self }
    }

    pub fn is_in_table(&self) -> bool {
        self.kind.get() & IN_TABLE != 0
    }

    pub fn kind(&self) -> Option<Kind> {
        use Kind::*;
        let kinds: &[Kind] = match self.is_in_table() {
            true => &[Message, Write, Data],
            false => &[Message, Frame, Write, Written, Read, Data, Consumed, Bodies],
        };
        kinds.iter().copied().find(|&kind| kind as u32 == self.kind.get() & !IN_TABLE)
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
    /// Set if the peer reaches it by a key.
    pub rkey: Option<u32>,
}

impl MemoryRange {
    #[expect(clippy::cast_possible_truncation, reason = "the offset lies in a block that is mapped")]
    pub fn of(block: &Arc<Block>, offset: u64, len: u32) -> Self {
        Self { block: Some(block.clone()), range: offset as usize..offset as usize + len as usize, rkey: None }
    }

    pub fn in_region(range: Range<usize>) -> Self {
        Self { block: None, range, rkey: None }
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
