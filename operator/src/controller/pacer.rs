//! A rate limit on the rebuilds of each node.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

/// Spreads out the rebuilds of a node whose lanes all break together, so that they swamp neither its agent nor the
/// API server, and other nodes' rebuilds do not queue behind them.
#[derive(Debug, Default)]
pub struct Pacer {
    /// When each busy node's whole burst is available again.
    rested_at: HashMap<String, Instant>,
}

impl Pacer {
    /// Lane sets of one node that are rebuilt at once.
    const BURST: u32 = 64;
    /// The time between further ones. A few thousand must fit well within a call's default deadline.
    const INTERVAL: Duration = Duration::from_millis(4);

    /// Reserves a start time for the rebuild of one lane set between these nodes.
    pub fn reserve(&mut self, a: &str, b: &str, now: Instant) -> Instant {
        let mut start = now;
        for node in std::iter::once(a).chain((a != b).then_some(b)) {
            let rested_at = self.rested_at.entry(node.to_owned()).or_insert(now);
            *rested_at = now.max(*rested_at) + Self::INTERVAL;
            start = start.max(now + (*rested_at - now).saturating_sub(Self::INTERVAL * Self::BURST));
        }
        start
    }

    /// Forgets the nodes that have rested.
    pub fn prune(&mut self, now: Instant) {
        self.rested_at.retain(|_, rested_at| *rested_at > now);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_whose_lanes_all_break_is_paced_and_others_are_not() {
        let mut pacer = Pacer::default();
        let now = Instant::now();
        let starts: Vec<_> = (0..164).map(|peer| pacer.reserve("broken", &format!("peer-{peer}"), now) - now).collect();
        assert_eq!((starts[63], starts[64], starts[163]), (Duration::ZERO, Pacer::INTERVAL, Pacer::INTERVAL * 100));
        assert_eq!(pacer.reserve("peer-1", "peer-2", now), now);

        let later = now + Duration::from_secs(60);
        assert_eq!(pacer.reserve("broken", "peer-1", later), later);
    }

    #[test]
    fn a_busy_node_is_rebuilt_well_within_the_default_deadline() {
        let mut pacer = Pacer::default();
        let now = Instant::now();
        let last =
            (0..8 * 256).map(|set| pacer.reserve("restarted", &format!("peer-{}", set % 32), now)).max().unwrap();
        assert!(last - now < Duration::from_secs(10));
    }
}
