//! The files of `make release` alone, outside the checkout, as a user would install them. `make test-release` runs it.

use std::path::{Path, PathBuf};

use laneway_tests::nodes::Nodes;
use laneway_tests::pods::{Cluster, run};
use laneway_tests::{Outcome, command};
use tempfile::TempDir;

async fn sh(dir: &Path, script: &str) -> String {
    Outcome::of(command("sh").args(["-ec", script]).current_dir(dir)).await.success().trim().into()
}

#[tokio::test]
#[ignore = "needs the files of a release"]
async fn the_released_files_install_and_run_the_example() {
    let release = PathBuf::from(std::env::var_os("LANEWAY_TEST_RELEASE").expect("LANEWAY_TEST_RELEASE"));
    let scratch = TempDir::new().unwrap();
    let dir = &scratch.path().join("downloads");
    Outcome::of(command("cp").arg("-r").arg(release).arg(dir)).await.success();
    let checked = sh(dir, "sha256sum --check SHA256SUMS").await;
    assert_eq!(checked.lines().count() + 1, std::fs::read_dir(dir).unwrap().count(), "{checked}");
    assert_eq!(sh(dir, "ls *-manylinux_2_28_*.whl").await.lines().count(), 2);
    sh(dir, r#"grep -q '"name": *"kube"' laneway-*-crates.spdx.json; grep -q libibverbs1 laneway-*-image-*.spdx.json"#)
        .await;

    // As krew would.
    let krew: serde_json::Value = serde_yaml::from_str(&sh(dir, "cat krew-laneway.yaml").await).unwrap();
    let [uri, sha256, bin] =
        ["uri", "sha256", "bin"].map(|field| krew["spec"]["platforms"][0][field].as_str().unwrap());
    let archive = uri.rsplit('/').next().unwrap();
    assert!(sh(dir, "cat SHA256SUMS").await.contains(&format!("{sha256}  {archive}")));
    Outcome::of(command("tar").args(["-xzf", archive]).current_dir(dir)).await.success();

    let path = async |pattern: &str| sh(dir, &format!("realpath {pattern}")).await;
    sh(dir, "gunzip laneway-*-image-*.tar.gz; tar -xzf laneway-*-linux.tar.gz").await;
    let nodes = Nodes::start(path("laneway-*-image-*.tar").await.as_ref()).await;
    let cluster = Cluster { nodes, scratch: TempDir::new().unwrap() };
    cluster.helm(&["install", "laneway", &path("laneway-*.tgz").await, "--create-namespace"]).await;
    cluster.kubectl(&["create", "namespace", "tenant"]).await;
    cluster.kubectl(&["apply", "-f", &path("laneway-*-linux/examples/parameter-server.yaml").await]).await;
    cluster.trainers_finish_checked().await;
    let status = run(cluster.nodes.exec(&[&path(bin).await, "status", "-A"])).await;
    assert!(status.contains("0 of 2 nodes are sick") && status.contains("transport tenant/embeddings"), "{status}");
}
