//! The data half: all the verbs connections of one member, as its worker drives them.
//!
//! Nothing here blocks. The work of a poll goes by completion queues, of which a
//! member has few, and by connections that have something to do: idle ones cost nothing.
//! A queue is held only while one of its connections is, and is let go first, so that
//! it is never the worker that destroys anything.

use std::ops::Range;
use std::sync::Arc;

use laneway_engine::frame::{Frame, RemoteKey};
use laneway_engine::provider::{Chunk, Completion, FlowLimits, Outcome, Provider, Registration, ResourceCounts, Write};
use laneway_engine::{ConnectionId, Fault};
use laneway_ipc::bulk::RegistrationError;
use laneway_ipc::{Block, BlockId};
use rustix::event::epoll::EventFlags;

use super::chain::Chain;
use super::connection::Connection;
use super::connection::bulk::{Bulk, FLOW_LIMITS};
use super::errands::{Errand, Errands};
use super::objects::{Batch, Entry};
use super::queue::{Queue, Tag, Work};
use super::stores::Stores;
use crate::poller::{Poller, Source};

/// A poll leaves a completion queue once it has this much to report from it.
const POLL_BUDGET: usize = 128;

/// A completion queue that has connections here.
struct Watched {
    queue: Arc<Queue>,
    /// The connection in each seat of the queue, with the generation of its tag.
    seats: Vec<Option<(u16, ConnectionId)>>,
    armed: bool,
    draining: bool,
}

impl Watched {
    fn connection(&self, tag: Tag) -> Option<ConnectionId> {
        let (generation, id) = (*self.seats.get(usize::from(tag.seat))?)?;
        (generation == tag.generation).then_some(id)
    }

    fn fail(&self, action: &str, error: &std::io::Error) {
        self.queue.ledger.fail_all(Fault::transient(format!("cannot {action} the completion queue: {error}")));
    }

    fn unwatch(&self, poller: &Poller) {
        poller.unwatch(self.queue.cq.channel());
        poller.unwatch(self.queue.ledger.doorbell());
    }
}

#[derive(Default)]
enum Place {
    #[default]
    Empty,
    Held {
        connection: Connection,
        /// Its number in [`Stores`].
        store: usize,
        /// Whether it is in [`Table::busy`].
        busy: bool,
    },
    Fencing,
}

#[derive(Default)]
struct Table {
    /// By [`ConnectionId::index`].
    places: Vec<Place>,
    /// VerbsProvider that may have something to post.
    busy: Vec<ConnectionId>,
}

impl Table {
    fn place(&mut self, id: ConnectionId) -> &mut Place {
        grown(&mut self.places, id.index())
    }

    /// Gives a connection, and has the next flush look at it.
    fn touch(&mut self, id: ConnectionId) -> Option<&mut Connection> {
        self.touch_with_store(id).map(|(connection, _)| connection)
    }

    fn touch_with_store(&mut self, id: ConnectionId) -> Option<(&mut Connection, usize)> {
        let Place::Held { connection, store, busy } = self.places.get_mut(id.index())? else { return None };
        if !std::mem::replace(busy, true) {
            self.busy.push(id);
        }
        Some((connection, *store))
    }

    /// Like [`Self::touch`].
    fn bulk<'a>(&'a mut self, id: ConnectionId, stores: &'a mut Stores) -> Option<Bulk<'a>> {
        let (connection, store) = self.touch_with_store(id)?;
        let (store, errands) = stores.get(store);
        Some(Bulk { id, connection, store, errands })
    }

    fn each_busy(&mut self, reports: &mut Vec<Completion>, mut act: impl FnMut(&mut Connection) -> Option<Outcome>) {
        for id in self.busy.drain(..) {
            if let Some(Place::Held { connection, busy, .. }) = self.places.get_mut(id.index()) {
                *busy = false;
                report(reports, id, act(connection));
            }
        }
    }
}

