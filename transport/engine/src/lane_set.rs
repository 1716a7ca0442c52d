//! One end of a lane set. It carries the member's turns to one peer, and decides which lanes carry them.
//!
//! Turns and chunks pass only while the lane set is Up. The loss of an open lane takes it Down, and it is Up again,
//! with a new [`UpSeq`], once the [`FenceAgreement`] is reached. A turn of an earlier `UpSeq` is dropped, and the
//! library resumes its call.

use std::time::{Duration, Instant};

use laneway_ipc::bulk::{Transfer, TransferId};
use laneway_ipc::descriptor::{Descriptor, LaneSetId, Turn, UpSeq};
use laneway_ipc::{Cell, Cells, PROBE_SIZE, SlotIndex};

use crate::agreement::FenceAgreement;
use crate::command::{LaneSetParams, Report};
use crate::env::Env;
use crate::exports::{Exports, KeyRequest};
use crate::fault::Fault;
use crate::frame::{FencedGenerations, Frame, Hello};
use crate::heartbeat::{Backlog, Heartbeat, Tick};
use crate::ids::{ConnectionId, Generation, LaneId, Lanes, MAX_LANES};
use crate::lane::{Handshake, Lane, LiveLane};
use crate::liveness::{Health, Liveness};
use crate::provider::{Outcome, Provider, Write};
use crate::slots::{Breach, Sender, SlotTable, Verdict};
use crate::transfers::Transfers;

/// For this long after a turn, transfers keep fewer bytes in flight, so that the next turn does not wait behind them.
pub(crate) const CALLS_EXPECTED: Duration = Duration::from_millis(10);
/// A lane set counts as busy, and gets every tick, for this long after a turn or a chunk.
const BUSY_FOR: Duration = Duration::from_millis(800);

/// What the lane sets of one member share.
pub(crate) struct Shared<P> {
    pub env: Env<P>,
    pub exports: Exports,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Running,
    /// Our member has left. We wait to hear that all it sent has arrived.
    Leaving,
    /// One of the members has left, and both ends know.
    Parted,
    /// Every lane is being fenced, and the lane set will then be forgotten.
    Detaching,
}

/// What the newest Hello told of the other end's agent. Every lane that is past its Hello leads to that agent.
#[derive(Clone, Copy, Debug)]
struct PeerAgent {
    instance: u64,
    protocol_version: u16,
}

#[derive(Debug)]
pub(crate) struct LaneSet {
    id: LaneSetId,
    params: LaneSetParams,
    state: State,
    peer_agent: Option<PeerAgent>,
    heard_bye: bool,

    lanes: Vec<Lane>,
    open_lanes: Lanes,
    ready_lanes: Lanes,
    /// Those that are silent while a sibling answers.
    silent_lanes: Lanes,
    /// The ready lanes that get new work. They are sorted, so that both ends send a slot's turns over the same lane.
    working_lanes: Vec<LaneId>,
    heartbeat: Heartbeat,
    agreement: FenceAgreement,
    /// This is set while the lane set is Up.
    up_seq: Option<UpSeq>,
    /// This number and those before it belong to lane sets that were attached earlier.
    attached_after: UpSeq,

    slots: SlotTable,
    sent_cells: Cells,
    /// For each slot, when the member last began a call in it, and on which lane.
    calls: Vec<(Instant, LaneId)>,
    /// For each slot, whether the member's last call in it is part of a transfer.
    background: Vec<bool>,
    transfers: Transfers,
    /// Of any other call.
    last_turn: Instant,
    /// When a turn or a chunk last passed, or the lane set last went Down.
    last_active: Instant,
}

