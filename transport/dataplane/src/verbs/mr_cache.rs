//! The memory registrations (MRs) of one member's blocks, on all its devices.
//!
//! Blocking tasks register blocks in parallel, a large one as several MRs. They begin when the block comes, on the
//! planned devices that are nearest to it, and on any other device at the block's first use there. An MR leaves the
//! cache with its block or its scope. Chunks and keys hold the MRs that they use, so one outlives its entry here if it
//! must. The worker itself never deregisters anything.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::RangeInclusive;
use std::sync::{Arc, mpsc};

use laneway_engine::ConnectionId;
use laneway_engine::provider::{Completion, Registration};
use laneway_ipc::bulk::RegistrationError;
use laneway_ipc::{Block, BlockId};
use rustix::io::Errno;

use super::allocation::{Counter, RecentFailure, notify, registration_error};
use super::block_mr::BlockMr;
use super::faults::memlock_limit;
use super::member_device::MemberDevice;
use super::mr_scopes::{RegistrationPlan, ScopeId, Scopes};
use super::policy::Policy;
use crate::blocking::BlockingTasks;
use crate::route::Distances;

/// With this many tasks under way, only an MR that a connection waits for starts another.
const TASKS_AHEAD: usize = 8;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct MrId {
    block: BlockId,
    scope: usize,
    /// Where the MR starts in the block.
    start: u64,
}

impl MrId {
    fn holding(scope: ScopeId, block: BlockId, offset: u64) -> Self {
        Self { block, scope: scope.index, start: offset & !(scope.mr_bytes - 1) }
    }

    fn all_of(block: BlockId) -> RangeInclusive<Self> {
        Self { block, scope: 0, start: 0 }..=Self { block, scope: usize::MAX, start: u64::MAX }
    }
}

enum State {
    Pending { task: u64, waiting: BTreeSet<ConnectionId> },
    Ready(Arc<BlockMr>),
    Refused(RecentFailure),
}

type TaskResult = (MrId, u64, Result<BlockMr, RegistrationError>);

struct KnownBlock {
    block: Arc<Block>,
    /// The scopes in which all of it has been, or is being, registered.
    scopes: Vec<ScopeId>,
}

pub(super) struct MrCache {
    pub scopes: Scopes,
    blocks: BTreeMap<BlockId, KnownBlock>,
    /// For the blocks in a GPU whose place is known.
    distances: BTreeMap<BlockId, Distances>,
    entries: BTreeMap<MrId, State>,
    /// What is left to register ahead: of a block in a scope, all from this offset on. They take turns.
    ahead: VecDeque<(ScopeId, BlockId, u64)>,
    sender: mpsc::Sender<TaskResult>,
    results: mpsc::Receiver<TaskResult>,
    tasks_started: u64,
    tasks_running: usize,
    counter: Counter,
}

impl MrCache {
    pub fn new() -> Self {
        let (sender, results) = mpsc::channel();
        Self {
            scopes: Scopes::new(),
            blocks: BTreeMap::new(),
            distances: BTreeMap::new(),
            entries: BTreeMap::new(),
            ahead: VecDeque::new(),
            sender,
            results,
            tasks_started: 0,
            tasks_running: 0,
            counter: Counter::default(),
        }
    }

    /// This includes the MRs that other threads are still making or destroying.
    pub fn count(&self) -> u64 {
        self.counter.count()
    }

    pub fn has_connections_on(&self, device: &Arc<MemberDevice>) -> bool {
        self.scopes.iter().any(|scope| scope.connections > 0 && Arc::ptr_eq(&scope.device, device))
    }

    pub fn add_connection(&mut self, device: &Arc<MemberDevice>, policy: Policy) -> ScopeId {
        let scope = self.scopes.find_or_add(device, policy);
        scope.connections += 1;
        scope.id
    }

    /// A registration that it waited for may still say that it has ended, which does no harm.
    pub fn remove_connection(&mut self, scope: ScopeId, tasks: &BlockingTasks) {
        if let Some(scope) = self.scopes.get_mut(scope) {
            scope.connections -= 1;
        }
        self.drop_ended_scopes(tasks);
    }

