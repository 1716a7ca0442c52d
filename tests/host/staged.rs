//! Exports of ordinary memory, lists, and a member's own handles, through real agents and Tcp lanes.

use std::sync::{Arc, mpsc};

use anyhow::ensure;
use futures::future::join_all;
use laneway::ErrorKind::{Cancelled, Denied, Draining, OutOfRange, PeerGone, Revoked, Timeout};
use laneway::{Access, Host, List, Member, Peer, ReadOnly};
use laneway_tests::dev::Dev;
use laneway_tests::wait;

use crate::rig::*;

const MIB: usize = 1 << 20;

#[tokio::test]
async fn ordinary_memory_of_any_length_is_read_and_written_and_handed_back() {
    let Pair { ps, trainer, .. } = &Pair::patient("").await;
    for len in [0, 1, 8192, 8193, 2 * MIB, 20 * MIB + 3] {
        let before = noise(len, len);
        let after = noise(len + 1, len);
        let export = ps.export(before.clone(), Access::READ_WRITE).unwrap();
        assert_eq!(export.zero_copy(), len == 0);
        assert!(trainer.read(export.handle(), vec![0; len], 0).await.unwrap() == before);
        assert!(*trainer.read(export.handle(), trainer.alloc(len).unwrap(), 0).await.unwrap() == before);

        trainer.write(export.handle(), buffer_of(trainer, &after), 0, Some((1, b""))).await.unwrap();
        ps.recv(1).await.unwrap();
        assert!(export.with(|bytes| *bytes == *after));
        trainer.write(export.handle(), before.clone(), 0, None).await.unwrap();
        assert!(export.revoke().await.unwrap() == before);
    }
}

#[tokio::test]
async fn any_owner_of_bytes_can_be_exported_and_one_that_is_read_only_is_no_destination() {
    let Pair { ps, trainer, .. } = &Pair::patient("").await;
    let fixed = || ReadOnly(Arc::<[u8]>::from(*b"fixed"));
    let export = ps.export(fixed(), Access::READ).unwrap();
    let Host(read) = trainer.read(export.handle(), Host(Box::<[u8]>::from([0; 5])), 0).await.unwrap();
    assert_eq!(&*read, b"fixed");
    fails(trainer.read(export.handle(), fixed(), 0).await, Denied, false, "read-only");
    let refused = fails(ps.export(fixed(), Access::READ_WRITE), Denied, false, "read-only");
    assert_eq!(&*refused.into_memory::<ReadOnly<Arc<[u8]>>>().unwrap().0, b"fixed");
}

#[tokio::test]
async fn a_refused_staged_transfer_touches_nothing() {
    let pair = Pair::on(Dev::start(&crate::job(2, "requestTimeout: 2m")).await).await;
    let Pair { ps, trainer, to_trainer, .. } = &pair;
    let third = join(&pair.dev, "trainer-1").await;
    let read_only = ps.export(vec![7; 3 * MIB], Access::READ).unwrap();
    let narrow = ps.export(vec![7; 3 * MIB], Access::READ_WRITE.to(to_trainer)).unwrap();
    let source = || vec![1; 2 * MIB];
    fails(trainer.write(read_only.handle(), source(), 0, None).await, Denied, false, "read-only");
    fails(third.write(narrow.handle(), source(), 0, None).await, Denied, false, "another member");
    fails(trainer.write(narrow.handle(), source(), 2 << 20, None).await, OutOfRange, false, "range 0, (2097152, 0, ");
    let twice = [(0, 0, 10), (9, 20, 10)];
    fails(trainer.write_many(narrow.handle(), source(), &twice, None).await, OutOfRange, false, "overlaps range 0");

    let handle = narrow.handle().to_vec();
    assert!([read_only.revoke().await.unwrap(), narrow.revoke().await.unwrap()].concat().iter().all(|&byte| byte == 7));
    let error = fails(trainer.read(&handle, source(), 0).await, Revoked, false, "revoked");
    assert!(error.into_memory::<Vec<u8>>().unwrap() == source());
    ps.close();
    wait::until("the owner to be gone", async || {
        ensure!(trainer.read(&handle, source(), 0).await.unwrap_err().kind() == PeerGone);
        Ok(())
    })
    .await;
}

