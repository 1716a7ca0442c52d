//! How many pieces that need a copy may be in progress, and whose turn it is.
//!
//! The pieces for one owner form a flow, or two if only some are staged. The flows share the budget for bounce buffers
//! evenly. Each may always have one small piece, so that a peer that has stopped holds up no other. Within a flow the
//! operations take turns.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use laneway_ipc::message::Incarnation;

use crate::seq_queue::{Seq, SeqQueue};
use crate::{Limits, OpId, PieceId};

/// The most that are open at one owner. Nor has any flow more than so many whole pieces in bounce buffers.
const MOST_PIECES: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct FlowKey {
    pub owner: Incarnation,
    pub staged: bool,
}

#[derive(Default)]
struct Flow {
    /// Those that have more to cut.
    ops: SeqQueue<OpId>,
    pieces: usize,
    bounce_bytes: usize,
    /// The pieces that are ready for their `Stage`.
    waiting: VecDeque<PieceId>,
    /// Between sending a `Stage` and sending the release, or its answer if that matters.
    open: usize,
    /// In eighths of a piece, how far the owner's `Busy` answers have lowered the most that may be open. Each piece
    /// that is closed takes one away.
    backoff: usize,
}

#[derive(Default)]
pub(super) struct Flows {
    flows: BTreeMap<FlowKey, Flow>,
    bounce_bytes: usize,
    /// Those that may be able to go on.
    changed: BTreeSet<FlowKey>,
}

impl Flows {
    pub fn bounce_bytes(&self) -> usize {
        self.bounce_bytes
    }

    fn change(&mut self, key: FlowKey) -> &mut Flow {
        self.changed.insert(key);
        self.flows.entry(key).or_default()
    }

    /// For when something outside has changed for an owner.
    pub fn wake(&mut self, owner: Incarnation) {
        let key = FlowKey { owner, staged: true };
        if self.flows.contains_key(&key) {
            self.changed.insert(key);
        }
    }

    #[inline]
    pub fn has_changed(&self) -> bool {
        !self.changed.is_empty()
    }

    #[inline]
    pub fn pop_changed(&mut self) -> Option<FlowKey> {
        self.changed.pop_first()
    }

    pub fn remove_if_idle(&mut self, key: FlowKey) {
        if self.flows.get(&key).is_some_and(|flow| flow.ops.is_empty() && flow.pieces == 0 && flow.open == 0) {
            self.flows.remove(&key);
        }
    }

    pub fn join(&mut self, key: FlowKey, op: OpId) -> Seq {
        self.change(key).ops.push(op)
    }

    pub fn leave(&mut self, key: FlowKey, place: Seq) {
        self.change(key).ops.remove(place);
    }

    /// The operation that may cut a piece now, which leaves the flow, and the most bytes of that piece.
    pub fn next_turn(&mut self, key: FlowKey, limits: Limits) -> Option<(OpId, usize)> {
        let budget = limits.bounce_budget();
        let share = (budget / self.flows.len().max(1)).min(MOST_PIECES * limits.piece);
        let flow = self.flows.get_mut(&key)?;
        let has_room =
            flow.bounce_bytes < share && self.bounce_bytes < budget && !(key.staged && flow.pieces >= MOST_PIECES);
        let size = match has_room {
            true => share.clamp(limits.piece / 8, limits.piece),
            false if flow.pieces == 0 => limits.piece / 8,
            false => return None,
        };
        Some((flow.ops.pop()?, size))
    }

    pub fn add_piece(&mut self, key: FlowKey, bounce_bytes: usize) {
        self.bounce_bytes += bounce_bytes;
        let flow = self.change(key);
        flow.pieces += 1;
        flow.bounce_bytes += bounce_bytes;
    }

    pub fn remove_piece(&mut self, key: FlowKey, piece: PieceId, bounce_bytes: usize) {
        self.bounce_bytes -= bounce_bytes;
        let flow = self.change(key);
        flow.pieces -= 1;
        flow.bounce_bytes -= bounce_bytes;
        flow.waiting.retain(|&waiting| waiting != piece);
    }

    pub fn wait_to_open(&mut self, key: FlowKey, piece: PieceId) {
        self.change(key).waiting.push_back(piece);
    }

    /// The piece that may send its `Stage` now. [`Self::on_closed`] or [`Self::on_busy`] must follow.
    pub fn next_to_open(&mut self, key: FlowKey) -> Option<PieceId> {
        let flow = self.flows.get_mut(&key).filter(|flow| flow.open < MOST_PIECES - flow.backoff.div_ceil(8))?;
        let piece = flow.waiting.pop_front()?;
        flow.open += 1;
        Some(piece)
    }

    pub fn on_closed(&mut self, key: FlowKey) {
        let flow = self.change(key);
        flow.open -= 1;
        flow.backoff = flow.backoff.saturating_sub(1);
    }

    pub fn on_busy(&mut self, key: FlowKey) {
        let flow = self.change(key);
        flow.open -= 1;
        flow.backoff = 8 * (MOST_PIECES - flow.open.max(1));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(owner: u64, staged: bool) -> FlowKey {
        FlowKey { owner: Incarnation(owner), staged }
    }

    /// Cuts pieces for as long as that is allowed, and gives their bytes.
    fn fill(flows: &mut Flows, key: FlowKey) -> usize {
        let mut bytes = 0;
        flows.join(key, OpId::default());
        while let Some((op, size)) = flows.next_turn(key, Limits::default()) {
            flows.add_piece(key, size);
            flows.join(key, op);
            bytes += size;
        }
        bytes
    }

    #[test]
    fn peers_that_have_stopped_cannot_take_the_last_piece_from_another() {
        let mut flows = Flows::default();
        let bytes = [1, 2, 3].map(|owner| fill(&mut flows, key(owner, false)));
        assert_eq!(bytes, [16 << 20, 8 << 20, 256 << 10]);
    }

    #[test]
    fn after_a_busy_answer_no_more_is_opened_than_the_owner_has_granted() {
        let mut flows = Flows::default();
        let key = key(1, true);
        for _ in 0..20 {
            flows.wait_to_open(key, PieceId::default());
        }
        let opened = |flows: &mut Flows| std::iter::from_fn(|| flows.next_to_open(key)).count();
        assert_eq!(opened(&mut flows), MOST_PIECES);
        for _ in 0..MOST_PIECES - 2 {
            flows.on_busy(key);
        }
        assert_eq!(opened(&mut flows), 0);
        flows.on_closed(key);
        assert_eq!(opened(&mut flows), 1);
    }
}
