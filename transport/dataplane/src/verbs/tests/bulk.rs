//! Blocks, chunks and keys against a device. `a` transfers, and `b` grants keys.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use laneway_engine::ConnectionId;
use laneway_engine::frame::{Frame, RemoteKey};
use laneway_engine::provider::{Chunk, Outcome, Provider as _, Registration, ResourceCounts};
use laneway_ipc::bulk::{Direction, RegistrationError, Status};
use laneway_ipc::{Block, BlockId, Memory, SharedMemory};
use rustix::io::Errno;

use super::super::memory_registration::Access;
use super::super::mw_pool::MAX_IDLE;
use super::bench::{Bench, GEOMETRY, Member, PATIENCE, lane, route, shell};
use super::device::Device;
use super::{count, pattern, with_memlock_limit};
use crate::route::{RegistrationRequest, Route, Usage};

pub(super) fn block(id: u32, bytes: &[u8]) -> Arc<Block> {
    let memory = SharedMemory::create("test", bytes.len()).unwrap().0;
    memory.write(0, bytes);
    Arc::new(Block { id: BlockId(id), len: bytes.len() as u64, memory: Memory::Shared(memory) })
}

pub(super) fn bytes(block: &Block) -> &[u8] {
    block.shared().unwrap().view(0..block.len.try_into().unwrap())
}

fn route_with(memory_windows: Usage, relaxed_ordering: Usage) -> Route {
    Route { memory_windows, relaxed_ordering, ..route() }
}

pub(super) fn connected(memory_windows: Usage) -> Bench {
    let mut bench = Bench::new();
    bench.connect(lane(0), &route_with(memory_windows, Usage::Disabled));
    bench
}

/// Under relaxed ordering, which `Auto` gives on this device.
fn ready(range: Range<u64>) -> Registration {
    Registration::Ready { range, needs_flush: true }
}

impl Member {
    /// Repeats a call that says "not yet" once its blocking task is done, and checks that the connection is told so.
    fn retry_after_tasks<T>(&mut self, id: ConnectionId, call: impl Fn(&mut Self) -> Option<T>) -> T {
        call(self).unwrap_or_else(|| {
            assert!(self.run_tasks());
            self.provider.poll(&mut self.seen);
            let told =
                self.seen.extract_if(.., |seen| seen.connection == id && seen.outcome == Outcome::Registered).count();
            assert_eq!(told, 1);
            call(self).unwrap()
        })
    }

    pub(super) fn register(&mut self, id: ConnectionId, block: &Arc<Block>, offset: u64) -> Registration {
        self.retry_after_tasks(id, |member| {
            Some(member.provider.register(id, block, offset)).filter(|register| *register != Registration::Pending)
        })
    }

    fn grant_key(&mut self, id: ConnectionId, block: &Arc<Block>, range: Range<u64>, writable: bool) -> RemoteKey {
        self.register(id, block, range.start);
        self.retry_after_tasks(id, |member| member.provider.grant_key(id, block, range.clone(), writable).unwrap())
    }

    pub(super) fn transfer(
        &mut self,
        block: &Arc<Block>,
        direction: Direction,
        offset: u64,
        len: u32,
        remote: RemoteKey,
    ) {
        self.register(lane(0), block, offset);
        self.provider.transfer(
            lane(0),
            block,
            &[Chunk { direction, offset, len, remote, needs_flush: self.peer_needs_flush }],
        );
    }

    fn transferred(&self) -> usize {
        self.seen.iter().map(|seen| if let Outcome::Transferred { chunks } = seen.outcome { chunks } else { 0 }).sum()
    }
}

impl Bench {
    /// Grants a key as a lane set does: the key is used only after a frame behind it has come.
    pub(super) fn grant(&mut self, block: &Arc<Block>, range: Range<u64>, writable: bool) -> RemoteKey {
        let registration = self.b.register(lane(0), block, range.start);
        self.a.peer_needs_flush = matches!(registration, Registration::Ready { needs_flush: true, .. });
        let key = self.b.grant_key(lane(0), block, range, writable);
        self.b.provider.send(lane(0), &Frame::Ping);
        self.until(|bench| bench.a.seen.iter().any(|seen| seen.outcome == Outcome::Frame(Frame::Ping)));
        self.a.seen.retain(|seen| seen.outcome != Outcome::Frame(Frame::Ping));
        key
    }

