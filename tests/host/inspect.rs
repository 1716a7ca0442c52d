//! The commands that find out what is wrong with a job, and act on a part of it.

use anyhow::ensure;
use laneway_crds::Transport;
use laneway_tests::dev::Dev;
use laneway_tests::{Outcome, binary, command, wait};
use serde_json::{Value, json};

use crate::job;
use crate::rig::{Pair, api, lineage, merge};
use crate::traffic::{TRAINERS, Traffic};

async fn run(dev: &Dev, args: &str) -> Outcome {
    Outcome::of(&mut dev.laneway(&args.split(' ').collect::<Vec<_>>())).await
}

#[tokio::test]
async fn status_names_the_pod_that_never_joined_and_draws_the_lanes_that_are_up() {
    let pair = Pair::on(Dev::start(&job(2, "")).await).await;
    pair.dev.ready_lane_sets(1).await;
    let status = run(&pair.dev, "status job").await.success();
    assert!(status.contains("Likeliest cause: pod trainer-1 of role trainer has not joined: it runs"), "{status}");
    assert!(status.contains("\n  trainer-0  .\n") && !status.contains('\x1b'), "{status}");
    let pods = &run(&pair.dev, "status -o json").await.json()[0]["unjoinedPods"];
    assert_eq!((pods.as_array().unwrap().len(), &pods[0]["pod"]), (1, &json!("trainer-1")));
}

#[tokio::test]
async fn lanes_are_listed_and_rebuilt_by_node_and_by_number() {
    let dev = Dev::start_with(&job(TRAINERS, ""), None, |dev| _ = dev.env("LANEWAY_LANE_TIMEOUT", "10s")).await;
    let traffic = Traffic::start(&dev).await;
    let count = async |args| run(&dev, args).await.json().as_array().unwrap().len();
    assert_eq!([count("lanes -ojson --node node-2").await, count("lanes -ojson --not-ready").await], [2, 0]);
    let sets = dev.ready_lane_sets(3).await;
    let names: Vec<_> = sets.iter().map(|set| set.metadata.name.clone().unwrap()).collect();
    let wide = run(&dev, "lanes -o wide").await.success();
    assert!(wide.contains("node-1,node-0") && wide.contains(&names[2]), "{wide}");

    run(&dev, "rebuild job --node node-9").await.refused("no lane with node=node-9");
    run(&dev, "rebuild job --node node-1").await.success();
    run(&dev, &format!("rebuild job --lane-set {} --lane 1", names[2])).await.success();
    wait::until("just those lanes to be rebuilt", async || {
        let sets = dev.ready_lane_sets(3).await;
        let generations: Vec<_> = sets.iter().flat_map(|set| lineage(set).1).map(|generation| generation.0).collect();
        ensure!(generations == [2, 2, 1, 1, 1, 2], "{generations:?}");
        Ok(())
    })
    .await;
    traffic.finish().await;
}

#[tokio::test]
async fn top_shows_who_calls_and_who_serves() {
    let dev = Dev::start(&job(TRAINERS, "")).await;
    let traffic = Traffic::start(&dev).await;
    wait::until("a reading in which every member is busy", async || {
        let rows = run(&dev, "top job --interval 200ms -o json").await.json();
        let rises = |row: usize, field| rows[row][field].as_f64().is_some_and(|value| value > 0.0);
        assert!(rows[0]["role"] == "ps" && !rises(0, "callsPerSecond") && rows[0]["p50Seconds"].is_null(), "{rows}");
        ensure!(
            rises(0, "servedPerSecond") && (1..=3).all(|row| rises(row, "callsPerSecond") && rises(row, "p99Seconds")),
            "{rows}"
        );
        Ok(())
    })
    .await;
    assert!(run(&dev, "top --interval 100ms").await.success().contains("trainer-2"));
    traffic.finish().await;
}

#[tokio::test]
async fn a_report_has_the_objects_and_metrics_and_no_secret() {
    let pair = Pair::start("").await;
    let (dev, file) = (&pair.dev, pair.dev.dir().join("report.tar.gz"));
    merge(&api::<Transport>(dev), "job", json!({"metadata": {"annotations": {"example.com/key": "hunter2"}}})).await;
    let hash = dev.ready_lane_sets(1).await[0].report(laneway_crds::Side::A, 0).unwrap().secret_hash.clone().unwrap();
    let report = format!("report --file {}", file.display());
    run(dev, &report).await.success();
    run(dev, &report).await.refused("exists");

    let all = Outcome::of(command("tar").arg("-xOzf").arg(&file)).await.success();
    for wanted in [
        "\"kind\": \"LaneSet\"",
        "\"kind\": \"FabricNode\"",
        "EpochStarted",
        "laneway_agent_info{node=\"node-1\"",
        "trainer-0  .",
    ] {
        assert!(all.contains(wanted), "{wanted} is not in: {all}");
    }
    let kubeconfig = std::fs::read_to_string(dev.kubeconfig()).unwrap();
    let token = kubeconfig.split(|c: char| !c.is_ascii_hexdigit()).max_by_key(|word| word.len()).unwrap();
    assert!(token.len() >= 16 && ["hunter2", &hash, token].iter().all(|secret| !all.contains(secret)), "{all}");
}

#[tokio::test]
async fn cordon_names_what_it_cannot_find() {
    let dev = Dev::start(&job(1, "")).await;
    run(&dev, "cordon node-7").await.refused("no FabricNode \"node-7\"");
    assert!(run(&dev, "cordon node-0/mlx5_0").await.stderr.contains("NODE/DEVICE/PORT"));
}

#[tokio::test]
async fn daemons_log_json_when_asked() {
    let dev = Dev::start_with(&job(1, ""), None, |dev| _ = dev.env("LANEWAY_LOG_FORMAT", "json")).await;
    let pair = Pair::on(dev).await;
    let log = std::fs::read_to_string(pair.dev.dir().join("node-0/agent.log")).unwrap();
    let lines: Vec<Value> =
        log.split_inclusive('\n').filter(|it| it.ends_with('\n')).map(|it| serde_json::from_str(it).unwrap()).collect();
    assert!(lines.iter().any(|line| line["message"] == "joined as ps-0" && line["span"]["pod"] == "ps-0"), "{log}");
}

#[tokio::test]
async fn the_command_and_the_plugin_need_no_verbs_library_and_complete_in_shells_and_for_kubectl() {
    let plugin = binary("kubectl-laneway");
    for program in [&binary("laneway"), &plugin] {
        let libraries = Outcome::of(command("ldd").arg(program)).await.success();
        assert!(
            libraries.contains("libc.") && !libraries.contains("verbs") && !libraries.contains("rdma"),
            "{libraries}"
        );
    }
    assert!(Outcome::of(command(&plugin).args(["completion", "bash"])).await.success().contains("--not-ready"));
    let complete = async |words: &[&str]| {
        Outcome::of(command(&plugin).arg0("kubectl_complete-laneway").args(words)).await.success()
    };
    assert_eq!([complete(&["reb"]).await, complete(&["lanes", "--not"]).await], ["rebuild\n", "--not-ready\n"]);
}
