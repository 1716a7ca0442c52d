//! The Python package beside the Rust library, as the client of one server.

use std::path::Path;

use laneway_tests::{Outcome, command, repository};

use super::job::Job;
use super::{Comparison, Run, Target, Unit};
use crate::report::Row;

/// The differences are small beside the noise, so there are many short rounds.
const ROUNDS: usize = 21;
const SECONDS: &str = "0.5";
const DURATION: &str = "500ms";

pub async fn measure(python: &Path) -> anyhow::Result<Vec<Row>> {
    let job = Job::serving("Tcp", "lanes: 1").await?;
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
    for (what, test, bytes) in [
        ("Python: a 64 MiB read", "read", 64 << 20),
        ("Python: `write_many` of 4,096 pages of 32 KiB", "write_many", 32 << 10),
    ] {
        let ours = async || rate(test, bytes).await.map(|(rate, settings)| (rate * f64::from(bytes), settings));
        let theirs = async || {
            job.bandwidth(&format!("--tests {test} --sizes {bytes} --in-flight 1 --duration {DURATION}")).await
        };
        let comparison = Comparison { what, against: "Rust", unit: Unit::Gigabytes, target: Target::AtLeast(0.95) };
        rows.push(comparison.run(ROUNDS, ours, theirs).await?);
    }
    Ok(rows)
}
