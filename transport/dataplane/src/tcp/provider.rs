//! All the `Tcp` connections of one member, as its worker drives them.
//!
//! A flush looks only at the connections that have something to send, and a poll only at those that epoll has named.

use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::Arc;

use laneway_engine::frame::{Frame, RemoteKey};
use laneway_engine::provider::{Chunk, Completion, FlowLimits, Outcome, Provider, Registration, ResourceCounts, Write};
use laneway_engine::{ConnectionId, Fault};
use laneway_ipc::bulk::RegistrationError;
use laneway_ipc::{Block, BlockId};
use rustix::event::epoll::EventFlags;

use super::connection::Connection;
use crate::poller::{Poller, Source};

/// A call can wait behind all the bytes in flight on its lane. With the smaller limit, a sender waits for
/// acknowledgements.
const FLOW_LIMITS: FlowLimits = FlowLimits {
    chunk_bytes: 512 << 10,
    bytes_in_flight: 2 << 20,
    bytes_in_flight_beside_calls: 256 << 10,
    chunks_in_flight: 256,
};

struct Entry {
    id: ConnectionId,
    connection: Connection,
    /// It is in [`TcpProvider::unflushed`].
    unflushed: bool,
    /// The socket is full, and is watched for room.
    blocked: bool,
}

pub(crate) struct TcpProvider {
    poller: Poller,
    /// By [`ConnectionId::index`]. A connection that fails is dropped at once.
    entries: Vec<Option<Box<Entry>>>,
    count: usize,
    unflushed: Vec<usize>,
    readable: Vec<usize>,
    pending: Vec<Completion>,
    buffer: Vec<u8>,
}

#[expect(clippy::cast_possible_truncation, reason = "an index is a small lane set id times a small number")]
fn source(index: usize) -> Source {
    Source::Tcp(index as u32)
}

impl TcpProvider {
    pub fn new(poller: Poller) -> Self {
        Self {
            poller,
            entries: Vec::new(),
            count: 0,
            unflushed: Vec::new(),
            readable: Vec::new(),
            pending: Vec::new(),
            buffer: Vec::new(),
        }
    }

    /// Sockets cannot be polled without asking the kernel.
    pub fn has_sockets(&self) -> bool {
        self.count > 0
    }

    pub fn has_pending(&self) -> bool {
        !self.pending.is_empty()
    }

    pub fn has_unflushed(&self) -> bool {
        !self.unflushed.is_empty()
    }

    /// Whether a poll has anything to do.
    pub fn has_news(&self) -> bool {
        !self.pending.is_empty() || !self.readable.is_empty()
    }

    pub fn ready(&mut self, index: usize, flags: EventFlags) {
        if flags.contains(EventFlags::OUT) {
            self.post(index, |_| {});
        }
        if flags != EventFlags::OUT {
            self.readable.push(index);
        }
    }

    fn post(&mut self, index: usize, post: impl FnOnce(&mut Connection)) {
        if let Some(Some(entry)) = self.entries.get_mut(index) {
            post(&mut entry.connection);
            if !entry.unflushed {
                entry.unflushed = true;
                self.unflushed.push(index);
            }
        }
    }

    fn remove(&mut self, index: usize) -> Option<ConnectionId> {
        let entry = self.entries.get_mut(index)?.take()?;
        self.poller.unwatch(entry.connection.as_fd());
        self.count -= 1;
        Some(entry.id)
    }

    fn fail(&mut self, index: usize, fault: Fault) {
        if let Some(connection) = self.remove(index) {
            self.pending.push(Completion { connection, outcome: Outcome::Failed(fault) });
        }
    }

    fn flush_one(&mut self, index: usize) -> Result<(), Fault> {
        let Some(Some(entry)) = self.entries.get_mut(index) else { return Ok(()) };
        entry.unflushed = false;
        let blocked = !entry.connection.flush();
        if entry.blocked != blocked {
            entry.blocked = blocked;
            let flags = if blocked { EventFlags::IN | EventFlags::OUT } else { EventFlags::IN };
            self.poller.rewatch(entry.connection.as_fd(), source(index), flags).map_err(unwatchable)?;
        }
        Ok(())
    }
}

