//! One member, from its connection to its end: carries out what [`Lanes`] decides.
//!
//! A session ends in one of three ways. If the member has left or is refused, its
//! peers are told and its rank is given up. If the agent itself cannot go on, the
//! socket is only closed, and the library attaches again as it would after a restart.

mod allowance;
mod attempts;
mod join;
mod line;

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use kube::api::{Patch, PatchParams};
use kube::{Api, ResourceExt};
use laneway_crds::{LaneSet, Policy, Transport, TransportMember};
use laneway_dataplane::worker::MemberHandle;
use laneway_engine::{Command, Report};
use laneway_ipc::bulk::RegistrationError;
use laneway_ipc::descriptor::LaneSetId;
use laneway_ipc::message::{Identity, Refusal, ToAgent, ToMember};
use laneway_ipc::ring::Doorbell;
use laneway_ipc::{Block, BlockId, BlockKind, Geometry, Region};
use rustix::io::Errno;
use rustix::process::{PidfdFlags, getpid, pidfd_open};
use serde_json::json;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::sync::{Semaphore, watch};
use tokio::task::JoinSet;
use tracing::{Instrument, debug, info, warn};

use self::allowance::Allowance;
use self::attempts::Attempts;
use self::join::Joined;
use self::line::Line;
use crate::agent::Agent;
use crate::api::in_time;
use crate::claim::{Claim, Standing};
use crate::feed::Change;
use crate::lanes::{Action, Lanes, Publication};
use crate::offload::Offload;
use crate::volume::{Connection, PodRef};

/// How long a leaving member's last replies get to reach its peers.
const PARTING: Duration = Duration::from_secs(5);

#[derive(Debug)]
enum Ending {
    Left,
    Refused(Refusal, String),
    Dropped(String),
}

impl From<io::Error> for Ending {
    fn from(error: io::Error) -> Self {
        use io::ErrorKind::*;
        match error.kind() {
            UnexpectedEof | BrokenPipe | ConnectionReset => Self::Left,
            InvalidData => Self::Refused(Refusal::Unsupported, format!("the agent cut this member off: {error}")),
            _ => Self::Dropped(error.to_string()),
        }
    }
}

pub async fn serve(agent: Arc<Agent>, Connection { pod, socket, place }: Connection) {
    let span = tracing::info_span!("member", namespace = pod.namespace, pod = pod.name);
    let session = async {
        let Ok(mut line) = Line::new(socket, place) else { return };
        match join::join(&agent, &pod, &mut line).await {
            Ok(joined) => attend(&agent, &pod, line, joined).await,
            Err(ending) => say_goodbye(&mut line, &ending).await,
        }
    };
    session.instrument(span).await;
}

async fn say_goodbye(line: &mut Line, ending: &Ending) {
    match ending {
        Ending::Left => info!("left"),
        Ending::Dropped(reason) => warn!("closed the connection: {reason}"),
        Ending::Refused(refusal, reason) => {
            info!("refused: {reason}");
            line.refuse(*refusal, reason.clone()).await;
        }
    }
}

