//! Thin owners of the objects made on a device.
//!
//! Each holds a reference to what it was made from, so the order of teardown
//! cannot be wrong. libibverbs is thread-safe, and so are they.

use std::collections::HashMap;
use std::ffi::c_int;
use std::os::fd::BorrowedFd;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering};
use std::{io, mem};

use rdma_sys as sys;

use super::attributes::Transition;
use super::context::{Context, done, made, released};
use super::memory::Mw;

/// A pointer to an object of libibverbs.
pub(super) struct Handle<T>(NonNull<T>);

// SAFETY: every verb may be called from any thread, and the fields that are read directly never change.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    pub fn new(object: *mut T) -> io::Result<Self> {
        made(object).map(Self)
    }

    pub fn get(&self) -> *mut T {
        self.0.as_ptr()
    }
}

/// A protection domain.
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
        released("a protection domain", unsafe { sys::ibv_dealloc_pd(self.raw.get()) });
    }
}

/// A completion channel that never blocks.
struct Channel {
    raw: Handle<sys::ibv_comp_channel>,
    _context: Arc<Context>,
}

impl Channel {
    fn new(context: &Arc<Context>) -> io::Result<Self> {
        // SAFETY: the context is open.
        let raw = Handle::new(unsafe { sys::ibv_create_comp_channel(context.raw()) })?;
        let channel = Self { raw, _context: Arc::clone(context) };
        rustix::io::ioctl_fionbio(channel.fd(), true)?;
        Ok(channel)
    }

    fn fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open for as long as the channel is.
        unsafe { BorrowedFd::borrow_raw((*self.raw.get()).fd) }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: its one completion queue owned it, and is destroyed.
        released("a completion channel", unsafe { sys::ibv_destroy_comp_channel(self.raw.get()) });
    }
}

/// A work completion. After an error, only `id`, `status` and `vendor_error` mean anything.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Entry {
    pub id: u64,
    pub status: sys::ibv_wc_status::Type,
    pub vendor_error: u32,
    pub len: u32,
    /// Set if a write of the peer's took the receive.
    pub immediate: Option<u32>,
}

/// Room for the entries of one poll.
pub(super) struct Batch([sys::ibv_wc; Batch::LEN as usize]);

impl Batch {
    pub const LEN: u8 = 32;

    pub fn new() -> Self {
        // SAFETY: a work completion is all integers, so zeros are valid.
        Self(unsafe { mem::zeroed() })
    }
}

/// A completion queue, with a channel of its own.
pub(super) struct Cq {
    raw: Handle<sys::ibv_cq>,
    channel: Channel,
}

impl Cq {
    /// Its asynchronous events will carry `label`.
    pub fn new(context: &Arc<Context>, entries: u32, label: usize) -> io::Result<Self> {
        // Queues take the device's interrupt vectors in turn, which spreads them over the CPUs.
        static MADE: AtomicI32 = AtomicI32::new(0);
        let vector = MADE.fetch_add(1, Ordering::Relaxed).rem_euclid(context.interrupt_vectors());
        let channel = Channel::new(context)?;
        let (entries, label) = (entries.try_into().unwrap_or(c_int::MAX), ptr::without_provenance_mut(label));
        // SAFETY: the context is open and the channel is its own. Nothing follows `label` as a pointer.
        let raw = Handle::new(unsafe { sys::ibv_create_cq(context.raw(), entries, label, channel.raw.get(), vector) })?;
        Ok(Self { raw, channel })
    }

    pub fn channel(&self) -> BorrowedFd<'_> {
        self.channel.fd()
    }

    /// Fewer than [`Batch::LEN`] entries mean that the queue was empty.
    pub fn poll<'a>(&self, batch: &'a mut Batch) -> io::Result<impl ExactSizeIterator<Item = Entry> + use<'a>> {
        // SAFETY: the queue is alive, and the batch has room for that many.
        let count = unsafe { sys::ibv_poll_cq(self.raw.get(), Batch::LEN.into(), batch.0.as_mut_ptr()) };
        let count = usize::try_from(count).map_err(|_| io::Error::other(format!("the driver returned {count}")))?;
        Ok(batch.0.iter().take(count).map(|entry| Entry {
            id: entry.wr_id,
            status: entry.status,
            vendor_error: entry.vendor_err,
            len: entry.byte_len,
            immediate: (entry.opcode == sys::ibv_wc_opcode::IBV_WC_RECV_RDMA_WITH_IMM)
                // SAFETY: both views of the union are one plain word.
                .then(|| u32::from_be(unsafe { entry.imm_data_invalidated_rkey_union.imm_data })),
        }))
    }

    /// Makes the channel readable at the next completion. Those already queued do not count.
    pub fn arm(&self) -> io::Result<()> {
        // SAFETY: the queue is alive.
        done(unsafe { sys::ibv_req_notify_cq(self.raw.get(), 0) })
    }

    /// Takes one notice from the channel, and says whether there was one.
    pub fn take_notice(&self) -> io::Result<bool> {
        let (mut cq, mut label) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is alive, and so is the only queue that it serves.
        match done(unsafe { sys::ibv_get_cq_event(self.channel.raw.get(), &mut cq, &mut label) }) {
            Ok(()) => {
                // SAFETY: this acknowledges the one notice just taken; destroying the queue waits for that.
                unsafe { sys::ibv_ack_cq_events(self.raw.get(), 1) };
                Ok(true)
            }
            Err(error) if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// Makes the queue too small, so that a test can overrun it.
    #[cfg(test)]
    pub fn shrink(&self) {
        // SAFETY: the queue is alive.
        done(unsafe { sys::ibv_resize_cq(self.raw.get(), 1) }).unwrap();
    }
}

impl Drop for Cq {
    fn drop(&mut self) {
        // SAFETY: its QPs hold references to it, so none is left, and every notice was acknowledged.
        released("a completion queue", unsafe { sys::ibv_destroy_cq(self.raw.get()) });
    }
}

/// How many requests a QP's two queues hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Depths {
    pub sends: u16,
    pub receives: u16,
}

