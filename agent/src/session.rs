//! A session serves one member, from its connection to its end. It feeds the member's connection manager with what the
//! socket, the watches, the control connections and the worker report, and carries out what that decides.
//!
//! A session ends in one of three ways. If the member has left or is refused, its
//! peers are told and its rank is given up. If the agent itself cannot go on, the
//! socket is only closed, and the library attaches again as it would after a restart.

mod blocks;
mod claim;
mod ending;
mod files;
mod incarnation;
mod join;
mod members;
mod orphans;
mod publish;
mod rank;
mod record;
mod regions;
mod socket;

use std::sync::{Arc, PoisonError};
use std::time::{Duration, Instant};

use futures::future::OptionFuture;
use k8s_openapi::jiff::Timestamp;
use kube::{Api, ResourceExt};
use laneway_crds::{Config, LaneSet, Policy, Transport, TransportExt, TransportMember};
use laneway_dataplane::route::Distances;
use laneway_dataplane::worker::MemberHandle;
use laneway_engine::{Command, Report};
use laneway_ipc::descriptor::LaneSetId;
use laneway_ipc::message::{Identity, Refusal, RoleSize, ToAgent, ToMember};
use laneway_ipc::ring::Doorbell;
use rustix::io::Errno;
use rustix::process::{PidfdFlags, getpid, pidfd_open};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tracing::{Instrument, debug, info, warn};

use self::blocks::Blocks;
use self::claim::{Claim, MemberStatus};
use self::ending::Ending;
use self::incarnation::IncarnationCheck;
use self::join::{Admission, Joined};
use self::members::Members;
pub use self::orphans::sweep_orphans;
use self::publish::publish;
use self::record::Recorder;
use self::regions::Regions;
use self::socket::{Fds, MemberSocket, NO_DESCRIPTORS};
use crate::agent::{Agent, TransportWatches};
use crate::cm::{Action, ConnectionManager};
use crate::connect::{Attempts, Offload, Planner};
use crate::control::{Event, MemberControl};
use crate::limits::MemberQuota;
use crate::metrics::LastReport;
use crate::summarizer::SummaryPart;
use crate::volume::{PodConnection, PodRef};
use crate::watch::Change;

/// How long a leaving member's last replies get to reach its peers.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(5);
/// So many of a member's messages are read before its worker must have caught up with them.
const MESSAGES_AHEAD: u32 = 64;

pub async fn serve(agent: Arc<Agent>, PodConnection { pod, socket, permit, refusal }: PodConnection) {
    let span = tracing::info_span!("member", namespace = pod.namespace, pod = pod.name);
    let session = async {
        let Ok(mut socket) = MemberSocket::new(socket, permit) else { return };
        match join::join(&agent, &pod, &mut socket, refusal).await {
            Ok(joined) => run_member(&agent, &pod, socket, joined).await,
            Err(ending) => report_ending(&mut socket, &ending).await,
        }
    };
    session.instrument(span).await;
}

async fn report_ending(socket: &mut MemberSocket, ending: &Ending) {
    match ending {
        Ending::Left => info!("left"),
        Ending::Dropped(reason) => warn!("closed the connection: {reason}"),
        Ending::Refused(refusal, reason) => {
            info!("refused: {reason}");
            socket.refuse(*refusal, reason.clone()).await;
        }
    }
}

