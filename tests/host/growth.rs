//! Ten times the work costs a member at most about ten times as much.
//!
//! The cost is callgrind's count of instructions, which no other load on the machine changes. Each test runs itself
//! again under callgrind for that. The `growth` benchmark times the same things in whole members.

use std::os::fd::AsFd;
use std::time::Duration;

use laneway_ipc::bulk::{Direction, Token};
use laneway_ipc::descriptor::{Descriptor, LaneSetId, Turn, UpSeq};
use laneway_ipc::message::{Identity, Incarnation, MemberConfig, PeerRole, Phase, RankGrant, ToMember};
use laneway_ipc::{Cell, Geometry, Region, SlotSizes};
use laneway_protocol::exports::Handle;
use laneway_protocol::memory::{LocalMemory, Pool};
use laneway_protocol::ops::OpParams;
use laneway_protocol::rpc::{Answer, CallSpec, Payload, Purpose};
use laneway_protocol::tagged::Pattern;
use laneway_protocol::transfers::TransferSpec;
use laneway_protocol::{Endpoint, Limits, Micros, OpId, PeerQuery, PeerRef, testing};
use laneway_tests::{Outcome, command};

const SIZES: SlotSizes = SlotSizes { request: 64, response: 64 };
const GEOMETRY: Geometry = Geometry { slots: 16, outgoing: SIZES, incoming: SIZES };
const PARAMS: OpParams = OpParams { user_data: 0, timeout: None };
const UNANSWERED: u32 = 1;
const COUNT: &str = "LANEWAY_TEST_COUNT";

/// An endpoint whose one peer is itself: what it puts in its outbox arrives in its inbox.
struct Loopback {
    endpoint: Endpoint,
    pool: Pool,
    peer: PeerRef,
    cells: Region,
    now: Micros,
    step_time: Micros,
}

fn identity(rank: u32) -> Identity {
    Identity { role: "peer".into(), rank, incarnation: Incarnation(rank.into()) }
}

impl Loopback {
    fn new() -> Self {
        let pool = testing::pool();
        let mut endpoint = Endpoint::new(Incarnation(u64::MAX), Phase::Ready, pool.clone(), testing::counted_tokens());
        let grant = RankGrant { transport_uid: "uid".into(), role: "me".into(), rank: 0 };
        let roles = vec![PeerRole { name: "peer".into(), slot_sizes: SIZES }];
        let request_timeout = Duration::from_secs(100);
        endpoint.on_agent_connected(1, grant, MemberConfig { request_timeout, roles, dma_bufs: false });
        endpoint.on_message(ToMember::Present { peer: identity(0), phase: Phase::Ready, on_demand: false }, 0);
        let (region, memfd) = testing::region(GEOMETRY).unwrap();
        let cells = Region::adopt(memfd.as_fd(), GEOMETRY).unwrap();
        endpoint.attach(LaneSetId(0), &identity(0), Ok((region, memfd)), 0);
        endpoint.on_descriptor(Descriptor::Up { lane_set: LaneSetId(0), up_seq: UpSeq(1) }, 0);
        let peer = endpoint.roster().ready_peers().next().unwrap();
        Self { endpoint, pool, peer, cells, now: 0, step_time: 1 }
    }

    /// Does one thing, as the library does under its lock.
    fn step<T>(&mut self, step: impl FnOnce(&mut Endpoint, Micros) -> T) -> T {
        self.now += self.step_time;
        let result = step(&mut self.endpoint, self.now);
        self.endpoint.tick(self.now);
        result
    }

    fn call(&mut self, purpose: Purpose) -> OpId {
        let peer = self.peer.clone();
        let spec = CallSpec { purpose, payload: Payload::Parts(&[]) };
        self.step(|endpoint, now| endpoint.call(PARAMS, &peer, spec, None, now))
    }

    fn receive(&mut self, tag: u32) -> OpId {
        let pattern = Pattern { tag: tag.into(), mask: u64::MAX, peer: None };
        self.step(|endpoint, now| endpoint.receive(PARAMS, pattern, now))
    }

    /// Carries turns and answers requests until nothing moves. Tells how many operations have ended, and how many well.
    fn run(&mut self) -> (u32, u32) {
        while !self.endpoint.agent().descriptors.is_empty() {
            for descriptor in std::mem::take(&mut self.endpoint.agent().descriptors) {
                let cell = match descriptor {
                    Descriptor::Turn { slot, turn: Turn::Request { .. }, .. } => Cell::Request(slot),
                    Descriptor::Turn { slot, turn: Turn::Response { .. }, .. } => Cell::Response(slot),
                    _ => continue,
                };
                let memory = &self.cells.memory;
                memory.copy_from(GEOMETRY.received(cell).unwrap().start, memory, GEOMETRY.sent(cell).unwrap());
                self.step(|endpoint, now| endpoint.on_descriptor(descriptor, now));
            }
            while let Some((peer, request)) = self.step(Endpoint::next_request) {
                if request.op == UNANSWERED {
                    continue;
                }
                self.step(|endpoint, now| endpoint.answer(peer.key, request.id, Answer::Reply(request.body), now));
            }
        }
        let completions = std::iter::from_fn(|| self.endpoint.poll_completion());
        completions.fold((0, 0), |(all, well), done| (all + 1, well + u32::from(done.result.is_ok())))
    }
}

