//! Memory that peers can reach.

use std::sync::{Arc, Mutex};

use laneway::internal::{self, Foreign};
use pyo3::exceptions::PyMemoryError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBytes, PyTuple};

use crate::future::Future;
use crate::lock;
use crate::session::Session;

/// Memory that peers can reach by its handle. A `with` block revokes it at its end, and waits for that.
///
/// Keep it for as long as peers need it: one without a `ttl` is revoked when it is dropped.
#[pyclass(frozen, module = "laneway")]
pub struct Export {
    /// Bytes to send to peers. They hold no key or address, and stay good through rebuilds and agent restarts.
    #[pyo3(get)]
    handle: Py<PyBytes>,
    /// Whether lanes reach all of it with no copy. If not, it is staged: this process copies it a piece at a time.
    #[pyo3(get)]
    zero_copy: bool,
    /// Locked only with the GIL held.
    live: Mutex<Option<laneway::Export<Foreign>>>,
    revocation: PyOnceLock<Py<Future>>,
    expires: bool,
    session: Arc<Session>,
}

impl Export {
    pub fn new(py: Python<'_>, session: &Arc<Session>, export: laneway::Export<Foreign>, expires: bool) -> Self {
        Self {
            handle: PyBytes::new(py, export.handle()).unbind(),
            zero_copy: export.zero_copy(),
            live: Mutex::new(Some(export)),
            revocation: PyOnceLock::new(),
            expires,
            session: session.clone(),
        }
    }
}

#[pymethods]
impl Export {
    /// Takes the memory back. Once the future has succeeded no peer can touch it, and transfers that had not finished
    /// fail with Revoked. A peer that does not answer is cut off within a second. Each call gives the same future.
    #[pyo3(signature = (*, timeout=None))]
    fn revoke(&self, py: Python<'_>, timeout: Option<&Bound<'_, PyAny>>) -> PyResult<Py<Future>> {
        self.session.enter(py)?;
        let timeout = crate::args::seconds(timeout, "timeout")?;
        let start = || {
            let live = lock(&self.live).take();
            let export = live.ok_or_else(|| PyMemoryError::new_err("the export's future could not be made"))?;
            Py::new(py, Future::new(&self.session, internal::revoke(export, timeout)))
        };
        Ok(self.revocation.get_or_try_init(py, start)?.clone_ref(py))
    }

    fn __enter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyTuple>) -> PyResult<()> {
        if self.session.is_forked() { Ok(()) } else { self.revoke(py, None)?.get().result(py, None).map(drop) }
    }
}

impl Drop for Export {
    fn drop(&mut self) {
        match lock(&self.live).take() {
            live if self.session.is_forked() => std::mem::forget(live),
            Some(export) if self.expires => internal::leave_to_expire(export),
            _ => {}
        }
    }
}
