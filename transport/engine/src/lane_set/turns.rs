//! Whose turn it is on each slot of a link, within one span.
//!
//! Both agents keep this ledger, so a member that breaks the order is stopped by
//! its own agent and never reaches its peer.

use laneway_ipc::SlotIndex;
use laneway_ipc::descriptor::Turn;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Slot {
    Idle,
    Called,
    Cancelled,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ruling {
    Pass,
    /// A cancel that crossed its response, or repeats another.
    Drop,
    OutOfOrder,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum By {
    Member,
    Peer,
}

#[derive(Debug)]
pub struct Turns {
    outgoing: Vec<Slot>,
    incoming: Vec<Slot>,
}

impl Turns {
    pub fn new(slots: u32) -> Self {
        Self { outgoing: vec![Slot::Idle; slots as usize], incoming: vec![Slot::Idle; slots as usize] }
    }

    pub fn reset(&mut self) {
        self.outgoing.fill(Slot::Idle);
        self.incoming.fill(Slot::Idle);
    }

    pub fn take(&mut self, by: By, slot: SlotIndex, turn: Turn) -> Ruling {
        let is_response = matches!(turn, Turn::Response { .. });
        let slots = if (by == By::Member) == is_response { &mut self.incoming } else { &mut self.outgoing };
        let Some(slot) = slots.get_mut(slot.index()) else { return Ruling::OutOfOrder };
        *slot = match (*slot, turn) {
            (Slot::Idle, Turn::Request { .. } | Turn::Resume { .. }) => Slot::Called,
            (Slot::Called, Turn::Cancel { .. }) => Slot::Cancelled,
            (Slot::Called | Slot::Cancelled, Turn::Response { .. }) => Slot::Idle,
            (_, Turn::Cancel { .. }) => return Ruling::Drop,
            _ => return Ruling::OutOfOrder,
        };
        Ruling::Pass
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slot_takes_one_request_and_one_cancel_until_it_is_answered() {
        let (request, response, cancel) =
            (Turn::Request { len: 64 }, Turn::Response { len: 64 }, Turn::Cancel { call: 1 });
        let mut turns = Turns::new(1);
        for (by, turn, ruling) in [
            (By::Peer, response, Ruling::OutOfOrder),
            (By::Member, request, Ruling::Pass),
            (By::Member, request, Ruling::OutOfOrder),
            (By::Member, response, Ruling::OutOfOrder),
            (By::Member, cancel, Ruling::Pass),
            (By::Member, cancel, Ruling::Drop),
            (By::Peer, response, Ruling::Pass),
            (By::Member, cancel, Ruling::Drop),
            (By::Member, request, Ruling::Pass),
        ] {
            assert_eq!(turns.take(by, SlotIndex(0), turn), ruling, "{by:?} {turn:?}");
        }
        assert_eq!(turns.take(By::Member, SlotIndex(1), request), Ruling::OutOfOrder);
    }
}
