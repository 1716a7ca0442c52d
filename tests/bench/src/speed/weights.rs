//! `laneway.torch` beside gloo, on a real model.

use std::path::Path;
use std::time::Duration;

use laneway_tests::{Outcome, binary, command, repository};
use serde::Deserialize;

use super::{Comparison, Side, Target, Unit};
use crate::report::Row;

const SCRIPT: &str = "tests/bench/python/weights.py";

/// Each round's seconds, and how many copies of the model the source sent in each.
#[derive(Deserialize)]
struct Rounds {
    laneway: Vec<f64>,
    gloo: Vec<f64>,
    copies: Vec<f64>,
}

async fn run(python: &Path, provider: &str, subscribers: u32, memory: &str) -> anyhow::Result<Rounds> {
    let mut script = command(python);
    script.arg(repository(SCRIPT)).arg(binary("laneway")).args([provider, &subscribers.to_string(), memory]);
    Ok(serde_json::from_value(Outcome::within(Duration::from_mins(20), &mut script).await.json())?)
}

pub async fn measure(python: &Path) -> anyhow::Result<Vec<Row>> {
    let mut rows = Vec::new();
    let pool = ["pool", "from Laneway's memory", "one flat gloo broadcast", "with no snapshot"];
    let ordinary = ["ordinary", "from ordinary memory", "a gloo broadcast of each tensor", "with a snapshot"];
    for (provider, [memory, from, against, how], most) in
        [("Tcp", pool, 1.0), ("Tcp", ordinary, 1.0), ("Local", ordinary, 0.4)]
    {
        let Rounds { laneway, gloo, .. } = run(python, provider, 3, memory).await?;
        let what = &format!("SmolLM2-135M to 3 subscribers on `{provider}`, {from}");
        let ours = Side { samples: laneway, settings: format!("{provider}; {SCRIPT}, {how}") };
        let theirs = Side { samples: gloo, settings: "gloo over loopback, in the same processes".into() };
        rows.push(
            Comparison { what, against, unit: Unit::Milliseconds, target: Target::AtMost(most) }.of(&ours, &theirs),
        );
    }
    let most = run(python, "Tcp", 8, "ordinary").await?.copies.into_iter().fold(0.0, f64::max);
    let row = Row::new("Copies of that model that the source sends to 8 subscribers", format!("{most:.2} at most"));
    rows.push(row.target("At most 1.5", most <= 1.5));
    Ok(rows)
}
