//! One connected queue pair: the work requests that it posts, and what its completions mean.
//!
//! A message is one RDMA WRITE with immediate data from the outbox, and a frame is one SEND from a private buffer.
//! Either may take any receive at the other end, so every receive has a frame buffer. A chunk is one RDMA READ or
//! WRITE. A key is granted by binding a memory window, and revoked by invalidating it. All of them wait in one backlog,
//! which keeps their order and holds what the send queue has no room for.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use laneway_engine::frame::{Frame, MAX_FRAME, RemoteKey};
use laneway_engine::provider::{Chunk, FlowLimits, Outcome, Write};
use laneway_engine::{ConnectionId, Fault};
use laneway_ipc::SharedMemory;
use laneway_ipc::bulk::RegistrationError;
use rdma_sys::ibv_wc_status::{IBV_WC_SUCCESS, IBV_WC_WR_FLUSH_ERR};
use rustix::io::Errno;

use super::allocation::registration_error;
use super::attributes::Attributes;
use super::backlog::{Backlog, BufferUse, OnCompletion};
use super::block_mr::BlockMr;
use super::completion_queue::WorkCompletion;
use super::faults;
use super::member_device::{MemberDevice, RegionMrs};
use super::memory_registration::{Access, Mr, Sge};
use super::mw_pool::MwPool;
use super::policy::Policy;
use super::queue_pair::{Depths, Qp};
use super::rkeys::{GrantedKeys, KeyActions};
use super::shared_cq::CqReservation;
use super::sq_credits::{self, SqCredits, SqEntry};
use super::work_request::{Operation, ReceiveBatch, SendRequest, post_sends};
use super::wr_id::WrKind;
use crate::blocking::BlockingTasks;

pub(super) const FLOW_LIMITS: FlowLimits = FlowLimits {
    chunk_bytes: 512 << 10,
    bytes_in_flight: 4 << 20,
    bytes_in_flight_beside_calls: 4 << 20,
    chunks_in_flight: 64,
};

/// Fields drop in order. The QP is first, so all that it can touch outlives it.
pub(super) struct Resources {
    pub qp: Qp,
    pub depths: Depths,
    pub reservation: CqReservation,
    /// A buffer for each receive, then one for each entry of the send queue.
    pub frames: Arc<SharedMemory>,
    pub frames_mr: Mr,
    pub region_mrs: Arc<RegionMrs>,
    pub device: Arc<MemberDevice>,
    pub policy: Policy,
    pub largest_message: u32,
    pub retransmission_time: Duration,
}

impl Resources {
    fn buffer(&self, index: usize, len: usize) -> Sge {
        self.frames_mr.sge(index * MAX_FRAME, len).expect("every request has a buffer")
    }

    /// The buffer of an entry of the send queue.
    #[inline(never)]
    fn fill_buffer(&self, entry: u8, buffer_use: BufferUse) -> Sge {
        let index = usize::from(self.depths.receives) + usize::from(entry);
        let BufferUse::Frame(frame) = buffer_use else { return self.buffer(index, 1) };
        let mut scratch = [0; MAX_FRAME];
        let encoded = frame.encode(&mut scratch);
        self.frames.write(index * MAX_FRAME, encoded);
        self.buffer(index, encoded.len())
    }
}

/// A QP in error flushes both its queues, in no order between them, so a flush
/// can come before the completion that tells the cause. Each queue is in order:
/// its first failure is the cause, if that queue has it.
#[derive(Clone, Copy, Debug)]
enum State {
    Live,
    /// A receive was flushed, and a send was posted to bring out the send queue's first failure.
    Draining,
    /// A send was flushed. Only completions that are already queued can still tell more.
    Flushed(WorkCompletion),
    /// The failure has been reported.
    Failed,
}