async fn attend(agent: &Arc<Agent>, pod: &PodRef, line: Line, joined: Joined) {
    let Joined {
        join,
        near,
        rings,
        registration,
        claim,
        active,
        limit,
        feeds,
        transport,
        share: _share,
        mapping: _mapping,
    } = joined;
    let grant = claim.grant();
    let me = Identity { role: grant.role.clone(), rank: grant.rank, incarnation: join.incarnation };
    info!(transport = join.transport, incarnation = %me.incarnation, again = join.granted.is_some(), "joined as {me}");

    let Ok((doorbell, their_doorbell)) = Doorbell::pair() else { return warn!("out of file descriptors") };
    let Some((worker, reports)) = agent.worker_near(&near).and_then(|worker| worker.attach(rings, doorbell)) else {
        return warn!("no worker has room");
    };
    let _listing = agent.metrics.list(&pod.namespace, &join.transport, &grant, worker.stats_handle());
    let mut session = Session {
        allowance: Allowance::new(agent.clone(), pod.namespace.clone(), me.to_string(), limit),
        lanes: Lanes::new(me, grant.transport_uid.clone(), active, fastrand::u64(..)).near(near),
        line,
        worker,
        reports,
        regions: BTreeMap::new(),
        attempts: Attempts::new(agent.opener(), agent.node.clone()),
        api: Api::namespaced(agent.client.clone(), &pod.namespace),
        publishing: agent.publishing.clone(),
        writes: JoinSet::new(),
        standing: watch::Sender::new(Standing { phase: join.phase, wants: Vec::new(), refused: None }),
    };
    let fds = [their_doorbell].into_iter().chain(pidfd_open(getpid(), PidfdFlags::empty()).ok()).collect();
    session.line.tell(ToMember::Joined { agent: agent.id, grant, config: session.lanes.member_config() }, fds);

    let standing = session.standing.subscribe();
    let ending = tokio::select! {
        Err(ending) = session.run(agent, &claim, transport, feeds.members.subscribe()) => ending,
        (refusal, reason) = claim.keep(standing) => Ending::Refused(refusal, reason),
    };
    if let Ending::Dropped(_) = ending {
        // The member takes its next admission as proof that this session touches its memory no more.
        session.worker.detach().await;
        return say_goodbye(&mut session.line, &ending).await;
    }
    registration.mark_leaving();
    session.worker.command(Command::Leave);
    say_goodbye(&mut session.line, &ending).await;
    let parted = async { while session.reports.recv().await.is_some_and(|report| report != Report::Parted) {} };
    let _ = tokio::time::timeout(PARTING, parted).await;
    drop(session);
    if let Err(error) = claim.release().await {
        warn!(%error, "cannot delete the TransportMember now; it will be swept up");
    }
}

struct Session {
    lanes: Lanes<laneway_dataplane::Connection>,
    allowance: Allowance,
    line: Line,
    worker: MemberHandle,
    reports: UnboundedReceiver<Report>,
    regions: BTreeMap<LaneSetId, Offload<Arc<Region>>>,
    attempts: Attempts,
    api: Api<LaneSet>,
    publishing: Arc<Semaphore>,
    writes: JoinSet<(LaneSetId, Option<String>)>,
    standing: watch::Sender<Standing>,
}

impl Session {
    async fn run(
        &mut self,
        agent: &Agent,
        claim: &Claim,
        mut transport: UnboundedReceiver<Change<Transport>>,
        mut members: UnboundedReceiver<Change<TransportMember>>,
    ) -> Result<std::convert::Infallible, Ending> {
        // Until then a port that the administrator has disabled looks usable.
        agent.node.spec_known().await;
        let incarnation = claim.incarnation().to_owned();
        let is_ours =
            move |set: &LaneSet| set.spec.a.incarnation == incarnation || set.spec.b.incarnation == incarnation;
        let (mut sets, mut inventory) = (agent.lane_sets.subscribe_to(is_ours), agent.node.inventory());
        self.lanes.on_inventory(inventory.borrow_and_update().clone(), Instant::now());
        let mut shortages = agent.pins.shortages.subscribe();
        let (name, transport_uid, mut seen_self) = (claim.name(), claim.grant().transport_uid, false);
        loop {
            self.act();
            let refused = self.allowance.refusal();
            self.standing.send_if_modified(|standing| {
                let differs = standing.refused.as_ref() != refused;
                standing.refused = refused.cloned();
                differs
            });
            let deadline = self.lanes.deadline().into_iter().chain(self.allowance.deadline()).min();
            tokio::select! {
                message = self.line.receive() => self.on_message(message?).await?,
                Some(report) = self.reports.recv() => self.on_report(report)?,
                Some((attempt, progress)) = self.attempts.next() => self.lanes.on_progress(attempt, progress, Instant::now()),
                Some(Ok((lane_set, version))) = self.writes.join_next() => {
                    self.lanes.on_published(lane_set, version.as_deref(), Instant::now());
                }
                Some(change) = sets.recv() => match change {
                    Change::Applied(set) => self.lanes.on_lane_set(set, true, Instant::now()),
                    Change::Deleted(set) => self.lanes.on_lane_set(set, false, Instant::now()),
                    Change::Synced => {}
                },
                Some(change) = members.recv() => {
                    // The watch may be behind, so it only prompts the claim to look for itself.
                    let doubt = match &change {
                        Change::Applied(member) if member.name_any() == name => {
                            seen_self = true;
                            !claim.agrees(member, &self.standing.borrow())
                        }
                        Change::Applied(_) => false,
                        Change::Deleted(member) => member.name_any() == name,
                        Change::Synced => !seen_self,
                    };
                    self.standing.send_if_modified(|_| doubt);
                    self.on_member(change);
                }
                Ok(namespace) = shortages.recv() => if namespace == self.allowance.namespace {
                    self.line.tell(ToMember::DropIdleBlocks, Vec::new());
                },
                Some(change) = transport.recv() => self.on_transport(change, &transport_uid)?,
                Ok(()) = inventory.changed() => self.lanes.on_inventory(inventory.borrow_and_update().clone(), Instant::now()),
                () = tokio::time::sleep_until(deadline.unwrap_or_else(Instant::now).into()), if deadline.is_some() => {
                    self.lanes.tick(Instant::now());
                    self.update_wants();
                }
            }
        }
    }