impl LaneSet {
    pub fn new<P>(id: LaneSetId, params: LaneSetParams, env: &Env<P>) -> Self {
        let lanes = usize::from(params.lanes).min(MAX_LANES);
        Self {
            id,
            state: State::Running,
            peer_agent: None,
            heard_bye: false,
            lanes: (0..lanes).map(|_| Lane::Absent).collect(),
            open_lanes: Lanes::default(),
            ready_lanes: Lanes::default(),
            silent_lanes: Lanes::default(),
            working_lanes: Vec::with_capacity(MAX_LANES),
            heartbeat: Heartbeat::default(),
            agreement: FenceAgreement::default(),
            up_seq: None,
            attached_after: env.last_up_seq,
            slots: SlotTable::new(params.geometry.slots),
            sent_cells: params.geometry.sent_cells(),
            calls: vec![(env.now, LaneId(0)); params.geometry.slots as usize],
            background: vec![false; params.geometry.slots as usize],
            transfers: Transfers::new(id, lanes),
            last_turn: env.now,
            last_active: env.now,
            params,
        }
    }

    /// The newest version of the frame protocol that both ends speak, once a Hello has been accepted.
    ///
    /// A frame that a later version adds may be sent only if this is at least that version. Ask each time, because the
    /// other agent may restart as an older or a newer release.
    pub fn protocol_version(&self) -> Option<u16> {
        self.peer_agent.map(|agent| agent.protocol_version)
    }

    /// The lanes that will go on being pinged. A lane set that is being detached has none.
    pub fn lanes_in_use(&self) -> usize {
        if self.state == State::Detaching { 0 } else { self.lanes.len() }
    }

    pub fn transfer_count(&self) -> usize {
        self.transfers.len()
    }

    pub fn has_parted(&self) -> bool {
        matches!(self.state, State::Parted | State::Detaching)
    }

    #[inline]
    pub fn is_detached(&self) -> bool {
        self.state == State::Detaching && self.lanes.iter().all(|lane| matches!(lane, Lane::Absent))
    }

    #[inline]
    pub fn is_busy(&self, now: Instant) -> bool {
        now < self.last_active + BUSY_FOR
    }

    #[inline]
    fn connection(&self, lane: LaneId) -> ConnectionId {
        ConnectionId { lane_set: self.id, lane }
    }

    #[inline]
    fn lane_ids(&self) -> impl Iterator<Item = LaneId> + use<> {
        (0..).map(LaneId).take(self.lanes.len())
    }

    fn broadcast<P: Provider>(&self, frame: &Frame, env: &mut Env<P>) {
        for lane in self.lane_ids().filter(|lane| self.lanes[lane.index()].open().is_some()) {
            env.provider.send(self.connection(lane), frame);
        }
    }

    /// Sends a turn of the member's.
    #[inline(always)]
    pub fn submit<P: Provider>(
        &mut self,
        up_seq: UpSeq,
        slot: SlotIndex,
        turn: Turn,
        background: bool,
        env: &mut Env<P>,
    ) -> Result<(), Breach> {
        if self.up_seq != Some(up_seq) {
            return Ok(());
        }
        match self.slots.take(Sender::Member, slot, turn) {
            Verdict::Pass => {}
            Verdict::Drop => return Ok(()),
            Verdict::OutOfOrder => return Err(Breach::OutOfTurn { slot: slot.0 }),
        }
        // A slot keeps to one lane, so a light load uses one lane and a heavy load uses all.
        // A cancel must not overtake its request, though the working lanes may have changed since.
        let lane = match turn {
            Turn::Cancel { .. } => self.calls[slot.index()].1,
            _ => self.working_lanes[slot.index() % self.working_lanes.len()],
        };
        let connection = self.connection(lane);
        match turn {
            Turn::Request { len } | Turn::Response { len } => {
                let cell = if let Turn::Request { .. } = turn { Cell::Request(slot) } else { Cell::Response(slot) };
                let range = self.sent_cells.get(cell).filter(|range| len as usize <= range.len());
                let range = range.ok_or(Breach::TooLong { slot: slot.0, len })?;
                env.provider.write(connection, Write { offset: range.start, len, immediate: cell.to_word() });
                env.traffic.slot_bytes += u64::from(len);
            }
            Turn::Resume { call } => env.provider.send(connection, &Frame::Resume { slot, call }),
            Turn::Cancel { call } => env.provider.send(connection, &Frame::Cancel { slot, call }),
        }
        match turn {
            Turn::Request { .. } | Turn::Resume { .. } => {
                self.calls[slot.index()] = (env.now, lane);
                self.background[slot.index()] = background;
            }
            Turn::Response { .. } => env.traffic.calls_served += 1,
            Turn::Cancel { .. } => {}
        }
        if let Lane::Live(live) = &mut self.lanes[lane.index()] {
            live.liveness.owes_pong = false;
            live.liveness.last_turn = Some(env.now);
        }
        if !background {
            self.last_turn = env.now;
        }
        self.last_active = env.now;
        Ok(())
    }

