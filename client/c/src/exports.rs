//! Letting peers reach memory, and taking that back.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::sync::{Arc, Mutex};

use laneway::Access;
use laneway::internal::{self, Foreign};

use crate::args::{self, check_flags, required};
use crate::handles::{self, ExportHandle, MemoryHandle, Object, OpHandle};
use crate::member::Member;
use crate::memory::Memory;
use crate::operations::{self, OpOptions};
use crate::queue::lock;
use crate::sources::Outcome;
use crate::status::{Status, guard};

/// A flag of laneway_export_memory(): peers may write, as well as read.
pub const LANEWAY_EXPORT_WRITABLE: u32 = 1;

/// Null means all zeros: any peer that has the handle may read, until it is revoked.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct ExportOptions {
    /// If not zero, only this peer may use it.
    pub to: u64,
    /// If not zero, it ends after this long. It must be revoked all the same.
    pub ttl_ms: u64,
    pub flags: u32,
}

struct Export {
    member: Arc<Member>,
    /// Only the revoke that has removed this from the table takes it.
    inner: Mutex<Option<laneway::Export<Foreign>>>,
}

impl Object for Export {
    const NAME: &str = "laneway_export";
}

/// Lets peers reach memory. `handle` is the bytes to send to them, and belongs to `exported`. They hold no key or
/// address, and stay good through rebuilds and agent restarts. The program takes no part in the transfers.
#[unsafe(no_mangle)]
pub extern "C" fn laneway_export_memory(
    memory: MemoryHandle,
    options: Option<&ExportOptions>,
    handle: Option<&mut MaybeUninit<*const c_void>>,
    handle_len: Option<&mut MaybeUninit<usize>>,
    exported: Option<&mut MaybeUninit<ExportHandle>>,
) -> Status {
    guard(|| {
        let Memory { member, local } = &*handles::get::<Memory>(memory.id)?;
        let handle = required(handle, "handle")?;
        let handle_len = required(handle_len, "handle_len")?;
        let exported = required(exported, "exported")?;
        let options = options.copied().unwrap_or_default();
        check_flags(options.flags, LANEWAY_EXPORT_WRITABLE)?;

        let mut access = if options.flags == 0 { Access::READ } else { Access::READ_WRITE };
        if let Some(peer) = member.optional_peer(options.to)? {
            access = access.to(&peer);
        }
        if let Some(ttl) = args::duration(options.ttl_ms) {
            access = access.ttl(ttl);
        }
        let export = member.inner.export(Foreign(local.clone()), access)?;
        let bytes: *const [u8] = export.handle();
        let id = member.adopt(Export { member: member.clone(), inner: Mutex::new(Some(export)) })?;
        exported.write(ExportHandle { id });
        handle.write(bytes.cast());
        handle_len.write(bytes.len());
        Ok(())
    })
}

/// Frees an export. The operation ends once no peer can touch the memory. Their unfinished transfers fail with
/// LANEWAY_REVOKED, and a peer that does not answer is cut off within a second.
#[unsafe(no_mangle)]
pub extern "C" fn laneway_revoke(
    exported: ExportHandle,
    options: Option<&OpOptions>,
    op: Option<&mut MaybeUninit<OpHandle>>,
) -> Status {
    guard(|| {
        let export = handles::remove::<Export>(exported.id)?;
        let inner = lock(&export.inner).take().expect("a handle is removed once");
        let revoke = internal::revoke(inner, operations::timeout(options));
        operations::start(&export.member, revoke, |_| Outcome::Nothing, options, op)
    })
}
