//! The calls that this member makes to one peer.
//!
//! After a fault, [`Caller::resume`] resumes each call that has been sent, by its id alone. The request goes again
//! only if the callee answers that it is missing.
//!
//! A call keeps its slot until a response arrives, even after its operation has been aborted: until then the peer may
//! still be reading the request's cell. It keeps the slot's number in a new region too, because the peer may have kept
//! its old one.
//!
//! The calls that move the pieces of staged exports must not wait behind requests, whose handlers may be waiting for
//! those very pieces. So they go first, in at most half the slots, and one slot can be kept for them.

mod call;

use std::collections::BTreeSet;

use laneway_ipc::descriptor::Turn;
use laneway_ipc::{Cell, SlotIndex};

use self::call::{Call, CallKind};
use super::header::Kind;
use super::packer::{Added, Fate, Pack, Packer, Response};
use super::slots::{Effects, Slots};
use super::types::{Backpressure, CallSpec, Payload, Purpose, Reply};
use super::{batch, failure, pack};
use crate::memory::{Body, total_len};
use crate::seq_queue::SeqQueue;
use crate::{CallId, Error, Micros, NEVER, OpId};

#[inline]
fn next_id(last: &mut u64) -> CallId {
    *last += 1;
    CallId(*last)
}

fn batch_room(slots: Option<&Slots>) -> usize {
    slots.map_or(usize::MAX, |slots| slots.region.geometry.outgoing.request as usize).min(batch::MOST_BYTES)
}

#[derive(Debug, Default)]
pub(super) struct Caller {
    /// For errors.
    peer: String,
    last_id: u64,
    calls: SeqQueue<Call>,
    /// The calls that wait for a slot, oldest first.
    waiting: BTreeSet<CallId>,
    packer: Packer,
    /// The library's own calls go ahead of those, since a receipt frees the peer's memory.
    urgent: BTreeSet<CallId>,
    /// The calls that wait to open a piece of a staged export.
    stages: BTreeSet<CallId>,
    /// How many slots the calls about such pieces have.
    staged_slots: usize,
    /// The program's calls and messages leave one slot to those.
    pub reserves_a_slot: bool,
    by_slot: Vec<Option<CallId>>,
    /// A stack, so that a light load stays on warm cache lines.
    free: Vec<SlotIndex>,
    /// The slots whose replies the program reads in place.
    lent: u32,
    /// The calls whose replies are being fetched. The slots bound these too, and so what the peer keeps for us.
    fetching: BTreeSet<CallId>,
    /// The messages that wait for a credit.
    without_credit: BTreeSet<CallId>,
    /// The numbers of the messages that have not been acknowledged.
    unacknowledged: BTreeSet<u64>,
    next_number: u64,
}

impl Caller {
    pub fn new(peer: String) -> Self {
        Self { peer, ..Self::default() }
    }

    /// Whether any call waits for a response, even one that was aborted.
    pub fn is_calling(&self) -> bool {
        !self.calls.is_empty()
    }

    pub fn detach(&mut self) {
        for &id in self.by_slot.iter().flatten() {
            if let Some(call) = self.calls.get_mut(id.into()) {
                call.outgoing.body.leave_cell();
            }
        }
    }

    pub fn attach(&mut self, slots: u32) {
        if (slots as usize) < self.by_slot.len() {
            self.shrink(slots as usize);
        }
        self.by_slot.resize(slots as usize, None);
        self.free = (0..slots).rev().map(SlotIndex).filter(|slot| self.by_slot[slot.index()].is_none()).collect();
        self.lent = 0;
        let is_staged = |&&id: &&CallId| self.calls.get(id.into()).is_some_and(|call| call.kind.is_staged());
        self.staged_slots = self.by_slot.iter().flatten().filter(is_staged).count();
    }

    /// Takes the slots from the calls beyond `slots`, and from every message, since there are fewer credits too.
    fn shrink(&mut self, slots: usize) {
        for (id, call) in self.calls.iter_mut().filter(|(_, call)| call.number().is_some()) {
            let id = CallId::from(id);
            if let Some(slot) = call.slot.take() {
                self.by_slot[slot.index()] = None;
            }
            self.waiting.remove(&id);
            self.without_credit.insert(id);
        }
        for id in self.by_slot.split_off(slots).into_iter().flatten() {
            match self.calls.get_mut(id.into()) {
                Some(call) if call.must_arrive() => {
                    call.slot = None;
                    let kind = call.kind;
                    self.queue_for(kind).insert(id);
                }
                _ => self.withdraw(id),
            }
        }
    }

