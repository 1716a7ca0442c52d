//! One end of a lane set: which lanes carry, and when slots may move.
//!
//! When an open lane is lost, a write that was sent before may still be on its
//! way: on that lane until it is fenced, and on every other lane. So the link goes
//! Down, and the two ends agree before any slot moves again:
//!
//! 1. Each sends a View of what it has fenced on every open lane, behind its last turn.
//! 2. An end is *drained* once its own fences are confirmed and it has heard that
//!    same View on every open lane. Nothing older can reach its memory now.
//! 3. It says so, on every open lane. An end that is drained, and has heard that
//!    the other is, is Up.
//!
//! Views only grow, and an end fences whatever the other has, so they converge. A
//! new lane changes no View: it joins the others without a pause.

mod heartbeat;
mod transfers;
mod turns;

use std::time::{Duration, Instant};

use laneway_ipc::bulk::{Transfer, TransferId};
use laneway_ipc::descriptor::{Descriptor, LaneSetId, Turn, UpSeq};
use laneway_ipc::{Cell, Geometry, PROBE_SIZE, SlotIndex};

use self::transfers::Transfers;
use self::turns::{By, Ruling, Turns};
use crate::engine::{Context, Report};
use crate::exports::Resolve;
use crate::fault::Fault;
use crate::frame::{FencedGenerations, Frame, Hello, LaneSetIdentity, VERSIONS};
use crate::ids::{ConnectionId, Generation, LaneId, MAX_LANES};
use crate::lane::{Lane, Live, Pulse, Stage};
use crate::provider::{Outcome, Provider, Write};

/// For this long after a turn, transfers keep the lanes short for the next.
pub const CALLS_EXPECTED: Duration = Duration::from_millis(10);

#[derive(Clone, Debug)]
pub struct LaneSetParams {
    pub identity: LaneSetIdentity,
    pub geometry: Geometry,
    pub lanes: u8,
    /// True at the end that connects last.
    pub speaks_first: bool,
    /// Random.
    pub instance: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Course {
    Running,
    /// Our member has left. We wait to hear that all it sent has arrived.
    Leaving,
    /// One of the members has left, and both ends know.
    Parted,
    /// Every lane is being fenced, and the link will be forgotten.
    Detaching,
}

#[derive(Debug)]
pub(crate) struct Link {
    id: LaneSetId,
    params: LaneSetParams,
    lanes: Vec<Lane>,
    course: Course,
    peer_instance: Option<u64>,
    heard_bye: bool,

    fenced: FencedGenerations,
    drained: bool,
    peer_drained: bool,
    /// Set while Up.
    up_seq: Option<UpSeq>,
    /// The ready lanes.
    carriers: Vec<LaneId>,
    turns: Turns,
    /// When the member last began a call, and on which lane, by slot.
    called: Vec<(Instant, LaneId)>,
    /// The newest span of the links before this one.
    born: UpSeq,
    transfers: Transfers,
    last_turn: Instant,
    /// When a turn or a chunk last passed, or the link last went Down.
    stirred: Instant,
    /// It is among the engine's links that get quick ticks.
    pub watched: bool,
}

impl Link {
    pub fn new(id: LaneSetId, params: LaneSetParams, born: UpSeq, now: Instant) -> Self {
        Self {
            born,
            transfers: Transfers::new(id, usize::from(params.lanes).min(MAX_LANES)),
            id,
            lanes: (0..usize::from(params.lanes).min(MAX_LANES)).map(|_| Lane::Absent).collect(),
            course: Course::Running,
            peer_instance: None,
            heard_bye: false,
            fenced: FencedGenerations::default(),
            drained: false,
            peer_drained: false,
            up_seq: None,
            carriers: Vec::with_capacity(MAX_LANES),
            turns: Turns::new(params.geometry.slots),
            called: vec![(now, LaneId(0)); params.geometry.slots as usize],
            last_turn: now,
            stirred: now,
            watched: false,
            params,
        }
    }

    fn connection(&self, lane: LaneId) -> ConnectionId {
        ConnectionId { lane_set: self.id, lane }
    }

    fn lane_ids(&self) -> impl Iterator<Item = LaneId> + use<> {
        (0..).map(LaneId).take(self.lanes.len())
    }

