//! From a new connection to a member with a rank.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kube::ResourceExt;
use laneway_crds::{Config, Epoch, Policy, Transport, TransportExt};
use laneway_ipc::message::{Join, Refusal, ToAgent, ToMember, VERSIONS};
use laneway_ipc::ring::Rings;
use laneway_k8s::retry_delay;
use tokio::sync::mpsc::UnboundedReceiver;

use super::claim::{Claim, ClaimError};
use super::ending::Ending;
use super::incarnation::{self, IncarnationCheck};
use super::rank::claim_rank;
use super::record::MemberRecord;
use super::socket::{MemberSocket, NO_DESCRIPTORS};
use crate::agent::{Agent, PresenceGuard, TransportWatches};
use crate::cm::RecordedPeer;
use crate::connect::Offload;
use crate::limits::{Cost, Memory, PodPermit};
use crate::node::Location;
use crate::volume::PodRef;
use crate::watch::Change;

/// A library sends its join at once.
const JOIN_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Joined {
    pub join: Join,
    pub near: Location,
    pub rings: Rings,
    /// Counts the rings among the namespace's mappings.
    pub mapping: Arc<Memory>,
    pub presence: PresenceGuard,
    pub pod_permit: PodPermit,
    pub watches: Arc<TransportWatches>,
    /// What has changed since `admission`.
    pub changes: UnboundedReceiver<Change<Transport>>,
    pub admission: Admission,
    /// `None` for a member that attaches again.
    pub incarnation_check: Option<IncarnationCheck>,
}

pub struct Admission {
    pub claim: Claim,
    pub transport: Arc<Transport>,
    pub active: (Epoch, Config),
    /// `Some` if all this is from the record on disk.
    pub recorded_peers: Option<Vec<RecordedPeer>>,
}

fn is_transport_name(name: &str) -> bool {
    let is_allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-' || c == '.';
    (1..=63).contains(&name.len()) && name.chars().all(is_allowed) && name.trim_matches(['-', '.']) == name
}

fn denied(reason: String) -> Ending {
    Ending::Refused(Refusal::Denied, reason)
}

/// `refusal` says why the namespace may have no further member.
pub async fn join(
    agent: &Arc<Agent>,
    pod: &PodRef,
    socket: &mut MemberSocket,
    refusal: Option<String>,
) -> Result<Joined, Ending> {
    let first = tokio::time::timeout(JOIN_TIMEOUT, async {
        socket.handshake(VERSIONS).await?;
        socket.receive().await
    });
    let (message, fds) = first.await.map_err(|_| Ending::Dropped("it sent no join".into()))??;
    let mut fds = Offload::new(fds.ok_or_else(|| Ending::Dropped(NO_DESCRIPTORS.into()))?);
    let ToAgent::Join(join) = message else { return Err(denied("the first message must be a join".into())) };
    if let Some(why) = refusal {
        let reason = format!("pod {} can have no further member: {why}", pod.name);
        // One that was a member tries again.
        return Err(if join.granted.is_some() {
            Ending::Dropped(reason)
        } else {
            Ending::Refused(Refusal::LimitExceeded, reason)
        });
    }
    // The name goes into selectors, so nothing else may pass.
    if !is_transport_name(&join.transport) {
        return Err(denied(format!("{:?} cannot name a transport: use a-z, 0-9, '-' and '.'", join.transport)));
    }
    let pod_permit = agent.pod_quotas.join(&pod.uid, &join.transport).map_err(|limit| {
        Ending::Refused(
            Refusal::LimitExceeded,
            format!("pod {} cannot join transport {}: {limit}", pod.name, join.transport),
        )
    })?;
    let near = match join.near {
        Some(near) => agent.node.locate(near).await,
        None => Ok(Location::default()),
    };
    // A member that only attaches again outlives the loss of its device.
    let near = near.or_else(|reason| match join.granted {
        Some(_) => Ok(Location::default()),
        None => Err(denied(format!("pod {} cannot join near what it named: {reason}", pod.name))),
    })?;
    let rings = fds.first().ok_or_else(|| denied("the join came without rings".into()))?;
    let mapping: Arc<Memory> = Arc::new(());
    agent
        .memory_quota
        .admit(&pod.namespace, None, &mapping, Cost::one_mapping(0))
        .map_err(|why| Ending::Refused(Refusal::LimitExceeded, why))?;
    let rings = Rings::adopt(rings.as_fd()).map_err(|error| denied(format!("cannot use the rings: {error}")))?;
    socket.watch_process(fds.split_off(1).pop());
    drop(fds);
    let record = MemberRecord::load(&agent.records, pod, &join);
    if record.is_none() && MemberRecord::is_of_another_pod(&agent.records, pod, &join) {
        return Err(incarnation::in_use("a member of another pod"));
    }
    let presence = agent.mark_present(join.incarnation);
    let presence = presence.ok_or_else(|| Ending::Dropped("its incarnation has a session already".into()))?;

    let watches = agent.watches(&pod.namespace, &join.transport);
    let mut changes = watches.transport.subscribe();
    let mut incarnation_check = join.granted.is_none().then(|| IncarnationCheck::new(&watches, pod, &join));
    let admission = match record.and_then(|record| admit_from_record(agent, record)) {
        Some(admission) => admission,
        None => admit(agent, pod, &join, socket, &watches, &mut changes, incarnation_check.as_mut()).await?,
    };
    Ok(Joined { join, mapping, near, rings, presence, pod_permit, watches, changes, admission, incarnation_check })
}

