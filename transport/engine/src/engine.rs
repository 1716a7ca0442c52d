//! All the lane sets and exports of one member. Commands, descriptors and the time go in, descriptors and reports come
//! out, and the connections are behind a [`Provider`].
//!
//! The path of a turn allocates nothing and touches only its own lane set. No command, descriptor or completion looks
//! at a lane set that it does not concern; only the timers, and the member's leaving, visit them all.

#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::{Duration, Instant};

use laneway_ipc::bulk::RegistrationError;
use laneway_ipc::descriptor::{Descriptor, LaneSetId};
use laneway_ipc::{Block, BlockId};

use crate::command::{Command, LaneSetParams, Report};
use crate::env::{Env, Reclaim};
use crate::exports::Exports;
use crate::fault::Fault;
use crate::lane_set::{CALLS_EXPECTED, LaneSet, Shared};
use crate::lane_sets::LaneSets;
use crate::liveness::Timing;
use crate::provider::{Completion, Outcome, Provider};
use crate::stats::Stats;

pub struct Engine<P> {
    shared: Shared<P>,
    lane_sets: LaneSets,
    lanes: usize,
    completions: Vec<Completion>,
    last_turn: Instant,
    last_bulk: Instant,
    next_turn_is_background: bool,
    last_bulk_beside_calls: Option<Instant>,
    /// While the member is leaving, this holds the lane sets that have not yet been seen to part.
    leaving: Option<Vec<LaneSetId>>,
    expelled: bool,
}

impl<P: Provider> Engine<P> {
    pub fn new(provider: P, timing: Timing, now: Instant) -> Self {
        Self {
            shared: Shared { env: Env::new(provider, timing, now), exports: Exports::default() },
            lane_sets: LaneSets::new(now),
            lanes: 0,
            completions: Vec::new(),
            last_turn: now,
            last_bulk: now,
            next_turn_is_background: false,
            last_bulk_beside_calls: None,
            leaving: None,
            expelled: false,
        }
    }

    pub fn provider(&mut self) -> &mut P {
        &mut self.shared.env.provider
    }

    /// Whether there is a descriptor or a report to take.
    #[inline]
    pub fn has_output(&self) -> bool {
        !self.shared.env.to_member.is_empty() || !self.shared.env.reports.is_empty()
    }

    /// What is to be pushed to the member's ring, in order, and taken out.
    pub fn descriptors(&mut self) -> &mut Vec<Descriptor> {
        &mut self.shared.env.to_member
    }

