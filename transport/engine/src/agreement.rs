//! How the two ends of a lane set agree that nothing old can reach their memory after a fence.
//!
//! When an open lane is lost, a write that was sent earlier may still be on its way: on that lane until it is fenced,
//! and on every other lane. So the lane set goes Down, and no slot moves until these steps are done:
//!
//! 1. Each end sends a View of what it has fenced on every open lane, behind its last turn.
//! 2. An end is *drained* once its own fences are confirmed and it has heard that same View on every open lane. Nothing
//!    older can reach its memory now.
//! 3. It says so on every open lane. An end that is drained, and has heard that the other is, is Up.
//!
//! Views only grow, and an end fences whatever the other has fenced, so the two converge. A new lane changes no View,
//! and so joins the others without a pause.

use crate::frame::{FencedGenerations, Frame};
use crate::ids::{Generation, LaneId};
use crate::lane::{Handshake, Lane};

#[derive(Debug, Default)]
pub(crate) struct FenceAgreement {
    fenced: FencedGenerations,
    drained: bool,
    peer_drained: bool,
}

impl FenceAgreement {
    pub fn fenced(&self) -> FencedGenerations {
        self.fenced
    }

    pub fn view(&self) -> Frame {
        Frame::View { fenced: self.fenced, drained: self.drained }
    }

    /// Notes that a lane carries nothing up to this generation. [`Self::restart_if_changed`] must follow.
    pub fn record_fence(&mut self, lane: LaneId, generation: Generation) {
        self.fenced[lane.index()] = self.fenced[lane.index()].max(generation);
    }

    /// Goes back to step 1 if more is fenced than `before`, and says whether it did.
    pub fn restart_if_changed(&mut self, before: &FencedGenerations) -> bool {
        if self.fenced == *before {
            return false;
        }
        self.drained = false;
        self.peer_drained = false;
        true
    }

    /// Takes step 2 if the lanes allow it, and says whether this end has just become drained.
    pub fn try_drain(&mut self, lanes: &[Lane]) -> bool {
        let is_settled = |lane: &Lane| match lane {
            Lane::Absent => true,
            Lane::Fencing { .. } => false,
            Lane::Live(live) => !live.is_open() || live.handshake == Handshake::Ready(self.fenced),
        };
        if self.drained {
            return false;
        }
        self.drained = lanes.iter().all(is_settled);
        self.drained
    }

    /// The peer is drained as of the View `theirs`. That counts only if it is still our own View, which this tells.
    pub fn on_peer_drained(&mut self, theirs: &FencedGenerations) -> bool {
        let is_current = self.fenced == *theirs;
        self.peer_drained |= is_current;
        is_current
    }

    pub fn is_reached(&self) -> bool {
        self.drained && self.peer_drained
    }
}
