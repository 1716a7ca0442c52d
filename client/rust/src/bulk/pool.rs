//! The blocks that a member has given its agent, and which of their bytes are in use.
//!
//! Registering is slow, so a block that falls idle is kept for the next use, up to a
//! bound. A new block is usable at once: its pages are allocated on another thread, and
//! only then does it go to the agent, where whatever names it waits.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use laneway_ipc::bulk::MAX_BLOCKS;
use laneway_ipc::{Block, BlockId, BlockKind, ForkGuard, Memory, SharedMemory};

use crate::{Error, ErrorKind};

/// Smaller allocations share blocks of this size.
const SHARED_BLOCK: usize = 16 << 20;
const HUGE_PAGE: usize = 2 << 20;
const LARGEST: usize = 1 << 40;
/// The most that is kept idle. The longest idle goes first.
const IDLE_BYTES: u64 = 2 << 30;
const IDLE_BLOCKS: usize = 128;

#[derive(Debug)]
pub struct Owned {
    pub block: Block,
    /// A memfd is kept, to give to the next agent.
    memfd: Option<OwnedFd>,
    ready: AtomicBool,
    /// The agent has not taken it, so it goes with its last lease.
    refused: AtomicBool,
}

impl Owned {
    pub fn is_refused(&self) -> bool {
        self.refused.load(Ordering::Relaxed)
    }

    pub fn kind(&self) -> BlockKind {
        if self.memfd.is_some() { BlockKind::Memfd } else { BlockKind::DmaBuf }
    }
}

impl AsFd for Owned {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match (&self.block.memory, &self.memfd) {
            (Memory::DmaBuf(fd), _) | (_, Some(fd)) => fd.as_fd(),
            (Memory::Shared(_), None) => unreachable!("the pool keeps the descriptor of each memfd"),
        }
    }
}

#[derive(Debug)]
struct Entry {
    owned: Arc<Owned>,
    /// The end of each free range, by its start. A dma-buf has none.
    free: BTreeMap<usize, usize>,
    /// A dma-buf's, which is the same for every descriptor of it.
    inode: Option<u64>,
    leases: usize,
    idle_since: u64,
}

#[derive(Debug, Default)]
struct Blocks {
    entries: BTreeMap<BlockId, Entry>,
    next_id: u32,
    clock: u64,
}

struct Inner {
    blocks: Mutex<Blocks>,
    /// A forked child leaves the lock alone.
    fork_guard: ForkGuard,
    changed: AtomicBool,
    /// Called when the agent has something to learn. Without it, no pages are allocated ahead.
    notify: Option<Box<dyn Fn() + Send + Sync>>,
}

#[derive(Clone)]
pub struct Pool(Arc<Inner>);

/// A range of a block. It goes back to the pool when this is dropped.
pub struct Lease {
    pub owned: Arc<Owned>,
    range: Range<usize>,
    pool: Pool,
    /// Keeps a device's memory from being freed.
    owner: Option<Box<dyn Send + Sync>>,
}

/// A handle to some bytes of a lease.
#[derive(Clone)]
pub struct Extent {
    pub lease: Arc<Lease>,
    /// In the block.
    pub range: Range<usize>,
}

fn exhausted(what: String) -> Error {
    Error::new(ErrorKind::LimitExceeded, what)
}

impl Pool {
    pub fn new(notify: Option<Box<dyn Fn() + Send + Sync>>) -> Self {
        Self(Arc::new(Inner {
            blocks: Mutex::default(),
            fork_guard: ForkGuard::here(),
            changed: AtomicBool::new(false),
            notify,
        }))
    }

    fn lock(&self) -> MutexGuard<'_, Blocks> {
        self.0.blocks.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn note_change(&self) {
        self.0.changed.store(true, Ordering::Release);
        self.0.notify.iter().for_each(|notify| notify());
    }

    /// Whether [`Self::ready_blocks`] has changed since this was last asked.
    pub fn take_change(&self) -> bool {
        self.0.changed.load(Ordering::Relaxed) && self.0.changed.swap(false, Ordering::Acquire)
    }

