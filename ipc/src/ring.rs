//! Two single-producer, single-consumer rings of 64-byte entries, in memory that
//! a member shares with its agent.
//!
//! An entry begins with its own sequence number, so handing one over moves one
//! cache line. Each side keeps its positions in private memory and copies an
//! entry out before it decodes it: whatever the other side writes, the worst
//! outcome is [`Corrupt`].
//!
//! A side that is about to sleep raises a flag and looks once more. The other
//! looks at the flag after it has pushed, and rings the [`Bell`] if it is up.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, fence};
use std::time::Duration;

use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};
use rustix::time::{ClockId, clock_gettime};

use crate::SharedMemory;
use crate::descriptor::Descriptor;

const ENTRIES: usize = 1024;
const ENTRY_WORDS: usize = 8;
// Two cache lines apart, because processors fetch lines in pairs.
const CONSUMED: usize = 0;
const ASLEEP: usize = 16;
/// The consumer wants the last word of each turn to hold the time of its push.
const STAMPS: usize = 17;
const FIRST_ENTRY: usize = 32;
const RING_WORDS: usize = FIRST_ENTRY + ENTRIES * ENTRY_WORDS;
const SIZE: usize = (2 * RING_WORDS * size_of::<u64>()).next_multiple_of(4096);
/// The consumer publishes its position this rarely, to leave that line alone.
const PUBLISH_EVERY: u64 = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Corrupt {
    #[error("the ring holds an entry that is not a descriptor")]
    Entry,
    #[error("the ring claims that more was consumed than produced")]
    Position,
}

/// One side's use of the pair: it produces into one ring and consumes the other.
#[derive(Debug)]
pub struct Rings {
    memory: SharedMemory,
    /// The first word of each ring.
    outgoing: usize,
    incoming: usize,
    produced: u64,
    /// `produced` may reach this without a look at the consumer's position.
    limit: u64,
    /// What `produced` was at the last look at the other side's flag.
    announced: u64,
    consumed: u64,
    /// What waits for room. The order of turns bounds it.
    backlog: VecDeque<Descriptor>,
    stamping: bool,
    /// The last word of the last entry consumed.
    stamp: u64,
}

fn monotonic_nanos() -> u64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec.cast_unsigned() * 1_000_000_000 + time.tv_nsec.cast_unsigned()
}

impl Rings {
    /// The member's side, and the memfd to send to the agent.
    pub fn create() -> io::Result<(Self, OwnedFd)> {
        let (memory, fd) = SharedMemory::create("laneway-rings", SIZE)?;
        memory.withhold_from_forks()?;
        Ok((Self::new(memory, 0, RING_WORDS), fd))
    }

    /// The agent's side.
    pub fn adopt(fd: BorrowedFd<'_>) -> io::Result<Self> {
        Ok(Self::new(SharedMemory::adopt(fd, SIZE)?, RING_WORDS, 0))
    }

    fn new(memory: SharedMemory, outgoing: usize, incoming: usize) -> Self {
        let (limit, backlog) = (ENTRIES as u64, VecDeque::new());
        Self {
            memory,
            outgoing,
            incoming,
            produced: 0,
            limit,
            announced: 0,
            consumed: 0,
            backlog,
            stamping: false,
            stamp: 0,
        }
    }

    #[inline]
    fn word(&self, index: usize) -> &AtomicU64 {
        &self.memory.words()[index]
    }

    #[expect(clippy::cast_possible_truncation, reason = "only the low bits are wanted")]
    #[inline]
    fn entry(&self, ring: usize, position: u64) -> &[AtomicU64] {
        &self.memory.words()[ring + FIRST_ENTRY + position as usize % ENTRIES * ENTRY_WORDS..][..ENTRY_WORDS]
    }

    /// Queues a descriptor. Follow a batch of these with [`Self::flush`].
    #[inline]
    pub fn push(&mut self, descriptor: Descriptor) {
        if self.backlog.is_empty() && self.produced < self.limit {
            self.place(descriptor);
        } else {
            self.backlog.push_back(descriptor);
        }
    }

    fn place(&mut self, descriptor: Descriptor) {
        let (entry, mut words) = (self.entry(self.outgoing, self.produced), descriptor.encode());
        if self.stamping && matches!(descriptor, Descriptor::Turn { .. }) {
            words[ENTRY_WORDS - 2] = monotonic_nanos();
        }
        for (word, value) in entry[1..].iter().zip(words) {
            word.store(value, Relaxed);
        }
        entry[0].store(self.produced + 1, Release);
        self.produced += 1;
    }

    /// Moves the backlog along, and tells whether the other side must be woken.
    pub fn flush(&mut self) -> Result<bool, Corrupt> {
        if !self.backlog.is_empty() {
            let consumed = self.word(self.outgoing + CONSUMED).load(Acquire);
            if consumed > self.produced {
                return Err(Corrupt::Position);
            }
            self.limit = consumed + ENTRIES as u64;
            while self.produced < self.limit
                && let Some(descriptor) = self.backlog.pop_front()
            {
                self.place(descriptor);
            }
        }
        if std::mem::replace(&mut self.announced, self.produced) == self.produced {
            return Ok(false);
        }
        // Pairs with the fence in `doze`: either we see the flag, or they see the entry.
        fence(SeqCst);
        self.stamping = self.word(self.outgoing + STAMPS).load(Relaxed) != 0;
        let asleep = self.word(self.outgoing + ASLEEP);
        Ok(asleep.load(Relaxed) != 0 && asleep.swap(0, Relaxed) != 0)
    }

