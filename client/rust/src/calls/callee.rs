//! The calls that one peer makes to this member.
//!
//! Answering hands the slot back to the caller, so a request whose bytes are lent
//! to a handler is never answered on that handler's behalf.

use std::collections::{BTreeMap, VecDeque};

use laneway_ipc::descriptor::Turn;
use laneway_ipc::{Cell, SlotIndex};

use super::body::room;
use super::header::{Header, Kind};
use super::lane_set::{Link, Parcel};
use super::skew::Skew;
use super::tags::{Letter, Post, Sequence};
use super::{Body, CallId, Effects, Far, Micros};
use crate::Error;
use crate::bulk::pool::Pool;

/// How many large requests are fetched ahead of the handlers.
const FETCH_AHEAD: usize = 4;

/// A request, for a handler.
#[derive(Debug)]
pub struct Incoming {
    pub id: CallId,
    pub op: u32,
    pub body: Body,
    /// On this member's clock.
    pub deadline: Micros,
}

#[derive(Debug)]
pub enum Answer {
    Reply(Body),
    Failed { code: u32, text: String },
    TooLarge,
    Dropped,
}

#[derive(Clone, Copy, Debug)]
enum Arrival {
    Request {
        op: u32,
        deadline: Micros,
    },
    /// A bundle has no tag of its own.
    Message {
        tag: Option<u64>,
        number: u64,
    },
}

#[derive(Debug)]
enum Stage {
    /// Its body is still with the caller. The second part is taken when the fetch starts.
    Far(Arrival, Option<Far>),
    Queued(Incoming),
    /// The handler may be using the request's cell (`reading`) or the response's (`writing`).
    Running {
        reading: bool,
        writing: bool,
    },
    /// A message that the member has yet to take.
    Posted,
    Answered {
        kind: Kind,
        code: u32,
        parcel: Parcel,
    },
}

impl Stage {
    fn bare(kind: Kind) -> Self {
        Self::Answered { kind, code: 0, parcel: Parcel::default() }
    }
}

#[derive(Debug)]
struct Served {
    stage: Stage,
    /// `None` after a change of region, until the caller resumes it.
    slot: Option<SlotIndex>,
    /// The caller has taken its turn in this span, and we have not.
    owed: bool,
}

#[derive(Debug, Default)]
pub(super) struct Callee {
    calls: BTreeMap<CallId, Served>,
    /// The queued calls, and those whose fetch has not started, each in order of arrival.
    queue: VecDeque<CallId>,
    far: VecDeque<CallId>,
    slots: Vec<Option<CallId>>,
    lent: u32,
    skew: Skew,
    draining: bool,
    pub letters: Sequence,
}

impl Callee {
    pub fn has_requests(&self) -> bool {
        !self.queue.is_empty()
    }

    pub fn awaits_bodies(&self) -> bool {
        self.calls.values().any(|served| matches!(served.stage, Stage::Far(Arrival::Request { .. }, _)))
    }

    pub fn is_serving(&self) -> bool {
        self.calls.values().any(|served| match &served.stage {
            Stage::Answered { parcel, .. } => matches!(parcel.body, Body::Pooled(_)),
            Stage::Posted => false,
            _ => true,
        })
    }

    pub fn drain(&mut self) {
        self.draining = true;
    }

    pub fn attach(&mut self, slots: u32) {
        self.slots = vec![None; slots as usize];
    }

    pub fn detach(&mut self) {
        self.slots.clear();
        self.lent = 0;
        for served in self.calls.values_mut() {
            (served.slot, served.owed) = (None, false);
            match &mut served.stage {
                Stage::Queued(Incoming { body, .. }) | Stage::Answered { parcel: Parcel { body, .. }, .. } => {
                    body.leave_cell()
                }
                Stage::Running { reading, writing } => (*reading, *writing) = (false, false),
                Stage::Far(..) | Stage::Posted => {}
            }
        }
    }

    pub fn forget_turns(&mut self) {
        self.calls.values_mut().for_each(|served| served.owed = false);
    }

    fn forget(&mut self, id: CallId) {
        let Some(served) = self.calls.remove(&id) else { return };
        if let Some(slot) = served.slot {
            self.slots[slot.index()] = None;
        }
        self.vacate_stage(id, &served.stage);
    }

    /// Undoes what being at `stage` involved.
    fn vacate_stage(&mut self, id: CallId, stage: &Stage) {
        match *stage {
            Stage::Queued(_) => self.queue.retain(|&queued| queued != id),
            Stage::Running { reading, .. } => self.lent -= u32::from(reading),
            Stage::Far(Arrival::Message { number, .. }, _) => _ = self.letters.put(number, Post::Skip, None),
            Stage::Far(..) | Stage::Posted | Stage::Answered { .. } => {}
        }
    }

