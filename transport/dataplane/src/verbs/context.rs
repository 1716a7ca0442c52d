//! An open device (`ibv_context`), and what can be asked of it.

use std::ffi::{CStr, OsStr, c_char, c_int};
use std::mem::{self, MaybeUninit};
use std::net::Ipv6Addr;
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::ptr::NonNull;
use std::{fs, io};

use rdma_sys as sys;
use rdma_sys::ibv_event_type::*;
use rustix::io::Errno;

use super::attributes::mtu_bytes;
use super::device_limits::DeviceLimits;
use super::ffi::{check_pointer, check_status, warn_if_not_released};
use crate::route::Mode;

#[derive(Clone, Copy, Debug)]
pub(super) struct Port {
    pub active: bool,
    pub ethernet: bool,
    /// Every packet needs a global route header, as on some virtual functions.
    pub needs_grh: bool,
    pub lid: u16,
    pub mtu: u32,
    pub largest_message: u32,
}

/// What an asynchronous event is about. Objects go by the labels they were made with.
#[derive(Clone, Copy, Debug)]
pub(super) enum AsyncEvent {
    Port { port: u8, what: &'static str },
    Qp { cq: usize, qp: usize, what: &'static str },
    CqError { cq: usize },
    Fatal,
}

pub(super) struct Context {
    raw: NonNull<sys::ibv_context>,
    pub name: String,
    pub limits: DeviceLimits,
    /// The device's directories in sysfs: its own, then that of its character device.
    directories: [PathBuf; 2],
    inodes: [Option<u64>; 2],
}

// SAFETY: libibverbs is thread-safe, and the fields that are read directly never change.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    /// Fails with `ENODEV` if no device has that name.
    pub fn open(name: &str) -> io::Result<Self> {
        let mut count = 0;
        // SAFETY: `count` outlives the call.
        let list = check_pointer(unsafe { sys::ibv_get_device_list(&mut count) })?;
        // SAFETY: the list holds `count` devices, each with a name that ends in NUL. It is freed
        // once, after its last use; a context keeps a reference of its own to its device.
        let raw = unsafe {
            let devices = std::slice::from_raw_parts(list.as_ptr(), usize::try_from(count).unwrap_or(0));
            let named = devices
                .iter()
                .find(|device| CStr::from_ptr(sys::ibv_get_device_name(**device)).to_bytes() == name.as_bytes());
            let raw = named.map_or(Err(Errno::NODEV.into()), |device| check_pointer(sys::ibv_open_device(*device)));
            sys::ibv_free_device_list(list.as_ptr());
            raw?
        };
        // SAFETY: the context is open, so its device is alive, and both paths end in NUL.
        let directories = unsafe {
            let device = (*raw.as_ptr()).device;
            [&raw const (*device).ibdev_path, &raw const (*device).dev_path]
                .map(|path| PathBuf::from(OsStr::from_bytes(CStr::from_ptr(path.cast::<c_char>()).to_bytes())))
        };
        let inodes = inodes(&directories);
        let mut context = Self { raw, name: name.into(), limits: DeviceLimits::default(), directories, inodes };
        context.limits = context.query_limits()?;
        rustix::io::ioctl_fionbio(context.events(), true)?;
        Ok(context)
    }

    pub fn raw(&self) -> *mut sys::ibv_context {
        self.raw.as_ptr()
    }

    /// Whether the device was removed or renamed. Some drivers send no event for
    /// that, and wait for the last context to close.
    pub fn has_vanished(&self) -> bool {
        inodes(&self.directories) != self.inodes
    }

    pub fn interrupt_vectors(&self) -> c_int {
        // SAFETY: the context is open, and this field never changes.
        unsafe { (*self.raw()).num_comp_vectors }.max(1)
    }

    fn query_limits(&self) -> io::Result<DeviceLimits> {
        const SOFT_ROCE: u32 = 0xff_ffff;
        // SAFETY: the structure is all integers, so zeros are valid.
        let mut device: sys::ibv_device_attr = unsafe { mem::zeroed() };
        // SAFETY: the context is open, and `device` outlives the call.
        check_status(unsafe { sys::ibv_query_device(self.raw(), &mut device) })?;
        let reads = |depth: c_int| depth.max(0).try_into().unwrap_or(u8::MAX);
        Ok(DeviceLimits {
            requests_per_queue: device.max_qp_wr.try_into().unwrap_or(0),
            completions_per_queue: device.max_cqe.try_into().unwrap_or(0),
            registration_bytes: device.max_mr_size,
            has_windows: device.device_cap_flags & sys::ibv_device_cap_flags::IBV_DEVICE_MEM_WINDOW_TYPE_2B.0 != 0,
            repeats_binds: device.vendor_id == SOFT_ROCE,
            cuts_reads_short: device.vendor_id == SOFT_ROCE,
            reads_issued: reads(device.max_qp_init_rd_atom),
            reads_answered: reads(device.max_qp_rd_atom),
        })
    }

    pub fn port(&self, number: u8) -> io::Result<Port> {
        // rdma-sys has no names for these two.
        const LINK_LAYER_ETHERNET: u8 = 2;
        const GRH_REQUIRED: u8 = 1;
        // SAFETY: the structure is all integers, so zeros are valid.
        let mut port: sys::ibv_port_attr = unsafe { mem::zeroed() };
        // SAFETY: the context is open, and the call fills a prefix of `port`, which outlives it.
        check_status(unsafe { sys::ibv_query_port(self.raw(), number, (&raw mut port).cast()) })?;
        Ok(Port {
            active: port.state == sys::ibv_port_state::IBV_PORT_ACTIVE,
            ethernet: port.link_layer == LINK_LAYER_ETHERNET,
            needs_grh: port.flags & GRH_REQUIRED != 0,
            lid: port.lid,
            mtu: mtu_bytes(port.active_mtu),
            largest_message: port.max_msg_sz,
        })
    }

    /// An empty entry reads as zeros.
    pub fn gid(&self, port: u8, index: u16) -> io::Result<Ipv6Addr> {
        let mut gid = sys::ibv_gid { raw: [0; 16] };
        // SAFETY: the context is open, and `gid` outlives the call.
        check_status(unsafe { sys::ibv_query_gid(self.raw(), port, index.into(), &mut gid) })?;
        // SAFETY: both views of the union are 16 plain bytes.
        Ok(unsafe { gid.raw }.into())
    }

    /// The RoCE version of an entry, if the kernel tells. rdma-sys lacks `ibv_query_gid_ex`.
    pub fn roce_version(&self, port: u8, index: u16) -> Option<Mode> {
        let path = self.directories[0].join(format!("ports/{port}/gid_attrs/types/{index}"));
        match fs::read_to_string(path).ok()?.trim() {
            "IB/RoCE v1" => Some(Mode::RoCEv1),
            "RoCE v2" => Some(Mode::RoCEv2),
            _ => None,
        }
    }

    /// Readable when [`Self::take_event`] has something to do.
    pub fn events(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open for as long as the context is.
        unsafe { BorrowedFd::borrow_raw((*self.raw()).async_fd) }
    }

    /// Takes one event, shows it to `hear` if it matters, and acknowledges it.
    /// Its object cannot be destroyed, nor its label reused, until `hear` returns.
    pub fn take_event(&self, hear: impl FnOnce(AsyncEvent)) -> io::Result<()> {
        // Never assumed to be initialised: a newer kernel may send a type that the enum lacks.
        let mut event = MaybeUninit::<sys::ibv_async_event>::zeroed();
        let event = event.as_mut_ptr();
        // SAFETY: the context is open, and `event` outlives the call.
        check_status(unsafe { sys::ibv_get_async_event(self.raw(), event) })?;
        // SAFETY: the event was just taken, and is acknowledged only below.
        if let Some(async_event) = unsafe { async_event(event) } {
            hear(async_event);
        }
        // SAFETY: this is the event that was taken, and its one acknowledgement.
        unsafe { sys::ibv_ack_async_event(event) };
        Ok(())
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: every object of the context holds a reference to it, so none is left.
        warn_if_not_released("a device", unsafe { sys::ibv_close_device(self.raw()) });
    }
}

fn inodes(directories: &[PathBuf; 2]) -> [Option<u64>; 2] {
    directories.each_ref().map(|path| fs::metadata(path).ok().map(|directory| directory.ino()))
}

/// # Safety
/// `event` must have been filled by `ibv_get_async_event` and not yet acknowledged.
unsafe fn async_event(event: *const sys::ibv_async_event) -> Option<AsyncEvent> {
    const PORT_EVENTS: [(u32, &str); 7] = [
        (IBV_EVENT_PORT_ACTIVE as u32, "the port came up"),
        (IBV_EVENT_PORT_ERR as u32, "the port went down"),
        (IBV_EVENT_GID_CHANGE as u32, "the GID table changed"),
        (IBV_EVENT_LID_CHANGE as u32, "the LID changed"),
        (IBV_EVENT_PKEY_CHANGE as u32, "the partition key table changed"),
        (IBV_EVENT_SM_CHANGE as u32, "the subnet manager changed"),
        (IBV_EVENT_CLIENT_REREGISTER as u32, "the subnet manager restarted"),
    ];
    const QP_EVENTS: [(u32, &str); 3] = [
        (IBV_EVENT_QP_FATAL as u32, "the device reported a fatal error on the queue pair: see the kernel log"),
        (IBV_EVENT_QP_REQ_ERR as u32, "the peer sent an invalid request: the ends may disagree on the MTU"),
        (IBV_EVENT_QP_ACCESS_ERR as u32, "the peer was refused memory: an export was revoked under its transfer"),
    ];
    // SAFETY: the type is read as the integer that it is in C, and says which field of the union
    // is set. A QP or a CQ, and so the QP's CQ, lives until its event is acknowledged.
    unsafe {
        let kind = (&raw const (*event).event_type).cast::<u32>().read();
        let find = |events: &[(u32, &'static str)]| events.iter().find(|event| event.0 == kind).map(|event| event.1);
        if let Some(what) = find(&PORT_EVENTS) {
            Some(AsyncEvent::Port { port: (*event).element.port_num.try_into().ok()?, what })
        } else if let Some(what) = find(&QP_EVENTS) {
            let qp = (*event).element.qp;
            Some(AsyncEvent::Qp { cq: (*(*qp).send_cq).cq_context.addr(), qp: (*qp).qp_context.addr(), what })
        } else if kind == IBV_EVENT_CQ_ERR as u32 {
            Some(AsyncEvent::CqError { cq: (*(*event).element.cq).cq_context.addr() })
        } else {
            (kind == IBV_EVENT_DEVICE_FATAL as u32).then_some(AsyncEvent::Fatal)
        }
    }
}
