//! The promises, checked from outside against a record of every call.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use laneway::calls::Body;
use laneway::{Error, ErrorKind};
use laneway_ipc::Region;

use crate::world::{SECOND, Time};

/// A call's number, which travels as its operation.
pub type Token = u32;

pub enum End<'a> {
    Replied(&'a [u8]),
    Failed { may_have_run: bool },
}

struct Call {
    /// The caller's and the callee's incarnations.
    between: (usize, usize),
    /// Of the request and the reply.
    sizes: [usize; 2],
    started: Time,
    deadline: Option<Time>,
    ran: bool,
    ended: bool,
    /// The caller has been told that it did not run.
    disowned: bool,
}

#[derive(Default)]
pub struct Ledger {
    calls: Vec<Call>,
    /// For each pair, the shortest time from a call's start to its handler, and when the first call started.
    quickest: BTreeMap<(usize, usize), (Time, Time)>,
    loans: BTreeMap<u64, (Arc<Region>, Range<usize>)>,
    next_loan: u64,
}

fn pattern(seed: u32, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed.into()).fill(&mut bytes);
    bytes
}

impl Ledger {
    pub fn open_calls(&self) -> usize {
        self.calls.iter().filter(|call| !call.ended).count()
    }

    /// Gives the call's token and its request.
    pub fn begin(
        &mut self,
        between: (usize, usize),
        sizes: [usize; 2],
        now: Time,
        timeout: Option<Time>,
    ) -> (Token, Vec<u8>) {
        let (token, deadline) = (self.calls.len().try_into().unwrap(), timeout.map(|timeout| now + timeout));
        self.calls.push(Call { between, sizes, started: now, deadline, ran: false, ended: false, disowned: false });
        (token, pattern(token, sizes[0]))
    }

    pub fn reply(&self, token: Token) -> Vec<u8> {
        pattern(!token, self.calls[token as usize].sizes[1])
    }

    pub fn run(&mut self, token: Token, between: (usize, usize), body: &[u8], now: Time) {
        let call = self.calls.get_mut(token as usize).expect("once: a call ran that nobody made");
        assert!(!std::mem::replace(&mut call.ran, true), "once: call {token} ran twice");
        assert_eq!(call.between, between, "once: call {token} ran on another incarnation");
        assert!(!call.disowned, "once: call {token} ran, though its caller was told that it had not");
        assert!(body == pattern(token, call.sizes[0]), "call {token} ran with another's bytes");

        // Without synchronised clocks, the callee cannot see the shortest journey, or a drift.
        let (quickest, first) = self.quickest.entry(between).or_insert((Time::MAX, call.started));
        *first = call.started.min(*first);
        *quickest = (now - call.started).min(*quickest);
        let latest = call.deadline.map_or(Time::MAX, |deadline| deadline + *quickest + now / 2000);
        let forgotten = now - *first > 9 * SECOND;
        assert!(now <= latest || forgotten, "call {token} was dispatched after it had expired");
    }

    pub fn end(&mut self, token: Token, end: End<'_>) {
        let reply = self.reply(token);
        let call = &mut self.calls[token as usize];
        call.ended = true;
        match end {
            End::Replied(body) => {
                assert!(call.ran && body == reply, "once: call {token} got a reply that is not its own")
            }
            End::Failed { may_have_run } => {
                assert!(may_have_run || !call.ran, "once: call {token} ran, but may_have_run is false");
                call.disowned = !may_have_run;
            }
        }
    }

    /// No fault but the peer's own death may fail a call before its deadline.
    pub fn fail(&mut self, token: Token, error: &Error, peer_alive: bool, now: Time) {
        let expired = self.calls[token as usize].deadline.is_some_and(|deadline| deadline <= now);
        let excused = match error.kind() {
            ErrorKind::PeerGone => !peer_alive,
            ErrorKind::Timeout => expired,
            _ => false,
        };
        assert!(excused, "call {token} failed: {error}");
        self.end(token, End::Failed { may_have_run: error.may_have_run() });
    }

    /// Notes that the program reads these bytes, until [`Self::take_back`].
    pub fn lend(&mut self, body: &Body) -> u64 {
        self.next_loan += 1;
        if let Body::InCell(region, range) = body {
            self.loans.insert(self.next_loan, (region.clone(), range.clone()));
        }
        self.next_loan
    }

    pub fn take_back(&mut self, loan: u64) {
        self.loans.remove(&loan);
    }

    pub fn check_untouched(&self, region: &Arc<Region>, written: Range<usize>) {
        for (lender, lent) in self.loans.values() {
            let overlaps = Arc::ptr_eq(lender, region) && written.start.max(lent.start) < written.end.min(lent.end);
            assert!(!overlaps, "no late touch: a write landed in a body that the program was reading");
        }
    }
}
