//! The image, the chart and the example on two real nodes, from `helm install` to `helm uninstall`; and then the chart
//! again, with agents that use Verbs on the model device.
//!
//! Starting the cluster is most of the cost, so the steps share one. Each is named for what it shows.

mod check;
mod gpu_member;
mod groups;
mod model;
mod operations;
mod tenants;

use std::collections::BTreeSet;
use std::process::Stdio;
use std::time::Instant;

use anyhow::{Context, ensure};
use laneway_tests::model::{Cabling, Model};
use laneway_tests::nodes::{NODES, Nodes};
use laneway_tests::pods::{Cluster, EXAMPLE, PATIENCE, TIMEOUT, run};
use laneway_tests::{Outcome, command, image, repository, wait};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, BufReader};

use self::check::*;
use self::groups::*;
use self::model::*;
use self::operations::*;
use self::tenants::*;

const WORKLOADS: [&str; 2] = ["statefulset/ps", "job/trainer"];
const CRDS: usize = 5;

#[tokio::test]
async fn pods_run_the_example_through_restarts_and_upgrades_and_leave_nothing_behind() {
    let nodes = Nodes::start(&image::get().await.archive()).await;
    let cluster = Cluster { nodes, scratch: TempDir::new().unwrap() };
    let start = Instant::now();
    macro_rules! steps {
        ($arguments:tt: $($step:ident),*) => {$(
            eprintln!("{:>4} s: {}", start.elapsed().as_secs(), stringify!($step));
            $step $arguments.await;
        )*};
    }
    steps!((&cluster):
        the_chart_installs_an_agent_on_each_node,
        helm_test_passes_and_leaves_nothing,
        the_example_finishes_checked_in_a_restricted_namespace,
        restarting_the_agents_under_load_fails_no_call,
        prometheus_scrapes_each_daemon_once_though_the_agents_declare_no_port,
        an_upgrade_updates_the_crds,
        a_restarted_kubelet_finds_the_agent_and_gives_new_pods_their_sockets,
        a_job_without_lane_set_objects_is_shown_and_outlives_its_agents,
        an_agent_cannot_write_another_nodes_objects,
        the_daemons_were_forbidden_nothing,
        upgrading_to_unprivileged_agents_under_load_fails_no_call,
        a_tenant_over_its_limit_is_refused_and_its_neighbour_is_not,
        status_finds_a_broken_link,
        promtool_accepts_the_metrics_and_rules_and_all_that_they_and_the_dashboard_name_exists,
        top_and_report_reach_the_agents_through_the_api_server,
        deleting_the_transport_before_its_pods_leaves_nothing,
        deleting_the_transport_after_its_pods_leaves_nothing,
        pods_with_each_controllers_labels_meet_only_their_own_group,
        workloads_whose_ranks_do_not_start_at_zero_are_ready,
        the_daemons_were_forbidden_nothing,
        uninstalling_keeps_the_crds
    );
    let model = Model::start(Cabling::default()).await;
    steps!((&cluster, &model):
        the_chart_installs_agents_that_choose_the_eight_rails,
        gpu_memory_moves_through_a_flapping_rail_with_every_byte_right,
        a_check_is_killed,
        a_check_passes_in_a_restricted_namespace_and_says_that_it_skipped_gpus,
        a_check_of_a_healthy_fabric_moves_each_gpus_memory_on_its_own_rail,
        a_check_gives_dead_rails_and_blocked_peer_to_peer_their_causes,
        a_check_leaves_nothing_after_ctrl_c,
        a_report_has_the_versions_of_each_node_and_device,
        a_killed_check_leaves_nothing_for_long
    );
}

async fn the_chart_installs_an_agent_on_each_node(cluster: &Cluster) {
    cluster.helm(&["install", "laneway", "charts/laneway", "--create-namespace"]).await;
    wait::until("each agent to report", async || {
        let addresses = cluster.kubectl(&["get", "fabricnodes", "-o=jsonpath={.items[*].status.tcpAddress}"]).await;
        ensure!(addresses == "10.200.0.11:7471 10.200.0.12:7471", "their addresses are {addresses:?}");
        Ok(())
    })
    .await;
}

