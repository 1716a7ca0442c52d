//! `Transport`: one job's declaration, as the user writes it.
//!
//! The doc comments become the CRD's descriptions. The limits here are what the API server enforces;
//! `resolve` enforces the same ones offline.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    Epoch, Fabric, Limit, MAX_LANES, MAX_REBUILD_REQUESTS, Policy, Quantity, RebuildRequest, Role, hash::short_hash,
    role::MAX_ROLES, schema::extensions,
};

/// The most slots that a lane set has in each direction.
pub const MAX_SLOTS: u32 = 4096;
/// The most `LaneSet` objects of one Transport.
pub const MAX_LANE_SETS: u64 = 32_768;
/// The most lane sets of a Transport with `laneRecords: Unhealthy`.
pub const MAX_UNRECORDED_LANE_SETS: u64 = 1 << 22;

const LABEL_KEY: &str = "^([a-z0-9]([-a-z0-9.]*[a-z0-9])?/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$";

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
}, {
    "rule": "has(self.groupBy) && size(self.groupBy) > 0 ? has(oldSelf.groupBy) && self.groupBy == oldSelf.groupBy : \
             !has(oldSelf.groupBy) || size(oldSelf.groupBy) == 0",
    "fieldPath": ".groupBy",
    "message": "cannot be changed",
}]))]
pub struct TransportSpec {
    /// The kinds of process in the job. A pod must match the selector of exactly one.
    #[schemars(length(min = 1, max = MAX_ROLES), transform = extensions::keyed_by("name"))]
    #[schemars(extend("x-kubernetes-validations" = [{
        "rule": "self.all(r, !has(r.connectsTo) || r.connectsTo.all(c, self.exists(x, x.name == c.role)))",
        "message": "connectsTo names an unknown role",
        "messageExpression": "'connectsTo names an unknown role: %s'.format([self.map(r, has(r.connectsTo), \
                              r.connectsTo.map(c, !self.exists(x, x.name == c.role), c.role))])",
    }]))]
    pub roles: Vec<Role>,
    /// Keys of pod labels. Members meet only members whose pods have the same values, and ranks and replicas count
    /// within such a group. It cannot be changed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 8), inner(length(min = 1, max = 317), pattern(LABEL_KEY)))]
    pub group_by: Vec<String>,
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
    /// Which lane sets have a LaneSet object: All, the default, or for a large job only the Unhealthy ones, with a
    /// LaneSummary for each node. Unhealthy needs replicas on every connected role. A change starts an epoch.
    #[serde(default, skip_serializing_if = "LaneRecords::is_all")]
    pub lane_records: LaneRecords,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum LaneRecords {
    #[default]
    All,
    Unhealthy,
}

impl LaneRecords {
    pub fn is_all(&self) -> bool {
        *self == Self::All
    }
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
}

impl Default for TransportSpec {
    fn default() -> Self {
        Self {
            roles: Vec::new(),
            group_by: Vec::new(),
            lanes: default::lanes(),
            slots_per_lane: default::slots_per_lane(),
            request_slot_size: default::request_slot_size(),
            response_slot_size: default::response_slot_size(),
            request_timeout: default::request_timeout(),
            fabric: Fabric::default(),
            lane_records: LaneRecords::All,
        }
    }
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
    #[schemars(schema_with = "extensions::any_object")]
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
    #[schemars(schema_with = "extensions::any_object")]
    pub policy: Option<Policy>,
    /// The operator follows the generations that agents open, so they may rebuild lanes without it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub in_band: bool,
    /// Members that have joined.
    #[serde(default)]
    pub members: u32,
    /// Members that are Ready.
    #[serde(default)]
    pub ready_members: u32,
    /// With groupBy: the groups that have a member.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub groups: Option<u32>,
    /// With groupBy: the groups in which every expected member is Ready, and no LaneSet is missing or has a lane down.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ready_groups: Option<u32>,
    /// Lanes that the members present should have.
    #[serde(default)]
    pub lanes: u32,
    /// Lanes that are Ready at both ends.
    #[serde(default)]
    pub ready_lanes: u32,
    /// Ready, Accepted, Fallback and WithinLimits, and DevicesMatched while it is False.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 8), transform = extensions::keyed_by("type"))]
    pub conditions: Vec<Condition>,
}

impl Transport {
    /// One of the namespace's limits, as the operator has published it.
    pub fn limit<T>(&self, which: impl FnOnce(&Policy, &str) -> Option<Limit<T>>) -> Option<Limit<T>> {
        which(self.status.as_ref()?.policy.as_ref()?, self.metadata.namespace.as_deref()?)
    }

    /// Whether the spec that runs has `laneRecords: Unhealthy`.
    pub fn is_summarized(&self) -> bool {
        self.status.as_ref().and_then(|status| status.active.as_ref()).is_some_and(|spec| !spec.lane_records.is_all())
    }

    /// The condition of this type; see [`crate::condition`].
    pub fn condition(&self, type_: &str) -> Option<&Condition> {
        self.status.as_ref()?.conditions.iter().find(|condition| condition.type_ == type_)
    }

    /// A short stand-in for an annotation's value, which may be of any length.
    pub fn request(&self, annotation: &str) -> Option<String> {
        self.metadata.annotations.as_ref()?.get(annotation).map(|value| short_hash(value))
    }
}
