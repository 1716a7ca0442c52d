//! One-sided reads and writes through the public library, real agents and Tcp lanes. The shard owns the exports.

use std::process::Stdio;

use anyhow::ensure;
use futures::future::join_all;
use laneway::ErrorKind::{Denied, OutOfRange, PeerGone, Revoked, Timeout, Unsupported};
use laneway::{Access, Buffer, Export, Member};
use laneway_tests::dev::Dev;
use laneway_tests::{command, wait};

use crate::rig::{
    PS, Pair, SHORT, TRAINER, assert_echoes, await_metric, buffer_of, echo, fails, join, lineage, metric, metrics,
    noise, peer,
};

const OWNER_SOCKET: &str = "LANEWAY_TEST_OWNER_SOCKET";

fn export_of(me: &Member, bytes: &[u8], access: Access) -> Export {
    me.export(buffer_of(me, bytes), access).unwrap()
}

#[tokio::test]
async fn reads_and_writes_of_any_size_move_their_bytes_and_no_others() {
    let Pair { ps, trainer, dev, .. } = &Pair::patient("").await;
    let mut expected = noise(0, 10 << 20);
    let export = export_of(ps, &expected, Access::READ_WRITE);
    let edges = [6, 12, 16, 18, 19, 20].into_iter().flat_map(|bits| [(1 << bits) - 1, 1 << bits, (1 << bits) + 1]);
    let (mut moved, handle) = (0, export.handle());
    for (step, len) in [0, 1, 3, 9_000_001].into_iter().chain(edges).enumerate() {
        let (offset, at) = (step * 4099, step as u64 * 4099);
        let (first, second) = (noise(2 * step + 1, len), noise(2 * step + 2, len));
        trainer.write(handle, buffer_of(trainer, &first), at, None).await.unwrap();
        assert!(trainer.read(handle, vec![0; len], at).await.unwrap() == first, "{len} bytes");
        assert!(trainer.write(handle, second.clone(), at, None).await.unwrap() == second);

        let framed = buffer_of(trainer, &vec![7; len + 2]);
        assert!(*trainer.read(handle, framed.slice(1..len + 1), at).await.unwrap() == *second, "{len} bytes");
        assert_eq!((framed[0], framed[len + 1]), (7, 7));
        expected[offset..][..len].copy_from_slice(&second);
        assert!(**export.memory() == *expected, "{len} bytes");
        moved += 2 * len as u64;
    }
    trainer.read(handle, Vec::new(), 10 << 20).await.unwrap();
    assert_eq!(metric(dev, TRAINER, "written_bytes_total").await, moved);
    let series = r#"laneway_read_bytes_total{namespace="default",transport="job",role="trainer",rank="0"}"#;
    assert!(metrics(dev, TRAINER).await.contains(&format!("{series} {moved}\n")));
}

#[tokio::test]
async fn many_ranges_are_gathered_and_scattered_in_one_operation() {
    let Pair { ps, trainer, .. } = &Pair::patient("").await;
    const PAGES: usize = 3000;
    const PAGE: usize = 1500;
    let (mut pages, source) = (Vec::from_iter(0..PAGES), noise(1, PAGES * PAGE));
    fastrand::Rng::with_seed(1).shuffle(&mut pages);
    let rows: Vec<_> = pages.iter().enumerate().map(|(near, far)| (far * PAGE, near * PAGE, near % PAGE)).collect();
    let ranges: Vec<_> = rows.iter().map(|&(far, near, len)| (far as u64, near as u64, len as u64)).collect();
    let blank = || vec![0; source.len()];
    let (mut scattered, mut gathered) = (blank(), blank());
    for (far, near, len) in rows {
        scattered[far..][..len].copy_from_slice(&source[near..][..len]);
        gathered[near..][..len].copy_from_slice(&source[near..][..len]);
    }

    let [one, other] = [(); 2].map(|()| export_of(ps, &blank(), Access::READ_WRITE));
    trainer.write_many(one.handle(), buffer_of(trainer, &source), &ranges, None).await.unwrap();
    trainer.write_many(other.handle(), source.clone(), &ranges, None).await.unwrap();
    assert!(**one.memory() == *scattered && **other.memory() == *scattered);
    assert!(*trainer.read_many(one.handle(), buffer_of(trainer, &blank()), &ranges).await.unwrap() == *gathered);
    assert!(trainer.read_many(one.handle(), blank(), &ranges).await.unwrap() == gathered);
    assert_eq!(trainer.read_many(one.handle(), vec![5], &[]).await.unwrap(), [5]);
}

