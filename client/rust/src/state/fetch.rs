//! The ends of calls and transfers, and fetching the bodies that did not fit their slots.

use laneway_ipc::bulk::{Direction, RegistrationError, Status, TransferId};
use laneway_ipc::message::Incarnation;

use super::peers::peer_gone;
use super::{Goal, Local, PeerKey, State, Ticket, Value};
use crate::bulk::pool::Extent;
use crate::bulk::transfers::{Ended, Load, Target};
use crate::calls::body::room;
use crate::calls::{Body, CallId, Delivery, Far, Micros};
use crate::{Error, ErrorKind};

/// What a transfer is for.
#[derive(Clone, Copy)]
pub(super) enum Errand {
    /// A read or write of the program's, or a part of one.
    Part(Ticket),
    Request(PeerKey, CallId),
    Reply(PeerKey, CallId, Ticket),
}

fn too_small(len: usize, into: &Extent) -> Error {
    let message = format!("the reply has {len} bytes, and the buffer for it {}", into.size());
    Error::new(ErrorKind::OutOfRange, message).ran(true)
}

impl State {
    fn fetch(&mut self, errand: Errand, peer: Incarnation, far: Far, into: Extent) -> TransferId {
        let target = Target { peer, token: far.token, direction: Direction::Read, overflow: true };
        self.transfers.start(errand, target, Load::whole(into), &mut self.effects.descriptors)
    }

    /// Starts the fetches that a peer's requests and messages are ready for.
    pub(super) fn fetch_requests(&mut self, key: PeerKey) {
        while let Some(peer) = self.peers.get_mut(key).filter(|_| !self.recalled)
            && let Some((id, far)) = peer.conversation.next_fetch()
        {
            let incarnation = peer.identity.incarnation;
            match room(&self.effects.pool, far.len) {
                Ok(into) => _ = self.fetch(Errand::Request(key, id), incarnation, far, into),
                Err(_) => peer.conversation.request_fetched(id, None, &mut self.effects),
            }
        }
    }

    pub(super) fn on_call_finished(&mut self, ticket: Ticket, result: Result<Delivery, Error>, now: Micros) {
        let Some(wait) = self.waits.get_mut(ticket) else { return };
        let Goal::Call(key, _) = wait.goal else { return };
        // A notify hands back the memory that was written, and has no use for its reply.
        let into = match &mut wait.memory {
            Some(Local::Pooled(into)) if !wait.touched => Some(into),
            _ => None,
        };
        let result = match (result, into) {
            (Err(error), _) => Err(error),
            (Ok(Delivery::Here(body, slot)), None) => Ok(Value::Reply(body, slot.map(|slot| (key, slot)))),
            (Ok(Delivery::Here(body, slot)), Some(into)) => {
                let fits = (body.len() <= into.size()).then(|| {
                    *into = into.slice(0..body.len());
                    into.bytes_mut().copy_from_slice(&body);
                    Value::Nothing
                });
                let result = fits.ok_or_else(|| too_small(body.len(), into));
                slot.into_iter().for_each(|slot| self.release(&body, (key, slot), now));
                result
            }
            (Ok(Delivery::Far(id, far)), into) => {
                let into = match into {
                    Some(into) if far.len > into.size() => Err(too_small(far.len, into)),
                    Some(into) => Ok(into.slice(0..far.len)),
                    None => room(&self.effects.pool, far.len),
                };
                wait.touched = true;
                match (into, self.peers.get_mut(key)) {
                    (Ok(into), Some(peer)) => {
                        let peer = peer.identity.incarnation;
                        let transfer = self.fetch(Errand::Reply(key, id, ticket), peer, far, into);
                        return self.waits[ticket].goal = Goal::Reply(key, transfer);
                    }
                    (Err(error), Some(peer)) => {
                        peer.conversation.reply_fetched(id, now, &mut self.effects);
                        Err(error)
                    }
                    (_, None) => Err(peer_gone(&"the callee")),
                }
            }
        };
        self.finish(ticket, result);
    }

    pub(super) fn on_transfer_ended(&mut self, ended: Ended<Errand>, now: Micros) {
        let outcome = self.outcome_of(ended.target, ended.status);
        match ended.owner {
            Errand::Part(ticket) => self.on_part_ended(ticket, ended, outcome, now),
            Errand::Request(..) if self.recalled => {}
            Errand::Request(key, id) => {
                let body = outcome.ok().map(|()| Body::Pooled(ended.memory));
                self.update(key, |peer, effects| peer.conversation.request_fetched(id, body, effects));
                self.wake_draining_servers();
            }
            Errand::Reply(key, id, ticket) => {
                self.update(key, |peer, effects| peer.conversation.reply_fetched(id, now, effects));
                let Some(wait) = self.pending(ticket) else { return };
                let result = match (outcome, &mut wait.memory) {
                    // The callee frees a reply that has not been fetched only when it closes.
                    (Err(error), _) if error.kind() == ErrorKind::Revoked => Err(peer_gone(&"the callee")),
                    (Err(error), _) => Err(wait.doom.take().unwrap_or(error)),
                    (Ok(()), Some(into)) => {
                        *into = Local::Pooled(ended.memory);
                        Ok(Value::Nothing)
                    }
                    (Ok(()), None) => Ok(Value::Reply(Body::Pooled(ended.memory), None)),
                };
                self.finish(ticket, result);
            }
        }
    }

    fn outcome_of(&self, target: Target, status: Status) -> Result<(), Error> {
        if status == Status::Done {
            return Ok(());
        }
        let known = self.by_incarnation.get(&target.peer).and_then(|&key| self.peers.get(key));
        let owner = known.map_or_else(|| format!("member {}", target.peer), |peer| peer.identity.to_string());
        let (kind, message) = match status {
            Status::Done | Status::Stopped if self.gone.contains(&target.peer) => return Err(peer_gone(&owner)),
            Status::Done | Status::Stopped => (ErrorKind::Cancelled, "the transfer was stopped".into()),
            Status::Revoked => (ErrorKind::Revoked, format!("{owner} has revoked that export, or it has expired")),
            Status::OutOfRange => (ErrorKind::OutOfRange, format!("a range goes beyond the end of {owner}'s export")),
            Status::ReadOnly => (ErrorKind::Denied, format!("{owner}'s export is read-only")),
            Status::NotForUs => (ErrorKind::Denied, format!("{owner}'s export is for another member")),
            Status::LocalMemory(why) => unpinnable("our", why),
            Status::RemoteMemory(why) => unpinnable(&format!("{owner}'s"), why),
        };
        Err(Error::new(kind, message))
    }
}

fn unpinnable(whose: &str, why: RegistrationError) -> (ErrorKind, String) {
    match why {
        RegistrationError::DmaBuf => (
            ErrorKind::Unsupported,
            format!(
                "the lanes cannot reach {whose} dma-buf: that needs the Verbs provider, listed before Tcp and Local, \
                 and a device and kernel that register dma-bufs. Or copy it to memory from `alloc`"
            ),
        ),
        RegistrationError::Errno(errno) if errno == rustix::io::Errno::DQUOT.raw_os_error() => (
            ErrorKind::LimitExceeded,
            format!(
                "{whose} agent cannot pin the memory: the namespace is at its limit on that node, which `laneway \
                 status` shows. Free this buffer and some others, and allocate again"
            ),
        ),
        RegistrationError::Errno(errno) => {
            let error = std::io::Error::from_raw_os_error(errno);
            (ErrorKind::LimitExceeded, format!("{whose} agent cannot pin the memory: {error}; its log says more"))
        }
    }
}
