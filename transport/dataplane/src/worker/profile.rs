//! Where the time of one member's calls goes. An agent keeps this only if it is asked to.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use laneway_engine::Histogram;
use laneway_ipc::descriptor::{Descriptor, LaneSetId, Turn};

#[derive(Clone, Copy, Debug)]
pub enum CallStage {
    /// From the library's push of a request or response until the worker takes it.
    Ring,
    /// From then until the provider has started it.
    Post,
    /// From the start of a request until its response arrives, so the peer's handler is within it.
    Wire,
    /// From the delivery of a request to the member until the library pushes its response.
    Handler,
}

impl CallStage {
    pub const ALL: [(Self, &'static str); 4] =
        [(Self::Ring, "ring"), (Self::Post, "post"), (Self::Wire, "wire"), (Self::Handler, "handler")];
}

/// By [`CallStage`].
pub type CallStages = [Histogram; 4];

/// A lane set, and one of its slots.
type SlotId = (LaneSetId, u32);

#[derive(Default)]
pub(super) struct Profile {
    pub stages: CallStages,
    /// When each turn was taken that the provider has yet to start, with its slot if it is a request.
    taken: Vec<(Instant, Option<SlotId>)>,
    sent: HashMap<SlotId, Instant>,
    delivered: HashMap<SlotId, Instant>,
}

impl Profile {
    /// The member names the slots, and it is not trusted.
    const MAX_SLOTS: usize = 1 << 16;

    /// `waited` is how long the descriptor lay in the ring, by the member's own stamp.
    pub fn on_taken(&mut self, descriptor: &Descriptor, waited: Option<Duration>) {
        let &Descriptor::Turn { lane_set, slot, turn: turn @ (Turn::Request { .. } | Turn::Response { .. }), .. } =
            descriptor
        else {
            return;
        };
        let now = Instant::now();
        let slot = (lane_set, slot.0);
        let is_request = matches!(turn, Turn::Request { .. });
        if let Some(waited) = waited {
            self.stages[CallStage::Ring as usize].record(waited);
        }
        self.taken.push((now, is_request.then_some(slot)));
        if !is_request && let Some(delivered) = self.delivered.remove(&slot) {
            let handling = (now - delivered).saturating_sub(waited.unwrap_or_default());
            self.stages[CallStage::Handler as usize].record(handling);
        }
    }

    pub fn on_started(&mut self) {
        let now = Instant::now();
        for (taken, request) in self.taken.drain(..) {
            self.stages[CallStage::Post as usize].record(now - taken);
            if let Some(slot) = request
                && self.sent.len() < Self::MAX_SLOTS
            {
                self.sent.insert(slot, now);
            }
        }
    }

    pub fn on_delivered(&mut self, descriptor: &Descriptor) {
        match *descriptor {
            Descriptor::Turn { lane_set, slot, turn: Turn::Request { .. }, .. } => {
                self.delivered.insert((lane_set, slot.0), Instant::now());
            }
            Descriptor::Turn { lane_set, slot, turn: Turn::Response { .. }, .. } => {
                if let Some(sent) = self.sent.remove(&(lane_set, slot.0)) {
                    self.stages[CallStage::Wire as usize].record(sent.elapsed());
                }
            }
            _ => {}
        }
    }
}
