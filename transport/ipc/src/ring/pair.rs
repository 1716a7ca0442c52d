//! The protocol of the two rings.

use std::borrow::Borrow;
use std::collections::VecDeque;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

use super::memory::{RingMemory, Word};
use crate::descriptor::Descriptor;
use crate::{SharedMemory, encoding};

const ENTRY_WORDS: usize = 8;
// Two cache lines apart, because processors fetch lines in pairs.
const CONSUMED: usize = 0;
const ASLEEP: usize = 16;
/// The consumer wants the last word of each turn to hold the time of its push.
const STAMPS: usize = 17;
/// The consumer is busy for long, and wants the producer to sleep where it would spin.
const REST: usize = 18;
pub(super) const FIRST_ENTRY: usize = 4 * ENTRY_WORDS;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Corrupt {
    #[error("the ring holds an entry that is not a descriptor")]
    Entry,
    #[error("the ring claims that more was consumed than produced")]
    Position,
}

/// What [`Rings::pop_turn`] has found.
pub enum Next {
    Nothing,
    Turn(Descriptor),
    /// It is still in the ring.
    Other,
}

/// One side's use of the pair: it produces into one ring and consumes the other.
#[derive(Debug)]
pub struct Rings<M = SharedMemory> {
    memory: M,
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

#[cold]
fn monotonic_nanos() -> u64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec.cast_unsigned() * 1_000_000_000 + time.tv_nsec.cast_unsigned()
}

impl Rings {
    const SIZE: usize = (2 * Self::RING_WORDS * size_of::<u64>()).next_multiple_of(4096);

    /// The member's side, and the memfd to send to the agent.
    pub fn create() -> io::Result<(Self, OwnedFd)> {
        let (memory, fd) = SharedMemory::create("laneway-rings", Self::SIZE)?;
        memory.withhold_from_forks()?;
        Ok((Self::new(memory, true), fd))
    }

    /// The agent's side.
    pub fn adopt(fd: BorrowedFd<'_>) -> io::Result<Self> {
        Ok(Self::new(SharedMemory::adopt(fd, Self::SIZE)?, false))
    }
}

impl<M: RingMemory> Rings<M> {
    pub(super) const RING_WORDS: usize = FIRST_ENTRY + M::ENTRIES * ENTRY_WORDS;

    pub(super) fn new(memory: M, is_member: bool) -> Self {
        let (outgoing, incoming) = if is_member { (0, Self::RING_WORDS) } else { (Self::RING_WORDS, 0) };
        Self {
            memory,
            outgoing,
            incoming,
            produced: 0,
            limit: M::ENTRIES as u64,
            announced: 0,
            consumed: 0,
            backlog: VecDeque::new(),
            stamping: false,
            stamp: 0,
        }
    }

    #[inline]
    pub(super) fn word(&self, index: usize) -> &M::Word {
        &self.memory.words()[index]
    }

    #[expect(clippy::cast_possible_truncation, reason = "only the low bits are wanted")]
    #[inline]
    fn entry(&self, ring: usize, position: u64) -> &[M::Word; ENTRY_WORDS] {
        &self.memory.words().as_chunks().0
            [ring / ENTRY_WORDS + FIRST_ENTRY / ENTRY_WORDS + position as usize % M::ENTRIES]
    }

    /// Queues a descriptor. Follow a batch of these with [`Self::flush`].
    #[inline(always)]
    pub fn push(&mut self, descriptor: impl Borrow<Descriptor>) {
        if self.backlog.is_empty() && self.produced < self.limit {
            self.write_entry(descriptor.borrow());
        } else {
            std::hint::cold_path();
            self.backlog.push_back(*descriptor.borrow());
        }
    }

    #[inline(always)]
    fn write_entry(&mut self, descriptor: &Descriptor) {
        let entry = self.entry(self.outgoing, self.produced);
        if let Some(words) = encoding::encode_turn(descriptor) {
            entry[1..].iter().zip(words).for_each(|(word, value)| word.store(value, Relaxed));
            entry[ENTRY_WORDS - 1].store(if self.stamping { monotonic_nanos() } else { 0 }, Relaxed);
        } else {
            entry[1..].iter().zip(encoding::encode(descriptor)).for_each(|(word, value)| word.store(value, Relaxed));
        }
        let produced = self.produced.wrapping_add(1);
        entry[0].store(produced, Release);
        self.produced = produced;
    }

