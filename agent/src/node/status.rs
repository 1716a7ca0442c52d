//! Works out a `FabricNode`'s status. The same facts give the same status, so an equal one need not be written.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use k8s_openapi::jiff::Timestamp;
use laneway_crds::{Fabric, FabricNode, FabricNodeStatus, PortStatus, select};

use super::Settings;

const RDMA_READY: &str = "RdmaReady";
const PORTS_USABLE: &str = "PortsUsable";
const NO_USABLE_PORT: &str = "NoUsablePort";
const WAITING_FOR_DEVICE: &str = "WaitingForDevice";

pub(super) fn wanted(
    node: &FabricNode,
    mut ports: Vec<PortStatus>,
    settings: &Settings,
    now: Timestamp,
) -> FabricNodeStatus {
    for verdict in select::ports(&ports, &node.spec, &Fabric::default()) {
        if let Some(port) = ports.iter_mut().find(|port| port.device == verdict.device && port.port == verdict.port) {
            port.usable = verdict.choice.is_some();
            port.gid_index = verdict.choice.map(|choice| choice.gid_index);
            port.reason = verdict.reason;
        }
    }

    let usable = ports.iter().filter(|port| port.usable).count();
    let (status, reason, message) = match ports.first() {
        None => {
            let dir = settings.sysfs.join("class/infiniband");
            let message = format!(
                "waiting for an InfiniBand or RoCE device in {}: load its driver; until then only Tcp lanes can be made",
                dir.display()
            );
            ("False", WAITING_FOR_DEVICE, message)
        }
        Some(PortStatus { device, port, reason, .. }) if usable == 0 => {
            ("False", NO_USABLE_PORT, format!("no port in status.ports is usable; {device}/{port}: {reason}"))
        }
        Some(_) => ("True", PORTS_USABLE, format!("usable ports: {usable} of {}", ports.len())),
    };
    let mut conditions = node.status.iter().flat_map(|old| &old.conditions);
    let unchanged = conditions.find(|old| old.type_ == RDMA_READY && old.status == status);
    let condition = Condition {
        type_: RDMA_READY.into(),
        status: status.into(),
        reason: reason.into(),
        message,
        observed_generation: node.metadata.generation,
        last_transition_time: unchanged.map_or(Time(now), |old| old.last_transition_time.clone()),
    };

    FabricNodeStatus {
        ports,
        tcp_address: settings.tcp_address.clone(),
        agent_version: env!("CARGO_PKG_VERSION").into(),
        conditions: vec![condition],
    }
}
