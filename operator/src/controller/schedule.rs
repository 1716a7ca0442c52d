//! When each job is planned next.
//!
//! A quiet job is planned as soon as it is asked for. A busy one rests after each pass for a multiple of the time
//! that the pass took, which bounds its share of the operator's time whatever its size.

use std::{
    collections::{BTreeSet, HashMap},
    time::{Duration, Instant},
};

use crate::plan::TransportKey;

const MIN_REST: Duration = Duration::from_millis(5);
const REST_PER_PASS_TIME: u32 = 20;
/// A pass that was merely descheduled must not stall its job for long.
const MAX_REST: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Schedule {
    transports: HashMap<TransportKey, Entry>,
    order: BTreeSet<(Instant, TransportKey)>,
}

#[derive(Default)]
struct Entry {
    due: Option<Instant>,
    rests_until: Option<Instant>,
}

impl Schedule {
    /// Plans the job at `time` or when it has rested, unless it is due sooner.
    pub fn request(&mut self, transport: &TransportKey, time: Instant) {
        let entry = self.transports.entry(transport.clone()).or_default();
        let time = entry.rests_until.map_or(time, |rested| rested.max(time));
        if entry.due.is_none_or(|due| time < due) {
            self.move_to(transport, time);
        }
    }

    /// Plans the job at `time` and no sooner.
    pub fn postpone(&mut self, transport: &TransportKey, time: Instant) {
        self.transports.entry(transport.clone()).or_default().rests_until = Some(time);
        self.move_to(transport, time);
    }

    fn move_to(&mut self, transport: &TransportKey, time: Instant) {
        if let Some(due) = self.transports.get_mut(transport).and_then(|entry| entry.due.replace(time)) {
            self.order.remove(&(due, transport.clone()));
        }
        self.order.insert((time, transport.clone()));
    }

    pub fn next(&self) -> Option<Instant> {
        self.order.first().map(|(due, _)| *due)
    }

    pub fn take_due(&mut self, now: Instant) -> Option<TransportKey> {
        self.next().filter(|due| *due <= now)?;
        let (_, transport) = self.order.pop_first()?;
        self.transports.get_mut(&transport)?.due = None;
        Some(transport)
    }

    pub fn planned(&mut self, transport: &TransportKey, started: Instant, ended: Instant) {
        let rest = ((ended - started) * REST_PER_PASS_TIME).clamp(MIN_REST, MAX_REST);
        self.transports.entry(transport.clone()).or_default().rests_until = Some(ended + rest);
    }

    pub fn forget(&mut self, transport: &TransportKey) {
        if let Some(due) = self.transports.remove(transport).and_then(|entry| entry.due) {
            self.order.remove(&(due, transport.clone()));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_of_events_costs_one_pass_after_a_rest() {
        let mut schedule = Schedule::default();
        let transport = TransportKey::default();
        let start = Instant::now();
        let at = |millis| start + Duration::from_millis(millis);
        schedule.request(&transport, start);
        assert_eq!(schedule.take_due(start), Some(transport.clone()));
        schedule.planned(&transport, start, at(10));

        schedule.request(&transport, at(9000));
        for millis in 10..100 {
            schedule.request(&transport, at(millis));
        }
        assert_eq!(schedule.take_due(at(209)), None);
        assert_eq!(schedule.take_due(at(210)), Some(transport));
        assert_eq!(schedule.next(), None);
    }
}
