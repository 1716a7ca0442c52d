//! The bytes of a tensor in the host's memory, by DLPack. The layouts and numbers are those of `dlpack.h`.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_void};
use std::fmt::Display;
use std::{ptr, slice};

use pyo3::exceptions::{PyException, PyTypeError, PyValueError};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::gil;

/// The CPU, and host memory that CUDA or ROCm has pinned.
const HOST_DEVICES: [i32; 3] = [1, 3, 11];
/// CUDA's own memory, and its managed memory.
const CUDA_DEVICES: [i32; 2] = [2, 13];
const READ_ONLY: u64 = 1;
const IS_COPIED: u64 = 2;

#[repr(C)]
struct Tensor {
    data: *mut u8,
    device_type: i32,
    device_id: i32,
    dimensions: i32,
    type_code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    /// In elements. Null means that they lie in a row.
    strides: *const i64,
    byte_offset: u64,
}

#[repr(C)]
struct VersionedTensor {
    major: u32,
    minor: u32,
    manager: *mut c_void,
    deleter: *mut c_void,
    flags: u64,
    tensor: Tensor,
}

/// A tensor whose memory stays for as long as this does.
pub struct HostTensor {
    /// It is never marked as used, so dropping it runs the producer's deleter.
    pub capsule: Py<PyAny>,
    /// `None` if its bytes do not lie in a row.
    pub bytes: Option<*mut [u8]>,
    pub is_read_only: bool,
}

pub fn is_tensor(object: &Bound<'_, PyAny>) -> PyResult<bool> {
    object.hasattr("__dlpack__")
}

/// `what` names the argument in errors.
pub fn host_tensor(object: &Bound<'_, PyAny>, what: &dyn Display) -> PyResult<HostTensor> {
    let capsule = gil::calling_python(|| check_device(object, what).and_then(|()| capsule(object, what)))?;
    // SAFETY: the thread is attached. A capsule of either name holds that structure, with a shape and any strides of
    // that many numbers, for as long as it lives. The fields after the version are read only if that is 1.
    unsafe {
        let pointer = |name: &CStr| {
            let is_named = ffi::PyCapsule_IsValid(capsule.as_ptr(), name.as_ptr()) != 0;
            is_named.then(|| ffi::PyCapsule_GetPointer(capsule.as_ptr(), name.as_ptr()))
        };
        let (tensor, flags) = match (pointer(c"dltensor_versioned"), pointer(c"dltensor")) {
            (Some(versioned), _) if versioned.cast::<u32>().read() == 1 => {
                let versioned = &*versioned.cast::<VersionedTensor>();
                (&versioned.tensor, versioned.flags)
            }
            (None, Some(plain)) => (&*plain.cast::<Tensor>(), 0),
            _ => return Err(PyTypeError::new_err(format!("{what} gives no DLPack tensor of version 1"))),
        };
        if !HOST_DEVICES.contains(&tensor.device_type) {
            return Err(unknown_device(object, what));
        }
        let numbers = |first: *const i64| match usize::try_from(tensor.dimensions) {
            Ok(count) if !first.is_null() => slice::from_raw_parts(first, count),
            _ => &[],
        };
        let bits = i64::from(tensor.bits) * i64::from(tensor.lanes);
        let len =
            count_in_a_row(numbers(tensor.shape), numbers(tensor.strides)).and_then(|count| count.checked_mul(bits));
        let start = tensor.data.wrapping_add(usize::try_from(tensor.byte_offset)?);
        let bytes = len
            .and_then(|bits| usize::try_from(bits).ok())
            .map(|bits| ptr::slice_from_raw_parts_mut(start, bits.div_ceil(8)));
        if tensor.data.is_null() && bytes.is_some_and(|bytes| !bytes.is_empty()) {
            return Err(PyValueError::new_err(format!(
                "{what} has no memory of its own: pass the local tensor that it wraps"
            )));
        }
        Ok(HostTensor { capsule: capsule.unbind(), bytes, is_read_only: flags & (READ_ONLY | IS_COPIED) != 0 })
    }
}

/// How many elements a tensor has, if they lie in a row. `strides` is in elements, or empty if they do.
pub fn count_in_a_row(shape: &[i64], strides: &[i64]) -> Option<i64> {
    if shape.contains(&0) {
        return Some(0);
    }
    let mut count = 1_i64;
    for (axis, &len) in shape.iter().enumerate().rev() {
        if len > 1 && strides.get(axis).is_some_and(|&stride| stride != count) {
            return None;
        }
        count = count.checked_mul(len)?;
    }
    Some(count)
}

fn check_device(object: &Bound<'_, PyAny>, what: &dyn Display) -> PyResult<()> {
    match object.call_method0("__dlpack_device__").and_then(|device| device.get_item(0)?.extract()) {
        Ok(kind) if HOST_DEVICES.contains(&kind) => Ok(()),
        Ok(kind) if CUDA_DEVICES.contains(&kind) => Err(on_a_gpu(what)),
        Err(error) if !error.is_instance_of::<PyException>(object.py()) => Err(error),
        _ => Err(unknown_device(object, what)),
    }
}

pub fn on_a_gpu(what: &dyn Display) -> PyErr {
    PyTypeError::new_err(format!("{what} is on a GPU: give it to Member.register first, and read or write the result"))
}

fn unknown_device(object: &Bound<'_, PyAny>, what: &dyn Display) -> PyErr {
    let device =
        object.getattr("device").map_or_else(|_| "an unknown device".into(), |name| format!("the device {name}"));
    PyTypeError::new_err(format!("{what} is on {device}, and only the CPU's memory and CUDA's can be used"))
}

fn capsule<'py>(object: &Bound<'py, PyAny>, what: &dyn Display) -> PyResult<Bound<'py, PyAny>> {
    let py = object.py();
    // PyTorch gives none for a tensor that requires grad, though its bytes are as good.
    let requires_grad = object.getattr_opt("requires_grad")?.map_or(Ok(false), |flag| flag.is_truthy())?;
    let object = if requires_grad { &object.call_method0("detach")? } else { object };
    let options = PyDict::new(py);
    options.set_item("max_version", (1, 0))?;
    let capsule = match object.call_method("__dlpack__", (), Some(&options)) {
        // A producer from before version 1 takes no such argument.
        Err(error) if error.is_instance_of::<PyTypeError>(py) => object.call_method0("__dlpack__"),
        capsule => capsule,
    };
    capsule.map_err(|error| match error.is_instance_of::<PyException>(py) {
        true => PyValueError::new_err(format!("{what} is no dense tensor of plain data: {}", error.value(py))),
        false => error,
    })
}
