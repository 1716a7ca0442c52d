//! One end of one lane set, in one epoch: takes each lane from a generation to a connection in the engine, and reports
//! back.
//!
//! End a opens and reports first. End b opens, connects and reports in answer, and then a connects. An end opens one
//! connection for each generation and connects only to an address of that same generation; when anything goes wrong it
//! reports Dirty and waits for the next.

use std::sync::Arc;
use std::time::{Duration, Instant};

use kube::ResourceExt;
use laneway_crds::{Config, Epoch, Half, LaneSet, LaneState, LaneStatus, Provider, Side, select};
use laneway_dataplane::route::Route;
use laneway_engine::frame::{Fingerprint, LaneSetIdentity};
use laneway_engine::{Command, ConnectionId, Fault, LaneId, LaneSetParams, Report};
use laneway_ipc::Geometry;
use laneway_ipc::descriptor::LaneSetId;
use laneway_ipc::message::{Identity, ToMember};

use super::action::{Action, Attempt, OpenRequest, Progress, Publication};
use super::announcement::EndReport;
use super::failback::Failback;
use super::generations::Generations;
use super::lane::{Lane, LaneStep, Path, RESTARTED, inherit};
use super::local_member::LocalMember;
use super::peer_nodes::PeerControl;
use super::publish::{Publisher, has_address};
use super::rails::{self, Failures, Network, NoPort, Peer, PortRequest};
use crate::node::{Port, route};

/// With no lane ready for this long, lanes stop waiting for the ports that they had.
const PORT_WAIT: Duration = Duration::from_secs(5);
/// A lane that goes back tries this many of the ports that had failed. The budget of rebuilds allows no more a minute.
const PORTS_PER_TRY: usize = 3;
/// How long before a member that could not make its region is asked again.
const REGION_RETRY: Duration = Duration::from_secs(5);

/// Which end of a lane set a member is, if either.
pub fn side_of<C>(set: &LaneSet, local: &LocalMember<C>) -> Option<Side> {
    let mine = |side: &Side| {
        let end = set.spec.end(*side);
        end.incarnation == local.end.incarnation && end.member == local.end.member
    };
    Side::BOTH.into_iter().find(mine).filter(|_| set.spec.transport_uid == local.transport_uid)
}

/// The state of an end as a whole.
enum EndState {
    AwaitingRegion,
    Running,
    /// No lane can open. It is tried again from the start, after this time if one is given.
    Refused(Fault, Option<Instant>),
    /// The peer has left; the lane set is about to be deleted.
    PeerLeft,
    /// Waits for the member's answer, so that it cannot be taken for the next end's.
    ClosingUnanswered,
    Detaching,
    Closed,
}

pub struct LaneSetEnd {
    lane_set: LaneSetId,
    identity: String,
    epoch: Epoch,
    provider: Provider,
    side: Side,
    config: Arc<Config>,
    params: LaneSetParams,
    state: EndState,
    lanes: Vec<Lane>,
    generations: Generations,
    publisher: Publisher,
    /// With a `pairId`: the lane set as this end last saw it, which no object need show.
    view: Option<Box<LaneSet>>,
    /// While no lane is ready: when lanes stop waiting for the ports that they had, and take any.
    port_wait_ends: Option<Instant>,
    /// A lane waits for its port, and may stop at `port_wait_ends`.
    waiting_for_port: bool,
    failures: Failures,
    failback: Failback,
}