async fn assert_linear(test: &str, work: fn(&mut Loopback, u32)) {
    if let Ok(count) = std::env::var(COUNT) {
        return work(&mut Loopback::new(), count.parse().unwrap());
    }
    let instructions = async |count: u32| {
        let mut valgrind = command("valgrind");
        valgrind.args(["--tool=callgrind", "--callgrind-out-file=/dev/null"]).arg(std::env::current_exe().unwrap());
        let outcome =
            Outcome::of(valgrind.args(["--exact", &format!("growth::{test}")]).env(COUNT, count.to_string())).await;
        assert!(outcome.code == Some(0) && outcome.stdout.contains("1 passed"), "{outcome}");
        let collected = outcome.stderr.lines().find_map(|line| line.split_once("Collected : "));
        collected.expect("callgrind's count").1.parse::<f64>().unwrap()
    };
    let fixed = instructions(0).await;
    let ratio = (instructions(5000).await - fixed) / (instructions(500).await - fixed);
    // An ordered index costs a little more for each entry as it grows. A scan would make this 30 or more.
    assert!((5.0..14.0).contains(&ratio), "ten times the work took {ratio:.1} times the instructions");
}

#[tokio::test]
async fn calls_in_flight() {
    assert_linear("calls_in_flight", |rig, count| {
        for _ in 0..count {
            rig.call(Purpose::Request { op: 0 });
        }
        assert_eq!(rig.run(), (count, count));
    })
    .await;
}

#[tokio::test]
async fn packed_calls_that_go_singly_after_all_behind_one_that_is_never_answered() {
    assert_linear("packed_calls_that_go_singly_after_all_behind_one_that_is_never_answered", |rig, count| {
        rig.call(Purpose::Request { op: UNANSWERED });
        rig.call(Purpose::Request { op: 0 });
        assert_eq!(rig.run(), (1, 1));
        for _ in 0..count {
            rig.call(Purpose::Request { op: 0 });
        }
        rig.step_time = 30;
        assert_eq!(rig.run(), (count, count));
    })
    .await;
}

#[tokio::test]
async fn posted_receives_that_match_or_are_cancelled_newest_first() {
    assert_linear("posted_receives_that_match_or_are_cancelled_newest_first", |rig, count| {
        let receives: Vec<_> = (0..2 * count).map(|tag| rig.receive(tag)).collect();
        for tag in (count..2 * count).rev() {
            rig.call(Purpose::Message { tag: tag.into() });
        }
        assert_eq!(rig.run(), (2 * count, 2 * count));
        for op in receives.into_iter().rev() {
            rig.step(|endpoint, now| endpoint.cancel(op, now));
        }
        assert_eq!(rig.run(), (count, 0));
    })
    .await;
}

#[tokio::test]
async fn unmatched_messages_that_are_received_newest_first() {
    assert_linear("unmatched_messages_that_are_received_newest_first", |rig, count| {
        // No more are kept of one peer's.
        let count = count / 5;
        for tag in 0..count {
            rig.call(Purpose::Message { tag: tag.into() });
        }
        assert_eq!(rig.run(), (count, count));
        for tag in (0..count).rev() {
            rig.receive(tag);
        }
        assert_eq!(rig.run(), (count, count));
    })
    .await;
}

#[tokio::test]
async fn live_buffers_with_gaps_between_them() {
    assert_linear("live_buffers_with_gaps_between_them", |rig, count| {
        let mut live = Vec::new();
        for len in [64, 128, 4096, 256 << 10] {
            let pool = rig.pool.clone();
            let all: Vec<_> = (0..count).map(|_| rig.step(|_, _| pool.alloc(len).unwrap())).collect();
            live.extend(all.into_iter().step_by(2));
        }
        assert_eq!(rig.pool.allocations(), 2 * count as usize);
    })
    .await;
}

#[tokio::test]
async fn transfers_that_wait_and_are_cancelled_newest_first() {
    assert_linear("transfers_that_wait_and_are_cancelled_newest_first", |rig, count| {
        let buffer = rig.pool.alloc(64).unwrap();
        let handle = Handle { owner: Incarnation(9), token: Token(1), runs: Vec::new() };
        let mut reads = Vec::new();
        for _ in 0..count {
            let memory = LocalMemory::Pooled(buffer.clone());
            let spec = TransferSpec::new(
                Incarnation(u64::MAX),
                &handle,
                Direction::Read,
                &[(0, 0, 64)],
                &memory,
                Limits::default(),
            )
            .unwrap();
            reads.push(rig.step(|endpoint, now| endpoint.transfer(PARAMS, spec, memory, now)));
        }
        for op in reads.into_iter().rev() {
            rig.step(|endpoint, now| endpoint.cancel(op, now));
        }
        assert_eq!(rig.run(), (count, 0));
    })
    .await;
}

#[tokio::test]
async fn peers_that_are_waited_for_and_come_and_go() {
    assert_linear("peers_that_are_waited_for_and_come_and_go", |rig, count| {
        for rank in 1..=count {
            rig.step(|endpoint, now| endpoint.find_peer(PARAMS, PeerQuery::Rank { role: "peer".into(), rank }, now));
            rig.receive(rank);
        }
        for rank in (1..=count).rev() {
            let present = ToMember::Present { peer: identity(rank), phase: Phase::Ready, on_demand: true };
            rig.step(|endpoint, now| endpoint.on_message(present, now));
        }
        assert_eq!(rig.run(), (count, count));
        for rank in 1..=count {
            rig.step(|endpoint, now| endpoint.on_message(ToMember::Gone { peer: identity(rank).incarnation }, now));
        }
        assert_eq!(rig.endpoint.roster().ready_peers().count(), 1);
    })
    .await;
}
