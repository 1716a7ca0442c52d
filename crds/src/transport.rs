//! `Transport`: one job's declaration, as the user writes it.
//!
//! The doc comments become the CRD's descriptions. The limits here are what the API server enforces;
//! `resolve` enforces the same ones offline.

use std::{collections::BTreeMap, fmt};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Config, Epoch, Limit, MAX_REBUILD_REQUESTS, Policy, Quantity, RebuildRequest, resolve, schema};

pub const MAX_LANES: u32 = 16;
/// The most slots that a lane set has in each direction.
pub const MAX_SLOTS: u32 = 4096;
/// The most lane sets of one Transport, and the most that have been measured (docs/performance.md).
pub const MAX_LANE_SETS: u64 = 32_768;
pub const MEASURED_LANE_SETS: u64 = 5_120;
pub(crate) const MAX_ROLES: usize = 16;
pub(crate) const MAX_REPLICAS: u32 = 1 << 20;
pub(crate) const MAX_PROCESSES_PER_POD: u32 = 1024;
pub(crate) const MAX_FLOW_LABEL: u32 = (1 << 20) - 1;

/// The roles of a job, who talks to whom, and the lanes between them.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "laneway.dev",
    version = "v1alpha1",
    kind = "Transport",
    namespaced,
    status = "TransportStatus",
    derive = "PartialEq",
    derive = "Default",
    category = "laneway",
    doc = "One job's RDMA connections: its roles, who talks to whom, lane geometry and fabric settings.",
    printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"),
    printcolumn(name = "Reason", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].reason"),
    printcolumn(name = "Accepted", type_ = "string", json_path = ".status.conditions[?(@.type==\"Accepted\")].status"),
    printcolumn(name = "Epoch", type_ = "integer", json_path = ".status.epoch"),
    printcolumn(name = "Members", type_ = "integer", json_path = ".status.readyMembers"),
    printcolumn(name = "Lanes", type_ = "integer", json_path = ".status.lanes"),
    printcolumn(name = "Up", type_ = "integer", json_path = ".status.readyLanes"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    printcolumn(
        name = "Message",
        type_ = "string",
        json_path = ".status.conditions[?(@.type==\"Ready\")].message",
        priority = "1"
    )
)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "self.lanes * self.slotsPerLane <= 4096",
    "fieldPath": ".slotsPerLane",
    "message": "lanes x slotsPerLane must be at most 4096",
}]))]
pub struct TransportSpec {
    /// The kinds of process in the job. A pod must match the selector of exactly one.
    #[schemars(length(min = 1, max = MAX_ROLES), transform = schema::keyed_by("name"))]
    #[schemars(extend("x-kubernetes-validations" = [{
        "rule": "self.all(r, !has(r.connectsTo) || r.connectsTo.all(c, self.exists(x, x.name == c.role)))",
        "message": "connectsTo names an unknown role",
        "messageExpression": "'connectsTo names an unknown role: %s'.format([self.map(r, has(r.connectsTo), \
                              r.connectsTo.map(c, !self.exists(x, x.name == c.role), c.role))])",
    }]))]
    pub roles: Vec<Role>,
    /// Lanes between each pair of connected members.
    #[serde(default = "default::lanes")]
    #[schemars(range(min = 1, max = MAX_LANES))]
    pub lanes: u32,
    /// Calls that may be in flight to one peer, for each lane.
    #[serde(default = "default::slots_per_lane")]
    #[schemars(range(min = 1, max = MAX_SLOTS))]
    pub slots_per_lane: u32,
    /// Body bytes of a request slot, for calls from the role that names connectsTo. The way back gets 4Ki.
    #[serde(default = "default::request_slot_size")]
    pub request_slot_size: Quantity,
    /// Body bytes of a response slot, for calls from the role that names connectsTo. The way back gets 4Ki.
    #[serde(default = "default::response_slot_size")]
    pub response_slot_size: Quantity,
    /// The deadline of an operation that sets none, such as 30s or 1m30s.
    #[serde(default = "default::request_timeout")]
    #[schemars(length(max = 24), extend("x-kubernetes-validations" = [{
        "rule": "self.matches('^(([0-9]+[.]?[0-9]*|[.][0-9]+)(ms|s|m|h))+$') && \
                 duration(self) >= duration('1ms') && duration(self) <= duration('24h')",
        "message": "must be a duration from 1ms to 24h, such as 30s or 1m30s",
    }]))]
    pub request_timeout: String,
    /// What carries the lanes, and how.
    #[serde(default)]
    pub fabric: Fabric,
}

