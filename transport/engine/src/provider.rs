//! The seam between lane sets and whatever carries their lanes.
//!
//! A provider has two halves. The one that may block (register, open, connect)
//! runs on the agent's control side and ends by handing an established connection to a
//! worker. The one that never blocks is [`Provider`], which that worker owns.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use laneway_ipc::bulk::{Direction, RegistrationError, Status};
use laneway_ipc::{Block, BlockId};

use crate::fault::Fault;
use crate::frame::{Frame, RemoteKey};
use crate::ids::ConnectionId;

/// Bytes that go from an offset in the outbox to the same offset in the peer's
/// inbox. The lane set has checked the range against the geometry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Write {
    pub offset: usize,
    pub len: u32,
    /// Reported to the peer once all the bytes are in place.
    pub immediate: u32,
}

/// Whether a connection's device can reach a block.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Registration {
    Ready {
        /// No chunk or key may leave this range, since a large block is registered as several memory regions.
        range: Range<u64>,
        /// A peer's write is not surely in this memory until a read behind it has completed.
        needs_flush: bool,
    },
    /// It is being registered, and [`Outcome::Registered`] will follow.
    Pending,
    Refused(RegistrationError),
}

impl Registration {
    /// For a provider that copies with the processor.
    #[inline]
    pub fn if_mapped(block: &Block) -> Self {
        match block.shared() {
            Some(_) => Self::Ready { range: 0..block.len, needs_flush: false },
            None => Self::Refused(RegistrationError::DmaBuf),
        }
    }
}

/// One read or write of a peer's memory. The lane set has checked both ranges, and `len` is not zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Chunk {
    pub direction: Direction,
    /// In the local block.
    pub offset: u64,
    pub len: u32,
    /// With the address of the first remote byte.
    pub remote: RemoteKey,
    /// This write is complete only once a read behind it is, which also brings the writes before it to memory.
    pub needs_flush: bool,
}

/// How much a connection should be given at once: enough to keep it busy, and little
/// enough that a call behind it does not wait long.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FlowLimits {
    pub chunk_bytes: u32,
    pub bytes_in_flight: u64,
    /// This applies in place of the last while calls are passing.
    pub bytes_in_flight_beside_calls: u64,
    pub chunks_in_flight: usize,
}

/// What a member's providers hold now.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ResourceCounts {
    /// The memory regions (MRs) that are registered for blocks.
    pub registrations: u64,
    /// Memory windows, and those of them that are not idle in a pool.
    pub windows: u64,
    pub windows_in_use: u64,
    /// Chunks, binds and invalidations that have been posted or queued, and have not completed.
    pub send_entries: u64,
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
    /// The device failed the chunk that has `older` unreported ones ahead of it, for a fault of one end's memory.
    /// [`Self::Failed`] follows.
    ChunkFailed {
        older: usize,
        status: Status,
    },
    /// The peer's device has taken all that was posted before [`Provider::request_acknowledgement`].
    Acknowledged,
    /// Part of a chunk has passed. Only a provider that copies it on the worker's thread reports this.
    Progress,
    /// A [`Registration::Pending`] of this connection's has ended, one way or the other.
    Registered,
    /// Nothing can touch memory by this key any more.
    Invalidated {
        rkey: u32,
    },
    /// The connection carries nothing more, and waits to be fenced.
    Failed(Fault),
    /// Nothing from the connection can touch memory any more.
    Fenced,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Completion {
    pub connection: ConnectionId,
    pub outcome: Outcome,
}

impl Completion {
    /// Chunks join those of the completion before, if they can, so that the engine refills the lane once for them all.
    #[inline]
    pub fn add_to(self, completions: &mut Vec<Self>) {
        match (&self.outcome, completions.last_mut().filter(|last| last.connection == self.connection)) {
            (Outcome::Transferred { chunks: more }, Some(Self { outcome: Outcome::Transferred { chunks }, .. })) => {
                *chunks += more;
            }
            _ => completions.push(self),
        }
    }
}