#[tokio::test]
async fn a_notify_arrives_once_and_after_its_data() {
    let Pair { ps, trainer, .. } = &Pair::patient("lanes: 4").await;
    let export = export_of(ps, &vec![0; 6 << 20], Access::READ_WRITE);
    for (tag, len) in (0..).zip([0, 1, 100_000, 6 << 20, 5, 6 << 20]) {
        let (data, note) = (noise(len + 1, len), noise(len, len % 70_001));
        let notified = async {
            let message = ps.recv_matching(0, 0, None).await.unwrap();
            assert!(export.memory()[..len] == *data, "the notify of {len} bytes came first");
            assert!((message.tag(), message.body(), message.peer().id()) == (tag, &note, trainer.id()));
        };
        let written = async {
            match tag {
                ..4 => drop(trainer.write(export.handle(), buffer_of(trainer, &data), 0, Some((tag, &note))).await?),
                _ => drop(trainer.write(export.handle(), data.clone(), 0, Some((tag, &note))).await?),
            }
            Ok::<_, laneway::Error>(())
        };
        tokio::join!(async { written.await.unwrap() }, notified);
    }
    fails(trainer.write(export.handle(), vec![0], 6 << 20, Some((9, b""))).await, OutOfRange, false, "export");
    fails(ps.with_timeout(SHORT).recv_matching(0, 0, None).await, Timeout, false, "no matching message");
}

#[tokio::test]
async fn thousands_of_transfers_in_flight_each_end_with_their_own_bytes() {
    let Pair { ps, trainer, to_ps, .. } = &Pair::patient("").await;
    const EACH: usize = 701;
    echo(ps);
    let data = noise(0, 6000 * EACH);
    let sources: Vec<_> = data.chunks(60 * EACH).map(|part| export_of(ps, part, Access::READ)).collect();
    let (sink, local) = (export_of(ps, &vec![0; data.len()], Access::READ_WRITE), buffer_of(trainer, &data));
    let start = |index: usize| {
        let (source, at) = (sources[index / 60].handle(), (index % 60 * EACH) as u64);
        let write =
            trainer.write(sink.handle(), local.slice(index * EACH..(index + 1) * EACH), (index * EACH) as u64, None);
        (trainer.read(source, trainer.alloc(EACH).unwrap(), at), write)
    };
    let transfers: Vec<_> = (0..6000).map(start).collect();
    assert_echoes(to_ps).await;
    for ((read, write), expected) in transfers.into_iter().zip(data.chunks(EACH)).rev() {
        assert!(*read.await.unwrap() == *expected && *write.await.unwrap() == *expected);
    }
    assert!(**sink.memory() == *data);
}

