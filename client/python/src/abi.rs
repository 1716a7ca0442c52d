//! The buffer protocol, in both directions.
//!
//! The stable ABI names `Py_buffer` only from Python 3.11, so PyO3 offers none of it to a wheel for 3.10. The layout
//! and the functions are the same there, and are declared here.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_void};
use std::fmt::Display;
use std::ptr;

use pyo3::PyClass;
use pyo3::exceptions::PyTypeError;
use pyo3::ffi::{self, PyObject};
use pyo3::prelude::*;
use pyo3::pyclass::boolean_struct::True;
use pyo3::types::{PyBytes, PyTuple, PyType};

use crate::gil;

const FORMAT: c_int = 0x4;
const STRIDES: c_int = 0x18;
const GET_BUFFER_SLOT: c_int = 1;
const RELEASE_BUFFER_SLOT: c_int = 2;

#[repr(C)]
struct RawView {
    buf: *mut c_void,
    obj: *mut PyObject,
    len: isize,
    item_size: isize,
    read_only: c_int,
    dimensions: c_int,
    format: *mut c_char,
    shape: *mut isize,
    strides: *mut isize,
    suboffsets: *mut isize,
    internal: *mut c_void,
}

unsafe extern "C" {
    fn PyObject_CheckBuffer(object: *mut PyObject) -> c_int;
    fn PyObject_GetBuffer(object: *mut PyObject, view: *mut RawView, flags: c_int) -> c_int;
    fn PyBuffer_Release(view: *mut RawView);
    fn PyBuffer_IsContiguous(view: *const RawView, order: c_char) -> c_int;
    fn PyBuffer_FillInfo(
        view: *mut RawView,
        owner: *mut PyObject,
        buf: *mut c_void,
        len: isize,
        read_only: c_int,
        flags: c_int,
    ) -> c_int;
}

pub fn has_buffer(object: &Bound<'_, PyAny>) -> bool {
    // SAFETY: the object is alive, and the thread attached.
    unsafe { PyObject_CheckBuffer(object.as_ptr()) != 0 }
}

/// A Python object's buffer, which can neither move nor be freed while this lives. Dropping it takes the GIL.
pub struct BufferView(Box<RawView>);

// SAFETY: the fields are only read, and the release attaches its thread.
unsafe impl Send for BufferView {}
// SAFETY: as above.
unsafe impl Sync for BufferView {}

impl BufferView {
    /// `what` names the argument in errors.
    pub fn of(object: &Bound<'_, PyAny>, what: &dyn Display) -> PyResult<Self> {
        // Some NumPy types, such as dates, have no format.
        let view = Self::get(object, STRIDES | FORMAT).or_else(|_| Self::get(object, STRIDES))?;
        let holds_objects = if view.0.format.is_null() {
            object.getattr("dtype").and_then(|dtype| dtype.getattr("hasobject")?.is_truthy()).unwrap_or(false)
        } else {
            // SAFETY: a format is a C string that lives as long as its view.
            let format = unsafe { CStr::from_ptr(view.0.format) }.to_bytes();
            // The names of fields stand between colons.
            format.split(|&byte| byte == b':').step_by(2).any(|codes| codes.contains(&b'O'))
        };
        if holds_objects {
            return Err(PyTypeError::new_err(format!("{what} holds Python objects, not plain data")));
        }
        Ok(view)
    }

    fn get(object: &Bound<'_, PyAny>, flags: c_int) -> PyResult<Self> {
        // It is boxed first, because an exporter may point its fields at each other.
        let mut raw = Box::<RawView>::new_zeroed();
        // SAFETY: the object is alive and the thread attached. Success fills the view.
        unsafe {
            match PyObject_GetBuffer(object.as_ptr(), raw.as_mut_ptr(), flags) {
                0 => Ok(Self(raw.assume_init())),
                _ => Err(PyErr::fetch(object.py())),
            }
        }
    }

    pub fn is_read_only(&self) -> bool {
        self.0.read_only != 0
    }

