//! Calls, and the order of each peer's tagged messages. There is one [`RpcChannel`] for each peer.
//!
//! At every Up the caller resumes each call that it has sent, by id. The callee answers from what it holds, or says
//! that the call is missing, and only then is the request sent again. So no call reaches a handler twice.
//!
//! A response is kept until the caller acknowledges it, which it does by using the slot again or by sending a floor
//! above the call's id. A tagged message is a call that is answered when the member takes it in, and small ones that
//! must wait share a call. So do small requests. A body that does not fit its slot is fetched with a read of the layer below.

mod batch;
mod callee;
mod caller;
mod channel;
mod failure;
mod header;
mod loopback;
mod pack;
mod packer;
mod reorder;
mod skew;
mod slots;
mod types;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use laneway_ipc::Region;
use laneway_ipc::bulk::TransferId;
use laneway_ipc::descriptor::{Descriptor, LaneSetId};
use laneway_ipc::message::Identity;
use slotmap::SecondaryMap;

use self::channel::RpcChannel;
use self::loopback::Loopback;
use self::slots::Effects;
pub use self::types::{Answer, CallSpec, Incoming, Payload, Purpose};
pub(crate) use self::types::{Backpressure, InboundMessage};
use self::types::{RemoteBody, Reply};
use crate::base::Base;
use crate::memory::{Body, Deferred, Extent, LocalMemory, Pool, alloc_body};
use crate::ops::{LentSlot, OpKind, Output};
use crate::rma::Rma;
use crate::{CallId, Error, ErrorKind, Micros, NEVER, OpId, PeerKey, PeerRef};

/// The layers below this one, and the time.
pub(crate) struct Below<'a> {
    pub base: &'a mut Base,
    pub rma: &'a mut Rma,
    pub now: Micros,
}

/// What a body is being fetched for.
enum Fetch {
    Request(PeerKey, CallId),
    Reply(PeerKey, CallId, OpId),
}

struct Entry {
    channel: RpcChannel,
    /// It is in [`Load::with_requests`].
    in_rotation: bool,
    /// As [`Load`] has counted it.
    is_serving: bool,
    awaits_bodies: bool,
    /// It is in [`Load::timers`].
    has_timer: bool,
}

/// What the peers' calls ask of the program, so that no question needs a scan.
#[derive(Default)]
struct Load {
    /// The peers with requests waiting, which are served in turn.
    with_requests: VecDeque<PeerKey>,
    /// How many channels are serving, and how many have requests that lack their body.
    serving: usize,
    awaiting_bodies: usize,
    /// No pack of a peer's must be answered before its time here.
    timers: BTreeSet<(Micros, PeerKey)>,
}

impl Load {
    #[inline(always)]
    fn update(&mut self, peer: PeerKey, entry: &mut Entry) {
        let recount = |count: &mut usize, counted: &mut bool, holds: bool| {
            if *counted != holds {
                *counted = holds;
                *count = if holds { *count + 1 } else { *count - 1 };
            }
        };
        let callee = &entry.channel.callee;
        recount(
            &mut self.serving,
            &mut entry.is_serving,
            callee.is_serving() || (callee.awaits_resumes() && entry.channel.is_up()),
        );
        recount(&mut self.awaiting_bodies, &mut entry.awaits_bodies, callee.awaits_bodies());
        if callee.has_requests() && !entry.in_rotation {
            entry.in_rotation = true;
            self.with_requests.push_back(peer);
        }
        if callee.next_timeout() != NEVER && !entry.has_timer {
            entry.has_timer = true;
            self.timers.insert((callee.next_timeout(), peer));
        }
    }
}

#[derive(Default)]
pub(crate) struct Rpc {
    channels: SecondaryMap<PeerKey, Entry>,
    loopback: Loopback,
    by_lane_set: BTreeMap<LaneSetId, PeerKey>,
    load: Load,
    /// The peers that may have a message for the layer above.
    with_messages: VecDeque<PeerKey>,
    /// The calls to the library itself, for the layer above.
    staged: VecDeque<(PeerKey, CallId, Body)>,
    /// Set for good once the member has a staged export, or uses one.
    reserves_a_slot: bool,
    fetches: BTreeMap<TransferId, Fetch>,
    /// Empty between steps. It is a field so that its memory is reused.
    finished: VecDeque<(OpId, Result<Reply, Error>)>,
    /// The program is closing the member. No more bodies are fetched, and their senders will hear that it has gone.
    closing: bool,
}

impl Rpc {
    pub fn peer_of(&self, lane_set: LaneSetId) -> Option<PeerKey> {
        self.by_lane_set.get(&lane_set).copied()
    }