    /// Forgets a call that has no slot. No response will come, so only a receipt frees what the peer holds for it.
    fn withdraw(&mut self, id: CallId) {
        self.waiting.remove(&id);
        self.without_credit.remove(&id);
        if self.calls.remove(id.into()).is_some_and(|call| call.sent) {
            self.add(None, CallKind::Receipt { call: id }, NEVER, Body::default());
        }
    }

    /// Starts a call. It ends in [`Effects::finished`].
    pub fn call(
        &mut self,
        slots: Option<&Slots>,
        op: OpId,
        spec: CallSpec,
        deadline: Micros,
        now: Micros,
        effects: &mut Effects,
    ) -> CallId {
        if let (Purpose::Message { tag }, Payload::Parts(parts)) = (spec.purpose, &spec.payload)
            && self.messages_must_wait()
            && total_len(parts) <= batch::LARGEST_MESSAGE
            && batch::packed_len(total_len(parts)) <= batch_room(slots)
        {
            return self.add_to_batch(slots, op, tag, parts);
        }
        let kind = match spec.purpose {
            Purpose::Request { op } => CallKind::Request { op },
            Purpose::Message { tag } => CallKind::Message { tag: Some(tag), number: None },
            Purpose::Stage => CallKind::Stage,
            Purpose::Release => CallKind::Release,
        };
        if let (CallKind::Request { op: code }, Payload::Parts(parts), Some(slots)) = (kind, &spec.payload, slots)
            && (self.packer.is_busy() || self.slot_at_hand(slots, kind).is_none())
            && self.packer.takes(total_len(parts), batch_room(Some(slots)))
        {
            return self.add_to_pack(slots, op, (code, deadline, parts), now, effects);
        }
        let body = match spec.payload {
            Payload::Whole(body) => body,
            // With a slot at hand, the one copy goes straight into it.
            Payload::Parts(parts) => match slots.and_then(|slots| Some((slots, self.slot_at_hand(slots, kind)?))) {
                Some((slots, slot)) if let Some(body) = slots.gather_into(Cell::Request(slot), parts) => {
                    if let CallKind::Request { .. } = kind {
                        return self.send_at_once(slots, slot, Call::new(Some(op), kind, deadline, body), now, effects);
                    }
                    body
                }
                _ => Body::copied(parts),
            },
        };
        let id = self.add(Some(op), kind, deadline, body);
        self.assign_slots(slots, now, effects);
        id
    }

    /// For a request that lies in the slot at hand, and so need join no queue.
    #[inline]
    fn send_at_once(
        &mut self,
        slots: &Slots,
        slot: SlotIndex,
        call: Call,
        now: Micros,
        effects: &mut Effects,
    ) -> CallId {
        let id = next_id(&mut self.last_id);
        let header = call.header(id, self.floor(), now);
        let len = slots.write_header(Cell::Request(slot), &header, call.outgoing.body.len());
        slots.take_turn(slot, Turn::Request { len }, effects);
        self.free.pop();
        self.by_slot[slot.index()] = Some(id);
        self.calls.insert(id.into(), Call { sent: true, sent_at: now, slot: Some(slot), ..call });
        id
    }

    /// We have seen the end of every call below this. The newest has not ended.
    #[inline]
    fn floor(&self) -> CallId {
        let oldest = self.calls.front().map_or(CallId(self.last_id), |(id, _)| id.into());
        if self.fetching.is_empty() { oldest } else { self.fetching.first().map_or(oldest, |&id| id.min(oldest)) }
    }

    fn messages_must_wait(&self) -> bool {
        !self.without_credit.is_empty() || !self.has_credit(self.next_number)
    }

