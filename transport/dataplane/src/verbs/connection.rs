//! One connected queue pair: what it posts, and what its completions mean.
//!
//! A message is one WRITE_WITH_IMM from the outbox, and a frame one SEND from a
//! private buffer. Either may take any receive at the other end, so every receive
//! has a frame buffer. They wait in one backlog with the bulk requests, which
//! keeps their order and takes what the send queue has no room for.

pub(super) mod bulk;

use std::fmt;
use std::sync::Arc;

use laneway_engine::Fault;
use laneway_engine::frame::{Frame, MAX_FRAME, RemoteKey};
use laneway_engine::provider::{Outcome, Write};
use laneway_ipc::SharedMemory;
use rdma_sys::ibv_wc_status::{IBV_WC_SUCCESS, IBV_WC_WR_FLUSH_ERR};

use super::attributes::Attributes;
use super::backlog::{Backlog, Request};
use super::chain::{Chain, Operation};
use super::depths::{self, Places};
use super::domain::{Attachment, RegionMrs};
use super::faults;
use super::keys::Keys;
use super::memory::{Mr, Sge};
use super::objects::{Depths, Entry, Qp};
use super::policy::Policy;
use super::queue::{Share, Work};

/// Fields drop in order. The QP is first, so all that it can touch outlives it.
pub(super) struct Resources {
    pub qp: Qp,
    pub depths: Depths,
    pub share: Share,
    /// A buffer for each receive, then one for each place in the send queue.
    pub frames: Arc<SharedMemory>,
    pub frames_mr: Mr,
    pub region_mrs: Arc<RegionMrs>,
    pub attachment: Arc<Attachment>,
    pub policy: Policy,
    pub largest_message: u32,
}

impl Resources {
    fn buffer(&self, index: usize, len: usize) -> Sge {
        self.frames_mr.sge(index * MAX_FRAME, len).expect("every request has a buffer")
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
    /// A send was flushed. Only entries that are already queued can still tell more.
    Flushed(Entry),
    /// The failure has been reported.
    Failed,
}

/// A connected queue pair. Dropping it is the fence, and may block: the QP goes
/// to the error state and is destroyed, after which it touches no memory.
pub struct Connection(Box<Inner>);

/// Fields drop in order, so the pieces that the backlog and the keys hold outlive the QP and its windows.
struct Inner {
    resources: Resources,
    state: State,
    peer: Option<RemoteKey>,
    backlog: Backlog,
    keys: Keys,
    places: Places,
    /// Receives complete in order, so the used buffers are a run that starts here.
    first_used: u16,
    used: u16,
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
            keys: Keys::default(),
            places: Places::new(depths),
            first_used: 0,
            used: depths.receives,
        };
        inner.post_receives(&mut Chain::default())?;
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
    pub(crate) fn sever(self) -> impl Send {
        let Inner { resources, backlog, keys, .. } = *self.0;
        let Resources { qp, share, frames_mr, region_mrs, attachment, .. } = resources;
        drop(qp);
        (share, backlog, keys, frames_mr, region_mrs, attachment)
    }

    pub(super) fn attachment(&self) -> &Arc<Attachment> {
        &self.0.resources.attachment
    }

    pub(super) fn policy(&self) -> Policy {
        self.0.resources.policy
    }

    pub(super) fn qp(&self) -> &Qp {
        &self.0.resources.qp
    }

    pub(super) fn share(&self) -> &Share {
        &self.0.resources.share
    }

    pub(super) fn inbox(&self) -> RemoteKey {
        let inbox = &self.0.resources.region_mrs.inbox;
        RemoteKey { address: inbox.address, rkey: inbox.remote_key }
    }

    pub(super) fn set_remote_inbox(&mut self, key: RemoteKey) {
        self.0.peer = Some(key);
    }

    pub(super) fn write(&mut self, Write { offset, len, immediate }: Write) -> Option<Outcome> {
        let bytes = self.0.resources.region_mrs.outbox.sge(offset, len as usize);
        let (Some(bytes), Some(RemoteKey { address, rkey })) = (bytes, self.0.peer) else {
            return self.fail(Fault::permanent("a write lay outside the outbox, or came before the peer's key"));
        };
        let to = RemoteKey { address: address.wrapping_add(offset as u64), rkey };
        self.0.backlog.push(Request::Message(Operation::WriteWithImmediate { to, immediate }, bytes));
        None
    }

    pub(super) fn send(&mut self, frame: &Frame) {
        self.0.backlog.push(Request::Frame(*frame));
    }

    /// Posts as much of the backlog as there is room for, and the used receives if they make a chain.
    pub(super) fn post(&mut self, chain: &mut Chain) -> Option<Outcome> {
        let State::Live = self.0.state else { return None };
        let fault = self.0.post_sends(chain).and_then(|()| self.0.post_receives(chain)).err()?;
        self.fail(fault)
    }

