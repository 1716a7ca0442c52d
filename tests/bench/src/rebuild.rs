//! How long a lane takes from Dirty to Ready again, against what the API server takes to pass on one write.
//!
//! The clock starts at the reset, before any agent has written Dirty, and stops when a watch shows both ends Ready.
//! Before each fault, the same watch times one write to the same object, under the same traffic.

use std::time::Instant;

use anyhow::ensure;
use kube::ResourceExt;
use kube::api::{Patch, PatchParams};
use laneway_tests::faults::Network;
use serde_json::json;

use crate::cluster::Cluster;
use crate::pair::Pair;
use crate::report::{Row, Samples};
use crate::traffic::Load;

const TARGET: f64 = 10.0;
const ANNOTATION: &str = "bench.laneway.dev/write";

pub async fn measure(cluster: &Cluster, network: &Network, faults: u32) -> anyhow::Result<Vec<Row>> {
    let mut pair = Pair::start(cluster, "rebuild", Load::ONE_CALL).await?;
    let (api, name, params) = (cluster.lane_sets(), pair.set.name_any(), PatchParams::default());
    let (mut rebuilds, mut writes) = (Samples::default(), Samples::default());
    for round in (0..faults).map(|round| round.to_string()) {
        // Finding the lane takes long enough for the last writes to settle, so it comes before either clock.
        pair.carrying_lane(network).await;
        let patch = Patch::Merge(json!({"metadata": {"annotations": {ANNOTATION: round}}}));
        let start = Instant::now();
        let seen = async {
            pair.watch_until(|set| set.annotations().get(ANNOTATION) == Some(&round)).await?;
            Ok(start.elapsed())
        };
        let written = async { anyhow::Ok(api.patch(&name, &params, &patch).await?) };
        writes.push(tokio::try_join!(seen, written)?.0);

        let lane = pair.carrying_lane(network).await;
        let start = Instant::now();
        ensure!(network.reset(&lane), "the lane broke before it was reset");
        pair.rebuilt(1).await?;
        rebuilds.push(start.elapsed());
    }
    pair.stop(cluster).await?;

    let [p50, p99] = [50, 99].map(|percent| rebuilds.percentile(percent).div_duration_f64(writes.percentile(50)));
    Ok(vec![
        Row::new("Dirty to Ready again, in median write-to-watch delays", format!("p50 {p50:.1}, p99 {p99:.1}"))
            .target(format!("p50 {TARGET}"), p50 <= TARGET),
        Row::times("… as a time", &rebuilds),
        Row::times("… one write-to-watch delay", &writes),
    ])
}