    pub fn has_requests(&self) -> bool {
        !self.load.with_requests.is_empty()
    }

    pub fn is_serving(&self) -> bool {
        self.load.serving > 0 || self.loopback.is_serving()
    }

    pub fn awaits_bodies(&self) -> bool {
        self.load.awaiting_bodies > 0
    }

    /// Whether an answer that a handler has given could still be lost by leaving. It looks at every peer.
    pub fn holds_answers(&self) -> bool {
        self.channels.values().any(|Entry { channel, .. }| channel.is_up() && channel.callee.holds_answers())
    }

    #[inline]
    pub fn next_timeout(&self) -> Micros {
        self.load.timers.first().map_or(NEVER, |&(time, _)| time)
    }

    /// Answers the packs that are due by `time`.
    pub fn close_packs(&mut self, time: Micros, below: &mut Below) {
        while let Some(&(due, peer)) = self.load.timers.first()
            && due <= time
        {
            self.load.timers.pop_first();
            if let Some(entry) = self.channels.get_mut(peer) {
                entry.has_timer = false;
            }
            self.step(peer, below, |channel, effects| {
                channel.callee.close_packs(channel.slots.as_ref(), time, effects)
            });
        }
    }

    pub fn is_calling(&self, peer: PeerKey) -> bool {
        self.channels.get(peer).is_some_and(|entry| entry.channel.caller.is_calling())
    }

    /// Why a peer has said that it takes no more of our messages.
    pub fn backpressure_from(&self, peer: PeerKey) -> Option<Backpressure> {
        self.channels.get(peer)?.channel.callee.backpressure()
    }

    /// Runs a step on a peer's channel, and follows up all that it has set off. `None` if the peer has gone.
    #[inline]
    fn step<T>(
        &mut self,
        peer: PeerKey,
        below: &mut Below,
        step: impl FnOnce(&mut RpcChannel, &mut Effects) -> T,
    ) -> Option<T> {
        let entry = self.channels.get_mut(peer)?;
        let result = step(&mut entry.channel, &mut effects(below, &mut self.finished));
        let callee = &entry.channel.callee;
        if callee.has_more_than_requests() {
            self.pass_on(peer, below);
        } else {
            self.load.update(peer, entry);
        }
        if !self.finished.is_empty() {
            self.complete_finished(below);
        }
        Some(result)
    }

    /// Fetches the bodies that are due, and queues the messages and the calls to the library itself.
    #[inline(never)]
    fn pass_on(&mut self, peer: PeerKey, below: &mut Below) {
        let entry = &mut self.channels[peer];
        let channel = &mut entry.channel;
        while !self.closing
            && let Some((call, remote)) = channel.callee.next_fetch()
        {
            if let Ok(into) = alloc_body(&below.base.pool, remote.len) {
                let transfer = below.rma.fetch(channel.peer, remote.token, into, below.base);
                self.fetches.insert(transfer, Fetch::Request(peer, call));
            } else {
                channel.callee.on_fetched(channel.slots.as_ref(), call, None, &mut effects(below, &mut self.finished));
            }
        }
        while let Some((call, body)) = channel.callee.next_staged() {
            self.staged.push_back((peer, call, body));
        }
        if channel.callee.peek_message().is_some() && self.with_messages.back() != Some(&peer) {
            self.with_messages.push_back(peer);
        }
        self.load.update(peer, entry);
    }

    /// Whether the layers above have a message or a call of the library's to take.
    #[inline]
    pub fn has_deliveries(&self) -> bool {
        !self.with_messages.is_empty() || !self.staged.is_empty()
    }

    pub fn add_peer(&mut self, peer: PeerKey, identity: &Identity, draining: bool) {
        let mut channel = RpcChannel::new(identity);
        if draining {
            channel.callee.drain();
        }
        channel.caller.reserves_a_slot = self.reserves_a_slot;
        self.channels.insert(
            peer,
            Entry { channel, in_rotation: false, is_serving: false, awaits_bodies: false, has_timer: false },
        );
    }

    pub fn set_own_key(&mut self, key: PeerKey) {
        self.loopback.key = Some(key);
    }

    pub fn reserves_a_slot(&self) -> bool {
        self.reserves_a_slot
    }

    /// From now on the program's calls leave one slot to each peer for the pieces of staged exports.
    pub fn reserve_a_slot(&mut self) {
        if !std::mem::replace(&mut self.reserves_a_slot, true) {
            for entry in self.channels.values_mut() {
                entry.channel.caller.reserves_a_slot = true;
            }
        }
    }

