//! From the first join of a job with `laneRecords: Unhealthy` until each of its pairs has carried a call.

use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use futures::future::try_join_all;
use kube::api::PostParams;
use laneway::Member;
use laneway_tests::wait;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::{from_value, json};

use crate::report::Row;
use crate::scale::Writes;
use laneway_tests::daemons::Cluster;

const NAME: &str = "large";
const NODES: u32 = 8;
const CLIENTS: u32 = 1024;
const SHARDS: u32 = 16;
const DEADLINE: Duration = Duration::from_mins(10);

struct Cost {
    seconds: f64,
    writes: u32,
    lane_set_writes: u32,
}

pub async fn measure() -> anyhow::Result<Vec<Row>> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
    let eighth = one_size(CLIENTS / 8).await?;
    let whole = one_size(CLIENTS).await?;
    let ratio = whole.seconds / eighth.seconds;
    let time = format!("{:.1} s, which is {ratio:.1}× the {:.1} s of 128 clients", whole.seconds, eighth.seconds);
    let each = |cost: &Cost, clients: u32| f64::from(cost.writes) / f64::from(clients + SHARDS);
    let (large, small) = (each(&whole, CLIENTS), each(&eighth, CLIENTS / 8));
    let writes =
        format!("{large:.2}, against {small:.2} with 128 clients; {} to lane sets in all", whole.lane_set_writes);
    Ok(vec![
        Row::new("1,024 clients and 16 shards on 8 agents, until each pair has carried a call", time)
            .target("30 s, and 10×", whole.seconds <= 30.0 && ratio <= 10.0),
        Row::new("… API writes for each member", writes).target("Fewer than its pairs", large < f64::from(SHARDS)),
    ])
}

async fn one_size(clients: u32) -> anyhow::Result<Cost> {
    let mut cluster = Cluster::start().await?;
    let cost = bring_up(&mut cluster, clients).await;
    cost.inspect_err(|_| cluster.print_logs())
}

fn node(index: u32) -> String {
    format!("node-{index}")
}

async fn bring_up(cluster: &mut Cluster, clients: u32) -> anyhow::Result<Cost> {
    for (index, port) in (0..NODES).zip(7500..) {
        cluster.add_node(&node(index), port).await?;
        cluster.add_pod(&node(index), "client", index).await?;
        cluster.add_pod(&node(index), "shard", index).await?;
    }
    let role = |name: &str, members: u32| json!({"name": name, "selector": {"matchLabels": {"app": name}}, "replicas": NODES, "processesPerPod": members / NODES});
    // Slots are kept small, since one machine holds those of every member.
    let mut spec = json!({
        "roles": [role("client", clients), role("shard", SHARDS)],
        "slotsPerLane": 1, "requestSlotSize": 256, "responseSlotSize": 256,
        "fabric": {"providers": ["Tcp"]}, "laneRecords": "Unhealthy",
    });
    spec["roles"][0]["connectsTo"] = json!([{"role": "shard"}]);
    let transport = from_value(json!({"metadata": {"name": NAME}, "spec": spec}))?;
    cluster.transports().create(&PostParams::default(), &transport).await?;
    await_ready_lanes(cluster, 0).await;

    let before = Writes::so_far(cluster).await;
    let start = Instant::now();
    let join = |app, rank: u32| {
        laneway::join(NAME).socket(cluster.socket(&node(rank % NODES), app)).local_rank(rank / NODES).timeout(DEADLINE)
    };
    let shard = async |rank| {
        let shard = join("shard", rank).await?;
        let requests = shard.requests();
        std::thread::spawn(|| requests.for_each(|request| _ = request.reply(b"")));
        Ok::<_, laneway::Error>(shard)
    };
    let client = async |rank| {
        let client = join("client", rank).await?.with_timeout(DEADLINE);
        let call = async |rank| client.peer("shard", rank).await?.with_timeout(DEADLINE).call(0, b"").await.map(drop);
        try_join_all((0..SHARDS).map(call)).await?;
        Ok::<Member, laneway::Error>(client)
    };
    let members = tokio::try_join!(try_join_all((0..SHARDS).map(shard)), try_join_all((0..clients).map(client)))?;
    let seconds = start.elapsed().as_secs_f64();
    eprintln!("  {clients} clients: {seconds:.1} s");

    await_ready_lanes(cluster, 2 * clients * SHARDS).await;
    let after = Writes::so_far(cluster).await;
    cluster.kill_daemons().await?;
    members.0.iter().chain(&members.1).for_each(Member::close);
    Ok(Cost { seconds, writes: after.all - before.all, lane_set_writes: after.lane_sets - before.lane_sets })
}

async fn await_ready_lanes(cluster: &Cluster, lanes: u32) {
    wait::within(DEADLINE, "the lanes", async || {
        let status = cluster.transports().get(NAME).await?.status.context("there is no status")?;
        ensure!(
            [status.lanes, status.ready_lanes] == [lanes; 2],
            "{} of {} are Ready",
            status.ready_lanes,
            status.lanes
        );
        Ok(())
    })
    .await;
}
