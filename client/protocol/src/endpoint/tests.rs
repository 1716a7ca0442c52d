//! Two endpoints, with a stand-in for their agents that carries turns and refuses every transfer.

use std::os::fd::AsFd;
use std::time::Duration;

use laneway_ipc::bulk::{RegistrationError, Status};
use laneway_ipc::descriptor::{Turn, UpSeq};
use laneway_ipc::{Cell, Geometry, SlotSizes};

use super::*;
use crate::rpc::Payload;
use crate::testing;

const SIZES: SlotSizes = SlotSizes { request: 2048, response: 64 };
const GEOMETRY: Geometry = Geometry { slots: 8, outgoing: SIZES, incoming: SIZES };
const LANE_SET: LaneSetId = LaneSetId(0);
const SECOND: Micros = 1_000_000;
const PARAMS: OpParams = OpParams { user_data: 0, timeout: None };
const ANY: Pattern = Pattern { tag: 0, mask: 0, peer: None };

fn endpoint() -> Endpoint {
    let mut endpoint = Endpoint::new(Incarnation(0), Phase::Ready, testing::pool(), testing::counted_tokens());
    let grant = RankGrant { transport_uid: "uid".into(), role: "node".into(), rank: 0 };
    let config = MemberConfig { request_timeout: Duration::from_secs(5), roles: Vec::new(), dma_bufs: false };
    endpoint.on_agent_connected(1, grant, config);
    endpoint
}

/// Gives an endpoint a peer that is Up, and gives the agent's mapping of their slots.
fn connect(endpoint: &mut Endpoint, role: &str, incarnation: u64) -> Region {
    let peer = Identity { role: role.into(), rank: 0, incarnation: Incarnation(incarnation) };
    endpoint.on_message(ToMember::Present { peer: peer.clone(), phase: Phase::Ready, on_demand: false }, 0);
    let (region, memfd) = testing::region(GEOMETRY).unwrap();
    let mapped = Region::adopt(memfd.as_fd(), GEOMETRY).unwrap();
    endpoint.attach(LANE_SET, &peer, Ok((region, memfd)), 0);
    endpoint.on_descriptor(Descriptor::Up { lane_set: LANE_SET, up_seq: UpSeq(1) }, 0);
    mapped
}

/// False if there was nothing to carry.
fn carry(from: &mut (Endpoint, Region), to: &mut (Endpoint, Region), now: Micros) -> bool {
    from.0.tick(now);
    let descriptors = std::mem::take(&mut from.0.agent().descriptors);
    for &descriptor in &descriptors {
        let (cell, len) = match descriptor {
            Descriptor::Turn { slot, turn: Turn::Request { len }, .. } => (Cell::Request(slot), len),
            Descriptor::Turn { slot, turn: Turn::Response { len }, .. } => (Cell::Response(slot), len),
            Descriptor::Transfer(transfer) => {
                let status = Status::LocalMemory(RegistrationError::Errno(12));
                let ended = Descriptor::Ended { lane_set: LANE_SET, id: transfer.id, status, touched: false };
                from.0.on_descriptor(ended, now);
                continue;
            }
            Descriptor::Turn { .. } => {
                to.0.on_descriptor(descriptor, now);
                continue;
            }
            _ => continue,
        };
        let start = GEOMETRY.sent(cell).unwrap().start;
        to.1.memory.write(GEOMETRY.received(cell).unwrap().start, from.1.memory.view(start..start + len as usize));
        to.0.on_descriptor(descriptor, now);
    }
    !descriptors.is_empty()
}

struct Pair {
    sender: (Endpoint, Region),
    receiver: (Endpoint, Region),
    lives: u64,
    now: Micros,
}

impl Pair {
    fn new() -> Self {
        let connected = |peer| {
            let mut endpoint = endpoint();
            let region = connect(&mut endpoint, peer, 1);
            (endpoint, region)
        };
        Self { sender: connected("receiver"), receiver: connected("sender"), lives: 1, now: 0 }
    }

    fn replace_sender(&mut self) {
        self.lives += 1;
        self.sender = Self::new().sender;
        self.receiver.1 = connect(&mut self.receiver.0, "sender", self.lives);
    }

    fn send(&mut self, tag: u64, len: usize) {
        let peer = self.sender.0.roster().ready_peers().next().unwrap();
        let body = vec![0; len];
        let spec = CallSpec { purpose: Purpose::Message { tag }, payload: Payload::Parts(&[&body]) };
        self.sender.0.call(PARAMS, &peer, spec, None, self.now);
    }

    /// Lets time pass, and gives the results of the sends that have ended.
    fn run_for(&mut self, time: Micros) -> Vec<Result<Output, Error>> {
        for step in [0, time / 2, time / 2] {
            self.now += step;
            while carry(&mut self.sender, &mut self.receiver, self.now)
                | carry(&mut self.receiver, &mut self.sender, self.now)
            {}
        }
        std::iter::from_fn(|| self.sender.0.poll_completion()).map(|completion| completion.result).collect()
    }

