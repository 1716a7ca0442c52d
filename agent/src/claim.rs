//! A member's `TransportMember`. Creating it is the claim on the rank, since its
//! name is made of the role and rank and the API server admits one object a name.

mod index;
pub mod orphans;

use std::sync::Arc;
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::Pod;
use kube::api::{DeleteParams, ObjectMeta, PostParams, Preconditions};
use kube::{Api, Resource, ResourceExt};
use laneway_crds::{
    self as crds, CONTESTED_ANNOTATION, Config, TRANSPORT_LABEL, Transport, TransportMember, TransportMemberSpec,
    member_name, node_label,
};
use laneway_ipc::message::{Join, Phase, RankGrant, Refusal};
use tokio::sync::watch;

use crate::admit::{self, Admission};
use crate::agent::{Agent, Presence};
use crate::api::{backoff, in_time, refusal};
use crate::volume::PodRef;

/// After a restart, the members that are alive attach again well within this time.
const REATTACH: Duration = Duration::from_secs(2);
/// After each write, so that a member that keeps changing its mind cannot flood the API server.
const REST: Duration = Duration::from_millis(50);

#[derive(Debug)]
pub enum Failure {
    Refused(Refusal, String),
    /// Worth trying again. It says what is waited for.
    Passing(String),
}

impl From<kube::Error> for Failure {
    fn from(error: kube::Error) -> Self {
        match refusal(&error) {
            Some(400 | 422) => Self::Refused(Refusal::Denied, format!("the API server refused the member: {error}")),
            Some(409) => Self::Passing("another process is claiming the same rank".into()),
            Some(401 | 403) => {
                Self::Passing(format!("the API server refuses the agent; check the chart's RBAC and quotas: {error}"))
            }
            _ => Self::Passing(format!("the agent cannot reach the API server: {error}")),
        }
    }
}

/// What a member's object should say, beyond who it is.
#[derive(Clone, Debug, PartialEq)]
pub struct Standing {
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
    api: Api<TransportMember>,
    /// As it would be created.
    object: TransportMember,
}

async fn live_pod(agent: &Agent, namespace: &str, name: &str, uid: &str) -> kube::Result<Option<Pod>> {
    let pod = in_time(Api::<Pod>::namespaced(agent.client.clone(), namespace).get_opt(name)).await?;
    Ok(pod.filter(|pod| pod.uid().as_deref() == Some(uid)))
}

/// Whether a holder's rank may be taken from it.
async fn is_dead(agent: &Agent, holder: &TransportMember, transport_uid: &str) -> Result<bool, Failure> {
    let spec = &holder.spec;
    if spec.phase == crds::Phase::Gone || spec.transport_uid != transport_uid {
        return Ok(true);
    }
    if spec.node == agent.node_name {
        let passing = |what: &str| Err(Failure::Passing(format!("the last holder of the rank {what}")));
        match spec.incarnation.parse().ok().and_then(|incarnation| agent.presence(incarnation)) {
            Some(Presence::Here) => {}
            Some(Presence::Leaving) => return passing("is leaving"),
            None if agent.started.elapsed() < REATTACH => return passing("may attach again"),
            None => return Ok(true),
        }
    }
    let pod = live_pod(agent, &holder.namespace().unwrap_or_default(), &spec.pod, &spec.pod_uid).await?;
    Ok(holder.has_lost_its_pod(pod.as_ref()))
}

