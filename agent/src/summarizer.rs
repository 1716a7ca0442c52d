//! Keeps one Transport's `LaneSummary` for this node equal to the sum of its members' parts.
//!
//! Nothing is watched or written until a member has a part. The operator deletes the object.

use std::collections::BTreeMap;
use std::sync::Arc;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::{ObjectMeta, PostParams};
use kube::runtime::watcher;
use kube::{Api, Client, Resource};
use laneway_crds::{LaneSummary, LaneSummarySpec, TRANSPORT_LABEL, Transport, node_label};
use laneway_ipc::message::Incarnation;
use laneway_k8s::{status_code, with_timeout};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tracing::{debug, warn};

use crate::cm::summary;
use crate::watch::{Change, SharedWatch};

/// Each with the number of nodes that the member has peers on.
type Parts = BTreeMap<Incarnation, (LaneSummarySpec, u32)>;

pub struct Summarizer {
    parts: watch::Sender<Parts>,
    _task: JoinSet<()>,
}

/// One member's part, which counts until this is dropped.
pub struct SummaryPart {
    parts: watch::Sender<Parts>,
    member: Incarnation,
}

impl Summarizer {
    pub fn start(client: &Client, namespace: &str, name: String) -> Self {
        let (parts, receiver) = watch::channel(Parts::new());
        let mut task = JoinSet::new();
        task.spawn(keep(client.clone(), namespace.to_owned(), name, receiver));
        Self { parts, _task: task }
    }

    pub fn part(&self, member: Incarnation) -> SummaryPart {
        SummaryPart { parts: self.parts.clone(), member }
    }
}

impl SummaryPart {
    pub fn set(&self, part: Option<LaneSummarySpec>, nodes: u32) {
        self.parts.send_if_modified(|parts| match part {
            Some(part) => {
                parts.insert(self.member, (part, nodes));
                true
            }
            None => parts.remove(&self.member).is_some(),
        });
    }
}

impl Drop for SummaryPart {
    fn drop(&mut self) {
        self.set(None, 0);
    }
}

async fn keep(client: Client, namespace: String, name: String, mut parts: watch::Receiver<Parts>) {
    if parts.wait_for(|parts| !parts.is_empty()).await.is_err() {
        return;
    }
    let api = Api::namespaced(client.clone(), &namespace);
    let only_ours = watcher::Config::default().fields(&format!("metadata.name={name}"));
    let watch = SharedWatch::<LaneSummary>::start(Api::namespaced(client, &namespace), only_ours);
    let mut changes = watch.subscribe();
    let mut stored = None;
    loop {
        tokio::select! {
            Some(change) = changes.recv() => match change {
                Change::Applied(object) => stored = Some(object),
                Change::Deleted(_) => stored = None,
                Change::Unreadable(_) | Change::Synced => {}
            },
            Ok(()) = parts.changed() => {}
        }
        if !changes.is_empty() || !watch.is_synced() {
            continue;
        }
        let nodes = parts.borrow().values().map(|(_, nodes)| *nodes).max().unwrap_or(0);
        let wanted = summary::sum(parts.borrow_and_update().values().map(|(part, _)| part));
        let Some(spec) = wanted.filter(|spec| stored.as_ref().is_none_or(|stored| stored.spec != *spec)) else {
            continue;
        };
        if let Err(error) = write(&api, &name, spec, stored.as_ref()).await {
            match status_code(&error) {
                Some(401 | 403 | 422) => warn!(%error, "cannot write LaneSummary {name}"),
                _ => debug!(%error, "cannot write LaneSummary {name}"),
            }
            parts.mark_changed();
        }
        tokio::time::sleep(summary::write_interval(nodes)).await;
    }
}

async fn write(
    api: &Api<LaneSummary>,
    name: &str,
    spec: LaneSummarySpec,
    stored: Option<&Arc<LaneSummary>>,
) -> kube::Result<LaneSummary> {
    let owner = OwnerReference {
        api_version: Transport::api_version(&()).into(),
        kind: Transport::kind(&()).into(),
        name: spec.transport.clone(),
        uid: spec.transport_uid.clone(),
        ..OwnerReference::default()
    };
    let labels = [(TRANSPORT_LABEL.into(), spec.transport.clone()), (node_label(&spec.node), String::new())];
    let metadata = ObjectMeta {
        name: Some(name.into()),
        labels: Some(labels.into()),
        owner_references: Some(vec![owner]),
        resource_version: stored.and_then(|stored| stored.metadata.resource_version.clone()),
        ..ObjectMeta::default()
    };
    let summary = LaneSummary { metadata, spec };
    match stored {
        Some(_) => with_timeout(api.replace(name, &PostParams::default(), &summary)).await,
        None => with_timeout(api.create(&PostParams::default(), &summary)).await,
    }
}
