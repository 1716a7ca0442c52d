//! Blocking a thread on something that is polled: spinning briefly, then asleep.

use std::sync::{Arc, LazyLock};
use std::task::{Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use laneway_ipc::Spin;

pub(crate) static SPIN: LazyLock<Spin> = LazyLock::new(Spin::for_this_process);

/// For a poll by somebody who will poll again, and so needs no waking.
pub static NOBODY: &Waker = Waker::noop();

/// Whether it is [`NOBODY`].
pub fn is_nobody(waker: &Waker) -> bool {
    std::ptr::eq(waker, NOBODY)
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

thread_local! {
    static UNPARK: Waker = unpark_this_thread();
}

fn unpark_this_thread() -> Waker {
    Arc::new(Unpark(thread::current())).into()
}

pub(crate) fn block_on<T>(mut poll: impl FnMut(&Waker) -> Poll<T>) -> T {
    match poll(NOBODY) {
        Poll::Ready(value) => value,
        Poll::Pending => block_for(Duration::MAX, poll).expect("the wait has no end"),
    }
}

/// For what a poll has just found pending. `None` if `limit` passes first.
pub fn block_for<T>(limit: Duration, mut poll: impl FnMut(&Waker) -> Poll<T>) -> Option<T> {
    let spin = Spin { limit: SPIN.limit.min(limit), ..*SPIN };
    let start = Instant::now();
    while spin.goes_on(start, Instant::now()) {
        spin.relax();
        if let Poll::Ready(value) = poll(NOBODY) {
            return Some(value);
        }
    }
    // A thread's own is gone by the time that it runs `atexit` handlers and static destructors.
    let waker = UNPARK.try_with(Waker::clone).unwrap_or_else(|_| unpark_this_thread());
    loop {
        match (poll(&waker), limit.checked_sub(start.elapsed())) {
            (Poll::Ready(value), _) => return Some(value),
            (Poll::Pending, None) => return None,
            (Poll::Pending, _) if limit == Duration::MAX => thread::park(),
            (Poll::Pending, Some(left)) => thread::park_timeout(left),
        }
    }
}
