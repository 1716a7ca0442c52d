//! Blocking a Python thread on something that is polled.

use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use laneway::internal::NOBODY;
use pyo3::prelude::*;

use crate::gil::without_gil;
use crate::logging;

/// How soon a wait notices Ctrl-C.
const SIGNAL_CHECK: Duration = Duration::from_millis(50);

/// Waits with the GIL released, and runs signal handlers. `None` if `limit` passes first.
pub fn wait_for<T: Send>(
    py: Python<'_>,
    limit: Duration,
    mut poll: impl FnMut(&Waker) -> Poll<T> + Send,
) -> PyResult<Option<T>> {
    if let Poll::Ready(value) = poll(NOBODY) {
        return Ok(Some(value));
    }
    let start = Instant::now();
    let mut left = limit;
    while !left.is_zero() {
        if let Some(value) = without_gil(py, || laneway::internal::block_for(left.min(SIGNAL_CHECK), &mut poll)) {
            return Ok(Some(value));
        }
        py.check_signals()?;
        logging::flush(py)?;
        left = limit.saturating_sub(start.elapsed());
    }
    Ok(None)
}

pub fn wait<T: Send>(py: Python<'_>, poll: impl FnMut(&Waker) -> Poll<T> + Send) -> PyResult<T> {
    Ok(wait_for(py, Duration::MAX, poll)?.expect("the wait has no end"))
}
