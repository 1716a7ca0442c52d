//! What the daemons of a running job serve over HTTP.

use std::fs;
use std::net::{Ipv4Addr, TcpListener};
use std::process::Stdio;

use anyhow::ensure;
use tempfile::TempDir;

use crate::builds::{Build, Mixture};
use crate::dev::Dev;
use crate::{http_get, wait};

const ROUTES: [&str; 3] = ["/healthz", "/readyz", "/metrics"];
const MANIFEST: &str = "
apiVersion: laneway.dev/v1alpha1
kind: Transport
metadata: {name: job}
spec:
  roles:
    - {name: ps, selector: {matchLabels: {app: ps}}, replicas: 2, connectsTo: [{role: ps}]}
  fabric: {providers: [Tcp]}
";

pub async fn list(build: &Build) -> Vec<String> {
    let sysfs = sysfs_with_a_port();
    // On 127.0.0.1 any connection could take the port before the operator does.
    let ip = Ipv4Addr::new(127, fastrand::u8(1..), fastrand::u8(..), 1);
    let operator = TcpListener::bind((ip, 0)).and_then(|it| it.local_addr()).expect("a free port").to_string();
    let mixture = Mixture::new(&build.program("laneway")).await;
    mixture.choose_operator(build, &["--health-address", &operator]);
    mixture.choose_agent(0, build, &["--profile", "--sysfs", sysfs.path().to_str().expect("a UTF-8 path")]);
    let dev = Dev::start_program(&mixture.laneway(), MANIFEST, None, |dev| {
        dev.arg("--nodes=1");
    })
    .await;
    let serve = |pod| dev.ps(pod, &["serve", "--transport=job"]).stdout(Stdio::null()).spawn().expect("a shard");
    let _shards = ["ps-0", "ps-1"].map(serve);
    dev.ready_lane_sets(1).await;
    wait::until("the operator to see the lanes", async || {
        let page = http_get(&operator, "/metrics").await?;
        ensure!(page.contains("state=\"Ready\""), "{page}");
        Ok(())
    })
    .await;

    let mut lines = Vec::new();
    for (daemon, address) in [("agent", dev.agent_address(0)), ("operator", operator)] {
        for route in ROUTES {
            let Ok(page) = http_get(&address, route).await else { continue };
            lines.push(format!("{daemon} serves {route}"));
            if route == "/metrics" {
                lines.extend(page.lines().flat_map(describe_metric).map(|fact| format!("{daemon} {fact}")));
            }
        }
    }
    lines
}

/// Without a port, the agent has no metrics of ports.
fn sysfs_with_a_port() -> TempDir {
    let sysfs = TempDir::new().expect("a temporary directory");
    let port = sysfs.path().join("class/infiniband/mlx5_0/ports/1");
    fs::create_dir_all(port.join("counters")).expect("a directory");
    for (file, text) in [("link_layer", "Ethernet"), ("state", "1: DOWN"), ("counters/link_downed", "3")] {
        fs::write(port.join(file), text).expect("a file");
    }
    sysfs
}

/// What one line of Prometheus's text format shows.
fn describe_metric(line: &str) -> Vec<String> {
    if let Some((name, kind)) = line.strip_prefix("# TYPE ").and_then(|rest| rest.split_once(' ')) {
        return vec![format!("{name} is a {kind}")];
    }
    let Some((name, labels)) = line.split_once('{').filter(|_| !line.starts_with('#')) else { return Vec::new() };
    let labels = labels.split("\",").filter_map(|pair| pair.split_once('='));
    labels.map(|(label, _)| format!("{name} has the label {label}")).collect()
}
