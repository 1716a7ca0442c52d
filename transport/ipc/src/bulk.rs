//! Exports, and one-sided transfers to and from them.

use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::BlockId;
use crate::ids::{Incarnation, LaneSetId, UpSeq};

/// The most transfers that a member may have given to one lane set.
pub const MAX_TRANSFERS: usize = 4096;
/// The most exports, those being revoked included, and the most blocks of one member.
pub const MAX_EXPORTS: usize = 1 << 17;
pub const MAX_BLOCKS: usize = 1 << 14;

/// Names an export. It is random, so knowing it is the right to use the export.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Token(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct TransferId(pub u32);

/// A range of a block that peers may read, and perhaps write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Export {
    pub token: Token,
    pub block: BlockId,
    pub offset: u64,
    pub len: u64,
    pub writable: bool,
    /// The only peer that may use it.
    pub to: Option<Incarnation>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Read,
    Write,
}

/// `len` bytes, at an offset in the export and at one in the local block.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, Immutable, IntoBytes, KnownLayout)]
#[repr(C)]
pub struct Segment {
    pub remote: u64,
    pub local: u64,
    pub len: u64,
}

impl Segment {
    /// Takes up to `len` bytes off the front.
    #[inline]
    pub fn split_off(&mut self, len: u64) -> Self {
        let front = Self { len: len.min(self.len), ..*self };
        *self = Self { remote: self.remote + front.len, local: self.local + front.len, len: self.len - front.len };
        front
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Segments {
    /// It may be empty, which only checks the export.
    One(Segment),
    /// `count` segments in a block, none of them empty. None ends beyond `reach` in the
    /// export, so that a transfer which does not fit is refused before anything moves.
    Table { block: BlockId, offset: u64, count: u64, reach: u64 },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Transfer {
    pub lane_set: LaneSetId,
    /// That of any Up of this lane set. A transfer outlives them, so this only tells the lane set from an earlier one
    /// with the same id.
    pub up_seq: UpSeq,
    pub id: TransferId,
    pub direction: Direction,
    /// It fetches a body that did not fit its slot.
    pub overflow: bool,
    pub token: Token,
    pub block: BlockId,
    pub segments: Segments,
}

/// Why a block could not be registered for a lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RegistrationError {
    /// Its provider or device takes no dma-buf.
    DmaBuf,
    Errno(i32),
}

impl RegistrationError {
    /// The GPU's driver knows no path over PCIe from this device. It is the kernel's `ENOTSUPP`, which libc lacks.
    pub const NO_PATH: Self = Self::Errno(524);
    /// The memory was registered, and yet the device's accesses to it failed.
    pub const ACCESS_FAILED: Self = Self::Errno(libc::EFAULT);

    /// Whether the lanes cannot reach such memory, so that only a copy helps.
    pub fn is_out_of_reach(self) -> bool {
        matches!(self, Self::DmaBuf | Self::NO_PATH | Self::ACCESS_FAILED)
    }
}

/// How a transfer ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Status {
    Done,
    Stopped,
    /// Or it never was an export.
    Revoked,
    OutOfRange,
    ReadOnly,
    NotForUs,
    LocalMemory(RegistrationError),
    RemoteMemory(RegistrationError),
}
