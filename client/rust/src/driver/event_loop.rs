//! One iteration of the driver's loop, which is the same with an agent and without.

use std::io;
use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use laneway_protocol::Micros;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::locked::Locked;
use crate::shared::Shared;

/// How things stand after an iteration.
pub(super) struct Iteration {
    pub sleep_until: Option<Instant>,
    pub closed: bool,
    pub ring_is_full: bool,
    pub socket_is_full: bool,
}

/// Reads the ring, ends what is overdue, runs `exchange`, and passes on the lines for the log.
pub(super) fn iterate(shared: &Shared, exchange: impl FnOnce(&mut Locked, Micros)) -> Iteration {
    let mut warnings = Vec::new();
    let mut news = Vec::new();
    let iteration = shared.lock(|locked, now| {
        if let Some(error) = shared.threads.failure() {
            locked.endpoint.close(error, now);
        }
        locked.read_ring(now);
        locked.tick(now);
        exchange(locked, now);
        warnings.extend(std::iter::from_fn(|| locked.endpoint.poll_warning()));
        news.append(&mut locked.news);
        Iteration {
            sleep_until: shared.clock.instant(locked.prepare_to_sleep(now)),
            closed: locked.is_closed(),
            ring_is_full: locked.ring_is_full(),
            socket_is_full: locked.socket_is_full,
        }
    });
    if !warnings.is_empty() || !news.is_empty() {
        // A subscriber is the program's code, and may block.
        shared.threads.run(move || {
            for line in news {
                tracing::info!(target: "laneway", "{line}");
            }
            for warning in warnings {
                tracing::warn!(target: "laneway", "{warning}");
            }
        });
    }
    iteration
}

/// Keeps the deadlines for a while, with no agent. It breaks off when the member is closed.
pub(super) fn idle(shared: &Shared, duration: Duration) -> ControlFlow<()> {
    let end = Instant::now() + duration;
    loop {
        let iteration = iterate(shared, |_, _| {});
        if iteration.closed {
            return ControlFlow::Break(());
        }
        if Instant::now() >= end {
            return ControlFlow::Continue(());
        }
        let until = iteration.sleep_until.map_or(end, |until| until.min(end));
        // If this fails, the loop spins until the end, which is near.
        let _ = poll_until(&mut [PollFd::from_borrowed_fd(shared.threads.wake_up(), PollFlags::IN)], Some(until));
        shared.threads.clear_wake_up();
    }
}

pub(super) fn poll_until(fds: &mut [PollFd], until: Option<Instant>) -> io::Result<()> {
    let timeout = until.map(|until| until.saturating_duration_since(Instant::now()).min(Duration::from_secs(3600)));
    match poll(fds, timeout.and_then(|timeout| Timespec::try_from(timeout).ok()).as_ref()) {
        Ok(_) | Err(rustix::io::Errno::INTR) => Ok(()),
        Err(error) => Err(error.into()),
    }
}
