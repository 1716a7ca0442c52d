//! Memory registration. A memory region (MR) pins memory and gives it an lkey and an rkey.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;

use laneway_ipc::{Block, Memory, Region, SharedMemory};
use rdma_sys as sys;
use rdma_sys::ibv_access_flags as Flags;

use super::ffi::{Handle, warn_if_not_released};
use super::protection_domain::Pd;

pub(super) enum Bytes<'a> {
    Mapped(&'a SharedMemory),
    DmaBuf(BorrowedFd<'a>),
}

/// The owner of some memory, which stays in place for as long as it lives.
pub(super) trait Backing: Send + Sync {
    fn bytes(&self) -> Bytes<'_>;
}

impl Backing for SharedMemory {
    fn bytes(&self) -> Bytes<'_> {
        Bytes::Mapped(self)
    }
}

impl Backing for Region {
    fn bytes(&self) -> Bytes<'_> {
        Bytes::Mapped(&self.memory)
    }
}

impl Backing for Block {
    fn bytes(&self) -> Bytes<'_> {
        match &self.memory {
            Memory::Shared(memory) => Bytes::Mapped(memory),
            Memory::DmaBuf(fd) => Bytes::DmaBuf(fd.as_fd()),
        }
    }
}

/// What may be done to registered memory. The local device may always read it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Access(u32);

impl Access {
    pub const NONE: Self = Self(0);
    pub const DEVICE_WRITES: Self = Self(Flags::IBV_ACCESS_LOCAL_WRITE.0);
    pub const PEER_WRITES: Self = Self(Self::DEVICE_WRITES.0 | Flags::IBV_ACCESS_REMOTE_WRITE.0);
    pub const PEER_READS_AND_WRITES: Self = Self(Self::PEER_WRITES.0 | Flags::IBV_ACCESS_REMOTE_READ.0);
    pub const WINDOWS: Self = Self(Self::DEVICE_WRITES.0 | Flags::IBV_ACCESS_MW_BIND.0);
    pub const RELAXED_ORDERING: Self = Self(Flags::IBV_ACCESS_RELAXED_ORDERING.0);

    pub fn with(self, more: Self, wanted: bool) -> Self {
        if wanted { Self(self.0 | more.0) } else { self }
    }

    pub fn has(self, part: Self) -> bool {
        self.0 & part.0 == part.0
    }
}

/// A scatter/gather entry: registered bytes, as a work request names them.
#[derive(Clone, Copy)]
pub(super) struct Sge(pub sys::ibv_sge);

impl Sge {
    pub const EMPTY: Self = Self(sys::ibv_sge { addr: 0, length: 0, lkey: 0 });
}

/// A memory region, which keeps its memory in place.
pub(super) struct Mr {
    raw: Handle<sys::ibv_mr>,
    /// The address of its first byte, as work requests name it.
    pub address: u64,
    len: usize,
    lkey: u32,
    pub rkey: u32,
    pub access: Access,
    backing: Arc<dyn Backing>,
    _pd: Arc<Pd>,
}

impl Mr {
    pub fn new(pd: &Arc<Pd>, backing: Arc<dyn Backing>, range: Range<usize>, access: Access) -> io::Result<Self> {
        let len = range.len();
        let (raw, address) = match backing.bytes() {
            Bytes::Mapped(memory) => {
                let start = memory.address(&range);
                let address = start.expose_provenance() as u64;
                // Plain `ibv_reg_mr` drops the flag for relaxed ordering.
                // SAFETY: the domain is alive, and `backing` keeps the range mapped until it is deregistered.
                (unsafe { sys::ibv_reg_mr_iova2(pd.raw(), start.cast(), len, address, access.0) }, address)
            }
            Bytes::DmaBuf(fd) => {
                // The address is ours to choose, but must lie as far into its page as the offset does.
                let offset = range.start as u64;
                let flags = access.0.cast_signed();
                // SAFETY: the domain is alive and the descriptor is open. The kernel checks the range.
                (unsafe { sys::ibv_reg_dmabuf_mr(pd.raw(), offset, len, offset, fd.as_raw_fd(), flags) }, offset)
            }
        };
        let raw = Handle::new(raw)?;
        // SAFETY: the registration was just made.
        let sys::ibv_mr { lkey, rkey, .. } = unsafe { *raw.get() };
        Ok(Self { raw, address, len, lkey, rkey, access, backing, _pd: Arc::clone(pd) })
    }

    pub fn raw(&self) -> *mut sys::ibv_mr {
        self.raw.get()
    }

    /// Whether this process can reach the bytes too, at [`Self::address`].
    pub fn is_mapped(&self) -> bool {
        matches!(self.backing.bytes(), Bytes::Mapped(_))
    }

    /// `None` if the bytes are not all registered.
    #[inline]
    pub fn sge(&self, offset: usize, len: usize) -> Option<Sge> {
        let length = len.try_into().ok()?;
        (offset.checked_add(len)? <= self.len)
            .then(|| Sge(sys::ibv_sge { addr: self.address + offset as u64, length, lkey: self.lkey }))
    }
}

impl Drop for Mr {
    fn drop(&mut self) {
        // SAFETY: this is its only owner, and the memory is let go only afterwards.
        warn_if_not_released("a registration", unsafe { sys::ibv_dereg_mr(self.raw.get()) });
    }
}
