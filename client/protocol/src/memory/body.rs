//! The bytes of a request, a reply or a message, wherever they lie.

use std::ops::{Deref, Range};
use std::sync::Arc;

use laneway_ipc::Region;

use super::deferred::Deferred;
use super::pool::{Extent, Pool};
use crate::{Error, ErrorKind};

/// The largest body of a request, a reply or a message: 1 GiB.
pub const MAX_BODY: usize = 1 << 30;

/// A body of up to this size needs no allocation.
const SHORT: usize = 64;

/// Holding a body keeps its memory mapped.
#[derive(Debug)]
pub enum Body {
    /// So many of these bytes.
    Short(usize, [u8; SHORT]),
    Owned(Vec<u8>),
    InCell(Arc<Deferred<Region>>, Range<usize>),
    /// Where one that is too large for its slot is sent from, and fetched to.
    Pooled(Extent),
}

impl Default for Body {
    fn default() -> Self {
        Self::Owned(Vec::new())
    }
}

impl Deref for Body {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Short(len, bytes) => &bytes[..*len],
            Self::Owned(bytes) => bytes,
            Self::InCell(region, range) => region.memory.view(range.clone()),
            Self::Pooled(extent) => extent.bytes(),
        }
    }
}

#[inline]
pub fn total_len(parts: &[&[u8]]) -> usize {
    match parts {
        [only] => only.len(),
        _ => parts.iter().fold(0, |sum, part| part.len().saturating_add(sum)),
    }
}

/// Copies the parts end to end.
#[inline]
pub fn gather(parts: &[&[u8]], mut into: &mut [u8]) {
    for part in parts {
        into.split_off_mut(..part.len()).unwrap_or_default().copy_from_slice(part);
    }
}

/// Room in the pool for a body.
pub fn alloc_body(pool: &Pool, len: usize) -> Result<Extent, Error> {
    if len > MAX_BODY {
        let message =
            format!("a body of {len} bytes is over the limit of 1 GiB: export the memory, and send its handle");
        return Err(Error::new(ErrorKind::LimitExceeded, message));
    }
    pool.alloc(len)
}

impl Body {
    /// Room to fill. A long body is in the pool, from where a peer can fetch it.
    pub fn with_len(pool: &Pool, len: usize) -> Result<Self, Error> {
        if len <= 4096 { Ok(Self::Owned(vec![0; len])) } else { alloc_body(pool, len).map(Self::Pooled) }
    }

    /// Room to fill, if `len` is short enough.
    #[inline]
    pub fn short(len: usize) -> Option<Self> {
        (len <= SHORT).then_some(Self::Short(len, [0; SHORT]))
    }

    #[inline]
    pub fn copied(parts: &[&[u8]]) -> Self {
        let Some(mut body) = Self::short(total_len(parts)) else { return Self::Owned(parts.concat()) };
        body.fill(|bytes| gather(parts, bytes));
        body
    }

    pub fn pooled(pool: &Pool, parts: &[&[u8]]) -> Result<Self, Error> {
        let mut extent = alloc_body(pool, total_len(parts))?;
        gather(parts, extent.bytes_mut());
        Ok(Self::Pooled(extent))
    }

    /// Copies the bytes out, if they lie in a slot.
    #[inline]
    pub(crate) fn leave_cell(&mut self) {
        if let Self::InCell(..) = self {
            *self = Self::copied(&[self]);
        }
    }

    /// Writes the bytes, in place.
    #[inline]
    pub fn fill<T>(&mut self, write: impl FnOnce(&mut [u8]) -> T) -> T {
        match self {
            Self::Short(len, bytes) => write(&mut bytes[..*len]),
            Self::Owned(bytes) => write(bytes),
            Self::InCell(region, range) => region.memory.fill(range.clone(), write),
            Self::Pooled(extent) => write(extent.bytes_mut()),
        }
    }
}
