//! The state that the node's tasks share: the latest inventory, and the means to renew it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1 as core;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::{Api, Client, Resource};
use laneway_crds::FabricNodeSpec;
use laneway_k8s::{status_code, with_timeout};
use tokio::sync::{Mutex, watch};

use super::discover::Scanner;
use super::inventory::Inventory;
use super::paths::{PathHistory, Port};
use super::settings::Settings;

/// Only an open device tells of a change to its partition keys, so all are read this often as well.
const PKEY_INTERVAL: Duration = Duration::from_secs(60);
const SPEC_RECORD: &str = "fabric-node";

pub struct Shared {
    pub client: Client,
    pub settings: Settings,
    pub inventory: watch::Sender<Inventory>,
    pub spec_known: watch::Sender<bool>,
    pub control_trouble: watch::Sender<Option<String>>,
    /// Whether there has been a Node of this name. Under `laneway dev` there never is.
    pub has_had_node: AtomicBool,
    /// Held during a scan, so that an older reading never replaces a newer one.
    pub scanning: Mutex<Scanning>,
    /// The devices whose partition keys the next scan must read.
    stale_pkeys: std::sync::Mutex<BTreeSet<String>>,
    evidence: std::sync::Mutex<Evidence>,
}

pub struct Scanning {
    pub last_began: Instant,
    all_pkeys_read: Instant,
    scanner: Scanner,
}

/// What trying the ports has shown.
#[derive(Default)]
pub struct Evidence {
    pub paths: PathHistory,
    pub failed_probes: BTreeMap<Port, String>,
    /// The ports on which a lane has failed since they were last probed.
    pub suspects: BTreeSet<Port>,
}

fn lock<T>(mutex: &std::sync::Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Shared {
    /// Reads sysfs once.
    pub fn new(client: Client, settings: Settings) -> Self {
        let began = Instant::now();
        let mut scanner = Scanner::default();
        let spec: Option<FabricNodeSpec> = settings.records.as_ref().and_then(|records| records.load(SPEC_RECORD));
        let mut inventory = Inventory::scan(&settings.sysfs, &mut scanner);
        inventory.spec = spec.clone().unwrap_or_default();
        Self {
            client,
            inventory: watch::Sender::new(inventory),
            settings,
            spec_known: watch::Sender::new(spec.is_some()),
            control_trouble: watch::Sender::new(None),
            has_had_node: AtomicBool::new(false),
            scanning: Mutex::new(Scanning { last_began: began, all_pkeys_read: began, scanner }),
            stale_pkeys: std::sync::Mutex::default(),
            evidence: std::sync::Mutex::default(),
        }
    }

    pub fn mark_pkeys_stale(&self, device: String) {
        lock(&self.stale_pkeys).insert(device);
    }

    pub async fn scan(&self) {
        let asked = Instant::now();
        let mut scanning = self.scanning.lock().await;
        // A scan takes firmware commands, and a port that fails has every one of its lanes asking.
        if scanning.last_began > asked {
            return;
        }
        let sysfs = self.settings.sysfs.clone();
        let began = Instant::now();
        // A caller that is cancelled leaves an empty scanner behind, which reads everything.
        let mut scanner = std::mem::take(&mut scanning.scanner);
        for device in std::mem::take(&mut *lock(&self.stale_pkeys)) {
            scanner.forget_pkeys(Some(&device));
        }
        if began - scanning.all_pkeys_read >= PKEY_INTERVAL {
            scanner.forget_pkeys(None);
            scanning.all_pkeys_read = began;
        }
        let read = tokio::task::spawn_blocking(move || (Inventory::scan(&sysfs, &mut scanner), scanner));
        let Ok((mut found, scanner)) = read.await else { return };
        scanning.scanner = scanner;
        scanning.last_began = began;
        let mut evidence = lock(&self.evidence);
        evidence.paths.expire(began);
        found.learn(&evidence.failed_probes, &evidence.paths);
        self.inventory.send_if_modified(|inventory| {
            found.spec = inventory.spec.clone();
            replace(inventory, found)
        });
    }

    /// Changes the evidence, and brings the inventory in line with it.
    pub fn with_evidence<T>(&self, change: impl FnOnce(&mut Evidence) -> T) -> T {
        let mut evidence = lock(&self.evidence);
        let outcome = change(&mut evidence);
        self.inventory.send_if_modified(|inventory| inventory.learn(&evidence.failed_probes, &evidence.paths));
        outcome
    }

    pub fn adopt(&self, spec: FabricNodeSpec) {
        let has_changed = self.inventory.send_if_modified(|inventory| replace(&mut inventory.spec, spec.clone()));
        let was_known = self.spec_known.send_replace(true);
        if let Some(records) = self.settings.records.as_ref().filter(|_| has_changed || !was_known) {
            records.save(SPEC_RECORD, spec);
        }
    }

    /// The Node owns what the agent creates, so that it all goes with a node that never comes back. An agent outlives its
    /// Node for a while, and then this fails, since nothing would ever delete what it created.
    pub async fn owners(&self) -> kube::Result<Option<Vec<OwnerReference>>> {
        let nodes = Api::<core::Node>::all(self.client.clone());
        match with_timeout(nodes.get(&self.settings.name)).await {
            Err(error) if status_code(&error) == Some(404) && !self.has_had_node.load(Ordering::Relaxed) => Ok(None),
            node => {
                let owner = node?.owner_ref(&());
                self.has_had_node.store(true, Ordering::Relaxed);
                Ok(owner.map(|owner| vec![owner]))
            }
        }
    }
}

/// Whether `new` differed.
fn replace<T: PartialEq>(old: &mut T, new: T) -> bool {
    std::mem::replace(old, new) != *old
}
