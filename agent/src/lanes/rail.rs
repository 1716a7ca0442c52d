//! Which port a lane uses.
//!
//! End a spreads its lanes over the usable ports of its best kind, and end b answers each
//! from a port that can reach it. A lane whose port is down waits for it rather than
//! double up on another, so that a repaired rail is used again without anyone's help.
//! A lane whose port is up but cannot connect tries the others in turn.

use std::cmp::Reverse;
use std::net::{IpAddr, Ipv6Addr};

use laneway_crds::select::{self, Choice, Reach, Verdict};
use laneway_crds::{Fabric, GidKind, LaneStatus};
use laneway_transport::route::{Mode, Route};

use crate::node::Inventory;
use crate::open::parse_gid;

/// A device and one of its ports.
pub type Port = (String, u8);

/// The sort of network that an address is on, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Network {
    InfiniBand,
    Ethernet(Reach),
}

impl Network {
    fn new(infiniband: bool, gid: Ipv6Addr) -> Self {
        if infiniband { Self::InfiniBand } else { Self::Ethernet(select::reach(gid)) }
    }

    fn of(choice: Choice) -> Self {
        Self::new(choice.kind == GidKind::InfiniBand, choice.gid)
    }

    pub fn of_route(route: &Route) -> Self {
        Self::new(matches!(route.mode, Mode::InfiniBand), route.gid)
    }

    /// Only an InfiniBand end publishes a LID.
    pub fn published(status: &LaneStatus) -> Option<Self> {
        Some(Self::new(status.lid.is_some(), parse_gid(status.gid.as_deref()?)?))
    }
}

/// What end a has chosen.
#[derive(Clone, Copy)]
pub struct Peer {
    gid: Ipv6Addr,
    network: Network,
}

impl Peer {
    pub fn published(status: &LaneStatus) -> Option<Self> {
        Some(Self { gid: parse_gid(status.gid.as_deref()?)?, network: Network::published(status)? })
    }

    fn is_reached_from(self, choice: Choice) -> bool {
        let is_ipv4 = |gid: Ipv6Addr| gid.to_canonical().is_ipv4();
        (choice.kind == GidKind::InfiniBand) == (self.network == Network::InfiniBand)
            && (choice.kind != GidKind::RoCEv2 || is_ipv4(choice.gid) == is_ipv4(self.gid))
    }
}

pub struct Wish<'a> {
    /// Where the search starts. Both ends work out the same number.
    pub rotation: usize,
    /// The port that the lane last had.
    pub last: Option<&'a Port>,
    /// What the lane's address was on there.
    pub last_network: Option<Network>,
    /// The ports that the set's other lanes have, or last had.
    pub siblings: &'a [Port],
    /// At end b.
    pub peer: Option<Peer>,
    /// The lane has been rebuilt before without becoming ready, so its port may be why.
    pub failing: bool,
    /// No lane has been ready for a while, so any port is better than waiting.
    pub stranded: bool,
}

fn is(verdict: &Verdict, (device, port): &Port) -> bool {
    verdict.device == *device && verdict.port == *port
}

/// How alike the networks of two GIDs are. Sysfs gives no netmask, so this counts
/// whole bytes, and leaves out those that usually number hosts.
fn likeness(one: Ipv6Addr, other: Ipv6Addr) -> usize {
    let common = |one: &[u8], other: &[u8]| 1 + one.iter().zip(other).take_while(|(one, other)| one == other).count();
    match (one.to_canonical(), other.to_canonical()) {
        (IpAddr::V4(one), IpAddr::V4(other)) => common(&one.octets()[..3], &other.octets()),
        (IpAddr::V6(one), IpAddr::V6(other)) => common(&one.octets()[..8], &other.octets()),
        _ => 0,
    }
}

type Candidate<'a> = (&'a Verdict, Choice);

fn keep_least<K: Ord>(candidates: &mut Vec<Candidate<'_>>, key: impl Fn(&Candidate<'_>) -> K) {
    let least = candidates.iter().map(&key).min();
    candidates.retain(|candidate| Some(key(candidate)) == least);
}

