//! The names, labels and annotations by which Laneway's objects find each other.
//!
//! Names are computed, never generated, so that creating an object twice is a conflict and not a duplicate.

use crate::{
    End,
    hash::{sha256_hex, short_hash},
};

/// On members, lane sets and their summaries: the name of their Transport.
pub const TRANSPORT_LABEL: &str = "laneway.dev/transport";
/// On the members and lane sets of a group: its hash.
pub const GROUP_LABEL: &str = "laneway.dev/group";
/// On the members of a group: the labels and values that it stands for.
pub const GROUP_SELECTOR_ANNOTATION: &str = "laneway.dev/group-selector";
/// On a Node: whether its agent is alive and has a usable port, as "true" or "false".
pub const RDMA_READY_LABEL: &str = "laneway.dev/rdma-ready";
/// On a Node, if the chart is asked for it: the node has RDMA, and it is not ready.
pub const RDMA_NOT_READY_TAINT: &str = "laneway.dev/rdma-not-ready";
/// The name that pods give as `csi.driver`.
pub const DRIVER_NAME: &str = "laneway.dev";
/// On each agent's Lease.
pub const AGENT_LEASE_LABEL: &str = "laneway.dev/agent";
/// On a Transport: each new value asks for one rebuild of every lane.
pub const REBUILD_ANNOTATION: &str = "laneway.dev/rebuild";
/// On a Transport: each new value asks for one new epoch.
pub const RESTART_ANNOTATION: &str = "laneway.dev/restart";
/// On a TransportMember: the pod that wants its rank, and takes its holder for dead. The operator judges that, since
/// an agent may change nothing else of another node's member.
pub const CONTESTED_ANNOTATION: &str = "laneway.dev/contested-by";

const MAX_LABEL: usize = 63;
const MAX_NAME: usize = 253;

/// The name of a TransportMember. Creating it is the claim on the rank.
pub fn member_name(transport: &str, role: &str, rank: u32) -> String {
    format!("{transport}.{role}.{rank}")
}

/// What commands call a member of a known Transport.
pub fn short_member_name(role: &str, rank: impl std::fmt::Display, group: Option<&str>) -> String {
    group.map_or_else(|| format!("{role}-{rank}"), |group| format!("{role}-{rank}.g{group}"))
}

/// The name of the lane set between two incarnations, whichever of them is end `a`.
pub fn lane_set_name(transport: &str, one: &End, other: &End) -> String {
    let (x, y) = if (&one.role, one.rank) <= (&other.role, other.rank) { (one, other) } else { (other, one) };
    let hash = short_hash(&format!("{}/{}/{}/{}", x.member, x.incarnation, y.member, y.incarnation));
    format!("{transport}.{}-{}.{}-{}.{}", x.role, x.rank, y.role, y.rank, &hash[..8])
}

/// The identity of the lane set between two incarnations, where no object gives it one.
pub fn pair_id(transport_uid: &str, a: &End, b: &End) -> String {
    sha256_hex(format!("{transport_uid}/{}/{}", a.incarnation, b.incarnation))[..32].into()
}

/// The name of the LaneSummary that a node's agent writes. Both parts may hold dots, so a hash tells where they meet.
pub fn lane_summary_name(transport: &str, node: &str) -> String {
    shorten(&format!("{transport}.{node}.{}", &short_hash(transport)[..4]), MAX_NAME)
}

/// The label key that marks an object as this node's. It is a key because a lane set has two nodes,
/// and a selector cannot say "or".
pub fn node_label(node: &str) -> String {
    format!("node.laneway.dev/{}", shorten(node, MAX_LABEL))
}

/// The name of the Lease that a node's agent renews.
pub fn agent_lease_name(node: &str) -> String {
    shorten(&format!("laneway-agent-{node}"), MAX_NAME)
}

fn shorten(name: &str, limit: usize) -> String {
    if name.len() <= limit {
        return name.to_owned();
    }
    let hash = short_hash(name);
    let head = &name[..name.floor_char_boundary(limit - hash.len() - 1)];
    format!("{}-{hash}", head.trim_end_matches(['.', '-']))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn end(role: &str, rank: u32, incarnation: &str) -> End {
        let member = member_name("t", role, rank);
        End { member, role: role.into(), rank, incarnation: incarnation.into(), node: "n".into() }
    }

    #[test]
    fn long_node_names_stay_valid_and_distinct() {
        assert_eq!(node_label("gpu-1"), "node.laneway.dev/gpu-1");
        let long = format!("{}.{}", "a".repeat(45), "b".repeat(200));
        let one = node_label(&format!("{long}1"));
        let two = node_label(&format!("{long}2"));
        assert_ne!(one, two);
        assert!(one.len() <= "node.laneway.dev/".len() + MAX_LABEL && !one.contains(".-"), "{one}");
        assert!(agent_lease_name(&long).len() <= MAX_NAME);
    }

    #[test]
    fn a_lane_set_is_named_for_both_incarnations_in_either_order() {
        let ps = end("ps", 0, "aa");
        let trainer = end("trainer", 3, "bb");
        let name = lane_set_name("t", &trainer, &ps);
        assert!(name.starts_with("t.ps-0.trainer-3."), "{name}");
        assert_eq!(name, lane_set_name("t", &ps, &trainer));
        assert_ne!(name, lane_set_name("t", &end("ps", 0, "cc"), &trainer));
    }
}
