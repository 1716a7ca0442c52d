//! The writes that have been planned and not yet made: at most one for each object, the latest.
//!
//! Rebuilds and Transport status each have a start time and go first. All other writes are background
//! writes. Transports take turns at those, and they may be only half of the writes in flight, so no rebuild waits
//! behind a large job's start.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    ops::Bound,
    time::{Duration, Instant},
};

use super::{api::Outcome, pacer::Pacer};
use crate::plan::{Kind, TransportKey, Write};

const MAX_IN_FLIGHT: usize = 16;
const MAX_BACKGROUND_IN_FLIGHT: usize = 8;
/// A summary waits this long, so a lane that is rebuilt at once costs the Transport no write.
const SUMMARY_DELAY: Duration = Duration::from_millis(250);
/// The least time between two summaries of one Transport, which every agent watches.
const SUMMARY_INTERVAL: Duration = Duration::from_secs(1);
/// How long a write is not repeated while the watch has yet to show its result.
const SETTLE: Duration = Duration::from_secs(5);

/// An object of a job: its kind and name.
pub type Target = (Kind, String);

/// A write that has started and has not ended.
pub struct InFlightWrite {
    transport: TransportKey,
    target: Target,
    background: bool,
}

impl InFlightWrite {
    pub fn kind(&self) -> Kind {
        self.target.0
    }
}

#[derive(Default)]
pub struct WriteQueue {
    transports: HashMap<TransportKey, Pending>,
    /// The start of each timed write. An entry whose write has been dropped is skipped.
    starts: BTreeSet<(Instant, TransportKey, Target)>,
    /// The Transports that may have background writes, and the last to have had its turn.
    turns: BTreeSet<TransportKey>,
    last_turn: TransportKey,
    pacer: Pacer,
    in_flight: usize,
    background_in_flight: usize,
}

#[derive(Default)]
struct Pending {
    /// A start time stays reserved without its write from when the object changes until it is planned again.
    timed: HashMap<Target, (Instant, Option<Write>)>,
    background: BTreeMap<Target, Write>,
    /// Objects that have been written since they were last seen, and until when that holds back another write.
    settling: HashMap<Target, Instant>,
    last_status: Option<Instant>,
}

impl WriteQueue {
    /// Replaces all of a job's writes. If any was held back as a repeat, says when to plan again.
    pub fn replace_all(&mut self, transport: &TransportKey, writes: Vec<Write>, now: Instant) -> Option<Instant> {
        let pending = self.transports.entry(transport.clone()).or_default();
        pending.background.clear();
        pending.settling.retain(|_, until| *until > now);
        let reserved = std::mem::take(&mut pending.timed);
        let held = writes.into_iter().filter_map(|write| {
            let (kind, metadata) = write.target();
            let target = (kind, metadata.name.clone().unwrap_or_default());
            let start = reserved.get(&target).map(|(start, _)| *start);
            self.push(transport, target, write, start, now)
        });
        held.min()
    }

    /// Replaces the write to one object.
    pub fn replace_one(&mut self, transport: &TransportKey, target: &Target, write: Option<Write>, now: Instant) {
        let reserved = self.transports.get_mut(transport).and_then(|pending| pending.timed.remove(target));
        if let Some(write) = write {
            self.push(transport, target.clone(), write, reserved.map(|(start, _)| start), now);
        }
    }

    /// A write keeps the start that was `reserved` for the one it replaces, so planning again does not delay it.
    fn push(
        &mut self,
        transport: &TransportKey,
        target: Target,
        write: Write,
        reserved: Option<Instant>,
        now: Instant,
    ) -> Option<Instant> {
        let pending = self.transports.entry(transport.clone()).or_default();
        if let Some(until) = pending.settling.get(&target) {
            return Some(*until);
        }
        let start = match &write {
            Write::Rebuild(set) => {
                reserved.unwrap_or_else(|| self.pacer.reserve(&set.spec.a.node, &set.spec.b.node, now))
            }
            Write::TransportStatus { adopts: true, .. } => now,
            Write::TransportStatus { adopts: false, .. } => reserved.unwrap_or_else(|| {
                (now + SUMMARY_DELAY).max(pending.last_status.map_or(now, |last| last + SUMMARY_INTERVAL))
            }),
            _ => {
                pending.background.insert(target, write);
                if !self.turns.contains(transport) {
                    self.turns.insert(transport.clone());
                }
                return None;
            }
        };
        self.starts.insert((start, transport.clone(), target.clone()));
        pending.timed.insert(target, (start, Some(write)));
        None
    }

    /// The watch has shown a new version of the object, or its deletion. A write planned on the old one is dropped.
    pub fn changed(&mut self, transport: &TransportKey, target: &Target) {
        if let Some(pending) = self.transports.get_mut(transport) {
            pending.settling.remove(target);
            pending.background.remove(target);
            if let Some((_, write)) = pending.timed.get_mut(target) {
                *write = None;
            }
        }
    }

    /// The next write that may start now.
    pub fn start(&mut self, now: Instant) -> Option<(InFlightWrite, Write)> {
        if self.in_flight >= MAX_IN_FLIGHT {
            return None;
        }
        let (started_write, write) = self.take_timed(now).or_else(|| self.take_background())?;
        let pending = self.transports.entry(started_write.transport.clone()).or_default();
        pending.settling.insert(started_write.target.clone(), now + SETTLE);
        if matches!(write, Write::TransportStatus { adopts: false, .. }) {
            pending.last_status = Some(now);
        }
        self.in_flight += 1;
        self.background_in_flight += usize::from(started_write.background);
        Some((started_write, write))
    }