/// A reliable-connected queue pair. Once it is dropped, it touches no memory.
pub(super) struct Qp {
    raw: Handle<sys::ibv_qp>,
    pub number: u32,
    /// The most bytes that can go inside a work request.
    pub inline: u32,
    /// Those that are or may be bound through it, by key.
    pub windows: HashMap<u32, Mw>,
    _cq: Arc<Cq>,
    _pd: Arc<Pd>,
}

impl Qp {
    /// Its asynchronous events will carry `label`.
    pub fn new(pd: &Arc<Pd>, cq: &Arc<Cq>, depths: Depths, label: usize) -> io::Result<Self> {
        let create = |max_inline_data| {
            let mut wanted = sys::ibv_qp_init_attr {
                qp_context: ptr::without_provenance_mut(label),
                send_cq: cq.raw.get(),
                recv_cq: cq.raw.get(),
                srq: ptr::null_mut(),
                cap: sys::ibv_qp_cap {
                    max_send_wr: depths.sends.into(),
                    max_recv_wr: depths.receives.into(),
                    max_send_sge: 1,
                    max_recv_sge: 1,
                    max_inline_data,
                },
                qp_type: sys::ibv_qp_type::IBV_QPT_RC,
                sq_sig_all: 0,
            };
            // SAFETY: the domain and the queue are alive, and `wanted` outlives the call.
            // Nothing follows `label` as a pointer.
            let raw = Handle::new(unsafe { sys::ibv_create_qp(pd.raw.get(), &mut wanted) })?;
            io::Result::Ok((raw, wanted.cap.max_inline_data))
        };
        // No verb tells a device's inline limit, and drivers refuse too much with various errors.
        let (raw, inline) = [192, 96, 0].into_iter().fold(create(256), |made, less| made.or_else(|_| create(less)))?;
        // SAFETY: the QP was just made.
        let number = unsafe { (*raw.get()).qp_num };
        Ok(Self { raw, number, inline, windows: HashMap::new(), _cq: Arc::clone(cq), _pd: Arc::clone(pd) })
    }

    pub fn raw(&self) -> *mut sys::ibv_qp {
        self.raw.get()
    }

    pub fn modify(&self, Transition { mut values, mask }: Transition) -> io::Result<()> {
        // SAFETY: the QP is alive, and `values` outlives the call.
        done(unsafe { sys::ibv_modify_qp(self.raw(), &mut values, mask.0.cast_signed()) })
    }

    pub fn query(&self, mask: sys::ibv_qp_attr_mask) -> io::Result<sys::ibv_qp_attr> {
        // SAFETY: both structures are integers and raw pointers, so zeros are valid.
        let (mut values, mut made_with) = unsafe { mem::zeroed() };
        // SAFETY: the QP is alive, and both structures outlive the call.
        done(unsafe { sys::ibv_query_qp(self.raw(), &mut values, mask.0.cast_signed(), &mut made_with) })?;
        Ok(values)
    }
}

impl Drop for Qp {
    fn drop(&mut self) {
        // Either step stops the QP, so it stops even if one of them fails.
        if let Err(error) = self.modify(Transition::to_error()) {
            tracing::debug!(%error, qpn = self.number, "cannot move a queue pair to the error state");
        }
        // Soft-RoCE cannot destroy a QP while a window is bound through it.
        self.windows.clear();
        // SAFETY: this is its only owner, and the event thread acknowledges every event that it takes.
        released("a queue pair", unsafe { sys::ibv_destroy_qp(self.raw()) });
    }
}
