//! The merge patches that a Node and its `FabricNode` need. Each names the version that it was worked out from.

use k8s_openapi::api::core::v1::{self as core, Taint};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::{Resource, ResourceExt};
use laneway_crds::{FabricNode, FabricNodeSpec, RDMA_NOT_READY_TAINT, RDMA_READY_LABEL, condition::RDMA_READY};
use serde::Deserialize;
use serde_json::{Value, json};

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, clap::ValueEnum)]
pub enum Duties {
    /// Keep the FabricNode of a deleted Node if it has settings, such as cordons
    Cordons,
    /// Keep the label laneway.dev/rdma-ready
    Label,
    /// Keep the taint laneway.dev/rdma-not-ready
    Taint,
}

/// A Node without its status, which is most of its size.
#[derive(Clone, Debug, Default, Deserialize, Resource)]
#[resource(inherit = core::Node)]
pub struct Node {
    metadata: ObjectMeta,
    #[serde(default)]
    spec: NodeSpec,
}

#[derive(Clone, Debug, Default, Deserialize)]
struct NodeSpec {
    #[serde(default)]
    taints: Vec<Taint>,
}

pub fn of_node(
    node: &Node,
    fabric_node: Option<&FabricNode>,
    is_agent_alive: Option<bool>,
    duties: Duties,
) -> Option<Value> {
    if duties < Duties::Label {
        return None;
    }
    let status = fabric_node.and_then(|it| it.status.as_ref());
    let was_ready = node.labels().get(RDMA_READY_LABEL).map(|value| value == "true");
    let is_ready = match (fabric_node, status) {
        (None, _) => None,
        (_, None) => was_ready,
        (_, Some(status)) if !status.conditions.iter().any(|it| it.type_ == RDMA_READY && it.status == "True") => {
            Some(false)
        }
        _ => is_agent_alive.or(was_ready),
    };
    let mut taints = node.spec.taints.clone();
    taints.retain(|taint| taint.key != RDMA_NOT_READY_TAINT);
    let was_tainted = taints.len() < node.spec.taints.len();
    // A node that never had RDMA is there for other work. One whose driver has gone shows no port either.
    let has_rdma = status.is_some_and(|status| !status.ports.is_empty()) || was_ready == Some(true) || was_tainted;
    let is_tainted = duties == Duties::Taint && is_ready == Some(false) && has_rdma;
    if (is_ready, is_tainted) == (was_ready, was_tainted) {
        return None;
    }
    let labels = json!({RDMA_READY_LABEL: is_ready.map(|is_ready| is_ready.to_string())});
    let mut patch = json!({"metadata": {"resourceVersion": node.resource_version(), "labels": labels}});
    if is_tainted != was_tainted {
        let taint = Taint { key: RDMA_NOT_READY_TAINT.into(), effect: "NoSchedule".into(), ..Taint::default() };
        taints.extend(is_tainted.then_some(taint));
        patch["spec"] = json!({"taints": taints});
    }
    Some(patch)
}

/// One with settings must not belong to its Node, and one without goes with it.
pub fn of_fabric_node(fabric_node: &FabricNode, node: &Node) -> Option<Value> {
    let mut owners = fabric_node.owner_references().to_vec();
    if fabric_node.spec != FabricNodeSpec::default() {
        owners.retain(|owner| owner.kind != Node::kind(&()));
    } else if owners.is_empty() {
        owners.extend(node.owner_ref(&()));
    }
    (owners != fabric_node.owner_references())
        .then(|| json!({"metadata": {"resourceVersion": fabric_node.resource_version(), "ownerReferences": owners}}))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The label and whether there is our taint, after the patch of a node that had these.
    fn after(
        before: (Option<&str>, bool),
        (ports, ready): (usize, &str),
        alive: Option<bool>,
        duties: Duties,
    ) -> (Option<String>, bool) {
        let theirs = json!({"key": "theirs", "effect": "NoExecute"});
        let ours = before.1.then(|| json!({"key": RDMA_NOT_READY_TAINT, "effect": "NoSchedule"}));
        let labels = before.0.map_or(json!({}), |value| json!({RDMA_READY_LABEL: value}));
        let node = json!({"metadata": {"labels": labels}, "spec": {"taints": Vec::from_iter([theirs.clone()].into_iter().chain(ours))}});
        let condition = json!({"type": RDMA_READY, "status": ready, "reason": "", "message": "", "lastTransitionTime": "2026-01-01T00:00:00Z"});
        let status = json!({"ports": vec![laneway_crds::PortStatus::default(); ports], "conditions": [condition]});
        let fabric_node = serde_json::from_value(json!({"metadata": {}, "spec": {}, "status": status})).unwrap();
        let patch = of_node(&serde_json::from_value(node.clone()).unwrap(), Some(&fabric_node), alive, duties);
        let patch = patch.unwrap_or_else(|| node.clone());
        let taints = patch.get("spec").unwrap_or(&node["spec"])["taints"].as_array().unwrap().clone();
        assert_eq!(taints[0], theirs);
        (patch["metadata"]["labels"][RDMA_READY_LABEL].as_str().map(Into::into), taints.len() == 2)
    }

    #[test]
    fn only_a_node_that_has_had_rdma_is_tainted_and_an_agent_not_yet_judged_changes_nothing() {
        for (before, fabric, alive, duties, (label, tainted)) in [
            ((None, false), (1, "True"), Some(true), Duties::Taint, (Some("true"), false)),
            ((None, false), (1, "True"), None, Duties::Taint, (None, false)),
            ((None, false), (0, "False"), Some(true), Duties::Taint, (Some("false"), false)),
            ((None, false), (1, "False"), None, Duties::Taint, (Some("false"), true)),
            ((Some("true"), false), (0, "False"), Some(true), Duties::Taint, (Some("false"), true)),
            ((Some("false"), true), (0, "False"), Some(true), Duties::Taint, (Some("false"), true)),
            ((Some("true"), false), (1, "True"), Some(false), Duties::Taint, (Some("false"), true)),
            ((Some("false"), true), (1, "True"), None, Duties::Taint, (Some("false"), true)),
            ((Some("false"), true), (1, "True"), Some(true), Duties::Taint, (Some("true"), false)),
            ((Some("false"), true), (1, "False"), Some(true), Duties::Label, (Some("false"), false)),
            ((None, false), (1, "False"), Some(true), Duties::Cordons, (None, false)),
        ] {
            let wanted = (label.map(Into::into), tainted);
            assert_eq!(after(before, fabric, alive, duties), wanted, "{before:?} {fabric:?} {alive:?} {duties:?}");
        }
    }
}
