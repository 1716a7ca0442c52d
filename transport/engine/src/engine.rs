//! All the links of one member. No I/O and no clock: commands, descriptors and the
//! time go in; descriptors and reports come out; connections are behind [`Provider`].
//!
//! The path of a turn allocates nothing and touches only its own link.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use laneway_ipc::bulk::{MAX_BLOCKS, RegistrationError, Token, TransferId};
use laneway_ipc::descriptor::{Descriptor, LaneSetId, UpSeq};
use laneway_ipc::{Block, BlockId};

use crate::exports::Exports;
use crate::fault::Fault;
use crate::histogram::Histogram;
use crate::ids::{Generation, LaneId};
use crate::lane::Timing;
use crate::lane::idle_beat;
use crate::lane_set::LaneSetParams;
use crate::lane_set::{CALLS_EXPECTED, Link};
use crate::provider::{Completion, Outcome, Provider, ResourceCounts};

/// Every link gets this many ticks in an idle beat. Busy ones get more.
const SWEEPS: u32 = 5;

#[derive(Debug)]
pub enum Command<Connection> {
    /// The id is free, or has been reported [`Report::Detached`].
    Attach {
        lane_set: LaneSetId,
        params: LaneSetParams,
    },
    /// The lane has had no connection, or its last has been reported [`Report::LaneDown`].
    AddLane {
        lane_set: LaneSetId,
        lane: LaneId,
        generation: Generation,
        connection: Connection,
    },
    FailLane {
        lane_set: LaneSetId,
        lane: LaneId,
        fault: Fault,
    },
    Detach {
        lane_set: LaneSetId,
    },
    /// Transfers and exports that name a block wait for this.
    AddBlock {
        id: BlockId,
        block: Result<Arc<Block>, RegistrationError>,
    },
    DropBlock {
        id: BlockId,
    },
    /// The member has left: tell its peers.
    Leave,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Report {
    LaneReady {
        lane_set: LaneSetId,
        lane: LaneId,
        generation: Generation,
    },
    /// The lane has been fenced.
    LaneDown {
        lane_set: LaneSetId,
        lane: LaneId,
        generation: Generation,
        fault: Fault,
    },
    PeerLeft {
        lane_set: LaneSetId,
    },
    /// Nothing touches the link's region any more.
    Detached {
        lane_set: LaneSetId,
    },
    /// After [`Command::Leave`]: every peer has heard, or cannot.
    Parted,
    /// The member broke the rules, and is no longer listened to.
    Expelled {
        reason: String,
    },
}

/// Totals since the member attached.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    /// By this member's own transfers.
    pub bytes_read: u64,
    pub bytes_written: u64,
    /// Bodies that this member fetched because they did not fit a slot.
    pub slot_overflows: u64,
    /// From a request of this member's until its response, by the worker's one reading of the clock in each turn.
    pub calls: Histogram,
    pub calls_served: u64,
    /// What this member has sent in slots.
    pub slot_bytes: u64,
    /// Not counting those of a lane set that was taken down.
    pub lanes_fenced: u64,
}

/// What an engine has done, and what it holds now.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stats {
    pub traffic: Traffic,
    pub resources: ResourceCounts,
    pub blocks: u64,
    pub block_bytes: u64,
    pub exports: u64,
    pub transfers: u64,
}

/// What is to be taken back by force when its grace has passed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Force {
    Export(Token),
    Transfer(LaneSetId, TransferId),
}

/// What every link works with.
pub(crate) struct Context<W> {
    pub provider: W,
    pub now: Instant,
    pub timing: Timing,
    pub idle_beat: Duration,
    pub to_member: Vec<Descriptor>,
    pub reports: Vec<Report>,
    pub blocks: BTreeMap<BlockId, Result<Arc<Block>, RegistrationError>>,
    pub exports: Exports,
    pub forces: BTreeSet<(Instant, Force)>,
    pub traffic: Traffic,
    /// Shared by the links, so that a reused link id never meets an old span.
    up_seqs: u32,
}

impl<W> Context<W> {
    pub fn next_up_seq(&mut self) -> UpSeq {
        self.up_seqs = self.up_seqs.wrapping_add(1);
        UpSeq(self.up_seqs)
    }
}

pub struct Engine<W> {
    cx: Context<W>,
    lane_sets: Vec<Option<Link>>,
    /// The links that want quick ticks.
    watched: Vec<LaneSetId>,
    next_tick: Instant,
    next_sweep: Instant,
    completions: Vec<Completion>,
    /// When a large body or a chunk last moved, and when a chunk last did while the member was taking turns.
    pub moved: Instant,
    pub crowded: Option<Instant>,
    called: Instant,
    leaving: bool,
    expelled: bool,
}

