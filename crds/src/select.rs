//! Which of a node's ports a transport may use, and with which GID and partition key.
//!
//! The agent chooses with this and the operator predicts with it, so the two agree. A GID is chosen by its
//! address and kind and never by its index, which differs between nodes and moves when a port flaps.

use std::net::{IpAddr, Ipv6Addr};

use ipnet::IpNet;

use crate::{Devices, Fabric, FabricNodeSpec, Gid, GidKind, LinkLayer, Mode, PortStatus, fabric::PARTITION_MASK};

/// What was decided about one port.
#[derive(Clone, Debug, PartialEq)]
pub struct Verdict {
    pub device: String,
    pub port: u8,
    /// `None` if the port must not be used.
    pub choice: Option<Choice>,
    /// Why this GID, or why none.
    pub reason: String,
    /// The port's place in PCI order among those with its link layer. Ports that are down or disabled count too, so
    /// like nodes agree on it through faults. `None` if the device is left out by name or address.
    pub rail: Option<u32>,
}

/// What a queue pair on the port is made with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Choice {
    pub gid_index: u16,
    /// An IPv4 address is mapped.
    pub gid: Ipv6Addr,
    pub kind: GidKind,
    pub lid: u16,
    pub pkey_index: u16,
}

/// One verdict for each port, the usable ones first. Equal positions are the same rail on like nodes.
pub fn ports(ports: &[PortStatus], node: &FabricNodeSpec, fabric: &Fabric) -> Vec<Verdict> {
    let mut judged: Vec<_> = ports.iter().map(|port| (port, choose(port, node, fabric))).collect();
    judged.sort_by_key(|(port, outcome)| {
        // A link-local address comes from the hardware's serial number, so it says nothing about the rail.
        let rail = outcome.as_ref().ok().map(|(choice, _)| {
            let subnet_prefix = Ipv6Addr::from_bits(choice.gid.to_bits() & (u128::MAX << 64));
            let by_serial = choice.kind == GidKind::InfiniBand || reach(choice.gid) == Reach::LinkLocal;
            (choice.kind, reach(choice.gid), if by_serial { subnet_prefix } else { choice.gid })
        });
        (rail.is_none(), rail, &port.pci_address, &port.device, port.port)
    });
    let verdict = |(port, outcome): (&PortStatus, Result<(Choice, String), String>)| {
        let (choice, reason) = outcome.map_or_else(|reason| (None, reason), |(choice, reason)| (Some(choice), reason));
        Verdict { device: port.device.clone(), port: port.port, choice, reason, rail: rail(port, ports, fabric) }
    };
    judged.into_iter().map(verdict).collect()
}

fn rail(port: &PortStatus, all: &[PortStatus], fabric: &Fabric) -> Option<u32> {
    check_device(port, fabric).ok()?;
    let before = all.iter().filter(|other| {
        other.link_layer == port.link_layer
            && (&other.pci_address, &other.device, other.port) < (&port.pci_address, &port.device, port.port)
            && check_device(other, fabric).is_ok()
    });
    before.count().try_into().ok()
}

fn choose(port: &PortStatus, node: &FabricNodeSpec, fabric: &Fabric) -> Result<(Choice, String), String> {
    if node.disabled_ports.iter().any(|off| off.device == port.device && off.port == port.port) {
        return Err("disabled by the FabricNode's spec.disabledPorts".into());
    }
    check_device(port, fabric)?;
    check_link(port, fabric.mode)?;
    let pkey_index = pkey_index(port, fabric.pkey)?;
    let fixed = node.gid_overrides.iter().find(|fixed| fixed.device == port.device && fixed.port == port.port);
    let fixed = fixed.map(|fixed| fixed.gid_index);

    let candidates = candidates(port, fixed, fabric).map_err(|problem| match fixed {
        Some(index) => format!("the FabricNode's spec.gidOverrides allows only GID {index}: {problem}"),
        None => problem,
    })?;
    let best = candidates.into_iter().min_by_key(|&(gid, address)| match gid.kind {
        // Index 0 is the port's own GUID; the others are aliases.
        GidKind::InfiniBand => (gid.kind, Reach::LinkLocal, Ipv6Addr::UNSPECIFIED, gid.index),
        _ => (gid.kind, reach(address), address, gid.index),
    });
    let (gid, address) = best.ok_or("no GID")?;

    let why = match (gid.kind, reach(address)) {
        _ if fixed.is_some() => "set by the FabricNode's spec.gidOverrides",
        (GidKind::InfiniBand, _) => "the port's own GID",
        (GidKind::RoCEv1, _) if fabric.mode == Mode::RoCEv1 => "as fabric.mode asks",
        (GidKind::RoCEv1, _) => "no RoCE v2 GID fits, so lanes will not cross a router",
        (GidKind::RoCEv2, Reach::LinkLocal) => {
            "link-local, since no routable address fits; lanes will not cross a router"
        }
        (GidKind::RoCEv2, _) => "routable, so preferred to link-local and RoCE v1 entries",
    };
    let on = gid.interface.as_ref().map(|interface| format!(" on {interface}")).unwrap_or_default();
    let reason = format!("{} {}{on}: {why}", gid.kind, address.to_canonical());
    Ok((Choice { gid_index: gid.index, gid: address, kind: gid.kind, lid: port.lid, pkey_index }, reason))
}

