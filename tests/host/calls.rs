//! Calls through the public library, real agents and Tcp lanes.

use std::time::{Duration, Instant};

use futures::future::join_all;
use laneway::ErrorKind::{Cancelled, Denied, PeerGone, Remote, Timeout};
use laneway_tests::dev::Dev;
use laneway_tests::wait::{self, PATIENCE};

use crate::rig::{
    Pair, SHORT, assert_echoes, echo, fails, job_of, join, joining, metric, next_request, noise, peer, reply_in_kind,
};

const ONE_SLOT: &str = "lanes: 1\n  slotsPerLane: 1";

#[tokio::test]
async fn a_program_with_no_runtime_joins_serves_and_calls() {
    let dev = Dev::start(&crate::job(1, "")).await;
    let (ps, trainer) = (joining(&dev, "ps-0"), joining(&dev, "trainer-0"));
    let server = std::thread::spawn(move || {
        let me = ps.wait().unwrap();
        let request = me.requests().next().unwrap();
        let seen = (request.op(), request.peer().to_string(), request.peer().id());
        let answer = request.body().to_ascii_uppercase();
        request.reply(&answer).unwrap();
        (me, seen)
    });
    let client = std::thread::spawn(move || {
        let me = trainer.wait().unwrap().with_timeout(PATIENCE);
        let ps = me.peer("ps", 0).wait().unwrap();
        assert_eq!(&*ps.call_parts(7, &[b"he", b"", b"llo"]).wait().unwrap(), b"HELLO");
        (me, ps.id())
    });
    let ((trainer, called), (ps, seen)) = (client.join().unwrap(), server.join().unwrap());
    assert_eq!((called, seen), (ps.id(), (7, "trainer-0".into(), trainer.id())));
}

#[tokio::test]
async fn many_threads_each_get_their_own_replies() {
    let pair = Pair::start("").await;
    (0..3).for_each(|_| echo(&pair.ps));
    std::thread::scope(|scope| {
        for thread in 0..24 {
            let ps = &pair.to_ps;
            scope.spawn(move || {
                for call in 0..100 {
                    let body = noise(thread * 100 + call, call * 97);
                    assert!(*ps.call(0, &body).wait().unwrap() == *body, "call {call} of thread {thread}");
                }
            });
        }
    });
}

#[tokio::test]
async fn calls_far_beyond_the_slots_wait_their_turn_in_both_directions() {
    let pair = Pair::start("slotsPerLane: 2").await;
    echo(&pair.ps);
    echo(&pair.trainer);
    let calls: Vec<_> = (0..6000)
        .map(|call| {
            let body = noise(call, call % 4097);
            ([&pair.to_ps, &pair.to_trainer][call % 2].call(0, &body), body)
        })
        .collect();
    // Last first: no call may need its owner's attention to make way for the next.
    for (call, body) in calls.into_iter().rev() {
        assert!(*call.await.unwrap() == *body);
    }
}

#[tokio::test]
async fn the_metrics_count_each_call_though_many_share_a_slot() {
    const CALLS: u64 = 20_000;
    let pair = Pair::patient("slotsPerLane: 2").await;
    echo(&pair.ps);
    join_all((0..CALLS).map(|_| pair.to_ps.call(0, b""))).await.into_iter().for_each(|reply| _ = reply.unwrap());
    for (node, name) in [(0, "calls_served_total"), (1, "call_seconds_count")] {
        wait::until(name, async || {
            // A pack that was given back with nothing answered counts as one more.
            let count = metric(&pair.dev, node, name).await;
            anyhow::ensure!((CALLS..CALLS * 3 / 2).contains(&count), "it is {count}");
            Ok(())
        })
        .await;
    }
}

#[tokio::test]
async fn a_handler_calls_its_caller_back_even_with_one_slot() {
    let pair = Pair::start(ONE_SLOT).await;
    echo(&pair.trainer);
    let call = pair.to_ps.call(0, b"question");
    let request = next_request(&pair.ps).await;
    let answer = request.peer().call(0, request.body()).await.unwrap();
    request.reply(&answer).unwrap();
    assert_eq!(&*call.await.unwrap(), b"question");
}

