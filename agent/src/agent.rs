//! What all the sessions of one agent share.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Instant;

use kube::runtime::watcher;
use kube::{Api, Client};
use laneway_crds::{LaneSet, TRANSPORT_LABEL, Transport, TransportMember, lane_summary_name, node_label};
use laneway_dataplane::tcp::Listener;
use laneway_dataplane::worker::Worker;
use laneway_ipc::message::Incarnation;
use tokio::sync::{Semaphore, broadcast, mpsc, watch};

use crate::burst::Burst;
use crate::connect::{Connector, Rendezvous};
use crate::control::Control;
use crate::limits::{DescriptorQuota, MemoryQuota, PodQuotas, QueuePairQuota};
use crate::metrics::Metrics;
use crate::node::{Location, Node};
use crate::records::Records;
use crate::summarizer::Summarizer;
use crate::watch::SharedWatch;

/// Writes to lane sets that are under way at once. Each takes a connection, and a restart has one for every set.
const MAX_PUBLISHING: usize = 24;
/// Fewer, so that a repair does not queue behind all the reports of another job that is starting.
const MAX_PUBLISHING_PER_TRANSPORT: usize = 16;
/// Each request under way takes a connection, and a new one costs the API server more than the request does.
const MAX_CLAIMING: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    Here,
    /// Its process has gone, and its peers are being told.
    Leaving,
}

/// The watches of one transport, which run while it has a member here.
///
/// Each names the namespace, so that the API server charges a write only for the agents that have members there.
pub struct TransportWatches {
    pub transport: SharedWatch<Transport>,
    pub members: SharedWatch<TransportMember>,
    /// Those with an end on this node.
    pub lane_sets: SharedWatch<LaneSet>,
    pub summarizer: Summarizer,
    /// For the members that are claiming their ranks.
    pub claiming: Semaphore,
    pub publishing: Semaphore,
    /// Each session answers with the lane sets that need have no object.
    pub inquiries: broadcast::Sender<mpsc::UnboundedSender<LaneSet>>,
}

