//! Keeps this node's `FabricNode`: creates it when it is missing, follows its spec, and writes its status on change.

use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use k8s_openapi::jiff::Timestamp;
use kube::api::{ObjectMeta, PostParams};
use kube::runtime::watcher::{self, Event};
use kube::{Api, Resource};
use laneway_crds::{FabricNode, FabricNodeSpec};
use laneway_k8s::{status_code, with_timeout};
use serde::Deserialize;
use serde_json::Value;

use super::shared::Shared;
use super::status;

const RETRY_INTERVAL: Duration = Duration::from_secs(5);

/// A status that a later release's agent wrote need not parse, since this one replaces it.
#[derive(Clone, Debug, Deserialize, Resource)]
#[resource(inherit = FabricNode)]
struct Stored {
    metadata: ObjectMeta,
    #[serde(default)]
    spec: FabricNodeSpec,
    #[serde(default)]
    status: Value,
}

impl From<Stored> for FabricNode {
    fn from(Stored { metadata, spec, status }: Stored) -> Self {
        Self { metadata, spec, status: serde_json::from_value(status).ok() }
    }
}

/// What the API server is known to hold.
enum Seen {
    /// Nothing can be written before the watch's next event.
    Unknown,
    Missing,
    Present(Box<FabricNode>),
}

pub(super) async fn keep(shared: Arc<Shared>) {
    let name = &shared.settings.name;
    let api = Api::<FabricNode>::all(shared.client.clone());
    let only_ours = watcher::Config::default().fields(&format!("metadata.name={name}"));
    let mut events = laneway_k8s::watch::<Stored>(Api::all(shared.client.clone()), only_ours, laneway_k8s::retry_delay);
    let mut inventory = shared.inventory.subscribe();
    let mut control_trouble = shared.control_trouble.subscribe();
    let mut seen = Seen::Unknown;
    let mut failing = false;
    let mut listed = None;
    loop {
        tokio::select! {
            Some(event) = events.next() => {
                let object = match event {
                    Event::Apply(object) => Some(object),
                    Event::Delete(_) => None,
                    Event::InitDone => listed.take(),
                    Event::Init => {
                        listed = None;
                        continue;
                    }
                    Event::InitApply(object) => {
                        listed = Some(object);
                        continue;
                    }
                };
                // Under one that does not parse, the last spec that did stays in force.
                let Some(object) = object.map_or(Some(None), |object| object.0.ok().map(FabricNode::from).map(Some)) else {
                    seen = Seen::Unknown;
                    continue;
                };
                shared.adopt(object.as_ref().map(|object| object.spec.clone()).unwrap_or_default());
                seen = object.map_or(Seen::Missing, |object| Seen::Present(object.into()));
            }
            Ok(()) = inventory.changed() => {}
            Ok(()) = control_trouble.changed() => {}
            () = tokio::time::sleep(RETRY_INTERVAL), if failing => {}
        }
        let written = write(&shared, &api, &mut seen).await;
        if let (Err(error), false) = (&written, failing) {
            tracing::warn!("cannot write FabricNode {name}, and will keep trying: {error}");
        }
        failing = written.is_err();
    }
}

async fn write(shared: &Shared, api: &Api<FabricNode>, seen: &mut Seen) -> kube::Result<()> {
    let name = &shared.settings.name;
    let params = PostParams::default();
    let written = match seen {
        Seen::Unknown => return Ok(()),
        Seen::Missing => {
            let mut object = FabricNode::new(name, FabricNodeSpec::default());
            object.metadata.owner_references = shared.owners().await?;
            with_timeout(api.create(&params, &object)).await.map(|_| Seen::Unknown)
        }
        Seen::Present(object) => {
            let inventory = shared.inventory.borrow().clone();
            let trouble = shared.control_trouble.borrow().clone();
            let status = Some(status::wanted(object, &inventory, trouble, &shared.settings, Timestamp::now()));
            if object.status == status {
                return Ok(());
            }
            let object = FabricNode { status, ..FabricNode::clone(object) };
            with_timeout(api.replace_status(name, &params, &object)).await.map(|object| Seen::Present(object.into()))
        }
    };
    match written {
        Ok(now) => *seen = now,
        // Someone else wrote first, and the watch will say what.
        Err(error) if status_code(&error) == Some(409) => *seen = Seen::Unknown,
        Err(error) => return Err(error),
    }
    Ok(())
}