    /// Whether [`Self::flush`] has to be called again soon. Nothing signals room.
    #[inline]
    pub fn is_backed_up(&self) -> bool {
        !self.backlog.is_empty()
    }

    #[inline]
    pub fn backlog(&self) -> usize {
        self.backlog.len()
    }

    /// Forgets those of the descriptors that wait for room which are `outdated`.
    pub fn purge(&mut self, outdated: impl Fn(&Descriptor) -> bool) {
        self.backlog.retain(|descriptor| !outdated(descriptor));
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.entry(self.incoming, self.consumed)[0].load(Acquire) != self.consumed + 1
    }

    pub fn pop(&mut self) -> Result<Option<Descriptor>, Corrupt> {
        if self.is_empty() {
            return Ok(None);
        }
        let entry = self.entry(self.incoming, self.consumed);
        let words: [u64; ENTRY_WORDS - 1] = std::array::from_fn(|index| entry[1 + index].load(Relaxed));
        (self.consumed, self.stamp) = (self.consumed + 1, words[ENTRY_WORDS - 2]);
        if self.consumed.is_multiple_of(PUBLISH_EVERY) {
            self.word(self.incoming + CONSUMED).store(self.consumed, Release);
        }
        Descriptor::decode(words).map(Some).ok_or(Corrupt::Entry)
    }

    /// Has the other side stamp its turns, from its second push on.
    pub fn ask_for_stamps(&self) {
        self.word(self.incoming + STAMPS).store(1, Relaxed);
    }

    /// How long the turn that was just popped lay in the ring, if the other side says.
    pub fn waited(&self) -> Option<Duration> {
        monotonic_nanos().checked_sub(self.stamp).filter(|_| self.stamp != 0).map(Duration::from_nanos)
    }

    /// Asks to be woken by the next entry. False if one is there already.
    pub fn doze(&self) -> bool {
        self.word(self.incoming + ASLEEP).store(1, Relaxed);
        fence(SeqCst);
        self.is_empty()
    }

    /// Withdraws that wish, which spares the other side a system call.
    pub fn rouse(&self) {
        self.word(self.incoming + ASLEEP).store(0, Relaxed);
    }
}

/// Wakes the other side. It is a socket, not an eventfd, because the other side
/// cannot make a send with `MSG_DONTWAIT` block.
#[derive(Debug)]
pub struct Bell(OwnedFd);

impl Bell {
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
    pub fn silence(&self) -> bool {
        match net::recv(&self.0, &mut [0; 256], RecvFlags::DONTWAIT) {
            Ok((heard, _)) => heard > 0,
            Err(error) => error == rustix::io::Errno::AGAIN || error == rustix::io::Errno::INTR,
        }
    }
}

impl From<OwnedFd> for Bell {
    fn from(fd: OwnedFd) -> Self {
        Self(fd)
    }
}

impl AsFd for Bell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use rustix::event::{PollFd, PollFlags, poll};

    use super::*;
    use crate::SlotIndex;
    use crate::descriptor::{LinkId, Span, Turn};

    fn pair() -> (Rings, Rings) {
        let (member, fd) = Rings::create().unwrap();
        (member, Rings::adopt(fd.as_fd()).unwrap())
    }

    fn numbered(call: u64) -> Descriptor {
        Descriptor::Turn { link: LinkId(7), span: Span(2), slot: SlotIndex(3), turn: Turn::Resume { call } }
    }

    #[test]
    fn a_sleeping_consumer_gets_every_entry_in_order() {
        const COUNT: u64 = 200_000;
        let (mut member, mut agent) = pair();
        let (bell, other) = Bell::pair().unwrap();
        let consumer = std::thread::spawn(move || {
            let bell = Bell::from(other);
            for call in 0..COUNT {
                while agent.doze() {
                    poll(&mut [PollFd::new(&bell, PollFlags::IN)], None).unwrap();
                    bell.silence();
                }
                assert_eq!(agent.pop(), Ok(Some(numbered(call))));
            }
        });
        let mut calls = 0..COUNT;
        while !calls.is_empty() || member.is_backed_up() {
            calls.by_ref().take(3).for_each(|call| member.push(numbered(call)));
            if member.flush().unwrap() {
                bell.ring();
            }
        }
        consumer.join().unwrap();
    }

    #[test]
    fn only_a_dozing_consumer_is_woken_and_only_once() {
        let (mut member, mut agent) = pair();
        member.push(numbered(0));
        assert_eq!(member.flush(), Ok(false));
        assert!(!agent.doze());
        agent.pop().unwrap();
        assert!(agent.doze());
        for wanted in [true, false] {
            member.push(numbered(1));
            assert_eq!(member.flush(), Ok(wanted));
        }
    }

    #[test]
    fn scribbling_is_a_typed_error() {
        let (member, mut agent) = pair();
        member.entry(member.outgoing, 0).iter().for_each(|word| word.store(1, Relaxed));
        assert_eq!(agent.pop(), Err(Corrupt::Entry));

        (0..=ENTRIES as u64).for_each(|call| agent.push(numbered(call)));
        member.word(member.incoming + CONSUMED).store(u64::MAX, Relaxed);
        assert_eq!(agent.flush(), Err(Corrupt::Position));
    }
}
