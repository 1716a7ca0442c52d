//! Tells a forked child from its parent, at the cost of one load.
#![allow(unsafe_code)]

use std::sync::OnceLock;
use std::sync::atomic::{AtomicI32, Ordering};

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

/// The process in which something was made.
#[derive(Clone, Copy, Debug)]
pub struct ForkGuard {
    pid: i32,
    /// `None` on a kernel that cannot wipe a page at a fork, which is then asked each time.
    cached: Option<&'static AtomicI32>,
}

fn pid() -> i32 {
    rustix::process::getpid().as_raw_nonzero().get()
}

fn wiped_at_fork() -> Option<&'static AtomicI32> {
    let size = rustix::param::page_size();
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the kernel picks the address. The page is aligned, starts as zeros and is never unmapped.
    unsafe {
        let page = mm::mmap_anonymous(std::ptr::null_mut(), size, access, MapFlags::PRIVATE).ok()?;
        mm::madvise(page, size, Advice::LinuxWipeOnFork).ok()?;
        Some(AtomicI32::from_ptr(page.cast()))
    }
}

impl ForkGuard {
    pub fn here() -> Self {
        static CACHED: OnceLock<Option<&'static AtomicI32>> = OnceLock::new();
        let guard = Self { pid: pid(), cached: *CACHED.get_or_init(wiped_at_fork) };
        if let Some(cached) = guard.cached {
            cached.store(guard.pid, Ordering::Relaxed);
        }
        guard
    }

    /// Whether this process is a fork of that one.
    #[inline]
    pub fn is_forked(self) -> bool {
        self.pid != self.cached.map_or_else(pid, |cached| cached.load(Ordering::Relaxed))
    }
}
