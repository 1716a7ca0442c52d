//! `TransportMember`: one process that has joined a transport, written by its node's agent.
//!
//! It has no status subresource, so that joining takes one write.

use k8s_openapi::{api::core::v1::Pod, jiff::Timestamp};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Config, End, group_of, schema::extensions};

/// The most peers that a member may want on demand at once.
pub const MAX_WANTS: usize = 4096;

/// Who the member is, where it runs and how far along it is.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "laneway.dev",
    version = "v1alpha1",
    kind = "TransportMember",
    namespaced,
    shortname = "tm",
    derive = "PartialEq",
    derive = "Default",
    category = "laneway",
    doc = "One process that has joined a Transport. Written by the agent of its node.",
    printcolumn(name = "Role", type_ = "string", json_path = ".spec.role"),
    printcolumn(name = "Rank", type_ = "integer", json_path = ".spec.rank"),
    printcolumn(name = "Phase", type_ = "string", json_path = ".spec.phase"),
    printcolumn(name = "Pod", type_ = "string", json_path = ".spec.pod"),
    printcolumn(name = "Node", type_ = "string", json_path = ".spec.node"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    printcolumn(name = "Incarnation", type_ = "string", json_path = ".spec.incarnation", priority = "1")
)]
#[serde(rename_all = "camelCase")]
pub struct TransportMemberSpec {
    /// The name of the Transport.
    #[schemars(length(max = 63), transform = extensions::immutable)]
    pub transport: String,
    /// The UID of the Transport, which tells it from an earlier one of the same name.
    #[schemars(length(max = 64))]
    pub transport_uid: String,
    /// The name of the pod.
    #[schemars(length(max = 253))]
    pub pod: String,
    /// The UID of the pod.
    #[schemars(length(max = 64))]
    pub pod_uid: String,
    /// The node that the pod runs on.
    #[schemars(length(min = 1, max = 253))]
    pub node: String,
    /// The role that the pod matched.
    #[schemars(length(max = 63))]
    pub role: String,
    /// The member's number within its role.
    pub rank: u32,
    /// Random, and new for each process that takes the rank.
    #[schemars(length(max = 16), pattern("^[0-9a-f]{16}$"))]
    pub incarnation: String,
    /// Joining until the process says that it is ready; Draining once it takes no new calls; Gone when it has ended.
    #[serde(default)]
    pub phase: Phase,
    /// The names of the members that this one wants lanes to, where connect is OnDemand.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = MAX_WANTS), inner(length(max = 253)))]
    pub wants: Vec<String>,
    /// Memory or lanes that the agent has refused this member within the last minute, and why.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 512))]
    pub refused: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub enum Phase {
    #[default]
    Joining,
    Ready,
    Draining,
    Gone,
}

/// Whether a member's pod still gives it a right to its rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PodState {
    Running,
    /// It is terminating, and its role lets it keep the rank meanwhile.
    Draining,
    Ended,
}

impl TransportMember {
    /// `pod` is what now has the name of its pod, and `config` is the Transport's.
    pub fn pod_state(&self, pod: Option<&Pod>, config: &Config, now: Timestamp) -> PodState {
        let Some(pod) = pod.filter(|pod| pod.metadata.uid.as_ref() == Some(&self.spec.pod_uid)) else {
            return PodState::Ended;
        };
        let phase = pod.status.as_ref().and_then(|status| status.phase.as_deref());
        let may_drain = config.role(&self.spec.role).is_some_and(|role| role.keep_rank_while_terminating);
        // The timestamp is the end of the grace period. The pod of a lost node stays Terminating beyond it.
        match &pod.metadata.deletion_timestamp {
            _ if matches!(phase, Some("Succeeded" | "Failed")) => PodState::Ended,
            None => PodState::Running,
            Some(deadline) if may_drain && now < deadline.0 => PodState::Draining,
            Some(_) => PodState::Ended,
        }
    }

    /// The hash of its group.
    pub fn group(&self) -> Option<&str> {
        group_of(self.metadata.name.as_deref()?)
    }

    /// This member as an end of a lane set.
    pub fn end(&self) -> End {
        End {
            member: self.metadata.name.clone().unwrap_or_default(),
            role: self.spec.role.clone(),
            rank: self.spec.rank,
            incarnation: self.spec.incarnation.clone(),
            node: self.spec.node.clone(),
        }
    }
}
