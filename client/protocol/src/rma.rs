//! Remote memory access as the agent does it: the ranges of the pool that peers may reach, and the one-sided transfers
//! between the pool and theirs.
//!
//! The layers above build on it: `rpc` for the bodies that do not fit their slots, and `exports`, `staged` and
//! `transfers` for the program's memory.

mod buffers;
mod exports;
mod queue;
pub(crate) mod status;
#[cfg(test)]
mod tests;

use laneway_ipc::bulk::{Direction, Token, TransferId};
use laneway_ipc::message::Incarnation;

pub(crate) use self::buffers::{Target, TransferBuffers};
pub use self::exports::Rights;
pub(crate) use self::exports::{AgentExports, ExportGuard, Use, too_many};
pub(crate) use self::queue::EndedTransfer;
use self::queue::TransferQueue;
use crate::base::Base;
use crate::memory::Extent;

pub(crate) struct Rma {
    pub exports: AgentExports,
    pub queue: TransferQueue,
}

impl Rma {
    /// `random` gives the tokens of exports.
    pub fn new(random: Box<dyn FnMut() -> u64 + Send>) -> Self {
        Self { exports: AgentExports::new(random), queue: TransferQueue::default() }
    }

    /// Whether the agent has none of our memory.
    pub fn is_idle(&self) -> bool {
        self.queue.is_empty() && self.exports.is_empty()
    }

    #[inline]
    pub fn has_news(&self) -> bool {
        self.queue.has_ended() || self.exports.has_news()
    }

    /// Reads the whole of a body that did not fit its slot.
    pub fn fetch(&mut self, peer: Incarnation, token: Token, into: Extent, base: &mut Base) -> TransferId {
        let target = Target { peer, token, direction: Direction::Read, overflow: true };
        self.queue.start(None, target, TransferBuffers::whole(into), &mut base.agent)
    }
}
