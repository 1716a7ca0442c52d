//! The table of all that the program has a handle to. No number is used twice, so a freed handle never names anything.

use std::any::Any;
use std::collections::HashMap;
use std::ptr;
use std::sync::atomic::{AtomicPtr, AtomicU64, Ordering};
use std::sync::{Arc, PoisonError, RwLock, RwLockWriteGuard};

use laneway_ipc::ForkGuard;

use crate::status::Failure;

/// A process's place in a transport, from laneway_join(). Free it with laneway_leave().
#[derive(Clone, Copy)]
#[repr(C)]
pub struct MemberHandle {
    pub id: u64,
}

/// An operation, or a request or event that has arrived. Free it with laneway_op_free().
#[derive(Clone, Copy)]
#[repr(C)]
pub struct OpHandle {
    pub id: u64,
}

/// Memory that can be read into, written from and exported. Free it with laneway_memory_free().
#[derive(Clone, Copy)]
#[repr(C)]
pub struct MemoryHandle {
    pub id: u64,
}

/// Memory that peers can reach. Free it with laneway_revoke().
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ExportHandle {
    pub id: u64,
}

pub(crate) trait Object: Any + Send + Sync {
    /// The handle's type in C.
    const NAME: &str;
}

struct Entry {
    member: u64,
    object: Arc<dyn Any + Send + Sync>,
}

struct Table {
    entries: RwLock<HashMap<u64, Entry>>,
    process: ForkGuard,
}

/// A forked child gets an empty one, since its parent's may be locked by a thread that the child lacks.
fn table() -> &'static RwLock<HashMap<u64, Entry>> {
    static TABLE: AtomicPtr<Table> = AtomicPtr::new(ptr::null_mut());
    loop {
        let known = TABLE.load(Ordering::Acquire);
        // SAFETY: it is null, or a table that is never freed.
        if let Some(table) = unsafe { known.as_ref() }.filter(|table| !table.process.is_forked()) {
            return &table.entries;
        }
        let new = Box::into_raw(Box::new(Table { entries: RwLock::default(), process: ForkGuard::here() }));
        if TABLE.compare_exchange(known, new, Ordering::AcqRel, Ordering::Acquire).is_err() {
            // SAFETY: it came from a box just now, and nobody else has seen it.
            drop(unsafe { Box::from_raw(new) });
        }
    }
}

fn write() -> RwLockWriteGuard<'static, HashMap<u64, Entry>> {
    table().write().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn new_id() -> u64 {
    // Far from small numbers and from addresses, which are the likeliest wrong handles.
    static NEXT: AtomicU64 = AtomicU64::new(0x4C57 << 48);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// A member is its own `member`.
pub(crate) fn insert<T: Object>(id: u64, member: u64, object: Arc<T>) -> Result<u64, Failure> {
    let mut entries = write();
    if id != member && !entries.contains_key(&member) {
        return Err(Failure::handle("the member has left meanwhile"));
    }
    entries.insert(id, Entry { member, object });
    Ok(id)
}

fn find<T: Object>(entries: &HashMap<u64, Entry>, id: u64) -> Result<Arc<T>, Failure> {
    let why = match entries.get(&id).map(|entry| entry.object.clone().downcast()) {
        Some(Ok(object)) => return Ok(object),
        Some(Err(_)) => "it is a handle of another kind",
        None if id == 0 => "it is zero",
        None => "it has been freed, its member has left, or this process never had it",
    };
    Err(Failure::handle(format!("{id:#x} is no {}: {why}", T::NAME)))
}

pub(crate) fn get<T: Object>(id: u64) -> Result<Arc<T>, Failure> {
    find(&table().read().unwrap_or_else(PoisonError::into_inner), id)
}

pub(crate) fn remove<T: Object>(id: u64) -> Result<Arc<T>, Failure> {
    let mut entries = write();
    let object = find(&entries, id)?;
    entries.remove(&id);
    Ok(object)
}

pub(crate) fn remove_all_of(member: u64) {
    let removed: Vec<_> = write().extract_if(|_, entry| entry.member == member).collect();
    // Outside the lock, since it may take a while.
    drop(removed);
}
