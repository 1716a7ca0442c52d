//! Another member, and calling it.

use std::borrow::Cow;
use std::sync::Arc;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyMemoryView};

use crate::abi::has_buffer;
use crate::args;
use crate::future::{Destination, Future};
use crate::memory::{Memory, is_list, parts_of, with_body, with_joined_body};
use crate::session::Session;
use crate::view::View;

/// One incarnation of another member. Once that is gone its calls raise PeerGone, even if another has its rank.
#[derive(Clone)]
#[pyclass(frozen, module = "laneway")]
pub struct Peer {
    pub peer: laneway::Peer,
    pub session: Arc<Session>,
}

impl Peer {
    pub fn new(session: &Arc<Session>, peer: laneway::Peer) -> Self {
        Self { peer, session: session.clone() }
    }

    pub fn object<'py>(py: Python<'py>, session: &Arc<Session>, peer: &laneway::Peer) -> PyResult<Bound<'py, PyAny>> {
        Bound::new(py, Self::new(session, peer.clone())).map(Bound::into_any)
    }

    fn begin(&self, py: Python<'_>, timeout: Option<&Bound<'_, PyAny>>) -> PyResult<Cow<'_, laneway::Peer>> {
        self.session.begin(py)?;
        let timeout = args::seconds(timeout, "timeout")?;
        Ok(timeout.map_or(Cow::Borrowed(&self.peer), |timeout| Cow::Owned(self.peer.with_timeout(timeout))))
    }
}

#[pymethods]
impl Peer {
    /// This incarnation's id.
    #[getter]
    fn id(&self) -> u64 {
        self.peer.id().into()
    }

    /// What carries the lanes to it: "Verbs", "Tcp" or "Local". None if it has none, or the agent does not say.
    #[getter]
    fn provider(&self) -> Option<String> {
        self.peer.provider()
    }

    /// Its role.
    #[getter]
    fn role(&self) -> &str {
        self.peer.role()
    }

    /// Its rank within the role.
    #[getter]
    fn rank(&self) -> u32 {
        self.peer.rank()
    }

    /// Starts a call, which runs exactly once if it succeeds. Calls are unordered.
    ///
    /// `body` is bytes-like, a tensor or a list of such, and is copied before this returns. The result is the reply as bytes.
    /// With `into`, the reply is put at the start of that buffer, and the result is that part of it. For a
    /// tensor or a list, the result is the number of bytes.
    #[pyo3(signature = (op, body, *, into=None, timeout=None))]
    fn call(
        &self,
        op: &Bound<'_, PyAny>,
        body: &Bound<'_, PyAny>,
        into: Option<&Bound<'_, PyAny>>,
        timeout: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Future> {
        let peer = self.begin(op.py(), timeout)?;
        let op = args::unsigned(op, "op")?;
        let session = &self.session;
        let call = || Ok::<_, PyErr>(Future::new(session, with_body(body, |parts| peer.call_parts(op, parts))?));
        let Some(into) = into else { return call() };
        if is_list(into) {
            let parts = parts_of(into, "into", |part, what| Ok(session.hold(View::of(part, what, true)?)))?;
            return Ok(call()?.filling(Destination::Counted, Some(parts)));
        }
        match Memory::of(into, &"into", true, session)? {
            Memory::Pooled(part) => {
                let operation = with_body(body, |parts| peer.call_into(op, parts, part.memory.clone()))?;
                let destination = if has_buffer(into) { Destination::Pooled(part) } else { Destination::Counted };
                Ok(Future::new(session, operation).filling(destination, None))
            }
            Memory::Ordinary(view) if !has_buffer(into) => Ok(call()?.filling(Destination::Counted, Some(vec![view]))),
            Memory::Ordinary(view) => {
                // A view with a zero in its shape cannot be cast.
                let nothing = PyBytes::new(into.py(), b"").into_any();
                let bytes = PyMemoryView::from(if view.get().bytes().is_empty() { &nothing } else { into })?
                    .call_method1("cast", ("B",))?;
                Ok(call()?.filling(Destination::Ordinary(bytes.unbind()), Some(vec![view])))
            }
            Memory::Device(_) => {
                Err(PyTypeError::new_err("into cannot be GPU memory, which moves only by read and write"))
            }
        }
    }

    /// Sends a message for Member.recv. Messages to one peer arrive once and in order.
    ///
    /// `body` is copied before this returns. The future ends when the peer's library has the message.
    #[pyo3(signature = (tag, body, *, timeout=None))]
    fn send(
        &self,
        tag: &Bound<'_, PyAny>,
        body: &Bound<'_, PyAny>,
        timeout: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Future> {
        let peer = self.begin(tag.py(), timeout)?;
        let tag = args::unsigned(tag, "tag")?;
        Ok(Future::new(&self.session, with_joined_body(body, |body| peer.send(tag, body))?))
    }

    fn __eq__(&self, other: &Self) -> bool {
        self.id() == other.id()
    }

    fn __hash__(&self) -> u64 {
        self.id()
    }

    fn __repr__(&self) -> String {
        format!("<Peer {}, {}>", self.peer, self.peer.id())
    }
}
