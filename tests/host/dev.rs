//! `laneway dev`: what it makes, how it follows its file, and how it treats its processes.

use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::Path;

use anyhow::ensure;
use k8s_openapi::api::core::v1::Pod;
use kube::api::ListParams;
use kube::{Api, ResourceExt};
use laneway_crds::{Epoch, Transport};
use laneway_tests::dev::Dev;
use laneway_tests::{Outcome, binary, command, wait};
use rustix::process::{Pid, Signal, kill_process};

use crate::job;

#[tokio::test]
async fn each_pod_gets_a_node_and_a_socket_in_the_order_of_the_roles() {
    let dev = Dev::start(&job(2, "")).await;
    assert_eq!(placement(&dev).await, ["ps-0 node-0", "trainer-0 node-1", "trainer-1 node-2"]);
    for pod in ["ps-0", "trainer-0", "trainer-1"] {
        assert!(dev.socket(pod).metadata().unwrap().file_type().is_socket());
    }
    assert_eq!(dev.kubeconfig().metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert_eq!(program(dev.agent_pid(2)).as_deref(), Some("laneway-agent"));
    assert_eq!(program(dev.operator_pid()).as_deref(), Some("laneway-operator"));
    assert_eq!(epoch(&dev).await, Some(Epoch(1)));
}

#[tokio::test]
async fn pods_are_dealt_out_to_a_given_number_of_nodes() {
    let dev = Dev::start_with(&job(2, ""), None, |dev| _ = dev.args(["--nodes", "2"])).await;
    assert_eq!(placement(&dev).await, ["ps-0 node-0", "trainer-0 node-1", "trainer-1 node-0"]);
}

#[tokio::test]
async fn edits_are_followed_and_a_bad_one_changes_nothing() {
    let dev = Dev::start(&job(1, "")).await;
    dev.edit(&job(2, "lanes: 0"));
    said(&dev, "nothing has changed", 1).await;
    assert!(dev.log().contains("lanes"), "{}", dev.log());
    assert_eq!((placement(&dev).await.len(), epoch(&dev).await), (2, Some(Epoch(1))));

    dev.edit(&job(2, "lanes: 3"));
    said(&dev, "\napplied", 1).await;
    assert!(dev.socket("trainer-1").exists());
    wait::until("a new epoch", async || {
        ensure!(epoch(&dev).await == Some(Epoch(2)));
        Ok(())
    })
    .await;

    dev.edit(&job(1, "lanes: 3"));
    said(&dev, "\napplied", 2).await;
    assert_eq!(placement(&dev).await, ["ps-0 node-0", "trainer-0 node-1"]);
    assert!(!dev.dir().join("trainer-1").exists());
}

#[tokio::test]
async fn killed_daemons_come_back_and_serve_the_same_sockets() {
    let dev = Dev::start(&job(1, "")).await;
    let daemons = || [dev.agent_pid(0), dev.operator_pid()];
    for _ in 0..3 {
        let old = daemons();
        old.into_iter().for_each(|pid| kill_process(pid, Signal::KILL).unwrap());
        wait::until("new daemons", async || {
            ensure!(daemons().iter().all(|pid| !old.contains(pid)));
            Ok(())
        })
        .await;
    }
    serves_a_job(&dev).await;
}

#[tokio::test]
async fn a_daemon_that_keeps_crashing_is_held_back() {
    let dev = Dev::start(&job(1, "")).await;
    for _ in 0..3 {
        let old = dev.agent_pid(0);
        kill_process(old, Signal::USR1).unwrap();
        wait::until("a new agent", async || {
            ensure!(dev.agent_pid(0) != old);
            Ok(())
        })
        .await;
    }
    let log = dev.log();
    let delays: Vec<_> = log.lines().filter_map(|line| line.strip_prefix("starting it again in ")).collect();
    assert_eq!(delays, ["0 ms", "250 ms", "500 ms"], "{log}");
}

#[tokio::test]
async fn no_daemon_outlives_dev_however_it_ends() {
    for signal in [Signal::INT, Signal::TERM, Signal::KILL] {
        let mut dev = Dev::start(&job(1, "")).await;
        let daemons = [dev.operator_pid(), dev.agent_pid(0), dev.agent_pid(1)];
        let status = dev.end(signal).await;
        if signal != Signal::KILL {
            assert!(status.success() && !dev.kubeconfig().exists() && !dev.dir().join("ps-0").exists(), "{status}");
        }
        wait::until("the daemons to end", async || {
            ensure!(daemons.map(program) == [None, None, None]);
            Ok(())
        })
        .await;
    }
}

#[tokio::test]
async fn a_long_directory_serves_one_dev_at_a_time_and_can_be_used_again() {
    let temp = tempfile::tempdir().unwrap();
    let dir = temp.path().join("a long name ".repeat(12));
    let mut first = Dev::start_with(&job(2, ""), Some(&dir), |_| {}).await;
    start_in(&binary("laneway"), &dir).await.refused("another `laneway dev` is using");
    std::fs::write(dir.join("ps-0/notes"), "the user's").unwrap();
    first.end(Signal::KILL).await;

    let second = Dev::start_with(&job(1, ""), Some(&dir), |_| {}).await;
    assert!(dir.join("ps-0/notes").exists());
    assert!(!dir.join("trainer-1").exists() && !dir.join("node-2/agent.pid").exists());
    serves_a_job(&second).await;
}

#[tokio::test]
async fn a_kubeconfig_that_dev_did_not_write_is_left_alone() {
    let dir = tempfile::tempdir().unwrap();
    std::fs::write(dir.path().join("kubeconfig"), "precious").unwrap();
    start_in(&binary("laneway"), dir.path()).await.refused("choose another --dir");
    assert_eq!(std::fs::read_to_string(dir.path().join("kubeconfig")).unwrap(), "precious");
}

#[tokio::test]
async fn a_daemon_that_cannot_start_is_reported_with_its_own_words() {
    // Beside the real programs, so that a link will do.
    let bin = tempfile::tempdir_in(binary("laneway").parent().unwrap()).unwrap();
    for name in ["laneway", "laneway-operator"] {
        std::fs::hard_link(binary(name), bin.path().join(name)).unwrap();
    }
    let (laneway, dir) = (bin.path().join("laneway"), tempfile::tempdir().unwrap());
    start_in(&laneway, dir.path()).await.refused("laneway-agent is missing");

    std::fs::hard_link(binary("laneway-ps"), bin.path().join("laneway-agent")).unwrap();
    start_in(&laneway, dir.path()).await.refused("unexpected argument '--node-name'");
}

async fn start_in(laneway: &Path, dir: &Path) -> Outcome {
    let manifest = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&manifest, job(1, "")).unwrap();
    Outcome::of(command(laneway).args(["dev", "-f"]).arg(manifest.path()).arg("--dir").arg(dir)).await
}

