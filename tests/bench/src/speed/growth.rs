//! Whether a member's cost for each call, buffer, receive or peer grows with their number.
//!
//! The members are threads of this process, and the cost is its processor time. The agents' is left out.

use std::time::Duration;

use anyhow::ensure;
use futures::future::try_join_all;
use laneway::{Member, Peer};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::time::{ClockId, clock_gettime};

use super::job::{Job, NAME};
use super::{Comparison, Run, Target, Unit};
use crate::report::Row;

const ROUNDS: usize = 5;
const FEW: u32 = 20_000;
const FEW_PEERS: u32 = 25;

/// The processor time of `work`, divided by `count`.
async fn cost_of_each(count: u32, work: impl Future<Output = anyhow::Result<()>>) -> Run {
    let used = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime));
    let before = used()?;
    work.await?;
    Ok(((used()? - before).as_secs_f64() / f64::from(count), String::new()))
}

/// Laneway is its own peer here, so these rows stay out of the chart and of the table of settings.
fn row(row: Row) -> Row {
    Row { settings: Vec::new(), lead: None, ..row }
}

async fn tenfold(what: &str, few: u32, work: impl AsyncFn(u32) -> anyhow::Result<()>) -> anyhow::Result<Row> {
    let what = format!("The cost of each of {} {what}", 10 * few);
    let against = format!("each of {few}");
    let comparison =
        Comparison { what: &what, against: &against, unit: Unit::Microseconds, target: Target::AtMost(1.5) };
    let many = async || cost_of_each(10 * few, work(10 * few)).await;
    comparison.run(ROUNDS, many, async || cost_of_each(few, work(few)).await).await.map(row)
}

struct Pair {
    client: Member,
    server: Member,
    to_server: Peer,
    job: Job,
}

impl Pair {
    async fn start() -> anyhow::Result<Self> {
        let job = Job::start("Tcp", "requestSlotSize: 1Ki, responseSlotSize: 1Ki").await;
        let join = |pod| laneway::join(NAME).socket(job.dev.socket(pod)).local_rank(0);
        let client = join("client-0").await?;
        let server = join("server-0").await?;
        let requests = server.requests();
        std::thread::spawn(move || requests.map(|request| request.reply(&[])).all(|replied| replied.is_ok()));
        Ok(Self { to_server: client.peer("server", 0).await?, client, server, job })
    }

    async fn calls(&self, count: u32) -> anyhow::Result<()> {
        let calls: Vec<_> = (0..count).map(|_| self.to_server.call(0, &[0; 64])).collect();
        for call in calls {
            call.wait()?;
        }
        Ok(())
    }

    async fn awaited_call(&self) -> Run {
        cost_of_each(2000, async {
            for _ in 0..2000 {
                self.to_server.call(0, &[0; 64]).await?;
            }
            Ok(())
        })
        .await
    }

    /// Every other buffer is freed, and larger ones that fit no gap are taken.
    async fn buffers(&self, count: u32) -> anyhow::Result<()> {
        let small = (0..count).map(|_| self.client.alloc(64)).collect::<Result<Vec<_>, _>>()?;
        let kept: Vec<_> = small.into_iter().step_by(2).collect();
        let larger = kept.iter().map(|_| self.client.alloc(128)).collect::<Result<Vec<_>, _>>()?;
        drop(larger);
        Ok(())
    }

    /// The messages come for the newest receive first.
    async fn receives(&self, count: u32) -> anyhow::Result<()> {
        let receives: Vec<_> = (0..count).map(|tag| self.server.recv(tag.into())).collect();
        let sends: Vec<_> = (0..count).rev().map(|tag| self.to_server.send(tag.into(), &[])).collect();
        for send in sends {
            send.wait()?;
        }
        for (tag, receive) in (0..).zip(receives) {
            ensure!(receive.wait()?.tag() == tag, "a message went to the wrong receive");
        }
        Ok(())
    }

    /// The server waits for each peer, and each joins, calls it and leaves.
    async fn peers(&self, count: u32) -> anyhow::Result<()> {
        let join = |rank| laneway::join(NAME).socket(self.job.dev.socket("idle-0")).local_rank(rank).into_future();
        let members = try_join_all((0..count).map(join)).await?;
        try_join_all(members.iter().map(|member| self.server.peer_by_id(member.id()))).await?;
        for member in &members {
            member.peer("server", 0).await?.call(0, &[]).await?;
        }
        drop(members);
        self.job.dev.ready_lane_sets(1).await;
        Ok(())
    }
}

impl Drop for Pair {
    fn drop(&mut self) {
        self.server.close();
    }
}

pub async fn measure() -> anyhow::Result<Vec<Row>> {
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })?;
    let used = Pair::start().await?;
    let mut rows = vec![
        tenfold("calls in flight", FEW, async |count| used.calls(count).await).await?,
        tenfold("live buffers", FEW, async |count| used.buffers(count).await).await?,
        tenfold("posted receives", FEW, async |count| used.receives(count).await).await?,
        tenfold("peers", FEW_PEERS, async |count| used.peers(count).await).await?,
    ];
    let fresh = Pair::start().await?;
    let comparison = Comparison {
        what: "The cost of an awaited call after all that",
        against: "one between new members",
        unit: Unit::Microseconds,
        target: Target::AtMost(1.2),
    };
    let afterwards =
        comparison.run(3 * ROUNDS, async || used.awaited_call().await, async || fresh.awaited_call().await);
    rows.push(row(afterwards.await?));
    Ok(rows)
}