impl LaneSetEnd {
    /// `is_recorded` says that `set` is from the record on disk, and so has no status.
    pub fn new<C>(
        lane_set: LaneSetId,
        set: &LaneSet,
        is_recorded: bool,
        side: Side,
        peer: &Identity,
        now: Instant,
        local: &mut LocalMember<C>,
    ) -> Self {
        let config_digest = local.config.config_digest();
        let fabric_digest = local.config.fabric_digest();
        let identity = LaneSetIdentity {
            transport_uid: Fingerprint::of(&local.transport_uid),
            lane_set_uid: Fingerprint::of(set.identity()),
            epoch: set.spec.epoch.0,
            config_digest: Fingerprint::of(&config_digest),
            fabric_digest: Fingerprint::of(&fabric_digest),
            local: local.me.incarnation,
            remote: peer.incarnation,
        };
        let lanes: Vec<_> =
            (0..).zip(&set.spec.lanes).map(|(id, _)| inherit(set, side, LaneId(id), is_recorded)).collect();
        let geometry = local.geometry(&peer.role);
        let checks = [
            ("configDigest", config_digest == set.spec.config_digest),
            ("fabricDigest", fabric_digest == set.spec.fabric_digest),
            ("number of lanes", lanes.len() == local.config.lanes as usize),
            ("provider", local.config.fabric.providers.contains(&set.spec.provider)),
        ];
        let state = if let Some((field, _)) = checks.iter().find(|(_, same)| !same) {
            let reason = format!("refused the LaneSet: its {field} is not what this agent makes of the Transport");
            EndState::Refused(Fault::permanent(format!("{reason}; is the agent older than the operator?")), None)
        } else {
            local.act(Action::Tell(ToMember::Attach { lane_set, peer: peer.clone(), geometry }));
            local.act(Action::Tell(ToMember::Provider {
                peer: peer.incarnation,
                name: format!("{:?}", set.spec.provider),
            }));
            EndState::AwaitingRegion
        };
        let count = u8::try_from(lanes.len()).unwrap_or(u8::MAX);
        Self {
            lane_set,
            identity: set.identity().into(),
            epoch: set.spec.epoch,
            provider: set.spec.provider,
            side,
            config: local.config.clone(),
            params: LaneSetParams {
                identity,
                geometry,
                lanes: count,
                speaks_first: side == Side::A,
                instance: local.next_serial(),
            },
            state,
            lanes,
            generations: Generations::new(set),
            publisher: Publisher::default(),
            view: None,
            port_wait_ends: Some(now + PORT_WAIT),
            waiting_for_port: false,
            failures: Failures::default(),
            failback: Failback::default(),
        }
    }

    pub fn lane_set(&self) -> LaneSetId {
        self.lane_set
    }

    pub fn serves(&self, set: &LaneSet) -> bool {
        (set.identity(), set.spec.epoch, set.spec.provider) == (&self.identity, self.epoch, self.provider)
    }

    pub fn precedes(&self, set: &LaneSet) -> bool {
        set.identity() == self.identity && set.spec.epoch > self.epoch
    }

    pub fn view(&self) -> Option<&LaneSet> {
        self.view.as_deref().filter(|_| self.is_active())
    }

    /// A member that had no room for its region is asked again with a rebuild.
    fn should_retry(&self, set: &LaneSet, now: Instant) -> bool {
        let raised =
            self.lanes.iter().zip(&set.spec.lanes).any(|(lane, spec)| spec.generation > lane.status.generation);
        matches!(self.state, EndState::Refused(_, Some(time)) if time <= now && raised)
    }

    pub fn awaited_region(&self) -> Option<(Geometry, Provider)> {
        matches!(self.state, EndState::AwaitingRegion | EndState::ClosingUnanswered)
            .then_some((self.params.geometry, self.provider))
    }

    pub fn is_active(&self) -> bool {
        matches!(self.state, EndState::AwaitingRegion | EndState::Running | EndState::Refused(..))
    }

    pub fn is_finished(&self) -> bool {
        matches!(self.state, EndState::Closed) && !self.publisher.is_writing()
    }

    /// When this end must next be reconciled even if nothing happens.
    pub fn next_timer(&self, now: Instant) -> Option<Instant> {
        let port_wait = self.port_wait_ends.filter(|_| self.waiting_for_port);
        let times = [self.publisher.deadline(), port_wait, self.failback.deadline(), self.generations.deadline()];
        times.into_iter().flatten().min().filter(|earliest| self.is_active() && *earliest > now)
    }

    pub fn close<C>(&mut self, local: &mut LocalMember<C>) {
        self.state = match self.state {
            EndState::AwaitingRegion | EndState::ClosingUnanswered => EndState::ClosingUnanswered,
            EndState::Refused(..) | EndState::Closed => EndState::Closed,
            EndState::Detaching => EndState::Detaching,
            EndState::Running | EndState::PeerLeft => {
                for lane in
                    self.lanes.iter_mut().filter(|lane| !matches!(lane.step, LaneStep::Connected | LaneStep::Ready))
                {
                    lane.stop(self.lane_set, Fault::transient("the lane set was taken down"), local);
                }
                local.act(Action::Command(Command::Detach { lane_set: self.lane_set }));
                EndState::Detaching
            }
        };
    }

