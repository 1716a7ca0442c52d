//! A real API server, the operator, and two nodes with an agent and a pod each. There is no kubelet: this module
//! starts the agents, with their defaults, and asks them for the pods' volumes.

use std::fs::{self, OpenOptions};
use std::path::{Path, PathBuf};

use crate::api::{self, ApiServer};
use crate::faults::{Filter, Network};
use crate::lane_sets::{is_at_rest, is_ready};
use crate::{binary, command, records, wait};
use anyhow::{Context, ensure};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::{DeleteParams, ListParams, PostParams};
use kube::{Api, Client, ResourceExt};
use laneway::Member;
use laneway_agent::csi::proto::NodePublishVolumeRequest;
use laneway_agent::csi::proto::node_client::NodeClient;
use laneway_agent::{csi, volume};
use laneway_crds::{LaneSet, TRANSPORT_LABEL, Transport};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, from_value, json};
use tempfile::TempDir;
use tokio::process::{Child, Command};

const NAMESPACE: &str = "default";

/// A role, and the name of its one pod's app and node.
#[derive(Clone, Copy, Debug)]
pub enum Role {
    Caller,
    Server,
}

impl Role {
    pub const BOTH: [Self; 2] = [Self::Caller, Self::Server];

    pub fn name(self) -> &'static str {
        ["caller", "server"][self as usize]
    }

    /// Where its agent takes lanes.
    pub fn port(self) -> u16 {
        7471 + self as u16
    }
}

#[derive(Default)]
pub struct Setup<'a> {
    /// Where the daemons' programs are, if they are not today's.
    pub programs: Option<&'a Path>,
    /// Install the chart with these flags, and run the daemons under its service accounts.
    pub chart: Option<&'a [&'a str]>,
    pub api_flags: &'a str,
    pub operator_flags: &'a [&'a str],
    /// The agents take any free ports in place of [`Role::port`], since other clusters share the network.
    pub any_ports: bool,
}

pub struct Cluster {
    /// By [`Role`], and then those that were added.
    agents: Vec<Child>,
    operator: Option<Child>,
    pub client: Client,
    pub api: ApiServer,
    dir: TempDir,
    /// Where the daemons' programs are.
    programs: PathBuf,
    operator_flags: Vec<String>,
    has_chart: bool,
    any_ports: bool,
    /// What the agents that start from now on take for sysfs. At first it is empty.
    pub sysfs: PathBuf,
}

impl Cluster {
    pub async fn start() -> anyhow::Result<Self> {
        Self::start_with(Setup::default()).await
    }

    pub async fn start_with(
        Setup { programs, chart, api_flags, operator_flags, any_ports }: Setup<'_>,
    ) -> anyhow::Result<Self> {
        let api = ApiServer::with_flags(api_flags).await;
        match chart {
            Some(flags) => api.install_chart(flags).await,
            None => api.install_crds().await,
        }
        api.await_crds().await;
        let mut this = Self {
            agents: Vec::new(),
            operator: None,
            operator_flags: operator_flags.iter().map(|&flag| flag.into()).collect(),
            sysfs: api.dir().join("empty"),
            client: api.client().await,
            api,
            dir: TempDir::with_prefix("laneway-daemons-")?,
            programs: programs.map_or_else(|| binary("laneway-agent").with_file_name(""), Into::into),
            has_chart: chart.is_some(),
            any_ports,
        };
        this.write_kubeconfig("operator", "laneway-operator", &[]).await;
        this.restart_operator().await?;
        for role in Role::BOTH {
            this.add_node(role.name(), role.port()).await?;
            this.add_pod(role.name(), role.name(), 0).await?;
        }
        Ok(this)
    }

    /// `port` is where its agent takes lanes.
    pub async fn add_node(&mut self, name: &str, port: u16) -> anyhow::Result<()> {
        let node = from_value(json!({"metadata": {"name": name}}))?;
        Api::<Node>::all(self.client.clone()).create(&PostParams::default(), &node).await?;
        if self.has_chart {
            // The chart's admission policies go by the node that a pod's token names.
            let (account, pod) = ("laneway-agent", format!("agent-{name}"));
            let spec = json!({
                "nodeName": name,
                "serviceAccountName": account,
                "tolerations": [{"operator": "Exists"}],
                "containers": [{"name": "agent", "image": "none"}],
            });
            let object = from_value(json!({"metadata": {"name": pod}, "spec": spec}))?;
            Api::<Pod>::namespaced(self.client.clone(), api::NAMESPACE).create(&PostParams::default(), &object).await?;
            self.write_kubeconfig(name, account, &["--bound-object-kind=Pod", "--bound-object-name", &pod]).await;
        }
        self.agents.push(self.agent(name, port)?.spawn()?);
        Ok(())
    }

