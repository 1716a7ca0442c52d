//! Internal to Laneway: `laneway._native`, a thin binding of the `laneway` crate.
//!
//! The library's threads never take the GIL, and no Python code runs under any lock. So Python cannot stall a
//! deadline, and the interpreter can end or fork at any moment. The doc comments of classes and methods are their
//! docstrings.

mod abi;
mod args;
mod blocking;
mod buffer;
mod cuda;
mod device_buffer;
mod dlpack;
mod errors;
mod events;
mod export;
mod future;
mod gil;
mod logging;
mod member;
mod memory;
mod message;
mod peer;
mod requests;
mod session;
mod stats;
mod view;
mod wakers;

use std::sync::{Mutex, MutexGuard, PoisonError};

use pyo3::prelude::*;

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[pymodule]
mod _native {
    use super::*;
    #[pymodule_export]
    use super::{
        cuda::{dma_buf_of, pci_address},
        device_buffer::DeviceBuffer,
        events::{Event, Events},
        export::Export,
        future::{Future, wait},
        gil::after_fork,
        logging::flush_log,
        member::{Member, join},
        message::Message,
        peer::Peer,
        requests::{Request, Requests},
        session::at_exit,
        wakers::Doorbell,
    };

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        logging::install();
        module.add("Buffer", buffer::class(module.py())?)?;
        module.add("__version__", env!("CARGO_PKG_VERSION"))
    }
}
