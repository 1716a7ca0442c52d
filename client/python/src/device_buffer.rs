//! GPU memory that has been registered. Its lock is taken only with the GIL held.

use std::sync::{Arc, Mutex};

use pyo3::prelude::*;
use pyo3::types::{PySlice, PyTuple};

use crate::errors::closed_buffer;
use crate::session::Session;
use crate::{args, lock};

/// A GPU's memory, from Member.register. It keeps its tensor alive, and a slice is a DeviceBuffer of the same bytes.
#[pyclass(frozen, module = "laneway")]
pub struct DeviceBuffer {
    open: Mutex<Option<laneway::DeviceBuffer>>,
    pub read_only: bool,
    session: Arc<Session>,
}

impl DeviceBuffer {
    pub fn new(session: &Arc<Session>, memory: laneway::DeviceBuffer, read_only: bool) -> Self {
        Self { open: Mutex::new(Some(memory)), read_only, session: session.clone() }
    }

    pub fn memory(&self) -> PyResult<laneway::DeviceBuffer> {
        lock(&self.open).clone().ok_or_else(closed_buffer)
    }
}

#[pymethods]
impl DeviceBuffer {
    /// Lets go of the tensor, once no slice, operation or export has it.
    fn close(&self, py: Python<'_>) {
        let memory = lock(&self.open).take();
        if self.session.is_forked() {
            return std::mem::forget(memory);
        }
        drop(memory);
        let _ = self.session.enter(py);
    }

    /// Whether close() has been called.
    #[getter]
    fn closed(&self) -> bool {
        lock(&self.open).is_none()
    }

    fn __enter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<'_, PyTuple>) {
        self.close(_exception.py());
    }

    fn __len__(&self) -> PyResult<usize> {
        Ok(self.memory()?.len())
    }

    fn __getitem__(&self, key: &Bound<'_, PyAny>) -> PyResult<Self> {
        let slice = key.cast::<PySlice>().map_err(|_| args::wrong_type(key, &"an index of GPU memory", "a slice"))?;
        let memory = self.memory()?;
        Ok(Self::new(&self.session, memory.slice(args::slice(slice, memory.len())?), self.read_only))
    }

    fn __repr__(&self) -> String {
        self.memory()
            .map_or_else(|_| "<DeviceBuffer, closed>".into(), |it| format!("<DeviceBuffer of {} bytes>", it.len()))
    }
}

impl Drop for DeviceBuffer {
    fn drop(&mut self) {
        Python::try_attach(|py| self.close(py));
    }
}
