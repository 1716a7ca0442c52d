//! The one reader of the endpoint's completion queue. It keeps each completion until its [`Operation`] takes it, and
//! wakes whoever waits for that. Futures, blocking waits and Python's futures all come through here.
//!
//! [`Operation`]: crate::Operation

use std::task::{Poll, Waker};
use std::time::Duration;

use laneway_protocol::ops::{Completion, OpParams};
use laneway_protocol::{Endpoint, OpId};
use slotmap::{Key, KeyData, SlotMap};

use crate::blocking::is_nobody;

slotmap::new_key_type! {
    /// An operation's `user_data`. Unlike its [`OpId`], it stays good until the completion has been taken.
    pub(crate) struct CompletionKey;
}

enum Entry {
    Pending(OpId, Option<Waker>),
    /// In progress, and nobody will take its completion.
    Detached,
    Done(Box<Completion>),
}

#[derive(Default)]
pub(crate) struct Completions {
    entries: SlotMap<CompletionKey, Entry>,
    /// How many entries have a waker.
    sleepers: usize,
}

impl Completions {
    pub fn has_sleepers(&self) -> bool {
        self.sleepers > 0
    }

    #[inline]
    pub fn start(&mut self, timeout: Option<Duration>, start: impl FnOnce(OpParams) -> OpId) -> CompletionKey {
        let pending =
            |key: CompletionKey| Entry::Pending(start(OpParams { user_data: key.data().as_ffi(), timeout }), None);
        self.entries.insert_with_key(pending)
    }

    /// `None` once the operation has ended.
    pub fn op(&self, key: CompletionKey) -> Option<OpId> {
        match self.entries.get(key)? {
            Entry::Pending(op, _) => Some(*op),
            Entry::Detached | Entry::Done(_) => None,
        }
    }

    pub fn bytes_moved(&self, key: CompletionKey, endpoint: &Endpoint) -> u64 {
        match self.entries.get(key) {
            Some(Entry::Pending(op, _)) => endpoint.bytes_moved(*op),
            Some(Entry::Done(completion)) => completion.bytes_moved,
            Some(Entry::Detached) | None => 0,
        }
    }

    /// Empties the completion queue, up to the first completion that nobody will take, which it gives.
    #[inline]
    pub fn collect(&mut self, endpoint: &mut Endpoint, wakers: &mut Vec<Waker>) -> Option<Box<Completion>> {
        while let Some(completion) = endpoint.poll_completion() {
            let key = KeyData::from_ffi(completion.user_data).into();
            let Some(entry @ Entry::Pending(..)) = self.entries.get_mut(key) else {
                self.entries.remove(key);
                return Some(completion);
            };
            if let Entry::Pending(_, Some(waker)) = std::mem::replace(entry, Entry::Done(completion)) {
                self.sleepers -= 1;
                wakers.push(waker);
            }
        }
        None
    }

    /// Tells whether the operation succeeded, and leaves its completion here.
    #[inline]
    pub fn poll(&mut self, key: CompletionKey, waker: &Waker) -> Poll<bool> {
        match self.entries.get_mut(key) {
            Some(Entry::Done(completion)) => Poll::Ready(completion.result.is_ok()),
            Some(Entry::Pending(_, sleeper)) => {
                if !is_nobody(waker) && sleeper.replace(waker.clone()).is_none() {
                    self.sleepers += 1;
                }
                Poll::Pending
            }
            Some(Entry::Detached) | None => Poll::Ready(false),
        }
    }

    /// Gives the completion if there is one. If not, the operation runs on with nobody waiting for it.
    #[inline]
    pub fn take(&mut self, key: CompletionKey) -> Option<Box<Completion>> {
        let entry = self.entries.get_mut(key)?;
        match std::mem::replace(entry, Entry::Detached) {
            Entry::Done(completion) => {
                self.entries.remove(key);
                Some(completion)
            }
            Entry::Pending(_, sleeper) => {
                self.sleepers -= usize::from(sleeper.is_some());
                None
            }
            Entry::Detached => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use laneway_ipc::message::{Incarnation, Phase};
    use laneway_protocol::ops::Condition;
    use laneway_protocol::testing;

    use super::*;
    use crate::blocking::NOBODY;

    #[test]
    fn only_those_who_sleep_are_counted_and_woken_and_a_detached_operation_leaves_nothing() {
        let mut endpoint = Endpoint::new(Incarnation(0), Phase::Ready, testing::pool(), testing::counted_tokens());
        let mut completions = Completions::default();
        let [asleep, polled, detached] =
            [(); 3].map(|()| completions.start(None, |params| endpoint.wait_until(params, Condition::Joined, 0)));
        let waker = Waker::noop().clone();
        assert!(completions.poll(polled, NOBODY).is_pending() && !completions.has_sleepers());
        assert!(completions.poll(detached, &waker).is_pending() && completions.has_sleepers());
        assert!(completions.take(detached).is_none() && !completions.has_sleepers());
        assert!(completions.poll(asleep, &waker).is_pending() && completions.poll(asleep, &waker).is_pending());

        endpoint.tick(1);
        let mut wakers = Vec::new();
        assert_eq!(std::iter::from_fn(|| completions.collect(&mut endpoint, &mut wakers)).count(), 1);
        assert!(wakers.len() == 1 && !completions.has_sleepers());
        assert!(completions.take(asleep).is_some() && completions.take(polled).is_some());
        assert!(completions.entries.is_empty());
    }
}
