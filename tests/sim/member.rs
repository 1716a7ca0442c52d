//! One incarnation of a member: the library's shipped endpoint, and what its driver and helper threads do for it.
//! The program that uses it is in `program`.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use laneway_crds::{TransportMember, TransportMemberSpec, member_name};
use laneway_engine::Command;
use laneway_ipc::descriptor::{Descriptor, LaneSetId, Turn};
use laneway_ipc::message::{Identity, Incarnation, MemberConfig, Phase, RankGrant, ToAgent, ToMember, VERSIONS};
use laneway_ipc::{Block, Geometry, Region};
use laneway_protocol::agent::SocketMessage;
use laneway_protocol::memory::Pool;
use laneway_protocol::ops::{Completion, OpParams};
use laneway_protocol::{CallId, Endpoint, NEVER, OpId, PeerKey, testing};

use crate::api::{TRANSPORT_UID, metadata};
use crate::trace;
use crate::world::{MS, Process, Queue, SECOND, Time, World};

type Continuation = Box<dyn FnOnce(&mut World, Completion)>;

pub struct Member {
    pub identity: Identity,
    pub object: TransportMember,
    pub node: usize,
    pub alive: bool,
    pub endpoint: Endpoint,
    pub pool: Pool,
    /// Its clock is this far ahead of the world's.
    clock: Time,
    /// When its driver will next wake.
    timeout: Time,
    /// Counts the agents that it has lost.
    connection: u32,
    /// By `user_data`.
    awaited: BTreeMap<u64, Continuation>,
    operations: u64,
    /// The program waits for a request, and looks again only when the endpoint says that there may be one.
    pub server_sleeps: bool,
    /// It has been woken, and has yet to look for a copy.
    pub copy_thread_is_awake: bool,
    /// Bodies and buffers that the program has in hand.
    pub holding: usize,
    /// The calls of one pack have the same id.
    pub last_request: Option<(PeerKey, CallId)>,
    /// It answers nothing.
    pub hoarding: bool,
}

impl Member {
    /// Its one standing receive is all that waits, and none of its pool is in use.
    pub fn is_at_rest(&self, peers: usize) -> bool {
        let ready = self.endpoint.roster().ready_peers().count();
        !self.alive || (self.holding, self.awaited.len(), self.pool.allocations(), ready) == (0, 1, 0, peers)
    }

    pub fn describe(&self) -> String {
        let Self { alive, holding, .. } = self;
        let awaited = self.awaited.len();
        format!("alive: {alive}, holding {holding}, awaiting {awaited}, {} allocations", self.pool.allocations())
    }
}

pub fn index_of(identity: &Identity) -> usize {
    identity.incarnation.0.try_into().unwrap()
}

impl World {
    pub fn start_member(&mut self, node: usize) {
        let index = self.members.len();
        let rank = node.try_into().unwrap();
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
        let pool = testing::pool();
        let mut tokens = self.rng.fork();
        let endpoint =
            Endpoint::new(identity.incarnation, Phase::Ready, pool.clone(), Box::new(move || tokens.u64(..)));
        let object = TransportMember { metadata: metadata(&member_name("job", "node", rank)), spec };
        self.members.push(Member {
            identity,
            object: object.clone(),
            node,
            alive: true,
            endpoint: endpoint.with_limits(self.limits),
            pool,
            clock: self.rng.u64(..100 * SECOND),
            timeout: NEVER,
            connection: 0,
            awaited: BTreeMap::new(),
            operations: 0,
            server_sleeps: false,
            copy_thread_is_awake: false,
            holding: 0,
            last_request: None,
            hoarding: false,
        });
        self.store_member(object);
        self.attach(index);
        self.serve(index);
        self.receive(index);
    }

