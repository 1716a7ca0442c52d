//! What earlier releases send and store, as the files of tests/golden have it. Those files are only ever added to.
//!
//! The cells' headers, handles, `Tcp` records, digests and volume records are pinned beside their own code.

use std::fmt::Debug;
use std::os::fd::AsFd;
use std::time::Duration;

use laneway_agent::control::wire;
use laneway_crds::{FabricNode, LaneSet, Transport, TransportExt, TransportMember};
use laneway_engine::frame::{self, Fingerprint, Frame, Hello, LaneSetIdentity, RemoteKey};
use laneway_engine::{Generation, LaneId};
use laneway_ipc::bulk::{Direction, Export, RegistrationError, Segment, Segments, Status, Token, Transfer, TransferId};
use laneway_ipc::descriptor::{Descriptor, LaneSetId, Turn, UpSeq};
use laneway_ipc::message::*;
use laneway_ipc::ring::Rings;
use laneway_ipc::{BlockId, BlockKind, Cell, Geometry, Near, SharedMemory, SlotIndex, SlotSizes};
use laneway_tests::repository;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

const LANE_SET: LaneSetId = LaneSetId(3);
const TOKEN: Token = Token(0x1122_3344_5566);
const PEER: Incarnation = Incarnation(0xabcd);
const SIZES: SlotSizes = SlotSizes { request: 1000, response: 5000 };
const GEOMETRY: Geometry = Geometry { slots: 4, outgoing: SIZES, incoming: SlotSizes { request: 64, response: 65 } };
const STATUSES: [Status; 8] = {
    use Status::*;
    [
        Done,
        Stopped,
        Revoked,
        OutOfRange,
        ReadOnly,
        NotForUs,
        LocalMemory(RegistrationError::DmaBuf),
        RemoteMemory(RegistrationError::Errno(12)),
    ]
};

fn line(value: &impl Debug, bytes: &[u8]) -> String {
    let name: String = format!("{value:?}").chars().take_while(char::is_ascii_alphabetic).collect();
    format!("{name} {}\n", bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>())
}

fn lines<T: Debug + DeserializeOwned + PartialEq + Serialize>(values: impl IntoIterator<Item = T>) -> String {
    let encode = |value: T| {
        let bytes = postcard::to_stdvec(&value).unwrap();
        assert_eq!(postcard::from_bytes::<T>(&bytes).unwrap(), value);
        line(&value, &bytes)
    };
    values.into_iter().map(encode).collect()
}

#[track_caller]
fn assert_golden(name: &str, now: &str) {
    let golden = std::fs::read_to_string(repository("tests/golden").join(name)).unwrap_or_default();
    assert!(golden == now, "{name} would now be:\n{now}(end)");
}

#[test]
fn messages_between_library_and_agent_keep_their_bytes() {
    let grant = RankGrant { transport_uid: "uid".into(), role: "ps".into(), rank: 300 };
    let join = |near, granted| {
        ToAgent::Join(Join {
            transport: "job".into(),
            incarnation: PEER,
            local_rank: 2,
            near,
            phase: Phase::Joining,
            granted,
        })
    };
    let to_agent = [
        join(Some(Near::Numa(1)), None),
        join(Some(Near::Pci { domain: 1, bus: 2, device: 3, function: 4 }), Some(grant.clone())),
        ToAgent::Region { lane_set: LANE_SET },
        ToAgent::NoRegion { lane_set: LANE_SET, reason: "no".into() },
        ToAgent::Phase(Phase::Draining),
        ToAgent::Want { peer: PEER, wanted: true },
        ToAgent::AddBlock { id: BlockId(5), len: 1 << 33, kind: BlockKind::DmaBuf },
        ToAgent::DropBlock { id: BlockId(5) },
        ToAgent::RefusedBlock { id: BlockId(5) },
    ];
    let roles = vec![PeerRole { name: "ps".into(), slot_sizes: SIZES }];
    let config = MemberConfig { request_timeout: Duration::from_millis(1500), roles, dma_bufs: true };
    let peer = Identity { role: "ps".into(), rank: 7, incarnation: PEER };
    let to_member = [
        ToMember::Waiting("why".into()),
        ToMember::Joined { agent: 9, grant, config: config.clone() },
        ToMember::Config(config),
        ToMember::Present { peer: peer.clone(), phase: Phase::Ready, on_demand: false },
        ToMember::RosterComplete,
        ToMember::Gone { peer: PEER },
        ToMember::Attach { lane_set: LANE_SET, peer, geometry: GEOMETRY },
        ToMember::Detach { lane_set: LANE_SET },
        ToMember::BlockRefused { id: BlockId(5) },
        ToMember::DropIdleBlocks,
    ];
    let refusals = [Refusal::Denied, Refusal::RankTaken, Refusal::LimitExceeded, Refusal::Unsupported];
    let refusals = refusals.map(|refusal| ToMember::Refused { refusal, reason: "no".into() });
    // A line's label is no part of the message, and the file has the one that version 1 was released with.
    let to_member = lines(to_member).replace("Config ", "Terms ");
    assert_golden(
        "socket-1.txt",
        &[lines([Versions { oldest: 1, newest: 2 }]), lines(to_agent), to_member, lines(refusals)].concat(),
    );
    assert_eq!(VERSIONS.oldest, 1);
}

