//! What a real API server makes of the manifests that `laneway validate` is tested with.

use anyhow::ensure;
use laneway_tests::api::ApiServer;
use laneway_tests::{Outcome, binary, command, manifests, refusal_word, repository, wait};

#[tokio::test]
async fn kubectl_refuses_each_bad_manifest_by_name_and_takes_each_good_one() {
    let server = ApiServer::start().await;
    let apply = async |file| Outcome::of(server.kubectl(&["apply", "--dry-run=server", "-f"]).arg(file)).await;
    for file in manifests("bad") {
        let (word, mut outcome) = (refusal_word(&file), apply(file.clone()).await);
        // The file's own name does not count.
        outcome.stderr = outcome.stderr.replace(file.to_str().unwrap(), "FILE");
        outcome.refused(&word);
    }
    for file in manifests("good") {
        assert!(apply(file).await.success().contains("transport.laneway.dev/"));
    }
}

#[tokio::test]
async fn group_by_can_be_neither_added_nor_changed_nor_removed() {
    let server = ApiServer::start().await;
    let kubectl = async |args: &[&str]| Outcome::of(&mut server.kubectl(args)).await;
    for file in ["plain", "grouped"] {
        kubectl(&["apply", "-f", repository(&format!("tests/manifests/good/{file}.yaml")).to_str().unwrap()])
            .await
            .success();
    }
    let patch = async |name, spec| {
        kubectl(&["patch", "transport", name, "--type=merge", "--patch", &format!(r#"{{"spec": {spec}}}"#)]).await
    };
    for (name, spec) in [
        ("embeddings", r#"{"groupBy": ["x"]}"#),
        ("grouped", r#"{"groupBy": ["x"]}"#),
        ("grouped", r#"{"groupBy": null}"#),
    ] {
        patch(name, spec).await.refused("cannot be changed");
    }
    patch("grouped", r#"{"lanes": 3}"#).await.success();
    patch("embeddings", r#"{"groupBy": []}"#).await.success();
}

#[tokio::test]
async fn the_vllm_example_is_admitted_at_the_restricted_level() {
    let server = ApiServer::start().await;
    let kubectl = async |args: &[&str]| Outcome::of(&mut server.kubectl(args)).await;
    // Of a workload's pods, Pod Security only warns.
    kubectl(&["label", "namespace", "default", "pod-security.kubernetes.io/warn=restricted"]).await.success();
    wait::until("a warning of an unconfined pod", async || {
        let outcome = kubectl(&["create", "deployment", "unconfined", "--image=none", "--dry-run=server"]).await;
        ensure!(outcome.stderr.contains("violate PodSecurity \"restricted"), "{outcome}");
        Ok(())
    })
    .await;
    let example = repository("examples/vllm");
    let applied =
        kubectl(&["apply", "--dry-run=server", "--warnings-as-errors", "-f", example.to_str().unwrap()]).await;
    assert_eq!(applied.success().lines().count(), 8);
}

#[tokio::test]
async fn commands_say_when_the_crds_are_missing() {
    let server = ApiServer::without_crds().await;
    for args in [&["status"][..], &["lanes", "-A"], &["rebuild", "embeddings"]] {
        let mut laneway = command(binary("laneway"));
        Outcome::of(laneway.args(args).arg("--kubeconfig").arg(server.kubeconfig())).await.refused("Laneway's CRDs");
    }
}
