//! Keeps the planner's view equal to what the watches have delivered.

use std::collections::{HashMap, HashSet};

use kube::{Resource, ResourceExt, runtime::watcher::Event};
use laneway_crds::{FabricNode, LaneSet, Transport, TransportMember};

use super::queue::Target;
use crate::plan::{Job, JobKey, Kind, Observed};

const KINDS: usize = 4;

/// An object's job and name.
type Place = (JobKey, String);

#[derive(Debug, PartialEq)]
pub enum Change {
    Object(JobKey, Target),
    /// A FabricNode, which may matter to any job.
    Node,
}

#[derive(Default)]
pub struct Cache {
    pub observed: Observed,
    /// For each kind that is being listed, what the list has not yet shown.
    unseen: HashMap<Option<Kind>, HashSet<Place>>,
    listed: HashSet<Option<Kind>>,
}

impl Cache {
    pub fn is_synced(&self) -> bool {
        self.listed.len() == KINDS
    }

    pub fn apply<K: Cached>(&mut self, event: Event<K>) -> Vec<Change> {
        match event {
            Event::Init => {
                self.unseen.insert(K::KIND, K::places(&self.observed));
                Vec::new()
            }
            Event::Apply(mut object) | Event::InitApply(mut object) => {
                object.meta_mut().managed_fields = None;
                let place = object.place();
                self.unseen.get_mut(&K::KIND).map(|unseen| unseen.remove(&place));
                vec![self.put(place, Some(object))]
            }
            Event::Delete(object) => vec![self.put::<K>(object.place(), None)],
            Event::InitDone => {
                self.listed.insert(K::KIND);
                let deleted = self.unseen.remove(&K::KIND).unwrap_or_default();
                deleted.into_iter().map(|place| self.put::<K>(place, None)).collect()
            }
        }
    }

    fn put<K: Cached>(&mut self, (job, name): Place, object: Option<K>) -> Change {
        K::put(&mut self.observed, &job, &name, object);
        if self.observed.jobs.get(&job).is_some_and(Job::is_empty) {
            self.observed.jobs.remove(&job);
        }
        K::KIND.map_or(Change::Node, |kind| Change::Object(job, (kind, name)))
    }
}

/// Where a kind lives in the view.
pub trait Cached: Resource + Sized {
    /// `None` for the kind that belongs to no job.
    const KIND: Option<Kind>;

    fn place(&self) -> Place;
    fn places(observed: &Observed) -> HashSet<Place>;
    fn put(observed: &mut Observed, job: &JobKey, name: &str, object: Option<Self>);
}

impl Cached for Transport {
    const KIND: Option<Kind> = Some(Kind::Transport);

    fn place(&self) -> Place {
        (JobKey::new(&self.metadata, &self.name_any()), self.name_any())
    }

    fn places(observed: &Observed) -> HashSet<Place> {
        observed.jobs.values().filter_map(|job| job.transport.as_ref()).map(Self::place).collect()
    }

    fn put(observed: &mut Observed, job: &JobKey, _: &str, object: Option<Self>) {
        observed.jobs.entry(job.clone()).or_default().transport = object;
    }
}

macro_rules! part_of_a_job {
    ($type:ty, $kind:expr, $map:ident) => {
        impl Cached for $type {
            const KIND: Option<Kind> = Some($kind);

            fn place(&self) -> Place {
                (JobKey::new(&self.metadata, &self.spec.transport), self.name_any())
            }

            fn places(observed: &Observed) -> HashSet<Place> {
                observed.jobs.values().flat_map(|job| job.$map.values()).map(Self::place).collect()
            }

            fn put(observed: &mut Observed, job: &JobKey, name: &str, object: Option<Self>) {
                let map = &mut observed.jobs.entry(job.clone()).or_default().$map;
                match object {
                    Some(object) => map.insert(name.to_owned(), object),
                    None => map.remove(name),
                };
            }
        }
    };
}

part_of_a_job!(TransportMember, Kind::Member, members);
part_of_a_job!(LaneSet, Kind::LaneSet, lane_sets);

impl Cached for FabricNode {
    const KIND: Option<Kind> = None;

    fn place(&self) -> Place {
        (JobKey::default(), self.name_any())
    }

    fn places(observed: &Observed) -> HashSet<Place> {
        observed.nodes.values().map(Self::place).collect()
    }

    fn put(observed: &mut Observed, _: &JobKey, name: &str, object: Option<Self>) {
        match object {
            Some(object) => observed.nodes.insert(name.to_owned(), object),
            None => observed.nodes.remove(name),
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_list_drops_what_was_deleted_while_the_watch_was_down() {
        let [kept, deleted] = ["kept", "deleted"].map(|name| Transport::new(name, Default::default()));
        let mut cache = Cache::default();
        for event in
            [Event::Apply(kept.clone()), Event::Apply(deleted.clone()), Event::Init, Event::InitApply(kept.clone())]
        {
            cache.apply(event);
        }
        assert_eq!(cache.observed.jobs.len(), 2, "nothing is dropped before the list is whole");

        let (job, name) = deleted.place();
        assert_eq!(cache.apply(Event::<Transport>::InitDone), [Change::Object(job, (Kind::Transport, name))]);
        assert_eq!(Vec::from_iter(cache.observed.jobs.keys()), [&kept.place().0]);
        assert!(!cache.is_synced(), "three kinds are still to be listed");
    }
}