impl Claim {
    /// One try at a rank, or at the one that an earlier agent granted. `since` is when the first was made.
    pub async fn make(
        agent: &Arc<Agent>,
        pod: &PodRef,
        join: &Join,
        (transport_uid, config): (&str, &Config),
        since: Instant,
    ) -> Result<Self, Failure> {
        let denied = |why: String| {
            Failure::Refused(
                Refusal::Denied,
                format!("pod {} cannot join transport {}: {why}", pod.name, join.transport),
            )
        };
        let found = live_pod(agent, &pod.namespace, &pod.name, &pod.uid).await?;
        let found = found.ok_or_else(|| denied("the pod has been deleted".into()))?;
        let claim = |role: &str, rank| Self::new(agent, &found, join, transport_uid, role, rank);

        if let Some(grant) = &join.granted {
            if grant.transport_uid != transport_uid {
                return Err(denied("the Transport was deleted and made again; join anew".into()));
            }
            let claim = claim(&grant.role, grant.rank);
            return match in_time(claim.api.get_opt(&claim.name())).await? {
                Some(stored) => claim.check(&stored).map(|()| claim),
                None => Err(denied("it was away while its agent restarted, and was taken for dead; join anew".into())),
            };
        }
        let Admission { role, index } = admit::admit(config, found.labels(), join.local_rank).map_err(denied)?;
        let at =
            |index| Ok::<_, Failure>(claim(&role.name, admit::rank(role, index, join.local_rank).map_err(denied)?));
        match index {
            Some(index) => {
                let claim = at(index)?;
                claim.take(since).await.map(|()| claim)
            }
            None => index::take_lowest_free(agent, role, &at(0)?, at, since).await,
        }
    }

