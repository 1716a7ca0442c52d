//! The agent's start: it gets ready, takes the node's lock, and serves the kubelet and the pods until it is signalled.
//!
//! Only the lock's holder binds a port or writes anything, so an agent can get ready while another still runs.

use std::cell::OnceCell;
use std::fs::{self, File, TryLockError};
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use futures::future::LocalBoxFuture;
use kube::Api;
use kube::api::ListParams;
use laneway_crds::Transport;
use laneway_dataplane::tcp::Listener;
use laneway_dataplane::worker::{self, Worker};
use laneway_engine::Timing;
use laneway_k8s::{list_readable, retry_delay};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

use crate::agent::Agent;
use crate::args::Args;
use crate::control::{self, Control, Directory, Key};
use crate::node::{self, Location, Node};
use crate::records::Records;
use crate::volume::Volumes;
use crate::{csi, health, probe, session};

/// How often the FabricNode's `PeersConnected` may change.
const CONDITION_INTERVAL: Duration = Duration::from_secs(5);

/// How long an agent that is told to end waits for its records to be written.
const LAST_FLUSH: Duration = Duration::from_millis(200);

/// Runs until SIGTERM or SIGINT. It is boxed so that it is compiled with this crate's settings, and not the caller's.
#[inline(never)]
pub fn run(args: Args) -> LocalBoxFuture<'static, anyhow::Result<()>> {
    Box::pin(run_until_signalled(args))
}

