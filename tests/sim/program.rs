//! What members do: call, serve, send and receive at random, hold on to bodies, and give up.

use laneway_crds::TransportExt;
use laneway_protocol::memory::{Body, LocalMemory};
use laneway_protocol::ops::{Completion, LentSlot, Output};
use laneway_protocol::rpc::{Answer, CallSpec, Incoming, Payload, Purpose};
use laneway_protocol::tagged::Pattern;
use laneway_protocol::{Endpoint, Error, OpId, PeerKey, PeerRef};

use crate::ledger::{Number, pattern};
use crate::member::index_of;
use crate::trace;
use crate::world::{MS, Process, Time, World};

impl World {
    pub fn act_at_random(&mut self, index: usize) {
        let peers: Vec<_> = self.members[index].endpoint.roster().ready_peers().collect();
        let Some(mut peer) = self.rng.choice(peers) else { return };
        if self.one_in(20) {
            let roster = self.members[index].endpoint.roster();
            peer =
                roster.key_of(self.members[index].identity.incarnation).and_then(|key| roster.peer_ref(key)).unwrap();
        }
        match self.rng.u32(..12) {
            _ if self.one_in(25) => self.burst(index, &peer),
            0 => self.export(index),
            1..=4 => self.transfer(index),
            5..=6 => self.call(index, peer, true),
            _ => self.call(index, peer, false),
        }
    }

    /// Small calls that are answered at once, so that they are packed, and among them a few that are not.
    fn burst(&mut self, index: usize, peer: &PeerRef) {
        for wave in 0..3 {
            let peer = peer.clone();
            self.within(Process::Library(index), wave * 400, move |world| {
                for _ in 0..world.rng.u32(3..10) {
                    let reply = if world.one_in(20) { world.body_size() } else { world.rng.usize(..100) };
                    let sizes = [world.rng.usize(..100), reply];
                    let number = world.call_with(index, peer.clone(), false, sizes);
                    if !world.one_in(20) {
                        world.ledger.quick.insert(number);
                    }
                }
            });
        }
    }

    /// Some are lent in place, and some do not fit a slot.
    fn body_size(&mut self) -> usize {
        match self.rng.u32(..6) {
            0 => self.rng.usize(1500..3000),
            1 | 2 => self.rng.usize(1024..1500),
            _ => self.rng.usize(..100),
        }
    }

    pub fn timeout(&mut self) -> Option<Time> {
        (!self.calm && self.one_in(5)).then(|| self.delay(5 * MS))
    }

    pub fn maybe_cancel(&mut self, index: usize, number: Number, op: OpId) {
        if !self.calm && self.one_in(10) {
            let delay = self.delay(MS);
            self.within(Process::Library(index), delay, move |world| {
                world.ledger.give_up(number, world.now);
                world.library(index, |endpoint, now| endpoint.cancel(op, now));
            });
        }
    }

    fn call(&mut self, index: usize, peer: PeerRef, is_message: bool) {
        let sizes = [self.body_size(), self.body_size()];
        self.call_with(index, peer, is_message, sizes);
    }

    fn call_with(&mut self, index: usize, peer: PeerRef, is_message: bool, sizes: [usize; 2]) -> Number {
        let timeout = self.timeout();
        let number = self.ledger.begin((index, index_of(&peer.identity)), sizes, is_message, self.now, timeout);
        trace!(
            self,
            "library {index}: {} {number} to {}",
            if is_message { "message" } else { "call" },
            index_of(&peer.identity)
        );
        let purpose =
            if is_message { Purpose::Message { tag: number.into() } } else { Purpose::Request { op: number } };
        let into = (!is_message && self.one_in(5)).then(|| self.members[index].pool.alloc(3000).unwrap());
        let body = pattern(number, sizes[0]);
        let spec = CallSpec { purpose, payload: Payload::Parts(&[&body]) };
        let start = |endpoint: &mut Endpoint, params, now| endpoint.call(params, &peer, spec, into, now);
        let op = self.start_op(index, timeout, start, move |world, done| match (done.result, done.memory) {
            (Err(error), memory) => world.fail(index, number, &error, memory),
            (Ok(_), _) if is_message => world.ledger.succeed(number),
            (Ok(_), Some(LocalMemory::Pooled(into))) => {
                world.ledger.check_reply(number, into.bytes());
                world.keep(index, LocalMemory::Pooled(into));
            }
            (Ok(Output::Reply(body, slot)), None) => world.read_reply(index, number, body, slot),
            other => panic!("call {number} gave {other:?}"),
        });
        self.maybe_cancel(index, number, op);
        number
    }

