//! `laneway doctor`: what an agent would choose on this node, by the agent's own code, and what is wrong.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use kube::ResourceExt;
use laneway_agent::node::{Inventory, status};
use laneway_crds::{Config, PortStatus, select};
use laneway_units::format_size;
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};
use serde::Serialize;

use crate::output::{self, Format, or_dash};
use crate::validate;

#[derive(clap::Args)]
pub struct Args {
    /// Which Transport of FILE, if it has several
    #[arg(requires = "file")]
    transport: Option<String>,
    /// Choose as this manifest's Transport would [default: by default fabric settings]
    #[arg(short, long = "filename", value_name = "FILE")]
    file: Option<PathBuf>,
    /// Where sysfs is mounted
    #[arg(long, value_name = "DIR", env = "SYSFS_PATH", default_value = "/sys")]
    sysfs: PathBuf,
    /// Print JSON instead of text
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Format>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Port {
    device: String,
    port: u8,
    usable: bool,
    chosen: bool,
    gid_index: Option<u16>,
    reason: String,
    state: String,
    rate: String,
    pci_address: Option<String>,
    numa_node: Option<u32>,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let config = args.file.as_deref().map(|file| config(file, args.transport.as_deref())).transpose()?;
    ensure!(args.sysfs.is_dir(), "{} is not a directory (--sysfs)", args.sysfs.display());
    let inventory = Inventory::read(&args.sysfs);
    let fabric = config.clone().map(|it| it.fabric).unwrap_or_default();
    let ports = status::with_verdicts(&inventory, &inventory.spec, &fabric);
    let [(_, usable, _, verdict), (_, shared, _, mode)] = status::findings(&ports, inventory.exclusive, &args.sysfs);
    let mut warnings = select::unmatched(&Vec::from_iter(&ports), &fabric);
    warnings.extend((!shared).then_some(mode));
    warnings.extend(memlock(config.as_ref()));

    let ports = ports.into_iter().map(|port| {
        let PortStatus { device, port, usable, chosen, gid_index, reason, state, rate, pci_address, numa_node, .. } =
            port;
        Port {
            device,
            port,
            usable,
            chosen: chosen == Some(true),
            gid_index,
            reason,
            state,
            rate,
            pci_address,
            numa_node,
        }
    });
    let ports: Vec<_> = ports.collect();
    if args.output.is_some() {
        output::print(serde_json::to_string_pretty(&serde_json::json!({"ports": ports, "warnings": warnings}))?)?;
    } else {
        if !ports.is_empty() {
            let header = ["PORT", "STATE", "RATE", "PCI", "NUMA", "USABLE", "CHOSEN", "GID", "REASON"];
            output::print(output::table(&header, ports.into_iter().map(row)))?;
        }
        for warning in warnings.iter() {
            output::note(format_args!("warning: {warning}"));
        }
    }
    ensure!(usable, "{verdict}");
    Ok(())
}

fn config(file: &Path, name: Option<&str>) -> anyhow::Result<Config> {
    let mut all = validate::parse(&validate::read(file)?).with_context(|| validate::title(file))?;
    all.retain(|(transport, _)| name.is_none_or(|name| transport.name_any() == name));
    let names = Vec::from_iter(all.iter().map(|(transport, _)| transport.name_any())).join(", ");
    ensure!(all.len() <= 1, "{} has several Transports; name one of {names}", validate::title(file));
    let named = name.map(|name| format!(" named {name:?}")).unwrap_or_default();
    Ok(all.pop().with_context(|| format!("{} has no Transport{named}", validate::title(file)))?.1)
}

/// An agent that ran as this process does could raise its limit to the hard one, and no further.
fn memlock(config: Option<&Config>) -> Option<String> {
    let exempt = capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
    let limit = getrlimit(Resource::Memlock).maximum.filter(|_| !exempt)?;
    let slots = config.and_then(|config| config.roles.iter().filter_map(|role| config.slot_memory(&role.name)).max());
    let need =
        slots.map(|bytes| format!(" (up to {} of slots for one member)", format_size(bytes))).unwrap_or_default();
    Some(format!(
        "this process may lock {}, and an agent locks all its members' slots and buffers{need}: give it CAP_IPC_LOCK, \
         as the chart does, or raise `ulimit -l`",
        format_size(limit)
    ))
}

fn row(it: Port) -> Vec<String> {
    let name = format!("{}/{}", it.device, it.port);
    let yes_or_no = |holds| if holds { "yes" } else { "no" }.to_owned();
    vec![
        name,
        it.state,
        it.rate,
        or_dash(it.pci_address),
        or_dash(it.numa_node),
        yes_or_no(it.usable),
        yes_or_no(it.chosen),
        or_dash(it.gid_index),
        it.reason,
    ]
}
