//! Whether heartbeats condemn healthy lanes when agents have to wait for a processor.
//!
//! Nothing is broken here, so every rebuild is a false alarm. The hogs have the same priority as the agents.

use std::sync::{Arc, Weak};
use std::time::Duration;

use crate::pair::Pair;
use crate::report::Row;
use crate::traffic::Load;
use laneway_tests::daemons::{Cluster, rebuilds};

const HOGS_PER_CORE: usize = 8;
const LENGTH: Duration = Duration::from_secs(15);
/// Both lanes full, so that pings queue behind data.
const BULK: Load = Load { in_flight: 16, bytes: 256 << 10 };

pub async fn measure(cluster: &Cluster) -> anyhow::Result<Vec<Row>> {
    let mut rows = Vec::new();
    for (name, what, load) in [("busy", "one small call", Load::ONE_CALL), ("busy-bulk", "16 calls of 256 KiB", BULK)] {
        let pair = Pair::start(cluster, name, load).await?;
        let hogs = Arc::new(());
        for _ in 0..HOGS_PER_CORE * std::thread::available_parallelism()?.get() {
            let wanted = Arc::downgrade(&hogs);
            std::thread::spawn(move || hog(&wanted));
        }
        let window = pair.traffic.open_window();
        tokio::time::sleep(LENGTH).await;
        let seen = window.seen().await?;
        drop(hogs);

        // An alarm at the last moment has yet to reach the API server.
        tokio::time::sleep(Duration::from_millis(500)).await;
        let alarms: u32 = cluster.ready_lane_sets(name, 1).await.iter().map(rebuilds).sum();
        pair.stop(cluster).await?;
        let seconds = LENGTH.as_secs();
        let what = format!("False alarms in {seconds} s with {HOGS_PER_CORE} busy threads a core, {what} in flight");
        let result = format!("{alarms} ({} calls, longest gap {} ms)", seen.replies, seen.longest_gap.as_millis());
        rows.push(Row::new(what, result).target("0", alarms == 0));
    }
    Ok(rows)
}

fn hog(wanted: &Weak<()>) {
    // Not `spin_loop`, at which a hypervisor may take the processor away.
    while std::hint::black_box(wanted).strong_count() > 0 {}
}
