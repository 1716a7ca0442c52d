//! A member's `TransportMember`. Creating it is the claim on the rank, since its
//! name is made of the role and rank and the API server admits one object a name.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::jiff::Timestamp;
use kube::api::{DeleteParams, ObjectMeta, PostParams, Preconditions};
use kube::{Api, Resource, ResourceExt};
use laneway_crds::{
    self as crds, CONTESTED_ANNOTATION, Config, Group, PodState, TRANSPORT_LABEL, Transport, TransportMember,
    TransportMemberSpec, member_name, node_label,
};
use laneway_ipc::message::{Join, Phase, RankGrant, Refusal};
use laneway_k8s::{retry_delay, status_code, with_timeout};
use tokio::sync::watch;

use crate::agent::{Agent, Presence};

/// After a restart, the members that are alive attach again well within this time.
const REATTACH: Duration = Duration::from_secs(2);
/// A process that has just been killed takes up to this long to be seen as dead.
pub const SEEN_AS_DEAD: Duration = Duration::from_millis(500);
/// After each write, so that a member that keeps changing its mind cannot flood the API server.
const WRITE_INTERVAL: Duration = Duration::from_millis(50);
pub const TAKEN_FOR_DEAD: &str = "it was away while its agent restarted, and was taken for dead; join anew";

#[derive(Debug)]
pub enum ClaimError {
    Refused(Refusal, String),
    /// Worth trying again. It says what is waited for.
    Transient(String),
}

impl From<kube::Error> for ClaimError {
    fn from(error: kube::Error) -> Self {
        match status_code(&error) {
            Some(400 | 422) => Self::Refused(Refusal::Denied, format!("the API server refused the member: {error}")),
            Some(409) => Self::Transient("another process is claiming the same rank".into()),
            Some(401 | 403) => {
                Self::Transient(format!("the API server refuses the agent; check the chart's RBAC and quotas: {error}"))
            }
            _ => Self::Transient(format!("the agent cannot reach the API server: {error}")),
        }
    }
}

/// What a member's object should say, beyond who it is.
#[derive(Clone, Debug, PartialEq)]
pub struct MemberStatus {
    pub phase: Phase,
    pub wants: Vec<String>,
    pub refused: Option<String>,
}

fn phase(phase: Phase) -> crds::Phase {
    match phase {
        Phase::Joining => crds::Phase::Joining,
        Phase::Ready => crds::Phase::Ready,
        Phase::Draining => crds::Phase::Draining,
    }
}

pub struct Claim {
    agent: Arc<Agent>,
    pub api: Api<TransportMember>,
    /// As it would be created.
    pub object: TransportMember,
    /// It is from the record on disk, and its object has yet to be seen.
    is_unverified: AtomicBool,
}

pub async fn live_pod(agent: &Agent, namespace: &str, name: &str, uid: &str) -> kube::Result<Option<Pod>> {
    let pod = with_timeout(Api::<Pod>::namespaced(agent.client.clone(), namespace).get_opt(name)).await?;
    Ok(pod.filter(|pod| pod.uid().as_deref() == Some(uid)))
}

/// Whether the member that holds a rank still has a right to it. `config` is the Transport's.
pub async fn holder_state(
    agent: &Agent,
    holder: &TransportMember,
    transport_uid: &str,
    config: &Config,
) -> Result<PodState, ClaimError> {
    let spec = &holder.spec;
    if spec.phase == crds::Phase::Gone || spec.transport_uid != transport_uid {
        return Ok(PodState::Ended);
    }
    if spec.node == agent.node_name {
        let transient = |what: &str| Err(ClaimError::Transient(format!("the last holder of the rank {what}")));
        match spec.incarnation.parse().ok().and_then(|incarnation| agent.presence(incarnation)) {
            Some(Presence::Here) => {}
            Some(Presence::Leaving) => return transient("is leaving"),
            None if agent.started.elapsed() < REATTACH => return transient("may attach again"),
            None => return Ok(PodState::Ended),
        }
    }
    let pod = live_pod(agent, &holder.namespace().unwrap_or_default(), &spec.pod, &spec.pod_uid).await?;
    Ok(holder.pod_state(pod.as_ref(), config, Timestamp::now()))
}