    #[track_caller]
    pub(super) fn await_chunks(&mut self, chunks: usize) {
        self.until(|bench| bench.a.transferred() >= chunks || bench.a.fault(lane(0)).is_some());
        assert_eq!((self.a.transferred(), self.a.fault(lane(0))), (chunks, None));
        self.a.seen.clear();
    }

    #[track_caller]
    pub(super) fn await_refusal(&mut self) {
        self.until(|bench| !bench.a.seen.is_empty());
        let fault = self.a.fault(lane(0)).expect("the transfer was let through");
        assert!(fault.reason.contains("revoked under the transfer") && !fault.permanent, "{fault}");
    }

    fn await_idle_windows(&mut self) {
        self.until(|bench| {
            matches!(bench.b.provider.resource_counts(), ResourceCounts { windows_in_use: 0, send_entries: 0, .. })
        });
    }
}

#[test]
#[ignore = "needs a device"]
fn chunks_of_many_sizes_go_both_ways_under_every_policy() {
    let sizes = [1, 2, 63, 256, 257, 1023, 1024, 1025, 4096, 65_537, 512 << 10].into_iter().chain([24; 200]);
    let len: u32 = sizes.clone().sum();
    let data = pattern(1, len);
    let auto = Usage::Auto;
    let disabled = Usage::Disabled;
    let required = Usage::Required;
    for (windows, ordering) in [(auto, auto), (required, disabled), (disabled, disabled), (disabled, required)] {
        let mut bench = Bench::new();
        bench.connect(lane(0), &route_with(windows, ordering));
        assert_eq!(bench.a.provider.flow_limits(lane(0)).chunk_bytes, 512 << 10);
        let source = block(1, &data);
        let sink = block(2, &vec![0; data.len()]);
        let export = block(1, &vec![0; data.len() + 6]);
        let key = bench.grant(&export, 3..export.len - 3, true);
        assert_eq!(bench.a.peer_needs_flush, ordering != disabled);
        for (direction, local) in [(Direction::Write, &source), (Direction::Read, &sink)] {
            let mut offset = 0;
            for len in sizes.clone() {
                bench.a.transfer(local, direction, offset, len, RemoteKey { address: key.address + offset, ..key });
                offset += u64::from(len);
            }
            bench.await_chunks(sizes.clone().count());
        }
        assert!(bytes(&export) == [&[0; 3], &data[..], &[0; 3]].concat() && bytes(&sink) == data);
        assert_eq!(
            bench.a.provider.resource_counts(),
            ResourceCounts { registrations: 2, ..ResourceCounts::default() }
        );
        assert_eq!(bench.b.provider.resource_counts().windows > 0, windows != disabled);
        assert_eq!(bench.b.provider.invalidate_key(lane(0), key.rkey), windows != disabled);
    }
}

#[test]
#[ignore = "needs a device"]
fn a_large_block_is_registered_off_the_worker_as_several_mrs_and_only_where_it_is_used() {
    let mut bench = Bench::new();
    bench.a.provider.mrs.scopes.max_mr_bytes = 8192;
    bench.b.provider.mrs.scopes.max_mr_bytes = 8192;
    bench.connect(lane(0), &route());
    let local = block(1, &[0; 20_000]);
    let export = block(1, &pattern(2, 20_000));
    let baseline = count("mr");
    assert_eq!((bench.a.provider.register(lane(0), &local, 19_999), count("mr")), (Registration::Pending, baseline));
    assert_eq!((bench.a.register(lane(0), &local, 19_999), count("mr")), (ready(16_384..20_000), baseline + 1));
    for (range, len) in [(0..8192, 8192), (8192..16_384, 8192), (16_384..20_000, 3616)] {
        assert_eq!(bench.b.register(lane(0), &export, range.end - 1), ready(range.clone()));
        let key = bench.grant(&export, range.clone(), false);
        bench.a.transfer(&local, Direction::Read, range.start, len, key);
    }
    bench.await_chunks(3);
    assert!(bytes(&local) == bytes(&export));
    assert!(bench.b.provider.grant_key(lane(0), &export, 8191..8193, false).is_err());
}

