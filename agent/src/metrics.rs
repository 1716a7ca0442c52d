//! `/metrics`, in Prometheus's text format.
//!
//! Nothing is counted here: each scrape asks the workers what their engines hold.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use futures::future::join_all;
use laneway_ipc::message::Grant;
use laneway_transport::engine::Readings;
use laneway_transport::worker::{Histogram, Meter, Stage, Stages};

pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

/// A name, its help, and its value. A name that ends in `_total` is a counter's.
type Family = (&'static str, &'static str, fn(&Readings) -> u64);

const FAMILIES: [Family; 11] = [
    ("slot_overflows_total", "Bodies fetched because they did not fit a slot.", |it| it.traffic.slot_overflows),
    ("read_bytes_total", "Bytes read from the memory of peers.", |it| it.traffic.bytes_read),
    ("written_bytes_total", "Bytes written to the memory of peers.", |it| it.traffic.bytes_written),
    ("blocks", "Blocks of memory that the agent holds, in use or idle.", |it| it.blocks),
    ("block_bytes", "The size of those blocks.", |it| it.block_bytes),
    ("exports", "Exports, including those of large bodies.", |it| it.exports),
    ("transfers", "Transfers that have not ended.", |it| it.transfers),
    ("registrations", "Registrations of blocks with RDMA devices.", |it| it.holdings.registrations),
    ("memory_windows", "Memory windows, in use or idle.", |it| it.holdings.windows),
    ("memory_windows_in_use", "Memory windows that are not idle.", |it| it.holdings.windows_in_use),
    ("send_entries", "Chunks, binds and invalidations that have not completed.", |it| it.holdings.send_entries),
];

/// The meters of the node's members, each with its labels, oldest first.
#[derive(Default)]
pub struct Metrics {
    meters: Mutex<BTreeMap<u64, (String, Meter)>>,
    next_key: AtomicU64,
}

/// Keeps a member in the metrics, until it is dropped.
pub struct Listing<'a> {
    metrics: &'a Metrics,
    key: u64,
}

impl Metrics {
    fn meters(&self) -> MutexGuard<'_, BTreeMap<u64, (String, Meter)>> {
        self.meters.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn list(
        &self,
        namespace: &str,
        transport: &str,
        Grant { role, rank, .. }: &Grant,
        meter: Meter,
    ) -> Listing<'_> {
        // These are names of Kubernetes, so none needs escaping.
        let labels = format!(r#"namespace="{namespace}",transport="{transport}",role="{role}",rank="{rank}""#);
        let key = self.next_key.fetch_add(1, Ordering::Relaxed);
        self.meters().insert(key, (labels, meter));
        Listing { metrics: self, key }
    }

    pub async fn render(&self) -> String {
        let meters: Vec<_> = self.meters().values().cloned().collect();
        let readings = meters.into_iter().map(|(labels, meter)| async move { Some((labels, meter.read().await?)) });
        // A member that is leaving has the same labels as its successor, which then takes its place.
        let members: BTreeMap<_, _> = join_all(readings).await.into_iter().flatten().collect();
        let mut text = String::new();
        for (name, help, value) in FAMILIES {
            let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
            let _ = writeln!(text, "# HELP laneway_{name} {help}\n# TYPE laneway_{name} {kind}");
            for (labels, (readings, _)) in &members {
                let _ = writeln!(text, "laneway_{name}{{{labels}}} {}", value(readings));
            }
        }
        stages(&mut text, members.iter().filter_map(|(labels, (_, stages))| Some((labels, stages.as_ref()?))));
        text
    }
}

fn stages<'a>(text: &mut String, members: impl Iterator<Item = (&'a String, &'a Stages)>) {
    const NAME: &str = "laneway_stage_seconds";
    let _ = writeln!(text, "# HELP {NAME} The time of each stage of a call, with --profile.\n# TYPE {NAME} histogram");
    for (labels, stages) in members {
        for (stage, name) in Stage::ALL {
            let (labels, histogram, mut count) = (format!(r#"{labels},stage="{name}""#), stages[stage as usize], 0);
            let bounds = Histogram::bounds().map(|bound| bound.as_secs_f64().to_string()).chain(["+Inf".into()]);
            for (bound, within) in bounds.zip(histogram.counts) {
                count += within;
                let _ = writeln!(text, r#"{NAME}_bucket{{{labels},le="{bound}"}} {count}"#);
            }
            let sum = histogram.sum.as_secs_f64();
            let _ = writeln!(text, "{NAME}_sum{{{labels}}} {sum}\n{NAME}_count{{{labels}}} {count}");
        }
    }
}

impl Drop for Listing<'_> {
    fn drop(&mut self) {
        self.metrics.meters().remove(&self.key);
    }
}