#[tokio::test]
async fn any_member_may_use_a_handle_unless_it_is_for_another() {
    let pair = Pair::on(Dev::start(&crate::job(2, "requestTimeout: 2m")).await).await;
    let third = join(&pair.dev, "trainer-1").await;
    let open = export_of(&pair.ps, b"open", Access::READ);
    let narrow = export_of(&pair.ps, b"mine", Access::READ_WRITE.to(&pair.to_trainer));
    peer(&third, "ps", 0).await;

    assert_eq!(third.read(open.handle(), vec![0; 4], 0).await.unwrap(), b"open");
    assert_eq!(pair.trainer.read(narrow.handle(), vec![0; 4], 0).await.unwrap(), b"mine");
    fails(third.read(narrow.handle(), vec![0; 4], 0).await, Denied, false, "another member");
    fails(third.write(narrow.handle(), vec![0; 4], 0, None).await, Denied, false, "another member");
    assert_eq!(&**narrow.memory(), b"mine");
    assert_eq!(pair.ps.read(open.handle(), vec![0; 4], 0).await.unwrap(), b"open");

    let unconnected = export_of(&pair.trainer, b"far", Access::READ);
    fails(third.read(unconnected.handle(), vec![0; 3], 0).await, Revoked, false, "not connected");
}

#[tokio::test]
async fn an_export_ends_at_its_ttl_and_lets_go_of_its_memory() {
    let Pair { ps, trainer, dev, .. } = &Pair::patient("").await;
    let lasting = export_of(ps, b"late", Access::READ.ttl(wait::PATIENCE));
    let mut memory = buffer_of(ps, b"soon");
    let brief = ps.export(memory.clone(), Access::READ.ttl(SHORT)).unwrap();
    let refusal = wait::until("the export to expire", async || {
        let read = trainer.read(brief.handle(), vec![0; 4], 0).await;
        ensure!(read.is_err(), "it can be read");
        Ok(read)
    });
    fails(refusal.await, Revoked, false, "expired");
    await_metric(dev, PS, "exports", 1).await;
    assert_eq!(trainer.read(lasting.handle(), vec![0; 4], 0).await.unwrap(), b"late");
    drop(brief.revoke().await.unwrap());
    assert!(memory.get_mut().is_some());
}

#[tokio::test]
async fn bad_input_gets_a_typed_error_touches_no_memory_and_breaks_no_lane() {
    // No lane is to be failed merely because the machine is busy.
    let manifest = crate::job(1, "requestTimeout: 2m");
    let dev = Dev::start_with(&manifest, None, |dev| _ = dev.env("LANEWAY_LANE_TIMEOUT", "2m")).await;
    let (pair, elsewhere) = tokio::join!(Pair::on(dev), Pair::start(""));
    let Pair { ps, trainer, dev, .. } = &pair;
    let before = lineage(&dev.ready_lane_sets(1).await[0]);

    const LEN: u64 = 2 << 20;
    let (theirs, ours) = (noise(1, 6 << 20), noise(2, 2 << 20));
    let whole = buffer_of(ps, &theirs);
    let export = |access| ps.export(whole.slice(2 << 20..4 << 20), access).unwrap();
    let (good, read_only) = (export(Access::READ_WRITE), export(Access::READ));
    let [revoked, dropped] = [(); 2].map(|()| export(Access::READ_WRITE));
    let stale = [&revoked, &dropped].map(|export| export.handle().to_vec());
    trainer.read(revoked.handle(), vec![0; 1 << 20], 0).await.unwrap();
    revoked.revoke().await.unwrap();
    drop(dropped);
    let foreign = export_of(&elsewhere.ps, &ours, Access::READ_WRITE);

    let (handle, all) = (good.handle(), vec![(0, 0, LEN)]);
    let mut cases = vec![
        (Vec::new(), all.clone(), Denied),
        (handle[..handle.len() - 1].to_vec(), all.clone(), Denied),
        ([handle, &[0]].concat(), all.clone(), Denied),
        (noise(3, handle.len()), all.clone(), Denied),
        (foreign.handle().to_vec(), all.clone(), Denied),
    ];
    cases.extend(stale.map(|handle| (handle, all.clone(), Revoked)));
    cases.extend((0..handle.len()).map(|index| {
        let mut forged = handle.to_vec();
        forged[index] ^= 0x10;
        (forged, all.clone(), Denied)
    }));
    let ranges = [(1, 0, LEN), (LEN, 0, 1), (LEN + 1, 0, 0), (u64::MAX, 0, 2), (u64::MAX - 1, 0, 1), (0, 1, LEN)];
    for range in ranges.into_iter().chain([(0, u64::MAX, 2), (0, 0, u64::MAX)]) {
        cases.extend([vec![range], vec![(0, 0, LEN), range]].map(|ranges| (handle.to_vec(), ranges, OutOfRange)));
    }

    let mut buffer = buffer_of(trainer, &ours);
    for (handle, ranges, kind) in &cases {
        let write = trainer.write_many(handle, buffer, ranges, None).await;
        buffer = fails(write, *kind, false, "").into_memory().unwrap();
        buffer = fails(trainer.read_many(handle, buffer, ranges).await, *kind, false, "").into_memory().unwrap();
        let write = trainer.write_many(handle, ours.clone(), ranges, None).await;
        let heap: Vec<u8> = fails(write, *kind, false, "").into_memory().unwrap();
        let heap: Vec<u8> =
            fails(trainer.read_many(handle, heap, ranges).await, *kind, false, "").into_memory().unwrap();
        assert!(*buffer == *ours && heap == ours && *whole == *theirs, "{handle:?}, {ranges:?}");
    }
    fails(trainer.write(read_only.handle(), buffer, 0, None).await, Denied, false, "read-only");
    fails(trainer.write(read_only.handle(), ours, 0, None).await, Denied, false, "read-only");
    assert!(trainer.read(handle, whole.clone(), 0).await.is_err_and(|error| !error.may_have_run()));
    let empty = ps.export(whole.slice(0..0), Access::READ).unwrap();
    fails(trainer.read(empty.handle(), vec![0], 0).await, OutOfRange, false, "an export of 0 bytes");

    assert!(trainer.read(read_only.handle(), vec![0; 2 << 20], 0).await.unwrap() == theirs[2 << 20..4 << 20]);
    assert!(*whole == *theirs);
    assert_eq!(lineage(&dev.ready_lane_sets(1).await[0]), before);
}

