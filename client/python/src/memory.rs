//! What a Python object is as a body, or as the local side of a transfer.

use std::ops::{Deref, DerefMut};

use laneway::internal::Foreign;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::{PyBytes, PyList, PyTuple};

use crate::abi::View;
use crate::buffer::{Buffer, Part};
use crate::device_buffer::DeviceBuffer;
use crate::session::{Held, Session};
use crate::view::view;

/// Bytes to copy from.
pub enum Bytes {
    Plain(PyBackedBytes),
    Pooled(laneway::Buffer),
    Viewed(View),
}

impl Bytes {
    pub fn of(object: &Bound<'_, PyAny>, what: &str) -> PyResult<Self> {
        if let Ok(bytes) = object.cast_exact::<PyBytes>() {
            Ok(Self::Plain(bytes.clone().into()))
        } else if let Ok(buffer) = object.cast::<Buffer>() {
            Ok(Self::Pooled(buffer.get().part()?.memory))
        } else {
            view(object, what).map(Self::Viewed)
        }
    }
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Plain(bytes) => bytes,
            Self::Pooled(buffer) => buffer,
            Self::Viewed(view) => view.bytes(),
        }
    }
}

/// Runs `send` on a body, which is bytes-like or a list of such, with the GIL released if it is long.
pub fn with_body<T: Send>(body: &Bound<'_, PyAny>, send: impl FnOnce(&[&[u8]]) -> T + Send) -> PyResult<T> {
    let run = |parts: &[&[u8]]| {
        let len = parts.iter().fold(0, |sum, part| part.len().saturating_add(sum));
        crate::gil::copying(body.py(), len, || send(parts))
    };
    if body.is_instance_of::<PyList>() || body.is_instance_of::<PyTuple>() {
        let parts = body.try_iter()?.map(|part| Bytes::of(&part?, "a part of the body"));
        let parts = parts.collect::<PyResult<Vec<_>>>()?;
        Ok(run(&parts.iter().map(Deref::deref).collect::<Vec<_>>()))
    } else {
        Ok(run(&[&Bytes::of(body, "the body")?]))
    }
}

/// The same, for what takes one part only.
pub fn with_joined_body<T: Send>(body: &Bound<'_, PyAny>, send: impl FnOnce(&[u8]) -> T + Send) -> PyResult<T> {
    with_body(body, |parts| if let [only] = parts { send(only) } else { send(&parts.concat()) })
}

pub enum Memory {
    Pooled(Part),
    Device(laneway::DeviceBuffer),
    Ordinary(Held<View>),
}

impl Memory {
    /// `filled` says that it will be written to. An array over a buffer from `alloc` counts as that buffer.
    pub fn of(object: &Bound<'_, PyAny>, what: &str, filled: bool, session: &Session) -> PyResult<Self> {
        let (memory, read_only) = if let Ok(buffer) = object.cast::<Buffer>() {
            (Self::Pooled(buffer.get().part()?), false)
        } else if let Ok(buffer) = object.cast::<DeviceBuffer>() {
            (Self::Device(buffer.get().memory()?), buffer.get().read_only)
        } else {
            let view = view(object, what)?;
            let read_only = view.is_read_only();
            (
                Part::find(session, view.bytes()).map_or_else(|| Self::Ordinary(session.hold(view)), Self::Pooled),
                read_only,
            )
        };
        if filled && read_only {
            return Err(PyValueError::new_err(format!("{what} is read-only, and would be written to")));
        }
        Ok(memory)
    }
}

impl Deref for Held<View> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.get().bytes()
    }
}

impl DerefMut for Held<View> {
    fn deref_mut(&mut self) -> &mut [u8] {
        self.get_mut().bytes_mut()
    }
}

impl From<Held<View>> for Foreign {
    fn from(view: Held<View>) -> Self {
        Self(Box::new(view))
    }
}
