//! The bytes of a Python object, or advice on why it has none.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;

use crate::abi::{View, has_buffer};
use crate::args::wrong_type;
use crate::device_buffer::DeviceBuffer;

/// `what` names the argument in errors.
pub fn view(object: &Bound<'_, PyAny>, what: &str) -> PyResult<View> {
    if has_buffer(object) {
        return View::of(object, what);
    }
    let advice = if object.is_instance_of::<DeviceBuffer>() {
        "GPU memory moves only by read and write"
    } else if object.hasattr("__cuda_array_interface__").unwrap_or(true) {
        "give GPU memory to Member.register first"
    } else if object.hasattr("numpy")? {
        "pass tensor.numpy(), which shares its memory"
    } else {
        return Err(wrong_type(object, what, "a bytes-like object"));
    };
    Err(PyTypeError::new_err(format!("{what} must be a bytes-like object: {advice}")))
}