async fn run_until_signalled(args: Args) -> anyhow::Result<()> {
    if let Some((socket, probe)) = args.probe_socket.as_ref().zip(args.probe) {
        return probe::ask(socket, probe).await;
    }
    let mut terminate = signal(SignalKind::terminate()).context("cannot handle SIGTERM")?;
    let mut interrupt = signal(SignalKind::interrupt()).context("cannot handle SIGINT")?;
    let opened = OnceCell::new();
    tokio::select! {
        outcome = start(&args, &opened) => return outcome,
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    if let Some(records) = opened.get() {
        let _ = tokio::time::timeout(LAST_FLUSH, records.flush()).await;
    }
    Ok(())
}

async fn start(args: &Args, opened: &OnceCell<Records>) -> anyhow::Result<()> {
    // Each lane and member takes file descriptors, and registered memory is locked.
    for resource in [Resource::Nofile, Resource::Memlock] {
        let maximum = getrlimit(resource).maximum;
        let _ = setrlimit(resource, Rlimit { current: maximum, maximum });
    }
    let client = laneway_k8s::client()
        .await
        .context("cannot find a cluster: set KUBECONFIG, or run in a pod with a service account")?;
    let workers = spawn_workers(args)?;
    let (set_ready, is_ready) = watch::channel(false);
    tokio::spawn(await_api_server(client.clone(), set_ready));
    tokio::select! {
        outcome = probe::serve(args.probe_socket.as_deref(), || *is_ready.borrow()) => outcome,
        outcome = serve(args, client, workers, is_ready.clone(), opened) => outcome,
    }
}

async fn await_api_server(client: kube::Client, is_ready: watch::Sender<bool>) {
    let transports = Api::<Transport>::all(client);
    let mut failures = 0_u32;
    while let Err(error) = list_readable(&transports, &ListParams::default().limit(1)).await {
        if failures.is_multiple_of(20) {
            tracing::warn!(%error, "cannot list transports");
        }
        tokio::time::sleep(retry_delay(failures)).await;
        failures = failures.saturating_add(1);
    }
    is_ready.send_replace(true);
}

async fn serve(
    args: &Args,
    client: kube::Client,
    workers: Vec<(Worker, Location)>,
    is_ready: watch::Receiver<bool>,
    opened: &OnceCell<Records>,
) -> anyhow::Result<()> {
    let plugin_dir = csi::plugin_dir(&args.kubelet_dir);
    lock(&plugin_dir).await.with_context(|| format!("cannot lock {} (--kubelet-dir)", plugin_dir.display()))?;
    let records = Records::open(plugin_dir.join("state"), &args.node_name)?;
    opened.get_or_init(|| records.clone());
    let listener = args.tcp_address.map(|ip| open_listener(SocketAddr::new(ip, args.tcp_port))).transpose()?;
    let key = Key::open(&records)?;
    let control_key_hash = Some(key.hash.clone());
    let control = Control::new(args.node_name.clone(), key, Directory::new(client.clone(), records.clone()));
    let control_address = open_control_port(args, &control, &records).await;
    // Peers will know this agent by the key and the port, so the next must have the same.
    records.flush().await;
    let settings = node::Settings {
        name: args.node_name.clone(),
        namespace: args.namespace.clone(),
        sysfs: args.sysfs.clone(),
        tcp_address: listener.as_ref().map(|listener| listener.address().to_string()),
        control_address,
        control_key_hash,
        records: Some(records.clone()),
        metrics_address: args.health_address.and_then(|address| match address.ip().is_unspecified() {
            true => Some(SocketAddr::new(args.tcp_address?, address.port())),
            false => Some(address),
        }),
        pod: args.pod_name.clone(),
        probe: node::probes::LOOPBACK,
    };
    let node = Node::start(client.clone(), settings);
    let agent = Arc::new(Agent::new(client, node, is_ready, workers, listener, control, records));
    let volumes = Volumes::open(&plugin_dir, agent.descriptor_quota.clone());
    let (volumes, mut connections) = volumes.context("cannot read the volume records")?;
    tracing::info!(node = args.node_name, version = env!("CARGO_PKG_VERSION"), "started");

    let sessions = async {
        while let Some(connection) = connections.recv().await {
            tokio::spawn(session::serve(agent.clone(), connection));
        }
    };
    tokio::select! {
        outcome = csi::serve(&args.kubelet_dir, &args.node_name, volumes) => outcome,
        outcome = health::serve(args.health_address, agent.clone()) => outcome,
        () = session::sweep_orphans(&agent) => Ok(()),
        () = report_control_trouble(&agent) => Ok(()),
        () = trim_heap() => Ok(()),
        () = sessions => Ok(()),
    }
}

/// Without the port the agent can still dial, and else there is the API server. So a port that is taken stops nothing.
async fn open_control_port(args: &Args, control: &Arc<Control>, records: &Records) -> Option<SocketAddr> {
    let wanted = args.control_address()?;
    if wanted.port() != 0 && args.health_address.is_some_and(|health| health.port() == wanted.port()) {
        tracing::warn!("cannot listen on {wanted} (--control-port): that is the port of --health-address");
        return None;
    }
    let listener = control::bind(wanted, records).await;
    let listener =
        listener.inspect_err(|error| tracing::warn!("cannot listen on {wanted} (--control-port): {error}")).ok()?;
    let address = listener.local_addr().ok();
    tokio::spawn(control::accept(control.clone(), listener));
    address
}

async fn report_control_trouble(agent: &Agent) {
    loop {
        tokio::time::sleep(CONDITION_INTERVAL).await;
        agent.node.set_control_trouble(agent.control.trouble());
    }
}

async fn trim_heap() {
    loop {
        tokio::time::sleep(Duration::from_secs(30)).await;
        laneway_dataplane::heap::trim();
    }
}

/// Waits until no other agent runs on the node. The lock is held until the process ends.
async fn lock(dir: &Path) -> std::io::Result<()> {
    fs::create_dir_all(dir)?;
    let file = File::create(dir.join("agent.lock"))?;
    for tries in 0_u64.. {
        match file.try_lock() {
            Ok(()) => break,
            Err(TryLockError::Error(error)) => return Err(error),
            Err(TryLockError::WouldBlock) if tries == 200 => {
                tracing::info!("waiting for this node's other agent to end")
            }
            Err(TryLockError::WouldBlock) => {}
        }
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    std::mem::forget(file);
    Ok(())
}

fn open_listener(address: SocketAddr) -> anyhow::Result<Listener> {
    anyhow::ensure!(
        !address.ip().is_unspecified(),
        "--tcp-address must be one that other nodes can dial, not {}",
        address.ip()
    );
    let (listener, admit) =
        Listener::bind(address).with_context(|| format!("cannot listen on {address} (--tcp-address, --tcp-port)"))?;
    tokio::spawn(admit);
    Ok(listener)
}

fn spawn_workers(args: &Args) -> anyhow::Result<Vec<(Worker, Location)>> {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let cpus = match &args.worker_cpus[..] {
        [] => vec![None; args.workers.map_or((cores / 4).clamp(1, 8), |count| count.get().into())],
        cpus => cpus.iter().copied().map(Some).collect(),
    };
    let timing = Timing { lane_timeout: args.lane_timeout };
    let spin = laneway_ipc::Spin::for_this_process();
    let spawn = |(index, cpu): (usize, Option<usize>)| {
        let worker =
            Worker::spawn(&format!("worker{index}"), worker::Settings { timing, spin, profile: args.profile }, cpu);
        let worker = worker.with_context(|| match cpu {
            Some(cpu) => format!("cannot start a worker on processor {cpu} (--worker-cpus)"),
            None => "cannot start a worker".into(),
        })?;
        Ok((worker, cpu.map_or_else(Location::default, |cpu| Location::of_cpu(&args.sysfs, cpu))))
    };
    cpus.into_iter().enumerate().map(spawn).collect()
}
