//! Keeps drops that may block off the runtime's few threads.
//!
//! Destroying a queue pair, deregistering memory and closing a device are firmware commands. A task can be
//! aborted at any await, so whatever it holds of that kind is held in an [`Offload`].

use std::ops::{Deref, DerefMut};

use tokio::runtime::Handle;

const HELD: &str = "the value is taken only when the Offload ends";

/// A value that is dropped on a thread that may block.
pub struct Offload<T: Send + 'static>(Option<T>);

impl<T: Send + 'static> Offload<T> {
    pub fn new(value: T) -> Self {
        Self(Some(value))
    }

    pub fn into_inner(mut self) -> T {
        self.0.take().expect(HELD)
    }
}

impl<T: Send + 'static> Deref for Offload<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect(HELD)
    }
}

impl<T: Send + 'static> DerefMut for Offload<T> {
    fn deref_mut(&mut self) -> &mut T {
        self.0.as_mut().expect(HELD)
    }
}

impl<T: Send + 'static> Drop for Offload<T> {
    fn drop(&mut self) {
        if let (Some(value), Ok(runtime)) = (self.0.take(), Handle::try_current()) {
            runtime.spawn_blocking(move || drop(value));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::thread::{self, ThreadId};

    use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

    use super::*;

    struct Witness(UnboundedSender<ThreadId>);

    impl Drop for Witness {
        fn drop(&mut self) {
            self.0.send(thread::current().id()).unwrap();
        }
    }

    #[tokio::test]
    async fn what_an_aborted_task_holds_is_dropped_on_another_thread() {
        let (sender, mut dropped_on) = unbounded_channel();
        let held = Offload::new(Witness(sender));
        let task = tokio::spawn(async move {
            std::future::pending::<()>().await;
            held.into_inner()
        });
        task.abort();
        assert_ne!(dropped_on.recv().await.unwrap(), thread::current().id());
    }
}
