//! Keeps each Node's label and taint, and keeps a `FabricNode` that an administrator has edited from going with its Node.
//!
//! It is apart from the controller, so that a cluster's worth of patches holds up no job.

mod patches;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures::StreamExt;
use kube::api::{Patch, PatchParams};
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client, ResourceExt};
use laneway_crds::FabricNode;
use laneway_k8s::{DeserializeGuard, Watched, retry_delay, status_code, with_timeout};
use serde_json::Value;
use tokio::sync::watch;
use tokio::time::Instant;
use tracing::{info, warn};

pub use self::patches::Duties;
use self::patches::Node;

const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(100);

/// Never ends. `live_agents` says, by node, whether the agent renews its Lease, where that is known.
pub async fn run(
    client: Client,
    duties: Option<Duties>,
    mut leading: watch::Receiver<bool>,
    mut live_agents: watch::Receiver<BTreeMap<String, bool>>,
) {
    let Some(duties) = duties else { return std::future::pending().await };
    let mut node_events = laneway_k8s::watch(Api::all(client.clone()), watcher::Config::default(), retry_delay);
    let mut fabric_events = laneway_k8s::watch(Api::all(client.clone()), watcher::Config::default(), retry_delay);
    let mut nodes = Objects::<Node>::new();
    let mut fabric_nodes = Objects::<FabricNode>::new();
    let mut due = BTreeSet::new();
    let mut not_before = Instant::now();
    loop {
        let may_write = *leading.borrow() && nodes.is_listed && fabric_nodes.is_listed && !due.is_empty();
        tokio::select! {
            // A patch is made only on all that has been heard.
            biased;
            Some(event) = node_events.next() => due.extend(nodes.apply(event)),
            Some(event) = fabric_events.next() => due.extend(fabric_nodes.apply(event)),
            Ok(()) = leading.changed() => {}
            Ok(()) = live_agents.changed() => due.extend(fabric_nodes.by_name.keys().cloned()),
            () = tokio::time::sleep_until(not_before), if may_write => {
                let wanted = |name: &String| {
                    let node = nodes.by_name.get(name)?.as_ref()?;
                    let fabric_node = fabric_nodes.by_name.get(name).map_or(Some(None), |it| it.as_ref().map(Some))?;
                    let is_agent_alive = live_agents.borrow().get(name).copied();
                    let of_node = patches::of_node(node, fabric_node, is_agent_alive, duties);
                    let of_fabric_node = fabric_node.and_then(|it| patches::of_fabric_node(it, node));
                    (of_node.is_some() || of_fabric_node.is_some()).then(|| (name.clone(), of_node, of_fabric_node))
                };
                let next = std::iter::from_fn(|| due.pop_first()).find_map(|name| wanted(&name));
                if let Some((name, of_node, of_fabric_node)) = next
                    && !(patch::<Node>(&client, &name, of_node).await & patch::<FabricNode>(&client, &name, of_fabric_node).await)
                {
                    // The next list of Leases makes it due again, and meanwhile the others have their turn.
                    not_before = Instant::now() + PAUSE_AFTER_FAILURE;
                }
            }
            else => std::future::pending().await,
        }
    }
}

/// False if it failed. After a conflict, the watch brings the newer object.
async fn patch<K: Watched>(client: &Client, name: &str, patch: Option<Value>) -> bool {
    let Some(patch) = patch else { return true };
    let kind = K::kind(&());
    match with_timeout(Api::<K>::all(client.clone()).patch(name, &PatchParams::default(), &Patch::Merge(&patch))).await
    {
        Ok(_) => info!(%patch, "patched {kind} {name}"),
        Err(error) if matches!(status_code(&error), Some(404 | 409)) => {}
        Err(error) => {
            warn!("cannot patch {kind} {name}: {error}");
            return false;
        }
    }
    true
}

struct Objects<K> {
    /// `None` for one that does not parse.
    by_name: BTreeMap<String, Option<K>>,
    /// While a list is under way, what it has yet to show.
    unseen: BTreeSet<String>,
    is_listed: bool,
}

impl<K: Watched> Objects<K> {
    fn new() -> Self {
        Self { by_name: BTreeMap::new(), unseen: BTreeSet::new(), is_listed: false }
    }

    /// Gives the names that have changed.
    fn apply(&mut self, event: Event<DeserializeGuard<K>>) -> BTreeSet<String> {
        let deleted = match event {
            Event::Init => {
                self.unseen = self.by_name.keys().cloned().collect();
                BTreeSet::new()
            }
            Event::Apply(object) | Event::InitApply(object) => {
                let name = object.name_any();
                let mut object = object.0.ok();
                object.iter_mut().for_each(|object| object.managed_fields_mut().clear());
                self.unseen.remove(&name);
                self.by_name.insert(name.clone(), object);
                return [name].into();
            }
            Event::Delete(object) => [object.name_any()].into(),
            Event::InitDone => {
                self.is_listed = true;
                std::mem::take(&mut self.unseen)
            }
        };
        for name in &deleted {
            self.by_name.remove(name);
        }
        deleted
    }
}