    /// That of the operator, or of a node's agent.
    pub fn kubeconfig(&self, title: &str) -> PathBuf {
        if self.has_chart { self.dir.path().join(format!("{title}.kubeconfig")) } else { self.api.kubeconfig() }
    }

    async fn write_kubeconfig(&self, title: &str, account: &str, flags: &[&str]) {
        if self.has_chart {
            self.api.write_kubeconfig(&self.kubeconfig(title), &self.api.token(api::NAMESPACE, account, flags).await);
        }
    }

    /// The old one gives up its Lease.
    pub async fn restart_operator(&mut self) -> anyhow::Result<()> {
        if let Some(mut old) = self.operator.take() {
            kill_process(
                old.id().and_then(|id| Pid::from_raw(id.cast_signed())).context("it has ended")?,
                Signal::TERM,
            )?;
            old.wait().await?;
        }
        self.operator = Some(self.daemon("laneway-operator", "operator")?.args(&self.operator_flags).spawn()?);
        Ok(())
    }

    pub fn log(&self, title: &str) -> String {
        fs::read_to_string(self.dir.path().join(format!("{title}.log"))).unwrap_or_default()
    }

    fn daemon(&self, program: &str, title: &str) -> anyhow::Result<Command> {
        let path = self.programs.join(program);
        ensure!(path.is_file(), "{} is missing: run `make build` first", path.display());
        let log = OpenOptions::new().create(true).append(true).open(self.dir.path().join(format!("{title}.log")))?;
        let mut daemon = command(path);
        // No setting of the user's may reach it, be it a proxy or a timeout.
        let namespace = if self.has_chart { api::NAMESPACE } else { NAMESPACE };
        daemon.env_clear().env("KUBECONFIG", self.kubeconfig(title)).args(["--namespace", namespace]).stderr(log);
        Ok(daemon)
    }

    fn agent(&self, node: &str, port: u16) -> anyhow::Result<Command> {
        let port = if self.any_ports { 0 } else { port };
        let mut agent = self.daemon("laneway-agent", node)?;
        agent.args(["--node-name", node, "--tcp-address", "127.0.0.1", "--tcp-port", &port.to_string()]);
        agent.arg("--kubelet-dir").arg(self.kubelet_dir(node)).arg("--sysfs").arg(&self.sysfs);
        // All agents have the same address.
        agent.env("LANEWAY_CONTROL_PORT", "0");
        Ok(agent)
    }

    pub fn kubelet_dir(&self, node: &str) -> PathBuf {
        self.dir.path().join(node)
    }

    fn volume(&self, node: &str, app: &str) -> PathBuf {
        self.kubelet_dir(node).join("pods").join(app)
    }

    /// The socket of a node's one pod of an app.
    pub fn socket(&self, node: &str, app: &str) -> PathBuf {
        self.volume(node, app).join(volume::SOCKET_NAME)
    }

    pub async fn add_pod(&self, node: &str, app: &str, index: u32) -> anyhow::Result<()> {
        self.add_pod_in(NAMESPACE, node, app, index).await
    }

    pub async fn add_pod_in(&self, namespace: &str, node: &str, app: &str, index: u32) -> anyhow::Result<()> {
        let name = &*format!("{app}-{index}");
        let pod = from_value(json!({
            "metadata": {"name": name, "labels": {"app": app, "apps.kubernetes.io/pod-index": index.to_string()}},
            "spec": {
                "nodeName": node,
                "containers": [{"name": "main", "image": "none"}],
                // Its node never reports, so it would be evicted.
                "tolerations": [{"operator": "Exists"}],
            },
        }))?;
        let pod = Api::<Pod>::namespaced(self.client.clone(), namespace).create(&PostParams::default(), &pod).await?;
        let context = [
            (csi::POD_NAMESPACE_KEY, namespace),
            (csi::POD_NAME_KEY, name),
            (csi::POD_UID_KEY, &pod.uid().unwrap_or_default()),
            ("csi.storage.k8s.io/ephemeral", "true"),
        ];
        let request = NodePublishVolumeRequest {
            volume_id: name.into(),
            target_path: self.volume(node, app).display().to_string(),
            volume_context: context.into_iter().map(|(key, value)| (key.into(), value.into())).collect(),
        };
        fs::create_dir_all(self.kubelet_dir(node).join("pods"))?;
        let socket = format!("unix://{}", csi::plugin_dir(&self.kubelet_dir(node)).join(csi::SOCKET_NAME).display());
        let mut driver =
            wait::until("an agent to start", async || Ok(NodeClient::connect(socket.clone()).await?)).await;
        driver.node_publish_volume(request).await.context("cannot publish a volume").map(drop)
    }

    pub fn agent_pid(&self, role: Role) -> anyhow::Result<u32> {
        self.agents[role as usize].id().context("an agent has ended")
    }

