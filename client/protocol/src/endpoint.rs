//! All the layers of one member. It keeps no state of its own, and only routes.
//!
//! Its user gives it inputs: what the agent says, what the program starts, the copies that have ended, and the time.
//! After each, the user calls [`Endpoint::settle`], and takes the outputs: descriptors and messages for the agent,
//! completions, events, and the time of the next [`Endpoint::tick`]. Requests are pulled with
//! [`Endpoint::next_request`], and copies with [`Endpoint::next_copy`].

#[cfg(test)]
mod tests;

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use laneway_ipc::Region;
use laneway_ipc::bulk::Token;
use laneway_ipc::descriptor::{Descriptor, LaneSetId};
use laneway_ipc::message::{Identity, Incarnation, MemberConfig, Phase, RankGrant, ToAgent, ToMember};

use crate::agent::{Agent, AgentState};
use crate::base::Base;
use crate::copy::{Copied, CopyJob, Holder, Waiter};
use crate::exports::{Exports, Handle};
use crate::membership::Membership;
use crate::memory::{Body, Deferred, Extent, LocalMemory, Pool, Registrations};
use crate::ops::{Completion, Condition, Counters, LentSlot, OpKind, OpParams, Output, Verb};
use crate::pending::{Layers, PendingOp, Watchdog};
use crate::rma::{EndedTransfer, Rights, Rma, status};
use crate::roster::{PeerEvent, Roster};
use crate::rpc::{Answer, Below, CallSpec, Incoming, Purpose, Rpc};
use crate::staged::Stager;
use crate::tagged::{Pattern, TagMatcher};
use crate::transfers::{TransferSpec, Transfers};
use crate::{CallId, Error, ErrorKind, Limits, Micros, OpId, PeerKey, PeerQuery, PeerRef};

pub struct Endpoint {
    membership: Membership,
    base: Base,
    registrations: Registrations,
    rma: Rma,
    exports: Exports,
    rpc: Rpc,
    tagged: TagMatcher,
    stager: Stager,
    transfers: Transfers,
    watchdog: Watchdog,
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
    pub fn new(incarnation: Incarnation, phase: Phase, pool: Pool, random: Box<dyn FnMut() -> u64 + Send>) -> Self {
        Self {
            membership: Membership::new(incarnation, phase),
            base: Base::new(pool),
            registrations: Registrations::default(),
            rma: Rma::new(random),
            exports: Exports::default(),
            rpc: Rpc::default(),
            tagged: TagMatcher::default(),
            stager: Stager::default(),
            transfers: Transfers::default(),
            watchdog: Watchdog::default(),
        }
    }

    #[must_use]
    pub fn with_limits(mut self, limits: Limits) -> Self {
        self.base.limits = limits;
        self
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

    /// Whether there is a completion or an event to take.
    #[inline]
    pub fn has_output(&self) -> bool {
        self.base.ops.has_completions() || self.base.roster.has_events()
    }

    /// The completion queue, by which every operation ends.
    #[inline]
    pub fn poll_completion(&mut self) -> Option<Box<Completion>> {
        self.base.ops.poll_completion()
    }

    /// Gives a completion's result and memory, and saves the next operation an allocation.
    #[inline(always)]
    pub fn open(&mut self, completion: Box<Completion>) -> (Result<Output, Error>, Option<LocalMemory>) {
        self.base.ops.open(completion)
    }

    #[inline]
    pub fn poll_event(&mut self) -> Option<(PeerEvent, PeerRef)> {
        self.base.roster.poll_event()
    }

    /// For the program's log. Only [`Self::tick`] gives rise to one.
    pub fn poll_warning(&mut self) -> Option<String> {
        self.tagged.poll_warning().or_else(|| self.watchdog.poll_warning())
    }

    fn layers(&self) -> Layers<'_> {
        Layers { base: &self.base, rpc: &self.rpc, tagged: &self.tagged }
    }

    pub fn pending(&self, now: Micros) -> Vec<PendingOp> {
        self.layers().list(now)
    }

    pub fn pending_count(&self) -> usize {
        self.base.ops.iter().count()
    }

    pub fn counters(&self) -> Counters {
        self.base.ops.counters
    }

    pub fn export_count(&self) -> usize {
        self.exports.len()
    }

    /// Of the bounce buffers and the staging buffers.
    pub fn copy_bytes(&self) -> usize {
        self.transfers.bounce_bytes() + self.stager.buffer_bytes()
    }

    /// Whether the program's calls leave one slot to each peer for the pieces of staged exports.
    pub fn reserves_a_slot(&self) -> bool {
        self.rpc.reserves_a_slot()
    }

