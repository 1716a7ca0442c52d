//! What the rings carry.
//!
//! A slot is used in turns. The caller takes its turn with a request, or with a
//! [`Turn::Resume`], and may follow that with one [`Turn::Cancel`]. The callee
//! takes its turn with a response. The agents enforce this order, which bounds
//! every queue on the way and keeps a cell still while its reader has it.
//!
//! Turns belong to a [`Span`]: the time from one Up to the next Down. At each Up
//! all slots are idle again, and a turn of an earlier span is dropped.

use serde::{Deserialize, Serialize};

use crate::SlotIndex;

/// Names a member's end of a lane set between the member and its agent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct LinkId(pub u32);

impl LinkId {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// Counts the times that a link has come up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Span(pub u32);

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
    Turn { link: LinkId, span: Span, slot: SlotIndex, turn: Turn },
    /// From the agent: slots may move.
    Up { link: LinkId, span: Span },
    /// From the agent: no slot moves until the next Up.
    Down { link: LinkId },
    /// From the agent: the peer has left, and all that it sent has been delivered.
    Left { link: LinkId },
}

/// The words of a ring entry that are in use; the rest are reserved.
pub(crate) type Words = [u64; 3];

fn pack(high: u32, low: u32) -> u64 {
    u64::from(high) << 32 | u64::from(low)
}

#[expect(clippy::cast_possible_truncation, reason = "takes the halves of a word")]
fn unpack(word: u64) -> (u32, u32) {
    ((word >> 32) as u32, word as u32)
}

impl Descriptor {
    pub fn link(self) -> LinkId {
        let (Self::Turn { link, .. } | Self::Up { link, .. } | Self::Down { link } | Self::Left { link }) = self;
        link
    }

    pub(crate) fn encode(self) -> Words {
        let (kind, span, slot, value) = match self {
            Self::Turn { span, slot, turn, .. } => match turn {
                Turn::Request { len } => (1, span.0, slot.0, len.into()),
                Turn::Response { len } => (2, span.0, slot.0, len.into()),
                Turn::Resume { call } => (3, span.0, slot.0, call),
                Turn::Cancel { call } => (4, span.0, slot.0, call),
            },
            Self::Up { span, .. } => (5, span.0, 0, 0),
            Self::Down { .. } => (6, 0, 0, 0),
            Self::Left { .. } => (7, 0, 0, 0),
        };
        [pack(kind, self.link().0), pack(span, slot), value]
    }

    pub(crate) fn decode([first, second, value]: Words) -> Option<Self> {
        let ((kind, link), (span, slot)) = (unpack(first), unpack(second));
        let (link, span, slot) = (LinkId(link), Span(span), SlotIndex(slot));
        let turn = match kind {
            1 => Turn::Request { len: value.try_into().ok()? },
            2 => Turn::Response { len: value.try_into().ok()? },
            3 => Turn::Resume { call: value },
            4 => Turn::Cancel { call: value },
            5 => return Some(Self::Up { link, span }),
            6 => return Some(Self::Down { link }),
            7 => return Some(Self::Left { link }),
            _ => return None,
        };
        Some(Self::Turn { link, span, slot, turn })
    }
}