    fn broadcast<W: Provider>(&mut self, frame: &Frame, cx: &mut Context<W>) {
        for lane in self.lane_ids().filter(|lane| self.lanes[lane.index()].open().is_some()) {
            cx.provider.send(self.connection(lane), frame);
        }
    }

    fn view(&self) -> Frame {
        Frame::View { fenced: self.fenced, drained: self.drained }
    }

    pub fn has_parted(&self) -> bool {
        matches!(self.course, Course::Parted | Course::Detaching)
    }

    pub fn is_detached(&self) -> bool {
        self.course == Course::Detaching && self.lanes.iter().all(|lane| matches!(lane, Lane::Absent))
    }

    /// Takes a connected connection for a lane that has none.
    pub fn add_lane<W: Provider>(
        &mut self,
        lane: LaneId,
        generation: Generation,
        connection: W::Connection,
        cx: &mut Context<W>,
    ) {
        let id = self.connection(lane);
        let Some(place @ Lane::Absent) = self.lanes.get_mut(lane.index()) else { return };
        let (identity, instance) = (self.params.identity, self.params.instance);
        let hello =
            Hello { versions: VERSIONS, identity, lane, generation, instance, inbox: cx.provider.add(id, connection) };
        let mut pulse = Pulse::new(cx.now);
        if self.params.speaks_first {
            cx.provider.send(id, &Frame::Hello(hello));
            pulse.ask(cx.now);
        }
        *place = Lane::Live(Box::new(Live { hello, stage: Stage::AwaitingHello, heard_bye: false, pulse }));
        if generation <= self.fenced[lane.index()] || self.course != Course::Running {
            self.fail(lane, Fault::transient("the other end has fenced this generation"), cx);
        }
    }

    /// Fences a lane, and goes Down if it was open.
    pub fn fail<W: Provider>(&mut self, lane: LaneId, fault: Fault, cx: &mut Context<W>) {
        let before = self.fenced;
        self.fence(lane, fault, cx);
        self.reconsider(&before, cx);
    }

    fn fence<W: Provider>(&mut self, lane: LaneId, fault: Fault, cx: &mut Context<W>) {
        let Some(live) = self.lanes.get_mut(lane.index()).and_then(Lane::live) else { return };
        let generation = live.hello.generation;
        // No turn has passed over a lane that never opened, so its loss disturbs no other.
        if live.is_open() {
            self.fenced[lane.index()] = self.fenced[lane.index()].max(generation);
        }
        self.lanes[lane.index()] = Lane::Fencing { generation, fault };
        self.carriers.retain(|&carrier| carrier != lane);
        cx.exports.on_fencing(self.connection(lane));
        cx.provider.fence(self.connection(lane));
    }

    /// Starts a new agreement if the View is no longer `before`, and takes the next step of it.
    fn reconsider<W: Provider>(&mut self, before: &FencedGenerations, cx: &mut Context<W>) {
        if self.fenced != *before {
            (self.drained, self.peer_drained, self.stirred) = (false, false, cx.now);
            self.go_down(cx);
            self.broadcast(&self.view(), cx);
        }
        self.advance(cx);
    }

    fn go_down<W>(&mut self, cx: &mut Context<W>) {
        if self.up_seq.take().is_some() {
            cx.to_member.push(Descriptor::Down { lane_set: self.id });
        }
    }

    fn is_drained(&self) -> bool {
        let settled = |lane: &Lane| match lane {
            Lane::Absent => true,
            Lane::Fencing { .. } => false,
            Lane::Live(live) => !live.is_open() || live.stage == Stage::Ready(self.fenced),
        };
        !self.carriers.is_empty() && self.lanes.iter().all(settled)
    }

    fn advance<W: Provider>(&mut self, cx: &mut Context<W>) {
        let all_said_bye = self.lanes.iter().filter_map(Lane::open).all(|live| live.heard_bye);
        match self.course {
            Course::Running if self.heard_bye && all_said_bye => {
                (self.course, self.up_seq) = (Course::Parted, None);
                self.broadcast(&Frame::Bye, cx);
                cx.to_member.push(Descriptor::Left { lane_set: self.id });
                cx.reports.push(Report::PeerLeft { lane_set: self.id });
            }
            Course::Running => {
                if !self.drained && self.is_drained() {
                    self.drained = true;
                    self.broadcast(&self.view(), cx);
                }
                if self.up_seq.is_none() && self.drained && self.peer_drained {
                    let up_seq = *self.up_seq.insert(cx.next_up_seq());
                    self.turns.reset();
                    cx.to_member.push(Descriptor::Up { lane_set: self.id, up_seq });
                }
                self.pump(cx);
            }
            Course::Leaving if all_said_bye => self.course = Course::Parted,
            Course::Leaving | Course::Parted | Course::Detaching => {}
        }
    }