#[tokio::test]
async fn lists_that_are_cut_differently_at_each_end_move_as_one_with_one_notify() {
    let Pair { ps, trainer, .. } = &Pair::patient("").await;
    let data = noise(0, 5 * MIB);
    let ordinary = |bytes: &[u8], each| List(bytes.chunks(each).map(<[u8]>::to_vec).collect());
    let pooled = |me, bytes: &[u8], each| List(bytes.chunks(each).map(|part| buffer_of(me, part)).collect());
    let blank = vec![0; data.len()];

    let staged = ps.export(ordinary(&blank, 500), Access::READ_WRITE).unwrap();
    let direct = ps.export(pooled(ps, &blank, 70_001), Access::READ_WRITE).unwrap();
    assert!(direct.zero_copy() && !staged.zero_copy());
    trainer.write(staged.handle(), pooled(trainer, &data, 100_003), 0, Some((1, b""))).await.unwrap();
    trainer.write(direct.handle(), ordinary(&data, 999), 0, Some((1, b""))).await.unwrap();
    for handle in [staged.handle(), direct.handle()] {
        ps.recv(1).await.unwrap();
        assert!(trainer.read(handle, ordinary(&blank, MIB + 1), 0).await.unwrap().0.concat() == data);
        let List(parts) = trainer.read(handle, pooled(trainer, &blank, 30_000), 0).await.unwrap();
        assert!(parts.iter().flat_map(|part| part.iter()).eq(&data));
    }
    assert!(staged.with_part(1, |part| *part == data[500..1000]));
    assert!(staged.revoke().await.unwrap().0.concat() == data);

    let buffer = trainer.alloc(10).unwrap();
    let overlapping = List(vec![buffer.slice(0..6), buffer.slice(5..10)]);
    fails(trainer.read(direct.handle(), overlapping, 0).await, OutOfRange, false, "parts 0 and 1");
}

#[tokio::test]
async fn scattered_pages_of_a_staged_export_go_where_their_ranges_say() {
    const PAGE: usize = 3000;
    let Pair { ps, trainer, .. } = &Pair::patient("requestSlotSize: 64\n  responseSlotSize: 64").await;
    let data = noise(0, 1000 * PAGE);
    let ranges: Vec<_> =
        (0..1000).map(|page| ((page * 7 % 1000 * PAGE) as u64, (page * PAGE) as u64, PAGE as u64)).collect();
    let export = ps.export(vec![0; data.len()], Access::READ_WRITE).unwrap();
    trainer.write_many(export.handle(), buffer_of(trainer, &data), &ranges, None).await.unwrap();
    assert!(export.with(|bytes| bytes[7 * PAGE..8 * PAGE] == data[PAGE..2 * PAGE]));
    assert!(trainer.read_many(export.handle(), vec![0; data.len()], &ranges).await.unwrap() == data);
    assert!(trainer.read(export.handle(), vec![0; PAGE], 0).await.unwrap() == data[..PAGE]);
}

#[tokio::test]
async fn staged_transfers_go_on_through_rebuilds_epochs_and_agent_kills() {
    let pair = Pair::patient("").await;
    let export = pair.ps.export(vec![0; 5 * MIB], Access::READ_WRITE).unwrap();
    pair.through_faults(async |round| {
        let data = noise(round, (5 * MIB) >> (round % 4 * 4));
        pair.trainer.write(export.handle(), data.clone(), 0, Some((round as u64, b""))).await.unwrap();
        assert_eq!(pair.ps.recv_matching(0, 0, None).await.unwrap().tag(), round as u64);
        assert!(export.with(|bytes| bytes.starts_with(&data)));
        assert!(pair.trainer.read(export.handle(), vec![0; data.len()], 0).await.unwrap() == data);
    })
    .await;
}

