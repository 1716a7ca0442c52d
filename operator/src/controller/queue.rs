//! The writes that have been planned and not yet made: at most one for each object, the latest.
//!
//! Rebuilds and Transport status each have a start time and go first. The rest is bulk: it takes turns among jobs
//! and may fill only half of the places in flight, so no rebuild waits behind a large job's start.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    ops::Bound,
    time::{Duration, Instant},
};

use super::api::Outcome;
use crate::{
    plan::{JobKey, Kind, Write},
    rebuild::Pacer,
};

const MAX_IN_FLIGHT: usize = 16;
const MAX_BULK_IN_FLIGHT: usize = 8;
/// A summary waits this long, so a lane that is rebuilt at once costs the Transport no write.
const SUMMARY_DELAY: Duration = Duration::from_millis(250);
/// The least time between two summaries of one Transport, which every agent watches.
const SUMMARY_INTERVAL: Duration = Duration::from_secs(1);
/// How long a write is not repeated while the watch has yet to show its result.
const SETTLE: Duration = Duration::from_secs(5);

/// An object of a job: its kind and name.
pub type Target = (Kind, String);

/// Stands for a write in flight.
pub struct Ticket {
    job: JobKey,
    target: Target,
    bulk: bool,
}

impl Ticket {
    pub fn kind(&self) -> Kind {
        self.target.0
    }
}

#[derive(Default)]
pub struct Queue {
    jobs: HashMap<JobKey, Pending>,
    /// The start of each timed write. An entry whose write has been dropped is skipped.
    starts: BTreeSet<(Instant, JobKey, Target)>,
    /// The jobs that may have bulk writes, and the last to have had its turn.
    turns: BTreeSet<JobKey>,
    last_turn: JobKey,
    pacer: Pacer,
    in_flight: usize,
    bulk_in_flight: usize,
}

#[derive(Default)]
struct Pending {
    /// A start stays booked without its write from when the object changes until it is planned again.
    timed: HashMap<Target, (Instant, Option<Write>)>,
    bulk: BTreeMap<Target, Write>,
    /// Objects that have been written since they were last seen, and until when that holds back another write.
    settling: HashMap<Target, Instant>,
    last_status: Option<Instant>,
}

impl Queue {
    /// Replaces all of a job's writes. If any was held back as a repeat, says when to plan again.
    pub fn replace_all(&mut self, job: &JobKey, writes: Vec<Write>, now: Instant) -> Option<Instant> {
        let pending = self.jobs.entry(job.clone()).or_default();
        pending.bulk.clear();
        pending.settling.retain(|_, until| *until > now);
        let booked = std::mem::take(&mut pending.timed);
        let held = writes.into_iter().filter_map(|write| {
            let (kind, metadata) = write.target();
            let target = (kind, metadata.name.clone().unwrap_or_default());
            let start = booked.get(&target).map(|(start, _)| *start);
            self.push(job, target, write, start, now)
        });
        held.min()
    }

    /// Replaces the write to one object.
    pub fn replace_one(&mut self, job: &JobKey, target: &Target, write: Option<Write>, now: Instant) {
        let booked = self.jobs.get_mut(job).and_then(|pending| pending.timed.remove(target));
        if let Some(write) = write {
            self.push(job, target.clone(), write, booked.map(|(start, _)| start), now);
        }
    }

    /// A write keeps the start that was `booked` for the one it replaces, so planning again loses no place.
    fn push(
        &mut self,
        job: &JobKey,
        target: Target,
        write: Write,
        booked: Option<Instant>,
        now: Instant,
    ) -> Option<Instant> {
        let pending = self.jobs.entry(job.clone()).or_default();
        if let Some(until) = pending.settling.get(&target) {
            return Some(*until);
        }
        let start = match &write {
            Write::Rebuild(set) => booked.unwrap_or_else(|| self.pacer.book(&set.spec.a.node, &set.spec.b.node, now)),
            Write::TransportStatus { adopts: true, .. } => now,
            Write::TransportStatus { adopts: false, .. } => booked.unwrap_or_else(|| {
                (now + SUMMARY_DELAY).max(pending.last_status.map_or(now, |last| last + SUMMARY_INTERVAL))
            }),
            _ => {
                pending.bulk.insert(target, write);
                if !self.turns.contains(job) {
                    self.turns.insert(job.clone());
                }
                return None;
            }
        };
        self.starts.insert((start, job.clone(), target.clone()));
        pending.timed.insert(target, (start, Some(write)));
        None
    }

    /// The watch has shown a new version of the object, or its deletion. A write planned on the old one is dropped.
    pub fn changed(&mut self, job: &JobKey, target: &Target) {
        if let Some(pending) = self.jobs.get_mut(job) {
            pending.settling.remove(target);
            pending.bulk.remove(target);
            if let Some((_, write)) = pending.timed.get_mut(target) {
                *write = None;
            }
        }
    }

    /// The next write that may start now.
    pub fn start(&mut self, now: Instant) -> Option<(Ticket, Write)> {
        if self.in_flight >= MAX_IN_FLIGHT {
            return None;
        }
        let (ticket, write) = self.take_timed(now).or_else(|| self.take_bulk())?;
        let pending = self.jobs.entry(ticket.job.clone()).or_default();
        pending.settling.insert(ticket.target.clone(), now + SETTLE);
        if matches!(write, Write::TransportStatus { adopts: false, .. }) {
            pending.last_status = Some(now);
        }
        self.in_flight += 1;
        self.bulk_in_flight += usize::from(ticket.bulk);
        Some((ticket, write))
    }

