//! The file descriptors that the agent holds for each namespace.
//!
//! A namespace may hold a fixed multiple of what is still free. So one that is alone can use most of them, and yet the
//! next always finds some. A part is given to none: it is for the agent's own connections, and for the descriptors
//! that are open only for a moment, such as that of each new block.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustix::process::{Resource, getrlimit};

/// Its socket twice, its pidfd, its doorbell, and the completion channels of a few devices.
const PER_MEMBER: u64 = 8;
/// The multiples. That for members is higher, so that after a restart the lanes of the first to attach leave room for
/// the others.
const MEMBERS_PER_FREE: u64 = 7;
const OTHERS_PER_FREE: u64 = 3;
const LEAST_RESERVE: u64 = 128;

#[derive(Default)]
struct Counts {
    namespaces: HashMap<String, u64>,
    total: u64,
}

#[derive(Clone)]
pub struct DescriptorQuota {
    counts: Arc<Mutex<Counts>>,
    limit: u64,
}

/// Counts descriptors, until it is dropped.
pub struct DescriptorPermit {
    quota: DescriptorQuota,
    namespace: String,
    count: u64,
}

impl DescriptorQuota {
    pub fn for_this_process() -> Self {
        Self { counts: Arc::default(), limit: getrlimit(Resource::Nofile).current.unwrap_or(u32::MAX.into()) }
    }

    fn lock(&self) -> MutexGuard<'_, Counts> {
        self.counts.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn take_for_member(&self, namespace: &str) -> Result<DescriptorPermit, String> {
        self.take_within(namespace, PER_MEMBER, MEMBERS_PER_FREE)
    }

    /// For `Tcp` lanes and dma-bufs, which take one each.
    pub fn take(&self, namespace: &str, count: u64) -> Result<DescriptorPermit, String> {
        self.take_within(namespace, count, OTHERS_PER_FREE)
    }

    fn take_within(&self, namespace: &str, count: u64, per_free: u64) -> Result<DescriptorPermit, String> {
        let counts = self.lock();
        let own = counts.namespaces.get(namespace).copied().unwrap_or(0);
        let free = self.limit.saturating_sub(LEAST_RESERVE.max(self.limit / 16) + counts.total + count);
        if count > 0 && own + count > free.saturating_mul(per_free) {
            return Err(format!(
                "namespace {namespace:?} holds {own} of the agent's file descriptors and others hold {}, which is its \
                 share of {} (the agent's RLIMIT_NOFILE)",
                counts.total - own,
                self.limit
            ));
        }
        Ok(self.count(counts, namespace, count))
    }

    /// For descriptors that are open already.
    pub fn charge(&self, namespace: &str, count: u64) -> DescriptorPermit {
        self.count(self.lock(), namespace, count)
    }

    fn count(&self, mut counts: MutexGuard<'_, Counts>, namespace: &str, count: u64) -> DescriptorPermit {
        counts.total += count;
        *counts.namespaces.entry(namespace.into()).or_default() += count;
        DescriptorPermit { quota: self.clone(), namespace: namespace.into(), count }
    }
}

impl DescriptorPermit {
    pub fn charge_more(&self, count: u64) -> Self {
        self.quota.charge(&self.namespace, count)
    }
}

impl Drop for DescriptorPermit {
    fn drop(&mut self) {
        let mut counts = self.quota.lock();
        counts.total -= self.count;
        if let Some(own) = counts.namespaces.remove(&self.namespace).filter(|own| *own > self.count) {
            counts.namespaces.insert(std::mem::take(&mut self.namespace), own - self.count);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_namespace_that_takes_all_it_can_leaves_room_for_the_next_and_for_its_own_members() {
        let quota = DescriptorQuota { counts: Arc::default(), limit: 1024 + LEAST_RESERVE };
        let take_all = |namespace| Vec::from_iter(std::iter::from_fn(|| quota.take(namespace, 1).ok()));
        let first = take_all("first");
        assert!(quota.take_for_member("first").is_ok());
        let second = take_all("second");
        assert_eq!([first.len(), second.len()], [768, 192]);
        assert!(quota.take("first", 1).err().unwrap().contains("holds 768 of the agent's file descriptors"));
        drop((first, second));
        assert!(quota.lock().namespaces.is_empty() && quota.lock().total == 0);
    }
}