    /// Tells the peer, behind our member's last turns, that it has left.
    ///
    /// A lane in its handshake is left to finish. It may be open at the other end, where its loss would take the
    /// link Down, and with it those last turns.
    pub fn leave<W: Provider>(&mut self, cx: &mut Context<W>) {
        if self.course == Course::Running {
            (self.course, self.up_seq, self.stirred) = (Course::Leaving, None, cx.now);
            self.broadcast(&Frame::Bye, cx);
            self.advance(cx);
        }
    }

    pub fn detach<W: Provider>(&mut self, cx: &mut Context<W>) {
        self.course = Course::Detaching;
        self.go_down(cx);
        self.lane_ids().for_each(|lane| self.fence(lane, Fault::transient("the lane set was taken down"), cx));
    }

    /// Sends a turn of the member's. Fails if the member has broken the rules.
    pub fn submit<W: Provider>(
        &mut self,
        up_seq: UpSeq,
        slot: SlotIndex,
        turn: Turn,
        cx: &mut Context<W>,
    ) -> Result<(), String> {
        if self.up_seq != Some(up_seq) {
            return Ok(());
        }
        match self.turns.take(By::Member, slot, turn) {
            Ruling::Pass => {}
            Ruling::Drop => return Ok(()),
            Ruling::OutOfOrder => return Err(format!("it took a turn on slot {} that was not its own", slot.0)),
        }
        // A slot keeps to one lane, so a light load uses one and a heavy load all.
        // A cancel must not overtake its request, though a lane may have joined since.
        let lane = match turn {
            Turn::Cancel { .. } => self.called[slot.index()].1,
            _ => self.carriers[slot.index() % self.carriers.len()],
        };
        let connection = self.connection(lane);
        let mut write = |cell: Cell, len: u32| {
            let place = self.params.geometry.sent(cell).filter(|place| len as usize <= place.len());
            let place = place.ok_or_else(|| format!("it sent {len} bytes, more than slot {} holds", slot.0))?;
            cx.provider.write(connection, Write { offset: place.start, len, immediate: cell.to_word() });
            cx.traffic.slot_bytes += u64::from(len);
            Ok::<(), String>(())
        };
        match turn {
            Turn::Request { len } => write(Cell::Request(slot), len)?,
            Turn::Response { len } => write(Cell::Response(slot), len)?,
            Turn::Resume { call } => cx.provider.send(connection, &Frame::Resume { slot, call }),
            Turn::Cancel { call } => cx.provider.send(connection, &Frame::Cancel { slot, call }),
        }
        match turn {
            Turn::Request { .. } | Turn::Resume { .. } => self.called[slot.index()] = (cx.now, lane),
            Turn::Response { .. } => cx.traffic.calls_served += 1,
            Turn::Cancel { .. } => {}
        }
        if let Lane::Live(live) = &mut self.lanes[lane.index()] {
            live.pulse.owes_beat = false;
        }
        (self.last_turn, self.stirred) = (cx.now, cx.now);
        Ok(())
    }

    /// Takes a transfer of the member's. Fails if the member has broken the rules.
    pub fn transfer<W: Provider>(&mut self, transfer: Transfer, cx: &mut Context<W>) -> Result<(), String> {
        if transfer.up_seq.0.wrapping_sub(self.born.0).cast_signed() > 0 {
            self.transfers.add(transfer)?;
            self.pump(cx);
        }
        Ok(())
    }

    pub fn stop<W: Provider>(&mut self, id: TransferId, cx: &mut Context<W>) {
        self.transfers.stop(id, cx);
        self.pump(cx);
    }

    /// Ends a stopped transfer whose chunks are still in flight.
    pub fn force<W: Provider>(&mut self, id: TransferId, cx: &mut Context<W>) {
        for lane in self.transfers.lanes_of(id) {
            self.fail(
                lane,
                Fault::transient("fenced to take back the memory of a transfer that timed out or was cancelled"),
                cx,
            );
        }
    }

