//! Telling a heap that has levelled off from one that leaks.
//!
//! Resident memory cannot tell them apart, because the allocator keeps what a process needed at its busiest. So the
//! process runs with a [`Counter`], which counts the bytes that are allocated and not yet freed. A run is divided into
//! stages with equally many faults, and a [`History`] holds each process's live heap at the end of each stage.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use tempfile::TempDir;

use crate::{Outcome, command, repository};

const COUNTER_FD: u32 = 999;
const READINGS: usize = 20;
const READING_INTERVAL: Duration = Duration::from_millis(10);

/// The stages into which a run's faults are divided.
pub const STAGES: usize = 4;
/// The further stages that a heap is given to level off, as it may still be filling a queue or a pool to its bound.
const FURTHER_STAGES: usize = 16;
/// A heap is compared with what it was this many stages earlier, so that a leak has had half a run to add up.
const LAG: usize = STAGES / 2;
/// Two measurements of a level heap differ by about one part in this many, as pooled connections come and go.
const RESOLUTION: i64 = 100;

/// live-heap.c, compiled.
pub struct Counter(TempDir);

impl Counter {
    pub async fn build() -> Self {
        let counter = Self(TempDir::with_prefix("laneway-heap-").expect("a temporary directory"));
        let mut cc = command("cc");
        cc.args(["-O2", "-Wall", "-Werror", "-shared", "-fPIC", "-fno-builtin"]);
        cc.arg(format!("-DCOUNTER_FD={COUNTER_FD}")).arg(repository("tests/support/live-heap.c"));
        Outcome::of(cc.arg("-o").arg(counter.library())).await.success();
        counter
    }

    /// The value for LD_PRELOAD.
    pub fn library(&self) -> PathBuf {
        self.0.path().join("live-heap.so")
    }
}

/// The file whose first eight bytes are the live heap of a process that runs with a [`Counter`].
pub fn counter_file(pid: u32) -> String {
    format!("/proc/{pid}/fd/{COUNTER_FD}")
}

/// The least of several readings, which leaves out what calls in flight hold for a moment.
pub async fn floor(mut read: impl AsyncFnMut() -> i64) -> i64 {
    let mut least = i64::MAX;
    for _ in 0..READINGS {
        least = least.min(read().await);
        tokio::time::sleep(READING_INTERVAL).await;
    }
    least
}

/// The live heap of each process, in bytes, at the end of each stage.
#[derive(Default)]
pub struct History(BTreeMap<String, Vec<i64>>);

impl History {
    pub fn record(&mut self, process: &str, bytes: i64) {
        assert!(bytes > 0, "the counter of {process} shows {bytes} bytes");
        self.0.entry(process.into()).or_default().push(bytes);
    }

    /// Whether the run may end: it has had all its stages, and each heap has since been seen not to grow.
    ///
    /// # Panics
    /// If a heap has grown through all the further stages too.
    pub fn has_levelled_off(&self) -> bool {
        let mut growing = self.0.iter().filter(|(_, sizes)| !is_level(sizes));
        let Some((process, sizes)) = growing.next() else { return !self.0.is_empty() };
        assert!(sizes.len() < STAGES + FURTHER_STAGES, "the heap of {process} does not stop growing\n{self}");
        false
    }
}

/// Two comparisons in a row must agree, so that one high reading cannot hide a leak. A steady leak never passes
/// them, while a table that reaches a new peak later is none.
fn is_level(sizes: &[i64]) -> bool {
    let has_not_grown = |stage: usize| sizes[stage] - sizes[stage - LAG] <= sizes[stage] / RESOLUTION;
    (STAGES - 1..sizes.len()).any(|stage| has_not_grown(stage - 1) && has_not_grown(stage))
}

impl fmt::Display for History {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "live heap after each stage, in bytes")?;
        for (process, sizes) in &self.0 {
            write!(f, "{process:24}")?;
            for size in sizes {
                write!(f, "{size:10}")?;
            }
            writeln!(f)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The number of stages after which a run ends, if the heap has this size after each.
    fn stages(size: impl Fn(i64) -> i64) -> i64 {
        let mut history = History::default();
        let mut stage = 0;
        while !history.has_levelled_off() {
            stage += 1;
            history.record("steady", 100);
            history.record("agent", size(stage));
        }
        stage
    }

    #[test]
    fn a_run_goes_on_until_every_heap_is_level() {
        assert_eq!(stages(|_| 100), 4);
        assert_eq!(stages(|stage| 100 * stage.min(5)), 8);
    }

    #[test]
    #[should_panic(expected = "the heap of agent does not stop growing")]
    fn a_leak_fails_the_run_even_if_the_heap_dips_now_and_then() {
        stages(|stage| 1000 + 10 * stage + 100 * (stage % 2));
    }

    #[test]
    #[should_panic(expected = "the heap of agent does not stop growing")]
    fn one_high_reading_does_not_hide_a_leak() {
        stages(|stage| 1000 + 10 * stage + 100 * i64::from(stage == 2));
    }
}
