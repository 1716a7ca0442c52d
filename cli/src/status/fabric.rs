//! Which nodes and rails are sick.
//!
//! A port that is down on every node was probably never cabled. So one counts only if another node can use the port of
//! the same name.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use kube::api::ListParams;
use laneway_crds::condition::{PEERS_CONNECTED, RDMA_READY};
use laneway_crds::{AGENT_LEASE_LABEL, FabricNode, PortStatus};
use serde::Serialize;

use crate::cluster::Cluster;
use crate::output::{self, or_dash};

const MAX_ROWS: usize = 64;
const MAX_JOBS: usize = 4;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Trouble {
    pub node: String,
    /// `None` if it is the whole node's.
    port: Option<String>,
    problem: String,
    /// Only lanes on `Verbs` feel it.
    #[serde(skip)]
    pub is_rdma: bool,
}

/// Whoever may not read the agents' Leases is not told of silent agents.
pub async fn read(cluster: &Cluster, nodes: &[FabricNode]) -> Vec<Trouble> {
    if nodes.is_empty() {
        return Vec::new();
    }
    let namespace =
        nodes.iter().find_map(|node| Some(node.status.as_ref()?.agent_pod.as_ref()?.split_once('/')?.0.into()));
    let leases =
        Cluster { namespace, ..cluster.clone() }.list::<Lease>(&ListParams::default().labels(AGENT_LEASE_LABEL)).await;
    let is_current = |lease: &Lease| {
        let spec = lease.spec.as_ref()?;
        let age = Timestamp::now().as_second() - spec.renew_time.as_ref()?.0.as_second();
        spec.holder_identity.clone().filter(|_| age <= spec.lease_duration_seconds.unwrap_or(0).into())
    };
    troubles(nodes, leases.ok().map(|leases| leases.iter().filter_map(|lease| is_current(lease)).collect()).as_ref())
}

fn ports(node: &FabricNode) -> impl Iterator<Item = (String, &PortStatus)> {
    node.status.iter().flat_map(|status| &status.ports).map(|port| (format!("{}/{}", port.device, port.port), port))
}

fn troubles(nodes: &[FabricNode], live_agents: Option<&BTreeSet<String>>) -> Vec<Trouble> {
    let in_use: BTreeSet<_> =
        nodes.iter().flat_map(ports).filter(|(_, port)| port.usable).map(|(name, _)| name).collect();
    let mut all = Vec::new();
    for node in nodes {
        let mut add = |port, is_rdma, problem| all.push(Trouble { node: node.name_any(), port, problem, is_rdma });
        if live_agents.is_some_and(|live| !live.contains(&node.name_any())) {
            add(None, false, "its agent does not renew its Lease, or the node has gone".into());
            continue;
        }
        for condition in node.status.iter().flat_map(|status| &status.conditions).filter(|it| it.status == "False") {
            let is_rdma = condition.type_ == RDMA_READY && ports(node).next().is_some();
            if is_rdma || condition.type_ == PEERS_CONNECTED {
                add(None, is_rdma, condition.message.clone());
            }
        }
        for (name, port) in ports(node) {
            let is_cordoned =
                node.spec.disabled_ports.iter().any(|it| it.device == port.device && it.port == port.port);
            match &port.demoted {
                _ if is_cordoned => add(Some(name), true, "cordoned".into()),
                _ if !port.usable && in_use.contains(&name) => add(Some(name), true, port.reason.clone()),
                Some(failure) if port.usable => add(Some(name), true, failure.clone()),
                _ => {}
            }
        }
    }
    all
}

/// `jobs` are those that feel each trouble.
pub fn text(nodes: &[FabricNode], troubles: &[Trouble], jobs: &BTreeMap<&Trouble, Vec<String>>) -> String {
    let sick = BTreeSet::from_iter(troubles.iter().map(|trouble| &trouble.node)).len();
    let without = nodes.iter().filter(|node| ports(node).next().is_none()).count();
    let mut parts = vec![format!("{sick} of {} nodes are sick; {without} show no RDMA device", nodes.len())];

    let mut rails = BTreeMap::<String, [usize; 2]>::new();
    nodes.iter().flat_map(ports).for_each(|(name, _)| rails.entry(name).or_default()[1] += 1);
    troubles.iter().filter_map(|it| it.port.clone()).for_each(|name| rails.entry(name).or_default()[0] += 1);
    rails.retain(|_, [sick, _]| *sick > 0);
    if !rails.is_empty() {
        let rows = rails.into_iter().map(|(name, [sick, all])| vec![name, format!("{sick} of {all} nodes")]);
        parts.push(output::table(&["RAIL", "SICK ON"], rows));
    }

    let mut troubles: Vec<_> = troubles.iter().map(|it| (it, jobs.get(it).map_or(&[][..], Vec::as_slice))).collect();
    troubles.sort_by_key(|(_, jobs)| jobs.is_empty());
    let row = |&(trouble, jobs): &(&Trouble, &[String])| {
        let more = if jobs.len() > MAX_JOBS { format!(" and {} more", jobs.len() - MAX_JOBS) } else { String::new() };
        let jobs = (!jobs.is_empty()).then(|| jobs[..jobs.len().min(MAX_JOBS)].join(", ") + &more);
        vec![trouble.node.clone(), or_dash(trouble.port.as_ref()), or_dash(jobs), trouble.problem.clone()]
    };
    if !troubles.is_empty() {
        parts.push(output::table(&["NODE", "PORT", "JOBS THERE", "PROBLEM"], troubles.iter().take(MAX_ROWS).map(row)));
    }
    if troubles.len() > MAX_ROWS {
        parts.push(format!("and {} more: see `kubectl get fabricnodes -o wide`", troubles.len() - MAX_ROWS));
    }
    parts.join("\n\n")
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_port_is_sick_only_if_another_node_uses_its_rail_and_troubles_that_jobs_feel_come_first() {
        let port = |device, usable| json!({"device": device, "port": 1, "state": "", "linkLayer": "Ethernet", "usable": usable, "reason": "DOWN"});
        let node = |name, usable| {
            let ports = [port("rail0", true), port("rail1", usable), port("uncabled", false)];
            from_value(json!({"metadata": {"name": name}, "spec": {}, "status": {"ports": ports}})).unwrap()
        };
        let nodes = [node("dead", true), node("fine", true), node("limping", false)];
        let troubles = troubles(&nodes, Some(&["fine".into(), "limping".into()].into()));
        let text = text(&nodes, &troubles, &[(&troubles[1], vec!["ads/job".into()])].into());
        let lines: Vec<_> = text.lines().map(|line| Vec::from_iter(line.split_whitespace()).join(" ")).collect();
        assert_eq!(lines[0], "2 of 3 nodes are sick; 0 show no RDMA device");
        assert_eq!(lines[2..5], ["RAIL SICK ON", "rail1/1 1 of 3 nodes", ""]);
        assert_eq!(lines[6], "limping rail1/1 ads/job DOWN");
        assert!(lines[7].starts_with("dead - - its agent") && lines.len() == 8, "{text}");
    }
}
