//! An engine whose provider only records what it is asked, and whose peers the tests play by hand.

mod silence;

use std::ops::Range;

use laneway_ipc::bulk::{Direction, Export, Segment, Segments, Token, Transfer, TransferId};
use laneway_ipc::descriptor::UpSeq;
use laneway_ipc::message::{Incarnation, Versions};
use laneway_ipc::{Cell, Geometry, Memory, PROBE_SIZE, SharedMemory, SlotSizes};

use super::*;
use crate::frame::{FencedGenerations, Fingerprint, Frame, Hello, LaneSetIdentity, RemoteKey, VERSIONS};
use crate::ids::{ConnectionId, Generation, LaneId};
use crate::provider::{Chunk, FlowLimits, Registration, ResourceCounts, Write};

#[derive(Default)]
struct Recorder {
    completions: Vec<Completion>,
    sent: Vec<(ConnectionId, Frame)>,
    /// Otherwise no registration ever ends, and whatever needs one keeps waiting.
    registers: bool,
    /// Of each turn and chunk.
    lanes_used: Vec<LaneId>,
    registrations_asked: usize,
    /// The engine asks for these whenever it looks for a chunk to post.
    limits_asked: std::cell::Cell<usize>,
}

impl Provider for Recorder {
    type Connection = ();

    fn add(&mut self, _: ConnectionId, (): ()) -> RemoteKey {
        RemoteKey::default()
    }

    fn send(&mut self, id: ConnectionId, frame: &Frame) {
        self.sent.push((id, *frame));
    }

    fn flow_limits(&self, _: ConnectionId) -> FlowLimits {
        self.limits_asked.update(|count| count + 1);
        FlowLimits { chunk_bytes: 64, bytes_in_flight: 256, bytes_in_flight_beside_calls: 128, chunks_in_flight: 4 }
    }

    fn register(&mut self, _: ConnectionId, block: &Arc<Block>, _: u64) -> Registration {
        self.registrations_asked += 1;
        if self.registers { Registration::if_mapped(block) } else { Registration::Pending }
    }

    fn grant_key(
        &mut self,
        _: ConnectionId,
        _: &Arc<Block>,
        _: Range<u64>,
        _: bool,
    ) -> Result<Option<RemoteKey>, RegistrationError> {
        Ok(self.registers.then(RemoteKey::default))
    }

    fn retransmission_time(&self, _: ConnectionId) -> Duration {
        Duration::from_millis(67)
    }

    fn write(&mut self, id: ConnectionId, _: Write) {
        self.lanes_used.push(id.lane);
    }

    fn transfer(&mut self, id: ConnectionId, _: &Arc<Block>, chunks: &[Chunk]) {
        self.lanes_used.extend(chunks.iter().map(|_| id.lane));
    }

    fn invalidate_key(&mut self, _: ConnectionId, _: u32) -> bool {
        false
    }

    fn resource_counts(&self) -> ResourceCounts {
        ResourceCounts::default()
    }

    fn poll(&mut self, completions: &mut Vec<Completion>) {
        completions.append(&mut self.completions);
    }

    fn fence(&mut self, connection: ConnectionId) {
        self.completions.push(Completion { connection, outcome: Outcome::Fenced });
    }

    fn set_remote_inbox(&mut self, _: ConnectionId, _: RemoteKey) {}
    fn deregister(&mut self, _: BlockId) {}
    fn release_key(&mut self, _: ConnectionId, _: u32) {}
    fn flush(&mut self) {}
}

const PEERS: u32 = 50;

fn identity() -> LaneSetIdentity {
    let same = Fingerprint::of("");
    LaneSetIdentity {
        transport_uid: same,
        lane_set_uid: same,
        epoch: 1,
        config_digest: same,
        fabric_digest: same,
        local: Incarnation(1),
        remote: Incarnation(1),
    }
}

fn connection(lane_set: u32, lane: u8) -> ConnectionId {
    ConnectionId { lane_set: LaneSetId(lane_set), lane: LaneId(lane) }
}

struct Rig {
    engine: Engine<Recorder>,
    now: Instant,
}

impl Rig {
    fn new() -> Self {
        let now = Instant::now();
        Self { engine: Engine::new(Recorder::default(), Timing { lane_timeout: Duration::from_secs(1) }, now), now }
    }

    /// Each lane set is Up, on the first of its two lanes.
    fn with_peers() -> Self {
        let mut rig = Self::new();
        for peer in 0..PEERS {
            let id = connection(peer, 0);
            rig.attach(id.lane_set);
            rig.greet(id, VERSIONS, 1);
            rig.arrive(id, Outcome::Written { immediate: Cell::Probe.to_word(), len: PROBE_SIZE });
            rig.arrive(id, Outcome::Frame(Frame::View { fenced: FencedGenerations::default(), drained: true }));
        }
        assert_eq!(rig.engine.descriptors().drain(..).count(), PEERS as usize);
        rig.engine.provider().sent.clear();
        rig
    }

    fn command(&mut self, command: Command<()>) {
        self.engine.command(command, self.now);
        self.engine.step(self.now);
    }

    fn attach(&mut self, lane_set: LaneSetId) {
        let sizes = SlotSizes { request: 64, response: 64 };
        let geometry = Geometry { slots: 4, outgoing: sizes, incoming: sizes };
        let params = LaneSetParams { identity: identity(), geometry, lanes: 2, speaks_first: true, instance: 1 };
        self.command(Command::Attach { lane_set, params });
    }