fn grown<T: Default>(table: &mut Vec<T>, index: usize) -> &mut T {
    if table.len() <= index {
        table.resize_with(index + 1, T::default);
    }
    &mut table[index]
}

fn report(completions: &mut Vec<Completion>, connection: ConnectionId, outcome: Option<Outcome>) {
    if let Some(outcome) = outcome {
        completions.push(Completion { connection, outcome });
    }
}

/// Dropping it fences the connections that it still has, there and then, which may block.
pub(crate) struct VerbsProvider {
    poller: Poller,
    fence: Box<dyn Fn(ConnectionId, Connection) + Send>,
    /// By the number in [`Source::Verbs`].
    queues: Vec<Option<Watched>>,
    table: Table,
    stores: Stores,
    /// What happened outside a poll.
    pending: Vec<Completion>,
    chain: Chain,
    batch: Box<Batch>,
}

impl VerbsProvider {
    /// `fence` must sever or drop the connection on another thread, then have [`Self::fenced`] called.
    /// `errand` must run its job on another thread, then have the worker poll.
    pub fn new(poller: Poller, fence: Box<dyn Fn(ConnectionId, Connection) + Send>, errand: Errand) -> Self {
        Self {
            poller,
            fence,
            queues: Vec::new(),
            table: Table::default(),
            stores: Stores::new(Errands(errand)),
            pending: Vec::new(),
            chain: Chain::default(),
            batch: Box::new(Batch::new()),
        }
    }

    /// The connection that went to the `fence` callback has been severed or dropped.
    pub fn fenced(&mut self, id: ConnectionId) {
        if let place @ Place::Fencing = self.table.place(id) {
            *place = Place::Empty;
            report(&mut self.pending, id, Some(Outcome::Fenced));
        }
    }

    /// Asks for a wake-up at the next completion. The worker may sleep if a poll after this reports nothing.
    pub fn arm(&mut self) {
        for watched in self.queues.iter_mut().flatten().filter(|watched| !watched.armed) {
            watched.armed = true;
            if let Err(error) = watched.queue.cq.arm() {
                watched.fail("arm", &error);
            }
        }
    }

    /// [`Source::Verbs`] with this number is ready. A poll must follow.
    pub fn readable(&mut self, number: u32) {
        let Some(Some(watched)) = self.queues.get_mut(number as usize) else { return };
        match watched.queue.cq.take_notice() {
            Ok(noticed) => watched.armed &= !noticed,
            Err(error) => {
                // The channel of a removed device stays readable for ever.
                self.poller.unwatch(watched.queue.cq.channel());
                watched.fail("wait on", &error);
            }
        }
    }

    #[cfg(test)]
    pub(super) fn bounds(&mut self) -> &mut super::stores::Bounds {
        &mut self.stores.bounds
    }

    /// Of the registration that the start of a block has for a connection.
    #[cfg(test)]
    pub(super) fn access(&mut self, id: ConnectionId, block: BlockId) -> super::memory::Access {
        self.table.bulk(id, &mut self.stores).unwrap().store.pieces.get(block, 0).unwrap().mr.access
    }

    fn number_of(&self, queue: &Arc<Queue>) -> Option<usize> {
        self.queues.iter().position(|watched| watched.as_ref().is_some_and(|it| Arc::ptr_eq(&it.queue, queue)))
    }

    /// Routes a connection's completions to it, and watches its queue if it is the first there.
    fn seat(&mut self, id: ConnectionId, connection: &Connection) -> std::io::Result<()> {
        let (queue, tag) = (&connection.share().queue, connection.share().tag);
        let number = self.number_of(queue).or_else(|| self.queues.iter().position(Option::is_none));
        let number = number.unwrap_or(self.queues.len());
        let watched = match grown(&mut self.queues, number) {
            Some(watched) => watched,
            vacant => {
                // A pass that was begun when this queue was last watched may not have ended.
                let watched = Watched { queue: Arc::clone(queue), seats: Vec::new(), armed: false, draining: true };
                let source = Source::Verbs(number.try_into().map_err(std::io::Error::other)?);
                [queue.cq.channel(), queue.ledger.doorbell()]
                    .into_iter()
                    .try_for_each(|fd| self.poller.watch(fd, source, EventFlags::IN))
                    .inspect_err(|_| watched.unwatch(&self.poller))?;
                vacant.insert(watched)
            }
        };
        *grown(&mut watched.seats, tag.seat.into()) = Some((tag.generation, id));
        Ok(())
    }