    fn add_to_batch(&mut self, slots: Option<&Slots>, op: OpId, tag: u64, parts: &[&[u8]]) -> CallId {
        let has_room = |call: &Call| {
            call.number().is_none()
                && (1..batch::MOST_MESSAGES).contains(&call.batched.len())
                && call.outgoing.body.len() + batch::packed_len(total_len(parts)) <= batch_room(slots)
        };
        let id = match self.without_credit.last() {
            Some(&last) if self.calls.get(last.into()).is_some_and(has_room) => last,
            _ => self.add(None, CallKind::Message { tag: None, number: None }, NEVER, Body::default()),
        };
        if let Some(call) = self.calls.get_mut(id.into())
            && let Body::Owned(bytes) = &mut call.outgoing.body
        {
            batch::push(bytes, tag, parts);
            call.batched.push(op);
        }
        id
    }

    #[inline]
    fn add_to_pack(
        &mut self,
        slots: &Slots,
        op: OpId,
        request: (u32, Micros, &[&[u8]]),
        now: Micros,
        effects: &mut Effects,
    ) -> CallId {
        let Added { call, new, is_full } =
            self.packer.add(op, request, batch_room(Some(slots)), || next_id(&mut self.last_id));
        if let Some(pack) = new {
            self.queue(pack, Call::new(None, CallKind::Pack, NEVER, Body::default()));
        }
        if is_full || new.is_some() {
            self.assign_slots(Some(slots), now, effects);
        }
        call
    }

    /// The slot that a new call would get, if it need not wait for one.
    #[inline]
    fn slot_at_hand(&self, slots: &Slots, kind: CallKind) -> Option<SlotIndex> {
        let lacks_credit = matches!(kind, CallKind::Message { .. }) && self.messages_must_wait();
        let is_first = self.waiting.is_empty() && self.urgent.is_empty() && self.stages.is_empty();
        let is_next = is_first && self.may_call() && !lacks_credit && !kind.is_staged();
        self.free.last().copied().filter(|_| slots.is_up() && is_next)
    }

    fn add(&mut self, op: Option<OpId>, kind: CallKind, deadline: Micros, body: Body) -> CallId {
        let id = next_id(&mut self.last_id);
        self.queue(id, Call::new(op, kind, deadline, body));
        id
    }

    fn queue(&mut self, id: CallId, call: Call) {
        self.queue_for(call.kind).insert(id);
        self.calls.insert(id.into(), call);
    }

    fn queue_for(&mut self, kind: CallKind) -> &mut BTreeSet<CallId> {
        match kind {
            CallKind::Request { .. } | CallKind::Pack => &mut self.waiting,
            CallKind::Message { .. } | CallKind::Skip { .. } => &mut self.without_credit,
            CallKind::Receipt { .. } | CallKind::Backpressure(_) | CallKind::LateAnswer | CallKind::Release => {
                &mut self.urgent
            }
            CallKind::Stage => &mut self.stages,
        }
    }

    /// Whether a call or message of the program's may take a free slot.
    fn may_call(&self) -> bool {
        // Of two slots, a message that is held back would take the only one that is left for calls.
        let has_enough = self.by_slot.len() > 2 || (self.by_slot.len() == 2 && self.unacknowledged.is_empty());
        let is_reserved = self.reserves_a_slot && has_enough && self.free.len() + self.staged_slots <= 1;
        self.fetching.len() < self.by_slot.len() && !is_reserved
    }

    fn program_slots(&self) -> usize {
        self.by_slot.len().saturating_sub(usize::from(self.reserves_a_slot))
    }

    /// Messages take at most half of the program's slots, so that a receiver that pushes back stalls no call.
    fn has_credit(&self, number: u64) -> bool {
        self.unacknowledged.first().is_none_or(|oldest| number - oldest < (self.program_slots() as u64 / 2).max(1))
    }

    /// At an Up: takes a turn for every call that has a slot, or can get one.
    pub fn resume(&mut self, slots: &Slots, now: Micros, effects: &mut Effects) {
        for slot in (0..slots.region.geometry.slots).map(SlotIndex) {
            if let Some(id) = self.by_slot[slot.index()] {
                self.take_turn(slots, slot, id, now, effects);
            }
        }
        self.assign_slots(Some(slots), now, effects);
    }

