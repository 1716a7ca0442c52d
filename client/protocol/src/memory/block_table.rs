//! The pool's books: its blocks, how many allocations each has, and which are idle.
//!
//! Small allocations share blocks, and a larger one has a block to itself. Registering memory is slow, so a block that
//! falls idle is kept for the next use. But idle blocks count against the pod's limit, so they go after a while, and
//! sooner if a new block would take the pool far beyond the most that has been in use.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use laneway_ipc::BlockId;
use laneway_ipc::bulk::MAX_BLOCKS;

use super::block::PoolBlock;
use super::deferred::Deferred;
use super::free_list::FreeList;
use crate::seq_queue::{Seq, SeqQueue};
use crate::{Error, ErrorKind};

pub(super) const SHARED_BLOCK: usize = 16 << 20;
/// An allocation up to this size leaves little of a shared block unused.
const SMALL: usize = SHARED_BLOCK / 16;
/// The most that is kept idle. The longest idle goes first.
const IDLE_BYTES: u64 = 2 << 30;
const IDLE_BLOCKS: usize = 128;

pub(super) type BlockRef = Arc<Deferred<PoolBlock>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum BlockState {
    /// It can be used, but goes to the agent only once it has its pages.
    Populating,
    Ready,
    /// The agent has not taken it. It is not given out again, and goes with its last allocation.
    Refused,
}

struct Entry {
    block: BlockRef,
    state: BlockState,
    /// A dma-buf's, which is the same for every file descriptor of it.
    inode: Option<u64>,
    allocations: usize,
    /// Its place in [`BlockTable::idle`].
    idle: Option<Seq>,
}

impl Entry {
    fn is_shared(&self) -> bool {
        self.inode.is_none() && self.block.len <= SHARED_BLOCK as u64
    }
}

/// The length of a new block for an allocation of `size` bytes. It has no room that another such could not use.
pub(super) fn block_len(size: usize) -> usize {
    if size <= SMALL { SHARED_BLOCK } else { size * (SHARED_BLOCK / size).max(1) }
}

/// As much as may be held for `bytes` that are needed.
fn with_slack(bytes: u64) -> u64 {
    bytes + bytes / 2
}

#[derive(Default)]
pub(super) struct BlockTable {
    entries: BTreeMap<BlockId, Entry>,
    last_id: u32,
    free: FreeList,
    by_inode: BTreeMap<u64, BlockId>,
    idle: SeqQueue<BlockId>,
    idle_bytes: u64,
    /// Of all blocks, and the most that have been in use at once since the last sweep.
    bytes: u64,
    peak_bytes: u64,
    /// The blocks that fell idle before this did so before the last sweep.
    swept: Option<Seq>,
    /// The idle blocks that are larger than a shared one, by length.
    idle_large: BTreeSet<(u64, BlockId)>,
    /// The blocks that have become ready or have gone since the agent was last told.
    pub changed: BTreeSet<BlockId>,
}

impl BlockTable {
    pub fn get(&self, id: BlockId) -> Option<(BlockRef, BlockState)> {
        self.entries.get(&id).map(|entry| (entry.block.clone(), entry.state))
    }

    pub fn ids(&self) -> impl Iterator<Item = BlockId> {
        self.entries.keys().copied()
    }

    pub fn allocations(&self) -> usize {
        self.entries.values().map(|entry| entry.allocations).sum()
    }

    pub fn host_bytes(&self) -> u64 {
        self.entries.values().filter(|entry| entry.inode.is_none()).map(|entry| entry.block.len).sum()
    }

    pub fn next_id(&mut self) -> Result<BlockId, Error> {
        let Some(id) = self.last_id.checked_add(1).filter(|_| self.entries.len() < MAX_BLOCKS) else {
            let message = format!("a member may have {MAX_BLOCKS} blocks of memory at once");
            return Err(Error::new(ErrorKind::LimitExceeded, message));
        };
        self.last_id = id;
        Ok(BlockId(id))
    }

    /// Adds a block of host memory, of which the first `size` bytes are allocated.
    pub fn add_host(&mut self, block: BlockRef, size: usize) {
        let entry = Entry { block, state: BlockState::Populating, inode: None, allocations: 1, idle: None };
        if entry.is_shared() {
            self.free.put(entry.block.id, size..block_len(size));
        }
        self.insert(entry);
    }

    fn insert(&mut self, entry: Entry) {
        self.bytes += entry.block.len;
        self.entries.insert(entry.block.id, entry);
        self.peak_bytes = self.peak_bytes.max(self.bytes - self.idle_bytes);
    }

