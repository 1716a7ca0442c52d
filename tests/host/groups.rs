//! `groupBy`, and a role that keeps its ranks while its pods terminate.

use anyhow::ensure;
use k8s_openapi::api::core::v1::Pod;
use laneway::ErrorKind::{Denied, RankTaken, Timeout};
use laneway::Member;
use laneway_crds::Transport;
use laneway_tests::dev::Dev;
use laneway_tests::{Outcome, wait};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::rig::{
    api, assert_echoes, await_ready_lanes, echo, end_agent, ended, fails, job_of, join, joining, merge, peer,
};

const POD_INDEX: &str = "apps.kubernetes.io/pod-index";

async fn label(dev: &Dev, pod: &str, labels: Value) {
    merge(&api::<Pod>(dev), pod, json!({"metadata": {"labels": labels}})).await;
}

async fn assert_meet(trainer: &Member, ps: &Member) {
    let to_ps = peer(trainer, "ps", 0).await;
    assert_eq!(to_ps.id(), ps.id());
    assert_echoes(&to_ps).await;
}

#[tokio::test]
async fn members_meet_only_their_own_group_and_stay_in_it() {
    for records in ["All", "Unhealthy"] {
        let manifest = crate::job(3, &format!("groupBy: [attempt]\n  laneRecords: {records}"))
            .replace("replicas: 1", "replicas: 2");
        let dev = Dev::start_with(&manifest, None, |dev| _ = dev.arg("--nodes=1")).await;
        let transports = api::<Transport>(&dev);
        let mut roles = transports.get("job").await.unwrap().spec.roles;
        roles.iter_mut().for_each(|role| role.replicas = Some(1));
        merge(&transports, "job", json!({"spec": {"roles": roles}})).await;
        label(&dev, "ps-1", json!({"attempt": "1", POD_INDEX: "0"})).await;
        // Without an index, it takes the lowest that is free in its own group.
        label(&dev, "trainer-1", json!({"attempt": "1", POD_INDEX: null})).await;
        label(&dev, "trainer-2", json!({"attempt": null})).await;
        fails(joining(&dev, "trainer-2").await, Denied, false, "lacks the label attempt");

        let mut groups = Vec::new();
        for index in 0..2 {
            let (ps, trainer) =
                (join(&dev, &format!("ps-{index}")).await, join(&dev, &format!("trainer-{index}")).await);
            assert_eq!([ps.rank(), trainer.rank()], [0; 2]);
            echo(&ps);
            assert_meet(&trainer, &ps).await;
            groups.push((trainer, ps));
        }
        await_ready_lanes(&dev, 4).await;
        wait::until("both groups to be Ready", async || {
            let status = Outcome::of(&mut dev.laneway(&["status", "job"])).await.success();
            ensure!(status.contains("groups        2 of 2 Ready") && status.matches("ps-0.g").count() == 2, "{status}");
            Ok(())
        })
        .await;
        let top = Outcome::of(&mut dev.laneway(&["top", "--interval=100ms", "-o=json"])).await.json();
        assert_eq!(top.as_array().unwrap().iter().filter(|member| member["group"].is_string()).count(), 4);

        // The next agent has no record to go by.
        label(&dev, "ps-0", json!({"attempt": "1"})).await;
        dev.await_records().await;
        for entry in std::fs::read_dir(dev.kubelet_dir("node-0").join("plugins/laneway.dev/state")).unwrap().flatten() {
            if entry.file_name().to_string_lossy().starts_with("member-") {
                let _ = std::fs::remove_file(entry.path());
            }
        }
        end_agent(&dev, 0, Signal::KILL).await;
        for (trainer, ps) in &groups {
            assert_meet(trainer, ps).await;
        }
    }
}

#[tokio::test]
async fn a_terminating_pod_of_a_role_that_asks_for_it_keeps_its_rank_until_it_leaves_or_its_time_is_up() {
    let trainers = "replicas: 3, keepRankWhileTerminating: true, connectsTo: [{role: ps}]";
    let dev = Dev::start(&job_of(&[("ps", "replicas: 1"), ("trainer", trainers)])).await;
    let (ps, holder) = (join(&dev, "ps-0").await, join(&dev, "trainer-0").await);
    echo(&ps);
    let terminate = async |pod, deadline: &str| {
        merge(&api::<Pod>(&dev), pod, json!({"metadata": {"deletionTimestamp": deadline}})).await;
    };
    terminate("trainer-0", "2999-01-01T00:00:00Z").await;
    for pod in ["trainer-1", "trainer-2"] {
        label(&dev, pod, json!({POD_INDEX: "0"})).await;
    }
    wait::until("its successor to be told why it waits", async || {
        let error = joining(&dev, "trainer-1").timeout(crate::rig::SHORT).await.unwrap_err();
        assert_eq!(error.kind(), Timeout, "{error}");
        ensure!(error.to_string().contains("pod trainer-0 is terminating"), "{error}");
        Ok(())
    })
    .await;
    let drain = async {
        assert_echoes(&peer(&holder, "ps", 0).await).await;
        holder.close();
    };
    let (successor, ()) = tokio::join!(join(&dev, "trainer-1"), drain);
    assert_eq!(successor.rank(), 0);

    terminate("trainer-1", "2020-01-01T00:00:00Z").await;
    let third = join(&dev, "trainer-2").await;
    fails(ended(&successor).await, RankTaken, false, "replaced by a process of pod trainer-2");
    assert_echoes(&peer(&third, "ps", 0).await).await;
}
