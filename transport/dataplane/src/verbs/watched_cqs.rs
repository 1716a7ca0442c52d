//! The completion queues that a member's connections use, as its worker polls them and sleeps on them.
//!
//! A queue is held here only while one of its connections is, and is let go first, so that it is never the worker that
//! destroys it.

use std::io;
use std::sync::Arc;

use laneway_engine::{ConnectionId, Fault};
use rustix::event::epoll::EventFlags;

use super::shared_cq::{CqReservation, SharedCq};
use super::wr_id::QpTag;
use crate::poller::{Poller, Source};

pub(super) struct WatchedCq {
    pub queue: Arc<SharedCq>,
    /// By [`QpTag::index`], each with its tag's generation.
    connections: Vec<Option<(u16, ConnectionId)>>,
    connection_count: usize,
    armed: bool,
    /// Its reservations wait to hear that the queue has been seen empty.
    pub draining: bool,
}

impl WatchedCq {
    pub fn connection(&self, tag: QpTag) -> Option<ConnectionId> {
        let (generation, id) = (*self.connections.get(usize::from(tag.index))?)?;
        (generation == tag.generation).then_some(id)
    }

    pub fn connections(&self) -> impl Iterator<Item = ConnectionId> {
        self.connections.iter().flatten().map(|&(_, id)| id)
    }

    #[cold]
    pub fn fail(&self, action: &str, error: &io::Error) {
        self.queue.reservations.fail_all(Fault::transient(format!("cannot {action} the completion queue: {error}")));
    }

    fn watch(&self, poller: &Poller, source: Source) -> io::Result<()> {
        poller.watch(self.queue.cq.channel(), source, EventFlags::IN)?;
        poller.watch(self.queue.reservations.wakeup(), source, EventFlags::IN)
    }

    fn unwatch(&self, poller: &Poller) {
        poller.unwatch(self.queue.cq.channel());
        poller.unwatch(self.queue.reservations.wakeup());
    }
}

pub(super) struct WatchedCqs {
    poller: Poller,
    /// By the number in [`Source::Verbs`].
    queues: Vec<Option<WatchedCq>>,
}

impl WatchedCqs {
    pub fn new(poller: Poller) -> Self {
        Self { poller, queues: Vec::new() }
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut WatchedCq> {
        self.queues.iter_mut().filter_map(Option::as_mut)
    }

    /// Asks each queue to notify its channel of the next completion.
    pub fn arm(&mut self) {
        for watched in self.iter_mut().filter(|watched| !watched.armed) {
            watched.armed = true;
            if let Err(error) = watched.queue.cq.arm() {
                watched.fail("arm", &error);
            }
        }
    }

    pub fn on_readable(&mut self, number: u32) {
        let Some(Some(watched)) = self.queues.get_mut(number as usize) else { return };
        match watched.queue.cq.take_notification() {
            Ok(true) => watched.armed = false,
            Ok(false) => {}
            Err(error) => {
                // The channel of a removed device stays readable for ever.
                self.poller.unwatch(watched.queue.cq.channel());
                watched.fail("wait on", &error);
            }
        }
    }

    fn number_of(&self, queue: &Arc<SharedCq>) -> Option<usize> {
        self.queues.iter().position(|watched| watched.as_ref().is_some_and(|it| Arc::ptr_eq(&it.queue, queue)))
    }

    /// Routes a QP's completions to its connection, and watches its queue if it is the first there.
    pub fn add(&mut self, id: ConnectionId, CqReservation { queue, tag }: &CqReservation) -> io::Result<()> {
        let number = self.number_of(queue).or_else(|| self.queues.iter().position(Option::is_none));
        let number = number.unwrap_or(self.queues.len());
        if number == self.queues.len() {
            self.queues.push(None);
        }
        let watched = match &mut self.queues[number] {
            Some(watched) => watched,
            vacant => {
                let source = Source::Verbs(number.try_into().map_err(io::Error::other)?);
                let queue = Arc::clone(queue);
                // A pass that was begun when this queue was last watched may not have ended.
                let watched =
                    WatchedCq { queue, connections: Vec::new(), connection_count: 0, armed: false, draining: true };
                if let Err(error) = watched.watch(&self.poller, source) {
                    watched.unwatch(&self.poller);
                    return Err(error);
                }
                vacant.insert(watched)
            }
        };
        let index = usize::from(tag.index);
        if watched.connections.len() <= index {
            watched.connections.resize(index + 1, None);
        }
        watched.connections[index] = Some((tag.generation, id));
        watched.connection_count += 1;
        Ok(())
    }

    pub fn remove(&mut self, CqReservation { queue, tag }: &CqReservation) {
        let Some(number) = self.number_of(queue) else { return };
        let Some(watched) = &mut self.queues[number] else { return };
        if watched.connection(*tag).is_none() {
            return;
        }
        watched.connections[usize::from(tag.index)] = None;
        watched.connection_count -= 1;
        if watched.connection_count == 0 {
            watched.unwatch(&self.poller);
            self.queues[number] = None;
        }
        while let Some(None) = self.queues.last() {
            self.queues.pop();
        }
    }
}

impl Drop for WatchedCqs {
    fn drop(&mut self) {
        for watched in self.queues.iter().flatten() {
            watched.unwatch(&self.poller);
        }
    }
}