#[tokio::test]
async fn two_members_whose_handlers_read_each_other_go_on_with_all_slots_full() {
    const SLOTS: usize = 4;
    let Pair { ps, trainer, to_ps, to_trainer, .. } = &Pair::patient("lanes: 1\n  slotsPerLane: 4").await;
    let data = noise(0, 12 * MIB);
    let exports = [ps, trainer].map(|me| me.export(data.clone(), Access::READ).unwrap());
    let calls = |peer: &Peer, handle| Vec::from_iter((0..3 * SLOTS).map(|_| peer.call(0, handle)));
    let calls = [calls(to_trainer, exports[0].handle()), calls(to_ps, exports[1].handle())];

    // Neither starts to read before both hold all the requests that can be in flight.
    let hold = async |me| join_all((1..SLOTS).map(|_| next_request(me))).await;
    let held = tokio::join!(hold(ps), hold(trainer));
    let serve = async |me: &Member, mut held: Vec<laneway::Request>| {
        for _ in 0..3 * SLOTS {
            let request = match held.pop() {
                Some(request) => request,
                None => next_request(me).await,
            };
            assert!(me.read(request.body(), vec![0; data.len()], 0).await.unwrap() == data);
            request.reply(b"").unwrap();
        }
    };
    tokio::join!(serve(ps, held.0), serve(trainer, held.1));
    assert!(join_all(calls.into_iter().flatten()).await.iter().all(Result::is_ok));
}

#[tokio::test]
async fn many_readers_share_an_owners_bounded_memory() {
    let dev = Dev::start(&crate::job(6, "requestTimeout: 2m")).await;
    let ps = join(&dev, "ps-0").await;
    let readers = join_all((0..6).map(async |rank| join(&dev, &format!("trainer-{rank}")).await)).await;
    let data = noise(0, 40 * MIB);
    let export = ps.export(data.clone(), Access::READ).unwrap();
    let reads: Vec<_> = readers.iter().map(|me| me.read(export.handle(), vec![0; data.len()], 0)).collect();
    while !reads.iter().all(laneway::Operation::is_done) {
        // The budget, and the one piece that each is always granted.
        assert!(ps.stats().copy_bytes <= (32 + 6 * 2) << 20);
        tokio::task::yield_now().await;
    }
    assert!(join_all(reads).await.into_iter().all(|read| read.unwrap() == data));
    wait::until("the staging buffers to be let go", async || {
        ensure!(ps.stats().copy_bytes == 0);
        Ok(())
    })
    .await;
}

/// Its first copy says that it has begun and then waits to be let go.
struct Gated {
    bytes: Vec<u8>,
    uses: usize,
    begun: mpsc::Sender<()>,
    gate: mpsc::Receiver<()>,
}

impl AsMut<[u8]> for Gated {
    fn as_mut(&mut self) -> &mut [u8] {
        if std::thread::current().name() == Some("laneway-helper") && self.uses == 0 {
            self.uses += 1;
            self.begun.send(()).unwrap();
            self.gate.recv().unwrap();
        }
        &mut self.bytes
    }
}

fn gated() -> (Host<Gated>, mpsc::Receiver<()>, mpsc::Sender<()>) {
    let (begun, has_begun) = mpsc::channel();
    let (open, gate) = mpsc::channel();
    (Host(Gated { bytes: vec![0; 4 * MIB], uses: 0, begun, gate }), has_begun, open)
}