    fn new(agent: &Arc<Agent>, pod: &Pod, join: &Join, transport_uid: &str, role: &str, rank: u32) -> Self {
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
        Self { agent: agent.clone(), api, object: TransportMember { metadata, spec } }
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
    fn is_ours(&self, stored: &TransportMember) -> bool {
        let (ours, theirs) = (&self.object.spec, &stored.spec);
        ours.incarnation == theirs.incarnation && ours.pod_uid == theirs.pod_uid
    }

    fn check(&self, stored: &TransportMember) -> Result<(), Failure> {
        let spec = &self.object.spec;
        let refused =
            |refusal, what| Err(Failure::Refused(refusal, format!("member {}-{} {what}", spec.role, spec.rank)));
        let replaced = |pod| refused(Refusal::RankTaken, format!("has been replaced by a process of pod {pod}"));
        match (self.is_ours(stored), stored.spec.phase, stored.annotations().get(CONTESTED_ANNOTATION)) {
            (false, ..) => replaced(&stored.spec.pod),
            (true, crds::Phase::Gone, Some(claimant)) => replaced(claimant),
            (true, crds::Phase::Gone, None) => refused(Refusal::Denied, "has been marked Gone; join anew".into()),
            (true, ..) => Ok(()),
        }
    }

    async fn take(&self, since: Instant) -> Result<(), Failure> {
        match self.take_at_once().await {
            // A process that has just been killed takes a moment to be seen as dead.
            Err(Failure::Refused(Refusal::RankTaken, reason)) if since.elapsed() < Duration::from_millis(500) => {
                Err(Failure::Passing(reason))
            }
            taken => taken,
        }
    }

    async fn take_at_once(&self) -> Result<(), Failure> {
        match in_time(self.api.create(&PostParams::default(), &self.object)).await {
            Err(error) if refusal(&error) == Some(409) => {}
            other => return Ok(other.map(drop)?),
        }
        let holder = in_time(self.api.get(&self.name())).await?;
        if self.is_ours(&holder) {
            return Ok(());
        }
        if is_dead(&self.agent, &holder, &self.object.spec.transport_uid).await? {
            if holder.spec.node != self.agent.node_name && holder.spec.phase != crds::Phase::Gone {
                return Err(self.contest(holder).await?);
            }
            let mut object = self.object.clone();
            object.metadata.resource_version = holder.resource_version();
            return Ok(in_time(self.api.replace(&self.name(), &PostParams::default(), &object)).await.map(drop)?);
        }
        let TransportMemberSpec { role, rank, pod, node, .. } = &holder.spec;
        let reason = format!(
            "rank {rank} of role {role} is held by a live process of pod {pod} on node {node}; give each process \
             its own local rank (LOCAL_RANK, with processesPerPod) and each pod its own index"
        );
        Err(Failure::Refused(Refusal::RankTaken, reason))
    }

    /// Only the operator may end another node's member.
    async fn contest(&self, mut holder: TransportMember) -> kube::Result<Failure> {
        if holder.annotations_mut().insert(CONTESTED_ANNOTATION.into(), self.object.spec.pod.clone()).is_none() {
            in_time(self.api.replace(&self.name(), &PostParams::default(), &holder)).await?;
        }
        Ok(Failure::Passing(format!(
            "the operator has yet to take the rank from pod {}: does it run?",
            holder.spec.pod
        )))
    }

    /// Whether an object of this member's name says what it should.
    pub fn agrees(&self, stored: &TransportMember, standing: &Standing) -> bool {
        let spec = &stored.spec;
        self.is_ours(stored)
            && (spec.phase, &spec.wants, &spec.refused) == (phase(standing.phase), &standing.wants, &standing.refused)
    }

    /// Puts the object right whenever `standing` is marked as changed. Returns when the membership is over.
    pub async fn keep(&self, mut standing: watch::Receiver<Standing>) -> (Refusal, String) {
        loop {
            if standing.changed().await.is_err() {
                std::future::pending::<()>().await;
            }
            for failures in 0.. {
                let wanted = standing.borrow_and_update().clone();
                match self.restore(wanted).await {
                    Ok(()) => {
                        tokio::time::sleep(REST).await;
                        break;
                    }
                    Err(Failure::Refused(refusal, reason)) => return (refusal, reason),
                    Err(Failure::Passing(reason)) => {
                        // One conflict is routine.
                        if failures % 20 == 2 {
                            tracing::warn!(
                                "cannot update TransportMember {}, and will keep trying: {reason}",
                                self.name()
                            );
                        }
                        tokio::time::sleep(backoff(failures)).await;
                    }
                }
            }
        }
    }

    async fn restore(&self, standing: Standing) -> Result<(), Failure> {
        let stored = in_time(self.api.get_opt(&self.name())).await?;
        let mut object = stored.clone().unwrap_or_else(|| self.object.clone());
        self.check(&object)?;
        if stored.is_some_and(|stored| self.agrees(&stored, &standing)) {
            return Ok(());
        }
        (object.spec.phase, object.spec.wants, object.spec.refused) =
            (phase(standing.phase), standing.wants, standing.refused);
        if object.metadata.uid.is_some() {
            in_time(self.api.replace(&self.name(), &PostParams::default(), &object)).await?;
            return Ok(());
        }
        // Deleted by hand, unless it went with its pod or its Transport.
        let (namespace, spec) = (object.namespace().unwrap_or_default(), &object.spec);
        let transports = Api::<Transport>::namespaced(self.agent.client.clone(), &namespace);
        let transport = in_time(transports.get_opt(&spec.transport)).await?;
        let deleted = |what: String| Err(Failure::Refused(Refusal::Denied, format!("{what} has been deleted")));
        if transport
            .is_none_or(|it| it.uid().as_ref() != Some(&spec.transport_uid) || it.metadata.deletion_timestamp.is_some())
        {
            return deleted(format!("transport {}", spec.transport));
        }
        if live_pod(&self.agent, &namespace, &spec.pod, &spec.pod_uid).await?.is_none() {
            return deleted(format!("pod {}", spec.pod));
        }
        Ok(in_time(self.api.create(&PostParams::default(), &object)).await.map(drop)?)
    }

    /// Gives the rank up. If this fails, the sweep for orphans does it later.
    pub async fn release(&self) -> kube::Result<()> {
        match in_time(self.api.get_opt(&self.name())).await? {
            Some(stored) if self.is_ours(&stored) => delete(&self.api, &stored).await,
            _ => Ok(()),
        }
    }
}

/// Deletes exactly this version of the object.
async fn delete(api: &Api<TransportMember>, member: &TransportMember) -> kube::Result<()> {
    let preconditions = Preconditions { uid: member.uid(), resource_version: member.resource_version() };
    match in_time(api.delete(&member.name_any(), &DeleteParams::default().preconditions(preconditions))).await {
        Err(error) if !matches!(refusal(&error), Some(404 | 409)) => Err(error),
        _ => Ok(()),
    }
}
