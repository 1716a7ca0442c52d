//! The calls that one peer makes to this member.
//!
//! A call is remembered, with its response, until the caller acknowledges that. So a call that is resumed after a
//! fault is answered from here ([`Callee::on_resume`]), and never runs again.
//!
//! Answering hands the slot back to the caller, so a request whose bytes are lent to a handler is never answered on
//! that handler's behalf.

mod call;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use laneway_ipc::descriptor::Turn;
use laneway_ipc::{Cell, SlotIndex};

use self::call::{Call, Counts, Envelope, State};
use super::header::{Header, Kind};
use super::pack::{self, OpenPack};
use super::reorder::{Numbered, ReorderBuffer};
use super::skew::Skew;
use super::slots::{Effects, Slots};
use super::types::{Answer, Backpressure, InboundMessage, Incoming, RemoteBody};
use crate::memory::{Body, Pool};
use crate::seq_queue::SeqQueue;
use crate::{CallId, Error, Micros, NEVER};

/// How many large requests are fetched ahead of the handlers.
const FETCH_AHEAD: u32 = 4;

#[derive(Debug, Default)]
pub(super) struct Callee {
    calls: SeqQueue<Call>,
    counts: Counts,
    /// The last call on each slot.
    by_slot: Vec<Option<CallId>>,
    requests: SeqQueue<CallId>,
    /// The packs in the order of their arrival, and when each must be answered. The first is open.
    packs: VecDeque<(Micros, CallId)>,
    /// The calls whose handlers have outlasted their packs, by the packs' ids, which those handlers know them by.
    renamed: BTreeMap<CallId, CallId>,
    /// Such calls, until the caller has resumed them.
    unresumed: BTreeSet<CallId>,
    /// What the peer has sent, as it left, for such calls of ours.
    pub late_answers: Vec<Body>,
    /// The calls to the library itself that it has yet to take.
    staged: VecDeque<(CallId, Body)>,
    /// The bodies to fetch. Those of messages and of the library's own calls must not wait behind requests that nobody takes.
    message_fetches: SeqQueue<(CallId, RemoteBody)>,
    request_fetches: SeqQueue<(CallId, RemoteBody)>,
    messages: ReorderBuffer,
    skew: Skew,
    draining: bool,
    /// What the peer last said of our messages to it, and in which call, since those can overtake each other.
    backpressure: Option<(CallId, Option<Backpressure>)>,
}

impl Callee {
    pub fn has_requests(&self) -> bool {
        !self.requests.is_empty()
    }

    /// Whether any request that has arrived still lacks its body, or may wait its turn in a pack.
    pub fn awaits_bodies(&self) -> bool {
        self.counts.requests_without_body > 0 || !self.packs.is_empty()
    }

    /// Whether any request waits for a handler, for its answer, or for that to be fetched.
    pub fn is_serving(&self) -> bool {
        self.counts.unfinished > 0
    }

    pub fn awaits_resumes(&self) -> bool {
        !self.unresumed.is_empty()
    }

    /// Whether an answer waits for the caller to resume a call that has outlasted its pack.
    pub fn holds_answers(&self) -> bool {
        let is_answered = |call: &Call| matches!(call.state, State::Answered { .. });
        self.unresumed.iter().any(|&id| self.calls.get(id.into()).is_some_and(is_answered))
    }

    /// At most so many of those answers that fit `room`, each as an entry of a pack. They can still be resumed too.
    pub fn take_late_answers(&mut self, most: usize, room: usize) -> Vec<Vec<u8>> {
        let mut entries = Vec::new();
        self.unresumed.retain(|&id| match self.calls.get(id.into()).map(|call| &call.state) {
            Some(State::Answered { kind, code, outgoing })
                if entries.len() < most && pack::packed_len(outgoing.body.len()) <= room =>
            {
                let mut entry = Vec::new();
                pack::append(&mut entry, id, *kind as u64, *code, &[&outgoing.body]);
                entries.push(entry);
                false
            }
            _ => true,
        });
        entries
    }

    /// When [`Self::close_packs`] must be called.
    #[inline]
    pub fn next_timeout(&self) -> Micros {
        self.packs.front().map_or(NEVER, |&(time, _)| time)
    }

    pub fn backpressure(&self) -> Option<Backpressure> {
        self.backpressure?.1
    }

    /// Refuses every request that arrives from now on.
    pub fn drain(&mut self) {
        self.draining = true;
    }

    pub fn attach(&mut self, slots: u32) {
        self.by_slot = vec![None; slots as usize];
    }

