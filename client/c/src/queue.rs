//! A member's completion queue, as a list of the tasks that have been woken. Its eventfd is readable while there are any.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::task::{Wake, Waker};
use std::time::Instant;

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) struct Queue {
    /// By their handles. The eventfd changes only under this lock.
    woken: Mutex<VecDeque<u64>>,
    eventfd: OwnedFd,
}

struct TaskWaker {
    queue: Weak<Queue>,
    task: u64,
}

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        if let Some(queue) = self.queue.upgrade() {
            queue.push(self.task);
        }
    }
}

impl Queue {
    pub fn new() -> io::Result<Arc<Self>> {
        let eventfd = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Arc::new(Self { woken: Mutex::default(), eventfd }))
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.eventfd.as_fd()
    }

    pub fn waker(self: &Arc<Self>, task: u64) -> Waker {
        Arc::new(TaskWaker { queue: Arc::downgrade(self), task }).into()
    }

    pub fn push(&self, task: u64) {
        let mut woken = lock(&self.woken);
        woken.push_back(task);
        if woken.len() == 1 {
            // The counter is zero, so there is room.
            let _ = rustix::io::write(&self.eventfd, &1_u64.to_ne_bytes());
        }
    }

    pub fn pop(&self) -> Option<u64> {
        let mut woken = lock(&self.woken);
        let task = woken.pop_front()?;
        if woken.is_empty() {
            let _ = rustix::io::read(&self.eventfd, &mut [0; 8]);
        }
        Some(task)
    }

    /// Returns when a task has been woken, at the deadline, or after a signal.
    pub fn wait(&self, deadline: Option<Instant>) {
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let left = left.and_then(|left| Timespec::try_from(left).ok());
        let _ = poll(&mut [PollFd::new(&self.eventfd, PollFlags::IN)], left.as_ref());
    }
}