    /// Passes a turn of the peer's on to the member.
    #[inline(always)]
    fn on_turn<P>(&mut self, lane: LaneId, slot: SlotIndex, turn: Turn, env: &mut Env<P>) -> Result<(), Fault> {
        // A turn that was sent before the lane set went Down is dropped. Its caller will resume it.
        let Some(up_seq) = self.up_seq else { return Ok(()) };
        if let Lane::Live(live) = &mut self.lanes[lane.index()] {
            live.liveness.owes_pong = true;
            live.liveness.last_turn = Some(env.now);
        }
        if !(matches!(turn, Turn::Response { .. }) && self.background.get(slot.index()) == Some(&true)) {
            self.last_turn = env.now;
        }
        self.last_active = env.now;
        match self.slots.take(Sender::Peer, slot, turn) {
            Verdict::Pass => {
                if let Turn::Response { .. } = turn {
                    env.traffic.calls.record(env.now - self.calls[slot.index()].0);
                }
                env.to_member.push(Descriptor::Turn { lane_set: self.id, up_seq, slot, turn });
            }
            Verdict::Drop => {}
            Verdict::OutOfOrder => return Err(out_of_order("a turn")),
        }
        Ok(())
    }

    /// Takes a transfer of the member's. Fails if the member has broken the rules.
    pub fn start_transfer<P: Provider>(&mut self, transfer: Transfer, env: &mut Env<P>) -> Result<(), String> {
        if transfer.up_seq.0.wrapping_sub(self.attached_after.0).cast_signed() > 0 {
            self.transfers.add(transfer)?;
            self.post_chunks(env);
        }
        Ok(())
    }

    pub fn stop_transfer<P: Provider>(&mut self, id: TransferId, env: &mut Env<P>) {
        self.transfers.stop(id, env);
        self.post_chunks(env);
    }

    /// Ends a stopped transfer by fencing the lanes on which its chunks are still in flight.
    pub fn reclaim_transfer<P: Provider>(&mut self, id: TransferId, shared: &mut Shared<P>) {
        let reason = "fenced to take back the memory of a transfer that timed out or was cancelled";
        for lane in self.transfers.lanes_holding(id) {
            self.fail(lane, Fault::transient(reason), shared);
        }
    }

    pub fn post_chunks<P: Provider>(&mut self, env: &mut Env<P>) {
        if self.up_seq.is_some() && self.transfers.has_queued() {
            let beside_calls = env.now < self.last_turn + CALLS_EXPECTED;
            self.transfers.post_chunks(&self.working_lanes, self.open_lanes, beside_calls, env);
            self.last_active = env.now;
        }
    }

    /// Handles what the provider reports of one lane.
    #[inline(always)]
    pub fn complete<P: Provider>(&mut self, lane: LaneId, outcome: &Outcome, shared: &mut Shared<P>) {
        let &Outcome::Written { immediate, len } = outcome else { return self.complete_other(lane, outcome, shared) };
        let Some(live) = self.lanes.get_mut(lane.index()).and_then(Lane::live) else { return };
        live.liveness.on_arrival(shared.env.now);
        let turn = match Cell::from_word(immediate) {
            Cell::Request(slot) => Some((slot, Turn::Request { len })),
            Cell::Response(slot) => Some((slot, Turn::Response { len })),
            Cell::Probe => None,
        };
        let result = match turn {
            Some((slot, turn)) => self.on_turn(lane, slot, turn, &mut shared.env),
            None => self.on_probe(lane, len, &mut shared.env),
        };
        if let Err(fault) = result {
            self.fail(lane, fault, shared);
        }
    }