    pub fn detach(&mut self, effects: &mut Effects) {
        self.close_packs(None, NEVER, effects);
        self.by_slot.clear();
        let mut packed = Vec::new();
        for (_, call) in self.calls.iter_mut() {
            call.slot = None;
            call.our_turn = false;
            match &mut call.state {
                State::Queued(incoming, _) => incoming.body.leave_cell(),
                State::Answered { kind: Kind::Answers, outgoing, .. } => {
                    packed.push(std::mem::take(&mut outgoing.body))
                }
                State::Answered { outgoing, .. } => outgoing.body.leave_cell(),
                State::Running { .. } => {
                    self.counts.replace(&mut call.state, State::Running { reading: false, writing: false });
                }
                State::Unfetched(..) | State::Fetching(_) | State::Undelivered(_) | State::Staged | State::Pack(..) => {
                }
            }
        }
        // The next region's slots may be too small for a pack's answers together.
        for mut answers in packed.iter().map(|body| &**body) {
            while let Some(entry) = pack::Entry::take_from(&mut answers) {
                let outgoing = Body::copied(&[entry.body]).into();
                let kind = entry.kind().unwrap_or(Kind::Dropped);
                self.remember(entry.call, State::Answered { kind, code: entry.code, outgoing }, false);
            }
        }
    }

    /// Adds a call that has no slot yet. A caller that keeps to the protocol never sends one that we hold.
    #[inline(always)]
    fn remember(&mut self, id: CallId, state: State, is_staged: bool) {
        if self.calls.get(id.into()).is_none() {
            self.counts.add(&state, 1);
            self.calls.insert(id.into(), Call { state, slot: None, our_turn: false, is_staged });
        }
    }

    /// At an Up every slot is idle, until the caller resumes its call.
    pub fn on_up(&mut self) {
        for (_, call) in self.calls.iter_mut() {
            call.our_turn = false;
        }
    }

    fn forget(&mut self, id: CallId) {
        let Some(call) = self.calls.remove(id.into()) else { return };
        if let Some(slot) = call.slot {
            self.by_slot[slot.index()] = None;
        }
        self.counts.add(&call.state, -1);
        self.dequeue(id, &call.state);
        if !self.unresumed.is_empty() {
            self.unresumed.remove(&id);
        }
    }

    /// Takes a call that will not run out of its queue. A message becomes a skip, and then this tells whether its
    /// answer must wait.
    fn dequeue(&mut self, id: CallId, state: &State) -> bool {
        match *state {
            State::Queued(_, seq) | State::Pack(_, seq) => _ = self.requests.remove(seq),
            State::Unfetched(Envelope::Request { .. }, seq) => _ = self.request_fetches.remove(seq),
            State::Unfetched(Envelope::Message { .. } | Envelope::Staged, seq) => _ = self.message_fetches.remove(seq),
            _ => {}
        }
        match *state {
            State::Unfetched(Envelope::Message { number, .. }, _)
            | State::Fetching(Envelope::Message { number, .. }) => self.messages.insert(number, Numbered::Skip, id),
            _ => false,
        }
    }

    /// A turn on a slot acknowledges whichever other call last had it. A reply that is being fetched needs its receipt.
    fn acknowledge_previous(&mut self, slot: SlotIndex, current: CallId) {
        let Some(id) = self.by_slot[slot.index()].filter(|&id| id != current) else { return };
        match self.calls.get_mut(id.into()) {
            Some(call) if matches!(&call.state, State::Answered { outgoing, .. } if outgoing.export.is_some()) => {
                call.slot = None;
                self.by_slot[slot.index()] = None;
            }
            _ => self.forget(id),
        }
    }

    pub fn on_request(&mut self, slots: &Slots, slot: SlotIndex, len: u32, now: Micros, effects: &mut Effects) {
        if slot.index() >= self.by_slot.len() {
            return;
        }
        let (header, body) = slots.read(Cell::Request(slot), len).unwrap_or_default();
        let id = CallId(header.call.get());
        while let Some((first, _)) = self.calls.front()
            && first < CallId(header.floor.get()).into()
        {
            self.forget(first.into());
        }
        if self.calls.get(id.into()).is_none() {
            let state = self.admit(slots, id, &header, body, now);
            self.remember(id, state, header.kind() == Some(Kind::Staged));
        }
        self.on_resume(slots, slot, id, effects);
    }

