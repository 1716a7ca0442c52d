//! The calls that this member makes to one peer.
//!
//! A call keeps its slot until a response arrives, even after its owner has given
//! up: until then the peer may still be reading the request's cell. It keeps the
//! slot's number in a new region too, because the peer may have kept its old one.

use std::collections::{BTreeMap, BTreeSet};

use laneway_ipc::descriptor::Turn;
use laneway_ipc::{Cell, SlotIndex};

use super::header::{Header, Kind};
use super::{Body, CallId, Delivery, Effects, Link, Micros};
use crate::{Error, ErrorKind};

#[derive(Debug)]
struct Call<T> {
    /// `None` once it is abandoned.
    ticket: Option<T>,
    op: u32,
    deadline: Micros,
    body: Body,
    /// The peer may hold it.
    sent: bool,
    slot: Option<SlotIndex>,
}

#[derive(Debug)]
pub(super) struct Caller<T> {
    peer: String,
    next: CallId,
    calls: BTreeMap<CallId, Call<T>>,
    /// The calls without a slot, oldest first.
    waiting: BTreeSet<CallId>,
    slots: Vec<Option<CallId>>,
    /// A stack, so that a light load stays on warm cache lines.
    free: Vec<SlotIndex>,
    lent: u32,
}

impl<T> Caller<T> {
    pub fn new(peer: String) -> Self {
        let (calls, waiting) = (BTreeMap::new(), BTreeSet::new());
        Self { peer, next: CallId(1), calls, waiting, slots: Vec::new(), free: Vec::new(), lent: 0 }
    }

    pub fn is_calling(&self) -> bool {
        self.calls.values().any(|call| call.ticket.is_some())
    }

    pub fn detach(&mut self) {
        self.calls.values_mut().for_each(|call| call.body.make_owned());
    }

    pub fn attach(&mut self, slots: u32) {
        for id in self.slots.drain(self.slots.len().min(slots as usize)..).flatten() {
            match self.calls.get_mut(&id) {
                Some(call) if call.ticket.is_some() => {
                    call.slot = None;
                    self.waiting.insert(id);
                }
                _ => drop(self.calls.remove(&id)),
            }
        }
        self.slots.resize(slots as usize, None);
        self.free = (0..slots).rev().map(SlotIndex).filter(|slot| self.slots[slot.index()].is_none()).collect();
        self.lent = 0;
    }

    #[expect(clippy::too_many_arguments, reason = "a call, and what every step takes")]
    pub fn call(
        &mut self,
        link: Option<&Link>,
        ticket: T,
        op: u32,
        parts: &[&[u8]],
        deadline: Micros,
        now: Micros,
        effects: &mut Effects<T>,
    ) -> CallId {
        let id = self.next;
        self.next.0 += 1;
        let link = link.filter(|link| link.span.is_some());

        // With a slot at hand, the one copy goes straight into it.
        let len = parts.iter().map(|part| part.len()).sum();
        let slot = self.free.last().filter(|_| self.waiting.is_empty());
        let place = link.zip(slot).and_then(|(link, &slot)| Some((link, link.place(Cell::Request(slot), len)?)));
        let body = match place {
            Some((link, place)) => {
                parts.iter().fold(place.start, |offset, part| {
                    link.region.memory.write(offset, part);
                    offset + part.len()
                });
                Body::InCell(link.region.clone(), place)
            }
            None => Body::Owned(parts.concat()),
        };
        self.calls.insert(id, Call { ticket: Some(ticket), op, deadline, body, sent: false, slot: None });
        self.waiting.insert(id);
        if let Some(link) = link {
            self.seat_waiting(link, now, effects);
        }
        id
    }

    /// At an Up: takes a turn for every call that has a slot, or can get one.
    pub fn resume(&mut self, link: &Link, now: Micros, effects: &mut Effects<T>) {
        for slot in (0..link.region.geometry.slots).map(SlotIndex) {
            if let Some(id) = self.slots[slot.index()] {
                self.take_turn(link, slot, id, now, effects);
            }
        }
        self.seat_waiting(link, now, effects);
    }

    fn seat_waiting(&mut self, link: &Link, now: Micros, effects: &mut Effects<T>) {
        while link.span.is_some()
            && let Some(&slot) = self.free.last()
            && let Some(id) = self.waiting.pop_first()
        {
            self.free.pop();
            self.slots[slot.index()] = Some(id);
            self.take_turn(link, slot, id, now, effects);
        }
    }