    pub fn ready_blocks(&self) -> BTreeMap<BlockId, Arc<Owned>> {
        let blocks = self.lock();
        let ready = blocks.entries.iter().filter(|(_, entry)| entry.owned.ready.load(Ordering::Acquire));
        ready.map(|(&id, entry)| (id, entry.owned.clone())).collect()
    }

    /// Stops using a block that is over a limit, and lets the idle ones go, so that the next may fit.
    pub fn refuse(&self, id: BlockId) {
        self.lock().entries.entry(id).and_modify(|entry| entry.owned.refused.store(true, Ordering::Relaxed));
        self.drop_idle();
    }

    pub fn drop_idle(&self) {
        let mut blocks = self.lock();
        let idle: Vec<_> = blocks.entries.extract_if(.., |_, entry| entry.leases == 0).collect();
        drop((blocks, idle));
        self.note_change();
    }

    pub fn leases(&self) -> usize {
        self.lock().entries.values().map(|entry| entry.leases).sum()
    }

    pub fn owns(&self, extent: &Extent) -> bool {
        Arc::ptr_eq(&self.0, &extent.lease.pool.0)
    }

    fn lease(
        &self,
        entry: &mut Entry,
        range: Range<usize>,
        used: Range<usize>,
        owner: Option<Box<dyn Send + Sync>>,
    ) -> Extent {
        entry.leases += 1;
        Extent { lease: Arc::new(Lease { owned: entry.owned.clone(), range, pool: self.clone(), owner }), range: used }
    }

    pub fn alloc(&self, len: usize) -> Result<Extent, Error> {
        if self.0.fork_guard.is_forked() {
            return Err(Error::forked());
        }
        if len > LARGEST {
            return Err(exhausted(format!("cannot allocate {len} bytes: the most is 1 TiB")));
        }
        let align = if len < 4096 { 64 } else { 4096 };
        let size = len.max(1).next_multiple_of(align);
        let take = |entry: &mut Entry| {
            let fit = |(&start, &end): (&usize, &usize)| {
                Some(start..end).filter(|_| start.next_multiple_of(align) + size <= end)
            };
            let hole = entry.free.iter().find_map(fit)?;
            let start = hole.start.next_multiple_of(align);
            entry.free.remove(&hole.start);
            entry
                .free
                .extend([(hole.start, start), (start + size, hole.end)].into_iter().filter(|(start, end)| start < end));
            Some(self.lease(entry, start..start + size, start..start + len, None))
        };
        let mut blocks = self.lock();
        // A small allocation must not keep a huge block from falling idle.
        let suits = |entry: &&mut Entry| {
            !entry.owned.is_refused() && entry.owned.block.len <= SHARED_BLOCK.max(2 * size) as u64
        };
        if let Some(extent) = blocks.entries.values_mut().filter(suits).find_map(take) {
            return Ok(extent);
        }

        let block_len = size.max(SHARED_BLOCK).next_multiple_of(HUGE_PAGE);
        let (memory, fd) = SharedMemory::reserve("laneway-pool", block_len)
            .map_err(|error| exhausted(format!("cannot allocate {len} bytes: {error}")))?;
        let entry = blocks.add(block_len as u64, Memory::Shared(memory), Some(fd))?;
        entry.free.insert(0, block_len);
        self.populate(entry.owned.clone());
        Ok(take(entry).expect("a new block has room"))
    }

    fn populate(&self, owned: Arc<Owned>) {
        let (pool, again) = (self.clone(), owned.clone());
        let finish = |pool: &Self, owned: &Owned| {
            owned.ready.store(true, Ordering::Release);
            pool.note_change();
        };
        let work = move || {
            // If this fails, the agent refuses the block.
            let _ = owned.block.shared().zip(owned.memfd.as_ref()).map(|(memory, fd)| memory.populate(fd.as_fd()));
            finish(&pool, &owned);
        };
        if self.0.notify.is_none() || std::thread::Builder::new().name("laneway-pool".into()).spawn(work).is_err() {
            finish(self, &again);
        }
    }

