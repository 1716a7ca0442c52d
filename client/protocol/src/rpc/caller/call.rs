//! What the caller keeps of one call.

use laneway_ipc::SlotIndex;

use crate::memory::Body;
use crate::rpc::header::{Header, Kind};
use crate::rpc::slots::OutgoingBody;
use crate::rpc::types::Backpressure;
use crate::{CallId, Micros, OpId};

#[derive(Clone, Copy, Debug)]
pub(super) enum CallKind {
    Request {
        op: u32,
    },
    /// Its calls are with the packer.
    Pack,
    /// It gets its number when there is a credit for it. A batch has no tag of its own.
    Message {
        tag: Option<u64>,
        number: Option<u64>,
    },
    /// A message that was given up, whose number must still arrive.
    Skip {
        number: u64,
    },
    /// Says that a reply has been fetched, or never will be.
    Receipt {
        call: CallId,
    },
    /// Says why we take no more of the peer's messages, or that we take them again.
    Backpressure(Option<Backpressure>),
    LateAnswer,
    Stage,
    Release,
}

impl CallKind {
    pub fn is_staged(self) -> bool {
        matches!(self, Self::Stage | Self::Release)
    }
}

#[derive(Debug)]
pub(super) struct Call {
    /// `None` once it is aborted, and for the library's own calls.
    pub op: Option<OpId>,
    /// Those of a batch's messages, in order.
    pub batched: Vec<OpId>,
    pub kind: CallKind,
    pub deadline: Micros,
    pub outgoing: OutgoingBody,
    /// The peer may hold it.
    pub sent: bool,
    pub sent_at: Micros,
    /// What the peer may hold is no longer wanted.
    pub cancelled: bool,
    pub slot: Option<SlotIndex>,
}

impl Call {
    #[inline]
    pub fn new(op: Option<OpId>, kind: CallKind, deadline: Micros, body: Body) -> Self {
        Self {
            op,
            batched: Vec::new(),
            kind,
            deadline,
            outgoing: body.into(),
            sent: false,
            sent_at: 0,
            cancelled: false,
            slot: None,
        }
    }

    pub fn must_arrive(&self) -> bool {
        self.op.is_some() || !matches!(self.kind, CallKind::Request { .. })
    }

    pub fn number(&self) -> Option<u64> {
        match self.kind {
            CallKind::Message { number, .. } => number,
            CallKind::Skip { number } => Some(number),
            _ => None,
        }
    }

    /// Drops its body, and gives its operations. A message that has a number becomes a skip.
    pub fn give_up(&mut self) -> impl Iterator<Item = OpId> + use<> {
        if let Some(number) = self.number() {
            self.kind = CallKind::Skip { number };
        }
        self.outgoing = OutgoingBody::default();
        self.op.take().into_iter().chain(std::mem::take(&mut self.batched))
    }

    #[expect(clippy::cast_possible_truncation, reason = "a message carries the low bits of its number")]
    pub fn header(&self, id: CallId, floor: CallId, now: Micros) -> Header {
        let (kind, code, word) = match self.kind {
            CallKind::Request { op } => (Kind::Request, op, 0),
            CallKind::Pack => (Kind::Pack, 0, 0),
            CallKind::Message { tag: Some(tag), number } => (Kind::Message, number.unwrap_or(0) as u32, tag),
            CallKind::Message { tag: None, number } => (Kind::Batch, number.unwrap_or(0) as u32, 0),
            CallKind::Skip { number } => (Kind::Skip, number as u32, 0),
            CallKind::Receipt { call } => (Kind::Receipt, 0, call.0),
            CallKind::Backpressure(cause) => (Kind::Backpressure, cause.map_or(0, |cause| cause as u32), 0),
            CallKind::LateAnswer => (Kind::LateAnswer, 0, 0),
            CallKind::Stage | CallKind::Release => (Kind::Staged, 0, 0),
        };
        Header {
            floor: floor.0.into(),
            sent_at: now.into(),
            deadline: self.deadline.into(),
            word: word.into(),
            ..Header::new(id, kind, code)
        }
    }
}