    /// Fails every call to a peer that has gone, and gives its messages that had arrived.
    pub fn remove_peer(&mut self, peer: &PeerRef, below: &mut Below) -> VecDeque<InboundMessage> {
        let Some(Entry { channel, is_serving, awaits_bodies, .. }) = self.channels.remove(peer.key) else {
            return VecDeque::new();
        };
        if let Some(lane_set) = channel.lane_set() {
            self.by_lane_set.remove(&lane_set);
        }
        self.load.serving -= usize::from(is_serving);
        self.load.awaiting_bodies -= usize::from(awaits_bodies);
        channel.caller.end(
            &channel.callee.late_answers,
            &Error::peer_gone(peer),
            &mut effects(below, &mut self.finished),
        );
        self.complete_finished(below);
        channel.callee.into_messages()
    }

    /// Refuses every request that arrives from now on.
    pub fn drain(&mut self) {
        self.loopback.draining = true;
        for entry in self.channels.values_mut() {
            entry.channel.callee.drain();
        }
    }

    pub fn begin_close(&mut self, below: &mut Below) {
        self.closing = true;
        self.close_packs(NEVER, below);
        let now = below.now;
        for peer in Vec::from_iter(self.channels.keys()) {
            self.step(peer, below, |channel, effects| channel.send_late_answers(now, effects));
        }
    }

    pub fn attach(&mut self, peer: PeerKey, lane_set: LaneSetId, region: Deferred<Region>, below: &mut Below) {
        if let Some(before) = self.channels.get(peer).and_then(|entry| entry.channel.lane_set()) {
            self.detach(before, below);
        }
        self.by_lane_set.insert(lane_set, peer);
        self.step(peer, below, |channel, effects| channel.attach(lane_set, Arc::new(region), effects));
    }

    pub fn detach(&mut self, lane_set: LaneSetId, below: &mut Below) {
        if let Some(peer) = self.by_lane_set.remove(&lane_set) {
            self.step(peer, below, RpcChannel::detach);
            below.base.roster.set_up(peer, false, &mut below.base.ops);
        }
    }

    pub fn detach_all(&mut self, below: &mut Below) {
        while let Some((&lane_set, _)) = self.by_lane_set.first_key_value() {
            self.detach(lane_set, below);
        }
    }

    /// Takes a descriptor of the peer's lane set.
    pub fn on_descriptor(&mut self, peer: PeerKey, descriptor: Descriptor, below: &mut Below) {
        let now = below.now;
        let is_up = self.step(peer, below, |channel, effects| {
            channel.on_descriptor(descriptor, now, effects);
            channel.is_up()
        });
        if let (Some(is_up), Descriptor::Up { .. } | Descriptor::Down { .. }) = (is_up, descriptor) {
            below.base.roster.set_up(peer, is_up, &mut below.base.ops);
        }
    }

    /// Makes `op` a call or a message. False if the peer has gone.
    pub fn call(&mut self, op: OpId, peer: PeerKey, spec: CallSpec, below: &mut Below) -> bool {
        let now = below.now;
        below.base.roster.note_use(peer, now, &mut below.base.agent);
        let Some(deadline) = below.base.ops.get(op).map(|state| state.deadline) else { return false };
        let kind = match spec.purpose {
            Purpose::Message { .. } => OpKind::Send,
            Purpose::Request { .. } | Purpose::Stage | Purpose::Release => OpKind::Call,
        };
        let call = if self.loopback.is(peer) {
            Some(self.call_self(op, peer, spec, deadline, below))
        } else {
            self.step(peer, below, |channel, effects| {
                channel.caller.call(channel.slots.as_ref(), op, spec, deadline, now, effects)
            })
        };
        let Some(call) = call else { return false };
        below.base.ops.assign(op, kind(peer, call));
        true
    }

    #[inline(never)]
    fn call_self(&mut self, op: OpId, own: PeerKey, spec: CallSpec, deadline: Micros, below: &mut Below) -> CallId {
        let had_requests = self.loopback.has_requests();
        let (call, staged) = self.loopback.call(op, spec, deadline, &mut self.finished);
        self.staged.extend(staged.map(|body| (own, call, body)));
        if !had_requests && self.loopback.has_requests() && !self.load.with_requests.contains(&own) {
            self.load.with_requests.push_back(own);
        }
        if self.loopback.peek_message().is_some() {
            self.with_messages.push_back(own);
        }
        self.complete_finished(below);
        call
    }

