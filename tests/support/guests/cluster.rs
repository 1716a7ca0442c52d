//! A real API server with the chart installed, the operator on the host, and two cabled guests as nodes.
//!
//! Both daemons come from the image and have only their service accounts' rights. No kubelet runs, so this does its
//! work: it starts each agent as the DaemonSet says, and gets each pod its volume from the agent's CSI socket.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::ensure;
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{self as core, PodSpec};
use kube::api::PostParams;
use kube::{Api, ResourceExt};
use laneway_agent::csi;
use laneway_crds::FabricNode;
use rustix::process::{Pid, Signal};
use serde_json::json;
use tempfile::TempDir;
use tokio::process::{Child, Command};

use super::container::{Container, Extras};
use super::guest::{self, Guest, Process, RAILS};
use super::helper::Request;
use crate::api::{ApiServer, NAMESPACE};
use crate::heap::Counter;
use crate::image::{self, Image};
use crate::{command, wait};

pub const NODES: usize = 2;
const KUBELET_DIR: &str = "/var/lib/kubelet";
/// A name in the API server's certificate, and where rxe-vm puts RXE_VM_PORT.
const API_NAME: &str = "kubernetes.default.svc";
const API_ADDRESS: &str = "10.0.2.100";

/// How the agents differ from those of today's image.
#[derive(Clone, Copy, Default)]
pub struct Setup<'a> {
    pub agent_images: Option<[&'a Image; NODES]>,
    pub heap_counter: Option<&'a Counter>,
}

pub struct Cluster {
    nodes: [Node; NODES],
    operator: Child,
    pub api: ApiServer,
    pub client: kube::Client,
    /// The DaemonSet's pods, as the API server has them.
    pub agent_spec: PodSpec,
    pub rootfs: PathBuf,
    scratch: Scratch,
}

struct Node {
    guest: Guest,
    container: Container,
    agent: Process,
}

/// A pod in the default namespace, whose container runs `laneway-ps` with no privilege and no device.
pub struct Pod {
    pub node: usize,
    container: Container,
}

struct Scratch(TempDir);

impl Cluster {
    /// Returns once both agents have reported their ports.
    pub async fn start() -> Self {
        Self::start_with(Setup::default()).await
    }

    pub async fn start_with(setup: Setup<'_>) -> Self {
        let scratch = Scratch(TempDir::with_prefix("laneway-guests-").expect("a temporary directory"));
        let (dir, rootfs) = (scratch.0.path(), image::get().await.rootfs());
        let api = ApiServer::without_crds().await;
        let port = api_port(&api);
        let client = api.client().await;
        let (agent_spec, one, two) =
            tokio::join!(install(&api, dir), Guest::boot(dir, 1, port), Guest::boot(dir, 2, port));
        let operator = spawn_operator(&rootfs, dir);
        let start = async |node: usize, guest| {
            let rootfs = setup.agent_images.map_or_else(|| rootfs.clone(), |images| images[node].rootfs());
            Node::start(guest, &api, &rootfs, &agent_spec, dir, setup.heap_counter).await
        };
        let nodes = tokio::join!(start(0, one), start(1, two)).into();
        Self { nodes, operator, api, client, agent_spec, rootfs, scratch }
    }

    pub fn guest(&self, node: usize) -> &Guest {
        &self.nodes[node].guest
    }

    pub fn agent(&self, node: usize) -> &Process {
        &self.nodes[node].agent
    }

    /// Kills a node's agent with SIGKILL. [`Self::start_agent`] starts the next.
    pub async fn kill_agent(&self, node: usize) {
        self.guest(node).signal(self.agent(node), Signal::KILL).await;
        self.guest(node).wait(self.agent(node)).await;
    }

    pub async fn start_agent(&mut self, node: usize) {
        let Node { guest, container, agent } = &mut self.nodes[node];
        *agent = container.run(guest, &[]).await;
    }

    pub fn signal_operator(&self, signal: Signal) {
        guest::signal(&self.operator, signal);
    }

