//! An agent's engine between a member and a peer that both say anything. Its connections check every range they are
//! given.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use laneway_engine::frame::{
    FencedGenerations, Fingerprint, Frame, Hello, KeyGrant, LaneSetIdentity, RemoteKey, VERSIONS,
};
use laneway_engine::provider::{Chunk, Completion, FlowLimits, Outcome, Provider, Registration, ResourceCounts, Write};
use laneway_engine::{Command, ConnectionId, Engine, Fault, Generation, LaneId, LaneSetParams, Timing};
use laneway_ipc::bulk::{Direction, Export, RegistrationError, Segment, Segments, Token, Transfer, TransferId};
use laneway_ipc::descriptor::{Descriptor, LaneSetId, UpSeq};
use laneway_ipc::message::Incarnation;
use laneway_ipc::{Block, BlockId, Cell, Memory, PROBE_SIZE, SharedMemory, SlotIndex};

use crate::input::{GEOMETRY, Input};

const LANE_SET: LaneSetId = LaneSetId(0);
const BLOCK: usize = 4096;
const KEY: RemoteKey = RemoteKey { address: 1 << 20, rkey: 1 };

#[derive(Default)]
struct Checked {
    completions: Vec<Completion>,
    /// In flight on each lane.
    chunks: [usize; 2],
}

impl Checked {
    fn complete(&mut self, lane: LaneId, outcome: Outcome) {
        self.completions.push(Completion { connection: ConnectionId { lane_set: LANE_SET, lane }, outcome });
    }
}

impl Provider for Checked {
    type Connection = ();

    fn write(&mut self, _: ConnectionId, Write { offset, len, .. }: Write) {
        assert!(offset + len as usize <= GEOMETRY.outbox().end);
    }

    fn transfer(&mut self, id: ConnectionId, block: &Arc<Block>, chunks: &[Chunk]) {
        for chunk in chunks {
            assert!(
                (1..=self.flow_limits(id).chunk_bytes).contains(&chunk.len)
                    && chunk.offset + u64::from(chunk.len) <= block.len
            );
            self.chunks[id.lane.index()] += 1;
        }
    }

    fn grant_key(
        &mut self,
        _: ConnectionId,
        block: &Arc<Block>,
        range: Range<u64>,
        _: bool,
    ) -> Result<Option<RemoteKey>, RegistrationError> {
        assert!(range.start <= range.end && range.end <= block.len);
        Ok(Some(KEY))
    }

    fn register(&mut self, _: ConnectionId, block: &Arc<Block>, offset: u64) -> Registration {
        assert!(offset < block.len);
        Registration::Ready { range: 0..block.len, needs_flush: false }
    }

    fn fence(&mut self, id: ConnectionId) {
        self.complete(id.lane, Outcome::Fenced);
    }

    fn poll(&mut self, completions: &mut Vec<Completion>) {
        completions.append(&mut self.completions);
    }

    fn flow_limits(&self, _: ConnectionId) -> FlowLimits {
        FlowLimits { chunk_bytes: 64, bytes_in_flight: 256, bytes_in_flight_beside_calls: 128, chunks_in_flight: 4 }
    }

    fn add(&mut self, _: ConnectionId, (): ()) -> RemoteKey {
        RemoteKey::default()
    }

    fn invalidate_key(&mut self, _: ConnectionId, _: u32) -> bool {
        false
    }

    fn resource_counts(&self) -> ResourceCounts {
        ResourceCounts::default()
    }

    fn set_remote_inbox(&mut self, _: ConnectionId, _: RemoteKey) {}
    fn send(&mut self, _: ConnectionId, _: &Frame) {}
    fn deregister(&mut self, _: BlockId) {}
    fn release_key(&mut self, _: ConnectionId, _: u32) {}
    fn flush(&mut self) {}
}

/// With one lane set of two lanes, which is Up with `UpSeq(1)`.
fn connected(now: Instant) -> Engine<Checked> {
    let mut engine = Engine::new(Checked::default(), Timing { lane_timeout: Duration::from_secs(1) }, now);
    let print = Fingerprint::of("");
    let both = Incarnation(1);
    let generation = Generation(1);
    let identity = LaneSetIdentity {
        transport_uid: print,
        lane_set_uid: print,
        epoch: 1,
        config_digest: print,
        fabric_digest: print,
        local: both,
        remote: both,
    };
    let params = LaneSetParams { identity, geometry: GEOMETRY, lanes: 2, speaks_first: true, instance: 1 };
    engine.command(Command::Attach { lane_set: LANE_SET, params }, now);
    for lane in [0, 1].map(LaneId) {
        engine.command(Command::AddLane { lane_set: LANE_SET, lane, generation, connection: () }, now);
        let hello = Hello { versions: VERSIONS, identity, lane, generation, instance: 1, inbox: RemoteKey::default() };
        engine.provider().complete(lane, Outcome::Frame(Frame::Hello(hello)));
        engine.provider().complete(lane, Outcome::Written { immediate: Cell::Probe.to_word(), len: PROBE_SIZE });
        engine
            .provider()
            .complete(lane, Outcome::Frame(Frame::View { fenced: FencedGenerations::default(), drained: true }));
    }
    engine.step(now);
    assert!(engine.descriptors().drain(..).any(|it| it == Descriptor::Up { lane_set: LANE_SET, up_seq: UpSeq(1) }));
    engine
}

