//! What runs in a guest: it answers the host's requests, one line of JSON each way, until the host hangs up.

use std::collections::HashMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use anyhow::{Context, ensure};
use laneway_agent::csi;
use laneway_agent::csi::proto::NodePublishVolumeRequest;
use laneway_agent::csi::proto::node_client::NodeClient;
use rustix::process::{Pid, Resource, Rlimit, Signal, kill_process, setrlimit};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

/// The ignored test that must call [`serve`].
pub const TEST: &str = "verbs::helper_for_guests";

/// Where rxe-vm puts RXE_VM_SOCKET.
const HOST: &str = "10.0.2.101:1";
/// What containers usually get.
const MEMLOCK_LIMIT: u64 = 8 << 20;

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Request {
    Shell(String),
    Read(PathBuf),
    ReadNumber(PathBuf),
    /// The targets of the symbolic links in a directory.
    Links(PathBuf),
    Spawn {
        words: Vec<String>,
        env: Vec<(String, String)>,
        log: PathBuf,
    },
    Signal {
        pid: u32,
        signal: i32,
    },
    Ended,
    /// Asks the agent for a pod's volume, as the kubelet does.
    Publish {
        kubelet_dir: PathBuf,
        volume_id: String,
        target: String,
        context: HashMap<String, String>,
    },
}

/// Does nothing outside a guest that was booted for it.
pub async fn serve() -> anyhow::Result<()> {
    if std::env::var_os("RXE_VM_SOCKET").is_none() {
        return Ok(());
    }
    setrlimit(Resource::Memlock, Rlimit { current: Some(MEMLOCK_LIMIT), maximum: Some(MEMLOCK_LIMIT) })?;
    let (requests, mut answers) = TcpStream::connect(HOST).await?.into_split();
    let (mut requests, mut children) = (BufReader::new(requests).lines(), Vec::new());
    while let Some(request) = requests.next_line().await? {
        let answer = answer(serde_json::from_str(&request)?, &mut children).await.map_err(|error| format!("{error:#}"));
        answers.write_all(format!("{}\n", serde_json::to_string(&answer)?).as_bytes()).await?;
    }
    Ok(())
}

async fn answer(request: Request, children: &mut Vec<Child>) -> anyhow::Result<Value> {
    Ok(match request {
        Request::Shell(script) => {
            let output = Command::new("/bin/sh").args(["-ec", &script]).env("PATH", "/usr/sbin:/usr/bin").output()?;
            ensure!(output.status.success(), "{}: {}", output.status, String::from_utf8_lossy(&output.stderr));
            json!(String::from_utf8_lossy(&output.stdout))
        }
        Request::Read(path) => json!(fs::read_to_string(path).ok()),
        Request::ReadNumber(path) => json!(i64::from_ne_bytes(fs::read(path)?[..].try_into()?)),
        Request::Links(dir) => {
            json!(fs::read_dir(dir)?.filter_map(|entry| fs::read_link(entry.ok()?.path()).ok()).collect::<Vec<_>>())
        }
        Request::Spawn { words, env, log } => {
            let log = File::options().create(true).append(true).open(log)?;
            let mut command = Command::new(&words[0]);
            let child = command.args(&words[1..]).env_clear().envs(env).stdout(log.try_clone()?).stderr(log).spawn()?;
            let pid = child.id();
            children.push(child);
            json!(pid)
        }
        Request::Signal { pid, signal } => {
            let child = children.iter_mut().rfind(|child| child.id() == pid).context("it is not a child")?;
            ensure!(child.try_wait()?.is_none(), "it has ended");
            json!(kill_process(Pid::from_child(child), Signal::from_named_raw(signal).context("no such signal")?)?)
        }
        Request::Ended => {
            let ended = children.iter_mut().filter_map(|child| Some((child.id(), child.try_wait().ok()??.code())));
            json!(ended.collect::<Vec<_>>())
        }
        Request::Publish { kubelet_dir, volume_id, target, context } => {
            fs::create_dir_all(Path::new(&target).parent().context("the target has no parent")?)?;
            let socket = csi::plugin_dir(&kubelet_dir).join(csi::SOCKET_NAME);
            let mut driver = NodeClient::connect(format!("unix://{}", socket.display())).await?;
            let request = NodePublishVolumeRequest { volume_id, target_path: target, volume_context: context };
            driver.node_publish_volume(request).await?;
            Value::Null
        }
    })
}
