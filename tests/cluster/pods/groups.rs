//! Groups and ranks, with real pods. Those of examples/groups only carry their controllers' labels.

use std::collections::BTreeSet;

use anyhow::ensure;
use laneway_crds::{LaneSet, group_of};
use laneway_tests::pods::{Cluster, PATIENCE, TIMEOUT};
use laneway_tests::{lane_sets, repository, wait};
use serde_json::{Value, json};

async fn apply(cluster: &Cluster, objects: Vec<Value>) {
    let path = cluster.scratch.path().join("objects.json");
    std::fs::write(&path, json!({"apiVersion": "v1", "kind": "List", "items": objects}).to_string()).unwrap();
    cluster.kubectl(&["apply", "-f", path.to_str().unwrap()]).await;
}

/// Its processes join, and stay.
fn pod(name: &str, transport: &str, processes: u32, labels: Value) -> Value {
    let container = |rank| {
        json!({
            "name": format!("rank-{rank}"),
            "image": concat!("localhost/laneway:", env!("CARGO_PKG_VERSION")),
            "command": ["laneway", "bench", "--serve", "--transport", transport],
            "env": [{"name": "LOCAL_RANK", "value": format!("{rank}")}],
            "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
            "volumeMounts": [{"name": "laneway", "mountPath": "/run/laneway"}],
        })
    };
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "labels": labels}, "spec": {
        "securityContext": {"runAsNonRoot": true, "runAsUser": 65532, "seccompProfile": {"type": "RuntimeDefault"}},
        "terminationGracePeriodSeconds": 1,
        "containers": Vec::from_iter((0..processes).map(container)),
        "volumes": [{"name": "laneway", "csi": {"driver": "laneway.dev"}}],
    }})
}

fn prefixed(prefix: &str, labels: &[(&str, &str)]) -> Value {
    labels.iter().map(|(key, value)| (format!("{prefix}/{key}"), *value)).collect()
}

fn lws_pods(replica: u32, revision: &str) -> Vec<Value> {
    let of = |worker: u32| {
        let [group, index] = [replica, worker].map(|number| number.to_string());
        let labels = [
            ("name", "store"),
            ("template-revision-hash", revision),
            ("group-index", &group),
            ("worker-index", &index),
        ];
        let mut labels = prefixed("leaderworkerset.sigs.k8s.io", &labels);
        labels["apps.kubernetes.io/pod-index"] = json!(if worker == 0 { &group } else { &index });
        pod(&format!("store-{replica}-{worker}-{revision}"), "lws", 1, labels)
    };
    (0..3).map(of).collect()
}

fn jobset_labels(name: &str, attempt: &str, job: &str, [job_index, completion]: [&str; 2]) -> Value {
    let labels = [
        ("jobset-name", name),
        ("jobset-uid", name),
        ("restart-attempt", attempt),
        ("replicatedjob-name", job),
        ("job-index", job_index),
    ];
    let mut labels = prefixed("jobset.sigs.k8s.io", &labels);
    labels["batch.kubernetes.io/job-completion-index"] = json!(completion);
    labels
}

fn jobset_pods(attempt: &str) -> Vec<Value> {
    let of = |(job, index)| {
        pod(&format!("train-{job}-{index}-{attempt}"), "jobset", 1, jobset_labels("train", attempt, job, [index, "0"]))
    };
    [("ps", "0"), ("ps", "1"), ("trainer", "0")].map(of).into()
}

fn trainer_pods(job: &str) -> Vec<Value> {
    let of = |index| {
        let mut labels = jobset_labels(job, "0", "node", ["0", index]);
        labels["app"] = json!("laneway-torch");
        pod(&format!("{job}-node-0-{index}"), "trainer", 2, labels)
    };
    ["0", "1"].map(of).into()
}

fn ray_pods(cluster: &str) -> Vec<Value> {
    let of = |index: Option<&str>| {
        let (kind, group) = if index.is_some() { ("worker", "workers") } else { ("head", "headgroup") };
        let labels = [("cluster", cluster), ("node-type", kind), ("group", group)].into_iter();
        let mut labels =
            prefixed("ray.io", &Vec::from_iter(labels.chain(index.map(|it| ("worker-group-replica-index", it)))));
        labels["app"] = json!("laneway-ray");
        pod(&format!("{cluster}-{kind}{}", index.unwrap_or_default()), "ray", 1, labels)
    };
    [None, Some("0"), Some("1")].map(of).into()
}

/// Waits until so many groups are Ready, each with `each` lane sets of its own, and gives the UIDs of those.
async fn await_groups(cluster: &Cluster, groups: usize, each: usize) -> BTreeSet<Option<String>> {
    wait::within(PATIENCE, &format!("{groups} groups"), async || {
        let counts = "-o=jsonpath={.items[0].status['readyGroups','groups']} {.items[0].status.conditions[0].reason}";
        let counts = cluster.kubectl(&["get", "transports", counts]).await;
        ensure!(counts == format!("{groups} {groups} AllReady"), "{counts}");
        let mut list: Value = serde_json::from_str(&cluster.kubectl(&["get", "lanes", "-o=json"]).await)?;
        let sets: Vec<LaneSet> = serde_json::from_value(list["items"].take())?;
        assert!(sets.iter().all(|set| group_of(&set.spec.a.member) == group_of(&set.spec.b.member)));
        ensure!(sets.len() == groups * each && sets.iter().all(lane_sets::is_at_rest), "{} lane sets", sets.len());
        Ok(sets.into_iter().map(|set| set.metadata.uid).collect())
    })
    .await
}

