//! Which agents have let their Lease expire.
//!
//! Silence is counted on the operator's own clock, and only while it can list the Leases. So neither a node's
//! skewed clock nor an API server that was away marks a live agent.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    time::{Duration, Instant},
};

use k8s_openapi::{api::coordination::v1::Lease, apimachinery::pkg::apis::meta::v1::MicroTime};

/// How often the Leases are listed. A list, unlike a watch, cannot lag unnoticed.
pub const POLL_EVERY: Duration = Duration::from_secs(5);
/// A longer gap between two lists means that the API server, or this process, was stalled.
const MAX_GAP: Duration = Duration::from_secs(12);
/// For a node whose Lease is missing or gives no duration.
const DEFAULT_DURATION: Duration = Duration::from_secs(40);

#[derive(Default)]
pub struct Liveness {
    nodes: HashMap<String, Record>,
    last_list: Option<Instant>,
}

struct Record {
    renewal: Option<MicroTime>,
    silent_since: Instant,
    lost: bool,
    /// The renewal came while this process was looking.
    is_fresh: bool,
}

impl Liveness {
    /// Takes in a list of the agents' Leases, and gives those of `nodes` that are lost.
    pub fn observe<'a>(
        &mut self,
        nodes: impl Iterator<Item = &'a str>,
        leases: &[Lease],
        now: Instant,
    ) -> BTreeSet<String> {
        let unbroken = self.last_list.replace(now).is_some_and(|last| now - last <= MAX_GAP);
        let specs = leases.iter().filter_map(|lease| lease.spec.as_ref());
        let specs: HashMap<_, _> = specs.filter_map(|spec| Some((spec.holder_identity.as_deref()?, spec))).collect();

        let mut old = std::mem::take(&mut self.nodes);
        for node in BTreeSet::from_iter(nodes) {
            let spec = specs.get(node);
            let renewal = spec.and_then(|spec| spec.renew_time.clone());
            let seconds = spec.and_then(|spec| u64::try_from(spec.lease_duration_seconds?).ok());
            let old = old.remove(node);
            let is_fresh = old.as_ref().is_some_and(|old| renewal.is_some() && old.renewal != renewal);
            let silent = old.filter(|old| (renewal.is_none() || old.renewal == renewal) && (unbroken || old.lost));
            let mut record = silent.unwrap_or(Record { renewal, silent_since: now, lost: false, is_fresh });
            record.lost |= now - record.silent_since > seconds.map_or(DEFAULT_DURATION, Duration::from_secs);
            self.nodes.insert(node.to_owned(), record);
        }
        self.nodes.iter().filter(|(_, record)| record.lost).map(|(node, _)| node.clone()).collect()
    }

    /// Whether each agent is alive, of those that have been seen to renew their Lease or to let it expire.
    pub fn verdicts(&self) -> BTreeMap<String, bool> {
        let judged = self.nodes.iter().filter(|(_, record)| record.lost || record.is_fresh);
        judged.map(|(node, record)| (node.clone(), !record.lost)).collect()
    }

    /// A list has failed. The agents may not have been able to renew either.
    pub fn on_list_failed(&mut self) {
        self.last_list = None;
    }

    /// The node's agent has shown by other means that it is alive.
    pub fn mark_alive(&mut self, node: &str) {
        self.nodes.remove(node);
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::{api::coordination::v1::LeaseSpec, jiff::Timestamp};

    use super::*;

    struct Watcher(Liveness, Instant);

    impl Watcher {
        fn new() -> Self {
            Self(Liveness::default(), Instant::now())
        }

        /// Lists `times` times. The node's clock is decades behind. Says whether it is then lost.
        fn list(&mut self, times: u32, renewed: Option<i64>) -> bool {
            let lease = renewed.map(|second| LeaseSpec {
                holder_identity: Some("n".into()),
                renew_time: Some(MicroTime(Timestamp::from_second(second).unwrap())),
                lease_duration_seconds: Some(40),
                ..LeaseSpec::default()
            });
            let leases = [Lease { spec: lease, ..Lease::default() }];
            (0..times).fold(false, |_, _| {
                self.1 += POLL_EVERY;
                self.0.observe(["n"].into_iter(), &leases, self.1).contains("n")
            })
        }
    }

    #[test]
    fn an_agent_is_lost_only_while_it_does_not_renew_whatever_its_clock_says() {
        let mut watcher = Watcher::new();
        assert!((0..20).all(|second| !watcher.list(2, Some(second))));
        assert!(!watcher.list(7, Some(19)));
        assert!(watcher.list(1, Some(19)));
        assert!(!watcher.list(1, Some(20)));
    }

    #[test]
    fn a_node_without_a_lease_is_lost_in_the_same_time() {
        let mut watcher = Watcher::new();
        assert!(!watcher.list(9, None));
        assert!(watcher.list(1, None));
    }

    #[test]
    fn an_outage_gives_live_agents_their_whole_time_again_and_revives_no_lost_one() {
        let outages: [fn(&mut Watcher); 2] =
            [|watcher| watcher.0.on_list_failed(), |watcher| watcher.1 += Duration::from_secs(600)];
        for outage in outages {
            let mut watcher = Watcher::new();
            assert!(!watcher.list(9, Some(0)));
            outage(&mut watcher);
            assert!(!watcher.list(9, Some(0)));
            assert!(watcher.list(1, Some(0)));
            outage(&mut watcher);
            assert!(watcher.list(1, Some(0)));
        }
    }
}