/// Attaches a member to a worker and runs its session. When the member has left, gives up its rank.
async fn run_member(agent: &Arc<Agent>, pod: &PodRef, socket: MemberSocket, joined: Joined) {
    let Joined {
        join,
        near,
        rings,
        presence,
        watches,
        changes,
        admission,
        incarnation_check,
        pod_permit: _pod_permit,
        mapping: _mapping,
    } = joined;
    let Admission { claim, transport, active, recorded_peers } = admission;
    let grant = claim.grant();
    let me = Identity { role: grant.role.clone(), rank: grant.rank, incarnation: join.incarnation };
    info!(transport = join.transport, incarnation = %me.incarnation, again = join.granted.is_some(), "joined as {me}");

    debug!(protocol = socket.version(), "agreed on a version of the socket protocol");
    let Ok((doorbell, their_doorbell)) = Doorbell::pair() else {
        warn!("out of file descriptors");
        return;
    };
    let Some((worker, reports)) = agent.worker_near(&near).and_then(|worker| worker.attach(rings, doorbell)) else {
        warn!("no worker has room");
        return;
    };
    let pending = LastReport::default();
    let config = active.1.clone();
    let _metrics_guard = agent.metrics.add_member(&claim.object, worker.stats_handle(), pending.clone());
    let connector = agent.connector();
    let members = Members::new(watches.clone(), claim.name(), grant.role.clone(), &config);
    let clock = (Instant::now(), Timestamp::now());
    let mut session = Session {
        planner: Planner::new(&connector, &worker),
        has_had_blocks: false,
        next_block_distances: None,
        quota: MemberQuota::new(
            agent.memory_quota.clone(),
            agent.node_name.clone(),
            pod.namespace.clone(),
            me.to_string(),
            transport.limit(Policy::pinned_memory),
        ),
        cm: ConnectionManager::new(me, &claim.object, active, clock, fastrand::u64(..))
            .near(near)
            .with_tcp(agent.has_tcp()),
        summary: watches.summarizer.part(join.incarnation),
        control: MemberControl::new(agent.control.clone(), join.incarnation),
        recorder: Recorder::new(agent.records.clone(), join.incarnation, claim.object.clone(), &transport),
        has_seen_transport: recorded_peers.is_none(),
        is_transport_unreadable: false,
        are_members_listed: false,
        socket,
        worker,
        reports,
        regions: Regions::new(agent.queue_pair_quota.clone(), agent.descriptor_quota.clone()),
        blocks: Blocks::new(agent.descriptor_quota.clone()),
        messages_ahead: 0,
        members,
        role_sizes: Vec::new(),
        pending,
        attempts: Attempts::new(connector, agent.node.clone()),
        api: Api::namespaced(agent.client.clone(), &pod.namespace),
        agent: agent.clone(),
        watches: watches.clone(),
        writes: JoinSet::new(),
        status: watch::Sender::new(MemberStatus { phase: join.phase, wants: Vec::new(), refused: None }),
    };
    let fds = [their_doorbell].into_iter().chain(pidfd_open(getpid(), PidfdFlags::empty()).ok()).collect();
    session.update_role_sizes(&config);
    session.socket.tell(ToMember::Joined { agent: agent.id, grant, config: session.cm.member_config() }, fds);

    session.on_status(&transport, &config, &claim);
    session.cm.on_record(recorded_peers.unwrap_or_default(), Instant::now());
    drop(transport);

    let status = session.status.subscribe();
    let ending = tokio::select! {
        Err(ending) = session.run(agent, &claim, &watches, changes) => ending,
        (refusal, reason) = claim.keep(status) => Ending::Refused(refusal, reason),
        Some(ending) = OptionFuture::from(incarnation_check.map(IncarnationCheck::after_claim)) => ending,
    };
    if let Ending::Dropped(_) = ending {
        // The member takes its next admission as proof that this session touches its memory no more.
        session.worker.detach().await;
        report_ending(&mut session.socket, &ending).await;
        return;
    }
    presence.mark_leaving();
    record::forget(&agent.records, join.incarnation);
    session.worker.command(Command::Leave);
    report_ending(&mut session.socket, &ending).await;
    let parted = async { while session.reports.recv().await.is_some_and(|report| report != Report::Parted) {} };
    let _ = tokio::time::timeout(LEAVE_TIMEOUT, parted).await;
    drop(session);
    if let Err(error) = claim.release().await {
        warn!(%error, "cannot delete the TransportMember now; it will be swept up");
    }
}

/// The event loop of a member that has joined.
struct Session {
    cm: ConnectionManager<laneway_dataplane::Connection>,
    control: MemberControl,
    recorder: Recorder,
    summary: SummaryPart,
    /// On the watch, and not only in the record.
    has_seen_transport: bool,
    /// The member then runs on under what was last read, or recorded.
    is_transport_unreadable: bool,
    /// Until the connection manager has been told so.
    are_members_listed: bool,
    quota: MemberQuota,
    socket: MemberSocket,
    worker: MemberHandle,
    reports: UnboundedReceiver<Report>,
    regions: Regions,
    blocks: Blocks,
    /// Since the worker last caught up.
    messages_ahead: u32,
    planner: Planner,
    /// Until then no device is opened ahead.
    has_had_blocks: bool,
    next_block_distances: Option<Distances>,
    members: Members,
    role_sizes: Vec<RoleSize>,
    pending: LastReport,
    attempts: Attempts,
    api: Api<LaneSet>,
    agent: Arc<Agent>,
    watches: Arc<TransportWatches>,
    writes: JoinSet<(LaneSetId, Option<String>)>,
    status: watch::Sender<MemberStatus>,
}

