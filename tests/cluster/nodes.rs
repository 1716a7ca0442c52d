//! What the operator does about Nodes, under the chart's service account.

use anyhow::ensure;
use laneway_tests::daemons::{Cluster, Setup};
use laneway_tests::{Outcome, wait};
use serde_json::{Value, json};

const TAINT: &str = "laneway.dev/rdma-not-ready";

async fn kubectl(cluster: &Cluster, args: &[&str]) -> String {
    Outcome::of(&mut cluster.api.kubectl(args)).await.success()
}

async fn await_object(cluster: &Cluster, object: &str, holds: impl Fn(&Value) -> bool) {
    wait::until(object, async || {
        let outcome = Outcome::of(&mut cluster.api.kubectl(&["get", object, "--ignore-not-found", "-o=json"])).await;
        let object = serde_json::from_str(&outcome.success()).unwrap_or_default();
        ensure!(holds(&object), "it is {object}");
        Ok(())
    })
    .await;
}

async fn await_node(cluster: &Cluster, name: &str, label: Value, is_tainted: bool) {
    await_object(cluster, &format!("node/{name}"), |node| {
        node["metadata"]["labels"]["laneway.dev/rdma-ready"] == label
            && node["spec"].to_string().contains(TAINT) == is_tainted
    })
    .await;
}

#[tokio::test]
async fn a_node_is_labelled_and_tainted_and_its_cordons_outlive_it() {
    let setup = Setup {
        chart: Some(&["--set=nodes.taint=true"]),
        operator_flags: &["--nodes=taint"],
        any_ports: true,
        ..Setup::default()
    };
    let mut cluster = Cluster::start_with(setup).await.unwrap();
    await_node(&cluster, "caller", json!("false"), false).await;

    cluster.sysfs = sysfs_with_a_port(&cluster.api.dir().join("sys"));
    cluster.add_node("gpu", 0).await.unwrap();
    await_node(&cluster, "gpu", json!("true"), false).await;
    kubectl(&cluster, &["taint", "node", "gpu", "theirs:NoSchedule"]).await;

    let kubeconfig = cluster.api.kubeconfig();
    let laneway = async |args: &[&str]| {
        let mut laneway = laneway_tests::command(laneway_tests::binary("laneway"));
        Outcome::of(laneway.args(args).arg("--kubeconfig").arg(&kubeconfig)).await.success()
    };
    laneway(&["cordon", "gpu"]).await;
    await_node(&cluster, "gpu", json!("false"), true).await;
    await_object(&cluster, "fabricnode/gpu", |it| it["metadata"]["ownerReferences"].is_null()).await;
    let status = laneway(&["status", "-A"]).await;
    assert!(
        status.starts_with("nodes\n  1 of 3 nodes are sick; 2 show no RDMA") && status.contains("cordoned"),
        "{status}"
    );
    the_operator_may_change_nothing_else(&cluster).await;

    // The second shows that the garbage collector has been round. Its agent lives on, and must leave nothing behind.
    cluster.remove_last_agent().await.unwrap();
    kubectl(&cluster, &["delete", "node/gpu"]).await;
    kubectl(&cluster, &["delete", "node/caller"]).await;
    wait::until("the agent to miss its Node", async || {
        let log = cluster.log("caller");
        ensure!(log.contains("cannot write FabricNode caller") && log.contains("\"caller\" not found"), "{log}");
        Ok(())
    })
    .await;
    await_object(&cluster, "fabricnode/caller", Value::is_null).await;
    let node = cluster.api.dir().join("node.json");
    std::fs::write(&node, json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "gpu"}}).to_string())
        .unwrap();
    kubectl(&cluster, &["create", "-f", node.to_str().unwrap()]).await;
    await_node(&cluster, "gpu", json!("false"), true).await;
    await_object(&cluster, "fabricnode/gpu", |it| it["spec"]["disabledPorts"].is_array()).await;

    laneway(&["uncordon", "gpu"]).await;
    await_object(&cluster, "fabricnode/gpu", |it| it["metadata"]["ownerReferences"][0]["kind"] == "Node").await;
    kubectl(&cluster, &["delete", "fabricnode/gpu"]).await;
    await_node(&cluster, "gpu", Value::Null, false).await;
}

async fn the_operator_may_change_nothing_else(cluster: &Cluster) {
    use kube::api::{Api, Patch, PatchParams};

    let client = laneway_tests::client(&cluster.kubeconfig("operator")).await;
    let nodes = Api::<k8s_openapi::api::core::v1::Node>::all(client.clone());
    let params = PatchParams::default().dry_run();
    nodes
        .patch("gpu", &params, &Patch::Merge(json!({"metadata": {"labels": {"laneway.dev/rdma-ready": null}}})))
        .await
        .unwrap();
    let taints = kubectl(cluster, &["get", "node/gpu", "-o=jsonpath={.spec.taints}"]).await;
    let evicting: Value = serde_json::from_str(&taints.replace("NoSchedule", "NoExecute")).unwrap();
    for patch in [
        json!({"metadata": {"labels": {"pool": "secret"}}}),
        json!({"metadata": {"annotations": {"k": "v"}}}),
        json!({"spec": {"unschedulable": true}}),
        json!({"spec": {"taints": []}}),
        json!({"spec": {"taints": evicting}}),
    ] {
        let error = nodes.patch("gpu", &params, &Patch::Merge(&patch)).await.unwrap_err().to_string();
        assert!(error.contains("may change only its own label and taint"), "{patch}: {error}");
    }
    // The lab's API server enforces the rights to owners, and so refuses this before the policy can.
    let owned = Patch::Merge(
        json!({"metadata": {"ownerReferences": [{"apiVersion": "v1", "kind": "Node", "name": "none", "uid": "none"}]}}),
    );
    let error = nodes.patch("gpu", &params, &owned).await.unwrap_err();
    assert!(error.to_string().contains("cannot set an ownerRef"), "{error}");
    let uncordon = Patch::Merge(json!({"spec": {"disabledPorts": null}}));
    let fabric_nodes = Api::<laneway_crds::FabricNode>::all(client);
    let patched = fabric_nodes.patch("gpu", &params, &uncordon).await.unwrap_err();
    for error in [patched, fabric_nodes.delete("gpu", &kube::api::DeleteParams::default()).await.unwrap_err()] {
        assert!(error.to_string().contains("the owners of a FabricNode"), "{error}");
    }
}

/// It is only read: no lane uses the port.
fn sysfs_with_a_port(root: &std::path::Path) -> std::path::PathBuf {
    let port = root.join("class/infiniband/mlx5_0/ports/1");
    let gid = "fe80:0000:0000:0000:0000:0000:0000:0001";
    for (file, text) in
        [("state", "4: ACTIVE"), ("link_layer", "InfiniBand"), ("lid", "0x1"), ("gids/0", gid), ("pkeys/0", "0xffff")]
    {
        std::fs::create_dir_all(port.join(file).parent().unwrap()).unwrap();
        std::fs::write(port.join(file), text).unwrap();
    }
    root.into()
}
