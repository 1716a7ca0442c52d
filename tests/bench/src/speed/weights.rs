//! `laneway.torch` beside gloo, on a real model.

use std::path::Path;
use std::time::Duration;

use laneway_tests::{Outcome, binary, command, repository};
use serde::Deserialize;

use super::{Comparison, Target, Unit};
use crate::report::Row;

const SCRIPT: &str = "tests/bench/python/weights.py";

/// Each round's seconds, and how many copies of the model the source sent in each.
#[derive(Deserialize)]
struct Rounds {
    laneway: Vec<f64>,
    gloo: Vec<f64>,
    copies: Vec<f64>,
}

async fn run(python: &Path, provider: &str, subscribers: u32) -> anyhow::Result<Rounds> {
    let mut script = command(python);
    script.arg(repository(SCRIPT)).arg(binary("laneway")).args([provider, &subscribers.to_string()]);
    Ok(serde_json::from_value(Outcome::within(Duration::from_mins(20), &mut script).await.json())?)
}

pub async fn measure(python: &Path) -> anyhow::Result<Vec<Row>> {
    let mut rows = Vec::new();
    for (provider, most) in [("Tcp", 1.0), ("Local", 0.4)] {
        let Rounds { laneway, gloo, .. } = run(python, provider, 3).await?;
        let what = format!("SmolLM2-135M to 3 subscribers on `{provider}`");
        let against = "a gloo broadcast of each tensor";
        let comparison = Comparison { what: &what, against, unit: Unit::Milliseconds, target: Target::AtMost(most) };
        let rounds = laneway.len();
        let [mut ours, mut theirs] = [laneway, gloo].map(Vec::into_iter);
        let ours =
            async || Ok((ours.next().unwrap_or(f64::NAN), format!("{provider}; {SCRIPT}, with a snapshot and relay")));
        let theirs =
            async || Ok((theirs.next().unwrap_or(f64::NAN), "gloo over loopback, in the same processes".into()));
        rows.push(comparison.run(rounds, ours, theirs).await?);
    }
    let most = run(python, "Tcp", 8).await?.copies.into_iter().fold(0.0, f64::max);
    let row = Row::new("Copies of that model that the source sends to 8 subscribers", format!("{most:.2} at most"));
    rows.push(row.target("At most 1.5", most <= 1.5));
    Ok(rows)
}