/// The ports that a lane could use, at least one. The error says what it waits for.
fn candidates(verdicts: &[Verdict], peer: Option<Peer>) -> Result<Vec<Candidate<'_>>, String> {
    let reasons = || verdicts.iter().map(describe).collect::<Vec<_>>().join("; ");
    let mut usable: Vec<_> = verdicts.iter().filter_map(|verdict| Some((verdict, verdict.choice?))).collect();
    if verdicts.is_empty() {
        return Err("waiting for an RDMA device: this node has none".into());
    }
    if usable.is_empty() {
        return Err(format!("waiting for a usable port: {}", reasons()));
    }
    if let Some(peer) = peer {
        usable.retain(|&(_, choice)| peer.is_reached_from(choice));
        if usable.is_empty() {
            return Err(format!(
                "waiting for a port that can reach {} {} (if the nodes differ, set fabric.mode, or narrow \
                 fabric.devices.subnets to one family): {}",
                if peer.network == Network::InfiniBand { "InfiniBand" } else { "RoCE" },
                peer.gid.to_canonical(),
                reasons()
            ));
        }
        keep_least(&mut usable, |&(_, choice)| Network::of(choice) != peer.network);
    }
    // The rest are a storage network, or a cable that nobody has given an address.
    keep_least(&mut usable, |&(_, choice)| (choice.kind, Network::of(choice)));
    Ok(usable)
}

/// The error says what the lane waits for.
pub fn choose(inventory: &Inventory, fabric: &Fabric, wish: &Wish<'_>) -> Result<Route, String> {
    let verdicts = select::ports(&inventory.ports, &inventory.spec, fabric);
    let mut ports = candidates(&verdicts, wish.peer)?;
    let turn = wish.rotation % ports.len();
    ports.rotate_left(turn);
    keep_least(&mut ports, |(_, choice)| Reverse(wish.peer.map(|peer| likeness(choice.gid, peer.gid))));
    if wish.failing {
        let last = ports.iter().position(|(verdict, _)| wish.last.is_some_and(|last| is(verdict, last)));
        ports.rotate_left(last.map_or(0, |last| last + 1));
    }
    let sharers = |verdict: &Verdict| wish.siblings.iter().filter(|port| is(verdict, port)).count();
    let &(best, choice) = ports.iter().min_by_key(|(verdict, _)| sharers(verdict)).ok_or("waiting for a port")?;

    let disabled = |verdict: &Verdict| {
        inventory.spec.disabled_ports.iter().any(|off| off.device == verdict.device && off.port == verdict.port)
    };
    let last = wish.last.and_then(|last| verdicts.iter().find(|verdict| is(verdict, last)));
    // A port that has lost its routable address is still usable by a link-local one, which the peer cannot reach.
    let is_worse = |choice: Choice| wish.last_network.is_some_and(|network| Network::of(choice) > network);
    let lost = last.filter(|last| last.choice.is_none_or(is_worse) && !disabled(last));
    match lost {
        Some(lost) if (sharers(best) > 0 || is_worse(choice)) && !wish.stranded => Err(format!(
            "waiting for its {}: {}",
            if lost.choice.is_some() { "address" } else { "port" },
            describe(lost)
        )),
        _ => Ok(route(best, choice, fabric)),
    }
}

/// Fails if a lane's port, or the address that it chose there, is no longer to be used.
pub fn check(inventory: &Inventory, fabric: &Fabric, used: &Route) -> Result<(), String> {
    let port = (used.device.clone(), used.port);
    let verdicts = select::ports(&inventory.ports, &inventory.spec, fabric);
    let verdict = verdicts.iter().find(|verdict| is(verdict, &port));
    let verdict = verdict.ok_or_else(|| format!("{}/{}: the device has gone", port.0, port.1))?;
    match verdict.choice {
        None => Err(describe(verdict)),
        Some(choice) if route(verdict, choice, fabric) != *used => {
            Err(format!("the GID changed: {}", describe(verdict)))
        }
        Some(_) => Ok(()),
    }
}

fn describe(verdict: &Verdict) -> String {
    format!("{}/{}: {}", verdict.device, verdict.port, verdict.reason)
}

fn route(verdict: &Verdict, choice: Choice, fabric: &Fabric) -> Route {
    Route {
        device: verdict.device.clone(),
        port: verdict.port,
        mode: match choice.kind {
            GidKind::InfiniBand => Mode::InfiniBand,
            GidKind::RoCEv1 => Mode::RoCEv1,
            GidKind::RoCEv2 => Mode::RoCEv2,
        },
        gid_index: choice.gid_index,
        gid: choice.gid,
        pkey_index: choice.pkey_index,
        mtu: fabric.mtu,
        traffic_class: fabric.traffic_class,
        service_level: fabric.service_level,
        hop_limit: fabric.hop_limit,
        flow_label: fabric.flow_label,
        ack_timeout: fabric.ack_timeout,
        retry_count: fabric.retry_count,
    }
}

#[cfg(test)]
mod tests {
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

