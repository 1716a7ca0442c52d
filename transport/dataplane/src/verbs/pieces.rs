//! The blocks that one device can reach. Each is registered piece by piece, on first use, by an errand.
//!
//! Chunks and keys hold the pieces that they use, so a piece outlives its entry here if it must.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::{Arc, Weak, mpsc};

use laneway_engine::ConnectionId;
use laneway_engine::provider::{Completion, Outcome, Registration};
use laneway_ipc::bulk::RegistrationError;
use laneway_ipc::{Block, BlockId};
use rustix::io::Errno;

use super::domain::Attachment;
use super::errands::{Errands, Mark, Setback, Tally, unpinnable};
use super::faults;
use super::memory::{Access, Mr, Sge};
use super::policy::{Policy, Refusal};
use crate::route::Usage;

/// No longer than one window may span, which on mlx5 is 2 GiB.
pub(super) const LARGEST_PIECE: u64 = 1 << 30;

pub(super) struct Piece {
    pub mr: Mr,
    range: Range<u64>,
    _mark: Mark,
}

impl Piece {
    /// Takes an offset in the block. `None` if there are no bytes, or they leave the piece.
    pub fn sge(&self, offset: u64, len: u64) -> Option<Sge> {
        let offset = offset.checked_sub(self.range.start).filter(|_| len > 0)?;
        self.mr.sge(offset.try_into().ok()?, len.try_into().ok()?)
    }

    /// Whether a peer's write may be acknowledged before it is in this memory.
    pub fn needs_flush(&self) -> bool {
        !self.mr.is_mapped() || self.mr.access.has(Access::RELAXED_ORDERING)
    }
}

/// A block, and the offset of a piece in it.
type Name = (BlockId, u64);

enum State {
    /// A member may drop a block and add another with its id, before the errand for the first is done.
    Pending(Weak<Block>),
    Ready(Arc<Piece>),
    Refused(Setback),
}

type Delivery = (Name, Weak<Block>, Result<Piece, RegistrationError>);

pub(super) struct Pieces {
    attachment: Arc<Attachment>,
    policy: Policy,
    piece_bytes: u64,
    tally: Tally,
    states: BTreeMap<Name, State>,
    waiting: BTreeMap<Name, BTreeSet<ConnectionId>>,
    /// Errands that have yet to deliver. Even an empty channel costs a fence to look at.
    ordered: usize,
    deliver: mpsc::Sender<Delivery>,
    delivered: mpsc::Receiver<Delivery>,
}

impl Pieces {
    pub fn new(attachment: Arc<Attachment>, policy: Policy, most_bytes: u64, tally: Tally) -> Self {
        // A power of two, so that pieces meet at the edges of pages.
        let piece_bytes = 1 << attachment.context().limits.registration_bytes.clamp(1, most_bytes).ilog2();
        let (deliver, delivered) = mpsc::channel();
        let (states, waiting) = Default::default();
        Self { attachment, policy, piece_bytes, tally, states, waiting, ordered: 0, deliver, delivered }
    }

    pub fn serves(&self, attachment: &Arc<Attachment>, policy: Policy) -> bool {
        Arc::ptr_eq(&self.attachment, attachment) && self.policy == policy
    }

    fn name(&self, block: BlockId, offset: u64) -> Name {
        (block, offset & !(self.piece_bytes - 1))
    }

    pub fn get(&self, block: BlockId, offset: u64) -> Option<&Arc<Piece>> {
        match self.states.get(&self.name(block, offset))? {
            State::Ready(piece) => Some(piece),
            State::Pending(_) | State::Refused(_) => None,
        }
    }

    pub fn register(
        &mut self,
        connection: ConnectionId,
        block: &Arc<Block>,
        offset: u64,
        errands: &Errands,
    ) -> Registration {
        let name = self.name(block.id, offset);
        match self.states.get(&name) {
            _ if offset >= block.len => return Registration::Refused(unpinnable(&Errno::INVAL.into())),
            Some(State::Ready(piece)) => {
                return Registration::Ready { range: piece.range.clone(), needs_flush: piece.needs_flush() };
            }
            Some(State::Refused(setback)) if setback.stands() => return Registration::Refused(setback.why),
            Some(State::Refused(setback)) => self.order(name, block, Some(setback.why), errands),
            None => self.order(name, block, None, errands),
            Some(State::Pending(_)) => {}
        }
        self.waiting.entry(name).or_default().insert(connection);
        Registration::Pending
    }

