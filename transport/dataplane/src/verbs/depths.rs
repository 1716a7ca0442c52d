//! How deep a QP's queues are, and which sends ask for a completion.

use super::context::Limits;
use super::objects::Depths;

/// Messages that one slot can have in flight each way.
const TURNS_PER_SLOT: u32 = 3;
const ROOM_FOR_FRAMES: u32 = 32;
/// Receives are posted again once this many are used, so that many more are kept.
const RECEIVE_CHAIN: u16 = 16;
/// Enough to keep a link busy. The rest wait in software, where they pin nothing.
const MOST_SENDS: u32 = 128;

/// If the device's limits cut the receives short, a sender that finds none tries again.
pub(super) fn depths(slots: u32, limits: Limits) -> Depths {
    let wanted = slots.saturating_mul(TURNS_PER_SLOT).saturating_add(ROOM_FOR_FRAMES + u32::from(RECEIVE_CHAIN));
    let receives = wanted.min(limits.requests_per_queue).min(limits.completions_per_queue / 2).max(2);
    let narrow = |depth: u32| depth.try_into().unwrap_or(u16::MAX);
    Depths { sends: narrow(receives.min(MOST_SENDS)), receives: narrow(receives) }
}

/// How many used receives make it worth posting them again.
pub(super) fn receive_chain(depths: Depths) -> u16 {
    (depths.receives / 4).clamp(1, RECEIVE_CHAIN)
}

/// A place in the send queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Ticket {
    /// Shared with no other request in flight, so it can pick a buffer.
    pub place: u16,
    /// How many places its completion frees; zero if it asks for none.
    pub frees: u16,
}

/// Counts the send queue's places. Only a completion frees any, so one request in
/// every quarter of the queue asks for one: a full queue always has some to come.
#[derive(Debug)]
pub(super) struct Places {
    places: u16,
    next: u16,
    in_flight: u16,
    unsignalled: u16,
}

impl Places {
    /// Leaves out one place, for the request that drains a failed QP.
    pub fn new(depths: Depths) -> Self {
        Self { places: depths.sends - 1, next: 0, in_flight: 0, unsignalled: 0 }
    }

    pub fn has_room(&self) -> bool {
        self.in_flight < self.places
    }

    /// There must be room. An `awaited` request always asks for a completion.
    pub fn take(&mut self, awaited: bool) -> Ticket {
        let place = self.next;
        self.next = if place + 1 == self.places { 0 } else { place + 1 };
        self.in_flight += 1;
        self.unsignalled += 1;
        let signalled = awaited || self.unsignalled >= self.places / 4;
        let frees = if signalled { std::mem::take(&mut self.unsignalled) } else { 0 };
        Ticket { place, frees }
    }

    pub fn free(&mut self, places: u16) {
        self.in_flight = self.in_flight.saturating_sub(places);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    #[test]
    fn a_full_queue_always_has_a_completion_to_come_and_no_place_is_used_twice() {
        for sends in 2..=128 {
            let mut places = Places::new(Depths { sends, receives: sends });
            let mut in_flight = VecDeque::<Ticket>::new();
            for round in 0..50 {
                while places.has_room() {
                    let ticket = places.take(round % 7 == 3);
                    assert!(in_flight.iter().all(|other| other.place != ticket.place));
                    in_flight.push_back(ticket);
                }
                assert_eq!(in_flight.len(), usize::from(sends - 1));
                let signalled = in_flight.iter().position(|ticket| ticket.frees > 0).expect("the queue is wedged");
                assert_eq!(usize::from(in_flight[signalled].frees), signalled + 1);
                places.free(in_flight[signalled].frees);
                in_flight.drain(..=signalled);
            }
        }
    }

    #[test]
    fn every_slot_has_its_receives_unless_the_device_is_too_small() {
        let limits = |requests_per_queue, completions_per_queue| Limits {
            requests_per_queue,
            completions_per_queue,
            ..Limits::default()
        };
        for slots in [1, 16, 4096] {
            let depths = depths(slots, limits(32_768, 1 << 22));
            assert!(u32::from(depths.receives - receive_chain(depths)) >= 3 * slots + ROOM_FOR_FRAMES);
        }
        assert_eq!(depths(4096, limits(1024, 1 << 22)), Depths { sends: 128, receives: 1024 });
        assert_eq!(depths(4096, limits(1024, 100)), Depths { sends: 50, receives: 50 });
    }
}
