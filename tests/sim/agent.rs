//! One member's session: the shipped lane control and engine, joined by queues as
//! the control side and a worker are.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use laneway_agent::cm::{Action, Attempt, ConnectionManager, OpenRequest, Progress, Publication};
use laneway_crds::{
    LaneSet, LaneStatus, LaneSummary, LaneSummarySpec, Transport, TransportExt, TransportStatus, member_name,
};
use laneway_engine::provider::{Completion, Outcome};
use laneway_engine::{Command, Engine, Fault, LaneId, Report, Timing};
use laneway_ipc::Region;
use laneway_ipc::descriptor::LaneSetId;
use laneway_ipc::message::{Incarnation, ToMember};

use crate::api::{Object, metadata};
use crate::device::Device;
use crate::fabric::Qpn;
use crate::rails::rail_of;
use crate::trace;
use crate::world::{MS, Process, Queue, SECOND, Time, World};

pub struct Agent {
    /// `None` once the member has left.
    lanes: Option<ConnectionManager<Qpn>>,
    pub engine: Engine<Device>,
    pub regions: BTreeMap<LaneSetId, Arc<Region>>,
    /// The queue pairs that the engine does not have yet, by their attempts' serials.
    opening: BTreeMap<u64, Qpn>,
    /// What arrived for those.
    early: BTreeMap<Qpn, Vec<Outcome>>,
    /// As the engine has reported them.
    pub ready_lanes: BTreeSet<(LaneSetId, LaneId)>,
    /// The peers that it has told its member of.
    pub introduced: BTreeSet<Incarnation>,
    /// The newest that it has seen.
    transport: Arc<Transport>,
    summary: Option<LaneSummarySpec>,
    is_summarizing: bool,
    /// When the control side and the worker will next be woken.
    alarms: [Option<Time>; 2],
}

impl World {
    pub fn start_agent(&mut self, index: usize) {
        let record = self.restart_control(index);
        let member = &self.members[index];
        let now = self.instant();
        let transport = record.as_ref().map_or(&self.api.transport, |record| &record.transport).clone();
        let Object::Transport(seen) = self.as_seen_by(index, Object::Transport(transport.clone())) else {
            unreachable!()
        };
        let active = seen.active_config().unwrap();
        let clock = (now, Timestamp::from_microsecond(self.now.cast_signed()).unwrap());
        let mut lanes =
            ConnectionManager::new(member.identity.clone(), &member.object, active, clock, self.rng.u64(..))
                .near(self.fabric.rails.near(member.node));
        lanes.on_inventory(self.fabric.inventory(member.node, self.now), now);
        lanes.on_status(&self.status_seen_by(index, &transport), now);
        lanes.on_record(record.map(|record| record.peers).unwrap_or_default(), now);
        let engine = Engine::new(
            Device { has_windows: self.rng.bool(), is_gpu: self.rng.bool(), ..Device::default() },
            Timing { lane_timeout: self.lane_timeout },
            now,
        );
        let (regions, opening, early, ready_lanes, summary, is_summarizing) = Default::default();
        let alarms = [None; 2];
        self.agents.insert(
            index,
            Agent {
                lanes: Some(lanes),
                engine,
                regions,
                opening,
                early,
                ready_lanes,
                introduced: BTreeSet::new(),
                transport,
                summary,
                is_summarizing,
                alarms,
            },
        );
        self.list(Process::Agent(index));
        self.in_agent(index, 0, move |world| world.control(index, |_, _| {}));
    }

    fn as_seen_by(&self, index: usize, object: Object) -> Object {
        if self.control.is_agent_old(index) { object.as_released() } else { object }
    }

    fn status_seen_by(&self, index: usize, transport: &Transport) -> TransportStatus {
        let status = transport.status.clone().unwrap_or_default();
        TransportStatus { in_band: status.in_band && !self.control.is_agent_old(index), ..status }
    }

    /// The objects, and what the agents have beside them.
    pub fn lane_sets(&self) -> Vec<Arc<LaneSet>> {
        let managers = self.agents.values().filter_map(|agent| agent.lanes.as_ref());
        let unrecorded = managers.flat_map(ConnectionManager::lane_sets);
        let unrecorded = unrecorded.filter(|set| !self.api.lane_sets.contains_key(&set.name_any()));
        unrecorded.map(Arc::new).chain(self.api.lane_sets.values().cloned()).collect()
    }

