//! One end of one lane set, in one epoch: takes each lane from a generation in the
//! spec to a connection in the engine, and reports back.
//!
//! End a opens and publishes first. End b opens, connects and publishes in answer,
//! and then a connects. An end opens one connection for each generation and connects only
//! to an address of that same generation; when anything goes wrong it reports Dirty
//! and waits for the next.

use std::sync::Arc;
use std::time::{Duration, Instant};

use kube::ResourceExt;
use laneway_crds::{Config, Epoch, Generation, Half, LaneSet, LaneState, LaneStatus, Provider, Side};
use laneway_dataplane::route::Route;
use laneway_engine::frame::{Fingerprint, LaneSetIdentity};
use laneway_engine::{Command, ConnectionId, Fault, LaneId, LaneSetParams, Report};
use laneway_ipc::Geometry;
use laneway_ipc::descriptor::LaneSetId;
use laneway_ipc::message::{Identity, ToMember};

use super::publish::{Publisher, has_address};
use super::rail::{self, Chosen, Holdup, Network, Peer, Port, Wish};
use super::{Action, Attempt, Context, Opening, Progress, Publication};

/// With no lane ready for this long, lanes stop waiting for the ports that they had.
const STRANDED: Duration = Duration::from_secs(5);
/// How long before a member that could not make its region is asked again.
const REGION_RETRY: Duration = Duration::from_secs(5);
const MAX_ERROR: usize = 512;

/// Which end of a lane set a member is, if either.
pub fn side_of<W>(set: &LaneSet, cx: &Context<W>) -> Option<Side> {
    let mine = |side: &Side| set.spec.end(*side).incarnation.parse() == Ok(cx.me.incarnation);
    Side::BOTH.into_iter().find(mine).filter(|_| set.spec.transport_uid == cx.transport_uid)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    /// Waits for the region, a port, or end a's address.
    Idle,
    Opening(Attempt),
    /// End a, waiting for end b's address.
    Open(Attempt),
    Connecting(Attempt),
    /// The engine has the connection.
    Connected,
    Ready,
    /// The engine has been told to fence the connection.
    Fencing,
    Dirty,
}

struct Lane {
    id: LaneId,
    stage: Stage,
    /// What is published, but for the state.
    status: LaneStatus,
    route: Option<Route>,
    port: Option<Port>,
    network: Option<Network>,
}

impl Lane {
    fn note(&mut self, fault: &Fault) {
        self.status.last_error = Some(fault.reason[..fault.reason.floor_char_boundary(MAX_ERROR)].into());
        self.status.permanent = fault.permanent;
    }

    fn spoil(&mut self, fault: &Fault) {
        self.note(fault);
        (self.stage, self.route) = (Stage::Dirty, None);
    }

    /// Gives up this generation's connection, wherever it has got to.
    fn stop<W>(&mut self, lane_set: LaneSetId, fault: Fault, cx: &mut Context<W>) {
        match self.stage {
            Stage::Idle => self.spoil(&fault),
            Stage::Opening(attempt) | Stage::Open(attempt) | Stage::Connecting(attempt) => {
                cx.act(Action::Abort(attempt));
                self.spoil(&fault);
            }
            Stage::Connected | Stage::Ready => {
                cx.act(Action::Command(Command::FailLane { lane_set, lane: self.id, fault }));
                (self.stage, self.route) = (Stage::Fencing, None);
            }
            Stage::Fencing | Stage::Dirty => {}
        }
    }

    fn begin(&mut self, generation: Generation) {
        self.status = LaneStatus { generation, last_error: self.status.last_error.take(), ..LaneStatus::default() };
        self.stage = Stage::Idle;
    }
}

enum Course {
    AwaitingRegion,
    Running,
    /// No lane can open. It is tried again from the start, after this time if one is given.
    Refused(Fault, Option<Instant>),
    /// The peer has left; the lane set is about to be deleted.
    Parted,
    /// Waits for the member's answer, so that it cannot be taken for the next end's.
    ClosingUnanswered,
    Detaching,
    Closed,
}

pub struct End {
    lane_set: LaneSetId,
    uid: String,
    epoch: Epoch,
    side: Side,
    config: Arc<Config>,
    params: LaneSetParams,
    course: Course,
    lanes: Vec<Lane>,
    publisher: Publisher,
    /// When the lanes will count as stranded, while none is ready.
    stranded_at: Option<Instant>,
    /// A lane waits for its port, and may stop at `stranded_at`.
    waiting_for_port: bool,
}

