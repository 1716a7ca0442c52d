mod packs;

use std::collections::VecDeque;

use laneway_ipc::descriptor::UpSeq;
use laneway_ipc::{Cell, Geometry, SlotSizes};
use slotmap::SlotMap;

use super::*;
use crate::base::Base;
use crate::memory::Body;
use crate::rma::AgentExports;
use crate::rpc::batch;
use crate::rpc::header::Kind;
use crate::rpc::types::{Answer, CallSpec, Incoming, Payload, Purpose, Reply};
use crate::{Error, ErrorKind, NEVER, OpId, testing};

/// Two channels, and a stand-in for the agents between them.
struct Pair {
    ends: [End; 2],
    /// Of the caller's operations.
    names: SlotMap<OpId, &'static str>,
    up_seq: u32,
    /// How many requests have crossed.
    turns: usize,
    /// The callee is made to see a kind that it does not know in each pack.
    callee_is_old: bool,
    now: Micros,
}

struct End {
    channel: RpcChannel,
    base: Base,
    exports: AgentExports,
    finished: VecDeque<(OpId, Result<Reply, Error>)>,
}

const CALLER: usize = 0;
const CALLEE: usize = 1;

impl End {
    fn new(peer: &str) -> Self {
        Self {
            channel: RpcChannel::new(&Identity { role: peer.into(), rank: 0, incarnation: Incarnation(0) }),
            base: Base::new(testing::pool()),
            exports: AgentExports::new(testing::counted_tokens()),
            finished: VecDeque::new(),
        }
    }

    fn step<T>(&mut self, step: impl FnOnce(&mut RpcChannel, &mut Effects) -> T) -> T {
        let Self { channel, base, exports, finished } = self;
        step(channel, &mut Effects { agent: &mut base.agent, pool: &base.pool, exports, finished })
    }

    fn region(&self) -> &Region {
        &self.channel.slots.as_ref().unwrap().region
    }
}

impl Pair {
    fn new(slots: u32) -> Self {
        let mut pair = Self {
            ends: ["ps", "trainer"].map(End::new),
            names: SlotMap::with_key(),
            up_seq: 0,
            turns: 0,
            callee_is_old: false,
            now: 0,
        };
        pair.attach(CALLER, slots);
        pair.attach(CALLEE, slots);
        pair.recover();
        pair
    }

    fn attach(&mut self, end: usize, slots: u32) {
        self.attach_with(end, slots, 2048);
    }

    fn attach_with(&mut self, end: usize, slots: u32, size: u32) {
        let sizes = SlotSizes { request: size, response: size };
        let (region, _) = testing::region(Geometry { slots, outgoing: sizes, incoming: sizes }).unwrap();
        self.ends[end].step(|channel, effects| channel.attach(LaneSetId(0), Arc::new(region), effects));
    }

    /// Loses whatever is on its way, and comes Up.
    fn recover(&mut self) {
        self.up_seq += 1;
        for end in &mut self.ends {
            end.base.agent.descriptors.clear();
            let up = Descriptor::Up { lane_set: LaneSetId(0), up_seq: UpSeq(self.up_seq) };
            end.step(|channel, effects| channel.on_descriptor(up, self.now, effects));
        }
    }

    fn deliver(&mut self) {
        while let Some(from) = (0..2).find(|&end| !self.ends[end].base.agent.descriptors.is_empty()) {
            self.deliver_from(from);
        }
    }

    fn deliver_from(&mut self, from: usize) {
        let [from, to] = self.ends.get_disjoint_mut([from, 1 - from]).unwrap();
        for descriptor in std::mem::take(&mut from.base.agent.descriptors) {
            let message = match descriptor {
                Descriptor::Turn { slot, turn: Turn::Request { len }, .. } => Some((Cell::Request(slot), len)),
                Descriptor::Turn { slot, turn: Turn::Response { len }, .. } => Some((Cell::Response(slot), len)),
                _ => None,
            };
            if let Some((cell, len)) = message {
                let start = from.region().geometry.sent(cell).unwrap().start;
                let mut bytes = from.region().memory.view(start..start + len as usize).to_vec();
                if self.callee_is_old && bytes[8] == Kind::Pack as u8 {
                    bytes[8] = u8::MAX;
                }
                self.turns += usize::from(matches!(cell, Cell::Request(_)));
                to.region().memory.write(to.region().geometry.received(cell).unwrap().start, &bytes);
            }
            to.step(|channel, effects| channel.on_descriptor(descriptor, self.now, effects));
        }
    }