    #[inline(never)]
    fn complete_other<P: Provider>(&mut self, lane: LaneId, outcome: &Outcome, shared: &mut Shared<P>) {
        let env = &mut shared.env;
        let Some(state) = self.lanes.get_mut(lane.index()) else { return };
        let result = match (state.live(), outcome) {
            (Some(_), Outcome::Failed(fault)) => Err(fault.clone()),
            (Some(live), Outcome::Frame(frame)) => {
                live.liveness.on_arrival(env.now);
                self.on_frame(lane, frame, shared)
            }
            (Some(live), &Outcome::Transferred { chunks }) => {
                live.liveness.on_arrival(env.now);
                self.transfers.on_transferred(lane, chunks, env);
                self.post_chunks(env);
                Ok(())
            }
            (Some(live), Outcome::Acknowledged) => {
                live.liveness.on_acknowledgement(env.now);
                Ok(())
            }
            (_, &Outcome::ChunkFailed { older, status }) => {
                self.transfers.on_chunk_failed(lane, older, status);
                Ok(())
            }
            (Some(live), Outcome::Progress) => {
                live.liveness.on_arrival(env.now);
                // The sender's pings wait behind its data, so it is answered unasked.
                live.liveness.owes_pong = true;
                Ok(())
            }
            (Some(_), Outcome::Registered) => {
                shared.exports.on_registered(self.connection(lane), env);
                self.post_chunks(env);
                Ok(())
            }
            (Some(_), &Outcome::Invalidated { rkey }) => {
                shared.exports.on_invalidated(self.connection(lane), rkey, env);
                Ok(())
            }
            (None, Outcome::Fenced) => {
                self.on_fenced(lane, shared);
                Ok(())
            }
            _ => Ok(()),
        };
        if let Err(fault) = result {
            self.fail(lane, fault, shared);
        }
    }

    fn on_frame<P: Provider>(&mut self, lane: LaneId, frame: &Frame, shared: &mut Shared<P>) -> Result<(), Fault> {
        let env = &mut shared.env;
        let connection = self.connection(lane);
        let Some(live) = self.lanes[lane.index()].live() else { return Ok(()) };
        match *frame {
            Frame::Hello(hello) => self.on_hello(lane, &hello, shared)?,
            _ if !live.is_open() => return Err(out_of_order("a frame")),
            Frame::View { fenced, drained } => self.on_view(lane, &fenced, drained, shared),
            Frame::Resume { slot, call } => self.on_turn(lane, slot, Turn::Resume { call }, env)?,
            Frame::Cancel { slot, call } => self.on_turn(lane, slot, Turn::Cancel { call }, env)?,
            Frame::Resolve { token, offset } | Frame::ResolveFar { token, offset } => {
                let peer = self.params.identity.remote;
                let wants_near = matches!(frame, Frame::Resolve { .. }) && self.protocol_version() >= Some(2);
                shared.exports.on_resolve(KeyRequest { connection, peer, token, offset, wants_near }, env);
            }
            Frame::Far { token, distance } => {
                self.transfers.on_far(lane, token, distance);
                self.post_chunks(env);
            }
            Frame::Released { token } => shared.exports.on_released(connection, token, env),
            Frame::Revoke { token } => self.transfers.on_revoke(lane, token, env),
            Frame::Grant(grant) => {
                self.transfers.on_grant(lane, grant);
                self.post_chunks(env);
            }
            Frame::Refuse { token, status } => {
                self.transfers.on_refuse(lane, token, status, env);
                self.post_chunks(env);
            }
            Frame::Ping => env.provider.send(connection, &Frame::Pong),
            Frame::Pong => live.liveness.got_pong = true,
            Frame::Bye => {
                live.heard_bye = true;
                self.heard_bye = true;
                self.advance(env);
            }
        }
        Ok(())
    }

