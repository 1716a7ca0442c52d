//! An engine's view of the fabric. Chunks and memory regions are tiny, so that a small transfer has many.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use laneway_engine::ConnectionId;
use laneway_engine::frame::{Frame, MAX_FRAME, RemoteKey};
use laneway_engine::provider::{Chunk, Completion, FlowLimits, Provider, Registration, ResourceCounts, Write};
use laneway_ipc::bulk::RegistrationError;
use laneway_ipc::{Block, BlockId};

use crate::fabric::Qpn;

const MR_BYTES: u64 = 3000;
pub const RETRANSMISSION: Duration = Duration::from_millis(67);

pub enum Work {
    Write(Write),
    Send(Vec<u8>),
    Chunk(Arc<Block>, Chunk),
    Flush(RemoteKey),
    Acknowledge,
    Invalidate(u32),
    /// These are not queued behind the others.
    GrantKey(u32, Arc<Block>, Range<u64>),
    ReleaseKey(u32),
    Register(BlockId),
    Fence(ConnectionId),
}

/// The world collects `posted` after each step.
#[derive(Default)]
pub struct Device {
    pub has_windows: bool,
    /// Its member's memory is as a GPU's: a write shows only after a flush, and some lanes are far from it.
    pub is_gpu: bool,
    pub connections: BTreeMap<ConnectionId, Qpn>,
    pub posted: Vec<(Qpn, Work)>,
    pub completions: VecDeque<Completion>,
    pub registered: BTreeSet<BlockId>,
    pub keys: u32,
}

impl Device {
    fn post(&mut self, id: ConnectionId, work: Work) {
        self.posted.push((*self.connections.get(&id).expect("work was posted to a fenced connection"), work));
    }
}

impl Provider for Device {
    type Connection = Qpn;

    fn add(&mut self, id: ConnectionId, qpn: Qpn) -> RemoteKey {
        assert_eq!(self.connections.insert(id, qpn), None, "a lane got a second connection");
        RemoteKey::default()
    }

    fn set_remote_inbox(&mut self, _: ConnectionId, _: RemoteKey) {}

    fn write(&mut self, id: ConnectionId, write: Write) {
        self.post(id, Work::Write(write));
    }

    fn send(&mut self, id: ConnectionId, frame: &Frame) {
        self.post(id, Work::Send(frame.encode(&mut [0; MAX_FRAME]).to_vec()));
    }

    fn flow_limits(&self, _: ConnectionId) -> FlowLimits {
        FlowLimits { chunk_bytes: 500, bytes_in_flight: 1200, bytes_in_flight_beside_calls: 700, chunks_in_flight: 4 }
    }

    fn retransmission_time(&self, _: ConnectionId) -> Duration {
        RETRANSMISSION
    }

    fn request_acknowledgement(&mut self, id: ConnectionId) -> bool {
        self.post(id, Work::Acknowledge);
        true
    }

    fn distance(&self, id: ConnectionId, block: &Block) -> u8 {
        let qpn = self.connections.get(&id).expect("a fenced connection was asked for its distance");
        fastrand::Rng::with_seed((qpn * 100 + block.id.0).into()).u8(..3) * u8::from(self.is_gpu)
    }

    fn flush_writes(&mut self, id: ConnectionId, last_byte: RemoteKey) {
        self.post(id, Work::Flush(last_byte));
    }

    fn register(&mut self, id: ConnectionId, block: &Arc<Block>, offset: u64) -> Registration {
        if self.registered.contains(&block.id) {
            return Registration::Ready {
                range: offset / MR_BYTES * MR_BYTES..(offset / MR_BYTES + 1) * MR_BYTES,
                needs_flush: self.is_gpu,
            };
        }
        self.post(id, Work::Register(block.id));
        Registration::Pending
    }

    fn deregister(&mut self, block: BlockId) {
        self.registered.remove(&block);
    }

    fn transfer(&mut self, id: ConnectionId, block: &Arc<Block>, chunks: &[Chunk]) {
        for &chunk in chunks {
            let regions = [chunk.offset, chunk.offset + u64::from(chunk.len) - 1].map(|offset| offset / MR_BYTES);
            assert_eq!(regions, [chunks[0].offset / MR_BYTES; 2], "a chunk leaves its memory region");
            self.post(id, Work::Chunk(block.clone(), chunk));
        }
    }

    fn grant_key(
        &mut self,
        id: ConnectionId,
        block: &Arc<Block>,
        range: Range<u64>,
        _: bool,
    ) -> Result<Option<RemoteKey>, RegistrationError> {
        self.keys += 1;
        let key = RemoteKey { address: range.start, rkey: self.keys };
        self.post(id, Work::GrantKey(key.rkey, block.clone(), range));
        Ok(Some(key))
    }

    fn invalidate_key(&mut self, id: ConnectionId, key: u32) -> bool {
        if self.has_windows {
            self.post(id, Work::Invalidate(key));
        }
        self.has_windows
    }

    /// Without windows a key is the registration's, and goes on working.
    fn release_key(&mut self, id: ConnectionId, key: u32) {
        if self.has_windows {
            self.post(id, Work::ReleaseKey(key));
        }
    }

    fn resource_counts(&self) -> ResourceCounts {
        ResourceCounts::default()
    }

    fn flush(&mut self) {}

    fn poll(&mut self, completions: &mut Vec<Completion>) {
        completions.extend(self.completions.drain(..));
    }

    fn fence(&mut self, id: ConnectionId) {
        self.post(id, Work::Fence(id));
        self.connections.remove(&id);
    }
}