#[test]
fn the_messages_of_version_2_keep_their_bytes() {
    let oldest = Some((Identity { role: "ps".into(), rank: 7, incarnation: PEER }, Duration::from_millis(1500)));
    let reports = [PendingReport::default(), PendingReport { operations: 300, oldest }].map(ToAgent::Pending);
    let sizes = [Some(300), None].map(|members| RoleSize { name: "ps".into(), members });
    assert_golden("socket-2.txt", &[lines(reports), lines([ToMember::RoleSizes(sizes.into())])].concat());
    assert_golden("socket-2-provider.txt", &lines([ToMember::Provider { peer: PEER, name: "Tcp".into() }]));
    assert_golden("socket-2-near.txt", &lines([ToAgent::NextBlockNear(Near::Numa(1))]));
    let frames = [Frame::Far { token: TOKEN, distance: 2 }, Frame::ResolveFar { token: TOKEN, offset: 7 }];
    assert_golden("frames-2.txt", &lines(frames));
    assert_eq!(Join::ANY_LOCAL_RANK, u32::MAX);

    let (mut member, fd) = Rings::create().unwrap();
    member.push(Descriptor::Background);
    let memory = SharedMemory::adopt(fd.as_fd(), 135_168).unwrap();
    assert_golden("rings-2.txt", &line(&Descriptor::Background, memory.view(256..320)));
    member.push(Descriptor::Withdraw(TOKEN));
    assert_golden("rings-2-withdraw.txt", &line(&Descriptor::Withdraw(TOKEN), memory.view(320..384)));
    let packed = Descriptor::Packed { served: 3, answered: 5, micros: 7 };
    member.push(packed);
    assert_golden("rings-2-packed.txt", &line(&packed, memory.view(384..448)));
}

#[test]
fn messages_of_the_control_connection_keep_their_bytes() {
    let golden = |name: &str| std::fs::read(repository("tests/golden/control-1").join(name)).unwrap();
    let hello = wire::parse_hello(&golden("hello.json")).unwrap();
    assert_golden("control-1/hello.json", &(serde_json::to_string(&hello).unwrap() + "\n"));
    let announcement = wire::parse_announcement(&golden("announcement.json")).unwrap();
    assert_golden("control-1/announcement.json", &(serde_json::to_string(&announcement).unwrap() + "\n"));
}

#[test]
fn rings_and_slots_keep_their_layout() {
    let (up_seq, id, block) = (UpSeq(4), TransferId(6), BlockId(5));
    let turns =
        [Turn::Request { len: 70 }, Turn::Response { len: 71 }, Turn::Resume { call: 8 }, Turn::Cancel { call: 9 }];
    let transfer = |direction, overflow, segments| {
        Descriptor::Transfer(Transfer {
            lane_set: LANE_SET,
            up_seq,
            id,
            direction,
            overflow,
            token: TOKEN,
            block,
            segments,
        })
    };
    let others = [
        Descriptor::Up { lane_set: LANE_SET, up_seq },
        Descriptor::Down { lane_set: LANE_SET },
        Descriptor::Left { lane_set: LANE_SET },
        transfer(Direction::Read, true, Segments::One(Segment { remote: 7, local: 8, len: 9 })),
        transfer(Direction::Write, false, Segments::Table { block: BlockId(2), offset: 7, count: 8, reach: 9 }),
        Descriptor::Stop { lane_set: LANE_SET, id },
        Descriptor::Export(Export { token: TOKEN, block, offset: 7, len: 8, writable: false, to: Some(PEER) }),
        Descriptor::Revoke(TOKEN),
        Descriptor::Revoked(TOKEN),
        Descriptor::Ask(TOKEN),
    ];
    let turns = turns.map(|turn| Descriptor::Turn { lane_set: LANE_SET, up_seq, slot: SlotIndex(2), turn });
    let ends = STATUSES.map(|status| Descriptor::Ended { lane_set: LANE_SET, id, status, touched: true });

    let (mut member, fd) = Rings::create().unwrap();
    let (memory, mut agent) = (SharedMemory::adopt(fd.as_fd(), 135_168).unwrap(), Rings::adopt(fd.as_fd()).unwrap());
    let mut text = String::new();
    for (index, descriptor) in [&turns[..], &others, &ends].concat().into_iter().enumerate() {
        member.push(descriptor);
        agent.push(descriptor);
        let [there, back] = [256, 66_048].map(|ring| memory.view(ring + 64 * index..ring + 64 * (index + 1)));
        assert_eq!((agent.pop(), there), (Ok(Some(descriptor)), back));
        text += &line(&descriptor, there);
    }
    for cell in [Cell::Probe, Cell::Request(SlotIndex(2)), Cell::Response(SlotIndex(3))] {
        text += &format!(
            "Cell {} {:?} {:?}\n",
            cell.to_word(),
            GEOMETRY.sent(cell).unwrap(),
            GEOMETRY.received(cell).unwrap()
        );
    }
    assert_golden("rings-1.txt", &text);
}

