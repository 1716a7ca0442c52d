//! News of peers.

use std::fmt;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Poll, Waker, ready};

use laneway_protocol::roster::PeerEvent;

use crate::Peer;
use crate::blocking::block_on;
use crate::shared::Shared;
use crate::subscribers::Subscription;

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
        let subscription = shared.lock(|locked, _| locked.subscribers.add(locked.endpoint.roster()));
        Self { shared, subscription }
    }

    fn poll(&self, waker: &Waker) -> Poll<Option<Event>> {
        let next = ready!(self.shared.poll(waker, |locked, _| {
            let closed = locked.is_closed();
            locked.subscribers.poll(self.subscription, closed, waker)
        }));
        Poll::Ready(next.map(|(event, peer)| {
            let peer = Peer::new(self.shared.clone(), peer);
            match event {
                PeerEvent::Ready => Event::Ready(peer),
                PeerEvent::Draining => Event::Draining(peer),
                PeerEvent::Gone => Event::Gone(peer),
                PeerEvent::Down => Event::Down(peer),
                PeerEvent::Up => Event::Up(peer),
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
        self.shared.lock(|locked, _| locked.subscribers.remove(self.subscription));
    }
}

impl fmt::Debug for Events {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Events")
    }
}