    pub fn reports(&mut self) -> std::vec::Drain<'_, Report> {
        self.shared.env.reports.drain(..)
    }

    /// How many lanes its lane sets have in all. Only a command changes that.
    pub fn lanes(&self) -> usize {
        self.lanes
    }

    pub fn set_idle_ping_interval(&mut self, interval: Duration) {
        self.shared.env.idle_ping_interval = interval;
    }

    /// When a large body or a chunk last moved.
    pub fn last_bulk(&self) -> Instant {
        self.last_bulk
    }

    /// When a chunk last moved while the member was also taking turns.
    pub fn last_bulk_beside_calls(&self) -> Option<Instant> {
        self.last_bulk_beside_calls
    }

    /// The version of the frame protocol that a lane set's two ends have agreed on, once a Hello has been accepted.
    pub fn protocol_version(&self, id: LaneSetId) -> Option<u16> {
        self.lane_sets.get(id)?.protocol_version()
    }

    pub fn block(&self, id: BlockId) -> Option<Arc<Block>> {
        self.shared.env.blocks.get(id).ok()?.cloned()
    }

    pub fn stats(&self) -> Stats {
        let Shared { env, exports } = &self.shared;
        Stats {
            traffic: env.traffic,
            resources: env.provider.resource_counts(),
            blocks: env.blocks.len() as u64,
            block_bytes: env.blocks.bytes(),
            exports: exports.len() as u64,
            transfers: self.lane_sets.iter().map(|lane_set| lane_set.transfer_count() as u64).sum(),
        }
    }

    pub fn is_expelled(&self) -> bool {
        self.expelled
    }

    /// Stops listening to a member that has broken the rules.
    pub fn expel(&mut self, reason: String) {
        if !self.expelled {
            self.expelled = true;
            self.shared.env.reports.push(Report::Expelled { reason });
        }
    }

    #[inline(always)]
    fn with_lane_set(&mut self, id: LaneSetId, action: impl FnOnce(&mut LaneSet, &mut Shared<P>)) {
        self.lane_sets.with(id, &mut self.shared, action);
    }

    pub fn command(&mut self, command: Command<P::Connection>, now: Instant) {
        self.shared.env.now = now;
        match command {
            Command::Attach { lane_set, params } => self.attach(lane_set, params),
            Command::AddLane { lane_set, lane, generation, connection } => {
                self.with_lane_set(lane_set, |set, shared| set.add_lane(lane, generation, connection, shared));
            }
            Command::FailLane { lane_set, lane, fault } => {
                self.with_lane_set(lane_set, |set, shared| set.fail(lane, fault, shared));
            }
            Command::Detach { lane_set } => self.detach(lane_set),
            Command::AddBlock { id, block } => self.add_block(id, block),
            Command::DropBlock { id } => {
                self.shared.env.blocks.remove(id);
                self.shared.env.provider.deregister(id);
            }
            Command::Leave => self.leave(),
        }
    }

    fn attach(&mut self, id: LaneSetId, params: LaneSetParams) {
        let Some(lane_set) = self.lane_sets.insert(id, || LaneSet::new(id, params, &self.shared.env)) else { return };
        self.lanes += lane_set.lanes_in_use();
        if let Some(unparted) = &mut self.leaving {
            unparted.push(id);
        }
    }

    fn detach(&mut self, id: LaneSetId) {
        let mut lanes = 0;
        self.with_lane_set(id, |set, shared| {
            lanes = set.lanes_in_use();
            set.detach(shared);
        });
        self.lanes -= lanes;
    }

    fn add_block(&mut self, id: BlockId, block: Result<Arc<Block>, RegistrationError>) {
        match self.shared.env.blocks.add(id, block) {
            Ok(waiting) => {
                if let Ok(Some(block)) = self.shared.env.blocks.get(id) {
                    self.shared.env.provider.add_block(block);
                }
                self.shared.exports.on_block_added(id, &mut self.shared.env);
                for lane_set in waiting {
                    self.with_lane_set(lane_set, |set, shared| set.post_chunks(&mut shared.env));
                }
            }
            Err(reason) => self.expel(reason),
        }
    }

    fn leave(&mut self) {
        let mut unparted = Vec::new();
        for (id, lane_set) in self.lane_sets.iter_mut() {
            lane_set.leave(&mut self.shared.env);
            unparted.push(id);
        }
        self.leaving = Some(unparted);
    }

    /// Takes a descriptor from the member, which is not trusted.
    #[inline(always)]
    pub fn submit(&mut self, descriptor: Descriptor, now: Instant) {
        self.shared.env.now = now;
        match descriptor {
            _ if self.expelled => {}
            Descriptor::Turn { lane_set, up_seq, slot, turn } => {
                let background = std::mem::take(&mut self.next_turn_is_background);
                if !background {
                    self.last_turn = now;
                }
                let mut breach = None;
                self.with_lane_set(
                    lane_set,
                    #[inline(always)]
                    |set, shared| {
                        breach = set.submit(up_seq, slot, turn, background, &mut shared.env).err();
                    },
                );
                if let Some(breach) = breach {
                    self.expel(breach.to_string());
                }
            }
            _ => self.submit_other(descriptor),
        }
    }

    #[inline(never)]
    fn submit_other(&mut self, descriptor: Descriptor) {
        let mut result = Ok(());
        match descriptor {
            Descriptor::Transfer(transfer) => self.with_lane_set(transfer.lane_set, |set, shared| {
                result = set.start_transfer(transfer, &mut shared.env);
            }),
            Descriptor::Stop { lane_set, id } => {
                self.with_lane_set(lane_set, |set, shared| set.stop_transfer(id, &mut shared.env));
            }
            Descriptor::Background => self.next_turn_is_background = true,
            Descriptor::Packed { served, answered, micros } => {
                let traffic = &mut self.shared.env.traffic;
                traffic.calls_served += u64::from(served);
                traffic.calls.record_many(Duration::from_micros(micros.into()), answered);
            }
            Descriptor::Export(export) => result = self.shared.exports.add(export, &mut self.shared.env),
            Descriptor::Revoke(token) => self.shared.exports.revoke(token, true, &mut self.shared.env),
            Descriptor::Withdraw(token) => self.shared.exports.revoke(token, false, &mut self.shared.env),
            _ => result = Err("it sent a descriptor that only an agent may send".into()),
        }
        if let Err(reason) = result {
            self.expel(reason);
        }
    }

    /// Handles completions and timers, and starts what has been posted. Says whether anything completed.
    #[inline(always)]
    pub fn step(&mut self, now: Instant) -> bool {
        self.shared.env.now = now;
        self.shared.env.provider.flush();
        self.shared.env.provider.poll(&mut self.completions);
        let any_completed = !self.completions.is_empty();
        if any_completed {
            self.complete(now);
        }

        let is_due = self.is_due(now);
        if is_due {
            self.run_timers(now);
        }
        if any_completed || is_due {
            self.shared.env.provider.flush();
        }
        if self.leaving.is_some() {
            self.report_if_parted();
        }
        any_completed
    }

    #[inline(always)]
    fn complete(&mut self, now: Instant) {
        let Self { completions, lane_sets, shared, .. } = self;
        for Completion { connection, outcome } in completions.iter() {
            if let Outcome::Transferred { .. } | Outcome::Progress = outcome {
                self.last_bulk = now;
                let is_chunk = !matches!(outcome, Outcome::Progress) || shared.exports.len() > 0;
                if is_chunk && now < self.last_turn + CALLS_EXPECTED {
                    self.last_bulk_beside_calls = Some(now);
                }
            }
            lane_sets.with(
                connection.lane_set,
                shared,
                #[inline(always)]
                |set, shared| set.complete(connection.lane, outcome, shared),
            );
        }
        completions.clear();
    }

    #[cold]
    fn report_if_parted(&mut self) {
        let Some(unparted) = &mut self.leaving else { return };
        while let Some(id) = unparted.last() {
            if self.lane_sets.get(*id).is_some_and(|lane_set| !lane_set.has_parted()) {
                return;
            }
            unparted.pop();
        }
        self.leaving = None;
        self.shared.env.reports.push(Report::Parted);
    }

    /// When [`Self::step`] must be called even if nothing happens.
    pub fn deadline(&self) -> Option<Instant> {
        let tick = self.lane_sets.deadline();
        match self.shared.env.reclaims.first() {
            None => tick,
            Some(&(reclaim, _)) => Some(tick.map_or(reclaim, |tick| tick.min(reclaim))),
        }
    }

    /// Whether [`Self::deadline`] has passed.
    #[inline]
    fn is_due(&self, now: Instant) -> bool {
        self.lane_sets.deadline().is_some_and(|time| time <= now)
            || (!self.shared.env.reclaims.is_empty() && self.deadline().is_some_and(|time| time <= now))
    }

    #[inline(never)]
    fn run_timers(&mut self, now: Instant) {
        while let Some(&(time, reclaim)) = self.shared.env.reclaims.first()
            && time <= now
        {
            self.shared.env.reclaims.pop_first();
            self.reclaim(reclaim);
        }
        self.lane_sets.run_timers(&mut self.shared);
    }

    fn reclaim(&mut self, reclaim: Reclaim) {
        match reclaim {
            Reclaim::Transfer(lane_set, id) => {
                self.with_lane_set(lane_set, |set, shared| set.reclaim_transfer(id, shared))
            }
            Reclaim::Export(token) => {
                for connection in self.shared.exports.reclaim(token, &mut self.shared.env) {
                    let fault = Fault::transient("fenced to revoke an export that the other end did not give back");
                    self.with_lane_set(connection.lane_set, |set, shared| set.fail(connection.lane, fault, shared));
                }
            }
        }
    }
}
