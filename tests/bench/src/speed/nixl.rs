//! The NIXL backend beside NIXL's own for UCX, and beside Mooncake's Transfer Engine.
//!
//! Each run is a new pair of processes, since UCX's progress thread keeps a core busy even when it is idle.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use laneway_tests::{Outcome, binary, command, repository};
use serde::Deserialize;

use super::{Comparison, ROUNDS, Side, Target, Unit, best};
use crate::report::Row;

const PAIR: &str = "tests/lab/nixl_pair.py --rounds 5 --backend";

/// Command lines, in which a word with `=` is a variable. Each peer counts with whichever of its own is fastest.
fn peers() -> [(&'static str, Vec<String>); 3] {
    let ucx = |size, more| {
        format!("UCX_TLS=tcp UCX_TCP_TX_SEG_SIZE={size} UCX_TCP_RX_SEG_SIZE={size} {more}{PAIR} UCX --spin")
    };
    let mooncake = |more| {
        let limits = "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER=8192 MC_TCP_MAX_PENDING_ADMISSIONS_PER_PEER=8192";
        format!("MC_FORCE_TCP=1 {limits} {more} tests/bench/python/mooncake_pair.py")
    };
    [
        ("NIXL's UCX backend at its defaults", vec![format!("UCX_TLS=tcp {PAIR} UCX")]),
        ("NIXL's UCX backend tuned", vec![ucx("32K", ""), ucx("256K", ""), ucx("256K", "UCX_TCP_NODELAY=n ")]),
        ("Mooncake tuned", vec![mooncake("MC_TCP_PROTO=1"), mooncake("MC_TCP_LANES_PER_PEER=16")]),
    ]
}

/// By `READ` and `WRITE`.
#[derive(Deserialize)]
struct Rates {
    #[serde(rename = "bytes a second")]
    rates: BTreeMap<String, f64>,
}

async fn run(python: &Path, line: &str) -> anyhow::Result<Rates> {
    let (variables, words): (Vec<_>, Vec<_>) = line.split(' ').partition(|word| word.contains('='));
    let mut script = command(python);
    script.envs(variables.iter().filter_map(|variable| variable.split_once('=')));
    script.arg(repository(words[0])).args(&words[1..]);
    if line.ends_with("LANEWAY") {
        script.arg("--laneway").arg(binary("laneway"));
    }
    let outcome = Outcome::within(Duration::from_mins(10), &mut script).await;
    let printed = outcome.stdout.lines().find(|line| line.starts_with('{'));
    Ok(serde_json::from_str(printed.with_context(|| format!("{line} failed: {}", outcome.stderr))?)?)
}

pub async fn measure(python: &Path) -> anyhow::Result<Vec<Row>> {
    let ours = format!("{PAIR} LANEWAY");
    let peers = peers();
    let mut runs = BTreeMap::<&str, Vec<Rates>>::new();
    for _ in 0..ROUNDS {
        for line in std::iter::once(&ours).chain(peers.iter().flat_map(|(_, lines)| lines)) {
            runs.entry(line).or_default().push(run(python, line).await?);
        }
    }
    let mut rows = Vec::new();
    for operation in ["READ", "WRITE"] {
        let side = |line: &String| Side {
            samples: runs[&**line].iter().map(|run| run.rates[operation]).collect(),
            settings: line.clone(),
        };
        for (against, lines) in &peers {
            let what = &format!("NIXL {operation} of 4,096 scattered blocks of 16 KiB on `Tcp`");
            let comparison = Comparison { what, against, unit: Unit::Gigabytes, target: Target::AtLeast(3.0) };
            rows.push(comparison.of(&side(&ours), best(&Vec::from_iter(lines.iter().map(side)))));
        }
    }
    Ok(rows)
}