    /// Kills the operator with SIGKILL, and starts another.
    pub async fn restart_operator(&mut self) {
        assert_eq!(self.operator.try_wait().expect("its state"), None, "the operator ended by itself");
        self.operator.kill().await.expect("the operator to end");
        self.operator = spawn_operator(&self.rootfs, self.scratch.0.path());
    }

    pub fn signal_api_server(&self, signal: Signal) {
        let record = fs::read_to_string(self.api.dir().join("control-plane/kube-apiserver.pid")).expect("its record");
        let pid = record.split(' ').next().and_then(|pid| Pid::from_raw(pid.parse().ok()?)).expect("a process id");
        rustix::process::kill_process(pid, signal).expect("a signal");
    }

    /// The image's `laneway` command, as an administrator.
    pub fn laneway(&self, args: &[&str]) -> Command {
        let mut laneway = command(self.rootfs.join("usr/local/bin/laneway"));
        laneway.args(args).env("KUBECONFIG", self.api.kubeconfig());
        laneway
    }

    /// Makes pod APP-INDEX on a node, labelled as a StatefulSet would.
    pub async fn add_pod(&self, node: usize, app: &str, index: usize) -> Pod {
        let (guest, name) = (self.guest(node), format!("{app}-{index}"));
        let pod = json!({
            "metadata": {"name": name, "labels": {"app": app, "apps.kubernetes.io/pod-index": index.to_string()}},
            "spec": {
                "nodeName": guest.name(),
                // With no kubelet the node soon counts as unreachable.
                "tolerations": [{"operator": "Exists"}],
                "automountServiceAccountToken": false,
                "containers": [{
                    "name": "main",
                    "image": self.agent_spec.containers[0].image,
                    // A guest has one processor, and busy members would leave little of it to the agent.
                    "command": ["nice", "laneway-ps"],
                    "securityContext": {"readOnlyRootFilesystem": true, "capabilities": {"drop": ["ALL"]}},
                    "volumeMounts": [{"name": "laneway", "mountPath": "/run/laneway", "readOnly": true}],
                }],
                "volumes": [{"name": "laneway", "csi": {"driver": csi::DRIVER_NAME}}],
            },
        });
        let pods = Api::<core::Pod>::namespaced(self.client.clone(), "default");
        let pod = serde_json::from_value(pod).expect("a pod");
        let pod = pods.create(&PostParams::default(), &pod).await.expect("a new pod");

        let uid = pod.uid().expect("a uid");
        let target = format!("{KUBELET_DIR}/pods/{uid}/volumes/kubernetes.io~csi/laneway/mount");
        let context = [
            (csi::POD_NAMESPACE_KEY, "default"),
            (csi::POD_NAME_KEY, &name),
            (csi::POD_UID_KEY, &uid),
            ("csi.storage.k8s.io/ephemeral", "true"),
        ];
        let publish = Request::Publish {
            kubelet_dir: KUBELET_DIR.into(),
            volume_id: format!("csi-{uid}"),
            target: target.clone(),
            context: context.into_iter().map(|(key, value)| (key.into(), value.into())).collect(),
        };
        guest.ask::<()>(publish).await;
        let extras = Extras { volumes: [("laneway".into(), target)].into(), ..Extras::default() };
        Pod { node, container: Container::create(guest, &self.rootfs, &name, &pod.spec.expect("a spec"), extras).await }
    }

    /// Runs `laneway-ps ARGS` in a pod.
    pub async fn run(&self, pod: &Pod, args: &[&str]) -> Process {
        pod.container.run(self.guest(pod.node), args).await
    }
}