/// Changing one of these would change the meaning of every digest that leaves it out.
mod default {
    use crate::Quantity;

    pub fn lanes() -> u32 {
        2
    }

    pub fn slots_per_lane() -> u32 {
        8
    }

    pub fn request_slot_size() -> Quantity {
        "16Ki".into()
    }

    pub fn response_slot_size() -> Quantity {
        "64Ki".into()
    }

    pub fn request_timeout() -> String {
        "30s".into()
    }

    pub fn one() -> u32 {
        1
    }
}

impl Default for TransportSpec {
    fn default() -> Self {
        Self {
            roles: Vec::new(),
            lanes: default::lanes(),
            slots_per_lane: default::slots_per_lane(),
            request_slot_size: default::request_slot_size(),
            response_slot_size: default::response_slot_size(),
            request_timeout: default::request_timeout(),
            fabric: Fabric::default(),
        }
    }
}

/// One kind of process in the job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Role {
    /// What members call this role: lower-case letters, digits and dashes.
    #[schemars(length(min = 1, max = 63), pattern("^[a-z0-9]([-a-z0-9]*[a-z0-9])?$"))]
    pub name: String,
    /// The pods of this namespace that take the role. An empty selector matches all of them.
    pub selector: Selector,
    /// How many pods to expect. The Transport is Ready only when all their processes are.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(max = MAX_REPLICAS))]
    pub replicas: Option<u32>,
    /// Members in each pod. A member's rank is its pod's index x processesPerPod + its local rank.
    #[serde(default = "default::one")]
    #[schemars(range(min = 1, max = MAX_PROCESSES_PER_POD))]
    pub processes_per_pod: u32,
    /// Pod labels whose values, each times its stride, add up to the pod's index. Without them the index is
    /// the StatefulSet's or Indexed Job's own, else the lowest free one.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 4), transform = schema::keyed_by("label"))]
    pub index_labels: Vec<IndexLabel>,
    /// The roles that this one calls. Naming the role itself makes a mesh.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = MAX_ROLES), transform = schema::keyed_by("role"))]
    pub connects_to: Vec<ConnectsTo>,
}

impl Default for Role {
    fn default() -> Self {
        Self {
            name: String::new(),
            selector: Selector::default(),
            replicas: None,
            processes_per_pod: default::one(),
            index_labels: Vec::new(),
            connects_to: Vec::new(),
        }
    }
}

/// A Kubernetes label selector.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Selector {
    /// Labels that the pod must have, with these values.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(extend("maxProperties" = 16, "additionalProperties" = {"type": "string", "maxLength": 63}))]
    pub match_labels: BTreeMap<String, String>,
    /// Requirements that the pod's labels must all meet.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 16))]
    pub match_expressions: Vec<Requirement>,
}

/// A requirement on one label.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "(self.operator == 'In' || self.operator == 'NotIn') == (has(self.values) && size(self.values) > 0)",
    "message": "In and NotIn need values; Exists and DoesNotExist take none",
}]))]
pub struct Requirement {
    /// The label's key.
    #[schemars(length(min = 1, max = 317))]
    pub key: String,
    /// How the label relates to the values.
    pub operator: SelectorOperator,
    /// The values, for In and NotIn.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64), inner(length(max = 63)))]
    pub values: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum SelectorOperator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
}

/// One term of a pod's index.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct IndexLabel {
    /// The key of a pod label that holds a number.
    #[schemars(length(min = 1, max = 317))]
    pub label: String,
    /// What that number is multiplied by.
    #[serde(default = "default::one")]
    #[schemars(range(min = 1, max = MAX_REPLICAS))]
    pub stride: u32,
}

