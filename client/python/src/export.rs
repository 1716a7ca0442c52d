//! Memory that peers can reach.

use std::sync::{Arc, Mutex};

use laneway::internal::leave_to_expire;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBytes, PyTuple};

use crate::future::Future;
use crate::lock;
use crate::session::Session;

pub enum Exported {
    Pooled(laneway::Export),
    Device(laneway::Export<laneway::DeviceBuffer>),
}

/// Memory that peers can reach by its handle. A `with` block revokes it at its end, and waits for that.
///
/// Keep it for as long as peers need it: one without a `ttl` is revoked when it is dropped.
#[pyclass(frozen, module = "laneway")]
pub struct Export {
    /// Bytes to send to peers. They hold no key or address, and stay good through rebuilds and agent restarts.
    #[pyo3(get)]
    handle: Py<PyBytes>,
    /// Locked only with the GIL held.
    live: Mutex<Option<Exported>>,
    revocation: PyOnceLock<Py<Future>>,
    expires: bool,
    session: Arc<Session>,
}

impl Export {
    pub fn new(py: Python<'_>, session: &Arc<Session>, exported: Exported, expires: bool) -> Self {
        let handle = match &exported {
            Exported::Pooled(export) => PyBytes::new(py, export.handle()).unbind(),
            Exported::Device(export) => PyBytes::new(py, export.handle()).unbind(),
        };
        Self {
            handle,
            live: Mutex::new(Some(exported)),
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
            Py::new(
                py,
                match live {
                    Some(Exported::Pooled(export)) => {
                        Future::new(&self.session, laneway::internal::revoke(export, timeout))
                    }
                    Some(Exported::Device(export)) => {
                        Future::new(&self.session, laneway::internal::revoke(export, timeout))
                    }
                    None => {
                        return Err(pyo3::exceptions::PyMemoryError::new_err("the export's future could not be made"));
                    }
                },
            )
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
            Some(Exported::Pooled(export)) if self.expires => leave_to_expire(export),
            Some(Exported::Device(export)) if self.expires => leave_to_expire(export),
            _ => {}
        }
    }
}
