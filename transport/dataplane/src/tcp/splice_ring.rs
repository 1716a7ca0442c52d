//! A ring of the agent's own, whose pages a socket sends from without copying them.
//!
//! `sendmsg` allocates, often clears, and later frees a page for each 4 KiB, which costs more than its copy. Lending
//! the member's own pages would save the copy too, but the kernel can hold them past a fence. It can hold these as
//! well, so bytes are written over only once the peer has said that it has read them, and the ring is unmapped, never
//! reused, when it is dropped.
#![allow(unsafe_code)]

use std::io::IoSlice;
use std::net::TcpStream;
use std::os::fd::OwnedFd;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering};

use rustix::io::Result;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use rustix::pipe::{self, IoSliceRaw, PipeFlags, SpliceFlags};

/// One huge page.
const SIZE: usize = 2 << 20;
/// The most that is in the pipe at once.
const STEP: usize = 512 << 10;
/// This limit is for the whole process.
const MAX_RINGS: usize = 16;

static COUNT: AtomicUsize = AtomicUsize::new(0);

#[derive(Debug)]
pub struct SpliceRing {
    /// Twice [`SIZE`], so that an aligned ring lies within it.
    mapping: NonNull<u8>,
    reader: OwnedFd,
    writer: OwnedFd,
    piped: usize,
}

// SAFETY: the mapping belongs to the process, and only this value touches it.
unsafe impl Send for SpliceRing {}

impl SpliceRing {
    /// `None` if the process has as many as it may, or the kernel refuses.
    pub fn new() -> Option<Self> {
        if COUNT.load(Ordering::Relaxed) >= MAX_RINGS {
            return None;
        }
        let (reader, writer) = pipe::pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK).ok()?;
        pipe::fcntl_setpipe_size(&writer, 2 * STEP).ok()?;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, so no existing mapping is replaced.
        let mapping = unsafe { mm::mmap_anonymous(std::ptr::null_mut(), 2 * SIZE, access, MapFlags::PRIVATE) }.ok()?;
        // SAFETY: this is the mapping just made, and the advice changes no byte.
        let _ = unsafe { mm::madvise(mapping, 2 * SIZE, Advice::LinuxHugepage) };
        let ring = Self { mapping: NonNull::new(mapping.cast())?, reader, writer, piped: 0 };
        COUNT.fetch_add(1, Ordering::Relaxed);
        Some(ring)
    }

    pub fn is_empty(&self) -> bool {
        self.piped == 0
    }

    /// Takes the front of `slices`, and tells how much. They begin at `position` in the connection's stream, of which
    /// the peer has yet to read the last `unread` bytes. The pipe must be empty.
    #[expect(clippy::cast_possible_truncation, reason = "the remainder is less than the ring")]
    pub fn fill(&mut self, slices: &[IoSlice<'_>], position: u64, unread: u64) -> Result<usize> {
        let start = (position % SIZE as u64) as usize;
        let room = SIZE.saturating_sub(unread.try_into().unwrap_or(SIZE)).min(SIZE - start).min(STEP);
        // SAFETY: the aligned ring lies within the mapping, and the range within the ring. The kernel has finished
        // with this range, since the peer has read what it last held.
        let target = unsafe {
            let ring = self.mapping.add(self.mapping.as_ptr().addr().wrapping_neg() % SIZE);
            std::slice::from_raw_parts_mut(ring.add(start).as_ptr(), room)
        };
        let mut len = 0;
        for slice in slices {
            let part = &slice[..slice.len().min(room - len)];
            laneway_ipc::memcpy::copy_slice(part, &mut target[len..len + part.len()]);
            len += part.len();
        }
        let bytes = [IoSliceRaw::from_slice(&target[..len])];
        // SAFETY: it is the pipe's writing end, so the bytes are only read.
        self.piped = unsafe { pipe::vmsplice(&self.writer, &bytes, SpliceFlags::NONBLOCK) }?;
        Ok(self.piped)
    }

    /// Moves what the socket has room for.
    pub fn drain(&mut self, stream: &TcpStream) -> Result<()> {
        self.piped -= pipe::splice(&self.reader, None, stream, None, self.piped, SpliceFlags::NONBLOCK)?;
        Ok(())
    }
}

impl Drop for SpliceRing {
    fn drop(&mut self) {
        COUNT.fetch_sub(1, Ordering::Relaxed);
        // SAFETY: this is the mapping that `new` made. The kernel keeps any page that it is still sending from.
        let _ = unsafe { mm::munmap(self.mapping.as_ptr().cast(), 2 * SIZE) };
    }
}
