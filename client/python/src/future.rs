//! An operation that many threads and tasks may wait for.

use std::mem::ManuallyDrop;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::task::{Poll, Waker, ready};
use std::time::Duration;

use laneway::internal::{self, Foreign, NOBODY};
use laneway::{ErrorKind, Operation};
use pyo3::exceptions::PyTimeoutError;
use pyo3::prelude::*;
use pyo3::types::PySlice;

use crate::buffer::Part;
use crate::errors::Failure;
use crate::session::{Held, Session};
use crate::view::View;
use crate::wakers::{Doorbell, Waiters, coroutine};
use crate::{abi, args, blocking, lock};

/// How an operation ended. It holds nothing of Python's.
pub enum Outcome {
    Nothing,
    Reply(laneway::Reply),
    Message(laneway::Message),
    Peer(laneway::Peer),
    /// This many bytes of the [`Destination`] hold the reply.
    Filled(usize),
    Failed(Failure),
}

macro_rules! outcome {
    ($($from:ty: $value:pat => $outcome:expr,)*) => {
        $(impl From<$from> for Outcome {
            fn from($value: $from) -> Self {
                $outcome
            }
        })*
    };
}

outcome! {
    (): () => Self::Nothing,
    laneway::Reply: reply => Self::Reply(reply),
    laneway::Message: message => Self::Message(message),
    laneway::Buffer: buffer => Self::Filled(buffer.len()),
    laneway::Peer: peer => Self::Peer(peer),
    Foreign: _ => Self::Nothing,
}

trait Running: Send {
    fn poll_ended(&self, waker: &Waker) -> Poll<bool>;
    fn bytes_moved(&self) -> u64;
    fn cancel(&self);
    fn detach(self: Box<Self>);
    /// It has ended.
    fn finish(self: Box<Self>) -> Outcome;
}

impl<T: Into<Outcome>> Running for Operation<T> {
    fn poll_ended(&self, waker: &Waker) -> Poll<bool> {
        internal::poll_ended(self, waker)
    }

    fn bytes_moved(&self) -> u64 {
        Operation::bytes_moved(self)
    }

    fn cancel(&self) {
        Operation::cancel(self);
    }

    fn detach(self: Box<Self>) {
        internal::detach(*self);
    }

    fn finish(self: Box<Self>) -> Outcome {
        self.wait().map_or_else(|error| Outcome::Failed(error.into()), Into::into)
    }
}

/// Makes the Python object for a message.
type ConvertMessage = for<'py> fn(Python<'py>, &Arc<Session>, &laneway::Message) -> PyResult<Bound<'py, PyAny>>;

/// Makes the Python object for a peer.
type ConvertPeer = for<'py> fn(Python<'py>, &Arc<Session>, &laneway::Peer) -> PyResult<Bound<'py, PyAny>>;

/// A call's `into`.
pub enum Destination {
    Pooled(Part),
    /// A `memoryview` of its bytes.
    Ordinary(Py<PyAny>),
    /// A tensor or a list, of which no part can be named in bytes. The result is the reply's length.
    Counted,
}

#[derive(Default)]
struct Progress {
    running: Option<Box<dyn Running>>,
    /// The parts of an ordinary destination, until the reply is in them.
    copy_to: Option<Vec<Held<View>>>,
    /// Set for a read or write. Once it has ended, this is how far it got.
    bytes_moved: Option<u64>,
    /// Until it has been made into a Python object.
    outcome: Option<Arc<Outcome>>,
}

impl Progress {
    fn finish(&mut self) {
        let Some(running) = self.running.take() else { return };
        self.bytes_moved = self.bytes_moved.map(|_| running.bytes_moved());
        self.outcome = Some(Arc::new(match (running.finish(), self.copy_to.take()) {
            (Outcome::Reply(reply), Some(parts)) => fill(&parts, &reply),
            (outcome, _) => outcome,
        }));
    }
}

fn fill(parts: &[Held<View>], reply: &[u8]) -> Outcome {
    let room: usize = parts.iter().map(|part| part.get().bytes().len()).sum();
    if reply.len() > room {
        let message = format!("the reply has {} bytes, and the buffer for it {room}", reply.len());
        return Outcome::Failed(Failure { may_have_run: true, ..Failure::new(ErrorKind::OutOfRange, message) });
    }
    let mut rest = reply;
    for part in parts.iter().map(Held::get) {
        let (front, back) = rest.split_at(rest.len().min(part.bytes().len()));
        part.write_at(0, front);
        rest = back;
    }
    Outcome::Filled(reply.len())
}