#[test]
#[ignore = "needs a device"]
fn a_dropped_block_stays_registered_until_its_chunks_and_keys_end() {
    for windows in [Usage::Required, Usage::Disabled] {
        let mut bench = connected(windows);
        let local = block(1, &[0; 9000]);
        let export = block(1, &pattern(3, 9000));
        let baseline = count("mr");
        let keys = [(); 2].map(|()| bench.grant(&export, 0..9000, false));
        bench.b.provider.deregister(export.id);
        bench.b.provider.release_key(lane(0), keys[0].rkey);
        bench.a.transfer(&local, Direction::Read, 0, 9000, keys[1]);
        bench.a.provider.deregister(local.id);
        assert!(!bench.a.run_tasks() && !bench.b.run_tasks());
        bench.await_chunks(1);
        assert!(bytes(&local) == bytes(&export));

        bench.b.provider.release_key(lane(0), keys[1].rkey);
        assert_eq!(bench.b.provider.register(lane(0), &block(2, b"given up early"), 0), Registration::Pending);
        bench.b.provider.deregister(BlockId(2));
        bench.until(|bench| {
            bench.a.provider.resource_counts().registrations + bench.b.provider.resource_counts().registrations == 0
        });
        assert_eq!((count("mr"), Arc::strong_count(&local), Arc::strong_count(&export)), (baseline, 1, 1));
    }
}

#[test]
#[ignore = "needs a device"]
fn a_window_for_reading_refuses_a_write() {
    let mut bench = connected(Usage::Auto);
    let export = block(1, b"constant");
    let key = bench.grant(&export, 0..8, false);
    bench.a.transfer(&block(1, b"scribble"), Direction::Write, 0, 8, key);
    bench.await_refusal();
    assert_eq!(bytes(&export), b"constant");
}

#[test]
#[ignore = "needs a device"]
fn a_forced_invalidation_stops_the_peer_and_ends_no_other_key() {
    for direction in [Direction::Read, Direction::Write] {
        let mut bench = connected(Usage::Auto);
        let local = block(1, b"mine....");
        let export = block(1, b"oursmore");
        let revoked = bench.grant(&export, 0..4, true);
        let other = bench.grant(&export, 4..8, true);
        assert!(bench.b.provider.invalidate_key(lane(0), revoked.rkey));
        bench.until(|bench| bench.b.outcomes(lane(0)) == [Outcome::Invalidated { rkey: revoked.rkey }]);
        // More binds than a window has keys.
        for _ in 0..300 {
            let key = bench.b.grant_key(lane(0), &export, 0..4, true).rkey;
            assert_ne!(key >> 8, revoked.rkey >> 8);
            bench.b.provider.release_key(lane(0), key);
            bench.until(|bench| bench.b.provider.resource_counts().send_entries == 0);
        }
        bench.a.transfer(&local, Direction::Read, 4, 4, other);
        bench.await_chunks(1);
        bench.a.transfer(&local, direction, 0, 4, revoked);
        bench.await_refusal();
        assert_eq!((bytes(&local), bytes(&export)), (&b"minemore"[..], &b"oursmore"[..]));
    }
}

#[test]
#[ignore = "needs a device"]
fn thousands_of_keys_that_end_in_every_way_leave_a_bounded_idle_pool() {
    let mut bench = connected(Usage::Required);
    let local = block(1, &[0; 600]);
    let export = block(1, &pattern(4, 600));
    for round in 0..8 {
        let keys: Vec<_> =
            (0..500).map(|at| bench.b.grant_key(lane(0), &export, at..at + 100, at % 2 == 0).rkey).collect();
        assert_eq!(keys.iter().collect::<BTreeSet<_>>().len(), keys.len());
        // Some are taken away before their bind is posted, and some given back before that completes.
        let forced: Vec<_> = keys.iter().copied().step_by(3).collect();
        assert!(forced.iter().all(|key| bench.b.provider.invalidate_key(lane(0), *key)));
        if round % 2 == 0 {
            bench.until(|bench| bench.b.seen.len() == forced.len());
        }
        for key in keys.iter() {
            bench.b.provider.release_key(lane(0), *key);
        }
        bench.await_idle_windows();
        let expected: Vec<_> = forced.into_iter().map(|key| Outcome::Invalidated { rkey: key }).collect();
        assert_eq!(bench.b.outcomes(lane(0)), expected);
        assert!(bench.b.provider.resource_counts().windows <= MAX_IDLE as u64);
        bench.b.seen.clear();
    }
    let key = bench.grant(&export, 0..600, false);
    bench.a.transfer(&local, Direction::Read, 0, 600, key);
    bench.await_chunks(1);
    assert!(bytes(&local) == bytes(&export));
}

