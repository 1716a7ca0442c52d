//! The stand-in kubelet of one node: it runs the node's agent, and makes and removes pods.
//!
//! A pod is an object and a volume; its processes are the user's. Like a real kubelet, this one publishes each
//! volume once, retrying until the driver has answered, and never again for an agent that restarts.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use k8s_openapi::api::core::v1::Pod;
use kube::api::{DeleteParams, Patch, PatchParams, PostParams};
use kube::{Api, Client, ResourceExt};
use laneway_agent::csi::proto::node_client::NodeClient;
use laneway_agent::csi::proto::{NodePublishVolumeRequest, NodeUnpublishVolumeRequest};
use laneway_agent::csi::{self, DRIVER_NAME};
use serde_json::json;
use tokio::time::Instant;
use tonic::Code;
use tonic::transport::{Channel, Endpoint};

use super::daemon::{Daemon, STARTUP_TIMEOUT};
use super::dir::{self, Dir};
use super::plan::PodPlan;

const RETRY: Duration = Duration::from_millis(20);

pub struct Kubelet {
    pub node: usize,
    pub dir: Arc<Dir>,
    pub client: Client,
    pub agent: Daemon,
}

impl Kubelet {
    /// Makes the pod and its volume. After a failure it may be called again.
    pub async fn add(&self, plan: &PodPlan) -> anyhow::Result<()> {
        let pods = Api::<Pod>::namespaced(self.client.clone(), &plan.namespace);
        let pod = match pods.get_opt(&plan.name).await? {
            Some(pod) => pod,
            None => pods.create(&PostParams::default(), &self.object(plan)?).await?,
        };
        let context = [
            (csi::POD_NAMESPACE_KEY, plan.namespace.clone()),
            (csi::POD_NAME_KEY, plan.name.clone()),
            (csi::POD_UID_KEY, pod.uid().unwrap_or_default()),
            ("csi.storage.k8s.io/ephemeral", "true".into()),
        ];
        let request = NodePublishVolumeRequest {
            volume_id: volume_id(plan),
            target_path: self.target(plan)?,
            volume_context: context.into_iter().map(|(key, value)| (key.to_owned(), value)).collect(),
        };
        self.call(async |mut driver| driver.node_publish_volume(request.clone()).await).await?;
        let running = Patch::Merge(json!({"status": {"phase": "Running"}}));
        pods.patch_status(&plan.name, &PatchParams::default(), &running).await?;
        self.dir.link(self.node, &plan.name)
    }

    pub async fn remove(&self, plan: &PodPlan) -> anyhow::Result<()> {
        self.dir.unlink(&plan.name);
        let request = NodeUnpublishVolumeRequest { volume_id: volume_id(plan), target_path: self.target(plan)? };
        self.call(async |mut driver| driver.node_unpublish_volume(request.clone()).await).await?;
        let pods = Api::<Pod>::namespaced(self.client.clone(), &plan.namespace);
        unless_gone(pods.delete(&plan.name, &DeleteParams::default()).await)
    }

    fn object(&self, plan: &PodPlan) -> serde_json::Result<Pod> {
        serde_json::from_value(json!({
            "metadata": {"name": plan.name, "labels": plan.labels},
            "spec": {
                "nodeName": dir::node_name(self.node),
                "containers": [{"name": "main", "volumeMounts": [{"name": "laneway", "mountPath": "/run/laneway"}]}],
                "volumes": [{"name": "laneway", "csi": {"driver": DRIVER_NAME}}],
            },
        }))
    }

    fn target(&self, plan: &PodPlan) -> anyhow::Result<String> {
        let target = self.dir.volume(self.node, &plan.name);
        Ok(target.to_str().context("CSI takes only UTF-8 paths: choose another --dir")?.to_owned())
    }

    /// Calls the driver, waiting for it if it is starting or was killed.
    async fn call<T>(&self, call: impl AsyncFn(NodeClient<Channel>) -> Result<T, tonic::Status>) -> anyhow::Result<()> {
        let node = dir::node_name(self.node);
        let deadline = Instant::now() + STARTUP_TIMEOUT;
        let attempts = async {
            loop {
                if let Ok(driver) = connect(csi::plugin_dir(&self.dir.kubelet(self.node))).await {
                    match call(driver).await {
                        Ok(_) => return Ok(()),
                        // These are how a broken connection shows.
                        Err(status) if matches!(status.code(), Code::Unavailable | Code::Unknown | Code::Cancelled) => {
                        }
                        Err(status) => bail!("the agent of {node} refused a volume: {}", status.message()),
                    }
                }
                tokio::time::sleep(RETRY).await;
            }
        };
        let answer = tokio::time::timeout_at(deadline, self.agent.unless_crashed(attempts)).await;
        answer.ok().with_context(|| {
            format!(
                "the agent of {node} did not answer in {STARTUP_TIMEOUT:?}: see {}/agent.log",
                self.dir.node(self.node).display()
            )
        })?
    }
}

/// Connects through a descriptor of the directory, whose path may be longer than a socket address can be.
async fn connect(plugin_dir: PathBuf) -> anyhow::Result<NodeClient<Channel>> {
    let dir = File::open(plugin_dir)?;
    let endpoint = Endpoint::from_shared(format!("unix:///proc/self/fd/{}/{}", dir.as_raw_fd(), csi::SOCKET_NAME))?;
    Ok(NodeClient::new(endpoint.connect().await?))
}

fn volume_id(plan: &PodPlan) -> String {
    format!("csi-{}", plan.name)
}

/// The result of a deletion, for which being too late is as good as success.
pub fn unless_gone<T>(deletion: kube::Result<T>) -> anyhow::Result<()> {
    match deletion {
        Err(kube::Error::Api(status)) if status.is_not_found() => Ok(()),
        Err(error) => Err(error.into()),
        Ok(_) => Ok(()),
    }
}
