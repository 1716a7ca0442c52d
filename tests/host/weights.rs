//! The example `laneway-weights` as real processes, with its own manifest.

use std::path::Path;
use std::process::Stdio;

use laneway_tests::dev::Dev;
use laneway_tests::{Outcome, binary, command, repository};
use serde_json::json;
use tokio::process::Command;

async fn start() -> Dev {
    let manifest = std::fs::read_to_string(repository("examples/weights/transport.yaml")).unwrap();
    Dev::start(&manifest.replace("[Verbs, Tcp]", "[Tcp]")).await
}

fn weights(dev: &Dev, pod: &str, verb: &str) -> Command {
    let mut weights = command(binary("laneway-weights"));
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
    let (dev, dir) = (start().await, tempfile::tempdir().unwrap());
    let (model, copy) = (dir.path().join("model"), dir.path().join("copy"));
    let bytes = write_model(&model);
    let sum = Outcome::of(command("sha256sum").arg(&model)).await.success();

    let _server = weights(&dev, "server-0", "serve").arg(&model).stdout(Stdio::null()).spawn().unwrap();
    let (mut saving, mut checking) = (weights(&dev, "puller-0", "pull"), weights(&dev, "puller-1", "pull"));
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
    let (dev, dir) = (start().await, tempfile::tempdir().unwrap());
    let server = laneway::join("weights").socket(dev.socket("server-0")).local_rank(0).await.unwrap();
    let export = server.export(server.alloc(100).unwrap(), laneway::Access::READ).unwrap();
    let describe = async {
        let request = crate::rig::next_request(&server).await;
        request.reply_parts(&[&100_u64.to_le_bytes(), &[0; 32], export.handle()]).unwrap();
    };
    let (mut pull, copy) = (weights(&dev, "puller-0", "pull"), dir.path().join("copy"));
    let (outcome, ()) = tokio::join!(Outcome::of(pull.arg("--output").arg(&copy)), describe);
    outcome.refused("what arrived has the SHA-256");
    assert!(!copy.exists());
}

#[tokio::test]
async fn only_a_safetensors_file_is_served() {
    let dev = start().await;
    Outcome::of(weights(&dev, "server-0", "serve").arg(repository("LICENSE"))).await.refused("not a safetensors file");
}
