//! The calls between this member and one incarnation of a peer. No I/O and no
//! clock: descriptors and the time go in, descriptors and results come out.
//!
//! A call id belongs to the pair of incarnations, so this state outlives lanes,
//! epochs and agents. At every Up the caller resumes each call that it has sent,
//! by id. The callee answers from what it holds, or says that the call is missing,
//! and only then is the request sent again. So no call reaches a handler twice.
//!
//! A response is kept until the caller acknowledges it, which it does by using
//! the slot again or by sending a floor above the call's id. A tagged message is a
//! call that is answered when the member takes it in. Small ones that must wait share a call.

pub mod body;
mod bundle;
mod callee;
mod caller;
mod header;
mod lane_set;
mod skew;
mod tags;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::sync::Arc;

use laneway_ipc::bulk::Token;
use laneway_ipc::descriptor::{Descriptor, LaneSetId, Turn};
use laneway_ipc::message::{Identity, Incarnation};
use laneway_ipc::{Region, SlotIndex};

pub use self::body::Body;
use self::callee::Callee;
pub use self::callee::{Answer, Incoming};
use self::caller::Caller;
use self::lane_set::Link;
pub use self::tags::Letter;
use crate::Error;
use crate::bulk::exports::Exports;
use crate::bulk::pool::Pool;

/// Microseconds on a clock of the member's own.
pub type Micros = u64;
pub const NEVER: Micros = Micros::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CallId(pub u64);

#[derive(Clone, Copy, Debug)]
pub enum Purpose {
    Request { op: u32 },
    Message { tag: u64 },
}

#[derive(Debug)]
pub enum Source<'a> {
    Parts(&'a [&'a [u8]]),
    Whole(Body),
}

/// A call to make.
#[derive(Debug)]
pub struct Order<'a> {
    pub purpose: Purpose,
    pub body: Source<'a>,
    pub deadline: Micros,
}

/// A body that is to be read from an export of the peer's.
#[derive(Clone, Copy, Debug)]
pub struct Far {
    pub token: Token,
    pub len: usize,
}

/// A reply.
#[derive(Debug)]
pub enum Delivery {
    /// If it has a slot, [`Conversation::release`] must follow.
    Here(Body, Option<SlotIndex>),
    /// [`Conversation::reply_fetched`] must follow, however the fetch ends.
    Far(CallId, Far),
}

/// What a member's conversations work with, and want done. `T` is the owner's name for a call.
pub struct Effects<T> {
    pub descriptors: Vec<Descriptor>,
    pub finished: VecDeque<(T, Result<Delivery, Error>)>,
    pub pool: Pool,
    pub exports: Exports<T>,
}

impl<T> Effects<T> {
    /// `random` gives the tokens of exports.
    pub fn new(pool: Pool, random: Box<dyn FnMut() -> u64 + Send>) -> Self {
        Self { descriptors: Vec::new(), finished: VecDeque::new(), pool, exports: Exports::new(random) }
    }
}

#[derive(Debug)]
pub struct Conversation<T> {
    peer: Incarnation,
    lane_set: Option<Link>,
    caller: Caller<T>,
    callee: Callee,
}

impl<T> Conversation<T> {
    pub fn new(peer: &Identity) -> Self {
        Self {
            peer: peer.incarnation,
            lane_set: None,
            caller: Caller::new(peer.to_string()),
            callee: Callee::default(),
        }
    }

    pub fn lane_set(&self) -> Option<LaneSetId> {
        self.lane_set.as_ref().map(|lane_set| lane_set.id)
    }

    pub fn is_up(&self) -> bool {
        self.lane_set.as_ref().is_some_and(|lane_set| lane_set.up_seq.is_some())
    }

    /// Moves to a new region. Nothing moves in it before the next Up.
    pub fn attach(&mut self, id: LaneSetId, region: Arc<Region>) {
        self.detach();
        self.caller.attach(region.geometry.slots);
        self.callee.attach(region.geometry.slots);
        self.lane_set = Some(Link { id, peer: self.peer, region, up_seq: None });
    }

    /// Lets go of the region, and keeps every call.
    pub fn detach(&mut self) {
        if self.lane_set.take().is_some() {
            self.caller.detach();
            self.callee.detach();
        }
    }