#[tokio::test]
async fn handles_and_transfers_in_flight_outlive_rebuilds_epochs_and_agents() {
    let pair = Pair::patient("").await;
    let (ps, trainer, data) = (&pair.ps, &pair.trainer, noise(0, 9 << 20));
    let exports = [(); 2].map(|()| export_of(ps, &data[..8 << 20], Access::READ_WRITE));
    pair.through_faults(async |round| {
        let (data, note) = (&data[round % (1 << 20)..][..8 << 20], round.to_le_bytes());
        let pooled = async {
            trainer.write(exports[0].handle(), buffer_of(trainer, data), 0, Some((0, &note))).await.unwrap();
            assert!(*trainer.read(exports[0].handle(), trainer.alloc(data.len()).unwrap(), 0).await.unwrap() == *data);
        };
        let ordinary = async {
            trainer.write(exports[1].handle(), data.to_vec(), 0, Some((1, &note))).await.unwrap();
            assert!(trainer.read(exports[1].handle(), vec![0; data.len()], 0).await.unwrap() == data);
        };
        let notified = (0..).zip(&exports).map(async |(tag, export)| {
            assert_eq!(ps.recv(tag).await.unwrap().body(), note);
            assert!(**export.memory() == *data, "round {round}");
        });
        tokio::join!(pooled, ordinary, join_all(notified));
    })
    .await;
}

#[tokio::test]
#[ignore = "not a test: it is the owner that the next one kills"]
async fn owner() {
    let socket = std::env::var_os(OWNER_SOCKET).expect("a socket");
    let me = laneway::join("job").socket(socket).local_rank(0).await.unwrap();
    let export = export_of(&me, &noise(1, 32 << 20), Access::READ);
    peer(&me, "trainer", 0).await.send(0, export.handle()).await.unwrap();
    me.requests().recv().await;
}

