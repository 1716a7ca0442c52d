//! The allocator of the memory that lanes reach with no copy. Any thread may use it, without the member's lock.
//!
//! A new block is usable at once. Its pages are allocated on another thread, and only then does it go to the agent,
//! where whatever names it waits.

use std::collections::BTreeSet;
use std::fmt;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use laneway_ipc::{BlockId, SharedMemory};

use super::block::{BlockSource, PoolBlock};
use super::block_table::{BlockRef, BlockState, BlockTable, block_len};
use super::deferred::Deferred;
use super::free_list::rounded;
use crate::{Error, ErrorKind};

const LARGEST: usize = 1 << 40;

struct Inner {
    /// A forked child leaves this alone, since a thread that it lacks may hold it.
    table: Mutex<BlockTable>,
    /// Whether the table has changes, so that asking needs no lock.
    changed: AtomicBool,
    source: Box<dyn BlockSource>,
}

#[derive(Clone)]
pub struct Pool(Arc<Inner>);

/// A range of a block, which goes back to the pool when this is dropped.
struct Allocation {
    block: BlockRef,
    range: Range<usize>,
    pool: Pool,
    /// Keeps a device's memory from being freed.
    owner: Option<Box<dyn Send + Sync>>,
}

/// A handle to some bytes of an allocation.
#[derive(Clone)]
pub struct Extent {
    allocation: Arc<Allocation>,
    /// In the block.
    pub range: Range<usize>,
}

impl Pool {
    pub fn new(source: Box<dyn BlockSource>) -> Self {
        Self(Arc::new(Inner { table: Mutex::default(), changed: AtomicBool::new(false), source }))
    }

    fn lock(&self) -> MutexGuard<'_, BlockTable> {
        self.0.table.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Changes the table, and tells the source if the agent has something to learn.
    fn update<T>(&self, change: impl FnOnce(&mut BlockTable) -> T) -> T {
        let mut table = self.lock();
        let result = change(&mut table);
        let changed = !table.changed.is_empty();
        drop(table);
        if changed && !self.0.changed.swap(true, Ordering::AcqRel) {
            self.0.source.on_change();
        }
        result
    }

    pub fn alloc(&self, len: usize) -> Result<Extent, Error> {
        let exhausted = |why: &dyn fmt::Display| {
            Error::new(ErrorKind::LimitExceeded, format!("cannot allocate {len} bytes: {why}"))
        };
        if self.0.source.is_forked() {
            return Err(Error::forked());
        }
        if len > LARGEST {
            return Err(exhausted(&"the most is 1 TiB"));
        }
        let size = rounded(len);
        let mut table = self.lock();
        if let Some((block, range)) = table.allocate(size) {
            let used = range.start..range.start + len;
            return Ok(self.extent(block, range, used, None));
        }

        table.make_room(block_len(size) as u64);
        let id = table.next_id()?;
        let block = self.0.source.create(id, block_len(size));
        let block = Arc::new(block.map_err(|error| exhausted(&error))?);
        table.add_host(block.clone(), size);
        drop(table);
        // The agent hears of any blocks that have gone before it hears of this one.
        self.update(|_| {});
        let pool = self.clone();
        self.0.source.populate(block.clone(), Box::new(move || pool.update(|table| table.on_populated(id))));
        Ok(self.extent(block, 0..size, 0..len, None))
    }

    /// Takes a range of a dma-buf. `open` is called unless one with that inode is in the pool already.
    /// `owner` is dropped once nothing can touch the range, and the dma-buf is not kept beyond that.
    pub fn adopt(
        &self,
        inode: u64,
        range: Range<usize>,
        owner: Option<Box<dyn Send + Sync>>,
        open: impl FnOnce(BlockId) -> Result<Deferred<PoolBlock>, Error>,
    ) -> Result<Extent, Error> {
        let block = self.update(|table| {
            if let Some(known) = table.reuse_dma_buf(inode) {
                return Ok(known);
            }
            let block = Arc::new(open(table.next_id()?)?);
            table.add_dma_buf(block.clone(), inode);
            Ok::<_, Error>(block)
        })?;
        Ok(self.extent(block, 0..0, range, owner))
    }

