//! Memory from the pool. Its locks are taken only with the GIL held.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use pyo3::exceptions::{PyIndexError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBytes, PySlice, PyTuple, PyType};

use crate::errors::closed_buffer;
use crate::session::Session;
use crate::view::View;
use crate::{abi, args, gil, lock};

const DOC: &CStr = c"Memory that lanes reach with no copy, from Member.alloc.

numpy.frombuffer and torch.frombuffer wrap it, and a slice is a Buffer of the same bytes.";

struct Allocation {
    session: Arc<Session>,
    memory: laneway::Buffer,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        lock(&ALLOCATIONS).remove(&self.memory.as_ptr().addr());
    }
}

/// Of every member, by address, so that an array over one is known for what it is.
static ALLOCATIONS: Mutex<BTreeMap<usize, Weak<Allocation>>> = Mutex::new(BTreeMap::new());

/// Some of an allocation.
#[derive(Clone)]
#[pyclass(frozen)]
pub struct Part {
    allocation: Arc<Allocation>,
    pub memory: laneway::Buffer,
}

impl Part {
    pub fn whole(session: &Arc<Session>, memory: laneway::Buffer) -> Self {
        let allocation = Arc::new(Allocation { session: session.clone(), memory: memory.clone() });
        lock(&ALLOCATIONS).insert(memory.as_ptr().addr(), Arc::downgrade(&allocation));
        Self { allocation, memory }
    }

    /// The part that `bytes` are, if they lie in one of this member's allocations.
    pub fn find(session: &Session, bytes: &[u8]) -> Option<Self> {
        let address = bytes.as_ptr().addr();
        let allocation = lock(&ALLOCATIONS).range(..=address).next_back()?.1.upgrade()?;
        if !std::ptr::eq(&*allocation.session, session) {
            return None;
        }
        let start = address - allocation.memory.as_ptr().addr();
        allocation.memory.get(start..start + bytes.len())?;
        Some(Self { memory: allocation.memory.slice(start..start + bytes.len()), allocation })
    }

    pub fn slice(&self, range: Range<usize>) -> Self {
        Self { allocation: self.allocation.clone(), memory: self.memory.slice(range) }
    }

    pub fn into_buffer(self, py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
        class(py)?.call1((self,))
    }
}

/// `laneway.Buffer`.
pub fn class(py: Python<'_>) -> PyResult<&Bound<'_, PyType>> {
    static CLASS: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    Ok(CLASS.get_or_try_init(py, || abi::exporting_class::<Buffer>(py, DOC).map(Bound::unbind))?.bind(py))
}

/// The methods of `laneway.Buffer`.
#[pyclass(frozen, subclass, name = "BufferBase", module = "laneway._native")]
pub struct Buffer {
    open: Mutex<Option<Part>>,
    /// Some consumers, PyTorch among them, release their view at once and keep only this object.
    /// So bytes that have been viewed stay for as long as it does.
    pinned: OnceLock<Part>,
}

impl Buffer {
    pub fn part(&self) -> PyResult<Part> {
        lock(&self.open).clone().ok_or_else(closed_buffer)
    }
}

impl abi::Exporter for Buffer {
    fn pin(&self) -> PyResult<&[u8]> {
        let part = self.part()?;
        Ok(&self.pinned.get_or_init(|| part).memory)
    }
}

fn index(key: &Bound<'_, PyAny>, len: usize) -> PyResult<usize> {
    let index: isize = key.extract().map_err(|_| args::wrong_type(key, &"an index", "an integer or a slice"))?;
    let position = if index < 0 { len.checked_add_signed(index) } else { Some(index.cast_unsigned()) };
    position.filter(|&position| position < len).ok_or_else(|| PyIndexError::new_err("the index is outside the buffer"))
}

#[pymethods]
impl Buffer {
    #[new]
    #[pyo3(signature = (*args))]
    fn new(args: &Bound<'_, PyTuple>) -> PyResult<Self> {
        let part = args.get_item(0).ok().and_then(|part| Some(part.cast::<Part>().ok()?.get().clone()));
        let part = part.ok_or_else(|| PyTypeError::new_err("a Buffer comes from Member.alloc"))?;
        Ok(Self { open: Mutex::new(Some(part)), pinned: OnceLock::new() })
    }

    /// Lets go of the memory. It returns to the pool once no slice, view, operation or export has it.
    fn close(&self) {
        let part = lock(&self.open).take();
        drop(part);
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
        self.close();
    }

    fn __len__(&self) -> PyResult<usize> {
        Ok(self.part()?.memory.len())
    }

    fn __bytes__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        abi::copy_to_bytes(py, &self.part()?.memory)
    }

    fn __getitem__<'py>(&self, key: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let part = self.part()?;
        match key.cast::<PySlice>() {
            Ok(slice) => part.slice(args::slice(slice, part.memory.len())?).into_buffer(key.py()),
            Err(_) => Ok(part.memory[index(key, part.memory.len())?].into_pyobject(key.py())?.into_any()),
        }
    }

    fn __setitem__(&self, key: &Bound<'_, PyAny>, value: &Bound<'_, PyAny>) -> PyResult<()> {
        let memory = self.part()?.memory;
        let Ok(slice) = key.cast::<PySlice>() else {
            memory.write_at(index(key, memory.len())?, &[args::unsigned(value, "a byte")?]);
            return Ok(());
        };
        let range = args::slice(slice, memory.len())?;
        let write = |bytes: &[u8]| {
            if bytes.len() != range.len() {
                let message = format!("the value has {} bytes, and the slice {}", bytes.len(), range.len());
                return Err(PyValueError::new_err(message));
            }
            gil::copying(key.py(), bytes.len(), || memory.write_at(range.start, bytes));
            Ok(())
        };
        // A view of a Buffer would keep its memory for as long as the object.
        match value.cast::<Self>() {
            Ok(buffer) => write(&buffer.get().part()?.memory),
            Err(_) => write(View::of(value, &"the value", false)?.bytes()),
        }
    }

    fn __repr__(&self) -> String {
        self.part()
            .map_or_else(|_| "<Buffer, closed>".into(), |part| format!("<Buffer of {} bytes>", part.memory.len()))
    }
}