    /// Numbers the messages that have a credit, and gives the free slots to the calls that wait.
    fn assign_slots(&mut self, slots: Option<&Slots>, now: Micros, effects: &mut Effects) {
        let Some(slots) = slots.filter(|slots| slots.is_up()) else { return };
        while let Some(&id) = self.without_credit.first()
            && self.has_credit(self.calls.get(id.into()).and_then(Call::number).unwrap_or(self.next_number))
        {
            if let Some(Call { kind: CallKind::Message { number: number @ None, .. }, .. }) =
                self.calls.get_mut(id.into())
            {
                *number = Some(self.next_number);
                self.unacknowledged.insert(self.next_number);
                self.next_number += 1;
            }
            self.without_credit.pop_first();
            self.waiting.insert(id);
        }
        while let Some(&slot) = self.free.last()
            && let Some(id) = self.next_for_a_slot()
        {
            if let Some(call @ Call { kind: CallKind::Pack, sent: false, .. }) = self.calls.get_mut(id.into()) {
                let Some(body) = self.packer.seal(id).and_then(|pack| slots.gather_into(Cell::Request(slot), &[pack]))
                else {
                    self.calls.remove(id.into());
                    self.unpack(id, Response::UNSENT, effects);
                    continue;
                };
                call.outgoing.body = body;
            }
            self.take_free_slot(slots, id, now, effects);
        }
    }

    fn take_free_slot(&mut self, slots: &Slots, id: CallId, now: Micros, effects: &mut Effects) {
        let slot = self.free.pop().expect("one is free");
        self.by_slot[slot.index()] = Some(id);
        self.staged_slots += usize::from(self.calls.get(id.into()).is_some_and(|call| call.kind.is_staged()));
        self.take_turn(slots, slot, id, now, effects);
    }

    /// Ends the calls of a pack that are answered, and makes each of the others a call by itself. Gives the one that may be
    /// running.
    #[inline(never)]
    fn unpack(&mut self, id: CallId, response: Response, effects: &mut Effects) -> Option<CallId> {
        let pack = self.packer.remove(id)?;
        let mut running = None;
        for (request, op, fate) in pack.calls(response) {
            let result = match fate {
                Fate::Answered(answer) => answer.to_result(&self.peer),
                Fate::Unknown => Err(failure::to_error(&self.peer, None, 0, &[])),
                Fate::NotStarted if op.is_none() => continue,
                Fate::NotStarted | Fate::Started { .. } => {
                    let kind = CallKind::Request { op: request.code };
                    let call = Call::new(op, kind, request.word, Body::copied(&[request.body]));
                    let sent = !matches!(fate, Fate::NotStarted);
                    self.queue(request.call, Call { sent, cancelled: op.is_none(), ..call });
                    running = running.or(matches!(fate, Fate::Started { is_last: true }).then_some(request.call));
                    continue;
                }
            };
            if let Some(op) = op {
                effects.finished.push_back((op, result));
            }
        }
        running
    }

    fn on_pack_response(
        &mut self,
        slots: &Slots,
        id: CallId,
        response: Response,
        time: Micros,
        now: Micros,
        effects: &mut Effects,
    ) {
        let (others, finished) = (self.calls.len(), effects.finished.len());
        let running = self.unpack(id, response, effects);
        slots.count_packed(0, effects.finished.len() - finished, time, effects);
        if response.kind == Some(Kind::Unreadable) {
            self.packer.disable();
        } else if self.calls.len() > others {
            self.packer.back_off();
        } else {
            self.packer.on_answered(response.started as usize, time, response.answers.len(), slots.response_room());
        }
        // It keeps the pack's slot, so that its answer waits for nothing else.
        if let Some(id) = running {
            self.waiting.remove(&id);
            self.take_free_slot(slots, id, now, effects);
        }
    }

    fn next_for_a_slot(&mut self) -> Option<CallId> {
        if !self.urgent.is_empty() {
            self.urgent.pop_first()
        } else if !self.stages.is_empty() && self.staged_slots < (self.by_slot.len() / 2).max(1) {
            self.stages.pop_first()
        } else if self.may_call() {
            let Some(held) = self.packer.held() else { return self.waiting.pop_first() };
            let next = *self.waiting.iter().find(|&&id| id != held)?;
            self.waiting.take(&next)
        } else {
            None
        }
    }