impl Claim {
    pub fn new(agent: &Arc<Agent>, pod: &Pod, join: &Join, transport_uid: &str, role: &str, rank: u32) -> Self {
        let labels = [(TRANSPORT_LABEL.into(), join.transport.clone()), (node_label(&agent.node_name), String::new())];
        let metadata = ObjectMeta {
            name: Some(member_name(&join.transport, role, rank)),
            namespace: pod.namespace(),
            labels: Some(labels.into()),
            owner_references: pod.owner_ref(&()).map(|owner| vec![owner]),
            ..ObjectMeta::default()
        };
        let spec = TransportMemberSpec {
            transport: join.transport.clone(),
            transport_uid: transport_uid.into(),
            pod: pod.name_any(),
            pod_uid: pod.uid().unwrap_or_default(),
            node: agent.node_name.clone(),
            role: role.into(),
            rank,
            incarnation: join.incarnation.to_string(),
            phase: phase(join.phase),
            wants: Vec::new(),
            refused: None,
        };
        let api = Api::namespaced(agent.client.clone(), &pod.namespace().unwrap_or_default());
        Self { agent: agent.clone(), api, object: TransportMember { metadata, spec }, is_unverified: false.into() }
    }

    #[must_use]
    pub fn in_group(mut self, group: Option<&Group>) -> Self {
        if let Some(group) = group {
            group.add(&mut self.object.metadata);
        }
        self
    }

    pub fn recorded(agent: &Arc<Agent>, object: TransportMember) -> Self {
        let api = Api::namespaced(agent.client.clone(), &object.namespace().unwrap_or_default());
        Self { agent: agent.clone(), api, object, is_unverified: true.into() }
    }

    /// An object of this member's name has been seen.
    pub fn on_seen(&self, stored: &TransportMember) {
        self.is_unverified.fetch_and(!self.is_ours(stored), Ordering::Relaxed);
    }

    pub fn name(&self) -> String {
        self.object.name_any()
    }

    pub fn incarnation(&self) -> &str {
        &self.object.spec.incarnation
    }

    pub fn grant(&self) -> RankGrant {
        let spec = &self.object.spec;
        RankGrant { transport_uid: spec.transport_uid.clone(), role: spec.role.clone(), rank: spec.rank }
    }

    /// The pod counts too, since a member picks its own incarnation and could name another's.
    pub fn is_ours(&self, stored: &TransportMember) -> bool {
        let ours = &self.object.spec;
        let theirs = &stored.spec;
        ours.incarnation == theirs.incarnation && ours.pod_uid == theirs.pod_uid
    }

    pub fn check(&self, stored: &TransportMember) -> Result<(), ClaimError> {
        let spec = &self.object.spec;
        let refused =
            |refusal, what| Err(ClaimError::Refused(refusal, format!("member {}-{} {what}", spec.role, spec.rank)));
        let replaced = |pod| refused(Refusal::RankTaken, format!("has been replaced by a process of pod {pod}"));
        match (self.is_ours(stored), stored.spec.phase, stored.annotations().get(CONTESTED_ANNOTATION)) {
            (false, ..) => replaced(&stored.spec.pod),
            (true, crds::Phase::Gone, Some(claimant)) => replaced(claimant),
            (true, crds::Phase::Gone, None) => refused(Refusal::Denied, "has been marked Gone; join anew".into()),
            (true, ..) => Ok(()),
        }
    }

    pub async fn take(&self, config: &Config, since: Instant) -> Result<(), ClaimError> {
        match self.take_at_once(config).await {
            Err(ClaimError::Refused(Refusal::RankTaken, reason)) if since.elapsed() < SEEN_AS_DEAD => {
                Err(ClaimError::Transient(reason))
            }
            taken => taken,
        }
    }

    pub async fn take_at_once(&self, config: &Config) -> Result<(), ClaimError> {
        match with_timeout(self.api.create(&PostParams::default(), &self.object)).await {
            Err(error) if status_code(&error) == Some(409) => {}
            Err(error) => return Err(error.into()),
            Ok(_) => return Ok(()),
        }
        let holder = with_timeout(self.api.get(&self.name())).await?;
        if self.is_ours(&holder) {
            return Ok(());
        }
        let state = holder_state(&self.agent, &holder, &self.object.spec.transport_uid, config).await?;
        if state == PodState::Draining {
            return Err(ClaimError::Transient(format!(
                "pod {} is terminating, and keeps the rank until it has left (keepRankWhileTerminating)",
                holder.spec.pod
            )));
        }
        if state == PodState::Ended {
            if holder.spec.node != self.agent.node_name && holder.spec.phase != crds::Phase::Gone {
                return Err(self.contest(holder).await?);
            }
            let mut object = self.object.clone();
            object.metadata.resource_version = holder.resource_version();
            with_timeout(self.api.replace(&self.name(), &PostParams::default(), &object)).await?;
            return Ok(());
        }
        let TransportMemberSpec { role, rank, pod, node, .. } = &holder.spec;
        let reason = format!(
            "rank {rank} of role {role} is held by a live process of pod {pod} on node {node}; give each process \
             its own local rank (LOCAL_RANK, with processesPerPod) and each pod its own index"
        );
        Err(ClaimError::Refused(Refusal::RankTaken, reason))
    }

