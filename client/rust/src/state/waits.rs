//! Operations in progress: what each waits for, and until when.
//!
//! Timing out and cancelling are one thing, giving up. An operation that has lent the
//! program's memory to the agent does not end then, but when the agent gives it back.
//! If that takes too long it ends as `Unfenced`, without the memory.

use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Duration;

use laneway_ipc::SlotIndex;
use laneway_ipc::bulk::{Token, TransferId};
use laneway_ipc::message::{Identity, Incarnation};

use super::moving::{Local, Moving};
use super::peers::peer_gone;
use super::{Pattern, PeerKey, State, micros};
use crate::blocking::is_nobody;
use crate::bulk::Contact;
use crate::bulk::exports::{Guard, Rights};
use crate::bulk::pool::Extent;
use crate::calls::{Body, CallId, Letter, Micros, NEVER, Order, Purpose, Source};
use crate::{Error, ErrorKind};

/// How long the agent has to give memory back. It uses force well before this.
const FENCE_PATIENCE: Micros = 2_000_000;

slotmap::new_key_type! {
    pub struct Ticket;
}

pub enum Goal {
    Joined,
    Rank {
        role: String,
        rank: u32,
    },
    Incarnation(Incarnation),
    Drained,
    /// The agent has none of our memory.
    Released,
    /// The id is set once the call has started.
    Call(PeerKey, Option<CallId>),
    /// The call has run, and its reply is being fetched.
    Reply(PeerKey, TransferId),
    Message(Pattern),
    Transfer(Box<Moving>),
    Revoked,
}

#[derive(Debug)]
pub enum Value {
    Nothing,
    Peer(PeerKey, Arc<Identity>),
    /// With its slot, if that is lent.
    Reply(Body, Option<(PeerKey, SlotIndex)>),
    Message(PeerKey, Arc<Identity>, Letter),
    Memory(Local),
}

pub(super) struct Wait {
    pub goal: Goal,
    timeout: Duration,
    /// The operation's own deadline, and when it is next looked at, which may be sooner or later.
    pub deadline: Micros,
    alarm: Micros,
    /// The program's, which goes back with the result.
    pub memory: Option<Local>,
    /// Why it will fail, once the agent has given the memory back.
    pub doom: Option<Error>,
    /// Part of it has had its effect.
    pub touched: bool,
    waker: Option<Waker>,
    result: Option<Result<Value, Error>>,
    /// Nobody will take the result.
    discarded: bool,
}

impl State {
    /// Starts an operation. `timeout` defaults to the transport's.
    pub fn start(&mut self, goal: Goal, timeout: Option<Duration>, memory: Option<Local>, now: Micros) -> Ticket {
        let timeout = timeout.unwrap_or(self.config.request_timeout);
        let deadline = now.saturating_add(micros(timeout));
        let is_condition =
            matches!(goal, Goal::Joined | Goal::Rank { .. } | Goal::Incarnation(_) | Goal::Drained | Goal::Released);
        let (doom, touched, waker, result, discarded) = Default::default();
        let ticket = self.waits.insert(Wait {
            goal,
            timeout,
            deadline,
            alarm: NEVER,
            memory,
            doom,
            touched,
            waker,
            result,
            discarded,
        });
        self.conditions.extend(is_condition.then_some(ticket));
        self.set_alarm(ticket, deadline);
        ticket
    }

    /// An operation that has failed before it began.
    pub fn refuse(&mut self, error: Error, memory: Option<Local>, now: Micros) -> Ticket {
        let ticket = self.start(Goal::Revoked, Some(Duration::MAX), memory, now);
        self.finish(ticket, Err(error));
        ticket
    }

    pub(super) fn set_alarm(&mut self, ticket: Ticket, time: Micros) {
        let Some(wait) = self.waits.get_mut(ticket) else { return };
        self.deadlines.set(ticket, std::mem::replace(&mut wait.alarm, time), time);
        self.wake_driver_by(time);
    }

    pub(super) fn pending(&mut self, ticket: Ticket) -> Option<&mut Wait> {
        self.waits.get_mut(ticket).filter(|wait| wait.result.is_none())
    }

