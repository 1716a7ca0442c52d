//! The socket to one member, and the process behind it.
//!
//! The agent never waits for a member: what it has to say is queued, and a member
//! that lets too much pile up is cut off. Closing a socket that a member has passed can block for as long as the
//! member likes, and so can closing one in which such a socket waits. A thread of the line's own does that.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use laneway_ipc::message::{Refusal, ToMember, VERSIONS, Versions};
use laneway_ipc::socket;
use rustix::net::{Shutdown, shutdown, sockopt};
use serde::de::DeserializeOwned;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::OwnedSemaphorePermit;

/// Enough for every peer of the largest transport to come and go while the member is stopped.
const MAX_QUEUED: usize = 1 << 17;

pub struct Line {
    socket: AsyncFd<OwnedFd>,
    /// Readable once the process has ended, even if a child of its holds the socket.
    process: Option<AsyncFd<OwnedFd>>,
    queue: VecDeque<(ToMember, Vec<OwnedFd>)>,
    /// After `socket`, so that it is dropped later.
    remains: Remains,
}

/// What is closed on another thread.
struct Remains {
    fds: Vec<OwnedFd>,
    /// The connection counts against its pod until then.
    place: Option<OwnedSemaphorePermit>,
}

impl Drop for Remains {
    fn drop(&mut self) {
        let remains = (std::mem::take(&mut self.fds), self.place.take());
        let _ = std::thread::Builder::new().name("closer".into()).stack_size(64 << 10).spawn(|| drop(remains));
    }
}

#[allow(deprecated, reason = "its successor is unsafe for the sake of types that may close their descriptor")]
fn register(fd: OwnedFd, interest: Interest) -> io::Result<AsyncFd<OwnedFd>> {
    AsyncFd::with_interest(fd, interest)
}

impl Line {
    pub fn new(socket: OwnedFd, place: OwnedSemaphorePermit) -> io::Result<Self> {
        let duplicate = socket.try_clone();
        let remains = Remains { fds: vec![socket], place: Some(place) };
        let socket = register(duplicate?, Interest::READABLE | Interest::WRITABLE)?;
        Ok(Self { socket, process: None, queue: VecDeque::new(), remains })
    }

    /// Swaps versions. On a mismatch it is the library that reports it.
    pub async fn greet(&mut self) -> io::Result<()> {
        socket::send(self.socket.as_fd(), &VERSIONS, &[])?;
        let (theirs, _) = self.receive::<Versions>().await?;
        VERSIONS.agree(theirs).map(drop).ok_or_else(|| {
            io::Error::new(io::ErrorKind::InvalidData, format!("the library speaks protocol versions {theirs}"))
        })
    }

    /// A member that sends something else as its pidfd only makes itself look dead, or immortal.
    pub fn watch_process(&mut self, pidfd: Option<OwnedFd>) {
        self.process = pidfd.and_then(|pidfd| register(pidfd, Interest::READABLE).ok());
    }

    pub fn tell(&mut self, message: ToMember, fds: Vec<OwnedFd>) {
        self.queue.push_back((message, fds));
    }

    async fn flush(socket: &AsyncFd<OwnedFd>, queue: &mut VecDeque<(ToMember, Vec<OwnedFd>)>) -> io::Result<()> {
        while let Some((message, fds)) = queue.front() {
            let fds: Vec<_> = fds.iter().map(AsFd::as_fd).collect();
            socket.async_io(Interest::WRITABLE, |socket| socket::send(socket.as_fd(), message, &fds)).await?;
            queue.pop_front();
        }
        Ok(())
    }

    /// Sends what is queued while it waits for a message. It is safe to cancel. The
    /// end of the member's process is [`io::ErrorKind::UnexpectedEof`].
    pub async fn receive<T: DeserializeOwned>(&mut self) -> io::Result<(T, Vec<OwnedFd>)> {
        if self.queue.len() > MAX_QUEUED {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "it does not read its socket"));
        }
        let sending = async {
            match Self::flush(&self.socket, &mut self.queue).await {
                Ok(()) => std::future::pending().await,
                Err(error) => error,
            }
        };
        let ended = async {
            match &self.process {
                Some(process) => drop(process.readable().await),
                None => std::future::pending().await,
            }
        };
        let read = |socket: &OwnedFd| {
            let mut fds = Vec::new();
            let message = socket::receive_into(socket.as_fd(), &mut fds);
            let error = match message {
                Ok(message) if fds.iter().all(|fd| sockopt::socket_type(fd).is_err()) => return Ok((message, fds)),
                Ok(_) => io::Error::new(io::ErrorKind::InvalidData, "it sent a socket"),
                Err(error) => error,
            };
            self.remains.fds.append(&mut fds);
            Err(error)
        };
        tokio::select! {
            biased;
            error = sending => Err(error),
            message = self.socket.async_io(Interest::READABLE, read) => message,
            () = ended => Err(io::ErrorKind::UnexpectedEof.into()),
        }
    }

    /// Says the last word, ahead of all that is queued.
    pub async fn refuse(&mut self, refusal: Refusal, mut reason: String) {
        reason.truncate(reason.floor_char_boundary(4096));
        self.queue = [(ToMember::Refused { refusal, reason }, Vec::new())].into();
        let _ = tokio::time::timeout(Duration::from_secs(1), Self::flush(&self.socket, &mut self.queue)).await;
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        let _ = shutdown(&self.socket, Shutdown::Both);
    }
}
