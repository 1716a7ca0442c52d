//! Shares one value for each key, for only as long as somebody uses it.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Mutex, Weak};

use crate::sync::lock;

/// Each key has a lock of its own, so that a slow `make` holds up no other key.
pub(super) struct WeakCache<K, V>(Mutex<HashMap<K, Arc<Mutex<Weak<V>>>>>);

impl<K: Eq + Hash, V> WeakCache<K, V> {
    pub fn new() -> Self {
        Self(Mutex::default())
    }

    pub fn get_or_make<E>(
        &self,
        key: K,
        usable: impl FnOnce(&V) -> bool,
        make: impl FnOnce() -> Result<V, E>,
    ) -> Result<Arc<V>, E> {
        let cell = {
            let mut cells = lock(&self.0);
            if cells.len() == cells.capacity() {
                cells.retain(|_, cell| Arc::strong_count(cell) > 1 || lock(cell).strong_count() > 0);
                // The next sweep is then as many insertions away as this one had entries to keep.
                let kept = cells.len();
                cells.reserve(kept);
            }
            Arc::clone(cells.entry(key).or_default())
        };
        let mut cell = lock(&cell);
        if let Some(value) = cell.upgrade().filter(|value| usable(value)) {
            return Ok(value);
        }
        let value = Arc::new(make()?);
        *cell = Arc::downgrade(&value);
        Ok(value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_shared_while_it_is_held_and_usable() {
        let cache = WeakCache::new();
        let get = |usable, value| cache.get_or_make("key", |_| usable, || Ok::<_, ()>(value)).unwrap();
        let first = get(true, 1);
        assert_eq!(*get(true, 2), 1);
        let second = get(false, 3);
        assert_eq!((*first, *second, *get(true, 4)), (1, 3, 3));
        drop(second);
        assert_eq!(*get(true, 5), 5);
    }

    #[test]
    fn keys_that_nobody_uses_are_forgotten() {
        let cache = WeakCache::new();
        for key in 0..1000 {
            cache.get_or_make(key, |_| true, || Ok::<_, ()>(key)).unwrap();
        }
        assert!(lock(&cache.0).len() < 16);
    }
}