    fn take_turn(&mut self, link: &Link, slot: SlotIndex, id: CallId, now: Micros, effects: &mut Effects<T>) {
        let floor = self.calls.first_key_value().map_or(id, |(&id, _)| id);
        let Some(call) = self.calls.get_mut(&id) else { return };
        call.slot = Some(slot);
        if call.sent {
            link.take_turn(slot, Turn::Resume { call: id.0 }, effects);
            if call.ticket.is_none() {
                link.take_turn(slot, Turn::Cancel { call: id.0 }, effects);
            }
            return;
        }
        let header = Header {
            floor: floor.0.into(),
            sent_at: now.into(),
            deadline: call.deadline.into(),
            ..Header::new(id, Kind::Request, call.op)
        };
        if let Some(len) = link.load(Cell::Request(slot), &header, &mut call.body) {
            call.sent = true;
            link.take_turn(slot, Turn::Request { len }, effects);
        } else {
            let (size, limit) = (call.body.len(), link.region.geometry.outgoing.request);
            let message = format!(
                "cannot call {}: the request has {size} bytes and a slot holds {limit}; \
                 split it, or raise the Transport's requestSlotSize",
                self.peer
            );
            self.finish(slot, Err(Error::new(ErrorKind::LimitExceeded, message)), effects);
        }
    }

    pub fn on_response(&mut self, link: &Link, slot: SlotIndex, len: u32, now: Micros, effects: &mut Effects<T>) {
        let Some(&Some(id)) = self.slots.get(slot.index()) else { return };
        let Some(call) = self.calls.get_mut(&id) else { return };
        let (header, mut body) = link.unload(Cell::Response(slot), len).unwrap_or_default();
        let kind = header.kind().filter(|_| header.call.get() == id.0);

        if kind == Some(Kind::Missing) && call.ticket.is_some() {
            call.sent = false;
            self.take_turn(link, slot, id, now, effects);
        } else if kind == Some(Kind::Reply) {
            let lend = call.ticket.is_some() && link.may_lend(&body, self.lent);
            if !lend {
                body.make_owned();
            }
            self.finish(slot, Ok(Delivery { body, slot: lend.then_some(slot) }), effects);
        } else {
            let error = self.failure(link, kind, header.code.get(), &body);
            self.finish(slot, Err(error), effects);
        }
        self.seat_waiting(link, now, effects);
    }

    fn failure(&self, link: &Link, kind: Option<Kind>, code: u32, body: &[u8]) -> Error {
        let error = |kind, text: &str| Error::new(kind, format!("{} {text}", self.peer));
        match kind {
            Some(Kind::Failed) => {
                let text = format!("failed the call with code {code}: {}", String::from_utf8_lossy(body));
                error(ErrorKind::Remote, &text).coded(code).ran(true)
            }
            Some(Kind::Dropped) => error(ErrorKind::Remote, "dropped the request without answering it").ran(true),
            Some(Kind::TooLarge) => {
                let limit = link.region.geometry.outgoing.response;
                let text = format!(
                    "ran the call, but its reply is larger than a slot's {limit} bytes; \
                     ask for less, or raise the Transport's responseSlotSize"
                );
                error(ErrorKind::LimitExceeded, &text).ran(true)
            }
            Some(Kind::Abandoned) => error(ErrorKind::Cancelled, "gave the call up").ran(true),
            Some(Kind::Expired | Kind::Missing) => error(ErrorKind::Timeout, "did not get to the call by its deadline"),
            Some(Kind::Draining) => error(ErrorKind::Draining, "is draining and takes no new calls"),
            Some(Kind::Unreadable) => error(ErrorKind::Unsupported, "could not read the request: upgrade its library"),
            Some(Kind::Request | Kind::Reply) | None => {
                error(ErrorKind::Unsupported, "sent a response that this library cannot read").ran(true)
            }
        }
    }

    fn finish(&mut self, slot: SlotIndex, result: Result<Delivery, Error>, effects: &mut Effects<T>) {
        if result.as_ref().is_ok_and(Delivery::is_lent) {
            self.lent += 1;
        } else {
            self.free.push(slot);
        }
        let call = self.slots[slot.index()].take().and_then(|id| self.calls.remove(&id));
        effects.finished.extend(call.and_then(|call| call.ticket).map(|ticket| (ticket, result)));
    }

    pub fn release(&mut self, link: &Link, slot: SlotIndex, now: Micros, effects: &mut Effects<T>) {
        self.lent -= 1;
        self.free.push(slot);
        self.seat_waiting(link, now, effects);
    }

    pub fn abandon(&mut self, link: Option<&Link>, id: CallId, effects: &mut Effects<T>) -> bool {
        let Some(call) = self.calls.get_mut(&id) else { return true };
        let sent = call.sent;
        match call.slot {
            Some(slot) => {
                call.body = Body::default();
                if let (Some(link), Some(_)) = (link, call.ticket.take()) {
                    link.take_turn(slot, Turn::Cancel { call: id.0 }, effects);
                }
            }
            None => {
                self.waiting.remove(&id);
                self.calls.remove(&id);
            }
        }
        sent
    }

    pub fn end(self, error: &Error, effects: &mut Effects<T>) {
        let ended = |call: Call<T>| Some((call.ticket?, Err(error.clone().ran(call.sent))));
        effects.finished.extend(self.calls.into_values().filter_map(ended));
    }
}
