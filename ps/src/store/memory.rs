//! What makes random reads of a large array quick.
#![allow(unsafe_code)]

use std::collections::TryReserveError;

use rustix::mm::Advice;

/// Like [`Vec::try_reserve`], in huge pages. With ordinary ones, each random read misses the TLB.
pub fn reserve<T>(items: &mut Vec<T>, more: usize) -> Result<(), TryReserveError> {
    let before = items.capacity();
    items.try_reserve(more)?;
    let bytes = items.capacity() * size_of::<T>();
    // From this size on glibc gives it a mapping of its own, which can still grow in place if all of it is advised.
    if items.capacity() != before && bytes >= 32 << 20 {
        let start = items.as_mut_ptr().cast::<std::ffi::c_void>();
        let lead = start.addr() % rustix::param::page_size();
        // SAFETY: the pages are mapped, and the advice changes no byte.
        let _ = unsafe { rustix::mm::madvise(start.wrapping_byte_sub(lead), lead + bytes, Advice::LinuxHugepage) };
    }
    Ok(())
}

/// Starts to load an item into the caches, so that many can miss them together.
#[inline(always)]
pub fn prefetch<T: Copy>(item: &T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has the instruction, and it changes nothing.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(std::ptr::from_ref(item).cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    std::hint::black_box(*item);
}
