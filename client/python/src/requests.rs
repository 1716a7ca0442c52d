//! Serving the calls of peers.

use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};

use laneway::internal::NOBODY;
use pyo3::exceptions::{PyStopAsyncIteration, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList};

use crate::errors::OrRaise;
use crate::memory::with_body;
use crate::peer::Peer;
use crate::session::Session;
use crate::wakers::{Doorbell, coroutine};
use crate::{abi, args, blocking, lock};

/// The requests to a member, for `for` or `async for`. Any number of threads and tasks may take from it.
///
/// It ends when the member is closed or has drained, and raises if the membership ends for another reason.
#[pyclass(frozen, generic, module = "laneway")]
pub struct Requests {
    requests: laneway::Requests,
    /// If set, it gives lists of up to this many.
    batch: Option<usize>,
    session: Arc<Session>,
}

impl Requests {
    pub fn new(session: &Arc<Session>, batch: Option<usize>) -> Self {
        Self { requests: session.member.requests(), batch, session: session.clone() }
    }

    fn poll(&self, thread: &Waker) -> Poll<Option<laneway::Request>> {
        pin!(self.requests.recv()).poll(&mut Context::from_waker(&self.session.servers.with(thread)))
    }

    /// `None` at the end.
    fn item<'py>(&self, py: Python<'py>, first: Option<laneway::Request>) -> PyResult<Option<Bound<'py, PyAny>>> {
        let Some(first) = first else { return self.session.check_orderly_end(py).map(|()| None) };
        let wrap = |request| Request::new(py, &self.session, request);
        let Some(limit) = self.batch else { return Ok(Some(Bound::new(py, wrap(first)?)?.into_any())) };
        let waiting = std::iter::from_fn(|| if let Poll::Ready(next) = self.poll(NOBODY) { next } else { None });
        let batch = [first].into_iter().chain(waiting).take(limit).map(wrap).collect::<PyResult<Vec<_>>>()?;
        Ok(Some(PyList::new(py, batch)?.into_any()))
    }
}

#[pymethods]
impl Requests {
    /// The same requests in lists: each waits for one, and adds those that have arrived already, up to `limit`.
    fn batches(&self, limit: &Bound<'_, PyAny>) -> PyResult<Self> {
        match args::unsigned(limit, "limit")? {
            0 => Err(PyValueError::new_err("limit must be at least 1")),
            limit => Ok(Self::new(&self.session, Some(limit))),
        }
    }

    /// The next request, or None if none comes within `timeout` seconds or there can be no more.
    #[pyo3(name = "poll", signature = (timeout=None), text_signature = "($self, timeout=0)")]
    fn next_within<'py>(
        &self,
        py: Python<'py>,
        timeout: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        self.session.enter(py)?;
        let limit = args::seconds(timeout, "timeout")?.unwrap_or_default();
        blocking::wait_for(py, limit, |thread| self.poll(thread))?.map_or(Ok(None), |first| self.item(py, first))
    }

    fn __iter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    fn __next__<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        self.session.enter(py)?;
        self.item(py, blocking::wait(py, |thread| self.poll(thread))?)
    }

    fn __aiter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    fn __anext__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        coroutine("next_item", this)
    }

    fn _try_next<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        self.session.enter(py)?;
        let Poll::Ready(first) = self.poll(NOBODY) else { return Ok(None) };
        self.item(py, first)?.map(Some).ok_or_else(|| PyStopAsyncIteration::new_err(()))
    }

    fn _listen(&self, py: Python<'_>, doorbell: &Doorbell) -> PyResult<usize> {
        self.session.enter(py).map(|()| self.session.servers.listen(doorbell))
    }
}

/// One call from a peer. Answer it from any thread, now or later. If it is dropped, the call fails with Remote.
#[pyclass(frozen, module = "laneway")]
pub struct Request {
    /// The operation that the caller named.
    #[pyo3(get)]
    op: u32,
    /// The body.
    #[pyo3(get)]
    body: Py<PyBytes>,
    /// Dropped before `peer`, which may be the last to hold the membership.
    unanswered: Mutex<Option<laneway::Request>>,
    /// The caller, which may be called back.
    #[pyo3(get)]
    peer: Peer,
}

impl Request {
    fn new(py: Python<'_>, session: &Arc<Session>, request: laneway::Request) -> PyResult<Self> {
        let body = abi::copy_to_bytes(py, request.body())?.unbind();
        let peer = Peer::new(session, request.peer().clone());
        Ok(Self { op: request.op(), body, peer, unanswered: Mutex::new(Some(request)) })
    }

    fn take(&self) -> PyResult<laneway::Request> {
        lock(&self.unanswered).take().ok_or_else(|| PyValueError::new_err("the request has been answered already"))
    }
}

#[pymethods]
impl Request {
    /// Answers with a copy of `body`, which is bytes-like or a list of such. It never waits.
    fn reply(&self, body: &Bound<'_, PyAny>) -> PyResult<()> {
        self.peer.session.enter(body.py())?;
        with_body(body, |parts| self.take().map(|request| request.reply_parts(parts)))??.or_raise(body.py())
    }

    /// Fails the call with Remote, which carries `code` and `text`.
    fn fail(&self, code: &Bound<'_, PyAny>, text: &str) -> PyResult<()> {
        self.peer.session.enter(code.py())?;
        let code = args::unsigned(code, "code")?;
        self.take().map(|request| request.fail(code, text))
    }

    fn __repr__(&self, py: Python<'_>) -> String {
        format!("<Request with op {}, {} bytes, from {}>", self.op, self.body.as_bytes(py).len(), self.peer.peer)
    }
}
