//! A watch: a cursor into a kind's history, seen through a selector.
//!
//! Nothing is queued for a watcher, so a stopped agent costs no memory. It gets 410 if it falls too far behind.

use std::sync::Arc;

use futures::Stream;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::selector::Selector;
use super::store::{Change, KindId, Store};

pub struct Watch {
    pub store: Arc<Store>,
    pub kind: KindId,
    pub selector: Selector,
    pub deadline: Instant,
}

pub enum Start {
    /// With the objects as they are now, followed by a bookmark if `marked`.
    Snapshot {
        marked: bool,
    },
    After(u64),
}

pub type Event = (&'static str, Value);

impl Watch {
    /// The events until the deadline, in batches.
    pub fn events(self, start: Start) -> impl Stream<Item = Vec<Event>> {
        // Subscribing before the first read leaves no gap in which a change could go unnoticed.
        let changed = self.store.subscribe(self.kind);
        let (first, revision) = match start {
            Start::After(revision) => (Vec::new(), revision),
            Start::Snapshot { marked } => self.snapshot(marked),
        };
        let rest = futures::stream::unfold(Some((self, changed, revision)), |state| async {
            let (watch, mut changed, mut revision) = state?;
            while Instant::now() < watch.deadline {
                let changes = match watch.store.changes_after(watch.kind, revision) {
                    Ok(changes) => changes,
                    Err(api_error) => return Some((vec![("ERROR", api_error.status())], None)),
                };
                revision = changes.last().map_or(revision, |change| change.revision);
                let events: Vec<_> = changes.iter().filter_map(|change| watch.event(change)).collect();
                if !events.is_empty() {
                    return Some((events, Some((watch, changed, revision))));
                }
                tokio::time::timeout_at(watch.deadline, changed.changed()).await.ok()?.ok()?;
            }
            None
        });
        futures::StreamExt::chain(futures::stream::iter((!first.is_empty()).then_some(first)), rest)
    }

    fn snapshot(&self, marked: bool) -> (Vec<Event>, u64) {
        let (objects, revision) = self.store.list(self.kind, &self.selector);
        let mut events: Vec<_> = objects.iter().map(|object| ("ADDED", Value::clone(object))).collect();
        if marked {
            let kind = self.store.kind(self.kind);
            let metadata =
                json!({"resourceVersion": revision.to_string(), "annotations": {"k8s.io/initial-events-end": "true"}});
            events
                .push(("BOOKMARK", json!({"apiVersion": kind.api_version(), "kind": kind.name, "metadata": metadata})));
        }
        (events, revision)
    }

    /// An object that enters the selection is added, and one that leaves it is deleted, as it last matched.
    fn event(&self, change: &Change) -> Option<Event> {
        let selected = |object: &Option<Arc<Value>>| object.clone().filter(|object| self.selector.matches(object));
        let (verb, object) = match (selected(&change.before), selected(&change.after)) {
            (None, None) => return None,
            (None, Some(after)) => ("ADDED", after),
            (Some(_), Some(after)) => ("MODIFIED", after),
            (Some(before), None) => ("DELETED", before),
        };
        let mut object = Value::clone(&object);
        object["metadata"]["resourceVersion"] = change.revision.to_string().into();
        Some((verb, object))
    }
}