    pub fn on_region<C>(&mut self, outcome: Result<(), String>, now: Instant, local: &mut LocalMember<C>) {
        match (&self.state, outcome) {
            (EndState::ClosingUnanswered, _) => self.state = EndState::Closed,
            (EndState::AwaitingRegion, Ok(())) => {
                local.act(Action::Command(Command::Attach { lane_set: self.lane_set, params: self.params.clone() }));
                self.state = EndState::Running;
            }
            (EndState::AwaitingRegion, Err(reason)) => {
                let fault = Fault::permanent(format!("member {} takes no lanes: {reason}", local.me));
                self.state = EndState::Refused(fault, Some(now + REGION_RETRY));
            }
            _ => {}
        }
    }

    pub fn on_progress<C>(&mut self, attempt: Attempt, progress: Progress<C>, local: &mut LocalMember<C>) {
        let Some(lane) = self.lanes.get_mut(attempt.connection.lane.index()) else { return };
        if !matches!(lane.step, LaneStep::Opening(ours) | LaneStep::Open(ours) | LaneStep::Connecting(ours) if ours == attempt)
        {
            return;
        }
        match progress {
            Progress::Opened(address) => {
                let LaneStatus { generation, rail, detour, last_error, .. } = std::mem::take(&mut lane.status);
                lane.status = LaneStatus { generation, rail, detour, last_error, ..address };
                lane.step = if self.side == Side::A { LaneStep::Open(attempt) } else { LaneStep::Connecting(attempt) };
            }
            Progress::Connected(connection) => {
                let generation = laneway_engine::Generation(lane.status.generation.0);
                local.act(Action::Command(Command::AddLane {
                    lane_set: self.lane_set,
                    lane: lane.id,
                    generation,
                    connection,
                }));
                lane.step = LaneStep::Connected;
            }
            Progress::Failed(fault) => lane.mark_dirty(&fault),
        }
    }

    pub fn on_report(&mut self, report: Report) {
        match (report, &self.state) {
            (Report::LaneReady { lane, .. }, _) => {
                if let Some(lane) = self.lanes.get_mut(lane.index()).filter(|lane| lane.step == LaneStep::Connected) {
                    lane.step = LaneStep::Ready;
                }
            }
            (Report::LaneDown { lane, fault, .. }, _) => {
                if let Some(lane) = self.lanes.get_mut(lane.index()) {
                    lane.mark_dirty(&fault);
                }
            }
            (Report::PeerLeft { .. }, EndState::Running) => self.state = EndState::PeerLeft,
            (Report::Detached { .. }, EndState::Detaching) => self.state = EndState::Closed,
            _ => {}
        }
    }

    pub fn on_published(&mut self, version: Option<&str>, now: Instant) {
        self.publisher.on_written(version, now);
    }

    /// Takes every step that is possible now. `stored` is one that this end [`serves`](Self::serves).
    pub fn reconcile<C>(&mut self, stored: &LaneSet, peer: &mut PeerControl, now: Instant, local: &mut LocalMember<C>) {
        if !self.is_active() {
            return;
        }
        // What no digest covers, such as device names, can change within an epoch.
        if local.epoch == self.epoch {
            self.config = local.config.clone();
        }
        let heard = peer.heard.and_then(|heard| heard.end.as_ref());
        let heard = heard.filter(|end| end.lane_set_uid == self.identity && end.half.epoch == self.epoch);
        let heard = heard.filter(|end| end.provider.is_none_or(|provider| provider == self.provider));
        // Having heard end b, a restarted end a knows which generations the agent before it has spent.
        let may_rebuild = self.side == Side::A && local.in_band && heard.is_some();
        let mut set = self.generations.merge(stored, self.side, heard);
        let mut has_advanced = false;
        loop {
            *set.status.get_or_insert_default().half_mut(self.side) = Some(self.half(&set));
            let has_raised = self.generations.review(&mut set, stored, may_rebuild, now, local);
            if has_advanced && !has_raised {
                break;
            }
            if self.lanes.iter().zip(&set.spec.lanes).any(|(lane, spec)| spec.generation > lane.status.generation) {
                // The other end learns why the generation ended, and fences its side while this one opens the next.
                self.announce(&set, peer, local);
            }
            if self.should_retry(&set, now) {
                return self.close(local);
            }
            self.advance_all(&set, now, local);
            has_advanced = true;
        }
        // Opening takes a moment, and then every address goes out together.
        if self.lanes.iter().any(|lane| matches!(lane.step, LaneStep::Opening(_) | LaneStep::Fencing)) {
            self.publisher.postpone();
        } else {
            self.announce(&set, peer, local);
            self.publish(self.half(&set), stored, peer.is_up && local.in_band, now, local);
        }
        if set.spec.pair_id.is_some() {
            self.keep_view(set, peer.heard.is_some());
        }
    }

