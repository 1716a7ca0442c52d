//! Internal to Laneway: the benchmarks of docs/performance.md, one module for each.
//!
//! They run in a network namespace of their own, against a real API server, operator and agents. Progress goes to
//! standard error, and one Markdown table to standard output. A missed target is reported, and is not an error.

mod agent_restart;
mod bulk;
mod cluster;
mod failover;
mod false_alarms;
mod idle_lanes;
mod pair;
mod rebuild;
mod report;
mod traffic;

use anyhow::{Context, bail, ensure};
use clap::{Parser, ValueEnum};
use laneway_tests::faults::{self, Network};
use tokio::signal::unix::{SignalKind, signal};

use crate::cluster::Cluster;
use crate::failover::Fault;
use crate::report::Row;

/// Measures Laneway over Tcp on this machine. It needs root, and the lab of docs/testing.md.
#[derive(Parser)]
struct Args {
    /// What to measure [default: everything]
    names: Vec<Name>,
    /// Faults for each row
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u32).range(1..))]
    faults: u32,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Name {
    /// The longest gap in replies when a lane is reset
    Reset,
    /// The same when it silently drops everything
    Silence,
    /// Dirty to Ready again
    Rebuild,
    /// From the start of a new agent to the first reply
    AgentRestart,
    /// Lanes rebuilt for no reason on a busy machine
    FalseAlarms,
    /// The processor time that idle lanes take
    IdleLanes,
    /// The agents' own memory during a small write and a large one, which needs 8 GiB
    BulkMemory,
    /// Small calls during a large write
    BulkCalls,
}

fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    ensure!(rustix::process::geteuid().is_root(), "the benchmarks need root: run `make bench`");
    let rows = faults::isolated(async |network| {
        // The API server would outlive a process that a signal ends.
        let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        tokio::select! {
            rows = measure(&args, network) => rows,
            _ = interrupt.recv() => bail!("interrupted"),
            _ = terminate.recv() => bail!("terminated"),
        }
    })?;
    print!("{}", report::table(&rows));
    Ok(())
}

async fn measure(args: &Args, network: &Network) -> anyhow::Result<Vec<Row>> {
    let mut cluster = Cluster::start().await?;
    let (mut rows, faults) = (Vec::new(), args.faults);
    for name in if args.names.is_empty() { Name::value_variants() } else { &args.names } {
        eprintln!("measuring {name:?}");
        let measured = match name {
            Name::Reset => failover::measure(&cluster, network, Fault::Reset, faults).await,
            Name::Silence => failover::measure(&cluster, network, Fault::Silence, faults).await,
            Name::Rebuild => rebuild::measure(&cluster, network, faults).await,
            Name::AgentRestart => agent_restart::measure(&mut cluster, faults).await,
            Name::FalseAlarms => false_alarms::measure(&cluster).await,
            Name::IdleLanes => idle_lanes::measure(&cluster).await,
            Name::BulkMemory => bulk::memory(&cluster).await,
            Name::BulkCalls => bulk::calls(&cluster).await,
        };
        rows.extend(
            measured.inspect_err(|_| cluster.print_logs()).with_context(|| format!("cannot measure {name:?}"))?,
        );
    }
    Ok(rows)
}
