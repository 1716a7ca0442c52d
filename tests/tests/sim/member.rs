//! One incarnation of a member: the shipped call code, and a program that calls
//! and serves at random, holds on to bodies, and gives up on calls.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use laneway::calls::{Answer, CallId, Conversation, Effects, Incoming, NEVER};
use laneway_crds::{Phase, TransportMember, TransportMemberSpec, member_name};
use laneway_ipc::Region;
use laneway_ipc::descriptor::{Descriptor, LinkId, Turn};
use laneway_ipc::message::{Identity, Incarnation, ToMember};

use crate::api::{LARGEST_BODY, TRANSPORT_UID, metadata};
use crate::ledger::{End, Token};
use crate::trace;
use crate::world::{MS, Process, Queue, SECOND, Time, World};

pub struct Member {
    pub identity: Identity,
    pub node: usize,
    pub alive: bool,
    /// Its clock is this far ahead of the world's.
    clock: Time,
    /// By the peer's index, which is also its incarnation.
    peers: BTreeMap<usize, Conversation<Token>>,
    /// The calls that have not ended.
    calls: BTreeMap<Token, (usize, CallId)>,
    gone: BTreeSet<usize>,
    unconfirmed: BTreeSet<usize>,
    /// Requests and replies that the program has in hand.
    holding: usize,
    /// It answers nothing.
    hoarding: bool,
}

fn index_of(incarnation: Incarnation) -> usize {
    incarnation.0.try_into().unwrap()
}

impl Member {
    pub fn is_at_rest(&self, peers: usize) -> bool {
        let idle = |conversation: &Conversation<Token>| conversation.is_up() && !conversation.is_serving();
        !self.alive || (self.holding == 0 && self.peers.len() == peers && self.peers.values().all(idle))
    }
}

impl World {
    pub fn start_member(&mut self, node: usize) {
        let (index, rank) = (self.members.len(), node.try_into().unwrap());
        let identity = Identity { role: "node".into(), rank, incarnation: Incarnation(index as u64) };
        let spec = TransportMemberSpec {
            transport: "job".into(),
            transport_uid: TRANSPORT_UID.into(),
            node: format!("n{node}"),
            role: identity.role.clone(),
            rank,
            incarnation: identity.incarnation.to_string(),
            phase: Phase::Ready,
            ..TransportMemberSpec::default()
        };
        let (peers, calls, gone, unconfirmed) = Default::default();
        let clock = self.rng.u64(..100 * SECOND);
        self.members.push(Member {
            identity,
            node,
            alive: true,
            clock,
            peers,
            calls,
            gone,
            unconfirmed,
            holding: 0,
            hoarding: false,
        });
        self.store_member(TransportMember { metadata: metadata(&member_name("job", "node", rank)), spec });
        self.start_agent(index);
    }

    pub fn kill_member(&mut self, index: usize) {
        let member = &mut self.members[index];
        member.alive = false;
        member.peers.clear();
        std::mem::take(&mut member.calls)
            .into_keys()
            .for_each(|token| self.ledger.end(token, End::Failed { may_have_run: true }));
        self.kill(Process::Library(index));
        let delay = self.delay(MS);
        self.after(delay, move |world| world.see_member_leave(index));
    }

    /// The library finds its socket closed, and attaches to a new agent after `downtime`.
    pub fn lose_agent(&mut self, index: usize, downtime: Time) {
        self.send(Process::Library(index), Queue::Socket, 200, move |world| {
            world.drain(Process::Library(index), Queue::Ring);
            let member = &mut world.members[index];
            member.peers.values_mut().for_each(Conversation::detach);
            member.unconfirmed = member.peers.keys().copied().collect();
            world.within(Process::Library(index), downtime, move |world| {
                world.kill(Process::Agent(index));
                world.start_agent(index);
            });
        });
    }