    pub fn abort_call(&mut self, op: OpId, peer: PeerKey, call: CallId, mut error: Error, below: &mut Below) {
        let may_have_run = if self.loopback.is(peer) {
            // The message behind it may be one that a receive waits for.
            self.with_messages.push_back(peer);
            Some(self.loopback.abort(call))
        } else {
            self.step(peer, below, |channel, effects| channel.caller.abort(channel.slots.as_ref(), call, op, effects))
        };
        error.may_have_run |= may_have_run.unwrap_or(true);
        below.base.ops.complete(op, Err(error));
    }

    /// Only a fetch into the program's own buffer has to wait for the agent.
    pub fn abort_fetch(op: OpId, transfer: TransferId, error: Error, below: &mut Below) {
        below.rma.queue.stop(transfer, &mut below.base.agent);
        let lent = below.base.ops.get(op).is_some_and(|state| state.memory.is_some());
        below.base.ops.abort(op, error, lent, below.now);
    }

    fn complete_finished(&mut self, below: &mut Below) {
        while let Some((op, result)) = self.finished.pop_front() {
            match result {
                Ok(reply) => self.on_reply(op, reply, below),
                Err(error) => below.base.ops.complete(op, Err(error)),
            }
        }
    }

    fn on_reply(&mut self, op: OpId, reply: Reply, below: &mut Below) {
        let Some(state) = below.base.ops.get_mut(op) else { return };
        // A notify holds the memory that was written, which is no place for a reply.
        let (peer, into) = match (&state.kind, &mut state.memory) {
            (&OpKind::Call(peer, _), Some(LocalMemory::Pooled(into))) => (peer, Some(into)),
            (&OpKind::Call(peer, _) | &OpKind::Send(peer, _), _) => (peer, None),
            _ => return,
        };
        match (reply, into) {
            (Reply::Local(body, slot), None) => {
                below.base.ops.complete(op, Ok(Output::Reply(body, slot.map(|slot| LentSlot { peer, slot }))));
            }
            (Reply::Local(body, slot), Some(into)) => {
                let result = prefix_for(body.len(), into).map(|filled| {
                    filled.write_at(0, &body);
                    *into = filled;
                    Output::Nothing
                });
                below.base.ops.complete(op, result);
                if let Some(slot) = slot {
                    self.release(&body, LentSlot { peer, slot }, below);
                }
            }
            (Reply::Remote(call, remote), into) => {
                let room = match into {
                    Some(into) => prefix_for(remote.len, into),
                    None => alloc_body(&below.base.pool, remote.len),
                };
                state.may_have_run = true;
                match room {
                    Ok(into) => self.fetch_reply(op, peer, call, remote, into, below),
                    Err(error) => {
                        below.base.ops.complete(op, Err(error));
                        self.send_receipt(peer, call, below);
                    }
                }
            }
        }
    }

    #[inline(never)]
    fn fetch_reply(
        &mut self,
        op: OpId,
        peer: PeerKey,
        call: CallId,
        body: RemoteBody,
        into: Extent,
        below: &mut Below,
    ) {
        let Some(entry) = self.channels.get(peer) else {
            return below.base.ops.complete(op, Err(Error::peer_gone("the callee")));
        };
        let transfer = below.rma.fetch(entry.channel.peer, body.token, into, below.base);
        self.fetches.insert(transfer, Fetch::Reply(peer, call, op));
        below.base.ops.assign(op, OpKind::FetchReply(peer, transfer));
    }

    pub fn on_fetched(&mut self, transfer: TransferId, result: Result<Extent, Error>, below: &mut Below) {
        match self.fetches.remove(&transfer) {
            Some(Fetch::Request(peer, call)) if !self.closing => {
                let body = result.ok().map(Body::Pooled);
                self.step(peer, below, |channel, effects| {
                    channel.callee.on_fetched(channel.slots.as_ref(), call, body, effects);
                });
            }
            Some(Fetch::Reply(peer, call, op)) => {
                self.send_receipt(peer, call, below);
                let Some(state) = below.base.ops.get_mut(op) else { return };
                let result = match (result, &mut state.memory) {
                    // The callee frees a reply that has not been fetched only when it closes.
                    (Err(error), _) if error.kind == ErrorKind::Revoked => Err(Error::peer_gone("the callee")),
                    (Err(error), _) => Err(state.pending_error.take().map_or(error, |pending| *pending)),
                    (Ok(filled), Some(into)) => {
                        *into = LocalMemory::Pooled(filled);
                        Ok(Output::Nothing)
                    }
                    (Ok(filled), None) => Ok(Output::Reply(Body::Pooled(filled), None)),
                };
                below.base.ops.complete(op, result);
            }
            _ => {}
        }
    }

