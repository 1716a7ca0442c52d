//! What the callee keeps of one call, and how many are in each state.

use laneway_ipc::SlotIndex;

use crate::Micros;
use crate::memory::Body;
use crate::rpc::header::Kind;
use crate::rpc::pack::OpenPack;
use crate::rpc::slots::OutgoingBody;
use crate::rpc::types::Incoming;
use crate::seq_queue::Seq;

/// All of a call but its body.
#[derive(Clone, Copy, Debug)]
pub(super) enum Envelope {
    Request {
        op: u32,
        deadline: Micros,
    },
    /// A batch has no tag of its own.
    Message {
        tag: Option<u64>,
        number: u64,
    },
    Staged,
}

#[derive(Debug)]
pub(super) enum State {
    /// Its body is still with the caller. It has this place in one of the queues of fetches.
    Unfetched(Envelope, Seq),
    Fetching(Envelope),
    /// With its place in the queue of requests.
    Queued(Incoming, Seq),
    /// The handler may be using the request's cell (`reading`) or the response's (`writing`).
    Running {
        reading: bool,
        writing: bool,
    },
    /// With its place in the queue of requests, where it is while none of its calls runs.
    Pack(Box<OpenPack>, Seq),
    /// The library itself is serving it. It is answered soon, so it cannot be cancelled and holds up no drain.
    Staged,
    /// A message or a skip, which gets this answer when the member has taken the messages up to it.
    Undelivered(Kind),
    Answered {
        kind: Kind,
        code: u32,
        outgoing: OutgoingBody,
    },
}

impl State {
    /// Answered with no body.
    pub fn answered(kind: Kind) -> Self {
        Self::Answered { kind, code: 0, outgoing: OutgoingBody::default() }
    }
}

#[derive(Debug)]
pub(super) struct Call {
    pub state: State,
    /// `None` after a change of region, until the caller resumes it.
    pub slot: Option<SlotIndex>,
    /// The caller has taken its turn since the last Up, and we have not.
    pub our_turn: bool,
    pub is_staged: bool,
}

/// How many calls are in the states that are asked about, so that no question needs a scan.
#[derive(Debug, Default)]
pub(super) struct Counts {
    /// They wait for their body, a handler or an answer, or their reply waits to be fetched.
    pub unfinished: u32,
    pub requests_without_body: u32,
    /// Large requests that have room in the pool, and that no handler has yet.
    pub fetched_ahead: u32,
    /// Requests that a handler reads in their cell.
    pub lent: u32,
}

impl Counts {
    /// `change` is 1 for a call that enters `state`, and -1 for one that leaves it.
    #[inline(always)]
    pub fn add(&mut self, state: &State, change: i32) {
        let apply = |count: &mut u32| *count = count.wrapping_add_signed(change);
        match state {
            State::Answered { outgoing, .. } if !matches!(outgoing.body, Body::Pooled(_)) => return,
            State::Undelivered(_) | State::Staged => return,
            State::Unfetched(Envelope::Request { .. }, _) => apply(&mut self.requests_without_body),
            State::Fetching(Envelope::Request { .. }) => {
                apply(&mut self.requests_without_body);
                apply(&mut self.fetched_ahead);
            }
            State::Queued(Incoming { body: Body::Pooled(_), .. }, _) => apply(&mut self.fetched_ahead),
            State::Running { reading: true, .. } => apply(&mut self.lent),
            _ => {}
        }
        apply(&mut self.unfinished);
    }

    #[inline(always)]
    pub fn replace(&mut self, state: &mut State, next: State) -> State {
        self.add(state, -1);
        self.add(&next, 1);
        std::mem::replace(state, next)
    }
}
