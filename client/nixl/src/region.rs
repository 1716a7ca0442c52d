//! Registered memory: an agent's own, and that of the agents whose metadata it has loaded.

use std::ops::Range;
use std::time::Duration;

use laneway::internal::{self, Foreign};
use laneway::{Access, CudaMemory, Error, ErrorKind, Export, Member, MemberId};
use laneway_protocol::exports::Handle;
use laneway_protocol::memory::LocalMemory;

use crate::metadata;
use crate::status::Status;

pub const STAGING_REMEDY: &str =
    "To copy GPU memory through the host, set LANEWAY_STAGING=1, or the backend's parameter staging, at both ends";

/// What NIXL holds in place of a pointer to a region. None is used twice, so a stale one is found out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct RegionId(pub usize);

pub enum Place {
    Host,
    Gpu { staging: bool },
}

pub struct LocalRegion {
    pub addresses: Range<usize>,
    pub memory: LocalMemory,
    export: Export<Foreign>,
}

impl LocalRegion {
    /// # Safety
    /// The memory must stay allocated and writable until [`Self::revoke`] has returned, and no transfer has it.
    #[allow(unsafe_code)]
    pub unsafe fn new(member: &Member, address: usize, len: usize, place: &Place) -> Result<Self, Status> {
        let refuse = |status: Status, why: &dyn std::fmt::Display| {
            status.logged(format!("cannot register {len} bytes at {address:#x}: {why}"))
        };
        let end = address.checked_add(len).ok_or_else(|| refuse(Status::InvalidParam, &"the range overflows"))?;
        let memory = match *place {
            // SAFETY: the caller vouches for it.
            Place::Host => unsafe { laneway_ffi::host_memory(address, len, false) }
                .map_err(|error| refuse(Status::InvalidParam, &error))?,
            Place::Gpu { staging } => {
                // SAFETY: as above.
                let cuda = unsafe { CudaMemory::new(address as u64, len, ()) }
                    .map_err(|error| refuse(Status::InvalidParam, &format!("{error}. Register host memory as DRAM")))?;
                let buffer = member
                    .register_cuda(cuda, staging)
                    .map_err(|error| refuse(Status::of(error.kind()), &format!("{error}. {STAGING_REMEDY}")))?;
                internal::into_local(member, buffer)
            }
        };
        let export = member.export(Foreign(memory.clone()), Access::READ_WRITE);
        let export = export.map_err(|error| refuse(Status::of(error.kind()), &error))?;
        Ok(Self { addresses: address..end, memory, export })
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        metadata::pack_region(self.addresses.start, self.export.handle())
    }

    /// Blocks until no peer can touch it.
    pub fn revoke(self, member: &Member) -> Result<(), Status> {
        let address = self.addresses.start;
        match internal::revoke(self.export, Some(Duration::MAX)).wait() {
            Err(error) if !is_free_after(&error, member, self.memory.extent().is_some()) => {
                Err(Status::Backend.logged(format!("cannot deregister {address:#x}: {error}. Restart this process")))
            }
            _ => Ok(()),
        }
    }
}

/// An operation is `Unfenced` only if the membership has ended under it. A copy then soon ends too, but no word will ever
/// come that a dma-buf is free.
pub fn is_free_after(error: &Error, member: &Member, has_dma_buf: bool) -> bool {
    if error.kind() != ErrorKind::Unfenced {
        return true;
    }
    internal::wait_for_last_copy(member);
    !has_dma_buf
}

pub struct RemoteRegion {
    pub addresses: Range<usize>,
    pub handle: Handle,
}

impl RemoteRegion {
    /// `address` and `len` are what NIXL has carried beside `bytes`, with no checksum.
    pub fn parse(member: &Member, owner: MemberId, address: usize, len: usize, bytes: &[u8]) -> Result<Self, String> {
        let damaged = || "it is damaged".to_owned();
        let (start, handle) = metadata::unpack_region(bytes).ok_or_else(damaged)?;
        let handle = internal::parse_handle(member, handle).map_err(|error| error.to_string())?;
        let agrees = start == address as u64
            && handle.size().is_none_or(|size| size == len as u64)
            && MemberId::from(handle.owner.0) == owner;
        let end = address.checked_add(len).filter(|_| agrees).ok_or_else(damaged)?;
        Ok(Self { addresses: address..end, handle })
    }
}
