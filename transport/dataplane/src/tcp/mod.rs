//! The `Tcp` provider: one connection for each lane, on which the receiving agent
//! does what a device would, and places each write in the inbox or an export.

mod door;
mod outgoing;
mod record;
mod stage;
mod wire;

use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::Arc;

use laneway_ipc::bulk::RegistrationError;
use laneway_ipc::{Block, BlockId};
use rustix::event::epoll::EventFlags;

pub use self::door::{Door, Secret, dial};
pub use self::wire::Wire;
use crate::frame::Frame;
use crate::poller::{Poller, Source};
use crate::provider::{self, Chunk, Completion, Fault, Holdings, InboxKey, Key, Outcome, Pace, Pin, WireId, Write};

/// A call can wait behind a whole window on each lane. With the smaller one, a sender waits for acknowledgements.
const PACE: Pace =
    Pace { chunk_bytes: 512 << 10, window_bytes: 2 << 20, window_beside_calls: 256 << 10, window_chunks: 256 };

struct Entry {
    id: WireId,
    wire: Wire,
    /// It is in [`Wires::unflushed`].
    unflushed: bool,
    /// The socket is full, and is watched for room.
    blocked: bool,
}

pub(crate) struct Wires {
    poller: Poller,
    /// By [`WireId::index`]. A wire that fails is dropped at once.
    entries: Vec<Option<Box<Entry>>>,
    count: usize,
    unflushed: Vec<usize>,
    readable: Vec<usize>,
    pending: Vec<Completion>,
    buffer: Vec<u8>,
}

#[expect(clippy::cast_possible_truncation, reason = "an index is a small link id times a small number")]
fn source(index: usize) -> Source {
    Source::Tcp(index as u32)
}

impl Wires {
    pub fn new(poller: Poller) -> Self {
        let (unflushed, readable, pending, buffer) = Default::default();
        Self { poller, entries: Vec::new(), count: 0, unflushed, readable, pending, buffer }
    }

    /// Sockets cannot be polled without asking the kernel.
    pub fn has_sockets(&self) -> bool {
        self.count > 0
    }

    pub fn has_pending(&self) -> bool {
        !self.pending.is_empty()
    }

    pub fn ready(&mut self, index: usize, flags: EventFlags) {
        if flags.contains(EventFlags::OUT) {
            self.post(index, |_| {});
        }
        if flags != EventFlags::OUT {
            self.readable.push(index);
        }
    }

    fn post(&mut self, index: usize, post: impl FnOnce(&mut Wire)) {
        if let Some(Some(entry)) = self.entries.get_mut(index) {
            post(&mut entry.wire);
            if !std::mem::replace(&mut entry.unflushed, true) {
                self.unflushed.push(index);
            }
        }
    }

    fn remove(&mut self, index: usize) -> Option<WireId> {
        let entry = self.entries.get_mut(index)?.take()?;
        self.poller.unwatch(entry.wire.as_fd());
        self.count -= 1;
        Some(entry.id)
    }

    fn fail(&mut self, index: usize, fault: Fault) {
        if let Some(wire) = self.remove(index) {
            self.pending.push(Completion { wire, outcome: Outcome::Failed(fault) });
        }
    }

    fn flush_one(&mut self, index: usize) -> Result<(), Fault> {
        let Some(Some(entry)) = self.entries.get_mut(index) else { return Ok(()) };
        entry.unflushed = false;
        let blocked = !entry.wire.flush();
        if std::mem::replace(&mut entry.blocked, blocked) != blocked {
            let flags = if blocked { EventFlags::IN | EventFlags::OUT } else { EventFlags::IN };
            self.poller.rewatch(entry.wire.as_fd(), source(index), flags).map_err(unwatchable)?;
        }
        Ok(())
    }
}

fn unwatchable(error: std::io::Error) -> Fault {
    Fault::passing(format!("cannot watch the connection: {error}"))
}

impl provider::Wires for Wires {
    type Wire = Wire;

    fn add(&mut self, id: WireId, wire: Wire) -> InboxKey {
        let index = id.index();
        if self.entries.len() <= index {
            self.entries.resize_with(index + 1, || None);
        }
        let watched = self.poller.watch(wire.as_fd(), source(index), EventFlags::IN);
        self.entries[index] = Some(Box::new(Entry { id, wire, unflushed: false, blocked: false }));
        self.count += 1;
        if let Err(error) = watched {
            self.fail(index, unwatchable(error));
        }
        InboxKey::default()
    }

    fn aim(&mut self, _: WireId, _: InboxKey) {}

    fn write(&mut self, id: WireId, write: Write) {
        self.post(id.index(), |wire| wire.write(write));
    }

    fn send(&mut self, id: WireId, frame: &Frame) {
        self.post(id.index(), |wire| wire.send(frame));
    }

    fn pace(&self, _: WireId) -> Pace {
        PACE
    }

    fn pin(&mut self, _: WireId, block: &Arc<Block>, _: u64) -> Pin {
        Pin::if_mapped(block)
    }

    fn unpin(&mut self, _: BlockId) {}

    fn transfer(&mut self, id: WireId, block: &Arc<Block>, chunk: Chunk) {
        self.post(id.index(), |wire| wire.transfer(block, chunk));
    }

    fn expose(
        &mut self,
        id: WireId,
        block: &Arc<Block>,
        range: Range<u64>,
        writable: bool,
    ) -> Result<Option<Key>, RegistrationError> {
        let entry = self.entries.get_mut(id.index()).and_then(Option::as_mut);
        Ok(entry.map(|entry| entry.wire.exposed.open(block, range, writable)))
    }

    /// A record that is half sent or half received cannot be left out of the stream.
    fn invalidate(&mut self, _: WireId, _: u32) -> bool {
        false
    }

    fn close(&mut self, id: WireId, key: u32) {
        if let Some(Some(entry)) = self.entries.get_mut(id.index()) {
            entry.wire.exposed.close(key);
        }
    }

    fn holdings(&self) -> Holdings {
        let send_entries = self.entries.iter().flatten().map(|entry| entry.wire.chunks() as u64).sum();
        Holdings { send_entries, ..Holdings::default() }
    }

    fn flush(&mut self) {
        while let Some(index) = self.unflushed.pop() {
            if let Err(fault) = self.flush_one(index) {
                self.fail(index, fault);
            }
        }
    }

    fn poll(&mut self, completions: &mut Vec<Completion>) {
        while let Some(index) = self.readable.pop() {
            let Some(Some(entry)) = self.entries.get_mut(index) else { continue };
            let (wire, ahead) = (entry.id, entry.wire.read_ahead());
            self.buffer.resize(ahead.max(self.buffer.len()), 0);
            let read =
                entry.wire.read(&mut self.buffer[..ahead], |outcome| completions.push(Completion { wire, outcome }));
            match read {
                Err(fault) => self.fail(index, fault),
                Ok(moving) => {
                    completions.extend(moving.then_some(Completion { wire, outcome: Outcome::Progress }));
                    // The peer's reads and writes are answered here.
                    if !entry.blocked && entry.wire.has_output() {
                        self.post(index, |_| {});
                    }
                }
            }
        }
        completions.append(&mut self.pending);
    }

    /// Only this thread copies from the socket, so closing it is the whole fence.
    fn fence(&mut self, id: WireId) {
        self.remove(id.index());
        self.pending.push(Completion { wire: id, outcome: Outcome::Fenced });
    }
}
