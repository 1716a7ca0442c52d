//! One transfer's writes that may not have reached the peer's memory yet.
//!
//! A device acknowledges a write before it has crossed PCIe. In a GPU, or under relaxed ordering, it is surely there
//! only once a read behind it has completed. One such flush serves all the transfer's writes on a lane, whatever their
//! keys, since an export lies in one memory. They go again if the lane is lost first, so a long run gets several.

use laneway_ipc::bulk::Segment;

use crate::frame::RemoteKey;
use crate::ids::LaneId;
use crate::provider::Chunk;

const MAX_RUN_BYTES: u64 = 64 << 20;
const MAX_RUN_CHUNKS: usize = 4096;

/// The writes on one lane that no flush has been posted behind.
#[derive(Debug, Default)]
struct Run {
    bytes: u64,
    chunks: usize,
    last_byte: RemoteKey,
}

#[derive(Debug, Default)]
struct LaneWrites {
    run: Option<Run>,
    acknowledged: Vec<Segment>,
}

/// By [`LaneId::index`]. A transfer of one chunk leaves it empty.
#[derive(Debug, Default)]
pub(super) struct Unflushed(Vec<LaneWrites>);

impl Unflushed {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Says whether a flush is to follow the last of these writes.
    pub fn on_writes(&mut self, lane: LaneId, writes: &[Chunk], is_last: bool) -> bool {
        let Some(&Chunk { remote: to, len, .. }) = writes.last() else { return false };
        let Run { bytes, chunks, .. } = self.0.get_mut(lane.index()).and_then(|it| it.run.take()).unwrap_or_default();
        let run = Run {
            bytes: writes.iter().fold(bytes, |sum, write| sum + u64::from(write.len)),
            chunks: chunks + writes.len(),
            last_byte: RemoteKey { address: to.address.wrapping_add(u64::from(len) - 1), ..to },
        };
        let is_flushed = is_last || run.bytes >= MAX_RUN_BYTES || run.chunks >= MAX_RUN_CHUNKS;
        if run.chunks > 1 || !is_flushed {
            self.0.resize_with(self.0.len().max(lane.index() + 1), LaneWrites::default);
            self.0[lane.index()].run = Some(run).filter(|_| !is_flushed);
        }
        is_flushed
    }

    /// Ends the lane's run, and gives the byte that its flush should read.
    pub fn take_flush(&mut self, lane: LaneId) -> Option<RemoteKey> {
        Some(self.0.get_mut(lane.index())?.run.take()?.last_byte)
    }

    /// The writes that [`Self::on_writes`] left without a flush, and that have been acknowledged. The first of them
    /// take the allocation of `spare`.
    pub fn acknowledged(&mut self, lane: LaneId, spare: &mut Vec<Segment>) -> &mut Vec<Segment> {
        let acknowledged = &mut self.0[lane.index()].acknowledged;
        if acknowledged.is_empty() {
            std::mem::swap(acknowledged, spare);
        }
        acknowledged
    }

    #[inline]
    pub fn take_acknowledged(&mut self, lane: LaneId) -> Vec<Segment> {
        self.0.get_mut(lane.index()).map(|it| std::mem::take(&mut it.acknowledged)).unwrap_or_default()
    }
}