    pub fn lanes(&self) -> usize {
        self.lanes.len()
    }

    pub fn transfers(&self) -> usize {
        self.transfers.len()
    }

    pub fn pump<W: Provider>(&mut self, cx: &mut Context<W>) {
        if self.up_seq.is_some() && self.transfers.pump(&self.carriers, cx.now < self.last_turn + CALLS_EXPECTED, cx) {
            self.stirred = cx.now;
        }
    }

    pub fn complete<W: Provider>(&mut self, lane: LaneId, outcome: Outcome, cx: &mut Context<W>) {
        let Some(state) = self.lanes.get_mut(lane.index()) else { return };
        let result = match (state.live(), outcome) {
            (Some(_), Outcome::Failed(fault)) => Err(fault),
            (Some(live), Outcome::Written { immediate, len }) => {
                live.pulse.hear(cx.now);
                match Cell::from_word(immediate) {
                    Cell::Request(slot) => self.on_turn(lane, slot, Turn::Request { len }, cx),
                    Cell::Response(slot) => self.on_turn(lane, slot, Turn::Response { len }, cx),
                    Cell::Probe => self.on_probe(lane, len, cx),
                }
            }
            (Some(live), Outcome::Frame(frame)) => {
                live.pulse.hear(cx.now);
                self.on_frame(lane, &frame, cx)
            }
            (Some(live), Outcome::Transferred { chunks }) => {
                live.pulse.hear(cx.now);
                self.transfers.on_transferred(lane, chunks, cx);
                return self.pump(cx);
            }
            (Some(live), Outcome::Progress) => {
                // The sender's pings wait behind its data, so it is answered unasked.
                live.pulse.owes_beat = true;
                return live.pulse.hear(cx.now);
            }
            (Some(_), Outcome::Registered) => {
                cx.retry_resolves();
                return self.pump(cx);
            }
            (Some(_), Outcome::Invalidated { rkey: key }) => return cx.on_invalidated(self.connection(lane), key),
            (None, Outcome::Fenced) => {
                if let Lane::Fencing { generation, fault } = std::mem::replace(state, Lane::Absent) {
                    cx.traffic.lanes_fenced += u64::from(self.course == Course::Running);
                    cx.reports.push(Report::LaneDown { lane_set: self.id, lane, generation, fault });
                }
                cx.on_fenced(self.connection(lane));
                self.transfers.on_fenced(lane, cx);
                return self.advance(cx);
            }
            _ => Ok(()),
        };
        if let Err(fault) = result {
            self.fail(lane, fault, cx);
        }
    }

    fn on_turn<W>(&mut self, lane: LaneId, slot: SlotIndex, turn: Turn, cx: &mut Context<W>) -> Result<(), Fault> {
        // One that was sent before the link went Down is dropped. Its caller will resume it.
        let Some(up_seq) = self.up_seq else { return Ok(()) };
        if let Lane::Live(live) = &mut self.lanes[lane.index()] {
            live.pulse.owes_beat = true;
        }
        (self.last_turn, self.stirred) = (cx.now, cx.now);
        match self.turns.take(By::Peer, slot, turn) {
            Ruling::Pass => {
                if let Turn::Response { .. } = turn {
                    cx.traffic.calls.record(cx.now - self.called[slot.index()].0);
                }
                cx.to_member.push(Descriptor::Turn { lane_set: self.id, up_seq, slot, turn });
            }
            Ruling::Drop => {}
            Ruling::OutOfOrder => return Err(out_of_order("a turn")),
        }
        Ok(())
    }

