//! Requests and replies that do not fit their slots.

use anyhow::ensure;
use futures::future::join_all;
use laneway::ErrorKind::{LimitExceeded, OutOfRange, PeerGone};
use laneway::{Buffer, MAX_BODY};
use laneway_crds::Transport;
use laneway_tests::wait;
use serde_json::json;

use crate::rig::{
    PS, Pair, TRAINER, api, assert_echoes, await_metric, buffer_of, echo, fails, merge, metric, next_request, noise,
    reply_in_kind,
};

const SMALL_SLOT: &str = "requestSlotSize: 100\n  responseSlotSize: 1000\n  lanes: 1\n  slotsPerLane: 1";

#[tokio::test]
async fn a_body_over_its_slot_arrives_whole_and_is_counted() {
    let pair = Pair::patient(SMALL_SLOT).await;
    echo(&pair.ps);
    echo(&pair.trainer);
    let overflows = async |node| metric(&pair.dev, node, "slot_overflows_total").await;
    for (len, requests, replies) in [(100, 0, 0), (101, 1, 0), (1000, 2, 0), (1001, 3, 1), (20_000_003, 4, 2)] {
        assert!(*pair.to_ps.call(0, &noise(len, len)).await.unwrap() == *noise(len, len), "{len} bytes");
        assert_eq!((overflows(PS).await, overflows(TRAINER).await), (requests, replies), "{len} bytes");
    }
    // The way back is not named in connectsTo, so it has 4Ki slots.
    for (len, requests) in [(4096, 2), (4097, 3)] {
        assert!(*pair.to_trainer.call(0, &noise(len, len)).await.unwrap() == *noise(len, len));
        assert_eq!(overflows(TRAINER).await, requests);
    }
    await_metric(&pair.dev, PS, "exports", 0).await;
    await_metric(&pair.dev, TRAINER, "exports", 0).await;
}

#[tokio::test]
async fn large_and_small_calls_in_both_directions_each_get_their_own_reply() {
    let pair = Pair::patient("").await;
    echo(&pair.ps);
    echo(&pair.trainer);
    join_all((0..600).map(async |call| {
        let body = noise(call, call * 7919 % [500, 70_000, 300_000][call % 3]);
        assert!(*[&pair.to_ps, &pair.to_trainer][call % 2].call(0, &body).await.unwrap() == *body, "call {call}");
    }))
    .await;
}

#[tokio::test]
async fn a_body_over_the_limit_is_refused_and_the_next_call_goes_through() {
    let pair = Pair::patient(SMALL_SLOT).await;
    let mebibyte = vec![0; 1 << 20];
    let mut parts = vec![&*mebibyte; MAX_BODY >> 20];
    parts.push(b"1");
    fails(pair.to_ps.call_parts(1, &parts).await, LimitExceeded, false, "1 GiB");
    fails(pair.to_ps.send(1, &vec![0; MAX_BODY + 1]).await, LimitExceeded, false, "1 GiB");

    let call = pair.to_ps.call(2, b"");
    let request = next_request(&pair.ps).await;
    assert_eq!(request.op(), 2, "the oversized request never arrived");
    assert_eq!(request.reply_parts(&parts).unwrap_err().kind(), LimitExceeded);
    fails(call.await, LimitExceeded, true, "");
    echo(&pair.ps);
    assert_echoes(&pair.to_ps).await;
}

#[tokio::test]
async fn a_reply_in_parts_lands_at_the_start_of_the_callers_buffer_if_it_fits() {
    let pair = Pair::patient(SMALL_SLOT).await;
    for (len, room) in [(0, 10), (10, 10), (900, 5000), (1001, 1001), (3_000_000, 3_000_009), (11, 10), (5001, 5000)] {
        let (body, into) = (noise(len, len), buffer_of(&pair.trainer, &vec![7; room]));
        let (front, back) = body.split_at(len / 3);
        let call = pair.to_ps.call_into(0, &[back, front], into.clone());
        let request = next_request(&pair.ps).await;
        assert!(request.body() == [back, front].concat());
        request.reply_parts(&[front, b"", back]).unwrap();
        if len <= room {
            let reply = call.await.unwrap();
            assert!(*reply == *body && reply.as_ptr() == into.as_ptr(), "{len} bytes");
            assert!(into[len..].iter().all(|&byte| byte == 7));
        } else {
            let back: Buffer = fails(call.await, OutOfRange, true, &len.to_string()).into_memory().unwrap();
            assert!(*back == *vec![7; room]);
        }
    }
    await_metric(&pair.dev, PS, "exports", 0).await;
}

#[tokio::test]
async fn bodies_in_flight_arrive_though_the_slots_shrink_under_them() {
    let pair = Pair::patient("requestSlotSize: 64Ki\n  lanes: 1\n  slotsPerLane: 2").await;
    // Two are with their handlers, and the rest wait for a slot.
    let calls: Vec<_> = (0..6).map(|call| pair.to_ps.call(0, &noise(call, 60_000))).collect();
    let held = [next_request(&pair.ps).await, next_request(&pair.ps).await];
    let shrunk = json!({"spec": {"requestSlotSize": 64, "responseSlotSize": 64}});
    merge(&api::<Transport>(&pair.dev), "job", shrunk).await;
    wait::until("the small slots", async || {
        ensure!(pair.dev.ready_lane_sets(1).await[0].spec.epoch.0 == 2, "the epoch is the old one");
        Ok(())
    })
    .await;
    held.into_iter().for_each(|request| reply_in_kind(request).unwrap());
    echo(&pair.ps);
    for (call, reply) in join_all(calls).await.into_iter().enumerate() {
        assert!(*reply.unwrap() == *noise(call, 60_000), "call {call}");
    }
}

#[tokio::test]
async fn large_calls_run_once_through_rebuilds_epochs_and_agent_kills() {
    let pair = Pair::patient("").await;
    let data = noise(0, 5 << 20);
    pair.through_faults(async |round| {
        let bodies = [100, 30_000, 200_000, 4 << 20].map(|len| &data[round % (1 << 20)..][..len]);
        let calls: Vec<_> = (0..).zip(bodies).map(|(op, body)| pair.to_ps.call(op, body)).collect();
        let mut unseen = bodies.map(Some);
        for _ in bodies {
            let request = next_request(&pair.ps).await;
            assert!(unseen[request.op() as usize].take() == Some(request.body()), "round {round}: {request:?}");
            reply_in_kind(request).unwrap();
        }
        for (call, body) in calls.into_iter().zip(bodies) {
            assert!(*call.await.unwrap() == *body, "round {round}");
        }
    })
    .await;
    await_metric(&pair.dev, PS, "exports", 0).await;
    await_metric(&pair.dev, TRAINER, "exports", 0).await;
}

#[tokio::test]
async fn a_large_reply_given_just_before_close_arrives() {
    let pair = Pair::patient("").await;
    let (call, answer) = (pair.to_ps.call(0, b""), noise(0, 8 << 20));
    next_request(&pair.ps).await.reply(&answer).unwrap();
    pair.ps.close();
    assert!(*call.await.unwrap() == *answer);
}

#[tokio::test]
async fn closing_while_large_requests_are_fetched_tells_their_caller_that_the_peer_has_gone() {
    let (pair, body) = (Pair::patient("").await, noise(0, 32 << 20));
    let calls = [(); 8].map(|()| pair.to_ps.call(0, &body));
    let _held = next_request(&pair.ps).await;
    pair.ps.close();
    join_all(calls).await.into_iter().for_each(|result| drop(fails(result, PeerGone, true, "ps-0")));
}
