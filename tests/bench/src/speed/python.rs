//! The Python package beside the Rust library, as the client of one server, and beside UCX.

use std::path::Path;

use laneway_tests::{Outcome, command, repository};

use super::job::Job;
use super::peers::{UCX_TUNED_TCP, ucx_bulk};
use super::{Comparison, Run, Target, Unit};
use crate::report::Row;

/// The differences are small beside the noise, so there are many short rounds.
const ROUNDS: usize = 21;
const SECONDS: &str = "0.5";
const DURATION: &str = "500ms";

pub async fn measure(python: &Path) -> anyhow::Result<Vec<Row>> {
    let job = Job::serving("Tcp", "").await?;
    let rate = async |test: &str, bytes: u32| -> Run {
        let mut client = command(python);
        client.arg(repository("tests/bench/python/client.py")).args([test, &bytes.to_string(), SECONDS]);
        client
            .env("LANEWAY_SOCKET", job.dev.socket("client-0"))
            .env("OPENBLAS_NUM_THREADS", "1")
            .env_remove("LOCAL_RANK");
        let rate = Outcome::of(&mut client).await.success().trim().parse()?;
        Ok((rate, format!("tests/bench/python/client.py {test} {bytes} {SECONDS}")))
    };

    let call = Comparison {
        what: "Python: a blocking 64 B call",
        against: "Rust",
        unit: Unit::Microseconds,
        target: Target::Plus(5.0),
    };
    let ours = async || rate("call", 64).await.map(|(rate, settings)| (1.0 / rate, settings));
    let mut rows = vec![call.run(ROUNDS, ours, async || job.call_time(DURATION).await).await?];
    let bandwidth =
        async |test, bytes| rate(test, bytes).await.map(|(rate, settings)| (rate * f64::from(bytes), settings));
    let (what, against) = ("Python: 1 MiB writes on `Tcp`, nothing pinned", "UCX `ucp_put_bw` tuned");
    let writes = Comparison { what, against, unit: Unit::Gigabytes, target: Target::AtLeast(1.1) };
    let theirs = async || ucx_bulk(UCX_TUNED_TCP, "ucp_put_bw").await;
    rows.push(writes.run(ROUNDS, async || bandwidth("write", 1 << 20).await, theirs).await?);
    for (what, test, bytes) in [
        ("Python: a 64 MiB read", "read", 64 << 20),
        ("Python: `write_many` of 4,096 pages of 32 KiB", "write_many", 32 << 10),
    ] {
        let ours = async || bandwidth(test, bytes).await;
        let theirs = async || {
            job.bandwidth(&format!("--tests {test} --sizes {bytes} --in-flight 1 --duration {DURATION}")).await
        };
        let comparison = Comparison { what, against: "Rust", unit: Unit::Gigabytes, target: Target::AtLeast(0.95) };
        rows.push(comparison.run(ROUNDS, ours, theirs).await?);
    }
    Ok(rows)
}
