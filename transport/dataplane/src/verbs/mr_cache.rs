//! The memory registrations (MRs) of one member's blocks, on all its devices.
//!
//! A block is registered on a device at its first use there, by a blocking task, and a large block as several MRs. An
//! MR leaves the cache with its block, or with the last connection that could use it. Chunks and keys hold the MRs that
//! they use, so one outlives its entry here if it must. The worker itself never deregisters anything.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::{Arc, mpsc};

use laneway_engine::ConnectionId;
use laneway_engine::provider::{Completion, Registration};
use laneway_ipc::bulk::RegistrationError;
use laneway_ipc::{Block, BlockId, format_size};
use rustix::io::Errno;

use super::allocation::{Counted, Counter, RecentFailure, notify, registration_error};
use super::faults;
use super::member_device::MemberDevice;
use super::memory_registration::{Access, Mr, Sge};
use super::policy::{Policy, Refusal};
use crate::blocking::BlockingTasks;
use crate::route::Usage;

/// An MR is no longer than one memory window may span, which on mlx5 is 2 GiB.
const MAX_MR_BYTES: u64 = 1 << 30;

/// The MR of one range of a block.
pub(super) struct BlockMr {
    pub mr: Mr,
    range: Range<u64>,
    _counted: Counted,
}

impl BlockMr {
    /// Takes an offset in the block. `None` if there are no bytes, or they leave the MR.
    pub fn sge(&self, offset: u64, len: u64) -> Option<Sge> {
        let offset = offset.checked_sub(self.range.start).filter(|_| len > 0)?;
        self.mr.sge(offset.try_into().ok()?, len.try_into().ok()?)
    }

    /// Whether a peer's write may be acknowledged before it is in this memory.
    pub fn needs_flush(&self) -> bool {
        !self.mr.is_mapped() || self.mr.access.has(Access::RELAXED_ORDERING)
    }
}

/// Names a [`Scope`] for as long as it has a connection.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ScopeId {
    index: usize,
    /// The size of the MRs in that scope. It is a power of two, so that they meet at the edges of pages.
    mr_bytes: u64,
}

/// The connections that share MRs, because they are on one device and have one policy.
struct Scope {
    device: Arc<MemberDevice>,
    policy: Policy,
    connections: usize,
}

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
}

enum State {
    /// This is its key in [`MrCache::pending`].
    Pending(u64),
    Ready(Arc<BlockMr>),
    Refused(RecentFailure),
}

struct PendingMr {
    id: MrId,
    result: mpsc::Receiver<Result<BlockMr, RegistrationError>>,
    waiting: BTreeSet<ConnectionId>,
}

pub(super) struct MrCache {
    scopes: Vec<Option<Scope>>,
    entries: BTreeMap<MrId, State>,
    /// In the order of their tasks, which is the order in which they end.
    pending: BTreeMap<u64, PendingMr>,
    tasks_started: u64,
    counter: Counter,
    /// Only tests lower it. It holds for the scopes that are made afterwards.
    pub max_mr_bytes: u64,
}

impl MrCache {
    pub fn new() -> Self {
        Self {
            scopes: Vec::new(),
            entries: BTreeMap::new(),
            pending: BTreeMap::new(),
            tasks_started: 0,
            counter: Counter::default(),
            max_mr_bytes: MAX_MR_BYTES,
        }
    }

    /// This includes the MRs that other threads are still making or destroying.
    pub fn count(&self) -> u64 {
        self.counter.count()
    }

    pub fn has_connections_on(&self, device: &Arc<MemberDevice>) -> bool {
        self.scopes.iter().flatten().any(|scope| Arc::ptr_eq(&scope.device, device))
    }

    pub fn add_connection(&mut self, device: &Arc<MemberDevice>, policy: Policy) -> ScopeId {
        let fits = |scope: &Scope| Arc::ptr_eq(&scope.device, device) && scope.policy == policy;
        let existing = self.scopes.iter().position(|scope| scope.as_ref().is_some_and(fits));
        let index = existing.or_else(|| self.scopes.iter().position(Option::is_none)).unwrap_or(self.scopes.len());
        if index == self.scopes.len() {
            self.scopes.push(None);
        }
        let scope =
            self.scopes[index].get_or_insert_with(|| Scope { device: Arc::clone(device), policy, connections: 0 });
        scope.connections += 1;
        ScopeId { index, mr_bytes: 1 << device.limits().registration_bytes.clamp(1, self.max_mr_bytes).ilog2() }
    }

    pub fn remove_connection(&mut self, scope: ScopeId, connection: ConnectionId, tasks: &BlockingTasks) {
        for pending in self.pending.values_mut() {
            pending.waiting.remove(&connection);
        }
        let Some(shared) = &mut self.scopes[scope.index] else { return };
        shared.connections -= 1;
        if shared.connections == 0 {
            let entries: Vec<_> = self.entries.extract_if(.., |id, _| id.scope == scope.index).collect();
            let pending: Vec<_> = self.pending.extract_if(.., |_, pending| pending.id.scope == scope.index).collect();
            tasks.discard((entries, pending, self.scopes[scope.index].take()));
        }
    }

