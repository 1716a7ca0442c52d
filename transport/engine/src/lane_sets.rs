//! The table of a member's lane sets, and when each gets its next tick.

use std::time::Instant;

use laneway_ipc::descriptor::LaneSetId;

use crate::command::Report;
use crate::lane_set::{LaneSet, Shared};
use crate::provider::Provider;

/// An idle lane set gets this many ticks between two pings.
const SWEEPS_PER_IDLE_PING: u32 = 5;

#[derive(Default)]
struct Entry {
    lane_set: Option<LaneSet>,
    /// Whether its id is in [`LaneSets::busy`]. That can outlast the lane set, until the next tick.
    is_busy: bool,
}

pub(crate) struct LaneSets {
    /// By [`LaneSetId::index`].
    entries: Vec<Entry>,
    /// The lane sets that get every tick. The others get one at each sweep.
    busy: Vec<LaneSetId>,
    next_tick: Instant,
    next_sweep: Instant,
    /// The earlier of those two, or the sweep while none is busy.
    next_timer: Instant,
}

impl LaneSets {
    pub fn new(now: Instant) -> Self {
        Self { entries: Vec::new(), busy: Vec::new(), next_tick: now, next_sweep: now, next_timer: now }
    }

    pub fn get(&self, id: LaneSetId) -> Option<&LaneSet> {
        self.entries.get(id.index())?.lane_set.as_ref()
    }

    pub fn iter(&self) -> impl Iterator<Item = &LaneSet> {
        self.entries.iter().filter_map(|entry| entry.lane_set.as_ref())
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (LaneSetId, &mut LaneSet)> {
        (0..).map(LaneSetId).zip(&mut self.entries).filter_map(|(id, entry)| Some((id, entry.lane_set.as_mut()?)))
    }

    /// `None` if the id is taken.
    pub fn insert(&mut self, id: LaneSetId, new: impl FnOnce() -> LaneSet) -> Option<&LaneSet> {
        if self.entries.len() <= id.index() {
            self.entries.resize_with(id.index() + 1, Entry::default);
        }
        let vacant @ None = &mut self.entries[id.index()].lane_set else { return None };
        Some(vacant.insert(new()))
    }

    /// Runs `action` on a lane set if it exists. Then forgets it if it is detached, or notes that it has become busy.
    #[inline(always)]
    pub fn with<P>(
        &mut self,
        id: LaneSetId,
        shared: &mut Shared<P>,
        action: impl FnOnce(&mut LaneSet, &mut Shared<P>),
    ) {
        let Some(entry) = self.entries.get_mut(id.index()) else { return };
        let Some(lane_set) = &mut entry.lane_set else { return };
        action(lane_set, shared);
        let env = &mut shared.env;
        if lane_set.is_detached() {
            entry.lane_set = None;
            env.reports.push(Report::Detached { lane_set: id });
        } else if !entry.is_busy && lane_set.is_busy(env.now) {
            entry.is_busy = true;
            if self.busy.is_empty() {
                self.next_tick = env.now + env.timing.tick();
                self.next_timer = self.next_sweep.min(self.next_tick);
            }
            self.busy.push(id);
        }
    }

    /// When [`Self::run_timers`] has something to do.
    #[inline]
    pub fn deadline(&self) -> Option<Instant> {
        (!self.entries.is_empty()).then_some(self.next_timer)
    }

    pub fn run_timers<P: Provider>(&mut self, shared: &mut Shared<P>) {
        let now = shared.env.now;
        if !self.busy.is_empty() && now >= self.next_tick {
            self.next_tick = now + shared.env.timing.tick();
            self.tick_busy(shared);
        }
        if now >= self.next_sweep {
            self.next_sweep = now + shared.env.idle_ping_interval / SWEEPS_PER_IDLE_PING;
            self.sweep_idle(shared);
        }
        self.next_timer = if self.busy.is_empty() { self.next_sweep } else { self.next_sweep.min(self.next_tick) };
    }

    fn tick_busy<P: Provider>(&mut self, shared: &mut Shared<P>) {
        self.busy.retain(|id| {
            let entry = &mut self.entries[id.index()];
            entry.is_busy = entry.lane_set.as_mut().is_some_and(|lane_set| lane_set.tick(shared));
            entry.is_busy
        });
    }

    fn sweep_idle<P: Provider>(&mut self, shared: &mut Shared<P>) {
        while self.entries.last().is_some_and(|entry| entry.lane_set.is_none() && !entry.is_busy) {
            self.entries.pop();
        }
        for (id, entry) in (0..).map(LaneSetId).zip(&mut self.entries) {
            if let Some(lane_set) = &mut entry.lane_set
                && !entry.is_busy
                && lane_set.tick(shared)
            {
                entry.is_busy = true;
                self.busy.push(id);
            }
        }
    }
}