    /// Of a read or write in progress.
    pub fn bytes_moved(&self, op: OpId) -> u64 {
        self.base.ops.get(op).map_or(0, |state| state.completion.bytes_moved)
    }

    /// Whether [`Self::next_copy`] has something to do.
    #[inline]
    pub fn has_copies(&self) -> bool {
        self.base.copies.has_next()
    }

    /// A copy to run without the lock. There is no other until [`Self::on_copied`].
    pub fn next_copy(&mut self) -> Option<CopyJob> {
        self.base.copies.start_next(|holder| match holder {
            Holder::Op(op) => self.base.ops.usable_memory(op).cloned(),
            Holder::Export(token) => self.exports.live(token).map(|export| export.memory.clone()),
        })
    }

    pub fn on_copied(&mut self, copied: Copied) {
        if let Some(Holder::Export(token)) = self.base.copies.on_copied(copied) {
            self.exports.finish_revoke(token, &mut self.base);
        }
    }

    /// [`Self::tick`] must be called by this time.
    #[inline]
    pub fn next_timeout(&self) -> Micros {
        let operations = self.base.ops.next_timeout().min(self.watchdog.next_timeout()).min(self.rpc.next_timeout());
        let memory = self.exports.next_timeout().min(self.stager.next_timeout()).min(self.registrations.next_timeout());
        operations.min(memory).min(self.base.roster.next_timeout()).min(self.tagged.next_timeout())
    }

    /// Carries each layer's output to the next, until nothing is left.
    #[inline]
    pub fn settle(&mut self, now: Micros) {
        if self.is_unsettled(now) {
            self.settle_layers(now);
        }
    }

    /// False only if [`Self::settle_layers`] would do nothing, as after each step of a small call.
    #[inline]
    pub fn is_unsettled(&self, now: Micros) -> bool {
        self.exports.next_timeout() <= now
            || self.rma.has_news()
            || self.rpc.has_deliveries()
            || self.base.copies.has_ended()
            || self.base.ops.has_own_calls()
            || self.transfers.can_pump()
            || self.membership.has_waits()
            || self.base.pool.has_changes()
    }

    fn settle_layers(&mut self, now: Micros) {
        self.exports.revoke_expired(now, &mut self.rma.exports, &mut self.base);
        while self.route_one(now) {}
        self.rma.exports.revoke_dropped(&mut self.base.agent);
        let joined = self.membership.grant.is_some();
        let agent = self.base.agent.state;
        let is_copying = self.base.copies.under_way().is_some();
        let holds = |condition| match condition {
            Condition::Joined => joined,
            Condition::Released => {
                !is_copying && (agent == AgentState::Fenced || self.rma.is_idle()) && !self.rpc.holds_answers()
            }
            Condition::Drained => !self.rpc.is_serving(),
        };
        self.membership.complete_waits(holds, &mut self.base.ops);
        self.registrations.send_changes(&self.base.pool, &mut self.base.agent, now);
    }

    /// False if there was nothing to carry.
    #[inline]
    fn route_one(&mut self, now: Micros) -> bool {
        let below = below!(self, now);
        let rpc = &mut self.rpc;
        if let Some(ended) = below.rma.queue.pop_ended() {
            match ended {
                EndedTransfer { piece: Some(piece), .. } => self.transfers.on_transferred(piece, ended, rpc, below),
                EndedTransfer { id, status, target, memory, .. } => {
                    let result = status::to_result(status, target.peer, &below.base.roster);
                    rpc.on_fetched(id, result.map(|()| memory), below);
                }
            }
        } else if let Some(peer) = rpc.pop_peer_with_messages() {
            self.tagged.take_in(peer, rpc, below);
        } else if let Some(copied) = below.base.copies.pop_ended() {
            match copied.waiter {
                Waiter::Piece(piece) => self.transfers.on_copied(piece, copied, rpc, below),
                Waiter::Call(peer, call) => self.stager.on_copied(peer, call, copied, rpc, below),
            }
        } else if let Some((peer, call, body)) = rpc.next_staged() {
            self.stager.on_call(peer, call, body, &self.exports, rpc, below);
        } else if let Some(completion) = below.base.ops.poll_own_call() {
            self.transfers.on_answered(completion, rpc, below);
        } else if let Some(export) = below.rma.exports.pop_revoked_part() {
            self.exports.on_part_revoked(export, below.base);
        } else {
            return self.transfers.pump(rpc, below);
        }
        true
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
        self.rpc.close_packs(now, below!(self, now));
        self.tagged.tick(&mut self.rpc, below!(self, now));
        self.stager.tick(now);
        self.registrations.tick(&self.base.pool, now);
        let layers = Layers { base: &self.base, rpc: &self.rpc, tagged: &self.tagged };
        if let Some(report) = self.watchdog.tick(now, layers) {
            self.base.agent.send_latest(report);
        }
        self.settle(now);
    }

