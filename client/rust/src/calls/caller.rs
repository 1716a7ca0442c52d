//! The calls that this member makes to one peer.
//!
//! A call keeps its slot until a response arrives, even after its owner has given
//! up: until then the peer may still be reading the request's cell. It keeps the
//! slot's number in a new region too, because the peer may have kept its old one.

use std::collections::{BTreeMap, BTreeSet};

use laneway_ipc::descriptor::Turn;
use laneway_ipc::{Cell, SlotIndex};

use super::body::{join_into, total_len};
use super::header::{Header, Kind};
use super::lane_set::{Link, Parcel};
use super::{Body, CallId, Delivery, Effects, Micros, NEVER, Order, Purpose, Source, bundle};
use crate::{Error, ErrorKind};

#[derive(Clone, Copy, Debug)]
enum Role {
    Request {
        op: u32,
    },
    /// It gets its number when the window lets it go. A bundle has no tag of its own.
    Message {
        tag: Option<u64>,
        number: Option<u64>,
    },
    /// A message that was given up, whose number must still arrive.
    Skip {
        number: u64,
    },
    /// Says that a reply has been fetched, or never will be.
    Receipt {
        call: CallId,
    },
}

#[derive(Debug)]
struct Call<T> {
    /// `None` once it is abandoned, and for the library's own.
    ticket: Option<T>,
    /// Those of a bundle's messages, in order.
    riders: Vec<T>,
    role: Role,
    deadline: Micros,
    parcel: Parcel,
    /// The peer may hold it.
    sent: bool,
    /// What the peer may hold is no longer wanted.
    cancelled: bool,
    slot: Option<SlotIndex>,
}

impl<T> Call<T> {
    fn must_arrive(&self) -> bool {
        self.ticket.is_some() || !matches!(self.role, Role::Request { .. })
    }

    fn number(&self) -> Option<u64> {
        match self.role {
            Role::Message { number, .. } => number,
            Role::Skip { number } => Some(number),
            Role::Request { .. } | Role::Receipt { .. } => None,
        }
    }

    /// Gives it up. A message that has a number becomes a skip.
    fn hollow(&mut self) -> impl Iterator<Item = T> + use<T> {
        self.role = self.number().map_or(self.role, |number| Role::Skip { number });
        self.parcel = Parcel::default();
        self.ticket.take().into_iter().chain(std::mem::take(&mut self.riders))
    }
}

fn bundle_room(lane_set: Option<&Link>) -> usize {
    lane_set.map_or(usize::MAX, |lane_set| lane_set.region.geometry.outgoing.request as usize).min(bundle::MOST_BYTES)
}

#[derive(Debug)]
pub(super) struct Caller<T> {
    peer: String,
    next: CallId,
    calls: BTreeMap<CallId, Call<T>>,
    /// The calls without a slot, oldest first. Receipts go ahead of them, since they free the peer's memory.
    waiting: BTreeSet<CallId>,
    receipts: BTreeSet<CallId>,
    slots: Vec<Option<CallId>>,
    /// A stack, so that a light load stays on warm cache lines.
    free: Vec<SlotIndex>,
    lent: u32,
    /// The calls whose replies are being fetched. The slots bound these too, and so what the peer keeps for us.
    fetching: BTreeSet<CallId>,
    /// The messages that wait for the window, and the numbers that have not been acknowledged.
    held: BTreeSet<CallId>,
    unacknowledged: BTreeSet<u64>,
    next_number: u64,
}

impl<T> Caller<T> {
    pub fn new(peer: String) -> Self {
        let (calls, waiting, receipts, slots, free, lent, fetching, held, unacknowledged, next_number) =
            Default::default();
        Self {
            peer,
            next: CallId(1),
            calls,
            waiting,
            receipts,
            slots,
            free,
            lent,
            fetching,
            held,
            unacknowledged,
            next_number,
        }
    }

    pub fn is_calling(&self) -> bool {
        !self.calls.is_empty()
    }

    pub fn detach(&mut self) {
        self.calls.values_mut().for_each(|call| call.parcel.body.leave_cell());
    }

    pub fn attach(&mut self, slots: u32) {
        if (slots as usize) < self.slots.len() {
            self.shrink(slots as usize);
        }
        self.slots.resize(slots as usize, None);
        self.free = (0..slots).rev().map(SlotIndex).filter(|slot| self.slots[slot.index()].is_none()).collect();
        self.lent = 0;
    }

