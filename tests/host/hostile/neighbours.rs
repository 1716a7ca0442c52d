//! What a member could do to a neighbour without breaking a rule of the rings: take its identity, use up the agent's
//! descriptors, or hand the agent a file that never answers.

use std::process::Stdio;

use anyhow::{Context, ensure};
use kube::api::{ObjectMeta, PostParams};
use laneway_crds::{TransportMember, member_name};
use laneway_ipc::message::{Incarnation, Refusal, ToAgent, ToMember};
use laneway_ipc::ring::Rings;
use laneway_ipc::{BlockId, BlockKind};
use laneway_tests::dev::Dev;
use laneway_tests::{command, wait};
use rustix::fs::{Mode, OFlags};
use rustix::process::{Resource, Rlimit, Signal, getrlimit, prlimit};
use serde_json::json;
use tokio::io::AsyncReadExt;

use super::rogue::{Rogue, Socket};
use super::{DEN, FOREIGN};
use crate::job;
use crate::rig::{PS, Pair, api, assert_echoes, echo, end_agent, job_of, join, lineage, merge, noise, peer};

#[tokio::test]
async fn a_member_can_neither_pass_for_a_peer_nor_have_it_taken_for_gone() {
    let roles =
        [("ps", "replicas: 2"), ("trainer", "connectsTo: [{role: ps}, {role: rogue}]"), ("rogue", "replicas: 1")];
    let dev = Dev::start(&job_of(&roles)).await;
    let (ps, trainer) = (join(&dev, "ps-0").await, join(&dev, "trainer-0").await);
    echo(&ps);
    let to_ps = peer(&trainer, "ps", 0).await;
    let before = lineage(&dev.ready_lane_sets(1).await[0]);
    let members = api::<TransportMember>(&dev);
    let victim = members.get("job.ps.0").await.unwrap();

    let stolen: Incarnation = victim.spec.incarnation.parse().unwrap();
    let mut impostor = Socket::joining_as(&dev, "job", stolen, &Rings::create().unwrap().1).await;
    assert!(impostor.refusal().await.contains("its incarnation is that of job.ps.0"));

    // An agent of release 0.1.0 would have let it in.
    let name = member_name("job", "rogue", 0);
    let metadata = ObjectMeta { name: Some(name.clone()), labels: victim.metadata.labels, ..ObjectMeta::default() };
    let spec = laneway_crds::TransportMemberSpec { role: "rogue".into(), node: "node-3".into(), ..victim.spec };
    members.create(&PostParams::default(), &TransportMember { metadata, spec }).await.unwrap();
    wait::until("the operator to pair it", async || {
        ensure!(crate::rig::list(&api::<laneway_crds::LaneSet>(&dev)).await.len() == 2, "it has not");
        Ok(())
    })
    .await;
    merge(&members, &name, json!({"spec": {"phase": "Gone"}})).await;

    // The trainer's agent hears of this one after all that.
    let later = join(&dev, "ps-1").await;
    echo(&later);
    assert_echoes(&peer(&trainer, "ps", 1).await).await;
    assert_echoes(&to_ps).await;
    assert!(dev.ready_lane_sets(2).await.iter().any(|set| lineage(set) == before));
}

