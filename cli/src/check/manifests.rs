//! The pods and Transports of a check.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::Context;
use k8s_openapi::api::core::v1::{LocalObjectReference, Pod};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use laneway_crds::{DRIVER_NAME, Fabric, Transport};
use laneway_units::Near;
use serde_json::{Value, json};

use super::messages::{MEMBER_SUBCOMMAND, Orders, ROLES};
use super::plan::{Pair, Plan, Port};

/// On all that a check makes: the name of its Job.
pub const CHECK_LABEL: &str = "laneway.dev/check";
/// On a pod: its node's position in the plan. A node's name may be too long for a label.
const NODE_LABEL: &str = "laneway.dev/check-node";
pub const CONTAINER: &str = "check";
/// How long a pod may take to run.
pub const START_TIMEOUT: Duration = Duration::from_mins(3);

pub struct Settings {
    pub fabric: Fabric,
    /// `None` to try only host memory.
    pub gpu_resource: Option<String>,
    pub image: Option<String>,
    pub overrides: Option<Value>,
    pub duration: Duration,
    pub timeout: Duration,
}

impl Settings {
    /// Enough for every figure, and for the lane, both GPUs and the wait between them to time out.
    pub fn trial_timeout(&self) -> Duration {
        self.duration * 6 + self.timeout * 5 + Duration::from_secs(30)
    }
}

pub struct Manifests<'a> {
    pub owner: &'a OwnerReference,
    pub plan: &'a Plan,
    pub settings: &'a Settings,
}

pub struct Image {
    pub name: String,
    pub pull_secrets: Option<Vec<LocalObjectReference>>,
}

impl Manifests<'_> {
    fn transport_name(&self, pair: Pair) -> String {
        format!("{}-{}", self.owner.name, pair.nodes[0])
    }

    /// It passes the Pod Security level `restricted`, and asks for that many GPUs.
    pub fn pod(&self, node: usize, image: &Image, gpus: u32) -> anyhow::Result<Pod> {
        let Self { owner, plan, settings } = self;
        // The kubelet expands $(NAME) in arguments, so only what is a PCI address goes there.
        let address = |port: &Port| Some(port.status.pci_address.as_ref()?.parse::<Near>().ok()?.to_string());
        let pairs = plan.pairs.iter().filter(|pair| pair.nodes.contains(&node));
        let orders = Orders {
            transports: pairs.map(|&pair| self.transport_name(pair)).collect(),
            ports: plan.nodes[node].rails.iter().map(address).collect(),
            use_gpus: settings.gpu_resource.is_some(),
            duration: settings.duration,
            timeout: settings.timeout,
        };
        let trials: usize = plan.rounds().iter().filter_map(|round| round.iter().map(|pair| pair.rails).max()).sum();
        let deadline = START_TIMEOUT * 2 + settings.trial_timeout() * u32::try_from(trials)?;
        let mut container = json!({
            "name": CONTAINER,
            "image": image.name,
            "imagePullPolicy": "IfNotPresent",
            "command": ["laneway", MEMBER_SUBCOMMAND, serde_json::to_string(&orders)?],
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "securityContext": {
                "allowPrivilegeEscalation": false,
                "readOnlyRootFilesystem": true,
                "capabilities": {"drop": ["ALL"]},
            },
            "volumeMounts": [{"name": "laneway", "mountPath": "/run/laneway", "readOnly": true}],
        });
        if let Some(resource) = settings.gpu_resource.as_ref().filter(|_| gpus > 0) {
            container["resources"] = json!({"limits": {resource: gpus.to_string()}});
            // CUDA's own images set this, and NVIDIA's runtime mounts the driver's library by it.
            container["env"] = json!([{"name": "NVIDIA_DRIVER_CAPABILITIES", "value": "compute,utility"}]);
        }
        let on_node = json!({"key": "metadata.name", "operator": "In", "values": [plan.nodes[node].name]});
        let mut pod = json!({
            "metadata": {
                "generateName": format!("{}-{node}-", owner.name),
                "labels": {CHECK_LABEL: owner.name, NODE_LABEL: node.to_string()},
                "ownerReferences": [owner],
            },
            "spec": {
                // By way of the scheduler, which knows whether the node's GPUs are free.
                "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {
                    "nodeSelectorTerms": [{"matchFields": [on_node]}],
                }}},
                "tolerations": [{"operator": "Exists"}],
                "restartPolicy": "Never",
                "activeDeadlineSeconds": deadline.as_secs().min(i32::MAX.unsigned_abs().into()),
                "terminationGracePeriodSeconds": 1,
                "automountServiceAccountToken": false,
                "enableServiceLinks": false,
                "imagePullSecrets": image.pull_secrets,
                "securityContext": {"runAsNonRoot": true, "runAsUser": 65532, "seccompProfile": {"type": "RuntimeDefault"}},
                "containers": [container],
                "volumes": [{"name": "laneway", "csi": {"driver": DRIVER_NAME}}],
            },
        });
        if let Some(overrides) = &settings.overrides {
            merge(&mut pod, overrides);
        }
        serde_json::from_value(pod).context("--overrides does not give a pod")
    }

    /// Its one lane can use only the rail's two ports.
    pub fn transport(&self, pair: Pair, rail: usize) -> anyhow::Result<Transport> {
        let ends = self.plan.ends(pair, rail);
        let mut fabric = self.settings.fabric.clone();
        fabric.devices.names = ends.map(|(_, port)| format!("{}:{}", port.status.device, port.status.port)).into();
        fabric.devices.names.dedup();
        // Each node may have a port of the other's name as well.
        if fabric.devices.names.len() > 1 {
            let subnet = |address: IpAddr| format!("{address}/{}", if address.is_ipv4() { 32 } else { 128 });
            fabric.devices.subnets =
                ends.iter().filter_map(|(_, port)| Some(subnet(port.gid?.to_canonical()))).collect();
        }
        let name = &self.owner.name;
        let mut roles = [0, 1].map(|end| {
            let labels = json!({CHECK_LABEL: name, NODE_LABEL: pair.nodes[end].to_string()});
            json!({"name": format!("{}{rail}", ROLES[end]), "selector": {"matchLabels": labels}, "replicas": 1})
        });
        roles[0]["connectsTo"] = json!([{"role": roles[1]["name"]}]);
        Ok(serde_json::from_value(json!({
            "metadata": {"name": self.transport_name(pair), "labels": {CHECK_LABEL: name}, "ownerReferences": [self.owner]},
            "spec": {"roles": roles, "lanes": 1, "fabric": fabric},
        }))?)
    }
}

