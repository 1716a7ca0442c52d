//! An agent's engine between a member and a peer that both say anything. Its wires check every range they are given.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use laneway_ipc::bulk::{Direction, Export, RegistrationError, Segment, Segments, Token, Transfer, TransferId};
use laneway_ipc::descriptor::{Descriptor, LaneSetId, UpSeq};
use laneway_ipc::message::Incarnation;
use laneway_ipc::{Block, BlockId, Cell, Memory, PROBE_SIZE, SharedMemory, SlotIndex};
use laneway_transport::engine::{Command, Engine, LinkSetup, Timing};
use laneway_transport::frame::{Fenced, Fingerprint, Frame, Generation, Grant, Hello, Pact, VERSIONS};
use laneway_transport::provider::{
    Chunk, Completion, Fault, Holdings, InboxKey, Key, LaneId, Outcome, Pace, Pin, WireId, Wires, Write,
};

use crate::input::{GEOMETRY, Input};

const LANE_SET: LaneSetId = LaneSetId(0);
const BLOCK: usize = 4096;
const KEY: Key = Key { address: 1 << 20, key: 1, flush: false };

#[derive(Default)]
struct Checked {
    completions: Vec<Completion>,
    /// In flight on each lane.
    chunks: [usize; 2],
}

impl Checked {
    fn complete(&mut self, lane: LaneId, outcome: Outcome) {
        self.completions.push(Completion { wire: WireId { lane_set: LANE_SET, lane }, outcome });
    }
}

impl Wires for Checked {
    type Wire = ();

    fn write(&mut self, _: WireId, Write { offset, len, .. }: Write) {
        assert!(offset + len as usize <= GEOMETRY.outbox().end);
    }

    fn transfer(&mut self, id: WireId, block: &Arc<Block>, chunk: Chunk) {
        assert!(
            (1..=self.pace(id).chunk_bytes).contains(&chunk.len) && chunk.offset + u64::from(chunk.len) <= block.len
        );
        self.chunks[id.lane.index()] += 1;
    }

    fn expose(
        &mut self,
        _: WireId,
        block: &Arc<Block>,
        range: Range<u64>,
        _: bool,
    ) -> Result<Option<Key>, RegistrationError> {
        assert!(range.start <= range.end && range.end <= block.len);
        Ok(Some(KEY))
    }

    fn pin(&mut self, _: WireId, block: &Arc<Block>, offset: u64) -> Pin {
        assert!(offset < block.len);
        Pin::Piece(0..block.len)
    }

    fn fence(&mut self, id: WireId) {
        self.complete(id.lane, Outcome::Fenced);
    }

    fn poll(&mut self, completions: &mut Vec<Completion>) {
        completions.append(&mut self.completions);
    }

    fn pace(&self, _: WireId) -> Pace {
        Pace { chunk_bytes: 64, window_bytes: 256, window_beside_calls: 128, window_chunks: 4 }
    }

    fn add(&mut self, _: WireId, (): ()) -> InboxKey {
        InboxKey::default()
    }

    fn invalidate(&mut self, _: WireId, _: u32) -> bool {
        false
    }

    fn holdings(&self) -> Holdings {
        Holdings::default()
    }

    fn aim(&mut self, _: WireId, _: InboxKey) {}
    fn send(&mut self, _: WireId, _: &Frame) {}
    fn unpin(&mut self, _: BlockId) {}
    fn close(&mut self, _: WireId, _: u32) {}
    fn flush(&mut self) {}
}