    fn call_by(&mut self, name: &'static str, body: &[u8], deadline: Micros) -> (CallId, OpId) {
        self.start(name, Purpose::Request { op: 7 }, body, deadline)
    }

    fn send(&mut self, tag: u64) -> (CallId, OpId) {
        self.start("message", Purpose::Message { tag }, &[0; batch::LARGEST_MESSAGE + 1], NEVER)
    }

    fn tags(&mut self) -> Vec<u64> {
        let next = || {
            self.deliver();
            self.ends[CALLEE].step(|channel, effects| channel.callee.take_message(channel.slots.as_ref(), effects))
        };
        std::iter::from_fn(next).map(|message| message.tag).collect()
    }

    fn start(&mut self, name: &'static str, purpose: Purpose, body: &[u8], deadline: Micros) -> (CallId, OpId) {
        let op = self.names.insert(name);
        let spec = CallSpec { purpose, payload: Payload::Parts(&[body]) };
        let id = self.ends[CALLER].step(|channel, effects| {
            channel.caller.call(channel.slots.as_ref(), op, spec, deadline, self.now, effects)
        });
        (id, op)
    }

    fn call(&mut self, name: &'static str, body: &[u8]) -> (CallId, OpId) {
        self.call_by(name, body, NEVER)
    }

    fn abort(&mut self, (id, op): (CallId, OpId)) -> bool {
        self.ends[CALLER].step(|channel, effects| channel.caller.abort(channel.slots.as_ref(), id, op, effects))
    }

    fn request(&mut self) -> Option<Incoming> {
        self.deliver();
        self.ends[CALLEE]
            .step(|channel, effects| channel.callee.next_request(channel.slots.as_ref(), self.now, effects))
    }

    fn answer(&mut self, id: CallId, answer: Answer) {
        self.ends[CALLEE].step(|channel, effects| channel.callee.answer(channel.slots.as_ref(), id, answer, effects));
    }

    fn echo(&mut self, request: Incoming) {
        let End { channel, base, .. } = &mut self.ends[CALLEE];
        let mut body =
            channel.callee.reserve(channel.slots.as_ref(), request.id, request.body.len(), &base.pool).unwrap();
        body.fill(|reply| reply.copy_from_slice(&request.body));
        self.answer(request.id, Answer::Reply(body));
    }

    fn finished(&mut self) -> Vec<(&'static str, Result<Body, Error>)> {
        self.deliver();
        let body = |reply| if let Reply::Local(body, _) = reply { body } else { panic!("a remote reply") };
        self.ends[CALLER].finished.drain(..).map(|(op, result)| (self.names[op], result.map(body))).collect()
    }

    fn replies(&mut self) -> Vec<(&'static str, Vec<u8>)> {
        self.finished().into_iter().map(|(name, result)| (name, result.unwrap().to_vec())).collect()
    }

    fn error(&mut self) -> Error {
        self.finished().pop().unwrap().1.unwrap_err()
    }
}

#[test]
fn a_lost_request_is_sent_again() {
    let mut pair = Pair::new(2);
    pair.call("a", b"one");
    pair.recover();
    let request = pair.request().unwrap();
    pair.echo(request);
    assert_eq!(pair.replies(), [("a", b"one".to_vec())]);
}

#[test]
fn a_lost_reply_is_sent_again_and_the_call_does_not_run_again() {
    let mut pair = Pair::new(2);
    pair.call("a", b"one");
    let request = pair.request().unwrap();
    pair.echo(request);
    pair.recover();
    assert!(pair.request().is_none());
    assert_eq!(pair.replies(), [("a", b"one".to_vec())]);
}

