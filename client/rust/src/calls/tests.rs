use laneway_ipc::descriptor::UpSeq;
use laneway_ipc::{Cell, Geometry, SlotSizes};

use super::*;
use crate::ErrorKind;

/// Two conversations, and a stand-in for the agents between them.
struct Pair {
    ends: [End; 2],
    up_seq: u32,
    now: Micros,
}

struct End {
    conversation: Conversation<&'static str>,
    region: Arc<Region>,
    effects: Effects<&'static str>,
}

const CALLER: usize = 0;
const CALLEE: usize = 1;

fn region(slots: u32) -> Arc<Region> {
    let sizes = SlotSizes { request: 2048, response: 2048 };
    Arc::new(Region::create(Geometry { slots, outgoing: sizes, incoming: sizes }).unwrap().0)
}

impl Pair {
    fn new(slots: u32) -> Self {
        let tokens = || {
            let mut tokens = 1..;
            Box::new(move || tokens.next().unwrap())
        };
        let end = |name: &str| End {
            conversation: Conversation::new(&Identity { role: name.into(), rank: 0, incarnation: Incarnation(0) }),
            region: region(slots),
            effects: Effects::new(Pool::new(None), tokens()),
        };
        let mut pair = Self { ends: [end("ps"), end("trainer")], up_seq: 0, now: 0 };
        pair.attach(CALLER, slots);
        pair.attach(CALLEE, slots);
        pair.recover();
        pair
    }

    fn attach(&mut self, end: usize, slots: u32) {
        let end = &mut self.ends[end];
        end.region = region(slots);
        end.conversation.attach(LaneSetId(0), end.region.clone());
    }

    /// Loses whatever is on its way, and comes Up.
    fn recover(&mut self) {
        self.up_seq += 1;
        for end in &mut self.ends {
            end.effects.descriptors.clear();
            let up = Descriptor::Up { lane_set: LaneSetId(0), up_seq: UpSeq(self.up_seq) };
            end.conversation.handle(up, self.now, &mut end.effects);
        }
    }

    fn deliver(&mut self) {
        while let Some(from) = (0..2).find(|&end| !self.ends[end].effects.descriptors.is_empty()) {
            let [from, to] = self.ends.get_disjoint_mut([from, 1 - from]).unwrap();
            for descriptor in from.effects.descriptors.drain(..) {
                let message = match descriptor {
                    Descriptor::Turn { slot, turn: Turn::Request { len }, .. } => Some((Cell::Request(slot), len)),
                    Descriptor::Turn { slot, turn: Turn::Response { len }, .. } => Some((Cell::Response(slot), len)),
                    _ => None,
                };
                if let Some((cell, len)) = message {
                    let start = from.region.geometry.sent(cell).unwrap().start;
                    let bytes = from.region.memory.view(start..start + len as usize);
                    to.region.memory.write(to.region.geometry.received(cell).unwrap().start, bytes);
                }
                to.conversation.handle(descriptor, self.now, &mut to.effects);
            }
        }
    }

    fn call_by(&mut self, name: &'static str, body: &[u8], deadline: Micros) -> CallId {
        self.order(name, Purpose::Request { op: 7 }, body, deadline)
    }

    fn send(&mut self, tag: u64) -> CallId {
        self.order("message", Purpose::Message { tag }, &[0; bundle::LARGEST_PART + 1], NEVER)
    }

    fn tags(&mut self) -> Vec<u64> {
        let next = || {
            self.deliver();
            let end = &mut self.ends[CALLEE];
            end.conversation.take_letter(&mut end.effects).map(|letter| letter.tag)
        };
        std::iter::from_fn(next).collect()
    }

    fn order(&mut self, name: &'static str, purpose: Purpose, body: &[u8], deadline: Micros) -> CallId {
        let end = &mut self.ends[CALLER];
        let order = Order { purpose, body: Source::Parts(&[body]), deadline };
        end.conversation.call(name, order, self.now, &mut end.effects)
    }

    fn call(&mut self, name: &'static str, body: &[u8]) -> CallId {
        self.call_by(name, body, NEVER)
    }

    fn abandon(&mut self, id: CallId) -> bool {
        let end = &mut self.ends[CALLER];
        end.conversation.abandon(id, &"", &mut end.effects)
    }

    fn request(&mut self) -> Option<Incoming> {
        self.deliver();
        let end = &mut self.ends[CALLEE];
        end.conversation.next_request(self.now, &mut end.effects)
    }

    fn answer(&mut self, id: CallId, answer: Answer) {
        let end = &mut self.ends[CALLEE];
        end.conversation.answer(id, answer, &mut end.effects);
    }

    fn echo(&mut self, request: Incoming) {
        let mut body =
            self.ends[CALLEE].conversation.reserve(request.id, request.body.len(), &Pool::new(None)).unwrap();
        body.fill(|place| place.copy_from_slice(&request.body));
        self.answer(request.id, Answer::Reply(body));
    }

