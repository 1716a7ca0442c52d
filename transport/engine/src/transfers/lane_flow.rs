//! The chunks that one lane has in flight.

use std::collections::VecDeque;

use laneway_ipc::bulk::{Segment, TransferId};

use super::key_cache::KeyCache;
use super::state::TransferState;
use crate::env::Env;
use crate::ids::ConnectionId;
use crate::provider::Provider;

/// A chunk in flight, or a flush that has no bytes of its own.
#[derive(Clone, Copy, Debug)]
pub(super) struct Posted {
    pub id: TransferId,
    pub segment: Segment,
    pub flush: Flush,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Flush {
    Needless,
    /// A later one of its transfer's on this lane answers for it.
    Later,
    /// It answers for itself, and for its transfer's earlier chunks on this lane.
    Included,
}

impl Posted {
    /// What it is known by when it goes again. Flushes fall elsewhere each time, so they count as one.
    pub fn identity(self) -> Option<u64> {
        (self.flush != Flush::Included).then_some(self.segment.remote)
    }
}

/// What one lane has in flight, and the keys that it holds.
#[derive(Debug, Default)]
pub(super) struct LaneFlow {
    /// The oldest comes first.
    pub chunks: VecDeque<Posted>,
    pub bytes: u64,
    pub keys: KeyCache,
    /// It is empty, and is kept for its allocation: see `Unflushed::acknowledged`.
    pub spare: Vec<Segment>,
}

pub(super) fn total_len(segments: &[Segment]) -> u64 {
    segments.iter().map(|segment| segment.len).sum()
}

impl LaneFlow {
    #[inline]
    pub fn push(&mut self, state: &mut TransferState, segments: &[Segment], flush: Flush) {
        let id = state.transfer.id;
        self.chunks.extend(segments.iter().map(|&segment| Posted { id, segment, flush }));
        self.bytes += total_len(segments);
        self.keys.on_chunks_posted(state.transfer.token, segments.len());
        state.chunks_in_flight += segments.len();
    }

    /// Posts a flush, if the transfer has writes on this lane that none answers for.
    pub fn flush<P: Provider>(&mut self, connection: ConnectionId, state: &mut TransferState, env: &mut Env<P>) {
        if let Some(last_byte) = state.unflushed.take_flush(connection.lane) {
            env.provider.flush_writes(connection, last_byte);
            self.push(state, &[Segment::default()], Flush::Included);
        }
    }
}
