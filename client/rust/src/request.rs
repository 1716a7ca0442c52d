//! Serving the calls of peers.

use std::fmt;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Poll, Waker, ready};
use std::time::{Duration, Instant};

use laneway_protocol::NEVER;
use laneway_protocol::memory::{Body, gather, total_len};
use laneway_protocol::rpc::{Answer, Incoming};

use crate::blocking::{NOBODY, block_for, block_on};
use crate::shared::Shared;
use crate::{Error, Peer};

/// The requests to a member, taken from its peers in turn. Iterate over it to
/// block, or use [`recv`](Self::recv). It ends when the member is closed, or has
/// drained. A request whose deadline has passed is never given out.
#[derive(Clone)]
pub struct Requests {
    shared: Arc<Shared>,
}

impl Requests {
    pub(crate) fn new(shared: Arc<Shared>) -> Self {
        Self { shared }
    }

    fn poll(&self, waker: &Waker) -> Poll<Option<Request>> {
        let next = ready!(self.shared.poll(waker, |locked, now| locked.poll_request(waker, now)));
        Poll::Ready(next.map(|(peer, incoming)| Request {
            peer: Peer::new(self.shared.clone(), peer),
            incoming,
            answered: false,
        }))
    }

    /// The next request. Dropping the future loses none.
    pub async fn recv(&self) -> Option<Request> {
        poll_fn(|context| self.poll(context.waker())).await
    }

    /// Blocks for at most `timeout`, which may be zero. `Pending` if no request has come, and `None` at the end.
    pub fn recv_timeout(&self, timeout: Duration) -> Poll<Option<Request>> {
        match self.poll(NOBODY) {
            Poll::Pending if !timeout.is_zero() => {
                block_for(timeout, |waker| self.poll(waker)).map_or(Poll::Pending, Poll::Ready)
            }
            polled => polled,
        }
    }
}

impl Iterator for Requests {
    type Item = Request;

    fn next(&mut self) -> Option<Request> {
        block_on(|waker| self.poll(waker))
    }
}

impl fmt::Debug for Requests {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Requests")
    }
}

/// One call from a peer. Dropping it unanswered fails the call with
/// [`Remote`](crate::ErrorKind::Remote). Answering never blocks, and an answer to
/// a caller that has given up or gone is dropped.
pub struct Request {
    peer: Peer,
    incoming: Incoming,
    answered: bool,
}

impl Request {
    /// The operation that the caller named.
    pub fn op(&self) -> u32 {
        self.incoming.op
    }

    /// The body, of no particular alignment.
    pub fn body(&self) -> &[u8] {
        &self.incoming.body
    }

    /// The caller, which may be called back.
    pub fn peer(&self) -> &Peer {
        &self.peer
    }

    /// When the caller stops waiting, if it ever does.
    pub fn deadline(&self) -> Option<Instant> {
        Some(self.incoming.deadline).filter(|&time| time != NEVER).and_then(|time| self.peer.shared.clock.instant(time))
    }

    /// Answers with a copy of `body`. If that is over [`MAX_BODY`](crate::MAX_BODY), both this and the call fail.
    pub fn reply(self, body: &[u8]) -> Result<(), Error> {
        self.reply_parts(&[body])
    }

    /// Like [`reply`](Self::reply), for a body given in parts.
    pub fn reply_parts(self, parts: &[&[u8]]) -> Result<(), Error> {
        self.reply_with(total_len(parts), |_, reply| gather(parts, reply))
    }

    /// Answers with `len` bytes written straight to where they are sent from. `write` gets the
    /// request's body and the reply's, and must set every byte of the latter.
    pub fn reply_with(mut self, len: usize, write: impl FnOnce(&[u8], &mut [u8])) -> Result<(), Error> {
        // A short body needs no place, and so no turn at the lock. A forked child is told so by the reservation.
        let mut body = match Body::short(len) {
            Some(body) if !self.peer.shared.threads.is_forked() => body,
            _ => self.reserve(len)?,
        };
        body.fill(|reply| write(&self.incoming.body, reply));
        self.answer(Answer::Reply(body));
        Ok(())
    }

    /// Fails the call with [`Remote`](crate::ErrorKind::Remote). Text beyond the slot size is cut.
    pub fn fail(mut self, code: u32, text: impl Into<String>) {
        self.answer(Answer::Failed { code, text: text.into() });
    }

    fn reserve(&mut self, len: usize) -> Result<Body, Error> {
        let body = self.peer.shared.with(|endpoint, _| endpoint.reserve(self.peer.key(), self.incoming.id, len));
        if body.is_err() {
            self.answer(Answer::TooLarge);
        }
        body.map_err(Error::of)
    }

    fn answer(&mut self, answer: Answer) {
        self.answered = true;
        self.peer
            .shared
            .with_last_time(|endpoint, now| endpoint.answer(self.peer.key(), self.incoming.id, answer, now));
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        if !self.answered {
            self.answer(Answer::Dropped);
        }
    }
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Request(op {}, {} bytes, from {})", self.op(), self.body().len(), self.peer)
    }
}
