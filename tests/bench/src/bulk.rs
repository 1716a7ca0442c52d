//! What a large transfer costs others: the time of small calls on its lane set, and the agents' own memory.

use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use laneway::{Access, Buffer, Export, Member, Operation, Peer};
use serde_json::json;

use crate::report::Row;
use laneway_tests::daemons::{Cluster, Role, rebuilds};

const MIB: usize = 1 << 20;
const GIB: usize = 1 << 30;
const PATIENCE: Duration = Duration::from_secs(300);

/// The p99 of 64 B calls, one at a time, with nothing beside them and then during writes of 1 GiB.
pub async fn calls(cluster: &Cluster) -> anyhow::Result<Vec<Row>> {
    const TARGET: Duration = Duration::from_millis(2);
    const WRITES: usize = 5;

    let rig = Rig::start(cluster, "bulk-calls").await?;
    let requests = rig.server.requests();
    std::thread::spawn(|| {
        for request in requests {
            // If this fails, so does the call.
            let _ = request.reply_with(64, |body, reply| reply.copy_from_slice(body));
        }
    });

    let (peer, write) = (rig.peer.clone(), Write::prepare(&rig, GIB)?);
    let measure = move || {
        // The first write waits for both agents to map the memory.
        write.start().wait()?;
        write.check()?;
        let (mut alone, mut beside, started) = (Vec::new(), Vec::new(), Instant::now());
        call_until(&peer, &mut alone, || started.elapsed() > Duration::from_secs(2))?;

        let started = Instant::now();
        for _ in 0..WRITES {
            let operation = write.start();
            call_until(&peer, &mut beside, || operation.is_done())?;
            operation.wait()?;
        }
        anyhow::Ok((alone, beside, (WRITES * GIB) as f64 / started.elapsed().as_secs_f64() / 1e9))
    };
    let (mut alone, mut beside, rate) = tokio::task::spawn_blocking(measure).await??;
    rig.stop(cluster).await?;

    let (count, alone, beside) = (beside.len(), p99(&mut alone), p99(&mut beside));
    let [alone_ms, beside_ms] = [alone, beside].map(|time| time.as_secs_f64() * 1000.0);
    let result =
        format!("p99 {beside_ms:.3} ms (of {count}), the write at {rate:.2} GB/s; with no write, p99 {alone_ms:.3} ms");
    let row = Row::new("64 B calls during a 1 GiB write on the same lane set", result);
    Ok(vec![row.target(format!("p99 under {} ms", TARGET.as_millis()), beside < TARGET)])
}

/// Makes at least one call.
fn call_until(peer: &Peer, times: &mut Vec<Duration>, done: impl Fn() -> bool) -> anyhow::Result<()> {
    let mut body = [0; 64];
    loop {
        body[..8].copy_from_slice(&(times.len() as u64).to_le_bytes());
        let sent = Instant::now();
        let reply = peer.call(0, &body).wait().context("a call failed")?;
        times.push(sent.elapsed());
        ensure!(*reply == body, "a reply is wrong");
        if done() {
            return Ok(());
        }
    }
}

/// By nearest rank. There are too many times to keep in order as they come.
fn p99(times: &mut [Duration]) -> Duration {
    *times.select_nth_unstable((times.len() * 99).div_ceil(100) - 1).1
}

/// Each agent's peak anonymous memory during a small write and a large one. Members' blocks are shared memory,
/// which the kernel counts apart.
pub async fn memory(cluster: &Cluster) -> anyhow::Result<Vec<Row>> {
    /// For the allocator's noise. It is 256 bytes for each MiB that the large write adds.
    const SLACK_KIB: u64 = 1024;

    let rig = Rig::start(cluster, "bulk-memory").await?;
    let pids = [cluster.agent_pid(Role::Caller)?, cluster.agent_pid(Role::Server)?];
    let mut peaks = [[0; 2]; 2];
    for (peaks, len) in peaks.iter_mut().zip([64 * MIB, 4 * GIB]) {
        let write = Write::prepare(&rig, len)?;
        let (operation, mut done) = (write.start(), false);
        while !done {
            tokio::time::sleep(Duration::from_millis(2)).await;
            done = operation.is_done();
            for (peak, pid) in peaks.iter_mut().zip(pids) {
                *peak = memory_kib(pid, "RssAnon:")?.max(*peak);
            }
        }
        operation.await?;
        write.check()?;
    }
    rig.stop(cluster).await?;

    let [small, large] = peaks;
    let met = small.iter().zip(large).all(|(small, large)| large <= small + SLACK_KIB);
    let text = |peaks: [u64; 2]| peaks.map(|kib| format!("{:.1}", kib as f64 / 1024.0)).join(" and ");
    let result = format!("{} MiB for 64 MiB; {} MiB for 4 GiB", text(small), text(large));
    let row = Row::new("Peak `RssAnon` of the sending and the receiving agent during a write", result);
    Ok(vec![row.target("Grows by at most 1 MiB", met)])
}

pub fn memory_kib(pid: u32, field: &str) -> anyhow::Result<u64> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status"))?;
    let value = status.lines().find_map(|line| line.strip_prefix(field)?.strip_suffix("kB"));
    Ok(value.with_context(|| format!("/proc/PID/status has no {field}"))?.trim().parse()?)
}

/// One caller and one server, on a transport with the default settings.
struct Rig {
    name: &'static str,
    caller: Member,
    server: Member,
    peer: Peer,
}

impl Rig {
    async fn start(cluster: &Cluster, name: &'static str) -> anyhow::Result<Self> {
        cluster.create_transport(name, [1; 2], json!({})).await?;
        let caller = cluster.join(name, Role::Caller, 0).await?.with_timeout(PATIENCE);
        let server = cluster.join(name, Role::Server, 0).await?;
        let peer = caller.peer(Role::Server.name(), 0).await?;
        cluster.ready_lane_sets(name, 1).await;
        Ok(Self { name, caller, server, peer })
    }

    async fn stop(self, cluster: &Cluster) -> anyhow::Result<()> {
        let rebuilt: u32 = cluster.ready_lane_sets(self.name, 1).await.iter().map(rebuilds).sum();
        ensure!(rebuilt == 0, "{rebuilt} lanes were rebuilt, with no fault but the transfer");
        self.caller.close();
        self.server.close();
        cluster.delete_transport(self.name).await
    }
}

/// A buffer of the caller's, and an export of the server's to write it to.
struct Write {
    caller: Member,
    source: Buffer,
    target: Export,
}

impl Write {
    fn prepare(rig: &Rig, len: usize) -> anyhow::Result<Self> {
        let source = rig.caller.alloc(len)?;
        // Each page differs from the others, and from what a smaller write left in the pool.
        for offset in (0..len).step_by(4096) {
            source.write_at(offset, &(len + offset).to_le_bytes());
        }
        let target = rig.server.export(rig.server.alloc(len)?, Access::READ_WRITE)?;
        Ok(Self { caller: rig.caller.clone(), source, target })
    }

    fn start(&self) -> Operation<Buffer> {
        self.caller.write(self.target.handle(), self.source.clone(), 0, None)
    }

    fn check(&self) -> anyhow::Result<()> {
        ensure!(**self.target.memory() == *self.source, "what was written differs from its source");
        Ok(())
    }
}
