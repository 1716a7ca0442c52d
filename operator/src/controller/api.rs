//! The controller's requests to the API server: its watches, and the carrying out of a planned write.

use std::time::Duration;

use futures::{StreamExt, stream, stream::BoxStream};
use k8s_openapi::{
    api::{coordination::v1::Lease, core::v1::Pod, events::v1 as events_v1},
    apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta},
    jiff::Timestamp,
};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{DeleteParams, ListParams, PostParams, Preconditions},
    runtime::watcher,
};
use laneway_crds::{
    AGENT_LEASE_LABEL, CONTESTED_ANNOTATION, FabricNode, LaneSet, LaneSummary, Phase, PodState, Transport,
    TransportMember,
};
use laneway_k8s::{DeserializeGuard, Watched, list_readable, status_code, with_timeout};
use tokio::time::{Instant, sleep};
use tracing::{debug, info, warn};

use super::liveness;
use crate::plan::{Deletion, Event, Guard, Kind, Write};

const NAME: &str = "laneway-operator";
/// Short and flat: rebuilds wait for the watches, and one client that asks every second is no load.
const RETRY_EVERY: Duration = Duration::from_secs(1);
/// CRDs that are installed together with the operator take a moment to be served.
const CRD_GRACE: Duration = Duration::from_secs(5);
/// The API server's limit on an event's note.
const MAX_NOTE: usize = 1024;

/// Waits for the API server however long it takes, but for a missing CRD only briefly.
pub async fn await_crds(client: &Client) -> anyhow::Result<()> {
    await_crd::<Transport>(client).await?;
    await_crd::<TransportMember>(client).await?;
    await_crd::<LaneSet>(client).await?;
    await_crd::<FabricNode>(client).await
}

async fn await_crd<K: Watched>(client: &Client) -> anyhow::Result<()> {
    let name = format!("{}.{}", K::plural(&()), K::group(&()));
    let mut missing_since = None;
    while let Err(error) = list_readable(&Api::<K>::all(client.clone()), &ListParams::default().limit(1)).await {
        if status_code(&error) != Some(404) {
            warn!("cannot list {name}: {error}");
        } else if missing_since.get_or_insert_with(Instant::now).elapsed() >= CRD_GRACE {
            anyhow::bail!(
                "the CRD {name} is not installed: install Laneway's Helm chart, or run \
                 kubectl apply -f charts/laneway/crd-files"
            );
        }
        sleep(RETRY_EVERY).await;
    }
    Ok(())
}

/// Every object of a kind, and each change to one. It never ends.
pub fn watch<K: Watched>(client: &Client) -> BoxStream<'static, watcher::Event<DeserializeGuard<K>>> {
    laneway_k8s::watch(Api::all(client.clone()), watcher::Config::default(), |_| RETRY_EVERY)
}

/// The agents' Leases, listed again and again. `None` for a list that failed.
pub fn agent_leases(client: &Client, namespace: &str) -> BoxStream<'static, Option<Vec<Lease>>> {
    let lists = stream::unfold(Api::<Lease>::namespaced(client.clone(), namespace), async |leases| {
        sleep(liveness::POLL_EVERY).await;
        let listed = with_timeout(leases.list(&ListParams::default().labels(AGENT_LEASE_LABEL))).await;
        let listed = listed.inspect_err(|error| warn!("cannot list the agents' Leases: {error}"));
        Some((listed.ok().map(|list| list.items), leases))
    });
    lists.boxed()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Written,
    /// The write was planned on a view that is out of date.
    Stale,
    Failed,
}

impl Outcome {
    pub fn name(self) -> &'static str {
        match self {
            Self::Written => "written",
            Self::Stale => "stale",
            Self::Failed => "failed",
        }
    }
}

