//! Checking the pointers and flags that a function is given.

use std::ffi::{CStr, c_char, c_void};
use std::mem::MaybeUninit;
use std::time::Duration;

use crate::status::Failure;

/// As a timeout: there is none.
pub const LANEWAY_FOREVER: u64 = 0xFFFF_FFFF_FFFF_FFFF;

/// Where a result goes.
pub(crate) type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

pub(crate) fn required<T>(pointer: Option<T>, name: &str) -> Result<T, Failure> {
    pointer.ok_or_else(|| Failure::argument(format!("{name} is null")))
}

/// # Safety
/// `text` must be null, or a C string that lasts for `'a`.
pub(crate) unsafe fn optional_text<'a>(text: *const c_char, name: &str) -> Result<Option<&'a str>, Failure> {
    // SAFETY: it is not null, and the caller vouches for the rest.
    let text = (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) });
    text.map(CStr::to_str).transpose().map_err(|_| Failure::argument(format!("{name} is not UTF-8")))
}

/// # Safety
/// As for [`optional_text`].
pub(crate) unsafe fn text<'a>(text: *const c_char, name: &str) -> Result<&'a str, Failure> {
    // SAFETY: the caller vouches for it.
    required(unsafe { optional_text(text, name) }?, name)
}

/// # Safety
/// `start` must be null, or point to `len` items that last for `'a`.
pub(crate) unsafe fn array<'a, T>(start: *const T, len: usize, name: &str) -> Result<&'a [T], Failure> {
    // SAFETY: the caller vouches for it.
    unsafe { laneway_ffi::slice(start, len) }
        .ok_or_else(|| Failure::argument(format!("{name} is {start:p}, where there cannot be {len} items")))
}

/// # Safety
/// As for [`array`].
pub(crate) unsafe fn bytes<'a>(start: *const c_void, len: usize, name: &str) -> Result<&'a [u8], Failure> {
    // SAFETY: the caller vouches for it.
    unsafe { array(start.cast(), len, name) }
}

/// So that a program for a later release is not misunderstood.
pub(crate) fn check_flags(flags: u32, known: u32) -> Result<(), Failure> {
    match flags & !known {
        0 => Ok(()),
        unknown => Err(Failure::argument(format!("this function has no flags {unknown:#x}"))),
    }
}

/// `None` for the default.
pub(crate) fn duration(milliseconds: u64) -> Option<Duration> {
    match milliseconds {
        0 => None,
        LANEWAY_FOREVER => Some(Duration::MAX),
        _ => Some(Duration::from_millis(milliseconds)),
    }
}
