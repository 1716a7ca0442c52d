//! How deep a QP's queues are, how much room its send queue (SQ) has, and which sends are signalled.

use laneway_engine::frame::MAX_FRAME;
use rustix::param::page_size;

use super::device_limits::DeviceLimits;
use super::queue_pair::Depths;

/// Messages that one slot can have in flight each way.
const TURNS_PER_SLOT: u32 = 3;
const ROOM_FOR_FRAMES: u32 = 32;
/// Receives are posted again once this many are used, so that many more are kept.
const RECEIVE_BATCH: u16 = 16;
/// Enough to keep a link busy. The rest wait in software, where they pin nothing.
const MAX_SENDS: u32 = 128;
const _: () = assert!(MAX_SENDS <= 1 << u8::BITS);

fn wanted_receives(slots: u32) -> u32 {
    slots.saturating_mul(TURNS_PER_SLOT).saturating_add(ROOM_FOR_FRAMES + u32::from(RECEIVE_BATCH))
}

/// The most memory that a lane pins for its frames, on any device.
pub fn frame_bytes(slots: u32) -> u64 {
    let receives = wanted_receives(slots);
    ((u64::from(receives) + u64::from(receives.min(MAX_SENDS))) * MAX_FRAME as u64).next_multiple_of(page_size() as u64)
}

/// If the device's limits cut the receives short, a sender that finds none tries again.
pub(super) fn depths(slots: u32, limits: DeviceLimits) -> Depths {
    let receives = wanted_receives(slots).min(limits.requests_per_queue).min(limits.completions_per_queue / 2).max(2);
    let narrow = |depth: u32| depth.try_into().unwrap_or(u16::MAX);
    Depths { sends: narrow(receives.min(MAX_SENDS)), receives: narrow(receives) }
}

/// How many used receives make it worth posting them again.
pub(super) fn receive_batch(depths: Depths) -> u16 {
    (depths.receives / 4).clamp(1, RECEIVE_BATCH)
}

/// An entry of the send queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct SqEntry {
    /// Shared with no other request in flight, so it can pick a buffer.
    pub index: u8,
    /// How many entries its completion frees; zero if it asks for none.
    pub frees: u16,
}

/// Counts the send queue's entries. Only a completion frees any, so one request in
/// every quarter of the queue asks for one: a full queue always has some to come.
#[derive(Debug)]
pub(super) struct SqCredits {
    capacity: u16,
    next: u16,
    in_flight: u16,
    unsignalled: u16,
}

impl SqCredits {
    /// Leaves out one entry, for the request that drains a failed QP.
    pub fn new(depths: Depths) -> Self {
        Self { capacity: depths.sends - 1, next: 0, in_flight: 0, unsignalled: 0 }
    }

    pub fn room(&self) -> usize {
        (self.capacity - self.in_flight).into()
    }

    /// There must be room. An `awaited` request always asks for a completion.
    pub fn take(&mut self, awaited: bool) -> SqEntry {
        let index = self.next;
        self.next = if index + 1 == self.capacity { 0 } else { index + 1 };
        self.in_flight += 1;
        self.unsignalled += 1;
        let signalled = awaited || self.unsignalled >= self.capacity / 4;
        let frees = if signalled { std::mem::take(&mut self.unsignalled) } else { 0 };
        SqEntry { index: index.to_le_bytes()[0], frees }
    }

    /// How many requests in flight are older than the one in this entry.
    pub fn older_than(&self, index: u8) -> u16 {
        (u16::from(index) + self.in_flight + self.capacity - self.next) % self.capacity
    }

    pub fn free(&mut self, entries: u16) {
        self.in_flight = self.in_flight.saturating_sub(entries);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    #[test]
    fn a_full_queue_always_has_a_completion_to_come_and_no_entry_is_used_twice() {
        for sends in 2..=128 {
            let mut credits = SqCredits::new(Depths { sends, receives: sends });
            let mut in_flight = VecDeque::<SqEntry>::new();
            for round in 0..50 {
                while credits.room() > 0 {
                    let entry = credits.take(round % 7 == 3);
                    assert!(in_flight.iter().all(|other| other.index != entry.index));
                    in_flight.push_back(entry);
                }
                assert_eq!(in_flight.len(), usize::from(sends - 1));
                assert!((0..).zip(&in_flight).all(|(older, entry)| credits.older_than(entry.index) == older));
                let signalled = in_flight.iter().position(|entry| entry.frees > 0).expect("the queue is wedged");
                assert_eq!(usize::from(in_flight[signalled].frees), signalled + 1);
                credits.free(in_flight[signalled].frees);
                in_flight.drain(..=signalled);
            }
        }
    }

    #[test]
    fn every_slot_has_its_receives_unless_the_device_is_too_small() {
        let limits = |requests_per_queue, completions_per_queue| DeviceLimits {
            requests_per_queue,
            completions_per_queue,
            ..DeviceLimits::default()
        };
        for slots in [1, 16, 4096] {
            let depths = depths(slots, limits(32_768, 1 << 22));
            assert!(u32::from(depths.receives - receive_batch(depths)) >= 3 * slots + ROOM_FOR_FRAMES);
        }
        assert_eq!(depths(4096, limits(1024, 1 << 22)), Depths { sends: 128, receives: 1024 });
        assert_eq!(depths(4096, limits(1024, 100)), Depths { sends: 50, receives: 50 });
    }
}
