//! The calls and messages from this member to itself. They need no slot and no agent, so nothing can interrupt them.

use std::collections::{BTreeMap, VecDeque};

use super::failure;
use super::header::Kind;
use super::types::{Answer, CallSpec, InboundMessage, Incoming, Payload, Purpose, Reply};
use crate::memory::Body;
use crate::{CallId, Error, Micros, OpId, PeerKey};

type Finished = VecDeque<(OpId, Result<Reply, Error>)>;

#[derive(Default)]
pub(super) struct Loopback {
    /// This member's own key in the roster, once it has joined.
    pub key: Option<PeerKey>,
    pub draining: bool,
    last_id: u64,
    requests: BTreeMap<CallId, (OpId, Incoming)>,
    running: BTreeMap<CallId, OpId>,
    staged: BTreeMap<CallId, OpId>,
    messages: BTreeMap<CallId, (OpId, InboundMessage)>,
}

fn error(kind: Kind, code: u32, text: &str) -> Error {
    failure::to_error("this member", Some(kind), code, text.as_bytes())
}

impl Loopback {
    #[inline]
    pub fn is(&self, peer: PeerKey) -> bool {
        self.key == Some(peer)
    }

    pub fn has_requests(&self) -> bool {
        !self.requests.is_empty()
    }

    pub fn is_serving(&self) -> bool {
        self.has_requests() || !self.running.is_empty()
    }

    /// Gives the body back if the call is for the library itself.
    pub fn call(
        &mut self,
        op: OpId,
        spec: CallSpec,
        deadline: Micros,
        finished: &mut Finished,
    ) -> (CallId, Option<Body>) {
        self.last_id += 1;
        let id = CallId(self.last_id);
        let body = match spec.payload {
            Payload::Parts(parts) => Body::copied(parts),
            Payload::Whole(body) => body,
        };
        match spec.purpose {
            Purpose::Request { .. } if self.draining => finished.push_back((op, Err(error(Kind::Draining, 0, "")))),
            Purpose::Request { op: code } => {
                _ = self.requests.insert(id, (op, Incoming { id, op: code, body, deadline }))
            }
            Purpose::Message { tag } => {
                self.messages.insert(id, (op, InboundMessage { tag, body, continues_batch: false }));
            }
            Purpose::Stage | Purpose::Release => {
                self.staged.insert(id, op);
                return (id, Some(body));
            }
        }
        (id, None)
    }

    /// Tells whether the call may have run.
    pub fn abort(&mut self, id: CallId) -> bool {
        self.requests.remove(&id).is_none() && self.messages.remove(&id).is_none()
    }

    pub fn next_request(&mut self, now: Micros, finished: &mut Finished) -> Option<Incoming> {
        loop {
            let (id, (op, request)) = self.requests.pop_first()?;
            if now < request.deadline {
                self.running.insert(id, op);
                return Some(request);
            }
            finished.push_back((op, Err(error(Kind::Expired, 0, ""))));
        }
    }

    pub fn answer(&mut self, id: CallId, answer: Answer, finished: &mut Finished) {
        let Some(op) = self.running.remove(&id).or_else(|| self.staged.remove(&id)) else { return };
        let result = match answer {
            Answer::Reply(body) => Ok(Reply::Local(body, None)),
            Answer::Failed { code, text } => Err(error(Kind::Failed, code, &text)),
            Answer::TooLarge => Err(error(Kind::TooLarge, 0, "")),
            Answer::Dropped => Err(error(Kind::Dropped, 0, "")),
        };
        finished.push_back((op, result));
    }

    pub fn peek_message(&self) -> Option<&InboundMessage> {
        self.messages.first_key_value().map(|(_, (_, message))| message)
    }

    /// With the send that this ends.
    pub fn take_message(&mut self) -> Option<(OpId, InboundMessage)> {
        self.messages.pop_first().map(|(_, entry)| entry)
    }
}
