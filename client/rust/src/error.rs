//! The one error type.

use std::sync::Arc;

use laneway_protocol::memory::LocalMemory;
use laneway_protocol::{self as protocol, ErrorKind};

use crate::Memory;

/// Why an operation failed, and whether it may have had an effect.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{cause}")]
pub struct Error {
    cause: protocol::Error,
    memory: Option<Arc<LocalMemory>>,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self::of(protocol::Error::new(kind, message))
    }

    /// Not `From`, which would be public.
    pub(crate) fn of(cause: protocol::Error) -> Self {
        Self::with_memory(cause, None)
    }

    pub(crate) fn with_memory(cause: protocol::Error, memory: Option<LocalMemory>) -> Self {
        Self { cause, memory: memory.map(Arc::new) }
    }

    /// The memory that the failed operation was given, which nothing touches any more.
    /// `None` if it is [`Unfenced`](ErrorKind::Unfenced), or while a clone of this error exists.
    pub fn into_memory<M: Memory>(self) -> Option<M> {
        M::from_local(Arc::into_inner(self.memory?)?)
    }

    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.cause.kind
    }

    /// False only if the call never left this library, or the peer said that it
    /// did not run. Then it is safe to make it again.
    pub fn may_have_run(&self) -> bool {
        self.cause.may_have_run
    }

    /// How much of a read or write had been finished. Its pieces end in no particular order.
    pub fn bytes_moved(&self) -> u64 {
        self.cause.bytes_moved
    }

    /// The code that the handler gave to [`Request::fail`](crate::Request::fail).
    pub fn code(&self) -> Option<u32> {
        self.cause.code
    }
}
