//! Fetching the agents' metrics: directly where they can be reached, and else through the API server's pod proxy.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context, ensure};
use kube::ResourceExt;
use laneway_crds::FabricNode;

use crate::cluster::{self, Cluster};

/// How many agents are asked at once.
pub const MAX_CONCURRENT: usize = 32;

pub struct Scraper<'a> {
    cluster: &'a Cluster,
    direct: reqwest::Client,
    /// Nodes that are not tried directly again.
    unreachable: Mutex<BTreeSet<String>>,
}

impl<'a> Scraper<'a> {
    pub fn new(cluster: &'a Cluster) -> anyhow::Result<Self> {
        let direct = reqwest::Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none());
        let direct = direct.connect_timeout(Duration::from_secs(1)).timeout(Duration::from_secs(10)).build()?;
        Ok(Self { cluster, direct, unreachable: Mutex::default() })
    }

    pub async fn page(&self, node: &FabricNode) -> anyhow::Result<String> {
        let name = node.name_any();
        let status = node.status.clone().unwrap_or_default();
        let address: SocketAddr = status.metrics_address.context("its agent serves no metrics")?.parse()?;
        let Some(pod) = status.agent_pod else { return self.directly(&name, address).await };
        if self.unreachable.lock().is_ok_and(|unreachable| !unreachable.contains(&name))
            && let Ok(page) = self.directly(&name, address).await
        {
            return Ok(page);
        }
        if let Ok(mut unreachable) = self.unreachable.lock() {
            unreachable.insert(name.clone());
        }
        let proxied = self.by_proxy(&pod, address.port()).await;
        proxied.with_context(|| format!("its agent answers neither at {address} nor through the proxy of pod {pod}"))
    }

    async fn directly(&self, node: &str, address: SocketAddr) -> anyhow::Result<String> {
        let page =
            self.direct.get(format!("http://{address}/metrics")).send().await?.error_for_status()?.text().await?;
        // Outside the cluster, a private address may be some other machine's.
        let is_its_own = samples(&page).any(|it| it.name == "agent_info" && it.label("node") == Some(node));
        ensure!(is_its_own, "what answers at {address} is not its agent");
        Ok(page)
    }

    async fn by_proxy(&self, pod: &str, port: u16) -> anyhow::Result<String> {
        let names =
            pod.split_once('/').and_then(|(namespace, pod)| cluster::name(namespace).ok().zip(cluster::name(pod).ok()));
        let (namespace, pod) = names.context("that is not a pod's name")?;
        let request =
            axum::http::Request::get(format!("/api/v1/namespaces/{namespace}/pods/{pod}:{port}/proxy/metrics"));
        self.cluster.request(self.cluster.client.request_text(request.body(Vec::new())?)).await
    }
}

/// One line of a page.
pub struct Sample<'a> {
    /// Without `laneway_`.
    pub name: &'a str,
    labels: &'a str,
    pub value: f64,
}

/// The labels that are read hold names and numbers, so none needs unescaping.
pub fn samples(page: &str) -> impl Iterator<Item = Sample<'_>> {
    page.lines().filter_map(|line| {
        let (name, rest) = line.strip_prefix("laneway_")?.split_once('{')?;
        let (labels, value) = rest.rsplit_once("} ")?;
        Some(Sample { name, labels, value: value.parse().ok()? })
    })
}

impl<'a> Sample<'a> {
    pub fn label(&self, name: &str) -> Option<&'a str> {
        self.labels.split(',').find_map(|pair| pair.strip_prefix(name)?.strip_prefix("=\"")?.strip_suffix('"'))
    }
}
