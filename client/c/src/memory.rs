//! The kinds of memory that transfers and exports take.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::sync::Arc;

use laneway::{CudaMemory, internal};
use laneway_protocol::memory::LocalMemory;

use crate::args::{self, check_flags, required};
use crate::handles::{self, MemberHandle, MemoryHandle, Object};
use crate::member::Member;
use crate::status::{Failure, Status, guard};

/// A flag of laneway_register(): the memory is never written to.
pub const LANEWAY_MEMORY_READ_ONLY: u32 = 1;
/// A flag of laneway_register_cuda(): where lanes cannot reach its dma-buf, it is copied through pinned host memory.
pub const LANEWAY_MEMORY_STAGING: u32 = 2;

pub(crate) struct Memory {
    pub member: Arc<Member>,
    pub local: LocalMemory,
}

impl Object for Memory {
    const NAME: &str = "laneway_memory";
}

fn add(member: &Arc<Member>, local: LocalMemory, handle: &mut MaybeUninit<MemoryHandle>) -> Result<(), Failure> {
    handle.write(MemoryHandle { id: member.adopt(Memory { member: member.clone(), local })? });
    Ok(())
}

/// Takes `len` bytes from the member's pool, which lanes reach with no copy. They hold whatever it last had there.
/// `address` belongs to `memory`.
#[unsafe(no_mangle)]
pub extern "C" fn laneway_alloc(
    member: MemberHandle,
    len: usize,
    address: Option<&mut MaybeUninit<*mut c_void>>,
    memory: Option<&mut MaybeUninit<MemoryHandle>>,
) -> Status {
    guard(|| {
        let member = handles::get::<Member>(member.id)?;
        let address = required(address, "address")?;
        let memory = required(memory, "memory")?;
        let buffer = member.inner.alloc(len)?;
        let start = buffer.as_ptr().cast_mut().cast();
        add(&member, internal::into_local(&member.inner, buffer), memory)?;
        address.write(start);
        Ok(())
    })
}

/// Takes memory of your own, which is copied a piece at a time. It stays yours, and Laneway touches it only for an
/// operation or an export. Keep it mapped until the completions of all its operations and revokes have been polled.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_register(
    member: MemberHandle,
    address: *const c_void,
    len: usize,
    flags: u32,
    memory: Option<&mut MaybeUninit<MemoryHandle>>,
) -> Status {
    guard(|| {
        let member = handles::get::<Member>(member.id)?;
        check_flags(flags, LANEWAY_MEMORY_READ_ONLY)?;
        // SAFETY: the program keeps it mapped while it is in use.
        let local = unsafe { laneway_ffi::host_memory(address.expose_provenance(), len, flags != 0) };
        add(&member, local.map_err(|error| Failure::argument(error.message))?, required(memory, "memory")?)
    })
}

/// Like laneway_register(), for a CUDA device pointer. Lanes reach it by its dma-buf, which needs the Verbs provider.
/// Nothing waits for your streams: synchronize them before you start an operation or tell a peer of new data.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_register_cuda(
    member: MemberHandle,
    address: u64,
    len: usize,
    flags: u32,
    memory: Option<&mut MaybeUninit<MemoryHandle>>,
) -> Status {
    guard(|| {
        let member = handles::get::<Member>(member.id)?;
        let memory = required(memory, "memory")?;
        check_flags(flags, LANEWAY_MEMORY_STAGING)?;
        // SAFETY: the program keeps it allocated while it is in use.
        let cuda = unsafe { CudaMemory::new(address, len, ()) }
            .map_err(|error| Failure(Status::LanewayUnsupported, error.to_string()))?;
        add(&member, internal::into_local(&member.inner, member.inner.register_cuda(cuda, flags != 0)?), memory)
    })
}

/// Makes one memory of the bytes of several in a row, so that one transfer, notify or export covers them all.
/// The parts keep their own handles, which may be freed at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_memory_list(
    member: MemberHandle,
    parts: *const MemoryHandle,
    count: usize,
    memory: Option<&mut MaybeUninit<MemoryHandle>>,
) -> Status {
    guard(|| {
        let member = handles::get::<Member>(member.id)?;
        let mut all = Vec::new();
        // SAFETY: it has that many items, or is null.
        for (index, part) in unsafe { args::array(parts, count, "parts") }?.iter().enumerate() {
            let part = handles::get::<Memory>(part.id)?;
            if part.member.handle != member.handle {
                return Err(Failure::handle(format!("part {index} belongs to another member")));
            }
            all.extend_from_slice(part.local.parts());
        }
        add(&member, LocalMemory::list(all), required(memory, "memory")?)
    })
}

/// Frees the handle. Operations, exports and lists that have the memory go on, and the pool gets its bytes back after those.
#[unsafe(no_mangle)]
pub extern "C" fn laneway_memory_free(memory: MemoryHandle) -> Status {
    guard(|| handles::remove::<Memory>(memory.id).map(drop))
}
