//! Numbers, times and ranges from Python, with errors that name the argument.

use std::fmt::Display;
use std::ops::Range;
use std::time::Duration;

use pyo3::exceptions::{PyOverflowError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyMemoryView, PySlice};

use crate::abi::has_buffer;

pub fn wrong_type(object: &Bound<'_, PyAny>, what: &dyn Display, wanted: &str) -> PyErr {
    let found = object.get_type().name().map_or_else(|_| "this".into(), |name| name.to_string());
    PyTypeError::new_err(format!("{what} must be {wanted}, not {found}"))
}

pub fn unsigned<T: TryFrom<u64>>(object: &Bound<'_, PyAny>, what: &str) -> PyResult<T> {
    let outside =
        || PyValueError::new_err(format!("{what} must be from 0 to 2**{} - 1, not {object}", 8 * size_of::<T>()));
    match object.extract::<u64>() {
        Ok(number) => T::try_from(number).map_err(|_| outside()),
        Err(error) if error.is_instance_of::<PyOverflowError>(object.py()) => Err(outside()),
        Err(_) => Err(wrong_type(object, &what, "an integer")),
    }
}

pub fn unsigned_or<T: TryFrom<u64>>(object: Option<&Bound<'_, PyAny>>, what: &str, default: T) -> PyResult<T> {
    object.map_or(Ok(default), |object| unsigned(object, what))
}

/// Infinity is [`Duration::MAX`].
pub fn seconds(object: Option<&Bound<'_, PyAny>>, what: &str) -> PyResult<Option<Duration>> {
    let Some(object) = object else { return Ok(None) };
    let seconds: f64 = object.extract().map_err(|_| wrong_type(object, &what, "a number of seconds"))?;
    if seconds.is_nan() || seconds < 0.0 {
        return Err(PyValueError::new_err(format!("{what} must be 0 or more seconds, or math.inf, not {object}")));
    }
    Ok(Some(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)))
}

pub fn slice(slice: &Bound<'_, PySlice>, len: usize) -> PyResult<Range<usize>> {
    let indices = slice.indices(len.cast_signed())?;
    if indices.step != 1 {
        return Err(PyValueError::new_err("a slice of a buffer must be contiguous, so it can have no step"));
    }
    Ok(indices.start.cast_unsigned()..indices.start.cast_unsigned() + indices.slicelength)
}

type Segment = (u64, u64, u64);
const ROWS: &str = "rows of three integers: remote offset, local offset and length";

pub fn ranges(object: &Bound<'_, PyAny>) -> PyResult<Vec<Segment>> {
    if has_buffer(object) {
        return table(&PyMemoryView::from(object)?);
    }
    if object.hasattr("__array__")? {
        return table(&PyMemoryView::from(&object.call_method0("__array__")?)?);
    }
    let row = |row: PyResult<Bound<'_, PyAny>>| {
        let row = row?;
        let [remote, local, len] = row
            .extract::<[Bound<'_, PyAny>; 3]>()
            .map_err(|_| PyValueError::new_err(format!("ranges must be {ROWS}, and one is {row}")))?;
        let number = |number| unsigned(number, "a number in ranges");
        Ok((number(&remote)?, number(&local)?, number(&len)?))
    };
    object.try_iter().map_err(|_| wrong_type(object, &"ranges", ROWS))?.map(row).collect()
}

fn table(view: &Bound<'_, PyMemoryView>) -> PyResult<Vec<Segment>> {
    let shape = view.getattr("shape")?;
    let format = view.getattr("format")?.extract::<String>()?;
    match shape.extract::<Vec<usize>>()?[..] {
        // An array that is made from no rows has neither their shape nor their type.
        [0] | [0, 3] => return Ok(Vec::new()),
        [_, 3] => {}
        _ => return Err(PyValueError::new_err(format!("ranges must be {ROWS}, and has the shape {shape}"))),
    }
    let native = if cfg!(target_endian = "little") { '<' } else { '>' };
    let code = format.trim_start_matches(['@', '=', native]);
    let size = view.getattr("itemsize")?.extract::<usize>()?;
    // This puts the rows in order, whatever the strides.
    let bytes = view.call_method0("tobytes")?.cast_into::<PyBytes>()?;
    match (code, size) {
        ("q" | "l" | "n", 8) => rows(bytes.as_bytes(), |word| i64::from_ne_bytes(word).try_into().ok()),
        ("Q" | "L" | "N", 8) => rows(bytes.as_bytes(), |word| Some(u64::from_ne_bytes(word))),
        ("i" | "l", 4) => rows(bytes.as_bytes(), |word| i32::from_ne_bytes(word).try_into().ok()),
        ("I" | "L", 4) => rows(bytes.as_bytes(), |word| Some(u32::from_ne_bytes(word).into())),
        _ => Err(PyTypeError::new_err(format!(
            "ranges must hold 32-bit or 64-bit integers in this machine's byte order, not the format {format:?}"
        ))),
    }
}

fn rows<const SIZE: usize>(bytes: &[u8], number: impl Fn([u8; SIZE]) -> Option<u64>) -> PyResult<Vec<Segment>> {
    let row = |(index, &[remote, local, len]): (usize, &[[u8; SIZE]; 3])| {
        let row = || Some((number(remote)?, number(local)?, number(len)?));
        row().ok_or_else(|| PyValueError::new_err(format!("row {index} of ranges has a negative number")))
    };
    bytes.as_chunks::<SIZE>().0.as_chunks::<3>().0.iter().enumerate().map(row).collect()
}