impl Node {
    async fn start(
        guest: Guest,
        api: &ApiServer,
        rootfs: &Path,
        spec: &PodSpec,
        dir: &Path,
        heap_counter: Option<&Counter>,
    ) -> Self {
        let (client, port) = (api.client().await, api_port(api));
        let node = serde_json::from_value(json!({"metadata": {"name": guest.name()}})).expect("a node");
        Api::<core::Node>::all(client.clone()).create(&PostParams::default(), &node).await.expect("a new node");
        // As a pod's token would, this names the node, which the chart's admission policies go by.
        let bound = ["--bound-object-kind=Node", "--bound-object-name", &guest.name()];
        let token = api.token(NAMESPACE, spec.service_account_name.as_ref().expect("an account"), &bound).await;
        let account = dir.join(format!("{}-account", guest.name()));
        fs::create_dir(&account)
            .and_then(|()| fs::write(account.join("token"), token))
            .and_then(|()| fs::write(account.join("namespace"), NAMESPACE))
            .and_then(|()| fs::copy(api.authority(), account.join("ca.crt")))
            .expect("the agent's credentials");
        guest
            .sh(&format!(
                "mkdir -p {KUBELET_DIR}; mount -t tmpfs kubelet {KUBELET_DIR}; cd {KUBELET_DIR}
                 mkdir pods plugins plugins_registry; echo {API_ADDRESS} {API_NAME} >/run/hosts"
            ))
            .await;
        let mut extras = Extras {
            fields: [
                ("metadata.namespace", NAMESPACE.into()),
                ("metadata.name", format!("agent-{}", guest.name())),
                ("spec.nodeName", guest.name()),
                ("status.hostIP", guest.address(0).to_string()),
            ]
            .into(),
            env: vec![
                ("KUBERNETES_SERVICE_HOST".into(), API_NAME.into()),
                ("KUBERNETES_SERVICE_PORT".into(), port.to_string()),
            ],
            mounts: vec![
                ("/run/hosts".into(), "/etc/hosts".into()),
                (account.display().to_string(), "/run/secrets/kubernetes.io/serviceaccount".into()),
            ],
            ..Extras::default()
        };
        if let Some(library) = heap_counter.map(Counter::library) {
            let dir = library.with_file_name("").display().to_string();
            extras.mounts.push((dir.clone(), dir));
            extras.env.push(("LD_PRELOAD".into(), library.display().to_string()));
        }
        let container = Container::create(&guest, rootfs, "agent", spec, extras).await;
        let agent = container.run(&guest, &[]).await;
        wait::until("the agent to report its ports", async || {
            let node = Api::<FabricNode>::all(client.clone()).get(&guest.name()).await?;
            let ports = node.status.map(|status| status.ports).unwrap_or_default();
            ensure!(ports.iter().filter(|port| port.usable).count() == RAILS, "{ports:?}");
            Ok(())
        })
        .await;
        Self { guest, container, agent }
    }
}

/// Installs the chart, writes the operator's credentials into `dir`, and gives the spec of the agents' pods.
async fn install(api: &ApiServer, dir: &Path) -> PodSpec {
    // An emulated guest on a busy host can be silent for seconds.
    api.install_chart(&["--set", "agent.extraArgs={--lane-timeout=5s}"]).await;
    let agents = Api::<DaemonSet>::namespaced(api.client().await, NAMESPACE).get("laneway-agent").await;
    api.write_kubeconfig(&dir.join("operator.kubeconfig"), &api.token(NAMESPACE, "laneway-operator", &[]).await);
    agents.expect("the DaemonSet").spec.and_then(|spec| spec.template.spec).expect("its pods' spec")
}

fn api_port(api: &ApiServer) -> u16 {
    api.url().rsplit(':').next().and_then(|port| port.parse().ok()).expect("a port")
}

fn spawn_operator(rootfs: &Path, dir: &Path) -> Child {
    let log = File::options().create(true).append(true).open(dir.join("operator.log")).expect("a log");
    let mut operator = command(rootfs.join("usr/local/bin/laneway-operator"));
    operator.env_clear().env("KUBECONFIG", dir.join("operator.kubeconfig")).env("POD_NAMESPACE", NAMESPACE);
    operator.env("RUST_LOG", "info").stderr(log).spawn().expect("the operator")
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if std::thread::panicking() {
            crate::print_logs(self.0.path());
            self.0.disable_cleanup(true);
            eprintln!("the whole logs are in {}", self.0.path().display());
        }
    }
}