impl Session {
    async fn run(
        &mut self,
        agent: &Agent,
        claim: &Claim,
        watches: &TransportWatches,
        mut transport: UnboundedReceiver<Change<Transport>>,
    ) -> Result<std::convert::Infallible, Ending> {
        // Until then a port that the administrator has disabled looks usable.
        agent.node.spec_known().await;
        let incarnation = claim.incarnation().to_owned();
        let is_ours =
            move |set: &LaneSet| set.spec.a.incarnation == incarnation || set.spec.b.incarnation == incarnation;
        let mut sets = watches.lane_sets.subscribe_to(is_ours);
        let mut inquiries = watches.inquiries.subscribe();
        let mut inventory = agent.node.inventory();
        self.cm.on_inventory(inventory.borrow_and_update().clone(), Instant::now());
        let mut shortages = agent.memory_quota.shortages.subscribe();
        let name = claim.name();
        let mut seen_self = false;
        loop {
            // A recorded Transport may lack a role, whose members would then be taken for gone.
            if self.has_seen_transport && std::mem::take(&mut self.are_members_listed) {
                self.cm.on_members_synced(Instant::now());
            }
            self.act();
            let refused = self.quota.refusal();
            self.status.send_if_modified(|status| {
                let differs = status.refused.as_ref() != refused;
                status.refused = refused.cloned();
                differs
            });
            self.recorder.update(self.cm.take_record_changed(), || self.cm.peers_to_record());
            let deadlines =
                [self.cm.deadline(), self.quota.deadline(), self.blocks.deadline(), self.recorder.deadline()];
            let deadline = deadlines.into_iter().flatten().min();
            tokio::select! {
                message = self.socket.receive() => self.on_message(agent, message?).await?,
                Some(report) = self.reports.recv() => self.on_report(report)?,
                Some((attempt, progress)) = self.attempts.next() => {
                    self.cm.on_progress(attempt, progress, Instant::now());
                }
                Some(Ok((lane_set, version))) = self.writes.join_next() => {
                    self.cm.on_published(lane_set, version.as_deref(), Instant::now());
                }
                Some(change) = sets.recv() => match change {
                    Change::Applied(set) => self.cm.on_lane_set(set, true, Instant::now()),
                    Change::Deleted(set) => self.cm.on_lane_set(set, false, Instant::now()),
                    Change::Unreadable(_) => {}
                    Change::Synced => self.cm.on_lane_sets_synced(Instant::now()),
                },
                Some(event) = self.control.events.recv() => self.on_control(event),
                Some(change) = self.members.changes.recv() => {
                    // The watch may be behind, so it only prompts the claim to look for itself.
                    let may_differ = match &change {
                        Change::Applied(member) if member.name_any() == name => {
                            seen_self = true;
                            claim.on_seen(member);
                            !claim.agrees(member, &self.status.borrow())
                        }
                        Change::Applied(_) | Change::Unreadable(_) => false,
                        Change::Deleted(member) => member.name_any() == name,
                        Change::Synced => !seen_self,
                    };
                    self.status.send_if_modified(|_| may_differ);
                    self.on_member(change);
                }
                Ok(namespace) = shortages.recv() => if namespace == self.quota.namespace {
                    self.socket.tell(ToMember::DropIdleBlocks, Vec::new());
                },
                Ok(answers) = inquiries.recv() => self.cm.lane_sets().for_each(|set| _ = answers.send(set)),
                Some(change) = transport.recv() => self.on_transport(change, claim)?,
                Ok(()) = inventory.changed() => {
                    self.cm.on_inventory(inventory.borrow_and_update().clone(), Instant::now());
                    self.plan_registrations();
                }
                () = tokio::time::sleep_until(deadline.unwrap_or_else(Instant::now).into()), if deadline.is_some() => {
                    if let Some(command) = self.blocks.decide_overdue(&mut self.quota, &mut self.socket).await {
                        self.worker.command(command);
                    }
                    self.cm.tick(Instant::now());
                    self.update_wants();
                }
            }
        }
    }