    /// A turn on a slot acknowledges whichever other call last had it. A reply that is being fetched needs its receipt.
    fn vacate(&mut self, slot: SlotIndex, keep: CallId) {
        let Some(id) = self.slots[slot.index()].filter(|&id| id != keep) else { return };
        match self.calls.get_mut(&id) {
            Some(Served {
                stage: Stage::Answered { parcel: Parcel { export: Some(_), .. }, .. }, slot: held, ..
            }) => {
                (*held, self.slots[slot.index()]) = (None, None);
            }
            _ => self.forget(id),
        }
    }

    pub fn on_request<T>(&mut self, lane_set: &Link, slot: SlotIndex, len: u32, now: Micros, effects: &mut Effects<T>) {
        if slot.index() >= self.slots.len() {
            return;
        }
        let (header, body) = lane_set.unload(Cell::Request(slot), len).unwrap_or_default();
        let id = CallId(header.call.get());
        while let Some((&first, _)) = self.calls.first_key_value()
            && first.0 < header.floor.get()
        {
            self.forget(first);
        }
        // A caller that keeps to the protocol never sends a request that we hold.
        if !self.calls.contains_key(&id) {
            let stage = self.admit(id, &header, body, now);
            self.calls.insert(id, Served { stage, slot: None, owed: false });
        }
        self.on_resume(lane_set, slot, id, effects);
    }

    fn admit(&mut self, id: CallId, header: &Header, body: Body, now: Micros) -> Stage {
        let (code, word) = (header.code.get(), header.word.get());
        let arrival = match header.kind() {
            Some(Kind::Request) if self.draining => return Stage::bare(Kind::Draining),
            Some(Kind::Request) => Arrival::Request { op: code, deadline: self.skew.deadline(header, now) },
            Some(Kind::Message) => Arrival::Message { tag: Some(word), number: self.letters.widen(code) },
            Some(Kind::Bundle) => Arrival::Message { tag: None, number: self.letters.widen(code) },
            Some(Kind::Skip) => {
                self.letters.put(self.letters.widen(code), Post::Skip, None);
                return Stage::bare(Kind::Reply);
            }
            Some(Kind::Receipt) => {
                self.forget(CallId(word));
                return Stage::bare(Kind::Reply);
            }
            _ => return Stage::bare(Kind::Unreadable),
        };
        match (header.far(), arrival) {
            (None, _) => return self.accept(id, arrival, body),
            // The sender's window bounds these, and they must not wait behind requests that nobody takes.
            (Some(_), Arrival::Message { .. }) => self.far.push_front(id),
            (Some(_), Arrival::Request { .. }) => self.far.push_back(id),
        }
        Stage::Far(arrival, header.far())
    }

    fn accept(&mut self, id: CallId, arrival: Arrival, body: Body) -> Stage {
        match arrival {
            Arrival::Request { op, deadline } => {
                self.queue.push_back(id);
                Stage::Queued(Incoming { id, op, body, deadline })
            }
            Arrival::Message { tag, number } => {
                let post = match tag {
                    Some(tag) => Post::One(tag, body),
                    None => Post::Bundle(body),
                };
                if self.letters.put(number, post, Some(id)) { Stage::Posted } else { Stage::bare(Kind::Reply) }
            }
        }
    }

    /// The next body to fetch, if it is time for one.
    pub fn next_fetch(&mut self) -> Option<(CallId, Far)> {
        loop {
            let &id = self.far.front()?;
            let is_ahead = |served: &&Served| {
                matches!(
                    served.stage,
                    Stage::Far(Arrival::Request { .. }, None) | Stage::Queued(Incoming { body: Body::Pooled(_), .. })
                )
            };
            let full = self.calls.values().filter(is_ahead).count() >= FETCH_AHEAD;
            let far = match self.calls.get_mut(&id).map(|served| &mut served.stage) {
                Some(Stage::Far(Arrival::Request { .. }, _)) if full => return None,
                Some(Stage::Far(_, far)) => far.take(),
                _ => None,
            };
            self.far.pop_front();
            if let Some(far) = far {
                return Some((id, far));
            }
        }
    }

    pub fn on_fetched<T>(&mut self, lane_set: Option<&Link>, id: CallId, body: Option<Body>, effects: &mut Effects<T>) {
        let Some(&Served { stage: Stage::Far(arrival, _), .. }) = self.calls.get(&id) else { return };
        match body {
            Some(body) => {
                let stage = self.accept(id, arrival, body);
                self.set_stage(lane_set, id, stage, effects);
            }
            None => self.give_up(lane_set, id, Kind::Unfetched, effects),
        }
    }

    fn set_stage<T>(
        &mut self,
        lane_set: Option<&Link>,
        id: CallId,
        stage: Stage,
        effects: &mut Effects<T>,
    ) -> Option<Stage> {
        let served = self.calls.get_mut(&id)?;
        let before = std::mem::replace(&mut served.stage, stage);
        respond(lane_set, id, served, effects);
        Some(before)
    }

