//! How many members and transports one pod may have, so that it cannot starve the node's other pods.
//!
//! A transport's name costs two watches, whether or not the join is ever answered. So it is counted from the start.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// Twice the most processes that a role may have in a pod.
pub const MAX_MEMBERS: usize = 2048;
const MAX_TRANSPORTS: usize = 16;

/// The members of each pod, by its UID and the name of their transport.
type Pods = HashMap<String, HashMap<String, usize>>;

#[derive(Clone, Default)]
pub struct PodQuotas(Arc<Mutex<Pods>>);

/// Counts one member against its pod's quota, until it is dropped.
pub struct PodPermit {
    pod_quotas: PodQuotas,
    pod_uid: String,
    transport: String,
}

impl PodQuotas {
    fn lock(&self) -> MutexGuard<'_, Pods> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The error says which limit the pod has reached.
    pub fn join(&self, pod_uid: &str, transport: &str) -> Result<PodPermit, String> {
        let mut pods = self.lock();
        let members = pods.entry(pod_uid.into()).or_default();
        if members.values().sum::<usize>() >= MAX_MEMBERS {
            return Err(format!("a pod may have {MAX_MEMBERS} members at once; drop those that it no longer needs"));
        }
        if members.len() >= MAX_TRANSPORTS && !members.contains_key(transport) {
            return Err(format!("a pod may be in {MAX_TRANSPORTS} transports at once; leave one first"));
        }
        *members.entry(transport.into()).or_default() += 1;
        Ok(PodPermit { pod_quotas: self.clone(), pod_uid: pod_uid.into(), transport: transport.into() })
    }
}

impl Drop for PodPermit {
    fn drop(&mut self) {
        let mut pods = self.pod_quotas.lock();
        let Some(members) = pods.get_mut(&self.pod_uid) else { return };
        if let Some(count) = members.get_mut(&self.transport) {
            *count -= 1;
        }
        members.retain(|_, count| *count > 0);
        if members.is_empty() {
            pods.remove(&self.pod_uid);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pod_at_its_limit_is_told_why_and_others_are_not_held_up() {
        let pod_quotas = PodQuotas::default();
        let permits: Vec<_> = (0..MAX_MEMBERS).map(|_| pod_quotas.join("greedy", "job").unwrap()).collect();
        assert!(pod_quotas.join("greedy", "job").err().unwrap().contains("2048 members"));
        assert!(pod_quotas.join("modest", "job").is_ok());
        drop(permits);
        assert!(pod_quotas.lock().is_empty());
    }

    #[test]
    fn a_transport_counts_until_its_last_member_has_gone() {
        let pod_quotas = PodQuotas::default();
        let mut permits: Vec<_> =
            (0..MAX_TRANSPORTS).map(|n| pod_quotas.join("pod", &format!("t{n}")).unwrap()).collect();
        let second = pod_quotas.join("pod", "t0").unwrap();
        permits.remove(0);
        assert!(pod_quotas.join("pod", "more").err().unwrap().contains("16 transports"));
        drop(second);
        assert!(pod_quotas.join("pod", "more").is_ok());
    }
}
