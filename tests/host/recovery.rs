//! Edits, restarts and outages under [`Traffic`], which fails a test if any call fails or runs twice.
//!
//! Node 0 has the shard, and node N+1 has trainer N.

use std::fs::File;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use futures::{StreamExt, TryStreamExt};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::events::v1::Event;
use kube::api::{DeleteParams, ListParams, ObjectMeta, PostParams, WatchEvent, WatchParams};
use kube::{Api, ResourceExt};
use laneway::ErrorKind::{Denied, PeerGone, Timeout};
use laneway_crds::condition::{ACCEPTED, READY, reason};
use laneway_crds::{
    Epoch, FabricNode, LaneSet, LaneState, Side, Transport, TransportExt, TransportMember, agent_lease_name,
};
use laneway_tests::dev::Dev;
use laneway_tests::{binary, command, wait};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;
use tokio::process::Child;

use crate::rig::{
    Pair, Stopped, api, assert_echoes, condition, echo, end_agent, ended, fails, join, joining, laneway, lineage, list,
    merge, next_request, peer, pid_of,
};
use crate::traffic::{TRAINERS, Traffic};

const SETS: usize = TRAINERS as usize;
const DAEMONS: &str = "laneway-system";

async fn start() -> (Dev, Traffic) {
    let dev = Dev::start(&crate::job(TRAINERS, "")).await;
    let traffic = Traffic::start(&dev).await;
    (dev, traffic)
}

/// Waits until all lanes are Ready and `holds` is true of each lane set, given with its trainer's rank as the index.
async fn settled(dev: &Dev, what: &str, holds: impl Fn(usize, &LaneSet) -> bool) -> Vec<LaneSet> {
    wait::until(what, async || {
        let mut sets = dev.ready_lane_sets(SETS).await;
        sets.sort_by_key(|set| set.spec.a.rank);
        let other = sets.iter().enumerate().find(|(rank, set)| !holds(*rank, set));
        ensure!(other.is_none(), "{other:?}");
        Ok(sets)
    })
    .await
}

async fn lane_sets(dev: &Dev) -> Vec<LaneSet> {
    settled(dev, "the lane sets", |_, _| true).await
}

async fn in_epoch(dev: &Dev, epoch: u32) -> Vec<LaneSet> {
    settled(dev, &format!("epoch {epoch}"), |_, set| set.spec.epoch == Epoch(epoch)).await
}

/// Whether it is the same object, with every lane in a later generation.
fn is_rebuilt(before: &LaneSet, now: &LaneSet) -> bool {
    let mut lanes = before.spec.lanes.iter().zip(&now.spec.lanes);
    before.uid() == now.uid() && lanes.all(|(before, now)| now.generation > before.generation)
}

fn leases(dev: &Dev) -> Api<Lease> {
    Api::namespaced(dev.client(), DAEMONS)
}

async fn leads(leases: &Api<Lease>, operator: Pid) {
    wait::until("an operator to lead", async || {
        let holder = leases.get("laneway-operator").await?.spec.and_then(|spec| spec.holder_identity);
        ensure!(holder.as_ref().is_some_and(|it| it.ends_with(&format!("_{}", operator.as_raw_pid()))), "{holder:?}");
        Ok(())
    })
    .await;
}

fn another_operator(dev: &Dev, namespace: &str) -> Child {
    let log = File::create(dev.dir().join("another-operator.log")).unwrap();
    let mut operator = command(binary("laneway-operator"));
    operator.args(["--namespace", namespace]).env("KUBECONFIG", dev.kubeconfig()).stderr(log).spawn().unwrap()
}

#[tokio::test]
async fn editing_lanes_slots_or_fabric_settings_starts_an_epoch_and_fails_no_call() {
    let (dev, traffic) = start().await;
    let to_ps = peer(&traffic.trainers[0], "ps", 0).await;
    let edits = [
        (crate::job(TRAINERS, "lanes: 5"), 5, 16 << 10),
        (crate::job(TRAINERS, "lanes: 1\n  slotsPerLane: 2"), 1, 16 << 10),
        (crate::job(TRAINERS, "requestSlotSize: 4Ki\n  responseSlotSize: 4Ki"), 2, 4 << 10),
        (crate::job(TRAINERS, "requestSlotSize: 256Ki"), 2, 256 << 10),
        (crate::job(TRAINERS, "requestSlotSize: 256Ki").replace("[Tcp]", "[Tcp], trafficClass: 96"), 2, 256 << 10),
    ];
    for (epoch, (manifest, lanes, slot_size)) in (2..).zip(edits) {
        dev.edit(&manifest);
        assert!(in_epoch(&dev, epoch).await.iter().all(|set| set.spec.lanes.len() == lanes));
        traffic.flows().await;
        assert_eq!(to_ps.request_slot_size(), slot_size);
    }
    traffic.finish().await;
}