#[test]
#[ignore = "needs a device"]
fn fences_in_the_midst_of_binds_leave_nothing_behind() {
    let mut bench = Bench::new();
    let route = route();
    let export = block(1, &[0; 4096]);
    let census = || ["qp", "mr", "pd", "ctx"].map(count);
    let baseline = census();
    bench.connect(lane(0), &route);
    for round in 0..24 {
        bench.connect(lane(1), &route);
        let keys: Vec<_> = (0..150).map(|at| bench.b.grant_key(lane(1), &export, at..4096, true).rkey).collect();
        for key in keys.iter().step_by(2) {
            bench.b.provider.release_key(lane(1), *key);
        }
        match round % 3 {
            0 => {}
            1 => bench.b.provider.flush(),
            _ => bench.until(|bench| bench.b.provider.resource_counts().send_entries < 100),
        }
        bench.b.provider.deregister(export.id);
        bench.b.fence(lane(1));
        bench.a.fence(lane(1));
        bench.await_idle_windows();
        assert_eq!(bench.b.provider.resource_counts().registrations, 0);
    }
    bench.b.grant_key(lane(0), &export, 0..1, true);
    bench.b.provider.register(lane(0), &block(2, b"pending"), 0);
    bench.b.fence(lane(0));
    bench.a.fence(lane(0));
    // The end of the registration's task has the worker poll.
    bench.turn();
    assert_eq!((census(), bench.b.provider.resource_counts()), (baseline, ResourceCounts::default()));
    // The kernel warns, and the model aborts, if a registration is destroyed under a window.
    assert!(Device::in_use() == Device::Model || !shell("dmesg").contains("WARNING:"));
}

#[test]
#[ignore = "needs a device"]
fn when_windows_run_out_auto_gives_the_mrs_rkey_and_required_refuses() {
    let export = block(1, b"shared");
    let [mut auto, mut required] = [Usage::Auto, Usage::Required].map(|windows| {
        let mut bench = Bench::new();
        bench.b.provider.windows.max_windows = 1;
        bench.connect(lane(0), &route_with(windows, Usage::Auto));
        bench.grant(&export, 0..6, false);
        bench
    });
    let refusal = required.b.provider.grant_key(lane(0), &export, 0..6, false);
    assert_eq!(refusal, Err(RegistrationError::Errno(Errno::NOSPC.raw_os_error())));
    let local = block(1, &[0; 6]);
    let key = auto.grant(&export, 0..6, false);
    auto.a.transfer(&local, Direction::Read, 0, 6, key);
    auto.await_chunks(1);
    assert_eq!((bytes(&local), auto.b.provider.invalidate_key(lane(0), key.rkey)), (&b"shared"[..], false));
}

#[test]
#[ignore = "needs a device"]
fn a_registration_serves_only_connections_of_its_own_policy() {
    let mut bench = Bench::new();
    let export = block(1, b"bytes");
    let policies = [(Usage::Disabled, Usage::Auto), (Usage::Required, Usage::Auto), (Usage::Disabled, Usage::Disabled)];
    let mut inboxes = Vec::new();
    let mut rights = Vec::new();
    for (id, (windows, ordering)) in (0..).map(lane).zip(policies) {
        let (a, b) = bench.pair(&route_with(windows, ordering));
        inboxes.push(b.inbox().rkey);
        bench.add(id, (a, b));
        bench.b.register(id, &export, 0);
        let access = bench.b.provider.access(id, export.id);
        rights.push([Access::PEER_WRITES, Access::WINDOWS, Access::RELAXED_ORDERING].map(|it| access.has(it)));
    }
    assert_eq!(rights, [[true, false, true], [false, true, true], [true, false, false]]);
    assert!(inboxes[0] == inboxes[1] && inboxes[0] != inboxes[2]);
}

#[test]
#[ignore = "needs a device"]
fn a_run_of_writes_that_need_a_flush_is_reported_by_one_read_behind_it() {
    let mut bench = Bench::new();
    let (a, b) = bench.pair(&route());
    // An inbox can be written and not read, so there only the flush fails.
    let inbox = b.inbox();
    bench.add(lane(0), (a, b));
    let local = block(1, &pattern(5, 80));
    let export = block(1, &[0; 80]);
    let key = bench.grant(&export, 0..80, true);
    for at in (0..80).step_by(8) {
        bench.a.transfer(&local, Direction::Write, at, 8, RemoteKey { address: key.address + at, ..key });
    }
    assert_eq!(bench.a.provider.resource_counts().send_entries, 10 + 1);
    bench.until(|bench| !bench.a.seen.is_empty());
    assert_eq!((bench.a.outcomes(lane(0)), bytes(&export)), (vec![Outcome::Transferred { chunks: 10 }], bytes(&local)));
    bench.a.seen.clear();

    bench.a.transfer(&local, Direction::Write, 0, 8, inbox);
    bench.await_refusal();
    assert_eq!(bench.b.region.memory.view(GEOMETRY.inbox())[..8], bytes(&local)[..8]);
    assert_eq!(bench.a.transferred(), 0);
}

