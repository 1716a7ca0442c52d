//! What all the sessions of one agent share.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Instant;

use kube::runtime::watcher;
use kube::{Api, Client};
use laneway_crds::{LaneSet, TRANSPORT_LABEL, Transport, TransportMember, node_label};
use laneway_dataplane::tcp::Listener;
use laneway_dataplane::worker::Worker;
use laneway_ipc::message::Incarnation;
use tokio::sync::Semaphore;

use crate::feed::Feed;
use crate::metrics::Metrics;
use crate::node::Node;
use crate::open::{Opener, Rendezvous};
use crate::pins::Pins;
use crate::quota::Quotas;
use crate::topology::Place;

/// Writes to lane sets that are under way at once. Each takes a connection, and a restart has one for every set.
const MAX_PUBLISHING: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    Here,
    /// Its process has gone, and its peers are being told.
    Leaving,
}

/// The watches of one transport, which run while it has a member here.
pub struct TransportFeeds {
    pub transport: Feed<Transport>,
    pub members: Feed<TransportMember>,
}

pub struct Agent {
    pub client: Client,
    pub node_name: String,
    pub node: Node,
    /// Tells this run of the agent from every other.
    pub id: u64,
    pub started: Instant,
    pub lane_sets: Feed<LaneSet>,
    /// Held while a pod without an index of its own is given one.
    pub indexing: tokio::sync::Mutex<()>,
    pub quotas: Quotas,
    pub pins: Pins,
    pub metrics: Metrics,
    pub publishing: Arc<Semaphore>,
    /// Each with where it is pinned.
    workers: Vec<(Worker, Place)>,
    listener: Option<Listener>,
    rendezvous: Rendezvous,
    #[cfg(feature = "verbs")]
    devices: laneway_dataplane::verbs::Devices,
    transports: Mutex<HashMap<(String, String), Weak<TransportFeeds>>>,
    present: Mutex<HashMap<Incarnation, Presence>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Agent {
    pub fn new(
        client: Client,
        node_name: String,
        node: Node,
        workers: Vec<(Worker, Place)>,
        listener: Option<Listener>,
    ) -> Self {
        let own = watcher::Config::default().labels(&node_label(&node_name));
        Self {
            lane_sets: Feed::start(Api::all(client.clone()), own),
            #[cfg(feature = "verbs")]
            devices: {
                let (node, runtime) = (node.clone(), tokio::runtime::Handle::current());
                laneway_dataplane::verbs::Devices::new(move |event| {
                    tracing::info!(device = event.device, port = event.port, "{}", event.what);
                    let node = node.clone();
                    runtime.spawn(async move { node.rescan().await });
                })
            },
            client,
            node_name,
            node,
            id: fastrand::u64(..),
            started: Instant::now(),
            indexing: tokio::sync::Mutex::new(()),
            quotas: Quotas::default(),
            pins: Pins::for_this_kernel(),
            metrics: Metrics::default(),
            publishing: Arc::new(Semaphore::new(MAX_PUBLISHING)),
            workers,
            listener,
            rendezvous: Rendezvous::default(),
            transports: Mutex::default(),
            present: Mutex::default(),
        }
    }

    /// The idlest of those nearest to a member.
    pub fn worker_near(&self, near: &Place) -> Option<&Worker> {
        self.workers
            .iter()
            .min_by_key(|(worker, place)| (place.distance(near), worker.load()))
            .map(|(worker, _)| worker)
    }

    /// For one member, whose memory gets protection domains of its own.
    pub fn opener(&self) -> Opener {
        Opener {
            listener: self.listener.clone(),
            rendezvous: self.rendezvous.clone(),
            #[cfg(feature = "verbs")]
            devices: laneway_dataplane::verbs::MemberDevices::new(self.devices.clone()),
        }
    }

    pub fn feeds(&self, namespace: &str, name: &str) -> Arc<TransportFeeds> {
        let mut transports = lock(&self.transports);
        transports.retain(|_, feeds| feeds.strong_count() > 0);
        let known = transports.entry((namespace.into(), name.into())).or_default();
        known.upgrade().unwrap_or_else(|| {
            let (client, all) = (&self.client, watcher::Config::default);
            let feeds = Arc::new(TransportFeeds {
                transport: Feed::start(
                    Api::namespaced(client.clone(), namespace),
                    all().fields(&format!("metadata.name={name}")),
                ),
                members: Feed::start(
                    Api::namespaced(client.clone(), namespace),
                    all().labels(&format!("{TRANSPORT_LABEL}={name}")),
                ),
            });
            *known = Arc::downgrade(&feeds);
            feeds
        })
    }

    pub fn presence(&self, incarnation: Incarnation) -> Option<Presence> {
        lock(&self.present).get(&incarnation).copied()
    }

    /// `None` if a session has that incarnation already.
    pub fn register(self: &Arc<Self>, incarnation: Incarnation) -> Option<Registration> {
        let mut present = lock(&self.present);
        (!present.contains_key(&incarnation)).then(|| {
            present.insert(incarnation, Presence::Here);
            Registration { agent: self.clone(), incarnation }
        })
    }
}

/// Says that a member has a session, until it is dropped.
pub struct Registration {
    agent: Arc<Agent>,
    incarnation: Incarnation,
}

impl Registration {
    pub fn mark_leaving(&self) {
        lock(&self.agent.present).insert(self.incarnation, Presence::Leaving);
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        lock(&self.agent.present).remove(&self.incarnation);
    }
}
