//! NIXL's statuses, and the one line that is logged with each error.

use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, MutexGuard, PoisonError};

use laneway::ErrorKind;

/// The values of `nixl_status_t` that this backend gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i32)]
pub enum Status {
    InProgress = 1,
    Success = 0,
    NotPosted = -1,
    InvalidParam = -2,
    Backend = -3,
    NotFound = -4,
    Mismatch = -5,
    NotAllowed = -6,
    RepostActive = -7,
    NotSupported = -9,
    RemoteDisconnect = -10,
    Cancelled = -11,
}

impl Status {
    pub fn of(kind: ErrorKind) -> Self {
        match kind {
            ErrorKind::PeerGone => Self::RemoteDisconnect,
            ErrorKind::Revoked => Self::NotFound,
            ErrorKind::OutOfRange => Self::InvalidParam,
            ErrorKind::Denied | ErrorKind::Forked => Self::NotAllowed,
            ErrorKind::Unsupported => Self::NotSupported,
            _ => Self::Backend,
        }
    }

    /// NIXL carries no text with a status, so whoever makes an error logs its cause and its remedy.
    pub fn logged(self, message: impl Display) -> Self {
        // At a process's exit the logger's thread-locals are gone, and it panics.
        let _ = catch_unwind(AssertUnwindSafe(|| tracing::error!(target: "laneway", "{message}")));
        self
    }
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
