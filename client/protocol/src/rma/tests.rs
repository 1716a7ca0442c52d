use laneway_ipc::bulk::{MAX_TRANSFERS, Status};
use laneway_ipc::descriptor::{Descriptor, LaneSetId, UpSeq};

use super::*;
use crate::agent::AgentState;
use crate::{PieceId, testing};

const PEER: Incarnation = Incarnation(1);
const LANE_SET: LaneSetId = LaneSetId(0);

struct Rig {
    rma: Rma,
    base: Base,
}

impl Rig {
    fn new() -> Self {
        let mut rig = Self { rma: Rma::new(testing::counted_tokens()), base: Base::new(testing::pool()) };
        rig.base.agent.state = AgentState::Connected { version: 1 };
        rig.up();
        rig
    }

    fn up(&mut self) {
        self.rma.queue.on_up(PEER, LANE_SET, UpSeq(1), &mut self.base.agent);
    }

    fn read(&mut self) {
        let target = Target { peer: PEER, token: Token(9), direction: Direction::Read, overflow: false };
        let buffers = TransferBuffers::whole(self.base.pool.alloc(64).unwrap());
        self.rma.queue.start(Some(PieceId::default()), target, buffers, &mut self.base.agent);
    }

    fn submitted(&mut self) -> Vec<TransferId> {
        let id = |descriptor| if let Descriptor::Transfer(transfer) = descriptor { Some(transfer.id) } else { None };
        self.base.agent.descriptors.drain(..).filter_map(id).collect()
    }
}

#[test]
fn the_transfers_of_a_fenced_lane_set_go_to_the_next_in_their_order() {
    let mut rig = Rig::new();
    for _ in 0..3 {
        rig.read();
    }
    let first = rig.submitted();
    rig.rma.queue.on_fenced(LANE_SET, &mut rig.base.agent);
    assert_eq!(rig.submitted(), []);
    rig.up();
    assert_eq!(rig.submitted(), first);
}

#[test]
fn a_body_overtakes_the_transfers_that_wait() {
    let mut rig = Rig::new();
    for _ in 0..MAX_TRANSFERS + 10 {
        rig.read();
    }
    let submitted = rig.submitted();
    assert_eq!(submitted.len(), MAX_TRANSFERS);
    let body = rig.rma.fetch(PEER, Token(9), rig.base.pool.alloc(64).unwrap(), &mut rig.base);
    rig.rma.queue.on_ended(LANE_SET, submitted[0], Status::Done, false, &mut rig.base.agent);
    assert_eq!(rig.submitted(), [body]);
}

#[test]
fn a_revoke_waits_for_an_agent_that_is_lost_until_it_is_fenced() {
    let Rig { mut rma, mut base } = Rig::new();
    let rights = Rights { writable: true, to: None };
    rma.exports.insert(Token(2), base.pool.alloc(64).unwrap(), rights, Use::PartOf(Token(1)), &mut base.agent);
    base.agent.state = AgentState::Lost;
    rma.exports.revoke(Token(2), &mut base.agent);
    assert_eq!((rma.exports.pop_revoked_part(), base.pool.allocations()), (None, 1));
    rma.exports.on_agent_fenced();
    assert_eq!((rma.exports.pop_revoked_part(), base.pool.allocations()), (Some(Token(1)), 0));
}
