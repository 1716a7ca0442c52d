//! Blocking a thread on something that is polled: spinning briefly, then asleep.

use std::sync::{Arc, LazyLock};
use std::task::{Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

pub(crate) static SPIN: LazyLock<Duration> = LazyLock::new(laneway_ipc::default_spin);

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

thread_local! {
    static UNPARK: Waker = Arc::new(Unpark(thread::current())).into();
}

pub(crate) fn block_on<T>(poll: impl FnMut(&Waker) -> Poll<T>) -> T {
    block_for(Duration::MAX, poll).expect("the wait has no end")
}

/// `None` if `limit` passes first.
pub fn block_for<T>(limit: Duration, mut poll: impl FnMut(&Waker) -> Poll<T>) -> Option<T> {
    let start = Instant::now();
    loop {
        let waited = start.elapsed();
        let spinning = waited < *SPIN;
        match if spinning { poll(Waker::noop()) } else { UNPARK.with(&mut poll) } {
            Poll::Ready(value) => return Some(value),
            Poll::Pending if waited >= limit => return None,
            Poll::Pending if spinning => (0..16).for_each(|_| std::hint::spin_loop()),
            Poll::Pending if limit == Duration::MAX => thread::park(),
            Poll::Pending => thread::park_timeout(limit - waited),
        }
    }
}
