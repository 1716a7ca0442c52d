//! Keeps the planner's view equal to what the watches have delivered.

use std::collections::{HashMap, HashSet};

use kube::{Resource, ResourceExt, runtime::watcher::Event};
use laneway_crds::{FabricNode, LaneSet, LaneSummary, TRANSPORT_LABEL, Transport, TransportMember};
use laneway_k8s::DeserializeGuard;

use super::queue::Target;
use crate::plan::{Kind, Observed, TransportKey, Usage};

/// Summaries are watched only once a job needs them.
const ALWAYS_WATCHED: [Option<Kind>; 4] = [Transport::KIND, TransportMember::KIND, LaneSet::KIND, FabricNode::KIND];

/// The Transport that an object belongs to, and the object's name.
type ObjectKey = (TransportKey, String);

#[derive(Debug, PartialEq)]
pub enum Change {
    Object(TransportKey, Target),
    /// A FabricNode, which may matter to any job.
    Node,
}

#[derive(Default)]
pub struct Cache {
    pub observed: Observed,
    pub usage: Usage,
    /// For each kind that is being listed, what the list has not yet shown.
    unseen: HashMap<Option<Kind>, HashSet<ObjectKey>>,
    listed: HashSet<Option<Kind>>,
}

impl Cache {
    pub fn is_synced(&self) -> bool {
        ALWAYS_WATCHED.iter().all(|kind| self.listed.contains(kind))
    }

    /// Whether a job has summaries, and they have yet to be listed.
    pub fn lacks_summaries(&self, key: &TransportKey) -> bool {
        let transport = self.observed.transports.get(key).and_then(|objects| objects.transport.as_ref());
        transport.is_some_and(Transport::is_summarized) && !self.listed.contains(&LaneSummary::KIND)
    }

    pub fn apply<K: Cached>(&mut self, event: Event<DeserializeGuard<K>>) -> Vec<Change> {
        match event {
            Event::Init => {
                let unreadable = self.observed.transports.iter().flat_map(|(transport, objects)| {
                    let of_kind = objects.unreadable.iter().filter(|(kind, _)| Some(*kind) == K::KIND);
                    of_kind.map(|(_, name)| (transport.clone(), name.clone()))
                });
                self.unseen.insert(K::KIND, K::keys(&self.observed).into_iter().chain(unreadable).collect());
                Vec::new()
            }
            Event::Apply(mut object) | Event::InitApply(mut object) => {
                object.meta_mut().managed_fields = None;
                let key = key_of(&object);
                if let Some(unseen) = self.unseen.get_mut(&K::KIND) {
                    unseen.remove(&key);
                }
                vec![self.put(key, Some(object))]
            }
            Event::Delete(object) => vec![self.put::<K>(key_of(&object), None)],
            Event::InitDone => {
                self.listed.insert(K::KIND);
                let deleted = self.unseen.remove(&K::KIND).unwrap_or_default();
                deleted.into_iter().map(|key| self.put::<K>(key, None)).collect()
            }
        }
    }

    fn put<K: Cached>(&mut self, (transport, name): ObjectKey, object: Option<DeserializeGuard<K>>) -> Change {
        let is_unreadable = object.as_ref().is_some_and(|object| object.0.is_err());
        let object = object.and_then(|object| object.0.ok());
        let Some(kind) = K::KIND else {
            K::put(&mut self.observed, &transport, &name, object);
            return Change::Node;
        };
        self.usage.remove(&self.observed, &transport, kind, &name);
        K::put(&mut self.observed, &transport, &name, object);
        self.usage.add(&self.observed, &transport, kind, &name);
        let target = (kind, name);
        if let Some(objects) = self.observed.transports.get_mut(&transport) {
            if is_unreadable {
                objects.unreadable.insert(target.clone());
            } else {
                objects.unreadable.remove(&target);
            }
            if objects.is_empty() {
                self.observed.transports.remove(&transport);
            }
        }
        Change::Object(transport, target)
    }
}

/// Of an object that does not parse, only the metadata can tell.
fn key_of<K: Cached>(object: &DeserializeGuard<K>) -> ObjectKey {
    let transport = match (&object.0, K::KIND) {
        (Ok(object), _) => return object.key(),
        (Err(_), None) => String::new(),
        (Err(_), Some(Kind::Transport)) => object.name_any(),
        (Err(_), Some(_)) => object.labels().get(TRANSPORT_LABEL).cloned().unwrap_or_default(),
    };
    (TransportKey::new(object.meta(), &transport), object.name_any())
}

/// Where a kind lives in the view.
pub trait Cached: Resource<DynamicType = ()> + Sized {
    /// `None` for the kind that belongs to no job.
    const KIND: Option<Kind>;

    fn key(&self) -> ObjectKey;
    fn keys(observed: &Observed) -> HashSet<ObjectKey>;
    fn put(observed: &mut Observed, transport: &TransportKey, name: &str, object: Option<Self>);
}

impl Cached for Transport {
    const KIND: Option<Kind> = Some(Kind::Transport);

    fn key(&self) -> ObjectKey {
        (TransportKey::new(&self.metadata, &self.name_any()), self.name_any())
    }

    fn keys(observed: &Observed) -> HashSet<ObjectKey> {
        observed.transports.values().filter_map(|objects| objects.transport.as_ref()).map(Self::key).collect()
    }