    fn on_frame<W: Provider>(&mut self, lane: LaneId, frame: &Frame, cx: &mut Context<W>) -> Result<(), Fault> {
        let connection = self.connection(lane);
        let Some(live) = self.lanes[lane.index()].live() else { return Ok(()) };
        match (*frame, live.is_open()) {
            (Frame::Hello(hello), _) => return self.on_hello(lane, &hello, cx),
            (_, false) => return Err(out_of_order("a frame")),
            (Frame::View { fenced, drained }, _) => self.on_view(lane, &fenced, drained, cx),
            (Frame::Resume { slot, call }, _) => return self.on_turn(lane, slot, Turn::Resume { call }, cx),
            (Frame::Cancel { slot, call }, _) => return self.on_turn(lane, slot, Turn::Cancel { call }, cx),
            (Frame::Resolve { token, offset }, _) => {
                cx.resolve(Resolve { connection, peer: self.params.identity.remote, token, offset })
            }
            (Frame::Released { token }, _) => cx.on_released(connection, token),
            (Frame::Revoke { token }, _) => self.transfers.on_revoke(lane, token, cx),
            (Frame::Grant(grant), _) => {
                self.transfers.on_grant(lane, grant);
                self.pump(cx);
            }
            (Frame::Refuse { token, status }, _) => {
                self.transfers.on_refuse(lane, token, status, cx);
                self.pump(cx);
            }
            (Frame::Ping, _) => cx.provider.send(connection, &Frame::Pong),
            (Frame::Pong, _) => live.pulse.answered = true,
            (Frame::Bye, _) => {
                (live.heard_bye, self.heard_bye) = (true, true);
                self.advance(cx);
            }
        }
        Ok(())
    }

    fn on_hello<W: Provider>(&mut self, lane: LaneId, peer: &Hello, cx: &mut Context<W>) -> Result<(), Fault> {
        let connection = self.connection(lane);
        let live = self.lanes[lane.index()].live().filter(|live| live.stage == Stage::AwaitingHello);
        let live = live.ok_or_else(|| out_of_order("a second Hello"))?;
        live.hello.check(peer)?;
        live.stage = Stage::AwaitingProbe;
        live.pulse.ask(cx.now);
        if !self.params.speaks_first {
            cx.provider.send(connection, &Frame::Hello(live.hello));
        }
        cx.provider.set_remote_inbox(connection, peer.inbox);
        cx.provider.write(connection, Write { offset: 0, len: PROBE_SIZE, immediate: Cell::Probe.to_word() });

        // A restarted agent knows nothing of its predecessor's lanes, so we fence them for it.
        if self.peer_instance.replace(peer.instance).is_some_and(|known| known != peer.instance) {
            let before = self.fenced;
            for other in self.lane_ids().filter(|&other| other != lane) {
                if self.lanes[other.index()].live().is_some_and(|live| live.stage != Stage::AwaitingHello) {
                    self.fence(other, Fault::transient("the other end's agent has restarted"), cx);
                }
            }
            self.reconsider(&before, cx);
        }
        Ok(())
    }

    fn on_probe<W: Provider>(&mut self, lane: LaneId, len: u32, cx: &mut Context<W>) -> Result<(), Fault> {
        let live =
            self.lanes[lane.index()].live().filter(|live| live.stage == Stage::AwaitingProbe && len == PROBE_SIZE);
        let live = live.ok_or_else(|| out_of_order("a probe"))?;
        live.stage = Stage::Open;
        live.pulse.ask(cx.now);
        cx.provider.send(self.connection(lane), &self.view());
        if self.course == Course::Leaving {
            cx.provider.send(self.connection(lane), &Frame::Bye);
        }
        Ok(())
    }

    fn on_view<W: Provider>(&mut self, lane: LaneId, theirs: &FencedGenerations, drained: bool, cx: &mut Context<W>) {
        if let Some(live) = self.lanes[lane.index()].live()
            && std::mem::replace(&mut live.stage, Stage::Ready(*theirs)) == Stage::Open
        {
            cx.reports.push(Report::LaneReady { lane_set: self.id, lane, generation: live.hello.generation });
            // In order, so that both ends send a slot's turns over the same lane.
            self.carriers.push(lane);
            self.carriers.sort_unstable();
        }
        let before = self.fenced;
        for other in self.lane_ids() {
            let newest = theirs[other.index()];
            self.fenced[other.index()] = self.fenced[other.index()].max(newest);
            if self.lanes[other.index()].live().is_some_and(|live| live.hello.generation <= newest) {
                self.fence(other, Fault::transient("the other end has fenced it"), cx);
            }
        }
        self.reconsider(&before, cx);
        if drained && self.fenced == *theirs {
            self.peer_drained = true;
            self.advance(cx);
        }
    }
}

fn out_of_order(what: &str) -> Fault {
    Fault::transient(format!("the other end sent {what} out of order"))
}
