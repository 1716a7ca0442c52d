//! Whether idle peers slow a call. They are the server's, and are members at the client's agent, so the library
//! and both agents have them.

use std::time::Duration;

use futures::future::try_join_all;
use rustix::process::{Resource, Rlimit, Signal, getrlimit, kill_process, setrlimit};

use super::job::{IDLE_PEERS, Job, NAME};
use super::{Comparison, Target, Unit};
use crate::idle_lanes::SETTLE;
use crate::report::Row;

const ROUNDS: usize = 21;

pub async fn measure() -> anyhow::Result<Vec<Row>> {
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })?;
    let spec = "requestSlotSize: 1Ki, responseSlotSize: 1Ki";
    let (crowded, alone) = (Job::serving("Tcp", spec).await?, Job::serving("Tcp", spec).await?);
    let join = |rank| laneway::join(NAME).socket(crowded.dev.socket("idle-0")).local_rank(rank).into_future();
    let members = try_join_all((0..IDLE_PEERS).map(join)).await?;
    crowded.dev.ready_lane_sets(members.len()).await;
    tokio::time::sleep(SETTLE).await;

    // The crowd's agents are stopped while the other job is timed, so that its heartbeats slow only its own calls.
    let signal = |signal| (0..2).try_for_each(|node| kill_process(crowded.dev.agent_pid(node), signal));
    let without = async || {
        signal(Signal::STOP)?;
        let run = alone.call_time("1s").await;
        signal(Signal::CONT)?;
        tokio::time::sleep(Duration::from_secs(1)).await;
        run
    };
    let what = "`Tcp` 64 B call with 512 idle peers";
    let comparison = Comparison { what, against: "none", unit: Unit::Microseconds, target: Target::AtMost(1.1) };
    Ok(vec![comparison.run(ROUNDS, async || crowded.call_time("1s").await, without).await?])
}
