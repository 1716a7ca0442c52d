//! Asking the agent for lane sets to the peers that are in use, and letting them go when they are idle.

use laneway_ipc::message::{Incarnation, ToAgent};
use slotmap::SecondaryMap;

use crate::agent::Agent;
use crate::{Micros, NEVER, PeerKey};

/// A lane set is let go after between one and two of these without a call.
const IDLE: Micros = 60_000_000;

pub(super) struct OnDemand {
    /// The peers that we want a lane set to, and when each was last used.
    wanted: SecondaryMap<PeerKey, (Incarnation, Micros)>,
    next_sweep: Micros,
}

impl Default for OnDemand {
    fn default() -> Self {
        Self { wanted: SecondaryMap::new(), next_sweep: NEVER }
    }
}

impl OnDemand {
    pub fn next_sweep(&self) -> Micros {
        self.next_sweep
    }

    pub fn note_use(&mut self, key: PeerKey, peer: Incarnation, now: Micros, agent: &mut Agent) {
        if let Some((_, last_use)) = self.wanted.get_mut(key) {
            *last_use = now;
        } else {
            self.wanted.insert(key, (peer, now));
            agent.send(ToAgent::Want { peer, wanted: true }, None);
            self.next_sweep = self.next_sweep.min(now + IDLE);
        }
    }

    pub fn forget(&mut self, key: PeerKey) {
        self.wanted.remove(key);
    }

    pub fn repeat_wants(&self, agent: &mut Agent) {
        for &(peer, _) in self.wanted.values() {
            agent.send(ToAgent::Want { peer, wanted: true }, None);
        }
    }

    pub fn sweep(&mut self, now: Micros, is_busy: impl Fn(PeerKey, Incarnation) -> bool, agent: &mut Agent) {
        if now < self.next_sweep {
            return;
        }
        self.wanted.retain(|key, &mut (peer, last_use)| {
            let wanted = now < last_use + IDLE || is_busy(key, peer);
            if !wanted {
                agent.send(ToAgent::Want { peer, wanted }, None);
            }
            wanted
        });
        self.next_sweep = if self.wanted.is_empty() { NEVER } else { now + IDLE };
    }
}
