//! Puts one peer's tagged messages back in order.
//!
//! A message, or a batch of them, is a call with a number. Every number arrives, if only as a skip. A call that
//! overtook another is answered at once, since it might otherwise hold the slot that the other needs. A call that is
//! in order, a skip included, is answered only when the member has taken every message up to it. That pushes back on
//! the sender, which may have only so many numbers beyond its oldest unanswered one. So at most twice that many
//! calls' messages ever wait here.

use std::collections::{BTreeMap, VecDeque};

use super::batch;
use super::types::InboundMessage;
use crate::CallId;
use crate::memory::Body;

/// What came under one number.
#[derive(Debug)]
pub(super) enum Numbered {
    Skip,
    One(u64, Body),
    Batch(Body),
}

#[derive(Debug, Default)]
pub(super) struct ReorderBuffer {
    next_number: u64,
    early: BTreeMap<u64, Numbered>,
    in_order: VecDeque<InboundMessage>,
    /// How many messages have been taken.
    taken: u64,
    /// The calls that are to be answered when `taken` has reached their count.
    unanswered: VecDeque<(u64, CallId)>,
}

impl ReorderBuffer {
    /// The number whose low bits these are.
    #[expect(clippy::cast_possible_truncation, reason = "only the low bits are compared")]
    pub fn widen(&self, low: u32) -> u64 {
        self.next_number + u64::from(low.wrapping_sub(self.next_number as u32))
    }

    /// False if `call` is to be answered now, and true if it will come from [`Self::pop_answerable`].
    pub fn insert(&mut self, number: u64, mut content: Numbered, call: CallId) -> bool {
        if number != self.next_number {
            if let Numbered::One(_, body) | Numbered::Batch(body) = &mut content {
                body.leave_cell();
            }
            self.early.insert(number, content);
            return false;
        }
        self.append(content);
        let deferred = !self.in_order.is_empty();
        if deferred {
            self.unanswered.push_back((self.taken + self.in_order.len() as u64, call));
        }
        while let Some(content) = self.early.remove(&self.next_number) {
            self.append(content);
        }
        deferred
    }

    fn append(&mut self, content: Numbered) {
        self.next_number += 1;
        match content {
            Numbered::Skip => {}
            Numbered::One(tag, mut body) => {
                body.leave_cell();
                self.in_order.push_back(InboundMessage { tag, body, continues_batch: false });
            }
            Numbered::Batch(bytes) => {
                for (index, (tag, body)) in batch::unpack(&bytes).enumerate() {
                    let body = Body::copied(&[body]);
                    self.in_order.push_back(InboundMessage { tag, body, continues_batch: index > 0 });
                }
            }
        }
    }

    pub fn peek(&self) -> Option<&InboundMessage> {
        self.in_order.front()
    }

    pub fn take(&mut self) -> Option<InboundMessage> {
        let message = self.in_order.pop_front()?;
        self.taken += 1;
        Some(message)
    }

    pub fn pop_answerable(&mut self) -> Option<CallId> {
        self.unanswered.pop_front_if(|(count, _)| *count <= self.taken).map(|(_, call)| call)
    }

    /// What has arrived, in order, for when the gaps will never be filled.
    pub fn into_rest(mut self) -> VecDeque<InboundMessage> {
        for content in std::mem::take(&mut self.early).into_values() {
            self.append(content);
        }
        self.in_order
    }
}
