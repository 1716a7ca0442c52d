//! Memory that is handed back after a timeout, a cancellation or a revocation is touched by nobody.

use std::time::{Duration, Instant};

use anyhow::ensure;
use futures::FutureExt;
use futures::future::{LocalBoxFuture, join_all};
use laneway::ErrorKind::{Cancelled, Revoked, Timeout, Unfenced};
use laneway::{Access, Buffer, Export, Member, Operation};
use laneway_tests::wait;

use crate::rig::{
    PS, Pair, SHORT, Stopped, TRAINER, assert_echoes, await_metric, buffer_of, echo, fails, metric, next_request,
    reply_in_kind,
};

/// More than the sockets hold.
const LEN: usize = 24 << 20;
/// What memory holds at first, on each side, and once it has been handed back.
const OWNERS: u8 = 1;
const USERS: u8 = 2;
const REFILL: u8 = 3;

fn full_of(me: &Member, byte: u8) -> Buffer {
    buffer_of(me, &vec![byte; LEN])
}

fn refill(buffer: &mut Buffer) {
    buffer.get_mut().expect("the only handle").fill(REFILL);
}

fn is_all(bytes: &[u8], byte: u8) -> bool {
    *bytes == *vec![byte; bytes.len()]
}

/// An export of the shard's, to which every lane has a key, and a buffer of the trainer's that its agent has.
async fn start() -> (Pair, Export, Buffer) {
    let pair = Pair::patient("").await;
    let export = pair.ps.export(full_of(&pair.ps, OWNERS), Access::READ_WRITE).unwrap();
    let mut buffer = pair.trainer.read(export.handle(), full_of(&pair.trainer, 0), 0).await.unwrap();
    buffer.get_mut().unwrap().fill(USERS);
    (pair, export, buffer)
}

/// Lets the agent go on, and waits until all that it was holding back has had its chance.
async fn release(pair: &Pair, stopped: Stopped) {
    echo(&pair.trainer);
    let meanwhile = pair.to_trainer.call(0, b"meanwhile");
    drop(stopped);
    assert_eq!(&*meanwhile.await.unwrap(), b"meanwhile");
    let probe = pair.ps.export(pair.ps.alloc(LEN).unwrap(), Access::READ).unwrap();
    pair.trainer.read(probe.handle(), vec![0; LEN], 0).await.unwrap();
    pair.dev.ready_lane_sets(1).await;
}

#[tokio::test]
async fn a_read_that_timed_out_never_fills_its_buffer_later() {
    let (pair, export, buffer) = start().await;
    let stopped = Stopped::new(pair.dev.agent_pid(PS)).await;
    let error = pair.trainer.with_timeout(SHORT).read(export.handle(), buffer, 0).await.unwrap_err();
    assert_eq!(error.kind(), Timeout, "{error}");
    let mut buffer = error.into_memory().unwrap();
    refill(&mut buffer);
    release(&pair, stopped).await;
    assert!(is_all(&buffer, REFILL));
}

#[tokio::test]
async fn a_write_that_timed_out_never_sends_what_its_buffer_holds_later() {
    let (pair, export, buffer) = start().await;
    let stopped = Stopped::new(pair.dev.agent_pid(PS)).await;
    let error = pair.trainer.with_timeout(SHORT).write(export.handle(), buffer, 0, Some((1, b""))).await.unwrap_err();
    assert_eq!(error.kind(), Timeout, "{error}");
    let mut buffer = error.into_memory().unwrap();
    refill(&mut buffer);
    release(&pair, stopped).await;
    assert!(!export.revoke().await.unwrap().contains(&REFILL));
    fails(pair.ps.with_timeout(SHORT).recv(1).await, Timeout, false, "no matching message");
}

#[tokio::test]
async fn a_large_call_that_timed_out_neither_sends_nor_fills_memory_that_is_used_again() {
    let (pair, _export, into) = start().await;
    let hasty = pair.to_ps.with_timeout(Duration::from_secs(2));
    let answered = hasty.call_into(1, &[], into);
    let request = next_request(&pair.ps).await;
    let stopped = Stopped::new(pair.dev.agent_pid(PS)).await;
    request.reply(&vec![OWNERS; LEN]).unwrap();
    assert_eq!(hasty.call(2, &vec![USERS; LEN]).await.unwrap_err().kind(), Timeout);
    let mut into = fails(answered.await, Timeout, true, "").into_memory().unwrap();
    refill(&mut into);
    // The pool gives out the request's memory again, as soon as it takes that to be free.
    let reused = full_of(&pair.trainer, REFILL);
    release(&pair, stopped).await;

    let last = pair.to_ps.call(3, b"");
    loop {
        let request = next_request(&pair.ps).await;
        if request.op() == 3 {
            break reply_in_kind(request).unwrap();
        }
        assert!(is_all(request.body(), USERS));
    }
    last.await.unwrap();
    assert!(is_all(&into, REFILL) && is_all(&reused, REFILL));
}

