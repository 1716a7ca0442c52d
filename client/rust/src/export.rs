//! Letting peers reach this member's memory, and taking that back.

use std::fmt;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use zerocopy::IntoBytes;

use crate::bulk::exports::{Guard, Rights};
use crate::bulk::handle::Handle;
use crate::calls::NEVER;
use crate::shared::Shared;
use crate::state::{Local, micros};
use crate::{Buffer, DeviceBuffer, Error, ErrorKind, Member, MemberId, Operation, Peer, Registered};

/// What an export allows, to whom, and for how long.
#[derive(Clone, Copy, Debug)]
pub struct Access {
    writable: bool,
    to: Option<MemberId>,
    ttl: Option<Duration>,
}

impl Access {
    /// Any peer that has the handle may read.
    pub const READ: Self = Self { writable: false, to: None, ttl: None };
    /// Any peer that has the handle may read and write.
    pub const READ_WRITE: Self = Self { writable: true, ..Self::READ };

    /// Only this incarnation may.
    #[must_use]
    pub fn to(self, peer: &Peer) -> Self {
        Self { to: Some(peer.id()), ..self }
    }

    /// It is revoked after this long.
    #[must_use]
    pub fn ttl(self, ttl: Duration) -> Self {
        Self { ttl: Some(ttl), ..self }
    }
}

/// Memory that peers can reach by its [`handle`](Self::handle). Dropping it revokes it without waiting.
pub struct Export<M = Buffer> {
    memory: M,
    handle: Handle,
    pub(crate) guard: Guard,
    shared: Arc<Shared>,
    pub(crate) timeout: Option<Duration>,
}

impl<M: Registered> Export<M> {
    /// Bytes to send to peers. They hold no key or address, and stay good through rebuilds and agent restarts.
    pub fn handle(&self) -> &[u8] {
        self.handle.as_bytes()
    }

    /// The memory.
    pub fn memory(&self) -> &M {
        &self.memory
    }

    /// Gives the memory back, once no peer can touch it. Transfers that have not finished fail with
    /// [`Revoked`](ErrorKind::Revoked). A peer that does not answer is cut off within a second.
    pub fn revoke(self) -> Operation<M> {
        let (token, memory) = (self.guard.token, self.memory.clone().into_local());
        let (shared, timeout) = (self.shared.clone(), self.timeout);
        Operation::of_memory(&shared, shared.with(|state, now| state.revoke(token, memory, timeout, now)))
    }
}

impl<M> Drop for Export<M> {
    fn drop(&mut self) {
        if self.guard.disarm() {
            self.shared.with(|state, _| state.unexport(self.guard.token));
        }
    }
}

impl<M: fmt::Debug> fmt::Debug for Export<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Export").field(&self.memory).finish()
    }
}

impl Member {
    /// Takes `len` bytes from this member's pool. They hold whatever it last had there.
    pub fn alloc(&self, len: usize) -> Result<Buffer, Error> {
        self.shared().pool.alloc(len).map(Buffer)
    }

    /// Takes a range of GPU memory, given as a dma-buf. That needs the `Verbs` provider.
    /// The descriptor is duplicated, and the memory stays pinned for a while after its last use.
    ///
    /// This has not yet run on hardware.
    pub fn register(&self, dma_buf: impl AsFd, range: Range<usize>) -> Result<DeviceBuffer, Error> {
        self.adopt(dma_buf.as_fd(), range, None)
    }

    pub(crate) fn adopt(
        &self,
        dma_buf: BorrowedFd<'_>,
        range: Range<usize>,
        owner: Option<Box<dyn Send + Sync>>,
    ) -> Result<DeviceBuffer, Error> {
        if !self.shared().with(|state, _| state.closed.clone().map_or(Ok(state.config.dma_bufs), Err))? {
            let message = "cannot register a dma-buf: Tcp and Local cannot reach one, and the Transport does not list Verbs in \
                           fabric.providers. List it, or copy the data to memory from `alloc`";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        self.shared().pool.adopt(dma_buf, range, owner).map(DeviceBuffer)
    }

    /// Lets peers reach `memory`, until the export is revoked, expires, or this member leaves.
    pub fn export<M: Registered>(&self, memory: M, access: Access) -> Result<Export<M>, Error> {
        let local = memory.clone().into_local();
        self.shared().check_owner(&local)?;
        let extent = match local {
            Local::Pooled(extent) if extent.size() > 0 => extent,
            _ => return Err(Error::new(ErrorKind::OutOfRange, "cannot export an empty buffer")),
        };
        let guard = self.shared().with(|state, now| {
            let expires = access.ttl.map_or(NEVER, |ttl| now.saturating_add(micros(ttl)));
            state.export(extent, Rights { writable: access.writable, to: access.to.map(|id| id.0), expires })
        })?;
        let handle = Handle::new(&self.grant.transport_uid, self.id().0, guard.token);
        Ok(Export { memory, handle, guard, shared: self.shared().clone(), timeout: self.timeout })
    }
}
