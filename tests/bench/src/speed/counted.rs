//! What a small call and a scattered page on `Verbs` cost the processor, as callgrind counts it. The shipped library,
//! worker, engine and provider run over the model device, in its mode that completes at once. What the device does is
//! left out.

mod callgrind;
mod ends;
mod work;

use std::path::Path;
use std::time::Duration;

use anyhow::ensure;
use laneway_model::client::{DIR_VARIABLE, INSTANT};
use laneway_tests::{Outcome, binary, command, repository};
use tempfile::TempDir;
use tokio::process::Command;

use self::callgrind::Counts;
use self::work::{IN_FLIGHT, PAGES};
use crate::report::Row;

const CALLS: u32 = 10_000;
const AGENTS: &str = "*counted_pass*";
const LIBRARIES: &str = "*counted_library*";
const BOTH: &str = "*counted_*";
/// Each agent pushes one descriptor, and a fence orders that before its look at the member's flag.
const FENCES: f64 = 2.0;
/// A transfer allocates a few times for each 16 MiB, whatever its pages.
const ALLOCATIONS_FOR_A_PAGE: f64 = 0.01;

pub async fn measure(python: &Path) -> anyhow::Result<Vec<Row>> {
    let dir = &tempfile::tempdir()?;
    let mut cc = command("cc");
    cc.args(["-shared", "-fPIC", "-o"]).arg(dir.path().join("clock.so")).arg(repository("tests/bench/clock.c"));
    Outcome::of(&mut cc).await.success();

    let mut rows = Vec::new();
    for (whose, functions) in [("agents", AGENTS), ("libraries", LIBRARIES)] {
        let counts = count(dir, "call", CALLS, CALLS, functions).await?;
        let Counts { instructions, atomics, system_calls, allocations, work_requests } = counts;
        // A library posts none, yet the agents' may show in its profile.
        let work_requests = if functions == AGENTS { work_requests } else { 0.0 };
        let posted = if functions == AGENTS { format!(", {work_requests:.2} work requests") } else { String::new() };
        let result = format!(
            "{instructions:.0} instructions, {atomics:.0} of them atomic; {allocations:.2} allocations, \
             {system_calls:.2} system calls{posted}"
        );
        let takes_no_lock = functions != AGENTS || atomics < FENCES + 0.01;
        // The two runs' set-up differs by a few, which is no cost of any call.
        let met = instructions <= 3000.0 && allocations.max(system_calls) < 0.005 && work_requests < 2.01;
        let row = Row::new(format!("A 64 B call on `Verbs`, counted in both {whose}"), result);
        rows.push(row.target("3,000 instructions; no allocation or system call", met && takes_no_lock));
    }
    let agents = count(dir, "packed", CALLS, CALLS, AGENTS).await?;
    let libraries = count(dir, "packed", CALLS, CALLS, LIBRARIES).await?;
    let result = format!(
        "{:.0} instructions in both agents and {:.0} in both libraries; {:.2} allocations, {:.2} work requests",
        agents.instructions, libraries.instructions, libraries.allocations, agents.work_requests
    );
    rows.push(Row::new(format!("One of {IN_FLIGHT} such calls in flight, which are packed"), result));
    for work in ["read", "write"] {
        let page = |how: &str, parts: &[Counts]| {
            let sum = |count: fn(&Counts) -> f64| parts.iter().map(count).sum::<f64>();
            let (instructions, allocations) = (sum(|it| it.instructions), sum(|it| it.allocations));
            let result = format!("{instructions:.0} instructions, {allocations:.3} allocations");
            let row = Row::new(format!("A scattered page of a {work} on `Verbs`, counted in {how}"), result);
            row.target("600 instructions; no allocation", instructions <= 600.0 && allocations < ALLOCATIONS_FOR_A_PAGE)
        };
        rows.push(page("the library and the agents", &[count(dir, work, 2, 2 * PAGES, BOTH).await?]));
        // The agents' allocations cannot be told from the Rust library's, so those count here too.
        let parts = [count_nixl(dir, python, work).await?, count(dir, work, 2, 2 * PAGES, AGENTS).await?];
        rows.push(page("the NIXL backend and the agents", &parts));
    }
    Ok(rows)
}

/// The steady state is what a run of twice the length adds, which is so many `items`.
async fn steady_state(
    dir: &TempDir,
    items: u32,
    object: &str,
    run: impl Fn(u32, Vec<String>) -> Command,
) -> anyhow::Result<Counts> {
    let path = dir.path().join("profile");
    let mut profiles = Vec::new();
    for length in [1, 2] {
        Outcome::within(Duration::from_mins(10), &mut run(length, callgrind::command(&path))).await.success();
        profiles.push(std::fs::read_to_string(&path)?);
    }
    let counts = callgrind::for_each_item([&profiles[0], &profiles[1]], items, object);
    ensure!(counts.instructions > 0.0, "callgrind counted nothing in {object}");
    Ok(counts)
}

async fn count(dir: &TempDir, work: &str, times: u32, items: u32, functions: &str) -> anyhow::Result<Counts> {
    let this = std::env::current_exe()?;
    let preload = format!("{} {}", dir.path().join("clock.so").display(), binary("libibverbs_model.so").display());
    steady_state(dir, items, env!("CARGO_BIN_NAME"), |length, callgrind| {
        let mut run = command("env");
        run.args(callgrind).arg(format!("--toggle-collect={functions}")).arg(&this).args(["--part", "counted"]);
        run.env("LD_PRELOAD", &preload).env(DIR_VARIABLE, INSTANT);
        run.env("WORK", work).env("TIMES", (length * times).to_string());
        run
    })
    .await
}

/// All the plugin's threads, as NIXL posts one prepared request again and again between two of the model's GPUs.
async fn count_nixl(dir: &TempDir, python: &Path, work: &str) -> anyhow::Result<Counts> {
    const POSTS: u32 = 4;
    steady_state(dir, POSTS * PAGES, "libplugin_LANEWAY.so", |length, callgrind| {
        let mut run = command(binary("laneway-model"));
        run.arg("--").arg(python).arg(repository("tests/bench/python/nixl_pages.py")).arg(binary("laneway"));
        run.arg(work.to_uppercase()).arg((length * POSTS).to_string()).args(callgrind);
        run
    })
    .await
}

/// Runs under callgrind.
pub fn work_inside() -> anyhow::Result<()> {
    work::run(&std::env::var("WORK")?, std::env::var("TIMES")?.parse()?)
}