fn hello() -> Hello {
    let [transport_uid, lane_set_uid, config_digest, fabric_digest] = ["t", "l", "c", "f"].map(Fingerprint::of);
    let identity = LaneSetIdentity {
        transport_uid,
        lane_set_uid,
        epoch: 2,
        config_digest,
        fabric_digest,
        local: PEER,
        remote: Incarnation(1),
    };
    let (versions, inbox) = (Versions { oldest: 1, newest: 1 }, RemoteKey { address: 1 << 40, rkey: 7 });
    Hello { versions, identity, lane: LaneId(1), generation: Generation(3), instance: 4, inbox }
}

#[test]
fn frames_between_agents_keep_their_bytes() {
    let key = RemoteKey { address: 1 << 40, rkey: 7 };
    let frames = [
        Frame::Hello(hello()),
        Frame::View { fenced: std::array::from_fn(|lane| Generation(u32::try_from(lane).unwrap())), drained: true },
        Frame::Resume { slot: SlotIndex(2), call: 300 },
        Frame::Cancel { slot: SlotIndex(2), call: 300 },
        Frame::Ping,
        Frame::Pong,
        Frame::Bye,
        Frame::Resolve { token: TOKEN, offset: 5 },
        Frame::Grant(frame::KeyGrant {
            token: TOKEN,
            len: 9,
            writable: false,
            start: 2,
            end: 8,
            key,
            needs_flush: true,
        }),
        Frame::Revoke { token: TOKEN },
        Frame::Released { token: TOKEN },
    ];
    assert_golden(
        "frames-1.txt",
        &(lines(frames) + &lines(STATUSES.map(|status| Frame::Refuse { token: TOKEN, status }))),
    );
}

#[test]
fn a_later_agent_that_still_speaks_this_version_is_taken_with_its_further_fields() {
    let (ours, mut theirs) = (Hello { versions: frame::VERSIONS, ..hello() }, hello());
    (theirs.versions.newest, theirs.identity.local, theirs.identity.remote) =
        (9, ours.identity.remote, ours.identity.local);
    let longer = [postcard::to_stdvec(&Frame::Hello(theirs)).unwrap(), vec![1, 2, 3]].concat();
    assert_eq!(Frame::decode(&longer), Ok(Frame::Hello(theirs)));
    assert_eq!(ours.negotiate(&theirs), Ok(frame::VERSIONS.newest));
}

#[test]
fn stored_objects_open_whole() {
    fn again<K: DeserializeOwned + Serialize>(object: &Value) -> Value {
        serde_json::to_value(serde_json::from_value::<K>(object.clone()).unwrap()).unwrap()
    }
    let [transport, member, set, node] = laneway_tests::stored_objects();
    let read = [
        again::<Transport>(&transport),
        again::<TransportMember>(&member),
        again::<LaneSet>(&set),
        again::<FabricNode>(&node),
    ];
    [&transport, &member, &set, &node]
        .into_iter()
        .zip(&read)
        .for_each(|(stored, read)| laneway_tests::assert_kept(stored, read));

    // An agent must arrive at the digests that an earlier operator stored.
    let config = serde_json::from_value::<Transport>(transport.clone()).unwrap().active_config().unwrap().1;
    assert_eq!(
        [config.config_digest(), config.fabric_digest()],
        ["configDigest", "fabricDigest"].map(|it| transport["status"][it].as_str().unwrap())
    );
}
