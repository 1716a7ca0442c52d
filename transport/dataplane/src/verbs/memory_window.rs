//! A memory window (MW), which opens a part of a memory region to one peer under an rkey that can be revoked alone.

use std::io;
use std::sync::Arc;

use rdma_sys as sys;
use rdma_sys::ibv_access_flags as Flags;

use super::allocation::Counted;
use super::ffi::{Handle, warn_if_not_released};
use super::memory_registration::{Mr, Sge};
use super::protection_domain::Pd;

/// A memory window of type 2. While it is bound, its registration cannot be ended.
pub(super) struct Mw {
    raw: Handle<sys::ibv_mw>,
    /// The rkey of its latest bind.
    pub rkey: u32,
    _pd: Arc<Pd>,
    _counted: Counted,
}

/// The arguments of a bind. It may be posted only while its window and its registration live.
#[derive(Clone, Copy)]
pub(super) struct Binding(pub sys::bind_mw_t);

// SAFETY: it points only to objects of libibverbs, which any thread may use.
unsafe impl Send for Binding {}
// SAFETY: as above.
unsafe impl Sync for Binding {}

impl Mw {
    pub fn new(pd: &Arc<Pd>, counted: Counted) -> io::Result<Self> {
        // SAFETY: the domain is alive.
        let raw = unsafe { sys::ibv_alloc_mw(pd.raw(), sys::ibv_mw_type::IBV_MW_TYPE_2) };
        let raw = Handle::new(raw.unwrap_or_default())?;
        // SAFETY: the window was just made.
        let rkey = unsafe { (*raw.get()).rkey };
        Ok(Self { raw, rkey, _pd: Arc::clone(pd), _counted: counted })
    }

    /// Takes a fresh key, for a bind to bytes of `mr`. The window must be unbound.
    pub fn next_binding(&mut self, mr: &Mr, Sge(bytes): Sge, writable: bool) -> Binding {
        // Drivers name the window by this field when a bind is posted, and leave it to us to keep it current.
        // SAFETY: the window is alive, and no verb is using it.
        unsafe { (*self.raw.get()).rkey = self.rkey };
        // Only the low byte is ours to choose.
        self.rkey = self.rkey & !0xff | self.rkey.wrapping_add(1) & 0xff;
        let write = if writable { Flags::IBV_ACCESS_REMOTE_WRITE.0 } else { 0 };
        let bind_info = sys::ibv_mw_bind_info {
            mr: mr.raw(),
            addr: bytes.addr,
            length: bytes.length.into(),
            mw_access_flags: Flags::IBV_ACCESS_REMOTE_READ.0 | write,
        };
        Binding(sys::bind_mw_t { mw: self.raw.get(), rkey: self.rkey, bind_info })
    }
}

impl Drop for Mw {
    fn drop(&mut self) {
        // SAFETY: this is its only owner. A window may be freed while it is bound, which unbinds it.
        warn_if_not_released("a memory window", unsafe { sys::ibv_dealloc_mw(self.raw.get()) });
    }
}
