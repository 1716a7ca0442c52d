//! `/metrics`. Nothing is counted here: each scrape asks the workers, the memory quota and sysfs.
//!
//! A member has a fixed number of series, so they grow only with the node's members and ports.

mod page;
mod versions;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use futures::future::join_all;
use laneway_crds::{Fabric, TransportMember};
use laneway_dataplane::worker::{CallStage, StatsHandle};
use laneway_engine::Stats;
use laneway_ipc::message::PendingReport;

use self::page::Page;
use crate::limits::MemoryQuota;
use crate::node::{Node, discover, status};

/// A name, its help, and its value.
type Family = (&'static str, &'static str, fn(&Stats) -> u64);

const FAMILIES: [Family; 14] = [
    ("calls_served_total", "Requests and messages that the member has answered.", |it| it.traffic.calls_served),
    ("slot_bytes_total", "Bytes that the member has sent in slots.", |it| it.traffic.slot_bytes),
    ("slot_overflows_total", "Bodies fetched because they did not fit a slot.", |it| it.traffic.slot_overflows),
    ("read_bytes_total", "Bytes read from the memory of peers.", |it| it.traffic.bytes_read),
    ("written_bytes_total", "Bytes written to the memory of peers.", |it| it.traffic.bytes_written),
    ("lanes_fenced_total", "Lanes that broke, or whose rebuild was asked for.", |it| it.traffic.lanes_fenced),
    ("blocks", "Blocks of memory that the agent holds, in use or idle.", |it| it.blocks),
    ("block_bytes", "The size of those blocks.", |it| it.block_bytes),
    ("exports", "Exports, including those of large bodies.", |it| it.exports),
    ("transfers", "Transfers that have not ended.", |it| it.transfers),
    ("registrations", "Registrations of blocks with RDMA devices.", |it| it.resources.registrations),
    ("memory_windows", "Memory windows, in use or idle.", |it| it.resources.windows),
    ("memory_windows_in_use", "Memory windows that are not idle.", |it| it.resources.windows_in_use),
    ("send_entries", "Chunks, binds and invalidations that have not completed.", |it| it.resources.send_entries),
];

type Labels = Vec<(&'static str, String)>;

/// What a member last said of the operations that it waits for.
pub type LastReport = Arc<Mutex<PendingReport>>;

/// Where to read the statistics of the node's members, each with its labels, oldest first.
#[derive(Default)]
pub struct Metrics {
    handles: Mutex<BTreeMap<u64, (Labels, StatsHandle, LastReport)>>,
    next_key: AtomicU64,
}

/// Keeps a member in the metrics, until it is dropped.
pub struct MetricsGuard<'a> {
    metrics: &'a Metrics,
    key: u64,
}

impl Metrics {
    fn handles(&self) -> MutexGuard<'_, BTreeMap<u64, (Labels, StatsHandle, LastReport)>> {
        self.handles.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The text of one scrape.
    pub async fn render(&self, node: &Node, memory_quota: &MemoryQuota) -> anyhow::Result<String> {
        let mut page = Page::default();
        let about = [("node", node.name().to_owned()), ("version", env!("CARGO_PKG_VERSION").into())];
        page.number("agent_info", "Always 1.", &about, 1);
        for (namespace, bytes) in memory_quota.usage() {
            let help = "Slots and blocks that count against pinnedMemory.";
            page.number("pinned_bytes", help, &[("namespace", namespace)], bytes);
        }
        members(&mut page, self).await;
        versions(&mut page, node).await?;
        ports(&mut page, node).await?;
        Ok(page.text()?)
    }

    pub fn add_member(&self, member: &TransportMember, handle: StatsHandle, pending: LastReport) -> MetricsGuard<'_> {
        let mut labels = vec![
            ("namespace", member.metadata.namespace.clone().unwrap_or_default()),
            ("transport", member.spec.transport.clone()),
            ("role", member.spec.role.clone()),
            ("rank", member.spec.rank.to_string()),
        ];
        labels.extend(member.group().map(|group| ("group", group.into())));
        let key = self.next_key.fetch_add(1, Ordering::Relaxed);
        self.handles().insert(key, (labels, handle, pending));
        MetricsGuard { metrics: self, key }
    }
}

impl Drop for MetricsGuard<'_> {
    fn drop(&mut self) {
        self.metrics.handles().remove(&self.key);
    }
}

async fn members(page: &mut Page, metrics: &Metrics) {
    let handles: Vec<_> = metrics.handles().values().cloned().collect();
    let stats = handles
        .into_iter()
        .map(|(labels, handle, pending)| async move { Some((labels, (handle.read().await?, pending))) });
    // A member that is leaving has the same labels as its successor, which then takes its place.
    let members: BTreeMap<_, _> = join_all(stats).await.into_iter().flatten().collect();
    for (labels, ((stats, stages), pending)) in members {
        let PendingReport { operations, oldest } = pending.lock().unwrap_or_else(PoisonError::into_inner).clone();
        let help = "Calls, sends, reads and writes that have not ended, as the member tells once a second.";
        page.number("pending_operations", help, &labels, operations.into());
        if let Some((peer, age)) = oldest {
            let labels = [&labels[..], &[("peer", peer.to_string())]].concat();
            page.gauge("pending_oldest_seconds", "The age of the oldest of those.", &labels, age.as_secs_f64());
        }
        for (name, help, value) in FAMILIES {
            page.number(name, help, &labels, value(&stats));
        }
        let help = "From a request or message of the member's until its answer.";
        page.histogram("call_seconds", help, &labels, &stats.traffic.calls);
        for (histogram, (_, name)) in stages.iter().flatten().zip(CallStage::ALL) {
            let labels = [&labels[..], &[("stage", name.into())]].concat();
            page.histogram("stage_seconds", "The time of each stage of a call, with --profile.", &labels, histogram);
        }
    }
}

async fn versions(page: &mut Page, node: &Node) -> anyhow::Result<()> {
    let devices: BTreeSet<_> = node.inventory().borrow().ports.iter().map(|port| port.device.clone()).collect();
    let sysfs = node.sysfs().to_owned();
    let read = move || {
        let devices: Vec<_> = devices.iter().map(|device| versions::of_device(&sysfs, device)).collect();
        (versions::of_node(&sysfs, Path::new("/proc")), devices)
    };
    let (node, devices) = tokio::task::spawn_blocking(read).await?;
    page.number("node_info", "Always 1.", &node, 1);
    for device in devices {
        page.number("device_info", "Always 1.", &device, 1);
    }
    Ok(())
}

async fn ports(page: &mut Page, node: &Node) -> anyhow::Result<()> {
    let inventory = node.inventory().borrow().clone();
    let sysfs = node.sysfs().to_owned();
    let ports = status::with_verdicts(&inventory, &inventory.spec, &Fabric::default());
    // Reading a counter can take a firmware command.
    let read =
        move || ports.into_iter().map(|port| (discover::error_counters(&sysfs, &port), port)).collect::<Vec<_>>();
    for (counters, port) in tokio::task::spawn_blocking(read).await? {
        let labels = [("device", port.device), ("port", port.port.to_string())];
        page.number("port_usable", "1 if default fabric settings can use the port.", &labels, port.usable.into());
        for (counter, value) in counters {
            let labels = [&labels[..], &[("counter", counter.into())]].concat();
            page.number("port_errors_total", "The port's own error counters.", &labels, value);
        }
    }
    Ok(())
}
