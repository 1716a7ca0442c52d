//! The processor time of an agent that holds one end of 1,024 idle lanes.

use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use futures::future::try_join_all;
use serde_json::json;

use crate::cluster::{Cluster, Role, rebuilds};
use crate::report::Row;

const NAME: &str = "idle";
/// Of each role, all connected.
const MEMBERS: u32 = 16;
const LANES: u32 = 4;
/// Heartbeats take this long to slow down to their idle rate.
const SETTLE: Duration = Duration::from_secs(5);
const LENGTH: Duration = Duration::from_secs(10);

pub async fn measure(cluster: &Cluster) -> anyhow::Result<Vec<Row>> {
    cluster.create_transport(NAME, MEMBERS, json!({"lanes": LANES})).await?;
    let ranks = Role::BOTH.into_iter().flat_map(|role| (0..MEMBERS).map(move |rank| (role, rank)));
    let members = try_join_all(ranks.map(|(role, rank)| cluster.join(NAME, role, rank))).await?;
    let count = (MEMBERS * MEMBERS) as usize;
    let rebuilt = async || cluster.ready_lane_sets(NAME, count).await.iter().map(rebuilds).sum::<u32>();
    let rebuilt_before = rebuilt().await;
    tokio::time::sleep(SETTLE).await;

    let pids = [cluster.agent_pid(Role::Caller)?, cluster.agent_pid(Role::Server)?, std::process::id()];
    let used = || pids.into_iter().map(processor_seconds).collect::<anyhow::Result<Vec<_>>>();
    let (before, start) = (used()?, Instant::now());
    tokio::time::sleep(LENGTH).await;
    let (after, length) = (used()?, start.elapsed().as_secs_f64());
    let [caller, server, of_members] = [0, 1, 2].map(|index| (after[index] - before[index]) / length * 100.0);
    ensure!(rebuilt().await == rebuilt_before, "an idle lane was rebuilt");

    drop(members);
    cluster.delete_transport(NAME).await?;
    let (agent, lanes) = (caller.max(server), MEMBERS * MEMBERS * LANES);
    let result = format!("{agent:.1}% of a core (all {} members: {of_members:.1}%)", 2 * MEMBERS);
    Ok(vec![
        Row::new(format!("The busier agent, with {lanes} idle lanes"), result).target("Under a core", agent < 100.0),
    ])
}

/// In user and kernel mode, of all its threads.
fn processor_seconds(pid: u32) -> anyhow::Result<f64> {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat"))?;
    let (_, fields) = stat.rsplit_once(") ").context("/proc/PID/stat names no command")?;
    let ticks = fields.split(' ').skip(11).take(2).map(str::parse::<f64>).sum::<Result<f64, _>>()?;
    Ok(ticks / rustix::param::clock_ticks_per_second() as f64)
}