    /// Sends a call's request or, if the peer may have it already, resumes it.
    fn take_turn(&mut self, slots: &Slots, slot: SlotIndex, id: CallId, now: Micros, effects: &mut Effects) {
        let floor = self.floor();
        let Some(call) = self.calls.get_mut(id.into()) else { return };
        call.slot = Some(slot);
        if call.sent {
            slots.take_turn(slot, Turn::Resume { call: id.0 }, effects);
            if call.cancelled {
                slots.take_turn(slot, Turn::Cancel { call: id.0 }, effects);
            }
            return;
        }
        let header = call.header(id, floor, now);
        match slots.write(Cell::Request(slot), header, &mut call.outgoing, effects) {
            Ok(len) => {
                call.sent = true;
                call.sent_at = now;
                call.cancelled = false;
                if call.kind.is_staged() {
                    slots.announce_background(effects);
                }
                slots.take_turn(slot, Turn::Request { len }, effects);
            }
            Err(error) if call.number().is_some() => {
                effects.finished.extend(call.give_up().map(|op| (op, Err(error.clone()))));
                self.take_turn(slots, slot, id, now, effects);
            }
            Err(error) => self.finish(slot, Err(error), effects),
        }
    }

    pub fn on_response(&mut self, slots: &Slots, slot: SlotIndex, len: u32, now: Micros, effects: &mut Effects) {
        let Some(&Some(id)) = self.by_slot.get(slot.index()) else { return };
        let Some(call) = self.calls.get_mut(id.into()) else { return };
        let (header, mut body) = slots.read(Cell::Response(slot), len).unwrap_or_default();
        let kind = header.kind().filter(|_| header.call.get() == id.0);
        let wanted = call.op.is_some();
        let is_staged = call.kind.is_staged();
        let time = now.saturating_sub(call.sent_at);

        match (kind, header.remote_body()) {
            _ if matches!(call.kind, CallKind::Pack) => {
                self.finish(slot, Ok(Reply::Local(Body::default(), None)), effects);
                let response = Response { kind, started: header.code.get(), answers: &body };
                self.on_pack_response(slots, id, response, time, now, effects);
            }
            (Some(Kind::Missing), _) if call.must_arrive() => {
                call.sent = false;
                self.take_turn(slots, slot, id, now, effects);
            }
            (Some(Kind::Reply), Some(remote)) => {
                self.fetching.insert(id);
                self.packer.back_off();
                self.finish(slot, Ok(Reply::Remote(id, remote)), effects);
                if !wanted {
                    self.send_receipt(Some(slots), id, now, effects);
                }
            }
            (Some(Kind::Reply), None) => {
                if body.len() > pack::LARGEST_BODY {
                    self.packer.back_off();
                } else if let CallKind::Request { .. } = call.kind {
                    self.packer.on_answered(1, time, pack::packed_len(body.len()), slots.response_room());
                }
                let has_spare = 2 * (self.lent as usize + 1) < self.program_slots();
                let lend = wanted && !is_staged && has_spare && slots.may_lend(&body, self.lent);
                if !lend {
                    body.leave_cell();
                }
                self.finish(slot, Ok(Reply::Local(body, lend.then_some(slot))), effects);
            }
            _ => self.finish(slot, Err(failure::to_error(&self.peer, kind, header.code.get(), &body)), effects),
        }
        if !self.calls.is_empty() {
            self.assign_slots(Some(slots), now, effects);
        }
    }

    #[inline(always)]
    fn finish(&mut self, slot: SlotIndex, result: Result<Reply, Error>, effects: &mut Effects) {
        if let Ok(Reply::Local(_, Some(_))) = result {
            self.lent += 1;
        } else {
            self.free.push(slot);
        }
        let essence =
            |call: &mut Call| (call.op, std::mem::take(&mut call.batched), call.kind.is_staged(), call.number());
        let call = self.by_slot[slot.index()].take().and_then(|id| self.calls.remove_with(id.into(), essence));
        let Some((op, batched, is_staged, number)) = call else { return };
        self.staged_slots -= usize::from(is_staged);
        if let Some(number) = number {
            self.unacknowledged.remove(&number);
        }
        for op in batched {
            let shared = result.as_ref().map(|_| Reply::Local(Body::default(), None)).map_err(Error::clone);
            effects.finished.push_back((op, shared));
        }
        if let Some(op) = op {
            effects.finished.push_back((op, result));
        }
    }

    /// Takes back the slot that a reply was read in.
    pub fn release(&mut self, slots: &Slots, slot: SlotIndex, now: Micros, effects: &mut Effects) {
        self.lent -= 1;
        self.free.push(slot);
        self.assign_slots(Some(slots), now, effects);
    }

