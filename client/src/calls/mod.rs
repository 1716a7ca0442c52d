//! The calls between this member and one incarnation of a peer. No I/O and no
//! clock: descriptors and the time go in, descriptors and results come out.
//!
//! A call id belongs to the pair of incarnations, so this state outlives lanes,
//! epochs and agents. At every Up the caller resumes each call that it has sent,
//! by id. The callee answers from what it holds, or says that the call is missing,
//! and only then is the request sent again. So no call reaches a handler twice.
//!
//! A response is kept until the caller acknowledges it, which it does by using
//! the slot again or by sending a floor above the call's id.

mod callee;
mod caller;
mod header;
#[cfg(test)]
mod tests;

use std::ops::{Deref, Range};
use std::sync::Arc;

use laneway_ipc::descriptor::{Descriptor, LinkId, Span, Turn};
use laneway_ipc::{Cell, HEADER_SIZE, Region, SlotIndex};
use zerocopy::{FromBytes, IntoBytes};

pub use self::callee::{Answer, Incoming};
use self::{callee::Callee, caller::Caller, header::Header};
use crate::{Error, ErrorKind};

/// Microseconds on a clock of the member's own.
pub type Micros = u64;
pub const NEVER: Micros = Micros::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CallId(pub u64);

pub fn peer_gone(peer: &dyn std::fmt::Display) -> Error {
    Error::new(ErrorKind::PeerGone, format!("{peer} has left, crashed or been replaced; ask for the peer again"))
}

/// A shorter body is copied out of its cell, which costs less than lending it.
const LEND_FROM: usize = 1024;

/// Bytes in a cell, or on the heap. Holding them keeps their region mapped.
#[derive(Debug)]
pub enum Body {
    Owned(Vec<u8>),
    InCell(Arc<Region>, Range<usize>),
}

impl Default for Body {
    fn default() -> Self {
        Self::Owned(Vec::new())
    }
}

impl Deref for Body {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Owned(bytes) => bytes,
            Self::InCell(region, range) => region.memory.view(range.clone()),
        }
    }
}

impl Body {
    fn make_owned(&mut self) {
        if let Self::InCell(..) = self {
            *self = Self::Owned(self.to_vec());
        }
    }

    /// Writes the bytes, in place.
    pub fn fill(&mut self, write: impl FnOnce(&mut [u8])) {
        match self {
            Self::Owned(bytes) => write(bytes),
            Self::InCell(region, range) => region.memory.fill(range.clone(), write),
        }
    }
}

/// The body of a reply. If `slot` is set, [`Conversation::release`] must follow.
#[derive(Debug)]
pub struct Delivery {
    pub body: Body,
    slot: Option<SlotIndex>,
}

impl Delivery {
    pub fn is_lent(&self) -> bool {
        self.slot.is_some()
    }
}

/// What a conversation wants done. `T` is the owner's name for a call.
#[derive(Debug)]
pub struct Effects<T> {
    pub descriptors: Vec<Descriptor>,
    pub finished: Vec<(T, Result<Delivery, Error>)>,
}

impl<T> Default for Effects<T> {
    fn default() -> Self {
        Self { descriptors: Vec::new(), finished: Vec::new() }
    }
}

/// The region that the agent has attached for this peer.
#[derive(Debug)]
struct Link {
    id: LinkId,
    region: Arc<Region>,
    /// Set while the peer is Up.
    span: Option<Span>,
}

impl Link {
    /// Where a body of `len` bytes goes in a cell of the outbox, if it fits.
    fn place(&self, cell: Cell, len: usize) -> Option<Range<usize>> {
        let range = self.region.geometry.sent(cell)?;
        let start = range.start + HEADER_SIZE;
        (len <= range.end - start).then(|| start..start + len)
    }

    /// Puts `body` and its header in a cell, unless the body is there already.
    /// Gives the message's length, or `None` if it does not fit.
    fn load(&self, cell: Cell, header: &Header, body: &mut Body) -> Option<u32> {
        let place = self.place(cell, body.len())?;
        if !matches!(body, Body::InCell(region, range) if Arc::ptr_eq(region, &self.region) && *range == place) {
            self.region.memory.write(place.start, body);
            *body = Body::InCell(self.region.clone(), place.clone());
        }
        self.region.memory.write(place.start - HEADER_SIZE, header.as_bytes());
        u32::try_from(HEADER_SIZE + place.len()).ok()
    }

    /// Reads a message of `len` bytes from a cell of the inbox.
    fn unload(&self, cell: Cell, len: u32) -> Option<(Header, Body)> {
        let range = self.region.geometry.received(cell).filter(|range| len as usize <= range.len())?;
        let end = range.start + len as usize;
        let (header, _) = Header::read_from_prefix(self.region.memory.view(range.start..end)).ok()?;
        Some((header, Body::InCell(self.region.clone(), range.start + HEADER_SIZE..end)))
    }

    fn take_turn<T>(&self, slot: SlotIndex, turn: Turn, effects: &mut Effects<T>) {
        if let Some(span) = self.span {
            effects.descriptors.push(Descriptor::Turn { link: self.id, span, slot, turn });
        }
    }