    /// `None` if its bytes do not lie in a row.
    pub fn bytes(&self) -> Option<*mut [u8]> {
        // SAFETY: the view has been filled, and the string has a first character.
        let is_contiguous = unsafe { PyBuffer_IsContiguous(&*self.0, c"C".as_ptr().read()) } != 0;
        is_contiguous.then(|| ptr::slice_from_raw_parts_mut(self.0.buf.cast(), self.0.len.cast_unsigned()))
    }
}

impl Drop for BufferView {
    fn drop(&mut self) {
        // SAFETY: the view was filled, is released once, and the thread is attached. Without an interpreter it leaks.
        Python::try_attach(|_| unsafe { PyBuffer_Release(&mut *self.0) });
    }
}

/// A `bytes`. A large one is filled with the GIL released.
pub fn copy_to_bytes<'py>(py: Python<'py>, source: &[u8]) -> PyResult<Bound<'py, PyBytes>> {
    // SAFETY: the thread is attached. The new object has room for `source`, and no other thread knows of it.
    unsafe {
        let new = ffi::PyBytes_FromStringAndSize(ptr::null(), source.len().cast_signed());
        let bytes = Bound::from_owned_ptr_or_err(py, new)?;
        let place = ffi::PyBytes_AsString(new).expose_provenance();
        gil::copying(py, source.len(), || {
            ptr::copy_nonoverlapping(source.as_ptr(), ptr::with_exposed_provenance_mut(place), source.len());
        });
        Ok(bytes.cast_into_unchecked())
    }
}

/// A class whose objects have bytes to export.
pub trait Exporter: PyClass<Frozen = True> + Sync {
    /// The bytes, which must then stay where they are for as long as the object lives.
    fn pin(&self) -> PyResult<&[u8]>;
}

/// `laneway.Buffer`: a subclass of `T` that exports its bytes.
pub fn exporting_class<'py, T: Exporter>(py: Python<'py>, doc: &'static CStr) -> PyResult<Bound<'py, PyType>> {
    unsafe extern "C" fn get<T: Exporter>(object: *mut PyObject, view: *mut RawView, flags: c_int) -> c_int {
        // SAFETY: Python calls this attached, with an instance of the class and a view to fill.
        // `pin` keeps the bytes for as long as the object lives, and the view refers to the object.
        Python::attach(|py| unsafe {
            match Bound::from_borrowed_ptr(py, object).cast_into_unchecked::<T>().get().pin() {
                Ok(bytes) => PyBuffer_FillInfo(
                    view,
                    object,
                    bytes.as_ptr().cast_mut().cast(),
                    bytes.len().cast_signed(),
                    0,
                    flags,
                ),
                Err(error) => {
                    error.restore(py);
                    (*view).obj = ptr::null_mut();
                    -1
                }
            }
        })
    }
    extern "C" fn release(_: *mut PyObject, _: *mut RawView) {}

    let slot = |slot, pfunc: *const c_void| ffi::PyType_Slot { slot, pfunc: pfunc.cast_mut() };
    let mut slots = [
        slot(GET_BUFFER_SLOT, get::<T> as _),
        slot(RELEASE_BUFFER_SLOT, release as _),
        slot(ffi::Py_tp_doc, doc.as_ptr().cast()),
        slot(0, ptr::null()),
    ];
    let name = c"laneway.Buffer".as_ptr();
    let mut spec = ffi::PyType_Spec { name, basicsize: 0, itemsize: 0, flags: 0, slots: slots.as_mut_ptr() };
    let bases = PyTuple::new(py, [py.get_type::<T>()])?;
    // SAFETY: the slots end with a zero, the name is static, and the result is a new reference to a type.
    unsafe {
        let class = ffi::PyType_FromSpecWithBases(&mut spec, bases.as_ptr());
        Ok(Bound::from_owned_ptr_or_err(py, class)?.cast_into_unchecked())
    }
}
