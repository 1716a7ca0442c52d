//! One-sided reads and writes.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use laneway::Operation;
use laneway::internal::Foreign;
use laneway_protocol::transfers::RangeSpec;

use crate::args::{self, Out};
use crate::handles::{self, MemoryHandle, OpHandle};
use crate::memory::Memory;
use crate::operations::{self, OpOptions, timed};
use crate::sources::Outcome;
use crate::status::{Failure, Status, guard};

/// Bytes to move, by their offsets in the export and in your memory.
#[repr(C)]
pub struct Range {
    pub remote: u64,
    pub local: u64,
    pub len: u64,
}

/// A tagged message for the export's owner, which is sent once, after all the data of its write is in place.
#[repr(C)]
pub struct Notify {
    pub tag: u64,
    pub body: *const c_void,
    pub body_len: usize,
}

fn transfer(
    memory: MemoryHandle,
    ranges: &[Range],
    options: Option<&OpOptions>,
    op: Out<OpHandle>,
    start: impl FnOnce(&laneway::Member, Foreign, &[RangeSpec]) -> Operation<Foreign>,
) -> Result<(), Failure> {
    let Memory { member, local } = &*handles::get::<Memory>(memory.id)?;
    let ranges: Vec<_> = ranges.iter().map(|range| (range.remote, range.local, range.len)).collect();
    let bytes = ranges.iter().fold(0, |sum: u64, range| sum.saturating_add(range.2));
    let operation = start(&timed(member, options), Foreign(local.clone()), &ranges);
    operations::start(member, operation, move |_| Outcome::Moved(bytes), options, op)
}

/// Fills ranges of `memory` from the export that `handle` names, in no particular order. Leave them alone until the
/// completion. A transfer that is refused for its handle, ranges or rights says so there, and has touched no memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_read(
    memory: MemoryHandle,
    handle: *const c_void,
    handle_len: usize,
    ranges: *const Range,
    count: usize,
    options: Option<&OpOptions>,
    op: Option<&mut MaybeUninit<OpHandle>>,
) -> Status {
    guard(|| {
        // SAFETY: it has that many bytes, or is null.
        let handle = unsafe { args::bytes(handle, handle_len, "handle") }?;
        // SAFETY: it has that many items, or is null.
        let ranges = unsafe { args::array(ranges, count, "ranges") }?;
        transfer(memory, ranges, options, op, |member, memory, ranges| member.read_many(handle, memory, ranges))
    })
}

/// Like laneway_read(), the other way. `notify` may be null. A write that fails may have landed in part, and more of it
/// may land until the export is revoked.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_write(
    memory: MemoryHandle,
    handle: *const c_void,
    handle_len: usize,
    ranges: *const Range,
    count: usize,
    notify: Option<&Notify>,
    options: Option<&OpOptions>,
    op: Option<&mut MaybeUninit<OpHandle>>,
) -> Status {
    guard(|| {
        // SAFETY: it has that many bytes, or is null.
        let handle = unsafe { args::bytes(handle, handle_len, "handle") }?;
        // SAFETY: it has that many items, or is null.
        let ranges = unsafe { args::array(ranges, count, "ranges") }?;
        let notify = match notify {
            // SAFETY: it has that many bytes, or is null.
            Some(notify) => Some((notify.tag, unsafe { args::bytes(notify.body, notify.body_len, "notify.body") }?)),
            None => None,
        };
        transfer(memory, ranges, options, op, |member, memory, ranges| {
            member.write_many(handle, memory, ranges, notify)
        })
    })
}
