//! What the caches of memory regions and of memory windows share: counting their objects, and remembering a failure.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use laneway_engine::ConnectionId;
use laneway_engine::provider::{Completion, Outcome};
use laneway_ipc::bulk::RegistrationError;
use rustix::io::Errno;

/// A blocking task's failure. It answers those who waited and keeps the task from being repeated at once. It soon
/// expires, because its cause may pass.
#[derive(Clone, Copy, Debug)]
pub(super) struct RecentFailure {
    pub error: RegistrationError,
    expires: Instant,
}

impl RecentFailure {
    pub fn new(error: RegistrationError) -> Self {
        Self { error, expires: Instant::now() + Duration::from_secs(1) }
    }

    pub fn is_current(&self) -> bool {
        Instant::now() < self.expires
    }
}

pub(super) fn registration_error(error: &io::Error) -> RegistrationError {
    RegistrationError::Errno(error.raw_os_error().unwrap_or(Errno::IO.raw_os_error()))
}

/// Tells the connections that waited for a blocking task to ask again.
pub(super) fn notify(waiting: BTreeSet<ConnectionId>, completions: &mut Vec<Completion>) {
    completions.extend(waiting.into_iter().map(|connection| Completion { connection, outcome: Outcome::Registered }));
}

/// Counts objects from when they are asked for until they are destroyed, on whichever thread. Each holds a [`Counted`].
#[derive(Default)]
pub(super) struct Counter(Arc<()>);

pub(super) struct Counted {
    _counter: Arc<()>,
}

impl Counter {
    pub fn add(&self) -> Counted {
        Counted { _counter: Arc::clone(&self.0) }
    }

    pub fn count(&self) -> u64 {
        Arc::strong_count(&self.0) as u64 - 1
    }
}
