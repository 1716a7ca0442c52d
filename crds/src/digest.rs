//! The two digests that both ends of a lane must share.
//!
//! Each is SHA-256 over a heading line and one `field=value` line per setting, sorted by field. A setting at
//! its default is left out, so that a new field changes no digest. Old and new agents compare digests, so
//! this form never changes.

use std::{collections::BTreeSet, fmt::Display};

use ipnet::IpNet;
use sha2::{Digest, Sha256};

use crate::{Config, Fabric, TransportSpec, select::PARTITION_MASK};

impl Config {
    /// Covers lanes and slot geometry.
    pub fn config_digest(&self) -> String {
        let default = TransportSpec::default();
        let bytes = |size: u32| Some(u64::from(size));
        digest(
            "config",
            [
                line("lanes", Some(self.lanes), Some(default.lanes)),
                line("slotsPerLane", Some(self.slots_per_lane), Some(default.slots_per_lane)),
                line("requestSlotSize", bytes(self.request_slot_size), default.request_slot_size.bytes()),
                line("responseSlotSize", bytes(self.response_slot_size), default.response_slot_size.bytes()),
            ],
        )
    }

    /// Covers the fabric settings, but for those that name a node's own hardware.
    pub fn fabric_digest(&self) -> String {
        let (ours, default) = (fabric_settings(&self.fabric), fabric_settings(&Fabric::default()));
        digest("fabric", ours.into_iter().zip(default).map(|((field, ours), (_, default))| line(field, ours, default)))
    }
}

fn fabric_settings(fabric: &Fabric) -> [(&'static str, Option<String>); 14] {
    fn text(value: impl ToString) -> Option<String> {
        Some(value.to_string())
    }
    fn list(values: impl IntoIterator<Item = impl ToString>) -> Option<String> {
        Some(values.into_iter().map(|value| value.to_string()).collect::<Vec<_>>().join(","))
    }

    // Taken apart in full, so that a new field does not compile until someone has decided whether it counts.
    let Fabric {
        providers,
        mode,
        devices: crate::Devices { subnets, interfaces: _, names: _, pci_addresses: _ },
        rails,
        relaxed_ordering,
        memory_windows,
        mtu,
        traffic_class,
        service_level,
        hop_limit,
        flow_label,
        pkey,
        ack_timeout,
        retry_count,
        allowed: _,
    } = fabric;
    let subnets: BTreeSet<_> = subnets.iter().filter_map(|net| text(net.parse::<IpNet>().ok()?.trunc())).collect();
    [
        ("providers", list(providers)),
        ("mode", text(mode)),
        ("subnets", list(subnets)),
        ("rails", text(rails)),
        ("relaxedOrdering", text(relaxed_ordering)),
        ("memoryWindows", text(memory_windows)),
        ("mtu", mtu.and_then(text)),
        ("trafficClass", text(traffic_class)),
        ("serviceLevel", text(service_level)),
        ("hopLimit", text(hop_limit)),
        ("flowLabel", text(flow_label)),
        ("pkey", pkey.and_then(|key| text(key & PARTITION_MASK))),
        ("ackTimeout", text(ack_timeout)),
        ("retryCount", text(retry_count)),
    ]
}

fn line<T: Display + PartialEq>(field: &str, value: Option<T>, default: Option<T>) -> Option<String> {
    value.filter(|value| Some(value) != default.as_ref()).map(|value| format!("{field}={value}\n"))
}

fn digest(heading: &str, lines: impl IntoIterator<Item = Option<String>>) -> String {
    let lines: BTreeSet<String> = lines.into_iter().flatten().collect();
    hex(&Sha256::digest(format!("laneway.dev/{heading}\n{}", String::from_iter(lines))))
}

/// Sixteen hex digits that stand for a text of any length.
pub(crate) fn short_hash(text: &str) -> String {
    hex(&Sha256::digest(text)[..8])
}

fn hex(bytes: &[u8]) -> String {
    bytes
        .iter()
        .flat_map(|byte| [byte >> 4, byte & 15])
        .filter_map(|digit| char::from_digit(digit.into(), 16))
        .collect()
}
