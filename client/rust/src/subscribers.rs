//! A queue of the peers' events for each [`Events`](crate::Events) that the program has.

use std::collections::VecDeque;
use std::task::{Poll, Waker};

use laneway_protocol::PeerRef;
use laneway_protocol::roster::{PeerEvent, Roster};
use slotmap::DenseSlotMap;

use crate::blocking::is_nobody;

slotmap::new_key_type! {
    pub(crate) struct Subscription;
}

struct Subscriber {
    queue: VecDeque<(PeerEvent, PeerRef)>,
    waker: Option<Waker>,
}

#[derive(Default)]
pub(crate) struct Subscribers(DenseSlotMap<Subscription, Subscriber>);

impl Subscribers {
    /// The new queue starts with an event for each peer that is ready.
    pub fn add(&mut self, roster: &Roster) -> Subscription {
        let queue = roster.ready_peers().map(|peer| (PeerEvent::Ready, peer)).collect();
        self.0.insert(Subscriber { queue, waker: None })
    }

    pub fn remove(&mut self, subscription: Subscription) {
        self.0.remove(subscription);
    }

    pub fn has_sleepers(&self) -> bool {
        self.0.values().any(|subscriber| subscriber.waker.is_some())
    }

    pub fn publish(&mut self, event: PeerEvent, peer: &PeerRef, wakers: &mut Vec<Waker>) {
        for subscriber in self.0.values_mut() {
            subscriber.queue.push_back((event, peer.clone()));
        }
        self.wake_all(wakers);
    }

    pub fn wake_all(&mut self, wakers: &mut Vec<Waker>) {
        wakers.extend(self.0.values_mut().filter_map(|subscriber| subscriber.waker.take()));
    }

    /// `None` once the member is `closed` and the queue is empty.
    pub fn poll(
        &mut self,
        subscription: Subscription,
        closed: bool,
        waker: &Waker,
    ) -> Poll<Option<(PeerEvent, PeerRef)>> {
        let Some(subscriber) = self.0.get_mut(subscription) else { return Poll::Ready(None) };
        if closed || !subscriber.queue.is_empty() {
            return Poll::Ready(subscriber.queue.pop_front());
        }
        if !is_nobody(waker) {
            subscriber.waker = Some(waker.clone());
        }
        Poll::Pending
    }
}
