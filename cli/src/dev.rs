//! `laneway dev`: the real operator and real agents on one machine, with stand-ins for Kubernetes.

pub mod api;
mod daemon;
mod dir;
mod kubelet;
mod plan;

use std::ffi::OsString;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use futures::future::{join_all, try_join_all};
use kube::api::{DeleteParams, Patch, PatchParams, PostParams};
use kube::runtime::wait::await_condition;
use kube::{Api, Client, ResourceExt};
use laneway_crds::{Transport, TransportExt};
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};

use self::daemon::{Daemon, STARTUP_TIMEOUT, Spec};
use self::dir::Dir;
use self::kubelet::{Kubelet, unless_gone};
use self::plan::PodPlan;
pub(crate) use self::plan::{MAX_NODES, Plan};
use crate::{child, output, validate};

/// The namespace of the daemons' leases.
const NAMESPACE: &str = "laneway-system";
const POLL: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Manifests with one or more Transports; edits to the file are followed
    #[arg(short, long = "filename", value_name = "FILE")]
    file: PathBuf,
    /// Where sockets, logs, process ids and the kubeconfig go
    #[arg(long)]
    dir: PathBuf,
    /// Spread the pods over this many nodes [default: one for each pod]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=i64::from(MAX_NODES)))]
    nodes: Option<u16>,
}

pub(crate) async fn run(args: Args) -> anyhow::Result<()> {
    let text = validate::read(&args.file)?;
    let plan = Plan::parse(&text, args.nodes).with_context(|| validate::title(&args.file))?;
    let interrupted = interruption()?;
    let mut dev = Dev::start(&args.dir, args.nodes, Vec::new()).await?;
    let work = async {
        dev.apply(plan).await?;
        // Whoever started this may stop reading once it has seen the word.
        let _ = output::print("ready");
        follow(&mut dev, &args, text).await
    };
    let result = tokio::select! {
        result = work => result,
        () = interrupted => Ok(()),
    };
    dev.stop().await;
    result
}

/// Applies each edit to the file, for ever.
async fn follow(dev: &mut Dev, args: &Args, text: Vec<u8>) -> anyhow::Result<()> {
    let name = args.file.display();
    if args.file == Path::new("-") || !args.file.is_file() {
        return std::future::pending().await;
    }
    let mut handled = Some(text.clone());
    let mut previous = Some(text);
    loop {
        tokio::time::sleep(POLL).await;
        let text = std::fs::read(&args.file).ok();
        // An editor may be half way through saving: act only on what has been read twice.
        if std::mem::replace(&mut previous, text.clone()) != text || text == handled {
            continue;
        }
        match text.as_deref().context("it cannot be read").and_then(|text| Plan::parse(text, args.nodes)) {
            Err(error) => output::note(format_args!("{name} is not applied, and nothing has changed: {error:#}")),
            Ok(plan) => match dev.apply(plan).await {
                Ok(()) => output::note(format_args!("applied {name}")),
                Err(error) => output::note(format_args!("{name} is applied only in part: {error:#}")),
            },
        }
        handled = text;
    }
}

/// Ends when the user or the system asks this process to. The signals are caught from this call on.
pub(crate) fn interruption() -> anyhow::Result<impl Future<Output = ()>> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}

