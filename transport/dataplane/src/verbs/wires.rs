//! The data half: all the verbs wires of one member, as its worker drives them.
//!
//! Nothing here blocks. The work of a poll goes by completion queues, of which a
//! member has few, and by wires that have something to do: idle ones cost nothing.
//! A queue is held only while one of its wires is, and is let go first, so that
//! it is never the worker that destroys anything.

use std::ops::Range;
use std::sync::Arc;

use laneway_ipc::bulk::RegistrationError;
use laneway_ipc::{Block, BlockId};
use rustix::event::epoll::EventFlags;

use super::chain::Chain;
use super::errands::{Errand, Errands};
use super::objects::{Batch, Entry};
use super::queue::{Queue, Tag, Work};
use super::stores::Stores;
use super::wire::Wire;
use super::wire::bulk::{Bulk, PACE};
use crate::frame::Frame;
use crate::poller::{Poller, Source};
use crate::provider::{self, Chunk, Completion, Fault, Holdings, InboxKey, Key, Outcome, Pace, Pin, WireId, Write};

/// A poll leaves a completion queue once it has this much to report from it.
const POLL_BUDGET: usize = 128;

/// A completion queue that has wires here.
struct Watched {
    queue: Arc<Queue>,
    /// The wire in each seat of the queue, with the generation of its tag.
    seats: Vec<Option<(u16, WireId)>>,
    armed: bool,
    draining: bool,
}

impl Watched {
    fn wire(&self, tag: Tag) -> Option<WireId> {
        let (generation, id) = (*self.seats.get(usize::from(tag.seat))?)?;
        (generation == tag.generation).then_some(id)
    }

    fn fail(&self, action: &str, error: &std::io::Error) {
        self.queue.ledger.fail_all(Fault::passing(format!("cannot {action} the completion queue: {error}")));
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
        wire: Wire,
        /// Its number in [`Stores`].
        store: usize,
        /// Whether it is in [`Table::busy`].
        busy: bool,
    },
    Fencing,
}

#[derive(Default)]
struct Table {
    /// By [`WireId::index`].
    places: Vec<Place>,
    /// Wires that may have something to post.
    busy: Vec<WireId>,
}

impl Table {
    fn place(&mut self, id: WireId) -> &mut Place {
        grown(&mut self.places, id.index())
    }

    /// Gives a wire, and has the next flush look at it.
    fn touch(&mut self, id: WireId) -> Option<&mut Wire> {
        self.touch_with_store(id).map(|(wire, _)| wire)
    }

    fn touch_with_store(&mut self, id: WireId) -> Option<(&mut Wire, usize)> {
        let Place::Held { wire, store, busy } = self.places.get_mut(id.index())? else { return None };
        if !std::mem::replace(busy, true) {
            self.busy.push(id);
        }
        Some((wire, *store))
    }

    /// Like [`Self::touch`].
    fn bulk<'a>(&'a mut self, id: WireId, stores: &'a mut Stores) -> Option<Bulk<'a>> {
        let (wire, store) = self.touch_with_store(id)?;
        let (store, errands) = stores.get(store);
        Some(Bulk { id, wire, store, errands })
    }