async fn helm_test_passes_and_leaves_nothing(cluster: &Cluster) {
    let report = run(cluster.nodes.helm(&["test", "laneway", "--namespace=laneway", TIMEOUT])).await;
    assert_eq!(report.matches("Succeeded").count(), 2, "{report}");
    wait::until("its objects to go", async || {
        let left =
            cluster.kubectl(&["-n=laneway", "get", "pods,transports,transportmembers,lanesets", "-o=name"]).await;
        ensure!(!left.contains("laneway-test"), "{left}");
        Ok(())
    })
    .await;
}

async fn the_example_finishes_checked_in_a_restricted_namespace(cluster: &Cluster) {
    cluster.kubectl(&["create", "namespace", "tenant"]).await;
    cluster.kubectl(&["label", "namespace", "tenant", "pod-security.kubernetes.io/enforce=restricted"]).await;
    wait::until("the namespace to refuse an unconfined pod", async || {
        let run = ["-n=tenant", "run", "unconfined", "--image=none", "--dry-run=server"];
        let outcome = Outcome::of(&mut cluster.nodes.kubectl(&run)).await;
        ensure!(outcome.stderr.contains("violates PodSecurity \"restricted"), "{outcome}");
        Ok(())
    })
    .await;

    // The job is short, so only a watch is sure to see its lanes.
    let mut watch = cluster.nodes.kubectl(&["-n=tenant", "get", "lanes", "--watch"]);
    let mut watch = watch.stdout(Stdio::piped()).spawn().unwrap();
    let mut rows = BufReader::new(watch.stdout.take().unwrap()).lines();
    cluster.kubectl(&["apply", "-f", EXAMPLE]).await;
    let mut ready = BTreeSet::new();
    wait::within(PATIENCE, "`kubectl get lanes` to show every lane set Ready", async || {
        let row = rows.next_line().await?.context("kubectl has ended")?;
        if let [name, "Tcp", "1", _, "Ready", _, "Ready", _] = row.split_whitespace().collect::<Vec<_>>()[..] {
            ready.insert(name.to_owned());
        }
        ensure!(ready.len() == 4, "it has shown {ready:?}, and last {row}");
        Ok(())
    })
    .await;
    cluster.trainers_finish_checked().await;
}

async fn restarting_the_agents_under_load_fails_no_call(cluster: &Cluster) {
    cluster.kubectl(&["delete", "job/trainer", "--cascade=foreground"]).await;
    cluster.apply_endless_example().await;
    let before = cluster.ready_lane_sets().await;
    assert!(before.iter().any(|set| set.spec.a.node != set.spec.b.node), "no lane crosses the network");
    cluster.trainers_progress().await;
    let old_agents = cluster.agents().await;
    // Their logs go with them.
    the_daemons_were_forbidden_nothing(cluster).await;

    cluster.kubectl(&["-n=laneway", "rollout", "restart", "daemonset/laneway-agent"]).await;
    cluster.await_agents_replaced(&old_agents).await;
    wait::within(PATIENCE, "every lane to be rebuilt", async || {
        for (old, new) in before.iter().zip(cluster.ready_lane_sets().await) {
            assert_eq!(old.metadata.uid, new.metadata.uid, "a member did not outlive its agent");
            let raised = old.spec.lanes.iter().zip(&new.spec.lanes).all(|(old, new)| new.generation > old.generation);
            ensure!(raised, "{:?}", new.spec);
        }
        Ok(())
    })
    .await;
    cluster.trainers_progress().await;

    cluster.stop_trainers().await;
    let restarts = "-o=jsonpath={.items[*].status.containerStatuses[*].restartCount}";
    assert_eq!(cluster.kubectl(&["get", "pods", "-l=app=ps", restarts]).await, "0 0");
}