    /// Starts a call or a message. A reply goes to `into`, if that is given.
    pub fn call(
        &mut self,
        (key, identity): (PeerKey, &Identity),
        (purpose, body): (Purpose, Source<'_>),
        into: Option<Extent>,
        timeout: Option<Duration>,
        now: Micros,
    ) -> Ticket {
        let ticket = self.start(Goal::Call(key, None), timeout, into.map(Local::Pooled), now);
        if !self.place_call(ticket, key, purpose, body, now) {
            self.finish(ticket, Err(self.closed.clone().unwrap_or_else(|| peer_gone(identity))));
        }
        ticket
    }

    /// False if the peer is gone.
    pub(super) fn place_call(
        &mut self,
        ticket: Ticket,
        key: PeerKey,
        purpose: Purpose,
        body: Source<'_>,
        now: Micros,
    ) -> bool {
        self.note_use(key, now);
        let (Some(peer), Some(wait)) = (self.peers.get_mut(key), self.waits.get_mut(ticket)) else { return false };
        let id =
            peer.conversation.call(ticket, Order { purpose, body, deadline: wait.deadline }, now, &mut self.effects);
        wait.goal = Goal::Call(key, Some(id));
        true
    }

    pub fn export(&mut self, memory: Extent, rights: Rights) -> Result<Guard, Error> {
        self.closed.clone().map_or(Ok(()), Err)?;
        self.wake_driver_by(rights.expires);
        self.effects.exports.add(memory, rights, false, &mut self.effects.descriptors)
    }

    pub fn unexport(&mut self, token: Token) {
        self.effects.exports.revoke(token, None, &mut self.effects.descriptors);
    }

    pub fn revoke(&mut self, token: Token, memory: Local, timeout: Option<Duration>, now: Micros) -> Ticket {
        let ticket = self.start(Goal::Revoked, timeout, Some(memory), now);
        self.effects.exports.revoke(token, Some(ticket), &mut self.effects.descriptors);
        if let Some(error) = self.closed.clone() {
            self.settle(now);
            self.declare_unfenced(ticket, &error);
        }
        ticket
    }

    pub(super) fn finish(&mut self, ticket: Ticket, result: Result<Value, Error>) {
        let Some(wait) = self.pending(ticket) else { return };
        wait.result = Some(match (result, wait.memory.take()) {
            (Ok(_), Some(memory)) => Ok(Value::Memory(memory)),
            (Ok(value), None) => Ok(value),
            (Err(error), memory) => Err(error.also_ran(wait.touched).with_memory(memory)),
        });
        let (waker, discarded) = (wait.waker.take(), wait.discarded);
        self.wakers.extend(waker);
        self.set_alarm(ticket, NEVER);
        self.forgotten.extend(discarded.then_some(ticket));
    }

    pub(super) fn settle_conditions(&mut self) {
        let mut conditions = std::mem::take(&mut self.conditions);
        conditions.retain(|&ticket| {
            let Some(wait) = self.waits.get(ticket).filter(|wait| wait.result.is_none()) else { return false };
            self.outcome(&wait.goal).map(|result| self.finish(ticket, result)).is_none()
        });
        self.conditions = conditions;
    }

    fn outcome(&self, goal: &Goal) -> Option<Result<Value, Error>> {
        if let Some(error) = &self.closed {
            return Some(Err(error.clone()));
        }
        let found = |(key, identity): (PeerKey, &Arc<Identity>)| Ok(Value::Peer(key, identity.clone()));
        let met = |condition: bool| condition.then_some(Ok(Value::Nothing));
        match goal {
            Goal::Joined => met(self.grant.is_some()),
            Goal::Rank { role, .. } if !self.config.roles.iter().any(|known| known.name == *role) => {
                let known: Vec<_> = self.config.roles.iter().map(|role| &role.name).collect();
                let message = format!(
                    "this member's role is not connected to a role {role:?}, only to {known:?}; \
                     see connectsTo in the Transport"
                );
                Some(Err(Error::new(ErrorKind::Denied, message)))
            }
            Goal::Rank { role, rank } => {
                self.ready_peers().find(|(_, peer)| peer.role == *role && peer.rank == *rank).map(found)
            }
            Goal::Incarnation(id) if self.gone.contains(id) => Some(Err(peer_gone(&format_args!("member {id}")))),
            Goal::Incarnation(id) => self.ready_peers().find(|(_, peer)| peer.incarnation == *id).map(found),
            Goal::Drained => met(self.peers.values().all(|peer| !peer.conversation.is_serving())),
            Goal::Released => {
                met(self.contact == Contact::None || (self.transfers.is_empty() && self.effects.exports.is_empty()))
            }
            _ => None,
        }
    }

    pub(super) fn expire(&mut self, now: Micros) {
        self.settle(now);
        while let Some(ticket) = self.deadlines.due(now, self.waits.iter().map(|(ticket, wait)| (ticket, wait.alarm))) {
            self.set_alarm(ticket, NEVER);
            let wait = &self.waits[ticket];
            let timed_out = || {
                let message = format!("timed out after {:?}: {}", wait.timeout, self.holdup(&wait.goal));
                Error::new(ErrorKind::Timeout, message)
            };
            match (&wait.doom, &wait.goal) {
                (Some(doom), _) => self.declare_unfenced(ticket, &doom.clone()),
                (None, Goal::Revoked) => self.declare_unfenced(ticket, &timed_out()),
                (None, _) if now < wait.deadline => self.check_owner(ticket, now),
                (None, _) => self.give_up(ticket, timed_out(), now),
            }
            self.settle(now);
        }
    }

    /// What a wait is held up by, and where to look.
    fn holdup(&self, goal: &Goal) -> String {
        const ADVICE: &str = "`laneway status` tells why";
        let by_id = |id| self.by_incarnation.get(id).and_then(|&key| self.peers.get(key));
        let peer = match goal {
            _ if self.contact != Contact::Connected => return self.stalled.clone(),
            Goal::Joined => return self.stalled.clone(),
            Goal::Drained => return "handlers still hold requests, or callers have yet to fetch their replies".into(),
            Goal::Released | Goal::Revoked => return "the agent does not answer".into(),
            Goal::Message(_) => return "no matching message has come".into(),
            Goal::Call(key, _) | Goal::Reply(key, _) => self.peers.get(*key),
            Goal::Incarnation(id) => by_id(id),
            Goal::Transfer(moving) => by_id(&moving.target.peer),
            Goal::Rank { role, rank } => {
                self.peers.values().find(|peer| peer.identity.role == *role && peer.identity.rank == *rank)
            }
        };
        match (peer, goal) {
            (None, Goal::Rank { role, rank }) => {
                format!("{role}-{rank} has not joined, or is not paired with us; {ADVICE}")
            }
            (None, _) => format!("the peer has not joined; {ADVICE}"),
            (Some(peer), _) if !peer.conversation.is_up() => format!("no lane to {} is ready; {ADVICE}", peer.identity),
            (Some(peer), Goal::Call(..)) => format!("{} did not answer", peer.identity),
            (Some(peer), Goal::Reply(..) | Goal::Transfer(_)) => {
                format!("the transfer with {} has not finished", peer.identity)
            }
            (Some(peer), _) => format!("{} is {:?}, not Ready", peer.identity, peer.phase),
        }
    }

    pub(super) fn give_up(&mut self, ticket: Ticket, error: Error, now: Micros) {
        let Some(wait) = self.waits.get_mut(ticket).filter(|wait| wait.result.is_none() && wait.doom.is_none()) else {
            return;
        };
        let (out, pooled) = (&mut self.effects.descriptors, matches!(wait.memory, Some(Local::Pooled(_))));
        let lent = match &wait.goal {
            &Goal::Call(key, Some(id)) => {
                wait.touched |= self
                    .peers
                    .get_mut(key)
                    .is_none_or(|peer| peer.conversation.abandon(id, &ticket, &mut self.effects));
                false
            }
            Goal::Reply(_, id) => {
                self.transfers.stop(*id, out);
                pooled
            }
            Goal::Transfer(moving) => {
                moving.parts().for_each(|id| self.transfers.stop(id, out));
                moving.parts().next().is_some()
            }
            // It cannot be undone, and the memory is not free before it is done.
            Goal::Revoked => return,
            Goal::Message(_) => {
                self.mail.withdraw(ticket);
                false
            }
            _ => false,
        };
        if lent {
            wait.doom = Some(error);
            self.set_alarm(ticket, now + FENCE_PATIENCE);
        } else {
            self.finish(ticket, Err(error));
        }
    }

    pub(super) fn give_up_all(&mut self, error: &Error, now: Micros) {
        self.settle(now);
        self.waits.keys().collect::<Vec<_>>().into_iter().for_each(|ticket| self.give_up(ticket, error.clone(), now));
    }

    /// Ends an operation without waiting any longer for the agent.
    pub(super) fn declare_unfenced(&mut self, ticket: Ticket, cause: &Error) {
        let Some(wait) = self.pending(ticket) else { return };
        // Ordinary memory is only ever copied, so the agent never had it.
        let error = match wait.memory.take_if(|memory| matches!(memory, Local::Pooled(_))) {
            Some(_) => {
                let message =
                    format!("the agent has not confirmed that the memory is free, so it stays lent ({cause})");
                Error::new(ErrorKind::Unfenced, message)
            }
            None => cause.clone(),
        };
        self.finish(ticket, Err(error.ran(true)));
    }

    pub fn cancel(&mut self, ticket: Ticket, now: Micros) {
        self.give_up(ticket, Error::new(ErrorKind::Cancelled, "the operation was cancelled"), now);
    }

    /// Whether anybody has left a waker.
    pub fn has_sleepers(&self) -> bool {
        !self.servers.is_empty()
            || self.subscribers.values().any(|subscriber| subscriber.waker.is_some())
            || self.waits.values().any(|wait| wait.waker.is_some())
    }

    /// Tells whether it succeeded.
    pub fn poll_ended(&mut self, ticket: Ticket, waker: &Waker) -> Poll<bool> {
        match self.waits.get_mut(ticket) {
            Some(Wait { result: Some(result), .. }) => Poll::Ready(result.is_ok()),
            Some(wait) => {
                if !is_nobody(waker) {
                    wait.waker = Some(waker.clone());
                }
                Poll::Pending
            }
            None => Poll::Ready(false),
        }
    }

    /// Gives the result once, and forgets the operation.
    pub fn poll(&mut self, ticket: Ticket, waker: &Waker) -> Poll<Result<Value, Error>> {
        self.poll_ended(ticket, waker).map(|_| {
            self.waits.remove(ticket).and_then(|wait| wait.result).unwrap_or_else(|| {
                let why = self.closed.clone();
                Err(why.unwrap_or_else(|| Error::new(ErrorKind::Cancelled, "the result was taken")).ran(true))
            })
        })
    }

    /// For an operation whose result nobody will take.
    pub fn discard(&mut self, ticket: Ticket, now: Micros) {
        self.cancel(ticket, now);
        self.detach(ticket, now);
    }

    /// The same, but it runs to its end.
    pub fn detach(&mut self, ticket: Ticket, now: Micros) {
        match self.pending(ticket) {
            Some(wait) => wait.discarded = true,
            None => self.forget(ticket, now),
        }
    }

    pub(super) fn forget(&mut self, ticket: Ticket, now: Micros) {
        match self.waits.remove(ticket).and_then(|wait| wait.result) {
            Some(Ok(Value::Reply(body, Some(loan)))) => self.release(&body, loan, now),
            Some(Ok(Value::Message(key, identity, letter))) => self.put_back(key, identity, letter),
            _ => {}
        }
    }

    pub fn release(&mut self, body: &Body, (key, slot): (PeerKey, SlotIndex), now: Micros) {
        if let Some(peer) = self.peers.get_mut(key) {
            peer.conversation.release(body, slot, now, &mut self.effects);
        }
    }
}
