//! Message rates and bandwidths on this machine.

use std::hint::black_box;
use std::time::{Duration, Instant};

use laneway_ipc::SharedMemory;

use super::Target::AtLeast;
use super::Unit::{Gigabytes, MillionsASecond};
use super::job::Job;
use super::peers::ucx;
use super::{Comparison, ROUNDS, Run};
use crate::report::Row;

const MIB: usize = 1 << 20;
/// Bandwidth on a shared machine swings by half from one second to the next.
const BANDWIDTH_ROUNDS: usize = 15;
const UCX_TCP: &str = "UCX_TLS=tcp UCX_NET_DEVICES=lo";
const UCX_TUNED_TCP: &str = "UCX_TLS=tcp UCX_NET_DEVICES=lo UCX_TCP_TX_SEG_SIZE=256K UCX_TCP_RX_SEG_SIZE=256K";

pub async fn tcp_messages() -> anyhow::Result<Vec<Row>> {
    let job = Job::serving("Tcp", "lanes: 1, slotsPerLane: 16").await?;
    let comparison = Comparison {
        what: "`Tcp` 64 B messages, pipelined",
        against: "UCX `tag_bw`",
        unit: MillionsASecond,
        target: AtLeast(5.0),
    };
    let ours = async || job.rate("--tests send --sizes 64 --in-flight 4096").await;
    Ok(vec![comparison.run(ROUNDS, ours, async || ucx(UCX_TCP, "-t tag_bw -s 64 -n 150000", 1.0).await).await?])
}

pub async fn tcp_bulk() -> anyhow::Result<Vec<Row>> {
    let (job, mut rows) = (Job::serving("Tcp", "lanes: 1").await?.pinned()?, Vec::new());
    for (test, peer, target) in [("write", "ucp_put_bw", 1.0), ("read", "ucp_get", 2.5)] {
        for (how, variables) in [("at its defaults", UCX_TCP), ("tuned", UCX_TUNED_TCP)] {
            let (what, against) = (&format!("`Tcp` 1 MiB {test}"), &format!("UCX `{peer}` {how}"));
            let ours = async || {
                job.bandwidth(&format!("--tests {test} --sizes 1Mi --in-flight 32 --buffers 1 --duration 300ms")).await
            };
            let theirs = async || ucx(variables, &format!("-t {peer} -s {MIB} -O 32 -n 1000 -w 100"), MIB as f64).await;
            rows.push(
                Comparison { what, against, unit: Gigabytes, target: AtLeast(target) }
                    .run(BANDWIDTH_ROUNDS, ours, theirs)
                    .await?,
            );
        }
    }
    Ok(rows)
}

pub async fn scattered() -> anyhow::Result<Vec<Row>> {
    let job = Job::serving("Tcp", "lanes: 1").await?;
    let what = "`Tcp` `write_many` of 4,096 scattered 32 KiB pages";
    let comparison = Comparison { what, against: "one write of 128 MiB", unit: Gigabytes, target: AtLeast(0.9) };
    let ours = async || job.bandwidth("--tests write_many --sizes 32Ki --in-flight 1 --duration 500ms").await;
    Ok(vec![
        comparison
            .run(BANDWIDTH_ROUNDS, ours, async || {
                job.bandwidth("--tests write --sizes 128Mi --in-flight 1 --duration 500ms").await
            })
            .await?,
    ])
}

pub async fn local_bulk() -> anyhow::Result<Vec<Row>> {
    const IN_FLIGHT: usize = 64;
    let job = Job::serving("Local", "lanes: 1").await?;
    let comparison =
        Comparison { what: "`Local` 1 MiB write", against: "memcpy", unit: Gigabytes, target: AtLeast(0.9) };
    let ours = async || job.bandwidth(&format!("--tests write --sizes 1Mi --in-flight {IN_FLIGHT}")).await;
    Ok(vec![comparison.run(BANDWIDTH_ROUNDS, ours, async || memcpy(IN_FLIGHT)).await?])
}

fn memcpy(mebibytes: usize) -> Run {
    let [from, to] = [1, 2].map(|byte| {
        let (memory, _) = SharedMemory::create("bench", mebibytes * MIB)?;
        memory.view_mut(0..mebibytes * MIB).fill(byte);
        anyhow::Ok(memory)
    });
    let (from, to, start, mut copies) = (from?, to?, Instant::now(), 0);
    while start.elapsed() < Duration::from_secs(1) {
        let at = copies % mebibytes * MIB;
        black_box(&to).write(at, from.view(at..at + MIB));
        copies += 1;
    }
    let settings = format!("1 MiB at a time, between two memfds of {mebibytes} MiB");
    Ok(((copies * MIB) as f64 / start.elapsed().as_secs_f64(), settings))
}

pub async fn local_calls() -> anyhow::Result<Vec<Row>> {
    let job = Job::serving("Local", "lanes: 1, slotsPerLane: 256, requestSlotSize: 64, responseSlotSize: 64").await?;
    let (what, against) = ("`Local` 64 B calls, pipelined", "UCX `ucp_am_bw`, one way");
    let ours = async || job.rate("--tests call --sizes 64 --in-flight 256").await;
    let theirs = async || ucx("UCX_TLS=sm,self", "-t ucp_am_bw -s 64 -n 5000000", 1.0).await;
    Ok(vec![Comparison { what, against, unit: MillionsASecond, target: AtLeast(0.4) }.run(ROUNDS, ours, theirs).await?])
}