impl<W: Provider> Engine<W> {
    pub fn new(provider: W, timing: Timing, now: Instant) -> Self {
        let (to_member, reports, blocks, exports, forces, traffic) = Default::default();
        let idle_beat = idle_beat(0);
        Self {
            cx: Context {
                provider,
                now,
                timing,
                idle_beat,
                to_member,
                reports,
                blocks,
                exports,
                forces,
                traffic,
                up_seqs: 0,
            },
            lane_sets: Vec::new(),
            watched: Vec::new(),
            next_tick: now,
            next_sweep: now,
            completions: Vec::new(),
            moved: now,
            crowded: None,
            called: now,
            leaving: false,
            expelled: false,
        }
    }

    pub fn provider(&mut self) -> &mut W {
        &mut self.cx.provider
    }

    pub fn lanes(&self) -> usize {
        self.lane_sets.iter().flatten().map(Link::lanes).sum()
    }

    /// Paces its idle heartbeats for a thread that has this many lanes in all.
    pub fn share_thread(&mut self, lanes: usize) {
        self.cx.idle_beat = idle_beat(lanes);
    }

    /// For the member's ring, in order.
    pub fn descriptors(&mut self) -> std::vec::Drain<'_, Descriptor> {
        self.cx.to_member.drain(..)
    }

    pub fn reports(&mut self) -> std::vec::Drain<'_, Report> {
        self.cx.reports.drain(..)
    }

    /// Runs `step` on a link, if it is there, and keeps an eye on it afterwards.
    fn with_link(&mut self, id: LaneSetId, step: impl FnOnce(&mut Link, &mut Context<W>)) {
        let Some(place) = self.lane_sets.get_mut(id.index()) else { return };
        let Some(lane_set) = place else { return };
        step(lane_set, &mut self.cx);
        if lane_set.is_detached() {
            *place = None;
            self.watched.retain(|&watched| watched != id);
            self.cx.reports.push(Report::Detached { lane_set: id });
        } else if !lane_set.watched && lane_set.is_stirring(self.cx.now) {
            lane_set.watched = true;
            if self.watched.is_empty() {
                self.next_tick = self.cx.now + self.cx.timing.tick();
            }
            self.watched.push(id);
        }
    }

    pub fn command(&mut self, command: Command<W::Connection>, now: Instant) {
        self.cx.now = now;
        match command {
            Command::Attach { lane_set, params } => {
                if self.lane_sets.len() <= lane_set.index() {
                    self.lane_sets.resize_with(lane_set.index() + 1, || None);
                }
                self.lane_sets[lane_set.index()]
                    .get_or_insert_with(|| Link::new(lane_set, params, UpSeq(self.cx.up_seqs), now));
            }
            Command::AddLane { lane_set, lane, generation, connection } => {
                self.with_link(lane_set, |lane_set, cx| lane_set.add_lane(lane, generation, connection, cx));
            }
            Command::FailLane { lane_set, lane, fault } => {
                self.with_link(lane_set, |lane_set, cx| lane_set.fail(lane, fault, cx))
            }
            Command::Detach { lane_set } => self.with_link(lane_set, Link::detach),
            Command::AddBlock { .. } if self.cx.blocks.len() >= MAX_BLOCKS => {
                self.expel(format!("it has more than {MAX_BLOCKS} blocks of memory"));
            }
            Command::AddBlock { id, .. } if self.cx.blocks.contains_key(&id) => {
                self.expel("it added a block twice".into())
            }
            Command::AddBlock { id, block } => {
                self.cx.blocks.insert(id, block);
                self.cx.retry_resolves();
                (0..)
                    .map(LaneSetId)
                    .take(self.lane_sets.len())
                    .for_each(|lane_set| self.with_link(lane_set, Link::pump));
            }
            Command::DropBlock { id } => {
                if let Some(Ok(block)) = self.cx.blocks.remove(&id) {
                    self.cx.provider.deregister(block.id);
                }
            }
            Command::Leave => {
                self.leaving = true;
                self.lane_sets.iter_mut().flatten().for_each(|lane_set| lane_set.leave(&mut self.cx));
            }
        }
    }

    /// Takes a descriptor from the member, which is not trusted.
    pub fn submit(&mut self, descriptor: Descriptor, now: Instant) {
        self.cx.now = now;
        let mut result = Ok(());
        match descriptor {
            _ if self.expelled => {}
            Descriptor::Turn { lane_set, up_seq, slot, turn } => {
                self.called = now;
                self.with_link(lane_set, |lane_set, cx| result = lane_set.submit(up_seq, slot, turn, cx));
            }
            Descriptor::Transfer(transfer) => {
                self.with_link(transfer.lane_set, |lane_set, cx| result = lane_set.transfer(transfer, cx))
            }
            Descriptor::Stop { lane_set, id } => self.with_link(lane_set, |lane_set, cx| lane_set.stop(id, cx)),
            Descriptor::Export(export) => result = self.cx.export(export),
            Descriptor::Revoke(token) => self.cx.revoke(token),
            _ => result = Err("it sent a descriptor that only an agent may send".into()),
        }
        if let Err(reason) = result {
            self.expel(reason);
        }
    }

    pub fn expel(&mut self, reason: String) {
        if !std::mem::replace(&mut self.expelled, true) {
            self.cx.reports.push(Report::Expelled { reason });
        }
    }

    pub fn block(&self, id: BlockId) -> Option<Arc<Block>> {
        self.cx.blocks.get(&id)?.clone().ok()
    }

    pub fn stats(&self) -> Stats {
        Stats {
            traffic: self.cx.traffic,
            resources: self.cx.provider.resource_counts(),
            blocks: self.cx.blocks.len() as u64,
            block_bytes: self.cx.blocks.values().flatten().fold(0, |sum, block| block.len.saturating_add(sum)),
            exports: self.cx.exports.len() as u64,
            transfers: self.lane_sets.iter().flatten().map(|lane_set| lane_set.transfers() as u64).sum(),
        }
    }

    pub fn is_expelled(&self) -> bool {
        self.expelled
    }

    /// Handles completions and timers, and starts what has been posted. True if anything completed.
    pub fn step(&mut self, now: Instant) -> bool {
        self.cx.now = now;
        self.cx.provider.flush();
        self.cx.provider.poll(&mut self.completions);
        let busy = !self.completions.is_empty();
        if busy {
            self.complete(now);
        }

        let is_due = self.deadline().is_some_and(|time| time <= now);
        if is_due {
            self.tick(now);
        }
        if busy || is_due {
            self.cx.provider.flush();
        }
        if self.leaving && self.lane_sets.iter().flatten().all(Link::has_parted) {
            self.leaving = false;
            self.cx.reports.push(Report::Parted);
        }
        busy
    }

    fn complete(&mut self, now: Instant) {
        let mut completions = std::mem::take(&mut self.completions);
        for Completion { connection, outcome } in completions.drain(..) {
            if let Outcome::Transferred { .. } | Outcome::Progress = outcome {
                self.moved = now;
                let is_chunk = outcome != Outcome::Progress || self.cx.exports.len() > 0;
                if is_chunk && now < self.called + CALLS_EXPECTED {
                    self.crowded = Some(now);
                }
            }
            self.with_link(connection.lane_set, |lane_set, cx| lane_set.complete(connection.lane, outcome, cx));
        }
        self.completions = completions;
    }

    fn tick(&mut self, now: Instant) {
        while let Some(&(time, force)) = self.cx.forces.first()
            && time <= now
        {
            self.cx.forces.pop_first();
            match force {
                Force::Transfer(lane_set, id) => self.with_link(lane_set, |lane_set, cx| lane_set.force(id, cx)),
                Force::Export(token) => {
                    for connection in self.cx.force_export(token) {
                        let fault = Fault::transient("fenced to revoke an export that the other end did not give back");
                        self.with_link(connection.lane_set, |lane_set, cx| lane_set.fail(connection.lane, fault, cx));
                    }
                }
            }
        }
        if !self.watched.is_empty() && now >= self.next_tick {
            self.next_tick = now + self.cx.timing.tick();
            self.watched.retain(|id| {
                let Some(lane_set) = &mut self.lane_sets[id.index()] else { return false };
                lane_set.watched = lane_set.tick(&mut self.cx);
                lane_set.watched
            });
        }
        if now >= self.next_sweep {
            self.next_sweep = now + self.cx.idle_beat / SWEEPS;
            for (lane_set, id) in
                self.lane_sets.iter_mut().zip(0..).filter_map(|(lane_set, id)| Some((lane_set.as_mut()?, id)))
            {
                if !lane_set.watched && lane_set.tick(&mut self.cx) {
                    lane_set.watched = true;
                    self.watched.push(LaneSetId(id));
                }
            }
        }
    }

    /// When [`Self::step`] must be called even if nothing happens.
    pub fn deadline(&self) -> Option<Instant> {
        let tick = match (self.watched.is_empty(), self.lane_sets.is_empty()) {
            (false, _) => Some(self.next_tick.min(self.next_sweep)),
            (true, false) => Some(self.next_sweep),
            (true, true) => None,
        };
        tick.into_iter().chain(self.cx.forces.first().map(|&(time, _)| time)).min()
    }
}
