//! When each operation is next looked at.
//!
//! Nearly all operations end long before their deadline, so only the deadlines up to a horizon are kept in order. Of
//! the others there is only a lower bound, at which the live operations are gone through again: once a second at most.

use std::collections::BTreeSet;

use crate::{Micros, NEVER};

const HORIZON_AHEAD: Micros = 1_000_000;

pub(super) struct Deadlines<T> {
    near: BTreeSet<(Micros, T)>,
    horizon: Micros,
    /// No deadline beyond the horizon is earlier.
    far: Micros,
}

impl<T> Default for Deadlines<T> {
    fn default() -> Self {
        Self { near: BTreeSet::new(), horizon: 0, far: NEVER }
    }
}

impl<T: Ord + Copy> Deadlines<T> {
    /// Moves a deadline. One that is not set is at [`NEVER`].
    #[inline(always)]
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

    /// No deadline is due before this.
    pub fn next(&self) -> Micros {
        self.near.first().map_or(self.far, |&(time, _)| time)
    }

    /// The owner of the earliest deadline that is due, which must then be moved. `all` gives every owner's time.
    pub fn due(&mut self, now: Micros, all: impl Iterator<Item = (T, Micros)>) -> Option<T> {
        if self.far <= now {
            self.horizon = now.saturating_add(HORIZON_AHEAD);
            self.far = NEVER;
            for (owner, time) in all {
                self.set(owner, NEVER, time);
            }
        }
        self.near.first().filter(|&&(time, _)| time <= now).map(|&(_, owner)| owner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_deadline_is_due_at_its_time_however_it_was_moved() {
        let mut deadlines = Deadlines::default();
        let mut times = [NEVER; 16];
        let mut now = 0;
        for step in 0..20_000_u64 {
            let random = step.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 20;
            let owner = (random % 16) as usize;
            let time = now + (random >> 4) % (5 * HORIZON_AHEAD);
            deadlines.set(owner, std::mem::replace(&mut times[owner], time), time);
            assert!(times.iter().all(|&time| deadlines.next() <= time));
            now += (random >> 8) % (HORIZON_AHEAD / 2);
            while let Some(owner) = deadlines.due(now, times.into_iter().enumerate()) {
                assert!(times[owner] <= now && times.iter().all(|&time| times[owner] <= time));
                deadlines.set(owner, std::mem::replace(&mut times[owner], NEVER), NEVER);
            }
            assert!(deadlines.next() > now && times.iter().all(|&time| time > now));
        }
    }
}
