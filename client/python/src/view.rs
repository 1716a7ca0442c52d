//! The bytes of a Python object, or advice on why it has none.
#![allow(unsafe_code)]

use std::fmt::Display;
use std::{ptr, slice};

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;

use crate::abi::{BufferView, has_buffer};
use crate::args::wrong_type;
use crate::device_buffer::DeviceBuffer;
use crate::dlpack;

/// Contiguous bytes of a Python object, which stay where they are while this lives. Other threads may change them, as
/// with any buffer that Python hands to a system call.
///
/// Dropping it takes the GIL. To give one to the library, see [`Held`](crate::session::Held).
pub struct View {
    bytes: *mut [u8],
    is_writable: bool,
    _owner: Owner,
}

#[expect(dead_code, reason = "they are only kept")]
enum Owner {
    Buffer(BufferView),
    Capsule(Py<PyAny>),
}

// SAFETY: the bytes belong to the owner, which may be on any thread.
unsafe impl Send for View {}
// SAFETY: as above, and they are changed only through raw pointers.
unsafe impl Sync for View {}

impl View {
    /// `what` names the argument in errors, and `filled` says that it will be written to.
    pub fn of(object: &Bound<'_, PyAny>, what: &dyn Display, filled: bool) -> PyResult<Self> {
        let (bytes, is_read_only, owner, contiguous_copy) = if has_buffer(object) {
            let view = BufferView::of(object, what)?;
            (view.bytes(), view.is_read_only(), Owner::Buffer(view), "numpy.ascontiguousarray(array)")
        } else if dlpack::is_tensor(object)? {
            let tensor = dlpack::host_tensor(object, what)?;
            (tensor.bytes, tensor.is_read_only, Owner::Capsule(tensor.capsule), "tensor.contiguous()")
        } else if object.is_instance_of::<DeviceBuffer>() {
            return Err(PyTypeError::new_err(format!("{what} is GPU memory, which moves only by read and write")));
        } else if object.hasattr("__cuda_array_interface__").unwrap_or(true) {
            return Err(dlpack::on_a_gpu(what));
        } else {
            return Err(wrong_type(object, what, "a bytes-like object or a tensor"));
        };
        if filled && is_read_only {
            return Err(read_only(what));
        }
        let Some(bytes) = bytes else {
            return Err(PyValueError::new_err(match filled {
                true => format!(
                    "{what} is not C-contiguous, and would be written to: have a contiguous one of its shape filled, \
                     and then copy that into it"
                ),
                false => format!("{what} is not C-contiguous: pass {contiguous_copy}"),
            }));
        };
        let bytes = if bytes.is_empty() { ptr::slice_from_raw_parts_mut(ptr::dangling_mut(), 0) } else { bytes };
        Ok(Self { bytes, is_writable: filled, _owner: owner })
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the owner keeps that many bytes in a row.
        unsafe { slice::from_raw_parts(self.bytes.cast(), self.bytes.len()) }
    }

    /// # Panics
    /// If they do not fit, or the view was not made to be filled.
    pub fn write_at(&self, offset: usize, bytes: &[u8]) {
        assert!(self.is_writable && offset <= self.bytes.len() && bytes.len() <= self.bytes.len() - offset);
        // SAFETY: the range lies in memory that may be written, as just checked, and this copy allows an overlap.
        unsafe { laneway_ipc::memcpy::copy(bytes.as_ptr(), self.bytes.cast::<u8>().add(offset), bytes.len()) };
    }
}

pub fn read_only(what: &dyn Display) -> PyErr {
    PyValueError::new_err(format!("{what} is read-only, and would be written to"))
}
