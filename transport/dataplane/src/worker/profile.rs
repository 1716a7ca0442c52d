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

/// A link and a slot.
type Place = (LaneSetId, u32);

#[derive(Default)]
pub(super) struct Profile {
    pub stages: CallStages,
    /// When each turn was taken that the provider has yet to start, and its place if it is a request.
    taken: Vec<(Instant, Option<Place>)>,
    sent: HashMap<Place, Instant>,
    delivered: HashMap<Place, Instant>,
}

impl Profile {
    /// A member names the places, and it is not trusted.
    const MOST_PLACES: usize = 1 << 16;

    /// `waited` is by the member's own stamp.
    pub fn on_taken(&mut self, descriptor: &Descriptor, waited: Option<Duration>) {
        let &Descriptor::Turn { lane_set, slot, turn: turn @ (Turn::Request { .. } | Turn::Response { .. }), .. } =
            descriptor
        else {
            return;
        };
        let (now, place, is_request) = (Instant::now(), (lane_set, slot.0), matches!(turn, Turn::Request { .. }));
        waited.into_iter().for_each(|waited| self.stages[CallStage::Ring as usize].record(waited));
        self.taken.push((now, is_request.then_some(place)));
        if !is_request && let Some(delivered) = self.delivered.remove(&place) {
            self.stages[CallStage::Handler as usize]
                .record((now - delivered).saturating_sub(waited.unwrap_or_default()));
        }
    }

    pub fn on_started(&mut self) {
        let now = Instant::now();
        for (taken, request) in self.taken.drain(..) {
            self.stages[CallStage::Post as usize].record(now - taken);
            self.sent.extend(request.filter(|_| self.sent.len() < Self::MOST_PLACES).map(|place| (place, now)));
        }
    }

    pub fn on_delivered(&mut self, descriptor: &Descriptor) {
        match *descriptor {
            Descriptor::Turn { lane_set, slot, turn: Turn::Request { .. }, .. } => {
                self.delivered.insert((lane_set, slot.0), Instant::now());
            }
            Descriptor::Turn { lane_set, slot, turn: Turn::Response { .. }, .. } => {
                let sent = self.sent.remove(&(lane_set, slot.0));
                sent.into_iter().for_each(|sent| self.stages[CallStage::Wire as usize].record(sent.elapsed()));
            }
            _ => {}
        }
    }
}