    fn put(observed: &mut Observed, transport: &TransportKey, _: &str, object: Option<Self>) {
        observed.transports.entry(transport.clone()).or_default().transport = object;
    }
}

macro_rules! part_of_a_transport {
    ($type:ty, $kind:expr, $map:ident) => {
        impl Cached for $type {
            const KIND: Option<Kind> = Some($kind);

            fn key(&self) -> ObjectKey {
                (TransportKey::new(&self.metadata, &self.spec.transport), self.name_any())
            }

            fn keys(observed: &Observed) -> HashSet<ObjectKey> {
                observed.transports.values().flat_map(|objects| objects.$map.values()).map(Self::key).collect()
            }

            fn put(observed: &mut Observed, transport: &TransportKey, name: &str, object: Option<Self>) {
                let map = &mut observed.transports.entry(transport.clone()).or_default().$map;
                match object {
                    Some(object) => map.insert(name.to_owned(), object),
                    None => map.remove(name),
                };
            }
        }
    };
}

part_of_a_transport!(TransportMember, Kind::Member, members);
part_of_a_transport!(LaneSet, Kind::LaneSet, lane_sets);
part_of_a_transport!(LaneSummary, Kind::Summary, summaries);

impl Cached for FabricNode {
    const KIND: Option<Kind> = None;

    fn key(&self) -> ObjectKey {
        (TransportKey::default(), self.name_any())
    }

    fn keys(observed: &Observed) -> HashSet<ObjectKey> {
        observed.nodes.values().map(Self::key).collect()
    }

    fn put(observed: &mut Observed, _: &TransportKey, name: &str, object: Option<Self>) {
        match object {
            Some(object) => observed.nodes.insert(name.to_owned(), object),
            None => observed.nodes.remove(name),
        };
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn read<K: Clone>(object: &K) -> DeserializeGuard<K> {
        DeserializeGuard(Ok(object.clone()))
    }

    fn change<K: Cached + serde::de::DeserializeOwned>(cache: &mut Cache, object: Value, exists: bool) {
        let object = from_value::<DeserializeGuard<K>>(object).unwrap();
        cache.apply(if exists { Event::Apply(object) } else { Event::Delete(object) });
    }

    #[test]
    fn the_usage_that_is_kept_equals_that_which_is_counted_afresh() {
        let mut cache = Cache::default();
        cache.observed.policy = r#"{"default": {"laneSets": 1}}"#.parse().unwrap();
        let mut rng = fastrand::Rng::with_seed(1);
        let mut has_counted = false;
        for _ in 0..3000 {
            let job = format!("job{}", rng.u8(..2));
            let name = format!("{job}.{}", rng.u8(..3));
            let node = format!("n{}", rng.u8(..3));
            let mut metadata = json!({"namespace": "ns", "name": name, "uid": "uid", "labels": {TRANSPORT_LABEL: job}});
            let exists = rng.bool();
            match rng.u8(..4) {
                0 => {
                    metadata["name"] = json!(job);
                    let role = json!({"name": "w", "selector": {}, "replicas": 3, "connectsTo": [{"role": "w"}]});
                    let records = rng.choice(["All", "Unhealthy", "Later"]);
                    let spec = json!({"roles": [role], "lanes": rng.u8(1..4), "laneRecords": records});
                    let status = json!({"epoch": 1, "active": spec});
                    change::<Transport>(
                        &mut cache,
                        json!({"metadata": metadata, "spec": spec, "status": status}),
                        exists,
                    );
                }
                1 => {
                    let counts = laneway_crds::LaneSummarySpec {
                        lane_sets: rng.u32(..9),
                        queue_pairs: rng.u32(..9),
                        ..Default::default()
                    };
                    let spec = laneway_crds::LaneSummarySpec { transport: job, node, ..counts };
                    change::<LaneSummary>(&mut cache, json!({"metadata": metadata, "spec": spec}), exists);
                }
                _ => {
                    let mut spec = laneway_crds::LaneSetSpec { transport: job, ..Default::default() };
                    spec.a.node = node;
                    spec.lanes.resize(rng.usize(1..4), Default::default());
                    change::<LaneSet>(&mut cache, json!({"metadata": metadata, "spec": spec}), exists);
                }
            }
            assert_eq!(cache.usage, Usage::of(&cache.observed));
            has_counted |= cache.usage != Usage::default();
        }
        assert!(has_counted);
    }

    #[test]
    fn a_new_list_drops_what_was_deleted_while_the_watch_was_down() {
        let [kept, deleted] = ["kept", "deleted"].map(|name| Transport::new(name, Default::default()));
        let mut cache = Cache::default();
        for event in
            [Event::Apply(read(&kept)), Event::Apply(read(&deleted)), Event::Init, Event::InitApply(read(&kept))]
        {
            cache.apply(event);
        }
        assert_eq!(cache.observed.transports.len(), 2, "nothing is dropped before the list is whole");

        let (transport, name) = deleted.key();
        assert_eq!(
            cache.apply(Event::<DeserializeGuard<Transport>>::InitDone),
            [Change::Object(transport, (Kind::Transport, name))]
        );
        assert_eq!(Vec::from_iter(cache.observed.transports.keys()), [&kept.key().0]);
        assert!(!cache.is_synced(), "three kinds are still to be listed");
    }
}
