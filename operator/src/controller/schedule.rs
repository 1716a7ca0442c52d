//! When each job is planned next.
//!
//! A quiet job is planned as soon as it is asked for. A busy one rests after each pass for a multiple of the time
//! that the pass took, which bounds its share of the operator's time whatever its size.

use std::{
    collections::{BTreeSet, HashMap},
    time::{Duration, Instant},
};

use crate::plan::JobKey;

const MIN_REST: Duration = Duration::from_millis(5);
const REST_PER_PASS_TIME: u32 = 20;
/// A pass that was merely descheduled must not stall its job for long.
const MAX_REST: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Schedule {
    jobs: HashMap<JobKey, Entry>,
    order: BTreeSet<(Instant, JobKey)>,
}

#[derive(Default)]
struct Entry {
    due: Option<Instant>,
    rests_until: Option<Instant>,
}

impl Schedule {
    /// Plans the job at `time` or when it has rested, unless it is due sooner.
    pub fn ask(&mut self, job: &JobKey, time: Instant) {
        let entry = self.jobs.entry(job.clone()).or_default();
        let time = entry.rests_until.map_or(time, |rested| rested.max(time));
        if entry.due.is_none_or(|due| time < due) {
            self.move_to(job, time);
        }
    }

    /// Plans the job at `time` and no sooner.
    pub fn postpone(&mut self, job: &JobKey, time: Instant) {
        self.jobs.entry(job.clone()).or_default().rests_until = Some(time);
        self.move_to(job, time);
    }

    fn move_to(&mut self, job: &JobKey, time: Instant) {
        if let Some(due) = self.jobs.get_mut(job).and_then(|entry| entry.due.replace(time)) {
            self.order.remove(&(due, job.clone()));
        }
        self.order.insert((time, job.clone()));
    }

    pub fn next(&self) -> Option<Instant> {
        self.order.first().map(|(due, _)| *due)
    }

    pub fn take_due(&mut self, now: Instant) -> Option<JobKey> {
        self.next().filter(|due| *due <= now)?;
        let (_, job) = self.order.pop_first()?;
        self.jobs.get_mut(&job)?.due = None;
        Some(job)
    }

    pub fn planned(&mut self, job: &JobKey, started: Instant, ended: Instant) {
        let rest = ((ended - started) * REST_PER_PASS_TIME).clamp(MIN_REST, MAX_REST);
        self.jobs.entry(job.clone()).or_default().rests_until = Some(ended + rest);
    }

    pub fn forget(&mut self, job: &JobKey) {
        if let Some(due) = self.jobs.remove(job).and_then(|entry| entry.due) {
            self.order.remove(&(due, job.clone()));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_of_events_costs_one_pass_after_a_rest() {
        let (mut schedule, job, start) = (Schedule::default(), JobKey::default(), Instant::now());
        let at = |millis| start + Duration::from_millis(millis);
        schedule.ask(&job, start);
        assert_eq!(schedule.take_due(start), Some(job.clone()));
        schedule.planned(&job, start, at(10));

        schedule.ask(&job, at(9000));
        (10..100).for_each(|millis| schedule.ask(&job, at(millis)));
        assert_eq!(schedule.take_due(at(209)), None);
        assert_eq!(schedule.take_due(at(210)), Some(job));
        assert_eq!(schedule.next(), None);
    }
}
