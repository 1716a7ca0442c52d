//! A guest's rails, and what its kernel says of queue pairs and of a process's resources.
//!
//! Rail N is a cable of its own, the interface fabN, the device rxeN and the subnet 10.77.N.0/24.

use std::net::{Ipv4Addr, Ipv6Addr};

use serde::Deserialize;

use super::helper::Request;
use super::{Guest, Process};

pub const RAILS: usize = 2;
/// More entries than a test ever fills.
const GID_TABLE: usize = 6;

/// A line of `rdma resource show qp`.
#[derive(Clone, Debug, Deserialize, PartialEq, Eq, PartialOrd, Ord)]
pub struct Qp {
    #[serde(rename = "ifname")]
    pub device: String,
    #[serde(rename = "lqpn")]
    pub number: u32,
    #[serde(rename = "rqpn")]
    pub peer: u32,
    pub state: String,
}

/// What a guest's devices hold, and what one process does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Resources {
    pub qps: u64,
    pub mrs: u64,
    pub cqs: u64,
    pub pds: u64,
    pub contexts: u64,
    /// All but `connections`.
    pub fds: u64,
    /// TCP sockets. Those to the API server are pooled, so they come and go.
    pub connections: usize,
    /// Mappings of memfds.
    pub regions: u64,
    /// Those of members' pools, which are not among the regions.
    pub blocks: u64,
    pub pinned_kib: u64,
    pub heap_kib: u64,
}

impl Guest {
    pub fn address(&self, rail: usize) -> Ipv4Addr {
        format!("10.77.{rail}.{}", self.number).parse().expect("an address")
    }

    /// The other guest sees only silence, as it would behind a switch.
    pub async fn cut(&self, rail: usize) {
        self.sh(&format!("ip link set fab{rail} down")).await;
    }

    pub async fn mend(&self, rail: usize) {
        self.sh(&format!("ip link set fab{rail} up")).await;
    }

    /// Bytes that have left by a rail's cable.
    pub async fn sent(&self, rail: usize) -> u64 {
        let text = self.read(&format!("/sys/class/net/fab{rail}/statistics/tx_bytes")).await;
        text.and_then(|text| text.trim().parse().ok()).expect("a counter")
    }

    /// Waits for an address to be in a rail's GID table, and gives its index.
    pub async fn gid_index(&self, rail: usize, address: Ipv4Addr) -> usize {
        crate::wait::until(&format!("{address} to have a GID"), async || {
            let gids = self.gids(rail).await;
            gids.iter().position(|gid| *gid == address.to_ipv6_mapped()).ok_or_else(|| anyhow::anyhow!("{gids:?}"))
        })
        .await
    }

    async fn gids(&self, rail: usize) -> Vec<Ipv6Addr> {
        let mut gids = Vec::new();
        for index in 0..GID_TABLE {
            let text = self.read(&format!("/sys/class/infiniband/rxe{rail}/ports/1/gids/{index}")).await;
            gids.push(text.and_then(|text| text.trim().parse().ok()).unwrap_or(Ipv6Addr::UNSPECIFIED));
        }
        gids
    }

    /// Takes a rail's address away and gives it back at another GID index, which it returns. With `flap` the port
    /// goes down too, and is back before its address.
    pub async fn move_gid(&self, rail: usize, flap: bool) -> usize {
        let address = self.address(rail);
        let before = self.gid_index(rail, address).await;
        let (own, filler) = (format!("{address}/24 dev fab{rail}"), format!("169.254.0.1/32 dev fab{rail}"));
        let flap = if flap { format!("ip link set fab{rail} down; ip link set fab{rail} up") } else { String::new() };
        // A new address takes the first free entry, so the filler pushes it to the second. But the kernel frees an
        // entry in its own time, once no queue pair uses it, and so the address may come back to where it was.
        crate::wait::until(&format!("the GID of {address} to move"), async || {
            let add = match self.gids(rail).await[..before].contains(&Ipv6Addr::UNSPECIFIED) {
                true => format!("ip addr add {own}"),
                false => format!("ip addr add {filler}; ip addr add {own}; ip addr del {filler}"),
            };
            self.sh(&format!("ip addr del {own}\n{flap}\n{add}")).await;
            let after = self.gid_index(rail, address).await;
            anyhow::ensure!(after != before, "it is at {before} again");
            Ok(after)
        })
        .await
    }

    /// The reliable-connected queue pairs of all processes.
    pub async fn qps(&self) -> Vec<Qp> {
        let mut qps: Vec<Qp> =
            serde_json::from_str(&self.sh("rdma -j resource show qp type RC").await).expect("queue pairs");
        qps.sort();
        qps
    }

    pub async fn resources(&self, process: &Process) -> Resources {
        let devices: Vec<serde_json::Value> = serde_json::from_str(&self.sh("rdma -j resource").await).expect("JSON");
        let total = |kind: &str| devices.iter().map(|device| device[kind].as_u64().expect("a count")).sum();
        let proc = async |file| self.read(&format!("/proc/{}/{file}", process.pid)).await.expect("a live process");
        let (status, maps, tcp) = (proc("status").await, proc("maps").await, proc("net/tcp").await);
        let kib = |field: &str| {
            let value = status.lines().find_map(|line| line.strip_prefix(field)?.strip_suffix("kB"));
            value.and_then(|value| value.trim().parse().ok()).expect("a size")
        };
        let inodes = tcp.lines().filter_map(|line| line.split_whitespace().nth(9));
        let sockets: Vec<_> = inodes.map(|inode| format!("socket:[{inode}]")).collect();
        let fds: Vec<String> = self.ask(Request::Links(format!("/proc/{}/fd", process.pid).into())).await;
        let connections = fds.iter().filter(|fd| sockets.contains(fd)).count();
        let blocks = maps.matches("/memfd:laneway-pool").count() as u64;
        Resources {
            qps: total("qp"),
            mrs: total("mr"),
            cqs: total("cq"),
            pds: total("pd"),
            contexts: total("ctx"),
            fds: (fds.len() - connections) as u64,
            connections,
            regions: maps.matches("/memfd:").count() as u64 - blocks,
            blocks,
            pinned_kib: kib("VmPin:"),
            heap_kib: kib("RssAnon:"),
        }
    }
}
