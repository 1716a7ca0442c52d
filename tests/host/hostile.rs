//! Promise 7: a member that breaks every rule harms only itself, while a neighbour on its worker goes on.

mod neighbours;
mod rogue;

use std::io::Write;
use std::os::fd::{AsFd, OwnedFd};

use laneway_ipc::bulk::Token;
use laneway_ipc::descriptor::{Descriptor, Turn};
use laneway_ipc::message::{Incarnation, Phase, ToAgent, ToMember};
use laneway_ipc::ring::Rings;
use laneway_ipc::{BlockId, BlockKind, Cell, SharedMemory, SlotIndex, socket};
use laneway_tests::dev::Dev;
use laneway_tests::wait;
use rustix::fs::{self, FallocateFlags, MemfdFlags};
use rustix::net::{self, SendFlags};

use self::rogue::{Rogue, Socket};
use crate::rig::{assert_echoes, echo, joining, lineage, list, noise, peer};
use crate::traffic::{TRAINERS, Traffic};

const FOREIGN: &str = "no memfd, dma-buf or pidfd";
const DEN: &str = "
apiVersion: laneway.dev/v1alpha1
kind: Transport
metadata: {name: den}
spec:
  roles:
    - {name: victim, selector: {matchLabels: {app: victim}}, replicas: 1}
    - {name: rogue, selector: {matchLabels: {app: rogue}}, replicas: 1, connectsTo: [{role: victim}]}
  fabric: {providers: [Tcp]}
";

#[tokio::test]
async fn a_hostile_member_harms_only_itself() {
    // The neighbour's lanes must keep their generations at the default lane timeout.
    let dev = Dev::start_with(&format!("{}---{DEN}", crate::job(TRAINERS, "")), None, |dev| {
        dev.arg("--nodes=2").env("LANEWAY_WORKERS", "1").env_remove("LANEWAY_LANE_TIMEOUT");
    })
    .await;
    let traffic = Traffic::start(&dev).await;
    let state = async || {
        let sets = list(&crate::rig::api::<laneway_crds::LaneSet>(&dev)).await;
        let ours = sets.iter().filter(|set| set.spec.transport == "job");
        ([0, 1].map(|node| dev.agent_pid(node)), Vec::from_iter(ours.map(lineage)))
    };
    let before = state().await;
    let victim = laneway::join("den").socket(dev.socket("victim-0")).local_rank(0).await.unwrap();
    echo(&victim);

    macro_rules! attacks {
        ($($attack:ident),*) => {$(
            eprintln!("{}", stringify!($attack));
            $attack(&dev, &traffic).await;
            traffic.flows().await;
            assert_eq!(state().await, before);
        )*};
    }
    attacks!(
        random_bytes_in_its_rings_get_it_cut_off,
        random_bytes_in_its_slots_leave_its_peer_serving,
        malformed_messages_get_it_cut_off,
        wrong_and_unsealed_files_are_refused,
        holes_in_its_memory_fault_nobody,
        floods_that_it_never_reads_stall_nobody,
        connections_that_say_nothing_shut_out_no_other_pod
    );

    let decent =
        laneway::join("den").socket(dev.socket("rogue-0")).local_rank(0).timeout(wait::PATIENCE).await.unwrap();
    assert_echoes(&peer(&decent, "victim", 0).await).await;
    traffic.finish().await;
    for node in 0..2 {
        let log = std::fs::read_to_string(dev.dir().join(format!("node-{node}/agent.log"))).unwrap();
        assert!(!log.contains("panicked"), "{log}");
    }
}

async fn random_bytes_in_its_rings_get_it_cut_off(dev: &Dev, _: &Traffic) {
    for seed in 0..4 {
        let mut rogue = Rogue::connected(dev).await;
        let size = usize::try_from(fs::fstat(&rogue.rings_fd).unwrap().st_size).unwrap();
        let memory = SharedMemory::adopt(rogue.rings_fd.as_fd(), size).unwrap();
        memory.write(0, &noise(seed, size));
        // The agent reads an entry only under the right number. These also get a kind that exists.
        for index in 0..512_u16 {
            let entry = 256 + 64 * usize::from(index);
            memory.write(entry + 12, &(1 + (u32::from(index) + u32::try_from(seed).unwrap()) % 15).to_le_bytes());
            memory.write(entry, &(u64::from(index) + 1).to_le_bytes());
        }
        rogue.doorbell.ring();
        assert!(rogue.socket.refusal().await.contains("cut this member off"));
    }
}

async fn random_bytes_in_its_slots_leave_its_peer_serving(dev: &Dev, _: &Traffic) {
    let mut rogue = Rogue::connected(dev).await;
    let cell = rogue.region.geometry.sent(Cell::Request(SlotIndex(0))).unwrap();
    for call in 1..400_u64 {
        let mut bytes = noise(usize::try_from(call).unwrap(), 300);
        // All but a message, which would wait for its number, and with no body to fetch from a rogue that has none.
        bytes[8..12].copy_from_slice(&[1_u32, 1, 2, 7, 14, 99][fastrand::usize(..6)].to_le_bytes());
        bytes[56..64].fill(0);
        if call % 2 == 0 {
            bytes[..8].copy_from_slice(&call.to_le_bytes());
        }
        rogue.region.memory.write(cell.start, &bytes);
        rogue.call(fastrand::u32(..300)).await;
    }
    rogue.turn(Turn::Request { len: u32::MAX });
    assert!(rogue.socket.refusal().await.contains("more than slot 0 holds"));
}

