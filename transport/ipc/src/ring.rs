//! Two single-producer, single-consumer rings of 64-byte entries, in memory that
//! a member shares with its agent.
//!
//! An entry begins with its own sequence number, so handing one over moves one
//! cache line. Each side keeps its positions in private memory and copies an
//! entry out before it decodes it: whatever the other side writes, the worst
//! outcome is [`Corrupt`].
//!
//! A side that is about to sleep raises a flag and looks once more. The other
//! looks at the flag after it has pushed, and rings the [`Doorbell`] if it is up.

mod memory;
#[cfg(test)]
mod model;
mod pair;

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

pub use self::pair::{Corrupt, Next, Rings};

/// Wakes the other side. It is a socket, not an eventfd, because the other side
/// cannot make a send with `MSG_DONTWAIT` block.
#[derive(Debug)]
pub struct Doorbell(OwnedFd);

impl Doorbell {
    /// One end, and the other as a descriptor to pass on.
    pub fn pair() -> io::Result<(Self, OwnedFd)> {
        let (mine, theirs) = net::socketpair(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
        Ok((Self(mine), theirs))
    }

    /// A full socket has woken its reader already, and a closed one has no reader.
    pub fn ring(&self) {
        let _ = net::send(&self.0, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
    }

    /// Takes the rings heard so far. False once the other end has closed.
    pub fn drain(&self) -> bool {
        match net::recv(&self.0, &mut [0; 256], RecvFlags::DONTWAIT) {
            Ok((heard, _)) => heard > 0,
            Err(error) => error == rustix::io::Errno::AGAIN || error == rustix::io::Errno::INTR,
        }
    }
}

impl From<OwnedFd> for Doorbell {
    fn from(fd: OwnedFd) -> Self {
        Self(fd)
    }
}

impl AsFd for Doorbell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::Ordering::Relaxed;

    use rustix::event::{PollFd, PollFlags, poll};

    use super::memory::RingMemory;
    use super::*;
    use crate::descriptor::{Descriptor, LaneSetId, Turn, UpSeq};
    use crate::{SharedMemory, SlotIndex};

    const ENTRIES: usize = SharedMemory::ENTRIES;

    fn pair() -> (Rings, Rings) {
        let (member, fd) = Rings::create().unwrap();
        (member, Rings::adopt(fd.as_fd()).unwrap())
    }

    fn numbered(call: u64) -> Descriptor {
        Descriptor::Turn { lane_set: LaneSetId(7), up_seq: UpSeq(2), slot: SlotIndex(3), turn: Turn::Resume { call } }
    }

    #[test]
    fn a_sleeping_consumer_gets_every_entry_in_order() {
        const COUNT: u64 = 200_000;
        let (mut member, mut agent) = pair();
        let (doorbell, other) = Doorbell::pair().unwrap();
        let consumer = std::thread::spawn(move || {
            let doorbell = Doorbell::from(other);
            for call in 0..COUNT {
                while agent.arm() {
                    poll(&mut [PollFd::new(&doorbell, PollFlags::IN)], None).unwrap();
                    doorbell.drain();
                }
                assert_eq!(agent.pop(), Ok(Some(numbered(call))));
            }
        });
        let mut calls = 0..COUNT;
        while !calls.is_empty() || member.is_backed_up() {
            calls.by_ref().take(3).for_each(|call| member.push(numbered(call)));
            if member.flush().unwrap() {
                doorbell.ring();
            }
        }
        consumer.join().unwrap();
    }

    #[test]
    fn only_an_armed_consumer_is_woken_and_only_once() {
        let (mut member, mut agent) = pair();
        member.push(numbered(0));
        assert_eq!(member.flush(), Ok(false));
        assert!(!agent.arm());
        agent.pop().unwrap();
        assert!(agent.arm());
        for wanted in [true, false] {
            member.push(numbered(1));
            assert_eq!(member.flush(), Ok(wanted));
        }
    }

    #[test]
    fn a_purge_takes_only_what_waits_for_room_and_keeps_the_order_of_the_rest() {
        let (mut member, mut agent) = pair();
        let entries = ENTRIES as u64;
        (0..entries + 3).for_each(|call| agent.push(numbered(call)));
        agent.purge(|descriptor| [numbered(0), numbered(entries + 1)].contains(descriptor));
        let next = || agent.flush().and_then(|_| member.pop()).unwrap();
        assert!(std::iter::from_fn(next).eq((0..=entries).chain([entries + 2]).map(numbered)));
    }

    #[test]
    fn scribbling_is_a_typed_error() {
        let (member, mut agent) = pair();
        (0..8).for_each(|word| member.word(pair::FIRST_ENTRY + word).store(1, Relaxed));
        assert_eq!(agent.pop(), Err(Corrupt::Entry));

        (0..=ENTRIES as u64).for_each(|call| agent.push(numbered(call)));
        member.word(<Rings>::RING_WORDS).store(u64::MAX, Relaxed);
        assert_eq!(agent.flush(), Err(Corrupt::Position));
    }
}
