use std::time::Duration;

use laneway_ipc::bulk::{MAX_TRANSFERS, Status};
use laneway_ipc::descriptor::{Descriptor, LaneSetId, UpSeq};

use super::*;
use crate::agent::AgentState;
use crate::ops::Completion;
use crate::testing;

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

    fn buffer(&self) -> LocalMemory {
        LocalMemory::Pooled(self.base.pool.alloc(64).unwrap())
    }

    fn read(&mut self, memory: LocalMemory) -> OpId {
        let target = Target { peer: PEER, token: Token(9), direction: Direction::Read, overflow: false };
        let spec = TransferSpec::new(target, &[(0, 0, memory.size() as u64)], memory.size()).unwrap();
        let op = self.base.ops.start(0, Duration::MAX, Some(memory), 0);
        self.rma.start(op, spec, 0, &mut self.base);
        op
    }

    fn submitted(&mut self) -> Vec<TransferId> {
        let id = |descriptor| if let Descriptor::Transfer(transfer) = descriptor { Some(transfer.id) } else { None };
        self.base.agent.descriptors.drain(..).filter_map(id).collect()
    }

    fn end(&mut self, id: TransferId, status: Status) {
        self.rma.queue.on_ended(LANE_SET, id, status, false, &mut self.base.agent);
    }

    fn completion(&mut self) -> Option<Completion> {
        assert!(self.rma.poll_event(0, &mut self.base).is_none());
        self.base.ops.poll_completion()
    }
}

#[test]
fn an_aborted_read_keeps_its_memory_until_the_agent_has_stopped() {
    let mut rig = Rig::new();
    let op = rig.read(rig.buffer());
    let id = rig.submitted()[0];
    rig.rma.abort(op, Error::cancelled(), 0, &mut rig.base);
    assert!(rig.completion().is_none());
    rig.end(id, Status::Stopped);
    let completion = rig.completion().unwrap();
    assert!(completion.memory.is_some() && !completion.result.unwrap_err().may_have_run);
    assert!(rig.rma.is_idle() && rig.rma.ops.is_empty());
}

#[test]
fn the_transfers_of_a_fenced_lane_set_go_to_the_next_in_their_order() {
    let mut rig = Rig::new();
    for _ in 0..3 {
        rig.read(rig.buffer());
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
        rig.read(rig.buffer());
    }
    let submitted = rig.submitted();
    assert_eq!(submitted.len(), MAX_TRANSFERS);
    let body = rig.rma.fetch(PEER, Token(9), rig.base.pool.alloc(64).unwrap(), &mut rig.base);
    rig.end(submitted[0], Status::Done);
    assert_eq!(rig.submitted(), [body]);
}

#[test]
fn ordinary_memory_goes_through_a_few_bounce_buffers_at_a_time() {
    let mut rig = Rig::new();
    rig.read(LocalMemory::Heap(Box::new(vec![1; 5 << 20])));
    for expected in [8, 2] {
        let submitted = rig.submitted();
        assert_eq!(submitted.len(), expected);
        assert!(rig.completion().is_none());
        for id in submitted {
            rig.end(id, Status::Done);
        }
        assert!(rig.rma.poll_event(0, &mut rig.base).is_none());
    }
    let Some(LocalMemory::Heap(bytes)) = rig.completion().unwrap().memory else { panic!("no memory came back") };
    assert!(bytes.iter().all(|&byte| byte == 0), "the new pool's zeros were not all copied out");
}

#[test]
fn a_revoke_waits_for_an_agent_that_is_lost_until_it_is_fenced() {
    let mut rig = Rig::new();
    let rights = Rights { writable: true, to: None, expires: NEVER };
    let guard = rig.rma.exports.add(rig.base.pool.alloc(64).unwrap(), rights, false, &mut rig.base.agent).unwrap();
    rig.base.agent.state = AgentState::Lost;
    let op = rig.base.ops.start(0, Duration::MAX, None, 0);
    rig.rma.exports.revoke(guard.token, Some(op), &mut rig.base);
    assert!(rig.completion().is_none());
    assert_eq!(rig.base.pool.allocations(), 1);
    rig.rma.exports.on_agent_fenced(&mut rig.base.ops);
    assert!(rig.completion().unwrap().result.is_ok());
    assert_eq!(rig.base.pool.allocations(), 0);
}