    fn on_transport(&mut self, change: Change<Transport>, uid: &str) -> Result<(), Ending> {
        match change {
            Change::Applied(transport) if transport.uid().as_deref() == Some(uid) => {
                self.allowance.limit = transport.limit(Policy::pinned_memory);
                transport
                    .active_config()
                    .into_iter()
                    .for_each(|active| self.lanes.on_transport(active, Instant::now()));
                self.update_wants();
            }
            Change::Applied(transport) | Change::Deleted(transport) => {
                let reason = format!("transport {} has been deleted", transport.name_any());
                return Err(Ending::Refused(Refusal::Denied, reason));
            }
            Change::Synced => {}
        }
        Ok(())
    }

    fn on_member(&mut self, change: Change<TransportMember>) {
        match change {
            Change::Applied(member) => self.lanes.on_member(&member, true, Instant::now()),
            Change::Deleted(member) => self.lanes.on_member(&member, false, Instant::now()),
            Change::Synced => self.lanes.on_members_synced(Instant::now()),
        }
        self.update_wants();
    }

    fn update_wants(&mut self) {
        if let Some(wants) = self.lanes.changed_wants() {
            self.standing.send_if_modified(|standing| std::mem::replace(&mut standing.wants, wants) != standing.wants);
        }
    }

    async fn on_message(&mut self, (message, fds): (ToAgent, Vec<OwnedFd>)) -> Result<(), Ending> {
        let broke =
            |what: &str| Ending::Refused(Refusal::Unsupported, format!("the agent cut this member off: {what}"));
        match message {
            ToAgent::Join(_) => return Err(broke("it joined twice")),
            ToAgent::Region { lane_set } => {
                let (geometry, fd) = self
                    .lanes
                    .awaited_geometry(lane_set)
                    .zip(fds.first())
                    .ok_or_else(|| broke("it sent a stray region"))?;
                let adopted = self.adopt_region(fd, geometry).await;
                self.lanes.on_region(
                    lane_set,
                    adopted.map(|region| drop(self.regions.insert(lane_set, region))),
                    Instant::now(),
                );
            }
            ToAgent::NoRegion { lane_set, reason } => self.lanes.on_region(lane_set, Err(reason), Instant::now()),
            ToAgent::AddBlock { id, len, kind } => {
                let fd = fds.into_iter().next().ok_or_else(|| broke("it sent a block without its memory"))?;
                let block = self.adopt_block(id, len, kind, fd).await.map_err(|error| {
                    debug!(%error, len, "cannot take a block of memory");
                    RegistrationError::Errno(error.raw_os_error().unwrap_or(Errno::INVAL.raw_os_error()))
                });
                self.worker.command(Command::AddBlock { id, block });
            }
            ToAgent::RefusedBlock { id } => {
                self.worker.command(Command::AddBlock {
                    id,
                    block: Err(RegistrationError::Errno(Errno::DQUOT.raw_os_error())),
                });
            }
            ToAgent::DropBlock { id } => {
                self.allowance.note_return();
                self.worker.command(Command::DropBlock { id });
            }
            ToAgent::Phase(phase) => {
                self.standing.send_if_modified(|standing| {
                    phase > standing.phase && std::mem::replace(&mut standing.phase, phase) != phase
                });
            }
            ToAgent::Want { peer, wanted } => {
                self.lanes.on_want(peer, wanted);
                self.update_wants();
            }
        }
        Ok(())
    }

