//! The objects, and the rules by which they change.
//!
//! Every change takes the next revision and enters its kind's bounded history under one lock, so a watch sees
//! each change once and in order, or is told that it is too late. A write that changes nothing is no change.
//! An object whose owners are all gone is deleted before the lock is released.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Preconditions, Time};
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};
use tokio::sync::watch;

use super::api_error::ApiError;
use super::kind::Kind;
use super::schema;
use super::selector::Selector;

/// How many changes of each kind a watch may fall behind.
const HISTORY: usize = 2048;

/// History begins here. Clients give "0" a meaning of its own, and a real server has always forgotten "1".
const FIRST_REVISION: u64 = 100;

/// A kind's position in `Store::kinds`.
#[derive(Clone, Copy)]
pub struct KindId(usize);

/// The namespace (empty for a cluster-scoped kind) and the name.
pub type Key = (String, String);

/// The part of an object that a write is addressed to.
#[derive(Clone, Copy, PartialEq)]
pub enum Part {
    Main,
    Status,
}

#[derive(Clone)]
pub struct Change {
    pub revision: u64,
    pub before: Option<Arc<Value>>,
    pub after: Option<Arc<Value>>,
}

pub struct Store {
    kinds: Vec<Kind>,
    state: Mutex<State>,
}

struct State {
    revision: u64,
    by_kind: Vec<KindState>,
    uids: HashSet<String>,
}

/// All that is kept of one kind.
struct KindState {
    objects: BTreeMap<Key, Arc<Value>>,
    history: VecDeque<Change>,
    /// `history` holds every change after this revision.
    horizon: u64,
    changed: watch::Sender<()>,
}

impl Store {
    pub fn new(kinds: Vec<Kind>) -> Self {
        let kind_state = |_| KindState {
            objects: BTreeMap::new(),
            history: VecDeque::new(),
            horizon: FIRST_REVISION,
            changed: watch::Sender::new(()),
        };
        let by_kind = kinds.iter().map(kind_state).collect();
        Self { kinds, state: Mutex::new(State { revision: FIRST_REVISION, by_kind, uids: HashSet::new() }) }
    }

    pub fn kinds(&self) -> &[Kind] {
        &self.kinds
    }

    pub fn kind(&self, id: KindId) -> &Kind {
        &self.kinds[id.0]
    }

    pub fn find(&self, api_version: &str, plural: &str) -> Option<KindId> {
        self.kinds.iter().position(|kind| kind.plural == plural && kind.api_version() == api_version).map(KindId)
    }

    pub fn get(&self, id: KindId, key: &Key) -> Result<Arc<Value>, ApiError> {
        self.stored(&self.lock(), id, key)
    }

    /// The selected objects, and the revision at which they were so.
    pub fn list(&self, id: KindId, selector: &Selector) -> (Vec<Arc<Value>>, u64) {
        let state = self.lock();
        let objects = state.by_kind[id.0].objects.values();
        (objects.filter(|object| selector.matches(object)).cloned().collect(), state.revision)
    }

    /// Wakes its holder whenever an object of the kind changes.
    pub fn subscribe(&self, id: KindId) -> watch::Receiver<()> {
        self.lock().by_kind[id.0].changed.subscribe()
    }

    pub fn changes_after(&self, id: KindId, revision: u64) -> Result<Vec<Change>, ApiError> {
        let state = self.lock();
        let kind_state = &state.by_kind[id.0];
        if revision < kind_state.horizon {
            return Err(ApiError::expired(revision, kind_state.horizon));
        }
        let seen = kind_state.history.partition_point(|change| change.revision <= revision);
        Ok(kind_state.history.range(seen..).cloned().collect())
    }

    pub fn create(&self, id: KindId, namespace: &str, mut object: Value) -> Result<Arc<Value>, ApiError> {
        let kind = self.kind(id);
        let mut metadata = take_metadata(kind, namespace, &mut object)?;
        if metadata.resource_version.as_deref().is_some_and(|version| !version.is_empty()) {
            return Err(ApiError::bad_request("resourceVersion should not be set on objects to be created"));
        }
        let name = match (&metadata.name, &metadata.generate_name) {
            (Some(name), _) if !name.is_empty() => name.clone(),
            (_, Some(prefix)) => prefix.chars().take(58).chain((0..5).map(|_| fastrand::lowercase())).collect(),
            _ => return Err(ApiError::invalid(kind, "", "metadata.name: name or generateName is required")),
        };
        metadata.name = Some(name.clone());
        metadata.uid = Some(new_uid());
        metadata.creation_timestamp = Some(Time(Timestamp::now()));
        metadata.generation = kind.is_custom().then_some(1);
        if kind.has_status {
            set_status(&mut object, None);
        }
        admit(kind, &metadata, &mut object)?;

        let key = (namespace.to_owned(), name);
        let mut state = self.lock();
        if state.by_kind[id.0].objects.contains_key(&key) {
            return Err(ApiError::already_exists(kind, &key.1));
        }
        Ok(self.put(&mut state, id, &key, object))
    }

