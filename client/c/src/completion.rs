//! What the program is told of an operation that has ended, or of a request or an event.

use std::ffi::{c_char, c_void};

use crate::handles::OpHandle;
use crate::status::Status;

/// One incarnation of a member. It needs no freeing: functions take its id.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct PeerInfo {
    /// A successor of the same role and rank has another.
    pub id: u64,
    /// It belongs to your laneway_member.
    pub role: *const c_char,
    pub rank: u32,
}

/// What a completion is about. Later releases may add values, which come only from new functions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
#[expect(clippy::enum_variant_names, reason = "C has one namespace")]
pub enum Kind {
    /// An operation of yours has ended, and so has laneway_serve() or laneway_watch_peers() if it was one of those.
    LanewayEnded = 0,
    /// A peer has made a call. Answer it with laneway_reply() or laneway_fail().
    LanewayRequest = 1,
    /// The peer can be called.
    LanewayEventReady = 2,
    /// The peer takes no new calls.
    LanewayEventDraining = 3,
    /// The peer has left, crashed or been replaced. This is final.
    LanewayEventGone = 4,
    /// Nothing moves to or from the peer for now. Operations wait, and need no action.
    LanewayEventDown = 5,
    /// Operations move, for the first time or again.
    LanewayEventUp = 6,
}

/// An entry of a member's completion queue. A field that does not apply is zero.
#[repr(C)]
pub struct Completion {
    /// It owns body and error. Pass it to laneway_op_free(), unless you answer it.
    pub op: OpHandle,
    /// What the operation was started with.
    pub user_data: u64,
    pub kind: Kind,
    pub status: Status,
    /// Why it failed, and what to do. It is never null.
    pub error: *const c_char,
    /// Of a reply, a request or a message. It has no particular alignment.
    pub body: *const c_void,
    pub body_len: usize,
    /// The peer that was found, that sent the message or the request, or that the event is about.
    pub peer: PeerInfo,
    /// A message's tag, or the opcode of a request.
    pub tag: u64,
    /// How much of a read or write was finished, also if it failed.
    pub bytes_moved: u64,
    /// With LANEWAY_REMOTE: the code that was given to laneway_fail().
    pub code: u32,
    /// After a failure: false only if the operation has had no effect, so that it is safe to start it again.
    pub may_have_run: bool,
}
