//! Memory from the member's pool.

use std::fmt;
use std::ops::{Deref, Range};

use laneway_protocol::memory::{Disposer, Extent, LocalMemory};

use crate::memory::{Memory, Registered, sealed};

/// A handle to memory that lanes reach with no copy, from [`Member::alloc`](crate::Member::alloc).
///
/// Clones and slices are handles to the same bytes, and so is every operation or export
/// that has one. The memory goes back to the pool when the last is dropped.
///
/// # Bytes that can change
///
/// A `Buffer` dereferences to `[u8]`, and Rust takes the bytes behind a `&[u8]` not to change while it lives. The type
/// cannot enforce that here: a read can be filling them, a peer can be writing to an export of them, and any handle can
/// [`write_at`](Self::write_at) them. Holding a `&[u8]` over bytes that change in one of these ways is undefined
/// behaviour, although it needs no `unsafe`. So look at such bytes with [`read_at`](Self::read_at), and take a `&[u8]`
/// only once the operation has ended, the notify has come or the export is revoked.
#[derive(Clone)]
pub struct Buffer(pub(crate) Extent);

impl Buffer {
    /// A handle to part of this one.
    ///
    /// # Panics
    /// If `range` is not within it.
    #[must_use]
    pub fn slice(&self, range: Range<usize>) -> Self {
        Self(self.0.slice(range))
    }

    /// The bytes, if this is the only handle to its allocation. Then no device or peer can reach them.
    pub fn get_mut(&mut self) -> Option<&mut [u8]> {
        if self.0.is_unique() { Some(self.0.bytes_mut()) } else { None }
    }

    /// Copies `bytes` in at `offset`, whatever other handles there are. They may overlap the place that they go to.
    /// See [above](#bytes-that-can-change) on other slices of that place.
    ///
    /// # Panics
    /// If they do not fit.
    pub fn write_at(&self, offset: usize, bytes: &[u8]) {
        self.0.write_at(offset, bytes);
    }

    /// Fills `bytes` from `offset` on. It borrows none of the buffer's memory, so it suits bytes that a read or a peer
    /// may be changing. Each byte then has its old value or its new one.
    ///
    /// # Panics
    /// If the buffer ends before that many.
    pub fn read_at(&self, offset: usize, bytes: &mut [u8]) {
        self.0.read_at(offset, bytes);
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.0.bytes()
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes)", self.len())
    }
}

impl Memory for Buffer {}
impl Registered for Buffer {}
impl sealed::Part for Buffer {}

impl sealed::Sealed for Buffer {
    fn into_local(self, _: &Disposer) -> LocalMemory {
        LocalMemory::Pooled(self.0)
    }

    fn from_local(local: LocalMemory) -> Option<Self> {
        match local {
            LocalMemory::Pooled(extent) if extent.is_mapped() => Some(Self(extent)),
            _ => None,
        }
    }

    fn share(&self) -> Option<Self> {
        Some(self.clone())
    }
}
