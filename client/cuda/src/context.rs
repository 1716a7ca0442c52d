//! A device's primary context, which frameworks allocate in, with a stream for Laneway's copies.

use std::ffi::{c_int, c_uint};
use std::ptr;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use crate::driver::{Device, Driver, Error, Handle, call};

/// Its work does not wait for the program's kernels on the default stream, nor they for it.
const STREAM_NON_BLOCKING: c_uint = 1;
/// Otherwise a graph that any thread is capturing forbids this one to wait for a stream, and is spoilt if it tries.
const CAPTURE_MODE_RELAXED: c_int = 2;
/// The pages count as pinned in every context.
const HOST_REGISTER_PORTABLE: c_uint = 1;

pub(crate) struct Context {
    pub driver: &'static Driver,
    pub device: Device,
    handle: Handle,
    pub stream: Handle,
    /// A forked child must not call the driver.
    process: u32,
}

// SAFETY: the driver's handles may be used from any thread, and by several at once.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    pub fn of(driver: &'static Driver, device: Device) -> Result<Arc<Self>, Error> {
        static IN_USE: Mutex<Vec<Weak<Context>>> = Mutex::new(Vec::new());
        let mut in_use = IN_USE.lock().unwrap_or_else(PoisonError::into_inner);
        in_use.retain(|context| context.strong_count() > 0);
        if let Some(known) = in_use.iter().filter_map(Weak::upgrade).find(|context| context.device == device) {
            return Ok(known);
        }
        let mut handle = ptr::null_mut();
        // SAFETY: the pointer is to a handle of ours.
        unsafe { call!(driver, cuDevicePrimaryCtxRetain(&mut handle, device)) }?;
        let mut context = Self { driver, device, handle, stream: ptr::null_mut(), process: std::process::id() };
        let mut stream = ptr::null_mut();
        // SAFETY: as above.
        context.enter(|| unsafe { call!(driver, cuStreamCreate(&mut stream, STREAM_NON_BLOCKING)) })?;
        context.stream = stream;
        let context = Arc::new(context);
        in_use.push(Arc::downgrade(&context));
        Ok(context)
    }

    /// Runs `work` with this context current, whichever was on this thread.
    pub fn enter<T>(&self, work: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
        if self.process != std::process::id() {
            return Err(Error("GPU memory cannot be used in a forked child".into()));
        }
        // SAFETY: the context is retained.
        unsafe { call!(self.driver, cuCtxPushCurrent_v2(self.handle)) }?;
        let mut mode = CAPTURE_MODE_RELAXED;
        // SAFETY: the pointer is to a number of ours.
        let mut exchange_mode = || unsafe { call!(self.driver, cuThreadExchangeStreamCaptureMode(&mut mode)) };
        let result = exchange_mode().and_then(|()| {
            let result = work();
            exchange_mode().and(result)
        });
        // SAFETY: it was pushed just now, and the pointer is to a handle of ours.
        let popped = unsafe { call!(self.driver, cuCtxPopCurrent_v2(&mut ptr::null_mut())) };
        result.and_then(|value| popped.map(|()| value))
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if self.process != std::process::id() {
            return;
        }
        // These fail only while the process exits.
        if !self.stream.is_null() {
            // SAFETY: the stream is ours, and idle.
            let _ = self.enter(|| unsafe { call!(self.driver, cuStreamDestroy_v2(self.stream)) });
        }
        // SAFETY: it was retained once.
        let _ = unsafe { call!(self.driver, cuDevicePrimaryCtxRelease_v2(self.device)) };
    }
}

/// Host memory that GPUs copy to and from by DMA, until this is dropped.
pub struct Pinned {
    context: Arc<Context>,
    address: usize,
}

impl Pinned {
    pub(crate) fn new(context: &Arc<Context>, pages: *mut [u8]) -> Result<Self, Error> {
        let driver = context.driver;
        // SAFETY: the driver only locks the pages, and refuses a range that is not mapped.
        context.enter(|| unsafe {
            call!(driver, cuMemHostRegister_v2(pages.cast(), pages.len(), HOST_REGISTER_PORTABLE))
        })?;
        Ok(Self { context: context.clone(), address: pages.expose_provenance() })
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let pages = ptr::with_exposed_provenance_mut(self.address);
        // SAFETY: that range was registered. This fails only while the process exits, or in a forked child.
        let _ = self.context.enter(|| unsafe { call!(self.context.driver, cuMemHostUnregister(pages)) });
    }
}
