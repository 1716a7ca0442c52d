//! The socket to one member, and the process behind it.
//!
//! The agent never waits for a member: what it has to say is queued, and a member
//! that lets too much pile up is cut off. Closing a socket or a FUSE file that a member has passed can block for
//! as long as the member likes, and so can closing a socket in which such a thing waits. A thread of its own does that.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use laneway_ipc::message::{Refusal, ToAgent, ToMember, Versions};
use laneway_ipc::socket;
use rustix::net::{Shutdown, shutdown};
use serde::de::DeserializeOwned;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::files;
use crate::volume::ConnectionPermit;

/// Enough for every peer of the largest transport to come and go while the member is stopped.
const MAX_QUEUED: usize = 1 << 17;

pub const NO_DESCRIPTORS: &str = "the agent is out of file descriptors (RLIMIT_NOFILE)";

/// The descriptors of a message. `None` if the agent had no room for them.
pub type Fds = Option<Vec<OwnedFd>>;

pub struct MemberSocket {
    socket: AsyncFd<OwnedFd>,
    /// Readable once the process has ended, even if a child of its holds the socket.
    process: Option<AsyncFd<OwnedFd>>,
    queue: VecDeque<(ToMember, Vec<OwnedFd>)>,
    version: Option<u16>,
    /// After `socket`, so that it is dropped later.
    deferred: DeferredClose,
}

/// What is closed on another thread.
struct DeferredClose {
    fds: Vec<OwnedFd>,
    /// The connection counts against its pod until then.
    permit: Option<ConnectionPermit>,
}

impl Drop for DeferredClose {
    fn drop(&mut self) {
        let charged = self.permit.as_ref().map(|permit| permit.descriptors.charge_more(self.fds.len() as u64));
        let deferred = (std::mem::take(&mut self.fds), self.permit.take(), charged);
        let _ = std::thread::Builder::new().name("closer".into()).stack_size(64 << 10).spawn(|| drop(deferred));
    }
}

#[allow(deprecated, reason = "its successor is unsafe for the sake of types that may close their descriptor")]
fn register(fd: OwnedFd, interest: Interest) -> io::Result<AsyncFd<OwnedFd>> {
    AsyncFd::with_interest(fd, interest)
}

impl MemberSocket {
    pub fn new(socket: OwnedFd, permit: ConnectionPermit) -> io::Result<Self> {
        let duplicate = socket.try_clone();
        let deferred = DeferredClose { fds: vec![socket], permit: Some(permit) };
        let socket = register(duplicate?, Interest::READABLE | Interest::WRITABLE)?;
        Ok(Self { socket, process: None, queue: VecDeque::new(), version: None, deferred })
    }

    /// Exchanges protocol versions, and keeps the newest that both sides speak. If there is none, it is the library that
    /// tells the user.
    pub async fn handshake(&mut self, ours: Versions) -> io::Result<()> {
        socket::send(self.socket.as_fd(), &ours, &[])?;
        let (theirs, _) = self.receive_with::<Versions>(|_| 0).await?;
        self.version = ours.agree(theirs);
        if self.version.is_none() {
            let problem = format!("the library speaks protocol versions {theirs}");
            return Err(io::Error::new(io::ErrorKind::InvalidData, problem));
        }
        Ok(())
    }

    /// The protocol version of this socket, once the handshake has succeeded. A library cannot decode a message that a
    /// later version has added, so check this before sending one.
    pub fn version(&self) -> Option<u16> {
        self.version
    }

    /// A member that sends something else as its pidfd only makes itself look dead, or immortal.
    pub fn watch_process(&mut self, pidfd: Option<OwnedFd>) {
        self.process = pidfd.and_then(|pidfd| register(pidfd, Interest::READABLE).ok());
    }

    pub fn tell(&mut self, message: ToMember, fds: Vec<OwnedFd>) {
        // A library is not told what its version has no message for.
        if message.since_version() <= self.version().unwrap_or(1) {
            self.queue.push_back((message, fds));
        }
    }

    /// Sends as much of what is queued as the socket has room for.
    pub fn send_now(&mut self) {
        // The next `receive` meets an error again, and reports it.
        let _ = Self::send_all(self.socket.get_ref(), &mut self.queue);
    }

