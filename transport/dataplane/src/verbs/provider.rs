//! All the verbs connections of one member, as its worker drives them.
//!
//! Nothing here blocks. A poll looks at the completion queues, of which a member has few, and at the connections that
//! have something to do. Idle connections cost nothing.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use laneway_engine::frame::{Frame, RemoteKey};
use laneway_engine::provider::{Chunk, Completion, FlowLimits, Outcome, Provider, Registration, ResourceCounts, Write};
use laneway_engine::{ConnectionId, Fault};
use laneway_ipc::bulk::RegistrationError;
use laneway_ipc::{Block, BlockId};

use super::completion_queue::{WcBuffer, WorkCompletion};
use super::connection::{Connection, FLOW_LIMITS, Misplaced};
use super::mr_cache::MrCache;
use super::mr_scopes::{RegistrationPlan, ScopeId};
use super::mw_pool::MwPool;
use super::shared_cq::CqReservation;
use super::watched_cqs::{WatchedCq, WatchedCqs};
use super::work_request::ReceiveBatch;
use super::wr_id::WrKind;
use crate::blocking::{BlockingTasks, SpawnFence};
use crate::poller::Poller;
use crate::route::Distances;

/// A poll leaves a completion queue once it has this much to report from it.
const POLL_BUDGET: usize = 128;

#[derive(Default)]
enum Entry {
    #[default]
    Empty,
    Live {
        connection: Connection,
        scope: ScopeId,
        /// Whether it is in [`Table::busy`].
        busy: bool,
    },
    /// The fence thread has the connection.
    Fencing,
}

#[derive(Default)]
struct Table {
    /// By [`ConnectionId::index`].
    entries: Vec<Entry>,
    /// The connections that may have something to post.
    busy: Vec<ConnectionId>,
}

impl Table {
    fn entry(&mut self, id: ConnectionId) -> &mut Entry {
        if self.entries.len() <= id.index() {
            self.entries.resize_with(id.index() + 1, Entry::default);
        }
        &mut self.entries[id.index()]
    }

    /// Gives a connection, and has the next flush look at it.
    #[inline(always)]
    fn touch(&mut self, id: ConnectionId) -> Option<&mut Connection> {
        self.touch_with_scope(id).map(|(connection, _)| connection)
    }

    #[inline(always)]
    fn touch_with_scope(&mut self, id: ConnectionId) -> Option<(&mut Connection, ScopeId)> {
        let Entry::Live { connection, scope, busy } = self.entries.get_mut(id.index())? else { return None };
        if !*busy {
            *busy = true;
            self.busy.push(id);
        }
        Some((connection, *scope))
    }

    /// Posts what the busy connections have.
    #[inline(always)]
    fn post(&mut self, batch: &mut ReceiveBatch, completions: &mut Vec<Completion>) {
        for &id in &self.busy {
            if let Some(Entry::Live { connection, busy, .. }) = self.entries.get_mut(id.index()) {
                *busy = false;
                if let Err(fault) = connection.post(batch) {
                    report(completions, id, connection.fail(fault));
                }
            }
        }
        self.busy.clear();
    }

    /// For the usual completion: a receive that has brought a message. False if it needs a closer look.
    #[inline]
    fn take_message(&mut self, id: ConnectionId) -> bool {
        let Some(Entry::Live { connection, .. }) = self.entries.get_mut(id.index()) else { return false };
        let is_taken = connection.on_message();
        if connection.needs_receives() {
            self.touch(id);
        }
        is_taken
    }
}

#[cold]
fn refuse(completions: &mut Vec<Completion>, id: ConnectionId, connection: &mut Connection, Misplaced(why): Misplaced) {
    report(completions, id, connection.fail(Fault::permanent(why)));
}

fn report(completions: &mut Vec<Completion>, connection: ConnectionId, outcome: Option<Outcome>) {
    if let Some(outcome) = outcome {
        Completion { connection, outcome }.add_to(completions);
    }
}