#[tokio::test]
async fn each_member_of_a_mesh_calls_every_other_on_its_node_or_not() {
    let manifest = job_of(&[("w", "replicas: 4, connectsTo: [{role: w}]")]);
    let dev = Dev::start_with(&manifest, None, |dev| _ = dev.args(["--nodes", "2"])).await;
    let members = join_all(["w-0", "w-1", "w-2", "w-3"].map(|pod| join(&dev, pod))).await;
    for me in &members {
        let (requests, rank) = (me.requests(), me.rank());
        tokio::spawn(async move {
            while let Some(request) = requests.recv().await {
                let answer = format!("{} to {rank}, {}", request.peer().rank(), request.op());
                request.reply(answer.as_bytes()).unwrap();
            }
        });
    }
    join_all(members.iter().map(async |me| {
        let others: Vec<_> = (0..4).filter(|&rank| rank != me.rank()).collect();
        for &rank in &others {
            let other = peer(me, "w", rank).await;
            for (op, reply) in join_all((0..50).map(|op| other.call(op, b""))).await.into_iter().enumerate() {
                assert_eq!(*reply.unwrap(), *format!("{} to {rank}, {op}", me.rank()).as_bytes());
            }
        }
        assert_eq!(me.peers("w").iter().map(laneway::Peer::rank).collect::<Vec<_>>(), others);
    }))
    .await;
    dev.ready_lane_sets(6).await;
}

#[tokio::test]
async fn bodies_of_every_size_up_to_the_slot_arrive_whole() {
    let pair = Pair::start("requestSlotSize: 4Mi\n  responseSlotSize: 4Mi\n  slotsPerLane: 2").await;
    echo(&pair.ps);
    assert_eq!((pair.to_ps.request_slot_size(), pair.to_ps.response_slot_size()), (4 << 20, 4 << 20));
    let edges = (9..22).flat_map(|bits| [(1 << bits) - 1, 1 << bits, (1 << bits) + 1]);
    join_all((0..300).chain(edges).chain([(4 << 20) - 1, 4 << 20]).map(async |len| {
        let body = noise(len, len);
        assert!(*pair.to_ps.call(0, &body).await.unwrap() == *body, "{len} bytes");
    }))
    .await;
}

#[tokio::test]
async fn a_request_that_is_failed_or_dropped_gives_remote() {
    let pair = Pair::start(&format!("responseSlotSize: 64\n  {ONE_SLOT}")).await;
    let call = pair.to_ps.call(0, b"");
    next_request(&pair.ps).await.fail(42, "no such table");
    assert_eq!(fails(call.await, Remote, true, "no such table").code(), Some(42));

    let call = pair.to_ps.call(0, b"");
    next_request(&pair.ps).await.fail(43, "é".repeat(1000));
    assert_eq!(fails(call.await, Remote, true, "éé").code(), Some(43));

    let call = pair.to_ps.call(0, b"");
    drop(next_request(&pair.ps).await);
    assert_eq!(fails(call.await, Remote, true, "dropped").code(), None);

    let (call, request) = (pair.to_ps.call(0, b""), next_request(&pair.ps).await);
    let handler = std::thread::spawn(|| request.reply_with(8, |_, _| std::panic::resume_unwind(Box::new(()))));
    assert!(handler.join().is_err());
    fails(call.await, Remote, true, "dropped");

    echo(&pair.ps);
    assert_echoes(&pair.to_ps).await;
}

#[tokio::test]
async fn a_call_ends_at_its_deadline_and_says_whether_it_left() {
    let pair = Pair::start(&format!("requestTimeout: 2s\n  {ONE_SLOT}")).await;
    let by_default = pair.trainer.peers("ps").remove(0);
    let start = Instant::now();
    let sent = by_default.call(1, b"");
    fails(pair.to_ps.with_timeout(SHORT).call(2, b"").await, Timeout, false, "200ms");
    assert!(start.elapsed() >= SHORT);
    fails(sent.await, Timeout, true, "ps-0 did not answer");
    assert!((2..10).contains(&start.elapsed().as_secs()), "it took {:?}", start.elapsed());

    fails(pair.trainer.with_timeout(SHORT).peer("ps", 1).await, Timeout, false, "ps-1 has not joined");
    fails(pair.trainer.peer("cache", 0).await, Denied, false, "connectsTo");
}

#[tokio::test]
async fn a_handler_sees_its_callers_deadline() {
    let pair = Pair::start("").await;
    let before = Instant::now();
    let _call = pair.to_ps.call(0, b"");
    let deadline = next_request(&pair.ps).await.deadline().unwrap();
    assert!((before + PATIENCE - SHORT..Instant::now() + PATIENCE + SHORT).contains(&deadline));

    let _call = pair.to_ps.with_timeout(Duration::MAX).call(0, b"");
    assert_eq!(next_request(&pair.ps).await.deadline(), None);
}

