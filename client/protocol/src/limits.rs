//! The sizes by which transfers are cut and their copies bounded. They all follow from the size of a piece, which the
//! simulator makes small.

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The most that is copied at a time. An owner refuses a larger piece, so this must never be raised.
    pub piece: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self { piece: 2 << 20 }
    }
}

impl Limits {
    /// A staged piece of up to this size goes inside its call.
    pub(crate) fn inline(self) -> usize {
        self.piece / 256
    }

    /// A smaller part of a list shares a piece with its neighbours, if the export is staged.
    pub(crate) fn small_part(self) -> usize {
        self.piece / 32
    }

    /// A transfer with no copy is cut only to show its progress.
    pub(crate) fn zero_copy_piece(self) -> usize {
        8 * self.piece
    }

    /// For the bounce buffers of all the member's reads and writes.
    pub(crate) fn bounce_budget(self) -> usize {
        12 * self.piece
    }

    /// For the buffers through which the member's own exports are staged.
    pub(crate) fn staging_budget(self) -> usize {
        16 * self.piece
    }
}
