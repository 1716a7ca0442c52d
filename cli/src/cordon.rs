//! `laneway cordon` and `uncordon`: edit a FabricNode's `spec.disabledPorts`. Its agent moves the lanes.

use anyhow::{Context, bail, ensure};
use kube::{Api, ResourceExt};
use laneway_crds::{FabricNode, PortRef};
use serde_json::json;

use crate::{cluster, output};

/// The agent may write the status between this command's read and its write.
const TRIES: usize = 5;

#[derive(clap::Args)]
pub struct Args {
    /// One port, such as gpu-7/mlx5_0/1, or every port of a node
    #[arg(value_name = "NODE[/DEVICE/PORT]", value_parser = target)]
    target: (String, Option<PortRef>),
    #[command(flatten)]
    flags: cluster::Flags,
}

fn target(text: &str) -> Result<(String, Option<PortRef>), &'static str> {
    match text.split('/').collect::<Vec<_>>()[..] {
        [node] => Ok((cluster::name(node)?, None)),
        [node, device, port] => {
            let port = port.parse().map_err(|_| "a port is a number, from 1")?;
            Ok((cluster::name(node)?, Some(PortRef { device: device.into(), port })))
        }
        _ => Err("expected NODE, or NODE/DEVICE/PORT such as gpu-7/mlx5_0/1"),
    }
}

pub async fn run(Args { target: (name, port), flags }: Args, cordon: bool) -> anyhow::Result<()> {
    let cluster = flags.connect().await?;
    let api = Api::<FabricNode>::all(cluster.client.clone());
    for _ in 0..TRIES {
        let node = cluster.request(api.get_opt(&name)).await?;
        let node = node.with_context(|| format!("there is no FabricNode {name:?}: see `kubectl get fabricnodes`"))?;
        let ports = node.status.iter().flat_map(|status| &status.ports);
        let present: Vec<_> =
            ports.map(|it| (PortRef { device: it.device.clone(), port: it.port }, it.usable)).collect();
        let mut known = node.spec.disabled_ports.clone();
        known.extend(
            present.iter().map(|(port, _)| port).filter(|port| !node.spec.disabled_ports.contains(port)).cloned(),
        );

        let is_meant = |it: &&PortRef| port.as_ref().is_none_or(|port| port == *it);
        let meant: Vec<_> = known.iter().filter(is_meant).collect();
        ensure!(!known.is_empty(), "node {name} has no RDMA port");
        ensure!(!meant.is_empty(), "node {name} has no such port; it has {}", list(&known));
        let is_disabled = |it: &&PortRef| if is_meant(it) { cordon } else { node.spec.disabled_ports.contains(it) };
        let disabled: Vec<_> = known.iter().filter(is_disabled).collect();

        let patch =
            json!({"metadata": {"resourceVersion": node.resource_version()}, "spec": {"disabledPorts": disabled}});
        if cluster.merge(&api, &name, patch).await? {
            if cordon && present.iter().all(|(port, usable)| !usable || disabled.contains(&port)) {
                output::note(format_args!("warning: {name} has no usable port left, so its Verbs lanes stay down"));
            }
            return output::print(format_args!(
                "node {name}: {} {}cordoned",
                list(meant),
                if cordon { "" } else { "un" }
            ));
        }
    }
    bail!("FabricNode {name} keeps changing, and was not edited: try again")
}

fn list<'a>(ports: impl IntoIterator<Item = &'a PortRef>) -> String {
    output::plain(&Vec::from_iter(ports.into_iter().map(|it| format!("{}/{}", it.device, it.port))).join(", "))
}
