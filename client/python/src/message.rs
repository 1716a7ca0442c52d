//! A tagged message that has been received.

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::abi;
use crate::peer::Peer;
use crate::session::Session;

/// What a peer gave to Peer.send, or as the `notify` of a write.
#[pyclass(frozen, module = "laneway")]
pub struct Message {
    /// The whole tag, as it was sent.
    #[pyo3(get)]
    tag: u64,
    /// The body.
    #[pyo3(get)]
    body: Py<PyBytes>,
    /// The sender.
    #[pyo3(get)]
    peer: Peer,
}

impl Message {
    pub fn object<'py>(
        py: Python<'py>,
        session: &Arc<Session>,
        message: &laneway::Message,
    ) -> PyResult<Bound<'py, PyAny>> {
        let body = abi::copy_to_bytes(py, message.body())?.unbind();
        let message = Self { tag: message.tag(), body, peer: Peer::new(session, message.peer().clone()) };
        Ok(Bound::new(py, message)?.into_any())
    }
}

#[pymethods]
impl Message {
    fn __repr__(&self, py: Python<'_>) -> String {
        format!("<Message with tag {:#x}, {} bytes, from {}>", self.tag, self.body.as_bytes(py).len(), self.peer.peer)
    }
}
