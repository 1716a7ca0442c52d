//! What a large job costs the API server and the operator, beside the same number of writes with no Laneway running.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use kube::api::{ListParams, ObjectMeta, Patch, PatchParams, PostParams};
use kube::{Api, ResourceExt};
use laneway_crds::{LaneSet, Side, TransportMember};
use laneway_tests::{Outcome, wait};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::json;

use crate::bulk::memory_kib;
use crate::report::Row;
use laneway_tests::daemons::{Cluster, Role};

const NAME: &str = "scale";
const SHARDS: u32 = 8;
const CLIENTS: u32 = 64;
const LANES: u32 = 2;
const PATIENCE: Duration = Duration::from_mins(20);
/// Long enough for every Lease to be renewed.
const IDLE: Duration = Duration::from_secs(15);
/// Bare writes in flight. More are no faster.
const WRITERS: usize = 32;

struct Cost {
    seconds: f64,
    operator_mib: f64,
}

pub async fn measure(tenfold: bool) -> anyhow::Result<Vec<Row>> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
    let mut rows = Vec::new();
    let small = one_size(CLIENTS, &mut rows).await?;
    if tenfold {
        let large = one_size(10 * CLIENTS, &mut rows).await?;
        let (time, memory) = (large.seconds / small.seconds, large.operator_mib / small.operator_mib);
        let growth =
            Row::new("Ten times the lane sets", format!("{time:.1}x the time, {memory:.1}x the operator's memory"));
        rows.push(growth.target("At most 10x", time <= 10.0 && memory <= 10.0));
    }
    Ok(rows)
}

async fn one_size(clients: u32, rows: &mut Vec<Row>) -> anyhow::Result<Cost> {
    let mut cluster = Cluster::start().await?;
    let cost = bring_up(&mut cluster, clients, rows).await;
    cost.inspect_err(|_| cluster.print_logs())
}

async fn bring_up(cluster: &mut Cluster, clients: u32, rows: &mut Vec<Row>) -> anyhow::Result<Cost> {
    let sets = clients * SHARDS;
    let mut row = |what: &str, result, target: &str, met| {
        rows.push(Row::new(format!("{sets} lane sets: {what}"), result).target(target, met));
    };
    // Slots are kept small, since one machine holds those of every member.
    let spec = json!({"lanes": LANES, "slotsPerLane": 2, "requestSlotSize": 1024, "responseSlotSize": 1024});
    cluster.create_transport(NAME, [clients, SHARDS], spec).await?;
    up(cluster, 0).await;

    let (before, start) = (Writes::so_far(cluster).await, Instant::now());
    let ranks = (0..SHARDS).map(|rank| (Role::Server, rank)).chain((0..clients).map(|rank| (Role::Caller, rank)));
    let mut members = try_join_all(ranks.map(|(role, rank)| cluster.join(NAME, role, rank))).await?;
    up(cluster, sets).await;
    let (seconds, settled) = (start.elapsed().as_secs_f64(), Writes::so_far(cluster).await);
    let (of_sets, all) = (settled.lane_sets - before.lane_sets, settled.all - before.all);
    let each = f64::from(of_sets) / f64::from(sets);
    row("writes", format!("{each:.2} to each lane set, and {} to other objects", all - of_sets), "5", each <= 5.0);

    tokio::time::sleep(IDLE).await;
    let idle = Writes::so_far(cluster).await.all - settled.all;
    row("writes when idle, besides Leases", format!("{idle} in {IDLE:?}"), "0", idle == 0);

    let before = versions(cluster).await?;
    members.pop().context("a member")?.close();
    up(cluster, sets - SHARDS).await;
    members.push(cluster.join(NAME, Role::Caller, clients - 1).await?);
    up(cluster, sets).await;
    let changed = &versions(cluster).await? ^ &before;
    let own = [format!(".caller-{}.", clients - 1), format!(".caller.{}", clients - 1)];
    let others = changed.iter().filter(|(name, _)| !own.iter().any(|own| name.contains(own))).count();
    row(
        "others' objects written when one member restarts",
        others.to_string(),
        "0",
        others == 0 && !changed.is_empty(),
    );

    let operator_mib = memory_kib(cluster.operator_pid()?, "VmHWM:")? as f64 / 1024.0;
    row("the operator's peak memory", format!("{operator_mib:.0} MiB"), "Under 256 MiB", operator_mib < 256.0);

    let model = cluster.lane_sets().list(&ListParams::default().limit(1)).await?.items.pop().context("a lane set")?;
    cluster.kill_daemons().await?;
    drop(members);
    let bare = bare_writes(&cluster.lane_sets(), &model, all).await?;
    let result = format!("{seconds:.1} s against {bare:.1} s: {:.2}x", seconds / bare);
    row("from the first join until all are Ready, against bare writes", result, "1.5x", seconds <= 1.5 * bare);
    Ok(Cost { seconds, operator_mib })
}

