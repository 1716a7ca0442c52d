//! One message, with its file descriptors, per `SOCK_SEQPACKET` packet.
//!
//! No call here blocks: both sides wait for readiness in their own way.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{self, Mode, OFlags};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

const MAX_PACKET: usize = 8192;
const MAX_FDS: usize = 2;
/// The most that the kernel lets one message carry.
const SCM_MAX_FD: usize = 253;

/// Connects to an agent. The path may be longer than a socket address allows.
pub fn connect(path: &Path) -> io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)?;
    if let Ok(address) = SocketAddrUnix::new(path) {
        net::connect(&socket, &address)?;
    } else {
        let file = fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        net::connect(&socket, &SocketAddrUnix::new(format!("/proc/self/fd/{}", file.as_raw_fd()))?)?;
    }
    Ok(socket)
}

pub fn send(socket: BorrowedFd<'_>, message: &impl Serialize, fds: &[BorrowedFd<'_>]) -> io::Result<()> {
    let mut packet = [0; MAX_PACKET];
    let packet = postcard::to_slice(message, &mut packet)
        .map_err(|_| io::Error::new(io::ErrorKind::InvalidInput, format!("a message exceeds {MAX_PACKET} bytes")))?;
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !fds.is_empty() && !control.push(SendAncillaryMessage::ScmRights(fds)) {
        return Err(io::Error::new(io::ErrorKind::InvalidInput, "too many file descriptors for one message"));
    }
    net::sendmsg(socket, &[IoSlice::new(packet)], &mut control, SendFlags::DONTWAIT | SendFlags::NOSIGNAL)?;
    Ok(())
}

/// Takes one message. A closed socket is [`io::ErrorKind::UnexpectedEof`].
pub fn receive<T: DeserializeOwned>(socket: BorrowedFd<'_>) -> io::Result<(T, Vec<OwnedFd>)> {
    let mut fds = Vec::new();
    match receive_into(socket, &mut fds)? {
        (message, true) => Ok((message, fds)),
        (_, false) => Err(io::Error::other("file descriptors were dropped: too many are open")),
    }
}

/// Likewise, but closes no descriptor, not even those of a bad message: closing a stranger's can block.
/// It also says whether this process had room for all that came.
pub fn receive_into<T: DeserializeOwned>(socket: BorrowedFd<'_>, fds: &mut Vec<OwnedFd>) -> io::Result<(T, bool)> {
    let mut packet = [0; MAX_PACKET];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(SCM_MAX_FD))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    let mut attempt = || net::recvmsg(socket, &mut [IoSliceMut::new(&mut packet)], &mut control, flags);
    // A peer that closes with messages unread is reported once as a reset, ahead of its own last words.
    let received =
        attempt().or_else(|error| if error == rustix::io::Errno::CONNRESET { attempt() } else { Err(error) })?;

    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            fds.extend(rights);
        }
    }
    let invalid = |text: String| io::Error::new(io::ErrorKind::InvalidData, text);
    if received.bytes == 0 {
        return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the socket was closed"));
    }
    if received.flags.contains(ReturnFlags::TRUNC) {
        return Err(invalid(format!("a message exceeds {MAX_PACKET} bytes")));
    }
    if fds.len() > MAX_FDS {
        return Err(invalid("too many file descriptors were sent".into()));
    }
    let message = postcard::from_bytes(&packet[..received.bytes]);
    let message = message.map_err(|error| invalid(format!("malformed message: {error}")))?;
    Ok((message, !received.flags.contains(ReturnFlags::CTRUNC)))
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use super::*;
    use crate::SharedMemory;
    use crate::descriptor::LaneSetId;
    use crate::message::ToAgent;

    fn pair() -> (OwnedFd, OwnedFd) {
        net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None).unwrap()
    }

    #[test]
    fn a_message_brings_its_memory_along() {
        let (member, agent) = pair();
        let (memory, fd) = SharedMemory::create("test", 4096).unwrap();
        memory.write(0, b"slot");
        send(member.as_fd(), &ToAgent::Region { lane_set: LaneSetId(4) }, &[fd.as_fd()]).unwrap();

        let (message, fds) = receive::<ToAgent>(agent.as_fd()).unwrap();
        assert_eq!(message, ToAgent::Region { lane_set: LaneSetId(4) });
        assert_eq!(SharedMemory::adopt(fds[0].as_fd(), 4096).unwrap().view(0..4), b"slot");
    }

    #[test]
    fn last_words_are_read_though_the_speaker_left_messages_unread() {
        let (member, agent) = pair();
        send(member.as_fd(), &"unread", &[]).unwrap();
        send(agent.as_fd(), &"refused", &[]).unwrap();
        drop(agent);
        assert_eq!(receive::<String>(member.as_fd()).unwrap().0, "refused");
        assert_eq!(receive::<String>(member.as_fd()).unwrap_err().kind(), io::ErrorKind::UnexpectedEof);
    }

    #[test]
    fn garbage_is_invalid_data() {
        let (member, agent) = pair();
        for garbage in [&[0xff; 16][..], &[0; MAX_PACKET + 1]] {
            net::send(&member, garbage, SendFlags::empty()).unwrap();
            assert_eq!(receive::<ToAgent>(agent.as_fd()).unwrap_err().kind(), io::ErrorKind::InvalidData);
        }
    }
}
