//! Operations in progress: what each waits for, and until when.

use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Duration;

use laneway_ipc::message::{Identity, Incarnation};

use super::{PeerKey, State, micros};
use crate::calls::{CallId, Delivery, Micros, NEVER, peer_gone};
use crate::{Error, ErrorKind};

slotmap::new_key_type! {
    pub(crate) struct Ticket;
}

pub(crate) enum Goal {
    Joined,
    Rank {
        role: String,
        rank: u32,
    },
    Incarnation(Incarnation),
    Drained,
    /// The id is set once the call has started.
    Call(PeerKey, Option<CallId>),
}

pub(crate) enum Value {
    Nothing,
    Peer(PeerKey, Arc<Identity>),
    Reply(PeerKey, Delivery),
}

pub(super) struct Wait {
    goal: Goal,
    timeout: Duration,
    deadline: Micros,
    waker: Option<Waker>,
    result: Option<Result<Value, Error>>,
}

impl State {
    /// Starts an operation. `timeout` defaults to the transport's.
    pub fn start(&mut self, goal: Goal, timeout: Option<Duration>, now: Micros) -> Ticket {
        let timeout = timeout.unwrap_or(self.terms.request_timeout);
        let deadline = now.saturating_add(micros(timeout));
        let is_call = matches!(goal, Goal::Call(..));
        let ticket = self.waits.insert(Wait { goal, timeout, deadline, waker: None, result: None });
        if !is_call {
            self.conditions.push(ticket);
        }
        if deadline != NEVER {
            self.deadlines.insert((deadline, ticket));
            self.wake_driver_by(deadline);
        }
        ticket
    }

    pub fn call(
        &mut self,
        (key, identity): (PeerKey, &Identity),
        op: u32,
        parts: &[&[u8]],
        timeout: Option<Duration>,
        now: Micros,
    ) -> Ticket {
        let ticket = self.start(Goal::Call(key, None), timeout, now);
        self.note_use(key, now);
        let wait = &mut self.waits[ticket];
        match self.peers.get_mut(key) {
            Some(peer) => {
                let id = peer.conversation.call(ticket, op, parts, wait.deadline, now, &mut self.effects);
                wait.goal = Goal::Call(key, Some(id));
            }
            None => self.finish(ticket, Err(self.closed.clone().unwrap_or_else(|| peer_gone(identity)))),
        }
        ticket
    }

    fn finish(&mut self, ticket: Ticket, result: Result<Value, Error>) {
        let Some(wait) = self.waits.get_mut(ticket).filter(|wait| wait.result.is_none()) else { return };
        self.deadlines.remove(&(wait.deadline, ticket));
        self.wakers.extend(wait.waker.take());
        wait.result = Some(result);
    }

    pub fn settle_waits(&mut self) {
        let mut finished = std::mem::take(&mut self.effects.finished);
        for (ticket, result) in finished.drain(..) {
            if let Some(&Wait { goal: Goal::Call(key, _), .. }) = self.waits.get(ticket) {
                self.finish(ticket, result.map(|delivery| Value::Reply(key, delivery)));
            }
        }
        self.effects.finished = finished;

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
        match goal {
            Goal::Joined => self.grant.as_ref().map(|_| Ok(Value::Nothing)),
            Goal::Rank { role, .. } if !self.terms.roles.iter().any(|known| known.name == *role) => {
                let known: Vec<_> = self.terms.roles.iter().map(|role| &role.name).collect();
                let message = format!(
                    "this member's role is not connected to a role {role:?}, only to {known:?}; \
                     see connectsTo in the Transport"
                );
                Some(Err(Error::new(ErrorKind::Denied, message)))
            }
            Goal::Rank { role, rank } => {
                self.ready_peers().find(|(_, peer)| peer.role == *role && peer.rank == *rank).map(found)
            }
            Goal::Incarnation(id) if self.gone.contains(id) => {
                Some(Err(Error::new(ErrorKind::PeerGone, format!("member {id} is gone"))))
            }
            Goal::Incarnation(id) => self.ready_peers().find(|(_, peer)| peer.incarnation == *id).map(found),
            Goal::Drained => {
                self.peers.values().all(|peer| !peer.conversation.is_serving()).then_some(Ok(Value::Nothing))
            }
            Goal::Call(..) => None,
        }
    }

    pub(super) fn expire(&mut self, now: Micros) {
        self.settle_waits();
        while let Some(&(deadline, ticket)) = self.deadlines.first()
            && deadline <= now
        {
            self.deadlines.pop_first();
            let Some(wait) = self.waits.get(ticket) else { continue };
            let message = format!("timed out after {:?}: {}", wait.timeout, self.holdup(&wait.goal));
            self.give_up(ticket, Error::new(ErrorKind::Timeout, message));
        }
    }

    /// What a wait is held up by, and where to look.
    fn holdup(&self, goal: &Goal) -> String {
        const ADVICE: &str = "`laneway status` tells why";
        let peer = match goal {
            _ if self.channel.is_none() => return self.stalled.clone(),
            Goal::Joined => return self.stalled.clone(),
            Goal::Drained => return "handlers still hold requests".into(),
            Goal::Call(key, _) => self.peers.get(*key),
            Goal::Incarnation(id) => self.by_incarnation.get(id).and_then(|&key| self.peers.get(key)),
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
            (Some(peer), _) => format!("{} is {:?}, not Ready", peer.identity, peer.phase),
        }
    }

    fn give_up(&mut self, ticket: Ticket, error: Error) {
        let mut may_have_run = false;
        if let Some(&Wait { goal: Goal::Call(key, Some(id)), result: None, .. }) = self.waits.get(ticket)
            && let Some(peer) = self.peers.get_mut(key)
        {
            may_have_run = peer.conversation.abandon(id, &mut self.effects);
        }
        self.finish(ticket, Err(error.ran(may_have_run)));
    }

    pub fn cancel(&mut self, ticket: Ticket) {
        self.give_up(ticket, Error::new(ErrorKind::Cancelled, "the operation was cancelled"));
    }

    pub fn is_done(&self, ticket: Ticket) -> bool {
        self.waits.get(ticket).is_none_or(|wait| wait.result.is_some())
    }

    /// Gives the result once, and forgets the operation.
    pub fn poll(&mut self, ticket: Ticket, waker: &Waker) -> Poll<Result<Value, Error>> {
        if let Some(wait) = self.waits.get_mut(ticket).filter(|wait| wait.result.is_none()) {
            wait.waker = Some(waker.clone());
            return Poll::Pending;
        }
        let result = self.waits.remove(ticket).and_then(|wait| wait.result);
        Poll::Ready(result.unwrap_or_else(|| Err(Error::new(ErrorKind::Cancelled, "the result was taken").ran(true))))
    }

    /// For an operation whose result nobody will take.
    pub fn discard(&mut self, ticket: Ticket, now: Micros) {
        self.cancel(ticket);
        if let Some(Wait { result: Some(Ok(Value::Reply(key, delivery))), .. }) = self.waits.remove(ticket) {
            self.release(key, &delivery, now);
        }
    }

    pub fn release(&mut self, key: PeerKey, delivery: &Delivery, now: Micros) {
        if let Some(peer) = self.peers.get_mut(key) {
            peer.conversation.release(delivery, now, &mut self.effects);
        }
    }
}