    fn drop_ended_scopes(&mut self, tasks: &BlockingTasks) {
        for scope in self.scopes.take_ended() {
            self.ahead.retain(|(of, ..)| *of != scope.id);
            for known in self.blocks.values_mut() {
                known.scopes.retain(|of| *of != scope.id);
            }
            let entries: Vec<_> = self.entries.extract_if(.., |id, _| id.scope == scope.id.index).collect();
            tasks.discard((entries, scope));
        }
    }

    pub fn follow(&mut self, plan: RegistrationPlan, tasks: &BlockingTasks) {
        self.scopes.follow(&plan);
        tasks.discard(plan);
        self.drop_ended_scopes(tasks);
        for block in Vec::from_iter(self.blocks.keys().copied()) {
            self.queue_planned(block);
        }
        self.start_ahead(tasks);
    }

    pub fn set_distances(&mut self, block: BlockId, distances: Distances) {
        self.distances.insert(block, distances);
    }

    pub fn distance(&self, scope: ScopeId, block: BlockId) -> u8 {
        let Some(distances) = self.distances.get(&block) else { return 0 };
        distances.get(self.scopes.get(scope).device.name()).copied().unwrap_or(u8::MAX)
    }

    pub fn add_block(&mut self, block: &Arc<Block>, tasks: &BlockingTasks) {
        self.blocks.insert(block.id, KnownBlock { block: Arc::clone(block), scopes: Vec::new() });
        self.queue_planned(block.id);
        self.start_ahead(tasks);
    }

    fn queue_planned(&mut self, block: BlockId) {
        // Each MR of host memory counts against a memlock limit, so under one none is made where no lane may need it.
        let is_host = self.blocks.get(&block).is_some_and(|known| known.block.shared().is_some());
        let is_limited = is_host && memlock_limit().is_some();
        let planned = self.scopes.iter().filter(|scope| scope.is_planned && (scope.connections > 0 || !is_limited));
        let planned: Vec<_> = planned.map(|scope| (self.distance(scope.id, block), scope.id)).collect();
        let least = planned.iter().map(|(distance, _)| *distance).min();
        for (_, scope) in planned.into_iter().filter(|(distance, _)| Some(*distance) == least) {
            self.queue(scope, block);
        }
    }

    fn queue(&mut self, scope: ScopeId, block: BlockId) {
        if let Some(known) = self.blocks.get_mut(&block).filter(|known| !known.scopes.contains(&scope)) {
            known.scopes.push(scope);
            self.ahead.push_back((scope, block, 0));
        }
    }

    fn start_ahead(&mut self, tasks: &BlockingTasks) {
        let mut postponed = Vec::new();
        while self.tasks_running < TASKS_AHEAD
            && let Some((scope, block, start)) = self.ahead.pop_front()
        {
            let known = self.blocks.get(&block).filter(|known| start < known.block.len);
            let Some(block) = known.map(|known| Arc::clone(&known.block)) else { continue };
            // The kernel maps a dma-buf under its lock, so a second task would only delay one that a lane waits for.
            let is_pending = |(_, state): (_, &State)| matches!(state, State::Pending { .. });
            if block.shared().is_none() && self.entries.range(MrId::all_of(block.id)).any(is_pending) {
                postponed.push((scope, block.id, start));
                continue;
            }
            let id = MrId::holding(scope, block.id, start);
            match self.entries.get(&id) {
                None => self.start(scope, id, &block, None, tasks),
                Some(State::Refused(failure)) => self.start(scope, id, &block, Some(failure.error), tasks),
                Some(State::Pending { .. } | State::Ready(_)) => {}
            }
            self.ahead.push_back((scope, block.id, start.saturating_add(scope.mr_bytes)));
        }
        self.ahead.extend(postponed);
    }

    /// The MR that holds `offset`, if it is registered.
    pub fn get(&self, scope: ScopeId, block: BlockId, offset: u64) -> Option<&Arc<BlockMr>> {
        match self.entries.get(&MrId::holding(scope, block, offset))? {
            State::Ready(block_mr) => Some(block_mr),
            State::Pending { .. } | State::Refused(_) => None,
        }
    }

