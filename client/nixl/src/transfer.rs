//! One post of a request: its transfers, then its notification, and the status that NIXL polls.
//!
//! An error is shown only once every transfer has given its memory back, because the engine then reuses that.

use std::pin::pin;
use std::sync::{Condvar, Mutex, PoisonError};

use futures::channel::oneshot;
use futures::future::{Either, select};
use futures::stream::FuturesUnordered;
use futures::{StreamExt, TryStreamExt};
use laneway::internal::Foreign;
use laneway::{Error, Member, Operation};
use laneway_ipc::bulk::Direction;

use crate::plan::Plan;
use crate::region::is_free_after;
use crate::status::{Status, lock};

pub type Operations = FuturesUnordered<Operation<Foreign>>;

enum State {
    /// With the way to cancel it, unless that has been done.
    Running(Option<oneshot::Sender<()>>),
    Ended(Status),
    /// The membership has ended, so no word will ever come that its dma-buf is free.
    Unfenced,
}

pub struct Posted {
    state: Mutex<State>,
    ended: Condvar,
}

impl Posted {
    pub fn new() -> (Self, oneshot::Receiver<()>) {
        let (cancel, cancelled) = oneshot::channel();
        (Self { state: Mutex::new(State::Running(Some(cancel))), ended: Condvar::new() }, cancelled)
    }

    pub fn status(&self) -> Status {
        match *lock(&self.state) {
            State::Ended(status) => status,
            State::Running(_) | State::Unfenced => Status::InProgress,
        }
    }

    pub fn cancel(&self) {
        if let State::Running(cancel) = &mut *lock(&self.state) {
            *cancel = None;
        }
    }

    /// Blocks until its memory is free, and fails if that will never be known.
    pub fn wait(&self) -> Result<(), Status> {
        let state = self.ended.wait_while(lock(&self.state), |state| matches!(state, State::Running(_)));
        match *state.unwrap_or_else(PoisonError::into_inner) {
            State::Unfenced => Err(Status::NotAllowed),
            _ => Ok(()),
        }
    }

    pub async fn run(
        &self,
        member: &Member,
        plan: &Plan,
        has_dma_buf: bool,
        mut operations: Operations,
        notification: Option<Vec<u8>>,
        mut cancelled: oneshot::Receiver<()>,
    ) {
        let what = if plan.direction == Direction::Read { "a read from" } else { "a write to" };
        let work = async {
            while operations.try_next().await?.is_some() {}
            match notification {
                Some(body) => plan.agent.notify(body).await,
                None => Ok(()),
            }
        };
        let result = unless(&mut cancelled, work).await;

        for operation in &operations {
            operation.cancel();
        }
        let mut errors: Vec<Error> = operations.filter_map(async |result| result.err()).collect().await;
        errors.extend(result.clone().and_then(Result::err));
        let state = match (errors.iter().find(|error| !is_free_after(error, member, has_dma_buf)), result) {
            (Some(error), _) => {
                Status::InProgress.logged(format!("a request can never end: {error}. Restart this process"));
                State::Unfenced
            }
            (None, Some(Ok(()))) => State::Ended(Status::Success),
            (None, Some(Err(error))) => State::Ended(
                unless(&mut cancelled, plan.agent.status_of(what, &error)).await.unwrap_or(Status::Cancelled),
            ),
            (None, None) => State::Ended(Status::Cancelled),
        };
        *lock(&self.state) = state;
        self.ended.notify_all();
    }
}

/// `None` if it is cancelled first.
async fn unless<T>(cancelled: &mut oneshot::Receiver<()>, work: impl Future<Output = T>) -> Option<T> {
    match select(pin!(work), cancelled).await {
        Either::Left((result, _)) => Some(result),
        Either::Right(_) => None,
    }
}
