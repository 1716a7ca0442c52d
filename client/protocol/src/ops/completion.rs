//! The entries of the completion queue.

use laneway_ipc::SlotIndex;

use crate::memory::{Body, LocalMemory};
use crate::seq_queue::Seq;
use crate::{Error, PeerKey, PeerRef};

/// The end of an operation. Each operation has exactly one, in a box that is used again, since it is long to move.
#[derive(Debug)]
pub struct Completion {
    /// What the operation was started with, like a work request's id.
    pub user_data: u64,
    pub result: Result<Output, Error>,
    /// The program's memory, which nothing touches any more. An `Unfenced` operation gives none back.
    pub memory: Option<LocalMemory>,
    /// How much of a read or write was finished.
    pub bytes_moved: u64,
}

impl Default for Completion {
    fn default() -> Self {
        Self { user_data: 0, result: Ok(Output::Nothing), memory: None, bytes_moved: 0 }
    }
}

#[derive(Debug)]
pub enum Output {
    Nothing,
    Peer(PeerRef),
    /// With its slot, if the body is read in place.
    Reply(Body, Option<LentSlot>),
    Message(TaggedMessage),
}

/// A slot that a reply lies in. It carries no other call until it is released.
#[derive(Clone, Copy, Debug)]
pub struct LentSlot {
    pub(crate) peer: PeerKey,
    pub(crate) slot: SlotIndex,
}

#[derive(Debug)]
pub struct TaggedMessage {
    pub sender: PeerRef,
    pub tag: u64,
    pub body: Body,
    /// Its place in the order of arrival, to which it returns if the program never looks at it.
    pub(crate) arrival: Seq,
}
