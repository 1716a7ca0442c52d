//! Statuses, the text of a thread's last failure, and the guard around every function.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use laneway::ErrorKind;

/// How a function or an operation ended. Later releases may add values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
#[expect(clippy::enum_variant_names, reason = "C has one namespace")]
pub enum Status {
    LanewayOk = 0,
    /// A pointer is null, a string is not UTF-8, or a flag is unknown.
    LanewayInvalidArgument = 1,
    /// A handle or a peer's id is zero, freed, of another kind, of another member or of a parent process.
    LanewayInvalidHandle = 2,
    /// The operation's completion has not been polled yet.
    LanewayInProgress = 3,
    /// A bug of Laneway's.
    LanewayInternal = 4,
    /// The deadline passed.
    LanewayTimeout = 5,
    /// The operation was cancelled, or the member has left.
    LanewayCancelled = 6,
    /// That incarnation of the peer has left, crashed or been replaced.
    LanewayPeerGone = 7,
    /// The operation is over, but its memory may still be touched. Never free or reuse that memory.
    LanewayUnfenced = 8,
    /// The export has been revoked, or has expired.
    LanewayRevoked = 9,
    /// A range overflows, leaves the memory or the export, or overlaps another where it would be written to.
    LanewayOutOfRange = 10,
    /// The peer takes no new calls.
    LanewayDraining = 11,
    /// The transport, the pod's set-up, an export's handle or its rights do not allow this.
    LanewayDenied = 12,
    /// A live member holds the rank.
    LanewayRankTaken = 13,
    /// A size or a count is over its limit.
    LanewayLimitExceeded = 14,
    /// The agent, the peer or the GPU cannot do this.
    LanewayUnsupported = 15,
    /// The peer's handler failed the request, or freed it unanswered.
    LanewayRemote = 16,
}

impl From<ErrorKind> for Status {
    fn from(kind: ErrorKind) -> Self {
        match kind {
            ErrorKind::Timeout => Self::LanewayTimeout,
            ErrorKind::Cancelled => Self::LanewayCancelled,
            ErrorKind::PeerGone => Self::LanewayPeerGone,
            ErrorKind::Unfenced => Self::LanewayUnfenced,
            ErrorKind::Revoked => Self::LanewayRevoked,
            ErrorKind::OutOfRange => Self::LanewayOutOfRange,
            ErrorKind::Draining => Self::LanewayDraining,
            ErrorKind::Denied => Self::LanewayDenied,
            ErrorKind::RankTaken => Self::LanewayRankTaken,
            ErrorKind::LimitExceeded => Self::LanewayLimitExceeded,
            ErrorKind::Unsupported => Self::LanewayUnsupported,
            ErrorKind::Forked => Self::LanewayInvalidHandle,
            ErrorKind::Remote => Self::LanewayRemote,
            _ => Self::LanewayInternal,
        }
    }
}

pub(crate) struct Failure(pub Status, pub String);

impl Failure {
    pub fn argument(message: impl Into<String>) -> Self {
        Self(Status::LanewayInvalidArgument, message.into())
    }

    pub fn handle(message: impl Into<String>) -> Self {
        Self(Status::LanewayInvalidHandle, message.into())
    }
}

impl From<laneway::Error> for Failure {
    fn from(error: laneway::Error) -> Self {
        Self(error.kind().into(), error.to_string())
    }
}

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// A handler's text may hold a zero byte.
pub(crate) fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).unwrap_or_default()
}

pub(crate) fn guard(function: impl FnOnce() -> Result<(), Failure>) -> Status {
    let Failure(status, message) = match catch_unwind(AssertUnwindSafe(function)) {
        Ok(Ok(())) => return Status::LanewayOk,
        Ok(Err(failure)) => failure,
        Err(panic) => Failure(Status::LanewayInternal, laneway_ffi::panic_text(&*panic)),
    };
    // It is gone in a thread's last destructors.
    let _ = LAST_ERROR.try_with(|last| last.replace(c_string(&message)));
    status
}

/// Why this thread's last failed call failed, and what to do. It is never null, and lasts until the next one fails.
#[unsafe(no_mangle)]
pub extern "C" fn laneway_last_error() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// The library's version, such as "0.1.0", in a static string.
#[unsafe(no_mangle)]
pub extern "C" fn laneway_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_status_with_its_text() {
        assert_eq!(guard(|| panic!("out of\0luck")), Status::LanewayInternal);
        LAST_ERROR.with_borrow(|text| assert!(text.to_str().unwrap().ends_with("panicked: out of\\0luck")));
    }
}
