//! All the layers of one member. It keeps no state of its own, and only routes.
//!
//! Its user gives it inputs: what the agent says, what the program starts, and the time. After each, the user calls
//! [`Endpoint::settle`], and takes the outputs: descriptors and messages for the agent, completions, events, and the
//! time of the next [`Endpoint::tick`]. Requests are pulled with [`Endpoint::next_request`].

#[cfg(test)]
mod tests;
mod timeout;

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use laneway_ipc::Region;
use laneway_ipc::bulk::Token;
use laneway_ipc::descriptor::{Descriptor, LaneSetId};
use laneway_ipc::message::{Identity, Incarnation, MemberConfig, Phase, RankGrant, ToAgent, ToMember};

use crate::agent::{Agent, AgentState};
use crate::base::Base;
use crate::membership::Membership;
use crate::memory::{Body, Deferred, Extent, LocalMemory, Pool, Registrations};
use crate::ops::{Completion, Condition, LentSlot, OpKind, OpParams, Output};
use crate::rma::{ExportGuard, Rights, Rma, RmaEvent, TransferSpec, owner_gone};
use crate::roster::{PeerEvent, Roster};
use crate::rpc::{Answer, Below, CallSpec, Incoming, Payload, Purpose, Rpc};
use crate::tagged::{Pattern, TagMatcher};
use crate::{CallId, Error, ErrorKind, Micros, OpId, PeerKey, PeerQuery, PeerRef};

pub struct Endpoint {
    membership: Membership,
    base: Base,
    registrations: Registrations,
    rma: Rma,
    rpc: Rpc,
    tagged: TagMatcher,
}

/// Borrows the layers under `rpc`, and leaves the other fields free.
macro_rules! below {
    ($endpoint:ident, $now:expr) => {
        &mut Below { base: &mut $endpoint.base, rma: &mut $endpoint.rma, now: $now }
    };
}

/// The outputs.
impl Endpoint {
    /// `random` gives the tokens of exports.
    pub fn new(phase: Phase, pool: Pool, random: Box<dyn FnMut() -> u64 + Send>) -> Self {
        Self {
            membership: Membership::new(phase),
            base: Base::new(pool),
            registrations: Registrations::default(),
            rma: Rma::new(random),
            rpc: Rpc::default(),
            tagged: TagMatcher::default(),
        }
    }

    #[inline]
    pub fn membership(&self) -> &Membership {
        &self.membership
    }

    pub fn roster(&self) -> &Roster {
        &self.base.roster
    }

    /// What is to be sent to the agent.
    #[inline]
    pub fn agent(&mut self) -> &mut Agent {
        &mut self.base.agent
    }

    /// The completion queue, by which every operation ends.
    #[inline]
    pub fn poll_completion(&mut self) -> Option<Completion> {
        self.base.ops.poll_completion()
    }

    #[inline]
    pub fn poll_event(&mut self) -> Option<(PeerEvent, PeerRef)> {
        self.base.roster.poll_event()
    }

    /// For the program's log. Only [`Self::tick`] gives rise to one.
    pub fn poll_warning(&mut self) -> Option<String> {
        self.tagged.poll_warning()
    }

    /// [`Self::tick`] must be called by this time.
    pub fn next_timeout(&self) -> Micros {
        let operations = self.base.ops.next_timeout().min(self.base.roster.next_timeout());
        operations.min(self.rma.exports.next_timeout()).min(self.tagged.next_timeout())
    }

    /// Carries each layer's output to the next, until nothing is left.
    pub fn settle(&mut self, now: Micros) {
        while let Some(event) = self.rma.poll_event(now, &mut self.base) {
            self.on_rma_event(event, now);
        }
        while let Some(peer) = self.rpc.pop_peer_with_messages() {
            self.tagged.take_in(peer, &mut self.rpc, below!(self, now));
        }
        self.rma.exports.revoke_lapsed(now, &mut self.base);
        let joined = self.membership.grant.is_some();
        let agent = self.base.agent.state;
        let holds = |condition| match condition {
            Condition::Joined => joined,
            Condition::Released => agent == AgentState::Fenced || self.rma.is_idle(),
            Condition::Drained => !self.rpc.is_serving(),
        };
        self.membership.complete_waits(holds, &mut self.base.ops);
        self.registrations.send_changes(&self.base.pool, &mut self.base.agent);
    }

