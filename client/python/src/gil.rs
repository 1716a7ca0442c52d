//! Giving up the GIL, and getting it back.
//!
//! Python before 3.14 ends a thread that asks for the GIL during finalization with `pthread_exit`, which aborts the
//! process if it unwinds through Rust. So once the interpreter is exiting, a daemon thread that is in here stays here.

use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::{self, ThreadId};

use pyo3::prelude::*;

/// A shorter copy takes less time than handing the GIL over and back.
const LONG_COPY: usize = 256 << 10;

static EXITING: OnceLock<ThreadId> = OnceLock::new();
/// The threads that have seen no exit, and are waiting for the GIL.
static RETURNING: AtomicUsize = AtomicUsize::new(0);

fn is_left_behind() -> bool {
    EXITING.get().is_some_and(|exiting| *exiting != thread::current().id())
}

/// Keeps a daemon thread from seeing, and printing, the errors of members that the exit has closed.
pub fn stop_if_exiting(py: Python<'_>) {
    if is_left_behind() {
        without_gil(py, || {});
    }
}

pub fn without_gil<T: Send>(py: Python<'_>, work: impl FnOnce() -> T + Send) -> T {
    let result = py.detach(|| {
        let result = work();
        RETURNING.fetch_add(1, SeqCst);
        if is_left_behind() {
            RETURNING.fetch_sub(1, SeqCst);
            loop {
                thread::park();
            }
        }
        result
    });
    RETURNING.fetch_sub(1, SeqCst);
    result
}

/// For Python code that may give up the GIL while our frames are beneath it. An exit waits for it.
pub fn calling_python<T>(call: impl FnOnce() -> T) -> T {
    RETURNING.fetch_add(1, SeqCst);
    let result = call();
    RETURNING.fetch_sub(1, SeqCst);
    result
}

/// Runs `work`, which copies up to `len` bytes.
pub fn copying<T: Send>(py: Python<'_>, len: usize, work: impl FnOnce() -> T + Send) -> T {
    if len < LONG_COPY { work() } else { without_gil(py, work) }
}

/// From now on only this thread comes back from [`without_gil`].
pub fn begin_exit(py: Python<'_>) {
    EXITING.get_or_init(|| thread::current().id());
    std::sync::atomic::fence(SeqCst);
    py.detach(|| {
        while RETURNING.load(SeqCst) > 0 {
            thread::yield_now();
        }
    });
}

/// The threads that were counted do not exist in the child.
#[pyfunction]
pub fn after_fork() {
    RETURNING.store(0, SeqCst);
}