    /// Has the MR that holds `offset` registered, unless it is already. `connection` is told when that has ended.
    pub fn register(
        &mut self,
        scope: ScopeId,
        connection: ConnectionId,
        block: &Arc<Block>,
        offset: u64,
        tasks: &BlockingTasks,
    ) -> Registration {
        if offset >= block.len {
            return Registration::Refused(registration_error(&Errno::INVAL.into()));
        }
        let id = MrId::holding(scope, block.id, offset);
        match self.entries.get(&id) {
            Some(State::Ready(block_mr)) => {
                return Registration::Ready { range: block_mr.range.clone(), needs_flush: block_mr.needs_flush() };
            }
            Some(State::Refused(failure)) if failure.is_current() => return Registration::Refused(failure.error),
            Some(State::Refused(failure)) => self.start(scope, id, block, Some(failure.error), tasks),
            None => {
                self.start(scope, id, block, None, tasks);
                self.queue(scope, block.id);
                self.start_ahead(tasks);
            }
            Some(State::Pending { .. }) => {}
        }
        if let Some(State::Pending { waiting, .. }) = self.entries.get_mut(&id) {
            waiting.insert(connection);
        }
        Registration::Pending
    }

    /// Starts the task that registers an MR.
    fn start(
        &mut self,
        scope: ScopeId,
        id: MrId,
        block: &Arc<Block>,
        last_error: Option<RegistrationError>,
        tasks: &BlockingTasks,
    ) {
        let range = id.start..block.len.min(id.start.saturating_add(scope.mr_bytes));
        let scope = self.scopes.get(scope);
        let device = Arc::clone(&scope.device);
        let policy = scope.policy;
        let block = Arc::clone(block);
        let counted = self.counter.add();
        let sender = self.sender.clone();
        self.tasks_started += 1;
        self.tasks_running += 1;
        let task = self.tasks_started;
        tasks.spawn_in_parallel(move || {
            // If the member has gone, the MR ends here.
            let _ = sender.send((id, task, BlockMr::register(&device, policy, &block, range, counted, last_error)));
        });
        self.entries.insert(id, State::Pending { task, waiting: BTreeSet::new() });
    }

    pub fn is_awaiting(&self) -> bool {
        self.tasks_running > 0
    }

    /// Takes in the MRs whose tasks have ended.
    pub fn collect(&mut self, tasks: &BlockingTasks, completions: &mut Vec<Completion>) {
        while self.tasks_running > 0
            && let Ok((id, ended, result)) = self.results.try_recv()
        {
            self.tasks_running -= 1;
            match self.entries.get_mut(&id) {
                Some(State::Pending { task, waiting }) if *task == ended => {
                    notify(std::mem::take(waiting), completions);
                    let state = match result {
                        Ok(block_mr) => {
                            // After a failure, this lets the rest of the block go on.
                            let scope = self.scopes.iter().map(|scope| scope.id).find(|it| it.index == id.scope);
                            scope.into_iter().for_each(|scope| self.queue(scope, id.block));
                            State::Ready(Arc::new(block_mr))
                        }
                        Err(error) => {
                            if let Some(known) = self.blocks.get_mut(&id.block) {
                                known.scopes.retain(|scope| scope.index != id.scope);
                            }
                            self.ahead.retain(|&(scope, block, _)| (scope.index, block) != (id.scope, id.block));
                            State::Refused(RecentFailure::new(error))
                        }
                    };
                    self.entries.insert(id, state);
                }
                _ => tasks.discard(result),
            }
            self.start_ahead(tasks);
        }
    }

    /// Forgets a block on every device. The member may give its id to another block at once.
    pub fn deregister(&mut self, block: BlockId, tasks: &BlockingTasks, completions: &mut Vec<Completion>) {
        self.distances.remove(&block);
        self.ahead.retain(|(_, of, _)| *of != block);
        if let Some(known) = self.blocks.remove(&block) {
            tasks.release(known.block);
        }
        for (_, state) in self.entries.extract_if(MrId::all_of(block), |_, _| true) {
            match state {
                State::Ready(block_mr) => tasks.release(block_mr),
                State::Refused(_) => {}
                State::Pending { waiting, .. } => notify(waiting, completions),
            }
        }
    }
}