#[test]
#[ignore = "needs a device"]
fn a_block_over_the_memlock_limit_is_refused_only_for_a_while() {
    let mut bench = connected(Usage::Auto);
    let large = block(1, &vec![0; 9 << 20]);
    let refused = with_memlock_limit(8 << 20, || bench.a.register(lane(0), &large, 0));
    assert_eq!(refused, Registration::Refused(RegistrationError::Errno(Errno::NOMEM.raw_os_error())));
    let deadline = Instant::now() + PATIENCE;
    while bench.a.register(lane(0), &large, 0) != (Registration::Ready { range: 0..large.len, needs_flush: false }) {
        assert!(Instant::now() < deadline, "the refusal never lapsed");
    }
}

#[test]
#[ignore = "needs a device"]
fn under_a_memlock_limit_a_block_is_not_registered_ahead_without_a_lane_and_goes_on_after_a_refusal() {
    let mut bench = Bench::new();
    let route = route();
    let [relaxed_ordering, memory_windows] = [Usage::Auto; 2];
    let request = RegistrationRequest { devices: vec![route.device.clone()], relaxed_ordering, memory_windows };
    bench.a.provider.mrs.scopes.max_mr_bytes = 1 << 20;
    bench.a.provider.register_ahead(bench.a.devices.plan(&request));
    let large = block(1, &vec![0; 24 << 20]);
    with_memlock_limit(64 << 20, || bench.a.provider.add_block(&large));
    assert_eq!(bench.a.provider.resource_counts().registrations, 0);

    bench.connect(lane(0), &route);
    with_memlock_limit(4096, || {
        assert!(matches!(bench.a.register(lane(0), &large, 0), Registration::Refused(_)));
        while bench.turn() {}
    });
    let deadline = Instant::now() + PATIENCE;
    while matches!(bench.a.register(lane(0), &large, 0), Registration::Refused(_)) {
        assert!(Instant::now() < deadline, "the refusal never lapsed");
    }
    bench.until(|bench| bench.a.provider.resource_counts().registrations == 24);
}

#[test]
#[ignore = "needs a device"]
fn a_bind_behind_a_frame_that_is_sent_again_keeps_its_connection() {
    let mut bench = connected(Usage::Required);
    let local = block(1, &[0; 4]);
    let export = block(1, b"kept");
    bench.grant(&export, 0..4, false);
    // More frames than the peer has receives, which it does not post again until it polls.
    let retries =
        || shell("cat /sys/class/infiniband/rxe0/ports/1/hw_counters/rcvd_rnr_err").trim().parse::<u64>().unwrap();
    let before = retries();
    let deadline = Instant::now() + PATIENCE;
    for _ in 0..100 {
        bench.b.provider.send(lane(0), &Frame::Ping);
    }
    let key = bench.b.grant_key(lane(0), &export, 0..4, false);
    bench.b.provider.send(lane(0), &Frame::Ping);
    while retries() < before + 3 && bench.b.seen.is_empty() {
        assert!(Instant::now() < deadline, "nothing was sent again");
        bench.b.provider.poll(&mut bench.b.seen);
    }
    bench.until(|bench| bench.a.seen.len() == 101 || !bench.b.seen.is_empty());
    assert_eq!(bench.b.fault(lane(0)), None);
    bench.a.transfer(&local, Direction::Read, 0, 4, key);
    bench.await_chunks(1);
    assert_eq!(bytes(&local), b"kept");
}

#[test]
#[ignore = "needs a device"]
fn a_block_that_takes_the_id_of_one_being_registered_gets_its_own_registration() {
    let mut bench = connected(Usage::Auto);
    let small = block(7, &[0; 4096]);
    let large = block(7, &vec![0; 1 << 20]);
    assert_eq!(bench.a.provider.register(lane(0), &small, 0), Registration::Pending);
    bench.a.provider.deregister(small.id);
    assert_eq!(bench.a.provider.register(lane(0), &large, 8192), Registration::Pending);
    assert!(bench.a.run_tasks());
    bench.a.provider.poll(&mut bench.a.seen);
    assert_eq!(
        bench.a.provider.register(lane(0), &large, 8192),
        Registration::Ready { range: 0..1 << 20, needs_flush: false }
    );
}

