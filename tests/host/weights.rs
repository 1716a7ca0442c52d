//! The example `laneway-weights` as real processes, with its own manifest. The first release's copy of it runs too.

use std::path::Path;
use std::process::Stdio;

use laneway_tests::dev::Dev;
use laneway_tests::{Outcome, binary, command, repository};
use serde_json::json;
use tokio::process::Command;

#[derive(Clone, Copy)]
struct Example {
    program: &'static str,
    manifest: &'static str,
}

const TODAY: Example = Example { program: "laneway-weights", manifest: "examples/weights/transport.yaml" };
const RELEASED: Example = Example { program: "compat-weights", manifest: "tests/golden/0.1.0/examples/weights.yaml" };

async fn start(example: Example) -> Dev {
    let manifest = std::fs::read_to_string(repository(example.manifest)).unwrap();
    Dev::start(&manifest.replace("[Verbs, Tcp]", "[Tcp]")).await
}

fn weights(example: Example, dev: &Dev, pod: &str, verb: &str) -> Command {
    let mut weights = command(binary(example.program));
    weights.args([verb, "--transport", "weights"]).env("LANEWAY_SOCKET", dev.socket(pod)).env_remove("LOCAL_RANK");
    weights
}

/// Writes two tensors of random bytes: more pieces than a puller has in flight, and a short last one.
fn write_model(path: &Path) -> Vec<u8> {
    let (first, all) = (70 << 20, (70 << 20) + 3);
    let tensor =
        |start: usize, end: usize| json!({"dtype": "U8", "shape": [end - start], "data_offsets": [start, end]});
    let header = json!({"weight": tensor(0, first), "bias": tensor(first, all)}).to_string();
    let mut data = vec![0; all];
    fastrand::fill(&mut data);
    let bytes = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat();
    std::fs::write(path, &bytes).unwrap();
    bytes
}

#[tokio::test]
async fn two_pullers_get_the_servers_file_and_its_checksum() {
    two_pullers_get_the_file(TODAY).await;
}

#[tokio::test]
async fn the_releases_example_runs_unchanged() {
    two_pullers_get_the_file(RELEASED).await;
}

async fn two_pullers_get_the_file(example: Example) {
    let (dev, dir) = (start(example).await, tempfile::tempdir().unwrap());
    let (model, copy) = (dir.path().join("model"), dir.path().join("copy"));
    let bytes = write_model(&model);
    let sum = Outcome::of(command("sha256sum").arg(&model)).await.success();

    let _server = weights(example, &dev, "server-0", "serve").arg(&model).stdout(Stdio::null()).spawn().unwrap();
    let (mut saving, mut checking) =
        (weights(example, &dev, "puller-0", "pull"), weights(example, &dev, "puller-1", "pull"));
    let outcomes = tokio::join!(Outcome::of(saving.arg("--output").arg(&copy)), Outcome::of(&mut checking));
    for outcome in <[_; 2]>::from(outcomes) {
        assert_eq!(outcome.stderr, "", "a pipe gets no progress bar");
        let line = outcome.success();
        assert!(line.starts_with(&format!("pulled 2 tensors, {} bytes in ", bytes.len())), "{line}");
        assert!(line.ends_with(&format!("sha256 {}\n", &sum[..64])), "{line}");
    }
    assert!(std::fs::read(copy).unwrap() == bytes, "the copy differs");
}

#[tokio::test]
async fn a_pull_with_the_wrong_checksum_fails_and_saves_nothing() {
    let (dev, dir) = (start(TODAY).await, tempfile::tempdir().unwrap());
    let server = laneway::join("weights").socket(dev.socket("server-0")).local_rank(0).await.unwrap();
    let export = server.export(server.alloc(100).unwrap(), laneway::Access::READ).unwrap();
    let describe = async {
        let request = crate::rig::next_request(&server).await;
        request.reply_parts(&[&100_u64.to_le_bytes(), &[0; 32], export.handle()]).unwrap();
    };
    let (mut pull, copy) = (weights(TODAY, &dev, "puller-0", "pull"), dir.path().join("copy"));
    let (outcome, ()) = tokio::join!(Outcome::of(pull.arg("--output").arg(&copy)), describe);
    outcome.refused("what arrived has the SHA-256");
    assert!(!copy.exists());
}

#[tokio::test]
async fn only_a_safetensors_file_is_served() {
    let dev = start(TODAY).await;
    Outcome::of(weights(TODAY, &dev, "server-0", "serve").arg(repository("LICENSE")))
        .await
        .refused("not a safetensors file");
}