/// A role to call.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ConnectsTo {
    /// The name of a role of this Transport.
    #[schemars(length(min = 1, max = 63))]
    pub role: String,
    /// Which members are connected: All, or only those with the SameLocalRank.
    #[serde(default)]
    pub pairing: Pairing,
    /// When lanes are made: Eager, once both members have joined; or OnDemand, at first use and until idle.
    #[serde(default)]
    pub connect: Connect,
}

// Both are ordered from more lane sets to fewer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub enum Pairing {
    #[default]
    All,
    SameLocalRank,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub enum Connect {
    #[default]
    Eager,
    OnDemand,
}

/// What carries the lanes, and how.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Fabric {
    /// In order of preference. A lane set uses the first that both its nodes can; one not listed is never used.
    /// Local is for two members on one node.
    #[schemars(length(min = 1, max = 3), extend("x-kubernetes-list-type" = "set"))]
    pub providers: Vec<Provider>,
    /// The kind of RDMA. Auto takes InfiniBand or RoCE v2 as the port offers, and RoCE v1 last.
    pub mode: Mode,
    /// Narrows the ports that may be used. A port must match every list that is given.
    pub devices: Devices,
    /// How lanes are placed on ports. Nearest: each end uses those closest to what its member is near. SameIndex: end
    /// a does so, and end b answers on the same rail. All: lanes are spread over the ports, whatever is near.
    pub rails: Rails,
    /// Whether memory is registered with PCIe relaxed ordering. Auto goes without it where the device refuses.
    pub relaxed_ordering: Usage,
    /// Whether exports are granted through type 2 memory windows. Auto uses them where the device has them.
    pub memory_windows: Usage,
    /// The largest path MTU in bytes. By default, the lower of the two ports'.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(extend("enum" = [256, 512, 1024, 2048, 4096]))]
    pub mtu: Option<u32>,
    /// The traffic class of the packets. On RoCE v2 this is DSCP x 4 + ECN.
    pub traffic_class: u8,
    /// The service level; on RoCE, the VLAN priority.
    #[schemars(range(max = 15))]
    pub service_level: u8,
    /// The hop limit of routed packets. On RoCE v2 the kernel uses its route's TTL instead.
    #[schemars(range(min = 1))]
    pub hop_limit: u8,
    /// The flow label of the packets.
    #[schemars(range(max = MAX_FLOW_LABEL))]
    pub flow_label: u32,
    /// The partition key, by value, wherever it is in each port's table. By default, the key at index 0.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1), extend("x-kubernetes-validations" = [{
        "rule": "self != 32768",
        "message": "0x8000 is the membership bit alone, and names no partition",
    }]))]
    pub pkey: Option<u16>,
    /// The device waits 4.096 microseconds x 2^ackTimeout for an acknowledgement before it sends again.
    #[schemars(range(min = 1, max = 31))]
    pub ack_timeout: u8,
    /// How often the device sends again before the lane is dirty. With 7, some devices never give up.
    #[schemars(range(max = 7))]
    pub retry_count: u8,
    /// The ports that the namespace may use. It comes from the policy, and is no part of the spec.
    #[serde(skip)]
    pub allowed: Option<Limit<Devices>>,
}