    /// Starts the handshake of a lane that has no connection.
    pub fn add_lane<P: Provider>(
        &mut self,
        lane: LaneId,
        generation: Generation,
        connection: P::Connection,
        shared: &mut Shared<P>,
    ) {
        let env = &mut shared.env;
        let id = self.connection(lane);
        let Some(state @ Lane::Absent) = self.lanes.get_mut(lane.index()) else { return };
        let LaneSetParams { identity, instance, speaks_first, .. } = self.params;
        let inbox = env.provider.add(id, connection);
        let hello = Hello { versions: env.versions, identity, lane, generation, instance, inbox };
        let mut liveness = Liveness::new(env.now);
        if speaks_first {
            env.provider.send(id, &Frame::Hello(hello));
            liveness.expect_answer(env.now);
        }
        *state =
            Lane::Live(Box::new(LiveLane { hello, handshake: Handshake::AwaitingHello, heard_bye: false, liveness }));
        if generation <= self.agreement.fenced()[lane.index()] || self.state != State::Running {
            self.fail(lane, Fault::transient("the other end has fenced this generation"), shared);
        }
    }

    fn on_hello<P: Provider>(&mut self, lane: LaneId, peer: &Hello, shared: &mut Shared<P>) -> Result<(), Fault> {
        let env = &mut shared.env;
        let connection = self.connection(lane);
        let live = self.lanes[lane.index()].live().filter(|live| live.handshake == Handshake::AwaitingHello);
        let live = live.ok_or_else(|| out_of_order("a second Hello"))?;
        let protocol_version = live.hello.negotiate(peer)?;
        live.handshake = Handshake::AwaitingProbe;
        live.liveness.expect_answer(env.now);
        if !self.params.speaks_first {
            env.provider.send(connection, &Frame::Hello(live.hello));
        }
        env.provider.set_remote_inbox(connection, peer.inbox);
        env.provider.set_protocol_version(connection, protocol_version);
        env.provider.write(connection, Write { offset: 0, len: PROBE_SIZE, immediate: Cell::Probe.to_word() });

        let previous = self.peer_agent.replace(PeerAgent { instance: peer.instance, protocol_version });
        // A restarted agent knows nothing of its predecessor's lanes, so we fence them for it.
        if previous.is_some_and(|agent| agent.instance != peer.instance) {
            let before = self.agreement.fenced();
            for other in self.lane_ids().filter(|&other| other != lane) {
                if self.lanes[other.index()].live().is_some_and(|live| live.handshake != Handshake::AwaitingHello) {
                    self.fence(other, Fault::transient("the other end's agent has restarted"), shared);
                }
            }
            self.after_fencing(&before, &mut shared.env);
        }
        Ok(())
    }

    #[cold]
    fn on_probe<P: Provider>(&mut self, lane: LaneId, len: u32, env: &mut Env<P>) -> Result<(), Fault> {
        let live = self.lanes[lane.index()].live();
        let live = live.filter(|live| live.handshake == Handshake::AwaitingProbe && len == PROBE_SIZE);
        let live = live.ok_or_else(|| out_of_order("a probe"))?;
        live.handshake = Handshake::Open;
        self.open_lanes.insert(lane);
        live.liveness.expect_answer(env.now);
        env.provider.send(self.connection(lane), &self.agreement.view());
        if self.state == State::Leaving {
            env.provider.send(self.connection(lane), &Frame::Bye);
        }
        Ok(())
    }

