//! The chart's policy, through the real operator and agents.

use laneway::ErrorKind;
use laneway_crds::Transport;
use laneway_tests::dev::Dev;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::job;
use crate::rig::{PS, Pair, api, assert_echoes, condition, echo, end_agent, fails, join, merge, metrics, peer};

pub async fn under(limits: Value, manifest: &str) -> Dev {
    let policy = json!({"namespaces": {"default": limits}}).to_string();
    Dev::start_with(manifest, None, |dev| _ = dev.env("LANEWAY_POLICY", policy)).await
}

#[tokio::test]
async fn memory_over_the_limit_is_refused_with_a_condition_and_smaller_work_goes_on() {
    let pair = Pair::on(under(json!({"pinnedMemory": "64Mi"}), &job(1, "")).await).await;
    let source = pair.ps.alloc(1 << 20).unwrap();
    let export = pair.ps.export(source, laneway::Access::READ).unwrap();
    let large = pair.trainer.alloc(128 << 20).unwrap();
    let read = pair.trainer.read(export.handle(), large.slice(0..1 << 20), 0).await;
    fails(read, ErrorKind::LimitExceeded, false, "at its limit");
    let message = condition(&pair.dev, "WithinLimits", "LimitExceeded").await;
    assert!(message.contains("trainer-0") && message.contains("policy.namespaces.default.pinnedMemory"), "{message}");

    pair.trainer.read(export.handle(), pair.trainer.alloc(1 << 20).unwrap(), 0).await.unwrap();
    assert!(metrics(&pair.dev, 1).await.contains("laneway_pinned_bytes{namespace=\"default\"}"));
}

#[tokio::test]
async fn neither_a_refused_block_nor_an_idle_one_keeps_the_room_from_the_slots() {
    let pair = Pair::on(under(json!({"pinnedMemory": "19Mi"}), &job(2, "")).await).await;
    let export = pair.trainer.export(pair.trainer.alloc(64).unwrap(), laneway::Access::READ).unwrap();
    // Its 18 MiB would fit, but for the slots.
    let refused = pair.ps.alloc(18 << 20).unwrap();
    fails(
        pair.ps.read(export.handle(), refused.slice(0..64), 0).await,
        ErrorKind::LimitExceeded,
        false,
        "at its limit",
    );
    end_agent(&pair.dev, PS, Signal::KILL).await;
    echo(&pair.ps);
    assert_echoes(&pair.to_ps).await;

    // This leaves a block of 16 MiB idle.
    pair.ps.read(export.handle(), pair.ps.alloc(64).unwrap(), 0).await.unwrap();
    merge(&api::<Transport>(&pair.dev), "job", json!({"spec": {"slotsPerLane": 12}})).await;
    let second = join(&pair.dev, "trainer-1").await;
    assert_echoes(&peer(&second, "ps", 0).await).await;
    assert_echoes(&pair.to_ps).await;
}

#[tokio::test]
async fn an_idle_block_makes_way_for_a_new_one_that_fits_only_without_it() {
    let pair = Pair::on(under(json!({"pinnedMemory": "100Mi"}), &job(1, "requestTimeout: 2m")).await).await;
    echo(&pair.ps);
    for len in [30 << 20, 46 << 20] {
        assert_eq!(pair.to_ps.call(0, &vec![1; len]).await.unwrap().len(), len);
    }
}

#[tokio::test]
async fn slots_over_the_limit_keep_the_lanes_down_until_they_are_made_smaller() {
    let dev = under(json!({"pinnedMemory": "1Mi"}), &job(1, "")).await;
    let (ps, trainer) = (join(&dev, "ps-0").await, join(&dev, "trainer-0").await);
    assert!(condition(&dev, "Ready", "LimitExceeded").await.contains("may pin 1 MiB"));
    merge(&api::<Transport>(&dev), "job", json!({"spec": {"slotsPerLane": 2}})).await;
    echo(&ps);
    assert_echoes(&peer(&trainer, "ps", 0).await).await;
}

#[tokio::test]
async fn a_withheld_lane_set_is_made_when_another_goes() {
    let dev = under(json!({"queuePairs": 2}), &job(2, "")).await;
    let pair = Pair::on(dev).await;
    let second = join(&pair.dev, "trainer-1").await;
    assert!(
        condition(&pair.dev, "WithinLimits", "LimitExceeded").await.contains("may have 2 queue pairs on node node-0")
    );
    echo(&pair.ps);
    assert_echoes(&pair.to_ps).await;
    pair.trainer.close();
    assert_echoes(&peer(&second, "ps", 0).await).await;
    condition(&pair.dev, "WithinLimits", "NothingRefused").await;
}

#[tokio::test]
async fn the_frames_of_verbs_lanes_count_as_pinned_memory() {
    use laneway_tests::model::{self, Cabling, Model};

    Model::test(Cabling::default(), async |_| {
        let pinned = async |provider: &str| {
            let spec = "lanes: 16, slotsPerLane: 16, requestSlotSize: 64, responseSlotSize: 64";
            let pair = model::Pair::start(&format!("{spec}, fabric: {{providers: [{provider}]}}"), None).await;
            crate::rig::metric(&pair.dev, 0, "pinned_bytes").await
        };
        // A lane has a buffer of 256 bytes for each receive, and three receives for each slot of its set.
        assert!(pinned("Verbs").await >= pinned("Tcp").await + 16 * 256 * 3 * 256);
    })
    .await;
}
