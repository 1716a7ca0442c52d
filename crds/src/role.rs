//! `spec.roles` of a Transport: which pods take each role, and which roles it calls.
//!
//! The doc comments become the CRD's descriptions.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::schema::extensions;

pub(crate) const MAX_ROLES: usize = 16;
pub(crate) const MAX_REPLICAS: u32 = 1 << 20;
pub(crate) const MAX_PROCESSES_PER_POD: u32 = 1024;

fn one() -> u32 {
    1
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
    #[serde(default = "one")]
    #[schemars(range(min = 1, max = MAX_PROCESSES_PER_POD))]
    pub processes_per_pod: u32,
    /// Pod labels whose values, each times its stride, add up to the pod's index. Without them the index is
    /// the StatefulSet's or Indexed Job's own, else the lowest free one.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 4), transform = extensions::keyed_by("label"))]
    pub index_labels: Vec<IndexLabel>,
    /// A terminating pod keeps its ranks until its processes leave or its grace period ends, and a pod that wants one
    /// of them waits. By default that pod takes the rank at once.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub keep_rank_while_terminating: bool,
    /// The roles that this one calls. Naming the role itself makes a mesh.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = MAX_ROLES), transform = extensions::keyed_by("role"))]
    pub connects_to: Vec<ConnectsTo>,
}

impl Default for Role {
    fn default() -> Self {
        Self {
            name: String::new(),
            selector: Selector::default(),
            replicas: None,
            processes_per_pod: one(),
            index_labels: Vec::new(),
            keep_rank_while_terminating: false,
            connects_to: Vec::new(),
        }
    }
}

impl Role {
    /// Whether a pod with these labels takes the role.
    pub fn matches(&self, labels: &BTreeMap<String, String>) -> bool {
        self.selector.match_labels.iter().all(|(key, value)| labels.get(key) == Some(value))
            && self.selector.match_expressions.iter().all(|requirement| {
                let value = labels.get(&requirement.key);
                let listed = value.is_some_and(|value| requirement.values.contains(value));
                match requirement.operator {
                    SelectorOperator::In => listed,
                    SelectorOperator::NotIn => !listed,
                    SelectorOperator::Exists => value.is_some(),
                    SelectorOperator::DoesNotExist => value.is_none(),
                }
            })
    }

    /// `replicas` x `processesPerPod`.
    pub fn expected_members(&self) -> Option<u64> {
        Some(u64::from(self.replicas?) * u64::from(self.processes_per_pod))
    }

    /// A rank's place within its pod.
    pub fn local_rank(&self, rank: u32) -> u32 {
        rank % self.processes_per_pod.max(1)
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

/// As `kubectl get pods -l` takes it.
impl std::fmt::Display for Selector {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let labels = self.match_labels.iter().map(|(key, value)| format!("{key}={value}"));
        let expressions = self.match_expressions.iter().map(|requirement| {
            let key = &requirement.key;
            let values = requirement.values.join(",");
            match requirement.operator {
                SelectorOperator::In => format!("{key} in ({values})"),
                SelectorOperator::NotIn => format!("{key} notin ({values})"),
                SelectorOperator::Exists => key.clone(),
                SelectorOperator::DoesNotExist => format!("!{key}"),
            }
        });
        f.pad(&labels.chain(expressions).collect::<Vec<_>>().join(","))
    }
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
    #[serde(default = "one")]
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
