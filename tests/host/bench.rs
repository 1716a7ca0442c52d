//! `laneway bench` as two real processes, with the manifest of examples/.

use std::process::Stdio;

use anyhow::ensure;
use laneway_crds::{Epoch, TransportExt};
use laneway_tests::dev::Dev;
use laneway_tests::{Outcome, repository, wait};
use tokio::process::Command;

use crate::rig;

fn bench(dev: &Dev, pod: &str, flags: &[&str]) -> Command {
    let mut bench = dev.laneway(&["bench", "--transport", "bench"]);
    bench.args(flags).env("LANEWAY_SOCKET", dev.socket(pod)).env_remove("LOCAL_RANK");
    bench
}

#[tokio::test]
async fn one_server_serves_a_sweep_with_relaxed_ordering_and_one_without() {
    let manifest = std::fs::read_to_string(repository("examples/bench.yaml")).unwrap().replace("[Verbs, Tcp]", "[Tcp]");
    let dev = Dev::start(&manifest).await;
    let _server = bench(&dev, "server-0", &["--serve"]).stderr(Stdio::null()).spawn().unwrap();
    let sweep = || bench(&dev, "client-0", &["--peer", "server", "--sizes", "3,65Ki", "--duration", "20ms"]);

    let rows = Outcome::of(sweep().args(["-o", "json"])).await.json();
    let rows = rows.as_array().unwrap();
    let measured: Vec<_> =
        rows.iter().map(|row| format!("{} {}", row["test"].as_str().unwrap(), row["bytes"])).collect();
    let expected = ["call", "send", "read", "write"].map(|test| [3, 66560].map(|size| format!("{test} {size}")));
    assert_eq!(measured, expected.as_flattened());
    for row in rows {
        let number = |field: &str| row[field].as_f64().unwrap();
        assert!(number("iterations") >= number("inFlight") && number("seconds") >= 0.02, "{row}");
        let bytes = number("bytesPerSecond") * number("seconds");
        assert!((bytes - number("bytes") * number("iterations")).abs() < 1.0, "{row}");
        let p50 = row["roundTripMicroseconds"]["p50"].as_f64();
        assert_eq!(p50.is_some_and(|time| time > 0.0), row["test"] == "call", "{row}");
    }

    dev.edit(&manifest.replace("    relaxedOrdering: Required", "    relaxedOrdering: Disabled"));
    wait::until("a new epoch", async || {
        let transport = rig::api::<laneway_crds::Transport>(&dev).get("bench").await?;
        ensure!(transport.active_config().is_some_and(|(epoch, _)| epoch > Epoch::FIRST), "it is still the first");
        Ok(())
    })
    .await;
    let table = Outcome::of(sweep().args(["--buffers", "3"])).await.success();
    let first_words: Vec<_> = table.lines().filter_map(|line| line.split_whitespace().next()).collect();
    assert_eq!(
        first_words,
        ["TEST", "call", "call", "send", "send", "read", "read", "write", "write", "The"],
        "{table}"
    );

    let rows = Outcome::of(sweep().args(["--tests", "call,write_many,read_many", "--in-flight", "2", "-o", "json"]))
        .await
        .json();
    let shape = |row: &serde_json::Value| format!("{} {}", row["test"].as_str().unwrap(), row["inFlight"]);
    assert_eq!(
        Vec::from_iter(rows.as_array().unwrap().iter().map(shape)),
        ["call 2", "call 2", "write_many 2", "write_many 2", "read_many 2", "read_many 2"]
    );

    for flags in [&[][..], &["--serve", "--peer", "server"], &["--peer", "server", "--sizes", "0"]] {
        assert_eq!(Outcome::of(&mut bench(&dev, "client-0", flags)).await.code, Some(2), "{flags:?}");
    }
}
