//! `laneway run`: a whole job's processes, under `dev`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::{ExitStatus, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use rustix::process::{Pid, Signal, kill_process_group, test_kill_process_group};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};
use tokio::task::JoinSet;

use crate::dev::{self, Dev, MAX_NODES, Plan};
use crate::{child, output, validate};

/// From SIGTERM until SIGKILL.
const GRACE: Duration = Duration::from_secs(5);
const GROUP_POLL: Duration = Duration::from_millis(10);
/// A longer line is cut in two.
const LONGEST_LINE: u64 = 1 << 16;
const MOST_PROCESSES: usize = 4096;

#[derive(clap::Args)]
pub struct Args {
    /// Manifests with one or more Transports
    #[arg(short, long = "filename", value_name = "FILE")]
    file: PathBuf,
    /// Where sockets, logs, process ids and the kubeconfig go [default: a temporary directory]
    #[arg(long)]
    dir: Option<PathBuf>,
    /// Spread the pods over this many nodes [default: one for each pod]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=i64::from(MAX_NODES)))]
    nodes: Option<u16>,
    /// A shell command for each process of a role. The job ends when those of the last one have, or any fails
    #[arg(value_name = "ROLE=COMMAND", required = true, value_parser = role_and_command)]
    roles: Vec<(String, String)>,
}

fn role_and_command(text: &str) -> Result<(String, String), &'static str> {
    let (role, command) = text.split_once('=').ok_or("expected ROLE=COMMAND, as in ps='python serve.py'")?;
    if command.trim().is_empty() { Err("the command is empty") } else { Ok((role.into(), command.into())) }
}

struct Process<'a> {
    name: String,
    pod: String,
    local_rank: u32,
    command: &'a str,
    /// The job is done when all of these have ended.
    is_awaited: bool,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let plan = Plan::parse(&validate::read(&args.file)?, args.nodes).with_context(|| validate::title(&args.file))?;
    let processes = processes(&args.roles, &plan)?;
    let temporary = tempfile::TempDir::with_prefix("laneway-run-")?;
    let interrupted = dev::interruption()?;
    let mut dev = Dev::start(args.dir.as_deref().unwrap_or(temporary.path()), args.nodes, Vec::new()).await?;
    let mut running = Running::default();
    let work = async {
        dev.apply(plan).await?;
        for process in &processes {
            running.start(process, &dev).with_context(|| format!("cannot start {}", process.name))?;
        }
        running.wait(processes.iter().filter(|process| process.is_awaited).count()).await
    };
    let result = tokio::select! {
        result = work => result,
        () = interrupted => Err(anyhow::anyhow!("interrupted")),
    };
    running.stop().await;
    dev.stop().await;
    result
}

fn processes<'a>(roles: &'a [(String, String)], plan: &Plan) -> anyhow::Result<Vec<Process<'a>>> {
    let mut all = Vec::new();
    for (index, (role, command)) in roles.iter().enumerate() {
        ensure!(roles[..index].iter().all(|(other, _)| other != role), "role {role} has two commands");
        let is_awaited = index + 1 == roles.len();
        for (rank, (pod, local_rank)) in plan.processes(role)?.into_iter().enumerate() {
            all.push(Process { name: format!("{role}-{rank}"), pod, local_rank, command, is_awaited });
        }
        ensure!(all.len() <= MOST_PROCESSES, "that is more than {MOST_PROCESSES} processes: lower replicas");
    }
    Ok(all)
}

struct Exit {
    name: String,
    group: i32,
    is_awaited: bool,
    status: std::io::Result<ExitStatus>,
}

#[derive(Default)]
struct Running {
    exits: JoinSet<Exit>,
    outputs: JoinSet<()>,
    /// The process groups whose leaders have not been seen to end.
    groups: BTreeSet<i32>,
}

impl Running {
    fn start(&mut self, process: &Process, dev: &Dev) -> anyhow::Result<()> {
        let mut command = child::tethered(Path::new("/bin/sh"));
        command.args(["-c", process.command]).stdout(Stdio::piped()).stderr(Stdio::piped());
        command.env("LANEWAY_SOCKET", dev.socket(&process.pod)).env("KUBECONFIG", dev.kubeconfig());
        command.env("LOCAL_RANK", process.local_rank.to_string()).env_remove("LANEWAY_LOCAL_RANK");
        command.env("PYTHONUNBUFFERED", "1");
        let mut child = command.spawn()?;
        let group = child.id().context("it has no process id")?.cast_signed();
        self.groups.insert(group);
        self.outputs.spawn(relay(child.stdout.take(), process.name.clone(), |line| _ = output::print(line)));
        self.outputs.spawn(relay(child.stderr.take(), process.name.clone(), output::note));
        let name = process.name.clone();
        let is_awaited = process.is_awaited;
        self.exits.spawn(async move { Exit { name, group, is_awaited, status: child.wait().await } });
        Ok(())
    }

    async fn next_exit(&mut self) -> Option<Exit> {
        let exit = self.exits.join_next().await?.ok()?;
        self.groups.remove(&exit.group);
        // What it started must not outlive it. A group's id is not reused while any process is in it.
        signal(exit.group, Signal::KILL);
        Some(exit)
    }

    async fn wait(&mut self, mut awaited: usize) -> anyhow::Result<()> {
        while awaited > 0
            && let Some(Exit { name, is_awaited, status, .. }) = self.next_exit().await
        {
            let status = status?;
            ensure!(status.success(), "{name} failed ({status})");
            awaited -= usize::from(is_awaited);
        }
        Ok(())
    }

    async fn stop(mut self) {
        for &group in &self.groups {
            signal(group, Signal::TERM);
        }
        // A group's leader is a shell, which ends at once. Nothing tells when the last of the others has.
        let deadline = Instant::now() + GRACE;
        while !self.groups.is_empty() && Instant::now() < deadline {
            tokio::time::sleep(GROUP_POLL).await;
            self.groups.retain(|&group| Pid::from_raw(group).is_some_and(|it| test_kill_process_group(it).is_ok()));
        }
        for &group in &self.groups {
            signal(group, Signal::KILL);
        }
        // A process that has left its group may keep a pipe open.
        let _ = tokio::time::timeout(GRACE, self.outputs.join_all()).await;
    }
}

fn signal(group: i32, signal: Signal) {
    if let Some(group) = Pid::from_raw(group) {
        let _ = kill_process_group(group, signal);
    }
}

/// Passes each line on, after the name of its process.
async fn relay(pipe: Option<impl AsyncRead + Unpin>, name: String, show: fn(String)) {
    let Some(mut pipe) = pipe.map(BufReader::new) else { return };
    let mut line = Vec::new();
    while (&mut pipe).take(LONGEST_LINE).read_until(b'\n', &mut line).await.is_ok_and(|len| len > 0) {
        show(format!("{name} | {}", String::from_utf8_lossy(&line).trim_end_matches('\n')));
        line.clear();
    }
}