    /// Replaces `part` of an object with that part of what `edit` makes of it.
    pub fn update(
        &self,
        id: KindId,
        key: &Key,
        part: Part,
        edit: impl FnOnce(&Value) -> Result<Value, ApiError>,
    ) -> Result<Arc<Value>, ApiError> {
        let kind = self.kind(id);
        let (namespace, name) = key;
        let mut state = self.lock();
        let stored = self.stored(&state, id, key)?;
        let mut old = Value::clone(&stored);
        let mut new = edit(&stored)?;
        let old_metadata = take_metadata(kind, namespace, &mut old)?;
        let mut metadata = take_metadata(kind, namespace, &mut new)?;

        if metadata.name != old_metadata.name {
            return Err(ApiError::bad_request("the name of the object does not match the name on the URL"));
        }
        if metadata.resource_version.is_none() {
            return Err(ApiError::invalid(kind, name, "metadata.resourceVersion: must be specified for an update"));
        }
        if metadata.resource_version != old_metadata.resource_version {
            let why = "the object has been modified; please apply your changes to the latest version and try again";
            return Err(ApiError::conflict(kind, name, why));
        }
        if part == Part::Main && metadata.uid.is_some() && metadata.uid != old_metadata.uid {
            return Err(ApiError::invalid(kind, name, "metadata.uid: field is immutable"));
        }

        if part == Part::Status {
            let status = new.get("status").cloned();
            new = old;
            metadata = old_metadata;
            set_status(&mut new, status);
        } else {
            if kind.has_status {
                set_status(&mut new, old.get("status").cloned());
            }
            conform(kind, &mut new);
            metadata.uid = old_metadata.uid;
            metadata.creation_timestamp = old_metadata.creation_timestamp;
            metadata.generation = old_metadata.generation.map(|generation| generation + i64::from(new != old));
        }
        admit(kind, &metadata, &mut new)?;
        Ok(if new == *stored { stored } else { self.put(&mut state, id, key, new) })
    }

