//! What goes into and comes out of the calls with a peer.

use laneway_ipc::SlotIndex;
use laneway_ipc::bulk::Token;

use crate::memory::Body;
use crate::{CallId, Micros};

#[derive(Clone, Copy, Debug)]
pub enum Purpose {
    Request {
        op: u32,
    },
    Message {
        tag: u64,
    },
    /// For the peer's library: opens a piece of a staged export.
    Stage,
    /// For the peer's library: closes one.
    Release,
}

#[derive(Debug)]
pub enum Payload<'a> {
    /// To be copied, end to end.
    Parts(&'a [&'a [u8]]),
    Whole(Body),
}

/// A call to make.
#[derive(Debug)]
pub struct CallSpec<'a> {
    pub purpose: Purpose,
    pub payload: Payload<'a>,
}

/// A request, for a handler.
#[derive(Debug)]
pub struct Incoming {
    pub id: CallId,
    pub op: u32,
    pub body: Body,
    /// On this member's clock.
    pub deadline: Micros,
}

/// What a handler has made of a request.
#[derive(Debug)]
pub enum Answer {
    Reply(Body),
    Failed { code: u32, text: String },
    TooLarge,
    Dropped,
}

/// A body that did not fit its slot, and is to be read from an export of the peer's.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RemoteBody {
    pub token: Token,
    pub len: usize,
}

#[derive(Debug)]
pub(crate) enum Reply {
    /// If it has a slot, that is lent and must be released.
    Local(Body, Option<SlotIndex>),
    /// The callee keeps it until it is sent a receipt, however the fetch ends.
    Remote(CallId, RemoteBody),
}

/// A peer's message that is next in order, and that the member has yet to take in.
#[derive(Debug)]
pub(crate) struct InboundMessage {
    pub tag: u64,
    pub body: Body,
    /// It came in one batch with the message before it.
    pub continues_batch: bool,
}

/// Why a receiver takes in no more of a sender's messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Backpressure {
    /// It holds too many of this sender's that nobody has received.
    SenderBacklog = 1,
    /// It holds too many of peers that have gone.
    GoneBacklog = 2,
}

impl Backpressure {
    /// Zero, which means none, is not one. Nor is a cause that a later library added.
    pub fn from_code(code: u32) -> Option<Self> {
        [Self::SenderBacklog, Self::GoneBacklog].into_iter().find(|&cause| cause as u32 == code)
    }
}