    fn extent(
        &self,
        block: BlockRef,
        range: Range<usize>,
        used: Range<usize>,
        owner: Option<Box<dyn Send + Sync>>,
    ) -> Extent {
        Extent { allocation: Arc::new(Allocation { block, range, pool: self.clone(), owner }), range: used }
    }

    /// Stops using a block that is over a limit, and lets the idle ones go, so that the next may fit.
    pub(crate) fn refuse(&self, id: BlockId) {
        self.update(|table| {
            table.refuse(id);
            table.evict(0);
        });
    }

    pub fn drop_idle(&self) {
        self.update(|table| table.evict(0));
    }

    pub(super) fn sweep(&self) {
        self.update(BlockTable::sweep);
    }

    #[inline]
    pub(crate) fn has_changes(&self) -> bool {
        self.0.changed.load(Ordering::Relaxed)
    }

    /// The blocks that have become ready or have gone since this was last called.
    pub(super) fn take_changes(&self) -> Option<BTreeSet<BlockId>> {
        if !self.has_changes() || self.0.source.is_forked() {
            return None;
        }
        self.0.changed.swap(false, Ordering::AcqRel).then(|| std::mem::take(&mut self.lock().changed))
    }

    pub(super) fn block_ids(&self) -> BTreeSet<BlockId> {
        self.lock().ids().collect()
    }

    pub(super) fn block(&self, id: BlockId) -> Option<(BlockRef, BlockState)> {
        self.lock().get(id)
    }

    /// How many allocations are alive.
    pub fn allocations(&self) -> usize {
        self.lock().allocations()
    }

    /// Of all its blocks of host memory, the idle ones included.
    pub fn host_bytes(&self) -> u64 {
        if self.0.source.is_forked() { 0 } else { self.lock().host_bytes() }
    }

    pub fn owns(&self, extent: &Extent) -> bool {
        Arc::ptr_eq(&self.0, &extent.allocation.pool.0)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if !self.pool.0.source.is_forked() {
            self.pool.update(|table| table.free(self.block.id, self.range.clone(), self.owner.is_none()));
        }
    }
}

impl Extent {
    pub fn block(&self) -> BlockId {
        self.allocation.block.id
    }

    pub(crate) fn pool_block(&self) -> &PoolBlock {
        &self.allocation.block
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.range.len()
    }

    #[inline]
    fn memory(&self) -> Option<&SharedMemory> {
        self.allocation.block.memory.as_ref()
    }

    /// False for a device's memory.
    pub fn is_mapped(&self) -> bool {
        self.memory().is_some()
    }

    /// Whether this is the only handle to its allocation.
    pub fn is_unique(&mut self) -> bool {
        Arc::get_mut(&mut self.allocation).is_some()
    }

    /// Where `range` of this extent lies in the block.
    fn in_block(&self, range: Range<usize>) -> Range<usize> {
        let size = self.size();
        assert!(range.start <= range.end && range.end <= size, "{range:?} is outside a buffer of {size} bytes");
        self.range.start + range.start..self.range.start + range.end
    }

    /// # Panics
    /// Like [`Self::write_at`] and [`Self::read_at`], if the range is not within this extent.
    #[must_use]
    pub fn slice(&self, range: Range<usize>) -> Self {
        Self { allocation: self.allocation.clone(), range: self.in_block(range) }
    }

    /// Copies bytes in without making a reference to the memory, so `bytes` may lie in it.
    pub fn write_at(&self, offset: usize, bytes: &[u8]) {
        let range = self.in_block(offset..offset.saturating_add(bytes.len()));
        if let Some(memory) = self.memory() {
            memory.write(range.start, bytes);
        }
    }

    /// Copies bytes out without making a reference to the memory.
    pub fn read_at(&self, offset: usize, bytes: &mut [u8]) {
        let range = self.in_block(offset..offset.saturating_add(bytes.len()));
        if let Some(memory) = self.memory() {
            memory.read(range.start, bytes);
        }
    }

    /// Keeps the program's other handles to these bytes from ever becoming the only ones, and their owner alive.
    pub(crate) fn leak(&self) {
        if Arc::strong_count(&self.allocation) > 1 || self.allocation.owner.is_some() {
            std::mem::forget(self.allocation.clone());
        }
    }