#[test]
fn calls_at_every_stage_survive_a_move_to_fewer_slots() {
    let mut pair = Pair::new(4);
    let bodies = [[1; 2000], [2; 2000], [3; 2000], [4; 2000]];
    for (name, body) in ["answered", "running", "queued"].into_iter().zip(&bodies) {
        pair.call(name, body);
    }
    let (answered, running) = (pair.request().unwrap(), pair.request().unwrap());
    pair.echo(answered);
    pair.call("lost", &bodies[3]);

    pair.attach(CALLER, 1);
    pair.attach(CALLEE, 1);
    pair.recover();
    pair.echo(running);
    let mut ran = 0;
    while let Some(request) = pair.request() {
        pair.echo(request);
        ran += 1;
    }
    assert_eq!(ran, 2);
    let expected: Vec<_> = ["answered", "running", "queued", "lost"].into_iter().zip(bodies.map(Vec::from)).collect();
    assert_eq!(pair.replies(), expected);
}

#[test]
fn a_timed_out_call_keeps_its_slot_while_the_handler_reads_it() {
    let mut pair = Pair::new(3);
    let first = pair.call("first", &[1; 2000]);
    let held = pair.request().unwrap();
    assert!(matches!(held.body, Body::InCell(..)) && pair.abort(first));
    for _ in 0..3 {
        pair.call("next", &[2; 2000]);
        let request = pair.request().unwrap();
        pair.echo(request);
        assert_eq!(*held.body, [1; 2000]);
        pair.recover();
    }
}

#[test]
fn a_stuck_handler_does_not_keep_the_slot_of_a_cancelled_call() {
    let mut pair = Pair::new(1);
    let first = pair.call("first", &[1; 2000]);
    let held = pair.request().unwrap();
    pair.abort(first);
    pair.call("second", b"two");
    let second = pair.request().unwrap();
    pair.echo(held);
    pair.echo(second);
    assert_eq!(pair.replies(), [("second", b"two".to_vec())]);
}

#[test]
fn holding_replies_does_not_stall_later_calls() {
    let mut pair = Pair::new(5);
    let mut held = Vec::new();
    for fill in 0..20 {
        pair.call("a", &[fill; 2000]);
        let request = pair.request().unwrap();
        pair.echo(request);
        held.push(pair.finished().pop().unwrap().1.unwrap());
    }
    assert_eq!(held.iter().filter(|reply| matches!(reply, Body::InCell(..))).count(), 2);
    assert!(held.iter().zip(0..).all(|(reply, fill)| **reply == [fill; 2000]));
}

#[test]
fn a_request_held_up_past_its_deadline_is_never_dispatched() {
    let mut pair = Pair::new(2);
    pair.call("prompt", b"");
    pair.request().unwrap();
    pair.call_by("late", b"", 1_000_000);
    pair.now = 1_010_000;
    assert!(pair.request().is_none());
    let error = pair.error();
    assert_eq!((error.kind, error.may_have_run), (ErrorKind::Timeout, false));
}

#[test]
fn a_jump_between_the_clocks_is_soon_forgotten() {
    let mut pair = Pair::new(2);
    pair.call("before", b"");
    pair.request().unwrap();
    pair.call_by("after", b"", 100_000);
    // The callee's clock has run on for a minute while the caller's stood still.
    pair.now = 60_000_000;
    assert!(pair.request().is_some());
}

#[test]
fn a_cancelled_request_that_still_waits_is_never_dispatched() {
    let mut pair = Pair::new(1);
    let (sent, unsent) = (pair.call("sent", b""), pair.call("unsent", b""));
    assert_eq!((pair.abort(unsent), pair.abort(sent)), (false, true));
    assert!(pair.request().is_none());
    assert!(pair.finished().is_empty());
}

#[test]
fn a_draining_callee_finishes_what_it_has_and_refuses_the_rest() {
    let mut pair = Pair::new(2);
    pair.call("before", b"one");
    pair.deliver();
    pair.ends[CALLEE].channel.callee.drain();
    pair.call("after", b"two");
    let error = pair.error();
    assert_eq!((error.kind, error.may_have_run), (ErrorKind::Draining, false));
    let request = pair.request().unwrap();
    pair.echo(request);
    assert_eq!(pair.replies(), [("before", b"one".to_vec())]);
}