    fn attach(&mut self, index: usize) {
        self.kill(Process::Agent(index));
        self.start_agent(index);
        let Identity { role, rank, .. } = self.members[index].identity.clone();
        let grant = RankGrant { transport_uid: TRANSPORT_UID.into(), role, rank };
        let config = MemberConfig { request_timeout: Duration::MAX, roles: Vec::new(), dma_bufs: false };
        self.library(index, |endpoint, _| endpoint.on_agent_connected(VERSIONS.newest, grant, config));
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
            world.members[index].connection += 1;
            world.library(index, Endpoint::on_agent_lost);
            world.within(Process::Library(index), dying + 1, move |world| {
                world.library(index, |endpoint, _| endpoint.on_agent_fenced());
                world.within(Process::Library(index), downtime, move |world| world.attach(index));
            });
        });
    }

    /// A step under the library's lock, and all that follows from it.
    pub fn library<T>(&mut self, index: usize, step: impl FnOnce(&mut Endpoint, Time) -> T) -> T {
        let member = &mut self.members[index];
        let result = step(&mut member.endpoint, self.now + member.clock);
        self.unlock(index);
        result
    }

    fn unlock(&mut self, index: usize) {
        let member = &mut self.members[index];
        let endpoint = &mut member.endpoint;
        endpoint.settle(self.now + member.clock);
        while endpoint.poll_event().is_some() {}
        while endpoint.poll_warning().is_some() {}
        let descriptors = std::mem::take(&mut endpoint.agent().descriptors);
        let messages = std::mem::take(&mut endpoint.agent().messages);
        let completions = Vec::from_iter(std::iter::from_fn(|| endpoint.poll_completion()));
        let wakes_server = endpoint.has_requests() && std::mem::take(&mut member.server_sleeps);
        let wakes_copy_thread = endpoint.has_copies() && !std::mem::replace(&mut member.copy_thread_is_awake, true);
        let due = endpoint.next_timeout();

        if due < member.timeout {
            member.timeout = due;
            let delay = due.saturating_sub(self.now + member.clock);
            self.within(Process::Library(index), delay, move |world| {
                if world.members[index].timeout == due {
                    world.members[index].timeout = NEVER;
                    world.library(index, Endpoint::tick);
                }
            });
        }
        for descriptor in descriptors {
            self.send(Process::Agent(index), Queue::Ring, 30, move |world| {
                trace!(world, "engine {index}: {descriptor:?}");
                world.work(index, |engine, now| engine.submit(descriptor, now));
            });
        }
        for SocketMessage { message, fd } in messages {
            let fds = Vec::from_iter(fd.map(|fd| fd.as_fd().try_clone_to_owned().unwrap()));
            self.send(Process::Agent(index), Queue::Socket, 200, move |world| world.hear_member(index, message, fds));
        }
        for completion in completions {
            let delay = self.delay(100);
            self.within(Process::Library(index), delay, move |world| {
                let next = world.members[index].awaited.remove(&completion.user_data);
                next.expect("an operation ended twice")(world, *completion);
            });
        }
        if wakes_copy_thread {
            let delay = self.delay(100);
            self.within(Process::Library(index), delay, move |world| world.run_copy(index));
        }
        if wakes_server {
            let delay = self.delay(100);
            self.within(Process::Library(index), delay, move |world| world.serve(index));
        }
    }

    /// Starts an operation, and runs `next` when it ends.
    pub fn start_op(
        &mut self,
        index: usize,
        timeout: Option<Time>,
        start: impl FnOnce(&mut Endpoint, OpParams, Time) -> OpId,
        next: impl FnOnce(&mut Self, Completion) + 'static,
    ) -> OpId {
        let member = &mut self.members[index];
        member.operations += 1;
        member.awaited.insert(member.operations, Box::new(next));
        let params = OpParams { user_data: member.operations, timeout: timeout.map(Duration::from_micros) };
        self.library(index, |endpoint, now| start(endpoint, params, now))
    }

    pub fn ring_library(&mut self, index: usize, descriptor: Descriptor) {
        self.send(Process::Library(index), Queue::Ring, 30, move |world| {
            trace!(world, "library {index}: {descriptor:?}");
            if let Descriptor::Turn { turn: Turn::Resume { .. }, .. } = descriptor {
                world.count("call resumed");
            }
            if world.members[index].alive {
                world.library(index, |endpoint, now| endpoint.on_descriptor(descriptor, now));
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
            match message {
                ToMember::Attach { lane_set, peer, geometry } => world.make_region(index, lane_set, peer, geometry),
                // The program gives its own timeouts, and none by default.
                ToMember::Config(_) => {}
                _ => world.library(index, |endpoint, now| endpoint.on_message(message, now)),
            }
        });
    }

    /// A helper thread makes the region, so anything may happen before it is attached.
    fn make_region(&mut self, index: usize, lane_set: LaneSetId, peer: Identity, geometry: Geometry) {
        let connection = self.members[index].connection;
        let delay = self.delay(500);
        self.within(Process::Library(index), delay, move |world| {
            if world.members[index].connection == connection {
                world.library(index, |endpoint, now| endpoint.attach(lane_set, &peer, testing::region(geometry), now));
            }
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
                    geometry = Some(lanes.awaited_region(lane_set).expect("a stray region").0)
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
            ToAgent::Join(_)
            | ToAgent::Phase(_)
            | ToAgent::Want { .. }
            | ToAgent::Pending(_)
            | ToAgent::NextBlockNear(_) => {}
        }
    }
}