impl End {
    pub fn new<W>(
        lane_set: LaneSetId,
        set: &LaneSet,
        side: Side,
        peer: &Identity,
        now: Instant,
        cx: &mut Context<W>,
    ) -> Self {
        let (config_digest, fabric_digest) = (cx.config.config_digest(), cx.config.fabric_digest());
        let uid = set.uid().unwrap_or_default();
        let identity = LaneSetIdentity {
            transport_uid: Fingerprint::of(&cx.transport_uid),
            lane_set_uid: Fingerprint::of(&uid),
            epoch: set.spec.epoch.0,
            config_digest: Fingerprint::of(&config_digest),
            fabric_digest: Fingerprint::of(&fabric_digest),
            local: cx.me.incarnation,
            remote: peer.incarnation,
        };
        let lanes: Vec<_> =
            (0..).zip(&set.spec.lanes).map(|(id, spec)| inherit(set, side, LaneId(id), spec.generation)).collect();
        let geometry = cx.geometry(&peer.role);
        let checks = [
            ("configDigest", config_digest == set.spec.config_digest),
            ("fabricDigest", fabric_digest == set.spec.fabric_digest),
            ("number of lanes", lanes.len() == cx.config.lanes as usize),
            ("provider", cx.config.fabric.providers.contains(&set.spec.provider)),
        ];
        let course = if let Some((field, _)) = checks.iter().find(|(_, same)| !same) {
            let reason = format!("refused the LaneSet: its {field} is not what this agent makes of the Transport");
            Course::Refused(Fault::permanent(format!("{reason}; is the agent older than the operator?")), None)
        } else {
            cx.act(Action::Tell(ToMember::Attach { lane_set, peer: peer.clone(), geometry }));
            Course::AwaitingRegion
        };
        let count = u8::try_from(lanes.len()).unwrap_or(u8::MAX);
        Self {
            lane_set,
            uid,
            epoch: set.spec.epoch,
            side,
            config: cx.config.clone(),
            params: LaneSetParams {
                identity,
                geometry,
                lanes: count,
                speaks_first: side == Side::A,
                instance: cx.next_serial(),
            },
            course,
            lanes,
            publisher: Publisher::default(),
            stranded_at: Some(now + STRANDED),
            waiting_for_port: false,
        }
    }

    pub fn lane_set(&self) -> LaneSetId {
        self.lane_set
    }

    pub fn serves(&self, set: &LaneSet) -> bool {
        set.metadata.uid.as_ref() == Some(&self.uid) && set.spec.epoch == self.epoch
    }

    pub fn precedes(&self, set: &LaneSet) -> bool {
        set.metadata.uid.as_ref() == Some(&self.uid) && set.spec.epoch > self.epoch
    }

    /// A member that had no room for its region is asked again with a rebuild.
    pub fn wants_another_try(&self, set: &LaneSet, now: Instant) -> bool {
        let raised =
            self.lanes.iter().zip(&set.spec.lanes).any(|(lane, spec)| spec.generation > lane.status.generation);
        matches!(self.course, Course::Refused(_, Some(time)) if time <= now && raised)
    }

    pub fn awaited_geometry(&self) -> Option<Geometry> {
        matches!(self.course, Course::AwaitingRegion | Course::ClosingUnanswered).then_some(self.params.geometry)
    }

    pub fn is_active(&self) -> bool {
        matches!(self.course, Course::AwaitingRegion | Course::Running | Course::Refused(..))
    }

    pub fn is_finished(&self) -> bool {
        matches!(self.course, Course::Closed) && !self.publisher.is_writing()
    }

    pub fn deadline(&self) -> Option<Instant> {
        let stranded = self.stranded_at.filter(|_| self.waiting_for_port);
        self.publisher.deadline().into_iter().chain(stranded).min().filter(|_| self.is_active())
    }

    pub fn close<W>(&mut self, cx: &mut Context<W>) {
        self.course = match self.course {
            Course::AwaitingRegion | Course::ClosingUnanswered => Course::ClosingUnanswered,
            Course::Refused(..) | Course::Closed => Course::Closed,
            Course::Detaching => Course::Detaching,
            Course::Running | Course::Parted => {
                for lane in self.lanes.iter_mut().filter(|lane| !matches!(lane.stage, Stage::Connected | Stage::Ready))
                {
                    lane.stop(self.lane_set, Fault::transient("the lane set was taken down"), cx);
                }
                cx.act(Action::Command(Command::Detach { lane_set: self.lane_set }));
                Course::Detaching
            }
        };
    }

    pub fn on_region<W>(&mut self, outcome: Result<(), String>, now: Instant, cx: &mut Context<W>) {
        match (&self.course, outcome) {
            (Course::ClosingUnanswered, _) => self.course = Course::Closed,
            (Course::AwaitingRegion, Ok(())) => {
                cx.act(Action::Command(Command::Attach { lane_set: self.lane_set, params: self.params.clone() }));
                self.course = Course::Running;
            }
            (Course::AwaitingRegion, Err(reason)) => {
                let fault = Fault::permanent(format!("member {} takes no lanes: {reason}", cx.me));
                self.course = Course::Refused(fault, Some(now + REGION_RETRY));
            }
            _ => {}
        }
    }