    fn take_timed(&mut self, now: Instant) -> Option<(Ticket, Write)> {
        while self.starts.first()?.0 <= now {
            let (start, job, target) = self.starts.pop_first()?;
            let Some(pending) = self.jobs.get_mut(&job) else { continue };
            if let Some((booked, write)) = pending.timed.get_mut(&target)
                && *booked == start
                && let Some(write) = write.take()
            {
                pending.timed.remove(&target);
                return Some((Ticket { job, target, bulk: false }, write));
            }
        }
        None
    }

    fn take_bulk(&mut self) -> Option<(Ticket, Write)> {
        while self.bulk_in_flight < MAX_BULK_IN_FLIGHT {
            let mut later = self.turns.range((Bound::Excluded(&self.last_turn), Bound::Unbounded));
            let job = later.next().or(self.turns.first())?.clone();
            self.last_turn.clone_from(&job);
            match self.jobs.get_mut(&job).and_then(|pending| pending.bulk.pop_first()) {
                Some((target, write)) => return Some((Ticket { job, target, bulk: true }, write)),
                None => self.turns.remove(&job),
            };
        }
        None
    }

    /// When a write that waits only for its time may start.
    pub fn next(&self) -> Option<Instant> {
        self.starts.first().filter(|_| self.in_flight < MAX_IN_FLIGHT).map(|(start, ..)| *start)
    }

    /// Frees a write's place, and gives its job. After a failure the job's bulk is dropped: it would fail alike.
    pub fn finish(&mut self, ticket: Ticket, outcome: Outcome) -> JobKey {
        self.in_flight -= 1;
        self.bulk_in_flight -= usize::from(ticket.bulk);
        if let Some(pending) = self.jobs.get_mut(&ticket.job).filter(|_| outcome == Outcome::Failed) {
            pending.settling.remove(&ticket.target);
            pending.bulk.clear();
        }
        ticket.job
    }

    pub fn forget(&mut self, job: &JobKey) {
        self.jobs.remove(job);
    }

    pub fn prune(&mut self, now: Instant) {
        self.pacer.prune(now);
    }
}

#[cfg(test)]
mod tests {
    use laneway_crds::{LaneSet, Transport};

    use super::*;

    fn job(name: &str) -> JobKey {
        JobKey { namespace: "ns".into(), name: name.into() }
    }

    fn set(name: &str) -> Box<LaneSet> {
        Box::new(LaneSet::new(name, Default::default()))
    }

    fn creations(prefix: &str, count: usize) -> Vec<Write> {
        (0..count).map(|index| Write::Create(set(&format!("{prefix}{index}")))).collect()
    }

    fn status(adopts: bool) -> Vec<Write> {
        vec![Write::TransportStatus {
            transport: Box::new(Transport::new("t", Default::default())),
            adopts,
            notices: vec![],
        }]
    }

    fn started(queue: &mut Queue, now: Instant) -> Vec<String> {
        std::iter::from_fn(|| queue.start(now)).map(|(ticket, _)| ticket.target.1).collect()
    }

    #[test]
    fn a_large_jobs_start_delays_neither_a_small_job_nor_a_rebuild() {
        let (mut queue, now) = (Queue::default(), Instant::now());
        queue.replace_all(&job("large"), creations("large", 1000), now);
        queue.replace_all(&job("small"), creations("small", 1), now);
        let first = started(&mut queue, now);
        assert!(first.len() == MAX_BULK_IN_FLIGHT && first.contains(&"small0".into()), "{first:?}");

        queue.replace_one(&job("large"), &(Kind::LaneSet, "dirty".into()), Some(Write::Rebuild(set("dirty"))), now);
        assert_eq!(started(&mut queue, now), ["dirty"]);
    }

    #[test]
    fn a_write_is_not_repeated_until_the_watch_has_shown_its_result_or_it_has_failed() {
        let (mut queue, job, now) = (Queue::default(), job("j"), Instant::now());
        let attempt = |queue: &mut Queue, now, outcome| {
            queue.replace_all(&job, creations("s", 1), now);
            queue.start(now).map(|(ticket, _)| queue.finish(ticket, outcome)).is_some()
        };
        assert!(attempt(&mut queue, now, Outcome::Failed));
        assert!(attempt(&mut queue, now, Outcome::Written));
        assert!(!attempt(&mut queue, now, Outcome::Written));
        queue.changed(&job, &(Kind::LaneSet, "s0".into()));
        assert!(attempt(&mut queue, now, Outcome::Stale));
        assert_eq!(queue.replace_all(&job, creations("s", 1), now), Some(now + SETTLE));
        assert!(attempt(&mut queue, now + SETTLE, Outcome::Written));
    }

    #[test]
    fn summaries_are_spaced_out_and_dropped_when_overtaken_but_an_adoption_goes_at_once() {
        let (mut queue, job, start) = (Queue::default(), job("t"), Instant::now());
        let at = |millis| start + Duration::from_millis(millis);
        let mut written = Vec::new();
        for millis in (0..3000).step_by(50) {
            queue.changed(&job, &(Kind::Transport, "t".into()));
            queue.replace_all(&job, status(false), at(millis));
            written.extend(queue.start(at(millis)).map(|_| millis));
        }
        assert_eq!(written, [250, 1250, 2250]);

        queue.replace_all(&job, Vec::new(), at(3000));
        assert!(queue.start(at(9000)).is_none());
        queue.replace_all(&job, status(true), at(9000));
        assert!(queue.start(at(9000)).is_some());
    }
}
