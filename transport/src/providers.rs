//! The providers of one member, behind one [`Wires`](provider::Wires).

use rustix::event::epoll::EventFlags;

use crate::frame::Frame;
use crate::poller::{Poller, Source};
use crate::provider::{self, Completion, InboxKey, WireId, Write};
use crate::tcp;
#[cfg(feature = "verbs")]
use crate::verbs;

/// A connected wire, on its way from the control side to a worker.
pub enum Wire {
    Tcp(Box<tcp::Wire>),
    #[cfg(feature = "verbs")]
    Verbs(Box<verbs::Wire>),
}

/// Drops something on a thread that may block, then confirms the wire's fence.
pub(crate) type Reap = Box<dyn Fn(WireId, Box<dyn Send>) + Send>;

#[derive(Clone, Copy)]
enum Kind {
    Tcp,
    #[cfg(feature = "verbs")]
    Verbs,
}

pub(crate) struct Providers {
    /// By [`WireId::index`].
    kinds: Vec<Kind>,
    tcp: tcp::Wires,
    #[cfg(feature = "verbs")]
    verbs: verbs::Wires,
}

/// Calls a method of the provider that has the wire.
macro_rules! forward {
    ($self:ident.$method:ident($id:ident $(, $argument:expr)?)) => {
        match $self.kinds[$id.index()] {
            Kind::Tcp => $self.tcp.$method($id $(, $argument)?),
            #[cfg(feature = "verbs")]
            Kind::Verbs => $self.verbs.$method($id $(, $argument)?),
        }
    };
}

#[cfg_attr(not(feature = "verbs"), expect(unused_variables))]
impl Providers {
    pub fn new(poller: Poller, reap: Reap) -> Self {
        Self {
            kinds: Vec::new(),
            #[cfg(feature = "verbs")]
            verbs: verbs::Wires::new(poller.clone(), Box::new(move |id, wire| reap(id, Box::new(wire)))),
            tcp: tcp::Wires::new(poller),
        }
    }

    pub fn has_sockets(&self) -> bool {
        self.tcp.has_sockets()
    }

    /// Whether the next poll has something to give that no file descriptor will announce.
    pub fn has_pending(&self) -> bool {
        self.tcp.has_pending()
    }

    pub fn ready(&mut self, source: Source, flags: EventFlags) {
        match source {
            Source::Bell => {}
            Source::Tcp(index) => self.tcp.ready(index as usize, flags),
            #[cfg(feature = "verbs")]
            Source::Verbs(channel) => self.verbs.readable(channel),
        }
    }

    /// Asks for the next completion to wake the worker.
    pub fn arm(&mut self) {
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

    fn fence(&mut self, id: WireId) {
        forward!(self.fence(id));
    }

    fn flush(&mut self) {
        self.tcp.flush();
        #[cfg(feature = "verbs")]
        self.verbs.flush();
    }

    fn poll(&mut self, completions: &mut Vec<Completion>) {
        self.tcp.poll(completions);
        #[cfg(feature = "verbs")]
        self.verbs.poll(completions);
    }
}