#[tokio::test]
async fn edits_that_overtake_each_other_fail_no_call() {
    let (dev, traffic) = start().await;
    let transports = api::<Transport>(&dev);
    for edit in 0..12 {
        merge(&transports, "job", json!({"spec": {"lanes": 3 + edit % 3, "slotsPerLane": 1 + edit % 4}})).await;
        // Adopted by the operator, but not yet by the agents.
        wait::until("the next epoch", async || {
            let epoch = transports.get("job").await?.active_config().map(|(epoch, _)| epoch);
            ensure!(epoch == Some(Epoch(edit + 2)), "{epoch:?}");
            Ok(())
        })
        .await;
    }
    in_epoch(&dev, 13).await;
    traffic.finish().await;
}

#[tokio::test]
async fn restart_raises_the_epoch_and_rebuild_the_generations_and_neither_fails_a_call() {
    let (dev, traffic) = start().await;
    for epoch in 2..5 {
        laneway(&dev, "restart").await;
        let before = in_epoch(&dev, epoch).await;
        traffic.flows().await;
        laneway(&dev, "rebuild").await;
        let after = settled(&dev, "the rebuild", |rank, set| is_rebuilt(&before[rank], set)).await;
        assert!(after.iter().all(|set| set.spec.epoch == Epoch(epoch)));
        traffic.flows().await;
    }
    traffic.finish().await;
}

#[tokio::test]
async fn a_bad_edit_leaves_the_epoch_alone_and_says_what_is_wrong() {
    let (dev, traffic) = start().await;
    let (transports, before) = (api::<Transport>(&dev), lane_sets(&dev).await);
    merge(&transports, "job", json!({"spec": {"lanes": 0}})).await;
    assert!(condition(&dev, ACCEPTED, reason::INVALID_SPEC).await.contains("lanes"));
    traffic.flows().await;

    let verbs = json!({"providers": ["Verbs"], "devices": {"names": ["none0"]}});
    merge(&transports, "job", json!({"spec": {"lanes": 2, "fabric": verbs}})).await;
    assert!(condition(&dev, ACCEPTED, reason::NO_USABLE_PROVIDER).await.contains("Epoch 1 runs on"));
    traffic.flows().await;

    merge(&transports, "job", json!({"spec": {"fabric": {"providers": ["Tcp"], "devices": null}}})).await;
    condition(&dev, ACCEPTED, reason::ADOPTED).await;
    assert_eq!(transports.get("job").await.unwrap().status.unwrap().epoch, Some(Epoch(1)));
    assert!(in_epoch(&dev, 1).await.iter().map(lineage).eq(before.iter().map(lineage)));
    traffic.finish().await;
}

#[tokio::test]
async fn an_agent_that_is_killed_or_terminated_fails_no_call_and_disturbs_no_other_node() {
    let (dev, traffic) = start().await;
    for signal in [Signal::KILL, Signal::TERM] {
        let before = lane_sets(&dev).await;
        end_agent(&dev, 1, signal).await;
        let after = settled(&dev, "the rebuild", |rank, set| rank != 0 || is_rebuilt(&before[0], set)).await;
        assert!(after[1..].iter().map(lineage).eq(before[1..].iter().map(lineage)));
        traffic.flows().await;

        end_agent(&dev, 0, signal).await;
        settled(&dev, "the rebuilds", |rank, set| is_rebuilt(&after[rank], set)).await;
        traffic.flows().await;
    }
    traffic.finish().await;
}

#[tokio::test]
async fn every_daemon_killed_at_once_in_the_middle_of_a_restart_fails_no_call() {
    let (dev, traffic) = start().await;
    for epoch in 2..5 {
        laneway(&dev, "restart").await;
        kill_process(dev.operator_pid(), Signal::KILL).unwrap();
        futures::future::join_all((0..=SETS).map(|node| end_agent(&dev, node, Signal::KILL))).await;
        in_epoch(&dev, epoch).await;
        traffic.flows().await;
    }
    traffic.finish().await;
}