    fn give_up<T>(&mut self, lane_set: Option<&Link>, id: CallId, kind: Kind, effects: &mut Effects<T>) {
        self.set_stage(lane_set, id, Stage::bare(kind), effects)
            .into_iter()
            .for_each(|before| self.vacate_stage(id, &before));
    }

    pub fn on_resume<T>(&mut self, lane_set: &Link, slot: SlotIndex, id: CallId, effects: &mut Effects<T>) {
        if slot.index() >= self.slots.len() {
            return;
        }
        self.vacate(slot, id);
        let Some(served) = self.calls.get_mut(&id) else {
            let mut missing = Served { stage: Stage::bare(Kind::Missing), slot: Some(slot), owed: true };
            return respond(Some(lane_set), id, &mut missing, effects);
        };
        if let Some(before) = served.slot.replace(slot) {
            self.slots[before.index()] = None;
        }
        self.slots[slot.index()] = Some(id);
        served.owed = true;
        respond(Some(lane_set), id, served, effects);
    }

    pub fn on_cancel<T>(&mut self, lane_set: &Link, id: CallId, effects: &mut Effects<T>) {
        let kind = match self.calls.get(&id).map(|served| &served.stage) {
            Some(Stage::Far(..) | Stage::Queued(_)) => Kind::Expired,
            Some(Stage::Running { reading: false, writing: false }) => Kind::Abandoned,
            _ => return,
        };
        self.give_up(Some(lane_set), id, kind, effects);
    }

    pub fn take_letter<T>(&mut self, lane_set: Option<&Link>, effects: &mut Effects<T>) -> Option<Letter> {
        let letter = self.letters.take()?;
        letter.unanswered.and_then(|id| self.set_stage(lane_set, id, Stage::bare(Kind::Reply), effects));
        Some(letter)
    }

    pub fn next_request<T>(
        &mut self,
        lane_set: Option<&Link>,
        now: Micros,
        effects: &mut Effects<T>,
    ) -> Option<Incoming> {
        loop {
            let id = self.queue.pop_front()?;
            let served = self.calls.get_mut(&id)?;
            match std::mem::replace(&mut served.stage, Stage::bare(Kind::Expired)) {
                Stage::Queued(mut incoming) if now < incoming.deadline => {
                    let reading = lane_set.is_some_and(|lane_set| lane_set.may_lend(&incoming.body, self.lent));
                    if !reading {
                        incoming.body.leave_cell();
                    }
                    self.lent += u32::from(reading);
                    served.stage = Stage::Running { reading, writing: false };
                    return Some(incoming);
                }
                _ => respond(lane_set, id, served, effects),
            }
        }
    }

    pub fn reserve(&mut self, lane_set: Option<&Link>, id: CallId, len: usize, pool: &Pool) -> Result<Body, Error> {
        if let Some(lane_set) = lane_set
            && let Some(Served { stage: Stage::Running { writing, .. }, slot: Some(slot), .. }) =
                self.calls.get_mut(&id)
            && let Some(place) = lane_set.place(Cell::Response(*slot), len)
        {
            *writing = true;
            return Ok(Body::InCell(lane_set.region.clone(), place));
        }
        if len <= 4096 { Ok(Body::Owned(vec![0; len])) } else { room(pool, len).map(Body::Pooled) }
    }

    pub fn answer<T>(&mut self, lane_set: Option<&Link>, id: CallId, answer: Answer, effects: &mut Effects<T>) {
        let Some(&Served { stage: Stage::Running { reading, .. }, .. }) = self.calls.get(&id) else { return };
        self.lent -= u32::from(reading);
        let (kind, code, body) = match answer {
            Answer::Reply(body) => (Kind::Reply, 0, body),
            Answer::Failed { code, text } => (Kind::Failed, code, Body::Owned(text.into_bytes())),
            Answer::TooLarge => (Kind::TooLarge, 0, Body::default()),
            Answer::Dropped => (Kind::Dropped, 0, Body::default()),
        };
        self.set_stage(lane_set, id, Stage::Answered { kind, code, parcel: body.into() }, effects);
    }
}

/// Takes our turn, if the call is answered and the turn is ours.
fn respond<T>(lane_set: Option<&Link>, id: CallId, served: &mut Served, effects: &mut Effects<T>) {
    let (Some(lane_set), Some(slot), true) = (lane_set, served.slot, served.owed) else { return };
    let Stage::Answered { kind, code, parcel } = &mut served.stage else { return };
    let limit = lane_set.region.geometry.incoming.response as usize;
    if *kind == Kind::Failed && parcel.body.len() > limit {
        parcel.body = Body::Owned(parcel.body[..limit].to_vec());
    }
    match lane_set.load(Cell::Response(slot), Header::new(id, *kind, *code), parcel, effects) {
        Ok(len) => {
            served.owed = false;
            lane_set.take_turn(slot, Turn::Response { len }, effects);
        }
        Err(_) => {
            served.stage = Stage::bare(Kind::TooLarge);
            respond(Some(lane_set), id, served, effects);
        }
    }
}
