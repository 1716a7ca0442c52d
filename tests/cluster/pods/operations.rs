//! The steps of an administrator's day. Each begins and ends with the example under load.

use std::collections::BTreeSet;

use anyhow::ensure;
use laneway_tests::nodes::NODES;
use laneway_tests::pods::{Cluster, PATIENCE, TIMEOUT, run};
use laneway_tests::{Outcome, binary, command, repository, wait};
use serde_json::{Value, json};

/// The nodes have no device, so their agents are shown one whose port is down.
const SYSFS: &str = "/var/lib/kubelet/plugins/laneway.dev/sysfs";
/// The processes of this group cannot reach an agent's metrics, as a laptop's could not.
const DISTANT_GROUP: u32 = 4242;

pub async fn upgrading_to_unprivileged_agents_under_load_fails_no_call(cluster: &Cluster) {
    let device = format!(
        "port={SYSFS}/class/infiniband/mlx5_0/ports/1; mkdir -p $port/counters; cd $port
         echo Ethernet >link_layer; echo '1: DOWN' >state; echo 3 >counters/link_downed"
    );
    for node in NODES {
        run(cluster.nodes.shell(node, &device)).await;
        let capacity = r#"--patch={"status": {"capacity": {"rdma/shared": "8"}}}"#;
        cluster.kubectl(&["patch", "node", &format!("node{node}"), "--subresource=status", capacity]).await;
    }
    let values = json!({
        "logFormat": "json",
        "agent": {"deviceResource": "rdma/shared", "extraArgs": [format!("--sysfs={SYSFS}")]},
        "policy": {"default": {"pinnedMemory": "4Gi"}, "namespaces": {"greedy": {"pinnedMemory": "1Mi"}}},
    });
    let file = cluster.scratch.path().join("values.json");
    std::fs::write(&file, values.to_string()).unwrap();
    let daemons = ["-n=laneway", "get", "pods", "-l=app.kubernetes.io/name=laneway", "-o=name"];
    let old = cluster.kubectl(&daemons).await;
    cluster.helm(&["upgrade", "laneway", "charts/laneway", "-f", file.to_str().unwrap()]).await;
    cluster.kubectl(&["-n=laneway", "rollout", "status", "daemonset/laneway-agent", TIMEOUT]).await;
    wait::within(PATIENCE, "every daemon to be replaced", async || {
        let new = cluster.kubectl(&daemons).await;
        ensure!(old.lines().all(|old| !new.contains(old)), "{old} became {new}");
        Ok(())
    })
    .await;
    let rights = run(cluster
        .nodes
        .shell(1, r#"grep CapEff "$(dirname "$(grep -lsx laneway-agent /proc/[0-9]*/comm)")/status""#))
    .await;
    assert!(u64::from_str_radix(rights.split_whitespace().last().unwrap(), 16).unwrap().count_ones() <= 2, "{rights}");

    cluster.ready_lane_sets().await;
    cluster.trainers_progress().await;
    cluster.stop_trainers().await;
    cluster.kubectl(&["delete", "job/trainer", "--cascade=foreground"]).await;
    cluster.apply_endless_example().await;
    cluster.ready_lane_sets().await;
}

/// `kubectl laneway ARGS` in the tenant's namespace.
async fn plugin(cluster: &Cluster, args: &[&str]) -> String {
    let (dir, group) = (binary("kubectl-laneway").with_file_name(""), format!("--regid={DISTANT_GROUP}"));
    let mut plugin = cluster
        .nodes
        .exec(&[&["setpriv", &group, "--clear-groups", "kubectl", "laneway"], args, &["-n=tenant"]].concat());
    plugin.env("PATH", format!("{}:{}", dir.display(), std::env::var("PATH").unwrap()));
    run(plugin).await
}

pub async fn status_finds_a_broken_link(cluster: &Cluster) {
    let rules = "type filter hook input priority 0; iif eth0 tcp dport 7471 drop; iif eth0 tcp sport 7471 drop;";
    run(cluster.nodes.shell(2, &format!("nft 'table ip cut {{ chain in {{ {rules} }}; }}'"))).await;
    wait::until("status to name the cause", async || {
        let status = plugin(cluster, &["status"]).await;
        let cause = status.lines().find(|line| line.contains("Likeliest cause")).unwrap_or_default();
        ensure!(cause.contains("4 broken lane(s), all between nodes node"), "{status}");
        eprintln!("{status}");
        Ok(())
    })
    .await;
    run(cluster.nodes.shell(2, "nft delete table ip cut")).await;
    cluster.ready_lane_sets().await;
    cluster.trainers_progress().await;
}

fn names(text: &str) -> BTreeSet<&str> {
    text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').filter(|word| word.starts_with("laneway_")).collect()
}

pub async fn promtool_accepts_the_metrics_and_rules_and_all_that_they_and_the_dashboard_name_exists(cluster: &Cluster) {
    let file = cluster.scratch.path().join("checked");
    let promtool = async |text: &str, args: &[&str]| {
        std::fs::write(&file, text).unwrap();
        Outcome::of(command("promtool").args(args).stdin(std::fs::File::open(&file).unwrap())).await.success();
    };
    let (mut pages, ports) = (String::new(), r#"{.spec.containers[0].ports[?(@.name=="health")].containerPort}"#);
    let pods = format!("-o=jsonpath={{range .items[*]}}{{.metadata.name}}:{ports} {{end}}");
    for pod in cluster.kubectl(&["-n=laneway", "get", "pods", &pods]).await.split_whitespace() {
        let page =
            cluster.kubectl(&["get", "--raw", &format!("/api/v1/namespaces/laneway/pods/{pod}/proxy/metrics")]).await;
        promtool(&page, &["check", "metrics"]).await;
        pages.extend(page.split_inclusive('\n').filter(|line| !line.starts_with('#')));
    }

    let [rules, dashboard] = ["alerts.yaml", "dashboard.json"]
        .map(|name| std::fs::read_to_string(repository("charts/laneway/files").join(name)).unwrap());
    promtool(&rules, &["check", "rules", "/dev/stdin"]).await;
    let panels: Value = serde_json::from_str(&dashboard.replace("$__rate_interval", "1m")).unwrap();
    let queries = panels["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap());
    let queries: Vec<_> =
        queries.zip(0..).map(|(it, n)| json!({"record": format!("query{n}"), "expr": it["expr"]})).collect();
    promtool(
        &json!({"groups": [{"name": "dashboard", "rules": queries}]}).to_string(),
        &["check", "rules", "/dev/stdin"],
    )
    .await;

    let (named, served) = (&names(&rules) | &names(&dashboard), names(&pages));
    assert!(named.len() > 10 && named.is_subset(&served), "{:?} are not served", &named - &served);
}

pub async fn top_and_report_reach_the_agents_through_the_api_server(cluster: &Cluster) {
    let rule = format!("type filter hook output priority 0; meta skgid {DISTANT_GROUP} tcp dport 7472 drop;");
    run(cluster.nodes.exec(&["nft", &format!("table ip far {{ chain out {{ {rule} }}; }}")])).await;
    wait::until("top to show every member at work", async || {
        let rows: Vec<Value> = serde_json::from_str(&plugin(cluster, &["top", "-o=json"]).await)?;
        ensure!(rows.len() == 4 && rows.iter().all(|row| row["slotBytesPerSecond"].as_f64() > Some(0.0)), "{rows:?}");
        Ok(())
    })
    .await;

    let file = cluster.scratch.path().join("report.tar.gz");
    plugin(cluster, &["report", "--file", file.to_str().unwrap()]).await;
    let files = Outcome::of(command("tar").arg("-tzf").arg(&file)).await.success();
    assert_eq!(
        ["/logs/laneway/laneway-agent-", "/logs/laneway/laneway-operator-", "/metrics/node"]
            .map(|it| files.matches(it).count()),
        [2; 3],
        "{files}"
    );
}
