//! The rkeys of a connection whose provider has no device to check them. Their addresses are offsets in a block.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use laneway_engine::frame::RemoteKey;
use laneway_ipc::Block;

#[derive(Debug)]
struct Rights {
    block: Arc<Block>,
    range: Range<u64>,
    writable: bool,
}

#[derive(Debug, Default)]
pub(crate) struct KeyTable {
    by_rkey: BTreeMap<u32, Rights>,
    next_rkey: u32,
}

impl KeyTable {
    pub fn grant(&mut self, block: &Arc<Block>, range: Range<u64>, writable: bool) -> RemoteKey {
        while self.by_rkey.contains_key(&self.next_rkey) {
            self.next_rkey = self.next_rkey.wrapping_add(1);
        }
        let key = RemoteKey { address: range.start, rkey: self.next_rkey };
        self.by_rkey.insert(key.rkey, Rights { block: block.clone(), range, writable });
        self.next_rkey = self.next_rkey.wrapping_add(1);
        key
    }

    pub fn release(&mut self, rkey: u32) {
        self.by_rkey.remove(&rkey);
    }

    /// Gives the block if the rkey allows this access.
    pub fn check(&self, rkey: u32, start: u64, len: u32, is_write: bool) -> Option<&Arc<Block>> {
        let Rights { block, range, writable } = self.by_rkey.get(&rkey)?;
        let is_within = range.start <= start && start.checked_add(len.into())? <= range.end;
        (is_within && (*writable || !is_write)).then_some(block)
    }
}