/// Dropping it fences the connections that it still has, there and then, which may block.
pub(crate) struct VerbsProvider {
    cqs: WatchedCqs,
    table: Table,
    pub(super) mrs: MrCache,
    pub(super) windows: MwPool,
    spawn_fence: SpawnFence,
    tasks: BlockingTasks,
    /// What happened outside a poll.
    pending: Vec<Completion>,
    batch: ReceiveBatch,
    wc_buffer: Box<WcBuffer>,
}

impl VerbsProvider {
    pub fn new(poller: Poller, spawn_fence: SpawnFence, tasks: BlockingTasks) -> Self {
        Self {
            cqs: WatchedCqs::new(poller),
            table: Table::default(),
            mrs: MrCache::new(),
            windows: MwPool::new(),
            spawn_fence,
            tasks,
            pending: Vec::new(),
            batch: ReceiveBatch::default(),
            wc_buffer: Box::new(WcBuffer::new()),
        }
    }

    pub fn has_unflushed(&self) -> bool {
        !self.table.busy.is_empty()
    }

    /// The fence thread has stopped the connection's queue pair.
    pub fn on_fenced(&mut self, id: ConnectionId) {
        if let entry @ Entry::Fencing = self.table.entry(id) {
            *entry = Entry::Empty;
            report(&mut self.pending, id, Some(Outcome::Fenced));
        }
    }

    pub fn register_ahead(&mut self, plan: RegistrationPlan) {
        self.mrs.follow(plan, &self.tasks);
    }

    pub fn set_distances(&mut self, block: BlockId, distances: Distances) {
        self.mrs.set_distances(block, distances);
    }

    /// Asks for a wake-up at the next completion. The worker may sleep if a poll after this reports nothing.
    pub fn arm(&mut self) {
        self.cqs.arm();
    }

    /// The completion channel with this number is readable. A poll must follow.
    pub fn readable(&mut self, number: u32) {
        self.cqs.on_readable(number);
    }

    /// The access flags of the MR that a connection has for the start of a block.
    #[cfg(test)]
    pub(super) fn access(&mut self, id: ConnectionId, block: BlockId) -> super::memory_registration::Access {
        let (_, scope) = self.table.touch_with_scope(id).unwrap();
        self.mrs.get(scope, block, 0).unwrap().mr.access
    }

    /// Takes what has happened outside a poll, and on other threads.
    #[inline(never)]
    fn collect(&mut self, completions: &mut Vec<Completion>) {
        completions.append(&mut self.pending);
        self.mrs.collect(&self.tasks, completions);
        self.windows.collect(&self.tasks, completions);
    }

    /// Completions make room for the backlog and use up receives, yet may report nothing that leads to a flush.
    #[inline(never)]
    fn follow_up(&mut self, completions: &mut Vec<Completion>) {
        for &id in &self.table.busy {
            if let Some(Entry::Live { connection, .. }) = self.table.entries.get_mut(id.index()) {
                report(completions, id, connection.report_flush());
            }
        }
        self.table.post(&mut self.batch, completions);
    }

    #[inline(always)]
    fn poll_cqs(&mut self, completions: &mut Vec<Completion>) {
        let Self { cqs, table, windows, tasks, wc_buffer, .. } = self;
        for watched in cqs.iter_mut() {
            let reservations = &watched.queue.reservations;
            if reservations.start_draining() {
                watched.draining = true;
            }

            // Completions with nothing to report do not count. The worker would take a silent poll for an empty queue,
            // and sleep on completions that send no notification. The loop ends, since no receive is posted during it.
            let mut enough = completions.len() + POLL_BUDGET;
            let mut emptied = false;
            while !emptied && completions.len() < enough {
                let wcs = match watched.queue.cq.poll(wc_buffer) {
                    Ok(wcs) => wcs,
                    Err(error) => {
                        watched.fail("poll", &error);
                        break;
                    }
                };
                emptied = wcs.len() < WcBuffer::LEN.into();
                for wc in wcs {
                    if let Some(immediate) = wc.immediate.filter(|_| !wc.has_failed())
                        && let Some(connection) = watched.connection(WrKind::from_id(wc.id).0)
                        && table.take_message(connection)
                    {
                        completions
                            .push(Completion { connection, outcome: Outcome::Written { immediate, len: wc.len } });
                    } else if complete(wc, watched, table, windows, tasks, completions) {
                        enough = usize::MAX;
                    }
                }
            }
            if emptied && watched.draining {
                watched.draining = false;
                reservations.drained();
            }
            if reservations.take_fault_signal() {
                for id in watched.connections() {
                    report(completions, id, table.touch(id).and_then(Connection::check_events));
                }
            }
        }
    }

