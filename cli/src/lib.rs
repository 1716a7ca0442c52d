//! The `laneway` command, and the entry points of Laneway's other programs. Internal to Laneway: the commands
//! are public, this library is not.

mod bench;
mod child;
mod cluster;
mod completion;
mod cordon;
mod demo;
pub mod dev;
mod doctor;
mod lanes;
mod output;
mod query;
mod rebuild;
mod report;
mod restart;
mod scrape;
mod status;
mod top;
mod validate;

use std::io::IsTerminal;
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser};
use tracing_subscriber::EnvFilter;

/// RDMA connections for the pods of a Kubernetes job.
#[derive(Parser)]
#[command(name = "laneway", version)]
enum Command {
    /// Show transports: conditions, members, the health of their lanes, and what is wrong
    Status(status::Args),
    /// Show each lane: its ends, generation, state and last error
    Lanes(lanes::Args),
    /// Show each member's rates and latency
    Top(top::Args),
    /// Rebuild the lanes of a transport, or some of them
    Rebuild(rebuild::Args),
    /// Begin a new epoch of a transport
    Restart(restart::Args),
    /// Move lanes off a port, and keep them off
    Cordon(cordon::Args),
    /// Let lanes use a port again
    Uncordon(cordon::Args),
    /// Write a support bundle, with no secrets
    Report(report::Args),
    /// Show which RDMA ports this node would use, and what is wrong
    Doctor(doctor::Args),
    /// Check manifests offline, and show their digests and sizes
    Validate(validate::Args),
    /// Run the operator and agents on this machine, with no cluster
    Dev(dev::Args),
    /// Run a parameter-server job, break its lanes, and check every value
    Demo,
    /// Measure latency, message rate and bandwidth between two members
    Bench(bench::Args),
    /// Print a shell's completion script
    Completion(completion::Args),
    #[command(name = child::SUBCOMMAND, hide = true)]
    Tether(child::Args),
}

/// The `laneway` command, under the name by which the user called it.
pub fn command(name: &'static str) -> ExitCode {
    let mut words = std::env::args_os().map(|word| word.to_string_lossy().into_owned());
    if words.next().is_some_and(|program| program.ends_with(completion::KUBECTL_HELPER)) {
        return exit(completion::for_kubectl(Command::command(), &words.collect::<Vec<_>>()));
    }
    let matches = Command::command().bin_name(name).get_matches();
    exit(match Command::from_arg_matches(&matches).unwrap_or_else(|error| error.exit()) {
        Command::Status(args) => block_on(status::run(args)),
        Command::Lanes(args) => block_on(lanes::run(args)),
        Command::Rebuild(args) => block_on(rebuild::run(args)),
        Command::Restart(args) => block_on(restart::run(args)),
        Command::Top(args) => block_on(top::run(args)),
        Command::Cordon(args) => block_on(cordon::run(args, true)),
        Command::Uncordon(args) => block_on(cordon::run(args, false)),
        Command::Report(args) => block_on(report::run(args)),
        Command::Doctor(args) => doctor::run(&args),
        Command::Completion(args) => completion::run(&args, Command::command()),
        Command::Validate(args) => validate::run(&args),
        Command::Dev(args) => block_on(dev::run(args)),
        Command::Demo => block_on(demo::run()),
        Command::Bench(args) => bench::run(&args),
        Command::Tether(args) => child::run(args),
    })
}

/// Runs a daemon, with its log on standard error.
pub fn daemon(run: impl Future<Output = anyhow::Result<()>>) -> ExitCode {
    let filter = EnvFilter::builder().with_default_directive(tracing::Level::INFO.into()).from_env_lossy();
    let log = tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr);
    match std::env::var("LANEWAY_LOG_FORMAT").unwrap_or_default().as_str() {
        "" | "text" => log.with_ansi(std::io::stderr().is_terminal()).init(),
        "json" => log.json().flatten_event(true).with_span_list(false).init(),
        other => return exit(Err(anyhow::anyhow!("LANEWAY_LOG_FORMAT is {other:?}, and must be text or json"))),
    }

    // The control side waits on the API server, and needs no thread for each of a large node's cores.
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build();
    exit(runtime.map_err(Into::into).and_then(|runtime| runtime.block_on(run)))
}

/// Reports a program's result.
pub fn exit(result: anyhow::Result<()>) -> ExitCode {
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if error.is::<output::Closed>() => ExitCode::SUCCESS,
        Err(error) => {
            output::note(format_args!("error: {error:#}"));
            ExitCode::FAILURE
        }
    }
}

/// Runs on the main thread alone, which `child` relies on.
fn block_on(run: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(run)
}
