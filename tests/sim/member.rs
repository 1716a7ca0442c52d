//! One incarnation of a member: the library's shipped state, and what its driver
//! thread does for it. The program that uses it is in `program`.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex};
use std::task::{Poll, Wake, Waker};
use std::time::Duration;

use laneway::internal::{NEVER, Pool, State, Ticket, Value};
use laneway_crds::{TransportMember, TransportMemberSpec, member_name};
use laneway_engine::Command;
use laneway_ipc::descriptor::{Descriptor, Turn};
use laneway_ipc::message::{Identity, Incarnation, Phase, ToAgent, ToMember};
use laneway_ipc::{Block, Geometry, Region};

use crate::api::{TRANSPORT_UID, metadata};
use crate::trace;
use crate::world::{MS, Process, Queue, SECOND, Time, World};

type Continuation = Box<dyn FnOnce(&mut World, Result<Value, laneway::Error>)>;

/// Notes which operation was woken, or with `None` the server. Nothing is polled unless it has been.
struct Alarm(Arc<Mutex<Vec<Option<Ticket>>>>, Option<Ticket>);

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        self.0.lock().unwrap().push(self.1);
    }
}

pub struct Member {
    pub identity: Identity,
    pub node: usize,
    pub alive: bool,
    pub state: State,
    pub pool: Pool,
    /// Its clock is this far ahead of the world's.
    clock: Time,
    /// When its driver will next wake.
    alarm: Time,
    woken: Arc<Mutex<Vec<Option<Ticket>>>>,
    awaited: BTreeMap<Ticket, Continuation>,
    /// Bodies and buffers that the program has in hand.
    pub holding: usize,
    /// It answers nothing.
    pub hoarding: bool,
}

impl Member {
    /// Its one standing receive is all that waits, and none of its pool is in use.
    pub fn is_at_rest(&self, peers: usize) -> bool {
        !self.alive
            || (self.holding, self.awaited.len(), self.pool.leases(), self.state.ready_peers().count())
                == (0, 1, 0, peers)
    }

    pub fn describe(&self) -> String {
        let (holding, awaited, leases) = (self.holding, self.awaited.len(), self.pool.leases());
        format!("alive: {}, holding {holding}, awaiting {awaited}, {leases} leases", self.alive)
    }

    pub fn waker(&self, of: Option<Ticket>) -> Waker {
        Arc::new(Alarm(self.woken.clone(), of)).into()
    }
}

