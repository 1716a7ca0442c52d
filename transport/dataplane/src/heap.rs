//! Gives freed memory back to the system.
//!
//! A storm of rebuilds runs on dozens of short-lived threads, and glibc keeps what they freed, in an arena for each.
#![allow(unsafe_code)]

/// Takes each arena's lock in turn, so it is not for a worker's thread.
pub fn trim() {
    #[cfg(target_env = "gnu")]
    {
        // SAFETY: this is glibc's signature, and the function touches only memory that is free.
        unsafe extern "C" {
            safe fn malloc_trim(pad: usize) -> std::ffi::c_int;
        }
        malloc_trim(0);
    }
}
