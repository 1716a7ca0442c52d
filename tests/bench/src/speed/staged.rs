//! Staged exports beside zero-copy ones, and the memory that the copies take.
//!
//! Both members are threads of this process.

use std::time::{Duration, Instant};

use anyhow::ensure;
use laneway::{Access, List, Member, Memory};

use super::job::{Job, NAME};
use super::{Comparison, ROUNDS, Run, Target, Unit};
use crate::report::Row;

const MIB: usize = 1 << 20;
const LEN: usize = 256 * MIB;
const EACH_ROUND: u32 = 4;

struct Pair {
    owner: Member,
    user: Member,
    job: Job,
}

impl Pair {
    async fn start() -> anyhow::Result<Self> {
        let job = Job::start("Tcp", "lanes: 1").await;
        let join = |pod| laneway::join(NAME).socket(job.dev.socket(pod)).local_rank(0);
        let owner = join("server-0").await?;
        let user = join("client-0").await?;
        user.peer("server", 0).await?;
        Ok(Self { owner, user, job })
    }

    /// The first transfer warms both ends, and is not timed.
    fn rate<M: Memory>(&self, handle: &[u8], mut memory: M, write: bool, settings: &str) -> Run {
        let mut start = Instant::now();
        for round in 0..=EACH_ROUND {
            memory = if write { self.user.write(handle, memory, 0, None) } else { self.user.read(handle, memory, 0) }
                .wait()?;
            if round == 0 {
                start = Instant::now();
            }
        }
        let rate = f64::from(EACH_ROUND) * LEN as f64 / start.elapsed().as_secs_f64();
        Ok((rate, format!("{}; {settings}", self.job.settings)))
    }
}

pub async fn measure() -> anyhow::Result<Vec<Row>> {
    let mut rows = Vec::new();
    let pair = Pair::start().await?;
    let staged = pair.owner.export(vec![1; LEN], Access::READ_WRITE)?;
    let direct = pair.owner.export(pair.owner.alloc(LEN)?, Access::READ_WRITE)?;
    let buffer = pair.user.alloc(LEN)?;
    for (verb, write) in [("read", false), ("write", true)] {
        for (ours, is_ordinary) in [("the pool", false), ("ordinary memory", true)] {
            let what = format!("`Tcp` 256 MiB {verb} of a staged export, with {ours} at the user");
            let comparison =
                Comparison { what: &what, against: "no copy", unit: Unit::Gigabytes, target: Target::AtLeast(0.6) };
            let with_copies = async || match is_ordinary {
                true => pair.rate(staged.handle(), vec![1; LEN], write, "a Vec at each end"),
                false => pair.rate(staged.handle(), buffer.clone(), write, "a Vec at the owner, a Buffer at the user"),
            };
            let without = async || pair.rate(direct.handle(), buffer.clone(), write, "a Buffer at each end");
            rows.push(comparison.run(ROUNDS, with_copies, without).await?);
        }
    }
    drop((staged, direct, buffer, pair));
    rows.push(copy_memory().await?);
    Ok(rows)
}

/// All that a new member's pool holds is for its copies.
async fn copy_memory() -> anyhow::Result<Row> {
    let mut peaks = Vec::new();
    for (tensors, len) in [(1, LEN), (10_000, LEN), (1, 16 * LEN), (10_000, 16 * LEN)] {
        let Pair { owner, user, job: _job } = &Pair::start().await?;
        let list = |byte| List(vec![vec![byte; len / tensors]; tensors]);
        let export = owner.export(list(1), Access::READ)?;
        let read = user.read(export.handle(), list(0), 0);
        let mut peak = 0;
        while !read.is_done() {
            peak = peak.max(owner.stats().pool_bytes).max(user.stats().pool_bytes);
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        ensure!(read.await?.0.iter().all(|part| part.iter().all(|&byte| byte == 1)), "the data is wrong");
        peaks.push(peak >> 20);
    }
    let what = "The larger pool of two members, during a staged read of 256 MiB or 4 GiB as 1 or 10,000 tensors";
    let result = peaks.iter().map(u64::to_string).collect::<Vec<_>>().join(", ") + " MiB";
    Ok(Row::new(what, result).target("Under 64 MiB", peaks.iter().all(|&peak| peak < 64)))
}
