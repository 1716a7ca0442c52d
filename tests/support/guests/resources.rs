//! What a guest's kernel says of queue pairs, and of a process's resources.

use serde::Deserialize;

use super::guest::{Guest, Process};
use super::helper::Request;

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

impl Qp {
    /// The reliable-connected queue pairs of all processes.
    pub async fn all_of(guest: &Guest) -> Vec<Self> {
        let mut qps: Vec<Self> =
            serde_json::from_str(&guest.sh("rdma -j resource show qp type RC").await).expect("queue pairs");
        qps.sort();
        qps
    }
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
}

impl Resources {
    pub async fn of(guest: &Guest, process: &Process) -> Self {
        let devices: Vec<serde_json::Value> = serde_json::from_str(&guest.sh("rdma -j resource").await).expect("JSON");
        let total = |kind: &str| devices.iter().map(|device| device[kind].as_u64().expect("a count")).sum();
        let proc = async |file| guest.read(&format!("/proc/{}/{file}", process.pid)).await.expect("a live process");
        let (status, maps, tcp) = (proc("status").await, proc("maps").await, proc("net/tcp").await);
        let kib = |field: &str| {
            let value = status.lines().find_map(|line| line.strip_prefix(field)?.strip_suffix("kB"));
            value.and_then(|value| value.trim().parse().ok()).expect("a size")
        };
        let inodes = tcp.lines().filter_map(|line| line.split_whitespace().nth(9));
        let sockets: Vec<_> = inodes.map(|inode| format!("socket:[{inode}]")).collect();
        let fds: Vec<String> = guest.ask(Request::Links(format!("/proc/{}/fd", process.pid).into())).await;
        let connections = fds.iter().filter(|fd| sockets.contains(fd)).count();
        let blocks = maps.matches("/memfd:laneway-pool").count() as u64;
        Self {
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
        }
    }
}
