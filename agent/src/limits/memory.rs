//! The slots and blocks that the agent holds for each namespace.
//!
//! Memory counts for as long as it is mapped here, whatever its member says of it. Besides the policy's limit, a
//! namespace may take only a part of the agent's mappings and address space: with none left, the agent would die.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use laneway_crds::Limit;
use laneway_ipc::format_size;
use tokio::sync::broadcast;

/// A sixteenth of the address space.
const MAX_BYTES: u64 = 8 << 40;
const DEFAULT_MAX_MAP_COUNT: usize = 65_530;

pub type Memory = dyn Any + Send + Sync;

/// The mappings of every namespace. A mapping that has been dropped still counts here until the next `prune`.
#[derive(Default)]
struct Mappings {
    namespaces: BTreeMap<String, NamespaceMappings>,
    count: usize,
    count_after_prune: usize,
}

#[derive(Default)]
struct NamespaceMappings {
    held: Vec<(Weak<Memory>, Cost)>,
    mappings: usize,
    bytes: u64,
}

#[derive(Clone, Copy)]
pub struct Cost {
    pub mappings: usize,
    pub bytes: u64,
}

impl Cost {
    pub fn one_mapping(bytes: u64) -> Self {
        Self { mappings: 1, bytes }
    }
}

impl Mappings {
    /// Forgets what has been dropped, which takes a pass over all mappings.
    fn prune(&mut self) {
        for namespace in self.namespaces.values_mut() {
            namespace.held.retain(|(memory, _)| memory.strong_count() > 0);
            namespace.mappings = namespace.held.iter().map(|(_, cost)| cost.mappings).sum();
            namespace.bytes = namespace.held.iter().map(|(_, cost)| cost.bytes).sum();
        }
        self.namespaces.retain(|_, namespace| !namespace.held.is_empty());
        self.count = self.namespaces.values().map(|namespace| namespace.mappings).sum();
        self.count_after_prune = self.count;
    }
}

pub struct MemoryQuota {
    mappings: Mutex<Mappings>,
    /// For one namespace. All together get three times as many.
    max_mappings: usize,
    /// Names a namespace that has been refused, so that all its members let go of their idle blocks.
    pub shortages: broadcast::Sender<String>,
}

impl MemoryQuota {
    pub fn for_this_kernel() -> Self {
        let max = std::fs::read_to_string("/proc/sys/vm/max_map_count").ok().and_then(|text| text.trim().parse().ok());
        let max_mappings = max.unwrap_or(DEFAULT_MAX_MAP_COUNT).min(1 << 18) / 4;
        Self { mappings: Mutex::default(), max_mappings, shortages: broadcast::Sender::new(64) }
    }

    fn lock(&self) -> MutexGuard<'_, Mappings> {
        self.mappings.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Counts `memory` until it is dropped, or says which limit forbids it.
    pub fn admit(
        &self,
        namespace: &str,
        limit: Option<&Limit<u64>>,
        memory: &Arc<Memory>,
        cost: Cost,
    ) -> Result<(), String> {
        let mut all = self.lock();
        // Pruning only before a refusal, or when the list has doubled, keeps the mean cost of a mapping constant.
        if all.count > 2 * all.count_after_prune || self.check(&all, namespace, limit, cost.bytes).is_err() {
            all.prune();
        }
        self.check(&all, namespace, limit, cost.bytes)?;
        all.count += cost.mappings;
        let own = all.namespaces.entry(namespace.into()).or_default();
        own.held.push((Arc::downgrade(memory), cost));
        own.mappings += cost.mappings;
        own.bytes += cost.bytes;
        Ok(())
    }

    fn check(&self, all: &Mappings, namespace: &str, limit: Option<&Limit<u64>>, bytes: u64) -> Result<(), String> {
        let (own, used) = all.namespaces.get(namespace).map_or((0, 0), |own| (own.mappings, own.bytes));
        let all = all.count;
        if own >= self.max_mappings || all >= 3 * self.max_mappings {
            return Err(format!(
                "namespace {namespace:?} has {own} of this node's {all} members, blocks, lane set ends and Verbs lanes, \
                 which is all that its vm.max_map_count allows"
            ));
        }

        let (most, source) = match limit {
            Some(Limit { value, source }) if *value < MAX_BYTES => (*value, source.as_str()),
            _ => (MAX_BYTES, "the agent's own limit"),
        };
        if used.saturating_add(bytes) > most {
            return Err(format!(
                "namespace {namespace:?} may pin {} and uses {} ({source})",
                format_size(most),
                format_size(used)
            ));
        }

        Ok(())
    }

    /// The bytes of each namespace that has any.
    pub fn usage(&self) -> Vec<(String, u64)> {
        let mut all = self.lock();
        all.prune();
        all.namespaces.iter().map(|(name, own)| (name.clone(), own.bytes)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dropped_mappings_do_not_pile_up_below_the_limits() {
        let memory_quota = MemoryQuota::for_this_kernel();
        for _ in 0..1000 {
            let memory: Arc<Memory> = Arc::new(());
            memory_quota.admit("ads", None, &memory, Cost::one_mapping(1)).unwrap();
            assert_eq!(memory_quota.lock().count, 1);
        }
    }

    #[test]
    fn a_namespace_is_held_to_its_own_limits_until_its_memory_is_dropped() {
        let memory_quota = MemoryQuota { max_mappings: 2, ..MemoryQuota::for_this_kernel() };
        let limit = Limit { value: 16 << 30, source: "the policy".into() };
        let pin = |namespace, bytes| {
            let memory: Arc<Memory> = Arc::new(());
            memory_quota.admit(namespace, Some(&limit), &memory, Cost::one_mapping(bytes)).map(|()| memory)
        };
        let first = pin("ads", 15 << 30).unwrap();
        let _other = pin("web", 16 << 30).unwrap();
        assert_eq!(pin("ads", 2 << 30).unwrap_err(), r#"namespace "ads" may pin 16 GiB and uses 15 GiB (the policy)"#);
        assert!(pin("ads", u64::MAX).is_err());
        drop(first);
        let _both = [pin("ads", 2 << 30).unwrap(), pin("ads", 1).unwrap()];
        assert!(pin("ads", 1).unwrap_err().contains("max_map_count"));
        assert_eq!(memory_quota.usage(), [("ads".into(), (2 << 30) + 1), ("web".into(), 16 << 30)]);
    }
}
