//! Holds a namespace to its limits while the watch lags behind the operator's own writes.
//!
//! The planner counts the lane sets that it has seen. Two of its plans may each use the same room, so every creation
//! is counted again just before it starts, with those that have started and are yet to be seen.

use std::time::Instant;

use laneway_crds::LaneSet;

use super::cache::Cached;
use crate::{
    REQUEST_TIMEOUT,
    plan::{Observed, Room},
};

/// Each with the time after which it is taken to have failed.
#[derive(Default)]
pub struct Creations(Vec<(LaneSet, Instant)>);

impl Creations {
    pub fn admit(&mut self, observed: &Observed, new: &LaneSet, now: Instant) -> bool {
        let mut room = Room::of(observed, new.metadata.namespace.as_deref().unwrap_or_default());
        if !room.is_limited() {
            return true;
        }
        self.0.retain(|(set, until)| now < *until && set.place() != new.place());
        let unseen = self.0.iter().map(|(set, _)| set).filter(|set| set.metadata.namespace == new.metadata.namespace);
        let fits = unseen.chain([new]).all(|set| room.take(&set.spec).is_ok());
        self.0.extend(fits.then(|| (new.clone(), now + REQUEST_TIMEOUT)));
        fits
    }

    pub fn seen(&mut self, set: &LaneSet) {
        self.0.retain(|(started, _)| started.place() != set.place());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_creation_takes_room_until_it_has_surely_failed() {
        let observed = Observed { policy: r#"{"default": {"laneSets": 1}}"#.parse().unwrap(), ..Observed::default() };
        let ([one, two], now) = (["one", "two"].map(|name| LaneSet::new(name, Default::default())), Instant::now());
        let mut creations = Creations::default();
        assert_eq!([&one, &two, &one].map(|set| creations.admit(&observed, set, now)), [true, false, true]);
        assert!(creations.admit(&observed, &two, now + REQUEST_TIMEOUT));
    }
}
