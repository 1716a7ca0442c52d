//! Message rates and bandwidths on this machine.

use std::hint::black_box;
use std::time::{Duration, Instant};

use laneway_ipc::SharedMemory;

use super::Target::AtLeast;
use super::Unit::{Gigabytes, MillionsASecond};
use super::job::Job;
use super::peers::{MIB, UCX_TCP, UCX_TUNED_TCP, iperf, ucx, ucx_bulk};
use super::{Comparison, ROUNDS, Run, best, in_turn};
use crate::report::Row;

/// Bandwidth on a shared machine swings by half from one second to the next.
const BANDWIDTH_ROUNDS: usize = 15;
const IPERF_FLAGS: [&str; 3] = ["--length 128K", "--length 1M", "--length 256K --parallel 2"];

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
    const TESTS: [(&str, &str); 2] = [("write", "ucp_put_bw"), ("read", "ucp_get")];
    let job = Job::serving("Tcp", "").await?;
    let flags = "--sizes 1Mi --in-flight 32 --buffers 1 --duration 300ms";
    let sides = in_turn(BANDWIDTH_ROUNDS, 5 + IPERF_FLAGS.len(), async |side| match side {
        0 | 1 => job.bandwidth(&format!("--tests {} {flags}", TESTS[side].0)).await,
        2 | 3 => ucx_bulk(UCX_TUNED_TCP, TESTS[side - 2].1).await,
        4 => iperf("--length 1M --zerocopy").await,
        _ => iperf(IPERF_FLAGS[side - 5]).await,
    })
    .await?;
    let mut rows = Vec::new();
    for (index, (test, peer)) in TESTS.into_iter().enumerate() {
        let what = &format!("`Tcp` 1 MiB {test}");
        for (against, theirs, least) in [
            ("iperf3", best(&sides[5..]), 0.95),
            ("iperf3 sending with no copy", &sides[4], 0.95),
            (&format!("UCX `{peer}` tuned"), &sides[2 + index], 1.0),
        ] {
            rows.push(Comparison { what, against, unit: Gigabytes, target: AtLeast(least) }.of(&sides[index], theirs));
        }
    }
    Ok(rows)
}

pub async fn scattered() -> anyhow::Result<Vec<Row>> {
    let (job, mut rows) = (Job::serving("Tcp", "").await?, Vec::new());
    for test in ["write", "read"] {
        let what = &format!("`Tcp` `{test}_many` of 8,192 shuffled pages of 16 KiB");
        let against = &format!("one {test} of 128 MiB");
        let run = async |how: &str| job.bandwidth(&format!("--tests {test}{how} --in-flight 1 --duration 500ms")).await;
        let comparison = Comparison { what, against, unit: Gigabytes, target: AtLeast(0.95) };
        let ours = async || run("_many --sizes 16Ki").await;
        rows.push(comparison.run(BANDWIDTH_ROUNDS, ours, async || run(" --sizes 128Mi").await).await?);
    }
    for (what, is_read) in [("from", true), ("to", false)] {
        let what = &format!("For comparison, memcpy {what} those pages");
        let sides = in_turn(BANDWIDTH_ROUNDS, 2, async |side| copy_pages([16 << 10, 512 << 10][side], is_read)).await?;
        let comparison = Comparison { what, against: "memcpy in a row", unit: Gigabytes, target: AtLeast(0.95) };
        rows.push(Row { lead: None, target: None, ..comparison.of(&sides[0], &sides[1]) });
    }
    Ok(rows)
}

/// Between 128 MiB and a buffer that stays in the cache, as the agent and the kernel copy. Small pages are shuffled.
fn copy_pages(page: usize, is_read: bool) -> Run {
    const SIZE: usize = 128 * MIB;
    let (memory, _) = SharedMemory::create("bench", SIZE)?;
    let mut places = Vec::from_iter((0..SIZE).step_by(page));
    if page < 512 << 10 {
        fastrand::shuffle(&mut places);
    }
    let (mut buffer, start) = (vec![1; 2 * MIB], Instant::now());
    for (&place, at) in places.iter().zip((0..2 * MIB).step_by(page).cycle()) {
        let cached = black_box(&mut buffer[at..at + page]);
        if is_read { memory.read(place, cached) } else { memory.write(place, cached) }
    }
    Ok((SIZE as f64 / start.elapsed().as_secs_f64(), format!("{page} bytes at a time")))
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
    let jobs = [
        ("", Job::serving("Local", "").await?),
        (
            " with 256 slots",
            Job::serving("Local", "lanes: 1, slotsPerLane: 256, requestSlotSize: 64, responseSlotSize: 64").await?,
        ),
    ];
    let sides = in_turn(ROUNDS, jobs.len() + 1, async |side| match jobs.get(side) {
        Some((_, job)) => job.rate("--tests call --sizes 64 --in-flight 256").await,
        None => ucx("UCX_TLS=sm,self", "-t ucp_am_bw -s 64 -n 5000000", 1.0).await,
    })
    .await?;
    let row = |((how, _), ours): (&(&str, Job), _)| {
        let (what, against) = (&format!("`Local` 64 B calls, pipelined{how}"), "UCX `ucp_am_bw`, one way");
        Comparison { what, against, unit: MillionsASecond, target: AtLeast(0.15) }.of(ours, &sides[jobs.len()])
    };
    Ok(jobs.iter().zip(&sides).map(row).collect())
}
