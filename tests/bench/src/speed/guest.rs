//! `Verbs` beside perftest and UCX, all on one Soft-RoCE device of one guest. This measures the emulator.

use std::time::Duration;

use anyhow::Context;
use laneway_tests::guests::GUEST_FAILED;
use laneway_tests::{Outcome, command, repository};

use super::Target::AtLeast;
use super::Unit::{Megabytes, ThousandsASecond};
use super::job::Job;
use super::peers::{perftest, ucx};
use super::{Comparison, ROUNDS};
use crate::report::Row;

const LIMIT: Duration = Duration::from_mins(30);

pub async fn measure() -> anyhow::Result<Vec<Row>> {
    let mut vm = command(repository("tests/lab/rxe-vm"));
    vm.env("RXE_VM_TIMEOUT", LIMIT.as_secs().to_string()).env("RXE_VM_MEM", "3072");
    // An emulated guest can be silent for seconds.
    vm.args(["--", "env", "LANEWAY_LANE_TIMEOUT=5s", &format!("PATH={}", std::env::var("PATH")?)]);
    vm.arg(std::env::current_exe()?).args(["--part", "guest"]);
    let mut outcome = Outcome::within(LIMIT, &mut vm).await;
    if outcome.code == Some(GUEST_FAILED) {
        outcome = Outcome::within(LIMIT, &mut vm).await;
    }
    Ok(serde_json::from_value(outcome.json())?)
}

/// Runs in the guest, and prints the rows as JSON.
#[tokio::main(flavor = "current_thread")]
pub async fn measure_inside() -> anyhow::Result<()> {
    let (job, mut rows) = (Job::serving("Verbs", "lanes: 1, slotsPerLane: 16").await?, Vec::new());
    let is_ipv4 = |index: &u32| {
        let gid = std::fs::read_to_string(format!("/sys/class/infiniband/rxe0/ports/1/gids/{index}"));
        gid.is_ok_and(|gid| gid.starts_with("0000:0000:0000:0000:0000:ffff:"))
    };
    let gid = (0..16).find(is_ipv4).context("rxe0 has no IPv4 address")?;

    for test in ["write", "read"] {
        let (what, against) = (&format!("`Verbs` 1 MiB {test}, in the guest"), &format!("`ib_{test}_bw`"));
        let ours = async || job.bandwidth(&format!("--tests {test} --sizes 1Mi --in-flight 4 --duration 2s")).await;
        let theirs = async || perftest(&format!("ib_{test}_bw -d rxe0 -x {gid} -F -s 1048576 -t 4 -n 100")).await;
        rows.push(
            Comparison { what, against, unit: Megabytes, target: AtLeast(0.95) }.run(ROUNDS, ours, theirs).await?,
        );
    }
    let variables = format!("UCX_TLS=rc_verbs,ud_verbs UCX_NET_DEVICES=rxe0:1 UCX_IB_GID_INDEX={gid}");
    let (what, against) = ("`Verbs` 64 B messages, pipelined, in the guest", "UCX `tag_bw`");
    let ours = async || job.rate("--tests send --sizes 64 --in-flight 1024 --duration 2s").await;
    let theirs = async || ucx(&variables, "-t tag_bw -s 64 -n 10000 -w 500", 1.0).await;
    rows.push(
        Comparison { what, against, unit: ThousandsASecond, target: AtLeast(1.0) }.run(ROUNDS, ours, theirs).await?,
    );
    println!("{}", serde_json::to_string(&rows)?);
    Ok(())
}
