mod eight_gpus;

use std::collections::BTreeSet;

use laneway_crds::{Gid, LinkLayer, PortRef, PortStatus};

use super::*;

/// Devices `nic0`, `nic1` and so on, with these addresses.
fn node(addresses: &[&str]) -> Inventory {
    let port = |(index, address): (usize, &&str)| PortStatus {
        device: format!("nic{index}"),
        port: 1,
        state: "ACTIVE".into(),
        link_layer: LinkLayer::Ethernet,
        gids: vec![Gid { index: 3, address: (*address).into(), kind: GidKind::RoCEv2, interface: None }],
        ..PortStatus::default()
    };
    Inventory { ports: addresses.iter().enumerate().map(port).collect(), ..Inventory::default() }
}

const WISH: PortRequest<'_> = PortRequest {
    near: None,
    rotation: 0,
    last: None,
    last_network: None,
    siblings: &[],
    peer: None,
    failing: false,
    detour: false,
    any_port: false,
};

fn device(node: &Inventory, request: &PortRequest<'_>) -> Result<String, String> {
    let chosen = choose(node, &Fabric::default(), request);
    chosen.map(|chosen| chosen.route.device).map_err(|(NoPort::Here(reason) | NoPort::Rail(reason))| reason)
}

fn peer(gid: &str, lid: Option<u16>) -> Option<Peer> {
    Peer::published(&LaneStatus { gid: Some(gid.into()), lid, ..LaneStatus::default() })
}

fn make_infiniband(port: &mut PortStatus) {
    port.link_layer = LinkLayer::InfiniBand;
    port.lid = 7;
    port.gids[0].kind = GidKind::InfiniBand;
}

/// The devices that lanes with this request get, over every rotation.
fn spread(node: &Inventory, request: &PortRequest<'_>) -> String {
    let devices: BTreeSet<_> =
        (0..40).map(|rotation| device(node, &PortRequest { rotation, ..*request }).unwrap()).collect();
    Vec::from_iter(devices).join(" ")
}

#[test]
fn lanes_spread_over_the_ports() {
    let node = node(&["10.0.0.1", "10.0.0.2", "10.0.0.3"]);
    assert_eq!(device(&node, &PortRequest { rotation: 4, ..WISH }).unwrap(), "nic1");
    assert_eq!(device(&node, &PortRequest { rotation: 4, siblings: &[("nic1".into(), 1)], ..WISH }).unwrap(), "nic2");
}

#[test]
fn the_answer_comes_from_the_same_network_and_a_flat_one_still_spreads() {
    let peer = peer("10.0.1.3", None);
    assert_eq!(device(&node(&["10.0.0.2", "10.0.1.2"]), &PortRequest { peer, ..WISH }).unwrap(), "nic1");
    assert_eq!(device(&node(&["10.0.1.2", "10.0.1.200"]), &PortRequest { peer, rotation: 1, ..WISH }).unwrap(), "nic1");
}

#[test]
fn a_lane_waits_for_its_port_unless_stranded_or_sent_away() {
    let mut node = node(&["10.0.0.1", "10.0.1.1"]);
    node.ports[0].state = "DOWN".into();
    let last = ("nic0".into(), 1);
    let siblings = [("nic1".into(), 1)];
    let request = PortRequest { last: Some(&last), siblings: &siblings, ..WISH };
    assert!(device(&node, &request).unwrap_err().contains("nic0/1: the port is DOWN"));
    assert_eq!(device(&node, &PortRequest { any_port: true, ..request }).unwrap(), "nic1");
    node.spec.disabled_ports.push(PortRef { device: "nic0".into(), port: 1 });
    assert_eq!(device(&node, &request).unwrap(), "nic1");
}

#[test]
fn an_address_that_moves_to_another_index_spoils_the_route() {
    let mut node = node(&["10.0.0.1"]);
    let fabric = Fabric::default();
    let route = choose(&node, &fabric, &WISH).unwrap().route;
    assert_eq!(check(&node, &fabric, &route), Ok(()));
    node.ports[0].gids[0].index = 5;
    assert!(check(&node, &fabric, &route).unwrap_err().contains("GID changed"));
}

#[test]
fn a_lane_waits_for_its_routable_address_rather_than_take_a_link_local_one() {
    let last = ("nic0".into(), 1);
    let request = PortRequest { last: Some(&last), last_network: Some(Network::Ethernet(Reach::RoutableV4)), ..WISH };
    assert!(device(&node(&["fe80::1"]), &request).unwrap_err().contains("waiting for its address: nic0/1"));
    assert_eq!(device(&node(&["10.0.0.1"]), &request).unwrap(), "nic0");
    assert_eq!(device(&node(&["fe80::1"]), &PortRequest { any_port: true, ..request }).unwrap(), "nic0");
}

#[test]
fn only_ports_of_the_best_kind_get_lanes() {
    let mut node = node(&["fe80::1", "fe80::2", "10.0.0.1", "10.0.1.1", "fe80::5"]);
    assert_eq!(spread(&node, &WISH), "nic2 nic3");
    for port in &mut node.ports[..2] {
        make_infiniband(port);
    }
    assert_eq!(spread(&node, &WISH), "nic0 nic1");
}

#[test]
fn the_answer_comes_from_a_port_of_the_peers_kind_or_waits_for_one() {
    let mut node = node(&["fe80::1", "fe80::2", "10.0.0.1"]);
    let answering = |gid, lid| PortRequest { peer: peer(gid, lid), ..WISH };
    assert!(device(&node, &answering("fe80::9", Some(4))).unwrap_err().contains("can reach InfiniBand fe80::9"));
    make_infiniband(&mut node.ports[0]);
    assert_eq!(spread(&node, &answering("fe80::9", Some(4))), "nic0");
    assert_eq!(spread(&node, &answering("fe80::9", None)), "nic1");
    assert_eq!(spread(&node, &answering("192.0.2.9", None)), "nic2");
    node.ports[2].state = "DOWN".into();
    assert!(device(&node, &answering("192.0.2.9", None)).unwrap_err().contains("one family"));
}

#[test]
fn a_lane_that_keeps_failing_tries_each_port_that_no_sibling_has() {
    let node = node(&["10.0.0.1", "10.0.1.1", "10.0.2.1", "10.0.3.1"]);
    let mut last = ("nic0".to_owned(), 1);
    let siblings = [("nic1".into(), 1)];
    for expected in ["nic2", "nic3", "nic0", "nic2"] {
        last.0 = device(&node, &PortRequest { last: Some(&last), siblings: &siblings, failing: true, ..WISH }).unwrap();
        assert_eq!(last.0, expected);
    }
}

#[test]
fn a_failing_lane_joins_its_sibling_when_the_other_end_has_disabled_its_rail() {
    let a = node(&["10.0.0.1", "10.0.1.1"]);
    let mut b = node(&["10.0.0.2", "10.0.1.2"]);
    b.spec.disabled_ports.push(PortRef { device: "nic1".into(), port: 1 });
    let detour = |gid| is_detour(&b, &Fabric::default(), &PortRequest { peer: peer(gid, None), ..WISH });
    assert_eq!([detour("10.0.0.1"), detour("10.0.1.1")], [false, true]);

    let last = ("nic1".into(), 1);
    let siblings = [("nic0".into(), 1)];
    let request = PortRequest { last: Some(&last), siblings: &siblings, failing: true, ..WISH };
    assert_eq!([false, true].map(|detour| device(&a, &PortRequest { detour, ..request }).unwrap()), ["nic1", "nic0"]);
}
