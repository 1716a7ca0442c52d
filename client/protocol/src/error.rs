//! Why an operation failed. The library's public error adds the operation's memory to this.

use std::fmt::Display;

use laneway_ipc::message::Refusal;

/// What kind of thing went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The deadline passed.
    Timeout,
    /// The operation was cancelled, or this member was closed.
    Cancelled,
    /// That incarnation of the peer has left, crashed or been replaced.
    PeerGone,
    /// The operation is over, but the agent has not confirmed that its memory is free.
    /// That memory is not handed back, and other handles to it must leave it alone
    /// until `Buffer::get_mut` succeeds.
    Unfenced,
    /// The export has been revoked, or has expired.
    Revoked,
    /// A range overflows, or leaves a buffer or an export.
    OutOfRange,
    /// The peer takes no new calls.
    Draining,
    /// The transport, the pod's set-up, a handle or an export's rights do not allow this.
    Denied,
    /// A live member holds the rank.
    RankTaken,
    /// A size or a count is over its limit.
    LimitExceeded,
    /// The agent or the peer cannot do this.
    Unsupported,
    /// The member joined in the process that this one was forked from.
    Forked,
    /// The peer's handler failed the request, or dropped it.
    Remote,
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
    pub may_have_run: bool,
    /// The code that a handler failed the call with.
    pub code: Option<u32>,
    /// How much of a read or write had been finished.
    pub bytes_moved: u64,
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), may_have_run: false, code: None, bytes_moved: 0 }
    }

    pub fn closed() -> Self {
        Self::new(ErrorKind::Cancelled, "this member has been closed")
    }

    pub fn cancelled() -> Self {
        Self::new(ErrorKind::Cancelled, "the operation was cancelled")
    }

    pub fn forked() -> Self {
        let message = "this member belongs to the process that joined, and this is a fork of it: use the member there, \
                       or join anew with another local rank";
        Self::new(ErrorKind::Forked, message)
    }

    pub fn peer_gone(peer: impl Display) -> Self {
        Self::new(ErrorKind::PeerGone, format!("{peer} has left, crashed or been replaced; ask for the peer again"))
    }

    pub fn refused(refusal: Refusal, reason: String) -> Self {
        let kind = match refusal {
            Refusal::Denied => ErrorKind::Denied,
            Refusal::RankTaken => ErrorKind::RankTaken,
            Refusal::LimitExceeded => ErrorKind::LimitExceeded,
            Refusal::Unsupported => ErrorKind::Unsupported,
        };
        Self::new(kind, reason)
    }

    #[must_use]
    pub fn ran(self, may_have_run: bool) -> Self {
        Self { may_have_run, ..self }
    }
}