    /// Writes the node's summary until it is the member's.
    fn summarize(&mut self, index: usize) {
        let Some(Agent { lanes: Some(_), summary: Some(spec), is_summarizing, .. }) = self.agents.get_mut(&index)
        else {
            return;
        };
        let name = spec.node.clone();
        if *is_summarizing || self.api.summaries.get(&name).is_some_and(|stored| stored.spec == *spec) {
            return;
        }
        *is_summarizing = true;
        let summary = LaneSummary { metadata: metadata(&name), spec: spec.clone() };
        let write = move |world: &mut Self| {
            world.store_summary(&name, Some(summary));
            Some(())
        };
        self.request(Process::Agent(index), write, move |world, _| {
            world.in_agent(index, 200 * MS, move |world| {
                world.agents.get_mut(&index).unwrap().is_summarizing = false;
                world.summarize(index);
            });
        });
    }

    pub fn agent_has_listed(&mut self, index: usize, queue: Queue) {
        match queue {
            Queue::Members => self.control(index, ConnectionManager::on_members_synced),
            _ => self.control(index, ConnectionManager::on_lane_sets_synced),
        }
    }

    /// Its queue pairs may outlive it for a moment, which this gives.
    pub fn kill_agent(&mut self, index: usize) -> Time {
        self.agents.remove(&index);
        self.end_control(index);
        self.kill(Process::Agent(index));
        let count = self.fabric.pairs.len();
        let delay = self.delay(5 * MS);
        self.after(delay, move |world| {
            for pair in world.fabric.pairs[..count].iter_mut().filter(|pair| pair.owner == index) {
                pair.region = None;
            }
        });
        delay
    }

    /// The agent sees that its member's process has ended.
    pub fn see_member_leave(&mut self, index: usize) {
        let Some(agent) = self.agents.get_mut(&index) else { return self.release_rank(index) };
        agent.lanes = None;
        self.send(Process::Agent(index), Queue::Commands, 100, move |world| {
            world.drain(Process::Agent(index), Queue::Ring);
            world.work(index, |engine, now| engine.command(Command::Leave, now));
        });
        self.after(5 * SECOND, move |world| world.release_rank(index));
    }

    fn release_rank(&mut self, index: usize) {
        self.kill_agent(index);
        let identity = &self.members[index].identity;
        let name = member_name("job", &identity.role, identity.rank);
        if self.api.members.get(&name).is_some_and(|it| it.spec.incarnation == identity.incarnation.to_string()) {
            self.delete_member(&name);
        }
    }

    pub fn in_agent(&mut self, index: usize, delay: Time, step: impl FnOnce(&mut Self) + 'static) {
        self.within(Process::Agent(index), delay, step);
    }

    pub fn agent_sees(&mut self, index: usize, object: Object, exists: bool) {
        if let (Object::Transport(transport), Some(agent)) = (&object, self.agents.get_mut(&index)) {
            agent.transport = transport.clone();
        }
        match self.as_seen_by(index, object) {
            Object::Transport(transport) => {
                let status = self.status_seen_by(index, &transport);
                self.control(index, |lanes, now| {
                    lanes.on_status(&status, now);
                    transport.active_config().into_iter().for_each(|active| lanes.on_transport(active, now));
                });
            }
            Object::Member(member) => self.control(index, |lanes, now| lanes.on_member(&member, exists, now)),
            Object::LaneSet(set) => self.control(index, |lanes, now| lanes.on_lane_set(set, exists, now)),
            Object::Summary(_) => self.summarize(index),
        }
    }

    /// A step of the control side.
    pub fn control(&mut self, index: usize, step: impl FnOnce(&mut ConnectionManager<Qpn>, std::time::Instant)) {
        let now = self.instant();
        let Some(Agent { lanes: Some(lanes), transport, .. }) = self.agents.get_mut(&index) else { return };
        step(lanes, now);
        let peers = lanes.take_record_changed().then(|| lanes.peers_to_record());
        let transport = transport.clone();
        let actions = std::iter::from_fn(|| lanes.next_action()).collect::<Vec<_>>();
        let deadline = lanes.deadline();
        self.record(index, transport, peers);
        for action in actions {
            self.act(index, action);
        }
        self.set_alarm(index, 0, deadline, move |world| world.control(index, ConnectionManager::tick));
    }

