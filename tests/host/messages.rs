//! Tagged messages through the public library, real agents and Tcp lanes.

use anyhow::ensure;
use futures::future::join_all;
use laneway::ErrorKind::{Cancelled, PeerGone, Timeout};
use laneway::{Member, Message, Operation};
use laneway_tests::dev::Dev;
use laneway_tests::wait;

use crate::rig::{Pair, SHORT, assert_echoes, echo, fails, join, noise, peer};

async fn any(me: &Member) -> Message {
    me.recv_matching(0, 0, None).await.unwrap()
}

async fn assert_no_more(me: &Member) {
    fails(me.with_timeout(SHORT).recv_matching(0, 0, None).await, Timeout, false, "no matching message");
}

/// Sends a message of each length, all at once, and expects them in that order.
async fn assert_in_order(pair: &Pair, first: usize, lens: &[usize]) {
    let messages: Vec<_> = (first..).zip(lens).map(|(number, &len)| (number as u64, noise(number, len))).collect();
    let sends: Vec<_> = messages.iter().map(|(tag, body)| pair.to_ps.send(*tag, body)).collect();
    for (tag, body) in &messages {
        let message = any(&pair.ps).await;
        assert!(message.tag() == *tag && message.body() == body, "{message:?} came in place of {tag:#x}");
    }
    join_all(sends).await.into_iter().for_each(|sent| sent.unwrap());
}

#[tokio::test]
async fn one_peers_messages_arrive_in_order_whatever_their_sizes() {
    let pair = Pair::patient("lanes: 4").await;
    let mut lens: Vec<_> = (0..3000).map(|number| if number % 50 == 7 { 300_000 } else { number % 200 }).collect();
    lens[100] = 20 << 20;
    assert_in_order(&pair, 0, &lens).await;
    assert_no_more(&pair.ps).await;
}

#[tokio::test]
async fn a_receive_takes_the_oldest_message_that_its_mask_matches() {
    let pair = Pair::patient("").await;
    let early = [pair.ps.recv(0x30), pair.ps.recv_matching(0x30, 0xf0, None)];
    for tag in [0x11, 0x21, 0x12, 0x30, 0x22, 0x30, u64::MAX] {
        pair.to_ps.send(tag, &[]).await.unwrap();
    }
    assert!(join_all(early).await.into_iter().all(|message| message.unwrap().tag() == 0x30));
    for (tag, mask, found) in [(0x2f, 0xf0, 0x21), (0x02, 0x0f, 0x12), (u64::MAX, u64::MAX, u64::MAX), (9, 0, 0x11)] {
        assert_eq!(pair.ps.recv_matching(tag, mask, None).await.unwrap().tag(), found);
    }
    fails(pair.ps.with_timeout(SHORT).recv(0x122).await, Timeout, false, "no matching message");
    assert_eq!(any(&pair.ps).await.tag(), 0x22);
}

#[tokio::test]
async fn a_receive_for_one_peer_passes_over_the_others_and_ends_when_that_peer_goes() {
    let pair = Pair::on(Dev::start(&crate::job(2, "requestTimeout: 2m")).await).await;
    let third = join(&pair.dev, "trainer-1").await;
    let (from_third, to_third) = (peer(&third, "ps", 0).await, peer(&pair.ps, "trainer", 1).await);
    pair.to_ps.send(1, b"first").await.unwrap();
    from_third.send(1, b"second").await.unwrap();
    from_third.send(2, b"last words").await.unwrap();
    let message = pair.ps.recv_matching(1, u64::MAX, Some(&to_third)).await.unwrap();
    assert_eq!((message.body(), message.peer().id()), (&b"second"[..], third.id()));

    let waiting = pair.ps.recv_matching(1, u64::MAX, Some(&to_third));
    third.close();
    fails(waiting.await, PeerGone, false, "trainer-1");
    assert_eq!(pair.ps.recv_matching(0, 0, Some(&to_third)).await.unwrap().body(), b"last words");
    assert_eq!(pair.ps.recv(1).await.unwrap().body(), b"first");
}