    /// With no word from the other end's agent, a lane is taken to be there as it is here.
    fn keep_view(&mut self, mut set: LaneSet, has_heard: bool) {
        let status = set.status.get_or_insert_default();
        if let (Some(ours), false) = (status.half_mut(self.side).as_ref(), has_heard) {
            let like =
                |it: &LaneStatus| LaneStatus { generation: it.generation, state: it.state, ..Default::default() };
            let assumed = Half::new(ours.epoch, ours.lanes.iter().map(like).collect());
            status.half_mut(self.side.other()).get_or_insert(assumed);
        }
        self.view = Some(Box::new(set));
    }

    fn advance_all<C>(&mut self, set: &LaneSet, now: Instant, local: &mut LocalMember<C>) {
        let any_ready = self.lanes.iter().any(|lane| lane.step == LaneStep::Ready);
        self.port_wait_ends = self.port_wait_ends.or(Some(now + PORT_WAIT)).filter(|_| !any_ready);
        self.waiting_for_port = false;
        for index in 0..self.lanes.len().min(set.spec.lanes.len()) {
            self.lanes[index].review(set, self.side, &self.config.fabric, &mut self.failures, local);
            self.advance(index, set, now, local);
            self.lanes[index].update_detour(&local.inventory, &self.config.fabric);
        }
        self.fail_back(set, now, local);
    }

    /// Moves one lane at a time back to a better port. It only asks for the rebuild, and so loses nothing while
    /// nobody can grant one.
    fn fail_back<C>(&mut self, set: &LaneSet, now: Instant, local: &LocalMember<C>) {
        let is_ready = |index: usize| {
            self.lanes[index].state(false) == LaneState::Ready && set.lane_state(index) == LaneState::Ready
        };
        let ready: Vec<_> = (0..self.lanes.len()).filter(|&index| is_ready(index)).collect();
        // Calls must have another lane to go on with, if the set has one at all.
        let can_spare_one = ready.len() >= self.lanes.len().clamp(1, 2);
        if set.spec.provider != Provider::Verbs || !can_spare_one {
            return self.failback.postpone(now);
        }
        let verdicts = select::ports(&local.inventory.ports, &local.inventory.spec, &self.config.fabric);
        let better_port = |index: usize| {
            let peer = self.lanes[index].path.as_ref()?.peer.as_ref().filter(|_| self.side == Side::B);
            let siblings = self.siblings(index);
            let request = self.port_request(index, set, peer, &siblings, now, local);
            if request.detour && self.lanes[index].moved_by_failure {
                return None;
            }
            Some((index, rails::better_port(&local.inventory, &self.config.fabric, &verdicts, &request)?))
        };
        let movable: Vec<_> = ready.iter().copied().filter_map(better_port).collect();
        for &index in &ready {
            if self.lanes[index].gave_up.take().is_some() && movable.iter().all(|(other, _)| *other != index) {
                self.failback.reset();
            }
        }
        if movable.is_empty() && ready.len() == self.lanes.len() {
            self.failback.reset();
        }
        let is_leaving = |lane: &Lane| lane.gave_up == Some(lane.status.generation);
        if movable.is_empty() || self.lanes.iter().any(is_leaving) {
            return self.failback.postpone(now);
        }
        if self.failback.is_due(self.side, self.lanes.len(), now) {
            let turn = self.failback.on_try();
            self.failures.forget_some(turn, if self.lanes.len() == 1 { 1 } else { PORTS_PER_TRY });
            let (index, target @ (device, port)) = &movable[turn % movable.len()];
            self.failures.forget(target);
            let lane = &mut self.lanes[*index];
            lane.gave_up = Some(lane.status.generation);
            lane.record_error(&Fault::transient(format!("going back to {device}/{port}")));
        }
    }