    /// The first state of a call that has just arrived.
    fn admit(&mut self, slots: &Slots, id: CallId, header: &Header, body: Body, now: Micros) -> State {
        let code = header.code.get();
        let envelope = match header.kind() {
            Some(Kind::Request) if self.draining => return State::answered(Kind::Draining),
            Some(Kind::Request) => {
                Envelope::Request { op: code, deadline: self.skew.offset(header, now).apply(header.deadline.get()) }
            }
            // The second bounds what a caller that resumes nothing can make us keep.
            Some(Kind::Pack) if self.draining || self.unresumed.len() >= self.by_slot.len() => {
                return State::answered(Kind::Answers);
            }
            Some(Kind::Pack) => {
                let room = slots.region.geometry.incoming.response as usize;
                self.packs.push_back((now + pack::HOLD, id));
                let pack = OpenPack::new(body, self.skew.offset(header, now), room);
                return State::Pack(Box::new(pack), self.requests.push(id));
            }
            Some(Kind::Message) => {
                Envelope::Message { tag: Some(header.word.get()), number: self.messages.widen(code) }
            }
            Some(Kind::Batch) => Envelope::Message { tag: None, number: self.messages.widen(code) },
            Some(Kind::Staged) => Envelope::Staged,
            Some(Kind::Skip) => return self.deliver(id, self.messages.widen(code), Numbered::Skip),
            Some(Kind::Receipt) => {
                self.forget(CallId(header.word.get()));
                return State::answered(Kind::Reply);
            }
            // Each pack leaves at most one, and no more are opened while a call for each slot is not resumed.
            Some(Kind::LateAnswer) if self.late_answers.len() < 2 * self.by_slot.len() => {
                self.late_answers.push(Body::copied(&[&body]));
                return State::answered(Kind::Reply);
            }
            Some(Kind::Backpressure) => {
                if self.backpressure.is_none_or(|(last, _)| last < id) {
                    self.backpressure = Some((id, Backpressure::from_code(code)));
                }
                return State::answered(Kind::Reply);
            }
            _ => return State::answered(Kind::Unreadable),
        };
        let Some(remote) = header.remote_body() else { return self.accept(id, envelope, body) };
        let fetches = match envelope {
            Envelope::Message { .. } | Envelope::Staged => &mut self.message_fetches,
            Envelope::Request { .. } => &mut self.request_fetches,
        };
        State::Unfetched(envelope, fetches.push((id, remote)))
    }

    /// The state of a call that has its body.
    fn accept(&mut self, id: CallId, envelope: Envelope, mut body: Body) -> State {
        match envelope {
            Envelope::Staged => {
                body.leave_cell();
                self.staged.push_back((id, body));
                State::Staged
            }
            Envelope::Request { op, deadline } => {
                State::Queued(Incoming { id, op, body, deadline }, self.requests.push(id))
            }
            Envelope::Message { tag: Some(tag), number } => self.deliver(id, number, Numbered::One(tag, body)),
            Envelope::Message { tag: None, number } => self.deliver(id, number, Numbered::Batch(body)),
        }
    }

    fn deliver(&mut self, id: CallId, number: u64, content: Numbered) -> State {
        let deferred = self.messages.insert(number, content, id);
        if deferred { State::Undelivered(Kind::Reply) } else { State::answered(Kind::Reply) }
    }

    /// False in the usual case, in which the layers above have only requests to look for.
    #[inline]
    pub fn has_more_than_requests(&self) -> bool {
        !(self.message_fetches.is_empty() && self.request_fetches.is_empty() && self.staged.is_empty())
            || self.peek_message().is_some()
    }

    /// The next body to fetch, if it is time for one. [`Self::on_fetched`] must follow.
    pub fn next_fetch(&mut self) -> Option<(CallId, RemoteBody)> {
        let (id, remote) = match self.message_fetches.pop() {
            Some(message) => message,
            None if self.counts.fetched_ahead < FETCH_AHEAD => self.request_fetches.pop()?,
            None => return None,
        };
        let state = &mut self.calls.get_mut(id.into())?.state;
        if let State::Unfetched(envelope, _) = *state {
            self.counts.replace(state, State::Fetching(envelope));
        }
        Some((id, remote))
    }

    /// `body` is `None` if it could not be fetched.
    pub fn on_fetched(&mut self, slots: Option<&Slots>, id: CallId, body: Option<Body>, effects: &mut Effects) {
        let Some(&Call { state: State::Fetching(envelope), .. }) = self.calls.get(id.into()) else { return };
        match body {
            Some(body) => {
                let state = self.accept(id, envelope, body);
                self.set_state(slots, id, state, effects);
            }
            None => self.refuse(slots, id, Kind::Unfetched, effects),
        }
    }

