//! The table of operations in progress. An operation leaves it by [`Ops::complete`], into the completion queue.

use std::collections::VecDeque;
use std::time::Duration;

use laneway_ipc::bulk::TransferId;
use laneway_ipc::message::Incarnation;
use slotmap::DenseSlotMap;

use super::completion::{Completion, Output};
use super::counters::{Counters, Verb};
use super::deadlines::Deadlines;
use crate::memory::LocalMemory;
use crate::seq_queue::Seq;
use crate::{CallId, Error, ErrorKind, Micros, NEVER, OpId, PeerKey, PeerQuery, micros};

/// How long the agent has to give memory back. It uses force well before this.
const FENCE_TIMEOUT: Micros = 2_000_000;
/// The completions beyond this many, which a burst has needed, are freed after it.
const MOST_SPARE: usize = 8192;

/// What every operation is started with.
#[derive(Clone, Copy, Debug)]
pub struct OpParams {
    /// Comes back in the [`Completion`].
    pub user_data: u64,
    /// The default is the transport's.
    pub timeout: Option<Duration>,
}

/// A state of the whole member that can be waited for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Condition {
    Joined,
    /// The agent has none of our memory, and it has every answer that has been given.
    Released,
    /// Every request that had arrived is answered, and every large reply is fetched.
    Drained,
}

/// Which layer has an operation now, and its name for it.
#[derive(Clone, Debug)]
pub enum OpKind {
    /// No layer has it yet.
    New,
    Wait(Condition),
    FindPeer(Box<PeerQuery>),
    Transfer {
        owner: Incarnation,
    },
    Revoke,
    Call(PeerKey, CallId),
    /// A message of the program's, or the notify of a write.
    Send(PeerKey, CallId),
    /// The call has run, and its reply is being read from the callee's pool.
    FetchReply(PeerKey, TransferId),
    Receive(Seq),
}

pub struct Op {
    /// It gets its result and its memory at the end.
    pub completion: Box<Completion>,
    pub verb: Verb,
    pub kind: OpKind,
    pub started: Micros,
    pub deadline: Micros,
    /// When it is next looked at, which may be before or after its deadline.
    timer: Micros,
    /// The program's, which goes back with the result.
    pub memory: Option<LocalMemory>,
    /// Set when it has been aborted: the error that it ends with once the agent has given the memory back.
    pub pending_error: Option<Box<Error>>,
    /// Part of it has had its effect.
    pub may_have_run: bool,
    /// Of a read or write.
    pub bytes_total: u64,
}

#[derive(Default)]
pub struct Ops {
    /// Dense, so that going through it costs by what is in progress, and not by the most that ever was.
    table: DenseSlotMap<OpId, Op>,
    deadlines: Deadlines<OpId>,
    completion_queue: VecDeque<Box<Completion>>,
    /// The ends of the library's own calls, which the program must not see.
    own_calls: VecDeque<Box<Completion>>,
    #[expect(clippy::vec_box, reason = "the boxes are what is kept")]
    spare: Vec<Box<Completion>>,
    pub counters: Counters,
    /// For a program that has no way to leave memory alone once its operation has ended.
    pub waits_for_fences: bool,
}

impl Ops {
    #[inline]
    pub fn start(
        &mut self,
        verb: Verb,
        user_data: u64,
        timeout: Duration,
        memory: Option<LocalMemory>,
        now: Micros,
    ) -> OpId {
        let deadline = now.saturating_add(micros(timeout));
        let mut completion = self.spare.pop().unwrap_or_default();
        (completion.user_data, completion.bytes_moved) = (user_data, 0);
        let id = self.table.insert(Op {
            completion,
            verb,
            kind: OpKind::New,
            started: now,
            deadline,
            timer: deadline,
            memory,
            pending_error: None,
            may_have_run: false,
            bytes_total: 0,
        });
        self.deadlines.set(id, NEVER, deadline);
        id
    }

    pub fn get(&self, id: OpId) -> Option<&Op> {
        self.table.get(id)
    }

    pub fn get_mut(&mut self, id: OpId) -> Option<&mut Op> {
        self.table.get_mut(id)
    }

    /// Those of the program's.
    pub fn iter(&self) -> impl Iterator<Item = (OpId, &Op)> {
        self.table.iter().filter(|(_, op)| op.verb != Verb::Stage)
    }

    pub fn ids(&self) -> Vec<OpId> {
        self.iter().map(|(id, _)| id).collect()
    }

    /// An operation's memory, unless it has been aborted.
    pub fn usable_memory(&self, id: OpId) -> Option<&LocalMemory> {
        self.table.get(id).filter(|op| op.pending_error.is_none())?.memory.as_ref()
    }

    pub fn assign(&mut self, id: OpId, kind: OpKind) {
        if let Some(op) = self.table.get_mut(id) {
            op.kind = kind;
        }
    }

    /// Has the operation looked at by `time`, and at its deadline if that is earlier.
    pub fn check_at(&mut self, id: OpId, time: Micros) {
        if let Some(op) = self.table.get(id) {
            self.set_timer(id, time.min(op.deadline));
        }
    }

    fn set_timer(&mut self, id: OpId, time: Micros) {
        if let Some(op) = self.table.get_mut(id) {
            self.deadlines.set(id, op.timer, time);
            op.timer = time;
        }
    }

    /// No timer is due before this.
    #[inline]
    pub fn next_timeout(&self) -> Micros {
        self.deadlines.next()
    }

    /// The next operation whose timer is due. That timer is cleared.
    pub fn pop_due(&mut self, now: Micros) -> Option<OpId> {
        let id = self.deadlines.due(now, self.table.iter().map(|(id, op)| (id, op.timer)))?;
        self.set_timer(id, NEVER);
        Some(id)
    }

