//! An object that does not parse, such as one that a later release wrote before a rollback.

use anyhow::ensure;
use kube::ResourceExt;
use laneway::Member;
use laneway_tests::daemons::{Cluster, Role, Setup};
use laneway_tests::{Outcome, binary, command, wait};
use serde_json::json;

async fn start_job(cluster: &Cluster, name: &str) -> [Member; 2] {
    cluster.create_transport(name, [1; 2], json!({"requestTimeout": "2m"})).await.unwrap();
    let (caller, server) = tokio::join!(cluster.join(name, Role::Caller, 0), cluster.join(name, Role::Server, 0));
    let (caller, server) = (caller.unwrap(), server.unwrap());
    let requests = server.requests();
    std::thread::spawn(|| requests.for_each(|request| _ = request.reply(b"here")));
    assert_answers(&caller).await;
    [caller, server]
}

async fn assert_answers(caller: &Member) {
    assert_eq!(*caller.peer("server", 0).await.unwrap().call(0, b"").await.unwrap(), *b"here");
}

/// The operator then starts anew, and so must list it.
async fn make_unreadable(cluster: &mut Cluster, name: &str) {
    let object = format!("transport/{name}");
    Outcome::of(&mut cluster.api.kubectl(&["wait", &object, "--for=jsonpath={.status.active}"])).await.success();
    let patch = json!({"status": {"active": {"fabric": {"providers": ["NotYetInvented"]}}}}).to_string();
    let patch = ["patch", &object, "--subresource=status", "--type=merge", "--patch", &patch];
    Outcome::of(&mut cluster.api.kubectl(&patch)).await.success();
    cluster.restart_operator().await.unwrap();
}

#[tokio::test]
async fn a_transport_that_does_not_parse_is_reported_and_left_alone_and_other_jobs_go_on() {
    let mut cluster = Cluster::start_with(Setup { any_ports: true, ..Setup::default() }).await.unwrap();
    cluster.create_transport("unused", [1; 2], json!({})).await.unwrap();
    make_unreadable(&mut cluster, "unused").await;
    let [caller, _server] = start_job(&cluster, "later").await;
    let set = cluster.ready_lane_sets("later", 1).await.remove(0);
    let dirs = |node: &str| cluster.kubelet_dir(node);
    laneway_tests::records::await_complete(cluster.client.clone(), dirs).await;

    make_unreadable(&mut cluster, "later").await;
    cluster.kill_agent(Role::Server).await.unwrap();
    cluster.start_agent(Role::Server).unwrap();
    wait::until("both daemons to report it", async || {
        for log in [cluster.log("operator"), cluster.log("server")] {
            ensure!(log.contains("cannot read Transport default/later") && log.contains("NotYetInvented"), "{log}");
        }
        Ok(())
    })
    .await;

    let _others = start_job(&cluster, "other").await;
    assert_answers(&caller).await;
    assert_eq!(cluster.ready_lane_sets("later", 1).await[0].uid(), set.uid());
    let stored = Outcome::of(&mut cluster.api.kubectl(&["get", "transport/later", "-o=json"])).await.success();
    assert!(stored.contains("NotYetInvented"));
    let status =
        Outcome::of(command(binary("laneway")).args(["status", "--kubeconfig"]).arg(cluster.api.kubeconfig())).await;
    assert!(status.stderr.contains("cannot read Transport default/later"), "{status}");
    assert!(status.success().contains("transport default/other"));
}