#[test]
fn a_message_that_is_given_up_still_arrives_if_it_has_left_and_else_never() {
    let mut pair = Pair::new(8);
    let ids = [1, 2, 3, 4, 5, 6].map(|tag| pair.send(tag));
    assert_eq!((pair.abort(ids[1]), pair.abort(ids[4])), (true, false));
    pair.recover();
    assert_eq!(pair.tags(), [1, 2, 3, 4, 6]);
    assert_eq!(pair.replies().len(), 4);
}

#[test]
fn messages_that_nobody_takes_push_back_and_leave_slots_for_calls() {
    let mut pair = Pair::new(4);
    for tag in 0..100 {
        pair.send(tag);
    }
    assert_eq!(pair.replies().len(), 0);
    pair.call("call", b"one");
    let request = pair.request().unwrap();
    pair.echo(request);
    assert_eq!(pair.replies(), [("call", b"one".to_vec())]);
    assert_eq!(pair.tags(), Vec::from_iter(0..100));
}

#[test]
fn small_messages_that_wait_share_a_call_and_each_ends_or_is_given_up_by_itself() {
    let mut pair = Pair::new(2);
    let names = ["first", "kept", "withdrawn", "also kept"];
    let ids = [0, 1, 2, 3].map(|tag| pair.start(names[tag], Purpose::Message { tag: tag as u64 }, b"body", NEVER));
    assert!(ids[0].0 != ids[1].0 && ids[1].0 == ids[3].0);
    assert!(!pair.abort(ids[2]));
    pair.recover();
    assert_eq!(pair.tags(), [0, 1, 3]);
    let finished = pair.finished().into_iter().map(|(name, result)| (name, result.is_ok()));
    assert_eq!(Vec::from_iter(finished), [("first", true), ("kept", true), ("also kept", true)]);
}

#[test]
fn messages_that_push_back_leave_slots_for_calls_after_a_move_to_fewer() {
    let mut pair = Pair::new(16);
    for tag in 0..100 {
        pair.send(tag);
    }
    pair.deliver();
    pair.attach(CALLER, 2);
    pair.attach(CALLEE, 2);
    pair.recover();
    pair.call("call", b"one");
    let request = pair.request().unwrap();
    pair.echo(request);
    assert_eq!(pair.replies(), [("call", b"one".to_vec())]);
    assert_eq!(pair.tags(), Vec::from_iter(0..100));
}

#[test]
fn a_reply_to_a_call_that_was_given_up_is_freed_though_its_slot_has_gone() {
    let mut pair = Pair::new(2);
    let ids = ["a", "b"].map(|name| pair.call(name, b""));
    let (first, second) = (pair.request().unwrap(), pair.request().unwrap());
    pair.echo(first);
    pair.answer(second.id, Answer::Reply(Body::Owned(vec![0; 5000])));
    pair.abort(ids[1]);
    pair.attach(CALLER, 1);
    pair.attach(CALLEE, 1);
    assert!(pair.ends[CALLEE].channel.callee.is_serving());
    pair.recover();
    pair.deliver();
    assert!(!pair.ends[CALLEE].channel.callee.is_serving());
}

#[test]
fn a_callee_keeps_few_large_replies_however_many_calls_wait() {
    let mut pair = Pair::new(2);
    let ids = [(); 50].map(|()| pair.call("large", b""));
    let mut answered = 0;
    for (fetched, (id, _)) in ids.into_iter().enumerate() {
        while let Some(request) = pair.request() {
            pair.answer(request.id, Answer::Reply(Body::Owned(vec![0; 5000])));
            answered += 1;
        }
        let kept = pair.ends[CALLEE].exports.memory().count();
        assert!((1..=3).contains(&(answered - fetched)) && kept <= 4, "{answered} answered, {kept} kept");
        pair.ends[CALLER].step(|channel, effects| channel.caller.send_receipt(channel.slots.as_ref(), id, 0, effects));
        let End { exports, base, .. } = &mut pair.ends[CALLEE];
        exports.revoke_dropped(&mut base.agent);
    }
}
