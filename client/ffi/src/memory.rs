//! A program's own memory, known only by its address. No reference to it is ever made, since the program's threads may
//! be using other parts of it, or even the same bytes.
#![allow(unsafe_code)]

use std::ops::Range;
use std::ptr;
use std::sync::Arc;

use laneway_ipc::memcpy;
use laneway_protocol::memory::{CopiedMemory, LocalMemory};
use laneway_protocol::{Error, ErrorKind, copy};

struct HostMemory {
    address: usize,
    len: usize,
    is_read_only: bool,
}

/// # Safety
/// Whenever an operation or an export has the result, `len` bytes at `address` must be mapped, and writable unless
/// `is_read_only` is set.
pub unsafe fn host_memory(address: usize, len: usize, is_read_only: bool) -> Result<LocalMemory, Error> {
    if (address == 0 && len > 0) || address.checked_add(len).is_none_or(|end| isize::try_from(end).is_err()) {
        return Err(Error::new(ErrorKind::OutOfRange, format!("there cannot be {len} bytes at {address:#x}")));
    }
    Ok(LocalMemory::Copied(Arc::new(HostMemory { address, len, is_read_only })))
}

impl HostMemory {
    fn start_of(&self, range: &Range<usize>) -> *mut u8 {
        assert!(range.start <= range.end && range.end <= self.len);
        ptr::with_exposed_provenance_mut(self.address + range.start)
    }
}

impl CopiedMemory for HostMemory {
    fn size(&self) -> usize {
        self.len
    }

    fn gather(&self, ranges: &[Range<usize>], into: &mut [u8]) -> Result<(), Error> {
        for (range, place) in copy::places(ranges, 0) {
            // SAFETY: the range lies in memory that is mapped while we have it, and the place is as long.
            unsafe { memcpy::copy(self.start_of(&range), into[place].as_mut_ptr(), range.len()) };
        }
        Ok(())
    }

    fn scatter(&self, ranges: &[Range<usize>], from: &[u8]) -> Result<(), Error> {
        if self.is_read_only {
            return Err(Error::new(ErrorKind::Denied, "the memory is read-only"));
        }
        for (range, place) in copy::places(ranges, 0) {
            // SAFETY: as above, and it is writable.
            unsafe { memcpy::copy(from[place].as_ptr(), self.start_of(&range), range.len()) };
        }
        Ok(())
    }

    fn address(&self) -> Option<usize> {
        Some(self.address)
    }

    fn is_plain(&self) -> bool {
        true
    }

    fn is_read_only(&self) -> bool {
        self.is_read_only
    }
}
