//! Something in progress, to await or to block on.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use laneway_protocol::memory::LocalMemory;
use laneway_protocol::ops::{OpParams, Output};
use laneway_protocol::{self as protocol, Endpoint, Micros, OpId};

use crate::blocking::{NOBODY, block_on};
use crate::completions::CompletionKey;
use crate::locked::Locked;
use crate::shared::Shared;
use crate::{Error, Memory};

/// Makes the result of an operation that has succeeded.
pub(crate) type Convert<T> = fn(&Arc<Shared>, Output, Option<LocalMemory>) -> Option<T>;

pub(crate) const NOTHING: Convert<()> = |_, _, _| Some(());

/// For an operation whose result is the memory that it was given.
pub(crate) fn memory<M: Memory>(_: &Arc<Shared>, _: Output, memory: Option<LocalMemory>) -> Option<M> {
    M::from_local(memory?)
}

/// An operation that has started. It goes on whether or not it is polled, and
/// ends by its deadline. Dropping it cancels it.
#[must_use = "dropping an operation cancels it"]
pub struct Operation<T> {
    shared: Arc<Shared>,
    key: CompletionKey,
    convert: Convert<T>,
    /// Its completion has been taken, or never will be.
    done_with: bool,
}

impl<T> Operation<T> {
    pub(crate) fn start(
        shared: &Arc<Shared>,
        timeout: Option<Duration>,
        convert: Convert<T>,
        start: impl FnOnce(&mut Endpoint, OpParams, Micros) -> OpId,
    ) -> Self {
        let key = shared.lock(|locked, now| {
            let Locked { completions, endpoint, .. } = locked;
            completions.start(timeout, |params| start(endpoint, params, now))
        });
        Self { shared: shared.clone(), key, convert, done_with: false }
    }

    /// Blocks this thread until the operation ends.
    pub fn wait(mut self) -> Result<T, Error> {
        block_on(|waker| self.poll_result(waker))
    }

    /// Whether it has ended.
    pub fn is_done(&self) -> bool {
        self.poll_ended(NOBODY).is_ready()
    }

    /// How much of a read or write has been finished, in steps of at most 16 MiB.
    pub fn bytes_moved(&self) -> u64 {
        self.shared.lock(|locked, _| locked.completions.bytes_moved(self.key, &locked.endpoint))
    }

    /// Ends it with [`Cancelled`](crate::ErrorKind::Cancelled), unless it has ended.
    /// A call that has been sent may still run. One that has memory ends when that is free again.
    pub fn cancel(&self) {
        self.shared.lock(|locked, now| cancel(locked, self.key, now));
    }

    /// Tells whether it succeeded, and leaves its result where it is.
    pub(crate) fn poll_ended(&self, waker: &Waker) -> Poll<bool> {
        self.shared.poll(waker, |locked, _| locked.completions.poll(self.key, waker))
    }

    /// Lets it run to its end with nobody waiting for it.
    pub(crate) fn detach(mut self) {
        self.done_with = true;
        self.shared.lock(|locked, now| detach(locked, self.key, now));
    }

    fn poll_result(&mut self, waker: &Waker) -> Poll<Result<T, Error>> {
        let (result, memory) = ready!(self.shared.poll_completion(self.key, waker));
        self.done_with = true;
        Poll::Ready(match result {
            // Only in a forked child does something else still hold the memory.
            Ok(output) => {
                (self.convert)(&self.shared, output, memory).ok_or_else(|| Error::of(protocol::Error::forked()))
            }
            Err(error) => Err(Error::with_memory(error, memory)),
        })
    }
}

fn cancel(locked: &mut Locked, key: CompletionKey, now: Micros) {
    if let Some(op) = locked.completions.op(key) {
        locked.endpoint.cancel(op, now);
    }
}

fn detach(locked: &mut Locked, key: CompletionKey, now: Micros) {
    if let Some(completion) = locked.completions.take(key) {
        locked.discard(completion, now);
    }
}

impl<T> Future for Operation<T> {
    type Output = Result<T, Error>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.get_mut().poll_result(context.waker())
    }
}

impl<T> Drop for Operation<T> {
    fn drop(&mut self) {
        if !self.done_with {
            self.shared.lock(|locked, now| {
                cancel(locked, self.key, now);
                detach(locked, self.key, now);
            });
        }
    }
}

impl<T> fmt::Debug for Operation<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Operation").field("done", &self.is_done()).finish()
    }
}
