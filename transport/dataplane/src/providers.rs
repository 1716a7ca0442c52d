//! The providers of one member, behind one [`Provider`].

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use laneway_engine::ConnectionId;
use laneway_engine::frame::{Frame, RemoteKey};
use laneway_engine::provider::{Chunk, Completion, FlowLimits, Provider, Registration, ResourceCounts, Write};
use laneway_ipc::bulk::RegistrationError;
use laneway_ipc::{Block, BlockId};
use rustix::event::epoll::EventFlags;

use crate::blocking::{BlockingTasks, SpawnFence};
use crate::poller::{Poller, Source};
use crate::route::Distances;
#[cfg(feature = "verbs")]
use crate::verbs;
use crate::{local, tcp};

/// An established connection, on its way from the control side to a worker.
pub enum Connection {
    Local(local::Connection),
    Tcp(Box<tcp::Connection>),
    #[cfg(feature = "verbs")]
    Verbs(Box<verbs::Connection>),
}

#[derive(Clone, Copy)]
enum Kind {
    Local,
    Tcp,
    #[cfg(feature = "verbs")]
    Verbs,
}

pub(crate) struct Providers {
    /// By [`ConnectionId::index`].
    kinds: Vec<Kind>,
    /// Set for good by the first connection of either of these two, which a pass can skip until then.
    copies: bool,
    local: local::LocalProvider,
    tcp: tcp::TcpProvider,
    #[cfg(feature = "verbs")]
    verbs: verbs::VerbsProvider,
}

/// Calls a method of the provider that has the connection.
macro_rules! forward {
    ($self:ident.$method:ident($id:ident $(, $argument:expr)*)) => {
        match $self.kinds[$id.index()] {
            Kind::Local => $self.local.$method($id $(, $argument)*),
            Kind::Tcp => $self.tcp.$method($id $(, $argument)*),
            #[cfg(feature = "verbs")]
            Kind::Verbs => $self.verbs.$method($id $(, $argument)*),
        }
    };
}

#[cfg_attr(not(feature = "verbs"), expect(unused_variables))]
impl Providers {
    /// `wake` must have the worker poll this member.
    pub fn new(
        poller: Poller,
        spawn_fence: SpawnFence,
        tasks: BlockingTasks,
        wake: Box<dyn Fn() + Send + Sync>,
    ) -> Self {
        Self {
            kinds: Vec::new(),
            copies: false,
            #[cfg(feature = "verbs")]
            verbs: verbs::VerbsProvider::new(poller.clone(), spawn_fence, tasks),
            local: local::LocalProvider::new(wake),
            tcp: tcp::TcpProvider::new(poller),
        }
    }

    pub fn has_sockets(&self) -> bool {
        self.tcp.has_sockets()
    }

    /// Whether the next poll has something to give that no file descriptor will announce.
    pub fn has_pending(&self) -> bool {
        self.copies && (self.tcp.has_pending() || self.local.has_pending())
    }

    pub fn ready(&mut self, source: Source, flags: EventFlags) {
        match source {
            Source::Doorbell => {}
            Source::Tcp(index) => self.tcp.ready(index as usize, flags),
            #[cfg(feature = "verbs")]
            Source::Verbs(channel) => self.verbs.readable(channel),
        }
    }

    /// Asks for the next completion to wake the worker.
    pub fn arm(&mut self) {
        self.local.arm();
        #[cfg(feature = "verbs")]
        self.verbs.arm();
    }

    #[cfg(feature = "verbs")]
    pub fn register_ahead(&mut self, plan: verbs::RegistrationPlan) {
        self.verbs.register_ahead(plan);
    }

    pub fn set_distances(&mut self, block: BlockId, distances: Distances) {
        #[cfg(feature = "verbs")]
        self.verbs.set_distances(block, distances);
    }

    /// The fence thread has cut the connection off.
    pub fn on_fenced(&mut self, id: ConnectionId) {
        #[cfg(feature = "verbs")]
        self.verbs.on_fenced(id);
    }
}

impl Provider for Providers {
    type Connection = Connection;

