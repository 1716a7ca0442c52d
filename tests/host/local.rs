//! The `Local` provider, and the profile of a call's stages.

use anyhow::ensure;
use laneway::Access;
use laneway::ErrorKind::{Cancelled, Revoked};
use laneway_crds::Provider;
use laneway_tests::dev::Dev;
use laneway_tests::wait;
use rustix::process::Signal;

use crate::rig::{
    PS, Pair, TRAINER, assert_echoes, buffer_of, condition, echo, end_agent, join, laneway, metrics, noise,
};

const LEN: usize = (5 << 20) + 3;

fn job(trainers: u32) -> String {
    crate::job(trainers, "requestTimeout: 120s").replace("[Tcp]", "[Local, Tcp]")
}

async fn on_one_node(workers: &str) -> Pair {
    let dev =
        Dev::start_with(&job(1), None, |dev| _ = dev.args(["--nodes", "1"]).env("LANEWAY_WORKERS", workers)).await;
    let pair = Pair::on(dev).await;
    assert_eq!(pair.dev.ready_lane_sets(1).await[0].spec.provider, Provider::Local);
    pair
}

#[tokio::test]
async fn calls_messages_and_transfers_go_through_rebuilds_epochs_and_agent_kills() {
    for workers in ["1", "2"] {
        let Pair { ps, trainer, to_ps, dev, .. } = &on_one_node(workers).await;
        let export = ps.export(ps.alloc(LEN).unwrap(), Access::READ_WRITE).unwrap();
        echo(ps);
        for round in 0..9 {
            let bytes = noise(round, LEN);
            let write = trainer.write(export.handle(), buffer_of(trainer, &bytes), 0, Some((u64::MAX, b"")));
            let calls: Vec<_> = (0..200).map(|len| to_ps.call(0, &bytes[..len * len * 10])).collect();
            let _sends: Vec<_> = (0..500).map(|tag| to_ps.send(tag, &bytes[..9])).collect();
            match round % 3 {
                0 => end_agent(dev, 0, Signal::KILL).await,
                1 => laneway(dev, "rebuild").await,
                _ => laneway(dev, "restart").await,
            }
            for (len, call) in calls.into_iter().enumerate() {
                assert!(*call.await.unwrap() == bytes[..len * len * 10]);
            }
            for tag in 0..500 {
                assert_eq!(ps.recv_matching(0, 1 << 63, None).await.unwrap().tag(), tag);
            }
            ps.recv(u64::MAX).await.unwrap();
            assert!(**export.memory() == *bytes);
            write.await.unwrap();
            assert!(trainer.read(export.handle(), vec![0; LEN], 0).await.unwrap() == bytes);
        }
    }
}

#[tokio::test]
async fn memory_that_was_taken_back_from_another_worker_is_left_alone() {
    let Pair { ps, trainer, .. } = &on_one_node("2").await;
    let (source, mut target) = (buffer_of(trainer, &vec![1; LEN]), ps.alloc(LEN).unwrap());
    for round in 0..100 {
        let export = ps.export(target, Access::READ_WRITE).unwrap();
        let mut writes: Vec<_> = (0..8).map(|_| trainer.write(export.handle(), source.clone(), 0, None)).collect();
        writes.remove(0).await.unwrap();
        writes[round % 7].cancel();
        target = export.revoke().await.unwrap();
        target.get_mut().unwrap().fill(0);
        for write in writes {
            assert!(write.await.err().is_none_or(|error| [Revoked, Cancelled].contains(&error.kind())));
        }
        assert!(*target == *vec![0; LEN]);
    }
}

#[tokio::test]
async fn only_members_on_one_node_use_it_and_the_others_count_as_no_fallback() {
    let dev = Dev::start_with(&job(2), None, |dev| _ = dev.args(["--nodes", "2"])).await;
    let _members = tokio::join!(join(&dev, "ps-0"), join(&dev, "trainer-0"), join(&dev, "trainer-1"));
    let mut sets = dev.ready_lane_sets(2).await;
    sets.sort_by_key(|set| set.spec.a.rank);
    assert_eq!([sets[0].spec.provider, sets[1].spec.provider], [Provider::Tcp, Provider::Local]);
    condition(&dev, "Ready", "AllReady").await;
    condition(&dev, "Fallback", "FirstProvider").await;
}

#[tokio::test]
async fn an_agent_times_each_stage_of_a_call_only_if_asked_to() {
    let plain = Pair::patient("").await;
    assert!(!metrics(&plain.dev, TRAINER).await.contains("laneway_stage_seconds_count"));

    let pair =
        Pair::on(Dev::start_with(&crate::job(1, ""), None, |dev| _ = dev.env("LANEWAY_PROFILE", "1")).await).await;
    echo(&pair.ps);
    for _ in 0..10 {
        assert_echoes(&pair.to_ps).await;
    }
    wait::until("each stage to be counted", async || {
        for (node, stage, least) in
            [(TRAINER, "ring", 9), (TRAINER, "post", 10), (TRAINER, "wire", 10), (PS, "handler", 10)]
        {
            let (text, label) = (metrics(&pair.dev, node).await, format!(r#"stage="{stage}"}} "#));
            let counts = text.lines().filter(|line| line.starts_with("laneway_stage_seconds_count"));
            let count = counts.filter_map(|line| line.split_once(&label)?.1.parse().ok()).next();
            ensure!(count.is_some_and(|count: u32| (least..=10).contains(&count)), "{stage} in {text}");
        }
        Ok(())
    })
    .await;
}

#[tokio::test]
async fn a_worker_stays_on_the_processor_that_it_is_given() {
    let allowed = rustix::thread::sched_getaffinity(None).unwrap();
    let cpu = (0..rustix::thread::CpuSet::MAX_CPU).rfind(|&cpu| allowed.is_set(cpu)).unwrap().to_string();
    let pair =
        Pair::on(Dev::start_with(&crate::job(1, ""), None, |dev| _ = dev.env("LANEWAY_WORKER_CPUS", &cpu)).await).await;
    echo(&pair.ps);
    assert_echoes(&pair.to_ps).await;
    let tasks = std::fs::read_dir(format!("/proc/{}/task", pair.dev.agent_pid(TRAINER).as_raw_pid())).unwrap();
    let mut statuses = tasks.filter_map(|task| std::fs::read_to_string(task.ok()?.path().join("status")).ok());
    let worker = statuses.find(|status| status.starts_with("Name:\tworker0\n")).unwrap();
    assert!(worker.contains(&format!("Cpus_allowed_list:\t{cpu}\n")), "{worker}");
}