    fn send_all(socket: &OwnedFd, queue: &mut VecDeque<(ToMember, Vec<OwnedFd>)>) -> io::Result<()> {
        while let Some((message, fds)) = queue.front() {
            socket::send(socket.as_fd(), message, &Vec::from_iter(fds.iter().map(AsFd::as_fd)))?;
            queue.pop_front();
        }
        Ok(())
    }

    async fn flush(socket: &AsyncFd<OwnedFd>, queue: &mut VecDeque<(ToMember, Vec<OwnedFd>)>) -> io::Result<()> {
        socket.async_io(Interest::WRITABLE, |socket| Self::send_all(socket, queue)).await
    }

    /// Sends what is queued while it waits for a message. It is safe to cancel. The
    /// end of the member's process is [`io::ErrorKind::UnexpectedEof`].
    pub async fn receive(&mut self) -> io::Result<(ToAgent, Fds)> {
        self.receive_with(ToAgent::max_fds).await
    }

    async fn receive_with<T: DeserializeOwned>(&mut self, max_fds: fn(&T) -> usize) -> io::Result<(T, Fds)> {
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
                Some(process) => {
                    let _ = process.readable().await;
                }
                None => std::future::pending().await,
            }
        };
        let read = |socket: &OwnedFd| {
            let mut fds = Vec::new();
            let message = socket::receive_into(socket.as_fd(), &mut fds);
            let invalid = |what| io::Error::new(io::ErrorKind::InvalidData, what);
            let error = match message {
                Ok(_) if !fds.iter().all(|fd| files::is_expected(fd.as_fd())) => {
                    invalid("it sent a file that is no memfd, dma-buf or pidfd")
                }
                Ok((message, _)) if fds.len() > max_fds(&message) => invalid("it sent a stray file"),
                Ok((message, is_whole)) => return Ok((message, is_whole.then_some(fds))),
                Err(error) => error,
            };
            self.deferred.fds.append(&mut fds);
            Err(error)
        };
        tokio::select! {
            biased;
            error = sending => Err(error),
            message = self.socket.async_io(Interest::READABLE, read) => message,
            () = ended => Err(io::ErrorKind::UnexpectedEof.into()),
        }
    }

    /// Sends a refusal in place of all that is queued. It is the last message on this socket.
    pub async fn refuse(&mut self, refusal: Refusal, mut reason: String) {
        reason.truncate(reason.floor_char_boundary(4096));
        self.queue = [(ToMember::Refused { refusal, reason }, Vec::new())].into();
        let _ = tokio::time::timeout(Duration::from_secs(1), Self::flush(&self.socket, &mut self.queue)).await;
    }
}

impl Drop for MemberSocket {
    fn drop(&mut self) {
        let _ = shutdown(&self.socket, Shutdown::Both);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};
    use tokio::sync::Semaphore;

    use super::*;

    /// The version that an agent of versions 2 to 4 keeps for a library of these versions.
    async fn version_with(oldest: u16, newest: u16) -> Option<u16> {
        let (agent, library) =
            socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::NONBLOCK, None).unwrap();
        socket::send(library.as_fd(), &Versions { oldest, newest }, &[]).unwrap();
        let permit = ConnectionPermit {
            _of_pod: Arc::new(Semaphore::new(1)).try_acquire_owned().unwrap(),
            descriptors: crate::limits::DescriptorQuota::for_this_process().charge("", 0),
        };
        let mut agent = MemberSocket::new(agent, permit).unwrap();
        assert_eq!(agent.version(), None);

        let outcome = agent.handshake(Versions { oldest: 2, newest: 4 }).await;
        assert_eq!(outcome.is_ok(), agent.version().is_some());
        agent.version()
    }

    #[tokio::test]
    async fn each_socket_keeps_the_newest_version_that_both_sides_speak() {
        assert_eq!(version_with(1, 2).await, Some(2));
        assert_eq!(version_with(3, 9).await, Some(4));
        assert_eq!(version_with(1, 1).await, None);
    }
}