pub fn index_of(identity: &Identity) -> usize {
    identity.incarnation.0.try_into().unwrap()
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
            phase: laneway_crds::Phase::Ready,
            ..TransportMemberSpec::default()
        };
        let (pool, mut tokens, clock) = (Pool::new(None), self.rng.fork(), self.rng.u64(..100 * SECOND));
        let mut state = State::new(Phase::Ready, pool.clone(), Box::new(move || tokens.u64(..)));
        state.config.request_timeout = Duration::MAX;
        let (woken, awaited, holding, hoarding) = Default::default();
        self.members.push(Member {
            identity,
            node,
            alive: true,
            state,
            pool,
            clock,
            alarm: NEVER,
            woken,
            awaited,
            holding,
            hoarding,
        });
        self.store_member(TransportMember { metadata: metadata(&member_name("job", "node", rank)), spec });
        self.attach(index);
        self.serve(index);
        self.receive(index);
    }

    fn attach(&mut self, index: usize) {
        self.kill(Process::Agent(index));
        self.start_agent(index);
        self.library(index, |state, _| state.on_agent_found());
    }

    pub fn kill_member(&mut self, index: usize) {
        self.members[index].alive = false;
        self.ledger.bury(index);
        self.kill(Process::Library(index));
        let delay = self.delay(MS);
        self.after(delay, move |world| world.see_member_leave(index));
    }

    /// The library finds its socket closed, sees the agent's process end, and attaches to the next.
    pub fn lose_agent(&mut self, index: usize, dying: Time, downtime: Time) {
        self.send(Process::Library(index), Queue::Socket, 200, move |world| {
            world.drain(Process::Library(index), Queue::Ring);
            world.library(index, |state, _| state.on_agent_lost());
            world.within(Process::Library(index), dying + 1, move |world| {
                world.library(index, |state, _| state.on_agent_fenced());
                world.within(Process::Library(index), downtime, move |world| world.attach(index));
            });
        });
    }

    /// A step under the library's lock, and all that follows from it.
    pub fn library<T>(&mut self, index: usize, step: impl FnOnce(&mut State, Time) -> T) -> T {
        let member = &mut self.members[index];
        let result = step(&mut member.state, self.now + member.clock);
        self.unlock(index);
        result
    }

    fn unlock(&mut self, index: usize) {
        let member = &mut self.members[index];
        let state = &mut member.state;
        state.settle(self.now + member.clock);
        std::mem::take(&mut state.wakers).into_iter().for_each(Waker::wake);
        let (descriptors, outbox) = (state.descriptors().collect::<Vec<_>>(), std::mem::take(&mut state.outbox));
        let (woken, due) = (std::mem::take(&mut *member.woken.lock().unwrap()), state.alarm);

        if due < member.alarm {
            member.alarm = due;
            let delay = due.saturating_sub(self.now + member.clock);
            self.within(Process::Library(index), delay, move |world| {
                if world.members[index].alarm == due {
                    world.members[index].alarm = NEVER;
                    world.library(index, State::tick);
                }
            });
        }
        for descriptor in descriptors {
            self.send(Process::Agent(index), Queue::Ring, 30, move |world| {
                trace!(world, "engine {index}: {descriptor:?}");
                world.work(index, |engine, now| engine.submit(descriptor, now));
            });
        }
        for (message, fd) in outbox {
            let fds = Vec::from_iter(fd.map(|fd| fd.as_fd().try_clone_to_owned().unwrap()));
            self.send(Process::Agent(index), Queue::Socket, 200, move |world| world.hear_member(index, message, fds));
        }
        for what in woken {
            let delay = self.delay(100);
            self.within(Process::Library(index), delay, move |world| match what {
                Some(ticket) => world.look_at(index, ticket),
                None => world.serve(index),
            });
        }
    }

    /// Runs `next` when an operation ends.
    pub fn then(
        &mut self,
        index: usize,
        ticket: Ticket,
        next: impl FnOnce(&mut Self, Result<Value, laneway::Error>) + 'static,
    ) {
        self.members[index].awaited.insert(ticket, Box::new(next));
        self.look_at(index, ticket);
    }

    fn look_at(&mut self, index: usize, ticket: Ticket) {
        let waker = self.members[index].waker(Some(ticket));
        if let Poll::Ready(result) = self.members[index].state.poll(ticket, &waker) {
            let next = self.members[index].awaited.remove(&ticket).expect("an operation ended twice");
            next(self, result);
        }
    }

    pub fn ring_library(&mut self, index: usize, descriptor: Descriptor) {
        self.send(Process::Library(index), Queue::Ring, 30, move |world| {
            trace!(world, "library {index}: {descriptor:?}");
            if let Descriptor::Turn { turn: Turn::Resume { .. }, .. } = descriptor {
                world.count("call resumed");
            }
            if world.members[index].alive {
                world.library(index, |state, now| state.on_descriptor(descriptor, now));
            }
        });
    }

    pub fn tell_library(&mut self, index: usize, message: ToMember) {
        self.send(Process::Library(index), Queue::Socket, 200, move |world| {
            world.drain(Process::Library(index), Queue::Ring);
            trace!(world, "library {index}: {message:?}");
            if !world.members[index].alive {
                return;
            }
            world.library(index, |state, now| match message {
                ToMember::Present { peer, phase, on_demand } => state.on_present(peer, phase, on_demand, now),
                ToMember::Gone { peer } => state.on_gone(peer),
                ToMember::RosterComplete => state.on_roster_complete(),
                ToMember::Attach { lane_set, peer, geometry } => {
                    state.on_attach(lane_set, &peer, Region::create(geometry))
                }
                ToMember::Detach { lane_set } => state.on_detach(lane_set),
                _ => {}
            });
        });
    }

    /// What the agent's session does with a message.
    fn hear_member(&mut self, index: usize, message: ToAgent, mut fds: Vec<OwnedFd>) {
        let command = |world: &mut Self, command| {
            world.send(Process::Agent(index), Queue::Commands, 100, move |world| world.command(index, command));
        };
        match message {
            ToAgent::Region { lane_set } => {
                let mut geometry = None::<Geometry>;
                self.control(index, |lanes, _| {
                    geometry = Some(lanes.awaited_geometry(lane_set).expect("a stray region"))
                });
                let (Some(geometry), Some(agent)) = (geometry, self.agents.get_mut(&index)) else { return };
                agent.regions.insert(lane_set, Arc::new(Region::adopt(fds[0].as_fd(), geometry).unwrap()));
                self.control(index, |lanes, now| lanes.on_region(lane_set, Ok(()), now));
            }
            ToAgent::NoRegion { lane_set, reason } => {
                self.control(index, |lanes, now| lanes.on_region(lane_set, Err(reason), now))
            }
            ToAgent::AddBlock { id, len, kind } => {
                command(
                    self,
                    Command::AddBlock { id, block: Ok(Arc::new(Block::adopt(id, len, kind, fds.remove(0)).unwrap())) },
                );
            }
            ToAgent::DropBlock { id } => command(self, Command::DropBlock { id }),
            ToAgent::RefusedBlock { .. } => unreachable!("no simulated agent refuses a block"),
            ToAgent::Join(_) | ToAgent::Phase(_) | ToAgent::Want { .. } => {}
        }
    }
}
