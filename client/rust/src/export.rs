//! Letting peers reach this member's memory, and taking that back.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use laneway_ipc::bulk::Token;
use laneway_protocol::memory::LocalMemory;
use laneway_protocol::rma::Rights;
use laneway_protocol::{NEVER, micros};

use crate::memory::sealed::Ordinary;
use crate::shared::Shared;
use crate::{Buffer, Error, List, MemberId, Memory, Operation, Peer, Registered, host, operation};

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
    /// The program's own handle to the memory, if it is [`Registered`].
    registered: Option<M>,
    /// Set for as long as dropping this revokes it.
    pub(crate) memory: Option<LocalMemory>,
    token: Token,
    handle: Vec<u8>,
    zero_copy: bool,
    shared: Arc<Shared>,
    pub(crate) timeout: Option<Duration>,
}

impl<M: Memory> Export<M> {
    /// `timeout` is that of its revoke.
    pub(crate) fn new(
        shared: &Arc<Shared>,
        transport_uid: &str,
        memory: M,
        access: Access,
        timeout: Option<Duration>,
    ) -> Result<Self, Error> {
        let registered = memory.share();
        let memory = memory.into_local(&shared.disposer);
        let export = || {
            shared.check_owner_of_all(&memory)?;
            if access.writable {
                memory.check_destination()?;
            }
            let rights = Rights { writable: access.writable, to: access.to.map(|id| id.0) };
            shared.with(|endpoint, now| {
                endpoint.export(memory.clone(), rights, access.ttl.map_or(NEVER, |ttl| now.saturating_add(micros(ttl))))
            })
        };
        match export() {
            Ok(handle) => Ok(Self {
                registered,
                memory: Some(memory),
                token: handle.token,
                handle: handle.to_bytes(transport_uid),
                zero_copy: handle.is_zero_copy(),
                shared: shared.clone(),
                timeout,
            }),
            // An error that kept a handle would keep the program's from being the only one.
            Err(error) => Err(Error::with_memory(error, registered.is_none().then_some(memory))),
        }
    }

    /// Bytes to send to peers. They hold no key or address, and stay good through rebuilds and agent restarts.
    pub fn handle(&self) -> &[u8] {
        &self.handle
    }

    /// Whether lanes reach all of it with no copy. If not, it is *staged*: this process copies it a piece at a time.
    pub fn zero_copy(&self) -> bool {
        self.zero_copy
    }

    /// Gives the memory back, once no peer can touch it. Transfers that have not finished fail with
    /// [`Revoked`](crate::ErrorKind::Revoked). A peer that does not answer is cut off within a second.
    pub fn revoke(mut self) -> Operation<M> {
        let memory = self.memory.take().expect("only a revoke takes it");
        Operation::start(&self.shared, self.timeout, operation::memory, |endpoint, params, now| {
            endpoint.revoke(params, self.token, memory, now)
        })
    }

    fn parts(&self) -> &[LocalMemory] {
        self.memory.as_ref().map_or(&[], LocalMemory::parts)
    }
}

impl<M: Registered> Export<M> {
    /// The memory.
    pub fn memory(&self) -> &M {
        self.registered.as_ref().expect("registered memory can be shared")
    }
}

impl<M: Memory + Ordinary> Export<M> {
    /// Runs `access` on the bytes of a `Vec<u8>` or a [`Host`](crate::Host), between two pieces of any transfer.
    ///
    /// All of this member's copies may wait meanwhile, so `access` should be short, and must not wait for a transfer.
    pub fn with<R>(&self, access: impl FnOnce(&mut [u8]) -> R) -> R {
        host::with(&self.parts()[0], access)
    }
}

impl<M: Memory + Ordinary> Export<List<M>> {
    /// Like [`with`](Export::with), for one part of a list.
    ///
    /// # Panics
    /// If there is no such part.
    pub fn with_part<R>(&self, index: usize, access: impl FnOnce(&mut [u8]) -> R) -> R {
        host::with(&self.parts()[index], access)
    }
}

impl<M> Drop for Export<M> {
    fn drop(&mut self) {
        if self.memory.is_some() {
            self.shared.with(|endpoint, _| endpoint.unexport(self.token));
        }
    }
}

impl<M> fmt::Debug for Export<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Export({} bytes)", self.memory.as_ref().map_or(0, LocalMemory::size))
    }
}