    fn set_state(&mut self, slots: Option<&Slots>, id: CallId, state: State, effects: &mut Effects) {
        if let Some(call) = self.calls.get_mut(id.into()) {
            self.counts.replace(&mut call.state, state);
            respond(slots, id, call, &mut self.counts, effects);
        }
    }

    /// Answers a call on its handler's behalf.
    fn refuse(&mut self, slots: Option<&Slots>, id: CallId, kind: Kind, effects: &mut Effects) {
        let Some(call) = self.calls.get_mut(id.into()) else { return };
        let before = self.counts.replace(&mut call.state, State::Undelivered(kind));
        if !self.dequeue(id, &before) {
            self.set_state(slots, id, State::answered(kind), effects);
        }
    }

    /// Notes the slot of a call, and answers it if we can: with the response that we kept, or with `Missing`.
    pub fn on_resume(&mut self, slots: &Slots, slot: SlotIndex, id: CallId, effects: &mut Effects) {
        if slot.index() >= self.by_slot.len() {
            return;
        }
        self.acknowledge_previous(slot, id);
        let Some(call) = self.calls.get_mut(id.into()) else {
            let mut missing =
                Call { state: State::answered(Kind::Missing), slot: Some(slot), our_turn: true, is_staged: false };
            return respond(Some(slots), id, &mut missing, &mut self.counts, effects);
        };
        if let Some(before) = call.slot.replace(slot) {
            self.by_slot[before.index()] = None;
        }
        self.by_slot[slot.index()] = Some(id);
        call.our_turn = true;
        respond(Some(slots), id, call, &mut self.counts, effects);
        if !self.unresumed.is_empty() {
            self.unresumed.remove(&id);
        }
    }

    /// Answers the packs that are due by `time`, with what they have.
    pub fn close_packs(&mut self, slots: Option<&Slots>, time: Micros, effects: &mut Effects) {
        while let Some((_, id)) = self.packs.pop_front_if(|(due, _)| *due <= time) {
            self.close_pack(slots, id, effects);
        }
    }

    /// Answers a pack, if it is open. A call of it that is running goes on as one by itself.
    #[inline(never)]
    fn close_pack(&mut self, slots: Option<&Slots>, id: CallId, effects: &mut Effects) {
        let Some(Call { state: State::Pack(pack, seq), .. }) = self.calls.get_mut(id.into()) else { return };
        let (running, outgoing) = (pack.running, Body::Owned(std::mem::take(&mut pack.answers)).into());
        let answered = State::Answered { kind: Kind::Answers, code: pack.started, outgoing };
        if let Some(slots) = slots {
            slots.count_packed(pack.started as usize - usize::from(running.is_some()), 0, 0, effects);
        }
        self.requests.remove(*seq);
        self.set_state(slots, id, answered, effects);
        if let Some(call) = running {
            self.remember(call, State::Running { reading: false, writing: false }, false);
            self.renamed.insert(id, call);
            self.unresumed.insert(call);
        }
        let is_open = |id: CallId| matches!(self.calls.get(id.into()), Some(Call { state: State::Pack(..), .. }));
        while self.packs.pop_front_if(|(_, id)| !is_open(*id)).is_some() {}
    }

    pub fn on_cancel(&mut self, slots: &Slots, id: CallId, effects: &mut Effects) {
        let kind = match self.calls.get(id.into()).map(|call| &call.state) {
            Some(State::Unfetched(..) | State::Fetching(_) | State::Queued(..)) => Kind::Expired,
            Some(State::Running { reading: false, writing: false }) => Kind::Abandoned,
            Some(State::Pack(..)) => return self.close_pack(Some(slots), id, effects),
            _ => return,
        };
        self.refuse(Some(slots), id, kind, effects);
    }

    /// [`Self::answer`] must follow.
    #[inline]
    pub fn next_staged(&mut self) -> Option<(CallId, Body)> {
        self.staged.pop_front()
    }

    pub fn peek_message(&self) -> Option<&InboundMessage> {
        self.messages.peek()
    }

    pub fn take_message(&mut self, slots: Option<&Slots>, effects: &mut Effects) -> Option<InboundMessage> {
        let message = self.messages.take()?;
        while let Some(id) = self.messages.pop_answerable() {
            if let Some(&Call { state: State::Undelivered(kind), .. }) = self.calls.get(id.into()) {
                self.set_state(slots, id, State::answered(kind), effects);
            }
        }
        Some(message)
    }