    pub fn ring_library(&mut self, index: usize, descriptor: Descriptor) {
        // A full ring's backlog is dropped at a Down. Here any of the ring may be backlog, of this link alone.
        if matches!(descriptor, Descriptor::Down { .. }) && self.members[index].peers.len() == 1 && self.one_in(4) {
            self.clear(Process::Library(index), Queue::Ring);
        }
        self.send(Process::Library(index), Queue::Ring, 30, move |world| {
            trace!(world, "library {index}: {descriptor:?}");
            let Some(peer) = world.peer_on(index, descriptor.link()) else { return };
            match descriptor {
                Descriptor::Left { .. } => return world.peer_gone(index, peer),
                Descriptor::Turn { turn: Turn::Resume { .. }, .. } => world.count("call resumed"),
                _ => {}
            }
            world.converse(index, peer, |conversation, now, effects| conversation.handle(descriptor, now, effects));
            if world.members[index].peers[&peer].has_requests() {
                let delay = world.delay(200);
                world.within(Process::Library(index), delay, move |world| world.serve(index, peer));
            }
        });
    }

    fn peer_on(&self, index: usize, link: LinkId) -> Option<usize> {
        self.members[index]
            .peers
            .iter()
            .find(|(_, conversation)| conversation.link() == Some(link))
            .map(|(&peer, _)| peer)
    }

    pub fn tell_library(&mut self, index: usize, message: ToMember) {
        self.send(Process::Library(index), Queue::Socket, 200, move |world| {
            world.drain(Process::Library(index), Queue::Ring);
            trace!(world, "library {index}: {message:?}");
            let member = &mut world.members[index];
            match message {
                ToMember::Present { peer, .. }
                    if member.alive && !member.gone.contains(&index_of(peer.incarnation)) =>
                {
                    member.unconfirmed.remove(&index_of(peer.incarnation));
                    member
                        .peers
                        .entry(index_of(peer.incarnation))
                        .or_insert_with(|| Conversation::new(peer.to_string()));
                }
                ToMember::Gone { peer } => world.peer_gone(index, index_of(peer)),
                ToMember::RosterComplete => {
                    std::mem::take(&mut member.unconfirmed).into_iter().for_each(|peer| world.peer_gone(index, peer));
                }
                ToMember::Attach { link, peer, geometry } => {
                    let region = member.peers.get_mut(&index_of(peer.incarnation)).map(|conversation| {
                        let region = Arc::new(Region::create(geometry).unwrap().0);
                        conversation.attach(link, region.clone());
                        region
                    });
                    world.send(Process::Agent(index), Queue::Socket, 200, move |world| {
                        let outcome = region.as_ref().map(drop).ok_or_else(|| "the peer is gone".to_owned());
                        world
                            .agents
                            .get_mut(&index)
                            .into_iter()
                            .for_each(|it| it.regions.extend(region.clone().map(|it| (link, it))));
                        world.control(index, |lanes, now| lanes.on_region(link, outcome, now));
                    });
                }
                ToMember::Detach { link } => {
                    world
                        .peer_on(index, link)
                        .into_iter()
                        .for_each(|peer| world.converse(index, peer, |it, _, _| it.detach()).unwrap());
                }
                _ => {}
            }
        });
    }

    fn peer_gone(&mut self, index: usize, peer: usize) {
        assert!(!self.members[peer].alive, "member {index} was told that the live member {peer} is gone");
        self.members[index].gone.insert(peer);
        if let Some(conversation) = self.members[index].peers.remove(&peer) {
            let mut effects = Effects::default();
            conversation.end(&laneway::calls::peer_gone(&peer), &mut effects);
            self.count("peer gone");
            self.carry_out(index, peer, effects);
        }
    }

    fn converse<T>(
        &mut self,
        index: usize,
        peer: usize,
        step: impl FnOnce(&mut Conversation<Token>, Time, &mut Effects<Token>) -> T,
    ) -> Option<T> {
        let (member, mut effects) = (&mut self.members[index], Effects::default());
        let result = step(member.peers.get_mut(&peer)?, self.now + member.clock, &mut effects);
        self.carry_out(index, peer, effects);
        Some(result)
    }

