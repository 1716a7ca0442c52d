//! The one thing to look at first, when a transport is not Ready.
//!
//! The operator's conditions say what is missing. This adds what many lanes have in common, and what only pods and
//! ports can tell.

use std::collections::BTreeMap;

use kube::ResourceExt;
use laneway_crds::condition::{self, reason};
use laneway_crds::{FabricNode, LaneSet, LaneState, Side, Transport};

use super::Unjoined;

type Lane<'a> = (&'a LaneSet, usize);

pub fn likeliest(
    transport: &Transport,
    sets: &[&LaneSet],
    unjoined: &[Unjoined],
    nodes: &[FabricNode],
) -> Option<String> {
    let Some(ready) = transport.condition(condition::READY) else {
        return Some("the operator has not reported on this transport: is it running?".into());
    };
    let lanes = sets.iter().flat_map(|&set| (0..set.spec.lanes.len()).map(move |lane| (set, lane)));
    let has_fault = |&(set, lane): &Lane| set.lane_state(lane) != LaneState::Ready && set.last_error(lane).is_some();
    let broken: Vec<_> = lanes.filter(has_fault).collect();
    let of_lanes = || dead_port(&broken, nodes).or_else(|| common_error(&broken));
    let of_pods =
        || unjoined.first().map(|it| format!("pod {} of role {} has not joined: {}", it.pod, it.role, it.reason));

    let deeper = match ready.reason.as_str() {
        reason::ALL_READY => return of_lanes(),
        reason::LANES_FAILED | reason::WAITING_FOR_LANES => of_lanes(),
        reason::LIMIT_EXCEEDED => dead_port(&broken, nodes),
        reason::WAITING_FOR_MEMBERS => of_pods(),
        _ => None,
    };
    Some(deeper.unwrap_or_else(|| ready.message.clone()))
}

/// A port that a broken lane last used, and that its node no longer can.
fn dead_port(broken: &[Lane], nodes: &[FabricNode]) -> Option<String> {
    broken.iter().flat_map(|&lane| Side::BOTH.map(|side| (lane, side))).find_map(|((set, lane), side)| {
        let report = set.half(side)?.lanes.get(lane)?;
        let name = &set.spec.end(side).node;
        let mut ports = nodes.iter().find(|node| node.name_any() == *name)?.status.as_ref()?.ports.iter();
        let port = ports.find(|port| (report.device.as_ref(), report.port) == (Some(&port.device), Some(port.port)))?;
        (!port.usable).then(|| format!("port {}/{} of node {name}: {}", port.device, port.port, port.reason))
    })
}

fn common_error(broken: &[Lane]) -> Option<String> {
    // Errors of one kind differ in their times and addresses.
    let mut kinds = BTreeMap::<String, Vec<&str>>::new();
    for error in broken.iter().filter_map(|(set, lane)| set.last_error(*lane)) {
        kinds.entry(error.replace(|c: char| c.is_ascii_digit(), "")).or_default().push(error);
    }
    let errors = kinds.into_values().max_by_key(Vec::len)?;
    let ends = |(set, _): &Lane| Side::BOTH.map(|side| set.spec.end(side).node.clone());
    let shared = ends(broken.first()?).map(|node| broken.iter().all(|lane| ends(lane).contains(&node)).then_some(node));
    let place = match shared {
        [Some(a), Some(b)] if a != b => format!(", all between nodes {a} and {b}"),
        [Some(node), _] | [_, Some(node)] => format!(", all with an end on node {node}"),
        [None, None] => String::new(),
    };
    Some(format!("{} broken lane(s){place}; {} with: {}", broken.len(), errors.len(), errors[0]))
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    fn set(a: &str, b: &str, error: &str) -> LaneSet {
        let mut set = LaneSet::default();
        set.spec.a.node = a.into();
        set.spec.b.node = b.into();
        set.spec.lanes = vec![Default::default()];
        let lane = json!({"generation": set.spec.lanes[0].generation, "state": "Dirty", "device": "mlx5_0", "port": 1, "lastError": error});
        set.status = from_value(json!({"b": {"epoch": set.spec.epoch, "state": "Dirty", "lanes": [lane]}})).unwrap();
        set
    }

    #[test]
    fn broken_lanes_are_traced_to_the_node_and_port_that_they_share() {
        let sets = [set("n1", "n3", "silent for 21 ms"), set("n2", "n3", "reset"), set("n4", "n3", "silent for 30 ms")];
        let broken: Vec<_> = sets.iter().map(|set| (set, 0)).collect();
        let common = common_error(&broken).unwrap();
        assert_eq!(common, "3 broken lane(s), all with an end on node n3; 2 with: silent for 21 ms");

        let port = |port, usable| json!({"device": "mlx5_0", "port": port, "state": "", "linkLayer": "Ethernet", "usable": usable, "reason": "DOWN"});
        let node =
            |ports| [from_value(json!({"metadata": {"name": "n3"}, "spec": {}, "status": {"ports": ports}})).unwrap()];
        assert_eq!(
            dead_port(&broken, &node([port(1, false), port(2, true)])).unwrap(),
            "port mlx5_0/1 of node n3: DOWN"
        );
        assert_eq!(dead_port(&broken, &node([port(1, true), port(2, false)])), None);
    }
}