    /// The messages that have arrived, for when the peer has gone.
    pub fn into_messages(self) -> VecDeque<InboundMessage> {
        self.messages.into_rest()
    }

    /// The next request that has not expired. [`Self::answer`] must follow.
    pub fn next_request(&mut self, slots: Option<&Slots>, now: Micros, effects: &mut Effects) -> Option<Incoming> {
        loop {
            let id = self.requests.pop()?;
            let call = self.calls.get_mut(id.into())?;
            if let State::Pack(pack, _) = &mut call.state {
                match pack.start_next(id, now) {
                    None => self.close_pack(slots, id, effects),
                    request => return request,
                }
                continue;
            }
            match self.counts.replace(&mut call.state, State::answered(Kind::Expired)) {
                State::Queued(mut incoming, _) if now < incoming.deadline => {
                    let reading = slots.is_some_and(|slots| slots.may_lend(&incoming.body, self.counts.lent));
                    if !reading {
                        incoming.body.leave_cell();
                    }
                    self.counts.replace(&mut call.state, State::Running { reading, writing: false });
                    return Some(incoming);
                }
                _ => respond(slots, id, call, &mut self.counts, effects),
            }
        }
    }

    /// Room for a reply of `len` bytes, in its slot if it can be, to fill and pass to [`Self::answer`].
    pub fn reserve(&mut self, slots: Option<&Slots>, id: CallId, len: usize, pool: &Pool) -> Result<Body, Error> {
        let id = self.renamed.get(&id).copied().unwrap_or(id);
        if let Some(slots) = slots
            && let Some(Call { state: State::Running { writing, .. }, slot: Some(slot), .. }) =
                self.calls.get_mut(id.into())
            && let Some(body) = slots.body_in(Cell::Response(*slot), len)
        {
            *writing = true;
            return Ok(body);
        }
        Body::with_len(pool, len)
    }

    pub fn answer(&mut self, slots: Option<&Slots>, mut id: CallId, answer: Answer, effects: &mut Effects) {
        let (kind, code, body) = match answer {
            Answer::Reply(body) => (Kind::Reply, 0, body),
            Answer::Failed { code, text } => (Kind::Failed, code, Body::Owned(text.into_bytes())),
            Answer::TooLarge => (Kind::TooLarge, 0, Body::default()),
            Answer::Dropped => (Kind::Dropped, 0, Body::default()),
        };
        let mut call = self.calls.get_mut(id.into());
        if let Some(Call { state: State::Pack(pack, seq), .. }) = &mut call
            && pack.running.is_some()
        {
            if pack.has_room(body.len()) {
                pack.answer(kind, code, &body);
                return if pack.has_next() {
                    self.requests.insert(*seq, id)
                } else {
                    self.close_pack(slots, id, effects)
                };
            }
            self.close_pack(slots, id, effects);
            call = None;
        }
        if !self.renamed.is_empty()
            && let Some(own) = self.renamed.remove(&id)
        {
            id = own;
            call = self.calls.get_mut(id.into());
        }
        let Some(call @ Call { state: State::Running { .. } | State::Staged, .. }) = call else { return };
        self.counts.replace(&mut call.state, State::Answered { kind, code, outgoing: body.into() });
        respond(slots, id, call, &mut self.counts, effects);
    }
}

/// Takes our turn, if the call is answered and the turn is ours.
fn respond(slots: Option<&Slots>, id: CallId, call: &mut Call, counts: &mut Counts, effects: &mut Effects) {
    let (Some(slots), Some(slot), true) = (slots, call.slot, call.our_turn) else { return };
    // Writing may move the body between the pool and the cell, which the counts depend on.
    counts.add(&call.state, -1);
    while let State::Answered { kind, code, outgoing } = &mut call.state {
        let limit = slots.region.geometry.incoming.response as usize;
        if *kind == Kind::Failed && outgoing.body.len() > limit {
            outgoing.body = Body::Owned(outgoing.body[..limit].to_vec());
        }
        if let Ok(len) = slots.write(Cell::Response(slot), Header::new(id, *kind, *code), outgoing, effects) {
            call.our_turn = false;
            if call.is_staged {
                slots.announce_background(effects);
            }
            slots.take_turn(slot, Turn::Response { len }, effects);
            break;
        }
        call.state = State::answered(Kind::TooLarge);
    }
    counts.add(&call.state, 1);
}
