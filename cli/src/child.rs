//! Child processes that cannot outlive this one, even if it is killed.
//!
//! A child starts as this executable, asks the kernel for SIGKILL at its parent's death, and then becomes the
//! program, under the same process id. The kernel counts the spawning *thread* as the parent, so children are
//! spawned from the main thread only.

use std::ffi::OsString;
use std::fs::OpenOptions;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, ensure};
use rustix::process::{Pid, Signal};
use tokio::process::Command;

pub const SUBCOMMAND: &str = "tether";

#[derive(clap::Args)]
pub struct Args {
    parent: u32,
    program: PathBuf,
    #[arg(last = true)]
    args: Vec<OsString>,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    ensure!(std::os::unix::process::parent_id() == args.parent, "the parent process has already ended");
    let error = std::process::Command::new(&args.program).args(args.args).exec();
    Err(error).with_context(|| format!("cannot run {}", args.program.display()))
}

/// The path of another of Laneway's programs, which are installed side by side.
pub fn sibling(name: &str) -> anyhow::Result<PathBuf> {
    let path = std::env::current_exe().context("cannot find this program's own path")?.with_file_name(name);
    ensure!(path.is_file(), "{} is missing: install all of Laneway's programs in one directory", path.display());
    Ok(path)
}

/// A command for `program`, with all its output appended to `log`.
pub fn command(program: &Path, log: &Path) -> anyhow::Result<Command> {
    let file = OpenOptions::new().create(true).append(true).mode(0o600).open(log);
    let file = file.with_context(|| format!("cannot open {}", log.display()))?;
    let mut command = tethered(program);
    command.stdout(file.try_clone()?).stderr(file);
    Ok(command)
}

/// A command for `program`, with no input.
pub fn tethered(program: &Path) -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg(SUBCOMMAND).arg(std::process::id().to_string()).arg(program).arg("--").stdin(Stdio::null());
    // In a group of its own, so that Ctrl-C reaches this process alone, which then stops its children in order.
    command.process_group(0).kill_on_drop(true);
    command
}

/// Signals a child, unless it has been waited for: its id may then be another process's.
pub fn signal(child: &tokio::process::Child, signal: Signal) {
    if let Some(pid) = child.id().and_then(|id| Pid::from_raw(id.cast_signed())) {
        let _ = rustix::process::kill_process(pid, signal);
    }
}

/// The last lines of a log, indented, for an error message.
pub fn log_tail(log: &Path) -> String {
    let text = std::fs::read(log).unwrap_or_default();
    let text = String::from_utf8_lossy(&text);
    let lines: Vec<_> = text.lines().collect();
    lines[lines.len().saturating_sub(12)..].iter().flat_map(|line| ["\n    ", line]).collect()
}
