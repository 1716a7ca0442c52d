//! What members do: call, serve, send and receive at random, hold on to bodies, and give up.

use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use laneway::internal::{Answer, Body, Incoming, Local, Pattern, PeerKey, Purpose, Source, Ticket, Value};
use laneway_crds::TransportExt;
use laneway_ipc::message::Identity;

use crate::ledger::{Number, pattern};
use crate::member::index_of;
use crate::trace;
use crate::world::{MS, Process, Time, World};

impl World {
    pub fn act_at_random(&mut self, index: usize) {
        let peers: Vec<_> = self.members[index].state.ready_peers().map(|(key, peer)| (key, peer.clone())).collect();
        let Some(peer) = self.rng.choice(peers) else { return };
        match self.rng.u32(..12) {
            0 => self.export(index),
            1..=4 => self.transfer(index),
            5..=6 => self.call(index, peer, true),
            _ => self.call(index, peer, false),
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

    pub fn maybe_cancel(&mut self, index: usize, number: Number, ticket: Ticket) {
        if !self.calm && self.one_in(10) {
            let delay = self.delay(MS);
            self.within(Process::Library(index), delay, move |world| {
                world.ledger.give_up(number, world.now);
                world.library(index, |state, now| state.cancel(ticket, now));
            });
        }
    }

    fn call(&mut self, index: usize, (key, peer): (PeerKey, Arc<Identity>), is_message: bool) {
        let (sizes, timeout) = ([self.body_size(), self.body_size()], self.timeout());
        let number = self.ledger.begin((index, index_of(&peer)), sizes, is_message, self.now, timeout);
        trace!(
            self,
            "library {index}: {} {number} to {}",
            if is_message { "message" } else { "call" },
            index_of(&peer)
        );
        let purpose =
            if is_message { Purpose::Message { tag: number.into() } } else { Purpose::Request { op: number } };
        let into = (!is_message && self.one_in(5)).then(|| self.members[index].pool.alloc(3000).unwrap());
        let body = pattern(number, sizes[0]);
        let ticket = self.library(index, |state, now| {
            state.call((key, &peer), (purpose, Source::Parts(&[&body])), into, timeout.map(Duration::from_micros), now)
        });
        self.maybe_cancel(index, number, ticket);
        self.then(index, ticket, move |world, result| match result {
            Err(error) => world.fail(index, number, error),
            Ok(_) if is_message => world.ledger.succeed(number),
            Ok(Value::Reply(body, loan)) => world.read_reply(index, number, body, loan),
            Ok(Value::Memory(Local::Pooled(into))) => {
                world.ledger.check_reply(number, into.bytes());
                world.keep(index, into);
            }
            Ok(other) => panic!("call {number} gave {other:?}"),
        });
    }

    pub fn fail(&mut self, index: usize, number: Number, error: laneway::Error) {
        trace!(self, "library {index}: {number} failed: {error}");
        let what = self.ledger.fail(number, &error, self.now);
        self.count(what);
        if let Some(Local::Pooled(memory)) = error.into_local() {
            self.keep(index, memory);
        }
    }

    fn read_reply(
        &mut self,
        index: usize,
        number: Number,
        body: Body,
        loan: Option<(PeerKey, laneway_ipc::SlotIndex)>,
    ) {
        self.ledger.check_reply(number, &body);
        self.count(match body {
            Body::Owned(_) => "reply copied",
            Body::InCell(..) => "reply lent",
            Body::Pooled(_) => "reply fetched",
        });
        let delay = self.delay(5 * MS);
        self.members[index].holding += 1;
        self.within(Process::Library(index), delay, move |world| {
            world.ledger.check_reply(number, &body);
            world.members[index].holding -= 1;
            loan.into_iter().for_each(|loan| world.library(index, |state, now| state.release(&body, loan, now)));
        });
    }

    pub fn serve(&mut self, index: usize) {
        let waker = self.members[index].waker(None);
        while let Poll::Ready(Some((key, peer, request))) =
            self.library(index, |state, now| state.poll_request(&waker, now))
        {
            trace!(self, "library {index}: run {}", request.op);
            self.ledger.run(request.op, (index_of(&peer), index), &request.body, self.now);
            if matches!(request.body, Body::InCell(..)) {
                self.count("request lent");
            }
            self.members[index].holding += 1;
            if !self.members[index].hoarding {
                let delay = self.delay(2 * MS);
                self.within(Process::Library(index), delay, move |world| world.reply(index, key, request));
            }
        }
    }

    /// The reply is written outside the library's lock, so anything may happen in between.
    fn reply(&mut self, index: usize, key: PeerKey, request: Incoming) {
        let bytes = self.ledger.reply(request.op);
        let mut body = self.library(index, |state, _| state.reserve(key, request.id, bytes.len())).unwrap();
        let delay = self.delay(50);
        self.within(Process::Library(index), delay, move |world| {
            world.ledger.check_request(request.op, &request.body);
            world.members[index].holding -= 1;
            body.fill(|place| place.copy_from_slice(&bytes));
            world.library(index, |state, _| state.answer(key, request.id, Answer::Reply(body)));
        });
    }

    /// Keeps one receive waiting.
    pub fn receive(&mut self, index: usize) {
        let ticket =
            self.library(index, |state, now| state.receive(Pattern { tag: 0, mask: 0, peer: None }, None, now));
        self.then(index, ticket, move |world, result| {
            let Ok(Value::Message(_, peer, letter)) = result else { panic!("a receive gave {result:?}") };
            let number = letter.tag.try_into().unwrap();
            trace!(world, "library {index}: got {number}");
            world.ledger.run(number, (index_of(&peer), index), &letter.body, world.now);
            world.check_written(number);
            world.count("message received");
            world.receive(index);
        });
    }

    /// Makes as many calls as there are slots, which nobody answers. Gives their number.
    pub fn fill_every_slot(&mut self) -> usize {
        let (_, config) = self.api.transport.active_config().unwrap();
        let mut count = 0;
        for index in (0..self.members.len()).filter(|&index| self.members[index].alive).collect::<Vec<_>>() {
            self.members[index].hoarding = true;
            let peers: Vec<_> =
                self.members[index].state.ready_peers().map(|(key, peer)| (key, peer.clone())).collect();
            for peer in peers {
                count +=
                    (0..config.lanes * config.slots_per_lane).map(|_| self.call(index, peer.clone(), false)).count();
            }
        }
        count
    }

    pub fn requests_held(&self) -> usize {
        self.members.iter().filter(|member| member.alive).map(|member| member.holding).sum()
    }
}