pub fn run(bytes: &[u8]) {
    let mut input = Input(bytes);
    let mut now = Instant::now();
    let mut engine = connected(now);
    let block = Arc::new(Block {
        id: BlockId(0),
        len: BLOCK as u64,
        memory: Memory::Shared(SharedMemory::create("fuzz", BLOCK).unwrap().0),
    });
    engine.command(Command::AddBlock { id: block.id, block: Ok(block.clone()) }, now);
    while !input.0.is_empty() && !engine.is_expelled() {
        let lane = LaneId(input.byte() % 2);
        match input.byte() % 16 {
            0..=3 => engine.submit(descriptor(&mut input), now),
            4..=6 => engine.provider().complete(lane, Outcome::Frame(frame(&mut input))),
            7 | 8 => {
                let chunks = std::mem::take(&mut engine.provider().chunks[lane.index()]);
                engine.provider().complete(lane, Outcome::Transferred { chunks });
            }
            9 => engine.provider().complete(lane, Outcome::Written { immediate: input.u32(), len: input.u32() }),
            // The member changes a table of segments while the agent reads it.
            10 | 11 => block.shared().unwrap().write(usize::from(input.byte()) * 8, &input.u64().to_ne_bytes()),
            12 => engine.command(Command::DropBlock { id: BlockId(input.u32()) }, now),
            13 => engine.command(Command::AddBlock { id: BlockId(input.u32()), block: Ok(block.clone()) }, now),
            14 => engine.provider().complete(lane, Outcome::Failed(Fault::transient(""))),
            _ => now += Duration::from_millis(10) * input.byte().into(),
        }
        engine.step(now);
        _ = (engine.descriptors().drain(..).count(), engine.reports().count(), engine.stats());
    }
    engine.command(Command::Detach { lane_set: LANE_SET }, now);
    engine.step(now);
    assert_eq!(engine.stats().transfers, 0);
}

fn descriptor(input: &mut Input) -> Descriptor {
    let lane_set = LANE_SET;
    let up_seq = UpSeq(1 + u32::from(input.byte() / 128));
    let token = Token((input.byte() % 3).into());
    let id = TransferId(input.u32());
    let block = BlockId((input.byte() / 128).into());
    match input.byte() % 8 {
        0 | 1 => {
            let segments = match input.flag() {
                true => Segments::Table { block, offset: input.u64(), count: input.u64(), reach: input.u64() },
                false => Segments::One(Segment { remote: input.u64(), local: input.u64(), len: input.u64() }),
            };
            let direction = if input.flag() { Direction::Write } else { Direction::Read };
            Descriptor::Transfer(Transfer {
                lane_set,
                up_seq,
                id,
                direction,
                overflow: input.flag(),
                token,
                block,
                segments,
            })
        }
        2 | 3 => {
            let offset = input.u64();
            let len = input.u64();
            let to = input.flag().then(|| Incarnation(input.u64()));
            Descriptor::Export(Export { token, block, offset, len, writable: input.flag(), to })
        }
        4 if input.flag() => Descriptor::Packed { served: u8::MAX, answered: u8::MAX, micros: input.u32() },
        4 => Descriptor::Stop { lane_set, id },
        5 if input.flag() => Descriptor::Withdraw(token),
        5 => Descriptor::Revoke(token),
        _ => Descriptor::Turn { lane_set: LaneSetId(input.u32()), up_seq, slot: SlotIndex(id.0), turn: input.turn() },
    }
}

fn frame(input: &mut Input) -> Frame {
    let token = Token((input.byte() % 3).into());
    match input.byte() % 10 {
        0 | 1 => Frame::Grant(KeyGrant {
            token,
            len: 1 << 12,
            writable: true,
            start: 0,
            end: 1 << 12,
            key: KEY,
            needs_flush: false,
        }),
        2 => {
            let len = input.u64();
            let start = input.u64();
            let end = input.u64();
            let key = RemoteKey { address: input.u64(), ..KEY };
            Frame::Grant(KeyGrant { token, len, writable: input.flag(), start, end, key, needs_flush: false })
        }
        3 => Frame::Resolve { token, offset: input.u64() },
        4 => Frame::Refuse { token, status: input.status() },
        5 => Frame::Revoke { token },
        6 => Frame::Released { token },
        7 => Frame::View { fenced: std::array::from_fn(|_| Generation(input.u32())), drained: input.flag() },
        _ => Frame::decode(input.0).unwrap_or(Frame::Bye),
    }
}