    pub fn fail(&mut self, index: usize, number: Number, error: &Error, memory: Option<LocalMemory>) {
        trace!(self, "library {index}: {number} failed: {error}");
        let what = self.ledger.fail(number, error, self.now);
        self.count(what);
        if let Some(memory) = memory {
            self.keep(index, memory);
        }
    }

    fn read_reply(&mut self, index: usize, number: Number, body: Body, slot: Option<LentSlot>) {
        self.ledger.check_reply(number, &body);
        self.count(match body {
            Body::Short(..) | Body::Owned(_) => "reply copied",
            Body::InCell(..) => "reply lent",
            Body::Pooled(_) => "reply fetched",
        });
        let delay = self.delay(5 * MS);
        self.members[index].holding += 1;
        self.within(Process::Library(index), delay, move |world| {
            world.ledger.check_reply(number, &body);
            world.members[index].holding -= 1;
            if let Some(slot) = slot {
                world.library(index, |endpoint, now| endpoint.release(&body, slot, now));
            }
        });
    }

    pub fn serve(&mut self, index: usize) {
        while let Some((peer, request)) = self.library(index, Endpoint::next_request) {
            trace!(self, "library {index}: run {}", request.op);
            self.ledger.run(request.op, (index_of(&peer.identity), index), &request.body, self.now);
            if matches!(request.body, Body::InCell(..)) {
                self.count("request lent");
            }
            if self.members[index].last_request.replace((peer.key, request.id)) == Some((peer.key, request.id)) {
                self.count("request packed");
            }
            self.members[index].holding += 1;
            if !self.members[index].hoarding {
                let delay = self.delay(if self.ledger.quick.contains(&request.op) { 10 } else { 2 * MS });
                self.within(Process::Library(index), delay, move |world| world.reply(index, peer.key, request));
            }
        }
        self.members[index].server_sleeps = true;
    }

    /// The reply is written outside the library's lock, so anything may happen in between.
    fn reply(&mut self, index: usize, key: PeerKey, request: Incoming) {
        let bytes = self.ledger.reply(request.op);
        let mut body = self.library(index, |endpoint, _| endpoint.reserve(key, request.id, bytes.len())).unwrap();
        let delay = self.delay(50);
        self.within(Process::Library(index), delay, move |world| {
            world.ledger.check_request(request.op, &request.body);
            world.members[index].holding -= 1;
            body.fill(|place| place.copy_from_slice(&bytes));
            world.library(index, |endpoint, now| endpoint.answer(key, request.id, Answer::Reply(body), now));
        });
    }

    /// Keeps one receive waiting.
    pub fn receive(&mut self, index: usize) {
        let any = Pattern { tag: 0, mask: 0, peer: None };
        let start = |endpoint: &mut Endpoint, params, now| endpoint.receive(params, any, now);
        self.start_op(index, None, start, move |world, Completion { result, .. }| {
            let Ok(Output::Message(message)) = result else { panic!("a receive gave {result:?}") };
            let number = message.tag.try_into().unwrap();
            trace!(world, "library {index}: got {number}");
            world.ledger.run(number, (index_of(&message.sender.identity), index), &message.body, world.now);
            world.check_written(number);
            world.count("message received");
            world.receive(index);
        });
    }

    /// Makes as many calls as there are slots for the program, which nobody answers. Gives their number.
    pub fn fill_every_slot(&mut self) -> usize {
        let (_, config) = self.api.transport.active_config().unwrap();
        let mut count = 0;
        for index in (0..self.members.len()).filter(|&index| self.members[index].alive).collect::<Vec<_>>() {
            self.members[index].hoarding = true;
            let peers: Vec<_> = self.members[index].endpoint.roster().ready_peers().collect();
            let slots = config.lanes * config.slots_per_lane;
            let reserved = u32::from(self.members[index].endpoint.reserves_a_slot() && slots > 1);
            for peer in peers {
                for _ in 0..slots - reserved {
                    self.call(index, peer.clone(), false);
                    count += 1;
                }
            }
        }
        count
    }

    pub fn requests_held(&self) -> usize {
        self.members.iter().filter(|member| member.alive).map(|member| member.holding).sum()
    }
}
