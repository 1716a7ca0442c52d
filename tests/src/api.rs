//! A real API server with Laneway's CRDs, by tests/lab/kube-up: stopped when dropped, with its logs printed if the
//! test is failing. It needs the lab's tools on PATH.

use std::path::{Path, PathBuf};

use tempfile::TempDir;
use tokio::process::Command;

use crate::{Outcome, command, repository, wait};

pub struct ApiServer {
    dir: TempDir,
}

impl ApiServer {
    pub async fn start() -> Self {
        let server = Self::without_crds().await;
        let crds = repository("charts/laneway/crd-files");
        Outcome::of(server.kubectl(&["create", "-f"]).arg(&crds)).await.success();
        // `kubectl wait` fails on a CRD that has no conditions yet.
        wait::until("the CRDs to be served", async || {
            let served = "transports,transportmembers,lanesets,fabricnodes";
            let outcome = Outcome::of(&mut server.kubectl(&["get", served])).await;
            anyhow::ensure!(outcome.code == Some(0), "{outcome}");
            Ok(())
        })
        .await;
        server
    }

    /// For tests that install the chart, or need the CRDs to be missing.
    pub async fn without_crds() -> Self {
        let server = Self { dir: TempDir::with_prefix("laneway-kube-").expect("a temporary directory") };
        let mut up = command(repository("tests/lab/kube-up"));
        Outcome::within(3 * wait::PATIENCE, up.arg("up").env("KUBE_DIR", server.dir())).await.success();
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