async fn serves_a_job(dev: &Dev) {
    let _shard = dev.ps("ps-0", &["serve", "--transport", "job"]).spawn().unwrap();
    let mut load = dev.ps("trainer-0", &["load", "--transport", "job", "--shards", "1", "--rounds", "4"]);
    assert!(Outcome::of(&mut load).await.success().contains("checked"));
}

async fn said(dev: &Dev, words: &str, times: usize) {
    wait::until(words, async || {
        ensure!(dev.log().matches(words).count() == times, dev.log());
        Ok(())
    })
    .await;
}

async fn placement(dev: &Dev) -> Vec<String> {
    let pods = Api::<Pod>::all(dev.client()).list(&ListParams::default()).await.unwrap();
    pods.into_iter().map(|pod| format!("{} {}", pod.name_any(), pod.spec.unwrap().node_name.unwrap())).collect()
}

async fn epoch(dev: &Dev) -> Option<Epoch> {
    Api::<Transport>::default_namespaced(dev.client()).get("job").await.unwrap().status?.epoch
}

/// The program that a process runs, or `None` once it has ended.
fn program(pid: Pid) -> Option<String> {
    Some(std::fs::read_link(format!("/proc/{pid}/exe")).ok()?.file_name()?.to_str()?.to_owned())
}
