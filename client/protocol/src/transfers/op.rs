//! What is left to do of one read or write of the program's.

use std::collections::{BTreeSet, VecDeque};

use super::flows::{FlowKey, Flows};
use super::spec::{Group, Notify, RangeSpec, Subject};
use crate::seq_queue::Seq;
use crate::{OpId, PieceId};

/// The groups that wait for their turn in one flow.
#[derive(Default)]
pub(super) struct Queue {
    pub groups: VecDeque<Group>,
    /// The operation's place in that flow.
    pub place: Option<Seq>,
}

pub(super) struct TransferOp {
    pub subject: Subject,
    /// Those that are not staged, and those that are.
    pub queues: [Queue; 2],
    /// They start once the handle has been checked.
    pub after_probe: Vec<Group>,
    /// Those that it cannot end before.
    pub pieces: BTreeSet<PieceId>,
    /// Set until the owner has said that the ranges fit.
    pub farthest: Option<(usize, RangeSpec)>,
    pub notify: Option<Notify>,
}

impl TransferOp {
    pub fn reach(&self) -> u64 {
        self.farthest.map_or(0, |(_, (remote, _, len))| remote + len)
    }

    pub fn has_queued(&self) -> bool {
        self.queues.iter().any(|queue| !queue.groups.is_empty())
    }

    /// Takes a place in each flow that it has a group for.
    pub fn join_flows(&mut self, op: OpId, flows: &mut Flows) {
        for (queue, staged) in self.queues.iter_mut().zip([false, true]) {
            if queue.place.is_none() && !queue.groups.is_empty() {
                queue.place = Some(flows.join(FlowKey { owner: self.subject.owner, staged }, op));
            }
        }
    }

    /// Drops all that has not started.
    pub fn leave_flows(&mut self, flows: &mut Flows) {
        self.after_probe.clear();
        for (queue, staged) in self.queues.iter_mut().zip([false, true]) {
            if let Some(place) = std::mem::take(queue).place {
                flows.leave(FlowKey { owner: self.subject.owner, staged }, place);
            }
        }
    }
}