impl Default for Fabric {
    fn default() -> Self {
        Self {
            providers: vec![Provider::Verbs],
            mode: Mode::Auto,
            devices: Devices::default(),
            rails: Rails::Nearest,
            mtu: None,
            traffic_class: 0,
            service_level: 0,
            relaxed_ordering: Usage::Auto,
            memory_windows: Usage::Auto,
            hop_limit: 64,
            flow_label: 0,
            pkey: None,
            ack_timeout: 14,
            retry_count: 6,
            allowed: None,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
pub enum Provider {
    #[default]
    Verbs,
    Tcp,
    Local,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Mode {
    #[default]
    Auto,
    InfiniBand,
    RoCEv1,
    RoCEv2,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Rails {
    #[default]
    Nearest,
    SameIndex,
    All,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Usage {
    #[default]
    Auto,
    Disabled,
    Required,
}

/// Narrows the ports that may be used.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Devices {
    /// The port's address must be in one of these, such as 192.0.2.0/24.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32), extend("items" = {
        "type": "string",
        "maxLength": 64,
        "x-kubernetes-validations": [{"rule": "isCIDR(self)", "message": "must be a subnet, such as 192.0.2.0/24"}],
    }))]
    pub subnets: Vec<String>,
    /// The port's address must be on one of these network interfaces.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32), inner(length(min = 1, max = 64)))]
    pub interfaces: Vec<String>,
    /// The RDMA device must have one of these names, such as mlx5_0. Names often differ between nodes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32), inner(length(min = 1, max = 64)))]
    pub names: Vec<String>,
    /// The device must be at one of these PCI addresses, such as 0000:5e:00.0.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32), inner(length(min = 1, max = 64)))]
    pub pci_addresses: Vec<String>,
}

/// What runs, and how much of it is up. Written by the operator.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "!has(oldSelf.epoch) || (has(self.epoch) && self.epoch >= oldSelf.epoch)",
    "message": "epoch never decreases",
}]))]
pub struct TransportStatus {
    /// Counts reconfigurations and restarts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub epoch: Option<Epoch>,
    /// SHA-256 over the lanes and slot geometry of this epoch.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 64))]
    pub config_digest: Option<String>,
    /// SHA-256 over the fabric settings of this epoch that both ends must share.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 64))]
    pub fabric_digest: Option<String>,
    /// The last spec that the operator adopted. Agents act on this, so a bad edit disturbs nothing.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "schema::any_object")]
    pub active: Option<TransportSpec>,
    /// A hash of the last laneway.dev/restart annotation that was acted on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 16))]
    pub restart_request: Option<String>,
    /// A hash of the last laneway.dev/rebuild annotation that was acted on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 16))]
    pub rebuild_request: Option<String>,
    /// Counts the values that the laneway.dev/rebuild annotation has had.
    #[serde(default)]
    pub requested_rebuilds: u32,
    /// The last of those requests.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = MAX_REBUILD_REQUESTS))]
    pub rebuilds: Vec<RebuildRequest>,
    /// The part of the chart's policy that concerns this namespace.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "schema::any_object")]
    pub policy: Option<Policy>,
    /// Members that have joined.
    #[serde(default)]
    pub members: u32,
    /// Members that are Ready.
    #[serde(default)]
    pub ready_members: u32,
    /// Lanes that the members present should have.
    #[serde(default)]
    pub lanes: u32,
    /// Lanes that are Ready at both ends.
    #[serde(default)]
    pub ready_lanes: u32,
    /// Ready, Accepted, Fallback and WithinLimits.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 8), transform = schema::keyed_by("type"))]
    pub conditions: Vec<Condition>,
}

impl Transport {
    /// The running epoch and its settings. `None` until the operator has adopted a spec.
    pub fn active_config(&self) -> Option<(Epoch, Config)> {
        let status = self.status.as_ref()?;
        let mut config = resolve(status.active.as_ref()?).ok()?;
        config.fabric.allowed = self.limit(Policy::devices);
        Some((status.epoch?, config))
    }

    /// One of the namespace's limits, as the operator has published it.
    pub fn limit<T>(&self, which: impl FnOnce(&Policy, &str) -> Option<Limit<T>>) -> Option<Limit<T>> {
        which(self.status.as_ref()?.policy.as_ref()?, self.metadata.namespace.as_deref()?)
    }

    /// The condition of this type; see [`crate::condition`].
    pub fn condition(&self, type_: &str) -> Option<&Condition> {
        self.status.as_ref()?.conditions.iter().find(|condition| condition.type_ == type_)
    }

    /// A short stand-in for an annotation's value, which may be of any length.
    pub fn request(&self, annotation: &str) -> Option<String> {
        self.metadata.annotations.as_ref()?.get(annotation).map(|value| crate::digest::short_hash(value))
    }
}

/// Shows each variant as it is spelt in the API.
macro_rules! display_as_debug {
    ($($name:ty),*) => {$(
        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&format!("{self:?}"))
            }
        }
    )*};
}

display_as_debug!(Provider, Mode, Rails, Usage, crate::LaneState, crate::Phase, crate::GidKind, crate::LinkLayer);
