//! An engine's view of the fabric. Chunks and pieces are tiny, so that a small transfer has many.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use laneway_ipc::bulk::RegistrationError;
use laneway_ipc::{Block, BlockId};
use laneway_transport::frame::{Frame, MAX_FRAME};
use laneway_transport::provider::{Chunk, Completion, Holdings, InboxKey, Key, Pace, Pin, WireId, Wires, Write};

use crate::fabric::Qpn;

const PIECE: u64 = 3000;

pub enum Work {
    Write(Write),
    Send(Vec<u8>),
    Chunk(Arc<Block>, Chunk),
    Invalidate(u32),
    /// These are not queued behind the others.
    Expose(u32, Arc<Block>, Range<u64>),
    Close(u32),
    Pin(BlockId),
    Fence(WireId),
}

/// The world collects `posted` after each step.
#[derive(Default)]
pub struct Device {
    pub has_windows: bool,
    pub wires: BTreeMap<WireId, Qpn>,
    pub posted: Vec<(Qpn, Work)>,
    pub completions: VecDeque<Completion>,
    pub pinned: BTreeSet<BlockId>,
    pub keys: u32,
}

impl Device {
    fn post(&mut self, id: WireId, work: Work) {
        self.posted.push((*self.wires.get(&id).expect("work was posted to a fenced wire"), work));
    }
}

impl Wires for Device {
    type Wire = Qpn;

    fn add(&mut self, id: WireId, qpn: Qpn) -> InboxKey {
        assert_eq!(self.wires.insert(id, qpn), None, "a lane got a second wire");
        InboxKey::default()
    }

    fn aim(&mut self, _: WireId, _: InboxKey) {}

    fn write(&mut self, id: WireId, write: Write) {
        self.post(id, Work::Write(write));
    }

    fn send(&mut self, id: WireId, frame: &Frame) {
        self.post(id, Work::Send(frame.encode(&mut [0; MAX_FRAME]).to_vec()));
    }

    fn pace(&self, _: WireId) -> Pace {
        Pace { chunk_bytes: 500, window_bytes: 1200, window_beside_calls: 700, window_chunks: 4 }
    }

    fn pin(&mut self, id: WireId, block: &Arc<Block>, offset: u64) -> Pin {
        if self.pinned.contains(&block.id) {
            return Pin::Piece(offset / PIECE * PIECE..(offset / PIECE + 1) * PIECE);
        }
        self.post(id, Work::Pin(block.id));
        Pin::Pending
    }

    fn unpin(&mut self, block: BlockId) {
        self.pinned.remove(&block);
    }

    fn transfer(&mut self, id: WireId, block: &Arc<Block>, chunk: Chunk) {
        assert_eq!(chunk.offset / PIECE, (chunk.offset + u64::from(chunk.len) - 1) / PIECE, "a chunk leaves its piece");
        self.post(id, Work::Chunk(block.clone(), chunk));
    }

    fn expose(
        &mut self,
        id: WireId,
        block: &Arc<Block>,
        range: Range<u64>,
        _: bool,
    ) -> Result<Option<Key>, RegistrationError> {
        self.keys += 1;
        let key = Key { address: range.start, key: self.keys, flush: false };
        self.post(id, Work::Expose(key.key, block.clone(), range));
        Ok(Some(key))
    }

    fn invalidate(&mut self, id: WireId, key: u32) -> bool {
        if self.has_windows {
            self.post(id, Work::Invalidate(key));
        }
        self.has_windows
    }

    /// Without windows a key is the registration's, and goes on working.
    fn close(&mut self, id: WireId, key: u32) {
        if self.has_windows {
            self.post(id, Work::Close(key));
        }
    }

    fn holdings(&self) -> Holdings {
        Holdings::default()
    }

    fn flush(&mut self) {}

    fn poll(&mut self, completions: &mut Vec<Completion>) {
        completions.extend(self.completions.drain(..));
    }

    fn fence(&mut self, id: WireId) {
        self.post(id, Work::Fence(id));
        self.wires.remove(&id);
    }
}
