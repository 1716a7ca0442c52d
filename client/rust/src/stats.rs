//! What a member has done, and what it is waiting for.

use std::fmt;
use std::time::Duration;

use crate::Peer;

/// A member's counts, from [`Member::stats`](crate::Member::stats).
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Calls that have succeeded since the join.
    pub calls: u64,
    /// Sends that have succeeded.
    pub sends: u64,
    /// Reads that have succeeded.
    pub reads: u64,
    /// Writes that have succeeded.
    pub writes: u64,
    /// The bytes of the reads that have ended, as far as each got.
    pub bytes_read: u64,
    /// The same for writes.
    pub bytes_written: u64,
    /// Calls, sends, reads and writes that have failed.
    pub failures: u64,
    /// Those of the failures that were timeouts.
    pub timeouts: u64,
    /// Operations in progress now, of any kind.
    pub pending: u64,
    /// Exports that have not been revoked yet.
    pub exports: u64,
    /// The memory of the pool's blocks, in use or idle.
    pub pool_bytes: u64,
    /// How much of the pool holds copies of ordinary memory now.
    pub copy_bytes: u64,
}

/// An operation in progress, from [`Member::pending`](crate::Member::pending).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Pending {
    /// `"call"`, `"send"`, `"recv"`, `"read"`, `"write"`, `"revoke"`, `"peer"`, or `"wait"` for a drain or a close.
    pub kind: &'static str,
    /// The peer that it waits for, if that is known.
    pub peer: Option<Peer>,
    /// How long ago it started.
    pub age: Duration,
    /// How much of a read or write has been finished.
    pub bytes_moved: u64,
    /// The length of a read or write.
    pub bytes_total: u64,
    /// What its timeout would say now.
    pub reason: String,
}

impl fmt::Display for Pending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} for {:.1?}: {}", self.kind, self.age, self.reason)
    }
}