    fn on_control(&mut self, event: Event) {
        match event {
            Event::Connection { node, is_up } => self.cm.on_control(&node, is_up, Instant::now()),
            Event::Announcement { node, announcement, room: _room } => {
                self.cm.on_announcement(&node, announcement, Instant::now());
            }
        }
    }

    fn on_transport(&mut self, change: Change<Transport>, claim: &Claim) -> Result<(), Ending> {
        let spec = &claim.object.spec;
        match change {
            Change::Applied(transport) if transport.metadata.uid.as_ref() == Some(&spec.transport_uid) => {
                self.has_seen_transport = true;
                if !self.recorder.on_transport(&transport) {
                    return Ok(());
                }
                self.quota.limit = transport.limit(Policy::pinned_memory);
                if let Some(active) = transport.active_config() {
                    self.on_status(&transport, &active.1, claim);
                    self.update_role_sizes(&active.1);
                    self.members.on_config(&active.1);
                    self.cm.on_transport(active, Instant::now());
                    self.plan_registrations();
                }
                self.update_wants();
            }
            Change::Unreadable(_) => self.is_transport_unreadable = true,
            Change::Synced if self.has_seen_transport || self.is_transport_unreadable => {}
            _ => {
                return Err(Ending::Refused(Refusal::Denied, format!("transport {} has been deleted", spec.transport)));
            }
        }
        Ok(())
    }

    fn on_status(&mut self, transport: &Transport, config: &Config, claim: &Claim) {
        self.regions.on_transport(transport, config, &claim.object.spec);
        if let Some(status) = &transport.status {
            self.cm.on_status(status, Instant::now());
        }
    }

    fn plan_registrations(&self) {
        if self.has_had_blocks {
            self.planner.request(self.cm.registration_request());
        }
    }

    fn update_role_sizes(&mut self, config: &Config) {
        let sizes = config.roles.iter().map(|role| RoleSize {
            name: role.name.clone(),
            members: role.replicas.map(|replicas| replicas.saturating_mul(role.processes_per_pod)),
        });
        let sizes = Vec::from_iter(sizes);
        if sizes != self.role_sizes {
            self.socket.tell(ToMember::RoleSizes(sizes.clone()), Vec::new());
        }
        self.role_sizes = sizes;
    }

    fn on_member(&mut self, change: Change<TransportMember>) {
        match change {
            Change::Applied(member) => self.cm.on_member(&member, true, Instant::now()),
            Change::Deleted(member) => self.cm.on_member(&member, false, Instant::now()),
            Change::Unreadable(_) => {}
            Change::Synced => self.are_members_listed = true,
        }
        self.update_wants();
    }

    fn update_wants(&mut self) {
        if let Some(wants) = self.cm.changed_wants() {
            self.status.send_if_modified(|status| std::mem::replace(&mut status.wants, wants) != status.wants);
        }
    }

