//! Puts one peer's tagged messages back in order.
//!
//! A message is a call with a number. Every number arrives, if only as a skip. The next
//! message in order is acknowledged when the member takes it, which is what pushes back on
//! the sender. A later one is acknowledged at once, since it might otherwise hold the slot
//! that an earlier one needs; the sender's window bounds how many of those there are.

use std::collections::BTreeMap;

use super::{Body, CallId};

#[derive(Debug)]
pub struct Letter {
    /// Its place among its sender's.
    pub number: u64,
    pub tag: u64,
    pub body: Body,
    /// Its call, until that is answered.
    pub(super) unanswered: Option<CallId>,
}

impl Letter {
    /// Then it must be taken, whether or not there is room.
    pub fn is_acknowledged(&self) -> bool {
        self.unanswered.is_none()
    }
}

#[derive(Debug, Default)]
pub(super) struct Sequence {
    next: u64,
    /// `None` for a skip.
    arrived: BTreeMap<u64, Option<Letter>>,
}

impl Sequence {
    /// The number whose low bits these are.
    #[expect(clippy::cast_possible_truncation, reason = "only the low bits are compared")]
    pub fn widen(&self, low: u32) -> u64 {
        self.next + u64::from(low.wrapping_sub(self.next as u32))
    }

    pub fn is_next(&self, number: u64) -> bool {
        number == self.next
    }

    pub fn put(&mut self, number: u64, letter: Option<Letter>) {
        self.arrived.insert(number, letter);
        self.pass_skips();
    }

    fn pass_skips(&mut self) {
        while let Some(None) = self.arrived.get(&self.next) {
            self.arrived.remove(&self.next);
            self.next += 1;
        }
    }

    pub fn peek(&self) -> Option<&Letter> {
        self.arrived.get(&self.next)?.as_ref()
    }

    pub fn take(&mut self) -> Option<Letter> {
        let letter = self.arrived.remove(&self.next)?;
        self.next += 1;
        self.pass_skips();
        letter
    }

    /// What has arrived, in order, for when the gaps will never be filled.
    pub fn into_rest(self) -> impl Iterator<Item = Letter> {
        self.arrived.into_values().flatten()
    }
}