    fn advance<C>(&mut self, index: usize, set: &LaneSet, now: Instant, local: &mut LocalMember<C>) {
        let lane = &mut self.lanes[index];
        let generation = set.spec.lanes[index].generation;
        if generation > lane.status.generation {
            if lane.step != LaneStep::Idle {
                let cause = set.last_error(index).filter(|_| set.spec.lanes[index].attempts > 0);
                lane.stop(self.lane_set, Fault::transient(cause.unwrap_or("a rebuild was asked for")), local);
            }
            if lane.step != LaneStep::Fencing {
                lane.begin(generation);
            }
        }
        if let Some(Err(reason)) =
            lane.route.as_ref().map(|used| route::check(&local.inventory, &self.config.fabric, used))
        {
            lane.stop(self.lane_set, Fault::transient(reason), local);
        }
        let is_unconnected = matches!(lane.step, LaneStep::Idle | LaneStep::Opening(_) | LaneStep::Open(_));
        let is_unasked = self.side == Side::A && lane.step == LaneStep::Idle;
        let is_taken = |it: &LaneStatus| {
            (is_unconnected && it.state == LaneState::Ready)
                || (is_unasked && it.state == LaneState::Connecting && has_address(it))
        };
        if set.report(self.side.other(), index).is_some_and(is_taken) {
            // The other end is connected to the agent before this one, which had yet to publish that.
            lane.stop(self.lane_set, Fault::transient(RESTARTED), local);
        }
        let theirs = set.report(self.side.other(), index).filter(|theirs| {
            theirs.generation == lane.status.generation && theirs.state == LaneState::Connecting && has_address(theirs)
        });
        match (&self.state, lane.step, theirs) {
            (EndState::Refused(fault, _), LaneStep::Idle, _) => lane.mark_dirty(fault),
            (EndState::Running, LaneStep::Idle, _) if self.side == Side::A => self.open(index, set, None, now, local),
            (EndState::Running, LaneStep::Idle, Some(theirs)) => self.open(index, set, Some(theirs), now, local),
            (EndState::Running, LaneStep::Open(attempt), Some(theirs)) => {
                local.act(Action::Connect(attempt, theirs.clone()));
                lane.step = LaneStep::Connecting(attempt);
                if let Some(path) = &mut lane.path {
                    path.peer = Peer::published(theirs);
                }
            }
            _ => {}
        }
    }

    fn siblings(&self, index: usize) -> Vec<Port> {
        self.lanes.iter().filter(|lane| lane.id.index() != index).filter_map(|lane| lane.port.clone()).collect()
    }

