//! Copying long runs of bytes at full speed, wherever they lie.
//!
//! glibc copies more than 2 KiB with `rep movsb`. On AMD's Zen 3 that is four times slower if the destination lies a few
//! bytes further into its page than the source. A large block from `malloc`, such as a NumPy array, starts 16 bytes into
//! a page, and a staging buffer at the start of one.
#![allow(unsafe_code)]

use std::ops::Range;
use std::ptr;

/// glibc copies this much with vectors.
const STEP: usize = 2048;
const SLOW_LEAD: Range<usize> = 1..32;

/// Like [`ptr::copy`].
///
/// # Safety
/// As for that.
#[inline]
pub unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    let lead = to.addr().wrapping_sub(from.addr()) % 4096;
    if len > STEP && SLOW_LEAD.contains(&lead) && to.addr().abs_diff(from.addr()) >= len {
        for start in (0..len).step_by(STEP) {
            // SAFETY: this is a part of both ranges, which do not overlap.
            unsafe { ptr::copy_nonoverlapping(from.add(start), to.add(start), STEP.min(len - start)) };
        }
    } else {
        // SAFETY: the caller vouches for both ranges.
        unsafe { ptr::copy(from, to, len) };
    }
}

/// Like [`slice::copy_from_slice`].
#[inline]
pub fn copy_slice(from: &[u8], to: &mut [u8]) {
    assert_eq!(from.len(), to.len());
    // SAFETY: both have that many bytes.
    unsafe { copy(from.as_ptr(), to.as_mut_ptr(), to.len()) };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_lead_and_length_gives_what_memmove_does_with_or_without_an_overlap() {
        let start: Vec<u8> = (0..=250).cycle().take(5 * 4096).collect();
        for to in [0, 1, 16, 4096 + 16, 2 * 4096 + 1, 2 * 4096 + 31, 2 * 4096 + 32] {
            for len in [0, STEP, STEP + 1, 3 * STEP, 3 * STEP + 7] {
                let mut expected = start.clone();
                expected.copy_within(..len, to);
                let mut bytes = start.clone();
                let base = bytes.as_mut_ptr();
                // SAFETY: both ranges lie in the vector.
                unsafe { copy(base, base.add(to), len) };
                assert!(bytes == expected, "{len} bytes to {to}");
            }
        }
    }
}