    fn on_view<P: Provider>(
        &mut self,
        lane: LaneId,
        theirs: &FencedGenerations,
        drained: bool,
        shared: &mut Shared<P>,
    ) {
        let Some(live) = self.lanes[lane.index()].live() else { return };
        if std::mem::replace(&mut live.handshake, Handshake::Ready(*theirs)) == Handshake::Open {
            shared.env.reports.push(Report::LaneReady { lane_set: self.id, lane, generation: live.hello.generation });
            self.ready_lanes.insert(lane);
            self.choose_working_lanes();
        }

        let before = self.agreement.fenced();
        for other in self.lane_ids() {
            let newest = theirs[other.index()];
            self.agreement.record_fence(other, newest);
            if self.lanes[other.index()].live().is_some_and(|live| live.hello.generation <= newest) {
                self.fence(other, Fault::transient("the other end has fenced it"), shared);
            }
        }
        self.after_fencing(&before, &mut shared.env);
        if drained && self.agreement.on_peer_drained(theirs) {
            self.advance(&mut shared.env);
        }
    }

    /// Keeps new work off the lanes that are silent, and gives them up in time. Says whether it needs the next tick too.
    pub fn tick<P: Provider>(&mut self, shared: &mut Shared<P>) -> bool {
        let tick = self.heartbeat.begin_tick(self.id, &mut self.lanes, self.open_lanes, self.last_active, &shared.env);
        let mut silent_lanes = Lanes::default();
        for lane in self.lane_ids() {
            match self.tick_lane(lane, &tick, shared) {
                Err(fault) => self.fail(lane, fault, shared),
                Ok(Health::Well) => {}
                Ok(Health::Silent | Health::Overdue) => silent_lanes.insert(lane),
            }
        }
        let has_changed = std::mem::replace(&mut self.silent_lanes, silent_lanes) != silent_lanes;
        if has_changed {
            self.choose_working_lanes();
        }
        if has_changed || self.transfers.awaits_a_lane() {
            self.post_chunks(&mut shared.env);
        }
        tick.any_overdue || self.is_busy(shared.env.now)
    }

    fn tick_lane<P: Provider>(&mut self, lane: LaneId, tick: &Tick, shared: &mut Shared<P>) -> Result<Health, Fault> {
        let (connection, is_busy) = (self.connection(lane), self.is_busy(shared.env.now));
        let Some(live) = self.lanes[lane.index()].live() else { return Ok(Health::Well) };
        let backlog = Backlog {
            largest_message: self.params.geometry.largest_message() as u64,
            oldest_chunk: self.transfers.oldest_chunk_on(lane),
            may_have_chunks: self.transfers.has_chunks_on(lane) || shared.exports.has_keys_on(connection),
        };
        let health = tick.judge(connection, live, &backlog, &shared.env)?;
        // A stuck call cannot move without a fence, and neither can a View, a Bye or a revoke. Chunks can wait for a
        // pause to end, since the other lanes take the rest of their transfer meanwhile.
        let holds_something_up = || {
            live.liveness.lately_carried_a_call()
                || self.transfers.has_body_on(lane)
                || self.up_seq.is_none()
                || self.heard_bye
                || self.state != State::Running
                || shared.exports.is_revoking_on(connection)
        };
        if health == Health::Overdue && holds_something_up() {
            return Err(live.liveness.fault(shared.env.now));
        }
        if live.is_open() {
            // An acknowledgement would wake an idle worker once more.
            tick.ping(connection, live, is_busy && backlog.may_have_chunks, &mut shared.env);
        }
        Ok(health)
    }

    fn choose_working_lanes(&mut self) {
        let answering = self.ready_lanes.without(self.silent_lanes);
        self.working_lanes.clear();
        self.working_lanes.extend(if answering.is_empty() { self.ready_lanes } else { answering }.iter());
    }

    /// Fences a lane, and goes Down if it was open.
    #[cold]
    pub fn fail<P: Provider>(&mut self, lane: LaneId, fault: Fault, shared: &mut Shared<P>) {
        let before = self.agreement.fenced();
        self.fence(lane, fault, shared);
        self.after_fencing(&before, &mut shared.env);
    }