    /// Removes the idle blocks that a new one of `len` bytes would make too many.
    pub fn make_room(&mut self, len: u64) {
        let most = with_slack(self.peak_bytes.max(self.bytes - self.idle_bytes + len)) + SHARED_BLOCK as u64;
        while self.bytes + len > most
            && let Some((_, &id)) = self.idle.front()
        {
            self.remove(id);
        }
    }

    /// Removes the blocks that have been idle since the last sweep.
    pub fn sweep(&mut self) {
        while let Some((seq, &id)) = self.idle.front()
            && Some(seq) < self.swept
        {
            self.remove(id);
        }
        self.swept = Some(self.idle.next_seq());
        self.peak_bytes = self.peak_bytes.min(self.bytes);
    }

    /// Adds a dma-buf, with one allocation.
    pub fn add_dma_buf(&mut self, block: BlockRef, inode: u64) {
        self.by_inode.insert(inode, block.id);
        self.changed.insert(block.id);
        let entry = Entry { block, state: BlockState::Ready, inode: Some(inode), allocations: 1, idle: None };
        self.insert(entry);
    }

    pub fn on_populated(&mut self, id: BlockId) {
        if let Some(entry) = self.entries.get_mut(&id) {
            entry.state = BlockState::Ready;
            self.changed.insert(id);
        }
    }

    /// Takes `size` bytes of a block that exists. A small allocation must not keep a huge block from falling idle, so
    /// it takes a large block only if it fills most of it.
    pub fn allocate(&mut self, size: usize) -> Option<(BlockRef, Range<usize>)> {
        let (id, range) = self.free.take(size).or_else(|| {
            let fitting = (size as u64, BlockId(0))..=(with_slack(size as u64), BlockId(u32::MAX));
            self.idle_large.range(fitting).next().map(|&(_, id)| (id, 0..size))
        })?;
        Some((self.add_allocation(id)?, range))
    }

    /// Adds an allocation to a dma-buf that is known already.
    pub fn reuse_dma_buf(&mut self, inode: u64) -> Option<BlockRef> {
        self.add_allocation(*self.by_inode.get(&inode)?)
    }

    fn add_allocation(&mut self, id: BlockId) -> Option<BlockRef> {
        self.end_idleness(id);
        self.peak_bytes = self.peak_bytes.max(self.bytes - self.idle_bytes);
        let entry = self.entries.get_mut(&id)?;
        entry.allocations += 1;
        Some(entry.block.clone())
    }

    /// Ends an allocation. If it was its block's last, the block is kept idle only if `keep` allows it.
    pub fn free(&mut self, id: BlockId, range: Range<usize>, keep: bool) {
        let Some(entry) = self.entries.get_mut(&id) else { return };
        let refused = entry.state == BlockState::Refused;
        if entry.is_shared() && !refused {
            self.free.put(id, range);
        }
        entry.allocations -= 1;
        if entry.allocations > 0 {
            return;
        }
        // Keeping a large block that lacks its pages would mean allocating them for nobody.
        let is_unfilled = entry.state == BlockState::Populating && !entry.is_shared();
        if !keep || refused || is_unfilled || entry.block.len > IDLE_BYTES {
            return self.remove(id);
        }
        entry.idle = Some(self.idle.push(id));
        self.idle_bytes += entry.block.len;
        if entry.inode.is_none() && !entry.is_shared() {
            self.idle_large.insert((entry.block.len, id));
        }
        self.evict(IDLE_BLOCKS);
    }

    pub fn refuse(&mut self, id: BlockId) {
        if let Some(entry) = self.entries.get_mut(&id) {
            entry.state = BlockState::Refused;
            self.withhold(id);
        }
    }

    /// Removes idle blocks until at most `most` are left, and they are within the bound on bytes.
    pub fn evict(&mut self, most: usize) {
        while (self.idle.len() > most || self.idle_bytes > IDLE_BYTES)
            && let Some((_, &id)) = self.idle.front()
        {
            self.remove(id);
        }
    }

    fn remove(&mut self, id: BlockId) {
        self.end_idleness(id);
        self.withhold(id);
        self.bytes -= self.entries.remove(&id).map_or(0, |entry| entry.block.len);
        self.changed.insert(id);
    }

    /// Keeps later allocations out of a block.
    fn withhold(&mut self, id: BlockId) {
        self.free.remove_block(id);
        if let Some(inode) = self.entries.get(&id).and_then(|entry| entry.inode)
            && self.by_inode.get(&inode) == Some(&id)
        {
            self.by_inode.remove(&inode);
        }
    }

    fn end_idleness(&mut self, id: BlockId) {
        if let Some(entry) = self.entries.get_mut(&id)
            && let Some(seq) = entry.idle.take()
        {
            self.idle.remove(seq);
            self.idle_bytes -= entry.block.len;
            self.idle_large.remove(&(entry.block.len, id));
        }
    }
}
