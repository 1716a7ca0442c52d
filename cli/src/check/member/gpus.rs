//! A pod's GPUs, and which of them a job would use with each port.

use std::path::Path;

use laneway_agent::node::Location;
use laneway_units::Near;

#[derive(Clone, Debug, PartialEq)]
pub struct Gpu {
    pub ordinal: u32,
    pub pci_address: String,
}

pub fn all() -> Result<Vec<Gpu>, laneway_cuda::Error> {
    let gpu = |ordinal| Ok(Gpu { ordinal, pci_address: laneway_cuda::pci_address(ordinal)? });
    (0..laneway_cuda::device_count()?).map(gpu).collect()
}

/// For each port, the GPU that is nearest on the PCI tree. Buses are numbered along that tree, so the nearest number
/// decides where sysfs does not.
pub fn nearest(sysfs: &Path, gpus: &[Gpu], ports: &[Option<String>]) -> Vec<Option<Gpu>> {
    let place = |address: Option<&String>| {
        let near = address.and_then(|address| address.parse().ok());
        let location = near.and_then(|near| Location::find(sysfs, near).ok()).unwrap_or_default();
        match near {
            Some(Near::Pci { domain, bus, .. }) => (location, u64::from(domain) << 8 | u64::from(bus)),
            _ => (location, 0),
        }
    };
    let gpus: Vec<_> = gpus.iter().map(|gpu| (gpu, place(Some(&gpu.pci_address)))).collect();
    let nearest_to = |port: &Option<String>| {
        let (port_location, port_bus) = place(port.as_ref());
        let nearest =
            gpus.iter().min_by_key(|(_, (location, bus))| (location.distance(&port_location), bus.abs_diff(port_bus)));
        nearest.map(|(gpu, _)| (*gpu).clone())
    };
    ports.iter().map(nearest_to).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_gets_the_gpu_under_its_switch_and_else_the_one_on_the_nearest_bus() {
        let sysfs = tempfile::tempdir().unwrap();
        let gpus = [(0, "0000:18:00.0"), (1, "0000:2a:00.0")];
        let gpus = gpus.map(|(ordinal, address)| Gpu { ordinal, pci_address: address.into() });
        let ports = [Some("0000:29:00.0".to_owned())];
        assert_eq!(nearest(sysfs.path(), &gpus, &ports), [Some(gpus[1].clone())]);

        let links = sysfs.path().join("bus/pci/devices");
        std::fs::create_dir_all(&links).unwrap();
        for (switch, address) in [("16", "0000:18:00.0"), ("16", "0000:29:00.0"), ("27", "0000:2a:00.0")] {
            let dir = sysfs.path().join(format!("devices/pci0000:15/0000:{switch}:00.0/{address}"));
            std::fs::create_dir_all(&dir).unwrap();
            std::os::unix::fs::symlink(dir, links.join(address)).unwrap();
        }
        assert_eq!(nearest(sysfs.path(), &gpus, &ports), [Some(gpus[0].clone())]);
        assert_eq!(nearest(sysfs.path(), &[], &ports), [None]);
    }
}