    fn take_timed(&mut self, now: Instant) -> Option<(InFlightWrite, Write)> {
        while self.starts.first()?.0 <= now {
            let (start, transport, target) = self.starts.pop_first()?;
            let Some(pending) = self.transports.get_mut(&transport) else { continue };
            if let Some((reserved, write)) = pending.timed.get_mut(&target)
                && *reserved == start
                && let Some(write) = write.take()
            {
                pending.timed.remove(&target);
                return Some((InFlightWrite { transport, target, background: false }, write));
            }
        }
        None
    }

    fn take_background(&mut self) -> Option<(InFlightWrite, Write)> {
        while self.background_in_flight < MAX_BACKGROUND_IN_FLIGHT {
            let mut later = self.turns.range((Bound::Excluded(&self.last_turn), Bound::Unbounded));
            let transport = later.next().or(self.turns.first())?.clone();
            self.last_turn.clone_from(&transport);
            match self.transports.get_mut(&transport).and_then(|pending| pending.background.pop_first()) {
                Some((target, write)) => return Some((InFlightWrite { transport, target, background: true }, write)),
                None => self.turns.remove(&transport),
            };
        }
        None
    }

    /// When a write that waits only for its time may start.
    pub fn next(&self) -> Option<Instant> {
        self.starts.first().filter(|_| self.in_flight < MAX_IN_FLIGHT).map(|(start, ..)| *start)
    }

    /// Ends a write, and returns its Transport. After a failure that Transport's background writes are dropped, because
    /// they would fail in the same way.
    pub fn finish(&mut self, started_write: InFlightWrite, outcome: Outcome) -> TransportKey {
        self.in_flight -= 1;
        self.background_in_flight -= usize::from(started_write.background);
        if let Some(pending) = self.transports.get_mut(&started_write.transport).filter(|_| outcome == Outcome::Failed)
        {
            pending.settling.remove(&started_write.target);
            pending.background.clear();
        }
        started_write.transport
    }

    pub fn forget(&mut self, transport: &TransportKey) {
        self.transports.remove(transport);
    }

    pub fn prune(&mut self, now: Instant) {
        self.pacer.prune(now);
    }
}

#[cfg(test)]
mod tests {
    use laneway_crds::{LaneSet, Transport};

    use super::*;

    fn key(name: &str) -> TransportKey {
        TransportKey { namespace: "ns".into(), name: name.into() }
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
            events: vec![],
        }]
    }

    fn started(queue: &mut WriteQueue, now: Instant) -> Vec<String> {
        std::iter::from_fn(|| queue.start(now)).map(|(started_write, _)| started_write.target.1).collect()
    }

    #[test]
    fn a_large_jobs_start_delays_neither_a_small_job_nor_a_rebuild() {
        let mut queue = WriteQueue::default();
        let now = Instant::now();
        queue.replace_all(&key("large"), creations("large", 1000), now);
        queue.replace_all(&key("small"), creations("small", 1), now);
        let first = started(&mut queue, now);
        assert!(first.len() == MAX_BACKGROUND_IN_FLIGHT && first.contains(&"small0".into()), "{first:?}");

        queue.replace_one(&key("large"), &(Kind::LaneSet, "dirty".into()), Some(Write::Rebuild(set("dirty"))), now);
        assert_eq!(started(&mut queue, now), ["dirty"]);
    }

    #[test]
    fn a_write_is_not_repeated_until_the_watch_has_shown_its_result_or_it_has_failed() {
        let mut queue = WriteQueue::default();
        let transport = key("j");
        let now = Instant::now();
        let attempt = |queue: &mut WriteQueue, now, outcome| {
            queue.replace_all(&transport, creations("s", 1), now);
            queue.start(now).map(|(started_write, _)| queue.finish(started_write, outcome)).is_some()
        };
        assert!(attempt(&mut queue, now, Outcome::Failed));
        assert!(attempt(&mut queue, now, Outcome::Written));
        assert!(!attempt(&mut queue, now, Outcome::Written));
        queue.changed(&transport, &(Kind::LaneSet, "s0".into()));
        assert!(attempt(&mut queue, now, Outcome::Stale));
        assert_eq!(queue.replace_all(&transport, creations("s", 1), now), Some(now + SETTLE));
        assert!(attempt(&mut queue, now + SETTLE, Outcome::Written));
    }

    #[test]
    fn summaries_are_spaced_out_and_dropped_when_overtaken_but_an_adoption_goes_at_once() {
        let mut queue = WriteQueue::default();
        let transport = key("t");
        let start = Instant::now();
        let at = |millis| start + Duration::from_millis(millis);
        let mut written = Vec::new();
        for millis in (0..3000).step_by(50) {
            queue.changed(&transport, &(Kind::Transport, "t".into()));
            queue.replace_all(&transport, status(false), at(millis));
            written.extend(queue.start(at(millis)).map(|_| millis));
        }
        assert_eq!(written, [250, 1250, 2250]);

        queue.replace_all(&transport, Vec::new(), at(3000));
        assert!(queue.start(at(9000)).is_none());
        queue.replace_all(&transport, status(true), at(9000));
        assert!(queue.start(at(9000)).is_some());
    }
}
