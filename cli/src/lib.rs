//! The `laneway` command, and the entry points of Laneway's other programs. Internal to Laneway: the commands
//! are public, this library is not.

#[cfg(target_os = "linux")]
mod bench;
mod check;
#[cfg(target_os = "linux")]
mod child;
mod cluster;
mod completion;
mod cordon;
#[cfg(target_os = "linux")]
mod daemon;
#[cfg(target_os = "linux")]
mod demo;
#[cfg(target_os = "linux")]
pub mod dev;
#[cfg(target_os = "linux")]
mod doctor;
mod flags;
mod lanes;
mod output;
mod query;
mod rebuild;
mod report;
mod restart;
#[cfg(target_os = "linux")]
mod run;
mod scrape;
mod status;
mod top;
mod unrecorded;
mod validate;

use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser};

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
    /// Try every rail between the nodes, with host and GPU memory
    Check(Box<check::Args>),
    /// Write a support bundle, with no secrets
    Report(report::Args),
    /// Show which RDMA ports this node would use, and what is wrong
    #[cfg(target_os = "linux")]
    Doctor(doctor::Args),
    /// Check manifests offline, and show their digests and sizes
    Validate(validate::Args),
    /// Run the operator and agents on this machine, with no cluster
    #[cfg(target_os = "linux")]
    Dev(dev::Args),
    /// Run a job's processes on this machine, under dev
    #[cfg(target_os = "linux")]
    Run(run::Args),
    /// Run a parameter-server job, break its lanes, and check every value
    #[cfg(target_os = "linux")]
    Demo,
    /// Measure latency, message rate and bandwidth between two members
    #[cfg(target_os = "linux")]
    Bench(bench::Args),
    /// Print a shell's completion script
    Completion(completion::Args),
    #[command(name = child::SUBCOMMAND, hide = true)]
    #[cfg(target_os = "linux")]
    Tether(child::Args),
    #[command(name = check::MEMBER_SUBCOMMAND, hide = true)]
    #[cfg(target_os = "linux")]
    CheckMember(check::MemberArgs),
}

/// The `laneway` command, under the name by which the user called it.
pub fn command(name: &'static str) -> ExitCode {
    let mut words = std::env::args_os().map(|word| word.to_string_lossy().into_owned());
    if words.next().is_some_and(|program| {
        program.trim_end_matches(std::env::consts::EXE_SUFFIX).ends_with(completion::KUBECTL_HELPER)
    }) {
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
        Command::Check(args) => block_on(check::run(*args)),
        Command::Report(args) => block_on(report::run(args)),
        #[cfg(target_os = "linux")]
        Command::Doctor(args) => doctor::run(&args),
        Command::Completion(args) => completion::run(&args, Command::command()),
        Command::Validate(args) => validate::run(&args),
        #[cfg(target_os = "linux")]
        Command::Dev(args) => block_on(dev::run(args)),
        #[cfg(target_os = "linux")]
        Command::Run(args) => block_on(run::run(args)),
        #[cfg(target_os = "linux")]
        Command::Demo => block_on(demo::run()),
        #[cfg(target_os = "linux")]
        Command::Bench(args) => bench::run(&args),
        #[cfg(target_os = "linux")]
        Command::Tether(args) => child::run(args),
        #[cfg(target_os = "linux")]
        Command::CheckMember(args) => check::run_member(&args),
    })
}

/// The entry point of the operator and of the agent.
#[cfg(target_os = "linux")]
pub fn daemon(run: impl Future<Output = anyhow::Result<()>>) -> ExitCode {
    exit(daemon::run(run))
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
