//! Keeps one of the daemons running, as a kubelet keeps a container.
//!
//! A process that ends is started again at once, so that killing it is a quick experiment. Only one that keeps
//! ending by itself soon after its start is held back.

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow};
use rustix::process::Signal;
use tokio::process::Child;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinHandle;

use super::dir;
use crate::{child, output};

/// How long a daemon may take to answer. An emulated machine needs a good part of it.
pub const STARTUP_TIMEOUT: Duration = Duration::from_secs(120);

/// A process that has run for this long did not fail to start.
const SETTLED: Duration = Duration::from_secs(10);
const FIRST_BACKOFF: Duration = Duration::from_millis(250);
const MAX_BACKOFF: Duration = Duration::from_secs(10);
/// The time between SIGTERM and SIGKILL.
const GRACE: Duration = Duration::from_secs(3);

pub struct Spec {
    /// What messages call it.
    pub title: String,
    pub program: PathBuf,
    pub args: Vec<OsString>,
    pub env: Vec<(&'static str, OsString)>,
    /// The path of its `.log` and `.pid` files, without the extension.
    pub files: PathBuf,
}

pub struct Daemon {
    /// Closing this stops the daemon.
    signals: mpsc::UnboundedSender<Signal>,
    crashes: watch::Receiver<String>,
    task: JoinHandle<()>,
}

impl Daemon {
    pub fn start(spec: Spec) -> anyhow::Result<Self> {
        let _ = std::fs::remove_file(spec.log());
        let child = spec.spawn()?;
        let (signals, commands) = mpsc::unbounded_channel();
        let (report, crashes) = watch::channel(String::new());
        Ok(Self { signals, crashes, task: tokio::spawn(async move { spec.supervise(child, commands, report).await }) })
    }

    /// Runs `work`, which needs this daemon, and gives up with the end of the daemon's log if it crashes meanwhile.
    pub async fn unless_crashed<T>(&self, work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
        let mut crashes = self.crashes.clone();
        crashes.mark_unchanged();
        tokio::select! {
            result = work => result,
            Ok(()) = crashes.changed() => Err(anyhow!("{}", *crashes.borrow())),
        }
    }

    /// Kills the present process. Another takes its place.
    pub fn kill(&self) {
        let _ = self.signals.send(Signal::KILL);
    }

    /// Ends the process and waits for it.
    pub async fn stop(self) {
        drop(self.signals);
        let _ = self.task.await;
    }
}

impl Spec {
    fn log(&self) -> PathBuf {
        self.files.with_added_extension("log")
    }

    fn spawn(&self) -> anyhow::Result<Child> {
        let mut command = child::command(&self.program, &self.log())?;
        command.args(&self.args).envs(self.env.iter().cloned());
        // The API is on loopback, where no proxy could reach it.
        for proxy in ["HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy"] {
            command.env_remove(proxy);
        }
        let child = command.spawn().with_context(|| format!("cannot start {}", self.title))?;
        dir::write_private(&self.files.with_added_extension("pid"), &format!("{}\n", child.id().unwrap_or_default()))?;
        Ok(child)
    }

    async fn supervise(
        &self,
        first: Child,
        mut commands: mpsc::UnboundedReceiver<Signal>,
        report: watch::Sender<String>,
    ) {
        let mut next = Ok(first);
        let mut backoff = Duration::ZERO;
        loop {
            let started = Instant::now();
            let ended = match next {
                Ok(child) => match forward_signals(child, &mut commands).await {
                    Some(status) => status.context("cannot wait for a child process"),
                    None => return,
                },
                Err(error) => Err(error),
            };
            let crash = match ended {
                Ok(status) if was_told_to_end(status) => {
                    output::note(format_args!("{} ended ({status}); starting it again", self.title));
                    None
                }
                Ok(status) => {
                    let log = self.log();
                    Some(format!("{} failed ({status}); {} ends:{}", self.title, log.display(), child::log_tail(&log)))
                }
                Err(error) => Some(format!("{error:#}")),
            };
            if crash.is_none() || started.elapsed() > SETTLED {
                backoff = Duration::ZERO;
            }
            if let Some(crash) = crash {
                // Whoever is waiting on this daemon tells the user, as part of its own failure.
                if report.receiver_count() <= 1 {
                    output::note(format_args!("{crash}\nstarting it again in {} ms", backoff.as_millis()));
                }
                report.send_replace(crash);
                if let Ok(None) = tokio::time::timeout(backoff, commands.recv()).await {
                    return;
                }
                backoff = (backoff * 2).clamp(FIRST_BACKOFF, MAX_BACKOFF);
            }
            next = self.spawn();
        }
    }
}

/// Passes signals on until the child ends. `None` if the daemon was stopped.
async fn forward_signals(
    mut child: Child,
    commands: &mut mpsc::UnboundedReceiver<Signal>,
) -> Option<std::io::Result<ExitStatus>> {
    loop {
        tokio::select! {
            status = child.wait() => return Some(status),
            command = commands.recv() => match command {
                Some(signal) => child::signal(&child, signal),
                None => break,
            },
        }
    }
    child::signal(&child, Signal::TERM);
    child::signal(&child, Signal::CONT);
    if tokio::time::timeout(GRACE, child.wait()).await.is_err() {
        let _ = child.kill().await;
    }
    None
}

/// The daemons exit with 0 only when they are signalled.
fn was_told_to_end(status: ExitStatus) -> bool {
    status.success() || [Signal::KILL, Signal::TERM].iter().any(|signal| status.signal() == Some(signal.as_raw()))
}