    /// Handles what happened to a connection on its way to the worker.
    fn catch_up(&mut self, id: ConnectionId, early: &[WorkCompletion]) {
        let Some(connection) = self.table.touch(id) else { return };
        for wc in early {
            let (_, kind) = WrKind::from_id(wc.id);
            report(&mut self.pending, id, connection.complete(kind, wc));
        }
        report(&mut self.pending, id, connection.check_events().or_else(|| connection.report_flush()));
    }
}

/// Handles any completion, and says whether its connection has been flushed.
#[inline(never)]
fn complete(
    wc: WorkCompletion,
    watched: &WatchedCq,
    table: &mut Table,
    windows: &mut MwPool,
    tasks: &BlockingTasks,
    completions: &mut Vec<Completion>,
) -> bool {
    let ((tag, kind), wc) = (WrKind::from_id(wc.id), &wc);
    let Some((id, connection)) = watched.connection(tag).and_then(|id| Some((id, table.touch(id)?))) else {
        watched.queue.reservations.keep_if_early(tag, *wc);
        return false;
    };
    if wc.has_failed() {
        for outcome in connection.blame_chunk(kind, wc).into_iter().flatten() {
            report(completions, id, Some(outcome));
        }
    }
    report(completions, id, connection.complete(kind, wc));
    if let WrKind::Send { .. } = kind {
        connection.retire_sends(windows, tasks, |outcome| report(completions, id, Some(outcome)));
    }
    connection.is_flushed()
}

impl Provider for VerbsProvider {
    type Connection = Connection;

    fn add(&mut self, id: ConnectionId, mut connection: Connection) -> RemoteKey {
        if !matches!(self.table.entry(id), Entry::Empty) {
            let fault = Fault::transient("a lane got a new connection before its last was fenced");
            report(&mut self.pending, id, Some(Outcome::Failed(fault)));
            return RemoteKey::default();
        }
        if let Err(error) = self.cqs.add(id, connection.reservation()) {
            let fault = Fault::transient(format!("cannot watch a completion channel: {error}"));
            report(&mut self.pending, id, connection.fail(fault));
        }
        let inbox = connection.inbox();
        let CqReservation { queue, tag } = connection.reservation();
        let early = queue.reservations.take_early(*tag);
        let scope = self.mrs.add_connection(connection.device(), connection.policy());
        *self.table.entry(id) = Entry::Live { connection, scope, busy: false };
        self.catch_up(id, &early);
        inbox
    }

    fn set_remote_inbox(&mut self, id: ConnectionId, key: RemoteKey) {
        if let Some(connection) = self.table.touch(id) {
            connection.set_remote_inbox(key);
        }
    }

    #[inline(never)]
    fn write(&mut self, id: ConnectionId, write: Write) {
        if let Some(connection) = self.table.touch(id)
            && let Err(misplaced) = connection.write(write)
        {
            refuse(&mut self.pending, id, connection, misplaced);
        }
    }

    fn send(&mut self, id: ConnectionId, frame: &Frame) {
        if let Some(connection) = self.table.touch(id) {
            connection.send(frame);
        }
    }

    fn flow_limits(&self, id: ConnectionId) -> FlowLimits {
        match self.table.entries.get(id.index()) {
            Some(Entry::Live { connection, .. }) => connection.flow_limits(),
            _ => FLOW_LIMITS,
        }
    }

    fn retransmission_time(&self, id: ConnectionId) -> Duration {
        match self.table.entries.get(id.index()) {
            Some(Entry::Live { connection, .. }) => connection.retransmission_time(),
            _ => Duration::ZERO,
        }
    }

    fn request_acknowledgement(&mut self, id: ConnectionId) -> bool {
        self.table.touch(id).map(Connection::request_acknowledgement).is_some()
    }

    fn add_block(&mut self, block: &Arc<Block>) {
        self.mrs.add_block(block, &self.tasks);
    }