    fn on_timer(&mut self, op: OpId, now: Micros) {
        let Some(state) = self.base.ops.get(op) else { return };
        if let Some(error) = state.pending_error.clone() {
            if self.base.ops.goes_on_waiting(op, self.is_being_copied(op), now) {
                return;
            }
            return self.complete_unfenced(op, &error);
        }
        match state.kind {
            OpKind::Transfer { owner } if now < state.deadline => {
                self.transfers.check_owner(op, owner, &mut self.rpc, below!(self, now));
            }
            // A write has got as far as its notify since its timer was set.
            _ if now < state.deadline => self.base.ops.check_at(op, state.deadline),
            OpKind::Revoke => self.complete_unfenced(op, &self.layers().timeout(state)),
            _ => self.abort(op, self.layers().timeout(state), now),
        }
    }

    /// Has the layer that holds an operation give it up.
    fn abort(&mut self, op: OpId, error: Error, now: Micros) {
        let Some(state) = self.base.ops.get(op).filter(|state| state.pending_error.is_none()) else { return };
        match state.kind.clone() {
            OpKind::Call(peer, call) | OpKind::Send(peer, call) => {
                return self.rpc.abort_call(op, peer, call, error, below!(self, now));
            }
            OpKind::FetchReply(_, transfer) => return Rpc::abort_fetch(op, transfer, error, below!(self, now)),
            OpKind::Transfer { .. } => return self.transfers.abort(op, error, &mut self.rpc, below!(self, now)),
            // It cannot be undone, and the memory is not free before it is done.
            OpKind::Revoke => return,
            OpKind::Receive(receive) => self.tagged.withdraw(receive),
            OpKind::FindPeer(query) => self.base.roster.withdraw_lookup(op, &query),
            OpKind::Wait(condition) => self.membership.withdraw(op, condition),
            OpKind::New => {}
        }
        self.base.ops.complete(op, Err(error));
    }

    /// Ends an operation without waiting any longer for its memory.
    fn complete_unfenced(&mut self, op: OpId, cause: &Error) {
        self.base.ops.complete_unfenced(op, cause, self.is_being_copied(op));
    }

    pub fn is_copying(&self) -> bool {
        self.base.copies.under_way().is_some()
    }

    fn is_being_copied(&self, op: OpId) -> bool {
        match self.base.copies.under_way() {
            Some(Holder::Op(holder)) => holder == op,
            Some(Holder::Export(token)) => self.exports.revoker(token) == Some(op),
            None => false,
        }
    }

    /// From now on, an operation that is given up waits for its memory however long that takes.
    pub fn wait_for_fences(&mut self) {
        self.base.ops.waits_for_fences = true;
    }
}