    async fn on_message(&mut self, agent: &Agent, (message, fds): (ToAgent, Fds)) -> Result<(), Ending> {
        let had_room = fds.is_some();
        let mut fds = fds.into_iter().flatten().map(Offload::new).collect::<Vec<_>>();
        self.messages_ahead = (self.messages_ahead + 1) % MESSAGES_AHEAD;
        if self.messages_ahead == 0 {
            self.worker.catch_up().await;
        }
        match message {
            ToAgent::Join(_) => return Err(Ending::cut_off("it joined twice")),
            ToAgent::Region { lane_set } => {
                let outcome = match (self.cm.awaited_region(lane_set), fds.pop()) {
                    (Some(awaited), Some(fd)) => self.regions.adopt(lane_set, fd, awaited, &mut self.quota).await,
                    (Some(_), None) if !had_room => Err(self.quota.refuse_lanes(NO_DESCRIPTORS)),
                    _ => return Err(Ending::cut_off("it sent a stray region")),
                };
                self.cm.on_region(lane_set, outcome, Instant::now());
            }
            ToAgent::NoRegion { lane_set, reason } => self.cm.on_region(lane_set, Err(reason), Instant::now()),
            ToAgent::AddBlock { id, len, .. } if !had_room => {
                self.next_block_distances = None;
                self.quota.refuse_memory(len, NO_DESCRIPTORS);
                self.worker.command(blocks::failed(id, &Errno::MFILE.into()));
            }
            ToAgent::AddBlock { id, len, kind } => {
                let fd = fds.pop().ok_or_else(|| Ending::cut_off("it sent a block without its memory"))?.into_inner();
                if !std::mem::replace(&mut self.has_had_blocks, true) {
                    self.plan_registrations();
                }
                if let Some(distances) = self.next_block_distances.take() {
                    self.worker.set_distances(id, distances);
                }
                if let Some(command) = self.blocks.add((id, len, kind, fd), &mut self.quota, &mut self.socket).await {
                    self.worker.command(command);
                }
            }
            ToAgent::NextBlockNear(near) => {
                // A GPU that sysfs does not show is as near to one device as to another.
                self.next_block_distances = agent.node.locate(near).await.ok().and_then(|gpu| self.cm.distances(&gpu));
            }
            ToAgent::RefusedBlock { id } => {
                self.worker.command(blocks::failed(id, &Errno::DQUOT.into()));
            }
            ToAgent::DropBlock { id } => {
                match self.blocks.withdraw(id) {
                    Some(command) => self.worker.command(command),
                    None => {
                        self.quota.note_release();
                        self.blocks.on_room();
                    }
                }
                self.worker.command(Command::DropBlock { id });
            }
            ToAgent::Phase(phase) => {
                self.status.send_if_modified(|status| {
                    let advances = phase > status.phase;
                    if advances {
                        status.phase = phase;
                    }
                    advances
                });
            }
            ToAgent::Pending(mut report) => {
                // The peer's name becomes a label, so it must not be any text that the member likes.
                report.oldest.take_if(|(peer, _)| !self.role_sizes.iter().any(|role| role.name == peer.role));
                *self.pending.lock().unwrap_or_else(PoisonError::into_inner) = report;
            }
            ToAgent::Want { peer, wanted } => {
                self.cm.on_want(peer, wanted, Instant::now());
                self.update_wants();
            }
        }
        Ok(())
    }

    fn on_report(&mut self, report: Report) -> Result<(), Ending> {
        match &report {
            Report::Expelled { reason } => return Err(Ending::cut_off(reason)),
            Report::LaneDown { lane_set, lane, generation, fault } => {
                self.agent.burst.on_lane_change(Instant::now());
                if let Some(name) = self.cm.running_lane_set(*lane_set) {
                    info!(lane_set = name, lane = lane.0, generation = generation.0, "fenced a lane: {fault}");
                }
            }
            other => debug!(?other),
        }
        self.cm.on_report(report, Instant::now());
        Ok(())
    }

    fn act(&mut self) {
        while let Some(action) = self.cm.next_action() {
            match action {
                Action::Tell(message) => self.socket.tell(message, Vec::new()),
                Action::Command(command) => self.worker.command(command),
                Action::Open(request) => {
                    self.agent.burst.on_lane_change(Instant::now());
                    if let Some(region) = self.regions.get(request.attempt.connection.lane_set) {
                        self.attempts.start(request, region);
                    }
                }
                Action::Connect(attempt, peer) => self.attempts.answer(attempt, peer),
                Action::Path(report) => self.agent.node.on_path(report),
                Action::Abort(attempt) => self.attempts.abort(attempt),
                Action::Publish(publication) => {
                    let write = publish(self.api.clone(), self.agent.clone(), self.watches.clone(), publication);
                    self.writes.spawn(write.in_current_span());
                }
                Action::Control { node, needed } => self.control.set_needed(node, needed),
                Action::Announce { node, announcement } => self.control.announce(&node, announcement),
                Action::Summarize { part, nodes } => self.summary.set(part.map(|part| *part), nodes),
                Action::Release(lane_set) => {
                    if self.regions.release(lane_set) {
                        self.quota.note_release();
                    }
                }
            }
        }
    }
}