    fn on_rma_event(&mut self, event: RmaEvent, now: Micros) {
        match event {
            RmaEvent::Fetched { transfer, result } => self.rpc.on_fetched(transfer, result, below!(self, now)),
            RmaEvent::Written { op, owner, notify } => {
                let spec =
                    CallSpec { purpose: Purpose::Message { tag: notify.tag }, payload: Payload::Whole(notify.body) };
                let peer = self.base.roster.key_of(owner);
                if !peer.is_some_and(|peer| self.rpc.call(op, peer, spec, below!(self, now))) {
                    self.base.ops.complete(op, Err(owner_gone()));
                }
            }
        }
    }

    /// Ends what is overdue.
    pub fn tick(&mut self, now: Micros) {
        self.settle(now);
        while let Some(op) = self.base.ops.pop_due(now) {
            self.on_timer(op, now);
            self.settle(now);
        }
        let is_busy = |key, peer| self.rpc.is_calling(key) || self.rma.queue.any_for(peer);
        self.base.roster.tick(now, is_busy, &mut self.base.agent);
        self.tagged.tick(&mut self.rpc, below!(self, now));
        self.settle(now);
    }

    fn on_timer(&mut self, op: OpId, now: Micros) {
        let Some(state) = self.base.ops.get(op) else { return };
        if let Some(error) = state.pending_error.clone() {
            return self.base.ops.complete_unfenced(op, &error);
        }
        match state.kind {
            OpKind::Transfer { owner } if now < state.deadline => self.rma.check_owner(op, owner, now, &mut self.base),
            // A write has got as far as its notify since its timer was set.
            _ if now < state.deadline => self.base.ops.check_at(op, state.deadline),
            _ => {
                let is_revoke = matches!(state.kind, OpKind::Revoke);
                let Some(error) = timeout::error(op, &self.base, &self.rpc, &self.tagged) else { return };
                if is_revoke { self.base.ops.complete_unfenced(op, &error) } else { self.abort(op, error, now) }
            }
        }
    }
}

/// What the agent says.
impl Endpoint {
    pub fn on_descriptor(&mut self, descriptor: Descriptor, now: Micros) {
        match descriptor {
            Descriptor::Ended { lane_set, id, status, touched } => {
                self.rma.queue.on_ended(lane_set, id, status, touched, &mut self.base.agent);
            }
            Descriptor::Revoked(token) => self.rma.exports.on_revoked(token, &mut self.base.ops),
            Descriptor::Ask(token) => self.rma.exports.on_ask(token, &mut self.base.agent),
            _ => self.on_lane_set_descriptor(descriptor, now),
        }
    }

    fn on_lane_set_descriptor(&mut self, descriptor: Descriptor, now: Micros) {
        let Some(key) = descriptor.lane_set().and_then(|lane_set| self.rpc.peer_of(lane_set)) else { return };
        let incarnation = || self.base.roster.get(key).map(|peer| peer.identity.incarnation);
        if let Descriptor::Left { .. } = descriptor
            && let Some(peer) = incarnation()
        {
            return self.on_gone(peer, now);
        }
        if let Descriptor::Up { lane_set, up_seq } = descriptor
            && let Some(peer) = incarnation()
        {
            self.rma.queue.on_up(peer, lane_set, up_seq, &mut self.base.agent);
        }
        self.rpc.on_descriptor(key, descriptor, below!(self, now));
    }

    /// Takes a message from the socket. `Joined` and `Attach` need I/O first, and go to [`Self::on_agent_connected`]
    /// and [`Self::attach`] instead.
    pub fn on_message(&mut self, message: ToMember, now: Micros) {
        match message {
            ToMember::Joined { .. } | ToMember::Attach { .. } => {}
            ToMember::Waiting(reason) => self.base.agent.absence = reason,
            ToMember::Refused { refusal, reason } => self.close(Error::refused(refusal, reason), now),
            ToMember::Config(config) => self.set_config(config),
            ToMember::Present { peer, phase, on_demand } => self.on_present(peer, phase, on_demand, now),
            ToMember::RosterComplete => {
                for peer in self.base.roster.unconfirmed() {
                    self.on_gone(peer, now);
                }
            }
            ToMember::Gone { peer } => self.on_gone(peer, now),
            ToMember::Detach { lane_set } => {
                self.rma.queue.on_fenced(lane_set, &mut self.base.agent);
                self.rpc.detach(lane_set, below!(self, now));
            }
            ToMember::BlockRefused { id } => self.base.pool.refuse(id),
            ToMember::DropIdleBlocks => self.base.pool.drop_idle(),
        }
    }

