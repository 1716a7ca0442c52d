//! News of peers.

use std::fmt;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Poll, Waker, ready};

use crate::Peer;
use crate::blocking::block_on;
use crate::shared::Shared;
use crate::state::{Change, Subscription};

/// Something that happened to a peer.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Event {
    /// It can be called.
    Ready(Peer),
    /// It takes no new calls.
    Draining(Peer),
    /// It has left, crashed or been replaced. This is final.
    Gone(Peer),
    /// Nothing moves to or from it for now. Calls wait, and need no action.
    Down(Peer),
    /// Calls move, for the first time or again.
    Up(Peer),
}

/// A member's [`Event`]s, kept until they are read. Iterate over it to block, or
/// use [`recv`](Self::recv). It ends when the member is closed.
pub struct Events {
    shared: Arc<Shared>,
    subscription: Subscription,
}

impl Events {
    pub(crate) fn new(shared: Arc<Shared>) -> Self {
        Self { subscription: shared.with(|state, _| state.subscribe()), shared }
    }

    fn poll(&self, waker: &Waker) -> Poll<Option<Event>> {
        let next = ready!(self.shared.poll(waker, |state, _| state.poll_change(self.subscription, waker)));
        Poll::Ready(next.map(|(change, key, identity)| {
            let peer = Peer::new(self.shared.clone(), key, identity);
            match change {
                Change::Ready => Event::Ready(peer),
                Change::Draining => Event::Draining(peer),
                Change::Gone => Event::Gone(peer),
                Change::Down => Event::Down(peer),
                Change::Up => Event::Up(peer),
            }
        }))
    }

    /// The next event. Dropping the future loses none.
    pub async fn recv(&mut self) -> Option<Event> {
        poll_fn(|context| self.poll(context.waker())).await
    }
}

impl Iterator for Events {
    type Item = Event;

    fn next(&mut self) -> Option<Event> {
        block_on(|waker| self.poll(waker))
    }
}

impl Drop for Events {
    fn drop(&mut self) {
        self.shared.with(|state, _| state.unsubscribe(self.subscription));
    }
}

impl fmt::Debug for Events {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Events")
    }
}
