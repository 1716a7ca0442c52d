//! The conventions of libibverbs for pointers and errors.

use std::ffi::c_int;
use std::io;
use std::ptr::NonNull;

/// Turns the result of a verb that gives an object, or null and `errno`.
pub(super) fn check_pointer<T>(object: *mut T) -> io::Result<NonNull<T>> {
    NonNull::new(object).ok_or_else(io::Error::last_os_error)
}

/// Turns the result of a verb that gives zero, an error number, or -1 and `errno`.
pub(super) fn check_status(status: c_int) -> io::Result<()> {
    match status {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        _ => Err(io::Error::from_raw_os_error(status.saturating_abs())),
    }
}

/// For destructors, which have nobody to tell. They fail when the device is gone.
pub(super) fn warn_if_not_released(what: &str, status: c_int) {
    if let Err(error) = check_status(status) {
        tracing::warn!(%error, "cannot release {what}");
    }
}

/// A pointer to an object of libibverbs.
pub(super) struct Handle<T>(NonNull<T>);

// SAFETY: every verb may be called from any thread, and the fields that are read directly never change.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    pub fn new(object: *mut T) -> io::Result<Self> {
        check_pointer(object).map(Self)
    }

    pub fn get(&self) -> *mut T {
        self.0.as_ptr()
    }
}
