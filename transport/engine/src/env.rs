//! What every layer of an engine works with: the provider, the time, the member's blocks, and the engine's output.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use laneway_ipc::bulk::{Segment, Token, TransferId};
use laneway_ipc::descriptor::{Descriptor, LaneSetId, UpSeq};
use laneway_ipc::message::Versions;

use crate::blocks::Blocks;
use crate::command::Report;
use crate::frame::VERSIONS;
use crate::liveness::{Timing, idle_ping_interval};
use crate::provider::Chunk;
use crate::stats::Traffic;

/// How long a peer's key, or a chunk in flight, is waited for before the memory is taken back by force.
pub(crate) const GRACE: Duration = Duration::from_millis(500);

/// Memory that is to be taken back by force when its [`GRACE`] has passed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Reclaim {
    Export(Token),
    Transfer(LaneSetId, TransferId),
}

pub(crate) struct Env<P> {
    pub provider: P,
    pub now: Instant,
    pub timing: Timing,
    pub idle_ping_interval: Duration,
    /// The versions of the frame protocol that this end speaks.
    pub versions: Versions,
    pub blocks: Blocks,
    /// The earliest comes first.
    pub reclaims: BTreeSet<(Instant, Reclaim)>,
    /// All lane sets share the sequence, so that one that reuses an id never repeats a number of its predecessor's.
    pub last_up_seq: UpSeq,
    pub to_member: Vec<Descriptor>,
    pub reports: Vec<Report>,
    pub traffic: Traffic,
    /// These two are empty between steps, and are kept for their allocations.
    pub segments: Vec<Segment>,
    pub chunks: Vec<Chunk>,
}

impl<P> Env<P> {
    pub fn new(provider: P, timing: Timing, now: Instant) -> Self {
        Self {
            provider,
            now,
            timing,
            idle_ping_interval: idle_ping_interval(0),
            versions: VERSIONS,
            blocks: Blocks::default(),
            reclaims: BTreeSet::new(),
            last_up_seq: UpSeq(0),
            to_member: Vec::new(),
            reports: Vec::new(),
            traffic: Traffic::default(),
            segments: Vec::new(),
            chunks: Vec::new(),
        }
    }

    pub fn next_up_seq(&mut self) -> UpSeq {
        self.last_up_seq = UpSeq(self.last_up_seq.0.wrapping_add(1));
        self.last_up_seq
    }
}