    fn send_receipt(&mut self, peer: PeerKey, call: CallId, below: &mut Below) {
        let now = below.now;
        self.step(peer, below, |channel, effects| {
            channel.caller.send_receipt(channel.slots.as_ref(), call, now, effects)
        });
    }

    /// Gives back the slot that a reply's body lies in, unless its region has been replaced since.
    pub fn release(&mut self, body: &Body, lent: LentSlot, below: &mut Below) {
        let now = below.now;
        self.step(lent.peer, below, |channel, effects| {
            if let Some(slots) = channel.slots.as_ref().filter(|slots| slots.holds(body)) {
                channel.caller.release(slots, lent.slot, now, effects);
            }
        });
    }

    /// The next request of any peer. [`Self::answer`] must follow.
    pub fn next_request(&mut self, below: &mut Below) -> Option<(PeerKey, Incoming)> {
        let now = below.now;
        loop {
            let peer = self.load.with_requests.pop_front()?;
            if self.loopback.is(peer) {
                let request = self.loopback.next_request(now, &mut self.finished);
                self.load.with_requests.extend(self.loopback.has_requests().then_some(peer));
                self.complete_finished(below);
                let Some(request) = request else { continue };
                return Some((peer, request));
            }
            let Some(entry) = self.channels.get_mut(peer) else { continue };
            entry.in_rotation = false;
            let request = self.step(peer, below, |channel, effects| {
                channel.callee.next_request(channel.slots.as_ref(), now, effects)
            });
            if let Some(request) = request.flatten() {
                return Some((peer, request));
            }
        }
    }

    /// Room for a reply of `len` bytes, to fill and pass to [`Self::answer`].
    pub fn reserve(&mut self, peer: PeerKey, call: CallId, len: usize, pool: &Pool) -> Result<Body, Error> {
        match self.channels.get_mut(peer) {
            Some(Entry { channel, .. }) => channel.callee.reserve(channel.slots.as_ref(), call, len, pool),
            None => Body::with_len(pool, len),
        }
    }

    pub fn answer(&mut self, peer: PeerKey, call: CallId, answer: Answer, below: &mut Below) {
        if self.loopback.is(peer) {
            self.loopback.answer(call, answer, &mut self.finished);
            return self.complete_finished(below);
        }
        self.step(peer, below, |channel, effects| channel.callee.answer(channel.slots.as_ref(), call, answer, effects));
    }

    /// The next call to the library itself. [`Self::answer`] must follow.
    #[inline]
    pub fn next_staged(&mut self) -> Option<(PeerKey, CallId, Body)> {
        self.staged.pop_front()
    }

    pub fn pop_peer_with_messages(&mut self) -> Option<PeerKey> {
        self.with_messages.pop_front()
    }

    /// The peer's next message in order.
    pub fn peek_message(&self, peer: PeerKey) -> Option<&InboundMessage> {
        if self.loopback.is(peer) {
            return self.loopback.peek_message();
        }
        self.channels.get(peer)?.channel.callee.peek_message()
    }

    /// Taking a message in acknowledges it. That can set off nothing else, so this needs no [`Self::step`].
    pub fn take_message(&mut self, peer: PeerKey, below: &mut Below) -> Option<InboundMessage> {
        if self.loopback.is(peer) {
            let (send, message) = self.loopback.take_message()?;
            below.base.ops.complete(send, Ok(Output::Nothing));
            return Some(message);
        }
        let channel = &mut self.channels.get_mut(peer)?.channel;
        channel.callee.take_message(channel.slots.as_ref(), &mut effects(below, &mut self.finished))
    }

    /// Tells a peer why we take no more of its messages or, with `None`, that we take them again.
    pub fn send_backpressure(&mut self, peer: PeerKey, cause: Option<Backpressure>, below: &mut Below) {
        let now = below.now;
        self.step(peer, below, |channel, effects| {
            channel.caller.send_backpressure(channel.slots.as_ref(), cause, now, effects);
        });
    }
}

fn effects<'a>(below: &'a mut Below, finished: &'a mut VecDeque<(OpId, Result<Reply, Error>)>) -> Effects<'a> {
    Effects { agent: &mut below.base.agent, pool: &below.base.pool, exports: &mut below.rma.exports, finished }
}

/// The part of the program's buffer that a reply of `len` bytes fills.
fn prefix_for(len: usize, into: &Extent) -> Result<Extent, Error> {
    if len > into.size() {
        let message = format!("the reply has {len} bytes, and the buffer for it {}", into.size());
        return Err(Error::new(ErrorKind::OutOfRange, message).ran(true));
    }
    Ok(into.slice(0..len))
}