/// Waits until the Transport's status counts that many lane sets, all Ready.
async fn up(cluster: &Cluster, sets: u32) {
    wait::within(PATIENCE, "the lanes", async || {
        let status = cluster.transports().get(NAME).await?.status.context("there is no status")?;
        ensure!(
            [status.lanes, status.ready_lanes] == [sets * LANES; 2],
            "{} of {} are Ready",
            status.ready_lanes,
            status.lanes
        );
        Ok(())
    })
    .await;
}

/// By the API server's own count, whether or not they succeeded.
pub struct Writes {
    pub lane_sets: u32,
    /// To Laneway's kinds, and events.
    pub all: u32,
}

impl Writes {
    pub async fn so_far(cluster: &Cluster) -> Self {
        let page = Outcome::of(&mut cluster.api.kubectl(&["get", "--raw", "/metrics"])).await.success();
        let count = |about: &str| {
            let is_write = |line: &str| {
                ["POST", "PUT", "PATCH", "APPLY", "DELETE"]
                    .iter()
                    .any(|verb| line.contains(&format!("verb=\"{verb}\"")))
            };
            let lines = page
                .lines()
                .filter(|line| line.starts_with("apiserver_request_total{") && line.contains(about) && is_write(line));
            lines.filter_map(|line| line.rsplit(' ').next()?.parse::<u32>().ok()).sum::<u32>()
        };
        Self {
            lane_sets: count("resource=\"lanesets\""),
            all: count("group=\"laneway.dev\"") + count("group=\"events.k8s.io\""),
        }
    }
}

/// The name and resourceVersion of every lane set and member.
async fn versions(cluster: &Cluster) -> anyhow::Result<BTreeSet<(String, Option<String>)>> {
    let (all, members) = (ListParams::default(), Api::<TransportMember>::all(cluster.client.clone()));
    let sets =
        cluster.lane_sets().list_metadata(&all).await?.into_iter().map(|it| (it.name_any(), it.resource_version()));
    Ok(sets
        .chain(members.list_metadata(&all).await?.into_iter().map(|it| (it.name_any(), it.resource_version())))
        .collect())
}

/// The seconds that so many writes take, in fives: a copy of `model` is made, and each half is written twice.
async fn bare_writes(api: &Api<LaneSet>, model: &LaneSet, writes: u32) -> anyhow::Result<f64> {
    let five = async |number| {
        let name = format!("bare-{number}");
        let metadata =
            ObjectMeta { name: Some(name.clone()), labels: model.metadata.labels.clone(), ..ObjectMeta::default() };
        api.create(&PostParams::default(), &LaneSet { metadata, spec: model.spec.clone(), status: None }).await?;
        for (state, side) in ["Connecting", "Ready"].into_iter().flat_map(|state| Side::BOTH.map(|side| (state, side)))
        {
            let mut half = json!(model.half(side));
            half["state"] = state.into();
            let patch = json!([{"op": "add", "path": format!("/status/{}", side.field()), "value": half}]);
            api.patch_status(&name, &PatchParams::default(), &Patch::<()>::Json(serde_json::from_value(patch)?))
                .await?;
        }
        anyhow::Ok(())
    };
    let start = Instant::now();
    stream::iter(0..writes / 5).map(five).buffer_unordered(WRITERS).try_collect::<()>().await?;
    Ok(start.elapsed().as_secs_f64())
}