    pub fn on_progress<W>(&mut self, attempt: Attempt, progress: Progress<W>, cx: &mut Context<W>) {
        let Some(lane) = self.lanes.get_mut(attempt.connection.lane.index()) else { return };
        if !matches!(lane.stage, Stage::Opening(ours) | Stage::Open(ours) | Stage::Connecting(ours) if ours == attempt)
        {
            return;
        }
        match progress {
            Progress::Opened(address) => {
                let LaneStatus { generation, rail, detour, last_error, .. } = std::mem::take(&mut lane.status);
                lane.status = LaneStatus { generation, rail, detour, last_error, ..address };
                lane.stage = if self.side == Side::A { Stage::Open(attempt) } else { Stage::Connecting(attempt) };
            }
            Progress::Connected(connection) => {
                let generation = laneway_engine::Generation(lane.status.generation.0);
                cx.act(Action::Command(Command::AddLane {
                    lane_set: self.lane_set,
                    lane: lane.id,
                    generation,
                    connection,
                }));
                lane.stage = Stage::Connected;
            }
            Progress::Failed(fault) => lane.spoil(&fault),
        }
    }

    pub fn on_report(&mut self, report: Report) {
        match (report, &self.course) {
            (Report::LaneReady { lane, .. }, _) => {
                if let Some(lane) = self.lanes.get_mut(lane.index()).filter(|lane| lane.stage == Stage::Connected) {
                    lane.stage = Stage::Ready;
                }
            }
            (Report::LaneDown { lane, fault, .. }, _) => {
                self.lanes.get_mut(lane.index()).into_iter().for_each(|lane| lane.spoil(&fault));
            }
            (Report::PeerLeft { .. }, Course::Running) => self.course = Course::Parted,
            (Report::Detached { .. }, Course::Detaching) => self.course = Course::Closed,
            _ => {}
        }
    }

    pub fn on_published(&mut self, version: Option<&str>, now: Instant) {
        self.publisher.on_written(version, now);
    }

    /// Takes every step that is possible now. `set` is one that this end [`serves`](Self::serves).
    pub fn reconcile<W>(&mut self, set: &LaneSet, now: Instant, cx: &mut Context<W>) {
        if !self.is_active() {
            return;
        }
        // What no digest covers, such as device names, can change within an epoch.
        if cx.epoch == self.epoch {
            self.config = cx.config.clone();
        }
        let any_ready = self.lanes.iter().any(|lane| lane.stage == Stage::Ready);
        self.stranded_at = self.stranded_at.or(Some(now + STRANDED)).filter(|_| !any_ready);
        self.waiting_for_port = false;
        for index in 0..self.lanes.len().min(set.spec.lanes.len()) {
            self.advance(index, set, now, cx);
        }
        self.publish(set, now, cx);
    }

    fn advance<W>(&mut self, index: usize, set: &LaneSet, now: Instant, cx: &mut Context<W>) {
        let (lane, generation) = (&mut self.lanes[index], set.spec.lanes[index].generation);
        if generation > lane.status.generation {
            if lane.stage != Stage::Idle {
                let cause = set.last_error(index).filter(|_| set.spec.lanes[index].attempts > 0);
                lane.stop(self.lane_set, Fault::transient(cause.unwrap_or("a rebuild was asked for")), cx);
            }
            if lane.stage != Stage::Fencing {
                lane.begin(generation);
            }
        }
        if let Some(Err(reason)) =
            lane.route.as_ref().map(|route| rail::check(&cx.inventory, &self.config.fabric, route))
        {
            lane.stop(self.lane_set, Fault::transient(reason), cx);
        }
        let theirs = set.report(self.side.other(), index).filter(|theirs| {
            theirs.generation == lane.status.generation && theirs.state == LaneState::Connecting && has_address(theirs)
        });
        match (&self.course, lane.stage, theirs) {
            (Course::Refused(fault, _), Stage::Idle, _) => lane.spoil(fault),
            (Course::Running, Stage::Idle, _) if self.side == Side::A => self.open(index, set, None, now, cx),
            (Course::Running, Stage::Idle, Some(theirs)) => self.open(index, set, Some(theirs), now, cx),
            (Course::Running, Stage::Open(attempt), Some(theirs)) => {
                cx.act(Action::Connect(attempt, theirs.clone()));
                lane.stage = Stage::Connecting(attempt);
            }
            _ => {}
        }
    }

