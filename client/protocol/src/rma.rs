//! Remote memory access: this member's exports, and its one-sided reads and writes of those of its peers.
//!
//! A read or write of the program's is a [`TransferOp`]. If its memory is the pool's, it is one transfer to the agent.
//! Ordinary memory is copied through bounce buffers, several at a time, so that the copies overlap with the wire.
//! The layer above also reads, to fetch the bodies that did not fit their slots.

mod exports;
mod handle;
mod queue;
mod spec;
mod status;
#[cfg(test)]
mod tests;
mod transfer_op;

use std::collections::BTreeMap;

use laneway_ipc::bulk::{Direction, Token, TransferId};
use laneway_ipc::message::Incarnation;

pub(crate) use self::exports::Exports;
pub use self::exports::{ExportGuard, Rights};
pub use self::handle::Handle;
use self::queue::{EndedTransfer, TransferQueue};
use self::spec::TransferBuffers;
pub use self::spec::{Notify, Target, TransferSpec};
use self::transfer_op::TransferOp;
use crate::base::Base;
use crate::memory::{Extent, LocalMemory};
use crate::ops::{OpKind, Output};
use crate::{Error, ErrorKind, Micros, NEVER, OpId};

/// A handle can arrive before the news of its owner, but not by this long.
const UNKNOWN_OWNER: Micros = 5_000_000;

/// What this layer hands to the one above.
pub(crate) enum RmaEvent {
    /// A write's data is in place. The operation goes on as the message to the export's owner.
    Written {
        op: OpId,
        owner: Incarnation,
        notify: Notify,
    },
    Fetched {
        transfer: TransferId,
        result: Result<Extent, Error>,
    },
}

pub(crate) struct Rma {
    pub exports: Exports,
    pub queue: TransferQueue,
    ops: BTreeMap<OpId, TransferOp>,
}

pub(crate) fn owner_gone() -> Error {
    Error::peer_gone("the owner of that export")
}

impl Rma {
    /// `random` gives the tokens of exports.
    pub fn new(random: Box<dyn FnMut() -> u64 + Send>) -> Self {
        let exports = Exports::new(random);
        Self { exports, queue: TransferQueue::default(), ops: BTreeMap::new() }
    }

    /// Whether the agent has none of our memory.
    pub fn is_idle(&self) -> bool {
        self.queue.is_empty() && self.exports.is_empty()
    }

    /// Starts a read or write of the memory that `op` holds.
    pub fn start(&mut self, op: OpId, spec: TransferSpec, now: Micros, base: &mut Base) {
        let owner = spec.target.peer;
        if base.roster.is_gone(owner) {
            return base.ops.complete(op, Err(owner_gone()));
        }
        base.ops.assign(op, OpKind::Transfer { owner });
        match base.roster.key_of(owner) {
            Some(key) => base.roster.note_use(key, now, &mut base.agent),
            None => base.ops.check_at(op, now + UNKNOWN_OWNER),
        }
        self.ops.insert(op, TransferOp::new(spec));
        self.submit(op, now, base);
    }

    /// Reads a whole export of the peer's. It ends in [`RmaEvent::Fetched`].
    pub fn fetch(&mut self, peer: Incarnation, token: Token, into: Extent, base: &mut Base) -> TransferId {
        let target = Target { peer, token, direction: Direction::Read, overflow: true };
        self.queue.start(None, target, TransferBuffers::whole(into), &mut base.agent)
    }

    /// Starts as many of an operation's transfers as it may have in flight.
    fn submit(&mut self, op: OpId, now: Micros, base: &mut Base) {
        let Some(transfer_op) = self.ops.get_mut(&op) else { return };
        let Some(memory) = base.ops.get(op).and_then(|state| state.memory.as_ref()) else { return };
        if let Err(error) = transfer_op.submit(op, memory, &base.pool, &mut self.queue, &mut base.agent) {
            self.abort(op, error, now, base);
        }
    }

    /// Stops an operation's transfers. It ends when the last of them has.
    pub fn abort(&mut self, op: OpId, error: Error, now: Micros, base: &mut Base) {
        let Some(transfer_op) = self.ops.get(&op) else { return };
        for transfer in transfer_op.in_flight() {
            self.queue.stop(transfer, &mut base.agent);
        }
        let lent = !transfer_op.is_idle();
        if !lent {
            self.ops.remove(&op);
        }
        base.ops.abort(op, error, lent, now);
    }

    /// For an operation that started before its export's owner was known.
    pub fn check_owner(&mut self, op: OpId, owner: Incarnation, now: Micros, base: &mut Base) {
        if base.roster.key_of(owner).is_some() {
            base.ops.check_at(op, NEVER);
        } else if !base.agent.is_connected() {
            base.ops.check_at(op, now + UNKNOWN_OWNER);
        } else {
            let message = format!(
                "the handle's owner, member {owner}, is no peer of ours: it has gone, or its role is not connected to ours"
            );
            self.abort(op, Error::new(ErrorKind::Revoked, message), now, base);
        }
    }

    /// Follows up the transfers that have ended, until the layer above has something to do.
    pub fn poll_event(&mut self, now: Micros, base: &mut Base) -> Option<RmaEvent> {
        loop {
            let ended = self.queue.pop_ended()?;
            let result = status::to_result(ended.status, ended.target.peer, &base.roster);
            let event = match ended.op {
                Some(op) => self.on_ended(op, ended, result, now, base),
                None => Some(RmaEvent::Fetched { transfer: ended.id, result: result.map(|()| ended.memory) }),
            };
            if event.is_some() {
                return event;
            }
        }
    }

    fn on_ended(
        &mut self,
        op: OpId,
        ended: EndedTransfer,
        result: Result<(), Error>,
        now: Micros,
        base: &mut Base,
    ) -> Option<RmaEvent> {
        let (Some(transfer_op), Some(state)) = (self.ops.get_mut(&op), base.ops.get_mut(op)) else {
            // It has ended as Unfenced.
            self.ops.remove(&op);
            return None;
        };
        let owner = ended.target.peer;
        state.may_have_run |= ended.touched;
        let destination = match &mut state.memory {
            Some(LocalMemory::Heap(bytes)) if result.is_ok() => Some(&mut bytes[..]),
            _ => None,
        };
        transfer_op.on_ended(ended, destination);

        if state.pending_error.is_some() {
            if let Some(error) = state.pending_error.take_if(|_| transfer_op.is_idle()) {
                self.ops.remove(&op);
                base.ops.complete(op, Err(error));
            }
        } else if let Err(error) = result {
            self.abort(op, error, now, base);
        } else if transfer_op.has_more() && base.roster.is_gone(owner) {
            self.abort(op, owner_gone(), now, base);
        } else if transfer_op.has_more() {
            self.submit(op, now, base);
        } else if transfer_op.is_idle() {
            state.may_have_run = true;
            match self.ops.remove(&op).and_then(TransferOp::into_notify) {
                Some(notify) => return Some(RmaEvent::Written { op, owner, notify }),
                None => base.ops.complete(op, Ok(Output::Nothing)),
            }
        }
        None
    }
}
