//! The providers of one member, behind one [`Wires`](provider::Wires).

use std::ops::Range;
use std::sync::Arc;

use laneway_ipc::bulk::RegistrationError;
use laneway_ipc::{Block, BlockId};
use rustix::event::epoll::EventFlags;

use crate::frame::Frame;
use crate::poller::{Poller, Source};
use crate::provider::{self, Chunk, Completion, Holdings, InboxKey, Key, Pace, Pin, WireId, Write};
#[cfg(feature = "verbs")]
use crate::verbs;
use crate::{local, tcp};

/// A connected wire, on its way from the control side to a worker.
pub enum Wire {
    Local(local::Wire),
    Tcp(Box<tcp::Wire>),
    #[cfg(feature = "verbs")]
    Verbs(Box<verbs::Wire>),
}

pub(crate) type Job = Box<dyn FnOnce() + Send>;
pub(crate) type Sever = Box<dyn FnOnce() -> Box<dyn Send> + Send>;

/// Threads that may block, for what a worker must not do itself.
#[cfg_attr(not(feature = "verbs"), expect(dead_code))]
pub(crate) struct Helpers {
    /// Runs a job that cuts a wire off, confirms the fence, and drops what the job gave. A failover waits for it.
    pub fence: Box<dyn Fn(WireId, Sever) + Send>,
    /// Runs a job, then wakes the worker.
    pub errand: Box<dyn Fn(Job) + Send>,
    /// Has the worker poll this member.
    pub wake: Box<dyn Fn() + Send + Sync>,
}

#[derive(Clone, Copy)]
enum Kind {
    Local,
    Tcp,
    #[cfg(feature = "verbs")]
    Verbs,
}

pub(crate) struct Providers {
    /// By [`WireId::index`].
    kinds: Vec<Kind>,
    local: local::Wires,
    tcp: tcp::Wires,
    #[cfg(feature = "verbs")]
    verbs: verbs::Wires,
}

/// Calls a method of the provider that has the wire.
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
    pub fn new(poller: Poller, helpers: Helpers) -> Self {
        Self {
            kinds: Vec::new(),
            #[cfg(feature = "verbs")]
            verbs: {
                let (fence, errand) = (helpers.fence, helpers.errand);
                let fence = move |id, wire: verbs::Wire| fence(id, Box::new(move || Box::new(wire.sever())));
                verbs::Wires::new(poller.clone(), Box::new(fence), errand)
            },
            local: local::Wires::new(helpers.wake),
            tcp: tcp::Wires::new(poller),
        }
    }

    pub fn has_sockets(&self) -> bool {
        self.tcp.has_sockets()
    }

    /// Whether the next poll has something to give that no file descriptor will announce.
    pub fn has_pending(&self) -> bool {
        self.tcp.has_pending() || self.local.has_pending()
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

    pub fn reaped(&mut self, id: WireId) {
        #[cfg(feature = "verbs")]
        self.verbs.fenced(id);
    }
}

impl provider::Wires for Providers {
    type Wire = Wire;

    fn add(&mut self, id: WireId, wire: Wire) -> InboxKey {
        let (kind, key) = match wire {
            Wire::Local(wire) => (Kind::Local, self.local.add(id, wire)),
            Wire::Tcp(wire) => (Kind::Tcp, self.tcp.add(id, *wire)),
            #[cfg(feature = "verbs")]
            Wire::Verbs(wire) => (Kind::Verbs, self.verbs.add(id, *wire)),
        };
        self.kinds.resize(self.kinds.len().max(id.index() + 1), kind);
        self.kinds[id.index()] = kind;
        key
    }

    fn aim(&mut self, id: WireId, key: InboxKey) {
        forward!(self.aim(id, key));
    }

    fn write(&mut self, id: WireId, write: Write) {
        forward!(self.write(id, write));
    }

    fn send(&mut self, id: WireId, frame: &Frame) {
        forward!(self.send(id, frame));
    }

    fn pace(&self, id: WireId) -> Pace {
        forward!(self.pace(id))
    }

    fn pin(&mut self, id: WireId, block: &Arc<Block>, offset: u64) -> Pin {
        forward!(self.pin(id, block, offset))
    }

    fn unpin(&mut self, block: BlockId) {
        self.tcp.unpin(block);
        #[cfg(feature = "verbs")]
        self.verbs.unpin(block);
    }

    fn transfer(&mut self, id: WireId, block: &Arc<Block>, chunk: Chunk) {
        forward!(self.transfer(id, block, chunk));
    }

    fn expose(
        &mut self,
        id: WireId,
        block: &Arc<Block>,
        range: Range<u64>,
        writable: bool,
    ) -> Result<Option<Key>, RegistrationError> {
        forward!(self.expose(id, block, range, writable))
    }

    fn invalidate(&mut self, id: WireId, key: u32) -> bool {
        forward!(self.invalidate(id, key))
    }

    fn close(&mut self, id: WireId, key: u32) {
        forward!(self.close(id, key));
    }

    fn holdings(&self) -> Holdings {
        let holdings = self.tcp.holdings();
        #[cfg(feature = "verbs")]
        let holdings = {
            let verbs = self.verbs.holdings();
            Holdings { send_entries: verbs.send_entries + holdings.send_entries, ..verbs }
        };
        holdings
    }

    fn fence(&mut self, id: WireId) {
        forward!(self.fence(id));
    }

    fn flush(&mut self) {
        self.local.flush();
        self.tcp.flush();
        #[cfg(feature = "verbs")]
        self.verbs.flush();
    }

    fn poll(&mut self, completions: &mut Vec<Completion>) {
        self.local.poll(completions);
        self.tcp.poll(completions);
        #[cfg(feature = "verbs")]
        self.verbs.poll(completions);
    }
}