async fn malformed_messages_get_it_cut_off(dev: &Dev, _: &Traffic) {
    let stray = postcard::to_stdvec(&ToAgent::AddBlock { id: BlockId(1), len: 1, kind: BlockKind::Memfd }).unwrap();
    for (packet, words) in [
        (vec![0xff; 64], "malformed"),
        (vec![0; 9000], "exceeds"),
        (vec![1, 99], "stray"),
        (stray, "without its memory"),
    ] {
        let mut rogue = Rogue::connected(dev).await;
        net::send(&rogue.socket.0, &packet, SendFlags::empty()).unwrap();
        let refusal = rogue.socket.refusal().await;
        assert!(refusal.contains(words), "{refusal}");
    }
}

fn wrong_files(size: u64) -> [OwnedFd; 5] {
    let unsealed = fs::memfd_create("unsealed", MemfdFlags::CLOEXEC).unwrap();
    fs::ftruncate(&unsealed, size).unwrap();
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(&vec![0; usize::try_from(size).unwrap()]).unwrap();
    let (short, pipe) = (SharedMemory::create("short", 64).unwrap().1, std::io::pipe().unwrap().0);
    [unsealed, short, file.into(), pipe.into(), std::os::unix::net::UnixStream::pair().unwrap().0.into()]
}

async fn wrong_and_unsealed_files_are_refused(dev: &Dev, _: &Traffic) {
    let size = fs::fstat(Rings::create().unwrap().1).unwrap().st_size.unsigned_abs();
    for file in wrong_files(size) {
        let refusal = Socket::joining(dev, &file).await.refusal().await;
        assert!(refusal.contains("cannot use the rings") || refusal.contains(FOREIGN), "{refusal}");
    }

    let mut socket = Socket::joining(dev, &Rings::create().unwrap().1).await;
    let (lane_set, geometry) = socket
        .next(|it| if let ToMember::Attach { lane_set, geometry, .. } = it { Some((lane_set, geometry)) } else { None })
        .await
        .0;
    socket.send(&ToAgent::Region { lane_set }, Some(&wrong_files(geometry.region_size() as u64)[0])).await;
    wait::until("the lanes to say why they are down", async || {
        let lanes = laneway_tests::Outcome::of(&mut dev.laneway(&["lanes", "den"])).await.success();
        anyhow::ensure!(lanes.contains("sealed"), "{lanes}");
        Ok(())
    })
    .await;
    let kinds = [BlockKind::Memfd, BlockKind::DmaBuf].into_iter();
    for ((kind, file), id) in
        kinds.flat_map(|kind| wrong_files(4096).into_iter().take(2).map(move |file| (kind, file))).zip(0..)
    {
        socket.send(&ToAgent::AddBlock { id: BlockId(id), len: 4096, kind }, Some(&file)).await;
    }
    socket.send(&ToAgent::Phase(Phase::Ready), wrong_files(1).first()).await;
    assert!(socket.refusal().await.contains("a stray file"));
    for file in wrong_files(4096).into_iter().skip(3) {
        let mut socket = Rogue::connected(dev).await.socket;
        socket.send(&ToAgent::AddBlock { id: BlockId(0), len: 4096, kind: BlockKind::DmaBuf }, Some(&file)).await;
        assert!(socket.refusal().await.contains(FOREIGN));
    }
}

async fn holes_in_its_memory_fault_nobody(dev: &Dev, _: &Traffic) {
    let mut rogue = Rogue::connected(dev).await;
    let punch =
        |fd: &OwnedFd| fs::fallocate(fd, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, 0, 1 << 30).unwrap();
    for _ in 0..50 {
        punch(&rogue.region_fd);
        rogue.call(16 << 10).await;
    }
    assert!(fs::ftruncate(&rogue.region_fd, 0).is_err());
    punch(&rogue.rings_fd);
    rogue.doorbell.ring();
}

async fn floods_that_it_never_reads_stall_nobody(dev: &Dev, traffic: &Traffic) {
    let mut rogue = Rogue::connected(dev).await;
    let flood = async {
        for round in 0_u64.. {
            // Each of these is answered on a ring that it never reads.
            while !rogue.rings.is_backed_up() {
                rogue.rings.push(Descriptor::Revoke(Token(fastrand::u64(..))));
            }
            rogue.rings.flush().unwrap();
            rogue.doorbell.ring();
            let want = ToAgent::Want { peer: Incarnation(round), wanted: round % 3 != 0 };
            (0..100).for_each(|_| _ = socket::send(rogue.socket.0.as_fd(), &want, &[]));
            // Each of these is a message for its worker.
            (0..100)
                .for_each(|id| _ = socket::send(rogue.socket.0.as_fd(), &ToAgent::DropBlock { id: BlockId(id) }, &[]));
            tokio::task::yield_now().await;
        }
    };
    tokio::select! {
        () = flood => {}
        () = async { for _ in 0..20 { traffic.flows().await } } => {}
    }
}

async fn connections_that_say_nothing_shut_out_no_other_pod(dev: &Dev, traffic: &Traffic) {
    let silent: Vec<_> = (0..300).map_while(|_| socket::connect(&dev.socket("rogue-0")).ok()).collect();
    assert!(silent.len() > 100);
    let second = joining(dev, "ps-0").await.unwrap_err();
    assert_eq!(second.kind(), laneway::ErrorKind::RankTaken);
    traffic.flows().await;
}