#[tokio::test]
async fn a_namespace_is_refused_past_its_share_of_descriptors_and_its_neighbour_goes_on() {
    let den = DEN.replace("{name: den}", "{name: den, namespace: greedy}");
    let dev = Dev::start_with(&format!("{}---{den}", job(2, "")), None, |dev| _ = dev.arg("--nodes=1")).await;
    // The next agent inherits it.
    prlimit(dev.pid(), Resource::Nofile, Rlimit { current: Some(512), maximum: Some(512) }).unwrap();
    end_agent(&dev, 0, Signal::TERM).await;
    let pair = Pair::on(dev).await;
    echo(&pair.ps);
    let before = lineage(&pair.dev.ready_lane_sets(1).await[0]);

    // Each waits for a Transport that never comes.
    let mut waiting = Vec::new();
    let reason = loop {
        let incarnation = Incarnation(fastrand::u64(..));
        let mut socket = Socket::joining_as(&pair.dev, "none", incarnation, &Rings::create().unwrap().1).await;
        match socket.next(Some).await.0 {
            ToMember::Refused { refusal: Refusal::LimitExceeded, reason } => break reason,
            _ => waiting.push(socket),
        }
    };
    assert!(reason.contains("namespace \"greedy\"") && reason.contains("RLIMIT_NOFILE"), "{reason}");
    let _silent =
        Vec::from_iter((0..500).map_while(|_| laneway_ipc::socket::connect(&pair.dev.socket("rogue-0")).ok()));

    let body = noise(1, 20 << 20);
    assert!(*pair.to_ps.call(0, &body).await.unwrap() == *body);
    let newcomer = join(&pair.dev, "trainer-1").await;
    assert_echoes(&peer(&newcomer, "ps", 0).await).await;
    assert!(pair.dev.ready_lane_sets(2).await.iter().any(|set| lineage(set) == before));
}

#[tokio::test]
async fn an_agent_that_is_out_of_descriptors_fails_the_operation_and_keeps_the_lanes() {
    let pair = Pair::patient("").await;
    echo(&pair.ps);
    let before = lineage(&pair.dev.ready_lane_sets(1).await[0]);
    let export = pair.trainer.export(pair.trainer.alloc(64).unwrap(), laneway::Access::READ).unwrap();
    let (agent, maximum) = (Some(pair.dev.agent_pid(PS)), getrlimit(Resource::Nofile).maximum);
    let usual = prlimit(agent, Resource::Nofile, Rlimit { current: Some(3), maximum }).unwrap();

    let new_block = pair.ps.alloc(32 << 20).unwrap();
    let error = pair.ps.read(export.handle(), new_block.slice(0..64), 0).await.unwrap_err();
    assert!(error.to_string().contains("Too many open files"), "{error}");
    assert_echoes(&pair.to_ps).await;
    prlimit(agent, Resource::Nofile, usual).unwrap();
    pair.ps.read(export.handle(), pair.ps.alloc(64 << 20).unwrap().slice(0..64), 0).await.unwrap();
    assert_eq!(lineage(&pair.dev.ready_lane_sets(1).await[0]), before);
}

#[tokio::test]
async fn a_file_whose_file_system_never_answers_holds_up_nobody() {
    let dir = tempfile::tempdir().unwrap();
    let script = r#"exec 3<>/dev/fuse
        mount --internal-only --no-canonicalize -t fuse -o fd=3,rootmode=40000,user_id=0,group_id=0 silent "$0"
        echo; exec cat"#;
    let mut server = command("unshare");
    server.args(["--user", "--map-root-user", "--mount", "sh", "-ec", script]).arg(dir.path());
    let mut server = server.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    server.stdout.take().unwrap().read_u8().await.context("cannot mount a FUSE file system").unwrap();
    let path = format!("/proc/{}/root{}", server.id().unwrap(), dir.path().display());
    let file = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).unwrap();

    let dev = Dev::start_with(DEN, None, |dev| _ = dev.arg("--nodes=1")).await;
    let victim = laneway::join("den").socket(dev.socket("victim-0")).local_rank(0).await.unwrap();
    echo(&victim);
    let mut socket = Rogue::connected(&dev).await.socket;
    socket.send(&ToAgent::AddBlock { id: BlockId(0), len: 4096, kind: BlockKind::DmaBuf }, Some(&file)).await;
    assert!(socket.refusal().await.contains(FOREIGN));
    let decent =
        laneway::join("den").socket(dev.socket("rogue-0")).local_rank(0).timeout(wait::PATIENCE).await.unwrap();
    assert_echoes(&peer(&decent, "victim", 0).await).await;
}
