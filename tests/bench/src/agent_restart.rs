//! From starting a new agent, as soon as SIGKILL has ended the old one, to the first reply that passes through it.
//! The caller's agent and the server's take turns.

use std::time::{Duration, Instant};

use crate::pair::Pair;
use crate::report::{Row, Samples};
use crate::traffic::Load;
use laneway_tests::daemons::{Cluster, Role};

pub async fn measure(cluster: &mut Cluster, faults: u32) -> anyhow::Result<Vec<Row>> {
    let mut pair = Pair::start(cluster, "agent-restart", Load::ONE_CALL).await?;
    let mut pauses = Samples::default();
    for (role, _) in Role::BOTH.into_iter().cycle().zip(0..faults) {
        cluster.kill_agent(role).await?;
        let start = Instant::now();
        cluster.start_agent(role)?;
        // The old agent may have delivered the reply to the one call in flight, so it is the next that counts.
        pauses.push(pair.traffic.reply_after(start, 1).await? - start);
        pair.rebuilt(2).await?;
    }
    pair.stop(cluster).await?;
    Ok(vec![Row::times_within("New agent process started to first reply", &pauses, Duration::from_secs(1))])
}