    /// Unseats the calls beyond `slots`, and every message, since the window has shrunk too.
    fn shrink(&mut self, slots: usize) {
        for (&id, call) in self.calls.iter_mut().filter(|(_, call)| call.number().is_some()) {
            call.slot.take().into_iter().for_each(|slot| self.slots[slot.index()] = None);
            self.waiting.remove(&id);
            self.held.insert(id);
        }
        for id in self.slots.split_off(slots).into_iter().flatten() {
            match self.calls.get_mut(&id) {
                Some(call) if call.must_arrive() => {
                    call.slot = None;
                    let role = call.role;
                    self.queue_for(role).insert(id);
                }
                _ => self.withdraw(id),
            }
        }
    }

    /// Forgets a call that has no slot. No response will come, so only a receipt frees what the peer holds for it.
    fn withdraw(&mut self, id: CallId) {
        self.waiting.remove(&id);
        self.held.remove(&id);
        if self.calls.remove(&id).is_some_and(|call| call.sent) {
            self.add(None, Role::Receipt { call: id }, NEVER, Body::default());
        }
    }

    pub fn call(
        &mut self,
        lane_set: Option<&Link>,
        ticket: T,
        order: Order<'_>,
        now: Micros,
        effects: &mut Effects<T>,
    ) -> CallId {
        let role = match order.purpose {
            Purpose::Request { op } => Role::Request { op },
            Purpose::Message { tag } => Role::Message { tag: Some(tag), number: None },
        };
        if let (Purpose::Message { tag }, Source::Parts(parts)) = (order.purpose, &order.body)
            && self.holds_messages_back()
            && total_len(parts) <= bundle::LARGEST_PART
            && bundle::packed_len(total_len(parts)) <= bundle_room(lane_set)
        {
            return self.add_to_bundle(lane_set, ticket, tag, parts);
        }
        let body = match order.body {
            Source::Whole(body) => body,
            // With a slot at hand, the one copy goes straight into it.
            Source::Parts(parts) => {
                match lane_set.and_then(|lane_set| self.cell_at_hand(lane_set, role, total_len(parts))) {
                    Some(mut body) => {
                        body.fill(|place| join_into(parts, place));
                        body
                    }
                    None => Body::Owned(parts.concat()),
                }
            }
        };
        let id = self.add(Some(ticket), role, order.deadline, body);
        lane_set.into_iter().for_each(|lane_set| self.seat_waiting(lane_set, now, effects));
        id
    }

    fn holds_messages_back(&self) -> bool {
        !(self.held.is_empty() && self.window_admits(self.next_number))
    }

    fn add_to_bundle(&mut self, lane_set: Option<&Link>, ticket: T, tag: u64, parts: &[&[u8]]) -> CallId {
        let has_room = |call: &Call<T>| {
            call.number().is_none()
                && (1..bundle::MOST_PARTS).contains(&call.riders.len())
                && call.parcel.body.len() + bundle::packed_len(total_len(parts)) <= bundle_room(lane_set)
        };
        let open = self.held.last().copied().filter(|id| self.calls.get(id).is_some_and(has_room));
        let id =
            open.unwrap_or_else(|| self.add(None, Role::Message { tag: None, number: None }, NEVER, Body::default()));
        if let Some(Call { riders, parcel: Parcel { body: Body::Owned(bytes), .. }, .. }) = self.calls.get_mut(&id) {
            bundle::push(bytes, tag, parts);
            riders.push(ticket);
        }
        id
    }

    fn cell_at_hand(&self, lane_set: &Link, role: Role, len: usize) -> Option<Body> {
        let held_back = matches!(role, Role::Message { .. }) && self.holds_messages_back();
        let is_next = self.waiting.is_empty() && self.receipts.is_empty() && self.may_call() && !held_back;
        let slot = self.free.last().filter(|_| lane_set.up_seq.is_some() && is_next)?;
        Some(Body::InCell(lane_set.region.clone(), lane_set.place(Cell::Request(*slot), len)?))
    }

    fn add(&mut self, ticket: Option<T>, role: Role, deadline: Micros, body: Body) -> CallId {
        let id = self.next;
        self.next.0 += 1;
        self.calls.insert(
            id,
            Call {
                ticket,
                riders: Vec::new(),
                role,
                deadline,
                parcel: body.into(),
                sent: false,
                cancelled: false,
                slot: None,
            },
        );
        self.queue_for(role).insert(id);
        id
    }

    fn queue_for(&mut self, role: Role) -> &mut BTreeSet<CallId> {
        match role {
            Role::Request { .. } => &mut self.waiting,
            Role::Message { .. } | Role::Skip { .. } => &mut self.held,
            Role::Receipt { .. } => &mut self.receipts,
        }
    }

    fn may_call(&self) -> bool {
        self.fetching.len() < self.slots.len()
    }

