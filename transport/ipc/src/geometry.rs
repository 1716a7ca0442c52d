//! Where each slot lies in the memory that a member keeps for one peer.
//!
//! A slot has two cells, its request and its response. The region is an outbox,
//! which the member writes, then an inbox, which the peer's lanes write. One
//! end's outbox is laid out exactly as the other's inbox, so a message goes from
//! an offset in the one to the same offset in the other.

use std::io;
use std::ops::Range;
use std::os::fd::{BorrowedFd, OwnedFd};

use serde::{Deserialize, Serialize};

use crate::SharedMemory;

/// Bytes before the body in every cell. Only the libraries read them.
pub const HEADER_SIZE: usize = 64;
/// A write of this size takes several packets at any MTU.
pub const PROBE_SIZE: u32 = 3 * 4096;

const CACHE_LINE: usize = 64;
const PAGE: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct SlotIndex(pub u32);

impl SlotIndex {
    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// One place in an outbox, and in the matching inbox.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cell {
    Request(SlotIndex),
    Response(SlotIndex),
    /// Takes the write that tests a new lane. No library looks at it.
    Probe,
}

impl Cell {
    /// The cell as the immediate data of a write.
    #[inline]
    pub fn to_word(self) -> u32 {
        match self {
            Self::Request(slot) => slot.0 << 1,
            Self::Response(slot) => slot.0 << 1 | 1,
            Self::Probe => u32::MAX,
        }
    }

    #[inline]
    pub fn from_word(word: u32) -> Self {
        match word {
            u32::MAX => Self::Probe,
            _ if word & 1 == 0 => Self::Request(SlotIndex(word >> 1)),
            _ => Self::Response(SlotIndex(word >> 1)),
        }
    }
}

/// The largest bodies of calls in one direction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SlotSizes {
    pub request: u32,
    pub response: u32,
}

/// The slots of a lane set, as one of its ends sees them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Geometry {
    /// Slots in each direction.
    pub slots: u32,
    /// For the calls that this end makes.
    pub outgoing: SlotSizes,
    /// For the calls that it serves.
    pub incoming: SlotSizes,
}

#[inline]
fn stride(body: u32) -> usize {
    (HEADER_SIZE + body as usize).next_multiple_of(CACHE_LINE)
}

impl Geometry {
    /// The same slots as the other end sees them.
    #[inline]
    pub fn mirrored(self) -> Self {
        Self { slots: self.slots, outgoing: self.incoming, incoming: self.outgoing }
    }

    #[inline]
    pub fn outbox(self) -> Range<usize> {
        let cells = self.slots as usize * (stride(self.outgoing.request) + stride(self.incoming.response));
        0..(PROBE_SIZE as usize + cells).next_multiple_of(PAGE)
    }

    #[inline]
    pub fn inbox(self) -> Range<usize> {
        let start = self.outbox().end;
        start..start + self.mirrored().outbox().end
    }

    pub fn region_size(self) -> usize {
        self.inbox().end
    }

    /// The bytes that any one message can take.
    pub fn largest_message(self) -> usize {
        let Self { outgoing: out, incoming: back, .. } = self;
        HEADER_SIZE + out.request.max(out.response).max(back.request).max(back.response) as usize
    }

    /// The cells that this end writes, as they lie in its region, and so in the peer's inbox.
    pub fn sent_cells(self) -> Cells {
        self.cells_from(0)
    }

    /// The cells that the peer writes, as they lie in this end's region.
    pub fn received_cells(self) -> Cells {
        self.mirrored().cells_from(self.outbox().end)
    }

    fn cells_from(self, probe: usize) -> Cells {
        let row = |first, body| Row { first, stride: stride(body), len: HEADER_SIZE + body as usize };
        let requests = row(probe + PROBE_SIZE as usize, self.outgoing.request);
        let responses = row(requests.first + self.slots as usize * requests.stride, self.incoming.response);
        Cells { slots: self.slots, probe, requests, responses }
    }

    pub fn sent(self, cell: Cell) -> Option<Range<usize>> {
        self.sent_cells().get(cell)
    }

    pub fn received(self, cell: Cell) -> Option<Range<usize>> {
        self.received_cells().get(cell)
    }
}

/// Where the cells of an outbox or an inbox lie, worked out once.
#[derive(Clone, Copy, Debug)]
pub struct Cells {
    slots: u32,
    probe: usize,
    requests: Row,
    responses: Row,
}

#[derive(Clone, Copy, Debug)]
struct Row {
    first: usize,
    stride: usize,
    len: usize,
}

impl Cells {
    #[inline(always)]
    pub fn get(&self, cell: Cell) -> Option<Range<usize>> {
        let (row, slot) = match cell {
            Cell::Request(slot) => (&self.requests, slot),
            Cell::Response(slot) => (&self.responses, slot),
            Cell::Probe => return Some(self.probe..self.requests.first),
        };
        let start = (slot.0 < self.slots).then(|| row.first + slot.index() * row.stride)?;
        Some(start..start + row.len)
    }
}

/// The memory of one end of a lane set.
#[derive(Debug)]
pub struct Region {
    pub memory: SharedMemory,
    pub geometry: Geometry,
}

impl Region {
    pub fn create(geometry: Geometry) -> io::Result<(Self, OwnedFd)> {
        let (memory, fd) = SharedMemory::create("laneway-slots", geometry.region_size())?;
        Ok((Self { memory, geometry }, fd))
    }

    pub fn adopt(fd: BorrowedFd<'_>, geometry: Geometry) -> io::Result<Self> {
        let memory = SharedMemory::adopt(fd, geometry.region_size())?;
        SharedMemory::check_populated(fd).map(|()| Self { memory, geometry })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GEOMETRY: Geometry = Geometry {
        slots: 3,
        outgoing: SlotSizes { request: 100, response: 70_000 },
        incoming: SlotSizes { request: 4096, response: 65 },
    };

    fn cells() -> impl Iterator<Item = Cell> {
        (0..3).flat_map(|slot| [Cell::Request(SlotIndex(slot)), Cell::Response(SlotIndex(slot))]).chain([Cell::Probe])
    }

    #[test]
    fn no_two_cells_overlap_and_each_stays_in_its_box() {
        let mut all = Vec::new();
        for cell in cells() {
            let (sent, received) = (GEOMETRY.sent(cell).unwrap(), GEOMETRY.received(cell).unwrap());
            assert!(sent.end <= GEOMETRY.outbox().end);
            assert!(received.start >= GEOMETRY.inbox().start && received.end <= GEOMETRY.region_size());
            all.extend([sent, received]);
        }
        all.sort_by_key(|range| range.start);
        assert!(all.windows(2).all(|pair| pair[0].end <= pair[1].start));
    }

    #[test]
    fn a_cell_keeps_its_offset_from_outbox_to_inbox() {
        let peer = GEOMETRY.mirrored();
        for cell in cells() {
            let (sent, received) = (GEOMETRY.sent(cell).unwrap(), peer.received(cell).unwrap());
            assert_eq!((sent.start, sent.len()), (received.start - peer.inbox().start, received.len()));
            assert_eq!(Cell::from_word(cell.to_word()), cell);
        }
    }

    #[test]
    fn a_slot_past_the_last_has_no_place() {
        assert_eq!(GEOMETRY.sent(Cell::Request(SlotIndex(3))), None);
        assert_eq!(GEOMETRY.received(Cell::from_word(u32::MAX - 2)), None);
    }
}