    pub fn delete(&self, id: KindId, key: &Key, preconditions: &Preconditions) -> Result<Arc<Value>, ApiError> {
        let mut state = self.lock();
        let stored = self.stored(&state, id, key)?;
        check_preconditions(self.kind(id), &stored, preconditions)?;
        state.commit(id, key, None);
        self.collect_garbage(&mut state);
        Ok(stored)
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn stored(&self, state: &State, id: KindId, key: &Key) -> Result<Arc<Value>, ApiError> {
        state.by_kind[id.0].objects.get(key).cloned().ok_or_else(|| ApiError::not_found(self.kind(id), &key.1))
    }

    fn put(&self, state: &mut State, id: KindId, key: &Key, mut object: Value) -> Arc<Value> {
        object["metadata"]["resourceVersion"] = (state.revision + 1).to_string().into();
        let object = Arc::new(object);
        state.commit(id, key, Some(object.clone()));
        if self.is_garbage(state, &object) {
            self.collect_garbage(state);
        }
        object
    }

    fn collect_garbage(&self, state: &mut State) {
        loop {
            let mut garbage = Vec::new();
            for (index, kind_state) in state.by_kind.iter().enumerate() {
                let found = kind_state.objects.iter().filter(|(_, object)| self.is_garbage(state, object));
                garbage.extend(found.map(|(key, _)| (KindId(index), key.clone())));
            }
            if garbage.is_empty() {
                return;
            }
            for (id, key) in garbage {
                state.commit(id, &key, None);
            }
        }
    }

    /// Whether `object` has owners and all are gone. An owner of a kind that is not served counts as there.
    fn is_garbage(&self, state: &State, object: &Value) -> bool {
        let gone = |owner: &Value| {
            !owner["uid"].as_str().is_some_and(|uid| state.uids.contains(uid))
                && self.kinds.iter().any(|kind| owner["kind"] == kind.name)
        };
        object["metadata"]["ownerReferences"].as_array().is_some_and(|owners| owners.iter().all(gone))
    }
}

impl State {
    fn commit(&mut self, id: KindId, key: &Key, after: Option<Arc<Value>>) {
        self.revision += 1;
        let kind_state = &mut self.by_kind[id.0];
        let before = match &after {
            Some(object) => kind_state.objects.insert(key.clone(), object.clone()),
            None => kind_state.objects.remove(key),
        };
        let uid = |object: &Option<Arc<Value>>| Some(object.as_ref()?["metadata"]["uid"].as_str()?.to_owned());
        if let Some(uid) = uid(&before) {
            self.uids.remove(&uid);
        }
        self.uids.extend(uid(&after));

        kind_state.history.push_back(Change { revision: self.revision, before, after });
        if kind_state.history.len() > HISTORY
            && let Some(forgotten) = kind_state.history.pop_front()
        {
            kind_state.horizon = forgotten.revision;
        }
        kind_state.changed.send_replace(());
    }
}

pub fn check_preconditions(kind: &Kind, stored: &Value, preconditions: &Preconditions) -> Result<(), ApiError> {
    let metadata = &stored["metadata"];
    for (field, wanted) in [("uid", &preconditions.uid), ("resourceVersion", &preconditions.resource_version)] {
        if let Some(wanted) = wanted.as_ref().filter(|wanted| metadata[field] != **wanted) {
            let why = format!("Precondition failed: {field} is {}, not {wanted:?}", metadata[field]);
            return Err(ApiError::conflict(kind, metadata["name"].as_str().unwrap_or_default(), why));
        }
    }
    Ok(())
}

/// Takes the envelope (apiVersion, kind and metadata) off `object`, which is left a JSON object.
fn take_metadata(kind: &Kind, namespace: &str, object: &mut Value) -> Result<ObjectMeta, ApiError> {
    let fields = object.as_object_mut().ok_or_else(|| ApiError::bad_request("the body is not a JSON object"))?;
    for (field, expected) in [("apiVersion", &kind.api_version()), ("kind", &kind.name)] {
        if fields.remove(field).is_some_and(|given| given != *expected) {
            return Err(ApiError::bad_request(format!("{field} must be {expected}")));
        }
    }
    let mut metadata: ObjectMeta = serde_json::from_value(fields.remove("metadata").unwrap_or_else(|| json!({})))
        .map_err(|error| ApiError::bad_request(format!("metadata: {error}")))?;
    if kind.namespaced && metadata.namespace.as_deref().is_some_and(|given| !given.is_empty() && given != namespace) {
        return Err(ApiError::bad_request("the namespace of the object does not match the namespace on the URL"));
    }
    if metadata.finalizers.take().is_some_and(|finalizers| !finalizers.is_empty()) {
        return Err(ApiError::unsupported("finalizers"));
    }
    metadata.namespace = kind.namespaced.then(|| namespace.to_owned());
    metadata.labels.take_if(|labels| labels.is_empty());
    metadata.annotations.take_if(|annotations| annotations.is_empty());
    metadata.owner_references.take_if(|owners| owners.is_empty());
    Ok(metadata)
}

/// Puts the envelope back on `object` and makes it fit to be stored.
fn admit(kind: &Kind, metadata: &ObjectMeta, object: &mut Value) -> Result<(), ApiError> {
    let name = metadata.name.as_deref().unwrap_or_default();
    laneway_crds::metadata::check(metadata).map_err(|why| ApiError::invalid(kind, name, why))?;
    conform(kind, object);
    object["apiVersion"] = kind.api_version().into();
    object["kind"] = kind.name.as_str().into();
    object["metadata"] = json!(metadata);
    (kind.parse)(object).map_err(|why| ApiError::invalid(kind, name, why))
}

fn conform(kind: &Kind, object: &mut Value) {
    if let Some(schema) = &kind.schema {
        schema::conform(object, schema);
    }
}

fn set_status(object: &mut Value, status: Option<Value>) {
    if let Some(fields) = object.as_object_mut() {
        fields.remove("status");
        fields.extend(status.map(|status| ("status".to_owned(), status)));
    }
}

fn new_uid() -> String {
    let hex = format!("{:032x}", fastrand::u128(..));
    format!("{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn history_is_bounded_and_says_when_a_watch_is_too_late() {
        let store = Store::new(super::super::kind::all());
        let leases = store.find("coordination.k8s.io/v1", "leases").unwrap();
        for index in 0..=HISTORY {
            store.create(leases, "default", json!({"metadata": {"name": format!("lease-{index}")}})).unwrap();
        }
        assert_eq!(store.changes_after(leases, FIRST_REVISION).err().unwrap().code, 410);
        assert_eq!(store.changes_after(leases, FIRST_REVISION + 1).unwrap().len(), HISTORY);

        let pods = store.find("v1", "pods").unwrap();
        assert!(store.changes_after(pods, FIRST_REVISION).unwrap().is_empty(), "a quiet kind forgets nothing");
    }
}