async fn delete_all(cluster: &Cluster) {
    cluster.kubectl(&["delete", "transports,deployments,statefulsets,pods", "--all"]).await;
    cluster.no_objects("pods,transportmembers,lanesets").await;
}

pub async fn pods_with_each_controllers_labels_meet_only_their_own_group(cluster: &Cluster) {
    // Each later group starts while the earlier ones run, as a new revision or attempt may.
    for (example, each, groups) in [
        ("leaderworkerset", 3, vec![lws_pods(0, "old"), lws_pods(1, "old"), lws_pods(1, "new")]),
        ("jobset", 2, vec![jobset_pods("0"), jobset_pods("1")]),
        ("kubeflow-trainer", 6, vec![trainer_pods("finetune"), trainer_pods("other")]),
        ("kuberay", 3, vec![ray_pods("rollout"), ray_pods("other")]),
    ] {
        let text = std::fs::read_to_string(repository(&format!("examples/groups/{example}.yaml"))).unwrap();
        apply(cluster, vec![serde_yaml::from_str(text.split("\n---\n").next().unwrap()).unwrap()]).await;
        let mut sets = BTreeSet::new();
        for (pods, count) in groups.iter().zip(1..) {
            apply(cluster, pods.clone()).await;
            let before = std::mem::replace(&mut sets, await_groups(cluster, count, each).await);
            assert!(before.is_subset(&sets), "{example}: a new group has disturbed an old one");
        }
        let replaced = groups[groups.len() - 2].iter().map(|pod| pod["metadata"]["name"].as_str().unwrap());
        cluster.kubectl(&Vec::from_iter(["delete", "pods"].into_iter().chain(replaced))).await;
        assert!(await_groups(cluster, groups.len() - 1, each).await.is_subset(&sets));
        delete_all(cluster).await;
    }
}

pub async fn workloads_whose_ranks_do_not_start_at_zero_are_ready(cluster: &Cluster) {
    let role = |name| json!({"name": name, "replicas": 1, "selector": {"matchLabels": {"app": name}}});
    let mut spec = json!({"roles": [role("rolled"), role("shifted")], "fabric": {"providers": ["Tcp"]}});
    spec["roles"][0]["connectsTo"] = json!([{"role": "shifted"}]);
    let workload = |kind, name| {
        let pod = pod(name, "ranks", 1, json!({}));
        let template = json!({"metadata": {"labels": {"app": name}}, "spec": pod["spec"]});
        json!({"apiVersion": "apps/v1", "kind": kind, "metadata": {"name": name}, "spec": {"selector": {"matchLabels": {"app": name}}, "template": template}})
    };
    let (deployment, mut stateful_set) = (workload("Deployment", "rolled"), workload("StatefulSet", "shifted"));
    stateful_set["spec"]["ordinals"] = json!({"start": 5});
    let transport =
        json!({"apiVersion": "laneway.dev/v1alpha1", "kind": "Transport", "metadata": {"name": "ranks"}, "spec": spec});
    apply(cluster, vec![transport, deployment, stateful_set]).await;

    let await_ready_with = async |members: &str| {
        wait::within(PATIENCE, members, async || {
            let present = cluster.kubectl(&["get", "tm", "-o=jsonpath={.items[*].metadata.name}"]).await;
            let status = "-o=jsonpath={.status['members','lanes']} {.status.conditions[0].reason}";
            let status = cluster.kubectl(&["get", "transport/ranks", status]).await;
            ensure!(present == members && status == "2 2 AllReady", "{present}: {status}");
            Ok(())
        })
        .await;
    };
    await_ready_with("ranks.rolled.0 ranks.shifted.5").await;
    // As in a rolling update, the new pod joins before the old one leaves.
    let old = cluster.kubectl(&["get", "pods", "-l=app=rolled", "-o=name"]).await;
    cluster.kubectl(&["annotate", old.trim(), "controller.kubernetes.io/pod-deletion-cost=-1"]).await;
    cluster.kubectl(&["scale", "deployment/rolled", "--replicas=2"]).await;
    cluster.kubectl(&["rollout", "status", "deployment/rolled", TIMEOUT]).await;
    cluster.kubectl(&["wait", "--for=create", "tm/ranks.rolled.1", TIMEOUT]).await;
    cluster.kubectl(&["scale", "deployment/rolled", "--replicas=1"]).await;
    await_ready_with("ranks.rolled.1 ranks.shifted.5").await;
    delete_all(cluster).await;
}
