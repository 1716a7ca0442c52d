//! A `laneway dev` with a client pod and a server pod, and `laneway bench` between them.

use std::process::Stdio;
use std::time::Duration;

use anyhow::Context;
use laneway_tests::Outcome;
use laneway_tests::dev::Dev;
use tokio::process::{Child, Command};

use super::Run;

pub const NAME: &str = "bench";
pub const IDLE_PEERS: u32 = 512;

pub struct Job {
    server: Option<Child>,
    pub dev: Dev,
    pub settings: String,
}

impl Job {
    /// `spec` has further fields of the Transport, as in `lanes: 1`. The role `idle` is on the client's node.
    pub async fn start(provider: &str, spec: &str) -> Self {
        let role =
            |name: &str, more: &str| format!("{{name: {name}, selector: {{matchLabels: {{app: {name}}}}}, {more}}}");
        let calls = "connectsTo: [{role: server}]";
        let roles = [
            role("client", calls),
            role("server", ""),
            role("idle", &format!("processesPerPod: {IDLE_PEERS}, {calls}")),
        ];
        let manifest = format!(
            "{{apiVersion: laneway.dev/v1alpha1, kind: Transport, metadata: {{name: {NAME}}}, \
             spec: {{roles: [{}], fabric: {{providers: [{provider}]}}, requestTimeout: 5m, {spec}}}}}",
            roles.join(", ")
        );
        let nodes = if provider == "Local" { "1" } else { "2" };
        let dev = Dev::start_with(&manifest, None, |dev| _ = dev.args(["--nodes", nodes])).await;
        Self { server: None, dev, settings: format!("{provider}, {}", if spec.is_empty() { "defaults" } else { spec }) }
    }

    /// With `laneway bench --serve` as the server.
    pub async fn serving(provider: &str, spec: &str) -> anyhow::Result<Self> {
        let job = Self::start(provider, spec).await;
        let server = job.bench_in("server-0").arg("--serve").stderr(Stdio::null()).spawn()?;
        Ok(Self { server: Some(server), ..job })
    }

    fn bench_in(&self, pod: &str) -> Command {
        let mut bench = self.dev.laneway(&["bench", "--transport", NAME]);
        bench.env("LANEWAY_SOCKET", self.dev.socket(pod)).env_remove("LOCAL_RANK");
        bench
    }

    async fn bench(&self, flags: &str, field: &str) -> Run {
        anyhow::ensure!(self.server.is_some(), "nothing serves `laneway bench`");
        let mut bench = self.bench_in("client-0");
        bench.args(["--peer", "server", "-o", "json"]).args(flags.split(' '));
        let rows = Outcome::within(Duration::from_mins(10), &mut bench).await.json();
        let value = rows[0][field].as_f64().with_context(|| format!("`laneway bench` gave {rows}"))?;
        Ok((value, format!("{}; laneway bench {flags}", self.settings)))
    }

    pub async fn rate(&self, flags: &str) -> Run {
        self.bench(flags, "operationsPerSecond").await
    }

    pub async fn bandwidth(&self, flags: &str) -> Run {
        self.bench(flags, "bytesPerSecond").await
    }

    /// The mean of a 64 B call, one at a time.
    pub async fn call_time(&self, duration: &str) -> Run {
        let (rate, settings) = self.rate(&format!("--tests call --sizes 64 --duration {duration}")).await?;
        Ok((1.0 / rate, settings))
    }
}
