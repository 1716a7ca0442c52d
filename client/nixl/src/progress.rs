//! The plugin's thread, which runs the futures that it is given for as long as the process lives.

use std::io;
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::task::Context;
use std::time::Duration;

use futures::channel::mpsc::{UnboundedSender, unbounded};
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt};
use laneway::internal;

/// Blocks this thread.
pub fn block_on<T>(limit: Duration, future: impl Future<Output = T>) -> Option<T> {
    let mut future = pin!(future);
    internal::block_for(limit, |waker| future.as_mut().poll(&mut Context::from_waker(waker)))
}

#[derive(Clone)]
pub struct Progress(UnboundedSender<BoxFuture<'static, ()>>);

impl Progress {
    pub fn start() -> io::Result<Self> {
        let (sender, tasks) = unbounded::<BoxFuture<()>>();
        // A task's panic has been printed, and must not end the others.
        let run = tasks.for_each_concurrent(None, |task| AssertUnwindSafe(task).catch_unwind().map(drop));
        internal::spawn("laneway-nixl", || _ = block_on(Duration::MAX, run))?;
        Ok(Self(sender))
    }

    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        // The thread ends only after the last sender.
        let _ = self.0.unbounded_send(task.boxed());
    }
}
