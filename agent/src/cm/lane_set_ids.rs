//! The small numbers by which a member, its agent and its engine name the member's lane sets.

use std::collections::BTreeSet;

use laneway_ipc::descriptor::LaneSetId;
use laneway_ipc::message::Incarnation;

#[derive(Default)]
pub struct LaneSetIds {
    /// The peer that each id is in use for.
    peers: Vec<Option<Incarnation>>,
    free: BTreeSet<LaneSetId>,
}

impl LaneSetIds {
    /// Takes the lowest free id, which keeps the tables that ids index short. `None` if every id is in use.
    pub fn allocate(&mut self, peer: Incarnation) -> Option<LaneSetId> {
        if let Some(id) = self.free.pop_first() {
            self.peers[id.index()] = Some(peer);
            return Some(id);
        }
        let id = LaneSetId(self.peers.len().try_into().ok()?);
        self.peers.push(Some(peer));
        Some(id)
    }

    pub fn release(&mut self, id: LaneSetId) {
        self.peers[id.index()] = None;
        self.free.insert(id);
    }

    pub fn peer(&self, id: LaneSetId) -> Option<Incarnation> {
        *self.peers.get(id.index())?
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_free_id_is_used_first() {
        let mut ids = LaneSetIds::default();
        for peer in 0..4 {
            ids.allocate(Incarnation(peer));
        }
        ids.release(LaneSetId(2));
        ids.release(LaneSetId(0));
        assert_eq!(ids.peer(LaneSetId(2)), None);

        let next = [10, 11, 12].map(|peer| ids.allocate(Incarnation(peer)).unwrap());
        assert_eq!(next, [0, 2, 4].map(LaneSetId));
        assert_eq!(ids.peer(LaneSetId(2)), Some(Incarnation(11)));
    }
}
