//! One watch, shared by every session that needs it.
//!
//! A subscriber first gets all that is known, then each change. A list after a
//! broken watch is turned into changes too, so subscribers never see the break.
//! Of an object that no longer parses, the last version that did is kept.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use futures::StreamExt;
use kube::runtime::watcher::{self, Event};
use kube::{Api, ResourceExt};
use laneway_k8s::{DeserializeGuard, Watched, retry_delay, why_unreadable};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::task::JoinSet;

#[derive(Clone, Debug)]
pub enum Change<K> {
    Applied(Arc<K>),
    Deleted(Arc<K>),
    /// An object exists and does not parse. Every subscriber is told why.
    Unreadable(String),
    /// Everything that exists has been given.
    Synced,
}

struct Table<K> {
    /// By UID.
    objects: HashMap<String, Arc<K>>,
    /// By UID, with the reason.
    unreadable: HashMap<String, String>,
    synced: bool,
    subscribers: Vec<(UnboundedSender<Change<K>>, Filter<K>)>,
}

type Filter<K> = Box<dyn Fn(&K) -> bool + Send>;

/// The watch ends when this is dropped.
pub struct SharedWatch<K> {
    table: Arc<Mutex<Table<K>>>,
    _task: JoinSet<()>,
}

fn lock<K>(table: &Mutex<Table<K>>) -> MutexGuard<'_, Table<K>> {
    table.lock().unwrap_or_else(PoisonError::into_inner)
}

impl<K: Watched> SharedWatch<K> {
    pub fn start(api: Api<DeserializeGuard<K>>, config: watcher::Config) -> Self {
        let table =
            Table { objects: HashMap::new(), unreadable: HashMap::new(), synced: false, subscribers: Vec::new() };
        let table = Arc::new(Mutex::new(table));
        let mut task = JoinSet::new();
        task.spawn(Self::follow(api, config, table.clone()));
        Self { table, _task: task }
    }

    async fn follow(api: Api<DeserializeGuard<K>>, config: watcher::Config, table: Arc<Mutex<Table<K>>>) {
        let mut events = laneway_k8s::watch(api, config, retry_delay);
        let mut listed = Vec::new();
        while let Some(event) = events.next().await {
            match event {
                Event::Init => listed.clear(),
                Event::InitApply(object) => listed.push(object),
                Event::InitDone => lock(&table).replace(std::mem::take(&mut listed)),
                Event::Apply(object) => lock(&table).apply(object),
                Event::Delete(object) => lock(&table).delete(&object.uid().unwrap_or_default()),
            }
        }
    }

    pub fn is_synced(&self) -> bool {
        lock(&self.table).synced
    }

    pub fn subscribe(&self) -> UnboundedReceiver<Change<K>> {
        self.subscribe_to(|_| true)
    }

    /// `wanted` must say the same of every version of an object.
    pub fn subscribe_to(&self, wanted: impl Fn(&K) -> bool + Send + 'static) -> UnboundedReceiver<Change<K>> {
        let (sender, receiver) = unbounded_channel();
        self.feed(&sender, wanted);
        receiver
    }

    /// As [`Self::subscribe_to`], into a channel that may be fed other objects already. It hears `Synced` once.
    pub fn feed(&self, sender: &UnboundedSender<Change<K>>, wanted: impl Fn(&K) -> bool + Send + 'static) {
        let mut table = lock(&self.table);
        table.subscribers.retain(|(subscriber, _)| !subscriber.is_closed());
        let known = table.objects.values().filter(|object| wanted(object)).cloned().map(Change::Applied);
        for change in known.chain(table.unreadable.values().cloned().map(Change::Unreadable)) {
            // A receiver that has gone is dropped at the next change.
            let _ = sender.send(change);
        }
        if let Some((_, filter)) = table.subscribers.iter_mut().find(|(other, _)| other.same_channel(sender)) {
            let before = std::mem::replace(filter, Box::new(|_| false));
            *filter = Box::new(move |object| before(object) || wanted(object));
            return;
        }
        if table.synced {
            let _ = sender.send(Change::Synced);
        }
        table.subscribers.push((sender.clone(), Box::new(wanted)));
    }
}

impl<K: Watched> Table<K> {
    fn send(&mut self, change: &Change<K>) {
        self.subscribers.retain(|(subscriber, wanted)| match change {
            Change::Applied(object) | Change::Deleted(object) if !wanted(object) => true,
            _ => subscriber.send(change.clone()).is_ok(),
        });
    }

    fn apply(&mut self, object: DeserializeGuard<K>) {
        let uid = object.uid().unwrap_or_default();
        if let Some(why) = why_unreadable(&object) {
            self.send(&Change::Unreadable(why.clone()));
            self.unreadable.insert(uid, why);
            return;
        }
        let Ok(mut object) = object.0 else { return };
        object.meta_mut().managed_fields = None;
        let object = Arc::new(object);
        self.unreadable.remove(&uid);
        self.objects.insert(uid, object.clone());
        self.send(&Change::Applied(object));
    }

    fn delete(&mut self, uid: &str) {
        self.unreadable.remove(uid);
        if let Some(object) = self.objects.remove(uid) {
            self.send(&Change::Deleted(object));
        }
    }

    /// Deletions go first, since a listed object may have taken a deleted one's name.
    fn replace(&mut self, listed: Vec<DeserializeGuard<K>>) {
        self.unreadable.clear();
        let present: HashSet<_> = listed.iter().filter_map(ResourceExt::uid).collect();
        let vanished: Vec<_> = self.objects.keys().filter(|uid| !present.contains(*uid)).cloned().collect();
        for uid in vanished.iter() {
            self.delete(uid);
        }
        for object in listed {
            self.apply(object);
        }
        if !std::mem::replace(&mut self.synced, true) {
            self.send(&Change::Synced);
        }
    }
}
