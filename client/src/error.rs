//! The one error type.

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
    /// The peer takes no new calls.
    Draining,
    /// The transport, or the pod's set-up, does not allow this.
    Denied,
    /// A live member holds the rank.
    RankTaken,
    /// A size or a count is over its limit.
    LimitExceeded,
    /// The agent or the peer cannot do this.
    Unsupported,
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
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), may_have_run: false, code: None }
    }

    pub(crate) fn ran(self, may_have_run: bool) -> Self {
        Self { may_have_run, ..self }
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
