//! The calls that one peer makes to this member.
//!
//! Answering hands the slot back to the caller, so a request whose bytes are lent
//! to a handler is never answered on that handler's behalf.

use std::collections::{BTreeMap, VecDeque};

use laneway_ipc::descriptor::Turn;
use laneway_ipc::{Cell, SlotIndex};

use super::header::{Header, Kind};
use super::{Body, CallId, Effects, Link, Micros, NEVER};
use crate::{Error, ErrorKind};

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
    Dropped,
}

#[derive(Debug)]
enum Stage {
    Queued(Incoming),
    /// The handler may be using the request's cell (`reading`) or the response's (`writing`).
    Running {
        reading: bool,
        writing: bool,
    },
    Answered {
        kind: Kind,
        code: u32,
        body: Body,
    },
}

impl Stage {
    fn bare(kind: Kind) -> Self {
        Self::Answered { kind, code: 0, body: Body::default() }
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

/// How far this member's clock is ahead of the caller's, plus the shortest
/// journey seen. It turns a caller's deadline into ours without synchronised
/// clocks, and counts the time that a request was held up on the way.
#[derive(Debug, Default)]
struct Skew(Option<(i128, Micros)>);

impl Skew {
    /// Clocks are taken to drift apart by at most one part in this many.
    const DRIFT: Micros = 2000;
    /// A clock can also be slewed hard, or paused, so no estimate is trusted for longer than this.
    const MEMORY: Micros = 10_000_000;

    fn deadline(&mut self, header: &Header, now: Micros) -> Micros {
        let seen = i128::from(now) - i128::from(header.sent_at.get());
        let recent = self.0.filter(|&(_, at)| now.saturating_sub(at) < Self::MEMORY);
        let known = recent.map(|(skew, at)| skew + i128::from(now.saturating_sub(at) / Self::DRIFT));
        let skew = known.filter(|&known| known < seen).unwrap_or_else(|| self.0.insert((seen, now)).0);
        match header.deadline.get() {
            NEVER => NEVER,
            deadline => Micros::try_from((i128::from(deadline) + skew).max(0)).unwrap_or(NEVER),
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct Callee {
    calls: BTreeMap<CallId, Served>,
    /// The queued calls, in order of arrival.
    queue: VecDeque<CallId>,
    slots: Vec<Option<CallId>>,
    lent: u32,
    skew: Skew,
    draining: bool,
}

impl Callee {
    pub fn has_requests(&self) -> bool {
        !self.queue.is_empty()
    }

    pub fn is_serving(&self) -> bool {
        self.calls.values().any(|served| !matches!(served.stage, Stage::Answered { .. }))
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
                Stage::Queued(Incoming { body, .. }) | Stage::Answered { body, .. } => body.make_owned(),
                Stage::Running { reading, writing } => (*reading, *writing) = (false, false),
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
        match served.stage {
            Stage::Queued(_) => self.queue.retain(|&queued| queued != id),
            Stage::Running { reading, .. } => self.lent -= u32::from(reading),
            Stage::Answered { .. } => {}
        }
    }

    /// A turn on a slot acknowledges whichever other call last had it.
    fn vacate(&mut self, slot: SlotIndex, keep: CallId) {
        if let Some(id) = self.slots[slot.index()].filter(|&id| id != keep) {
            self.forget(id);
        }
    }

    pub fn on_request<T>(&mut self, link: &Link, slot: SlotIndex, len: u32, now: Micros, effects: &mut Effects<T>) {
        if slot.index() >= self.slots.len() {
            return;
        }
        let (header, body) = link.unload(Cell::Request(slot), len).unwrap_or_default();
        let id = CallId(header.call.get());
        while let Some((&first, _)) = self.calls.first_key_value()
            && first.0 < header.floor.get()
        {
            self.forget(first);
        }
        // A caller that keeps to the protocol never sends a request that we hold.
        self.calls.entry(id).or_insert_with(|| {
            let stage = if header.kind() != Some(Kind::Request) {
                Stage::bare(Kind::Unreadable)
            } else if self.draining {
                Stage::bare(Kind::Draining)
            } else {
                self.queue.push_back(id);
                Stage::Queued(Incoming { id, op: header.code.get(), body, deadline: self.skew.deadline(&header, now) })
            };
            Served { stage, slot: None, owed: false }
        });
        self.on_resume(link, slot, id, effects);
    }

    pub fn on_resume<T>(&mut self, link: &Link, slot: SlotIndex, id: CallId, effects: &mut Effects<T>) {
        if slot.index() >= self.slots.len() {
            return;
        }
        self.vacate(slot, id);
        let Some(served) = self.calls.get_mut(&id) else {
            let len = link.load(Cell::Response(slot), &Header::new(id, Kind::Missing, 0), &mut Body::default());
            return len.into_iter().for_each(|len| link.take_turn(slot, Turn::Response { len }, effects));
        };
        if let Some(before) = served.slot.replace(slot) {
            self.slots[before.index()] = None;
        }
        self.slots[slot.index()] = Some(id);
        served.owed = true;
        respond(Some(link), id, served, effects);
    }

    pub fn on_cancel<T>(&mut self, link: &Link, id: CallId, effects: &mut Effects<T>) {
        let Some(served) = self.calls.get_mut(&id) else { return };
        served.stage = match served.stage {
            Stage::Queued(_) => {
                self.queue.retain(|&queued| queued != id);
                Stage::bare(Kind::Expired)
            }
            Stage::Running { reading: false, writing: false } => Stage::bare(Kind::Abandoned),
            _ => return,
        };
        respond(Some(link), id, served, effects);
    }

    pub fn next_request<T>(&mut self, link: Option<&Link>, now: Micros, effects: &mut Effects<T>) -> Option<Incoming> {
        loop {
            let id = self.queue.pop_front()?;
            let served = self.calls.get_mut(&id)?;
            match std::mem::replace(&mut served.stage, Stage::bare(Kind::Expired)) {
                Stage::Queued(mut incoming) if now < incoming.deadline => {
                    let reading = link.is_some_and(|link| link.may_lend(&incoming.body, self.lent));
                    if !reading {
                        incoming.body.make_owned();
                    }
                    self.lent += u32::from(reading);
                    served.stage = Stage::Running { reading, writing: false };
                    return Some(incoming);
                }
                _ => respond(link, id, served, effects),
            }
        }
    }

    pub fn reserve(&mut self, link: Option<&Link>, id: CallId, len: usize) -> Body {
        if let Some(link) = link
            && let Some(Served { stage: Stage::Running { writing, .. }, slot: Some(slot), .. }) =
                self.calls.get_mut(&id)
            && let Some(place) = link.place(Cell::Response(*slot), len)
        {
            *writing = true;
            return Body::InCell(link.region.clone(), place);
        }
        Body::Owned(vec![0; len])
    }

    pub fn answer<T>(
        &mut self,
        link: Option<&Link>,
        id: CallId,
        answer: Answer,
        effects: &mut Effects<T>,
    ) -> Result<(), Error> {
        let Some(served) = self.calls.get_mut(&id) else { return Ok(()) };
        let Stage::Running { reading, .. } = served.stage else { return Ok(()) };
        self.lent -= u32::from(reading);
        let (kind, code, body) = match answer {
            Answer::Reply(body) => (Kind::Reply, 0, body),
            Answer::Failed { code, text } => (Kind::Failed, code, Body::Owned(text.into_bytes())),
            Answer::Dropped => (Kind::Dropped, 0, Body::default()),
        };
        let size = body.len();
        served.stage = Stage::Answered { kind, code, body };
        respond(link, id, served, effects);

        match (&served.stage, link) {
            (Stage::Answered { kind: Kind::TooLarge, .. }, Some(link)) => {
                let limit = link.region.geometry.incoming.response;
                let message = format!(
                    "the reply has {size} bytes and a slot holds {limit}; raise the Transport's responseSlotSize"
                );
                Err(Error::new(ErrorKind::LimitExceeded, message).ran(true))
            }
            _ => Ok(()),
        }
    }
}

/// Takes our turn, if the call is answered and the turn is ours.
fn respond<T>(link: Option<&Link>, id: CallId, served: &mut Served, effects: &mut Effects<T>) {
    let (Some(link), Some(slot), true) = (link, served.slot, served.owed) else { return };
    let Stage::Answered { kind, code, body } = &mut served.stage else { return };
    let limit = link.region.geometry.incoming.response as usize;
    if body.len() > limit {
        match kind {
            Kind::Failed => *body = Body::Owned(body[..limit].to_vec()),
            _ => (*kind, *body) = (Kind::TooLarge, Body::default()),
        }
    }
    if let Some(len) = link.load(Cell::Response(slot), &Header::new(id, *kind, *code), body) {
        served.owed = false;
        link.take_turn(slot, Turn::Response { len }, effects);
    }
}