#[tokio::test]
async fn a_lost_node_shows_unknown_and_recovers_when_its_agent_continues() {
    let (dev, traffic) = start().await;
    let before = lane_sets(&dev).await;
    let stopped = Stopped::new(dev.agent_pid(1)).await;
    // The operator takes the duration from the Lease, and the agent's next renewal sets it back.
    merge(&leases(&dev), &agent_lease_name("node-1"), json!({"spec": {"leaseDurationSeconds": 1}})).await;

    assert!(condition(&dev, READY, reason::AGENT_LOST).await.contains("node node-1"));
    wait::until("the lanes to show Unknown", async || {
        let set = api::<LaneSet>(&dev).get(&before[0].name_any()).await?;
        ensure!(set.half(Side::A).is_some_and(|half| half.state == LaneState::Unknown), "{set:?}");
        ensure!((0..2).all(|lane| set.lane_state(lane) == LaneState::Unknown), "{set:?}");
        Ok(())
    })
    .await;
    traffic.flows_from(1).await;
    traffic.flows_from(2).await;

    drop(stopped);
    traffic.flows().await;
    condition(&dev, READY, reason::ALL_READY).await;
    assert!(lane_sets(&dev).await[1..].iter().map(lineage).eq(before[1..].iter().map(lineage)));
    traffic.finish().await;
}

#[tokio::test]
async fn a_stopped_agent_is_seen_as_down_and_then_up_and_fails_no_call() {
    let (dev, traffic) = start().await;
    let before = lane_sets(&dev).await;
    let mut events = traffic.trainers[0].events();
    let mut awaits = async |wanted: fn(&laneway::Event) -> bool| {
        while !wanted(&wait::done("an event", events.recv()).await.unwrap()) {}
    };
    let stopped = Stopped::new(dev.agent_pid(0)).await;
    awaits(|event| matches!(event, laneway::Event::Down(_))).await;
    drop(stopped);
    awaits(|event| matches!(event, laneway::Event::Up(_))).await;
    settled(&dev, "the rebuild", |rank, set| rank != 0 || is_rebuilt(&before[0], set)).await;
    traffic.finish().await;
}

#[tokio::test]
async fn a_call_ends_by_its_deadline_while_its_own_agent_is_stopped_and_does_not_run_late() {
    let pair = Pair::start("").await;
    let (requests, (ran, mut ops)) = (pair.ps.requests(), tokio::sync::mpsc::unbounded_channel());
    std::thread::spawn(move || requests.for_each(|request| _ = (ran.send(request.op()), request.reply(b""))));
    pair.to_ps.call(0, b"").await.unwrap();

    let stopped = Stopped::new(pair.dev.agent_pid(1)).await;
    let (start, timeout) = (Instant::now(), Duration::from_millis(300));
    let (expiring, patient) = (pair.to_ps.with_timeout(timeout).call(1, b""), pair.to_ps.call(2, b""));
    fails(expiring.await, Timeout, true, "300ms");
    assert!((timeout..timeout + Duration::from_secs(2)).contains(&start.elapsed()), "{:?}", start.elapsed());
    // The shard's deadline is later by the time of the quickest journey that it has seen.
    fails(pair.to_ps.with_timeout(Duration::from_secs(1)).call(3, b"").await, Timeout, true, "1s");
    drop(stopped);

    patient.await.unwrap();
    pair.to_ps.call(4, b"").await.unwrap();
    let ran: Vec<_> = std::iter::from_fn(|| ops.try_recv().ok()).filter(|&op| op != 3).collect();
    assert_eq!(ran, [0, 2, 4]);
}

#[tokio::test]
async fn a_standby_operator_takes_over_from_one_that_hangs_and_a_killed_one_is_replaced() {
    let (dev, traffic) = start().await;
    let mut standby = another_operator(&dev, DAEMONS);
    let stopped = Stopped::new(dev.operator_pid()).await;
    laneway(&dev, "restart").await;
    traffic.flows().await;
    leads(&leases(&dev), pid_of(&standby)).await;
    in_epoch(&dev, 2).await;

    // It wakes with an old view, believing that it leads.
    drop(stopped);
    traffic.flows().await;
    standby.kill().await.unwrap();
    kill_process(dev.operator_pid(), Signal::KILL).unwrap();
    laneway(&dev, "restart").await;
    in_epoch(&dev, 3).await;
    traffic.finish().await;
}