    /// Takes a range of a dma-buf. One that is known already is not registered again.
    pub fn adopt(
        &self,
        fd: BorrowedFd<'_>,
        range: Range<usize>,
        owner: Option<Box<dyn Send + Sync>>,
    ) -> Result<Extent, Error> {
        let refused =
            |error: io::Error| Error::new(ErrorKind::Unsupported, format!("cannot register the memory: {error}"));
        let len = Block::dma_buf_len(fd).map_err(refused)?;
        if range.start > range.end || range.end as u64 > len {
            return Err(Error::new(ErrorKind::OutOfRange, format!("{range:?} is outside a dma-buf of {len} bytes")));
        }
        let inode = Some(rustix::fs::fstat(fd).map_err(|error| refused(error.into()))?.st_ino);
        let mut blocks = self.lock();
        if let Some(entry) = blocks.entries.values_mut().find(|entry| entry.inode == inode && !entry.owned.is_refused())
        {
            return Ok(self.lease(entry, 0..0, range, owner));
        }
        let entry = blocks.add(len, Memory::DmaBuf(fd.try_clone_to_owned().map_err(refused)?), None)?;
        entry.inode = inode;
        entry.owned.ready.store(true, Ordering::Release);
        self.note_change();
        Ok(self.lease(entry, 0..0, range, owner))
    }
}

impl Blocks {
    fn add(&mut self, len: u64, memory: Memory, memfd: Option<OwnedFd>) -> Result<&mut Entry, Error> {
        let next = self.next_id.checked_add(1).filter(|_| self.entries.len() < MAX_BLOCKS);
        self.next_id =
            next.ok_or_else(|| exhausted(format!("a member may have {MAX_BLOCKS} blocks of memory at once")))?;
        let id = BlockId(self.next_id);
        let owned =
            Arc::new(Owned { block: Block { id, len, memory }, memfd, ready: false.into(), refused: false.into() });
        Ok(self.entries.entry(id).or_insert(Entry {
            owned,
            free: BTreeMap::new(),
            inode: None,
            leases: 0,
            idle_since: 0,
        }))
    }

    /// Removes idle blocks until the rest are within the bounds.
    fn evict(&mut self) -> Vec<Entry> {
        let idle = self.entries.iter().filter(|(_, entry)| entry.leases == 0);
        let mut idle: Vec<_> = idle.map(|(&id, entry)| (entry.idle_since, id, entry.owned.block.len)).collect();
        idle.sort_unstable_by(|one, other| other.cmp(one));
        let (mut bytes, mut count) = (0, 0);
        idle.retain(|&(_, _, len)| {
            let kept = bytes + len <= IDLE_BYTES && count < IDLE_BLOCKS;
            (bytes, count) = if kept { (bytes + len, count + 1) } else { (bytes, count) };
            !kept
        });
        idle.into_iter().filter_map(|(_, id, _)| self.entries.remove(&id)).collect()
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if self.pool.0.fork_guard.is_forked() {
            return;
        }
        let mut blocks = self.pool.lock();
        blocks.clock += 1;
        let clock = blocks.clock;
        let Some(entry) = blocks.entries.get_mut(&self.owned.block.id) else { return };
        if !self.range.is_empty() {
            let end = entry.free.remove(&self.range.end).unwrap_or(self.range.end);
            let before = entry.free.range(..self.range.start).next_back().filter(|(_, end)| **end == self.range.start);
            entry.free.insert(before.map_or(self.range.start, |(&start, _)| start), end);
        }
        (entry.leases, entry.idle_since) = (entry.leases - 1, clock);
        let evicted = match (entry.leases, &self.owner) {
            (0, None) if !entry.owned.is_refused() => blocks.evict(),
            (0, _) => Vec::from_iter(blocks.entries.remove(&self.owned.block.id)),
            _ => Vec::new(),
        };
        drop(blocks);
        if !evicted.is_empty() {
            self.pool.note_change();
        }
    }
}

