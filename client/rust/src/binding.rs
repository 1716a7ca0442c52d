//! What the bindings need beyond the public interface: the Python package, the C API and the NIXL backend.

use std::task::{Poll, Waker};
use std::time::Duration;

use laneway_ipc::bulk::Direction;
use laneway_protocol::Limits;
use laneway_protocol::exports::Handle;
use laneway_protocol::memory::{Disposer, LocalMemory};
use laneway_protocol::transfers::{RangeSpec, TransferSpec};

use crate::memory::sealed::Sealed;
use crate::{Error, Export, Member, Memory, Operation};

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

/// From now on, a transfer that is given up waits for its memory however long that takes. It is `Unfenced` only if the
/// member is closed meanwhile.
pub fn wait_for_fences(member: &Member) {
    member.shared().with(|endpoint, _| endpoint.wait_for_fences());
}

/// For a member that has been closed, which starts no further copy. Once this returns, nothing touches its ordinary
/// memory, even that of an operation that was `Unfenced`.
pub fn wait_for_last_copy(member: &Member) {
    while member.shared().with(|endpoint, _| endpoint.is_copying()) {
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// Refuses a handle that is damaged, or is of another transport.
pub fn parse_handle(member: &Member, handle: &[u8]) -> Result<Handle, Error> {
    member.parse_handle(handle).map_err(Error::of)
}

/// A read or a write of memory of this member's, whose ranges may overlap in the destination.
pub fn transfer(
    member: &Member,
    direction: Direction,
    handle: &Handle,
    memory: LocalMemory,
    ranges: &[RangeSpec],
) -> Operation<Foreign> {
    let spec = TransferSpec::allowing_overlaps(member.id().0, handle, direction, ranges, &memory, Limits::default());
    member.start_transfer(direction, spec, memory)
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
