//! How one transfer stands, and its place in the queue.

use std::time::Instant;

use laneway_ipc::BlockId;
use laneway_ipc::bulk::{Status, Transfer};

use super::lane_choice::LaneChoice;
use super::segments::SegmentCursor;
use super::unflushed::Unflushed;
use crate::blocks::Blocks;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Priority {
    Urgent,
    Normal,
}

/// The queue is in order of priority, and then of arrival.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct QueuePosition {
    pub priority: Priority,
    pub arrival: u64,
}

pub(super) const FIRST_URGENT: QueuePosition = QueuePosition { priority: Priority::Urgent, arrival: 0 };
pub(super) const FIRST_NORMAL: QueuePosition = QueuePosition { priority: Priority::Normal, arrival: 0 };

#[derive(Debug)]
pub(super) struct TransferState {
    pub transfer: Transfer,
    pub position: QueuePosition,
    pub segments: SegmentCursor,
    /// This includes the writes that wait for a flush.
    pub chunks_in_flight: usize,
    pub unflushed: Unflushed,
    pub lanes: LaneChoice,
    /// The chunks that have been the first error on a lane, by `Posted::identity`.
    pub suspects: Vec<Option<u64>>,
    /// A chunk has been posted, so memory may have changed.
    pub touched: bool,
    /// The last block that it had to wait for.
    pub awaited_block: Option<BlockId>,
    /// This is set once no more chunks will be cut.
    pub ending: Option<Status>,
    /// This is set once the member has stopped it, to the time at which its lanes will be fenced.
    pub reclaim_at: Option<Instant>,
}

impl TransferState {
    pub fn wait_for_block(&mut self, block: BlockId, blocks: &mut Blocks) {
        if self.awaited_block != Some(block) {
            self.stop_waiting_for_block(blocks);
        }
        self.awaited_block = Some(block);
        blocks.wait(block, self.transfer.lane_set, self.transfer.id);
    }

    pub fn stop_waiting_for_block(&mut self, blocks: &mut Blocks) {
        if let Some(block) = self.awaited_block.take() {
            blocks.stop_waiting(block, self.transfer.lane_set, self.transfer.id);
        }
    }
}
