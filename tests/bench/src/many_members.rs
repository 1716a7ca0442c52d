//! The memory of an agent with many members, against one with a tenth of them.

use futures::{StreamExt, TryStreamExt, stream};
use serde_json::json;

use crate::bulk::memory_kib;
use crate::report::Row;
use laneway_tests::daemons::{Cluster, Role};

pub async fn measure(cluster: &mut Cluster) -> anyhow::Result<Vec<Row>> {
    let few = mebibytes(cluster, 100).await?;
    let many = mebibytes(cluster, 1000).await?;
    let result = format!("{:.1}x ({many:.1} against {few:.1} MiB)", many / few);
    Ok(vec![Row::new("An agent's heap with 1,000 members, against 100", result).target("12x", many <= 12.0 * few)])
}

/// What a new agent gains by that many members, each of which has a lane to one server.
async fn mebibytes(cluster: &mut Cluster, members: u32) -> anyhow::Result<f64> {
    cluster.kill_agent(Role::Caller).await?;
    cluster.start_agent(Role::Caller)?;
    let (cluster, name) = (&*cluster, &format!("members-{members}"));
    let spec = json!({"lanes": 1, "slotsPerLane": 1, "requestSlotSize": 256, "responseSlotSize": 256});
    cluster.create_transport(name, [members + 1, 1], spec).await?;
    let first = [cluster.join(name, Role::Server, 0).await?, cluster.join(name, Role::Caller, members).await?];
    cluster.ready_lane_sets(name, 1).await;
    let heap = || memory_kib(cluster.agent_pid(Role::Caller)?, "RssAnon:");
    let before = heap()?;

    let joins = stream::iter(0..members).map(|rank| cluster.join(name, Role::Caller, rank));
    let joined: Vec<_> = joins.buffered(16).try_collect().await?;
    cluster.ready_lane_sets(name, members as usize + 1).await;
    let gain = heap()?.saturating_sub(before);
    drop((first, joined));
    cluster.delete_transport(name).await?;
    Ok(gain as f64 / 1024.0)
}