    /// Adds a lane, on which the peer's Hello then arrives.
    fn greet(&mut self, id: ConnectionId, versions: Versions, instance: u64) {
        let ConnectionId { lane_set, lane } = id;
        let generation = Generation(1);
        self.command(Command::AddLane { lane_set, lane, generation, connection: () });
        let hello = Hello { versions, identity: identity(), lane, generation, instance, inbox: RemoteKey::default() };
        self.arrive(id, Outcome::Frame(Frame::Hello(hello)));
    }

    fn arrive(&mut self, connection: ConnectionId, outcome: Outcome) {
        self.engine.provider().completions.push(Completion { connection, outcome });
        while self.engine.step(self.now) {}
    }

    fn add_block(&mut self, id: BlockId) {
        let memory = Memory::Shared(SharedMemory::create("test", 4096).unwrap().0);
        self.command(Command::AddBlock { id, block: Ok(Arc::new(Block { id, len: 4096, memory })) });
    }

    /// Starts a read from a peer into the block with that peer's number.
    fn read(&mut self, peer: u32) {
        let transfer = Transfer {
            lane_set: LaneSetId(peer),
            up_seq: UpSeq(peer + 1),
            id: TransferId(0),
            direction: Direction::Read,
            overflow: false,
            token: Token(1),
            block: BlockId(peer),
            segments: Segments::One(Segment { remote: 0, local: 0, len: 8 }),
        };
        self.engine.submit(Descriptor::Transfer(transfer), self.now);
    }
}

fn versions(oldest: u16, newest: u16) -> Versions {
    Versions { oldest, newest }
}

#[test]
fn a_lane_set_keeps_the_newest_version_that_both_ends_speak() {
    for (theirs, agreed) in [(versions(1, 3), Some(3)), (versions(3, 9), Some(4)), (versions(5, 9), None)] {
        let mut rig = Rig::new();
        rig.engine.shared.env.versions = versions(2, 4);
        rig.attach(LaneSetId(0));
        assert_eq!(rig.engine.protocol_version(LaneSetId(0)), None);
        rig.greet(connection(0, 0), theirs, 1);
        assert_eq!(rig.engine.protocol_version(LaneSetId(0)), agreed, "with {theirs}");
        let is_refused = rig.engine.reports().any(|it| matches!(it, Report::LaneDown { fault, .. } if fault.permanent));
        assert_eq!(is_refused, agreed.is_none(), "with {theirs}");
    }
}

#[test]
fn the_version_follows_an_agent_that_restarts_as_an_older_release_and_no_other_lane_set_does() {
    let mut rig = Rig::new();
    rig.engine.shared.env.versions = versions(1, 2);
    for peer in [0, 1] {
        rig.attach(LaneSetId(peer));
        rig.greet(connection(peer, 0), versions(1, 2), 1);
    }
    rig.greet(connection(0, 1), versions(1, 1), 2);
    assert_eq!([0, 1].map(|peer| rig.engine.protocol_version(LaneSetId(peer))), [Some(1), Some(2)]);
    let reports: Vec<_> = rig.engine.reports().collect();
    assert!(matches!(reports[..], [Report::LaneDown { lane_set: LaneSetId(0), lane: LaneId(0), .. }]), "{reports:?}");
}

#[test]
fn a_new_block_resumes_only_the_lane_set_that_waits_for_it() {
    let mut rig = Rig::with_peers();
    for peer in 0..PEERS {
        rig.read(peer);
    }
    rig.engine.provider().limits_asked.set(0);
    rig.add_block(BlockId(7));
    let provider = rig.engine.provider();
    assert_eq!(provider.sent, [(connection(7, 0), Frame::Resolve { token: Token(1), offset: 0 })]);
    assert_eq!(provider.limits_asked.get(), 1);
}

#[test]
fn a_transfer_that_is_stopped_or_detached_no_longer_waits_for_its_block() {
    let mut rig = Rig::with_peers();
    rig.read(0);
    rig.read(1);
    rig.engine.submit(Descriptor::Stop { lane_set: LaneSetId(0), id: TransferId(0) }, rig.now);
    assert!(rig.engine.shared.env.blocks.is_any_awaited());
    rig.command(Command::Detach { lane_set: LaneSetId(1) });
    assert!(!rig.engine.shared.env.blocks.is_any_awaited());
}

#[test]
fn a_request_for_a_key_is_tried_again_only_for_an_event_that_concerns_it() {
    let mut rig = Rig::with_peers();
    for peer in 0..PEERS {
        let token = Token(peer.into());
        rig.arrive(connection(peer, 0), Outcome::Frame(Frame::Resolve { token, offset: 0 }));
        let export = Export { token, block: BlockId(peer), offset: 0, len: 8, writable: false, to: None };
        rig.engine.submit(Descriptor::Export(export), rig.now);
        rig.add_block(BlockId(peer));
    }
    assert_eq!(rig.engine.provider().registrations_asked, PEERS as usize);
    rig.arrive(connection(3, 0), Outcome::Registered);
    assert_eq!(rig.engine.provider().registrations_asked, PEERS as usize + 1);
}

#[test]
fn an_engine_whose_peers_have_all_gone_needs_no_timer() {
    let mut rig = Rig::with_peers();
    assert_eq!(rig.engine.lanes(), 2 * PEERS as usize);
    for lane_set in (0..PEERS).map(LaneSetId) {
        rig.command(Command::Detach { lane_set });
    }
    rig.engine.step(rig.now + Duration::from_secs(1));
    assert_eq!((rig.engine.lanes(), rig.engine.deadline()), (0, None));
}