    fn fence<P: Provider>(&mut self, lane: LaneId, fault: Fault, shared: &mut Shared<P>) {
        let Some(live) = self.lanes.get_mut(lane.index()).and_then(Lane::live) else { return };
        let generation = live.hello.generation;
        // No turn has passed over a lane that never opened, so its loss disturbs no other.
        if live.is_open() {
            self.agreement.record_fence(lane, generation);
        }
        self.lanes[lane.index()] = Lane::Fencing { generation, fault };
        for lanes in [&mut self.open_lanes, &mut self.ready_lanes, &mut self.silent_lanes] {
            lanes.remove(lane);
        }
        self.choose_working_lanes();
        self.transfers.on_fencing(lane);
        shared.exports.on_fencing(self.connection(lane));
        shared.env.provider.fence(self.connection(lane));
    }

    /// Goes Down and starts a new agreement if more is fenced than `before`.
    fn after_fencing<P: Provider>(&mut self, before: &FencedGenerations, env: &mut Env<P>) {
        if self.agreement.restart_if_changed(before) {
            self.last_active = env.now;
            self.go_down(env);
            self.broadcast(&self.agreement.view(), env);
        }
        self.advance(env);
    }

    /// The provider has confirmed that nothing more from the lane can touch memory.
    fn on_fenced<P: Provider>(&mut self, lane: LaneId, shared: &mut Shared<P>) {
        let env = &mut shared.env;
        if let Lane::Fencing { generation, fault } = std::mem::replace(&mut self.lanes[lane.index()], Lane::Absent) {
            env.traffic.lanes_fenced += u64::from(self.state == State::Running);
            env.reports.push(Report::LaneDown { lane_set: self.id, lane, generation, fault });
        }
        shared.exports.on_fenced(self.connection(lane), env);
        self.transfers.on_fenced(lane, env);
        self.advance(env);
    }

    fn go_down<P>(&mut self, env: &mut Env<P>) {
        if self.up_seq.take().is_some() {
            env.to_member.push(Descriptor::Down { lane_set: self.id });
        }
    }

    /// Takes whatever step of the agreement, or of a member's leaving, has become possible.
    fn advance<P: Provider>(&mut self, env: &mut Env<P>) {
        let all_said_bye = self.lanes.iter().filter_map(Lane::open).all(|live| live.heard_bye);
        match self.state {
            State::Running if self.heard_bye && all_said_bye => {
                self.state = State::Parted;
                self.up_seq = None;
                self.broadcast(&Frame::Bye, env);
                env.to_member.push(Descriptor::Left { lane_set: self.id });
                env.reports.push(Report::PeerLeft { lane_set: self.id });
            }
            State::Running => {
                if !self.ready_lanes.is_empty() && self.agreement.try_drain(&self.lanes) {
                    self.broadcast(&self.agreement.view(), env);
                }
                if self.up_seq.is_none() && self.agreement.is_reached() {
                    let up_seq = env.next_up_seq();
                    self.up_seq = Some(up_seq);
                    self.slots.reset();
                    self.transfers.on_up();
                    env.to_member.push(Descriptor::Up { lane_set: self.id, up_seq });
                }
                self.post_chunks(env);
            }
            State::Leaving if all_said_bye => self.state = State::Parted,
            State::Leaving | State::Parted | State::Detaching => {}
        }
    }

    /// Tells the peer, behind our member's last turns, that it has left.
    ///
    /// A lane in its handshake is left to finish. It may be open at the other end, where its loss would take the lane
    /// set Down, and with it those last turns.
    pub fn leave<P: Provider>(&mut self, env: &mut Env<P>) {
        if self.state == State::Running {
            self.state = State::Leaving;
            self.up_seq = None;
            self.last_active = env.now;
            self.broadcast(&Frame::Bye, env);
            self.advance(env);
        }
    }

    pub fn detach<P: Provider>(&mut self, shared: &mut Shared<P>) {
        self.state = State::Detaching;
        self.go_down(&mut shared.env);
        self.transfers.stop_waiting_for_blocks(&mut shared.env.blocks);
        for lane in self.lane_ids() {
            self.fence(lane, Fault::transient("the lane set was taken down"), shared);
        }
    }
}

#[cold]
fn out_of_order(what: &str) -> Fault {
    Fault::transient(format!("the other end sent {what} out of order"))
}