    fn carry_out(&mut self, index: usize, peer: usize, effects: Effects<Token>) {
        for descriptor in effects.descriptors {
            self.send(Process::Agent(index), Queue::Ring, 30, move |world| {
                trace!(world, "engine {index}: {descriptor:?}");
                world.work(index, |engine, now| engine.submit(descriptor, now));
            });
        }
        for (token, result) in effects.finished {
            self.members[index].calls.remove(&token).expect("a call ended twice");
            match result {
                Err(error) => self.ledger.fail(token, &error, self.members[peer].alive, self.now),
                Ok(delivery) => {
                    self.ledger.end(token, End::Replied(&delivery.body));
                    self.count(if delivery.is_lent() { "reply lent" } else { "call succeeded" });
                    let (loan, delay) = (self.ledger.lend(&delivery.body), self.delay(5 * MS));
                    self.members[index].holding += 1;
                    self.within(Process::Library(index), delay, move |world| {
                        world.ledger.take_back(loan);
                        world.members[index].holding -= 1;
                        world.converse(index, peer, |conversation, now, effects| {
                            conversation.release(&delivery, now, effects)
                        });
                    });
                }
            }
        }
    }

    /// One call to a random peer, which may have a deadline or be cancelled.
    pub fn call_someone(&mut self, index: usize) {
        let peers: Vec<_> = self.members[index].peers.keys().copied().collect();
        let Some(peer) = self.rng.choice(peers) else { return };
        let timeout = self.one_in(5).then(|| self.delay(5 * MS));
        let token = self.call(index, peer, timeout);
        if let Some(delay) = timeout.or_else(|| self.one_in(10).then(|| self.delay(MS))) {
            self.within(Process::Library(index), delay, move |world| {
                let Some((peer, id)) = world.members[index].calls.remove(&token) else { return };
                let may_have_run =
                    world.converse(index, peer, |conversation, _, effects| conversation.abandon(id, effects));
                world.ledger.end(token, End::Failed { may_have_run: may_have_run.unwrap() });
                world.count("call timed out");
            });
        }
    }

    fn call(&mut self, index: usize, peer: usize, timeout: Option<Time>) -> Token {
        let sizes =
            [(); 2].map(|()| if self.rng.bool() { self.rng.usize(1024..=LARGEST_BODY) } else { self.rng.usize(..100) });
        let (token, body) = self.ledger.begin((index, peer), sizes, self.now, timeout);
        trace!(self, "library {index}: call {token} to {peer}");
        let id = self.converse(index, peer, |conversation, now, effects| {
            conversation.call(token, token, &[&body], timeout.map_or(NEVER, |timeout| now + timeout), now, effects)
        });
        self.members[index].calls.insert(token, (peer, id.unwrap()));
        token
    }

    fn serve(&mut self, index: usize, peer: usize) {
        while let Some(Some(request)) = self.converse(index, peer, Conversation::next_request) {
            trace!(self, "library {index}: run {}", request.op);
            self.ledger.run(request.op, (peer, index), &request.body, self.now);
            if matches!(request.body, laneway::calls::Body::InCell(..)) {
                self.count("request lent");
            }
            self.members[index].holding += 1;
            if !self.members[index].hoarding {
                let (loan, delay) = (self.ledger.lend(&request.body), self.delay(2 * MS));
                self.within(Process::Library(index), delay, move |world| world.reply(index, peer, request, loan));
            }
        }
    }

    /// The reply is written outside the library's lock, so anything may happen in between.
    fn reply(&mut self, index: usize, peer: usize, request: Incoming, loan: u64) {
        let bytes = self.ledger.reply(request.op);
        let body = self.converse(index, peer, |conversation, _, _| conversation.reserve(request.id, bytes.len()));
        let delay = self.delay(50);
        self.within(Process::Library(index), delay, move |world| {
            world.ledger.take_back(loan);
            world.members[index].holding -= 1;
            let Some(mut body) = body else { return };
            body.fill(|place| place.copy_from_slice(&bytes));
            world.converse(index, peer, |it, _, effects| it.answer(request.id, Answer::Reply(body), effects).unwrap());
        });
    }

    /// Makes as many calls as there are slots, which nobody answers. Gives their number.
    pub fn fill_every_slot(&mut self) -> usize {
        let (_, config) = self.api.transport.active_config().unwrap();
        let mut count = 0;
        for index in 0..self.members.len() {
            self.members[index].hoarding = true;
            for peer in self.members[index].peers.keys().copied().collect::<Vec<_>>() {
                count += (0..config.lanes * config.slots_per_lane).map(|_| self.call(index, peer, None)).count();
            }
        }
        count
    }

    pub fn requests_held(&self) -> usize {
        self.members.iter().filter(|member| member.alive).map(|member| member.holding).sum()
    }
}
