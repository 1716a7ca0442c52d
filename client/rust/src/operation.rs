//! Something in progress, to await or to block on.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use crate::blocking::{NOBODY, block_on};
use crate::shared::Shared;
use crate::state::{Goal, Ticket, Value};
use crate::{Error, Memory};

type Convert<T> = fn(&Arc<Shared>, Value) -> Option<T>;

/// An operation that has started. It goes on whether or not it is polled, and
/// ends by its deadline. Dropping it cancels it.
#[must_use = "dropping an operation cancels it"]
pub struct Operation<T> {
    pub(crate) shared: Arc<Shared>,
    pub(crate) ticket: Ticket,
    convert: Convert<T>,
    pub(crate) taken: bool,
}

impl<T> Operation<T> {
    pub(crate) fn new(shared: &Arc<Shared>, ticket: Ticket, convert: Convert<T>) -> Self {
        Self { shared: shared.clone(), ticket, convert, taken: false }
    }

    pub(crate) fn start(shared: &Arc<Shared>, goal: Goal, timeout: Option<Duration>, convert: Convert<T>) -> Self {
        Self::new(shared, shared.with(|state, now| state.start(goal, timeout, None, now)), convert)
    }

    /// Blocks this thread until the operation ends.
    pub fn wait(mut self) -> Result<T, Error> {
        block_on(|waker| self.poll_with(waker))
    }

    /// Whether it has ended.
    pub fn is_done(&self) -> bool {
        self.shared.poll(NOBODY, |state, _| state.poll_ended(self.ticket, NOBODY)).is_ready()
    }

    /// Ends it with [`Cancelled`](crate::ErrorKind::Cancelled), unless it has ended.
    /// A call that has been sent may still run. One that has memory ends when that is free again.
    pub fn cancel(&self) {
        self.shared.with(|state, now| state.cancel(self.ticket, now));
    }

    fn poll_with(&mut self, waker: &Waker) -> Poll<Result<T, Error>> {
        let result = ready!(self.shared.poll_result(self.ticket, waker));
        self.taken = true;
        Poll::Ready(result.map(|value| (self.convert)(&self.shared, value).expect("each goal gives one kind of value")))
    }
}

impl<M: Memory> Operation<M> {
    pub(crate) fn of_memory(shared: &Arc<Shared>, ticket: Ticket) -> Self {
        Self::new(
            shared,
            ticket,
            |_, value| if let Value::Memory(memory) = value { M::from_local(memory) } else { None },
        )
    }
}

impl<T> Future for Operation<T> {
    type Output = Result<T, Error>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.get_mut().poll_with(context.waker())
    }
}

impl<T> Drop for Operation<T> {
    fn drop(&mut self) {
        if !self.taken {
            self.shared.with(|state, now| state.discard(self.ticket, now));
        }
    }
}

impl<T> fmt::Debug for Operation<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Operation").field("done", &self.is_done()).finish()
    }
}