    const WISH: Wish<'_> = Wish {
        rotation: 0,
        last: None,
        last_network: None,
        siblings: &[],
        peer: None,
        failing: false,
        stranded: false,
    };

    fn device(node: &Inventory, wish: &Wish<'_>) -> Result<String, String> {
        choose(node, &Fabric::default(), wish).map(|route| route.device)
    }

    fn peer(gid: &str, lid: Option<u16>) -> Option<Peer> {
        Peer::published(&LaneStatus { gid: Some(gid.into()), lid, ..LaneStatus::default() })
    }

    fn make_infiniband(port: &mut PortStatus) {
        (port.link_layer, port.lid, port.gids[0].kind) = (LinkLayer::InfiniBand, 7, GidKind::InfiniBand);
    }

    /// The devices that lanes with this wish get, over every rotation.
    fn spread(node: &Inventory, wish: &Wish<'_>) -> String {
        let devices: BTreeSet<_> = (0..40).map(|rotation| device(node, &Wish { rotation, ..*wish }).unwrap()).collect();
        Vec::from_iter(devices).join(" ")
    }

    #[test]
    fn lanes_spread_over_the_ports() {
        let node = node(&["10.0.0.1", "10.0.0.2", "10.0.0.3"]);
        assert_eq!(device(&node, &Wish { rotation: 4, ..WISH }).unwrap(), "nic1");
        assert_eq!(device(&node, &Wish { rotation: 4, siblings: &[("nic1".into(), 1)], ..WISH }).unwrap(), "nic2");
    }

    #[test]
    fn the_answer_comes_from_the_same_network_and_a_flat_one_still_spreads() {
        let peer = peer("10.0.1.3", None);
        assert_eq!(device(&node(&["10.0.0.2", "10.0.1.2"]), &Wish { peer, ..WISH }).unwrap(), "nic1");
        assert_eq!(device(&node(&["10.0.1.2", "10.0.1.200"]), &Wish { peer, rotation: 1, ..WISH }).unwrap(), "nic1");
    }

    #[test]
    fn a_lane_waits_for_its_port_unless_stranded_or_sent_away() {
        let mut node = node(&["10.0.0.1", "10.0.1.1"]);
        node.ports[0].state = "DOWN".into();
        let (last, siblings) = (("nic0".into(), 1), [("nic1".into(), 1)]);
        let wish = Wish { last: Some(&last), siblings: &siblings, ..WISH };
        assert!(device(&node, &wish).unwrap_err().contains("nic0/1: the port is DOWN"));
        assert_eq!(device(&node, &Wish { stranded: true, ..wish }).unwrap(), "nic1");
        node.spec.disabled_ports.push(PortRef { device: "nic0".into(), port: 1 });
        assert_eq!(device(&node, &wish).unwrap(), "nic1");
    }

    #[test]
    fn an_address_that_moves_to_another_index_spoils_the_route() {
        let (mut node, fabric) = (node(&["10.0.0.1"]), Fabric::default());
        let route = choose(&node, &fabric, &WISH).unwrap();
        assert_eq!(check(&node, &fabric, &route), Ok(()));
        node.ports[0].gids[0].index = 5;
        assert!(check(&node, &fabric, &route).unwrap_err().contains("GID changed"));
    }

    #[test]
    fn a_lane_waits_for_its_routable_address_rather_than_take_a_link_local_one() {
        let last = ("nic0".into(), 1);
        let wish = Wish { last: Some(&last), last_network: Some(Network::Ethernet(Reach::RoutableV4)), ..WISH };
        assert!(device(&node(&["fe80::1"]), &wish).unwrap_err().contains("waiting for its address: nic0/1"));
        assert_eq!(device(&node(&["10.0.0.1"]), &wish).unwrap(), "nic0");
        assert_eq!(device(&node(&["fe80::1"]), &Wish { stranded: true, ..wish }).unwrap(), "nic0");
    }

    #[test]
    fn only_ports_of_the_best_kind_get_lanes() {
        let mut node = node(&["fe80::1", "fe80::2", "10.0.0.1", "10.0.1.1", "fe80::5"]);
        assert_eq!(spread(&node, &WISH), "nic2 nic3");
        node.ports[..2].iter_mut().for_each(make_infiniband);
        assert_eq!(spread(&node, &WISH), "nic0 nic1");
    }

    #[test]
    fn the_answer_comes_from_a_port_of_the_peers_kind_or_waits_for_one() {
        let mut node = node(&["fe80::1", "fe80::2", "10.0.0.1"]);
        let answering = |gid, lid| Wish { peer: peer(gid, lid), ..WISH };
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
        let (mut last, siblings) = (("nic0".to_owned(), 1), [("nic1".into(), 1)]);
        for expected in ["nic2", "nic3", "nic0", "nic2"] {
            last.0 = device(&node, &Wish { last: Some(&last), siblings: &siblings, failing: true, ..WISH }).unwrap();
            assert_eq!(last.0, expected);
        }
    }
}