#[test]
#[ignore = "needs a device"]
fn a_planned_device_has_a_block_registered_before_any_connection_and_after_the_last() {
    let mut bench = Bench::new();
    let route = route();
    let baseline = count("mr");
    let plan = |member: &mut Member, relaxed_ordering| {
        let request =
            RegistrationRequest { devices: vec![route.device.clone()], relaxed_ordering, memory_windows: Usage::Auto };
        member.provider.register_ahead(member.devices.plan(&request));
    };
    bench.a.provider.mrs.scopes.max_mr_bytes = 4096;
    let pool = block(1, &vec![0; 20 * 4096]);
    bench.a.provider.add_block(&pool);
    plan(&mut bench.a, Usage::Auto);
    bench.until(|_| count("mr") == baseline + 20);
    bench.turn();
    for _ in 0..2 {
        bench.connect(lane(0), &route);
        assert_eq!(bench.a.provider.register(lane(0), &pool, 19 * 4096), ready(19 * 4096..20 * 4096));
        bench.a.fence(lane(0));
        bench.b.fence(lane(0));
        assert_eq!(count("mr"), baseline + 20);
    }

    plan(&mut bench.a, Usage::Disabled);
    while bench.turn() {}
    assert_eq!(count("mr"), baseline + 20);
    bench.connect(lane(0), &route_with(Usage::Auto, Usage::Disabled));
    assert_eq!(
        bench.a.provider.register(lane(0), &pool, 0),
        Registration::Ready { range: 0..4096, needs_flush: false }
    );
}

#[test]
#[ignore = "needs a device"]
fn the_chunk_that_drew_an_error_is_named_among_those_in_flight() {
    let mut bench = connected(Usage::Required);
    let local = block(1, &[7; 64]);
    let key = bench.grant(&block(1, &[0; 64]), 0..64, true);
    // The send queue wraps around first.
    for _ in 0..150 {
        bench.a.transfer(&local, Direction::Write, 0, 8, key);
    }
    bench.await_chunks(150);
    for chunk in 0..8 {
        bench.a.provider.send(lane(0), &Frame::Ping);
        let rkey = if chunk == 5 { key.rkey ^ 0x55 } else { key.rkey };
        bench.a.transfer(&local, Direction::Write, chunk * 8, 8, RemoteKey { rkey, ..key });
    }
    bench.until(|bench| bench.a.fault(lane(0)).is_some());
    let blamed = Outcome::ChunkFailed { older: 5 - bench.a.transferred(), status: Status::Revoked };
    assert!(bench.a.outcomes(lane(0)).contains(&blamed), "{:?}", bench.a.seen);
}

#[test]
#[ignore = "needs a device"]
fn a_frame_is_acknowledged_by_the_peers_device_while_its_agent_does_nothing() {
    let mut bench = connected(Usage::Auto);
    bench.a.provider.send(lane(0), &Frame::Ping);
    assert!(bench.a.provider.request_acknowledgement(lane(0)));
    let deadline = Instant::now() + PATIENCE;
    while bench.a.seen.is_empty() && Instant::now() < deadline {
        bench.a.provider.poll(&mut bench.a.seen);
    }
    assert_eq!(bench.a.outcomes(lane(0)), [Outcome::Acknowledged]);
}

#[test]
#[ignore = "needs a device"]
fn a_fence_stops_the_peer_before_any_window_is_freed() {
    let mut bench = Bench::new();
    bench.connect(lane(0), &Route { ack_timeout: 12, ..route_with(Usage::Required, Usage::Disabled) });
    let export = block(1, b"constant");
    let keys = [(); 20].map(|()| bench.grant(&export, 0..8, true));
    let _rest = bench.b.stop(lane(0));
    assert_eq!(bench.b.provider.resource_counts().windows_in_use, 20);
    bench.a.transfer(&block(1, b"scribble"), Direction::Write, 0, 8, keys[0]);
    bench.until(|bench| bench.a.fault(lane(0)).is_some());
    assert_eq!(bytes(&export), b"constant");
}