    fn finished(&mut self) -> Vec<(&'static str, Result<Body, Error>)> {
        self.deliver();
        let body = |delivery| if let Delivery::Here(body, _) = delivery { body } else { panic!("a far reply") };
        self.ends[CALLER].effects.finished.drain(..).map(|(name, result)| (name, result.map(body))).collect()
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
    assert!(matches!(held.body, Body::InCell(..)) && pair.abandon(first));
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
    pair.abandon(first);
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
    assert_eq!((error.kind(), error.may_have_run()), (ErrorKind::Timeout, false));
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
    assert_eq!((pair.abandon(unsent), pair.abandon(sent)), (false, true));
    assert!(pair.request().is_none());
    assert!(pair.finished().is_empty());
}

#[test]
fn a_draining_callee_finishes_what_it_has_and_refuses_the_rest() {
    let mut pair = Pair::new(2);
    pair.call("before", b"one");
    pair.deliver();
    pair.ends[CALLEE].conversation.drain();
    pair.call("after", b"two");
    let error = pair.error();
    assert_eq!((error.kind(), error.may_have_run()), (ErrorKind::Draining, false));
    let request = pair.request().unwrap();
    pair.echo(request);
    assert_eq!(pair.replies(), [("before", b"one".to_vec())]);
}

#[test]
fn a_message_that_is_given_up_still_arrives_if_it_has_left_and_else_never() {
    let mut pair = Pair::new(8);
    let ids = [1, 2, 3, 4, 5, 6].map(|tag| pair.send(tag));
    assert_eq!((pair.abandon(ids[1]), pair.abandon(ids[4])), (true, false));
    pair.recover();
    assert_eq!(pair.tags(), [1, 2, 3, 4, 6]);
    assert_eq!(pair.replies().len(), 4);
}

#[test]
fn messages_that_nobody_takes_push_back_and_leave_slots_for_calls() {
    let mut pair = Pair::new(4);
    (0..100).for_each(|tag| _ = pair.send(tag));
    assert_eq!(pair.replies().len(), 0);
    pair.call("call", b"one");
    let request = pair.request().unwrap();
    pair.echo(request);
    assert_eq!(pair.replies(), [("call", b"one".to_vec())]);
    assert_eq!(pair.tags(), Vec::from_iter(0..100));
}

#[test]
fn small_messages_that_wait_share_a_call_and_each_ends_or_is_given_up_by_itself() {
    let (mut pair, names) = (Pair::new(2), ["first", "kept", "withdrawn", "also kept"]);
    let ids = [0, 1, 2, 3].map(|tag| pair.order(names[tag], Purpose::Message { tag: tag as u64 }, b"body", NEVER));
    assert!(ids[0] != ids[1] && ids[1] == ids[3]);
    let End { conversation, effects, .. } = &mut pair.ends[CALLER];
    assert!(!conversation.abandon(ids[2], &"withdrawn", effects));
    pair.recover();
    assert_eq!(pair.tags(), [0, 1, 3]);
    let finished = pair.ends[CALLER].effects.finished.drain(..).map(|(name, result)| (name, result.is_ok()));
    assert_eq!(Vec::from_iter(finished), [("first", true), ("kept", true), ("also kept", true)]);
}

#[test]
fn messages_that_push_back_leave_slots_for_calls_after_a_move_to_fewer() {
    let mut pair = Pair::new(16);
    (0..100).for_each(|tag| _ = pair.send(tag));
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
    pair.abandon(ids[1]);
    pair.attach(CALLER, 1);
    pair.attach(CALLEE, 1);
    assert!(pair.ends[CALLEE].conversation.is_serving());
    pair.recover();
    pair.deliver();
    assert!(!pair.ends[CALLEE].conversation.is_serving());
}

#[test]
fn a_callee_keeps_few_large_replies_however_many_calls_wait() {
    let mut pair = Pair::new(2);
    let ids = [(); 50].map(|()| pair.call("large", b""));
    let mut answered = 0;
    for (fetched, id) in ids.into_iter().enumerate() {
        while let Some(request) = pair.request() {
            pair.answer(request.id, Answer::Reply(Body::Owned(vec![0; 5000])));
            answered += 1;
        }
        let kept = pair.ends[CALLEE].effects.exports.memory().count();
        assert!((1..=3).contains(&(answered - fetched)) && kept <= 4, "{answered} answered, {kept} kept");
        let End { conversation, effects, .. } = &mut pair.ends[CALLER];
        conversation.reply_fetched(id, 0, effects);
        let Effects { exports, descriptors, .. } = &mut pair.ends[CALLEE].effects;
        exports.collect(0, descriptors);
    }
}