    fn port_request<'a, C>(
        &'a self,
        index: usize,
        set: &LaneSet,
        peer: Option<&'a Peer>,
        siblings: &'a [Port],
        now: Instant,
        local: &'a LocalMember<C>,
    ) -> PortRequest<'a> {
        let lane = &self.lanes[index];
        let attempts = set.spec.lanes[index].attempts;
        let theirs = set.half(self.side.other()).and_then(|half| half.lanes.get(index));
        PortRequest {
            detour: theirs.is_some_and(|theirs| theirs.detour),
            near: Some(&local.near),
            rotation: (set.spec.a.rank as usize + set.spec.b.rank as usize) * self.lanes.len() + index,
            last: lane.port.as_ref(),
            last_network: lane.network,
            last_rank: lane.rank,
            last_peer_port: lane.answered.as_ref(),
            siblings,
            peer,
            path_failed: lane.path_failed,
            failing: attempts >= 2,
            failures: &self.failures,
            stays: self.side == Side::A && attempts == 1 && lane.moved_by_failure && lane.gave_up.is_none(),
            any_port: self.port_wait_ends.is_some_and(|time| time <= now),
        }
    }

    fn open<C>(
        &mut self,
        index: usize,
        set: &LaneSet,
        peer: Option<&LaneStatus>,
        now: Instant,
        local: &mut LocalMember<C>,
    ) {
        let provider = set.spec.provider;
        let answered = peer.and_then(Peer::published);
        let mut route = None;
        if provider == Provider::Verbs {
            let siblings = self.siblings(index);
            let request = self.port_request(index, set, answered.as_ref(), &siblings, now, local);
            let detour = rails::detour(&local.inventory, &self.config.fabric, &request);
            let missed = rails::missed_port(&local.inventory, &self.config.fabric, &request);
            let moved_by_failure = request.failing || request.stays;
            route = Some(rails::choose(&local.inventory, &self.config.fabric, &request));
            let lane = &mut self.lanes[index];
            lane.moved_by_failure = moved_by_failure;
            lane.status.detour = detour.is_some();
            lane.missed = detour.or(missed).or(lane.missed.take());
        }
        let lane = &mut self.lanes[index];
        // With no port there is nothing to try, so the lane keeps its generation and spends no budget.
        let chosen = match route.transpose() {
            Ok(chosen) => chosen,
            // But with no lane to carry the traffic, failing is how end a is made to try another rail.
            Err(NoPort::Rail(reason)) if self.port_wait_ends.is_some() => {
                lane.mark_dirty(&Fault::transient(reason));
                return;
            }
            Err(NoPort::LinkLayer(reason)) => {
                lane.mark_dirty(&Fault::transient(reason));
                return;
            }
            Err(NoPort::Here(reason) | NoPort::Rail(reason)) => {
                self.waiting_for_port = self.port_wait_ends.is_some_and(|time| time > now);
                lane.record_error(&Fault::transient(reason));
                return;
            }
        };
        lane.status.rail = chosen.as_ref().and_then(|chosen| chosen.rail);
        lane.rank = chosen.as_ref().map(|chosen| chosen.rank);
        lane.answered = answered.as_ref().map(|peer| peer.port.clone());
        lane.path = chosen.is_some().then_some(Path { peer: answered, was_ready: false });
        if let Some(remark) = chosen.as_ref().and_then(|chosen| chosen.remark.as_ref()) {
            lane.record_error(&Fault::transient(remark));
        }
        let flow_label = route::flow_label(&self.config.fabric, &self.identity, index, lane.status.generation);
        lane.route = chosen.map(|chosen| Route { flow_label, ..chosen.route });
        lane.port = lane.route.as_ref().map(|route| (route.device.clone(), route.port));
        lane.network = lane.route.as_ref().map(Network::of_route);
        let attempt = Attempt {
            connection: ConnectionId { lane_set: self.lane_set, lane: lane.id },
            serial: local.next_serial(),
        };
        let generation = lane.status.generation;
        let route = lane.route.clone();
        let lane_set_uid = self.identity.clone();
        let epoch = self.epoch;
        let peer = peer.cloned();
        local.act(Action::Open(OpenRequest { attempt, lane_set_uid, epoch, generation, provider, route, peer }));
        lane.step = LaneStep::Opening(attempt);
    }

    fn half(&self, set: &LaneSet) -> Half {
        let lanes = self.lanes.iter().zip(&set.spec.lanes);
        let lanes = lanes.map(|(lane, spec)| LaneStatus { state: lane.state(spec.exhausted), ..lane.status.clone() });
        Half::new(self.epoch, lanes.collect())
    }

    fn announce<C>(&self, set: &LaneSet, peer: &mut PeerControl, local: &mut LocalMember<C>) {
        let lane_set_uid = self.identity.clone();
        let provider = set.spec.pair_id.is_some().then_some(self.provider);
        let end = EndReport { lane_set_uid, provider, half: self.half(set), lanes: set.spec.lanes.clone() };
        peer.announce(Some(end), local);
    }

    fn publish<C>(&mut self, mut half: Half, set: &LaneSet, in_band: bool, now: Instant, local: &mut LocalMember<C>) {
        let Some(uid) = &set.metadata.uid else { return self.publisher.postpone() };
        if !local.in_band {
            // An older operator reads only reports on the spec's generation, and only a broken one makes it go on.
            for (lane, spec) in half.lanes.iter_mut().zip(&set.spec.lanes) {
                if lane.generation > spec.generation {
                    lane.generation = spec.generation;
                    lane.state = LaneState::Dirty;
                }
            }
            half = Half::new(half.epoch, half.lanes);
        }
        let is_settled = |lane: &Lane| lane.step == LaneStep::Ready || (lane.step == LaneStep::Dirty && !in_band);
        let settled = self.lanes.iter().all(is_settled) && !(in_band && half.state.is_broken());
        let stored = (set.half(self.side), set.metadata.resource_version.as_deref());
        if self.publisher.should_write(&half, stored, settled, in_band, now) {
            let lane_set = self.lane_set;
            let name = set.name_any();
            let uid = uid.clone();
            let side = self.side;
            let in_band_with = local.in_band.then(|| set.spec.end(side.other()).node.clone());
            local.act(Action::Publish(Publication { lane_set, name, uid, side, half, in_band_with }));
        }
    }
}