    /// Only the operator may end another node's member.
    async fn contest(&self, mut holder: TransportMember) -> kube::Result<ClaimError> {
        if holder.annotations_mut().insert(CONTESTED_ANNOTATION.into(), self.object.spec.pod.clone()).is_none() {
            with_timeout(self.api.replace(&self.name(), &PostParams::default(), &holder)).await?;
        }
        Ok(ClaimError::Transient(format!(
            "the operator has yet to take the rank from pod {}: does it run?",
            holder.spec.pod
        )))
    }

    /// Whether an object of this member's name says what it should.
    pub fn agrees(&self, stored: &TransportMember, status: &MemberStatus) -> bool {
        let spec = &stored.spec;
        self.is_ours(stored)
            && (spec.phase, &spec.wants, &spec.refused) == (phase(status.phase), &status.wants, &status.refused)
    }

    /// Puts the object right whenever `status` is marked as changed. Returns when the membership is over.
    pub async fn keep(&self, mut status: watch::Receiver<MemberStatus>) -> (Refusal, String) {
        loop {
            if status.changed().await.is_err() {
                std::future::pending::<()>().await;
            }
            for failures in 0.. {
                let wanted = status.borrow_and_update().clone();
                match self.restore(wanted).await {
                    Ok(()) => {
                        tokio::time::sleep(WRITE_INTERVAL).await;
                        break;
                    }
                    Err(ClaimError::Refused(refusal, reason)) => return (refusal, reason),
                    Err(ClaimError::Transient(reason)) => {
                        // One conflict is routine.
                        if failures % 20 == 2 {
                            tracing::warn!(
                                "cannot update TransportMember {}, and will keep trying: {reason}",
                                self.name()
                            );
                        }
                        tokio::time::sleep(retry_delay(failures)).await;
                    }
                }
            }
        }
    }

    async fn restore(&self, status: MemberStatus) -> Result<(), ClaimError> {
        let stored = with_timeout(self.api.get_opt(&self.name())).await?;
        stored.iter().for_each(|stored| self.on_seen(stored));
        // Its peers may have been told that it is gone, which is final.
        if stored.is_none() && self.is_unverified.load(Ordering::Relaxed) {
            return Err(ClaimError::Refused(Refusal::Denied, format!("member {}: {TAKEN_FOR_DEAD}", self.name())));
        }
        let mut object = stored.clone().unwrap_or_else(|| self.object.clone());
        self.check(&object)?;
        if stored.is_some_and(|stored| self.agrees(&stored, &status)) {
            return Ok(());
        }
        object.spec.phase = phase(status.phase);
        object.spec.wants = status.wants;
        object.spec.refused = status.refused;
        if object.metadata.uid.is_some() {
            with_timeout(self.api.replace(&self.name(), &PostParams::default(), &object)).await?;
            return Ok(());
        }
        // Deleted by hand, unless it went with its pod or its Transport.
        let namespace = object.namespace().unwrap_or_default();
        let spec = &object.spec;
        let transports = Api::<Transport>::namespaced(self.agent.client.clone(), &namespace);
        let transport = with_timeout(transports.get_opt(&spec.transport)).await?;
        let deleted = |what: String| Err(ClaimError::Refused(Refusal::Denied, format!("{what} has been deleted")));
        if transport
            .is_none_or(|it| it.uid().as_ref() != Some(&spec.transport_uid) || it.metadata.deletion_timestamp.is_some())
        {
            return deleted(format!("transport {}", spec.transport));
        }
        if live_pod(&self.agent, &namespace, &spec.pod, &spec.pod_uid).await?.is_none() {
            return deleted(format!("pod {}", spec.pod));
        }
        with_timeout(self.api.create(&PostParams::default(), &object)).await?;
        Ok(())
    }

    /// Gives the rank up. If this fails, the sweep for orphans does it later.
    pub async fn release(&self) -> kube::Result<()> {
        match with_timeout(self.api.get_opt(&self.name())).await? {
            Some(stored) if self.is_ours(&stored) => delete(&self.api, &stored).await,
            _ => Ok(()),
        }
    }
}

/// Deletes exactly this version of the object.
pub async fn delete(api: &Api<TransportMember>, member: &TransportMember) -> kube::Result<()> {
    let preconditions = Preconditions { uid: member.uid(), resource_version: member.resource_version() };
    match with_timeout(api.delete(&member.name_any(), &DeleteParams::default().preconditions(preconditions))).await {
        Err(error) if !matches!(status_code(&error), Some(404 | 409)) => Err(error),
        _ => Ok(()),
    }
}