    /// The MR that holds `offset`, if it is registered.
    pub fn get(&self, scope: ScopeId, block: BlockId, offset: u64) -> Option<&Arc<BlockMr>> {
        match self.entries.get(&MrId::holding(scope, block, offset))? {
            State::Ready(block_mr) => Some(block_mr),
            State::Pending(_) | State::Refused(_) => None,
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
        let task = match self.entries.get(&id) {
            Some(State::Ready(block_mr)) => {
                return Registration::Ready { range: block_mr.range.clone(), needs_flush: block_mr.needs_flush() };
            }
            Some(State::Refused(failure)) if failure.is_current() => return Registration::Refused(failure.error),
            Some(State::Refused(failure)) => self.start(scope, id, block, Some(failure.error), tasks),
            None => self.start(scope, id, block, None, tasks),
            Some(State::Pending(task)) => *task,
        };
        if let Some(pending) = self.pending.get_mut(&task) {
            pending.waiting.insert(connection);
        }
        Registration::Pending
    }

    /// Starts the task that registers an MR, and gives its number. A failure is logged unless it repeats `last_error`.
    fn start(
        &mut self,
        scope: ScopeId,
        id: MrId,
        block: &Arc<Block>,
        last_error: Option<RegistrationError>,
        tasks: &BlockingTasks,
    ) -> u64 {
        let range = id.start..block.len.min(id.start.saturating_add(scope.mr_bytes));
        let scope = self.scopes[scope.index].as_ref().expect("a scope lasts as long as its connections");
        let device = Arc::clone(&scope.device);
        let policy = scope.policy;
        let block = Arc::clone(block);
        let counted = self.counter.add();
        let result = tasks.spawn(move || match register(&device, policy, &block, &range) {
            Ok(mr) => Ok(BlockMr { mr, range, _counted: counted }),
            Err(refusal) => {
                let (error, text) = explain(device.name(), &block, &range, &refusal);
                if last_error != Some(error) {
                    tracing::warn!(block = block.id.0, "{text}");
                }
                Err(error)
            }
        });
        self.tasks_started += 1;
        self.pending.insert(self.tasks_started, PendingMr { id, result, waiting: BTreeSet::new() });
        self.entries.insert(id, State::Pending(self.tasks_started));
        self.tasks_started
    }

    /// Takes in the MRs whose tasks have ended.
    pub fn collect(&mut self, completions: &mut Vec<Completion>) {
        while !self.pending.is_empty()
            && let Some(oldest) = self.pending.first_entry()
            && let Ok(result) = oldest.get().result.try_recv()
        {
            let PendingMr { id, waiting, .. } = oldest.remove();
            let state = match result {
                Ok(block_mr) => State::Ready(Arc::new(block_mr)),
                Err(error) => State::Refused(RecentFailure::new(error)),
            };
            self.entries.insert(id, state);
            notify(waiting, completions);
        }
    }

    /// Forgets a block on every device. The member may give its id to another block at once.
    pub fn deregister(&mut self, block: BlockId, tasks: &BlockingTasks, completions: &mut Vec<Completion>) {
        let of_block = MrId { block, scope: 0, start: 0 }..=MrId { block, scope: usize::MAX, start: u64::MAX };
        for (_, state) in self.entries.extract_if(of_block, |_, _| true) {
            match state {
                State::Ready(block_mr) => tasks.release(block_mr),
                State::Refused(_) => {}
                State::Pending(task) => {
                    let Some(PendingMr { result, waiting, .. }) = self.pending.remove(&task) else { continue };
                    tasks.discard(result);
                    notify(waiting, completions);
                }
            }
        }
    }
}

fn register(device: &MemberDevice, policy: Policy, block: &Arc<Block>, range: &Range<u64>) -> Result<Mr, Refusal> {
    // No window can be bound to a dma-buf. Under `Auto`, the MR's own rkey serves when windows run out.
    let windows = if block.shared().is_some() { policy.windows } else { Usage::Disabled };
    let access = Access::NONE
        .with(Access::WINDOWS, windows != Usage::Disabled)
        .with(Access::PEER_READS_AND_WRITES, windows != Usage::Required);
    let narrow = |offset| usize::try_from(offset).map_err(|_| Refusal::Memory(Errno::OVERFLOW.into()));
    device.register(block, narrow(range.start)?..narrow(range.end)?, access, policy.relaxed_ordering)
}

/// What the member is told, and what is logged.
fn explain(device: &str, block: &Block, range: &Range<u64>, refusal: &Refusal) -> (RegistrationError, String) {
    let action = format!("pin {} of a block of {}", format_size(range.end - range.start), format_size(block.len));
    match refusal {
        Refusal::Memory(error) if block.shared().is_none() && faults::is_unsupported(error) => (
            RegistrationError::DmaBuf,
            format!(
                "cannot {action} on {device}: the device, its driver or the kernel takes no dma-buf ({error}): \
                 copy the data through host memory"
            ),
        ),
        Refusal::Memory(error) | Refusal::Ordering(error) => {
            (registration_error(error), faults::registering(&action, device, refusal).reason)
        }
    }
}