    fn set_config(&mut self, config: MemberConfig) {
        self.base.roster.on_roles(&config.roles, &mut self.base.ops);
        self.membership.config = config;
    }

    fn on_present(&mut self, identity: Identity, phase: Phase, on_demand: bool, now: Micros) {
        let incarnation = identity.incarnation;
        if self.membership.closed.is_some() || self.base.roster.is_gone(incarnation) {
            return;
        }
        let key = self.base.roster.key_of(incarnation).unwrap_or_else(|| self.add_peer(identity, now));
        self.base.roster.on_present(key, phase, on_demand, &mut self.base.ops);
        if self.rma.queue.any_for(incarnation) {
            self.base.roster.note_use(key, now, &mut self.base.agent);
        }
    }

    fn add_peer(&mut self, identity: Identity, now: Micros) -> PeerKey {
        let same_rank = self.base.roster.find(&PeerQuery::Rank { role: identity.role.clone(), rank: identity.rank });
        if let Some(replaced) = same_rank.and_then(|key| self.base.roster.peer_ref(key)) {
            self.on_gone(replaced.identity.incarnation, now);
        }
        let identity = Arc::new(identity);
        let key = self.base.roster.insert(identity.clone());
        self.rpc.add_peer(key, &identity, self.membership.phase == Phase::Draining);
        self.tagged.add_peer(key);
        key
    }

    fn on_gone(&mut self, incarnation: Incarnation, now: Micros) {
        self.rma.queue.stop_peer(incarnation, &mut self.base.agent);
        if let Some(peer) = self.base.roster.remove(incarnation, &mut self.base.ops) {
            let last_messages = self.rpc.remove_peer(&peer, below!(self, now));
            self.tagged.remove_peer(&peer, last_messages, &mut self.base.ops);
        }
    }

    /// Answers [`ToMember::Attach`], once the region has been made.
    pub fn attach(
        &mut self,
        lane_set: LaneSetId,
        peer: &Identity,
        region: io::Result<(Deferred<Region>, OwnedFd)>,
        now: Micros,
    ) {
        let reason = match (self.base.roster.key_of(peer.incarnation), region) {
            (Some(key), Ok((region, memfd))) => {
                self.rpc.attach(key, lane_set, region, below!(self, now));
                return self.base.agent.send(ToAgent::Region { lane_set }, Some(Arc::new(memfd)));
            }
            (None, _) => format!("it was told that {peer} is gone, which is final; restart {peer}"),
            (_, Err(error)) => format!("it cannot allocate its slots: {error}; raise the pod's memory limit"),
        };
        self.base.agent.send(ToAgent::NoRegion { lane_set, reason }, None);
    }

    /// For [`ToMember::Joined`], on a socket of protocol `version`. The agent before this one must be fenced.
    pub fn on_agent_connected(&mut self, version: u16, grant: RankGrant, config: MemberConfig) {
        if self.membership.closed.is_some() {
            return;
        }
        self.membership.grant = Some(grant);
        self.set_config(config);
        self.on_agent_fenced();
        let Base { agent, pool, roster, .. } = &mut self.base;
        agent.descriptors.clear();
        agent.state = AgentState::Connected { version };
        agent.send(ToAgent::Phase(self.membership.phase), None);
        self.rma.exports.on_agent_connected(agent);
        roster.on_agent_connected(agent);
        self.registrations.on_agent_connected(pool, agent);
    }

    /// Every region is let go: the old agent's queue pairs may outlive its socket.
    pub fn on_agent_lost(&mut self, now: Micros) {
        if self.base.agent.is_connected() {
            self.base.agent.state = AgentState::Lost;
            self.base.agent.messages.clear();
            self.base.roster.on_agent_lost();
            self.rma.queue.on_agent_lost();
            self.rpc.detach_all(below!(self, now));
        }
    }

    /// The agent that was lost can touch nothing any more.
    pub fn on_agent_fenced(&mut self) {
        self.base.agent.state = AgentState::Fenced;
        self.rma.exports.on_agent_fenced(&mut self.base.ops);
        self.rma.queue.on_agent_fenced(&mut self.base.agent);
    }
}

