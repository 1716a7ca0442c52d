//! Internal to Laneway: the benchmarks of docs/performance.md, one module for each.
//!
//! They run in a network namespace of their own, against the real operator and agents. Progress goes to
//! standard error, and Markdown tables to standard output. A missed target is reported, and is not an error.

mod agent_restart;
mod bulk;
mod failover;
mod fairness;
mod false_alarms;
mod idle_lanes;
mod large_job;
mod many_members;
mod model;
mod pair;
mod quota;
mod rebuild;
mod report;
mod restart_many;
mod scale;
mod speed;
mod traffic;
mod upgrade;

use std::path::PathBuf;

use anyhow::{Context, bail, ensure};
use clap::{Parser, ValueEnum};
use laneway_tests::faults::{self, Network};
use tokio::signal::unix::{SignalKind, signal};

use crate::failover::Fault;
use crate::model::Case;
use crate::report::Row;
use laneway_tests::daemons::Cluster;

/// Measures Laneway on this machine. It needs root, and the lab of docs/testing.md.
#[derive(Parser)]
struct Args {
    /// What to measure [default: everything]
    names: Vec<Name>,
    /// Faults for each row
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u32).range(1..))]
    faults: u32,
    /// An interpreter that has the laneway package and NumPy
    #[arg(long, value_name = "PATH", default_value = "python3")]
    python: PathBuf,
    /// Draw the comparisons in this SVG file
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
    #[arg(long, hide = true)]
    part: Option<Part>,
    #[arg(long, hide = true)]
    on_model: Option<Case>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Name {
    /// From a member to its agent and back
    Ring,
    /// The instructions and allocations of a call and of a scattered page on Verbs
    Counted,
    /// Verbs beside perftest and UCX, on Soft-RoCE
    Guest,
    /// Small messages beside UCX
    TcpMessages,
    /// Reads and writes beside iperf3 and UCX
    TcpBulk,
    /// One call at a time beside gRPC
    TcpCall,
    /// Scattered pages beside one transfer
    Scattered,
    /// Local writes beside memcpy
    LocalBulk,
    /// Local calls beside UCX
    LocalCalls,
    /// laneway-ps beside the same store behind gRPC
    Store,
    /// A call with 512 idle peers and with none
    IdlePeers,
    /// Ten times the calls in flight, buffers, posted receives and peers
    Growth,
    /// The Python package beside the Rust library
    Python,
    /// Exports of ordinary memory beside those with no copy, and the memory of the copies, which needs 9 GiB
    Staged,
    /// laneway.torch beside gloo, on a real model
    Weights,
    /// The NIXL backend beside UCX's, and beside Mooncake
    Nixl,
    /// On the model device: registering a 64 GiB GPU pool, and its first transfers
    ModelPool,
    /// On the model device: rebuilds in pauses of the whole fabric
    ModelPauses,
    /// On the model device: the longest gap in replies when a rail dies
    ModelDeadRail,
    /// On the model device: the bandwidth with one of eight rails down, and after its repair
    ModelBandwidth,
    /// On the model device: a fence with many bound windows, and with none
    ModelFence,
    /// The longest gap in replies when a lane is reset
    Reset,
    /// The same when it silently drops everything
    Silence,
    /// Dirty to carrying again, with the API server up and away
    Rebuild,
    /// From the start of a new agent to the first reply
    AgentRestart,
    /// The same with 1,600 lane sets, to the last reply, beside the release, which it builds
    RestartMany,
    /// The pause of `helm upgrade` on real nodes, beside the release, which it builds
    Upgrade,
    /// Lanes rebuilt for no reason on a busy machine
    FalseAlarms,
    /// The processor time and memory that idle lanes take
    IdleLanes,
    /// An agent's heap with 1,000 members and with 100
    ManyMembers,
    /// The agents' own memory during a small write and a large one, which needs 8 GiB
    BulkMemory,
    /// Small calls during a large write
    BulkCalls,
    /// Bringing up 1,024 clients and 16 shards on eight agents, beside an eighth of that
    LargeJob,
    /// The operator's processor time for ten times the lane sets, with a limit on every namespace
    Quota,
    /// Repairs while another namespace's job starts, under the chart's service accounts
    Fairness,
    /// Bringing up 512 lane sets
    Scale,
    /// The same, and then 5,120, which takes ten minutes and is left out unless it is named
    ScaleTenfold,
}

/// What the benchmarks start this program again as.
#[derive(Clone, Copy, ValueEnum)]
enum Part {
    Counted,
    GrpcEcho,
    GrpcStore,
    Guest,
}

fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    match args.part {
        Some(Part::Counted) => return speed::counted::work_inside(),
        Some(Part::GrpcEcho) => return speed::grpc::serve(false),
        Some(Part::GrpcStore) => return speed::grpc::serve(true),
        Some(Part::Guest) => return speed::guest::measure_inside(),
        None => {}
    }
    if let Some(case) = args.on_model {
        return model::measure_inside(case, args.faults);
    }
    ensure!(rustix::process::geteuid().is_root(), "the benchmarks need root: run `make bench`");
    let rows = faults::isolated(async |network| {
        // The API server would outlive a process that a signal ends.
        let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        tokio::select! {
            rows = measure_all(&args, network) => rows,
            _ = interrupt.recv() => bail!("interrupted"),
            _ = terminate.recv() => bail!("terminated"),
        }
    })?;
    print!("{}{}", report::table(&rows), report::settings(&rows));
    args.chart.map_or(Ok(()), |path| std::fs::write(path, speed::chart::draw(&rows)).context("cannot write the chart"))
}

async fn measure_all(args: &Args, network: &Network) -> anyhow::Result<Vec<Row>> {
    let (mut rows, mut cluster) = (Vec::new(), None);
    let usual = Name::value_variants().iter().copied().filter(|name| !matches!(name, Name::ScaleTenfold));
    for name in if args.names.is_empty() { usual.collect() } else { args.names.clone() } {
        eprintln!("measuring {name:?}");
        let measured = measure(name, args, network, &mut cluster).await;
        let measured = measured.inspect_err(|_| cluster.iter().for_each(Cluster::print_logs));
        for row in measured.with_context(|| format!("cannot measure {name:?}"))? {
            eprintln!("  {}: {}", row.what, row.result);
            rows.push(row);
        }
    }
    Ok(rows)
}

/// The API server starts at its first use, so that it takes no time from the comparisons.
async fn started(cluster: &mut Option<Cluster>) -> anyhow::Result<&mut Cluster> {
    match cluster {
        Some(cluster) => Ok(cluster),
        None => Ok(cluster.insert(Cluster::start().await?)),
    }
}

async fn measure(
    name: Name,
    args: &Args,
    network: &Network,
    cluster: &mut Option<Cluster>,
) -> anyhow::Result<Vec<Row>> {
    match name {
        Name::Ring => speed::ring::measure().await,
        Name::Counted => speed::counted::measure(&args.python).await,
        Name::Guest => speed::guest::measure().await,
        Name::TcpMessages => speed::streams::tcp_messages().await,
        Name::TcpBulk => speed::streams::tcp_bulk().await,
        Name::TcpCall => speed::grpc::calls().await,
        Name::Scattered => speed::streams::scattered().await,
        Name::LocalBulk => speed::streams::local_bulk().await,
        Name::LocalCalls => speed::streams::local_calls().await,
        Name::Store => speed::store::gets().await,
        Name::IdlePeers => speed::idle_peers::measure().await,
        Name::Growth => speed::growth::measure().await,
        Name::Python => speed::python::measure(&args.python).await,
        Name::Staged => speed::staged::measure().await,
        Name::Weights => speed::weights::measure(&args.python).await,
        Name::Nixl => speed::nixl::measure(&args.python).await,
        Name::Reset => failover::measure(started(cluster).await?, network, Fault::Reset, args.faults).await,
        Name::Silence => failover::measure(started(cluster).await?, network, Fault::Silence, args.faults).await,
        Name::Rebuild => rebuild::measure(started(cluster).await?, network, args.faults).await,
        Name::AgentRestart => agent_restart::measure(started(cluster).await?, args.faults).await,
        Name::FalseAlarms => false_alarms::measure(started(cluster).await?).await,
        Name::IdleLanes => idle_lanes::measure(started(cluster).await?).await,
        Name::ManyMembers => many_members::measure(started(cluster).await?).await,
        Name::BulkMemory => bulk::memory(started(cluster).await?).await,
        Name::BulkCalls => bulk::calls(started(cluster).await?).await,
        Name::ModelPool => model::measure(Case::Pool, args.faults).await,
        Name::ModelPauses => model::measure(Case::Pauses, args.faults).await,
        Name::ModelDeadRail => model::measure(Case::DeadRail, args.faults).await,
        Name::ModelBandwidth => model::measure(Case::Bandwidth, args.faults).await,
        Name::ModelFence => model::measure(Case::Fence, args.faults).await,
        Name::RestartMany => {
            *cluster = None;
            restart_many::measure(network).await
        }
        Name::Upgrade => {
            *cluster = None;
            upgrade::measure().await
        }
        Name::Quota => {
            *cluster = None;
            quota::measure().await
        }
        Name::Fairness => {
            *cluster = None;
            fairness::measure(network).await
        }
        Name::LargeJob => {
            *cluster = None;
            large_job::measure().await
        }
        Name::Scale | Name::ScaleTenfold => {
            *cluster = None;
            scale::measure(matches!(name, Name::ScaleTenfold)).await
        }
    }
}