    /// Takes a descriptor from the agent.
    pub fn handle(&mut self, descriptor: Descriptor, now: Micros, effects: &mut Effects<T>) {
        let Some(lane_set) = self.lane_set.as_mut().filter(|lane_set| Some(lane_set.id) == descriptor.lane_set())
        else {
            return;
        };
        match descriptor {
            Descriptor::Up { up_seq, .. } => {
                lane_set.up_seq = Some(up_seq);
                self.callee.forget_turns();
                self.caller.resume(lane_set, now, effects);
            }
            Descriptor::Down { .. } => lane_set.up_seq = None,
            Descriptor::Turn { up_seq, slot, turn, .. } if lane_set.up_seq == Some(up_seq) => match turn {
                Turn::Request { len } => self.callee.on_request(lane_set, slot, len, now, effects),
                Turn::Resume { call } => self.callee.on_resume(lane_set, slot, CallId(call), effects),
                Turn::Cancel { call } => self.callee.on_cancel(lane_set, CallId(call), effects),
                Turn::Response { len } => self.caller.on_response(lane_set, slot, len, now, effects),
            },
            _ => {}
        }
    }

    /// Starts a call. It ends in [`Effects::finished`].
    pub fn call(&mut self, ticket: T, order: Order<'_>, now: Micros, effects: &mut Effects<T>) -> CallId {
        self.caller.call(self.lane_set.as_ref(), ticket, order, now, effects)
    }

    /// Stops waiting for a call and asks the peer to drop it. Tells whether it may have run.
    pub fn abandon(&mut self, id: CallId, ticket: &T, effects: &mut Effects<T>) -> bool
    where
        T: PartialEq,
    {
        self.caller.abandon(self.lane_set.as_ref(), id, ticket, effects)
    }

    /// Gives back the slot that a reply's body lies in.
    pub fn release(&mut self, body: &Body, slot: SlotIndex, now: Micros, effects: &mut Effects<T>) {
        if let Some(lane_set) = self.lane_set.as_ref().filter(|lane_set| lane_set.holds(body)) {
            self.caller.release(lane_set, slot, now, effects);
        }
    }

    /// Lets the peer free a reply that it has kept for us to fetch.
    pub fn reply_fetched(&mut self, id: CallId, now: Micros, effects: &mut Effects<T>) {
        self.caller.fetched(self.lane_set.as_ref(), id, now, effects);
    }

    /// Whether any call of this member's waits for a response, even one that was given up.
    pub fn is_calling(&self) -> bool {
        self.caller.is_calling()
    }

    /// Ends every call with `error`, for good. Gives the messages that had arrived.
    pub fn end(self, error: &Error, effects: &mut Effects<T>) -> impl Iterator<Item = Letter> + use<T> {
        self.caller.end(error, effects);
        self.callee.letters.into_rest()
    }

    pub fn has_requests(&self) -> bool {
        self.callee.has_requests()
    }

    /// Whether any request that has arrived still lacks its body.
    pub fn awaits_bodies(&self) -> bool {
        self.callee.awaits_bodies()
    }

    /// Whether any request waits for a handler, for its answer, or for that to be fetched.
    pub fn is_serving(&self) -> bool {
        self.callee.is_serving()
    }

    /// The body of a request or message that should be fetched now. [`Self::request_fetched`] must follow.
    pub fn next_fetch(&mut self) -> Option<(CallId, Far)> {
        self.callee.next_fetch()
    }

    pub fn request_fetched(&mut self, id: CallId, body: Option<Body>, effects: &mut Effects<T>) {
        self.callee.on_fetched(self.lane_set.as_ref(), id, body, effects);
    }

    /// The next message in order.
    pub fn peek_letter(&self) -> Option<&Letter> {
        self.callee.letters.peek()
    }

    pub fn take_letter(&mut self, effects: &mut Effects<T>) -> Option<Letter> {
        self.callee.take_letter(self.lane_set.as_ref(), effects)
    }

    /// The next request that has not expired. [`Self::answer`] must follow.
    pub fn next_request(&mut self, now: Micros, effects: &mut Effects<T>) -> Option<Incoming> {
        self.callee.next_request(self.lane_set.as_ref(), now, effects)
    }

    /// Room for a reply of `len` bytes, in its slot if it can be, to fill and pass to [`Self::answer`].
    pub fn reserve(&mut self, id: CallId, len: usize, pool: &Pool) -> Result<Body, Error> {
        self.callee.reserve(self.lane_set.as_ref(), id, len, pool)
    }

    pub fn answer(&mut self, id: CallId, answer: Answer, effects: &mut Effects<T>) {
        self.callee.answer(self.lane_set.as_ref(), id, answer, effects);
    }

    /// Refuses every request that arrives from now on.
    pub fn drain(&mut self) {
        self.callee.drain();
    }
}