    #[inline]
    pub fn complete(&mut self, id: OpId, mut result: Result<Output, Error>) {
        let Some(Op { mut completion, verb, timer, memory, may_have_run, .. }) = self.table.remove(id) else { return };
        self.deadlines.set(id, timer, NEVER);
        if let Err(error) = &mut result {
            error.may_have_run |= may_have_run;
            error.bytes_moved = completion.bytes_moved;
        }
        self.counters.count(verb, completion.bytes_moved, result.as_ref().err());
        completion.result = result;
        completion.memory = memory;
        let queue = if verb == Verb::Stage { &mut self.own_calls } else { &mut self.completion_queue };
        queue.push_back(completion);
    }

    /// Takes a completion apart, and keeps its box for another operation.
    #[inline(always)]
    pub fn open(&mut self, mut completion: Box<Completion>) -> (Result<Output, Error>, Option<LocalMemory>) {
        let parts = (std::mem::replace(&mut completion.result, Ok(Output::Nothing)), completion.memory.take());
        if self.spare.len() < MOST_SPARE {
            self.spare.push(completion);
        }
        parts
    }

    /// Fails an operation: at once, or if its memory is `lent`, when a layer sees that come back.
    pub fn abort(&mut self, id: OpId, error: Error, lent: bool, now: Micros) {
        let Some(op) = self.table.get_mut(id) else { return };
        if lent {
            op.pending_error = Some(Box::new(error));
            self.set_timer(id, now + FENCE_TIMEOUT);
        } else {
            self.complete(id, Err(error));
        }
    }

    /// For an aborted operation whose timer is due. True if it must not end yet, and then it is looked at again.
    pub fn goes_on_waiting(&mut self, id: OpId, copying: bool, now: Micros) -> bool {
        let is_lent = |op: &Op| op.memory.as_ref().is_some_and(|memory| copying || memory.is_lendable());
        let waits = self.waits_for_fences && self.table.get(id).is_some_and(is_lent);
        if waits {
            self.set_timer(id, now + FENCE_TIMEOUT);
        }
        waits
    }

    /// Ends an operation without waiting any longer for the agent or, if it is `copying`, for the copy thread.
    pub fn complete_unfenced(&mut self, id: OpId, cause: &Error, copying: bool) {
        let Some(op) = self.table.get_mut(id) else { return };
        // Ordinary memory is only ever copied, so the agent never had it.
        let error = match op.memory.take_if(|memory| copying || memory.is_lendable()) {
            Some(_) => {
                let why = if copying {
                    "a copy of the memory has not ended"
                } else {
                    "the agent has not confirmed that the memory is free"
                };
                Error::new(ErrorKind::Unfenced, format!("{why}, so it stays lent ({cause})"))
            }
            None => cause.clone(),
        };
        self.complete(id, Err(error.ran(true)));
    }

    #[inline]
    pub fn has_completions(&self) -> bool {
        !self.completion_queue.is_empty()
    }

    #[inline]
    pub fn has_own_calls(&self) -> bool {
        !self.own_calls.is_empty()
    }

    #[inline]
    pub fn poll_completion(&mut self) -> Option<Box<Completion>> {
        self.completion_queue.pop_front()
    }

    #[inline]
    pub fn poll_own_call(&mut self) -> Option<Completion> {
        let completion = self.own_calls.pop_front()?;
        let Completion { user_data, bytes_moved, .. } = *completion;
        let (result, memory) = self.open(completion);
        Some(Completion { user_data, result, memory, bytes_moved })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing;

    const SECOND: Duration = Duration::from_secs(1);

    fn with_buffer(ops: &mut Ops) -> OpId {
        ops.start(Verb::Call, 7, SECOND, Some(LocalMemory::Pooled(testing::pool().alloc(64).unwrap())), 0)
    }

    #[test]
    fn an_operation_completes_once_and_is_not_due_afterwards() {
        let mut ops = Ops::default();
        let op = with_buffer(&mut ops);
        ops.complete(op, Ok(Output::Nothing));
        ops.complete(op, Err(Error::cancelled()));
        let completion = ops.poll_completion().unwrap();
        assert!(completion.user_data == 7 && completion.result.is_ok() && completion.memory.is_some());
        assert!(ops.poll_completion().is_none());
        assert_eq!(ops.pop_due(NEVER - 1), None);
    }

    #[test]
    fn an_aborted_operation_whose_memory_is_lent_waits_and_then_ends_unfenced_without_it() {
        let mut ops = Ops::default();
        let op = with_buffer(&mut ops);
        ops.abort(op, Error::cancelled(), true, 10);
        assert!(ops.poll_completion().is_none());
        assert_eq!(ops.pop_due(FENCE_TIMEOUT), None);
        assert_eq!(ops.pop_due(FENCE_TIMEOUT + 10), Some(op));

        ops.complete_unfenced(op, &Error::cancelled(), false);
        let completion = ops.poll_completion().unwrap();
        assert_eq!(completion.result.unwrap_err().kind, ErrorKind::Unfenced);
        assert!(completion.memory.is_none());
    }

    #[test]
    fn a_member_that_waits_for_fences_does_so_only_for_memory_that_can_still_be_touched() {
        let mut ops = Ops::default();
        let lent = with_buffer(&mut ops);
        let ordinary = ops.start(Verb::Call, 8, SECOND, Some(testing::Bytes::memory(vec![0])), 0);
        assert!(!ops.goes_on_waiting(lent, false, 0));

        ops.waits_for_fences = true;
        assert!(ops.goes_on_waiting(lent, false, 0) && ops.goes_on_waiting(ordinary, true, 0));
        assert!(!ops.goes_on_waiting(ordinary, false, 0));
    }
}