#[tokio::test]
async fn an_expired_request_is_never_dispatched() {
    let pair = Pair::start("").await;
    echo(&pair.trainer);
    let expiring = pair.to_ps.with_timeout(SHORT);
    for result in join_all((0..40).map(|_| expiring.call(1, b""))).await {
        assert_eq!(result.unwrap_err().kind(), Timeout);
    }
    // The shard's deadlines are later than the trainer's by the time of one journey.
    assert_echoes(&pair.to_trainer).await;
    let _call = pair.to_ps.call(2, b"");
    assert_eq!(next_request(&pair.ps).await.op(), 2);
}

#[tokio::test]
async fn the_late_reply_to_a_cancelled_call_never_reaches_the_next_in_its_slot() {
    let pair = Pair::start(ONE_SLOT).await;
    for len in [8, 16 << 10] {
        let first = pair.to_ps.call(1, &vec![1; len]);
        let held = next_request(&pair.ps).await;
        let unsent = pair.to_ps.call(2, b"");
        drop(pair.to_ps.call(3, b""));
        assert!(!first.is_done());
        unsent.cancel();
        first.cancel();
        assert!(first.is_done());
        fails(first.await, Cancelled, true, "cancelled");
        fails(unsent.await, Cancelled, false, "cancelled");

        let second = pair.to_ps.call(4, &vec![4; len]);
        // A journey there and back, in which the second request could have overwritten the first.
        let back = pair.to_trainer.call(0, b"");
        next_request(&pair.trainer).await.reply(b"").unwrap();
        back.await.unwrap();
        assert!(*held.body() == *vec![1; len]);
        reply_in_kind(held).unwrap();

        let request = next_request(&pair.ps).await;
        assert_eq!(request.op(), 4);
        reply_in_kind(request).unwrap();
        assert!(*second.await.unwrap() == *vec![4; len]);
    }
}

#[tokio::test]
async fn replies_that_are_kept_stall_nothing_and_stay_as_they_came() {
    let pair = Pair::start("slotsPerLane: 2").await;
    echo(&pair.ps);
    let mut kept = Vec::new();
    for call in 0..50 {
        kept.push(pair.to_ps.call(0, &noise(call, 16 << 10)).await.unwrap());
    }
    drop(pair);
    assert!(kept.iter().enumerate().all(|(call, reply)| **reply == *noise(call, 16 << 10)));
}

#[tokio::test]
async fn requests_that_are_held_stall_no_other_call_and_are_answered_in_any_order() {
    let pair = Pair::start("slotsPerLane: 4").await;
    let (mut calls, mut held) = (Vec::new(), Vec::new());
    for call in 0..7 {
        calls.push(pair.to_ps.call(0, &noise(call, 16 << 10)));
        held.push(next_request(&pair.ps).await);
    }
    echo(&pair.ps);
    for call in 100..200 {
        assert!(*pair.to_ps.call(0, &noise(call, 16 << 10)).await.unwrap() == *noise(call, 16 << 10));
    }
    held.into_iter().rev().for_each(|request| reply_in_kind(request).unwrap());
    for (call, reply) in join_all(calls).await.into_iter().enumerate() {
        assert!(*reply.unwrap() == *noise(call, 16 << 10));
    }
}

#[tokio::test]
async fn replies_given_just_before_close_arrive() {
    let dev = Dev::start(&crate::job(1, "responseSlotSize: 1Mi")).await;
    let trainer = join(&dev, "trainer-0").await;
    for round in 0..6 {
        let ps = join(&dev, "ps-0").await;
        let to_ps = trainer.with_timeout(PATIENCE).peer_by_id(ps.id()).await.unwrap().with_timeout(PATIENCE);
        let calls: Vec<_> = (0..16).map(|_| to_ps.call(0, b"")).collect();
        let held = join_all(calls.iter().map(|_| next_request(&ps))).await;
        let answer = noise(round, [1, 1 << 20][round % 2]);
        held.into_iter().for_each(|request| request.reply(&answer).unwrap());
        ps.close();
        for call in calls {
            assert!(*call.await.unwrap() == *answer);
        }
    }
}

#[tokio::test]
async fn closing_ends_the_members_own_calls_and_those_of_its_peers() {
    let pair = Pair::start("").await;
    let (outgoing, incoming) = (pair.to_ps.call(0, b""), pair.to_trainer.call(0, b""));
    let (at_ps, at_trainer) = (next_request(&pair.ps).await, next_request(&pair.trainer).await);
    pair.trainer.close();

    fails(outgoing.await, Cancelled, true, "closed");
    fails(pair.to_ps.call(0, b"").await, Cancelled, false, "closed");
    assert!(wait::done("the requests to end", pair.trainer.requests().recv()).await.is_none());
    fails(incoming.await, PeerGone, true, "trainer-0");
    // Nobody is there to hear either answer, which is no fault of the handlers.
    at_ps.reply(b"").unwrap();
    at_trainer.reply(b"").unwrap();
}
