//! The transfers that the member has asked for, and which of them an agent has.
//!
//! One that an agent has ends only on that agent's word, or once its lane set is known to be fenced. If it is still
//! wanted then, it is submitted whole to the peer's next lane set.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use laneway_ipc::bulk::{self, MAX_TRANSFERS, Status, TransferId};
use laneway_ipc::descriptor::{Descriptor, LaneSetId, UpSeq};
use laneway_ipc::message::Incarnation;

use super::buffers::{Target, TransferBuffers};
use crate::PieceId;
use crate::agent::Agent;
use crate::memory::Extent;

/// A transfer's place in its peer's queue. A call's body does not wait for the thousands of others that may be there.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Position {
    Body(u64),
    Bulk(u64),
}

struct Transfer {
    /// `None` for the fetch of a body.
    piece: Option<PieceId>,
    target: Target,
    buffers: TransferBuffers,
    position: Position,
    /// The lane set that has it.
    lane_set: Option<LaneSetId>,
    stopped: bool,
    touched: bool,
}

pub(crate) struct EndedTransfer {
    pub piece: Option<PieceId>,
    pub id: TransferId,
    pub target: Target,
    pub status: Status,
    /// Some of it may have moved.
    pub touched: bool,
    pub memory: Extent,
}

#[derive(Default)]
struct PeerQueue {
    /// Set once the lane set has been Up, and until it can take no more.
    lane_set: Option<(LaneSetId, UpSeq)>,
    waiting: BTreeMap<Position, TransferId>,
    submitted: BTreeSet<TransferId>,
}

impl PeerQueue {
    fn is_empty(&self) -> bool {
        self.waiting.is_empty() && self.submitted.is_empty()
    }
}

#[derive(Default)]
pub(crate) struct TransferQueue {
    transfers: BTreeMap<TransferId, Transfer>,
    peers: BTreeMap<Incarnation, PeerQueue>,
    /// The peer of each lane set that has been Up and is not fenced yet.
    lane_sets: BTreeMap<LaneSetId, Incarnation>,
    started: u64,
    ended: VecDeque<EndedTransfer>,
}

impl TransferQueue {
    pub fn is_empty(&self) -> bool {
        self.transfers.is_empty()
    }

    pub fn lent_memory(&self) -> impl Iterator<Item = &Extent> {
        let submitted = self.transfers.values().filter(|transfer| transfer.lane_set.is_some());
        submitted.map(|transfer| &transfer.buffers.memory)
    }

    pub fn any_for(&self, peer: Incarnation) -> bool {
        self.peers.get(&peer).is_some_and(|queue| !queue.is_empty())
    }

    #[inline]
    pub fn has_ended(&self) -> bool {
        !self.ended.is_empty()
    }

    #[inline]
    pub fn pop_ended(&mut self) -> Option<EndedTransfer> {
        self.ended.pop_front()
    }

    #[expect(clippy::cast_possible_truncation, reason = "ids wrap around")]
    fn next_id(&mut self) -> TransferId {
        loop {
            self.started += 1;
            let id = TransferId(self.started as u32);
            if !self.transfers.contains_key(&id) {
                return id;
            }
        }
    }

    pub fn start(
        &mut self,
        piece: Option<PieceId>,
        target: Target,
        buffers: TransferBuffers,
        agent: &mut Agent,
    ) -> TransferId {
        let id = self.next_id();
        let position = if target.overflow { Position::Body(self.started) } else { Position::Bulk(self.started) };
        let transfer = Transfer { piece, target, buffers, position, lane_set: None, stopped: false, touched: false };
        self.transfers.insert(id, transfer);
        self.peers.entry(target.peer).or_default().waiting.insert(position, id);
        self.submit(target.peer, agent);
        id
    }

