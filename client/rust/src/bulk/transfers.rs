//! The transfers that the member has asked for, and which of them an agent has.
//!
//! One that an agent has ends only on that agent's word, or once its link is known to be
//! fenced. If it is still wanted then, it is given whole to the peer's next link.

use std::collections::{BTreeMap, VecDeque};

use laneway_ipc::bulk::{Direction, MAX_TRANSFERS, Segment, Segments, Status, Token, Transfer, TransferId};
use laneway_ipc::descriptor::{Descriptor, LaneSetId, UpSeq};
use laneway_ipc::message::Incarnation;
use zerocopy::IntoBytes;

use super::pool::{Extent, Pool};
use crate::Error;

/// What a transfer does with an export.
#[derive(Clone, Copy, Debug)]
pub struct Target {
    pub peer: Incarnation,
    pub token: Token,
    pub direction: Direction,
    /// It fetches a body that did not fit its slot.
    pub overflow: bool,
}

/// Memory, and the rows to move.
pub struct Load {
    memory: Extent,
    segments: Segments,
    _table: Option<Extent>,
}

impl Load {
    /// `segments` lie within `memory`, and end by `reach` in the export. None is empty.
    pub fn new(pool: &Pool, memory: Extent, segments: &[Segment], reach: u64) -> Result<Self, Error> {
        let in_block = |segment: &Segment| Segment { local: segment.local + memory.range.start as u64, ..*segment };
        let (segments, table) = match segments {
            [] => (Segments::One(Segment { remote: reach, local: 0, len: 0 }), None),
            [segment] if segment.remote + segment.len == reach => (Segments::One(in_block(segment)), None),
            _ => {
                let mut table = pool.alloc(size_of_val(segments))?;
                for (place, segment) in table.bytes_mut().chunks_exact_mut(size_of::<Segment>()).zip(segments) {
                    place.copy_from_slice(in_block(segment).as_bytes());
                }
                let (offset, count) = (table.range.start as u64, segments.len() as u64);
                (Segments::Table { block: table.block(), offset, count, reach }, Some(table))
            }
        };
        Ok(Self { memory, segments, _table: table })
    }

    pub fn whole(memory: Extent) -> Self {
        let segment = Segment { remote: 0, local: memory.range.start as u64, len: memory.size() as u64 };
        Self { memory, segments: Segments::One(segment), _table: None }
    }
}

struct Job<T> {
    owner: T,
    target: Target,
    load: Load,
    /// The link that has it.
    lane_set: Option<LaneSetId>,
    stopped: bool,
    touched: bool,
}

pub struct Ended<T> {
    pub owner: T,
    pub id: TransferId,
    pub target: Target,
    pub status: Status,
    /// Some of it may have moved.
    pub touched: bool,
    pub memory: Extent,
}

#[derive(Default)]
struct Route {
    /// Set once the link has been Up.
    lane_set: Option<(LaneSetId, UpSeq)>,
    waiting: VecDeque<TransferId>,
    given: usize,
}

/// `T` is the owner's name for what a transfer is for.
pub struct Transfers<T> {
    jobs: BTreeMap<TransferId, Job<T>>,
    routes: BTreeMap<Incarnation, Route>,
    next_id: u32,
    pub ended: VecDeque<Ended<T>>,
}

impl<T> Default for Transfers<T> {
    fn default() -> Self {
        Self { jobs: BTreeMap::new(), routes: BTreeMap::new(), next_id: 0, ended: VecDeque::new() }
    }
}

impl<T> Transfers<T> {
    pub fn is_empty(&self) -> bool {
        self.jobs.is_empty()
    }

    pub fn given_memory(&self) -> impl Iterator<Item = &Extent> {
        self.jobs.values().filter(|job| job.lane_set.is_some()).map(|job| &job.load.memory)
    }

    pub fn any_for(&self, peer: Incarnation) -> bool {
        self.routes.get(&peer).is_some_and(|route| route.given + route.waiting.len() > 0)
    }

    pub fn start(&mut self, owner: T, target: Target, load: Load, out: &mut Vec<Descriptor>) -> TransferId {
        let id = loop {
            self.next_id = self.next_id.wrapping_add(1);
            if !self.jobs.contains_key(&TransferId(self.next_id)) {
                break TransferId(self.next_id);
            }
        };
        self.jobs.insert(id, Job { owner, target, load, lane_set: None, stopped: false, touched: false });
        let waiting = &mut self.routes.entry(target.peer).or_default().waiting;
        // A call's body does not wait for the thousands of transfers that may be queued here.
        let is_body = |other: &&TransferId| self.jobs.get(other).is_some_and(|job| job.target.overflow);
        waiting.insert(if target.overflow { waiting.iter().take_while(is_body).count() } else { waiting.len() }, id);
        self.give(target.peer, out);
        id
    }

