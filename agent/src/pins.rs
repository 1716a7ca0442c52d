//! The slots and blocks that the agent holds for each namespace.
//!
//! Memory counts for as long as it is mapped here, whatever its member says of it. Besides the policy's limit, a
//! namespace may take only a part of the agent's mappings and address space: with none left, the agent would die.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use laneway_crds::{Limit, size};
use tokio::sync::broadcast;

/// A sixteenth of the address space.
const MAX_BYTES: u64 = 8 << 40;
const DEFAULT_MAX_MAP_COUNT: usize = 65_530;

pub type Memory = dyn Any + Send + Sync;
type Ledger = BTreeMap<String, Vec<(Weak<Memory>, u64)>>;

pub struct Pins {
    ledger: Mutex<Ledger>,
    /// For one namespace. All together get three times as many.
    max_mappings: usize,
    /// Names a namespace that has been refused, so that all its members let go of their idle blocks.
    pub shortages: broadcast::Sender<String>,
}

impl Pins {
    pub fn for_this_kernel() -> Self {
        let max = std::fs::read_to_string("/proc/sys/vm/max_map_count").ok().and_then(|text| text.trim().parse().ok());
        let max_mappings = max.unwrap_or(DEFAULT_MAX_MAP_COUNT).min(1 << 18) / 4;
        Self { ledger: Mutex::default(), max_mappings, shortages: broadcast::Sender::new(64) }
    }

    fn current(&self) -> MutexGuard<'_, Ledger> {
        let mut ledger = self.ledger.lock().unwrap_or_else(PoisonError::into_inner);
        ledger.retain(|_, pins| {
            pins.retain(|(memory, _)| memory.strong_count() > 0);
            !pins.is_empty()
        });
        ledger
    }

    /// Counts `memory` until it is dropped, or says which limit forbids it.
    pub fn admit(
        &self,
        namespace: &str,
        limit: Option<&Limit<u64>>,
        memory: &Arc<Memory>,
        bytes: u64,
    ) -> Result<(), String> {
        let mut ledger = self.current();
        let all: usize = ledger.values().map(Vec::len).sum();
        let pins = ledger.entry(namespace.into()).or_default();
        if pins.len() >= self.max_mappings || all >= 3 * self.max_mappings {
            let own = pins.len();
            return Err(format!(
                "namespace {namespace:?} has {own} of this node's {all} members, blocks and lane set ends, which is all that \
                 its vm.max_map_count allows"
            ));
        }
        let used: u64 = pins.iter().map(|(_, bytes)| bytes).sum();
        let (most, source) = match limit {
            Some(Limit { value, source }) if *value < MAX_BYTES => (*value, source.as_str()),
            _ => (MAX_BYTES, "the agent's own limit"),
        };
        if used.saturating_add(bytes) > most {
            return Err(format!("namespace {namespace:?} may pin {} and uses {} ({source})", size(most), size(used)));
        }
        pins.push((Arc::downgrade(memory), bytes));
        Ok(())
    }

    /// The bytes of each namespace that has any.
    pub fn usage(&self) -> Vec<(String, u64)> {
        self.current().iter().map(|(name, pins)| (name.clone(), pins.iter().map(|(_, bytes)| bytes).sum())).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_namespace_is_held_to_its_own_limits_until_its_memory_is_dropped() {
        let pins = Pins { max_mappings: 2, ..Pins::for_this_kernel() };
        let limit = Limit { value: 16 << 30, source: "the policy".into() };
        let pin = |namespace, bytes| {
            let memory: Arc<Memory> = Arc::new(());
            pins.admit(namespace, Some(&limit), &memory, bytes).map(|()| memory)
        };
        let (first, _other) = (pin("ads", 15 << 30).unwrap(), pin("web", 16 << 30).unwrap());
        assert_eq!(pin("ads", 2 << 30).unwrap_err(), r#"namespace "ads" may pin 16 GiB and uses 15 GiB (the policy)"#);
        assert!(pin("ads", u64::MAX).is_err());
        drop(first);
        let _both = [pin("ads", 2 << 30).unwrap(), pin("ads", 1).unwrap()];
        assert!(pin("ads", 1).unwrap_err().contains("max_map_count"));
        assert_eq!(pins.usage(), [("ads".into(), (2 << 30) + 1), ("web".into(), 16 << 30)]);
    }
}