    fn set_alarm(
        &mut self,
        index: usize,
        which: usize,
        at: Option<std::time::Instant>,
        ring: impl FnOnce(&mut Self) + 'static,
    ) {
        let Some(delay) = at.map(|at| self.until(at)) else { return };
        let time = self.now + delay;
        let alarm = &mut self.agents.get_mut(&index).unwrap().alarms[which];
        if alarm.is_none_or(|alarm| time < alarm) {
            *alarm = Some(time);
            self.in_agent(index, delay, move |world| {
                if world.agents.get_mut(&index).unwrap().alarms[which].take_if(|alarm| *alarm == time).is_some() {
                    ring(world);
                }
            });
        }
    }

    fn act(&mut self, index: usize, action: Action<Qpn>) {
        let agent = self.agents.get_mut(&index).unwrap();
        match action {
            Action::Tell(message) => {
                if let ToMember::Present { peer, .. } = &message {
                    agent.introduced.insert(peer.incarnation);
                }
                self.tell_library(index, message);
            }
            Action::Command(command) => {
                if let Command::AddLane { connection, .. } = &command {
                    agent.opening.retain(|_, qpn| qpn != connection);
                }
                self.send(Process::Agent(index), Queue::Commands, 100, move |world| world.command(index, command));
            }
            Action::Open(opening) => self.open(index, opening),
            Action::Connect(attempt, peer) => {
                self.fabric.connect(agent.opening[&attempt.serial], peer.qpn.unwrap());
                let qpn = agent.opening[&attempt.serial];
                let delay = self.delay(500);
                self.progress(index, delay, attempt, Progress::Connected(qpn));
            }
            Action::Abort(attempt) => {
                if let Some(qpn) = agent.opening.remove(&attempt.serial) {
                    self.fabric.pair(qpn).region = None;
                }
            }
            Action::Path(report) => self.learn(index, &report),
            Action::Publish(publication) => self.publish(index, publication),
            Action::Control { node, needed } => self.set_needed(index, &node, needed),
            Action::Announce { node, announcement } => self.send_announcement(index, &node, announcement),
            Action::Summarize { part, .. } => {
                agent.summary = part.map(|part| *part);
                self.summarize(index);
            }
            Action::Release(lane_set) => {
                let region = agent.regions.remove(&lane_set);
                let mut held = self.fabric.pairs.iter().filter_map(|pair| pair.region.as_ref());
                let reachable = region.is_some_and(|region| held.any(|held| Arc::ptr_eq(held, &region)));
                assert!(!reachable, "no late touch: a region was given back while a queue pair could reach it");
            }
        }
    }

    fn open(&mut self, index: usize, opening: OpenRequest) {
        let OpenRequest { attempt, lane_set_uid, epoch, generation, route, peer, .. } = opening;
        let delay = self.delay(500);
        let route = route.unwrap();
        if !self.calm && self.one_in(40) {
            return self.progress(index, delay, attempt, Progress::Failed(Fault::transient("no queue pair to be had")));
        }
        let agent = self.agents.get_mut(&index).unwrap();
        let port = (self.members[index].node, rail_of(&route.device));
        let identity = (lane_set_uid, epoch.0, attempt.connection.lane.0, generation.0);
        let qpn = self.fabric.open(index, port, identity, agent.regions[&attempt.connection.lane_set].clone());
        self.fabric.pair(qpn).holds_writes = agent.engine.provider().is_gpu;
        agent.opening.insert(attempt.serial, qpn);
        let device = Some(route.device);
        let gid = Some(route.gid.to_string());
        let lid = (self.fabric.rails.infiniband && port.1 < self.fabric.rails.count).then_some(1);
        let address = LaneStatus { device, port: Some(1), lid, gid, qpn: Some(qpn), ..LaneStatus::default() };
        let connected = peer.map(|peer| self.fabric.connect(qpn, peer.qpn.unwrap())).is_some();
        self.in_agent(index, delay, move |world| {
            world.control(index, |lanes, now| lanes.on_progress(attempt, Progress::Opened(address), now));
            if connected {
                let delay = world.delay(500);
                world.progress(index, delay, attempt, Progress::Connected(qpn));
            }
        });
    }

    fn progress(&mut self, index: usize, delay: Time, attempt: Attempt, progress: Progress<Qpn>) {
        self.in_agent(index, delay, move |world| {
            world.control(index, |lanes, now| lanes.on_progress(attempt, progress, now))
        });
    }

