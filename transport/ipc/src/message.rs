//! What a member and its agent say over the socket.
//!
//! Each side first sends its [`Versions`], whose encoding never changes. The
//! member then joins. Joining again with the same incarnation and rank is how it
//! attaches to a restarted agent. New variants go at the end of each enum.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use crate::ids::Incarnation;
use crate::ids::LaneSetId;
use crate::{BlockId, BlockKind, Geometry, Near, SlotSizes};

/// The range of protocol versions that a program speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Versions {
    pub oldest: u16,
    pub newest: u16,
}

/// The versions of these messages, the rings and the cells' headers.
pub const VERSIONS: Versions = Versions { oldest: 1, newest: 2 };

impl Versions {
    /// The newest version in both ranges.
    pub fn agree(self, other: Self) -> Option<u16> {
        let newest = self.newest.min(other.newest);
        (newest >= self.oldest.max(other.oldest)).then_some(newest)
    }
}

impl fmt::Display for Versions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} to {}", self.oldest, self.newest)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Phase {
    Joining,
    Ready,
    Draining,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub role: String,
    pub rank: u32,
    pub incarnation: Incarnation,
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.role, self.rank)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Join {
    pub transport: String,
    pub incarnation: Incarnation,
    pub local_rank: u32,
    pub near: Option<Near>,
    pub phase: Phase,
    /// What an earlier agent granted, when attaching again.
    pub granted: Option<RankGrant>,
}

impl Join {
    /// From version 2: asks for the lowest local rank that is free.
    pub const ANY_LOCAL_RANK: u32 = u32::MAX;
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RankGrant {
    pub transport_uid: String,
    pub role: String,
    pub rank: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ToAgent {
    /// Comes with the rings' memfd and, where the kernel gives one, the member's pidfd.
    Join(Join),
    /// Answers [`ToMember::Attach`], and comes with the region's memfd.
    Region {
        lane_set: LaneSetId,
    },
    /// Answers [`ToMember::Attach`] when the region could not be made.
    NoRegion {
        lane_set: LaneSetId,
        reason: String,
    },
    Phase(Phase),
    /// Asks for a lane set to a peer that is connected on demand, or lets it go.
    Want {
        peer: Incarnation,
        wanted: bool,
    },
    /// Comes with the memory's file descriptor. Descriptors may name the block before this arrives.
    AddBlock {
        id: BlockId,
        len: u64,
        kind: BlockKind,
    },
    /// No transfer or export names the block any more.
    DropBlock {
        id: BlockId,
    },
    /// In place of [`Self::AddBlock`], for one that an earlier agent refused: it must not take the room of the slots.
    RefusedBlock {
        id: BlockId,
    },
    /// From version 2. It is sent once a second while the member has such operations, and once more when it has none.
    Pending(PendingReport),
    /// From version 2. Where the dma-buf of the [`Self::AddBlock`] that comes next lies.
    NextBlockNear(Near),
}

impl ToAgent {
    /// The most file descriptors that come with it.
    pub fn max_fds(&self) -> usize {
        match self {
            Self::Join(_) => 2,
            Self::Region { .. } | Self::AddBlock { .. } => 1,
            _ => 0,
        }
    }
}

/// A member's calls, sends, reads and writes that have not ended.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PendingReport {
    pub operations: u32,
    /// Of those whose peer is known: the peer of the oldest, and its age.
    pub oldest: Option<(Identity, Duration)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RoleSize {
    pub name: String,
    /// How many members the role has when it is complete. `None` if the transport does not say.
    pub members: Option<u32>,
}

/// What the transport's declaration says to a member. It may change.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemberConfig {
    pub request_timeout: Duration,
    /// The roles that this member's role has lane sets with.
    pub roles: Vec<PeerRole>,
    /// Whether any of its providers can reach a dma-buf.
    pub dma_bufs: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PeerRole {
    pub name: String,
    /// For calls to it.
    pub slot_sizes: SlotSizes,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Refusal {
    Denied,
    RankTaken,
    LimitExceeded,
    Unsupported,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ToMember {
    /// Why the join has not been answered yet.
    Waiting(String),
    /// Comes with the member's end of the doorbell and, where the kernel gives one, the agent's pidfd.
    /// `agent` is random for each run of the agent.
    Joined {
        agent: u64,
        grant: RankGrant,
        config: MemberConfig,
    },
    /// Ends the membership, at the join or later. The member does not try again.
    Refused {
        refusal: Refusal,
        reason: String,
    },
    Config(MemberConfig),
    /// A peer is there, or has changed.
    Present {
        peer: Identity,
        phase: Phase,
        on_demand: bool,
    },
    /// Every peer that is there has been named since the join.
    RosterComplete,
    Gone {
        peer: Incarnation,
    },
    /// Asks for a new region for a peer. It replaces any earlier one.
    Attach {
        lane_set: LaneSetId,
        peer: Identity,
        geometry: Geometry,
    },
    /// No lane touches that lane set's region any more.
    Detach {
        lane_set: LaneSetId,
    },
    /// A limit keeps the agent from taking this block, and whatever names it fails.
    BlockRefused {
        id: BlockId,
    },
    /// The namespace is at its limit on this node.
    DropIdleBlocks,
    /// From version 2: every role of the transport. It comes before [`Self::Joined`], and again when it changes.
    RoleSizes(Vec<RoleSize>),
    /// From version 2: what carries the lanes to a peer, as a Transport spells it. It follows each [`Self::Attach`].
    Provider {
        peer: Incarnation,
        name: String,
    },
}

impl ToMember {
    /// The first version that has it.
    pub fn since_version(&self) -> u16 {
        if matches!(self, Self::RoleSizes(_) | Self::Provider { .. }) { 2 } else { 1 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_agree_on_the_newest_that_both_speak() {
        let range = |oldest, newest| Versions { oldest, newest };
        assert_eq!(range(1, 3).agree(range(2, 5)), Some(3));
        assert_eq!(range(1, 1).agree(range(2, 5)), None);
    }
}
