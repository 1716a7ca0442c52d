//! The plugin's entry points, and the functions that `cpp/engine.cpp` calls. No panic leaves them.
//!
//! Their pointers come from NIXL through the shim, which only hands back what it was given here, and only while it lives.
#![allow(unsafe_code)]

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;

use laneway_ipc::ForkGuard;
use laneway_ipc::bulk::Direction;

use crate::backend::{Backend, Request};
use crate::plan::Descriptor;
use crate::region::RegionId;
use crate::status::Status;
use crate::version;

/// Of a `std::string` that outlasts the call, or of a slice of ours that does.
#[derive(Clone, Copy)]
#[repr(C)]
struct Bytes<'a> {
    start: *const u8,
    len: usize,
    _lifetime: std::marker::PhantomData<&'a [u8]>,
}

impl<'a> Bytes<'a> {
    fn new(bytes: &'a [u8]) -> Self {
        Self { start: bytes.as_ptr(), len: bytes.len(), _lifetime: std::marker::PhantomData }
    }

    fn get(self) -> &'a [u8] {
        // SAFETY: there are that many bytes, for as long as the call lasts.
        unsafe { laneway_ffi::slice(self.start, self.len) }.unwrap_or_default()
    }
}

type PutBytes = extern "C" fn(*mut c_void, Bytes);
type PutNotification = extern "C" fn(*mut c_void, Bytes, Bytes);
type Out<'a, T> = &'a mut MaybeUninit<T>;

/// NIXL's request handle.
struct RequestHandle {
    request: Request,
    process: ForkGuard,
}

fn guard(work: impl FnOnce() -> Result<(), Status>) -> Status {
    match catch_unwind(AssertUnwindSafe(work)) {
        Ok(result) => result.err().unwrap_or(Status::Success),
        Err(panic) => Status::Backend.logged(laneway_ffi::panic_text(&*panic)),
    }
}

fn with(backend: &Backend, work: impl FnOnce() -> Result<(), Status>) -> Status {
    guard(|| backend.session.check_process().and_then(|()| work()))
}

unsafe extern "C" {
    /// A `nixlBackendPlugin`.
    static laneway_nixl_plugin: c_void;
}

#[unsafe(no_mangle)]
extern "C" fn nixl_plugin_init() -> *const c_void {
    let status = guard(|| {
        laneway_ffi::log_to_stderr();
        version::check().map_err(|why| Status::NotSupported.logged(why))
    });
    if status == Status::Success { &raw const laneway_nixl_plugin } else { ptr::null() }
}

#[unsafe(no_mangle)]
extern "C" fn nixl_plugin_fini() {}

#[unsafe(no_mangle)]
extern "C" fn laneway_nixl_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

#[unsafe(no_mangle)]
extern "C" fn laneway_nixl_create(agent: Bytes, staging: Bytes) -> Option<Box<Backend>> {
    let mut created = None;
    guard(|| Backend::new(agent.get(), staging.get()).map(|backend| created = Some(Box::new(backend))));
    created
}

#[unsafe(no_mangle)]
extern "C" fn laneway_nixl_destroy(backend: Option<Box<Backend>>) {
    guard(|| {
        match backend {
            Some(backend) if backend.session.is_forked() => std::mem::forget(backend),
            Some(backend) => backend.close(),
            None => {}
        }
        Ok(())
    });
}