#[tokio::test]
async fn two_operators_that_both_lead_raise_each_epoch_once_and_fail_no_call() {
    let (dev, traffic) = start().await;
    // In another namespace it finds a Lease of its own to win.
    let rival = another_operator(&dev, "elsewhere");
    leads(&Api::namespaced(dev.client(), "elsewhere"), pid_of(&rival)).await;
    leads(&leases(&dev), dev.operator_pid()).await;
    for epoch in 2..5 {
        laneway(&dev, "restart").await;
        let before = in_epoch(&dev, epoch).await;
        end_agent(&dev, 0, Signal::KILL).await;
        settled(&dev, "the rebuilds", |rank, set| is_rebuilt(&before[rank], set)).await;
        traffic.flows().await;
    }
    in_epoch(&dev, 4).await;
    traffic.finish().await;
}

#[tokio::test]
async fn calls_flow_with_the_api_server_and_the_operator_away_and_joins_wait_for_them() {
    let dev = Dev::start(&crate::job(TRAINERS + 2, "")).await;
    let traffic = Traffic::start(&dev).await;
    let before = lane_sets(&dev).await;
    let leaver = join(&dev, "trainer-3").await;
    let to_leaver = peer(&traffic.ps, "trainer", 3).await;
    let (call, _held) = (to_leaver.call(0, b""), next_request(&leaver).await);

    let operator = dev.operator_pid();
    let status = std::fs::read_to_string(format!("/proc/{}/status", operator.as_raw_pid())).unwrap();
    let parent = status.lines().find_map(|line| Pid::from_raw(line.strip_prefix("PPid:")?.trim().parse().ok()?));
    let stopped = [Stopped::new(parent.expect("`laneway dev`")).await, Stopped::new(operator).await];
    let patient = tokio::spawn(joining(&dev, "trainer-4").into_future());
    leaver.close();
    fails(call.await, PeerGone, true, "trainer-3");
    // For longer than the daemons wait for any one answer.
    let hasty = joining(&dev, "trainer-3").timeout(Duration::from_secs(10)).await;
    fails(hasty, Timeout, false, "cannot reach the API server");
    traffic.flows().await;
    assert!(!patient.is_finished());

    drop(stopped);
    let newcomers = [patient.await.unwrap().unwrap(), join(&dev, "trainer-3").await];
    for me in &newcomers {
        echo(me);
        assert_echoes(&peer(&traffic.ps, "trainer", me.rank()).await).await;
    }
    drop(newcomers);
    assert!(lane_sets(&dev).await.iter().map(lineage).eq(before.iter().map(lineage)));
    traffic.finish().await;
}

#[tokio::test]
async fn a_lane_set_or_a_member_deleted_by_hand_comes_back_and_fails_no_call() {
    let (dev, traffic) = start().await;
    let before = lane_sets(&dev).await;
    api::<LaneSet>(&dev).delete(&before[0].name_any(), &DeleteParams::default()).await.unwrap();
    let after = settled(&dev, "a new lane set", |_, set| set.uid() != before[0].uid()).await;
    assert!(after[1..].iter().map(lineage).eq(before[1..].iter().map(lineage)));
    traffic.flows().await;

    let members = api::<TransportMember>(&dev);
    for member in list(&members).await {
        members.delete(&member.name_any(), &DeleteParams::default()).await.unwrap();
        let restored = wait::until("the member's object", async || Ok(members.get(&member.name_any()).await?)).await;
        assert_eq!(restored.spec, member.spec);
        lane_sets(&dev).await;
        traffic.flows().await;
    }
    traffic.finish().await;
}

#[tokio::test]
async fn a_member_whose_object_went_while_it_had_no_agent_is_told_to_join_anew() {
    let pair = Pair::start("").await;
    let call = pair.to_ps.call(0, b"");
    let _held = next_request(&pair.ps).await;
    let stopped = Stopped::new(pair.dev.agent_pid(0)).await;
    api::<TransportMember>(&pair.dev).delete("job.ps.0", &DeleteParams::default()).await.unwrap();
    end_agent(&pair.dev, 0, Signal::KILL).await;
    drop(stopped);

    // Its peers may have been told that it is gone, which is final.
    fails(ended(&pair.ps).await, Denied, false, "join anew");
    fails(call.await, PeerGone, true, "ps-0");
    let again = join(&pair.dev, "ps-0").await;
    echo(&again);
    assert_echoes(&peer(&pair.trainer, "ps", 0).await).await;
}

