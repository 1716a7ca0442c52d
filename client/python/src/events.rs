//! News of peers.

use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker, ready};

use laneway::internal::NOBODY;
use pyo3::exceptions::PyStopAsyncIteration;
use pyo3::prelude::*;

use crate::peer::Peer;
use crate::session::Session;
use crate::wakers::{Doorbell, Waiters, coroutine};
use crate::{args, blocking, lock};

/// Something that happened to a peer.
#[pyclass(frozen, get_all, module = "laneway")]
pub struct Event {
    /// "ready", "draining" or "gone"; or "down" and "up" around a pause, which need no action.
    kind: &'static str,
    /// The peer.
    peer: Peer,
}

#[pymethods]
impl Event {
    fn __repr__(&self) -> String {
        format!("<Event: {} is {}>", self.peer.peer, self.kind)
    }
}

/// A member's events, for `for` or `async for`. They are kept until they are read.
#[pyclass(frozen, module = "laneway")]
pub struct Events {
    events: Mutex<laneway::Events>,
    waiters: Arc<Waiters>,
    session: Arc<Session>,
}

impl Events {
    pub fn new(session: &Arc<Session>) -> Self {
        Self { events: Mutex::new(session.member.events()), waiters: Arc::default(), session: session.clone() }
    }

    fn poll(&self, thread: &Waker) -> Poll<Option<Event>> {
        let waker = self.waiters.with(thread);
        loop {
            let (kind, peer) = match ready!(pin!(lock(&self.events).recv()).poll(&mut Context::from_waker(&waker))) {
                Some(laneway::Event::Ready(peer)) => ("ready", peer),
                Some(laneway::Event::Draining(peer)) => ("draining", peer),
                Some(laneway::Event::Gone(peer)) => ("gone", peer),
                Some(laneway::Event::Down(peer)) => ("down", peer),
                Some(laneway::Event::Up(peer)) => ("up", peer),
                Some(_) => continue,
                None => return Poll::Ready(None),
            };
            return Poll::Ready(Some(Event { kind, peer: Peer::new(&self.session, peer) }));
        }
    }

    fn item(&self, py: Python<'_>, event: Option<Event>) -> PyResult<Option<Event>> {
        if event.is_some() { Ok(event) } else { self.session.check_orderly_end(py).map(|()| None) }
    }
}

#[pymethods]
impl Events {
    /// The next event, or None if none comes within `timeout` seconds or there can be no more.
    #[pyo3(name = "poll", signature = (timeout=None), text_signature = "($self, timeout=0)")]
    fn next_within(&self, py: Python<'_>, timeout: Option<&Bound<'_, PyAny>>) -> PyResult<Option<Event>> {
        self.session.enter(py)?;
        let limit = args::seconds(timeout, "timeout")?.unwrap_or_default();
        blocking::wait_for(py, limit, |thread| self.poll(thread))?.map_or(Ok(None), |event| self.item(py, event))
    }

    fn __iter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    fn __next__(&self, py: Python<'_>) -> PyResult<Option<Event>> {
        self.session.enter(py)?;
        self.item(py, blocking::wait(py, |thread| self.poll(thread))?)
    }

    fn __aiter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    fn __anext__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        coroutine("next_item", this)
    }

    fn _try_next(&self, py: Python<'_>) -> PyResult<Option<Event>> {
        self.session.enter(py)?;
        let Poll::Ready(event) = self.poll(NOBODY) else { return Ok(None) };
        self.item(py, event)?.map(Some).ok_or_else(|| PyStopAsyncIteration::new_err(()))
    }

    fn _listen(&self, py: Python<'_>, doorbell: &Doorbell) -> PyResult<usize> {
        self.session.enter(py).map(|()| self.waiters.listen(doorbell))
    }
}
