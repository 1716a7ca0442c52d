//! The promises, checked from outside against a record of every operation.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use laneway_ipc::BlockId;
use laneway_protocol::memory::Extent;
use laneway_protocol::{Error, ErrorKind};

use crate::bulk::Export;
use crate::world::{SECOND, Time};

/// An operation's number, which travels as a call's op or a message's tag.
pub type Number = u32;

#[derive(Default)]
struct Record {
    /// The incarnations that made it, and that it is for.
    between: (usize, usize),
    /// Of the request and the reply.
    sizes: [usize; 2],
    is_message: bool,
    /// A transfer's export, and where a write goes in it.
    export: Option<usize>,
    written: Option<Range<usize>>,
    started: Time,
    deadline: Option<Time>,
    /// The quickest journey between the two before this began. A later one need not count for it.
    quickest: Option<Time>,
    cancelled: Option<Time>,
    ran: bool,
    ended: bool,
    /// It succeeded, so its message must be received.
    owed: bool,
    /// Its maker has been told that it did not run.
    disowned: bool,
}

#[derive(Default)]
pub struct Ledger {
    records: Vec<Record>,
    pub exports: Vec<Export>,
    /// The calls whose handlers take next to no time.
    pub quick: BTreeSet<Number>,
    dead: BTreeSet<usize>,
    /// For each pair, the shortest time from a call's start to its handler, and when the first call started.
    quickest: BTreeMap<(usize, usize), (Time, Time)>,
    last_message: BTreeMap<(usize, usize), Number>,
    /// Memory that is with its owner's program.
    guarded: BTreeMap<u64, (usize, BlockId, Range<usize>)>,
    guards: u64,
}

pub fn pattern(seed: u32, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed.into()).fill(&mut bytes);
    bytes
}

impl Ledger {
    pub fn open(&self) -> Vec<usize> {
        let is_open = |record: &Record| {
            (!record.ended && !self.dead.contains(&record.between.0))
                || (record.owed && !record.ran && !self.dead.contains(&record.between.1))
        };
        (0..self.records.len()).filter(|&number| is_open(&self.records[number])).collect()
    }

    pub fn bury(&mut self, member: usize) {
        self.dead.insert(member);
    }

    pub fn begin(
        &mut self,
        between: (usize, usize),
        sizes: [usize; 2],
        is_message: bool,
        now: Time,
        timeout: Option<Time>,
    ) -> Number {
        let deadline = timeout.map(|timeout| now + timeout);
        let quickest = self.quickest.get(&between).map(|(quickest, _)| *quickest);
        self.records.push(Record { between, sizes, is_message, started: now, deadline, quickest, ..Record::default() });
        (self.records.len() - 1).try_into().unwrap()
    }

    pub fn set_transfer(&mut self, number: Number, export: usize, written: Option<Range<usize>>, notifies: bool) {
        let record = &mut self.records[number as usize];
        (record.export, record.written, record.is_message) = (Some(export), written, notifies);
    }

    pub fn written_by(&self, number: Number) -> Option<(usize, Range<usize>)> {
        let record = &self.records[number as usize];
        record.export.zip(record.written.clone())
    }

    pub fn give_up(&mut self, number: Number, now: Time) {
        self.records[number as usize].cancelled = Some(now);
    }

    pub fn reply(&self, number: Number) -> Vec<u8> {
        pattern(!number, self.records[number as usize].sizes[1])
    }

    pub fn check_request(&self, number: Number, body: &[u8]) {
        assert!(
            body == pattern(number, self.records[number as usize].sizes[0]),
            "no late touch: {number} has another's bytes"
        );
    }

