//! The library's log lines, for the logger `laneway` of Python's `logging`.
//!
//! The library's threads never take the GIL. So a line waits here until a thread of the program's calls into the
//! package, or wakes during a wait. Event loops are woken for it.

use std::fmt::{Debug, Write};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use pyo3::prelude::*;
use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Metadata, Subscriber, span};

use crate::{gil, wakers};

/// For a program that never comes to take them. Half of the room is kept for warnings.
const MOST_WAITING: usize = 1000;

/// It is only ever tried, since in a forked child a thread that is gone may hold it.
static LINES: Mutex<Vec<(Level, String)>> = Mutex::new(Vec::new());
static ANY_WAITING: AtomicBool = AtomicBool::new(false);

struct Queue;

impl Subscriber for Queue {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && *metadata.level() <= Level::INFO
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(LevelFilter::INFO)
    }

    fn event(&self, event: &Event<'_>) {
        let mut text = String::new();
        event.record(&mut |_: &Field, value: &dyn Debug| _ = write!(text, "{value:?}"));
        let level = *event.metadata().level();
        if let Ok(mut lines) = LINES.try_lock()
            && lines.len() < if level == Level::INFO { MOST_WAITING / 2 } else { MOST_WAITING }
        {
            lines.push((level, text));
        }
        ANY_WAITING.store(true, Ordering::Release);
        wakers::ring_every_doorbell();
    }

    // No span is enabled.
    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }
    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

/// This module has its own copy of `tracing`, so no other extension is affected.
pub fn install() {
    // It fails only if the module is imported again.
    let _ = tracing::subscriber::set_global_default(Queue);
}

/// Passes on the lines that wait. No lock may be held. A signal's handler can run meanwhile, and raise.
pub fn flush(py: Python<'_>) -> PyResult<()> {
    if !ANY_WAITING.load(Ordering::Relaxed) || !ANY_WAITING.swap(false, Ordering::Acquire) {
        return Ok(());
    }
    let lines = LINES.try_lock().map(|mut lines| std::mem::take(&mut *lines)).unwrap_or_default();
    for (level, text) in lines {
        let method = if level == Level::INFO { "info" } else { "warning" };
        let log = || py.import("logging")?.call_method1("getLogger", ("laneway",))?.call_method1(method, ("%s", text));
        gil::calling_python(log)?;
    }
    Ok(())
}

/// For an event loop that has been woken.
#[pyfunction]
pub fn flush_log(py: Python<'_>) -> PyResult<()> {
    flush(py)
}
