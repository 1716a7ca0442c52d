//! How the worker has another thread make and destroy things, and counts those that exist.

use std::sync::Arc;
use std::time::{Duration, Instant};

use laneway_ipc::bulk::RegistrationError;
use rustix::io::Errno;

/// Runs a job on a thread that may block, then wakes the worker.
pub(super) type Errand = Box<dyn Fn(Box<dyn FnOnce() + Send>) + Send>;

pub(super) struct Errands(pub Errand);

impl Errands {
    pub fn run(&self, job: impl FnOnce() + Send + 'static) {
        (self.0)(Box::new(job));
    }

    pub fn discard(&self, thing: impl Send + 'static) {
        self.run(move || drop(thing));
    }

    /// Drops a reference, and discards the thing if that was the last.
    pub fn release<T: Send + 'static>(&self, shared: Arc<T>) {
        if let Some(thing) = Arc::into_inner(shared) {
            self.discard(thing);
        }
    }
}

/// An errand's failure. It answers those who waited and keeps the errand from
/// being repeated at once, but soon lapses, since its cause may pass.
#[derive(Clone, Copy, Debug)]
pub(super) struct Setback {
    pub why: RegistrationError,
    lapses: Instant,
}

impl Setback {
    pub fn new(why: RegistrationError) -> Self {
        Self { why, lapses: Instant::now() + Duration::from_secs(1) }
    }

    pub fn stands(&self) -> bool {
        Instant::now() < self.lapses
    }
}

pub(super) fn unpinnable(error: &std::io::Error) -> RegistrationError {
    RegistrationError::Errno(error.raw_os_error().unwrap_or(Errno::IO.raw_os_error()))
}

/// Counts objects until they are destroyed, on whichever thread. Each holds a [`Mark`].
#[derive(Clone, Default)]
pub(super) struct Tally(Arc<Mark>);

#[derive(Clone, Default)]
pub(super) struct Mark {
    counted: Arc<()>,
}

impl Tally {
    pub fn mark(&self) -> Mark {
        Mark::clone(&self.0)
    }

    pub fn count(&self) -> u64 {
        Arc::strong_count(&self.0.counted) as u64 - 1
    }
}