    async fn adopt_region(&mut self, fd: &OwnedFd, geometry: Geometry) -> Result<Offload<Arc<Region>>, String> {
        let region =
            Region::adopt(fd.as_fd(), geometry).map_err(|error| format!("its slots cannot be mapped: {error}"))?;
        let region = Offload::new(Arc::new(region));
        self.allowance.admit(Arc::<Region>::clone(&region), geometry.region_size() as u64).await.map(|()| region)
    }

    async fn adopt_block(&mut self, id: BlockId, len: u64, kind: BlockKind, fd: OwnedFd) -> io::Result<Arc<Block>> {
        let block = Offload::new(Arc::new(Block::adopt_populated(id, len, kind, fd)?));
        if self.allowance.admit(Arc::<Block>::clone(&block), len).await.is_err() {
            self.line.tell(ToMember::BlockRefused { id }, Vec::new());
            return Err(Errno::DQUOT.into());
        }
        Ok(block.into_inner())
    }

    fn on_report(&mut self, report: Report) -> Result<(), Ending> {
        match &report {
            Report::Expelled { reason } => {
                return Err(Ending::Refused(Refusal::Unsupported, format!("the agent cut this member off: {reason}")));
            }
            Report::LaneDown { lane_set, lane, generation, fault } => {
                if let Some(name) = self.lanes.running_lane_set(*lane_set) {
                    info!(lane_set = name, lane = lane.0, generation = generation.0, "fenced a lane: {fault}");
                }
            }
            other => debug!(?other),
        }
        self.lanes.on_report(report, Instant::now());
        Ok(())
    }

    fn act(&mut self) {
        while let Some(action) = self.lanes.next_action() {
            match action {
                Action::Tell(message) => self.line.tell(message, Vec::new()),
                Action::Command(command) => self.worker.command(command),
                Action::Open(opening) => {
                    if let Some(region) = self.regions.get(&opening.attempt.connection.lane_set) {
                        self.attempts.start(opening, Arc::clone(region));
                    }
                }
                Action::Connect(attempt, peer) => self.attempts.answer(attempt, peer),
                Action::Abort(attempt) => self.attempts.abort(attempt),
                Action::Publish(publication) => {
                    self.writes
                        .spawn(publish(self.api.clone(), self.publishing.clone(), publication).in_current_span());
                }
                Action::Release(lane_set) => {
                    if self.regions.remove(&lane_set).is_some() {
                        self.allowance.note_return();
                    }
                }
            }
        }
    }
}

/// Writes one half and nothing else. It needs no resourceVersion, since a half names
/// the epoch and generations that it is about; so the two ends never conflict.
async fn publish(
    api: Api<LaneSet>,
    turns: Arc<Semaphore>,
    Publication { lane_set, name, uid, side, half }: Publication,
) -> (LaneSetId, Option<String>) {
    let patch = json!([
        {"op": "test", "path": "/metadata/uid", "value": uid},
        {"op": "add", "path": format!("/status/{}", side.field()), "value": half},
    ]);
    let written = async {
        let patch = Patch::<()>::Json(serde_json::from_value(patch).map_err(kube::Error::SerdeError)?);
        // The wait for a turn does not count against the request's time.
        let _turn = turns.acquire().await;
        in_time(api.patch_status(&name, &PatchParams::default(), &patch)).await
    };
    let written = written.await.inspect_err(|error| match crate::api::refusal(error) {
        Some(401 | 403) => warn!(lane_set = name, %error, "cannot publish"),
        _ => debug!(lane_set = name, %error, "cannot publish"),
    });
    (lane_set, written.ok().map(|set| set.resource_version().unwrap_or_default()))
}
