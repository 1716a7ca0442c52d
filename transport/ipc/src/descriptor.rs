//! What the rings carry.
//!
//! A slot is used in turns. The caller takes its turn with a request, or with a
//! [`Turn::Resume`], and may follow that with one [`Turn::Cancel`]. The callee
//! takes its turn with a response. The agents enforce this order, which bounds
//! every queue on the way and keeps a cell still while its reader has it.
//!
//! Each turn carries the [`UpSeq`] of the last Up. At each Up all slots are idle
//! again, and a turn with an earlier number is dropped.

use crate::SlotIndex;
use crate::bulk::{Export, Status, Token, Transfer, TransferId};
pub use crate::ids::{LaneSetId, UpSeq};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Turn {
    /// The request cell holds this many bytes, header included.
    Request { len: u32 },
    /// The response cell holds this many bytes, header included.
    Response { len: u32 },
    /// Stands for a request that may have been delivered before. It touches no cell.
    Resume { call: u64 },
    /// Asks for an early response.
    Cancel { call: u64 },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Descriptor {
    /// From the member, a turn to take; from the agent, one that the peer took.
    Turn { lane_set: LaneSetId, up_seq: UpSeq, slot: SlotIndex, turn: Turn },
    /// From the agent: slots may move.
    Up { lane_set: LaneSetId, up_seq: UpSeq },
    /// From the agent: no slot moves until the next Up.
    Down { lane_set: LaneSetId },
    /// From the agent: the peer has left, and all that it sent has been delivered.
    Left { lane_set: LaneSetId },

    /// From the member. The agent ends it with [`Self::Ended`], unless the lane set is detached first.
    Transfer(Transfer),
    /// From the member: end a transfer early, by force if need be.
    Stop { lane_set: LaneSetId, id: TransferId },
    /// From the agent: nothing touches the transfer's memory any more. `touched` if any of it moved.
    Ended { lane_set: LaneSetId, id: TransferId, status: Status, touched: bool },
    /// From the member.
    Export(Export),
    /// From the member: end an export, by force if need be. It also answers an [`Self::Ask`] with no.
    Revoke(Token),
    /// From the member: end an export that no program waits for, so force can wait until a peer would be given up
    /// anyway. An agent of version 1 reads it as [`Self::Revoke`].
    Withdraw(Token),
    /// From the agent: no peer can touch the export's memory any more.
    Revoked(Token),
    /// From the agent: a peer wants an export that it has not been told of.
    Ask(Token),
    /// From the member, from version 2: its next turn is of a call that is part of a transfer. Unlike the program's
    /// calls, that is no reason to keep few bytes in flight, or to leave it a processor.
    Background,
    /// From the member, from version 2, for the metrics: so many more calls than one have shared a response. It has
    /// `served` them, or they were `answered` after `micros`.
    Packed { served: u8, answered: u8, micros: u32 },
}

impl Descriptor {
    /// The lane set that it is about, if any.
    #[inline]
    pub fn lane_set(&self) -> Option<LaneSetId> {
        match *self {
            Self::Turn { lane_set, .. }
            | Self::Up { lane_set, .. }
            | Self::Down { lane_set }
            | Self::Left { lane_set }
            | Self::Transfer(Transfer { lane_set, .. })
            | Self::Stop { lane_set, .. }
            | Self::Ended { lane_set, .. } => Some(lane_set),
            Self::Export(_)
            | Self::Revoke(_)
            | Self::Withdraw(_)
            | Self::Revoked(_)
            | Self::Ask(_)
            | Self::Background
            | Self::Packed { .. } => None,
        }
    }
}
