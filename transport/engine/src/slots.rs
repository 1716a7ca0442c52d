//! Whose turn it is on each slot of a lane set, since it last came Up.
//!
//! Both agents keep this table, so a member that breaks the order is stopped by
//! its own agent and never reaches its peer.

use laneway_ipc::SlotIndex;
use laneway_ipc::descriptor::Turn;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum SlotState {
    Idle,
    Called,
    Cancelled,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    Pass,
    /// A cancel that crossed its response, or repeats another.
    Drop,
    OutOfOrder,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Sender {
    Member,
    Peer,
}

/// How a member's turn has broken the rules.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub(crate) enum Breach {
    #[error("it took a turn on slot {slot} that was not its own")]
    OutOfTurn { slot: u32 },
    #[error("it sent {len} bytes, more than slot {slot} holds")]
    TooLong { slot: u32, len: u32 },
}

#[derive(Debug)]
pub(crate) struct SlotTable {
    outgoing: Vec<SlotState>,
    incoming: Vec<SlotState>,
}

impl SlotTable {
    pub fn new(slots: u32) -> Self {
        Self { outgoing: vec![SlotState::Idle; slots as usize], incoming: vec![SlotState::Idle; slots as usize] }
    }

    pub fn reset(&mut self) {
        self.outgoing.fill(SlotState::Idle);
        self.incoming.fill(SlotState::Idle);
    }

    #[inline]
    pub fn take(&mut self, sender: Sender, slot: SlotIndex, turn: Turn) -> Verdict {
        let is_response = matches!(turn, Turn::Response { .. });
        let slots = if (sender == Sender::Member) == is_response { &mut self.incoming } else { &mut self.outgoing };
        let Some(slot) = slots.get_mut(slot.index()) else { return Verdict::OutOfOrder };
        *slot = match (*slot, turn) {
            (SlotState::Idle, Turn::Request { .. } | Turn::Resume { .. }) => SlotState::Called,
            (SlotState::Called, Turn::Cancel { .. }) => SlotState::Cancelled,
            (SlotState::Called | SlotState::Cancelled, Turn::Response { .. }) => SlotState::Idle,
            (_, Turn::Cancel { .. }) => return Verdict::Drop,
            _ => return Verdict::OutOfOrder,
        };
        Verdict::Pass
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slot_takes_one_request_and_one_cancel_until_it_is_answered() {
        let request = Turn::Request { len: 64 };
        let response = Turn::Response { len: 64 };
        let cancel = Turn::Cancel { call: 1 };
        let mut table = SlotTable::new(1);
        for (sender, turn, verdict) in [
            (Sender::Peer, response, Verdict::OutOfOrder),
            (Sender::Member, request, Verdict::Pass),
            (Sender::Member, request, Verdict::OutOfOrder),
            (Sender::Member, response, Verdict::OutOfOrder),
            (Sender::Member, cancel, Verdict::Pass),
            (Sender::Member, cancel, Verdict::Drop),
            (Sender::Peer, response, Verdict::Pass),
            (Sender::Member, cancel, Verdict::Drop),
            (Sender::Member, request, Verdict::Pass),
        ] {
            assert_eq!(table.take(sender, SlotIndex(0), turn), verdict, "{sender:?} {turn:?}");
        }
        assert_eq!(table.take(Sender::Member, SlotIndex(1), request), Verdict::OutOfOrder);
    }
}