    /// Sends until the receiver takes no more, and tells how many it took.
    fn fill(&mut self) -> usize {
        let taken = |_: &usize| {
            self.send(1, 8);
            !self.run_for(0).is_empty()
        };
        (0..100_000).take_while(taken).count()
    }

    /// The error of the one send that waits.
    fn timeout(&mut self) -> String {
        let error = self.run_for(6 * SECOND).pop().unwrap().unwrap_err();
        assert_eq!(error.kind, ErrorKind::Timeout);
        error.message
    }

    fn warnings(&mut self) -> Vec<String> {
        std::iter::from_fn(|| self.receiver.0.poll_warning()).collect()
    }
}

#[test]
fn the_version_of_the_socket_is_kept_for_as_long_as_its_agent() {
    let mut endpoint = endpoint();
    assert_eq!(endpoint.agent().state, AgentState::Connected { version: 1 });
    endpoint.on_agent_lost(0);
    let Membership { grant, config, .. } = endpoint.membership();
    endpoint.on_agent_connected(2, grant.clone().unwrap(), config.clone());
    assert_eq!(endpoint.agent().state, AgentState::Connected { version: 2 });
}

/// The receiver has answered the first call of a pack after `handler_time`, with `len` bytes.
fn with_a_packed_call_answered(handler_time: Micros, len: usize) -> Pair {
    let mut pair = Pair::new();
    let peer = pair.sender.0.roster().ready_peers().next().unwrap();
    let call = |pair: &mut Pair| {
        let spec = CallSpec { purpose: Purpose::Request { op: 0 }, payload: Payload::Parts(&[]) };
        pair.sender.0.call(PARAMS, &peer, spec, None, pair.now);
    };
    let serve = |pair: &mut Pair, count| {
        for _ in 0..count {
            let (caller, request) = pair.receiver.0.next_request(pair.now).unwrap();
            pair.receiver.0.answer(caller.key, request.id, Answer::Reply(Body::default()), pair.now);
        }
        pair.run_for(0).len()
    };
    call(&mut pair);
    assert_eq!((serve(&mut pair, 0), serve(&mut pair, 1)), (0, 1));
    (0..GEOMETRY.slots + 2).for_each(|_| call(&mut pair));
    assert_eq!((serve(&mut pair, 0), serve(&mut pair, GEOMETRY.slots)), (0, 8));

    let receiver = &mut pair.receiver.0;
    let (caller, request) = receiver.next_request(0).unwrap();
    assert!(receiver.next_request(0).is_none(), "the two that are left are not in one pack");
    pair.now += handler_time;
    receiver.tick(pair.now);
    receiver.answer(caller.key, request.id, Answer::Reply(Body::Owned(vec![7; len])), pair.now);
    pair
}

#[test]
fn an_answer_that_was_given_in_a_pack_arrives_before_a_drain_ends_or_a_close_that_has_no_slot_for_it() {
    for condition in [Condition::Drained, Condition::Released] {
        let mut pair = with_a_packed_call_answered(2000, 0);
        let receiver = &mut pair.receiver.0;
        let peer = receiver.roster().ready_peers().next().unwrap();
        for _ in 0..GEOMETRY.slots {
            let spec = CallSpec { purpose: Purpose::Request { op: 0 }, payload: Payload::Parts(&[]) };
            receiver.call(PARAMS, &peer, spec, None, pair.now);
        }
        match condition {
            Condition::Released => receiver.begin_close(pair.now),
            _ => receiver.advance(Phase::Draining),
        }
        while receiver.poll_completion().is_some() {}
        receiver.wait_until(PARAMS, condition, pair.now);
        receiver.settle(pair.now);
        while pair.receiver.0.poll_completion().is_none() {
            assert!(
                carry(&mut pair.receiver, &mut pair.sender, pair.now)
                    && carry(&mut pair.sender, &mut pair.receiver, pair.now)
            );
            pair.receiver.0.settle(pair.now);
        }
        // Only what its agent has by now goes out.
        carry(&mut pair.receiver, &mut pair.sender, pair.now);
        assert!(pair.sender.0.poll_completion().unwrap().result.is_ok(), "{condition:?}");
    }
}

#[test]
fn an_answer_that_was_given_in_a_pack_outlives_a_close_that_hears_nothing_more_of_its_caller() {
    for (handler_time, len, overtakes) in [(0, 8, false), (2000, 8, false), (2000, 8, true), (0, 64, false)] {
        let mut pair = with_a_packed_call_answered(handler_time, len);
        let receiver = &mut pair.receiver.0;
        receiver.begin_close(pair.now);
        receiver.wait_until(PARAMS, Condition::Released, pair.now);
        receiver.settle(pair.now);
        assert!(receiver.poll_completion().unwrap().result.is_ok());
        if overtakes {
            receiver.agent().descriptors.reverse();
        }
        carry(&mut pair.receiver, &mut pair.sender, pair.now);
        pair.sender.0.on_descriptor(Descriptor::Left { lane_set: LANE_SET }, pair.now);
        let [answered, other] = [(); 2].map(|()| pair.sender.0.poll_completion().unwrap().result);
        assert!(matches!(&answered, Ok(Output::Reply(body, _)) if **body == vec![7; len]), "{answered:?}");
        assert_eq!(other.unwrap_err().kind, ErrorKind::PeerGone);
    }
}