    /// Empty for a device's memory.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        self.memory().map_or(&[], |memory| memory.view(self.range.clone()))
    }

    /// The caller must know that nothing else uses these bytes.
    #[inline]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        self.memory().map_or(&mut [], |memory| memory.view_mut(self.range.clone()))
    }
}

impl fmt::Debug for Extent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} of {:?}", self.range, self.block())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::block_table::SHARED_BLOCK;
    use crate::testing;

    fn blocks(pool: &Pool) -> Vec<BlockId> {
        pool.lock().ids().collect()
    }

    #[test]
    fn live_allocations_never_overlap_and_freed_ones_merge_again() {
        let pool = testing::pool();
        let mut live = Vec::<Extent>::new();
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
        assert_eq!((blocks(&pool).len(), pool.allocations()), (1, 0));
    }

    #[test]
    fn a_slice_keeps_its_memory_from_being_given_out() {
        let pool = testing::pool();
        let slice = pool.alloc(8192).unwrap().slice(10..20);
        assert!(pool.alloc(8192).unwrap().range.start >= slice.range.end);
    }

    #[test]
    fn idle_blocks_are_kept_up_to_the_bound_and_the_oldest_goes() {
        let pool = testing::pool();
        drop([(); 3].map(|()| pool.alloc(1 << 30).unwrap()));
        assert_eq!(blocks(&pool), [BlockId(2), BlockId(3)]);
        assert_eq!(pool.alloc(900 << 20).unwrap().block(), BlockId(2));
        assert_eq!(pool.alloc(1).unwrap().block(), BlockId(4));
    }

    #[test]
    fn the_pool_holds_about_what_is_in_use_whatever_the_sizes() {
        for size in [(1 << 20) + 1, (5 << 20) + (1 << 19), (8 << 20) + 4096, 17 << 20] {
            let pool = testing::pool();
            let live: Vec<_> = (0..60).map(|_| pool.alloc(size).unwrap()).collect();
            assert!(pool.host_bytes() <= (live.len() * (size + 4096) + SHARED_BLOCK) as u64, "{size}");
        }
        let pool = testing::pool();
        for mib in 18..=100 {
            drop(pool.alloc(mib << 20).unwrap());
        }
        assert!(pool.host_bytes() <= (150 + 16) << 20);
    }

    #[test]
    fn a_block_goes_once_it_has_been_idle_from_one_sweep_to_the_next() {
        let pool = testing::pool();
        drop([pool.alloc(1 << 30).unwrap(), pool.alloc(1).unwrap()]);
        pool.sweep();
        drop(pool.alloc(1).unwrap());
        pool.sweep();
        assert_eq!(blocks(&pool), [BlockId(2)]);
        pool.sweep();
        assert_eq!(blocks(&pool), []);
    }

    #[test]
    fn a_refused_block_is_never_given_out_again_and_takes_the_idle_ones_with_it() {
        let pool = testing::pool();
        drop(pool.alloc(1 << 30).unwrap());
        let refused = pool.alloc(1).unwrap();
        pool.refuse(refused.block());
        let next = pool.alloc(1).unwrap();
        drop(refused);
        assert_eq!((next.block(), blocks(&pool).len()), (BlockId(3), 1));
    }

    #[test]
    fn what_cannot_be_had_is_a_typed_error() {
        let pool = testing::pool();
        assert_eq!(pool.alloc(usize::MAX).unwrap_err().kind, ErrorKind::LimitExceeded);
    }

    #[test]
    fn a_page_or_more_is_aligned_to_a_page_whatever_gaps_small_allocations_leave() {
        let pool = testing::pool();
        let live: Vec<_> = (0..200).map(|step| pool.alloc([64, 4096, 100, 9000][step % 4]).unwrap()).collect();
        assert!(live.iter().filter(|extent| extent.size() >= 4096).all(|extent| extent.range.start % 4096 == 0));
    }

    #[test]
    fn bytes_can_be_copied_within_one_extent() {
        let extent = testing::pool().alloc(8).unwrap();
        extent.write_at(0, b"abcdefgh");
        extent.write_at(1, &extent.bytes()[..4]);
        let mut read = [0; 6];
        extent.read_at(1, &mut read);
        assert_eq!(&read, b"abcdfg");
    }
}
