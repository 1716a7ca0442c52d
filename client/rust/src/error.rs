//! The one error type.

use std::sync::Arc;

use laneway_ipc::message::Refusal;

use crate::Memory;
use crate::state::Local;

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
    /// until [`Buffer::get_mut`](crate::Buffer::get_mut) succeeds.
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

/// Why an operation failed, and whether it may have had an effect.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
    may_have_run: bool,
    code: Option<u32>,
    memory: Option<Arc<Local>>,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), may_have_run: false, code: None, memory: None }
    }

    pub(crate) fn forked() -> Self {
        let message = "this member belongs to the process that joined, and this is a fork of it: use the member there, \
                       or join anew with another local rank";
        Self::new(ErrorKind::Forked, message)
    }

    pub(crate) fn ran(self, may_have_run: bool) -> Self {
        Self { may_have_run, ..self }
    }

    pub(crate) fn also_ran(self, may_have_run: bool) -> Self {
        Self { may_have_run: self.may_have_run || may_have_run, ..self }
    }

    pub(crate) fn with_memory(self, memory: Option<Local>) -> Self {
        Self { memory: memory.map(Arc::new), ..self }
    }

    #[doc(hidden)]
    pub fn into_local(self) -> Option<Local> {
        Arc::into_inner(self.memory?)
    }

    /// The memory that the failed operation was given, which nothing touches any more.
    /// `None` if it is [`Unfenced`](ErrorKind::Unfenced), or while a clone of this error exists.
    pub fn into_memory<M: Memory>(self) -> Option<M> {
        M::from_local(self.into_local()?)
    }

    pub(crate) fn coded(self, code: u32) -> Self {
        Self { code: Some(code), ..self }
    }

    pub(crate) fn refused(refusal: Refusal, reason: String) -> Self {
        let kind = match refusal {
            Refusal::Denied => ErrorKind::Denied,
            Refusal::RankTaken => ErrorKind::RankTaken,
            Refusal::LimitExceeded => ErrorKind::LimitExceeded,
            Refusal::Unsupported => ErrorKind::Unsupported,
        };
        Self::new(kind, reason)
    }

    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// False only if the call never left this library, or the peer said that it
    /// did not run. Then it is safe to make it again.
    pub fn may_have_run(&self) -> bool {
        self.may_have_run
    }

    /// The code that the handler gave to [`Request::fail`](crate::Request::fail).
    pub fn code(&self) -> Option<u32> {
        self.code
    }
}