/// The engine has asked for what it should have refused.
pub(super) struct Misplaced(pub &'static str);

/// A connected queue pair. Dropping it fences it too, and may block.
pub struct Connection(Box<Inner>);

/// Fields drop in order, so the MRs that the backlog and the keys hold outlive the QP and its windows.
struct Inner {
    resources: Resources,
    state: State,
    peer: Option<RemoteKey>,
    backlog: Backlog,
    keys: GrantedKeys,
    credits: SqCredits,
    /// Receives complete in order, so the used buffers are a run that starts here.
    first_used: u16,
    used: u16,
    receive_batch: u16,
}

impl Connection {
    /// Posts all the receives. The QP must be in INIT.
    pub(super) fn new(resources: Resources) -> Result<Self, Fault> {
        let depths = resources.depths;
        let mut inner = Inner {
            resources,
            state: State::Live,
            peer: None,
            backlog: Backlog::default(),
            keys: GrantedKeys::default(),
            credits: SqCredits::new(depths),
            first_used: 0,
            used: depths.receives,
            receive_batch: sq_credits::receive_batch(depths),
        };
        inner.post_receives(&mut ReceiveBatch::default())?;
        Ok(Self(Box::new(inner)))
    }

    /// Reads the queue pair's settings back from the device. This may block.
    pub fn describe(&self) -> Result<Attributes, Fault> {
        let values = self.qp().query(Attributes::QUERY);
        let values =
            values.map_err(|error| Fault::transient(format!("cannot read a queue pair's settings: {error}")))?;
        Ok(Attributes::read(&values))
    }

    /// Fences the connection, and gives what is left of it. Both this and dropping that may block.
    ///
    /// A failover waits for this, so it is one firmware command. Freeing each window is another, and can come later.
    pub(super) fn fence(self) -> Option<Self> {
        self.qp().stop().is_ok().then_some(self)
    }

    pub(super) fn device(&self) -> &Arc<MemberDevice> {
        &self.0.resources.device
    }

    pub(super) fn policy(&self) -> Policy {
        self.0.resources.policy
    }

    pub(super) fn qp(&self) -> &Qp {
        &self.0.resources.qp
    }

    pub(super) fn reservation(&self) -> &CqReservation {
        &self.0.resources.reservation
    }

    pub(super) fn inbox(&self) -> RemoteKey {
        let inbox = &self.0.resources.region_mrs.inbox;
        RemoteKey { address: inbox.address, rkey: inbox.rkey }
    }

    pub(super) fn set_remote_inbox(&mut self, key: RemoteKey) {
        self.0.peer = Some(key);
    }

    #[inline(always)]
    pub(super) fn write(&mut self, Write { offset, len, immediate }: Write) -> Result<(), Misplaced> {
        let bytes = self.0.resources.region_mrs.outbox.sge(offset, len as usize);
        let (Some(bytes), Some(RemoteKey { address, rkey })) = (bytes, self.0.peer) else {
            return Err(Misplaced("a write lay outside the outbox, or came before the peer's key"));
        };
        let to = RemoteKey { address: address.wrapping_add(offset as u64), rkey };
        self.0.backlog.push_message(bytes, to, immediate);
        Ok(())
    }

    pub(super) fn send(&mut self, frame: &Frame) {
        self.0.backlog.push_frame(frame);
    }

    pub(super) fn request_acknowledgement(&mut self) {
        self.0.backlog.await_last_frame();
    }

    pub(super) fn flush_writes(&mut self, last_byte: RemoteKey) {
        self.0.backlog.push_flush(last_byte);
    }

    pub(super) fn retransmission_time(&self) -> Duration {
        self.0.resources.retransmission_time
    }

    /// Posts as much of the backlog as there is room for, and the used receives if they make a batch.
    #[inline]
    pub(super) fn post(&mut self, batch: &mut ReceiveBatch) -> Result<(), Fault> {
        let State::Live = self.0.state else { return Ok(()) };
        match self.0.backlog.waiting().min(self.0.credits.room()) {
            0 => {}
            // For a call that goes alone, this spares the set-up of the loop.
            1 => self.0.post_sends(1)?,
            count => self.0.post_many_sends(count)?,
        }
        if self.needs_receives() { self.0.post_receives(batch) } else { Ok(()) }
    }

    #[inline]
    pub(super) fn needs_receives(&self) -> bool {
        self.0.used >= self.0.receive_batch
    }

    /// For a receive that has brought a message. False if the connection takes no more.
    #[inline]
    pub(super) fn on_message(&mut self) -> bool {
        let is_live = matches!(self.0.state, State::Live);
        self.0.used += u16::from(is_live);
        is_live
    }

    pub(super) fn flow_limits(&self) -> FlowLimits {
        FlowLimits { chunk_bytes: FLOW_LIMITS.chunk_bytes.min(self.0.resources.largest_message), ..FLOW_LIMITS }
    }

    pub(super) fn send_entries(&self) -> u64 {
        self.0.backlog.outstanding()
    }

    /// `block_mr` is the MR that holds the first chunk's first local byte, if there is one.
    pub(super) fn transfer(&mut self, block_mr: Option<&Arc<BlockMr>>, chunks: &[Chunk]) -> Result<(), Misplaced> {
        let flush_reads = self.device().limits().cuts_reads_short;
        match block_mr {
            Some(block_mr) if self.0.backlog.push_chunks(chunks, block_mr, flush_reads) => Ok(()),
            _ => Err(Misplaced("a chunk lay outside the registered ranges of its block")),
        }
    }

    /// Binds a memory window to a range of `block_mr`. Where there is no window to be had, gives the MR's own rkey if
    /// the policy allows that. Gives `Ok(None)` while windows are being allocated.
    pub(super) fn grant_key(
        &mut self,
        id: ConnectionId,
        block_mr: Option<&Arc<BlockMr>>,
        range: Range<u64>,
        writable: bool,
        windows: &mut MwPool,
        tasks: &BlockingTasks,
    ) -> Result<Option<RemoteKey>, RegistrationError> {
        let Inner { resources, backlog, keys, .. } = &mut *self.0;
        let bytes = block_mr.and_then(|block_mr| block_mr.sge(range.start, range.end.saturating_sub(range.start)));
        let (Some(block_mr), Some(bytes)) = (block_mr, bytes) else {
            return Err(registration_error(&Errno::INVAL.into()));
        };
        let access = block_mr.mr.access;
        let rkey = if access.has(Access::WINDOWS) {
            match windows.take(&resources.device, id, tasks) {
                Ok(None) => return Ok(None),
                Ok(Some(mut window)) => {
                    let binding = window.next_binding(&block_mr.mr, bytes, writable);
                    let rkey = window.rkey;
                    resources.qp.windows.insert(rkey, window);
                    keys.give_window_key(rkey, block_mr);
                    backlog.push_bind(binding, resources.device.limits().repeats_binds);
                    rkey
                }
                Err(_) if access.has(Access::PEER_READS_AND_WRITES) => keys.give_mr_key(block_mr),
                Err(error) => return Err(error),
            }
        } else {
            keys.give_mr_key(block_mr)
        };
        Ok(Some(RemoteKey { address: bytes.0.addr, rkey }))
    }

    /// Has the key's memory window invalidated. Gives false if it has none, or if the QP has failed.
    pub(super) fn invalidate_key(
        &mut self,
        rkey: u32,
        windows: &mut MwPool,
        tasks: &BlockingTasks,
        mut report: impl FnMut(Outcome),
    ) -> bool {
        let State::Live = self.0.state else { return false };
        let Some(actions) = self.0.keys.revoke(rkey) else { return false };
        self.0.apply(rkey, actions, windows, tasks, &mut report);
        true
    }

    pub(super) fn release_key(
        &mut self,
        rkey: u32,
        windows: &mut MwPool,
        tasks: &BlockingTasks,
        mut report: impl FnMut(Outcome),
    ) {
        let actions = self.0.keys.release(rkey);
        self.0.apply(rkey, actions, windows, tasks, &mut report);
    }

    /// Does what is due for the send requests that have completed.
    pub(super) fn retire_sends(
        &mut self,
        windows: &mut MwPool,
        tasks: &BlockingTasks,
        mut report: impl FnMut(Outcome),
    ) {
        let mut transferred = 0;
        while let Some(action) = self.0.backlog.next_action() {
            match action {
                OnCompletion::Chunks { count: chunks, .. } | OnCompletion::Flushed { chunks, .. } => {
                    transferred += chunks
                }
                OnCompletion::Acknowledged => report(Outcome::Acknowledged),
                OnCompletion::Bound => {}
                OnCompletion::Invalidated { rkey } => {
                    let actions = self.0.keys.invalidated(rkey);
                    self.0.apply(rkey, actions, windows, tasks, &mut report);
                }
            }
        }
        while let Some(block_mr) = self.0.backlog.next_unused_mr() {
            tasks.release(block_mr);
        }
        if let Ok(chunks @ 1..) = transferred.try_into() {
            report(Outcome::Transferred { chunks });
        }
    }

    pub(super) fn complete(&mut self, kind: WrKind, wc: &WorkCompletion) -> Option<Outcome> {
        let inner = &mut *self.0;
        match (wc.status, kind, inner.state) {
            (IBV_WC_SUCCESS, WrKind::Receive { buffer }, State::Live) => {
                return inner.received(buffer, wc).map_or_else(|fault| self.fail(fault), Some);
            }
            (IBV_WC_SUCCESS, WrKind::Send { frees, .. }, _) => {
                inner.credits.free(frees);
                inner.backlog.complete(frees);
            }
            (IBV_WC_WR_FLUSH_ERR, WrKind::Receive { .. }, State::Live) => {
                inner.state = if inner.drain() { State::Draining } else { State::Flushed(*wc) };
            }
            (IBV_WC_WR_FLUSH_ERR, WrKind::Send { .. }, State::Live | State::Draining) => {
                inner.state = State::Flushed(*wc);
            }
            (IBV_WC_SUCCESS | IBV_WC_WR_FLUSH_ERR, ..) | (.., State::Failed) => {}
            _ => return self.fail(faults::completion(wc)),
        }
        None
    }

    /// If this completion is the connection's first error, and the fault of a chunk's memory, fails the connection and
    /// gives both outcomes. The next connection then has nothing to fear, whatever the error.
    #[cold]
    pub(super) fn blame_chunk(&mut self, kind: WrKind, wc: &WorkCompletion) -> Option<[Outcome; 2]> {
        let WrKind::Send { index, .. } = kind else { return None };
        let status = faults::of_memory(wc)?;
        let older = self.0.backlog.chunks_ahead(self.0.credits.older_than(index))?;
        let failed = self.fail(Fault::transient(faults::completion(wc).reason))?;
        Some([Outcome::ChunkFailed { older, status }, failed])
    }

    /// Whether [`Self::report_flush`] is due once the completion queue is empty.
    pub(super) fn is_flushed(&self) -> bool {
        matches!(self.0.state, State::Flushed(_))
    }

    /// Reports a flush whose cause no completion told. An event may have.
    pub(super) fn report_flush(&mut self) -> Option<Outcome> {
        let State::Flushed(wc) = self.0.state else { return None };
        self.check_events().or_else(|| self.fail(faults::completion(&wc)))
    }

    pub(super) fn check_events(&mut self) -> Option<Outcome> {
        let CqReservation { queue, tag } = self.reservation();
        let fault = queue.reservations.fault(*tag)?;
        self.fail(fault)
    }

    /// Gives an outcome only for the first failure.
    #[cold]
    pub(super) fn fail(&mut self, fault: Fault) -> Option<Outcome> {
        self.0.backlog.stop();
        match std::mem::replace(&mut self.0.state, State::Failed) {
            State::Failed => None,
            _ => Some(Outcome::Failed(fault)),
        }
    }
}

impl Inner {
    /// Does what follows from a change to a key.
    fn apply(
        &mut self,
        rkey: u32,
        actions: KeyActions,
        windows: &mut MwPool,
        tasks: &BlockingTasks,
        report: &mut impl FnMut(Outcome),
    ) {
        if actions.invalidate {
            self.backlog.push_invalidation(rkey);
        }
        if actions.report {
            report(Outcome::Invalidated { rkey });
        }
        if actions.free_window
            && let Some(window) = self.resources.qp.windows.remove(&rkey)
        {
            windows.put(&self.resources.device, window, tasks);
        }
        if let Some(block_mr) = actions.drop_mr {
            tasks.release(block_mr);
        }
    }

    #[inline(never)]
    fn post_many_sends(&mut self, count: usize) -> Result<(), Fault> {
        self.post_sends(count)
    }

    #[inline(always)]
    fn post_sends(&mut self, count: usize) -> Result<(), Fault> {
        let Self { resources, backlog, credits, .. } = self;
        let requests = backlog.first(
            count,
            #[inline(always)]
            |request, awaited, buffer_use| {
                let SqEntry { index, frees } = credits.take(awaited);
                if let Some(buffer_use) = buffer_use {
                    request.set_bytes(resources.fill_buffer(index, buffer_use));
                }
                request.label(WrKind::Send { index, frees }.id(resources.reservation.tag), frees > 0);
            },
        );
        // SAFETY: the outbox and the frame buffers are dropped after the QP. The backlog holds a chunk's MR until
        // it completes. The QP and the keys hold a binding's window and MR until a later request completes.
        let posted = unsafe { post_sends(&resources.qp, requests) };
        backlog.forget(count);
        posted.map_err(|error| Fault::transient(format!("the device refused to send: {error}")))
    }

    #[inline(never)]
    fn post_receives(&mut self, batch: &mut ReceiveBatch) -> Result<(), Fault> {
        let resources = &self.resources;
        for _ in 0..std::mem::take(&mut self.used) {
            let buffer = self.first_used;
            self.first_used = if buffer + 1 == resources.depths.receives { 0 } else { buffer + 1 };
            batch.receive(
                WrKind::Receive { buffer }.id(resources.reservation.tag),
                resources.buffer(buffer.into(), MAX_FRAME),
            );
        }
        // SAFETY: `Resources` drops the frame buffers after the QP, and only `received` reads one,
        // between its completion and its next posting.
        unsafe { batch.post_receives(&resources.qp) }
            .map_err(|error| Fault::transient(format!("the device refused a receive: {error}")))
    }

    fn received(&mut self, buffer: u16, wc: &WorkCompletion) -> Result<Outcome, Fault> {
        self.used += 1;
        if let Some(immediate) = wc.immediate {
            return Ok(Outcome::Written { immediate, len: wc.len });
        }
        let start = usize::from(buffer) * MAX_FRAME;
        Frame::decode(self.resources.frames.view(start..start + MAX_FRAME.min(wc.len as usize))).map(Outcome::Frame)
    }

    /// Posts an empty send to a QP in error, which flushes it after all the others. Says if that worked.
    fn drain(&mut self) -> bool {
        let id = WrKind::Send { index: 0, frees: 0 }.id(self.resources.reservation.tag);
        // SAFETY: the request names no memory.
        unsafe { post_sends(&self.resources.qp, [SendRequest::new(Operation::Send, Sge::EMPTY).label(id, true)]) }
            .is_ok()
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connection")
            .field("qpn", &self.qp().number)
            .field("state", &self.0.state)
            .finish_non_exhaustive()
    }
}
