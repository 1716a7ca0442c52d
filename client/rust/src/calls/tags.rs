//! Puts one peer's tagged messages back in order.
//!
//! A message, or a bundle of them, is a call with a number. Every number arrives, if only as a skip. One that is
//! in order is acknowledged when the member takes it, which is what pushes back on the sender. One that overtook
//! another is acknowledged at once, since it might otherwise hold the slot that the other needs; the sender's
//! window bounds how many of those there are.

use std::collections::{BTreeMap, VecDeque};

use super::{Body, CallId, bundle};

#[derive(Debug)]
pub struct Letter {
    /// Its place among its sender's.
    pub number: u64,
    pub tag: u64,
    pub body: Body,
    /// It came in one bundle with the letter before it.
    pub follows: bool,
    /// The call to answer when it is taken.
    pub(super) unanswered: Option<CallId>,
}

/// What came under one number.
#[derive(Debug)]
pub(super) enum Post {
    Skip,
    One(u64, Body),
    Bundle(Body),
}

#[derive(Debug, Default)]
pub(super) struct Sequence {
    next: u64,
    early: BTreeMap<u64, Post>,
    in_order: VecDeque<Letter>,
    letters: u64,
}

impl Sequence {
    /// The number whose low bits these are.
    #[expect(clippy::cast_possible_truncation, reason = "only the low bits are compared")]
    pub fn widen(&self, low: u32) -> u64 {
        self.next + u64::from(low.wrapping_sub(self.next as u32))
    }

    /// True if `call` is to be answered when a letter is taken, and false if now.
    pub fn put(&mut self, number: u64, mut post: Post, call: Option<CallId>) -> bool {
        if number != self.next {
            if let Post::One(_, body) | Post::Bundle(body) = &mut post {
                body.leave_cell();
            }
            self.early.insert(number, post);
            return false;
        }
        let before = self.in_order.len();
        self.open(post);
        let last = self.in_order.range_mut(before..).next_back();
        let deferred = last.map(|letter| letter.unanswered = call).is_some();
        while let Some(post) = self.early.remove(&self.next) {
            self.open(post);
        }
        deferred
    }

    fn open(&mut self, post: Post) {
        self.next += 1;
        let mut add = |tag, body, follows| {
            self.letters += 1;
            self.in_order.push_back(Letter { number: self.letters, tag, body, follows, unanswered: None });
        };
        match post {
            Post::Skip => {}
            Post::One(tag, mut body) => {
                body.leave_cell();
                add(tag, body, false);
            }
            Post::Bundle(bytes) => {
                for (index, (tag, body)) in bundle::unpack(&bytes).enumerate() {
                    add(tag, Body::Owned(body.into()), index > 0);
                }
            }
        }
    }

    pub fn peek(&self) -> Option<&Letter> {
        self.in_order.front()
    }

    pub fn take(&mut self) -> Option<Letter> {
        self.in_order.pop_front()
    }

    /// What has arrived, in order, for when the gaps will never be filled.
    pub fn into_rest(mut self) -> impl Iterator<Item = Letter> {
        std::mem::take(&mut self.early).into_values().for_each(|post| self.open(post));
        self.in_order.into_iter()
    }
}
