//! The memory that programs use: from the pool, ordinary, or a list of both.
//!
//! Whenever memory comes back to the program, it is refilled and guarded for a while. No device and no copy may read or
//! write it then.

use std::any::Any;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use laneway_protocol::memory::{CopiedMemory, LocalMemory};
use laneway_protocol::{Error, copy};

use crate::world::{MS, Process, World};

struct Ordinary {
    bytes: Mutex<Vec<u8>>,
    guarded: Mutex<Vec<Range<usize>>>,
    is_plain: bool,
}

impl Ordinary {
    fn of(part: &LocalMemory) -> &Self {
        let LocalMemory::Copied(memory) = part else { panic!("{part:?} is not ordinary") };
        (&**memory as &dyn Any).downcast_ref().unwrap()
    }

    fn touch(&self, ranges: &[Range<usize>]) {
        for guarded in self.guarded.lock().unwrap().iter() {
            let overlaps = |range: &Range<usize>| range.start.max(guarded.start) < range.end.min(guarded.end);
            assert!(!ranges.iter().any(overlaps), "no late touch: a copy reached memory that its member had got back");
        }
    }
}

impl CopiedMemory for Ordinary {
    fn size(&self) -> usize {
        self.bytes.lock().unwrap().len()
    }

    fn gather(&self, ranges: &[Range<usize>], into: &mut [u8]) -> Result<(), Error> {
        self.touch(ranges);
        copy::gather(&self.bytes.lock().unwrap(), ranges, into);
        Ok(())
    }

    fn scatter(&self, ranges: &[Range<usize>], from: &[u8]) -> Result<(), Error> {
        self.touch(ranges);
        copy::scatter(&mut self.bytes.lock().unwrap(), ranges, from);
        Ok(())
    }

    fn is_plain(&self) -> bool {
        self.is_plain
    }
}

pub fn contents(memory: &LocalMemory) -> Vec<u8> {
    let of_part = |part: &LocalMemory| match part.extent() {
        Some(extent) => extent.bytes().to_vec(),
        None => Ordinary::of(part).bytes.lock().unwrap().clone(),
    };
    memory.parts().iter().flat_map(of_part).collect()
}

impl World {
    pub fn memory_with(&mut self, index: usize, bytes: &[u8]) -> LocalMemory {
        if !self.one_in(4) {
            return self.part_with(index, bytes);
        }
        let (first, rest) = bytes.split_at(self.rng.usize(..=bytes.len()));
        let (second, third) = rest.split_at(self.rng.usize(..=rest.len()));
        LocalMemory::list([first, second, third].map(|part| self.part_with(index, part)).into())
    }

    fn part_with(&mut self, index: usize, bytes: &[u8]) -> LocalMemory {
        if self.one_in(3) {
            let bytes = Mutex::new(bytes.to_vec());
            return LocalMemory::Copied(Arc::new(Ordinary {
                bytes,
                guarded: Mutex::default(),
                is_plain: self.rng.bool(),
            }));
        }
        let extent = self.members[index].pool.alloc(bytes.len()).unwrap();
        extent.write_at(0, bytes);
        LocalMemory::Pooled(extent)
    }

    /// Gives the ledger's guards. Ordinary memory is never used again, so it stays guarded.
    pub fn guard(&mut self, index: usize, memory: &LocalMemory, range: Range<usize>) -> Vec<u64> {
        let mut guards = Vec::new();
        let mut start = 0;
        for part in memory.parts() {
            let within = |offset: usize| offset.saturating_sub(start).min(part.size());
            let range = within(range.start)..within(range.end);
            match part.extent() {
                Some(extent) => guards.push(self.ledger.guard(index, &extent.slice(range))),
                None => Ordinary::of(part).guarded.lock().unwrap().push(range),
            }
            start += part.size();
        }
        guards
    }

    pub fn keep(&mut self, index: usize, memory: LocalMemory) {
        for extent in memory.parts().iter().filter_map(LocalMemory::extent) {
            extent.clone().bytes_mut().fill(0xee);
        }
        let guards = self.guard(index, &memory, 0..memory.size());
        let delay = self.delay(50 * MS);
        self.members[index].holding += 1;
        self.within(Process::Library(index), delay, move |world| {
            for guard in guards {
                world.ledger.unguard(guard);
            }
            world.members[index].holding -= 1;
            drop(memory);
        });
    }

    /// The copy thread takes a copy, and runs it a while later. Anything may happen in between, and before it reports.
    pub fn run_copy(&mut self, index: usize) {
        self.members[index].copy_thread_is_awake = false;
        let Some(job) = self.library(index, |endpoint, _| endpoint.next_copy()) else { return };
        let reach = if !self.calm && self.one_in(10) { 50 * MS } else { 100 };
        let delay = self.delay(reach);
        self.within(Process::Library(index), delay, move |world| {
            let copied = job.run();
            world.count("copy made");
            let delay = world.delay(20);
            world.within(Process::Library(index), delay, move |world| {
                world.library(index, |endpoint, _| endpoint.on_copied(copied));
            });
        });
    }
}
