//! The region that the agent has attached for a peer, and putting messages in and out of it.
//!
//! A body that does not fit its cell stays in the pool, as an export for that peer alone.
//! Only its header travels, and the peer fetches the rest.

use std::ops::Range;
use std::sync::Arc;

use laneway_ipc::descriptor::{Descriptor, LaneSetId, Turn, UpSeq};
use laneway_ipc::message::Incarnation;
use laneway_ipc::{Cell, HEADER_SIZE, Region, SlotIndex};
use zerocopy::{FromBytes, IntoBytes};

use super::header::Header;
use super::{Body, Effects, NEVER};
use crate::Error;
use crate::bulk::exports::{Guard, Rights};

/// A shorter body is copied out of its cell, which costs less than lending it.
const LEND_FROM: usize = 1024;

/// A body to send, and to keep until the peer is known to have it.
#[derive(Debug, Default)]
pub(super) struct Parcel {
    pub body: Body,
    pub export: Option<Guard>,
}

impl From<Body> for Parcel {
    fn from(body: Body) -> Self {
        Self { body, export: None }
    }
}

#[derive(Debug)]
pub(super) struct Link {
    pub id: LaneSetId,
    pub peer: Incarnation,
    pub region: Arc<Region>,
    /// Set while the peer is Up.
    pub up_seq: Option<UpSeq>,
}

impl Link {
    /// Where a body of `len` bytes goes in a cell of the outbox, if it fits.
    pub fn place(&self, cell: Cell, len: usize) -> Option<Range<usize>> {
        let range = self.region.geometry.sent(cell)?;
        let start = range.start + HEADER_SIZE;
        (len <= range.end - start).then(|| start..start + len)
    }

    /// Puts a header in a cell, with its body unless that is there already or too large. Gives the message's length.
    #[expect(clippy::cast_possible_truncation, reason = "it fits a cell")]
    pub fn load<T>(
        &self,
        cell: Cell,
        mut header: Header,
        parcel: &mut Parcel,
        effects: &mut Effects<T>,
    ) -> Result<u32, Error> {
        let Parcel { body, export } = parcel;
        let place = match self.place(cell, body.len()).filter(|_| export.is_none()) {
            Some(place) => {
                if !matches!(body, Body::InCell(_, range) if *range == place) || !self.holds(body) {
                    self.region.memory.write(place.start, body);
                    *body = Body::InCell(self.region.clone(), place.clone());
                }
                place
            }
            None => {
                if !matches!(body, Body::Pooled(_)) {
                    *body = Body::pooled(&effects.pool, &[body])?;
                }
                if let (None, Body::Pooled(extent)) = (&export, &body) {
                    let rights = Rights { writable: false, to: Some(self.peer), expires: NEVER };
                    *export = Some(effects.exports.add(extent.clone(), rights, true, &mut effects.descriptors)?);
                }
                header.far_token = export.as_ref().map_or(0, |export| export.token.0).into();
                header.far_len = (body.len() as u64).into();
                self.place(cell, 0).expect("the slot is one of this region's")
            }
        };
        self.region.memory.write(place.start - HEADER_SIZE, header.as_bytes());
        Ok((HEADER_SIZE + place.len()) as u32)
    }

    /// Reads a message of `len` bytes from a cell of the inbox.
    pub fn unload(&self, cell: Cell, len: u32) -> Option<(Header, Body)> {
        let range = self.region.geometry.received(cell).filter(|range| len as usize <= range.len())?;
        let end = range.start + len as usize;
        let (header, _) = Header::read_from_prefix(self.region.memory.view(range.start..end)).ok()?;
        Some((header, Body::InCell(self.region.clone(), range.start + HEADER_SIZE..end)))
    }

    pub fn take_turn<T>(&self, slot: SlotIndex, turn: Turn, effects: &mut Effects<T>) {
        if let Some(up_seq) = self.up_seq {
            effects.descriptors.push(Descriptor::Turn { lane_set: self.id, up_seq, slot, turn });
        }
    }

    pub fn holds(&self, body: &Body) -> bool {
        matches!(body, Body::InCell(region, _) if Arc::ptr_eq(region, &self.region))
    }

    /// Each end lends fewer than half the slots, so that no holder of bodies can stall the rest.
    pub fn may_lend(&self, body: &Body, lent: u32) -> bool {
        body.len() >= LEND_FROM && 2 * (lent + 1) < self.region.geometry.slots && self.holds(body)
    }
}
