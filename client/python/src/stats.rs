//! A member's counts and its pending operations, as the records of `laneway/_stats.py`.

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::IntoPyDict;

use crate::gil;
use crate::peer::Peer;
use crate::session::Session;

pub fn stats<'py>(py: Python<'py>, session: &Session) -> PyResult<Bound<'py, PyAny>> {
    let stats = session.member.stats();
    let fields = [
        ("calls", stats.calls),
        ("sends", stats.sends),
        ("reads", stats.reads),
        ("writes", stats.writes),
        ("bytes_read", stats.bytes_read),
        ("bytes_written", stats.bytes_written),
        ("failures", stats.failures),
        ("timeouts", stats.timeouts),
        ("pending", stats.pending),
        ("exports", stats.exports),
        ("pool_bytes", stats.pool_bytes),
        ("copy_bytes", stats.copy_bytes),
    ];
    gil::calling_python(|| py.import("laneway._stats")?.call_method("Stats", (), Some(&fields.into_py_dict(py)?)))
}

pub fn pending<'py>(py: Python<'py>, session: &Arc<Session>) -> PyResult<Vec<Bound<'py, PyAny>>> {
    let pending = session.member.pending();
    gil::calling_python(|| {
        let class = py.import("laneway._stats")?.getattr("Pending")?;
        let record = |op: laneway::Pending| {
            let peer = op.peer.map(|peer| Peer::new(session, peer));
            class.call1((op.kind, peer, op.age.as_secs_f64(), op.bytes_moved, op.bytes_total, op.reason))
        };
        pending.into_iter().map(record).collect()
    })
}
