//! Reads a node's RDMA ports from sysfs. It opens no device, and chooses nothing.
//!
//! Devices and addresses come and go during a read, and an empty entry of a table fails to read at all. So nothing
//! here is an error: whatever cannot be read is left out, and the rest is still reported.

#[cfg(test)]
pub(crate) mod tests;

use std::fs;
use std::net::Ipv6Addr;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use laneway_crds::{Gid, GidKind, LinkLayer, MAX_GIDS, MAX_PKEYS, MAX_PORTS, Pkey, PortStatus};

/// Every InfiniBand and RoCE port, ordered by device and number. `usable`, `gid_index` and `reason` are left unset.
pub fn ports(sysfs: &Path) -> Vec<PortStatus> {
    let mut ports = Vec::new();
    for (device, dir) in entries::<String>(&sysfs.join("class/infiniband")) {
        // An iWARP adapter has Ethernet ports and GIDs too, but its QPs cannot be connected by GID.
        if read(dir.join("node_type")).is_some_and(|kind| label(&kind) != "CA") {
            continue;
        }
        let pci = pci_function(&dir);
        for (port, dir) in entries(&dir.join("ports")) {
            let link_layer = match read(dir.join("link_layer")).as_deref() {
                Some("InfiniBand") => LinkLayer::InfiniBand,
                Some("Ethernet") => LinkLayer::Ethernet,
                _ => continue,
            };
            ports.push(PortStatus {
                device: device.clone(),
                port,
                state: read(dir.join("state")).map_or("UNKNOWN".into(), |state| label(&state).into()),
                link_layer,
                rate: read(dir.join("rate")).unwrap_or_default(),
                lid: read_hex(dir.join("lid")).unwrap_or(0),
                pci_address: pci.as_ref().map(|(address, _)| address.clone()),
                numa_node: pci.as_ref().and_then(|(_, dir)| read(dir.join("numa_node"))?.parse().ok()),
                pkeys: pkeys(&dir),
                gids: gids(&dir, link_layer),
                ..PortStatus::default()
            });
        }
    }
    ports.truncate(MAX_PORTS);
    ports
}

/// Whether each device belongs to one network namespace alone.
pub fn is_exclusive(sysfs: &Path) -> bool {
    read(sysfs.join("module/ib_core/parameters/netns_mode")).as_deref() == Some("N")
}

/// The counters that rise when a link or the fabric is at fault: InfiniBand's own, then those of mlx5 and Soft-RoCE.
const ERROR_COUNTERS: [&str; 18] = [
    "link_downed",
    "link_error_recovery",
    "local_link_integrity_errors",
    "port_rcv_errors",
    "port_rcv_remote_physical_errors",
    "port_xmit_discards",
    "symbol_error",
    "duplicate_request",
    "implied_nak_seq_err",
    "local_ack_timeout_err",
    "out_of_buffer",
    "out_of_sequence",
    "packet_seq_err",
    "rnr_nak_retry_err",
    "completer_retry_err",
    "out_of_seq_request",
    "rcvd_seq_err",
    "retry_exceeded_err",
];

/// Those that a port has.
pub fn error_counters(sysfs: &Path, port: &PortStatus) -> Vec<(&'static str, u64)> {
    let dir = sysfs.join(format!("class/infiniband/{}/ports/{}", port.device, port.port));
    let value =
        |name| ["counters", "hw_counters"].iter().find_map(|kind| read(dir.join(kind).join(name))?.parse().ok());
    ERROR_COUNTERS.into_iter().filter_map(|name| Some((name, value(name)?))).collect()
}

fn pkeys(port: &Path) -> Vec<Pkey> {
    entries(&port.join("pkeys"))
        .into_iter()
        .filter_map(|(index, path)| Some(Pkey { index, value: read_hex(path)? }))
        // The top bit is the kind of membership; partition 0 marks an empty entry.
        .filter(|pkey| pkey.value & 0x7fff != 0)
        .take(MAX_PKEYS)
        .collect()
}

fn gids(port: &Path, link_layer: LinkLayer) -> Vec<Gid> {
    let gid = |(index, path): (u16, PathBuf)| {
        let address: Ipv6Addr = read(path)?.parse().ok()?;
        // An empty entry is all zeros on RoCE, and the subnet prefix alone on InfiniBand.
        if address.is_unspecified() || (link_layer == LinkLayer::InfiniBand && address.segments()[4..] == [0; 4]) {
            return None;
        }
        let attribute = |name: &str| read(port.join(format!("gid_attrs/{name}/{index}")));
        let kind = match link_layer {
            LinkLayer::InfiniBand => GidKind::InfiniBand,
            LinkLayer::Ethernet => match attribute("types")?.as_str() {
                "IB/RoCE v1" => GidKind::RoCEv1,
                "RoCE v2" => GidKind::RoCEv2,
                _ => return None,
            },
        };
        let gid = Gid { index, address: address.to_canonical().to_string(), kind, interface: attribute("ndevs") };
        Some((address.is_unicast_link_local(), gid))
    };
    let mut gids: Vec<_> = entries(&port.join("gids")).into_iter().filter_map(gid).collect();
    // From a table that is too long, keep what is most likely to be chosen.
    gids.sort_by_key(|(link_local, gid)| (gid.kind, *link_local));
    let mut gids: Vec<_> = gids.into_iter().take(MAX_GIDS).map(|(_, gid)| gid).collect();
    gids.sort_by_key(|gid| gid.index);
    gids
}

/// The address and directory of the PCI function that a device hangs from, directly or as a sub-function.
fn pci_function(device: &Path) -> Option<(String, PathBuf)> {
    device.join("device").canonicalize().ok()?.ancestors().find_map(|dir| {
        let name = dir.file_name()?.to_str()?;
        let parts: Vec<_> = name.split([':', '.']).collect();
        let is_address = parts.len() == 4 && parts.iter().all(|part| u32::from_str_radix(part, 16).is_ok());
        is_address.then(|| (name.to_owned(), dir.to_owned()))
    })
}

/// The entries of `dir` whose names parse, in order.
fn entries<T: FromStr + Ord>(dir: &Path) -> Vec<(T, PathBuf)> {
    let mut entries: Vec<_> = fs::read_dir(dir)
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|entry| Some((entry.file_name().to_str()?.parse().ok()?, entry.path())))
        .collect();
    entries.sort();
    entries
}

fn read(path: PathBuf) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().to_owned()).filter(|text| !text.is_empty())
}

fn read_hex(path: PathBuf) -> Option<u16> {
    u16::from_str_radix(read(path)?.trim_start_matches("0x"), 16).ok()
}

/// "ACTIVE" of "4: ACTIVE".
fn label(numbered: &str) -> &str {
    numbered.split_once(": ").map_or(numbered, |(_, label)| label)
}
