//! A worker's one epoll set, as the parts of one member see it.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::event::epoll::{self, EventData, EventFlags};

/// Which of a member's file descriptors is ready.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Source {
    Doorbell,
    /// A socket, by its connection's index.
    Tcp(u32),
    /// A completion channel, by a number of the provider's choosing.
    #[cfg(feature = "verbs")]
    Verbs(u32),
}

#[derive(Clone, Debug)]
pub(crate) struct Poller {
    pub epoll: Arc<OwnedFd>,
    /// The member's place in its worker.
    pub seat: u16,
}

impl Poller {
    fn token(&self, source: Source) -> EventData {
        let (kind, index) = match source {
            Source::Doorbell => (1, 0),
            Source::Tcp(index) => (2, index),
            #[cfg(feature = "verbs")]
            Source::Verbs(index) => (3, index),
        };
        EventData::new_u64(u64::from(self.seat) << 48 | kind << 32 | u64::from(index))
    }

    pub fn watch(&self, fd: BorrowedFd<'_>, source: Source, flags: EventFlags) -> io::Result<()> {
        Ok(epoll::add(&self.epoll, fd, self.token(source), flags)?)
    }

    pub fn rewatch(&self, fd: BorrowedFd<'_>, source: Source, flags: EventFlags) -> io::Result<()> {
        Ok(epoll::modify(&self.epoll, fd, self.token(source), flags)?)
    }

    /// Closing is not enough while another thread or process holds the same file.
    pub fn unwatch(&self, fd: BorrowedFd<'_>) {
        let _ = epoll::delete(&self.epoll, fd);
    }

    /// The seat and source behind a token; `None` for the worker's own, which is zero.
    #[expect(clippy::cast_possible_truncation, reason = "takes the fields of a token")]
    pub fn source(token: u64) -> Option<(u16, Source)> {
        let source = match (token >> 32) as u16 {
            1 => Source::Doorbell,
            2 => Source::Tcp(token as u32),
            #[cfg(feature = "verbs")]
            3 => Source::Verbs(token as u32),
            _ => return None,
        };
        Some(((token >> 48) as u16, source))
    }
}
