//! How long a lane takes from breaking to carrying again, against what the API server takes to pass on one write.
//!
//! The lane set has one lane, so the longest gap in replies is the whole rebuild. The unit is the time from sending a
//! patch of the same `LaneSet` until a watch shows it, under the same traffic.

use std::time::{Duration, Instant};

use anyhow::ensure;
use kube::ResourceExt;
use kube::api::{Patch, PatchParams};
use laneway_tests::faults::Network;
use serde_json::json;

use crate::pair::Pair;
use crate::report::{Row, Samples};
use crate::traffic::Load;
use laneway_tests::daemons::{Cluster, Role};

const ANNOTATION: &str = "bench.laneway.dev/write";
/// For the writes that follow a rebuild to be over.
const REST: Duration = Duration::from_millis(100);

pub async fn measure(cluster: &Cluster, network: &Network, faults: u32) -> anyhow::Result<Vec<Row>> {
    let mut pair = Pair::with_lanes(cluster, "rebuild", Load::ONE_CALL, 1).await?;
    let api = cluster.lane_sets();
    let name = pair.set.name_any();
    let mut writes = Samples::default();
    let mut up = Samples::default();
    for round in (0..faults).map(|round| round.to_string()) {
        tokio::time::sleep(REST).await;
        let patch = Patch::Merge(json!({"metadata": {"annotations": {ANNOTATION: round}}}));
        let start = Instant::now();
        let seen = async {
            pair.watch_until(|set| set.annotations().get(ANNOTATION) == Some(&round)).await?;
            Ok(start.elapsed())
        };
        let written = async { anyhow::Ok(api.patch(&name, &PatchParams::default(), &patch).await?) };
        writes.push(tokio::try_join!(seen, written)?.0);
        up.push(gap(&pair, network).await?);
        pair.rebuilt(1).await?;
    }
    pair.stop(cluster).await?;

    let pair = Pair::with_lanes(cluster, "rebuild-away", Load::ONE_CALL, 1).await?;
    let outage = cluster.take_api_away(network).await?;
    let mut away = Samples::default();
    for _ in 0..faults {
        tokio::time::sleep(REST).await;
        away.push(gap(&pair, network).await?);
    }
    outage.lift().await;
    pair.stop(cluster).await?;

    let rows = [("up", &up), ("away", &away)].into_iter().flat_map(|(api, gaps)| {
        let [p50, p99] = [50, 99].map(|percent| gaps.percentile(percent).div_duration_f64(writes.percentile(50)));
        let what = format!("Dirty to carrying again, API {api}, in median write-to-watch delays");
        [
            Row::new(what, format!("p50 {p50:.2}, p99 {p99:.2}")).target("p50 1", p50 < 1.0),
            Row::times("… as a time", gaps),
        ]
    });
    Ok(rows.chain([Row::times("One write-to-watch delay", &writes)]).collect())
}

pub async fn gap(pair: &Pair, network: &Network) -> anyhow::Result<Duration> {
    let sockets = network.sockets().await;
    let lanes: Vec<_> = sockets.dialled_to(Role::Server.port()).collect();
    let window = pair.traffic.open_window();
    ensure!(matches!(lanes[..], [lane] if network.reset(lane)), "there is not one lane to reset: {lanes:?}");
    Ok(window.seen().await?.longest_gap)
}