    /// Moves the backlog along, and tells whether the other side must be woken.
    #[inline]
    pub fn flush(&mut self) -> Result<bool, Corrupt> {
        if !self.backlog.is_empty() {
            self.write_backlog()?;
        }
        if std::mem::replace(&mut self.announced, self.produced) == self.produced {
            return Ok(false);
        }
        // Pairs with the fence in `arm`: either we see the flag, or they see the entry.
        M::fence(SeqCst);
        self.stamping = self.word(self.outgoing + STAMPS).load(Relaxed) != 0;
        let asleep = self.word(self.outgoing + ASLEEP);
        Ok(asleep.load(Relaxed) != 0 && asleep.swap(0, Relaxed) != 0)
    }

    #[cold]
    fn write_backlog(&mut self) -> Result<(), Corrupt> {
        let consumed = self.word(self.outgoing + CONSUMED).load(Acquire);
        if consumed > self.produced {
            return Err(Corrupt::Position);
        }
        self.limit = consumed + M::ENTRIES as u64;
        while self.produced < self.limit
            && let Some(descriptor) = self.backlog.pop_front()
        {
            self.write_entry(&descriptor);
        }
        Ok(())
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
        self.entry(self.incoming, self.consumed)[0].load(Acquire) != self.consumed.wrapping_add(1)
    }

    pub fn pop(&mut self) -> Result<Option<Descriptor>, Corrupt> {
        if self.is_empty() {
            return Ok(None);
        }
        let entry = self.entry(self.incoming, self.consumed);
        let words: [u64; ENTRY_WORDS - 1] = std::array::from_fn(|index| entry[1 + index].load(Relaxed));
        self.stamp = words[ENTRY_WORDS - 2];
        self.consume();
        encoding::decode(words).map(Some).ok_or(Corrupt::Entry)
    }

    /// Pops the next entry if it is a turn, which is quicker than [`Self::pop`]. It leaves [`Self::waited`] as it is.
    #[inline(always)]
    pub fn pop_turn(&mut self) -> Next {
        let entry = self.entry(self.incoming, self.consumed);
        if entry[0].load(Acquire) != self.consumed.wrapping_add(1) {
            return Next::Nothing;
        }
        let words = [entry[1].load(Relaxed), entry[2].load(Relaxed), entry[3].load(Relaxed)];
        let Some(turn) = encoding::decode_turn(words) else { return Next::Other };
        self.consume();
        Next::Turn(turn)
    }

    #[inline]
    fn consume(&mut self) {
        self.consumed = self.consumed.wrapping_add(1);
        if self.consumed.is_multiple_of(M::PUBLISH_EVERY) {
            self.word(self.incoming + CONSUMED).store(self.consumed, Release);
        }
    }

    /// Has the other side stamp its turns, from its second push on.
    pub fn ask_for_stamps(&self) {
        self.word(self.incoming + STAMPS).store(1, Relaxed);
    }

    pub fn ask_to_rest(&self) {
        self.word(self.incoming + REST).store(1, Relaxed);
    }

    /// Whether the other side has asked since this was last called.
    #[inline]
    pub fn is_asked_to_rest(&self) -> bool {
        let rest = self.word(self.outgoing + REST);
        rest.load(Relaxed) != 0 && rest.swap(0, Relaxed) != 0
    }

    /// How long the turn that was just popped lay in the ring, if the other side says.
    pub fn waited(&self) -> Option<Duration> {
        monotonic_nanos().checked_sub(self.stamp).filter(|_| self.stamp != 0).map(Duration::from_nanos)
    }

    /// Asks to be woken by the next entry. False if one is there already.
    pub fn arm(&self) -> bool {
        self.word(self.incoming + ASLEEP).store(1, Relaxed);
        M::fence(SeqCst);
        self.is_empty()
    }

    /// Withdraws that wish, which spares the other side a system call.
    pub fn disarm(&self) {
        self.word(self.incoming + ASLEEP).store(0, Relaxed);
    }
}