/// What the program does. Each method that gives an [`OpId`] starts an operation.
impl Endpoint {
    fn start(&mut self, params: OpParams, memory: Option<LocalMemory>, now: Micros) -> OpId {
        let timeout = params.timeout.unwrap_or(self.membership.config.request_timeout);
        self.base.ops.start(params.user_data, timeout, memory, now)
    }

    /// Fails `op` if the membership has ended.
    fn is_open_for(&mut self, op: OpId) -> bool {
        let Some(error) = &self.membership.closed else { return true };
        self.base.ops.complete(op, Err(error.clone()));
        false
    }

    /// An operation that has failed before it began.
    pub fn refuse(&mut self, params: OpParams, error: Error, memory: Option<LocalMemory>, now: Micros) -> OpId {
        let op = self.start(params, memory, now);
        self.base.ops.complete(op, Err(error));
        op
    }

    pub fn wait_until(&mut self, params: OpParams, condition: Condition, now: Micros) -> OpId {
        let op = self.start(params, None, now);
        if self.is_open_for(op) {
            self.membership.wait_until(op, condition, &mut self.base.ops);
        }
        op
    }

    pub fn find_peer(&mut self, params: OpParams, query: PeerQuery, now: Micros) -> OpId {
        let op = self.start(params, None, now);
        if self.is_open_for(op) {
            self.base.roster.look_up(op, query, &self.membership.config.roles, &mut self.base.ops);
        }
        op
    }

    /// A call or a message. A reply goes to `into`, if that is given.
    pub fn call(
        &mut self,
        params: OpParams,
        peer: &PeerRef,
        spec: CallSpec,
        into: Option<Extent>,
        now: Micros,
    ) -> OpId {
        let op = self.start(params, into.map(LocalMemory::Pooled), now);
        if self.is_open_for(op) && !self.rpc.call(op, peer.key, spec, below!(self, now)) {
            self.base.ops.complete(op, Err(Error::peer_gone(peer)));
        }
        op
    }

    pub fn receive(&mut self, params: OpParams, pattern: Pattern, now: Micros) -> OpId {
        let op = self.start(params, None, now);
        if self.tagged.try_receive(op, pattern, &mut self.rpc, below!(self, now)) || !self.is_open_for(op) {
            return op;
        }
        if pattern.peer.is_some_and(|peer| self.base.roster.get(peer).is_none()) {
            self.base.ops.complete(op, Err(Error::peer_gone("the sender")));
        } else {
            self.tagged.post(op, pattern, &mut self.rpc, below!(self, now));
        }
        op
    }

    /// A read or a write.
    pub fn transfer(&mut self, params: OpParams, spec: TransferSpec, memory: LocalMemory, now: Micros) -> OpId {
        let op = self.start(params, Some(memory), now);
        if self.is_open_for(op) {
            self.rma.start(op, spec, now, &mut self.base);
        }
        op
    }

    pub fn export(&mut self, memory: Extent, rights: Rights) -> Result<ExportGuard, Error> {
        self.membership.check_open()?;
        self.rma.exports.add(memory, rights, false, &mut self.base.agent)
    }

    /// Revokes an export, and gives `memory` back when that is done.
    pub fn revoke(&mut self, params: OpParams, token: Token, memory: LocalMemory, now: Micros) -> OpId {
        let op = self.start(params, Some(memory), now);
        self.base.ops.assign(op, OpKind::Revoke);
        self.rma.exports.revoke(token, Some(op), &mut self.base);
        if let Some(error) = &self.membership.closed {
            self.base.ops.complete_unfenced(op, error);
        }
        op
    }

    /// Revokes an export with nobody waiting for that.
    pub fn unexport(&mut self, token: Token) {
        self.rma.exports.revoke(token, None, &mut self.base);
    }

    pub fn cancel(&mut self, op: OpId, now: Micros) {
        self.abort(op, Error::cancelled(), now);
    }