fn unwatchable(error: std::io::Error) -> Fault {
    Fault::transient(format!("cannot watch the connection: {error}"))
}

impl Provider for TcpProvider {
    type Connection = Connection;

    fn add(&mut self, id: ConnectionId, connection: Connection) -> RemoteKey {
        let index = id.index();
        if self.entries.len() <= index {
            self.entries.resize_with(index + 1, || None);
        }
        let watched = self.poller.watch(connection.as_fd(), source(index), EventFlags::IN);
        self.entries[index] = Some(Box::new(Entry { id, connection, unflushed: false, blocked: false }));
        self.count += 1;
        if let Err(error) = watched {
            self.fail(index, unwatchable(error));
        }
        RemoteKey::default()
    }

    fn set_remote_inbox(&mut self, _: ConnectionId, _: RemoteKey) {}

    fn set_protocol_version(&mut self, id: ConnectionId, version: u16) {
        self.post(id.index(), |connection| connection.set_protocol_version(version));
    }

    #[inline(never)]
    fn write(&mut self, id: ConnectionId, write: Write) {
        self.post(id.index(), |connection| connection.write(write));
    }

    fn send(&mut self, id: ConnectionId, frame: &Frame) {
        self.post(id.index(), |connection| connection.send(frame));
    }

    /// The kernel's least.
    fn retransmission_time(&self, _: ConnectionId) -> std::time::Duration {
        std::time::Duration::from_millis(200)
    }

    fn flow_limits(&self, _: ConnectionId) -> FlowLimits {
        FLOW_LIMITS
    }

    fn register(&mut self, _: ConnectionId, block: &Arc<Block>, _: u64) -> Registration {
        Registration::if_mapped(block)
    }

    fn deregister(&mut self, _: BlockId) {}

    fn transfer(&mut self, id: ConnectionId, block: &Arc<Block>, chunks: &[Chunk]) {
        self.post(id.index(), |connection| chunks.iter().for_each(|&chunk| connection.transfer(block, chunk)));
    }

    fn grant_key(
        &mut self,
        id: ConnectionId,
        block: &Arc<Block>,
        range: Range<u64>,
        writable: bool,
    ) -> Result<Option<RemoteKey>, RegistrationError> {
        let entry = self.entries.get_mut(id.index()).and_then(Option::as_mut);
        Ok(entry.map(|entry| entry.connection.keys.grant(block, range, writable)))
    }

    /// A record that is half sent or half received cannot be left out of the stream.
    fn invalidate_key(&mut self, _: ConnectionId, _: u32) -> bool {
        false
    }

    fn release_key(&mut self, id: ConnectionId, rkey: u32) {
        if let Some(Some(entry)) = self.entries.get_mut(id.index())
            && let Err(fault) = entry.connection.release_key(rkey)
        {
            self.fail(id.index(), fault);
        }
    }

    fn resource_counts(&self) -> ResourceCounts {
        let send_entries = self.entries.iter().flatten().map(|entry| entry.connection.chunks() as u64).sum();
        ResourceCounts { send_entries, ..ResourceCounts::default() }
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
            let connection = entry.id;
            self.buffer.resize(entry.connection.read_ahead().max(self.buffer.len()), 0);
            let read = entry
                .connection
                .read(&mut self.buffer, |outcome| Completion { connection, outcome }.add_to(completions));
            match read {
                Err(fault) => self.fail(index, fault),
                Ok(moving) => {
                    if moving {
                        completions.push(Completion { connection, outcome: Outcome::Progress });
                    }
                    // The peer's reads and writes are answered here.
                    if !entry.blocked && entry.connection.has_output() {
                        self.post(index, |_| {});
                    }
                }
            }
        }
        completions.append(&mut self.pending);
    }

    /// Only this thread copies from the socket, so closing it is the whole fence.
    fn fence(&mut self, id: ConnectionId) {
        self.remove(id.index());
        self.pending.push(Completion { connection: id, outcome: Outcome::Fenced });
    }
}
