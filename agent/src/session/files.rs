//! Tells the files that a member may pass from all others, without asking the file's own file system.
//!
//! That could be one that the member serves through FUSE, where `fstatfs`, `poll` and `close` wait for its answer.

use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::io::Errno;
use rustix::process::{WaitId, WaitIdOptions, waitid};

pub fn is_expected(fd: BorrowedFd<'_>) -> bool {
    // Only files in memory have seals.
    rustix::fs::fcntl_get_seals(fd).is_ok() || is_pidfd(fd) || is_dma_buf(fd)
}

fn is_pidfd(fd: BorrowedFd<'_>) -> bool {
    let only_look = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    !matches!(waitid(WaitId::PidFd(fd), only_look), Err(Errno::BADF))
}

fn is_dma_buf(fd: BorrowedFd<'_>) -> bool {
    let fd = fd.as_raw_fd();
    // Any file can be given this name. It only keeps us from the fdinfo of those kinds that take a lock to make it.
    let name = std::fs::read_link(format!("/proc/self/fd/{fd}")).unwrap_or_default();
    name.as_os_str().as_encoded_bytes().starts_with(b"/dmabuf:")
        && std::fs::read(format!("/proc/self/fdinfo/{fd}"))
            .is_ok_and(|info| info.split(|byte| *byte == b'\n').any(|line| line.starts_with(b"exp_name:")))
}
