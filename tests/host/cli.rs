//! `validate`, and the commands that inspect and act on a cluster.

use std::fs::File;
use std::process::Stdio;

use anyhow::ensure;
use laneway_tests::dev::Dev;
use laneway_tests::{Outcome, binary, command, manifests, refusal_word, repository, wait};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;

use crate::job;

fn laneway(args: &[&str]) -> Command {
    let mut laneway = command(binary("laneway"));
    laneway.args(args);
    laneway
}

async fn validate(manifest: &str) -> Outcome {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, manifest).unwrap();
    Outcome::of(laneway(&["validate", "-o", "json", "-f"]).arg(file.path())).await
}

#[tokio::test]
async fn validate_refuses_each_bad_manifest_by_name() {
    for file in manifests("bad") {
        // From standard input, so that the file's own name is not in the message.
        let outcome = Outcome::of(laneway(&["validate", "-f", "-"]).stdin(File::open(&file).unwrap())).await;
        assert_eq!(outcome.stdout, "");
        outcome.refused(&refusal_word(&file));
    }
}

#[tokio::test]
async fn good_manifests_share_their_digests() {
    let mut digests = Vec::new();
    for file in manifests("good") {
        let all = Outcome::of(laneway(&["validate", "-ojson", "-f"]).arg(&file)).await.json();
        let text = Outcome::of(laneway(&["validate", "-f"]).arg(&file)).await.success();
        let both = ["configDigest", "fabricDigest"].map(|field| all[0][field].as_str().unwrap().to_owned());
        assert!(both.iter().all(|digest| digest.len() == 64 && text.contains(digest)), "{text}");
        digests.push(both);
    }
    assert!(digests.iter().all(|both| *both == digests[0]), "{digests:?}");
}

#[tokio::test]
async fn validate_counts_lane_sets_and_memory() {
    let all = validate(&job(3, "")).await.json();
    let per_peer = 2 * 8 * (16 + 64 + 4 + 4) * 1024;
    assert_eq!((&all[0]["name"], &all[0]["laneSets"]), (&json!("job"), &json!(3)));
    assert_eq!(all[0]["memoryPerMember"], json!({"ps": 3 * per_peer, "trainer": per_peer}));
    assert_eq!(validate("apiVersion: v1\nkind: ConfigMap").await.json(), json!([]));
}

#[tokio::test]
async fn validate_warns_above_what_has_been_measured_and_refuses_above_the_limit() {
    // With one slot the memory is no cause for a warning.
    let job = |trainers, more: &str| job(trainers, &format!("lanes: 1\n  slotsPerLane: 1\n  {more}"));
    assert_eq!(validate(&job(5120, "")).await.stderr, "");
    let large = validate(&job(5121, "")).await;
    assert!(large.code == Some(0) && large.stderr.contains("5121 lane sets"), "{large}");
    assert!(large.stderr.contains("laneRecords Unhealthy"), "{large}");
    validate(&job(32_769, "")).await.refused("may have 32768");
    let unhealthy = job(32_769, "laneRecords: Unhealthy");
    assert_eq!(validate(&unhealthy).await.stderr, "");
    validate(&unhealthy.replace(", replicas: 1}", "}")).await.refused("Unhealthy needs replicas");
}

#[tokio::test]
async fn validate_refuses_what_is_not_one_manifest_for_each_transport() {
    validate(&[job(1, ""), job(2, "")].join("---\n")).await.refused("declared twice");
    validate("spec: [").await.refused("not valid YAML");
    Outcome::of(&mut laneway(&["validate", "-f", "/nonexistent/job.yaml"])).await.refused("/nonexistent/job.yaml");
}

#[tokio::test]
async fn a_closed_pipe_ends_a_command_quietly() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut validate = laneway(&["validate", "-f"]);
    validate.arg(repository("tests/manifests/good/plain.yaml")).stdout(writer).stderr(Stdio::piped());
    let output = validate.spawn().unwrap().wait_with_output().await.unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
}

#[tokio::test]
async fn the_plugin_goes_by_kubectls_name() {
    let help = Outcome::of(command(binary("kubectl-laneway")).args(["lanes", "--help"])).await.success();
    assert!(help.contains("Usage: kubectl laneway lanes"), "{help}");
}

#[tokio::test]
async fn commands_say_when_there_is_no_cluster() {
    Outcome::of(&mut laneway(&["status"])).await.refused("--kubeconfig");

    // Bound but not listening, so that the port is nobody else's.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let address = socket.local_addr().unwrap();
    let kubeconfig = tempfile::NamedTempFile::new().unwrap();
    let contents = json!({
        "current-context": "c",
        "contexts": [{"name": "c", "context": {"cluster": "c"}}],
        "clusters": [{"name": "c", "cluster": {"server": format!("http://dev:secret@{address}")}}],
    });
    std::fs::write(&kubeconfig, contents.to_string()).unwrap();
    let lanes = async |args| Outcome::of(laneway(&["lanes", "--kubeconfig"]).arg(kubeconfig.path()).args(args)).await;
    lanes(["-n", "default"]).await.refused(&format!("cannot reach the cluster at {address}"));
    lanes(["--context", "elsewhere"]).await.refused("elsewhere");
}

