//! Samples, and the table that they end in.

use std::time::Duration;

use serde::{Deserialize, Serialize};

#[derive(Default)]
pub struct Samples(Vec<Duration>);

impl Samples {
    pub fn push(&mut self, sample: Duration) {
        self.0.insert(self.0.partition_point(|other| *other < sample), sample);
    }

    /// By nearest rank, so it is always a time that was seen. There must be a sample.
    pub fn percentile(&self, percent: usize) -> Duration {
        self.0[(self.0.len() * percent).div_ceil(100) - 1]
    }
}

#[derive(Deserialize, Serialize)]
pub struct Row {
    pub what: String,
    pub result: String,
    pub target: Option<(String, bool)>,
    /// In a comparison, those of each side.
    pub settings: Vec<String>,
    /// How many times its peer's speed Laneway has.
    pub lead: Option<f64>,
}

impl Row {
    pub fn new(what: impl Into<String>, result: String) -> Self {
        Self { what: what.into(), result, target: None, settings: Vec::new(), lead: None }
    }

    pub fn times(what: &str, samples: &Samples) -> Self {
        let [p50, p99] = [50, 99].map(|percent| samples.percentile(percent).as_secs_f64() * 1000.0);
        Self::new(what, format!("p50 {p50:.1} ms, p99 {p99:.1} ms (of {})", samples.0.len()))
    }

    /// Times whose median has a target.
    pub fn times_within(what: &str, samples: &Samples, target: Duration) -> Self {
        Self::times(what, samples).target(format!("p50 {} ms", target.as_millis()), samples.percentile(50) <= target)
    }

    pub fn target(self, target: impl Into<String>, met: bool) -> Self {
        Self { target: Some((target.into(), met)), ..self }
    }
}

pub fn table(rows: &[Row]) -> String {
    let line = |Row { what, result, target, .. }: &Row| match target {
        Some((target, met)) => format!("| {what} | {result} | {target} | {} |\n", if *met { "Yes" } else { "**No**" }),
        None => format!("| {what} | {result} | | |\n"),
    };
    rows.iter()
        .map(line)
        .fold("| Measurement | Result | Target | Met |\n|---|---|---|---|\n".into(), |all, line| all + &line)
}

pub fn settings(rows: &[Row]) -> String {
    let line = |row: &Row| match &row.settings[..] {
        [ours, theirs] => Some(format!("| {} | {ours} | {theirs} |\n", row.what)),
        _ => None,
    };
    let lines: String = rows.iter().filter_map(line).collect();
    if lines.is_empty() { lines } else { format!("\n| Settings | Laneway | Peer |\n|---|---|---|\n{lines}") }
}
