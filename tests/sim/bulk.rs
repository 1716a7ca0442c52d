//! What members do with exports. Whenever memory comes back to the program, it is
//! refilled and guarded for a while: no device may read or write it then.
//!
//! The first half of an export never changes, and is what reads take. Each write gets a
//! part of the second half to itself.

use std::ops::Range;

use laneway_ipc::bulk::{Direction, Token};
use laneway_protocol::memory::{Body, Extent, LocalMemory};
use laneway_protocol::ops::Completion;
use laneway_protocol::rma::{Notify, Rights, Target, TransferSpec};
use laneway_protocol::{Endpoint, NEVER};

use crate::ledger::{Number, pattern};
use crate::trace;
use crate::world::{MS, Process, SECOND, World};

const HALF: usize = 4000;

pub struct Export {
    owner: usize,
    token: Token,
    /// Until it is back with its owner.
    memory: Option<Extent>,
    pub revoking: bool,
    /// Where the next write goes.
    cursor: usize,
    guards: Vec<u64>,
}

fn content(export: usize) -> Vec<u8> {
    pattern(u32::MAX / 2 + u32::try_from(export).unwrap(), HALF)
}

impl World {
    pub fn keep(&mut self, index: usize, mut memory: Extent) {
        memory.bytes_mut().fill(0xee);
        let (guard, delay) = (self.ledger.guard(index, &memory), self.delay(50 * MS));
        self.members[index].holding += 1;
        self.within(Process::Library(index), delay, move |world| {
            world.ledger.unguard(guard);
            world.members[index].holding -= 1;
            drop(memory);
        });
    }

    pub fn export(&mut self, index: usize) {
        let (id, mut memory) = (self.ledger.exports.len(), self.members[index].pool.alloc(2 * HALF).unwrap());
        memory.bytes_mut()[..HALF].copy_from_slice(&content(id));
        let rights = Rights { writable: true, to: None, expires: NEVER };
        let guard = self.library(index, |endpoint, _| endpoint.export(memory.clone(), rights)).unwrap();
        let (token, guards) = (guard.token, Vec::new());
        trace!(self, "library {index}: export {id} {token:?}");
        self.ledger.exports.push(Export {
            owner: index,
            token,
            memory: Some(memory.clone()),
            revoking: false,
            cursor: HALF,
            guards,
        });

        let reach = self.rng.choice([5 * MS, 200 * MS, SECOND]).unwrap();
        let life = self.rng.u64(..reach);
        self.members[index].holding += 1;
        self.within(Process::Library(index), life, move |world| {
            world.ledger.exports[id].revoking = true;
            let start = |endpoint: &mut Endpoint, params, now| {
                let op = endpoint.revoke(params, token, LocalMemory::Pooled(memory), now);
                drop(guard);
                op
            };
            world.start_op(index, None, start, move |world, done| {
                let Completion { result: Ok(_), memory: Some(LocalMemory::Pooled(memory)), .. } = done else {
                    panic!("a revoke gave {done:?}")
                };
                world.ledger.exports[id].memory = None;
                for guard in std::mem::take(&mut world.ledger.exports[id].guards) {
                    world.ledger.unguard(guard);
                }
                world.members[index].holding -= 1;
                world.count("export revoked");
                world.keep(index, memory);
            });
        });
    }

    pub fn transfer(&mut self, index: usize) {
        let exports = &self.ledger.exports;
        let recent: Vec<_> = (0..exports.len()).rev().filter(|&id| exports[id].owner != index).take(3).collect();
        let Some(id) = self.rng.choice(recent) else { return self.export(index) };
        let (len, write, notify, timeout) = (self.rng.usize(..1000), self.rng.bool(), self.rng.bool(), self.timeout());
        let export = &mut self.ledger.exports[id];
        let write = write && export.cursor + len <= 2 * HALF;
        let start = if write { export.cursor } else { self.rng.usize(..HALF - len) };
        export.cursor += if write { len } else { 0 };
        let (owner, token) = (export.owner, export.token);

        let number = self.ledger.begin((index, owner), [0, 0], false, self.now, timeout);
        self.ledger.set_transfer(number, id, write.then_some(start..start + len), write && notify);
        trace!(self, "library {index}: transfer {number} of export {id}, write: {write}");
        let bytes = if write { pattern(!number, len) } else { vec![0; len] };
        let memory = if self.one_in(4) {
            LocalMemory::Heap(Box::new(bytes))
        } else {
            let mut extent = self.members[index].pool.alloc(len).unwrap();
            extent.bytes_mut().copy_from_slice(&bytes);
            LocalMemory::Pooled(extent)
        };
        let cut = if self.rng.bool() { self.rng.usize(..=len) } else { 0 };
        let ranges = [cut..len, 0..cut].map(|part| ((start + part.start) as u64, part.start as u64, part.len() as u64));
        let direction = if write { Direction::Write } else { Direction::Read };
        let target = Target { peer: self.members[owner].identity.incarnation, token, direction, overflow: false };
        let mut spec = TransferSpec::new(target, &ranges, len).unwrap();
        spec.notify = (write && notify).then(|| Notify { tag: number.into(), body: Body::default() });

        let begin = |endpoint: &mut Endpoint, params, now| endpoint.transfer(params, spec, memory, now);
        let op = self.start_op(index, timeout, begin, move |world, Completion { result, memory, .. }| {
            if let Err(error) = result {
                return world.fail(index, number, &error, memory);
            }
            let memory = memory.expect("a transfer gave no memory back");
            let bytes = match &memory {
                LocalMemory::Pooled(extent) => extent.bytes(),
                LocalMemory::Heap(bytes) => &bytes[..],
            };
            assert!(
                write || *bytes == content(id)[start..start + len],
                "read {number} gave other bytes than the export's"
            );
            world.check_written(number);
            world.ledger.succeed(number);
            world.count(if write { "write done" } else { "read done" });
            if let LocalMemory::Pooled(extent) = memory {
                world.keep(index, extent);
            }
        });
        self.maybe_cancel(index, number, op);
    }

    /// Once a write has been reported, to either end, all of it is in place and none of it lands again.
    pub fn check_written(&mut self, number: Number) {
        let Some((id, range)): Option<(usize, Range<usize>)> = self.ledger.written_by(number) else { return };
        let Export { owner, memory: Some(memory), .. } = &self.ledger.exports[id] else { return };
        let (owner, written) = (*owner, memory.slice(range.clone()));
        assert!(
            written.bytes() == pattern(!number, range.len()),
            "write {number} was reported before its data was in place"
        );
        let guard = self.ledger.guard(owner, &written);
        self.ledger.exports[id].guards.push(guard);
    }
}
