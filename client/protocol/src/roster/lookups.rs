//! The operations that wait for a peer to be ready, by what they asked for.

use std::collections::{BTreeMap, BTreeSet};

use crate::{OpId, PeerQuery};

#[derive(Default)]
pub(super) struct Lookups(BTreeMap<PeerQuery, BTreeSet<OpId>>);

impl Lookups {
    pub fn insert(&mut self, query: PeerQuery, op: OpId) {
        self.0.entry(query).or_default().insert(op);
    }

    pub fn remove(&mut self, query: &PeerQuery, op: OpId) {
        let Some(ops) = self.0.get_mut(query) else { return };
        ops.remove(&op);
        if ops.is_empty() {
            self.0.remove(query);
        }
    }

    pub fn take(&mut self, query: &PeerQuery) -> BTreeSet<OpId> {
        self.0.remove(query).unwrap_or_default()
    }

    pub fn queries(&self) -> Vec<PeerQuery> {
        self.0.keys().cloned().collect()
    }
}