    pub fn operator_pid(&self) -> anyhow::Result<u32> {
        self.operator.as_ref().and_then(Child::id).context("the operator has ended")
    }

    /// Leaves the API server by itself.
    pub async fn kill_daemons(&mut self) -> anyhow::Result<()> {
        for daemon in self.operator.iter_mut().chain(&mut self.agents) {
            daemon.kill().await?;
        }
        Ok(())
    }

    /// Sends SIGKILL, and waits for the process to end.
    pub async fn kill_agent(&mut self, role: Role) -> anyhow::Result<()> {
        Ok(self.agents[role as usize].kill().await?)
    }

    /// That of the node which was added last.
    pub async fn remove_last_agent(&mut self) -> anyhow::Result<()> {
        Ok(self.agents.pop().context("there is none")?.kill().await?)
    }

    pub fn start_agent(&mut self, role: Role) -> anyhow::Result<()> {
        self.agents[role as usize] = self.agent(role.name(), role.port())?.spawn()?;
        Ok(())
    }

    /// Makes a transport of so many callers and servers, in which each caller connects to each server. `spec` has its
    /// other fields.
    pub async fn create_transport(&self, name: &str, processes: [u32; 2], mut spec: Value) -> anyhow::Result<()> {
        let role = |role: Role| {
            let (name, processes) = (role.name(), processes[role as usize]);
            json!({"name": name, "selector": {"matchLabels": {"app": name}}, "processesPerPod": processes})
        };
        spec["roles"] = json!(Role::BOTH.map(role));
        spec["roles"][Role::Caller as usize]["connectsTo"] = json!([{"role": Role::Server.name()}]);
        spec["fabric"] = json!({"providers": ["Tcp"]});
        let transport = from_value(json!({"metadata": {"name": name}, "spec": spec}))?;
        self.transports().create(&PostParams::default(), &transport).await?;
        Ok(())
    }

    /// Its members must have left. Returns once its lane sets are gone.
    pub async fn delete_transport(&self, name: &str) -> anyhow::Result<()> {
        self.ready_lane_sets(name, 0).await;
        self.transports().delete(name, &DeleteParams::default()).await?;
        Ok(())
    }

    pub async fn join(&self, transport: &str, role: Role, local_rank: u32) -> Result<Member, laneway::Error> {
        laneway::join(transport).socket(self.socket(role.name(), role.name())).local_rank(local_rank).await
    }

    pub fn transports(&self) -> Api<Transport> {
        Api::namespaced(self.client.clone(), NAMESPACE)
    }

    pub fn lane_sets(&self) -> Api<LaneSet> {
        Api::namespaced(self.client.clone(), NAMESPACE)
    }

    /// Waits until a transport has that many lane sets, and all their lanes are Ready.
    pub async fn ready_lane_sets(&self, transport: &str, count: usize) -> Vec<LaneSet> {
        let params = ListParams::default().labels(&format!("{TRANSPORT_LABEL}={transport}"));
        wait::until("every lane to be Ready", async || {
            let sets = self.lane_sets().list(&params).await?.items;
            let ready = sets.iter().filter(|set| is_ready(set)).count();
            ensure!(
                sets.len() == count && ready == count,
                "{ready} of {} lane sets are, of {count} wanted",
                sets.len()
            );
            Ok(sets)
        })
        .await
    }

    /// Waits until there are that many lane sets, each Ready in its spec's generations, which are at least `generation`.
    pub async fn await_rest(&self, count: usize, generation: u32) {
        let is_at_rest =
            |set: &&LaneSet| is_at_rest(set) && set.spec.lanes.iter().all(|lane| lane.generation.0 >= generation);
        wait::within(10 * wait::PATIENCE, "the lane sets to come to rest", async || {
            // A list of many takes the processors from the writes that it waits for.
            tokio::time::sleep(std::time::Duration::from_secs(3)).await;
            let resting = self.lane_sets().list(&ListParams::default()).await?.iter().filter(is_at_rest).count();
            ensure!(resting == count, "{resting} have");
            Ok(())
        })
        .await;
    }

    /// Closes the API server's port, once the agents can do without it.
    pub async fn take_api_away<'a>(&self, network: &'a Network) -> anyhow::Result<Filter<'a>> {
        records::await_complete(self.client.clone(), |node| self.dir.path().join(node)).await;
        let port = self.api.url().rsplit(':').next().unwrap_or_default().parse()?;
        Ok(network.close_port(port).await)
    }

    pub fn print_logs(&self) {
        crate::print_logs(self.dir.path());
    }
}

/// How often its lanes have been rebuilt, in all.
pub fn rebuilds(set: &LaneSet) -> u32 {
    (0..set.spec.lanes.len()).filter_map(|lane| set.generation(lane)).map(|generation| generation.0 - 1).sum()
}