    /// A call reaches its handler, or a message its receiver.
    pub fn run(&mut self, number: Number, between: (usize, usize), body: &[u8], now: Time) {
        let record = self.records.get_mut(number as usize).expect("once: something ran that nobody made");
        assert!(!std::mem::replace(&mut record.ran, true), "once: {number} ran twice");
        assert_eq!(record.between, between, "once: {number} ran on another incarnation");
        assert!(!record.disowned, "once: {number} ran, though its maker was told that it had not");
        if !record.is_message {
            // Without synchronised clocks, the callee cannot see the shortest journey, or a drift.
            let (quickest, first) = self.quickest.entry(between).or_insert((Time::MAX, record.started));
            (*quickest, *first) = ((now - record.started).min(*quickest), record.started.min(*first));
            let latest = record
                .deadline
                .zip(record.quickest)
                .map_or(Time::MAX, |(deadline, quickest)| deadline + quickest + now / 2000);
            assert!(now <= latest || now - *first > 9 * SECOND, "call {number} was dispatched after it had expired");
        } else if record.export.is_none() {
            assert!(self.last_message.insert(between, number) < Some(number), "message {number} was overtaken");
        }
        self.check_request(number, body);
    }

    pub fn check_reply(&mut self, number: Number, body: &[u8]) {
        assert!(
            self.records[number as usize].ran && body == self.reply(number),
            "once: call {number} has a reply that is not its own"
        );
        self.succeed(number);
    }

    pub fn succeed(&mut self, number: Number) {
        let record = &mut self.records[number as usize];
        (record.ended, record.owed) = (true, record.is_message);
    }

    /// No fault may fail an operation before its deadline, but the death of its peer. Names the failure.
    pub fn fail(&mut self, number: Number, error: &Error, now: Time) -> &'static str {
        let record = &mut self.records[number as usize];
        let (expired, dead) =
            (record.deadline.filter(|&deadline| deadline <= now), self.dead.contains(&record.between.1));
        let revoked = record.export.is_some_and(|export| self.exports[export].revoking);
        let unreachable = record.export.is_some_and(|export| self.exports[export].is_unreachable);
        let (what, excused) = match error.kind {
            ErrorKind::Unsupported => ("failed for its memory", unreachable),
            ErrorKind::PeerGone => ("peer gone", dead),
            ErrorKind::Timeout => ("timed out", expired.is_some()),
            ErrorKind::Cancelled => ("cancelled", record.cancelled.is_some()),
            ErrorKind::Revoked => ("refused as revoked", revoked || dead),
            ErrorKind::Unfenced => {
                // A transfer is also given up when one of its pieces fails, which is no earlier than its start.
                let failed = (revoked || unreachable || (dead && record.export.is_some())).then_some(record.started);
                let mut given_up = expired.into_iter().chain(record.cancelled).chain(failed);
                ("unfenced", given_up.any(|time| time + 2 * SECOND <= now))
            }
            _ => ("", false),
        };
        assert!(excused, "{number} failed: {error}");
        assert!(error.may_have_run || !record.ran, "once: {number} ran, but may_have_run is false");
        (record.ended, record.disowned) = (true, !error.may_have_run);
        what
    }

    pub fn guard(&mut self, member: usize, memory: &Extent) -> u64 {
        self.guards += 1;
        self.guarded.insert(self.guards, (member, memory.block(), memory.range.clone()));
        self.guards
    }

    pub fn unguard(&mut self, guard: u64) {
        self.guarded.remove(&guard);
    }

    pub fn is_unreachable(&self, member: usize, block: BlockId, range: &Range<usize>) -> bool {
        self.exports.iter().any(|export| export.is_unreachable && export.holds(member, block, range.start))
    }

    /// A device reads or writes a member's memory.
    pub fn touch(&self, member: usize, block: BlockId, touched: &Range<usize>) {
        for (owner, of, guarded) in self.guarded.values().filter(|_| !self.dead.contains(&member)) {
            let overlaps =
                (*owner, *of) == (member, block) && touched.start.max(guarded.start) < touched.end.min(guarded.end);
            assert!(!overlaps, "no late touch: a device reached memory that member {member} had got back");
        }
    }
}