#[tokio::test]
async fn the_exports_of_an_owner_that_dies_are_released_and_never_reach_its_successor() {
    let dev = Dev::start(&crate::job(1, "requestTimeout: 2m")).await;
    let trainer = join(&dev, "trainer-0").await;
    let mut owner = command(std::env::current_exe().unwrap());
    owner.args(["--exact", "bulk::owner", "--ignored"]).env(OWNER_SOCKET, dev.socket("ps-0")).stdout(Stdio::null());
    let mut owner = owner.spawn().unwrap();
    let (handle, data) = (trainer.recv(0).await.unwrap().body().to_vec(), noise(1, 32 << 20));
    let maps = format!("/proc/{}/maps", dev.agent_pid(PS).as_raw_pid());
    let is_mapped = || std::fs::read_to_string(&maps).unwrap().contains("laneway-pool");

    let buffer = trainer.read(&handle, trainer.alloc(data.len()).unwrap(), 0).await.unwrap();
    assert!(*buffer == *data && is_mapped());
    let reads: Vec<_> = (0..2000).map(|_| trainer.read(&handle, buffer.clone(), 0)).collect();
    owner.kill().await.unwrap();
    let errors: Vec<_> = join_all(reads).await.into_iter().filter_map(Result::err).collect();
    assert!(!errors.is_empty());
    for error in errors {
        assert_eq!(error.kind(), PeerGone, "{error}");
        assert!(error.into_memory::<Buffer>().is_some());
    }
    wait::until("the agent to let go", async || {
        ensure!(!is_mapped() && !metrics(&dev, PS).await.contains("role="), "it has the member's memory");
        Ok(())
    })
    .await;

    let successor = join(&dev, "ps-0").await;
    let _export = export_of(&successor, &data, Access::READ);
    peer(&trainer, "ps", 0).await;
    fails(trainer.read(&handle, buffer, 0).await, PeerGone, false, "owner");
}

#[tokio::test]
async fn tcp_refuses_gpu_memory_and_says_what_to_do() {
    let dev = Dev::start(&crate::job(1, "")).await;
    let refusal = join(&dev, "ps-0").await.register(tempfile::tempfile().unwrap(), 0..4096);
    fails(refusal, Unsupported, false, "Verbs in fabric.providers");
}

#[tokio::test]
async fn steady_use_adds_no_block() {
    let Pair { ps, trainer, to_ps, dev, .. } = &Pair::patient("").await;
    echo(ps);
    let mut held = Vec::new();
    for round in 0..40 {
        let export = ps.export(ps.alloc(20 << 20).unwrap(), Access::READ_WRITE).unwrap();
        let part = trainer.alloc(20 << 20).unwrap().slice(0..1 << 20);
        trainer.write(export.handle(), part, 0, None).await.unwrap();
        trainer.read(export.handle(), vec![0; 1 << 20], 0).await.unwrap();
        to_ps.call(0, &vec![0; 100_000 + round]).await.unwrap();
        export.revoke().await.unwrap();
        held.push([metric(dev, PS, "block_bytes").await, metric(dev, TRAINER, "block_bytes").await]);
    }
    assert!(held[0][0] >= 20 << 20 && held.iter().all(|now| *now == held[0]), "{held:?}");
}

#[tokio::test]
async fn a_buffer_can_be_copied_within_itself_and_read_while_it_is_exported() {
    let pair = Pair::patient("").await;
    let buffer = buffer_of(&pair.ps, &noise(0, 128));
    buffer.write_at(1, &buffer[..64]);
    let export = pair.ps.export(buffer, Access::READ_WRITE).unwrap();
    pair.trainer.write(export.handle(), vec![7; 2], 65, None).await.unwrap();

    let mut bytes = [0; 66];
    export.memory().read_at(1, &mut bytes);
    assert_eq!(bytes[..], [&noise(0, 128)[..64], &[7, 7]].concat());
}
