//! The library's threads: how each is started, and the helpers that do what would hold up a deadline.
//!
//! No thread of the library's takes a signal, so the program may block one for `sigwait` at any time. A helper runs on
//! the processors that the joining thread had, and not on those of whichever thread happens to start it.

use std::any::Any;
use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread::JoinHandle;

use laneway_ipc::ForkGuard;
use laneway_protocol::memory::Disposer;
use laneway_protocol::{Error, ErrorKind};
use nix::sys::signal::{SigSet, SigmaskHow, Signal};
use rustix::event::{EventfdFlags, eventfd};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// So many that a few huge blocks do not hold up a new peer's slots.
const MOST_HELPERS: usize = 16;

/// Starts a thread that has every signal blocked from its first instruction.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    let mut blocked = SigSet::all();
    // A thread's own fault cannot wait, and blocking it would only skip the handler that reports it.
    for fault in [Signal::SIGSEGV, Signal::SIGBUS, Signal::SIGFPE, Signal::SIGILL] {
        blocked.remove(fault);
    }
    let before = blocked.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    let thread = std::thread::Builder::new().name(name.into()).spawn(work);
    before.thread_set_mask()?;
    thread
}

/// What a member is closed with after a panic.
pub(crate) fn panic_error(panic: &(dyn Any + Send)) -> Error {
    let text = panic.downcast_ref::<&str>().copied().or(panic.downcast_ref::<String>().map(String::as_str));
    let message = format!("this member was closed, because a thread of its own panicked: {}", text.unwrap_or("?"));
    Error::new(ErrorKind::Cancelled, message)
}

type Task = Box<dyn FnOnce() + Send>;

#[derive(Default)]
struct Queue {
    tasks: VecDeque<Task>,
    threads: usize,
}

/// One member's helper threads, which exist only while they have work, and the way to wake its driver.
pub(crate) struct Threads {
    queue: Mutex<Queue>,
    /// An eventfd that the driver sleeps on.
    wake_up: OwnedFd,
    /// Set when a helper has panicked. The driver then closes the member.
    failure: OnceLock<Error>,
    fork_guard: ForkGuard,
    /// `None` on a machine with more processors than a set holds.
    processors: Option<CpuSet>,
}

impl Threads {
    pub fn new() -> io::Result<Arc<Self>> {
        let wake_up = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Arc::new(Self {
            queue: Mutex::default(),
            wake_up,
            failure: OnceLock::new(),
            fork_guard: ForkGuard::here(),
            processors: sched_getaffinity(None).ok(),
        }))
    }

    #[inline]
    pub fn is_forked(&self) -> bool {
        self.fork_guard.is_forked()
    }

    pub fn wake_driver(&self) {
        // It fails only if the counter is full, and then the driver is awake.
        let _ = rustix::io::write(&self.wake_up, &1u64.to_ne_bytes());
    }

    /// Readable from [`Self::wake_driver`] until [`Self::clear_wake_up`].
    pub fn wake_up(&self) -> BorrowedFd<'_> {
        self.wake_up.as_fd()
    }

    pub fn clear_wake_up(&self) {
        let _ = rustix::io::read(&self.wake_up, &mut [0; 8]);
    }

    pub fn failure(&self) -> Option<Error> {
        self.failure.get().cloned()
    }

    fn queue(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs a task on a helper. It runs on this thread if no helper can be had, as in a forked child.
    pub fn run(self: &Arc<Self>, task: impl FnOnce() + Send + 'static) {
        if self.is_forked() {
            return task();
        }
        let mut queue = self.queue();
        queue.tasks.push_back(Box::new(task));
        if queue.threads == MOST_HELPERS {
            return;
        }
        let this = self.clone();
        if spawn("laneway-helper", move || this.work()).is_ok() {
            queue.threads += 1;
        } else if let Some(task) = queue.tasks.pop_back() {
            // Only its own task: another might need a lock that the caller holds.
            drop(queue);
            task();
        }
    }

    fn work(&self) {
        if let Some(processors) = &self.processors {
            // It fails if the pod has since been moved off all of them.
            let _ = sched_setaffinity(None, processors);
        }
        loop {
            let mut queue = self.queue();
            let Some(task) = queue.tasks.pop_front() else {
                queue.threads -= 1;
                return;
            };
            drop(queue);
            if let Err(panic) = catch_unwind(AssertUnwindSafe(task)) {
                self.failure.get_or_init(|| panic_error(&*panic));
                self.wake_driver();
            }
        }
    }

    pub fn disposer(self: &Arc<Self>) -> Disposer {
        let this = self.clone();
        Arc::new(move |value| this.run(|| drop(value)))
    }
}

#[cfg(test)]
mod tests {
    use rustix::event::{PollFd, PollFlags, poll};

    use super::*;

    #[test]
    fn a_helper_has_signals_blocked_and_its_starter_keeps_its_own_mask() {
        let (sender, mask) = std::sync::mpsc::channel();
        Threads::new().unwrap().run(move || sender.send(SigSet::thread_get_mask().unwrap()).unwrap());
        let mask = mask.recv().unwrap();
        assert!(mask.contains(Signal::SIGTERM) && mask.contains(Signal::SIGINT) && !mask.contains(Signal::SIGSEGV));
        assert!(!SigSet::thread_get_mask().unwrap().contains(Signal::SIGTERM));
    }

    #[test]
    fn a_helper_has_the_processors_of_the_join_though_its_starter_has_since_been_pinned() {
        let all = sched_getaffinity(None).unwrap();
        let threads = Threads::new().unwrap();
        let mut one = CpuSet::new();
        one.set(rustix::thread::sched_getcpu());
        sched_setaffinity(None, &one).unwrap();
        let (sender, processors) = std::sync::mpsc::channel();
        threads.run(move || sender.send(sched_getaffinity(None).unwrap()).unwrap());
        assert!(processors.recv().unwrap() == all);
    }

    #[test]
    fn a_helper_that_panics_wakes_the_driver_with_the_cause() {
        let threads = Threads::new().unwrap();
        threads.run(|| panic!("out of luck"));
        poll(&mut [PollFd::from_borrowed_fd(threads.wake_up(), PollFlags::IN)], None).unwrap();
        assert!(threads.failure().unwrap().message.contains("panicked: out of luck"));
    }
}