    fn publish(&mut self, index: usize, Publication { lane_set, name, uid, side, half, .. }: Publication) {
        trace!(
            self,
            "agent {index}: {name} {side:?} {:?}",
            half.lanes.iter().map(|it| (it.generation.0, it.state, &it.device)).collect::<Vec<_>>()
        );
        let write = move |world: &mut Self| {
            let mut set = (**world.api.lane_sets.get(&name).filter(|set| set.uid() == Some(uid))?).clone();
            *set.status.get_or_insert_default().half_mut(side) = Some(half);
            world.store_lane_set(set);
            world.api.lane_sets[&name].resource_version()
        };
        self.request(Process::Agent(index), write, move |world, version| {
            world.control(index, |lanes, now| lanes.on_published(lane_set, version.as_deref(), now));
        });
    }

    pub fn command(&mut self, index: usize, command: Command<Qpn>) {
        let added = if let Command::AddLane { connection, .. } = command { Some(connection) } else { None };
        self.work(index, |engine, now| engine.command(command, now));
        let early = added.and_then(|qpn| Some((qpn, self.agents.get_mut(&index)?.early.remove(&qpn)?)));
        if let Some((qpn, outcomes)) = early {
            for outcome in outcomes {
                self.deliver(qpn, outcome);
            }
        }
    }

    pub fn deliver(&mut self, qpn: Qpn, outcome: Outcome) {
        let owner = self.fabric.pair(qpn).owner;
        let Some(agent) = self.agents.get_mut(&owner) else { return };
        match agent.engine.provider().connections.iter().find(|(_, added)| **added == qpn) {
            Some((&connection, _)) => self.complete(owner, Completion { connection, outcome }),
            None => agent.early.entry(qpn).or_default().push(outcome),
        }
    }

    pub fn complete(&mut self, index: usize, completion: Completion) {
        let completions = &mut self.agents.get_mut(&index).unwrap().engine.provider().completions;
        completions.push_back(completion);
        if completions.len() == 1 {
            let delay = self.delay(30);
            self.in_agent(index, delay, move |world| world.wake_worker(index));
        }
    }

    fn wake_worker(&mut self, index: usize) {
        self.work(index, |_, _| {});
    }

    /// A step of the worker.
    pub fn work(&mut self, index: usize, step: impl FnOnce(&mut Engine<Device>, std::time::Instant)) {
        let now = self.instant();
        let Some(Agent { engine, .. }) = self.agents.get_mut(&index) else { return };
        step(engine, now);
        engine.step(now);
        let descriptors = std::mem::take(engine.descriptors());
        let reports: Vec<_> = engine.reports().collect();
        let posted = std::mem::take(&mut engine.provider().posted);
        let deadline = engine.deadline();

        for (qpn, work) in posted {
            self.post(qpn, work);
        }
        for descriptor in descriptors {
            self.ring_library(index, descriptor);
        }
        for report in reports {
            trace!(self, "engine {index}: {report:?}");
            let ready_lanes = &mut self.agents.get_mut(&index).unwrap().ready_lanes;
            match report {
                Report::LaneReady { lane_set, lane, .. } => _ = ready_lanes.insert((lane_set, lane)),
                Report::LaneDown { lane_set, lane, .. } => _ = ready_lanes.remove(&(lane_set, lane)),
                Report::Detached { lane_set } | Report::PeerLeft { lane_set } => {
                    ready_lanes.retain(|(set, _)| *set != lane_set)
                }
                _ => {}
            }
            match &report {
                Report::LaneReady { .. } if self.now < self.api.away_until && self.control.is_from_record(index) => {
                    self.count("carried from the record");
                }
                Report::Expelled { reason } => panic!("an honest member was expelled: {reason}"),
                Report::LaneDown { fault, .. } => {
                    assert!(!fault.reason.contains("out of order"), "{fault}");
                    assert!(!fault.reason.contains("differs") || self.fabric.has_mixed_identities, "{fault}");
                    self.count(if fault.reason.starts_with("fenced to") {
                        "lane fenced to free memory"
                    } else {
                        "lane fenced"
                    });
                }
                Report::Parted => self.in_agent(index, MS, move |world| world.release_rank(index)),
                _ => {}
            }
            self.send(Process::Agent(index), Queue::Reports, 100, move |world| {
                world.control(index, |lanes, now| lanes.on_report(report, now));
            });
        }
        self.set_alarm(index, 1, deadline, move |world| world.wake_worker(index));
    }
}