#[unsafe(no_mangle)]
extern "C" fn laneway_nixl_connection_info(backend: &Backend, put: PutBytes, text: *mut c_void) -> Status {
    with(backend, || {
        put(text, Bytes::new(&backend.connection_info()));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn laneway_nixl_add_agent(backend: &Backend, agent: Bytes, info: Bytes) -> Status {
    with(backend, || backend.add_agent(agent.get(), info.get()))
}

#[unsafe(no_mangle)]
extern "C" fn laneway_nixl_connect(backend: &Backend, agent: Bytes) -> Status {
    with(backend, || backend.connect(agent.get()))
}

/// For what NIXL also calls as it destroys an agent, which a forked child does at its exit. There it has nothing to undo.
fn undo(backend: &Backend, work: impl FnOnce() -> Result<(), Status>) -> Status {
    if backend.session.is_forked() { Status::Success } else { guard(work) }
}

#[unsafe(no_mangle)]
extern "C" fn laneway_nixl_remove_agent(backend: &Backend, agent: Bytes) -> Status {
    undo(backend, || backend.remove_agent(agent.get()))
}

#[unsafe(no_mangle)]
extern "C" fn laneway_nixl_register(
    backend: &Backend,
    address: usize,
    len: usize,
    on_gpu: bool,
    region: Out<RegionId>,
) -> Status {
    // SAFETY: NIXL's callers keep memory until they have deregistered it.
    with(backend, || unsafe { backend.register(address, len, on_gpu) }.map(|id| _ = region.write(id)))
}

#[unsafe(no_mangle)]
extern "C" fn laneway_nixl_deregister(backend: &Backend, region: RegionId) -> Status {
    undo(backend, || backend.deregister(region))
}

#[unsafe(no_mangle)]
extern "C" fn laneway_nixl_region_info(
    backend: &Backend,
    region: RegionId,
    put: PutBytes,
    text: *mut c_void,
) -> Status {
    with(backend, || backend.region_info(region).map(|info| put(text, Bytes::new(&info))))
}

#[unsafe(no_mangle)]
extern "C" fn laneway_nixl_load_region(
    backend: &Backend,
    agent: Bytes,
    address: usize,
    len: usize,
    info: Bytes,
    region: Out<RegionId>,
) -> Status {
    with(backend, || backend.load_region(agent.get(), address, len, info.get()).map(|id| _ = region.write(id)))
}

#[unsafe(no_mangle)]
extern "C" fn laneway_nixl_load_own_region(backend: &Backend, own: RegionId, region: Out<RegionId>) -> Status {
    with(backend, || backend.load_own_region(own).map(|id| _ = region.write(id)))
}

#[unsafe(no_mangle)]
extern "C" fn laneway_nixl_unload_region(backend: &Backend, region: RegionId) -> Status {
    undo(backend, || {
        backend.unload_region(region);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn laneway_nixl_prepare(
    backend: &Backend,
    is_write: bool,
    local: *const Descriptor,
    local_count: usize,
    remote: *const Descriptor,
    remote_count: usize,
    agent: Bytes,
    handle: Out<Box<RequestHandle>>,
) -> Status {
    with(backend, || {
        // SAFETY: each is the contents of a vector that outlasts the call.
        let lists = unsafe { laneway_ffi::slice(local, local_count).zip(laneway_ffi::slice(remote, remote_count)) };
        let (local, remote) = lists.ok_or(Status::InvalidParam)?;
        let direction = if is_write { Direction::Write } else { Direction::Read };
        let request = backend.prepare(direction, local, remote, agent.get())?;
        handle.write(Box::new(RequestHandle { request, process: ForkGuard::here() }));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn laneway_nixl_post(backend: &Backend, handle: &RequestHandle, notification: Option<&Bytes>) -> Status {
    match with(backend, || backend.post(&handle.request, notification.map(|message| message.get()))) {
        Status::Success => Status::InProgress,
        error => error,
    }
}

#[unsafe(no_mangle)]
extern "C" fn laneway_nixl_check(handle: &RequestHandle) -> Status {
    if handle.process.is_forked() { Status::NotAllowed } else { guard(|| Err(handle.request.status())) }
}

/// If this refuses, NIXL keeps the handle.
#[unsafe(no_mangle)]
extern "C" fn laneway_nixl_release(handle: *mut RequestHandle) -> Status {
    guard(|| {
        // SAFETY: it is the box from `laneway_nixl_prepare`, and has not been released.
        let RequestHandle { request, process } = unsafe { &*handle };
        if !process.is_forked() {
            request.stop()?;
            // SAFETY: as above, and NIXL does not use it again.
            drop(unsafe { Box::from_raw(handle) });
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn laneway_nixl_notify(backend: &Backend, agent: Bytes, message: Bytes) -> Status {
    with(backend, || backend.notify(agent.get(), message.get()))
}

#[unsafe(no_mangle)]
extern "C" fn laneway_nixl_take_notifications(backend: &Backend, put: PutNotification, list: *mut c_void) -> Status {
    with(backend, || {
        backend.take_notifications(|agent, message| put(list, Bytes::new(agent), Bytes::new(message)));
        Ok(())
    })
}