    /// Has the layer that holds an operation give it up.
    fn abort(&mut self, op: OpId, error: Error, now: Micros) {
        let Some(state) = self.base.ops.get(op).filter(|state| state.pending_error.is_none()) else { return };
        match state.kind.clone() {
            OpKind::Call(peer, call) | OpKind::Send(peer, call) => {
                return self.rpc.abort_call(op, peer, call, error, below!(self, now));
            }
            OpKind::FetchReply(_, transfer) => return Rpc::abort_fetch(op, transfer, error, below!(self, now)),
            OpKind::Transfer { .. } => return self.rma.abort(op, error, now, &mut self.base),
            // It cannot be undone, and the memory is not free before it is done.
            OpKind::Revoke => return,
            OpKind::Receive(receive) => self.tagged.withdraw(receive),
            OpKind::FindPeer(query) => self.base.roster.withdraw_lookup(op, &query),
            OpKind::Wait(condition) => self.membership.withdraw(op, condition),
            OpKind::New => {}
        }
        self.base.ops.complete(op, Err(error));
    }

    fn abort_all(&mut self, error: &Error, now: Micros) {
        self.settle(now);
        for op in self.base.ops.ids() {
            self.abort(op, error.clone(), now);
        }
    }

    /// For the output of an operation that nobody will look at. A slot is freed, and a message waits for another receive.
    pub fn discard(&mut self, output: Output, now: Micros) {
        match output {
            Output::Reply(body, Some(slot)) => self.release(&body, slot, now),
            Output::Message(message) => self.tagged.put(message, &mut self.base.ops),
            _ => {}
        }
    }

    /// Gives back the slot that a reply was read in.
    pub fn release(&mut self, body: &Body, slot: LentSlot, now: Micros) {
        self.rpc.release(body, slot, below!(self, now));
    }

    pub fn discard_gone_messages(&mut self, now: Micros) -> usize {
        self.tagged.discard_gone(&mut self.rpc, below!(self, now))
    }

    /// The next request of any peer, which [`Self::answer`] must follow.
    pub fn next_request(&mut self, now: Micros) -> Option<(PeerRef, Incoming)> {
        let (key, request) = self.rpc.next_request(below!(self, now))?;
        Some((self.base.roster.peer_ref(key)?, request))
    }

    /// Whether [`Self::next_request`] may give one.
    #[inline]
    pub fn has_requests(&self) -> bool {
        self.rpc.has_requests()
    }

    /// Whether no further request can come.
    #[inline]
    pub fn requests_have_ended(&self) -> bool {
        self.membership.closed.is_some() || (self.membership.phase == Phase::Draining && !self.rpc.awaits_bodies())
    }

    /// Room for a reply, to fill and pass to [`Self::answer`].
    pub fn reserve(&mut self, peer: PeerKey, call: CallId, len: usize) -> Result<Body, Error> {
        match &self.membership.closed {
            Some(error) if error.kind == ErrorKind::Forked => Err(error.clone()),
            _ => self.rpc.reserve(peer, call, len, &self.base.pool),
        }
    }

    pub fn answer(&mut self, peer: PeerKey, call: CallId, answer: Answer, now: Micros) {
        self.rpc.answer(peer, call, answer, below!(self, now));
    }

    /// Phases only go forward.
    pub fn advance(&mut self, phase: Phase) {
        if phase > self.membership.phase {
            self.membership.phase = phase;
            self.base.agent.send(ToAgent::Phase(phase), None);
            if phase == Phase::Draining {
                self.rpc.drain();
            }
        }
    }

    /// Asks for all the program's memory back. Wait for [`Condition::Released`], and then [`Self::close`].
    pub fn begin_close(&mut self, now: Micros) {
        self.rpc.begin_close();
        self.abort_all(&Error::closed(), now);
        self.rma.queue.stop_all(&mut self.base.agent);
        self.rma.exports.revoke_all_but_bodies(&mut self.base);
    }

    /// Ends the membership and every operation. Memory that the agent may still touch is never given back, since no
    /// word will come about it.
    pub fn close(&mut self, error: Error, now: Micros) {
        if self.membership.closed.is_some() {
            return;
        }
        self.abort_all(&error, now);
        self.settle(now);
        for op in self.base.ops.ids() {
            self.base.ops.complete_unfenced(op, &error);
        }
        self.tagged.close();
        self.rpc = Rpc::default();
        self.base.roster.clear();
        self.membership.closed = Some(error);
    }

    /// For when this is dropped: what the agent has not given back must not look free.
    pub fn leak_lent_memory(&self) {
        if self.base.agent.state != AgentState::Fenced {
            for extent in self.rma.exports.memory().chain(self.rma.queue.lent_memory()) {
                extent.leak();
            }
        }
    }
}