    /// Gives the agent as many of a peer's waiting transfers as it may have.
    fn submit(&mut self, peer: Incarnation, agent: &mut Agent) {
        let Some(queue) = self.peers.get_mut(&peer) else { return };
        while let Some((lane_set, up_seq)) = queue.lane_set
            && queue.submitted.len() < MAX_TRANSFERS
            && let Some((_, id)) = queue.waiting.pop_first()
            && let Some(transfer) = self.transfers.get_mut(&id)
        {
            transfer.lane_set = Some(lane_set);
            queue.submitted.insert(id);
            agent.descriptors.push(Descriptor::Transfer(bulk::Transfer {
                lane_set,
                up_seq,
                id,
                direction: transfer.target.direction,
                overflow: transfer.target.overflow,
                token: transfer.target.token,
                block: transfer.buffers.memory.block(),
                segments: transfer.buffers.segments,
            }));
        }
        if queue.lane_set.is_none() && queue.is_empty() {
            self.peers.remove(&peer);
        }
    }

    fn end(&mut self, id: TransferId, status: Status, agent: &mut Agent) {
        let Some(Transfer { piece, target, buffers, position, touched, .. }) = self.transfers.remove(&id) else {
            return;
        };
        self.ended.push_back(EndedTransfer { piece, id, target, status, touched, memory: buffers.memory });
        if let Some(queue) = self.peers.get_mut(&target.peer) {
            queue.submitted.remove(&id);
            queue.waiting.remove(&position);
        }
        self.submit(target.peer, agent);
    }

    /// The transfer ends at once if no agent has it, and else when the agent says so.
    pub fn stop(&mut self, id: TransferId, agent: &mut Agent) {
        let Some(transfer) = self.transfers.get_mut(&id).filter(|transfer| !transfer.stopped) else { return };
        transfer.stopped = true;
        match transfer.lane_set {
            Some(lane_set) => agent.descriptors.push(Descriptor::Stop { lane_set, id }),
            None => self.end(id, Status::Stopped, agent),
        }
    }

    pub fn stop_peer(&mut self, peer: Incarnation, agent: &mut Agent) {
        let Some(queue) = self.peers.get_mut(&peer) else { return };
        queue.lane_set = None;
        let ids: Vec<_> = queue.submitted.iter().chain(queue.waiting.values()).copied().collect();
        for id in ids {
            self.stop(id, agent);
        }
        self.submit(peer, agent);
    }

    pub fn stop_all(&mut self, agent: &mut Agent) {
        for peer in Vec::from_iter(self.peers.keys().copied()) {
            self.stop_peer(peer, agent);
        }
    }

    pub fn on_up(&mut self, peer: Incarnation, lane_set: LaneSetId, up_seq: UpSeq, agent: &mut Agent) {
        self.lane_sets.insert(lane_set, peer);
        self.peers.entry(peer).or_default().lane_set = Some((lane_set, up_seq));
        self.submit(peer, agent);
    }

    pub fn on_ended(&mut self, lane_set: LaneSetId, id: TransferId, status: Status, touched: bool, agent: &mut Agent) {
        if let Some(transfer) = self.transfers.get_mut(&id).filter(|transfer| transfer.lane_set == Some(lane_set)) {
            transfer.touched |= touched;
            self.end(id, status, agent);
        }
    }

    /// Submits nothing more to the lane sets of an agent that has gone.
    pub fn on_agent_lost(&mut self) {
        for queue in self.peers.values_mut() {
            queue.lane_set = None;
        }
    }

    pub fn on_agent_fenced(&mut self, agent: &mut Agent) {
        while let Some((&lane_set, _)) = self.lane_sets.first_key_value() {
            self.on_fenced(lane_set, agent);
        }
    }

    /// A lane set can touch nothing any more. Its transfers wait for the next, unless they were stopped.
    pub fn on_fenced(&mut self, lane_set: LaneSetId, agent: &mut Agent) {
        let Some(peer) = self.lane_sets.remove(&lane_set) else { return };
        let Some(queue) = self.peers.get_mut(&peer) else { return };
        queue.lane_set.take_if(|(current, _)| *current == lane_set);
        let mut stopped = Vec::new();
        for id in Vec::from_iter(queue.submitted.iter().copied()) {
            let Some(transfer) = self.transfers.get_mut(&id).filter(|it| it.lane_set == Some(lane_set)) else {
                continue;
            };
            transfer.touched = true;
            if transfer.stopped {
                stopped.push(id);
            } else {
                transfer.lane_set = None;
                queue.submitted.remove(&id);
                queue.waiting.insert(transfer.position, id);
            }
        }
        for id in stopped {
            self.end(id, Status::Stopped, agent);
        }
        self.submit(peer, agent);
    }
}
