//! The seam between links and whatever carries their lanes.
//!
//! A provider has two halves. The one that may block (register, open, connect)
//! runs on the agent's control side and ends by handing a connected wire to a
//! worker. The one that never blocks is [`Wires`], which that worker owns.

use std::ops::Range;
use std::sync::Arc;

use laneway_ipc::bulk::{Direction, RegistrationError};
use laneway_ipc::descriptor::LaneSetId;
use laneway_ipc::{Block, BlockId};
use serde::{Deserialize, Serialize};

use crate::frame::Frame;

/// The most lanes that a lane set can have.
pub const MAX_LANES: usize = 16;

/// A lane's position in its lane set.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LaneId(pub u8);

impl LaneId {
    pub fn index(self) -> usize {
        self.0.into()
    }
}

/// Names the wire of one lane among a member's. A lane gets its next wire only
/// after [`Outcome::Fenced`] for the last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct WireId {
    pub lane_set: LaneSetId,
    pub lane: LaneId,
}

impl WireId {
    /// Small and dense enough to index a table.
    pub fn index(self) -> usize {
        self.lane_set.index() * MAX_LANES + self.lane.index()
    }
}

/// Lets a peer's device write into an inbox. It travels only over the lane.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct InboxKey {
    pub address: u64,
    pub key: u32,
}

/// Bytes that go from an offset in the outbox to the same offset in the peer's
/// inbox. The link has checked the range against the geometry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Write {
    pub offset: usize,
    pub len: u32,
    /// Reported to the peer once all the bytes are in place.
    pub immediate: u32,
}

/// Lets a peer's device reach a range of a block, through one wire. It travels only over that wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Key {
    /// Of the range's first byte.
    pub address: u64,
    pub key: u32,
    /// A write is not surely in this memory until a read behind it has completed.
    pub flush: bool,
}

/// Whether a wire's device can reach a block.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Pin {
    /// Yes. No chunk or key may leave this piece of it, since a large block is registered in pieces.
    Piece(Range<u64>),
    /// It is being registered, and [`Outcome::Pinned`] will follow.
    Pending,
    Refused(RegistrationError),
}

impl Pin {
    /// For a provider that copies with the processor.
    pub(crate) fn if_mapped(block: &Block) -> Self {
        block.shared().map_or(Self::Refused(RegistrationError::DmaBuf), |_| Self::Piece(0..block.len))
    }
}

/// One read or write of a peer's memory. The link has checked both ranges, and `len` is not zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Chunk {
    pub direction: Direction,
    /// In the local block.
    pub offset: u64,
    pub len: u32,
    /// With the address of the first remote byte.
    pub remote: Key,
}

/// How much a wire should be given at once: enough to keep it busy, and little
/// enough that a call behind it does not wait long.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pace {
    pub chunk_bytes: u32,
    pub window_bytes: u64,
    /// In place of that, while calls are passing.
    pub window_beside_calls: u64,
    pub window_chunks: usize,
}

/// What a member's providers hold now.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Holdings {
    /// Registrations of pieces of blocks.
    pub registrations: u64,
    /// Memory windows, and those of them that are not idle in a pool.
    pub windows: u64,
    pub windows_in_use: u64,
    /// Chunks, binds and invalidations that have been posted or queued, and have not completed.
    pub send_entries: u64,
}

/// Why a lane is dirty.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{reason}")]
pub struct Fault {
    pub reason: String,
    /// A new wire will fail the same way until somebody changes something.
    pub permanent: bool,
}

impl Fault {
    pub fn passing(reason: impl Into<String>) -> Self {
        Self { reason: reason.into(), permanent: false }
    }

    pub fn permanent(reason: impl Into<String>) -> Self {
        Self { reason: reason.into(), permanent: true }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// A write of the peer's is wholly in the inbox.
    Written {
        immediate: u32,
        len: u32,
    },
    Frame(Frame),
    /// This many of the oldest chunks have been moved, and their local memory is let go.
    Transferred {
        chunks: usize,
    },
    /// Part of a chunk has passed. Only a provider that moves it with the worker's own hands reports this.
    Progress,
    /// A [`Pin::Pending`] of this wire's has ended, one way or the other.
    Pinned,
    /// Nothing can touch memory by this key any more.
    Invalidated {
        key: u32,
    },
    /// The wire carries nothing more, and waits to be fenced.
    Failed(Fault),
    /// Nothing from the wire can touch memory any more.
    Fenced,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Completion {
    pub wire: WireId,
    pub outcome: Outcome,
}

/// All the wires of one member.
///
/// A wire delivers writes and frames once each, in the order they were posted,
/// until it fails. Posting cannot fail: a wire queues what its device has no room
/// for, and reports trouble as [`Outcome::Failed`]. The order of turns keeps what
/// is in flight each way to three messages a slot, plus a few frames.
pub trait Wires {
    type Wire;

    /// Takes over a connected wire, and gives the key that its peer needs.
    fn add(&mut self, id: WireId, wire: Self::Wire) -> InboxKey;

    /// Sets the peer's key. It comes before the first write.
    fn aim(&mut self, id: WireId, key: InboxKey);

    fn write(&mut self, id: WireId, write: Write);

    fn send(&mut self, id: WireId, frame: &Frame);

    fn pace(&self, id: WireId) -> Pace;

    /// Asks for the piece of a block that holds `offset`, which is within it. A
    /// registration lasts until [`Self::unpin`], or until its device has no wire left.
    fn pin(&mut self, id: WireId, block: &Arc<Block>, offset: u64) -> Pin;

    /// Ends a block's registrations, once no chunk or key uses them.
    fn unpin(&mut self, block: BlockId);

    /// Posts a chunk that lies in a piece which [`Self::pin`] has just given.
    fn transfer(&mut self, id: WireId, block: &Arc<Block>, chunk: Chunk);

    /// Opens a range of a piece that [`Self::pin`] has just given to the wire's peer. The key
    /// works for whatever the peer does after a frame that is sent next. It ends with the wire.
    /// `Ok(None)` means not yet: [`Outcome::Pinned`] will follow.
    fn expose(
        &mut self,
        id: WireId,
        block: &Arc<Block>,
        range: Range<u64>,
        writable: bool,
    ) -> Result<Option<Key>, RegistrationError>;

    /// Takes a key from a peer that may still be using it. If this gives true,
    /// [`Outcome::Invalidated`] follows, unless the wire is stuck. If false, only a fence can do it.
    fn invalidate(&mut self, id: WireId, key: u32) -> bool;

    /// Ends a key that the peer has given back, whether or not it was invalidated.
    fn close(&mut self, id: WireId, key: u32);

    fn holdings(&self) -> Holdings;

    /// Starts everything posted since the last flush, in one batch a wire.
    fn flush(&mut self);

    /// Appends what has happened, up to a bounded amount.
    fn poll(&mut self, completions: &mut Vec<Completion>);

    /// Cuts a wire off. Its next and last completion is [`Outcome::Fenced`].
    fn fence(&mut self, id: WireId);
}
