//! What the Python package needs beyond the public interface, because its objects are shared and collected.

use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::task::{Poll, Waker};
use std::time::Duration;

use laneway_protocol::memory::{HeapMemory, LocalMemory};

use crate::buffer::sealed::Sealed;
use crate::{DeviceBuffer, Error, Export, Member, Memory, Operation, Registered};

/// Cheaper than [`Member::closed`], and takes no lock that a fork may have left held.
pub fn is_forked(member: &Member) -> bool {
    member.shared().threads.is_forked()
}

/// Tells whether the operation succeeded, and leaves its result where it is.
pub fn poll_ended<T>(operation: &Operation<T>, waker: &Waker) -> Poll<bool> {
    operation.poll_ended(waker)
}

/// Lets an operation run to its end with nobody waiting for it.
pub fn detach<T>(operation: Operation<T>) {
    operation.detach();
}

/// Leaves an export in place until its `ttl` has passed.
pub fn leave_to_expire<M>(mut export: Export<M>) {
    export.guard.disarm();
}

/// Like [`Export::revoke`], with a timeout of its own.
pub fn revoke<M: Registered>(mut export: Export<M>, timeout: Option<Duration>) -> Operation<M> {
    export.timeout = timeout;
    export.revoke()
}

/// Like [`Member::register`]. `owner` is dropped, on any thread and under the member's lock, once nothing can touch
/// the range. The dma-buf is not kept beyond that.
pub fn register(
    member: &Member,
    dma_buf: BorrowedFd<'_>,
    range: Range<usize>,
    owner: Box<dyn Send + Sync>,
) -> Result<DeviceBuffer, Error> {
    member.adopt(dma_buf, range, Some(owner))
}

/// Ordinary memory that is not a `Vec`. It may be dropped on any thread, under the member's lock.
pub struct Foreign(pub Box<dyn HeapMemory>);

impl Memory for Foreign {}

impl Sealed for Foreign {
    fn into_local(self) -> LocalMemory {
        LocalMemory::Heap(self.0)
    }

    fn from_local(local: LocalMemory) -> Option<Self> {
        if let LocalMemory::Heap(heap) = local { Some(Self(heap)) } else { None }
    }
}
