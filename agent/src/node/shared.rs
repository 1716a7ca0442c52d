//! The state that the node's tasks share: the latest inventory, and the means to renew it.

use std::time::Instant;

use k8s_openapi::api::core::v1 as core;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::{Api, Client, Resource};
use laneway_crds::FabricNodeSpec;
use laneway_k8s::with_timeout;
use tokio::sync::{Mutex, watch};

use super::inventory::Inventory;
use super::settings::Settings;

pub struct Shared {
    pub client: Client,
    pub settings: Settings,
    pub inventory: watch::Sender<Inventory>,
    pub spec_known: watch::Sender<bool>,
    /// Held during a scan, so that an older reading never replaces a newer one. Holds when the last one began.
    pub scanning: Mutex<Instant>,
}

impl Shared {
    pub async fn scan(&self) {
        let asked = Instant::now();
        let mut last_began = self.scanning.lock().await;
        // A scan takes firmware commands, and a port that fails has every one of its lanes asking.
        if *last_began > asked {
            return;
        }
        let sysfs = self.settings.sysfs.clone();
        let began = Instant::now();
        if let Ok(Inventory { ports, locations, exclusive, .. }) =
            tokio::task::spawn_blocking(move || Inventory::read(&sysfs)).await
        {
            self.inventory.send_if_modified(|inventory| {
                replace(&mut inventory.ports, ports)
                    | replace(&mut inventory.locations, locations)
                    | replace(&mut inventory.exclusive, exclusive)
            });
            *last_began = began;
        }
    }

    pub fn adopt(&self, spec: FabricNodeSpec) {
        self.inventory.send_if_modified(|inventory| replace(&mut inventory.spec, spec));
        self.spec_known.send_replace(true);
    }

    /// The Node owns what the agent creates, so that it all goes with a node that never comes back.
    pub async fn owners(&self) -> kube::Result<Option<Vec<OwnerReference>>> {
        let nodes = Api::<core::Node>::all(self.client.clone());
        let node = with_timeout(nodes.get_opt(&self.settings.name)).await?;
        Ok(node.and_then(|node| node.owner_ref(&())).map(|owner| vec![owner]))
    }
}

/// Whether `new` differed.
fn replace<T: PartialEq>(old: &mut T, new: T) -> bool {
    std::mem::replace(old, new) != *old
}
