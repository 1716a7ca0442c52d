//! A protection domain (PD). Each member has its own on each device, so no key of one member's reaches another's
//! memory.

use std::io;
use std::sync::Arc;

use rdma_sys as sys;

use super::context::Context;
use super::ffi::{Handle, warn_if_not_released};

pub(super) struct Pd {
    raw: Handle<sys::ibv_pd>,
    _context: Arc<Context>,
}

impl Pd {
    pub fn new(context: &Arc<Context>) -> io::Result<Self> {
        // SAFETY: the context is open.
        Ok(Self { raw: Handle::new(unsafe { sys::ibv_alloc_pd(context.raw()) })?, _context: Arc::clone(context) })
    }

    pub fn raw(&self) -> *mut sys::ibv_pd {
        self.raw.get()
    }
}

impl Drop for Pd {
    fn drop(&mut self) {
        // SAFETY: its registrations, windows and QPs hold references to it, so none is left.
        warn_if_not_released("a protection domain", unsafe { sys::ibv_dealloc_pd(self.raw.get()) });
    }
}