/// With one link of two lanes, Up in span 1.
fn connected(now: Instant) -> Engine<Checked> {
    let mut engine = Engine::new(Checked::default(), Timing { lane_timeout: Duration::from_secs(1) }, now);
    let (print, both, generation) = (Fingerprint::of(""), Incarnation(1), Generation(1));
    let pact = Pact {
        transport_uid: print,
        lane_set_uid: print,
        epoch: 1,
        config_digest: print,
        fabric_digest: print,
        local: both,
        remote: both,
    };
    let setup = LinkSetup { pact, geometry: GEOMETRY, lanes: 2, speaks_first: true, instance: 1 };
    engine.command(Command::Attach { lane_set: LANE_SET, setup }, now);
    for lane in [0, 1].map(LaneId) {
        engine.command(Command::AddLane { lane_set: LANE_SET, lane, generation, wire: () }, now);
        let hello = Hello { versions: VERSIONS, pact, lane, generation, instance: 1, inbox: InboxKey::default() };
        engine.wires().complete(lane, Outcome::Frame(Frame::Hello(hello)));
        engine.wires().complete(lane, Outcome::Written { immediate: Cell::Probe.to_word(), len: PROBE_SIZE });
        engine.wires().complete(lane, Outcome::Frame(Frame::View { fenced: Fenced::default(), drained: true }));
    }
    engine.step(now);
    assert!(engine.descriptors().any(|it| it == Descriptor::Up { lane_set: LANE_SET, up_seq: UpSeq(1) }));
    engine
}

pub fn run(bytes: &[u8]) {
    let (mut input, mut now) = (Input(bytes), Instant::now());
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
            4..=6 => engine.wires().complete(lane, Outcome::Frame(frame(&mut input))),
            7 | 8 => {
                let chunks = std::mem::take(&mut engine.wires().chunks[lane.index()]);
                engine.wires().complete(lane, Outcome::Transferred { chunks });
            }
            9 => engine.wires().complete(lane, Outcome::Written { immediate: input.u32(), len: input.u32() }),
            // The member changes a table of rows while the agent reads it.
            10 | 11 => block.shared().unwrap().write(usize::from(input.byte()) * 8, &input.u64().to_ne_bytes()),
            12 => engine.command(Command::DropBlock { id: BlockId(input.u32()) }, now),
            13 => engine.command(Command::AddBlock { id: BlockId(input.u32()), block: Ok(block.clone()) }, now),
            14 => engine.wires().complete(lane, Outcome::Failed(Fault::passing(""))),
            _ => now += Duration::from_millis(10) * input.byte().into(),
        }
        engine.step(now);
        _ = (engine.descriptors().count(), engine.reports().count(), engine.readings());
    }
    engine.command(Command::Detach { lane_set: LANE_SET }, now);
    engine.step(now);
    assert_eq!(engine.readings().transfers, 0);
}

fn descriptor(input: &mut Input) -> Descriptor {
    let (lane_set, up_seq, token) =
        (LANE_SET, UpSeq(1 + u32::from(input.byte() / 128)), Token((input.byte() % 3).into()));
    let (id, block) = (TransferId(input.u32()), BlockId((input.byte() / 128).into()));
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
            let (offset, len, to) = (input.u64(), input.u64(), input.flag().then(|| Incarnation(input.u64())));
            Descriptor::Export(Export { token, block, offset, len, writable: input.flag(), to })
        }
        4 => Descriptor::Stop { lane_set, id },
        5 => Descriptor::Revoke(token),
        _ => Descriptor::Turn { lane_set: LaneSetId(input.u32()), up_seq, slot: SlotIndex(id.0), turn: input.turn() },
    }
}

fn frame(input: &mut Input) -> Frame {
    let token = Token((input.byte() % 3).into());
    match input.byte() % 10 {
        0 | 1 => Frame::Grant(Grant { token, len: 1 << 12, writable: true, start: 0, end: 1 << 12, key: KEY }),
        2 => {
            let (len, start, end, key) = (input.u64(), input.u64(), input.u64(), Key { address: input.u64(), ..KEY });
            Frame::Grant(Grant { token, len, writable: input.flag(), start, end, key })
        }
        3 => Frame::Resolve { token, offset: input.u64() },
        4 => Frame::Refuse { token, status: input.status() },
        5 => Frame::Revoke { token },
        6 => Frame::Released { token },
        7 => Frame::View { fenced: std::array::from_fn(|_| Generation(input.u32())), drained: input.flag() },
        _ => Frame::decode(input.0).unwrap_or(Frame::Bye),
    }
}