    /// Messages take at most half the slots, so that a receiver that pushes back stalls no call.
    fn window_admits(&self, number: u64) -> bool {
        self.unacknowledged.first().is_none_or(|oldest| number - oldest < (self.slots.len() as u64 / 2).max(1))
    }

    /// At an Up: takes a turn for every call that has a slot, or can get one.
    pub fn resume(&mut self, lane_set: &Link, now: Micros, effects: &mut Effects<T>) {
        for slot in (0..lane_set.region.geometry.slots).map(SlotIndex) {
            if let Some(id) = self.slots[slot.index()] {
                self.take_turn(lane_set, slot, id, now, effects);
            }
        }
        self.seat_waiting(lane_set, now, effects);
    }

    fn seat_waiting(&mut self, lane_set: &Link, now: Micros, effects: &mut Effects<T>) {
        if lane_set.up_seq.is_none() {
            return;
        }
        while let Some(&id) = self.held.first()
            && self.window_admits(self.calls.get(&id).and_then(Call::number).unwrap_or(self.next_number))
        {
            if let Some(Call { role: Role::Message { number: number @ None, .. }, .. }) = self.calls.get_mut(&id) {
                self.unacknowledged.insert(*number.insert(self.next_number));
                self.next_number += 1;
            }
            self.waiting.extend(self.held.pop_first());
        }
        while let Some(&slot) = self.free.last()
            && let Some(id) = self.receipts.pop_first().or_else(|| self.may_call().then(|| self.waiting.pop_first())?)
        {
            self.free.pop();
            self.slots[slot.index()] = Some(id);
            self.take_turn(lane_set, slot, id, now, effects);
        }
    }

    #[expect(clippy::cast_possible_truncation, reason = "a message carries the low bits of its number")]
    fn take_turn(&mut self, lane_set: &Link, slot: SlotIndex, id: CallId, now: Micros, effects: &mut Effects<T>) {
        let floor = self.calls.keys().next().into_iter().chain(self.fetching.first()).min().map_or(id, |&id| id);
        let Some(call) = self.calls.get_mut(&id) else { return };
        call.slot = Some(slot);
        if call.sent {
            lane_set.take_turn(slot, Turn::Resume { call: id.0 }, effects);
            if call.cancelled {
                lane_set.take_turn(slot, Turn::Cancel { call: id.0 }, effects);
            }
            return;
        }
        let (kind, code, word) = match call.role {
            Role::Request { op } => (Kind::Request, op, 0),
            Role::Message { tag: Some(tag), number } => (Kind::Message, number.unwrap_or(0) as u32, tag),
            Role::Message { tag: None, number } => (Kind::Bundle, number.unwrap_or(0) as u32, 0),
            Role::Skip { number } => (Kind::Skip, number as u32, 0),
            Role::Receipt { call } => (Kind::Receipt, 0, call.0),
        };
        let (floor, sent_at, deadline, word) = (floor.0.into(), now.into(), call.deadline.into(), word.into());
        let header = Header { floor, sent_at, deadline, word, ..Header::new(id, kind, code) };
        match lane_set.load(Cell::Request(slot), header, &mut call.parcel, effects) {
            Ok(len) => {
                (call.sent, call.cancelled) = (true, false);
                lane_set.take_turn(slot, Turn::Request { len }, effects);
            }
            Err(error) if call.number().is_some() => {
                effects.finished.extend(call.hollow().map(|ticket| (ticket, Err(error.clone()))));
                self.take_turn(lane_set, slot, id, now, effects);
            }
            Err(error) => self.finish(slot, Err(error), effects),
        }
    }

    pub fn on_response(&mut self, lane_set: &Link, slot: SlotIndex, len: u32, now: Micros, effects: &mut Effects<T>) {
        let Some(&Some(id)) = self.slots.get(slot.index()) else { return };
        let Some(call) = self.calls.get_mut(&id) else { return };
        let (header, mut body) = lane_set.unload(Cell::Response(slot), len).unwrap_or_default();
        let (kind, wanted) = (header.kind().filter(|_| header.call.get() == id.0), call.ticket.is_some());

        if kind == Some(Kind::Missing) && call.must_arrive() {
            call.sent = false;
            self.take_turn(lane_set, slot, id, now, effects);
        } else if let (Some(Kind::Reply), Some(far)) = (kind, header.far()) {
            self.fetching.insert(id);
            self.finish(slot, Ok(Delivery::Far(id, far)), effects);
            if !wanted {
                self.fetched(Some(lane_set), id, now, effects);
            }
        } else if kind == Some(Kind::Reply) {
            let lend = wanted && lane_set.may_lend(&body, self.lent);
            if !lend {
                body.leave_cell();
            }
            self.finish(slot, Ok(Delivery::Here(body, lend.then_some(slot))), effects);
        } else {
            let error = self.failure(kind, header.code.get(), &body);
            self.finish(slot, Err(error), effects);
        }
        self.seat_waiting(lane_set, now, effects);
    }