    fn unseat(&mut self, connection: &Connection) {
        let Some(number) = self.number_of(&connection.share().queue) else { return };
        let emptied = self.queues[number].take_if(|watched| {
            *grown(&mut watched.seats, connection.share().tag.seat.into()) = None;
            watched.seats.iter().all(Option::is_none)
        });
        if let Some(watched) = emptied {
            watched.unwatch(&self.poller);
        }
        while self.queues.pop_if(|watched| watched.is_none()).is_some() {}
    }

    fn poll_queue(&mut self, number: usize, completions: &mut Vec<Completion>) {
        let Self { queues, table, stores, chain, batch, .. } = self;
        let Some(watched) = &mut queues[number] else { return };
        watched.draining |= watched.queue.ledger.start_draining();
        let ledger = &watched.queue.ledger;

        // Entries with nothing to report do not count: the worker would take a
        // silent poll for an empty queue, and sleep on entries that send no notice.
        // The loop ends, since no receive is posted during it.
        let mut enough = completions.len() + POLL_BUDGET;
        let mut emptied = false;
        while !emptied && completions.len() < enough {
            let entries = match watched.queue.cq.poll(batch) {
                Ok(entries) => entries,
                Err(error) => {
                    watched.fail("poll", &error);
                    break;
                }
            };
            emptied = entries.len() < Batch::LEN.into();
            for entry in entries {
                let (tag, work) = Work::of(entry.id);
                let Some(mut bulk) = watched.connection(tag).and_then(|id| table.bulk(id, stores)) else {
                    ledger.stray(tag, entry);
                    continue;
                };
                let id = bulk.id;
                report(completions, id, bulk.connection.complete(work, &entry, chain));
                if let Work::Send { .. } = work {
                    bulk.retire(|outcome| report(completions, id, Some(outcome)));
                }
                if bulk.connection.is_flushed() {
                    enough = usize::MAX;
                }
            }
        }
        if emptied && std::mem::take(&mut watched.draining) {
            ledger.drained();
        }
        if ledger.take_alarm() {
            for &(_, id) in watched.seats.iter().flatten() {
                report(completions, id, table.touch(id).and_then(Connection::heed_events));
            }
        }
    }

    /// Catches up on what happened to a connection on its way here.
    fn catch_up(&mut self, id: ConnectionId, early: &[Entry]) {
        let Some(connection) = self.table.touch(id) else { return };
        for entry in early {
            report(&mut self.pending, id, connection.complete(Work::of(entry.id).1, entry, &mut self.chain));
        }
        report(&mut self.pending, id, connection.heed_events().or_else(|| connection.settle()));
    }
}

impl Provider for VerbsProvider {
    type Connection = Connection;

    fn add(&mut self, id: ConnectionId, mut connection: Connection) -> RemoteKey {
        if !matches!(self.table.place(id), Place::Empty) {
            let fault = Fault::transient("a lane got a new connection before its last was fenced");
            report(&mut self.pending, id, Some(Outcome::Failed(fault)));
            return RemoteKey::default();
        }
        if let Err(error) = self.seat(id, &connection) {
            let fault = Fault::transient(format!("cannot watch a completion channel: {error}"));
            report(&mut self.pending, id, connection.fail(fault));
        }
        let (key, early) = (connection.inbox(), connection.share().queue.ledger.adopt(connection.share().tag));
        *self.table.place(id) = Place::Held { store: self.stores.join(&connection), connection, busy: false };
        self.catch_up(id, &early);
        key
    }

