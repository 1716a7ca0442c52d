//! The library's errors as the exceptions of `laneway/_errors.py`.

use laneway::ErrorKind;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

/// An error without the memory of its operation, to raise as often as it is asked for.
#[derive(Clone)]
pub struct Failure {
    pub kind: ErrorKind,
    pub message: String,
    pub may_have_run: bool,
    pub code: Option<u32>,
    pub bytes_moved: u64,
}

impl From<laneway::Error> for Failure {
    fn from(error: laneway::Error) -> Self {
        Self {
            kind: error.kind(),
            message: error.to_string(),
            may_have_run: error.may_have_run(),
            code: error.code(),
            bytes_moved: error.bytes_moved(),
        }
    }
}

impl Failure {
    pub fn new(kind: ErrorKind, message: String) -> Self {
        Self { kind, message, may_have_run: false, code: None, bytes_moved: 0 }
    }

    pub fn raise(&self, py: Python<'_>) -> PyErr {
        let exception = || {
            // Each class has the name of its kind.
            let class = py.import("laneway._errors")?.getattr(format!("{:?}", self.kind))?;
            let exception = class.call1((&self.message,))?;
            exception.setattr("may_have_run", self.may_have_run)?;
            exception.setattr("bytes_moved", self.bytes_moved)?;
            self.code.map_or(Ok(()), |code| exception.setattr("code", code))?;
            Ok(exception)
        };
        exception().map_or_else(|error| error, PyErr::from_value)
    }
}

pub fn closed_buffer() -> PyErr {
    PyValueError::new_err("the buffer is closed")
}

pub trait OrRaise<T> {
    fn or_raise(self, py: Python<'_>) -> PyResult<T>;
}

impl<T> OrRaise<T> for Result<T, laneway::Error> {
    fn or_raise(self, py: Python<'_>) -> PyResult<T> {
        self.map_err(|error| Failure::from(error).raise(py))
    }
}