    fn add(&mut self, id: ConnectionId, connection: Connection) -> RemoteKey {
        let (kind, key) = match connection {
            Connection::Local(connection) => (Kind::Local, self.local.add(id, connection)),
            Connection::Tcp(connection) => (Kind::Tcp, self.tcp.add(id, *connection)),
            #[cfg(feature = "verbs")]
            Connection::Verbs(connection) => (Kind::Verbs, self.verbs.add(id, *connection)),
        };
        self.copies |= matches!(kind, Kind::Local | Kind::Tcp);
        self.kinds.resize(self.kinds.len().max(id.index() + 1), kind);
        self.kinds[id.index()] = kind;
        key
    }

    fn set_remote_inbox(&mut self, id: ConnectionId, key: RemoteKey) {
        forward!(self.set_remote_inbox(id, key));
    }

    fn set_protocol_version(&mut self, id: ConnectionId, version: u16) {
        forward!(self.set_protocol_version(id, version));
    }

    #[inline(always)]
    fn write(&mut self, id: ConnectionId, write: Write) {
        forward!(self.write(id, write));
    }

    fn send(&mut self, id: ConnectionId, frame: &Frame) {
        forward!(self.send(id, frame));
    }

    fn flow_limits(&self, id: ConnectionId) -> FlowLimits {
        forward!(self.flow_limits(id))
    }

    fn retransmission_time(&self, id: ConnectionId) -> Duration {
        forward!(self.retransmission_time(id))
    }

    fn request_acknowledgement(&mut self, id: ConnectionId) -> bool {
        forward!(self.request_acknowledgement(id))
    }

    #[cfg(feature = "verbs")]
    fn add_block(&mut self, block: &Arc<Block>) {
        self.verbs.add_block(block);
    }

    #[inline]
    fn distance(&self, id: ConnectionId, block: &Block) -> u8 {
        if block.shared().is_some() { 0 } else { forward!(self.distance(id, block)) }
    }

    fn flush_writes(&mut self, id: ConnectionId, last_byte: RemoteKey) {
        forward!(self.flush_writes(id, last_byte));
    }

    fn register(&mut self, id: ConnectionId, block: &Arc<Block>, offset: u64) -> Registration {
        forward!(self.register(id, block, offset))
    }

    fn deregister(&mut self, block: BlockId) {
        self.tcp.deregister(block);
        #[cfg(feature = "verbs")]
        self.verbs.deregister(block);
    }

    fn transfer(&mut self, id: ConnectionId, block: &Arc<Block>, chunks: &[Chunk]) {
        forward!(self.transfer(id, block, chunks));
    }

    fn grant_key(
        &mut self,
        id: ConnectionId,
        block: &Arc<Block>,
        range: Range<u64>,
        writable: bool,
    ) -> Result<Option<RemoteKey>, RegistrationError> {
        forward!(self.grant_key(id, block, range, writable))
    }

    fn invalidate_key(&mut self, id: ConnectionId, rkey: u32) -> bool {
        forward!(self.invalidate_key(id, rkey))
    }

    fn release_key(&mut self, id: ConnectionId, rkey: u32) {
        forward!(self.release_key(id, rkey));
    }

    fn resource_counts(&self) -> ResourceCounts {
        let counts = self.tcp.resource_counts();
        #[cfg(feature = "verbs")]
        let counts = {
            let verbs = self.verbs.resource_counts();
            ResourceCounts { send_entries: verbs.send_entries + counts.send_entries, ..verbs }
        };
        counts
    }

    fn fence(&mut self, id: ConnectionId) {
        forward!(self.fence(id));
    }

    #[inline(always)]
    fn flush(&mut self) {
        if self.copies && self.local.has_unflushed() {
            self.local.flush();
        }
        if self.copies && self.tcp.has_unflushed() {
            self.tcp.flush();
        }
        #[cfg(feature = "verbs")]
        if self.verbs.has_unflushed() {
            self.verbs.flush();
        }
    }

    #[inline(always)]
    fn poll(&mut self, completions: &mut Vec<Completion>) {
        if self.copies && self.local.has_news() {
            self.local.poll(completions);
        }
        if self.copies && self.tcp.has_news() {
            self.tcp.poll(completions);
        }
        #[cfg(feature = "verbs")]
        self.verbs.poll(completions);
    }
}
