//! A worker's one epoll set, as the parts of one member see it.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::event::epoll::{self, EventData, EventFlags};

/// Names a member among those of one worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct MemberIndex(pub u16);

impl MemberIndex {
    pub fn get(self) -> usize {
        self.0.into()
    }
}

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
    pub member: MemberIndex,
}

impl Poller {
    fn token(&self, source: Source) -> EventData {
        let (kind, index) = match source {
            Source::Doorbell => (1, 0),
            Source::Tcp(index) => (2, index),
            #[cfg(feature = "verbs")]
            Source::Verbs(index) => (3, index),
        };
        EventData::new_u64(u64::from(self.member.0) << 48 | kind << 32 | u64::from(index))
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

    /// The member and source behind a token. Gives `None` for the worker's own, which is zero.
    #[expect(clippy::cast_possible_truncation, reason = "takes the fields of a token")]
    pub fn source(token: u64) -> Option<(MemberIndex, Source)> {
        let source = match (token >> 32) as u16 {
            1 => Source::Doorbell,
            2 => Source::Tcp(token as u32),
            #[cfg(feature = "verbs")]
            3 => Source::Verbs(token as u32),
            _ => return None,
        };
        Some((MemberIndex((token >> 48) as u16), source))
    }
}