#[tokio::test]
async fn a_peer_that_is_held_back_neither_reads_nor_writes_a_revoked_export() {
    let (pair, export, buffer) = start().await;
    let (handle, into) = (export.handle().to_vec(), full_of(&pair.trainer, USERS));
    let both = || [pair.trainer.write(&handle, buffer.clone(), 0, None), pair.trainer.read(&handle, into.clone(), 0)];
    let mut transfers: Vec<_> = (0..500).flat_map(|_| both()).collect();
    transfers.remove(0).await.unwrap();
    let stopped = Stopped::new(pair.dev.agent_pid(TRAINER)).await;
    let mut memory = export.revoke().await.unwrap();
    refill(&mut memory);
    release(&pair, stopped).await;

    let errors: Vec<_> = join_all(transfers).await.into_iter().filter_map(Result::err).collect();
    assert!(!errors.is_empty());
    errors.iter().for_each(|error| assert_eq!(error.kind(), Revoked, "{error}"));
    assert!(is_all(&memory, REFILL) && !into.contains(&REFILL));
}

#[tokio::test]
async fn memory_is_unfenced_while_the_members_own_agent_hangs_and_free_afterwards() {
    let (pair, export, mut buffer) = start().await;
    let (hasty, mut exported) = (pair.trainer.with_timeout(SHORT), full_of(&pair.trainer, USERS));
    let own = hasty.export(exported.clone(), Access::READ_WRITE).unwrap();
    let stopped = Stopped::new(pair.dev.agent_pid(TRAINER)).await;
    let (read, revoked, ordinary) = tokio::join!(
        hasty.read(export.handle(), buffer.clone(), 0),
        own.revoke(),
        hasty.read(export.handle(), vec![USERS; 100], 0)
    );
    for result in [read, revoked] {
        assert!(fails(result, Unfenced, true, "not confirmed").into_memory::<Buffer>().is_none());
    }
    assert_eq!(fails(ordinary, Timeout, true, "").into_memory(), Some(vec![USERS; 100]));
    assert!(buffer.get_mut().is_none() && exported.get_mut().is_none());

    release(&pair, stopped).await;
    wait::until("the memory to be free", async || {
        ensure!(buffer.get_mut().is_some() && exported.get_mut().is_some(), "it is still lent");
        Ok(())
    })
    .await;
}

/// Cancels or drops an operation that has had some microseconds. It gives true if the cancellation came in time.
fn interrupt<T: 'static>(operation: Operation<T>, rng: &mut fastrand::Rng) -> LocalBoxFuture<'static, bool> {
    let moment = Instant::now() + Duration::from_micros(rng.u64(..20).pow(2));
    while Instant::now() < moment {
        std::hint::spin_loop();
    }
    if rng.u8(..4) == 0 {
        return std::future::ready(false).boxed_local();
    }
    operation.cancel();
    let cancelled = |error: laneway::Error| assert_eq!(error.kind(), Cancelled, "{error}");
    operation.map(move |result| result.map_err(cancelled).is_err()).boxed_local()
}

#[tokio::test]
async fn ten_thousand_cancellations_leave_nothing_behind() {
    const MOST: usize = 200_000;
    let Pair { ps, trainer, to_ps, dev, .. } = &Pair::patient("").await;
    echo(ps);
    let (receiver, body) = (ps.clone(), vec![0; MOST]);
    tokio::spawn(async move { while receiver.recv(0).await.is_ok() {} });
    let export = ps.export(ps.alloc(MOST).unwrap(), Access::READ_WRITE).unwrap();
    let (handle, mut rng, mut cancelled) = (export.handle(), fastrand::Rng::new(), 0);
    println!("seed {}", rng.get_seed());

    while cancelled < 10_000 {
        let start = |_| {
            let (len, rng) = (rng.usize(1..MOST), &mut rng);
            let buffer = trainer.alloc(len).unwrap();
            match rng.u8(..8) {
                0 => interrupt(trainer.read(handle, buffer, 0), rng),
                1 => interrupt(trainer.write(handle, buffer, 0, Some((0, b""))), rng),
                2 => interrupt(trainer.read(handle, vec![0; len], 0), rng),
                3 => interrupt(trainer.write_many(handle, vec![0; len], &[(9, 0, 1), (0, 0, len as u64)], None), rng),
                4 => interrupt(to_ps.call(0, &body[..len]), rng),
                5 => interrupt(to_ps.call_into(0, &[&body[..len]], buffer), rng),
                6 => interrupt(to_ps.send(0, &body[..len]), rng),
                _ => interrupt(trainer.export(buffer, Access::READ).unwrap().revoke(), rng),
            }
        };
        cancelled += join_all((0..8).map(start)).await.into_iter().filter(|&in_time| in_time).count();
        // It waits behind what was cancelled, so that no more is ever in use than one block holds.
        to_ps.call(0, &body).await.unwrap();
    }

    drop(export);
    for (me, node) in [(ps, PS), (trainer, TRAINER)] {
        for name in ["transfers", "send_entries", "exports"] {
            await_metric(dev, node, name, 0).await;
        }
        assert_echoes(to_ps).await;
        // If a single byte were still in use, this would take a second block.
        let whole = me.export(me.alloc(16 << 20).unwrap(), Access::READ).unwrap();
        [trainer, ps][node].read(whole.handle(), vec![0], 0).await.unwrap();
        assert_eq!(metric(dev, node, "blocks").await, 1, "on node {node}");
    }
}

#[tokio::test]
async fn memory_that_a_stopped_agent_still_has_stays_lent_after_its_member_is_dropped() {
    let (Pair { ps, to_trainer, dev, .. }, export, _buffer) = start().await;
    let mut memory = export.memory().clone();
    let _stopped = Stopped::new(dev.agent_pid(PS)).await;
    drop((export, to_trainer, ps));
    assert!(memory.get_mut().is_none());
}