impl Extent {
    pub fn block(&self) -> BlockId {
        self.lease.owned.block.id
    }

    pub fn size(&self) -> usize {
        self.range.len()
    }

    /// # Panics
    /// If `range` is not within this extent.
    #[must_use]
    pub fn slice(&self, range: Range<usize>) -> Self {
        assert!(
            range.start <= range.end && range.end <= self.size(),
            "{range:?} is outside a buffer of {} bytes",
            self.size()
        );
        Self { lease: self.lease.clone(), range: self.range.start + range.start..self.range.start + range.end }
    }

    /// Keeps the program's other handles to these bytes from ever becoming the only ones, and their owner alive.
    pub fn strand(&self) {
        if Arc::strong_count(&self.lease) > 1 || self.lease.owner.is_some() {
            std::mem::forget(self.lease.clone());
        }
    }

    /// Empty for a device's memory.
    pub fn bytes(&self) -> &[u8] {
        self.lease.owned.block.shared().map_or(&[], |memory| memory.view(self.range.clone()))
    }

    /// The caller must know that nothing else uses these bytes.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        self.lease.owned.block.shared().map_or(&mut [], |memory| memory.view_mut(self.range.clone()))
    }
}

impl std::fmt::Debug for Extent {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:?} of {:?}", self.range, self.block())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn live_allocations_never_overlap_and_freed_ones_merge_again() {
        let (pool, mut live) = (Pool::new(None), Vec::<Extent>::new());
        for step in 0..5000_usize {
            let random = step.wrapping_mul(0x9e37_79b9) >> 7;
            if live.len() > 40 {
                live.swap_remove(random % live.len());
            }
            let new = pool.alloc(random % [100, 5000, 100_000][step % 3]).unwrap();
            assert!(live.iter().all(|old| old.range.end <= new.range.start || new.range.end <= old.range.start));
            live.push(new);
        }
        live.clear();
        assert_eq!(pool.alloc(SHARED_BLOCK).unwrap().block(), BlockId(1));
        assert_eq!((pool.ready_blocks().len(), pool.leases()), (1, 0));
    }

    #[test]
    fn a_slice_keeps_its_memory_from_being_given_out() {
        let pool = Pool::new(None);
        let slice = pool.alloc(8192).unwrap().slice(10..20);
        assert!(pool.alloc(8192).unwrap().range.start >= slice.range.end);
    }

    #[test]
    fn idle_blocks_are_kept_up_to_the_bound_and_the_oldest_goes() {
        let pool = Pool::new(None);
        drop([(); 3].map(|()| pool.alloc(1 << 30).unwrap()));
        assert_eq!(pool.ready_blocks().into_keys().collect::<Vec<_>>(), [BlockId(2), BlockId(3)]);
        assert_eq!(pool.alloc(900 << 20).unwrap().block(), BlockId(2));
        assert_eq!(pool.alloc(1).unwrap().block(), BlockId(4));
    }

    #[test]
    fn a_refused_block_is_never_given_out_again_and_takes_the_idle_ones_with_it() {
        let pool = Pool::new(None);
        drop(pool.alloc(1 << 30).unwrap());
        let refused = pool.alloc(1).unwrap();
        pool.refuse(refused.block());
        let next = pool.alloc(1).unwrap();
        drop(refused);
        assert_eq!((next.block(), pool.ready_blocks().len()), (BlockId(3), 1));
    }

    #[test]
    fn what_cannot_be_had_is_a_typed_error() {
        let pool = Pool::new(None);
        assert_eq!(pool.alloc(usize::MAX).unwrap_err().kind(), ErrorKind::LimitExceeded);
        let (_, memfd) = SharedMemory::create("test", 4096).unwrap();
        assert!(pool.adopt(memfd.as_fd(), 0..1, None).unwrap_err().to_string().contains("not a dma-buf"));
    }
}