    fn distance(&self, id: ConnectionId, block: &Block) -> u8 {
        match self.table.entries.get(id.index()) {
            Some(Entry::Live { scope, .. }) => self.mrs.distance(*scope, block.id),
            _ => 0,
        }
    }

    fn flush_writes(&mut self, id: ConnectionId, last_byte: RemoteKey) {
        if let Some(connection) = self.table.touch(id) {
            connection.flush_writes(last_byte);
        }
    }

    fn register(&mut self, id: ConnectionId, block: &Arc<Block>, offset: u64) -> Registration {
        match self.table.entries.get(id.index()) {
            Some(Entry::Live { scope, .. }) => self.mrs.register(*scope, id, block, offset, &self.tasks),
            _ => Registration::Pending,
        }
    }

    fn deregister(&mut self, block: BlockId) {
        self.mrs.deregister(block, &self.tasks, &mut self.pending);
    }

    fn transfer(&mut self, id: ConnectionId, block: &Arc<Block>, chunks: &[Chunk]) {
        let Some((connection, scope)) = self.table.touch_with_scope(id) else { return };
        let block_mr = chunks.first().and_then(|first| self.mrs.get(scope, block.id, first.offset));
        if let Err(misplaced) = connection.transfer(block_mr, chunks) {
            refuse(&mut self.pending, id, connection, misplaced);
        }
    }

    fn grant_key(
        &mut self,
        id: ConnectionId,
        block: &Arc<Block>,
        range: Range<u64>,
        writable: bool,
    ) -> Result<Option<RemoteKey>, RegistrationError> {
        let Some((connection, scope)) = self.table.touch_with_scope(id) else { return Ok(None) };
        let block_mr = self.mrs.get(scope, block.id, range.start);
        connection.grant_key(id, block_mr, range, writable, &mut self.windows, &self.tasks)
    }

    fn invalidate_key(&mut self, id: ConnectionId, rkey: u32) -> bool {
        let Some(connection) = self.table.touch(id) else { return false };
        connection.invalidate_key(rkey, &mut self.windows, &self.tasks, |outcome| {
            report(&mut self.pending, id, Some(outcome))
        })
    }

    fn release_key(&mut self, id: ConnectionId, rkey: u32) {
        let Some(connection) = self.table.touch(id) else { return };
        connection
            .release_key(rkey, &mut self.windows, &self.tasks, |outcome| report(&mut self.pending, id, Some(outcome)));
    }

    fn resource_counts(&self) -> ResourceCounts {
        let send_entries = |entry: &Entry| match entry {
            Entry::Live { connection, .. } => connection.send_entries(),
            Entry::Empty | Entry::Fencing => 0,
        };
        let windows = self.windows.count();
        ResourceCounts {
            registrations: self.mrs.count(),
            windows,
            windows_in_use: windows - self.windows.idle(),
            send_entries: self.table.entries.iter().map(send_entries).sum(),
        }
    }

    #[inline(always)]
    fn flush(&mut self) {
        self.table.post(&mut self.batch, &mut self.pending);
    }

    #[inline(always)]
    fn poll(&mut self, completions: &mut Vec<Completion>) {
        if !self.pending.is_empty() || self.mrs.is_awaiting() || self.windows.is_awaiting {
            self.collect(completions);
        }
        self.poll_cqs(completions);
        if self.has_unflushed() {
            self.follow_up(completions);
        }
    }

    fn fence(&mut self, id: ConnectionId) {
        self.pending.retain(|completion| completion.connection != id);
        match std::mem::replace(self.table.entry(id), Entry::Fencing) {
            Entry::Live { connection, scope, .. } => {
                self.cqs.remove(connection.reservation());
                self.mrs.remove_connection(scope, &self.tasks);
                self.windows.remove_connection(connection.device(), id);
                if !self.mrs.has_connections_on(connection.device()) {
                    self.windows.remove_device(connection.device(), &self.tasks);
                }
                (self.spawn_fence)(id, Box::new(move || Box::new(connection.fence())));
            }
            Entry::Empty => self.on_fenced(id),
            Entry::Fencing => {}
        }
    }
}
