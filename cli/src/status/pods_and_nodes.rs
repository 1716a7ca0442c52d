//! The pods and nodes around a transport. They only explain, so what the user may not read is left out.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::api::ListParams;
use laneway_crds::{Config, DRIVER_NAME, FabricNode, Phase, Transport, TransportExt, TransportMember, admission};
use serde::Serialize;

use super::fabric::{self, Trouble};
use super::waiting::{self, Waiting};
use crate::cluster::Cluster;
use crate::query::Snapshot;

#[derive(Default)]
pub struct PodsAndNodes {
    /// Those that match any role, by namespace and name.
    pods: BTreeMap<(Option<String>, String), Arc<Pod>>,
    pub nodes: Vec<FabricNode>,
    pub troubles: Vec<Trouble>,
    pub waiting: Vec<Waiting>,
}

/// A pod that matches a role, and has no member.
#[derive(Clone, Serialize)]
pub struct Unjoined {
    pub pod: String,
    pub role: String,
    pub reason: String,
}

impl PodsAndNodes {
    pub async fn read(cluster: &Cluster, snapshot: &Snapshot) -> Self {
        let mut selectors = BTreeSet::new();
        for transport in &snapshot.transports {
            selectors
                .extend(transport.spec.roles.iter().map(|role| (transport.namespace(), role.selector.to_string())));
        }
        let mut pods = BTreeMap::new();
        for (namespace, selector) in selectors {
            let there = Cluster { namespace, ..cluster.clone() };
            let listed = there.list::<Pod>(&ListParams::default().labels(&selector)).await.unwrap_or_default();
            pods.extend(listed.into_iter().map(|pod| ((pod.namespace(), pod.name_any()), pod)));
        }
        let nodes = cluster.nodes().await.unwrap_or_default();
        Self {
            pods,
            troubles: fabric::read(cluster, &nodes).await,
            waiting: waiting::read(cluster, snapshot, &nodes).await,
            nodes,
        }
    }

    pub fn unjoined(&self, transport: &Transport, members: &[Arc<TransportMember>]) -> Vec<Unjoined> {
        let Some((_, config)) = transport.active_config() else { return Vec::new() };
        let specs = members.iter().map(|member| &member.spec);
        let present =
            specs.filter(|it| Some(&it.transport_uid) == transport.metadata.uid.as_ref() && it.phase != Phase::Gone);
        let joined: BTreeSet<_> = present.map(|member| &member.pod_uid).collect();
        let pods = self.pods.values().filter(|pod| {
            pod.namespace() == transport.namespace()
                && pod.metadata.deletion_timestamp.is_none()
                && pod.metadata.uid.as_ref().is_none_or(|uid| !joined.contains(uid))
        });
        pods.filter_map(|pod| {
            let role = config.roles.iter().find(|role| role.matches(pod.labels()))?.name.clone();
            Some(Unjoined { pod: pod.name_any(), role, reason: self.why_not_joined(pod, &config)? })
        })
        .collect()
    }

    /// `None` for a pod whose work is done.
    fn why_not_joined(&self, pod: &Pod, config: &Config) -> Option<String> {
        let spec = pod.spec.as_ref()?;
        let status = pod.status.clone().unwrap_or_default();
        let phase = status.phase.as_deref().unwrap_or("Pending");
        let mut volumes = spec.volumes.iter().flatten();
        let volume = volumes.find(|volume| volume.csi.as_ref().is_some_and(|csi| csi.driver == DRIVER_NAME));
        let mut mounts = spec.containers.iter().flat_map(|container| container.volume_mounts.iter().flatten());
        let mut containers = status.container_statuses.iter().flatten();
        let waiting = containers.find_map(|container| container.state.as_ref()?.waiting.as_ref()?.reason.as_ref());
        let has_agent = |node: &String| self.nodes.is_empty() || self.nodes.iter().any(|it| it.name_any() == *node);

        Some(match (volume, &spec.node_name, admission::admit(config, pod.labels(), 0), waiting) {
            _ if phase == "Succeeded" => return None,
            (None, ..) => format!("it has no csi volume with driver {DRIVER_NAME}"),
            (Some(volume), ..) if !mounts.any(|mount| mount.name == volume.name) => {
                format!("no container mounts its volume {}", volume.name)
            }
            (_, _, Err(why), _) => why,
            (_, None, ..) => "it is not scheduled: see `kubectl describe pod`".into(),
            (_, Some(node), ..) if !has_agent(node) => format!("its node {node} has no agent: see agent.nodeSelector"),
            (.., Some(why)) => format!("a container is waiting: {why}"),
            _ if phase != "Running" => format!("it is {phase}: see `kubectl describe pod`"),
            _ => "it runs, and no process of it is joined: see its log".into(),
        })
    }
}
