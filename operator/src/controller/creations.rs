//! Holds a namespace to its limits while the watch lags behind the operator's own writes.
//!
//! The planner counts the lane sets that it has seen. Two of its plans may each use the same quota, so every creation
//! is counted again just before it starts, with those that have started and are yet to be seen.

use std::time::Instant;

use laneway_crds::LaneSet;
use laneway_k8s::REQUEST_TIMEOUT;

use crate::plan::{NamespaceQuota, Observed, Usage};

/// The lane sets that are being created, each with the time after which its creation is taken to have failed.
#[derive(Default)]
pub struct PendingCreations(Vec<(LaneSet, Instant)>);

impl PendingCreations {
    pub fn admit(&mut self, observed: &Observed, usage: &Usage, new: &LaneSet, now: Instant) -> bool {
        let mut quota = NamespaceQuota::of(observed, usage, new.metadata.namespace.as_deref().unwrap_or_default());
        if !quota.is_limited() {
            return true;
        }
        self.0.retain(|(set, until)| now < *until && !is_same(set, new));
        let unseen = self.0.iter().map(|(set, _)| set).filter(|set| set.metadata.namespace == new.metadata.namespace);
        let fits = unseen.chain([new]).all(|set| quota.take(&set.spec).is_ok());
        if fits {
            self.0.push((new.clone(), now + REQUEST_TIMEOUT));
        }
        fits
    }

    pub fn seen(&mut self, set: &LaneSet) {
        self.0.retain(|(started, _)| !is_same(started, set));
    }
}

fn is_same(one: &LaneSet, other: &LaneSet) -> bool {
    one.metadata.name == other.metadata.name && one.metadata.namespace == other.metadata.namespace
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_creation_takes_room_until_it_has_surely_failed() {
        let observed = Observed { policy: r#"{"default": {"laneSets": 1}}"#.parse().unwrap(), ..Observed::default() };
        let [one, two] = ["one", "two"].map(|name| LaneSet::new(name, Default::default()));
        let now = Instant::now();
        let mut creations = PendingCreations::default();
        assert_eq!(
            [&one, &two, &one].map(|set| creations.admit(&observed, &Usage::default(), set, now)),
            [true, false, true]
        );
        assert!(creations.admit(&observed, &Usage::default(), &two, now + REQUEST_TIMEOUT));
    }
}
