//! A GPU's memory: as a dma-buf, as copies through pinned host memory, or as whichever the lanes allow.

use std::any::Any;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use laneway_cuda::CudaMemory;
use laneway_protocol::memory::{CopiedMemory, Deferred, Disposer, Extent, LocalMemory, PoolBlock};
use laneway_protocol::{Error, ErrorKind};

use crate::memory::{Memory, Registered, sealed};

/// A handle to a GPU's memory, from [`Member::register`](crate::Member::register) or
/// [`Member::register_cuda`](crate::Member::register_cuda). It is copied through the host only if staging was asked for.
#[derive(Clone)]
pub struct DeviceBuffer(LocalMemory);

impl DeviceBuffer {
    pub(crate) fn dma_buf(extent: Extent) -> Self {
        Self(LocalMemory::Pooled(extent))
    }

    pub(crate) fn staged(memory: Arc<Deferred<CudaMemory>>, dma_buf: Option<Extent>) -> Self {
        let copied = Arc::new(Staged { range: 0..memory.size(), memory });
        Self(match dma_buf {
            Some(extent) => LocalMemory::Either(extent, copied),
            None => LocalMemory::Copied(copied),
        })
    }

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
        let len = self.len();
        assert!(range.start <= range.end && range.end <= len, "{range:?} is outside a buffer of {len} bytes");
        let staged =
            Staged::of(&self.0).map(|whole| Staged { memory: whole.memory.clone(), range: whole.shift(&range) });
        Self(match (self.0.extent().map(|extent| extent.slice(range)), staged) {
            (Some(extent), Some(staged)) => LocalMemory::Either(extent, Arc::new(staged)),
            (Some(extent), None) => LocalMemory::Pooled(extent),
            (None, staged) => LocalMemory::Copied(Arc::new(staged.expect("it is reached in one way or the other"))),
        })
    }
}

impl fmt::Debug for DeviceBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DeviceBuffer({} bytes)", self.len())
    }
}

impl Memory for DeviceBuffer {}
impl Registered for DeviceBuffer {}
impl sealed::Part for DeviceBuffer {}

impl sealed::Sealed for DeviceBuffer {
    fn into_local(self, _: &Disposer) -> LocalMemory {
        self.0
    }

    fn from_local(local: LocalMemory) -> Option<Self> {
        let is_dma_buf = local.extent().is_some_and(|extent| !extent.is_mapped());
        (is_dma_buf || Staged::of(&local).is_some()).then_some(Self(local))
    }

    fn share(&self) -> Option<Self> {
        Some(self.clone())
    }
}

pub(crate) fn unsupported(error: laneway_cuda::Error) -> Error {
    Error::new(ErrorKind::Unsupported, error.to_string())
}

struct Staged {
    memory: Arc<Deferred<CudaMemory>>,
    range: Range<usize>,
}

impl Staged {
    fn of(local: &LocalMemory) -> Option<&Self> {
        let (LocalMemory::Copied(memory) | LocalMemory::Either(_, memory)) = local else { return None };
        (&**memory as &dyn Any).downcast_ref()
    }

    fn shift(&self, range: &Range<usize>) -> Range<usize> {
        self.range.start + range.start..self.range.start + range.end
    }
}

impl CopiedMemory for Staged {
    fn size(&self) -> usize {
        self.range.len()
    }

    fn gather(&self, ranges: &[Range<usize>], into: &mut [u8]) -> Result<(), Error> {
        self.memory.gather(ranges.iter().map(|range| self.shift(range)), into).map_err(unsupported)
    }

    fn scatter(&self, ranges: &[Range<usize>], from: &[u8]) -> Result<(), Error> {
        self.memory.scatter(ranges.iter().map(|range| self.shift(range)), from).map_err(unsupported)
    }

    fn address(&self) -> Option<usize> {
        Some(usize::try_from(self.memory.address()).ok()? + self.range.start)
    }

    fn pin(&self, block: &PoolBlock) {
        let (Some(pages), Ok(len)) = (&block.memory, usize::try_from(block.len)) else { return };
        let pages = std::ptr::slice_from_raw_parts_mut(pages.address(&(0..len)), len);
        // Pages that cannot be pinned are still copied, by way of the driver's own buffers.
        block.pinned.get_or_init(|| Box::new(self.memory.pin(pages).ok()));
    }
}