    pub(super) fn complete(&mut self, work: Work, entry: &Entry, chain: &mut Chain) -> Option<Outcome> {
        let inner = &mut *self.0;
        match (entry.status, work, inner.state) {
            (IBV_WC_SUCCESS, Work::Receive { buffer }, State::Live) => {
                return inner.received(buffer, entry).map_or_else(|fault| self.fail(fault), Some);
            }
            (IBV_WC_SUCCESS, Work::Send { frees }, _) => {
                inner.places.free(frees);
                inner.backlog.complete(frees);
            }
            (IBV_WC_WR_FLUSH_ERR, Work::Receive { .. }, State::Live) => {
                inner.state = if inner.drain(chain) { State::Draining } else { State::Flushed(*entry) };
            }
            (IBV_WC_WR_FLUSH_ERR, Work::Send { .. }, State::Live | State::Draining) => {
                inner.state = State::Flushed(*entry);
            }
            (IBV_WC_SUCCESS | IBV_WC_WR_FLUSH_ERR, ..) | (.., State::Failed) => {}
            _ => return self.fail(faults::completion(entry)),
        }
        None
    }

    /// Whether [`Self::settle`] is due once the completion queue is empty.
    pub(super) fn is_flushed(&self) -> bool {
        matches!(self.0.state, State::Flushed(_))
    }

    /// Reports a flush whose cause no completion told. An event may have.
    pub(super) fn settle(&mut self) -> Option<Outcome> {
        let State::Flushed(entry) = self.0.state else { return None };
        self.heed_events().or_else(|| self.fail(faults::completion(&entry)))
    }

    pub(super) fn heed_events(&mut self) -> Option<Outcome> {
        let Share { queue, tag } = self.share();
        let fault = queue.ledger.fault(*tag)?;
        self.fail(fault)
    }

    /// Gives an outcome only for the first failure.
    pub(super) fn fail(&mut self, fault: Fault) -> Option<Outcome> {
        self.0.backlog.stop();
        match std::mem::replace(&mut self.0.state, State::Failed) {
            State::Failed => None,
            _ => Some(Outcome::Failed(fault)),
        }
    }
}

impl Inner {
    fn post_sends(&mut self, chain: &mut Chain) -> Result<(), Fault> {
        let resources = &self.resources;
        while self.places.has_room()
            && let Some((request, awaited)) = self.backlog.pop()
        {
            let ticket = self.places.take(awaited);
            let buffer = usize::from(resources.depths.receives) + usize::from(ticket.place);
            let (operation, bytes) = match request {
                Request::Message(operation, bytes)
                | Request::Chunk(operation, bytes)
                | Request::Unflushed(operation, bytes) => (operation, bytes),
                Request::Frame(frame) => {
                    let mut scratch = [0; MAX_FRAME];
                    let encoded = frame.encode(&mut scratch);
                    resources.frames.write(buffer * MAX_FRAME, encoded);
                    (Operation::Send, resources.buffer(buffer, encoded.len()))
                }
                Request::Flush { last, .. } => (Operation::Read(last), resources.buffer(buffer, 1)),
                Request::Barrier => (Operation::Read(RemoteKey::default()), Sge::EMPTY),
                Request::Bind { binding, fenced } => (Operation::Bind { binding, fenced }, Sge::EMPTY),
                Request::Invalidate { key } => (Operation::Invalidate { key }, Sge::EMPTY),
            };
            chain.send(Work::Send { frees: ticket.frees }.id(resources.share.tag), operation, bytes, ticket.frees > 0);
        }
        // SAFETY: the outbox and the frame buffers are dropped after the QP. A chunk's duty holds its piece until
        // it completes. The QP and the keys hold a binding's window and piece until a later request completes.
        unsafe { chain.post_sends(&resources.qp) }
            .map_err(|error| Fault::transient(format!("the device refused to send: {error}")))
    }

    fn post_receives(&mut self, chain: &mut Chain) -> Result<(), Fault> {
        let resources = &self.resources;
        if self.used < depths::receive_chain(resources.depths) {
            return Ok(());
        }
        for _ in 0..std::mem::take(&mut self.used) {
            let buffer = self.first_used;
            self.first_used = if buffer + 1 == resources.depths.receives { 0 } else { buffer + 1 };
            chain.receive(Work::Receive { buffer }.id(resources.share.tag), resources.buffer(buffer.into(), MAX_FRAME));
        }
        // SAFETY: `Resources` drops the frame buffers after the QP, and only `received` reads one,
        // between its completion and its next posting.
        unsafe { chain.post_receives(&resources.qp) }
            .map_err(|error| Fault::transient(format!("the device refused a receive: {error}")))
    }

    fn received(&mut self, buffer: u16, entry: &Entry) -> Result<Outcome, Fault> {
        self.used += 1;
        if let Some(immediate) = entry.immediate {
            return Ok(Outcome::Written { immediate, len: entry.len });
        }
        let start = usize::from(buffer) * MAX_FRAME;
        Frame::decode(self.resources.frames.view(start..start + MAX_FRAME.min(entry.len as usize))).map(Outcome::Frame)
    }

    /// Posts an empty send to a QP in error, which flushes it after all the others. Says if that worked.
    fn drain(&mut self, chain: &mut Chain) -> bool {
        let resources = &self.resources;
        chain.send(Work::Send { frees: 0 }.id(resources.share.tag), Operation::Send, Sge::EMPTY, true);
        // SAFETY: the request names no memory.
        unsafe { chain.post_sends(&resources.qp) }.is_ok()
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