    fn failure(&self, kind: Option<Kind>, code: u32, body: &[u8]) -> Error {
        let error = |kind, text: &str| Error::new(kind, format!("{} {text}", self.peer));
        match kind {
            Some(Kind::Failed) => {
                let text = format!("failed the call with code {code}: {}", String::from_utf8_lossy(body));
                error(ErrorKind::Remote, &text).coded(code).ran(true)
            }
            Some(Kind::Dropped) => error(ErrorKind::Remote, "dropped the request without answering it").ran(true),
            Some(Kind::TooLarge) => {
                error(ErrorKind::LimitExceeded, "ran the call, but its reply is over 1 GiB or it has no memory for it")
                    .ran(true)
            }
            Some(Kind::Abandoned) => error(ErrorKind::Cancelled, "gave the call up").ran(true),
            Some(Kind::Expired | Kind::Missing) => error(ErrorKind::Timeout, "did not get to the call by its deadline"),
            Some(Kind::Draining) => error(ErrorKind::Draining, "is draining and takes no new calls"),
            Some(Kind::Unfetched) => error(ErrorKind::LimitExceeded, "could not allocate or pin memory for the body"),
            Some(Kind::Unreadable) => error(ErrorKind::Unsupported, "could not read the request: upgrade its library"),
            Some(Kind::Request | Kind::Reply | Kind::Message | Kind::Bundle | Kind::Skip | Kind::Receipt) | None => {
                error(ErrorKind::Unsupported, "sent a response that this library cannot read").ran(true)
            }
        }
    }

    fn finish(&mut self, slot: SlotIndex, result: Result<Delivery, Error>, effects: &mut Effects<T>) {
        if let Ok(Delivery::Here(_, Some(_))) = result {
            self.lent += 1;
        } else {
            self.free.push(slot);
        }
        let Some(call) = self.slots[slot.index()].take().and_then(|id| self.calls.remove(&id)) else { return };
        if let Some(number) = call.number() {
            self.unacknowledged.remove(&number);
        }
        let shared = || result.as_ref().map(|_| Delivery::Here(Body::default(), None)).map_err(Error::clone);
        effects.finished.extend(call.riders.into_iter().map(|ticket| (ticket, shared())));
        effects.finished.extend(call.ticket.map(|ticket| (ticket, result)));
    }

    pub fn release(&mut self, lane_set: &Link, slot: SlotIndex, now: Micros, effects: &mut Effects<T>) {
        self.lent -= 1;
        self.free.push(slot);
        self.seat_waiting(lane_set, now, effects);
    }

    pub fn fetched(&mut self, lane_set: Option<&Link>, call: CallId, now: Micros, effects: &mut Effects<T>) {
        self.fetching.remove(&call);
        self.add(None, Role::Receipt { call }, NEVER, Body::default());
        lane_set.into_iter().for_each(|lane_set| self.seat_waiting(lane_set, now, effects));
    }

    pub fn abandon(&mut self, lane_set: Option<&Link>, id: CallId, ticket: &T, effects: &mut Effects<T>) -> bool
    where
        T: PartialEq,
    {
        let Some(call) = self.calls.get_mut(&id) else { return true };
        let sent = call.sent;
        if let Some(index) = call.riders.iter().position(|rider| rider == ticket) {
            call.riders.remove(index);
            let (None, Body::Owned(bytes)) = (call.number(), &mut call.parcel.body) else { return true };
            bundle::remove(bytes, index);
            if !call.riders.is_empty() {
                return false;
            }
        }
        // Were it withdrawn, the window would open though the receiver has no room.
        if sent && call.number().is_some() {
            call.ticket = None;
            return true;
        }
        call.cancelled = call.hollow().count() > 0 && sent;
        match (lane_set, call.slot) {
            (Some(lane_set), Some(slot)) => lane_set.take_turn(slot, Turn::Cancel { call: id.0 }, effects),
            (_, None) if call.number().is_none() => self.withdraw(id),
            _ => {}
        }
        sent
    }

    pub fn end(self, error: &Error, effects: &mut Effects<T>) {
        for mut call in self.calls.into_values() {
            effects.finished.extend(call.hollow().map(|ticket| (ticket, Err(error.clone().ran(call.sent)))));
        }
    }
}
