//! The seam between links and whatever carries their lanes.
//!
//! A provider has two halves. The one that may block (register, open, connect)
//! runs on the agent's control side and ends by handing a connected wire to a
//! worker. The one that never blocks is [`Wires`], which that worker owns.

use laneway_ipc::descriptor::LinkId;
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
    pub link: LinkId,
    pub lane: LaneId,
}

impl WireId {
    /// Small and dense enough to index a table.
    pub fn index(self) -> usize {
        self.link.index() * MAX_LANES + self.lane.index()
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

    /// Starts everything posted since the last flush, in one batch a wire.
    fn flush(&mut self);

    /// Appends what has happened, up to a bounded amount.
    fn poll(&mut self, completions: &mut Vec<Completion>);

    /// Cuts a wire off. Its next and last completion is [`Outcome::Fenced`].
    fn fence(&mut self, id: WireId);
}