/// The API, the operator and the nodes.
pub(crate) struct Dev {
    _api: api::Server,
    client: Client,
    dir: Arc<Dir>,
    operator: Daemon,
    agent_program: PathBuf,
    agent_env: Vec<(&'static str, OsString)>,
    /// `None` for a node to each pod.
    node_count: Option<u16>,
    nodes: Vec<Kubelet>,
    transports: Vec<Transport>,
    pods: Vec<ScheduledPod>,
}

struct ScheduledPod {
    plan: PodPlan,
    node: usize,
    published: bool,
}

impl Dev {
    /// Starts the API and the operator. `agent_env` is added to every agent's environment.
    pub async fn start(
        dir: &Path,
        node_count: Option<u16>,
        mut agent_env: Vec<(&'static str, OsString)>,
    ) -> anyhow::Result<Self> {
        let operator_program = child::sibling("laneway-operator")?;
        let agent_program = child::sibling("laneway-agent")?;
        let dir = Arc::new(Dir::claim(dir)?);
        let api = api::Server::start().await?;
        let client = api.client().await?;
        dir::write_private(&dir.kubeconfig(), &laneway_crds::manifest::to_yaml(&api.kubeconfig())?)?;

        let kubeconfig = ("KUBECONFIG", dir.kubeconfig().into_os_string());
        agent_env.push(kubeconfig.clone());
        let operator = Daemon::start(Spec {
            title: "the operator".into(),
            program: operator_program,
            args: vec!["--namespace".into(), NAMESPACE.into()],
            env: vec![kubeconfig],
            files: dir.root().join("operator"),
        })?;

        Ok(Self {
            _api: api,
            client,
            dir,
            operator,
            agent_program,
            agent_env,
            node_count,
            nodes: Vec::new(),
            transports: Vec::new(),
            pods: Vec::new(),
        })
    }

    /// Makes the plan's transports and pods the only ones, and waits until members can join.
    pub async fn apply(&mut self, plan: Plan) -> anyhow::Result<()> {
        while let Some(index) = self.pods.iter().position(|pod| !plan.pods.contains(&pod.plan)) {
            let pod = &self.pods[index];
            self.nodes[pod.node].remove(&pod.plan).await?;
            self.pods.remove(index);
        }
        self.apply_transports(plan.transports).await?;

        while self.nodes.len() < self.node_count.map_or(0, usize::from) {
            self.add_node()?;
        }
        for plan in plan.pods {
            if !self.pods.iter().any(|pod| pod.plan == plan) {
                let node = self.choose_node()?;
                self.pods.push(ScheduledPod { plan, node, published: false });
            }
        }

        let nodes = &self.nodes;
        let published = try_join_all(self.pods.iter_mut().filter(|pod| !pod.published).map(async |pod| {
            nodes[pod.node].add(&pod.plan).await.with_context(|| format!("cannot start pod {}", pod.plan.name))?;
            pod.published = true;
            Ok(())
        }));
        let adopted = try_join_all(self.transports.iter().map(|transport| await_adoption(&self.client, transport)));
        tokio::try_join!(published, self.operator.unless_crashed(adopted))?;
        Ok(())
    }

    pub fn client(&self) -> Client {
        self.client.clone()
    }

    pub fn kubeconfig(&self) -> PathBuf {
        self.dir.kubeconfig()
    }

    pub fn socket(&self, pod: &str) -> PathBuf {
        self.dir.socket(pod)
    }

    /// Sends SIGKILL to the agent that serves `pod`, and returns the name of its node.
    pub fn kill_agent_of(&self, pod: &str) -> Option<String> {
        let node = self.pods.iter().find(|scheduled| scheduled.plan.name == pod)?.node;
        self.nodes[node].agent.kill();
        Some(dir::node_name(node))
    }

    /// Ends every daemon and waits for it, with the API still there for their last writes.
    pub async fn stop(self) {
        join_all(self.nodes.into_iter().map(|node| node.agent).chain([self.operator]).map(Daemon::stop)).await;
    }

    async fn apply_transports(&mut self, wanted: Vec<Transport>) -> anyhow::Result<()> {
        let same = |a: &Transport, b: &Transport| (a.namespace(), a.name_any()) == (b.namespace(), b.name_any());
        let before = std::mem::replace(&mut self.transports, wanted);
        for old in before.iter().filter(|old| !self.transports.iter().any(|new| same(old, new))) {
            unless_gone(transports(&self.client, old).delete(&old.name_any(), &DeleteParams::default()).await)?;
        }
        for new in &self.transports {
            let api = transports(&self.client, new);
            let name = new.name_any();
            let params = PatchParams::default();
            if api.get_opt(&name).await?.is_none() {
                api.create(&PostParams::default(), new).await?;
                continue;
            }
            // The spec is the file's alone. Annotations are also set by `rebuild` and `restart`, so they are merged.
            let spec = serde_json::from_value(json!([{"op": "add", "path": "/spec", "value": new.spec}]))?;
            api.patch(&name, &params, &Patch::Json::<()>(spec)).await?;
            let metadata = json!({"metadata": {"labels": new.labels(), "annotations": new.annotations()}});
            api.patch(&name, &params, &Patch::Merge(metadata)).await?;
        }
        Ok(())
    }

    /// The first of the least loaded nodes; a new one if each pod is to have its own and none is free.
    fn choose_node(&mut self) -> anyhow::Result<usize> {
        let load = |node| self.pods.iter().filter(|pod| pod.node == node).count();
        match (0..self.nodes.len()).map(|node| (load(node), node)).min() {
            Some((load, node)) if load == 0 || self.node_count.is_some() => Ok(node),
            _ => self.add_node(),
        }
    }

    fn add_node(&mut self) -> anyhow::Result<usize> {
        let node = self.nodes.len();
        let name = dir::node_name(node);
        self.dir.add_node(node)?;
        let flags = ["--node-name", &name, "--namespace", NAMESPACE, "--tcp-address", "127.0.0.1", "--tcp-port", "0"];
        let mut args = Vec::from(flags.map(OsString::from));
        args.extend(["--kubelet-dir".into(), self.dir.kubelet(node).into()]);
        let health = health_address().context("cannot find a free port on loopback")?;
        args.extend(["--health-address".into(), health.to_string().into()]);
        dir::write_private(&self.dir.agent_address(node), &format!("{health}\n"))?;
        let agent = Daemon::start(Spec {
            title: format!("the agent of {name}"),
            program: self.agent_program.clone(),
            args,
            env: self.agent_env.clone(),
            files: self.dir.node(node).join("agent"),
        })?;
        self.nodes.push(Kubelet { node, dir: self.dir.clone(), client: self.client.clone(), agent });
        Ok(node)
    }
}

/// An agent keeps its address through restarts. On 127.0.0.1 any connection could take the port meanwhile,
/// so each gets a loopback address of its own.
fn health_address() -> std::io::Result<SocketAddr> {
    let ip = Ipv4Addr::new(127, fastrand::u8(1..), fastrand::u8(..), fastrand::u8(1..255));
    TcpListener::bind((ip, 0))?.local_addr()
}

/// Waits until the operator has given `transport` an epoch.
async fn await_adoption(client: &Client, transport: &Transport) -> anyhow::Result<()> {
    let name = transport.name_any();
    let adopted = |now: Option<&Transport>| now.is_none_or(|transport| transport.active_config().is_some());
    let waited =
        tokio::time::timeout(STARTUP_TIMEOUT, await_condition(transports(client, transport), &name, adopted)).await;
    waited.ok().with_context(|| {
        format!("the operator did not adopt transport {name} in {STARTUP_TIMEOUT:?}: see its log")
    })??;
    Ok(())
}

fn transports(client: &Client, beside: &Transport) -> Api<Transport> {
    Api::namespaced(client.clone(), &beside.namespace().unwrap_or_default())
}
