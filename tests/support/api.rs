//! A real API server with Laneway's CRDs, by tests/lab/kube-up: stopped when dropped, with its logs printed if the
//! test is failing. It needs the lab's tools on PATH.

use std::path::{Path, PathBuf};

use tempfile::TempDir;
use tokio::process::Command;

use crate::{Outcome, command, repository, wait};

/// Where [`ApiServer::install_chart`] puts the release.
pub const NAMESPACE: &str = "laneway";

pub struct ApiServer {
    dir: TempDir,
}

impl ApiServer {
    pub async fn start() -> Self {
        let server = Self::without_crds().await;
        server.install_crds().await;
        server.await_crds().await;
        server
    }

    pub async fn install_crds(&self) {
        let template = ["template", "charts/laneway", "--dry-run=server", "--show-only=templates/crds.yaml"];
        let crds = self.dir().join("crds.yaml");
        std::fs::write(&crds, Outcome::of(&mut self.helm("helm", &template)).await.success()).expect("the CRDs");
        Outcome::of(self.kubectl(&["create", "-f"]).arg(&crds)).await.success();
    }

    pub async fn await_crds(&self) {
        // `kubectl wait` fails on a CRD that has no conditions yet.
        wait::until("the CRDs to be served", async || {
            let served = "transports,transportmembers,lanesets,lanesummaries,fabricnodes";
            let outcome = Outcome::of(&mut self.kubectl(&["get", served])).await;
            anyhow::ensure!(outcome.code == Some(0), "{outcome}");
            Ok(())
        })
        .await;
    }

    /// For tests that install the chart, or need the CRDs to be missing.
    pub async fn without_crds() -> Self {
        Self::with_flags("").await
    }

    /// Likewise, with further flags for kube-apiserver.
    pub async fn with_flags(flags: &str) -> Self {
        let server = Self { dir: TempDir::with_prefix("laneway-kube-").expect("a temporary directory") };
        let mut up = command(repository("tests/lab/kube-up"));
        up.arg("up").env("KUBE_DIR", server.dir()).env("KUBE_APISERVER_ARGS", flags);
        Outcome::within(3 * wait::PATIENCE, &mut up).await.success();
        server
    }

    /// The server's KUBE_DIR.
    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    /// An administrator's.
    pub fn kubeconfig(&self) -> PathBuf {
        self.dir().join("kubeconfig")
    }

    pub async fn client(&self) -> kube::Client {
        crate::client(&self.kubeconfig()).await
    }

    pub fn url(&self) -> String {
        std::fs::read_to_string(self.dir().join("control-plane/url")).expect("the API server's address").trim().into()
    }

    pub fn authority(&self) -> PathBuf {
        self.dir().join("control-plane/pki/ca.crt")
    }

    /// No pod of it runs, since there is no kubelet.
    pub async fn install_chart(&self, flags: &[&str]) {
        Outcome::of(
            &mut self.helm("helm", &[&["install", "laneway", "charts/laneway", "--create-namespace"], flags].concat()),
        )
        .await
        .success();
    }

    pub fn helm(&self, program: &str, args: &[&str]) -> Command {
        let mut helm = command(program);
        helm.args(args).args(["--namespace", NAMESPACE]).current_dir(repository(""));
        helm.env("KUBECONFIG", self.kubeconfig()).env("KUBECACHEDIR", self.dir().join("cache"));
        helm
    }

    /// A service account's.
    pub async fn token(&self, namespace: &str, account: &str, flags: &[&str]) -> String {
        let mut create = self.kubectl(&["create", "token", account, "-n", namespace, "--duration=24h"]);
        Outcome::of(create.args(flags)).await.success().trim().into()
    }

    pub fn write_kubeconfig(&self, path: &Path, token: &str) {
        let kubeconfig = serde_json::json!({
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "clusters": [{"name": "test", "cluster": {"server": self.url(), "certificate-authority": self.authority()}}],
            "users": [{"name": "test", "user": {"token": token}}],
        });
        std::fs::write(path, kubeconfig.to_string()).expect("a kubeconfig");
    }

    pub fn kubectl(&self, args: &[&str]) -> Command {
        let mut kubectl = command("kubectl");
        kubectl.env("KUBECONFIG", self.kubeconfig()).env("KUBECACHEDIR", self.dir().join("cache")).args(args);
        kubectl
    }
}

impl Drop for ApiServer {
    fn drop(&mut self) {
        if std::thread::panicking() {
            crate::print_logs(&self.dir().join("logs"));
        }
        let mut down = std::process::Command::new(repository("tests/lab/kube-up"));
        if !down.arg("down").env("KUBE_DIR", self.dir()).status().is_ok_and(|status| status.success()) {
            eprintln!("could not stop the API server in {}", self.dir().display());
        }
    }
}