/// The filters that a port must pass, each with the name that messages give it.
fn device_filters(fabric: &Fabric) -> impl Iterator<Item = (&str, &Devices)> {
    let allowed = fabric.allowed.iter().map(|limit| (limit.source.as_str(), &limit.value));
    allowed.chain([("fabric.devices", &fabric.devices)])
}

fn check_device(port: &PortStatus, fabric: &Fabric) -> Result<(), String> {
    // lspci leaves out the domain when it is 0000.
    let at = |wanted: &String| {
        let address = port.pci_address.as_deref().unwrap_or_default();
        [Some(address), address.strip_prefix("0000:")].into_iter().flatten().any(|a| a.eq_ignore_ascii_case(wanted))
    };
    for (name, devices) in device_filters(fabric) {
        if !devices.names.is_empty() && !devices.names.contains(&port.device) {
            return Err(format!("not in {name}.names"));
        }
        if !devices.pci_addresses.is_empty() && !devices.pci_addresses.iter().any(at) {
            return Err(format!("not in {name}.pciAddresses"));
        }
    }
    Ok(())
}

fn check_link(port: &PortStatus, mode: Mode) -> Result<(), String> {
    let infiniband = port.link_layer == LinkLayer::InfiniBand;
    if mode != Mode::Auto && infiniband != (mode == Mode::InfiniBand) {
        return Err(format!("the link is {}, and fabric.mode is {mode}", port.link_layer));
    }
    match port.state.to_ascii_uppercase().as_str() {
        "ACTIVE" if infiniband && port.lid == 0 => Err("the port has no LID: it waits for a subnet manager".into()),
        "ACTIVE" => Ok(()),
        "INIT" | "ARMED" if infiniband => Err(format!("the port is {}: it waits for a subnet manager", port.state)),
        _ => Err(format!("the port is {}: check the cable, the switch and that the interface is up", port.state)),
    }
}

fn pkey_index(port: &PortStatus, wanted: Option<u16>) -> Result<u16, String> {
    let Some(wanted) = wanted else { return Ok(0) };
    // Two limited members cannot talk to each other, so full membership wins.
    let entries = port.pkeys.iter().filter(|pkey| (pkey.value ^ wanted) & PARTITION_MASK == 0);
    let best = entries.min_by_key(|pkey| (pkey.value <= PARTITION_MASK, pkey.index));
    best.map(|pkey| pkey.index)
        .ok_or_else(|| format!("fabric.pkey {wanted:#06x} is not in the port's table: add the port to that partition"))
}

/// The GIDs that every setting allows, or the first setting that leaves none.
fn candidates<'a>(
    port: &'a PortStatus,
    fixed: Option<u16>,
    fabric: &Fabric,
) -> Result<Vec<(&'a Gid, Ipv6Addr)>, String> {
    let mut gids: Vec<_> = port.gids.iter().filter_map(|gid| Some((gid, address(gid)?))).collect();
    let mut narrow = |problem: &str, keep: &dyn Fn(&Gid, Ipv6Addr) -> bool| {
        gids.retain(|&(gid, address)| keep(gid, address));
        if gids.is_empty() { Err(problem.to_owned()) } else { Ok(()) }
    };

    narrow("the GID table is empty: give the port's interface an address", &|_, _| true)?;
    narrow("that entry is empty", &|gid, _| fixed.is_none_or(|index| gid.index == index))?;
    narrow("no GID is of the kind that fabric.mode asks for", &|gid, _| match fabric.mode {
        Mode::Auto | Mode::InfiniBand => true,
        Mode::RoCEv1 => gid.kind == GidKind::RoCEv1,
        Mode::RoCEv2 => gid.kind == GidKind::RoCEv2,
    })?;
    for (name, Devices { subnets, interfaces, .. }) in device_filters(fabric) {
        narrow(&format!("no GID is on an interface in {name}.interfaces"), &|gid, _| {
            interfaces.is_empty() || gid.interface.as_ref().is_some_and(|interface| interfaces.contains(interface))
        })?;
        narrow(&format!("no GID has an address in {name}.subnets"), &|_, address| {
            let holds =
                |subnet: &String| subnet.parse::<IpNet>().is_ok_and(|net| net.contains(&address.to_canonical()));
            subnets.is_empty() || subnets.iter().any(holds)
        })?;
    }
    Ok(gids)
}

/// `None` for a hole in the table: zeros, or on InfiniBand a subnet prefix with no GUID.
fn address(gid: &Gid) -> Option<Ipv6Addr> {
    let address = parse_gid(&gid.address)?;
    let no_guid = address.to_bits() << 64 == 0 && (gid.kind == GidKind::InfiniBand || address.is_unicast_link_local());
    (!no_guid && !address.to_canonical().is_unspecified()).then_some(address)
}

/// In order of preference. Both ends must use one IP version, so dual-stack ports all take IPv4.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reach {
    RoutableV4,
    RoutableV6,
    LinkLocal,
}

pub fn reach(address: Ipv6Addr) -> Reach {
    match address.to_canonical() {
        IpAddr::V4(address) if !address.is_link_local() => Reach::RoutableV4,
        IpAddr::V6(address) if !address.is_unicast_link_local() => Reach::RoutableV6,
        _ => Reach::LinkLocal,
    }
}

/// A GID as the API spells it. An IPv4 address is mapped.
pub fn parse_gid(text: &str) -> Option<Ipv6Addr> {
    Some(match text.parse().ok()? {
        IpAddr::V4(address) => address.to_ipv6_mapped(),
        IpAddr::V6(address) => address,
    })
}
