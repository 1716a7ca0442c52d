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
use crate::liveness::Timing;
use crate::provider::{Completion, Outcome, Provider};
use crate::stats::Stats;

/// An idle lane set gets this many ticks between two pings.
const SWEEPS_PER_IDLE_PING: u32 = 5;

#[derive(Default)]
struct Entry {
    lane_set: Option<LaneSet>,
    /// Whether its id is in [`Engine::busy`]. That can outlast the lane set, until the next tick.
    is_busy: bool,
}

pub struct Engine<P> {
    shared: Shared<P>,
    /// By [`LaneSetId::index`].
    entries: Vec<Entry>,
    /// The lane sets that get every tick. The others get one at each sweep.
    busy: Vec<LaneSetId>,
    lanes: usize,
    next_tick: Instant,
    next_sweep: Instant,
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
            entries: Vec::new(),
            busy: Vec::new(),
            lanes: 0,
            next_tick: now,
            next_sweep: now,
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

    /// Gives what is to be pushed to the member's ring, in order.
    pub fn descriptors(&mut self) -> std::vec::Drain<'_, Descriptor> {
        self.shared.env.to_member.drain(..)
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
        self.entries.get(id.index())?.lane_set.as_ref()?.protocol_version()
    }

    pub fn block(&self, id: BlockId) -> Option<Arc<Block>> {
        self.shared.env.blocks.get(id).ok()?.cloned()
    }

    pub fn stats(&self) -> Stats {
        let Shared { env, exports } = &self.shared;
        let lane_sets = self.entries.iter().filter_map(|entry| entry.lane_set.as_ref());
        Stats {
            traffic: env.traffic,
            resources: env.provider.resource_counts(),
            blocks: env.blocks.len() as u64,
            block_bytes: env.blocks.bytes(),
            exports: exports.len() as u64,
            transfers: lane_sets.map(|lane_set| lane_set.transfer_count() as u64).sum(),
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

    /// Runs `action` on a lane set if it exists. Then forgets it if it is detached, or notes that it has become busy.
    #[inline]
    fn with_lane_set(&mut self, id: LaneSetId, action: impl FnOnce(&mut LaneSet, &mut Shared<P>)) {
        let Some(entry) = self.entries.get_mut(id.index()) else { return };
        let Some(lane_set) = &mut entry.lane_set else { return };
        action(lane_set, &mut self.shared);
        let env = &mut self.shared.env;
        if lane_set.is_detached() {
            entry.lane_set = None;
            env.reports.push(Report::Detached { lane_set: id });
        } else if !entry.is_busy && lane_set.is_busy(env.now) {
            entry.is_busy = true;
            if self.busy.is_empty() {
                self.next_tick = env.now + env.timing.tick();
            }
            self.busy.push(id);
        }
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
        if self.entries.len() <= id.index() {
            self.entries.resize_with(id.index() + 1, Entry::default);
        }
        let vacant @ None = &mut self.entries[id.index()].lane_set else { return };
        let lane_set = vacant.insert(LaneSet::new(id, params, &self.shared.env));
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
        for (id, entry) in (0..).map(LaneSetId).zip(&mut self.entries) {
            if let Some(lane_set) = &mut entry.lane_set {
                lane_set.leave(&mut self.shared.env);
                unparted.push(id);
            }
        }
        self.leaving = Some(unparted);
    }

    /// Takes a descriptor from the member, which is not trusted.
    #[inline]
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
                self.with_lane_set(lane_set, |set, shared| {
                    breach = set.submit(up_seq, slot, turn, background, &mut shared.env).err();
                });
                if let Some(breach) = breach {
                    self.expel(breach.to_string());
                }
            }
            _ => self.submit_other(&descriptor),
        }
    }

    #[inline(never)]
    fn submit_other(&mut self, descriptor: &Descriptor) {
        let mut result = Ok(());
        match *descriptor {
            Descriptor::Transfer(transfer) => self.with_lane_set(transfer.lane_set, |set, shared| {
                result = set.start_transfer(transfer, &mut shared.env);
            }),
            Descriptor::Stop { lane_set, id } => {
                self.with_lane_set(lane_set, |set, shared| set.stop_transfer(id, &mut shared.env));
            }
            Descriptor::Background => self.next_turn_is_background = true,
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
    #[inline]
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

    fn complete(&mut self, now: Instant) {
        let mut completions = std::mem::take(&mut self.completions);
        for Completion { connection, outcome } in &completions {
            if let Outcome::Transferred { .. } | Outcome::Progress = outcome {
                self.last_bulk = now;
                let is_chunk = !matches!(outcome, Outcome::Progress) || self.shared.exports.len() > 0;
                if is_chunk && now < self.last_turn + CALLS_EXPECTED {
                    self.last_bulk_beside_calls = Some(now);
                }
            }
            self.with_lane_set(connection.lane_set, |set, shared| set.complete(connection.lane, outcome, shared));
        }
        completions.clear();
        self.completions = completions;
    }

    #[cold]
    fn report_if_parted(&mut self) {
        let Some(unparted) = &mut self.leaving else { return };
        while let Some(id) = unparted.last() {
            let lane_set = self.entries.get(id.index()).and_then(|entry| entry.lane_set.as_ref());
            if lane_set.is_some_and(|lane_set| !lane_set.has_parted()) {
                return;
            }
            unparted.pop();
        }
        self.leaving = None;
        self.shared.env.reports.push(Report::Parted);
    }

    /// When [`Self::step`] must be called even if nothing happens.
    pub fn deadline(&self) -> Option<Instant> {
        let tick = match (self.busy.is_empty(), self.entries.is_empty()) {
            (false, _) => Some(self.next_tick.min(self.next_sweep)),
            (true, false) => Some(self.next_sweep),
            (true, true) => None,
        };
        match self.shared.env.reclaims.first() {
            None => tick,
            Some(&(reclaim, _)) => Some(tick.map_or(reclaim, |tick| tick.min(reclaim))),
        }
    }

    /// Whether [`Self::deadline`] has passed.
    #[inline]
    fn is_due(&self, now: Instant) -> bool {
        (!self.entries.is_empty() && now >= self.next_sweep)
            || (!self.busy.is_empty() && now >= self.next_tick)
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
        if !self.busy.is_empty() && now >= self.next_tick {
            self.next_tick = now + self.shared.env.timing.tick();
            self.tick_busy();
        }
        if now >= self.next_sweep {
            self.next_sweep = now + self.shared.env.idle_ping_interval / SWEEPS_PER_IDLE_PING;
            self.sweep_idle();
        }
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

    fn tick_busy(&mut self) {
        self.busy.retain(|id| {
            let entry = &mut self.entries[id.index()];
            entry.is_busy = entry.lane_set.as_mut().is_some_and(|lane_set| lane_set.tick(&mut self.shared));
            entry.is_busy
        });
    }

    fn sweep_idle(&mut self) {
        while self.entries.last().is_some_and(|entry| entry.lane_set.is_none() && !entry.is_busy) {
            self.entries.pop();
        }
        for (id, entry) in (0..).map(LaneSetId).zip(&mut self.entries) {
            if let Some(lane_set) = &mut entry.lane_set
                && !entry.is_busy
                && lane_set.tick(&mut self.shared)
            {
                entry.is_busy = true;
                self.busy.push(id);
            }
        }
    }
}
