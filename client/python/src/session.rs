//! One membership, which every Python object that came from it keeps alive.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};

use laneway::internal::is_forked;
use pyo3::prelude::*;

use crate::errors::OrRaise;
use crate::wakers::Waiters;
use crate::{gil, lock, logging};

/// Locked only with the GIL held, so never during a fork.
static SESSIONS: Mutex<Vec<Weak<Session>>> = Mutex::new(Vec::new());

pub struct Session {
    pub member: laneway::Member,
    closed: AtomicBool,
    /// Those who wait for requests.
    pub servers: Arc<Waiters>,
    /// Dropped after `member`, which may add to it.
    returned: Arc<Returned>,
}

type Returned = Mutex<Vec<Box<dyn Send>>>;

/// Something of Python's that the library holds. The library drops it on any thread and under its lock, where no
/// Python code may run, so it is really dropped at the next [`Session::enter`].
pub struct Held<T: Send + 'static> {
    value: Option<T>,
    returned: Arc<Returned>,
}

impl<T: Send> Held<T> {
    pub fn get(&self) -> &T {
        self.value.as_ref().expect("it is taken only by drop")
    }
}

impl<T: Send> Drop for Held<T> {
    fn drop(&mut self) {
        lock(&self.returned).push(Box::new(self.value.take()));
    }
}

impl Session {
    pub fn new(member: laneway::Member) -> Arc<Self> {
        let session = Arc::new(Self {
            member,
            closed: AtomicBool::new(false),
            servers: Arc::default(),
            returned: Arc::default(),
        });
        let mut sessions = lock(&SESSIONS);
        sessions.retain(|other| other.strong_count() > 0);
        sessions.push(Arc::downgrade(&session));
        session
    }

    pub fn hold<T: Send>(&self, value: T) -> Held<T> {
        Held { value: Some(value), returned: self.returned.clone() }
    }

    pub fn is_forked(&self) -> bool {
        is_forked(&self.member)
    }

    /// Comes before any lock is taken: in a forked child, a thread that is gone may hold it.
    pub fn enter(&self, py: Python<'_>) -> PyResult<()> {
        if self.is_forked() {
            return self.check_open(py);
        }
        gil::stop_if_exiting(py);
        let returned = std::mem::take(&mut *lock(&self.returned));
        drop(returned);
        logging::flush(py)
    }

    /// [`Self::enter`], for what needs the membership.
    pub fn begin(&self, py: Python<'_>) -> PyResult<()> {
        self.enter(py)?;
        if self.is_closed_by_the_program() { self.check_open(py) } else { Ok(()) }
    }

    pub fn check_open(&self, py: Python<'_>) -> PyResult<()> {
        self.member.closed().map_or(Ok(()), Err).or_raise(py)
    }

    pub fn is_closed_by_the_program(&self) -> bool {
        self.closed.load(Ordering::Relaxed)
    }

    /// For a stream that has run dry: an end that the program did not ask for is an error.
    pub fn check_orderly_end(&self, py: Python<'_>) -> PyResult<()> {
        if self.is_closed_by_the_program() { Ok(()) } else { self.check_open(py) }
    }

    pub fn close(&self, py: Python<'_>) {
        if !self.is_forked() {
            self.closed.store(true, Ordering::Relaxed);
            gil::without_gil(py, || self.member.close());
            let _ = self.enter(py);
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if !self.is_closed_by_the_program() {
            Python::try_attach(|py| self.close(py));
        }
    }
}

/// Leaves every transport while the interpreter is still whole.
#[pyfunction]
pub fn at_exit(py: Python<'_>) {
    gil::begin_exit(py);
    let sessions = std::mem::take(&mut *lock(&SESSIONS));
    sessions.iter().filter_map(Weak::upgrade).for_each(|session| session.close(py));
}