/// An operation that has started. Block on result(), or await it.
///
/// It goes on, and ends by its deadline, whether or not it is kept. Only a recv() is withdrawn when it is dropped.
#[pyclass(frozen, generic, weakref, module = "laneway")]
pub struct Future {
    /// A forked child leaves it alone.
    progress: ManuallyDrop<Mutex<Progress>>,
    waiters: Arc<Waiters>,
    value: OnceLock<Py<PyAny>>,
    destination: Option<Destination>,
    /// Set for a receive. The library keeps its result until that is asked for, so that no message is lost.
    receives: Option<ConvertMessage>,
    finds: Option<ConvertPeer>,
    session: Arc<Session>,
}

impl Future {
    pub fn new<T: Into<Outcome> + 'static>(session: &Arc<Session>, operation: Operation<T>) -> Self {
        let progress =
            ManuallyDrop::new(Mutex::new(Progress { running: Some(Box::new(operation)), ..Progress::default() }));
        Self {
            progress,
            waiters: Arc::default(),
            value: OnceLock::new(),
            destination: None,
            receives: None,
            finds: None,
            session: session.clone(),
        }
    }

    pub fn receiving(mut self, convert: ConvertMessage) -> Self {
        self.receives = Some(convert);
        self
    }

    pub fn finding(mut self, convert: ConvertPeer) -> Self {
        self.finds = Some(convert);
        self
    }

    pub fn transferring(self) -> Self {
        lock(&self.progress).bytes_moved = Some(0);
        self
    }

    pub fn filling(mut self, destination: Destination, copy_to: Option<Vec<Held<View>>>) -> Self {
        self.destination = Some(destination);
        lock(&self.progress).copy_to = copy_to;
        self
    }

    /// Tells whether it succeeded.
    fn poll(&self, thread: &Waker) -> Poll<bool> {
        // The library may wake the waiters from within, which takes only their own lock.
        let waker = self.waiters.with(thread);
        let mut progress = lock(&self.progress);
        if let Some(running) = &progress.running {
            let succeeded = ready!(running.poll_ended(&waker));
            if self.receives.is_some() {
                return Poll::Ready(succeeded);
            }
            progress.finish();
        }
        Poll::Ready(!matches!(progress.outcome.as_deref(), Some(Outcome::Failed(_))))
    }

    fn convert<'py>(&self, py: Python<'py>, outcome: &Outcome) -> PyResult<Bound<'py, PyAny>> {
        match (outcome, &self.destination) {
            (Outcome::Failed(failure), _) => Err(failure.raise(py)),
            (Outcome::Reply(reply), _) => abi::copy_to_bytes(py, reply).map(Bound::into_any),
            (Outcome::Message(message), _) => {
                self.receives.expect("only a receive gives a message")(py, &self.session, message)
            }
            (Outcome::Peer(peer), _) => self.finds.expect("only a search gives a peer")(py, &self.session, peer),
            (Outcome::Filled(len), Some(Destination::Counted)) => Ok(len.into_pyobject(py)?.into_any()),
            (Outcome::Filled(len), Some(Destination::Pooled(part))) => part.slice(0..*len).into_buffer(py),
            (Outcome::Filled(len), Some(Destination::Ordinary(object))) => {
                object.bind(py).get_item(PySlice::new(py, 0, len.cast_signed(), 1))
            }
            (Outcome::Nothing | Outcome::Filled(_), _) => Ok(py.None().into_bound(py)),
        }
    }
}

#[pymethods]
impl Future {
    /// Waits for the operation to end, and returns its result or raises its error.
    ///
    /// `timeout` ends only this wait, with the built-in TimeoutError: the operation goes on, and keeps its buffers.
    #[pyo3(signature = (timeout=None))]
    pub fn result(&self, py: Python<'_>, timeout: Option<&Bound<'_, PyAny>>) -> PyResult<Py<PyAny>> {
        self.session.enter(py)?;
        let limit = args::seconds(timeout, "timeout")?.unwrap_or(Duration::MAX);
        if blocking::wait_for(py, limit, |thread| self.poll(thread))?.is_none() {
            return Err(PyTimeoutError::new_err(format!("the operation has not ended after {limit:?}, and goes on")));
        }
        let outcome = {
            let mut progress = lock(&self.progress);
            progress.finish();
            progress.outcome.clone()
        };
        self.session.enter(py)?;
        if let Some(outcome) = outcome {
            let _ = self.value.set(self.convert(py, &outcome)?.unbind());
            lock(&self.progress).outcome = None;
        }
        Ok(self.value.get().expect("it is set before the outcome goes").clone_ref(py))
    }

