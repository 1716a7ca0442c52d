//! What a Python object is as a body, or as the memory of a transfer or an export.

use std::fmt::Display;
use std::ops::{Deref, Range};
use std::sync::Arc;

use laneway::internal::{self, Foreign};
use laneway_protocol::memory::{CopiedMemory, LocalMemory};
use laneway_protocol::{Error, copy};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::{PyBytes, PyList, PyTuple};

use crate::buffer::{Buffer, Part};
use crate::device_buffer::DeviceBuffer;
use crate::session::{Held, Session};
use crate::view::{View, read_only};

/// Bytes to copy from.
pub enum Bytes {
    Plain(PyBackedBytes),
    Pooled(laneway::Buffer),
    Viewed(View),
}

impl Bytes {
    pub fn of(object: &Bound<'_, PyAny>, what: &dyn Display) -> PyResult<Self> {
        if let Ok(bytes) = object.cast_exact::<PyBytes>() {
            Ok(Self::Plain(bytes.clone().into()))
        } else if let Ok(buffer) = object.cast::<Buffer>() {
            Ok(Self::Pooled(buffer.get().part()?.memory))
        } else {
            View::of(object, what, false).map(Self::Viewed)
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

pub fn is_list(object: &Bound<'_, PyAny>) -> bool {
    object.is_instance_of::<PyList>() || object.is_instance_of::<PyTuple>()
}

/// Converts each part of a list, under a name that has its index.
pub fn parts_of<T>(
    list: &Bound<'_, PyAny>,
    what: &str,
    convert: impl Fn(&Bound<'_, PyAny>, &dyn Display) -> PyResult<T>,
) -> PyResult<Vec<T>> {
    list.try_iter()?.enumerate().map(|(index, part)| convert(&part?, &format_args!("part {index} of {what}"))).collect()
}

/// Runs `send` on a body, which is bytes-like or a list of such, with the GIL released if it is long.
pub fn with_body<T: Send>(body: &Bound<'_, PyAny>, send: impl FnOnce(&[&[u8]]) -> T + Send) -> PyResult<T> {
    let run = |parts: &[&[u8]]| {
        let len = parts.iter().fold(0, |sum, part| part.len().saturating_add(sum));
        crate::gil::copying(body.py(), len, || send(parts))
    };
    if is_list(body) {
        let parts = parts_of(body, "the body", Bytes::of)?;
        Ok(run(&parts.iter().map(Deref::deref).collect::<Vec<_>>()))
    } else {
        Ok(run(&[&Bytes::of(body, &"the body")?]))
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
    pub fn of(object: &Bound<'_, PyAny>, what: &dyn Display, filled: bool, session: &Session) -> PyResult<Self> {
        if let Ok(buffer) = object.cast::<Buffer>() {
            return buffer.get().part().map(Self::Pooled);
        }
        if let Ok(buffer) = object.cast::<DeviceBuffer>() {
            let buffer = buffer.get();
            return if filled && buffer.read_only { Err(read_only(what)) } else { buffer.memory().map(Self::Device) };
        }
        let view = View::of(object, what, filled)?;
        Ok(Part::find(session, view.bytes()).map_or_else(|| Self::Ordinary(session.hold(view)), Self::Pooled))
    }

    fn into_local(self, session: &Session) -> LocalMemory {
        match self {
            Self::Pooled(part) => internal::into_local(&session.member, part.memory.clone()),
            Self::Device(memory) => internal::into_local(&session.member, memory),
            Self::Ordinary(view) => LocalMemory::Copied(Arc::new(view)),
        }
    }
}

/// The memory of a transfer or an export: one buffer, or a list of them.
pub fn bulk_memory(object: &Bound<'_, PyAny>, filled: bool, session: &Session) -> PyResult<Foreign> {
    let part = |object: &Bound<'_, PyAny>, what: &dyn Display| {
        Ok(Memory::of(object, what, filled, session)?.into_local(session))
    };
    let memory = if is_list(object) {
        LocalMemory::list(parts_of(object, "the list", part)?)
    } else {
        part(object, &"the buffer")?
    };
    Ok(Foreign(memory))
}

impl CopiedMemory for Held<View> {
    fn size(&self) -> usize {
        self.get().bytes().len()
    }

    fn gather(&self, ranges: &[Range<usize>], into: &mut [u8]) -> Result<(), Error> {
        copy::gather(self.get().bytes(), ranges, into);
        Ok(())
    }

    fn scatter(&self, ranges: &[Range<usize>], from: &[u8]) -> Result<(), Error> {
        for (range, place) in copy::places(ranges, 0) {
            self.get().write_at(range.start, &from[place]);
        }
        Ok(())
    }

    fn address(&self) -> Option<usize> {
        Some(self.get().bytes().as_ptr().addr())
    }

    fn is_plain(&self) -> bool {
        true
    }
}
