//! Whether idle peers slow a call. They are the server's, and are members at the client's agent, so the library
//! and both agents have them.

use std::time::Duration;

use futures::future::try_join_all;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::job::{IDLE_PEERS, Job, NAME};
use super::{Comparison, ROUNDS, Target, Unit};
use crate::idle_lanes::SETTLE;
use crate::report::Row;

pub async fn measure() -> anyhow::Result<Vec<Row>> {
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })?;
    let job = Job::serving("Tcp", "requestSlotSize: 1Ki, responseSlotSize: 1Ki").await?;
    let crowded = async || {
        let join = |rank| laneway::join(NAME).socket(job.dev.socket("idle-0")).local_rank(rank).into_future();
        let members = try_join_all((0..IDLE_PEERS).map(join)).await?;
        job.dev.ready_lane_sets(members.len()).await;
        tokio::time::sleep(SETTLE).await;
        let run = job.call_time("2s").await;
        drop(members);
        job.dev.ready_lane_sets(0).await;
        tokio::time::sleep(Duration::from_secs(1)).await;
        run
    };
    let what = "`Tcp` 64 B call with 512 idle peers";
    let comparison = Comparison { what, against: "none", unit: Unit::Microseconds, target: Target::AtMost(1.1) };
    Ok(vec![comparison.run(ROUNDS, crowded, async || job.call_time("2s").await).await?])
}