    /// Lets the peer free a reply that it has kept for us to fetch.
    pub fn send_receipt(&mut self, slots: Option<&Slots>, call: CallId, now: Micros, effects: &mut Effects) {
        self.fetching.remove(&call);
        self.add(None, CallKind::Receipt { call }, NEVER, Body::default());
        self.assign_slots(slots, now, effects);
    }

    pub fn send_late_answer(&mut self, slots: &Slots, answer: Vec<u8>, now: Micros, effects: &mut Effects) {
        self.add(None, CallKind::LateAnswer, NEVER, Body::Owned(answer));
        self.assign_slots(Some(slots), now, effects);
    }

    pub fn free_slots(&self) -> usize {
        self.free.len()
    }

    pub fn send_backpressure(
        &mut self,
        slots: Option<&Slots>,
        cause: Option<Backpressure>,
        now: Micros,
        effects: &mut Effects,
    ) {
        // While no slot is free, the news replaces what has not left yet, so that these cannot pile up.
        let is_unsent_news = |call: &&mut Call| matches!(call.kind, CallKind::Backpressure(_)) && !call.sent;
        match self.urgent.last().and_then(|&id| self.calls.get_mut(id.into())).filter(is_unsent_news) {
            Some(call) => call.kind = CallKind::Backpressure(cause),
            None => _ = self.add(None, CallKind::Backpressure(cause), NEVER, Body::default()),
        }
        self.assign_slots(slots, now, effects);
    }

    /// Stops waiting for a call, and asks the peer to drop it. Tells whether it may have run.
    pub fn abort(&mut self, slots: Option<&Slots>, id: CallId, op: OpId, effects: &mut Effects) -> bool {
        let Some(call) = self.calls.get_mut(id.into()) else { return self.abort_packed(slots, id, op, effects) };
        let sent = call.sent;
        if let Some(index) = call.batched.iter().position(|&batched| batched == op) {
            call.batched.remove(index);
            let (None, Body::Owned(bytes)) = (call.number(), &mut call.outgoing.body) else { return true };
            batch::remove(bytes, index);
            if !call.batched.is_empty() {
                return false;
            }
        }
        // Were it withdrawn, its credit would come back though the receiver has no room.
        if sent && call.number().is_some() {
            call.op = None;
            return true;
        }
        let had_ops = call.give_up().count() > 0;
        call.cancelled = had_ops && sent;
        match (slots, call.slot) {
            (Some(slots), Some(slot)) => slots.take_turn(slot, Turn::Cancel { call: id.0 }, effects),
            (_, None) if call.number().is_none() => self.withdraw(id),
            _ => {}
        }
        sent
    }

    /// A callee answers a pack that is cancelled at once, and starts no more of its calls.
    fn abort_packed(&mut self, slots: Option<&Slots>, id: CallId, op: OpId, effects: &mut Effects) -> bool {
        let Some((id, pack)) = self.packer.holding(id, op) else { return true };
        let Some(call) = self.calls.get_mut(id.into()) else { return true };
        pack.abort(op, call.sent);
        if call.sent {
            if let (Some(slots), Some(slot), false) = (slots, call.slot, std::mem::replace(&mut call.cancelled, true)) {
                slots.take_turn(slot, Turn::Cancel { call: id.0 }, effects);
            }
            return true;
        }
        if pack.len() == 0 {
            self.packer.remove(id);
            self.withdraw(id);
        }
        false
    }

    /// Ends every call for good: with one of the answers that the peer sent as it left, or else with `error`.
    pub fn end(mut self, late_answers: &[Body], error: &Error, effects: &mut Effects) {
        for answer in late_answers.iter().filter_map(|body| pack::Entry::take_from(&mut &**body)) {
            if let Some(Call { kind: CallKind::Request { .. }, op, .. }) = self.calls.get_mut(answer.call.into()) {
                effects.finished.extend(op.take().map(|op| (op, answer.to_result(&self.peer))));
            }
        }
        for (id, call) in self.calls.iter_mut() {
            let packed = self.packer.remove(id.into()).into_iter().flat_map(Pack::into_ops);
            effects.finished.extend(call.give_up().chain(packed).map(|op| (op, Err(error.clone().ran(call.sent)))));
        }
    }
}
