//! One guest: its processes and its rails.
//!
//! Rail N is a cable of its own, the interface fabN, the device rxeN and the subnet 10.77.N.0/24.

use std::fs::File;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::path::{Path, PathBuf};

use rustix::process::{Pid, Signal};
use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::process::Child;
use tokio::sync::Mutex;

use super::helper::{self, Request};
use crate::{command, repository, wait};

/// The exit code of rxe-vm when the guest itself failed, as it now and then does while booting.
pub const GUEST_FAILED: i32 = 125;

pub const RAILS: usize = 2;
/// More entries than a test ever fills.
const GID_TABLE: usize = 6;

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
    pub fn log(&self) -> &Path {
        &self.log
    }

    /// What it has written so far to standard output and standard error, in whole lines.
    pub fn output(&self) -> String {
        let mut text = String::from_utf8_lossy(&std::fs::read(&self.log).expect("a log")).into_owned();
        text.truncate(text.rfind('\n').map_or(0, |end| end + 1));
        text
    }
}

impl Guest {
    /// Boots guest 1 or 2 of the pair whose cables and logs are in `dir`. It can reach `api_port` of the host.
    pub(super) async fn boot(dir: &Path, number: usize, api_port: u16) -> Self {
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

    /// The number that a file of eight bytes holds.
    pub async fn read_number(&self, path: &str) -> i64 {
        self.ask(Request::ReadNumber(path.into())).await
    }

    /// Starts a program with nothing but `env` in its environment. Its output is added to the log of that name.
    pub(super) async fn spawn(&self, name: &str, words: Vec<String>, env: Vec<(String, String)>) -> Process {
        let log = self.logs.join(format!("{name}.log"));
        Process { pid: self.ask(Request::Spawn { words, env, log: log.clone() }).await, log }
    }

    /// Starts a program with the Laneway volume of `pod`, which must be on this node. It logs as `name`.
    pub async fn run_member(&self, name: &str, words: &[&str], pod: &str, env: &[(&str, &str)]) -> Process {
        let socket = format!("/run/containers/{pod}/run/laneway/agent.sock");
        let env = env.iter().copied().chain([("LANEWAY_SOCKET", socket.as_str())]);
        let words = words.iter().map(|&word| word.into()).collect();
        self.spawn(name, words, env.map(|(name, value)| (name.into(), value.into())).collect()).await
    }

    /// As [`Self::run_member`], with an ignored test of this program as the member.
    pub async fn run_test(&self, name: &str, test: &str, pod: &str, env: &[(&str, &str)]) -> Process {
        let program = self.logs.with_file_name(format!("helper{}", self.number)).display().to_string();
        self.run_member(name, &[&program, test, "--exact", "--ignored", "--nocapture"], pod, env).await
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

    pub(super) async fn ask<T: DeserializeOwned>(&self, request: Request) -> T {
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

/// The rails.
impl Guest {
    pub fn address(&self, rail: usize) -> Ipv4Addr {
        format!("10.77.{rail}.{}", self.number).parse().expect("an address")
    }

    /// The other guest sees only silence, as it would behind a switch.
    pub async fn cut(&self, rail: usize) {
        self.sh(&format!("ip link set fab{rail} down")).await;
    }

    pub async fn mend(&self, rail: usize) {
        self.sh(&format!("ip link set fab{rail} up")).await;
    }

    /// Bytes that have left by a rail's cable.
    pub async fn sent(&self, rail: usize) -> u64 {
        let text = self.read(&format!("/sys/class/net/fab{rail}/statistics/tx_bytes")).await;
        text.and_then(|text| text.trim().parse().ok()).expect("a counter")
    }

    /// Waits for an address to be in a rail's GID table, and gives its index.
    pub async fn gid_index(&self, rail: usize, address: Ipv4Addr) -> usize {
        wait::until(&format!("{address} to have a GID"), async || {
            let gids = self.gids(rail).await;
            gids.iter().position(|gid| *gid == address.to_ipv6_mapped()).ok_or_else(|| anyhow::anyhow!("{gids:?}"))
        })
        .await
    }

    async fn gids(&self, rail: usize) -> Vec<Ipv6Addr> {
        let mut gids = Vec::new();
        for index in 0..GID_TABLE {
            let text = self.read(&format!("/sys/class/infiniband/rxe{rail}/ports/1/gids/{index}")).await;
            gids.push(text.and_then(|text| text.trim().parse().ok()).unwrap_or(Ipv6Addr::UNSPECIFIED));
        }
        gids
    }

    /// Takes a rail's address away and gives it back at another GID index, which it returns. With `flap` the port
    /// goes down too, and is back before its address.
    pub async fn move_gid(&self, rail: usize, flap: bool) -> usize {
        let address = self.address(rail);
        let before = self.gid_index(rail, address).await;
        let (own, filler) = (format!("{address}/24 dev fab{rail}"), format!("169.254.0.1/32 dev fab{rail}"));
        let flap = if flap { format!("ip link set fab{rail} down; ip link set fab{rail} up") } else { String::new() };
        // A new address takes the first free entry, so the filler pushes it to the second. But the kernel frees an
        // entry in its own time, once no queue pair uses it, and so the address may come back to where it was.
        wait::until(&format!("the GID of {address} to move"), async || {
            let add = match self.gids(rail).await[..before].contains(&Ipv6Addr::UNSPECIFIED) {
                true => format!("ip addr add {own}"),
                false => format!("ip addr add {filler}; ip addr add {own}; ip addr del {filler}"),
            };
            self.sh(&format!("ip addr del {own}\n{flap}\n{add}")).await;
            let after = self.gid_index(rail, address).await;
            anyhow::ensure!(after != before, "it is at {before} again");
            Ok(after)
        })
        .await
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        // SIGKILL would leave the emulator running.
        signal(&self.vm, Signal::TERM);
    }
}

/// Signals a process of the host, unless it has ended.
pub(super) fn signal(child: &Child, signal: Signal) {
    if let Some(pid) = child.id().and_then(|id| Pid::from_raw(id.cast_signed())) {
        let _ = rustix::process::kill_process(pid, signal);
    }
}
