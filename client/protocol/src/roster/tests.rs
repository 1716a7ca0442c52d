use std::time::Duration;

use laneway_ipc::SlotSizes;
use laneway_ipc::message::ToAgent;

use super::*;
use crate::agent::AgentState;

const MINUTE: Micros = 60_000_000;

#[derive(Default)]
struct Rig {
    roster: Roster,
    ops: Ops,
}

impl Rig {
    fn add(&mut self, rank: u32) -> PeerKey {
        let identity = Identity { role: "ps".into(), rank, incarnation: Incarnation(rank.into()) };
        let key = self.roster.insert(Arc::new(identity));
        self.roster.on_present(key, Phase::Ready, false, &mut self.ops);
        key
    }

    fn look_up(&mut self, query: PeerQuery) {
        let roles = [PeerRole { name: "ps".into(), slot_sizes: SlotSizes { request: 64, response: 64 } }];
        let op = self.ops.start(crate::ops::Verb::FindPeer, 0, Duration::MAX, None, 0);
        self.roster.look_up(op, query, &roles, &mut self.ops);
    }

    /// The rank that each lookup which has ended found, or the kind of its error.
    fn ended(&mut self) -> Vec<Result<u32, ErrorKind>> {
        let results = std::iter::from_fn(|| self.ops.poll_completion()).map(|completion| match completion.result {
            Ok(Output::Peer(peer)) => Ok(peer.identity.rank),
            Ok(other) => panic!("a lookup gave {other:?}"),
            Err(error) => Err(error.kind),
        });
        results.collect()
    }
}

fn rank(role: &str, rank: u32) -> PeerQuery {
    PeerQuery::Rank { role: role.into(), rank }
}

#[test]
fn a_lookup_ends_when_its_own_peer_has_first_been_up() {
    let mut rig = Rig::default();
    for query in [rank("ps", 1), PeerQuery::Incarnation(Incarnation(1)), rank("ps", 2)] {
        rig.look_up(query);
    }
    let key = rig.add(1);
    assert_eq!(rig.ended(), []);
    rig.roster.set_up(key, true, &mut rig.ops);
    assert_eq!(rig.ended(), [Ok(1), Ok(1)]);

    rig.roster.set_up(key, false, &mut rig.ops);
    rig.look_up(rank("ps", 1));
    assert_eq!(rig.ended(), [Ok(1)]);
    let events: Vec<_> = std::iter::from_fn(|| rig.roster.poll_event()).map(|(event, _)| event).collect();
    assert_eq!(events, [PeerEvent::Up, PeerEvent::Ready, PeerEvent::Down]);
}

#[test]
fn a_lookup_fails_once_no_peer_can_answer_it() {
    let mut rig = Rig::default();
    for query in [rank("typo", 0), PeerQuery::Incarnation(Incarnation(1)), rank("ps", 1)] {
        rig.look_up(query);
    }
    assert_eq!(rig.ended(), [Err(ErrorKind::Denied)]);
    rig.add(1);
    rig.roster.remove(Incarnation(1), &mut rig.ops);
    assert_eq!(rig.ended(), [Err(ErrorKind::PeerGone)]);
    rig.roster.on_roles(&[], &mut rig.ops);
    assert_eq!(rig.ended(), [Err(ErrorKind::Denied)]);
}

#[test]
fn a_lane_set_is_wanted_from_its_first_use_until_it_has_been_idle_for_a_minute() {
    let mut rig = Rig::default();
    let mut agent = Agent { state: AgentState::Connected { version: 1 }, ..Agent::default() };
    let key = rig.add(1);
    rig.roster.note_use(key, 0, &mut agent);
    rig.roster.note_use(key, 10, &mut agent);
    rig.roster.tick(MINUTE, |_, _| false, &mut agent);
    rig.roster.tick(2 * MINUTE, |_, _| true, &mut agent);
    assert_eq!(agent.messages.len(), 1);
    rig.roster.tick(3 * MINUTE, |_, _| false, &mut agent);
    let sent = Vec::from_iter(agent.messages.into_iter().map(|sent| sent.message));
    assert_eq!(sent, [true, false].map(|wanted| ToAgent::Want { peer: Incarnation(1), wanted }));
}
