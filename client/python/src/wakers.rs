//! Waking any number of threads and event loops, without the GIL.

use std::borrow::Cow;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::{Arc, Mutex, Weak};
use std::task::{Wake, Waker};

use laneway::internal::{NOBODY, is_nobody};
use pyo3::prelude::*;
use rustix::event::{EventfdFlags, eventfd};

use crate::lock;

/// All who wait for one thing. The library keeps one waker for it, and that is this.
#[derive(Default)]
pub struct Waiters(Mutex<(Vec<Waker>, Vec<Arc<DoorbellState>>)>);

impl Waiters {
    /// Adds a thread, and gives the waker to poll with.
    pub fn with(self: &Arc<Self>, thread: &Waker) -> Cow<'static, Waker> {
        let (threads, loops) = &mut *lock(&self.0);
        if is_nobody(thread) && loops.is_empty() {
            return Cow::Borrowed(NOBODY);
        }
        if !is_nobody(thread) && !threads.iter().any(|known| known.will_wake(thread)) {
            threads.push(thread.clone());
        }
        Cow::Owned(self.clone().into())
    }

    /// Adds an event loop, and gives the number that its doorbell will report.
    pub fn listen(&self, doorbell: &Doorbell) -> usize {
        let (_, loops) = &mut *lock(&self.0);
        if !loops.iter().any(|known| Arc::ptr_eq(known, &doorbell.0)) {
            loops.push(doorbell.0.clone());
        }
        self.number()
    }

    fn number(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }
}

impl Wake for Waiters {
    fn wake(self: Arc<Self>) {
        let (threads, loops) = std::mem::take(&mut *lock(&self.0));
        for thread in threads {
            thread.wake();
        }
        for doorbell in loops {
            let mut rung = lock(&doorbell.rung);
            rung.push(self.number());
            if rung.len() == 1 {
                doorbell.ring();
            }
        }
    }
}

struct DoorbellState {
    fd: OwnedFd,
    rung: Mutex<Vec<usize>>,
}

impl DoorbellState {
    fn ring(&self) {
        // It fails only if the counter is full, and then the loop is awake.
        let _ = rustix::io::write(&self.fd, &1u64.to_ne_bytes());
    }
}

/// It is only ever tried, since in a forked child a thread that is gone may hold it.
static DOORBELLS: Mutex<Vec<Weak<DoorbellState>>> = Mutex::new(Vec::new());

pub fn ring_every_doorbell() {
    let Ok(doorbells) = DOORBELLS.try_lock() else { return };
    for doorbell in doorbells.iter().filter_map(Weak::upgrade) {
        doorbell.ring();
    }
}

/// A file descriptor that an event loop watches.
#[pyclass(frozen, module = "laneway._native")]
pub struct Doorbell(Arc<DoorbellState>);

#[pymethods]
impl Doorbell {
    #[new]
    fn new() -> std::io::Result<Self> {
        let fd = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let state = Arc::new(DoorbellState { fd, rung: Mutex::default() });
        if let Ok(mut doorbells) = DOORBELLS.try_lock() {
            doorbells.retain(|other| other.strong_count() > 0);
            doorbells.push(Arc::downgrade(&state));
        }
        Ok(Self(state))
    }

    fn fileno(&self) -> RawFd {
        self.0.fd.as_raw_fd()
    }

    /// The numbers of what has been woken since the last call.
    fn take(&self) -> Vec<usize> {
        let _ = rustix::io::read(&self.0.fd, &mut [0; 8]);
        std::mem::take(&mut lock(&self.0.rung))
    }
}

/// Calls a coroutine function of `laneway/_asyncio.py`.
pub fn coroutine<'py>(name: &str, source: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    source.py().import("laneway._asyncio")?.call_method1(name, (source,))
}
