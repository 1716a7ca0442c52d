//! What the Python package needs beyond the public interface, because its objects are shared and collected.

use std::task::{Poll, Waker};
use std::time::Duration;

use laneway_protocol::memory::{Disposer, LocalMemory};

use crate::memory::sealed::Sealed;
use crate::{Export, Member, Memory, Operation};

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
    export.memory = None;
}

/// Like [`Export::revoke`], with a timeout of its own.
pub fn revoke<M: Memory>(mut export: Export<M>, timeout: Option<Duration>) -> Operation<M> {
    export.timeout = timeout;
    export.revoke()
}

/// So that memory of several kinds can go in one list.
pub fn into_local(member: &Member, memory: impl Memory) -> LocalMemory {
    memory.into_local(&member.shared().disposer)
}

/// Memory of any kind. It may be dropped on any thread, under the member's lock.
pub struct Foreign(pub LocalMemory);

impl Memory for Foreign {}

impl Sealed for Foreign {
    fn into_local(self, _: &Disposer) -> LocalMemory {
        self.0
    }

    fn from_local(local: LocalMemory) -> Option<Self> {
        Some(Self(local))
    }
}
