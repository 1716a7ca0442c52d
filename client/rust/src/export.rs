//! Letting peers reach this member's memory, and taking that back.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use laneway_protocol::memory::LocalMemory;
use laneway_protocol::rma::{ExportGuard, Handle, Rights};
use laneway_protocol::{ErrorKind, NEVER, micros};
use zerocopy::IntoBytes;

use crate::shared::Shared;
use crate::{Buffer, Error, MemberId, Operation, Peer, Registered, operation};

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
    pub(crate) guard: ExportGuard,
    shared: Arc<Shared>,
    pub(crate) timeout: Option<Duration>,
}

impl<M: Registered> Export<M> {
    /// `timeout` is that of its revoke.
    pub(crate) fn new(
        shared: &Arc<Shared>,
        owner: MemberId,
        transport_uid: &str,
        memory: M,
        access: Access,
        timeout: Option<Duration>,
    ) -> Result<Self, Error> {
        let extent = match memory.clone().into_local() {
            LocalMemory::Pooled(extent) if extent.size() > 0 => extent,
            _ => return Err(Error::new(ErrorKind::OutOfRange, "cannot export an empty buffer")),
        };
        shared.check_owner(&extent).map_err(Error::of)?;
        let guard = shared.with(|endpoint, now| {
            let expires = access.ttl.map_or(NEVER, |ttl| now.saturating_add(micros(ttl)));
            endpoint.export(extent, Rights { writable: access.writable, to: access.to.map(|id| id.0), expires })
        });
        let guard = guard.map_err(Error::of)?;
        let handle = Handle::new(transport_uid, owner.0, guard.token);
        Ok(Self { memory, handle, guard, shared: shared.clone(), timeout })
    }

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
        let memory = self.memory.clone().into_local();
        Operation::start(&self.shared, self.timeout, operation::memory, |endpoint, params, now| {
            endpoint.revoke(params, self.guard.token, memory, now)
        })
    }
}

impl<M> Drop for Export<M> {
    fn drop(&mut self) {
        if self.guard.disarm() {
            self.shared.with(|endpoint, _| endpoint.unexport(self.guard.token));
        }
    }
}

impl<M: fmt::Debug> fmt::Debug for Export<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Export").field(&self.memory).finish()
    }
}
