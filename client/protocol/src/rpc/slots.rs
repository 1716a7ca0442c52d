//! The slots that the agent has attached for a peer, and putting bodies in and out of their cells.
//!
//! A body that does not fit its cell stays in the pool, as an export for that peer alone. Only its header travels,
//! and the peer fetches the rest.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use laneway_ipc::descriptor::{Descriptor, LaneSetId, Turn, UpSeq};
use laneway_ipc::message::Incarnation;
use laneway_ipc::{Cell, Cells, HEADER_SIZE, Region, SlotIndex};
use zerocopy::{FromBytes, IntoBytes};

use super::header::Header;
use super::types::Reply;
use crate::agent::Agent;
use crate::memory::{Body, Deferred, Pool, gather, total_len};
use crate::rma::{AgentExports, ExportGuard, Rights, Use};
use crate::{Error, Micros, OpId};

/// A shorter body is copied out of its cell, which costs less than lending it.
const LEND_FROM: usize = 1024;

/// What the calls with a peer work with, and where their results go.
pub(super) struct Effects<'a> {
    pub agent: &'a mut Agent,
    pub pool: &'a Pool,
    pub exports: &'a mut AgentExports,
    pub finished: &'a mut VecDeque<(OpId, Result<Reply, Error>)>,
}

/// A body to send, and to keep until the peer is known to have it.
#[derive(Debug, Default)]
pub(super) struct OutgoingBody {
    pub body: Body,
    /// Set once the peer has been told to fetch it.
    pub export: Option<ExportGuard>,
}

impl From<Body> for OutgoingBody {
    fn from(body: Body) -> Self {
        Self { body, export: None }
    }
}

#[derive(Debug)]
pub(super) struct Slots {
    pub lane_set: LaneSetId,
    pub peer: Incarnation,
    pub region: Arc<Deferred<Region>>,
    /// Set while the peer is Up.
    pub up_seq: Option<UpSeq>,
    sent: Cells,
    received: Cells,
}

impl Slots {
    pub fn new(lane_set: LaneSetId, peer: Incarnation, region: Arc<Deferred<Region>>) -> Self {
        let geometry = region.geometry;
        Self { lane_set, peer, region, up_seq: None, sent: geometry.sent_cells(), received: geometry.received_cells() }
    }

    pub fn is_up(&self) -> bool {
        self.up_seq.is_some()
    }

    /// The longest answer to a call of ours that fits a slot.
    pub fn response_room(&self) -> usize {
        self.region.geometry.outgoing.response as usize
    }

    /// Where a body of `len` bytes goes in a cell of the outbox, if it fits.
    #[inline]
    fn body_range(&self, cell: Cell, len: usize) -> Option<Range<usize>> {
        let range = self.sent.get(cell)?;
        let start = range.start + HEADER_SIZE;
        (len <= range.end - start).then(|| start..start + len)
    }

    /// Room for a body in a cell of the outbox, if it fits.
    pub fn body_in(&self, cell: Cell, len: usize) -> Option<Body> {
        self.body_range(cell, len).map(|range| Body::InCell(self.region.clone(), range))
    }

    /// Copies a body to a cell of the outbox, if it fits.
    #[inline]
    pub fn gather_into(&self, cell: Cell, parts: &[&[u8]]) -> Option<Body> {
        let range = self.body_range(cell, total_len(parts))?;
        self.region.memory.fill(range.clone(), |cell| gather(parts, cell));
        Some(Body::InCell(self.region.clone(), range))
    }

    /// For a cell that holds a body of `len` bytes. Gives the message's length.
    #[expect(clippy::cast_possible_truncation, reason = "it fits a cell")]
    #[inline(always)]
    pub fn write_header(&self, cell: Cell, header: &Header, len: usize) -> u32 {
        let start = self.sent.get(cell).expect("the slot is one of this region's").start;
        self.region.memory.fill(start..start + HEADER_SIZE, |place| place.copy_from_slice(header.as_bytes()));
        (HEADER_SIZE + len) as u32
    }

    /// Puts a header in a cell, with its body unless that is there already or too large. Gives the message's length.
    pub fn write(
        &self,
        cell: Cell,
        mut header: Header,
        outgoing: &mut OutgoingBody,
        effects: &mut Effects,
    ) -> Result<u32, Error> {
        let OutgoingBody { body, export } = outgoing;
        let len = match self.body_range(cell, body.len()).filter(|_| export.is_none()) {
            Some(range) => {
                if !matches!(body, Body::InCell(_, present) if *present == range) || !self.holds(body) {
                    self.region.memory.write(range.start, body);
                    *body = Body::InCell(self.region.clone(), range.clone());
                }
                range.len()
            }
            None => {
                if !matches!(body, Body::Pooled(_)) {
                    *body = Body::pooled(effects.pool, &[body])?;
                }
                if let (None, Body::Pooled(extent)) = (&export, &body) {
                    let rights = Rights { writable: false, to: Some(self.peer) };
                    *export = Some(effects.exports.add(extent.clone(), rights, Use::Body, effects.agent)?);
                }
                header.remote_token = export.as_ref().map_or(0, |export| export.token.0).into();
                header.remote_len = (body.len() as u64).into();
                0
            }
        };
        Ok(self.write_header(cell, &header, len))
    }

    /// Reads a message of `len` bytes from a cell of the inbox.
    #[inline(always)]
    pub fn read(&self, cell: Cell, len: u32) -> Option<(Header, Body)> {
        let range = self.received.get(cell).filter(|range| len as usize <= range.len())?;
        let end = range.start + len as usize;
        let (header, _) = Header::read_from_prefix(self.region.memory.view(range.start..end)).ok()?;
        Some((header, Body::InCell(self.region.clone(), range.start + HEADER_SIZE..end)))
    }

    #[inline]
    pub fn take_turn(&self, slot: SlotIndex, turn: Turn, effects: &mut Effects) {
        if let Some(up_seq) = self.up_seq {
            effects.agent.descriptors.push(Descriptor::Turn { lane_set: self.lane_set, up_seq, slot, turn });
        }
    }

    /// Tells an agent that knows of such calls that the next turn is part of a transfer.
    pub fn announce_background(&self, effects: &mut Effects) {
        if self.is_up() && effects.agent.reads_version_2() {
            effects.agent.descriptors.push(Descriptor::Background);
        }
    }

    /// Tells such an agent of a pack's answers beyond the one that it counts for the turn: ours, or the peer's after `time`.
    pub fn count_packed(&self, served: usize, answered: usize, time: Micros, effects: &mut Effects) {
        let [served, answered] = [served, answered].map(|calls| calls.saturating_sub(1).try_into().unwrap_or(0));
        if (served, answered) != (0, 0) && self.is_up() && effects.agent.reads_version_2() {
            let micros = time.try_into().unwrap_or(u32::MAX);
            effects.agent.descriptors.push(Descriptor::Packed { served, answered, micros });
        }
    }

    pub fn holds(&self, body: &Body) -> bool {
        matches!(body, Body::InCell(region, _) if Arc::ptr_eq(region, &self.region))
    }

    /// Each end lends fewer than half the slots, so that no holder of bodies can stall the rest.
    #[inline]
    pub fn may_lend(&self, body: &Body, lent: u32) -> bool {
        body.len() >= LEND_FROM && 2 * (lent + 1) < self.region.geometry.slots && self.holds(body)
    }
}
