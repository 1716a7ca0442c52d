//! Memory for reads, writes and exports.

use std::any::Any;
use std::fmt;
use std::ops::{Deref, Range};
use std::sync::Arc;

use crate::bulk::pool::Extent;
use crate::state::Local;

/// What a read or write can use: a [`Buffer`] or a [`DeviceBuffer`] with no copy,
/// or a `Vec<u8>` with one, which overlaps with the transfer.
pub trait Memory: sealed::Sealed + Send + 'static {}

/// Memory that can be exported: a [`Buffer`] or a [`DeviceBuffer`].
pub trait Registered: Memory + Clone {}

pub(crate) mod sealed {
    use crate::state::Local;

    pub trait Sealed: Sized {
        fn into_local(self) -> Local;
        fn from_local(local: Local) -> Option<Self>;
    }
}

/// A handle to memory that lanes reach with no copy, from [`Member::alloc`](crate::Member::alloc).
///
/// Clones and slices are handles to the same bytes, and so is every operation or export
/// that has one. The memory goes back to the pool when the last is dropped. Bytes that
/// a read is filling, or that a peer may write, can change while you look at them.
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
        Arc::get_mut(&mut self.0.lease)?;
        Some(self.0.bytes_mut())
    }

    /// Copies `bytes` in at `offset`, whatever other handles there are. Nothing else may be using that range.
    ///
    /// # Panics
    /// If they do not fit.
    pub fn write_at(&self, offset: usize, bytes: &[u8]) {
        self.0.slice(offset..offset.saturating_add(bytes.len())).bytes_mut().copy_from_slice(bytes);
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

/// A handle to a GPU's memory, from [`Member::register`](crate::Member::register). It is never copied through the host.
#[derive(Clone)]
pub struct DeviceBuffer(pub(crate) Extent);

impl DeviceBuffer {
    /// Its length in bytes.
    pub fn len(&self) -> usize {
        self.0.size()
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// A handle to part of this one.
    ///
    /// # Panics
    /// If `range` is not within it.
    #[must_use]
    pub fn slice(&self, range: Range<usize>) -> Self {
        Self(self.0.slice(range))
    }
}

impl fmt::Debug for DeviceBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DeviceBuffer({} bytes)", self.len())
    }
}

macro_rules! registered {
    ($name:ident, mapped: $mapped:literal) => {
        impl Memory for $name {}
        impl Registered for $name {}

        impl sealed::Sealed for $name {
            fn into_local(self) -> Local {
                Local::Pooled(self.0)
            }

            fn from_local(local: Local) -> Option<Self> {
                match local {
                    Local::Pooled(extent) if extent.lease.owned.block.shared().is_some() == $mapped => {
                        Some(Self(extent))
                    }
                    _ => None,
                }
            }
        }
    };
}

registered!(Buffer, mapped: true);
registered!(DeviceBuffer, mapped: false);

impl Memory for Vec<u8> {}

impl sealed::Sealed for Vec<u8> {
    fn into_local(self) -> Local {
        Local::Heap(Box::new(self))
    }

    fn from_local(local: Local) -> Option<Self> {
        let Local::Heap(heap) = local else { return None };
        (heap as Box<dyn Any>).downcast().ok().map(|bytes| *bytes)
    }
}
