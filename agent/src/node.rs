//! The agent's own node: what ports it has, and the two objects that tell the cluster so.
//!
//! Reading sysfs, keeping the `FabricNode` and renewing the Lease are separate tasks, so that none can hold up
//! another. With the API server away the inventory still follows sysfs, under the last spec that was seen.

mod fabric_node;
mod lease;
pub mod status;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1 as core;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::{Api, Client, Resource};
use laneway_crds::{FabricNodeSpec, PortStatus};
use laneway_ipc::Near;
use tokio::sync::{Mutex, watch};
use tokio::task::JoinSet;

use crate::api::in_time;
use crate::discover;
use crate::topology::Place;

const SCAN_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Clone, Debug)]
pub struct Settings {
    pub name: String,
    /// The daemons' own namespace, which holds the Lease.
    pub namespace: String,
    pub sysfs: PathBuf,
    /// Where other agents reach this one for `Tcp` lanes.
    pub tcp_address: Option<String>,
    pub metrics_address: Option<SocketAddr>,
    pub pod: Option<String>,
}

/// What it takes to choose among this node's ports.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Inventory {
    pub ports: Vec<PortStatus>,
    /// Where the ports' devices are, by PCI address.
    pub places: BTreeMap<String, Place>,
    pub spec: FabricNodeSpec,
    /// Whether the kernel is in exclusive RDMA namespace mode.
    pub exclusive: bool,
}

impl Inventory {
    /// Without the spec, which is not in sysfs. It blocks.
    pub fn read(sysfs: &Path) -> Self {
        let ports = discover::ports(sysfs);
        let exclusive = discover::is_exclusive(sysfs);
        Self { places: Place::of_ports(sysfs, &ports), ports, spec: FabricNodeSpec::default(), exclusive }
    }
}

/// The tasks end with the last clone. The Lease is then left to expire, so that a quick restart goes unnoticed.
#[derive(Clone)]
pub struct Node {
    shared: Arc<Shared>,
    _tasks: Arc<JoinSet<()>>,
}

struct Shared {
    client: Client,
    settings: Settings,
    inventory: watch::Sender<Inventory>,
    spec_known: watch::Sender<bool>,
    /// Held during a scan, so that an older reading never replaces a newer one. Holds when the last one began.
    scanning: Mutex<Instant>,
}

impl Node {
    /// Reads sysfs once before it returns. Needs a tokio runtime.
    pub fn start(client: Client, settings: Settings) -> Self {
        let began = Instant::now();
        let inventory = Inventory::read(&settings.sysfs);
        let shared = Arc::new(Shared {
            client,
            settings,
            inventory: watch::Sender::new(inventory),
            spec_known: watch::Sender::new(false),
            scanning: Mutex::new(began),
        });
        let mut tasks = JoinSet::new();
        tasks.spawn(follow_sysfs(Arc::clone(&shared)));
        tasks.spawn(fabric_node::keep(Arc::clone(&shared)));
        tasks.spawn(lease::keep(Arc::clone(&shared)));
        Self { shared, _tasks: Arc::new(tasks) }
    }

    pub fn sysfs(&self) -> &Path {
        &self.shared.settings.sysfs
    }

    /// Marked as changed only when a port or the spec has.
    pub fn inventory(&self) -> watch::Receiver<Inventory> {
        self.shared.inventory.subscribe()
    }

    /// What sysfs says now. Callers that wait together share one reading.
    pub async fn rescan(&self) -> Inventory {
        self.shared.scan().await;
        self.shared.inventory.borrow().clone()
    }

    /// Where the thing is that a member wants to be near. The error says that this node does not have it.
    pub async fn locate(&self, near: Near) -> Result<Place, String> {
        let sysfs = self.shared.settings.sysfs.clone();
        tokio::task::spawn_blocking(move || Place::find(&sysfs, near)).await.map_err(|error| error.to_string())?
    }

    /// Waits for the first answer about the `FabricNode`. Until then the inventory knows of no disabled port.
    pub async fn spec_known(&self) {
        // The sender lives as long as `self`, so this cannot fail.
        let _ = self.shared.spec_known.subscribe().wait_for(|known| *known).await;
    }
}

async fn follow_sysfs(shared: Arc<Shared>) {
    loop {
        tokio::time::sleep(SCAN_INTERVAL).await;
        shared.scan().await;
    }
}

impl Shared {
    async fn scan(&self) {
        let asked = Instant::now();
        let mut last_began = self.scanning.lock().await;
        // A scan takes firmware commands, and a port that fails has every one of its lanes asking.
        if *last_began > asked {
            return;
        }
        let (sysfs, began) = (self.settings.sysfs.clone(), Instant::now());
        if let Ok(Inventory { ports, places, exclusive, .. }) =
            tokio::task::spawn_blocking(move || Inventory::read(&sysfs)).await
        {
            self.inventory.send_if_modified(|inventory| {
                replace(&mut inventory.ports, ports)
                    | replace(&mut inventory.places, places)
                    | replace(&mut inventory.exclusive, exclusive)
            });
            *last_began = began;
        }
    }

    fn adopt(&self, spec: FabricNodeSpec) {
        self.inventory.send_if_modified(|inventory| replace(&mut inventory.spec, spec));
        self.spec_known.send_replace(true);
    }

    /// The Node owns what the agent creates, so that it all goes with a node that never comes back.
    async fn owners(&self) -> kube::Result<Option<Vec<OwnerReference>>> {
        let nodes = Api::<core::Node>::all(self.client.clone());
        let node = in_time(nodes.get_opt(&self.settings.name)).await?;
        Ok(node.and_then(|node| node.owner_ref(&())).map(|owner| vec![owner]))
    }
}

/// Whether `new` differed.
fn replace<T: PartialEq>(old: &mut T, new: T) -> bool {
    std::mem::replace(old, new) != *old
}