#[tokio::test]
async fn transports_are_found_by_name_and_namespace() {
    let dev = Dev::start(&job(1, "").replace("{name: job}", "{name: job, namespace: ads}")).await;
    let run = async |args: &str| Outcome::of(&mut dev.laneway(&args.split(' ').collect::<Vec<_>>())).await;
    for verb in ["status", "lanes", "rebuild", "restart"] {
        run(&format!("{verb} job")).await.refused("no transport \"job\" in namespace \"default\"");
    }
    assert_eq!(run("status -o json").await.json(), json!([]));
    assert_eq!(run("lanes job -n ads -o json").await.json(), json!([]));
    let all = run("status -A -o json").await.json();
    assert_eq!([&all[0]["namespace"], &all[0]["epoch"], &all[0]["ready"]], [&json!("ads"), &json!(1), &json!(false)]);
    assert!(run("status job -n ads").await.success().contains("WaitingForMembers"));
}

#[tokio::test]
async fn lanes_shows_a_rebuild_and_a_restart_as_they_happen() {
    let dev = Dev::start(&job(1, "")).await;
    // A shard is the simplest member that stays.
    let _members = ["ps-0", "trainer-0"].map(|pod| dev.ps(pod, &["serve", "--transport", "job"]).spawn().unwrap());
    dev.ready_lane_sets(1).await;
    let lanes = async || Outcome::of(&mut dev.laneway(&["lanes", "job", "-o", "json"])).await.json();

    let before = lanes().await;
    assert_eq!(before.as_array().unwrap().len(), 2);
    let fields = ["lane", "epoch", "state", "provider"].map(|field| before[1][field].clone());
    assert_eq!(fields, [json!(1), json!(1), json!("Ready"), json!("Tcp")]);
    assert_eq!([&before[1]["ends"][0]["role"], &before[1]["ends"][1]["node"]], ["trainer", "node-0"]);
    assert!(before[1]["laneSet"].is_string() && before[1].get("lastError").is_some());
    let status = Outcome::of(&mut dev.laneway(&["status"])).await.success();
    assert!(status.contains("lanes         2 of 2 Ready") && status.contains("trainer-0"), "{status}");

    let mut watch = dev.laneway(&["lanes", "-w"]).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(watch.stdout.take().unwrap()).lines();
    let mut next = async || wait::done("a row", lines.next_line()).await.unwrap().unwrap();
    assert!(next().await.starts_with("TRANSPORT"));

    Outcome::of(&mut dev.laneway(&["rebuild", "job"])).await.success();
    let generation = |lane: &Value| lane["generation"].as_u64().unwrap();
    loop {
        let line = next().await;
        let row: Vec<_> = line.split_whitespace().collect();
        if row[3] == "0" && row[5].parse::<u64>().unwrap() > generation(&before[0]) && row[6] == "Ready" {
            break;
        }
    }

    Outcome::of(&mut dev.laneway(&["restart", "job"])).await.success();
    wait::until("the lanes of a new epoch", async || {
        let now = lanes().await;
        ensure!(now.as_array().unwrap().iter().all(|lane| lane["epoch"] == 2 && lane["state"] == "Ready"), "{now}");
        Ok(())
    })
    .await;
}

#[tokio::test]
async fn validate_warns_of_slots_that_pin_gigabytes() {
    let outcome = validate(&job(64, "lanes: 16\n  responseSlotSize: 64Mi")).await;
    assert!(outcome.stderr.contains("each member of role ps can pin 512.2 GiB of slots"), "{outcome}");
    outcome.success();
    assert_eq!(validate(&job(64, "")).await.stderr, "");
}

#[tokio::test]
async fn commands_go_through_https_proxy_to_any_cluster_but_one_on_this_machine() {
    let dev = Dev::start(&job(1, "")).await;
    let proxy = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let mut status = dev.laneway(&["status"]);
    status.env("HTTPS_PROXY", format!("http://{}", proxy.local_addr().unwrap()));
    status.env_remove("NO_PROXY").env_remove("no_proxy");
    assert!(Outcome::of(&mut status).await.success().contains("transport default/job"));

    let remote = dev.dir().join("remote");
    let kubeconfig = std::fs::read_to_string(dev.kubeconfig()).unwrap();
    std::fs::write(&remote, kubeconfig.replace("127.0.0.1", "cluster.invalid")).unwrap();
    let _proxied = status.env("KUBECONFIG", remote).spawn().unwrap();
    let (connection, _) = wait::done("the command to use the proxy", proxy.accept()).await.unwrap();
    let request = BufReader::new(connection).lines().next_line().await.unwrap().unwrap();
    assert!(request.starts_with(&format!("CONNECT cluster.invalid:{}", dev.api_port())), "{request}");
}