#[test]
fn slots_that_are_let_go_are_not_freed_in_place() {
    let (sender, disposed) = std::sync::mpsc::channel();
    let mut endpoint = endpoint();
    let peer = Identity { role: "peer".into(), rank: 0, incarnation: Incarnation(1) };
    endpoint.on_message(ToMember::Present { peer: peer.clone(), phase: Phase::Ready, on_demand: false }, 0);
    let (region, memfd) = Region::create(GEOMETRY).unwrap();
    let region = Deferred::new(region, Some(Arc::new(move |value| sender.send(value).unwrap())));
    endpoint.attach(LANE_SET, &peer, Ok((region, memfd)), 0);
    assert!(disposed.try_recv().is_err());
    endpoint.on_agent_lost(0);
    assert!(disposed.try_recv().is_ok());
}

#[test]
fn messages_that_overtake_a_body_that_cannot_be_fetched_count_against_the_bound() {
    let mut pair = Pair::new();
    let mut taken = 0;
    for _ in 0..1000 {
        pair.send(0, 5000);
        for _ in 0..3 {
            pair.send(1, 2000);
        }
        taken += pair.run_for(0).iter().flatten().count();
    }
    assert!((1024..=1024 + 8).contains(&taken), "{taken} were taken in");
}

#[test]
fn a_sender_that_is_held_back_is_told_why_and_the_receiver_is_warned_once() {
    let mut pair = Pair::new();
    assert_eq!(pair.fill(), 1024);
    assert!(pair.timeout().contains("receiver-0 takes no more messages from this member"));
    pair.run_for(60 * SECOND);
    let warnings = pair.warnings();
    assert!(matches!(&warnings[..], [only] if only.contains("the sends of sender-0 are waiting")), "{warnings:?}");

    pair.receiver.0.receive(PARAMS, ANY, pair.now);
    pair.run_for(0);
    let receiver = pair.sender.0.roster().ready_peers().next().unwrap();
    assert_eq!(pair.sender.0.rpc.backpressure_from(receiver.key), None);
}

#[test]
fn a_receiver_that_keeps_taking_messages_is_not_warned() {
    let mut pair = Pair::new();
    pair.fill();
    for _ in 0..20 {
        pair.send(1, 2000);
        pair.receiver.0.receive(PARAMS, ANY, pair.now);
        assert!(pair.run_for(SECOND / 2).iter().all(Result::is_ok));
    }
    assert_eq!(pair.warnings(), Vec::<String>::new());
}

#[test]
fn a_receive_that_matches_the_message_that_is_held_back_takes_it() {
    let mut pair = Pair::new();
    for _ in 0..1024 {
        pair.send(1, 2000);
    }
    pair.send(2, 2000);
    assert_eq!(pair.run_for(0).len(), 1024);
    pair.receiver.0.receive(PARAMS, Pattern { tag: 2, mask: u64::MAX, peer: None }, 0);
    assert!(
        matches!(pair.receiver.0.poll_completion().unwrap().result, Ok(Output::Message(message)) if message.tag == 2)
    );
    assert!(matches!(pair.run_for(0)[..], [Ok(_)]));
}

#[test]
fn what_gone_peers_have_left_holds_live_ones_back_until_it_is_discarded() {
    let mut pair = Pair::new();
    let mut left = 0;
    while let taken @ 1.. = pair.fill() {
        // The message that was held back has arrived too.
        left += taken + 1;
        pair.replace_sender();
    }
    assert!(pair.timeout().contains("peers that have gone"));
    assert!(pair.warnings()[0].contains("discard_gone_messages"));

    pair.send(2, 8);
    assert_eq!(pair.receiver.0.discard_gone_messages(pair.now), left);
    assert!(matches!(pair.run_for(0)[..], [Ok(_)]));
    for tag in [1, 2] {
        pair.receiver.0.receive(PARAMS, ANY, pair.now);
        let result = pair.receiver.0.poll_completion().unwrap().result;
        assert!(matches!(result, Ok(Output::Message(message)) if message.tag == tag));
    }
}

#[test]
fn a_call_gets_a_slot_beside_messages_that_are_held_back_and_the_slot_that_is_reserved() {
    let mut pair = Pair::new();
    let rights = Rights { writable: false, to: None };
    pair.sender.0.export(testing::Bytes::memory(vec![0; 1]), rights, crate::NEVER).unwrap();
    pair.fill();
    for _ in 0..GEOMETRY.slots {
        pair.send(1, 2000);
    }
    let peer = pair.sender.0.roster().ready_peers().next().unwrap();
    for _ in 0..GEOMETRY.slots {
        let spec = CallSpec { purpose: Purpose::Request { op: 0 }, payload: Payload::Parts(&[]) };
        pair.sender.0.call(PARAMS, &peer, spec, None, 0);
    }
    pair.run_for(0);
    // Of the seven that are left, the messages have at most three.
    assert!((4..=6).contains(&std::iter::from_fn(|| pair.receiver.0.next_request(0)).count()));
}