pub async fn apply(client: Client, write: Write) -> Outcome {
    let (kind, metadata) = write.target();
    let namespace = metadata.namespace.as_deref().unwrap_or_default();
    let name = metadata.name.as_deref().unwrap_or_default();
    let lane_sets = Api::<LaneSet>::namespaced(client.clone(), namespace);
    let params = PostParams { field_manager: Some(NAME.into()), ..PostParams::default() };

    let request = async {
        match &write {
            Write::TransportStatus { transport, .. } => {
                Api::<Transport>::namespaced(client.clone(), namespace)
                    .replace_status(name, &params, transport)
                    .await?;
            }
            Write::Create(set) => {
                lane_sets.create(&params, set).await?;
            }
            Write::Rebuild(set) | Write::Update(set) => {
                lane_sets.replace(name, &params, set).await?;
            }
            Write::LaneSetStatus(set) => {
                lane_sets.replace_status(name, &params, set).await?;
            }
            Write::ResolveContest(contest) => {
                let (member, config) = &**contest;
                let pod = Api::<Pod>::namespaced(client.clone(), namespace).get_opt(&member.spec.pod).await?;
                let mut member = member.clone();
                if member.pod_state(pod.as_ref(), config, Timestamp::now()) == PodState::Ended {
                    member.spec.phase = Phase::Gone;
                } else {
                    member.annotations_mut().remove(CONTESTED_ANNOTATION);
                }
                Api::<TransportMember>::namespaced(client.clone(), namespace).replace(name, &params, &member).await?;
            }
            Write::Delete(deletion) => return delete(&client, namespace, name, deletion).await,
        }
        Ok(Outcome::Written)
    };
    let outcome = with_timeout(request).await.unwrap_or_else(|error| match status_code(&error) {
        Some(404 | 409) => Outcome::Stale,
        _ => {
            warn!("cannot write {kind:?} {namespace}/{name}: {error}");
            Outcome::Failed
        }
    });
    debug!(?kind, namespace, name, ?outcome, "wrote");

    match &write {
        Write::TransportStatus { transport, events, .. } if outcome == Outcome::Written => {
            for event in events {
                record(&client, transport, event).await;
            }
        }
        Write::Rebuild(set) if outcome == Outcome::Written => {
            let generations: Vec<_> = set.spec.lanes.iter().map(|lane| lane.generation.0).collect();
            let cause = (0..generations.len()).find_map(|index| set.last_error(index));
            info!(namespace, lane_set = name, ?generations, cause, "rebuilding");
        }
        _ => {}
    }
    outcome
}

async fn delete(client: &Client, namespace: &str, name: &str, deletion: &Deletion) -> kube::Result<Outcome> {
    let transports = Api::<Transport>::namespaced(client.clone(), namespace);
    let members = Api::<TransportMember>::namespaced(client.clone(), namespace);
    let forbidden = match &deletion.unless {
        // No object can have an empty name, and the client refuses to ask for one.
        Some(guard @ Guard::Transport { name, .. }) if !name.is_empty() => {
            transports.get_opt(name).await?.is_some_and(|transport| guard.is_transport(&transport))
        }
        Some(guard @ Guard::Member { name, .. }) if !name.is_empty() => {
            members.get_opt(name).await?.is_some_and(|member| guard.is_member(&member))
        }
        _ => false,
    };
    if forbidden {
        return Ok(Outcome::Stale);
    }
    let ObjectMeta { uid, resource_version, .. } = deletion.metadata.clone();
    let params = DeleteParams::default().preconditions(Preconditions { uid, resource_version });
    match deletion.kind {
        Kind::Member => _ = members.delete(name, &params).await?,
        Kind::Summary => _ = Api::<LaneSummary>::namespaced(client.clone(), namespace).delete(name, &params).await?,
        _ => _ = Api::<LaneSet>::namespaced(client.clone(), namespace).delete(name, &params).await?,
    }
    Ok(Outcome::Written)
}

/// An event that cannot be recorded is only logged: the condition says the same.
async fn record(client: &Client, transport: &Transport, event: &Event) {
    let namespace = transport.namespace().unwrap_or_default();
    let name = transport.name_any();
    info!(namespace, transport = name, reason = event.reason, "{}", event.note);
    let object = events_v1::Event {
        metadata: ObjectMeta { name: Some(format!("{name}.{:016x}", fastrand::u64(..))), ..ObjectMeta::default() },
        event_time: Some(MicroTime(Timestamp::now())),
        regarding: Some(transport.object_ref(&())),
        type_: Some(if event.warning { "Warning" } else { "Normal" }.into()),
        action: Some("Reconcile".into()),
        reason: Some(event.reason.into()),
        note: Some(event.note[..event.note.floor_char_boundary(MAX_NOTE)].into()),
        reporting_controller: Some("laneway.dev/operator".into()),
        reporting_instance: Some(NAME.into()),
        ..events_v1::Event::default()
    };
    if let Err(error) =
        with_timeout(Api::namespaced(client.clone(), &namespace).create(&PostParams::default(), &object)).await
    {
        warn!("cannot record an event on Transport {namespace}/{name}: {error}");
    }
}
