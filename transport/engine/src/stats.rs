//! What an engine counts for the agent's metrics.

use crate::histogram::Histogram;
use crate::provider::ResourceCounts;

/// Totals since the member attached.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    /// This and the next count the member's own transfers.
    pub bytes_read: u64,
    pub bytes_written: u64,
    /// Bodies that this member fetched because they did not fit a slot.
    pub slot_overflows: u64,
    /// The time from a request of this member's to its response. The worker reads the clock once in each pass.
    pub calls: Histogram,
    pub calls_served: u64,
    /// What this member has sent in slots.
    pub slot_bytes: u64,
    /// The lanes of a lane set that was taken down do not count.
    pub lanes_fenced: u64,
}

/// What an engine has done, and what it holds now.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stats {
    pub traffic: Traffic,
    pub resources: ResourceCounts,
    pub blocks: u64,
    pub block_bytes: u64,
    pub exports: u64,
    pub transfers: u64,
}