pub struct Agent {
    pub client: Client,
    pub node_name: String,
    pub node: Node,
    /// Tells this run of the agent from every other.
    pub id: u64,
    pub started: Instant,
    /// The API server has answered once.
    pub is_ready: watch::Receiver<bool>,
    pub control: Arc<Control>,
    pub records: Records,
    /// Held while a pod without an index of its own is given one.
    pub indexing: tokio::sync::Mutex<()>,
    pub pod_quotas: PodQuotas,
    pub memory_quota: Arc<MemoryQuota>,
    pub queue_pair_quota: QueuePairQuota,
    pub descriptor_quota: DescriptorQuota,
    pub metrics: Metrics,
    pub publishing: Semaphore,
    pub burst: Burst,
    /// Each worker with the location of the processor that it is pinned to.
    workers: Vec<(Worker, Location)>,
    listener: Option<Listener>,
    rendezvous: Rendezvous,
    #[cfg(feature = "verbs")]
    devices: laneway_dataplane::verbs::Devices,
    transports: Mutex<HashMap<(String, String), Weak<TransportWatches>>>,
    present: Mutex<HashMap<Incarnation, Presence>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Agent {
    pub fn new(
        client: Client,
        node: Node,
        is_ready: watch::Receiver<bool>,
        workers: Vec<(Worker, Location)>,
        listener: Option<Listener>,
        control: Arc<Control>,
        records: Records,
    ) -> Self {
        Self {
            is_ready,
            control,
            records,
            #[cfg(feature = "verbs")]
            devices: {
                let node = node.clone();
                let runtime = tokio::runtime::Handle::current();
                laneway_dataplane::verbs::Devices::new(move |event| {
                    tracing::info!(device = event.device, port = event.port, "{}", event.what);
                    let node = node.clone();
                    runtime.spawn(async move { node.rescan_device(event.device).await });
                })
            },
            client,
            node_name: node.name().into(),
            node,
            id: fastrand::u64(..),
            started: Instant::now(),
            indexing: tokio::sync::Mutex::new(()),
            pod_quotas: PodQuotas::default(),
            memory_quota: Arc::new(MemoryQuota::for_this_kernel()),
            queue_pair_quota: QueuePairQuota::default(),
            descriptor_quota: DescriptorQuota::for_this_process(),
            metrics: Metrics::default(),
            publishing: Semaphore::new(MAX_PUBLISHING),
            burst: Burst::default(),
            workers,
            listener,
            rendezvous: Rendezvous::default(),
            transports: Mutex::default(),
            present: Mutex::default(),
        }
    }

    /// The least loaded of the workers that are nearest to a member.
    pub fn worker_near(&self, near: &Location) -> Option<&Worker> {
        self.workers
            .iter()
            .min_by_key(|(worker, location)| (location.distance(near), worker.load()))
            .map(|(worker, _)| worker)
    }

    /// For one member, whose memory gets protection domains of its own.
    pub fn connector(&self) -> Connector {
        Connector {
            listener: self.listener.clone(),
            rendezvous: self.rendezvous.clone(),
            #[cfg(feature = "verbs")]
            devices: laneway_dataplane::verbs::MemberDevices::new(self.devices.clone()),
        }
    }

    pub fn has_tcp(&self) -> bool {
        self.listener.is_some()
    }

    /// `None` if the transport has no member here.
    pub fn running_watches(&self, namespace: String, name: String) -> Option<Arc<TransportWatches>> {
        lock(&self.transports).get(&(namespace, name))?.upgrade()
    }

    pub fn watches(&self, namespace: &str, name: &str) -> Arc<TransportWatches> {
        let mut transports = lock(&self.transports);
        transports.retain(|_, watches| watches.strong_count() > 0);
        let known = transports.entry((namespace.into(), name.into())).or_default();
        known.upgrade().unwrap_or_else(|| {
            let client = &self.client;
            let all = watcher::Config::default;
            let watches = Arc::new(TransportWatches {
                transport: SharedWatch::start(
                    Api::namespaced(client.clone(), namespace),
                    all().fields(&format!("metadata.name={name}")),
                ),
                members: SharedWatch::start(
                    Api::namespaced(client.clone(), namespace),
                    all().labels(&format!("{TRANSPORT_LABEL}={name}")),
                ),
                lane_sets: SharedWatch::start(
                    Api::namespaced(client.clone(), namespace),
                    all().labels(&format!("{TRANSPORT_LABEL}={name},{}", node_label(&self.node_name))),
                ),
                summarizer: Summarizer::start(client, namespace, lane_summary_name(name, &self.node_name)),
                claiming: Semaphore::new(MAX_CLAIMING),
                publishing: Semaphore::new(MAX_PUBLISHING_PER_TRANSPORT),
                inquiries: broadcast::Sender::new(1),
            });
            *known = Arc::downgrade(&watches);
            watches
        })
    }

    pub fn presence(&self, incarnation: Incarnation) -> Option<Presence> {
        lock(&self.present).get(&incarnation).copied()
    }

    /// `None` if a session has that incarnation already.
    pub fn mark_present(self: &Arc<Self>, incarnation: Incarnation) -> Option<PresenceGuard> {
        let mut present = lock(&self.present);
        if present.contains_key(&incarnation) {
            return None;
        }
        present.insert(incarnation, Presence::Here);
        Some(PresenceGuard { agent: self.clone(), incarnation })
    }
}

/// Says that a member has a session, until it is dropped.
pub struct PresenceGuard {
    agent: Arc<Agent>,
    incarnation: Incarnation,
}

impl PresenceGuard {
    pub fn mark_leaving(&self) {
        lock(&self.agent.present).insert(self.incarnation, Presence::Leaving);
    }
}

impl Drop for PresenceGuard {
    fn drop(&mut self) {
        lock(&self.agent.present).remove(&self.incarnation);
    }
}
