//! The calls between this member and one incarnation of a peer, in both directions.
//!
//! A call id belongs to the pair of incarnations, so this state outlives lanes, epochs and agents. Only the slots
//! come and go.

#[cfg(test)]
mod tests;

use std::sync::Arc;

use laneway_ipc::Region;
use laneway_ipc::descriptor::{Descriptor, LaneSetId, Turn};
use laneway_ipc::message::{Identity, Incarnation};

use super::callee::Callee;
use super::caller::Caller;
use super::slots::{Effects, Slots};
use crate::memory::Deferred;
use crate::{CallId, Micros};

#[derive(Debug)]
pub(super) struct RpcChannel {
    pub peer: Incarnation,
    pub slots: Option<Slots>,
    pub caller: Caller,
    pub callee: Callee,
}

impl RpcChannel {
    pub fn new(peer: &Identity) -> Self {
        Self { peer: peer.incarnation, slots: None, caller: Caller::new(peer.to_string()), callee: Callee::default() }
    }

    pub fn lane_set(&self) -> Option<LaneSetId> {
        self.slots.as_ref().map(|slots| slots.lane_set)
    }

    pub fn is_up(&self) -> bool {
        self.slots.as_ref().is_some_and(Slots::is_up)
    }

    /// Moves to a new region. Nothing moves in it before the next Up.
    pub fn attach(&mut self, lane_set: LaneSetId, region: Arc<Deferred<Region>>, effects: &mut Effects) {
        self.detach(effects);
        self.caller.attach(region.geometry.slots);
        self.callee.attach(region.geometry.slots);
        self.slots = Some(Slots::new(lane_set, self.peer, region));
    }

    /// Lets go of the region, and keeps every call.
    pub fn detach(&mut self, effects: &mut Effects) {
        if self.slots.take().is_some() {
            self.caller.detach();
            self.callee.detach(effects);
        }
    }

    /// For a member that is about to leave.
    pub fn send_late_answers(&mut self, now: Micros, effects: &mut Effects) {
        let Some(slots) = self.slots.as_ref().filter(|slots| slots.is_up()) else { return };
        let room = slots.region.geometry.outgoing.request as usize;
        for answer in self.callee.take_late_answers(self.caller.free_slots(), room) {
            self.caller.send_late_answer(slots, answer, now, effects);
        }
    }

    /// Takes a descriptor of this channel's lane set.
    pub fn on_descriptor(&mut self, descriptor: Descriptor, now: Micros, effects: &mut Effects) {
        let Some(slots) = &mut self.slots else { return };
        match descriptor {
            Descriptor::Up { up_seq, .. } => {
                slots.up_seq = Some(up_seq);
                self.callee.on_up();
                self.caller.resume(slots, now, effects);
            }
            Descriptor::Down { .. } => slots.up_seq = None,
            Descriptor::Turn { up_seq, slot, turn, .. } if slots.up_seq == Some(up_seq) => match turn {
                Turn::Request { len } => self.callee.on_request(slots, slot, len, now, effects),
                Turn::Resume { call } => self.callee.on_resume(slots, slot, CallId(call), effects),
                Turn::Cancel { call } => self.callee.on_cancel(slots, CallId(call), effects),
                Turn::Response { len } => self.caller.on_response(slots, slot, len, now, effects),
            },
            _ => {}
        }
    }
}
