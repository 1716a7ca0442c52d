//! One reading of the node's RDMA ports, with the administrator's settings for them.

use std::collections::BTreeMap;
use std::path::Path;

use laneway_crds::{FabricNodeSpec, PortStatus};

use super::discover;
use super::topology::Location;

/// What it takes to choose among this node's ports.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Inventory {
    pub ports: Vec<PortStatus>,
    /// Where the ports' devices are, by PCI address.
    pub locations: BTreeMap<String, Location>,
    pub spec: FabricNodeSpec,
    /// Whether the kernel is in exclusive RDMA namespace mode.
    pub exclusive: bool,
}

impl Inventory {
    /// Without the spec, which is not in sysfs. It blocks.
    pub fn read(sysfs: &Path) -> Self {
        let ports = discover::ports(sysfs);
        let exclusive = discover::is_exclusive(sysfs);
        Self { locations: Location::of_ports(sysfs, &ports), ports, spec: FabricNodeSpec::default(), exclusive }
    }
}