/// A member that attaches again is served at once. Its session checks the record against the watches.
fn admit_from_record(agent: &Arc<Agent>, mut record: MemberRecord) -> Option<Admission> {
    Some(Admission {
        active: record.transport.active_config()?,
        recorded_peers: Some(record.take_peers()),
        claim: Claim::recorded(agent, record.member),
        transport: Arc::new(record.transport),
    })
}

async fn admit(
    agent: &Arc<Agent>,
    pod: &PodRef,
    join: &Join,
    socket: &mut MemberSocket,
    watches: &TransportWatches,
    changes: &mut UnboundedReceiver<Change<Transport>>,
    mut incarnation_check: Option<&mut IncarnationCheck>,
) -> Result<Admission, Ending> {
    let mut seen = SeenTransport::default();
    let mut last_told = String::new();
    let mut since = None;
    let mut failures = 0;
    loop {
        let mut turn = None;
        if join.granted.is_none() {
            tokio::select! {
                biased;
                ending = interruption(socket) => return Err(ending),
                permit = watches.claiming.acquire() => turn = permit.ok(),
            }
        }
        for change in std::iter::from_fn(|| changes.try_recv().ok()) {
            seen.follow(change);
        }
        let active =
            seen.latest.clone().and_then(|transport| Some((transport.uid()?, transport.active_config()?, transport)));
        let (reason, pause) = match active {
            Some((_, (_, config), transport)) if config.group_by != transport.spec.group_by => (
                format!(
                    "the operator has not adopted the groupBy of transport {}: is it too old for that?",
                    join.transport
                ),
                None,
            ),
            Some((uid, active, transport)) => {
                if let Some(check) = incarnation_check.take() {
                    tokio::select! {
                        ending = interruption(socket) => return Err(ending),
                        verdict = check.before_claim() => verdict?,
                    }
                }
                let since = *since.get_or_insert_with(Instant::now);
                // It is not cancelled if the member goes meanwhile: then the rank would stay claimed.
                match claim_rank(agent, pod, join, (&uid, &active.1), transport.limit(Policy::lane_sets), since).await {
                    Ok(claim) => return Ok(Admission { claim, transport, active, recorded_peers: None }),
                    Err(ClaimError::Refused(refusal, reason)) => return Err(Ending::Refused(refusal, reason)),
                    Err(ClaimError::Transient(reason)) => (reason, Some(retry_delay(failures / 4))),
                }
            }
            None if seen.is_absent() && join.granted.is_some() => {
                return Err(denied(format!("transport {} has been deleted", join.transport)));
            }
            None => (seen.why_waiting(pod, &join.transport), None),
        };
        drop(turn);
        failures += u32::from(pause.is_some());
        if reason != last_told {
            socket.tell(ToMember::Waiting(reason.clone()), Vec::new());
            last_told = reason;
        }
        tokio::select! {
            // The member must be told before the next try, which may take long.
            biased;
            ending = interruption(socket) => return Err(ending),
            Some(change) = changes.recv() => seen.follow(change),
            () = tokio::time::sleep(pause.unwrap_or_default()), if pause.is_some() => {}
        }
    }
}

/// Waits until a member that is joining goes, or speaks out of turn.
async fn interruption(socket: &mut MemberSocket) -> Ending {
    match socket.receive().await {
        Ok((_, fds)) => {
            drop(Offload::new(fds));
            denied("a message came before the join was answered".into())
        }
        Err(error) => error.into(),
    }
}

/// What the watch has shown of the Transport.
#[derive(Default)]
struct SeenTransport {
    latest: Option<Arc<Transport>>,
    why_unreadable: Option<String>,
    synced: bool,
}

impl SeenTransport {
    fn follow(&mut self, change: Change<Transport>) {
        match change {
            Change::Applied(object) => *self = Self { latest: Some(object), why_unreadable: None, ..*self },
            Change::Deleted(_) => *self = Self { synced: self.synced, ..Self::default() },
            Change::Unreadable(why) => self.why_unreadable = Some(why),
            Change::Synced => self.synced = true,
        }
    }

    fn is_absent(&self) -> bool {
        self.synced && self.latest.is_none() && self.why_unreadable.is_none()
    }

    fn why_waiting(&self, pod: &PodRef, name: &str) -> String {
        match (&self.why_unreadable, &self.latest) {
            (Some(why), _) => format!("the agent {}", &why[..why.floor_char_boundary(1024)]),
            (None, Some(_)) => format!(
                "transport {name} has no epoch yet: is it valid, and does the operator run? See `laneway status {name}`"
            ),
            (None, None) if self.synced => {
                format!("there is no Transport {name} in namespace {}: apply one, or check the name", pod.namespace)
            }
            (None, None) => "the agent cannot reach the API server: see its log".into(),
        }
    }
}