    fn holds(&self, body: &Body) -> bool {
        matches!(body, Body::InCell(region, _) if Arc::ptr_eq(region, &self.region))
    }

    /// Each end lends fewer than half the slots, so that no holder of bodies can stall the rest.
    fn may_lend(&self, body: &Body, lent: u32) -> bool {
        body.len() >= LEND_FROM && 2 * (lent + 1) < self.region.geometry.slots && self.holds(body)
    }
}

#[derive(Debug)]
pub struct Conversation<T> {
    link: Option<Link>,
    caller: Caller<T>,
    callee: Callee,
}

impl<T> Conversation<T> {
    /// `peer` names the peer in errors.
    pub fn new(peer: String) -> Self {
        Self { link: None, caller: Caller::new(peer), callee: Callee::default() }
    }

    pub fn link(&self) -> Option<LinkId> {
        self.link.as_ref().map(|link| link.id)
    }

    pub fn is_up(&self) -> bool {
        self.link.as_ref().is_some_and(|link| link.span.is_some())
    }

    /// Moves to a new region. Nothing moves in it before the next Up.
    pub fn attach(&mut self, id: LinkId, region: Arc<Region>) {
        self.detach();
        self.caller.attach(region.geometry.slots);
        self.callee.attach(region.geometry.slots);
        self.link = Some(Link { id, region, span: None });
    }

    /// Lets go of the region, and keeps every call.
    pub fn detach(&mut self) {
        if self.link.take().is_some() {
            self.caller.detach();
            self.callee.detach();
        }
    }

    /// Takes a descriptor from the agent.
    pub fn handle(&mut self, descriptor: Descriptor, now: Micros, effects: &mut Effects<T>) {
        let Some(link) = self.link.as_mut().filter(|link| link.id == descriptor.link()) else { return };
        match descriptor {
            Descriptor::Up { span, .. } => {
                link.span = Some(span);
                self.callee.forget_turns();
                self.caller.resume(link, now, effects);
            }
            Descriptor::Down { .. } | Descriptor::Left { .. } => link.span = None,
            Descriptor::Turn { span, .. } if link.span != Some(span) => {}
            Descriptor::Turn { slot, turn, .. } => match turn {
                Turn::Request { len } => self.callee.on_request(link, slot, len, now, effects),
                Turn::Resume { call } => self.callee.on_resume(link, slot, CallId(call), effects),
                Turn::Cancel { call } => self.callee.on_cancel(link, CallId(call), effects),
                Turn::Response { len } => self.caller.on_response(link, slot, len, now, effects),
            },
        }
    }

    /// Starts a call whose body is `parts`, joined. It ends in [`Effects::finished`].
    pub fn call(
        &mut self,
        ticket: T,
        op: u32,
        parts: &[&[u8]],
        deadline: Micros,
        now: Micros,
        effects: &mut Effects<T>,
    ) -> CallId {
        self.caller.call(self.link.as_ref(), ticket, op, parts, deadline, now, effects)
    }

    /// Stops waiting for a call and asks the peer to drop it. Tells whether it may have run.
    pub fn abandon(&mut self, id: CallId, effects: &mut Effects<T>) -> bool {
        self.caller.abandon(self.link.as_ref(), id, effects)
    }

    /// Gives back the slot of a reply.
    pub fn release(&mut self, delivery: &Delivery, now: Micros, effects: &mut Effects<T>) {
        if let (Some(link), Some(slot)) = (&self.link, delivery.slot)
            && link.holds(&delivery.body)
        {
            self.caller.release(link, slot, now, effects);
        }
    }

    /// Whether any call of this member's waits for a response.
    pub fn is_calling(&self) -> bool {
        self.caller.is_calling()
    }

    /// Ends every call with `error`, for good.
    pub fn end(self, error: &Error, effects: &mut Effects<T>) {
        self.caller.end(error, effects);
    }

    pub fn has_requests(&self) -> bool {
        self.callee.has_requests()
    }

    /// Whether any request waits for a handler, or for its answer.
    pub fn is_serving(&self) -> bool {
        self.callee.is_serving()
    }

    /// The next request that has not expired. [`Self::answer`] must follow.
    pub fn next_request(&mut self, now: Micros, effects: &mut Effects<T>) -> Option<Incoming> {
        self.callee.next_request(self.link.as_ref(), now, effects)
    }

    /// Room for a reply of `len` bytes, in its slot if it can be, to fill and pass to [`Self::answer`].
    pub fn reserve(&mut self, id: CallId, len: usize) -> Body {
        self.callee.reserve(self.link.as_ref(), id, len)
    }

    /// Fails if the reply is too large, in which case the caller is told so.
    pub fn answer(&mut self, id: CallId, answer: Answer, effects: &mut Effects<T>) -> Result<(), Error> {
        self.callee.answer(self.link.as_ref(), id, answer, effects)
    }

    /// Refuses every request that arrives from now on.
    pub fn drain(&mut self) {
        self.callee.drain();
    }
}