    /// `logged` is how the last attempt ended.
    fn order(&mut self, name: Name, block: &Arc<Block>, logged: Option<RegistrationError>, errands: &Errands) {
        self.states.insert(name, State::Pending(Arc::downgrade(block)));
        self.ordered += 1;
        let range = name.1..block.len.min(name.1.saturating_add(self.piece_bytes));
        let (attachment, block, deliver) = (Arc::clone(&self.attachment), Arc::clone(block), self.deliver.clone());
        let (policy, mark) = (self.policy, self.tally.mark());
        errands.run(move || {
            let mr = register(&attachment, policy, &block, &range).map_err(|refusal| {
                let (why, text) = explain(&attachment.context().name, &block, &range, &refusal);
                if logged != Some(why) {
                    tracing::warn!(block = block.id.0, "{text}");
                }
                why
            });
            // If nobody is left to take it, it ends here.
            let _ = deliver.send((name, Arc::downgrade(&block), mr.map(|mr| Piece { mr, range, _mark: mark })));
        });
    }

    /// Takes in what errands have brought.
    pub fn collect(&mut self, errands: &Errands, completions: &mut Vec<Completion>) {
        while self.ordered > 0
            && let Ok((name, block, result)) = self.delivered.try_recv()
        {
            self.ordered -= 1;
            let awaits_it = |state: &&mut State| matches!(state, State::Pending(awaited) if awaited.ptr_eq(&block));
            match (self.states.get_mut(&name).filter(awaits_it), result) {
                (Some(state), Ok(piece)) => *state = State::Ready(Arc::new(piece)),
                (Some(state), Err(why)) => *state = State::Refused(Setback::new(why)),
                (_, unwanted) => errands.discard(unwanted),
            }
            wake(self.waiting.remove(&name).unwrap_or_default(), completions);
        }
    }

    pub fn deregister(&mut self, block: BlockId, errands: &Errands, completions: &mut Vec<Completion>) {
        while let Some((&name, _)) = self.states.range((block, 0)..=(block, u64::MAX)).next() {
            if let Some(State::Ready(piece)) = self.states.remove(&name) {
                errands.release(piece);
            }
            wake(self.waiting.remove(&name).unwrap_or_default(), completions);
        }
    }

    pub fn forget(&mut self, connection: ConnectionId) {
        self.waiting.values_mut().for_each(|connections| _ = connections.remove(&connection));
    }
}

pub(super) fn wake(connections: BTreeSet<ConnectionId>, completions: &mut Vec<Completion>) {
    completions
        .extend(connections.into_iter().map(|connection| Completion { connection, outcome: Outcome::Registered }));
}

fn register(attachment: &Attachment, policy: Policy, block: &Arc<Block>, range: &Range<u64>) -> Result<Mr, Refusal> {
    // No window can be bound to a dma-buf. Under `Auto`, the piece's own key serves when windows run out.
    let windows = if block.shared().is_some() { policy.windows } else { Usage::Disabled };
    let access = Access::NONE
        .with(Access::WINDOWS, windows != Usage::Disabled)
        .with(Access::PEER_READS_AND_WRITES, windows != Usage::Required);
    let narrow = |offset| usize::try_from(offset).map_err(|_| Refusal::Memory(Errno::OVERFLOW.into()));
    attachment.register(block, narrow(range.start)?..narrow(range.end)?, access, policy.relaxed_ordering)
}

/// What the member is told, and what is logged.
fn explain(device: &str, block: &Block, range: &Range<u64>, refusal: &Refusal) -> (RegistrationError, String) {
    let action = format!("pin {} of a block of {}", faults::size(range.end - range.start), faults::size(block.len));
    match refusal {
        Refusal::Memory(error) if block.shared().is_none() && faults::is_unsupported(error) => (
            RegistrationError::DmaBuf,
            format!(
                "cannot {action} on {device}: the device, its driver or the kernel takes no dma-buf ({error}): \
                 copy the data through host memory"
            ),
        ),
        Refusal::Memory(error) | Refusal::Ordering(error) => {
            (unpinnable(error), faults::registering(&action, device, refusal).reason)
        }
    }
}
