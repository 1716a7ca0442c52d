//! A lane's repairs while another namespace's job starts on the same two nodes.
//!
//! The daemons have the chart's service accounts, and the API server has so few seats that its priority and fairness
//! must queue them. The lane set has one lane, so the longest gap in replies is the whole repair.

use std::cell::Cell;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use futures::future::try_join_all;
use k8s_openapi::api::core::v1::ServiceAccount;
use kube::Api;
use kube::api::PostParams;
use laneway_crds::Transport;
use laneway_tests::daemons::{Cluster, Role, Setup};
use laneway_tests::faults::Network;
use laneway_tests::{Outcome, records, wait};
use serde_json::{from_value, json};

use crate::pair::Pair;
use crate::report::{Row, Samples};
use crate::traffic::Load;

const OTHER: &str = "other";
/// Of each role in the other job.
const MEMBERS: u32 = 32;
/// The budget of rebuilds must last.
const REST: Duration = Duration::from_secs(1);
const QUIET_REPAIRS: usize = 10;

pub async fn measure(network: &Network) -> anyhow::Result<Vec<Row>> {
    let mut rows = Vec::new();
    for (how, in_band, schemas) in [
        ("in band", true, true),
        ("through the API", false, true),
        ("through the API, without the chart's FlowSchemas", false, false),
    ] {
        let chart = ["--set", &format!("flowSchemas.enabled={schemas}")];
        let api_flags = "--max-requests-inflight=10 --max-mutating-requests-inflight=5";
        let cluster = Cluster::start_with(Setup { chart: Some(&chart), api_flags, ..Setup::default() }).await?;
        let (quiet, busy, start) = repairs(&cluster, network, in_band).await.inspect_err(|_| cluster.print_logs())?;
        let ms = |time: Duration| time.as_secs_f64() * 1000.0;
        let (median, longest) = (busy.percentile(50), busy.percentile(100));
        let result = format!(
            "p50 {:.0} ms and at most {:.0} ms, in a start of {start:.1?}; {:.1} ms when quiet",
            ms(median),
            ms(longest),
            ms(quiet.percentile(50))
        );
        let row = Row::new(format!("A repair {how}, while 1,024 lane sets of another job start"), result);
        rows.push(if schemas { row.target("A tenth of the start", longest < start / 10) } else { row });

        let page = Outcome::of(&mut cluster.api.kubectl(&["get", "--raw", "/metrics"])).await.success();
        let queued = r#"apiserver_flowcontrol_dispatched_requests_total{flow_schema="laneway-jobs""#;
        ensure!(page.contains(queued) == schemas, "the daemons' requests have not had the schema that was meant");
    }
    Ok(rows)
}

/// The repairs before the start and during it, and how long it took.
async fn repairs(cluster: &Cluster, network: &Network, in_band: bool) -> anyhow::Result<(Samples, Samples, Duration)> {
    let mut closed = Vec::new();
    for role in Role::BOTH.into_iter().filter(|_| !in_band) {
        let port = records::read(&cluster.kubelet_dir(role.name()), "control-port")?.as_u64().context("a port")?;
        closed.push(network.close_port(port.try_into()?).await);
    }
    // Its lane is dialled to the server's node, and all of the other job's to the caller's.
    let mut pair = Pair::with_lanes(cluster, "repaired", Load::ONE_CALL, 1).await?;
    let other = declare_other(cluster).await?;
    let mut repair = async || {
        tokio::time::sleep(REST).await;
        let gap = crate::rebuild::gap(&pair, network).await?;
        pair.rebuilt(1).await.map(|()| gap)
    };
    let mut quiet = Samples::default();
    for _ in 0..QUIET_REPAIRS {
        quiet.push(repair().await?);
    }

    let has_started = Cell::new(false);
    let start = async {
        let start = Instant::now();
        let join = |(app, node): (&str, Role), rank| {
            laneway::join(OTHER)
                .socket(cluster.socket(node.name(), app))
                .local_rank(rank)
                .timeout(wait::PATIENCE)
                .into_future()
        };
        let pods = [("client", Role::Server), ("shard", Role::Caller)];
        let members =
            try_join_all(pods.into_iter().flat_map(|pod| (0..MEMBERS).map(move |rank| join(pod, rank)))).await?;
        wait::within(10 * wait::PATIENCE, "the other job", async || {
            tokio::time::sleep(Duration::from_millis(250)).await;
            let ready = other.get(OTHER).await?.status.unwrap_or_default().ready_lanes;
            ensure!(ready == MEMBERS * MEMBERS, "{ready} lanes are Ready");
            Ok(())
        })
        .await;
        has_started.set(true);
        anyhow::Ok((start.elapsed(), members))
    };
    let mut busy = Samples::default();
    let repairs = async {
        while !has_started.get() {
            busy.push(repair().await?);
        }
        anyhow::Ok(())
    };
    let ((start, members), ()) = tokio::try_join!(start, repairs)?;
    pair.stop(cluster).await?;
    members.iter().for_each(laneway::Member::close);
    for filter in closed {
        filter.lift().await;
    }
    Ok((quiet, busy, start))
}

async fn declare_other(cluster: &Cluster) -> anyhow::Result<Api<Transport>> {
    Outcome::of(&mut cluster.api.kubectl(&["create", "namespace", OTHER])).await.success();
    wait::until("the namespace's service account", async || {
        Ok(Api::<ServiceAccount>::namespaced(cluster.client.clone(), OTHER).get("default").await?)
    })
    .await;
    cluster.add_pod_in(OTHER, Role::Server.name(), "client", 0).await?;
    cluster.add_pod_in(OTHER, Role::Caller.name(), "shard", 0).await?;
    let role = |name| json!({"name": name, "selector": {"matchLabels": {"app": name}}, "processesPerPod": MEMBERS});
    let mut spec = json!({
        "roles": [role("client"), role("shard")], "fabric": {"providers": ["Tcp"]},
        "lanes": 1, "slotsPerLane": 1, "requestSlotSize": 256, "responseSlotSize": 256,
    });
    spec["roles"][0]["connectsTo"] = json!([{"role": "shard"}]);
    let api = Api::namespaced(cluster.client.clone(), OTHER);
    api.create(&PostParams::default(), &from_value(json!({"metadata": {"name": OTHER}, "spec": spec}))?).await?;
    Ok(api)
}