async fn an_upgrade_updates_the_crds(cluster: &Cluster) {
    let chart = cluster.scratch.path().join("chart");
    Outcome::of(command("cp").arg("-r").arg(repository("charts/laneway")).arg(&chart)).await.success();
    let crd = chart.join("crd-files/transports.yaml");
    let text = std::fs::read_to_string(&crd).unwrap();
    let field = text.lines().find(|line| line.trim() == "requestTimeout:").unwrap();
    let newer = format!("{} {{type: string}}\n{field}", field.replace("requestTimeout", "addedLater"));
    std::fs::write(&crd, text.replacen(field, &newer, 1)).unwrap();

    let patch = r#"--patch={"spec": {"addedLater": "kept"}}"#;
    let stored = "-o=jsonpath={.spec.addedLater}";
    let set_field = ["patch", "transport/embeddings", "--type=merge", patch, "--dry-run=server", stored];
    assert_eq!(cluster.kubectl(&set_field).await, "");
    cluster.helm(&["upgrade", "laneway", chart.to_str().unwrap()]).await;
    wait::until("the new field to be kept", async || {
        ensure!(cluster.kubectl(&set_field).await == "kept", "it is dropped");
        Ok(())
    })
    .await;
}

async fn a_restarted_kubelet_finds_the_agent_and_gives_new_pods_their_sockets(cluster: &Cluster) {
    let restart = r#"
        old=$(cat /run/kubelet.pid)
        kill -KILL "$old"
        while [ "$(cat /run/kubelet.pid)" = "$old" ]; do sleep 0.1; done"#;
    for node in NODES {
        run(cluster.nodes.shell(node, restart)).await;
    }
    cluster.kubectl(&["delete", "job/trainer", "--cascade=foreground"]).await;
    cluster.apply_endless_example().await;
    cluster.ready_lane_sets().await;
    cluster.trainers_progress().await;
}

async fn deleting_the_transport_before_its_pods_leaves_nothing(cluster: &Cluster) {
    cluster.kubectl(&["delete", "transport/embeddings"]).await;
    cluster.no_objects("transports,transportmembers,lanesets").await;
    wait::until("a trainer to be told why it ends", async || {
        let logs = cluster.kubectl(&["logs", "-l=app=trainer"]).await;
        // It may hear first that the shards have gone, which they have for the same reason.
        ensure!(logs.contains("has been deleted") || logs.contains("has left"), "{logs}");
        Ok(())
    })
    .await;
    cluster.kubectl(&[&["delete"], &WORKLOADS[..]].concat()).await;
    cluster.nothing_is_left().await;
}

async fn deleting_the_transport_after_its_pods_leaves_nothing(cluster: &Cluster) {
    cluster.apply_endless_example().await;
    cluster.ready_lane_sets().await;
    let traces = cluster.traces_on_nodes().await;
    let count = |part| traces.matches(part).count();
    assert!(count("/agent.sock") == 4 && count("laneway.dev/volumes/") == 4 && count("memfd:") > 0, "{traces}");

    cluster.kubectl(&[&["delete"], &WORKLOADS[..]].concat()).await;
    cluster.no_objects("pods,transportmembers,lanesets").await;
    cluster.kubectl(&["delete", "transport/embeddings"]).await;
    cluster.nothing_is_left().await;
}

async fn the_daemons_were_forbidden_nothing(cluster: &Cluster) {
    let daemons = "-l=app.kubernetes.io/name=laneway";
    let restarts = "-o=jsonpath={.items[*].status.containerStatuses[*].restartCount}";
    assert_eq!(cluster.kubectl(&["-n=laneway", "get", "pods", daemons, restarts]).await, "0 0 0 0");
    let logs = cluster.kubectl(&["-n=laneway", "logs", daemons, "--tail=-1", "--prefix"]).await;
    assert!(logs.contains("joined as") && logs.contains("leading"), "these are not the daemons' logs: {logs}");
    assert!(!logs.to_lowercase().contains("forbidden") && !logs.contains("panicked"), "{logs}");
}

async fn uninstalling_keeps_the_crds(cluster: &Cluster) {
    cluster.kubectl(&["apply", "-f", "tests/manifests/good/plain.yaml"]).await;
    cluster.helm(&["uninstall", "laneway"]).await;
    let installed = "daemonsets,deployments,csidrivers,clusterroles,clusterrolebindings,validatingadmissionpolicies";
    assert_eq!(cluster.kubectl(&["get", installed, "-A", "-l=app.kubernetes.io/name=laneway", "-o=name"]).await, "");
    assert_eq!(cluster.kubectl(&["get", "crds", "-o=name"]).await.matches(".laneway.dev").count(), CRDS);
    assert_eq!(cluster.kubectl(&["get", "transports", "-o=name"]).await.lines().count(), 1);
}