    fn give(&mut self, peer: Incarnation, out: &mut Vec<Descriptor>) {
        let Some(route) = self.routes.get_mut(&peer) else { return };
        while let Some((lane_set, up_seq)) = route.lane_set.filter(|_| route.given < MAX_TRANSFERS)
            && let Some(id) = route.waiting.pop_front()
            && let Some(job) = self.jobs.get_mut(&id)
        {
            (job.lane_set, route.given) = (Some(lane_set), route.given + 1);
            let (Target { token, direction, overflow, .. }, Load { memory, segments, .. }) = (job.target, &job.load);
            out.push(Descriptor::Transfer(Transfer {
                lane_set,
                up_seq,
                id,
                direction,
                overflow,
                token,
                block: memory.block(),
                segments: *segments,
            }));
        }
        if route.lane_set.is_none() && route.given + route.waiting.len() == 0 {
            self.routes.remove(&peer);
        }
    }

    fn end(&mut self, id: TransferId, status: Status, out: &mut Vec<Descriptor>) {
        let Some(Job { owner, target, load, lane_set, touched, .. }) = self.jobs.remove(&id) else { return };
        self.ended.push_back(Ended { owner, id, target, status, touched, memory: load.memory });
        match (self.routes.get_mut(&target.peer), lane_set) {
            (Some(route), Some(_)) => route.given -= 1,
            (Some(route), None) => _ = route.waiting.iter().position(|&it| it == id).map(|at| route.waiting.remove(at)),
            (None, _) => {}
        }
        self.give(target.peer, out);
    }

    /// It ends in [`Self::ended`], at once if no agent has it.
    pub fn stop(&mut self, id: TransferId, out: &mut Vec<Descriptor>) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        match (job.lane_set, std::mem::replace(&mut job.stopped, true)) {
            (None, _) => self.end(id, Status::Stopped, out),
            (Some(lane_set), false) => out.push(Descriptor::Stop { lane_set, id }),
            (Some(_), true) => {}
        }
    }

    /// Stops the transfers with one peer, or with all.
    pub fn stop_all(&mut self, peer: Option<Incarnation>, out: &mut Vec<Descriptor>) {
        let chosen = |other: Incarnation| peer.is_none_or(|peer| peer == other);
        self.routes.iter_mut().filter(|(other, _)| chosen(**other)).for_each(|(_, route)| route.lane_set = None);
        let ids = self.jobs.iter().filter(|(_, job)| chosen(job.target.peer)).map(|(&id, _)| id);
        ids.collect::<Vec<_>>().into_iter().for_each(|id| self.stop(id, out));
        peer.into_iter().for_each(|peer| self.give(peer, out));
    }

    pub fn on_up(&mut self, peer: Incarnation, lane_set: LaneSetId, up_seq: UpSeq, out: &mut Vec<Descriptor>) {
        self.routes.entry(peer).or_default().lane_set = Some((lane_set, up_seq));
        self.give(peer, out);
    }

    pub fn on_ended(
        &mut self,
        lane_set: LaneSetId,
        id: TransferId,
        status: Status,
        touched: bool,
        out: &mut Vec<Descriptor>,
    ) {
        if let Some(job) = self.jobs.get_mut(&id).filter(|job| job.lane_set == Some(lane_set)) {
            job.touched |= touched;
            self.end(id, status, out);
        }
    }

    /// Gives nothing more to the links of an agent that has gone.
    pub fn on_agent_lost(&mut self) {
        self.routes.values_mut().for_each(|route| route.lane_set = None);
    }

    /// One link, or every link, can touch nothing any more.
    pub fn on_fenced(&mut self, lane_set: Option<LaneSetId>, out: &mut Vec<Descriptor>) {
        let chosen = |other: LaneSetId| lane_set.is_none_or(|lane_set| lane_set == other);
        self.routes.values_mut().for_each(|route| _ = route.lane_set.take_if(|(other, _)| chosen(*other)));
        let mut stopped = Vec::new();
        for (&id, job) in self.jobs.iter_mut().rev().filter(|(_, job)| job.lane_set.is_some_and(chosen)) {
            job.touched = true;
            if job.stopped {
                stopped.push(id);
            } else if let Some(route) = self.routes.get_mut(&job.target.peer) {
                (job.lane_set, route.given) = (None, route.given - 1);
                route.waiting.push_front(id);
            }
        }
        stopped.into_iter().for_each(|id| self.end(id, Status::Stopped, out));
    }
}