    /// Whether the operation has ended, and so, unless its error is Unfenced, its buffers are the caller's again.
    fn done(&self, py: Python<'_>) -> PyResult<bool> {
        self.session.enter(py)?;
        let done = self.poll(NOBODY).is_ready();
        self.session.enter(py).map(|()| done)
    }

    /// How much of a read or write has been finished, in steps of at most 16 MiB.
    #[getter]
    fn bytes_moved(&self, py: Python<'_>) -> PyResult<u64> {
        self.session.enter(py)?;
        let progress = lock(&self.progress);
        Ok(progress.running.as_ref().map(|running| running.bytes_moved()).or(progress.bytes_moved).unwrap_or(0))
    }

    /// Has `callback(future)` called once the operation has ended: at once if it has, and else on a thread of the
    /// package's, which runs one callback at a time. The future is kept until then.
    fn add_done_callback(this: &Bound<'_, Self>, callback: &Bound<'_, PyAny>) -> PyResult<()> {
        if !callback.is_callable() {
            return Err(args::wrong_type(callback, &"the callback", "callable"));
        }
        let add =
            || this.py().import("laneway._asyncio")?.call_method1("add_done_callback", (this, callback)).map(drop);
        crate::gil::calling_python(add)
    }

    /// Asks for the operation to end with Cancelled. Its buffers stay in use until it has ended.
    fn cancel(&self, py: Python<'_>) -> PyResult<()> {
        self.session.enter(py)?;
        if let Some(running) = &lock(&self.progress).running {
            running.cancel();
        }
        Ok(())
    }

    /// A cancel for which nobody will take the result. A message that has been matched already goes back.
    fn _abandon(&self, py: Python<'_>) -> PyResult<()> {
        self.cancel(py)?;
        let mut progress = lock(&self.progress);
        if progress.running.take_if(|_| self.receives.is_some()).is_some() {
            let failure = Failure::new(ErrorKind::Cancelled, "the operation was cancelled".into());
            progress.outcome = Some(Arc::new(Outcome::Failed(failure)));
        }
        Ok(())
    }

    fn _listen(&self, py: Python<'_>, doorbell: &Doorbell) -> PyResult<usize> {
        self.session.enter(py).map(|()| self.waiters.listen(doorbell))
    }

    fn __await__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        coroutine("result", this)?.call_method0("__await__")
    }

    fn __repr__(&self, py: Python<'_>) -> String {
        format!("<Future, {}>", self.done(py).map_or("forked", |done| if done { "done" } else { "in progress" }))
    }
}

impl Drop for Future {
    fn drop(&mut self) {
        if !self.session.is_forked() {
            let progress = std::mem::take(self.progress.get_mut().unwrap_or_else(PoisonError::into_inner));
            if let Some(running) = progress.running.filter(|_| self.receives.is_none()) {
                running.detach();
            }
        }
    }
}

/// Waits until all have ended, or one of those that `enough` names: a success, a failure.
#[pyfunction]
pub fn wait(
    py: Python<'_>,
    futures: Vec<Bound<'_, Future>>,
    enough: (bool, bool),
    timeout: Option<&Bound<'_, PyAny>>,
) -> PyResult<()> {
    let mut pending: Vec<&Future> = futures.iter().map(Bound::get).rev().collect();
    pending.iter().try_for_each(|future| future.session.enter(py))?;
    let poll = |thread: &Waker| {
        let mut position = pending.len();
        while position > 0 {
            position -= 1;
            match pending[position].poll(thread) {
                Poll::Ready(succeeded) if [enough.1, enough.0][usize::from(succeeded)] => return Poll::Ready(()),
                Poll::Ready(_) => drop(pending.swap_remove(position)),
                // There is no use in being woken by the others.
                Poll::Pending if enough == (false, false) => break,
                Poll::Pending => {}
            }
        }
        if pending.is_empty() { Poll::Ready(()) } else { Poll::Pending }
    };
    blocking::wait_for(py, args::seconds(timeout, "timeout")?.unwrap_or(Duration::MAX), poll).map(drop)
}
