//! What a real API server makes of the manifests that `laneway validate` is tested with.

use laneway_tests::api::ApiServer;
use laneway_tests::{Outcome, binary, command, manifests, refusal_word};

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
async fn commands_say_when_the_crds_are_missing() {
    let server = ApiServer::without_crds().await;
    for args in [&["status"][..], &["lanes", "-A"], &["rebuild", "embeddings"]] {
        let mut laneway = command(binary("laneway"));
        Outcome::of(laneway.args(args).arg("--kubeconfig").arg(server.kubeconfig())).await.refused("Laneway's CRDs");
    }
}