/// What the agent says.
impl Endpoint {
    pub fn on_descriptor(&mut self, descriptor: Descriptor, now: Micros) {
        match descriptor {
            Descriptor::Ended { lane_set, id, status, touched } => {
                self.rma.queue.on_ended(lane_set, id, status, touched, &mut self.base.agent);
            }
            Descriptor::Revoked(token) => self.rma.exports.on_revoked(token),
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
            self.transfers.on_peer_changed(peer);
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
            ToMember::RoleSizes(sizes) => self.membership.role_sizes = Some(sizes),
            ToMember::Provider { peer, name } => self.base.roster.set_provider(peer, name),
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
        self.transfers.on_peer_changed(identity.incarnation);
        let identity = Arc::new(identity);
        let key = self.base.roster.insert(identity.clone());
        self.rpc.add_peer(key, &identity, self.membership.phase == Phase::Draining);
        self.tagged.add_peer(key);
        key
    }

    fn on_gone(&mut self, incarnation: Incarnation, now: Micros) {
        if incarnation == self.membership.incarnation {
            return;
        }
        self.rma.queue.stop_peer(incarnation, &mut self.base.agent);
        self.transfers.on_peer_changed(incarnation);
        if let Some(peer) = self.base.roster.remove(incarnation, &mut self.base.ops) {
            self.stager.remove_peer(peer.key);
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
        if self.membership.grant.is_none() {
            let own = Identity { role: grant.role.clone(), rank: grant.rank, incarnation: self.membership.incarnation };
            let key = self.base.roster.insert_own(Arc::new(own));
            self.rpc.set_own_key(key);
            self.tagged.add_peer(key);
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
        self.rma.exports.on_agent_fenced();
        self.rma.queue.on_agent_fenced(&mut self.base.agent);
    }
}

/// What the program does. Each method that gives an [`OpId`] starts an operation.
impl Endpoint {
    fn start(&mut self, verb: Verb, params: OpParams, memory: Option<LocalMemory>, now: Micros) -> OpId {
        let timeout = params.timeout.unwrap_or(self.membership.config.request_timeout);
        self.base.ops.start(verb, params.user_data, timeout, memory, now)
    }

    /// Fails `op` if the membership has ended.
    fn is_open_for(&mut self, op: OpId) -> bool {
        let Some(error) = &self.membership.closed else { return true };
        self.base.ops.complete(op, Err(error.clone()));
        false
    }

    /// An operation that has failed before it began.
    pub fn refuse(
        &mut self,
        verb: Verb,
        params: OpParams,
        error: Error,
        memory: Option<LocalMemory>,
        now: Micros,
    ) -> OpId {
        let op = self.start(verb, params, memory, now);
        self.base.ops.complete(op, Err(error));
        op
    }

    pub fn wait_until(&mut self, params: OpParams, condition: Condition, now: Micros) -> OpId {
        let op = self.start(Verb::Wait, params, None, now);
        if self.is_open_for(op) {
            self.membership.wait_until(op, condition, &mut self.base.ops);
        }
        op
    }

    pub fn find_peer(&mut self, params: OpParams, query: PeerQuery, now: Micros) -> OpId {
        let op = self.start(Verb::FindPeer, params, None, now);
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
        let verb = if matches!(spec.purpose, Purpose::Message { .. }) { Verb::Send } else { Verb::Call };
        let op = self.start(verb, params, into.map(LocalMemory::Pooled), now);
        self.watchdog.arm(now);
        if self.is_open_for(op) && !self.rpc.call(op, peer.key, spec, below!(self, now)) {
            self.base.ops.complete(op, Err(Error::peer_gone(peer)));
        }
        op
    }

    pub fn receive(&mut self, params: OpParams, pattern: Pattern, now: Micros) -> OpId {
        let op = self.start(Verb::Receive, params, None, now);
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
        let op = self.start(Verb::Transfer(spec.direction()), params, Some(memory), now);
        self.watchdog.arm(now);
        if self.is_open_for(op) {
            self.transfers.start(op, spec, &mut self.rpc, below!(self, now));
        }
        op
    }

    pub fn export(&mut self, memory: LocalMemory, rights: Rights, expires: Micros) -> Result<Handle, Error> {
        self.membership.check_open()?;
        let owner = self.membership.incarnation;
        let handle = self.exports.add(owner, memory, rights, expires, &mut self.rma.exports, &mut self.base)?;
        if !handle.is_zero_copy() {
            self.rpc.reserve_a_slot();
        }
        Ok(handle)
    }

    /// Revokes an export, and gives `memory` back when that is done.
    pub fn revoke(&mut self, params: OpParams, token: Token, memory: LocalMemory, now: Micros) -> OpId {
        let op = self.start(Verb::Revoke, params, Some(memory), now);
        self.base.ops.assign(op, OpKind::Revoke);
        self.exports.revoke(token, Some(op), &mut self.rma.exports, &mut self.base);
        if let Some(error) = self.membership.closed.clone() {
            self.settle(now);
            self.complete_unfenced(op, &error);
        }
        op
    }

    /// Revokes an export with nobody waiting for that.
    pub fn unexport(&mut self, token: Token) {
        self.exports.revoke(token, None, &mut self.rma.exports, &mut self.base);
    }

    pub fn cancel(&mut self, op: OpId, now: Micros) {
        self.abort(op, Error::cancelled(), now);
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

    /// It sets no timer, so the time of the last step will do.
    pub fn answer(&mut self, peer: PeerKey, call: CallId, answer: Answer, now: Micros) {
        self.rpc.answer(peer, call, answer, below!(self, now));
    }

    /// A line for the log, the first time that the program lists the peers of a role that cannot have any.
    pub fn warn_once_of_role(&mut self, role: &str) -> Option<String> {
        self.membership.warn_once_of_role(role)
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
        self.rpc.begin_close(below!(self, now));
        self.abort_all(&Error::closed(), now);
        self.rma.queue.stop_all(&mut self.base.agent);
        self.exports.revoke_all(&mut self.rma.exports, &mut self.base);
        self.stager.drop_buffers();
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
            self.complete_unfenced(op, &error);
        }
        self.tagged.close();
        self.transfers = Transfers::default();
        self.stager = Stager::default();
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
