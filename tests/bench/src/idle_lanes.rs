//! The processor time and memory of an agent that holds one end of many idle lanes.

use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use futures::future::try_join_all;
use serde_json::json;

use crate::bulk::memory_kib;
use crate::report::Row;
use laneway_tests::daemons::{Cluster, Role, rebuilds};

const LANES: u32 = 4;
/// Heartbeats take this long to slow down to their idle rate.
pub const SETTLE: Duration = Duration::from_secs(5);
const WINDOWS: usize = 5;
const WINDOW: Duration = Duration::from_secs(3);

pub async fn measure(cluster: &Cluster) -> anyhow::Result<Vec<Row>> {
    let ((few, few_text), mebibytes) = idle(cluster, 5).await?;
    let ((many, many_text), _) = idle(cluster, 16).await?;
    Ok(vec![
        Row::new("An agent with 100 idle lanes", format!("{few_text}; {mebibytes:.1} MiB besides member memory"))
            .target("Under 2%; under 50 MiB", few < 2.0 && mebibytes < 50.0),
        Row::new("An agent with 1,024 idle lanes", many_text).target("Under a core", many < 100.0),
    ])
}

/// Connects that many members to as many. Gives the larger share of a core of the two agents, and the larger memory.
async fn idle(cluster: &Cluster, members: u32) -> anyhow::Result<((f64, String), f64)> {
    let name = &format!("idle-{members}");
    cluster.create_transport(name, [members; 2], json!({"lanes": LANES})).await?;
    let ranks = Role::BOTH.into_iter().flat_map(|role| (0..members).map(move |rank| (role, rank)));
    let joined = try_join_all(ranks.map(|(role, rank)| cluster.join(name, role, rank))).await?;
    let count = (members * members) as usize;
    let rebuilt = async || cluster.ready_lane_sets(name, count).await.iter().map(rebuilds).sum::<u32>();
    let rebuilt_before = rebuilt().await;
    tokio::time::sleep(SETTLE).await;

    let pids = [cluster.agent_pid(Role::Caller)?, cluster.agent_pid(Role::Server)?];
    let used = || anyhow::Ok([processor_seconds(pids[0])?, processor_seconds(pids[1])?]);
    let mut shares = [0.0; WINDOWS];
    for share in &mut shares {
        let (before, start) = (used()?, Instant::now());
        tokio::time::sleep(WINDOW).await;
        let (after, length) = (used()?, start.elapsed().as_secs_f64());
        *share = (after[0] - before[0]).max(after[1] - before[1]) / length * 100.0;
    }
    shares.sort_by(f64::total_cmp);
    let share = (
        shares[WINDOWS / 2],
        format!("{:.1}% of a core ({:.1} to {:.1})", shares[WINDOWS / 2], shares[0], shares[WINDOWS - 1]),
    );
    let own = |pid| anyhow::Ok(memory_kib(pid, "RssAnon:")? + memory_kib(pid, "RssFile:")?);
    let kib = own(pids[0])?.max(own(pids[1])?);
    ensure!(rebuilt().await == rebuilt_before, "an idle lane was rebuilt");

    drop(joined);
    cluster.delete_transport(name).await?;
    Ok((share, kib as f64 / 1024.0))
}

/// In user and kernel mode, of all its threads.
pub fn processor_seconds(pid: u32) -> anyhow::Result<f64> {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat"))?;
    let (_, fields) = stat.rsplit_once(") ").context("/proc/PID/stat names no command")?;
    let ticks = fields.split(' ').skip(11).take(2).map(str::parse::<f64>).sum::<Result<f64, _>>()?;
    Ok(ticks / rustix::param::clock_ticks_per_second() as f64)
}
