//! How much of the agent one pod may take, so that it cannot starve the node's other pods.
//!
//! A connection costs file descriptors and a transport's name costs two watches, whether or not the join is ever
//! answered. So both are counted from the start, and until the session ends.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// Twice the most processes that a role may have in a pod.
const MAX_MEMBERS: usize = 2048;
/// A few more, so that a join over the limit can be told why it is refused.
const MAX_CONNECTIONS: usize = MAX_MEMBERS + 64;
const MAX_TRANSPORTS: usize = 16;

#[derive(Default)]
struct Usage {
    connections: usize,
    /// By the name of their transport.
    members: HashMap<String, usize>,
}

/// What each pod uses, by its UID.
#[derive(Clone, Default)]
pub struct Quotas(Arc<Mutex<HashMap<String, Usage>>>);

/// One connection's share, until it is dropped.
pub struct Share {
    quotas: Quotas,
    pod_uid: String,
    transport: Option<String>,
}

impl Quotas {
    fn lock(&self) -> MutexGuard<'_, HashMap<String, Usage>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// `None` if the pod has too many connections already.
    pub fn connect(&self, pod_uid: &str) -> Option<Share> {
        let mut pods = self.lock();
        let usage = pods.entry(pod_uid.into()).or_default();
        (usage.connections < MAX_CONNECTIONS).then(|| {
            usage.connections += 1;
            Share { quotas: self.clone(), pod_uid: pod_uid.into(), transport: None }
        })
    }
}

impl Share {
    /// Counts the connection's one join. The error says which limit the pod has reached.
    pub fn join(&mut self, transport: &str) -> Result<(), String> {
        let mut pods = self.quotas.lock();
        let members = &mut pods.entry(self.pod_uid.clone()).or_default().members;
        if members.values().sum::<usize>() >= MAX_MEMBERS {
            return Err(format!("a pod may have {MAX_MEMBERS} members at once; drop those that it no longer needs"));
        }
        if members.len() >= MAX_TRANSPORTS && !members.contains_key(transport) {
            return Err(format!("a pod may be in {MAX_TRANSPORTS} transports at once; leave one first"));
        }
        *members.entry(transport.into()).or_default() += 1;
        self.transport = Some(transport.into());
        Ok(())
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        let mut pods = self.quotas.lock();
        let Some(usage) = pods.get_mut(&self.pod_uid) else { return };
        usage.connections -= 1;
        usage.members.retain(|transport, count| {
            *count -= usize::from(self.transport.as_ref() == Some(transport));
            *count > 0
        });
        if usage.connections == 0 {
            pods.remove(&self.pod_uid);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn member(quotas: &Quotas, pod: &str, transport: &str) -> Result<Share, String> {
        let mut share = quotas.connect(pod).unwrap();
        share.join(transport).map(|()| share)
    }

    #[test]
    fn a_pod_at_its_limit_is_told_why_and_then_shut_out_and_others_are_not() {
        let quotas = Quotas::default();
        let mut shares: Vec<_> = (0..MAX_MEMBERS).map(|_| member(&quotas, "greedy", "job").unwrap()).collect();
        assert!(member(&quotas, "greedy", "job").err().unwrap().contains("2048 members"));
        shares.extend(std::iter::from_fn(|| quotas.connect("greedy")));
        assert_eq!(shares.len(), MAX_CONNECTIONS);
        assert!(member(&quotas, "modest", "job").is_ok());
        drop(shares);
        assert!(quotas.lock().is_empty());
    }

    #[test]
    fn a_transport_counts_until_its_last_member_has_gone() {
        let quotas = Quotas::default();
        let mut shares: Vec<_> =
            (0..MAX_TRANSPORTS).map(|n| member(&quotas, "pod", &format!("t{n}")).unwrap()).collect();
        let second = member(&quotas, "pod", "t0").unwrap();
        shares.remove(0);
        assert!(member(&quotas, "pod", "more").err().unwrap().contains("16 transports"));
        drop(second);
        assert!(member(&quotas, "pod", "more").is_ok());
    }
}
