//! When operations are next looked at.
//!
//! Nearly all end long before their deadline, so only the alarms up to a horizon are kept in order. Of the others
//! there is only a lower bound, at which their owners are gone through again: once a second at most.

use std::collections::BTreeSet;

use crate::calls::{Micros, NEVER};

const SIGHT: Micros = 1_000_000;

pub(super) struct Alarms<T> {
    near: BTreeSet<(Micros, T)>,
    horizon: Micros,
    /// No alarm beyond the horizon is earlier.
    far: Micros,
}

impl<T: Ord + Copy> Alarms<T> {
    pub fn new() -> Self {
        Self { near: BTreeSet::new(), horizon: 0, far: NEVER }
    }

    /// Moves an alarm. One that is not set is at [`NEVER`].
    pub fn set(&mut self, owner: T, before: Micros, time: Micros) {
        if before < self.horizon {
            self.near.remove(&(before, owner));
        }
        if time < self.horizon {
            self.near.insert((time, owner));
        } else {
            self.far = self.far.min(time);
        }
    }

    /// No alarm is due before this.
    pub fn next(&self) -> Micros {
        self.near.first().map_or(self.far, |&(time, _)| time)
    }

    /// The owner of the earliest alarm that is due, which must then be moved. `all` gives every owner's time.
    pub fn due(&mut self, now: Micros, all: impl Iterator<Item = (T, Micros)>) -> Option<T> {
        if self.far <= now {
            (self.horizon, self.far) = (now.saturating_add(SIGHT), NEVER);
            all.for_each(|(owner, time)| self.set(owner, NEVER, time));
        }
        self.near.first().filter(|&&(time, _)| time <= now).map(|&(_, owner)| owner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_alarm_is_due_at_its_time_however_it_was_moved() {
        let (mut alarms, mut times, mut now) = (Alarms::new(), [NEVER; 16], 0);
        for step in 0..20_000_u64 {
            let random = step.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 20;
            let (owner, time) = ((random % 16) as usize, now + (random >> 4) % (5 * SIGHT));
            alarms.set(owner, std::mem::replace(&mut times[owner], time), time);
            assert!(times.iter().all(|&time| alarms.next() <= time));
            now += (random >> 8) % (SIGHT / 2);
            while let Some(owner) = alarms.due(now, times.into_iter().enumerate()) {
                assert!(times[owner] <= now && times.iter().all(|&time| times[owner] <= time));
                alarms.set(owner, std::mem::replace(&mut times[owner], NEVER), NEVER);
            }
            assert!(alarms.next() > now && times.iter().all(|&time| time > now));
        }
    }
}
