//! Soft-RoCE guests, by tests/lab/rxe-vm, and a cluster that has two of them as its nodes.
//!
//! A guest runs the test's own program as its [`helper`], which dials the host and does as it is asked. A guest writes
//! its logs to a directory that it shares with the host, so reading them costs the emulator nothing.

mod cluster;
mod container;
mod fabric;
pub mod helper;
mod own;

use std::fs::File;
use std::path::{Path, PathBuf};

use rustix::process::{Pid, Signal};
use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::process::Child;
use tokio::sync::Mutex;

pub use self::cluster::{Cluster, NODES, Pod};
pub use self::fabric::{Qp, RAILS, Resources};
use self::helper::Request;
use crate::{command, repository, wait};

/// The exit code of rxe-vm when the guest itself failed, as it now and then does while booting.
pub const GUEST_FAILED: i32 = 125;

/// Shut down when dropped.
pub struct Guest {
    number: usize,
    vm: Child,
    line: Mutex<BufReader<UnixStream>>,
    logs: PathBuf,
}

/// A process in a guest.
#[derive(Clone, Debug)]
pub struct Process {
    pub pid: u32,
    log: PathBuf,
}

impl Process {
    /// What it has written so far to standard output and standard error, in whole lines.
    pub fn output(&self) -> String {
        let mut text = String::from_utf8_lossy(&std::fs::read(&self.log).expect("a log")).into_owned();
        text.truncate(text.rfind('\n').map_or(0, |end| end + 1));
        text
    }
}

impl Guest {
    /// Boots guest 1 or 2 of the pair whose cables and logs are in `dir`. It can reach `api_port` of the host.
    async fn boot(dir: &Path, number: usize, api_port: u16) -> Self {
        let (logs, socket) = (dir.join(format!("node{number}")), dir.join(format!("helper{number}.sock")));
        std::fs::create_dir(&logs).expect("a directory for logs");
        let listener = UnixListener::bind(&socket).expect("a socket for the helper");
        // A guest reads its program page by page, and a build may replace the original meanwhile.
        let program = dir.join(format!("helper{number}"));
        std::fs::copy("/proc/self/exe", &program).expect("a copy of this program");

        for last_try in [false, true] {
            let log = File::create(logs.join("helper.log")).expect("a log");
            let mut vm = command(repository("tests/lab/rxe-vm"));
            vm.arg("--").arg(&program).args([helper::TEST, "--exact", "--ignored", "--nocapture"]);
            vm.env("RXE_VM_NODE", number.to_string()).env("RXE_VM_LINK", dir.join("cable"));
            vm.env("RXE_VM_RAILS", RAILS.to_string()).env("RXE_VM_PORT", api_port.to_string());
            vm.env("RXE_VM_SOCKET", &socket).env("RXE_VM_SHARE", &logs).env("RXE_VM_LOG", logs.join("console.log"));
            // The helper ends with its connection, so no time limit is needed.
            vm.env("RXE_VM_TIMEOUT", "0").env("RXE_VM_CPUS", "1").kill_on_drop(false);
            let mut vm = vm.stdout(log.try_clone().expect("a log")).stderr(log).spawn().expect("rxe-vm");
            tokio::select! {
                accepted = tokio::time::timeout(3 * wait::PATIENCE, listener.accept()) => {
                    let Ok(Ok((line, _))) = accepted else {
                        signal(&vm, Signal::TERM);
                        panic!("the helper of guest {number} did not call");
                    };
                    return Self { number, vm, line: Mutex::new(BufReader::new(line)), logs };
                }
                status = vm.wait() => {
                    let code = status.expect("an exit status").code();
                    assert!(code == Some(GUEST_FAILED) && !last_try, "guest {number} ended with {code:?}");
                }
            }
        }
        unreachable!("the last try returns or panics")
    }

    /// Its name as a node.
    pub fn name(&self) -> String {
        format!("node{}", self.number)
    }

    /// The standard output of a script that must succeed.
    pub async fn sh(&self, script: &str) -> String {
        self.ask(Request::Shell(script.into())).await
    }

    /// The text of a file that can be read.
    pub async fn read(&self, path: &str) -> Option<String> {
        self.ask(Request::Read(path.into())).await
    }

    /// Starts a program with nothing but `env` in its environment. Its output is added to the log of that name.
    async fn spawn(&self, name: &str, words: Vec<String>, env: Vec<(String, String)>) -> Process {
        let log = self.logs.join(format!("{name}.log"));
        Process { pid: self.ask(Request::Spawn { words, env, log: log.clone() }).await, log }
    }

    pub async fn signal(&self, process: &Process, signal: Signal) {
        self.ask(Request::Signal { pid: process.pid, signal: signal.as_raw() }).await
    }

    /// The processes that have ended, each with its exit code, or `None` if a signal ended it.
    pub async fn ended(&self) -> Vec<(u32, Option<i32>)> {
        self.ask(Request::Ended).await
    }

    /// Waits for a process to end, and gives its exit code.
    pub async fn wait(&self, process: &Process) -> Option<i32> {
        wait::until(&format!("the writer of {} to end", process.log.display()), async || {
            let ended = self.ended().await.into_iter().find(|(pid, _)| *pid == process.pid);
            ended.map(|(_, code)| code).ok_or_else(|| anyhow::anyhow!("it still runs"))
        })
        .await
    }

    async fn ask<T: DeserializeOwned>(&self, request: Request) -> T {
        self.try_ask(&request).await.unwrap_or_else(|error| panic!("{}: {request:?}: {error}", self.name()))
    }

    async fn try_ask<T: DeserializeOwned>(&self, request: &Request) -> anyhow::Result<T> {
        let (mut line, mut answer) = (self.line.lock().await, String::new());
        line.write_all(format!("{}\n", serde_json::to_string(request)?).as_bytes()).await?;
        let read = wait::done(&format!("{} to answer {request:?}", self.name()), line.read_line(&mut answer)).await?;
        anyhow::ensure!(read > 0, "the guest has stopped");
        serde_json::from_str::<Result<T, String>>(&answer)?.map_err(anyhow::Error::msg)
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        // SIGKILL would leave the emulator running.
        signal(&self.vm, Signal::TERM);
    }
}

/// Signals a process of the host, unless it has ended.
fn signal(child: &Child, signal: Signal) {
    if let Some(pid) = child.id().and_then(|id| Pid::from_raw(id.cast_signed())) {
        let _ = rustix::process::kill_process(pid, signal);
    }
}
