//! What the simulator, the fuzzer and the unit tests give an endpoint in place of the library's threads.

use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use laneway_ipc::{BlockId, Geometry, Region, SharedMemory};

use crate::Error;
use crate::copy;
use crate::memory::{BlockSource, CopiedMemory, Deferred, LocalMemory, Pool, PoolBlock};

/// Its blocks are ready at once, and have no pages until they are touched.
struct SparseBlocks;

impl BlockSource for SparseBlocks {
    fn create(&self, id: BlockId, len: usize) -> io::Result<Deferred<PoolBlock>> {
        let (memory, memfd) = SharedMemory::reserve("laneway-pool", len)?;
        Ok(Deferred::new(PoolBlock::shared(id, len, memory, memfd), None))
    }

    fn populate(&self, _: Arc<Deferred<PoolBlock>>, done: Box<dyn FnOnce() + Send>) {
        done();
    }

    fn on_change(&self) {}

    fn is_forked(&self) -> bool {
        false
    }
}

pub fn pool() -> Pool {
    Pool::new(Box::new(SparseBlocks))
}

pub fn region(geometry: Geometry) -> io::Result<(Deferred<Region>, OwnedFd)> {
    let (region, memfd) = Region::create(geometry)?;
    Ok((Deferred::new(region, None), memfd))
}

/// Gives the tokens 1, 2, 3 and so on.
pub fn counted_tokens() -> Box<dyn FnMut() -> u64 + Send> {
    let mut last = 0;
    Box::new(move || {
        last += 1;
        last
    })
}

/// Ordinary memory that a test can look into.
pub struct Bytes(Mutex<Vec<u8>>);

impl Bytes {
    pub fn new(bytes: Vec<u8>) -> Arc<Self> {
        Arc::new(Self(Mutex::new(bytes)))
    }

    pub fn memory(bytes: Vec<u8>) -> LocalMemory {
        LocalMemory::Copied(Self::new(bytes))
    }

    pub fn lock(&self) -> MutexGuard<'_, Vec<u8>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl CopiedMemory for Bytes {
    fn size(&self) -> usize {
        self.lock().len()
    }

    fn gather(&self, ranges: &[Range<usize>], into: &mut [u8]) -> Result<(), Error> {
        copy::gather(&self.lock(), ranges, into);
        Ok(())
    }

    fn scatter(&self, ranges: &[Range<usize>], from: &[u8]) -> Result<(), Error> {
        copy::scatter(&mut self.lock(), ranges, from);
        Ok(())
    }
}