/// All the connections of one member.
///
/// A connection delivers writes and frames once each, in the order they were posted,
/// until it fails. Posting cannot fail: a connection queues what its device has no room
/// for, and reports trouble as [`Outcome::Failed`]. The order of turns keeps what
/// is in flight each way to three messages a slot, plus a few frames.
pub trait Provider {
    type Connection;

    /// Takes over an established connection, and gives the key to the inbox that its peer needs.
    fn add(&mut self, id: ConnectionId, connection: Self::Connection) -> RemoteKey;

    /// Sets the key to the peer's inbox. It comes before the first write.
    fn set_remote_inbox(&mut self, id: ConnectionId, key: RemoteKey);

    /// The version that the two ends have agreed on. Until it is set, it is the oldest.
    fn set_protocol_version(&mut self, _: ConnectionId, _: u16) {}

    fn write(&mut self, id: ConnectionId, write: Write);

    fn send(&mut self, id: ConnectionId, frame: &Frame);

    fn flow_limits(&self, id: ConnectionId) -> FlowLimits;

    /// How long the connection waits before it sends a lost packet again.
    fn retransmission_time(&self, _: ConnectionId) -> Duration {
        Duration::ZERO
    }

    /// Asks for [`Outcome::Acknowledged`] for the frame that has just been sent. Says whether the provider can tell.
    fn request_acknowledgement(&mut self, _: ConnectionId) -> bool {
        false
    }

    /// The member has a new block, which a provider may register before it is asked to.
    fn add_block(&mut self, _: &Arc<Block>) {}

    /// How far the connection's device is from a block. It is 0 for the node's nearest, and for all host memory.
    fn distance(&self, _: ConnectionId, _: &Block) -> u8 {
        0
    }

    /// Asks for the memory region (MR) that holds `offset`, which is within the block.
    fn register(&mut self, id: ConnectionId, block: &Arc<Block>, offset: u64) -> Registration;

    /// Ends a block's registrations, once no chunk or key uses them.
    fn deregister(&mut self, block: BlockId);

    /// Posts chunks that all lie in one range which [`Self::register`] has just given.
    fn transfer(&mut self, id: ConnectionId, block: &Arc<Block>, chunks: &[Chunk]);

    /// Reads one byte of the peer's, which brings the writes before it to memory, and reports that as one chunk. Only a
    /// provider whose registrations need a flush is asked.
    fn flush_writes(&mut self, _: ConnectionId, _: RemoteKey) {}

    /// Makes an rkey for the connection's peer, to a part of a range that [`Self::register`] has just given. The key
    /// works for whatever the peer does after a frame that is sent next. It ends with the connection.
    /// `Ok(None)` means not yet: [`Outcome::Registered`] will follow.
    fn grant_key(
        &mut self,
        id: ConnectionId,
        block: &Arc<Block>,
        range: Range<u64>,
        writable: bool,
    ) -> Result<Option<RemoteKey>, RegistrationError>;

    /// Takes a key from a peer that may still be using it. If this gives true,
    /// [`Outcome::Invalidated`] follows, unless the connection is stuck. If false, only a fence can do it.
    fn invalidate_key(&mut self, id: ConnectionId, rkey: u32) -> bool;

    /// Ends a key that the peer has given back, whether or not it was invalidated.
    fn release_key(&mut self, id: ConnectionId, rkey: u32);

    fn resource_counts(&self) -> ResourceCounts;

    /// Starts everything posted since the last flush, in one batch a connection.
    fn flush(&mut self);

    /// Appends what has happened, up to a bounded amount.
    fn poll(&mut self, completions: &mut Vec<Completion>);

    /// Cuts a connection off. Its next and last completion is [`Outcome::Fenced`].
    fn fence(&mut self, id: ConnectionId);
}