#[tokio::test]
async fn a_lane_set_with_a_wrong_digest_is_refused_by_name_until_the_operator_puts_it_right() {
    let (dev, traffic) = start().await;
    let sets = api::<LaneSet>(&dev);
    for field in ["configDigest", "fabricDigest"] {
        let LaneSet { metadata, mut spec, .. } = lane_sets(&dev).await.remove(0);
        let ObjectMeta { name, labels, owner_references, .. } = metadata;
        let metadata = ObjectMeta { name, labels, owner_references, ..ObjectMeta::default() };
        *(if field == "configDigest" { &mut spec.config_digest } else { &mut spec.fabric_digest }) = "0".repeat(64);
        let wrong = LaneSet { metadata, spec, status: None };

        let stopped = Stopped::new(dev.operator_pid()).await;
        sets.delete(&wrong.name_any(), &DeleteParams::default()).await.unwrap();
        sets.create(&PostParams::default(), &wrong).await.unwrap();
        wait::until("both ends to refuse", async || {
            let set = sets.get(&wrong.name_any()).await?;
            for (side, lane) in Side::BOTH.into_iter().flat_map(|side| [(side, 0), (side, 1)]) {
                let report = set.report(side, lane).context("an end has not reported")?;
                let named = report.last_error.as_ref().is_some_and(|error| error.contains(field));
                ensure!(report.state.is_broken() && named, "{report:?}");
            }
            Ok(())
        })
        .await;
        drop(stopped);
        traffic.flows().await;
    }
    traffic.finish().await;
}

#[tokio::test]
async fn a_lane_set_comes_up_in_five_writes_and_then_only_leases_are_written() {
    let dev = Dev::start(&crate::job(1, "lanes: 4")).await;
    let sets = api::<LaneSet>(&dev);
    let start = sets.list(&ListParams::default()).await.unwrap().metadata.resource_version.unwrap();
    let members = [join(&dev, "ps-0").await, join(&dev, "trainer-0").await];
    condition(&dev, READY, reason::ALL_READY).await;

    let versions = async || {
        fn of<K: ResourceExt>(objects: Vec<K>) -> Vec<(String, Option<String>)> {
            objects.iter().map(|object| (object.name_any(), object.resource_version())).collect()
        }
        let nodes = of(list(&Api::<FabricNode>::all(dev.client())).await);
        let members = of(list(&api::<TransportMember>(&dev)).await);
        [of(list(&api::<Transport>(&dev)).await), of(list(&sets).await), members, nodes]
    };
    let before = versions().await;
    let renewals = async || list(&leases(&dev)).await.iter().map(ResourceExt::resource_version).collect::<Vec<_>>();
    let renewed = renewals().await;
    wait::until("each daemon to renew its Lease", async || {
        ensure!(renewals().await.iter().all(|version| !renewed.contains(version)), "one has not");
        Ok(())
    })
    .await;
    assert_eq!(versions().await, before);
    let reasons: Vec<_> = list(&api::<Event>(&dev)).await.into_iter().filter_map(|event| event.reason).collect();
    assert_eq!(reasons.len(), 2, "one event for the epoch and one for being ready: {reasons:?}");

    drop(members);
    let changes = sets.watch(&WatchParams::default(), &start).await.unwrap();
    let life = changes.take_while(|change| std::future::ready(!matches!(change, Ok(WatchEvent::Deleted(_)))));
    let writes: Vec<_> = wait::done("the lane set to be deleted", life.try_collect()).await.unwrap();
    let last = before[1][0].1.clone();
    let is_last =
        |write: &WatchEvent<LaneSet>| matches!(write, WatchEvent::Modified(it) if it.resource_version() == last);
    let count = writes.iter().position(is_last).unwrap() + 1;
    assert!(count <= 5, "it took {count} writes");
}

#[tokio::test]
async fn a_contested_member_whose_pod_lives_keeps_its_rank() {
    let (dev, traffic) = start().await;
    let members = api::<TransportMember>(&dev);
    merge(&members, "job.ps.0", json!({"metadata": {"annotations": {laneway_crds::CONTESTED_ANNOTATION: "rival"}}}))
        .await;
    wait::until("the operator to dismiss the claim", async || {
        ensure!(members.get("job.ps.0").await?.annotations().is_empty(), "it stands");
        Ok(())
    })
    .await;
    traffic.finish().await;
}

#[tokio::test]
async fn deleting_a_transport_finishes_though_a_node_is_gone() {
    let pair = crate::rig::Pair::start("").await;
    let _gone = Stopped::new(pair.dev.agent_pid(0)).await;
    api::<Transport>(&pair.dev).delete("job", &DeleteParams::default()).await.unwrap();
    wait::until("its objects to go", async || {
        let left = list(&api::<TransportMember>(&pair.dev)).await.len() + list(&api::<LaneSet>(&pair.dev)).await.len();
        ensure!(left == 0, "{left} are left");
        Ok(())
    })
    .await;
}