    fn each_busy(&mut self, reports: &mut Vec<Completion>, mut act: impl FnMut(&mut Wire) -> Option<Outcome>) {
        for id in self.busy.drain(..) {
            if let Some(Place::Held { wire, busy, .. }) = self.places.get_mut(id.index()) {
                *busy = false;
                report(reports, id, act(wire));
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

fn report(completions: &mut Vec<Completion>, wire: WireId, outcome: Option<Outcome>) {
    if let Some(outcome) = outcome {
        completions.push(Completion { wire, outcome });
    }
}

/// Dropping it fences the wires that it still has, there and then, which may block.
pub(crate) struct Wires {
    poller: Poller,
    fence: Box<dyn Fn(WireId, Wire) + Send>,
    /// By the number in [`Source::Verbs`].
    queues: Vec<Option<Watched>>,
    table: Table,
    stores: Stores,
    /// What happened outside a poll.
    pending: Vec<Completion>,
    chain: Chain,
    batch: Box<Batch>,
}

impl Wires {
    /// `fence` must sever or drop the wire on another thread, then have [`Self::fenced`] called.
    /// `errand` must run its job on another thread, then have the worker poll.
    pub fn new(poller: Poller, fence: Box<dyn Fn(WireId, Wire) + Send>, errand: Errand) -> Self {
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

    /// The wire that went to the `fence` callback has been severed or dropped.
    pub fn fenced(&mut self, id: WireId) {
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

    /// Of the registration that the start of a block has for a wire.
    #[cfg(test)]
    pub(super) fn access(&mut self, id: WireId, block: BlockId) -> super::memory::Access {
        self.table.bulk(id, &mut self.stores).unwrap().store.pieces.get(block, 0).unwrap().mr.access
    }

    fn number_of(&self, queue: &Arc<Queue>) -> Option<usize> {
        self.queues.iter().position(|watched| watched.as_ref().is_some_and(|it| Arc::ptr_eq(&it.queue, queue)))
    }

    /// Routes a wire's completions to it, and watches its queue if it is the first there.
    fn seat(&mut self, id: WireId, wire: &Wire) -> std::io::Result<()> {
        let (queue, tag) = (&wire.share().queue, wire.share().tag);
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

    fn unseat(&mut self, wire: &Wire) {
        let Some(number) = self.number_of(&wire.share().queue) else { return };
        let emptied = self.queues[number].take_if(|watched| {
            *grown(&mut watched.seats, wire.share().tag.seat.into()) = None;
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
                let Some(mut bulk) = watched.wire(tag).and_then(|id| table.bulk(id, stores)) else {
                    ledger.stray(tag, entry);
                    continue;
                };
                let id = bulk.id;
                report(completions, id, bulk.wire.complete(work, &entry, chain));
                if let Work::Send { .. } = work {
                    bulk.retire(|outcome| report(completions, id, Some(outcome)));
                }
                if bulk.wire.is_flushed() {
                    enough = usize::MAX;
                }
            }
        }
        if emptied && std::mem::take(&mut watched.draining) {
            ledger.drained();
        }
        if ledger.take_alarm() {
            for &(_, id) in watched.seats.iter().flatten() {
                report(completions, id, table.touch(id).and_then(Wire::heed_events));
            }
        }
    }

    /// Catches up on what happened to a wire on its way here.
    fn catch_up(&mut self, id: WireId, early: &[Entry]) {
        let Some(wire) = self.table.touch(id) else { return };
        for entry in early {
            report(&mut self.pending, id, wire.complete(Work::of(entry.id).1, entry, &mut self.chain));
        }
        report(&mut self.pending, id, wire.heed_events().or_else(|| wire.settle()));
    }
}

impl provider::Wires for Wires {
    type Wire = Wire;

    fn add(&mut self, id: WireId, mut wire: Wire) -> InboxKey {
        if !matches!(self.table.place(id), Place::Empty) {
            let fault = Fault::passing("a lane got a new wire before its last was fenced");
            report(&mut self.pending, id, Some(Outcome::Failed(fault)));
            return InboxKey::default();
        }
        if let Err(error) = self.seat(id, &wire) {
            let fault = Fault::passing(format!("cannot watch a completion channel: {error}"));
            report(&mut self.pending, id, wire.fail(fault));
        }
        let (key, early) = (wire.inbox(), wire.share().queue.ledger.adopt(wire.share().tag));
        *self.table.place(id) = Place::Held { store: self.stores.join(&wire), wire, busy: false };
        self.catch_up(id, &early);
        key
    }

    fn aim(&mut self, id: WireId, key: InboxKey) {
        if let Some(wire) = self.table.touch(id) {
            wire.aim(key);
        }
    }

    fn write(&mut self, id: WireId, write: Write) {
        report(&mut self.pending, id, self.table.touch(id).and_then(|wire| wire.write(write)));
    }

    fn send(&mut self, id: WireId, frame: &Frame) {
        if let Some(wire) = self.table.touch(id) {
            wire.send(frame);
        }
    }

    fn pace(&self, id: WireId) -> Pace {
        match self.table.places.get(id.index()) {
            Some(Place::Held { wire, .. }) => wire.pace(),
            _ => PACE,
        }
    }

    fn pin(&mut self, id: WireId, block: &Arc<Block>, offset: u64) -> Pin {
        let bulk = self.table.bulk(id, &mut self.stores);
        bulk.map_or(Pin::Pending, |bulk| bulk.store.pieces.pin(id, block, offset, bulk.errands))
    }

    fn unpin(&mut self, block: BlockId) {
        self.stores.unpin(block, &mut self.pending);
    }

    fn transfer(&mut self, id: WireId, block: &Arc<Block>, chunk: Chunk) {
        let bulk = self.table.bulk(id, &mut self.stores);
        report(&mut self.pending, id, bulk.and_then(|mut bulk| bulk.transfer(block.id, chunk)));
    }

    fn expose(
        &mut self,
        id: WireId,
        block: &Arc<Block>,
        range: Range<u64>,
        writable: bool,
    ) -> Result<Option<Key>, RegistrationError> {
        self.table.bulk(id, &mut self.stores).map_or(Ok(None), |mut bulk| bulk.expose(block.id, range, writable))
    }

    fn invalidate(&mut self, id: WireId, key: u32) -> bool {
        let bulk = self.table.bulk(id, &mut self.stores);
        bulk.is_some_and(|mut bulk| bulk.invalidate(key, |outcome| report(&mut self.pending, id, Some(outcome))))
    }

    fn close(&mut self, id: WireId, key: u32) {
        if let Some(mut bulk) = self.table.bulk(id, &mut self.stores) {
            bulk.close(key, |outcome| report(&mut self.pending, id, Some(outcome)));
        }
    }

    fn holdings(&self) -> Holdings {
        let entries = |place: &Place| if let Place::Held { wire, .. } = place { wire.send_entries() } else { 0 };
        self.stores.holdings(self.table.places.iter().map(entries).sum())
    }

    fn flush(&mut self) {
        self.table.each_busy(&mut self.pending, |wire| wire.post(&mut self.chain));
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
        self.table.each_busy(completions, |wire| wire.settle().or_else(|| wire.post(&mut self.chain)));
    }

    fn fence(&mut self, id: WireId) {
        self.pending.retain(|completion| completion.wire != id);
        match std::mem::replace(self.table.place(id), Place::Fencing) {
            Place::Held { wire, store, .. } => {
                self.unseat(&wire);
                self.stores.leave(store, id);
                (self.fence)(id, wire);
            }
            Place::Empty => self.fenced(id),
            Place::Fencing => {}
        }
    }
}

impl Drop for Wires {
    fn drop(&mut self) {
        self.queues.iter().flatten().for_each(|watched| watched.unwatch(&self.poller));
    }
}