    fn open<W>(&mut self, index: usize, set: &LaneSet, peer: Option<&LaneStatus>, now: Instant, cx: &mut Context<W>) {
        let (provider, mut detour) = (set.spec.provider, false);
        let route = (provider == Provider::Verbs).then(|| {
            let others = self.lanes.iter().filter(|lane| lane.id.index() != index);
            let theirs = set.half(self.side.other()).and_then(|half| half.lanes.get(index));
            let wish = Wish {
                detour: theirs.is_some_and(|theirs| theirs.detour),
                near: Some(&cx.near),
                rotation: (set.spec.a.rank as usize + set.spec.b.rank as usize) * self.lanes.len() + index,
                last: self.lanes[index].port.as_ref(),
                last_network: self.lanes[index].network,
                siblings: &others.filter_map(|lane| lane.port.clone()).collect::<Vec<_>>(),
                peer: peer.and_then(Peer::published),
                failing: set.spec.lanes[index].attempts >= 2,
                stranded: self.stranded_at.is_some_and(|time| time <= now),
            };
            detour = rail::is_detour(&cx.inventory, &self.config.fabric, &wish);
            rail::choose(&cx.inventory, &self.config.fabric, &wish)
        });
        let lane = &mut self.lanes[index];
        lane.status.detour = detour;
        // With no port there is nothing to try, so the lane keeps its generation and spends no budget.
        (lane.route, lane.status.rail) = match route.transpose() {
            Ok(Some(Chosen { route, rail })) => (Some(route), rail),
            Ok(None) => (None, None),
            // But with no lane to carry the traffic, failing is how end a is made to try another rail.
            Err(Holdup::Rail(reason)) if self.stranded_at.is_some() => return lane.spoil(&Fault::transient(reason)),
            Err(Holdup::Here(reason) | Holdup::Rail(reason)) => {
                self.waiting_for_port = self.stranded_at.is_some_and(|time| time > now);
                return lane.note(&Fault::transient(reason));
            }
        };
        lane.port = lane.route.as_ref().map(|route| (route.device.clone(), route.port));
        lane.network = lane.route.as_ref().map(Network::of_route);
        let attempt =
            Attempt { connection: ConnectionId { lane_set: self.lane_set, lane: lane.id }, serial: cx.next_serial() };
        let (generation, route) = (lane.status.generation, lane.route.clone());
        let (lane_set_uid, epoch, peer) = (self.uid.clone(), self.epoch, peer.cloned());
        cx.act(Action::Open(Opening { attempt, lane_set_uid, epoch, generation, provider, route, peer }));
        lane.stage = Stage::Opening(attempt);
    }

    fn publish<W>(&mut self, set: &LaneSet, now: Instant, cx: &mut Context<W>) {
        // Opening takes a moment, and then every address goes out in one write.
        if self.lanes.iter().any(|lane| matches!(lane.stage, Stage::Opening(_) | Stage::Fencing)) {
            return self.publisher.postpone();
        }
        let lanes = self.lanes.iter().zip(&set.spec.lanes).map(|(lane, spec)| {
            let state = match lane.stage {
                Stage::Ready => LaneState::Ready,
                Stage::Dirty if spec.exhausted => LaneState::Failed,
                Stage::Dirty => LaneState::Dirty,
                _ => LaneState::Connecting,
            };
            LaneStatus { state, ..lane.status.clone() }
        });
        let half = Half::new(self.epoch, lanes.collect());
        let settled = self.lanes.iter().all(|lane| matches!(lane.stage, Stage::Ready | Stage::Dirty));
        let stored = (set.half(self.side), set.metadata.resource_version.as_deref());
        if self.publisher.should_write(&half, stored, settled, now) {
            let (lane_set, name, uid, side) = (self.lane_set, set.name_any(), self.uid.clone(), self.side);
            cx.act(Action::Publish(Publication { lane_set, name, uid, side, half }));
        }
    }
}

/// A lane as the agent before this one left it. A generation that has been
/// published is spent: its connection died with that agent.
fn inherit(set: &LaneSet, side: Side, id: LaneId, generation: Generation) -> Lane {
    let earlier =
        set.half(side).filter(|half| half.epoch == set.spec.epoch).and_then(|half| half.lanes.get(id.index()));
    let status = earlier.cloned().unwrap_or_default();
    let port = status.device.clone().zip(status.port);
    let network = Network::published(&status);
    let mut lane = Lane { id, stage: Stage::Dirty, status, route: None, port, network };
    match set.report(side, id.index()) {
        Some(report) if report.state.is_broken() => {}
        Some(report) if has_address(report) => lane.spoil(&Fault::transient("the agent restarted")),
        _ => lane.begin(generation),
    }
    lane
}