#[tokio::test]
async fn messages_that_nobody_receives_hold_back_their_sender_but_no_call() {
    let pair = Pair::patient("lanes: 2\n  slotsPerLane: 4").await;
    echo(&pair.ps);
    // What overtakes on the other lane is taken in beyond the limit: in the window of the last message to find room,
    // and in that of the first to find none. A window is half the slots, each with up to 256 small messages.
    for (len, room, on_its_way) in [(8, 1024, 8 * 256), (1 << 20, 16, 8)] {
        let count = room + on_its_way + 30;
        let body = noise(len, len);
        let mut sends: Vec<_> = (0..count).map(|tag| pair.to_ps.send(tag as u64, &body)).collect();
        join_all(sends.drain(..room)).await.into_iter().for_each(|sent| sent.unwrap());
        for _ in 0..100 {
            assert_echoes(&pair.to_ps).await;
        }
        assert!(*pair.to_ps.call(0, &body).await.unwrap() == *body);
        assert!(!sends[on_its_way..].iter().any(Operation::is_done), "too many of {len} bytes were taken in");

        for tag in 0..count {
            let message = any(&pair.ps).await;
            assert!(message.tag() == tag as u64 && message.body() == body, "{message:?}");
        }
        join_all(sends).await.into_iter().for_each(|sent| sent.unwrap());
    }
}

#[tokio::test]
async fn a_sender_that_gives_up_again_and_again_cannot_overfill_the_receiver() {
    let pair = Pair::patient("").await;
    join_all((0..1024).map(|tag| pair.to_ps.send(tag, b""))).await.into_iter().for_each(|sent| sent.unwrap());
    let (hasty, mut taken_in) = (pair.to_ps.with_timeout(SHORT / 10), 0);
    for _ in 0..40 {
        taken_in += join_all((0..8).map(|tag| hasty.send(tag, b""))).await.iter().flatten().count();
    }
    assert!(taken_in <= 8 * 8, "{taken_in} more were taken in");
}

#[tokio::test]
async fn a_receive_that_is_dropped_loses_no_message_and_keeps_their_order() {
    let pair = Pair::patient("").await;
    drop(pair.ps.recv(1));
    for order in [[0, 1], [1, 0]] {
        let mut matched = [Some(pair.ps.recv(1)), Some(pair.ps.recv(1))];
        for body in [b"a", b"b", b"c"] {
            pair.to_ps.send(1, body).await.unwrap();
        }
        wait::until("the receives to be matched", async || {
            ensure!(matched.iter().flatten().all(Operation::is_done), "one waits");
            Ok(())
        })
        .await;
        order.into_iter().for_each(|index| matched[index] = None);
        for body in [b"a", b"b", b"c"] {
            assert_eq!(pair.ps.recv(1).await.unwrap().body(), body, "dropped in the order {order:?}");
        }
    }
}

#[tokio::test]
async fn a_send_that_is_cancelled_holds_up_none_behind_it() {
    let pair = Pair::patient("").await;
    for tag in 0..300 {
        let doomed = pair.to_ps.send(2 * tag, &vec![0; [10, 500_000][usize::from(tag % 3 == 0)]]);
        let next = pair.to_ps.send(2 * tag + 1, b"");
        drop(doomed);
        next.await.unwrap();
        let first = any(&pair.ps).await.tag();
        assert_eq!(if first == 2 * tag { any(&pair.ps).await.tag() } else { first }, 2 * tag + 1);
    }
}

#[tokio::test]
async fn messages_arrive_once_and_in_order_through_rebuilds_epochs_and_agent_kills() {
    let pair = Pair::patient("").await;
    let lens: Vec<_> = (0..60).map(|number| [0, 50, 5000, 9, 200_000][number % 5]).collect();
    pair.through_faults(async |round| assert_in_order(&pair, round * lens.len(), &lens).await).await;
    assert_no_more(&pair.ps).await;
}

#[tokio::test]
async fn a_message_that_had_arrived_can_be_taken_after_closing() {
    let pair = Pair::patient("").await;
    pair.to_ps.send(1, b"kept").await.unwrap();
    pair.ps.close();
    assert_eq!(pair.ps.recv(1).await.unwrap().body(), b"kept");
    fails(pair.ps.recv(1).await, Cancelled, false, "closed");
}
