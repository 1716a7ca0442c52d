//! The keys of a connection whose provider has no device to check them.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use laneway_engine::frame::RemoteKey;
use laneway_ipc::Block;

/// A key's addresses are offsets in its block.
#[derive(Debug, Default)]
pub(crate) struct Exposed {
    /// With whether each may be written.
    ranges: BTreeMap<u32, (Arc<Block>, Range<u64>, bool)>,
    next_key: u32,
}

impl Exposed {
    pub fn open(&mut self, block: &Arc<Block>, range: Range<u64>, writable: bool) -> RemoteKey {
        while self.ranges.contains_key(&self.next_key) {
            self.next_key = self.next_key.wrapping_add(1);
        }
        let key = RemoteKey { address: range.start, rkey: self.next_key };
        self.ranges.insert(key.rkey, (block.clone(), range, writable));
        self.next_key = self.next_key.wrapping_add(1);
        key
    }

    pub fn close(&mut self, key: u32) {
        self.ranges.remove(&key);
    }

    /// The block, if the key allows this.
    pub fn reach(&self, key: u32, start: u64, len: u32, write: bool) -> Option<&Arc<Block>> {
        let (block, range, writable) = self.ranges.get(&key)?;
        (range.start <= start && start.checked_add(len.into())? <= range.end && (*writable || !write)).then_some(block)
    }
}
