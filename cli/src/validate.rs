//! `laneway validate`: checks manifests with no cluster, and shows what each transport comes to.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use kube::ResourceExt;
use laneway_crds::{Config, Transport, manifest, metadata, resolve};
use laneway_units::format_size;
use serde::Serialize;

use crate::output::{self, Format};

const MAX_BYTES: u64 = manifest::MAX_BYTES as u64;
/// The most `LaneSet` objects that have been measured (docs/performance.md).
const MEASURED_LANE_SETS: u64 = 5_120;
/// Slots are pinned, and charged to the pod.
const MUCH_SLOT_MEMORY: u64 = 4 << 30;

#[derive(clap::Args)]
pub struct Args {
    /// A file of manifests, or - for standard input; may be given more than once
    #[arg(short, long = "filename", value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    /// Print JSON instead of text
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Format>,
}

/// A count or size is `None` where it depends on a role that leaves out `replicas`.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Summary {
    name: String,
    namespace: Option<String>,
    config_digest: String,
    fabric_digest: String,
    lane_sets: Option<u64>,
    /// Bytes of slots, by role.
    memory_per_member: BTreeMap<String, Option<u64>>,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let mut summaries = Vec::new();
    for file in &args.files {
        let transports = parse(&read(file)?).with_context(|| title(file))?;
        for (transport, config) in &transports {
            let name = transport.name_any();
            for role in &config.roles {
                warn_of_slot_memory(&name, config, &role.name);
            }
            let count = config.eager_lane_sets();
            if count > MEASURED_LANE_SETS && config.lane_records.is_all() {
                output::note(format_args!(
                    "warning: transport {name} has {count} lane sets, and no more than {MEASURED_LANE_SETS} have been \
                     measured with an object each: consider laneRecords Unhealthy, pairing SameLocalRank or connect \
                     OnDemand"
                ));
            }
        }
        summaries.extend(transports.iter().map(|(transport, config)| Summary::new(transport, config)));
    }
    if args.output.is_some() {
        return output::print(serde_json::to_string_pretty(&summaries)?);
    }
    if summaries.is_empty() {
        output::note("No Transport found; other kinds are not checked.");
    }
    summaries.iter().try_for_each(|summary| output::print(summary.text()))
}

fn warn_of_slot_memory(transport: &str, config: &Config, role: &str) {
    // Without replicas, a member still has one peer of each role.
    let peers = config.roles.iter().filter(|peer| config.connection(role, &peer.name).is_some());
    let least = peers.map(|peer| config.slot_memory_per_peer(role, &peer.name)).sum();
    let bytes = config.slot_memory(role).unwrap_or(least);
    if bytes > MUCH_SLOT_MEMORY {
        output::note(format_args!(
            "warning: in transport {transport}, each member of role {role} can pin {} of slots, which count against its \
             pod's memory and the namespace's pinnedMemory: use fewer or smaller slots, since a larger body needs none",
            format_size(bytes)
        ));
    }
}

/// The bytes of a file, or of standard input for `-`.
pub fn read(file: &Path) -> anyhow::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read = if file == Path::new("-") {
        std::io::stdin().take(MAX_BYTES + 1).read_to_end(&mut bytes)
    } else {
        std::fs::File::open(file).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
    };
    let length = read.with_context(|| format!("cannot read {}", title(file)))?;
    ensure!(length as u64 <= MAX_BYTES, "{} is over {}: is it a manifest?", title(file), format_size(MAX_BYTES));
    Ok(bytes)
}

/// What messages call a file.
pub fn title(file: &Path) -> String {
    if file == Path::new("-") { "standard input".into() } else { file.display().to_string() }
}

/// The transports of a manifest, if all are valid.
pub fn parse(bytes: &[u8]) -> anyhow::Result<Vec<(Transport, Config)>> {
    let mut seen = BTreeSet::new();
    let check = |transport: Transport| {
        let name = transport.name_any();
        ensure!(seen.insert((transport.namespace(), name.clone())), "Transport {name:?} is declared twice");
        let config = metadata::check(&transport.metadata)
            .map_err(anyhow::Error::msg)
            .and_then(|()| Ok(resolve(&transport.spec)?))
            .with_context(|| format!("Transport {name:?}"))?;
        Ok((transport, config))
    };
    manifest::transports(bytes)?.into_iter().map(check).collect()
}

impl Summary {
    fn new(transport: &Transport, config: &Config) -> Self {
        let memory = config.roles.iter().map(|role| (role.name.clone(), config.slot_memory(&role.name)));
        Self {
            name: transport.name_any(),
            namespace: transport.namespace(),
            config_digest: config.config_digest(),
            fabric_digest: config.fabric_digest(),
            lane_sets: config.expected_lane_sets(),
            memory_per_member: memory.collect(),
        }
    }

    fn text(&self) -> String {
        let known = |value: Option<String>| value.unwrap_or_else(|| "unknown without replicas".into());
        let memory =
            self.memory_per_member.iter().map(|(role, bytes)| format!("{role}: {}", known(bytes.map(format_size))));
        [
            format!("transport {} is valid", self.name),
            format!("  configDigest       {}", self.config_digest),
            format!("  fabricDigest       {}", self.fabric_digest),
            format!("  lane sets          {}", known(self.lane_sets.map(|count| count.to_string()))),
            format!("  memory per member  {}", memory.collect::<Vec<_>>().join(", ")),
        ]
        .join("\n")
    }
}