    fn set_remote_inbox(&mut self, id: ConnectionId, key: RemoteKey) {
        if let Some(connection) = self.table.touch(id) {
            connection.set_remote_inbox(key);
        }
    }

    fn write(&mut self, id: ConnectionId, write: Write) {
        report(&mut self.pending, id, self.table.touch(id).and_then(|connection| connection.write(write)));
    }

    fn send(&mut self, id: ConnectionId, frame: &Frame) {
        if let Some(connection) = self.table.touch(id) {
            connection.send(frame);
        }
    }

    fn flow_limits(&self, id: ConnectionId) -> FlowLimits {
        match self.table.places.get(id.index()) {
            Some(Place::Held { connection, .. }) => connection.flow_limits(),
            _ => FLOW_LIMITS,
        }
    }

    fn register(&mut self, id: ConnectionId, block: &Arc<Block>, offset: u64) -> Registration {
        let bulk = self.table.bulk(id, &mut self.stores);
        bulk.map_or(Registration::Pending, |bulk| bulk.store.pieces.register(id, block, offset, bulk.errands))
    }

    fn deregister(&mut self, block: BlockId) {
        self.stores.deregister(block, &mut self.pending);
    }

    fn transfer(&mut self, id: ConnectionId, block: &Arc<Block>, chunk: Chunk) {
        let bulk = self.table.bulk(id, &mut self.stores);
        report(&mut self.pending, id, bulk.and_then(|mut bulk| bulk.transfer(block.id, chunk)));
    }

    fn grant_key(
        &mut self,
        id: ConnectionId,
        block: &Arc<Block>,
        range: Range<u64>,
        writable: bool,
    ) -> Result<Option<RemoteKey>, RegistrationError> {
        self.table.bulk(id, &mut self.stores).map_or(Ok(None), |mut bulk| bulk.grant_key(block.id, range, writable))
    }

    fn invalidate_key(&mut self, id: ConnectionId, key: u32) -> bool {
        let bulk = self.table.bulk(id, &mut self.stores);
        bulk.is_some_and(|mut bulk| bulk.invalidate(key, |outcome| report(&mut self.pending, id, Some(outcome))))
    }

    fn release_key(&mut self, id: ConnectionId, key: u32) {
        if let Some(mut bulk) = self.table.bulk(id, &mut self.stores) {
            bulk.close(key, |outcome| report(&mut self.pending, id, Some(outcome)));
        }
    }

    fn resource_counts(&self) -> ResourceCounts {
        let entries =
            |place: &Place| if let Place::Held { connection, .. } = place { connection.send_entries() } else { 0 };
        self.stores.resource_counts(self.table.places.iter().map(entries).sum())
    }

    fn flush(&mut self) {
        self.table.each_busy(&mut self.pending, |connection| connection.post(&mut self.chain));
    }

    fn poll(&mut self, completions: &mut Vec<Completion>) {
        if !self.pending.is_empty() {
            completions.append(&mut self.pending);
        }
        self.stores.collect(completions);
        for number in 0..self.queues.len() {
            self.poll_queue(number, completions);
        }
        // Completions make room for the backlog and use up receives, yet may report nothing that leads to a flush.
        self.table
            .each_busy(completions, |connection| connection.settle().or_else(|| connection.post(&mut self.chain)));
    }

    fn fence(&mut self, id: ConnectionId) {
        self.pending.retain(|completion| completion.connection != id);
        match std::mem::replace(self.table.place(id), Place::Fencing) {
            Place::Held { connection, store, .. } => {
                self.unseat(&connection);
                self.stores.leave(store, id);
                (self.fence)(id, connection);
            }
            Place::Empty => self.fenced(id),
            Place::Fencing => {}
        }
    }
}

impl Drop for VerbsProvider {
    fn drop(&mut self) {
        self.queues.iter().flatten().for_each(|watched| watched.unwatch(&self.poller));
    }
}