/// Parses `--overrides`.
pub fn overrides(text: &str) -> Result<Value, String> {
    let overrides: Value = serde_json::from_str(text).map_err(|error| format!("that is not JSON: {error}"))?;
    let mut pod = json!({"spec": {"containers": []}});
    merge(&mut pod, &overrides);
    let parsed: Pod =
        serde_json::from_value(pod.clone()).map_err(|error| format!("that is no part of a pod: {error}"))?;
    // What is misspelt is lost on the way through the type.
    let lost = json_patch::diff(&pod, &json!(parsed)).0.into_iter().find_map(|change| match change {
        json_patch::PatchOperation::Remove(removed) => Some(removed.path),
        _ => None,
    });
    lost.map_or(Ok(overrides), |path| Err(format!("a pod has no field {path}")))
}

/// As a JSON merge patch, except that lists of objects with names are merged by name, as kubectl merges a pod's.
fn merge(target: &mut Value, patch: &Value) {
    match (target, patch) {
        (Value::Object(fields), Value::Object(changes)) => {
            for (name, change) in changes {
                if change.is_null() {
                    fields.remove(name);
                } else {
                    merge(fields.entry(name).or_insert(Value::Null), change);
                }
            }
        }
        (Value::Array(items), Value::Array(changes))
            if !changes.is_empty() && changes.iter().all(|change| change["name"].is_string()) =>
        {
            for change in changes {
                match items.iter_mut().find(|item| item["name"] == change["name"]) {
                    Some(item) => merge(item, change),
                    None => items.push(change.clone()),
                }
            }
        }
        (target, patch) => *target = patch.clone(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::check::plan::ports_of;
    use crate::check::plan::tests::{node, plan};

    fn settings(overrides: Option<Value>) -> Settings {
        let time = Duration::from_secs(1);
        let gpu_resource = Some("nvidia.com/gpu".into());
        Settings { fabric: Fabric::default(), gpu_resource, image: None, overrides, duration: time, timeout: time }
    }

    #[test]
    fn a_rails_transport_leaves_each_node_one_port_even_if_their_names_are_crossed() {
        let mut fleet = [node(1, &["ACTIVE"; 2]), node(2, &["ACTIVE"; 2])];
        let ports = &mut fleet[1].status.as_mut().unwrap().ports;
        ports[0].device = "mlx5_1".into();
        ports[1].device = "mlx5_0".into();
        let plan = plan(&fleet);
        let manifests = Manifests { owner: &OwnerReference::default(), plan: &plan, settings: &settings(None) };
        let spec = manifests.transport(plan.pairs[0], 0).unwrap().spec;
        laneway_crds::resolve(&spec).unwrap();
        let ports = ports_of(&fleet, &spec.fabric).into_values().flatten();
        let usable: Vec<_> = ports.filter(|port| port.gid.is_some()).map(|port| port.name()).collect();
        assert_eq!(usable, ["mlx5_0/1", "mlx5_1/1"]);
    }

    #[test]
    fn overrides_add_to_the_container_and_replace_lists_without_names() {
        let text = r#"{"spec": {"runtimeClassName": "nvidia", "tolerations": [{"key": "gpu"}],
            "containers": [{"name": "check", "volumeMounts": [{"name": "more", "mountPath": "/more"}]}]}}"#;
        let settings = settings(Some(overrides(text).unwrap()));
        let plan = plan(&[node(1, &["ACTIVE"]), node(2, &["ACTIVE"])]);
        let manifests = Manifests { owner: &OwnerReference::default(), plan: &plan, settings: &settings };
        let spec = json!(manifests.pod(0, &Image { name: "laneway".into(), pull_secrets: None }, 8).unwrap().spec);
        assert_eq!(spec["runtimeClassName"], "nvidia");
        assert_eq!(spec["tolerations"], json!([{"key": "gpu"}]));
        let [container] = &spec["containers"].as_array().unwrap()[..] else { panic!("{spec}") };
        assert_eq!(container["resources"]["limits"], json!({"nvidia.com/gpu": "8"}));
        assert_eq!(container["volumeMounts"].as_array().unwrap().len(), 2);
    }

    #[test]
    fn overrides_that_are_no_part_of_a_pod_are_refused_with_the_cause() {
        for (text, words) in [
            ("{", "not JSON"),
            ("7", "no part of a pod"),
            (r#"{"spec": {"tolerations": "all"}}"#, "no part of a pod"),
            (r#"{"spec": {"runtimeClass": "nvidia"}}"#, "no field /spec/runtimeClass"),
        ] {
            let error = overrides(text).unwrap_err();
            assert!(error.contains(words), "{text}: {error}");
        }
    }
}