#[tokio::test]
async fn a_revoke_and_a_cancel_wait_for_the_copy_under_way_and_deadlines_do_not() {
    let Pair { ps, trainer, to_trainer, to_ps, .. } = &Pair::patient("").await;
    echo(trainer);
    let (memory, has_begun, open) = gated();
    let export = ps.export(memory, Access::READ).unwrap();
    let read = trainer.with_timeout(SHORT).read(export.handle(), vec![0; 4 * MIB], 0);
    let patient = trainer.read(export.handle(), vec![0; 4 * MIB], 0);
    has_begun.recv().unwrap();
    let revoke = export.revoke();
    fails(read.await, Timeout, false, "with 0 of 4194304 bytes moved");
    assert_echoes(to_trainer).await;
    assert!(!revoke.is_done() && ps.pending()[0].reason.contains("being copied"));
    open.send(()).unwrap();
    assert_eq!(revoke.await.unwrap().0.uses, 1);
    assert_eq!(patient.await.unwrap_err().kind(), Revoked);

    let export = ps.export(vec![1; 4 * MIB], Access::READ).unwrap();
    let (memory, has_begun, open) = gated();
    let read = trainer.read(export.handle(), memory, 0);
    has_begun.recv().unwrap();
    read.cancel();
    assert!(!read.is_done() && trainer.pending()[0].peer.as_ref().unwrap().id() == to_ps.id());
    open.send(()).unwrap();
    let Err(error) = read.await else { panic!("it was cancelled") };
    assert_eq!(error.kind(), Cancelled);
    assert_eq!(error.into_memory::<Host<Gated>>().unwrap().0.bytes.iter().filter(|&&byte| byte == 1).count(), 2 * MIB);
}

#[tokio::test]
async fn a_member_is_its_own_peer_and_uses_its_own_handles_with_no_agent() {
    let Pair { ps, dev, .. } = &Pair::patient("").await;
    let _stopped = Stopped::new(dev.agent_pid(PS)).await;
    let own = peer(ps, "ps", 0).await;
    assert!(own.id() == ps.id() && ps.peer_by_id(ps.id()).await.is_ok() && ps.peers("ps").is_empty());
    echo(ps);
    let data = noise(0, 3 * MIB);
    assert!(*own.call(0, &data).await.unwrap() == data);

    let pooled = ps.export(ps.alloc(data.len()).unwrap(), Access::READ_WRITE).unwrap();
    let staged = ps.export(vec![0; data.len()], Access::READ_WRITE.to(&own)).unwrap();
    for handle in [pooled.handle(), staged.handle()] {
        ps.write(handle, data.clone(), 0, Some((1, b"done"))).await.unwrap();
        let notify = ps.recv_matching(1, u64::MAX, Some(&own)).await.unwrap();
        assert_eq!((notify.body(), notify.peer().id()), (&b"done"[..], ps.id()));
        assert!(*ps.read(handle, ps.alloc(data.len()).unwrap(), 0).await.unwrap() == data);
        fails(ps.write(handle, vec![0; data.len()], 1, None).await, OutOfRange, false, "range 0");
    }
    assert!(staged.revoke().await.unwrap() == data && **pooled.memory() == data);
    ps.drain().await.unwrap();
    fails(own.call(0, b"").await, Draining, false, "draining");
}

#[tokio::test]
async fn a_member_counts_what_it_has_done_and_tells_what_it_waits_for() {
    let Pair { ps, trainer, to_ps, .. } = &Pair::patient("").await;
    let export = ps.export(ps.alloc(40 * MIB).unwrap(), Access::READ).unwrap();
    let read = trainer.read(export.handle(), trainer.alloc(40 * MIB).unwrap(), 0);
    wait::until("the read to end", async || {
        ensure!(read.is_done());
        Ok(())
    })
    .await;
    assert_eq!(read.bytes_moved(), 40 << 20);
    let beyond = trainer.read(export.handle(), trainer.alloc(40 * MIB).unwrap(), 1).await;
    fails(beyond, OutOfRange, false, "range 0, (1, 0, 41943040), goes beyond the end of ps-0's export");

    let _unanswered = to_ps.call(0, b"");
    fails(to_ps.with_timeout(SHORT).call(0, b"").await, Timeout, true, "did not answer");
    let stats = trainer.stats();
    assert_eq!((stats.reads, stats.bytes_read, stats.failures, stats.timeouts, stats.pending), (1, 40 << 20, 2, 1, 1));
    let [call] = &trainer.pending()[..] else { panic!("{:?}", trainer.pending()) };
    assert_eq!((call.kind, &*call.reason), ("call", "ps-0 did not answer"));
    assert!(call.age >= SHORT && ps.stats().exports == 1);
}
