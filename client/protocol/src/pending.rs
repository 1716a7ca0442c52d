//! What the operations in progress are waiting for: told to the program on request and in a timeout, to its log when
//! one has waited long, and to the agent once a second.

mod cause;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use laneway_ipc::message::{Identity, PendingReport, ToAgent};

use self::cause::{cause, peer_of};
use crate::agent::AgentState;
use crate::base::Base;
use crate::ops::{Op, OpKind, Verb};
use crate::rpc::Rpc;
use crate::tagged::TagMatcher;
use crate::{Error, ErrorKind, Micros, NEVER, PeerKey, PeerRef};

const REPORT_EVERY: Micros = 1_000_000;
const WARN_AFTER: Micros = 10_000_000;

/// An operation in progress.
pub struct PendingOp {
    pub verb: Verb,
    pub peer: Option<PeerRef>,
    pub age: Duration,
    pub bytes_moved: u64,
    pub bytes_total: u64,
    pub cause: String,
}

/// The layers that an operation can be waiting in.
#[derive(Clone, Copy)]
pub(crate) struct Layers<'a> {
    pub base: &'a Base,
    pub rpc: &'a Rpc,
    pub tagged: &'a TagMatcher,
}

impl Layers<'_> {
    fn cause(self, op: &Op) -> String {
        cause(&op.kind, self.base, self.rpc, self.tagged)
    }

    pub fn timeout(self, op: &Op) -> Error {
        let progress = match op.verb {
            Verb::Transfer(_) => format!(", with {} of {} bytes moved", op.completion.bytes_moved, op.bytes_total),
            _ => String::new(),
        };
        let timeout = Duration::from_micros(op.deadline - op.started);
        Error::new(ErrorKind::Timeout, format!("timed out after {timeout:?}{progress}: {}", self.cause(op)))
    }

    /// The oldest comes first.
    pub fn list(self, now: Micros) -> Vec<PendingOp> {
        let describe = |(_, op): (_, &Op)| PendingOp {
            verb: op.verb,
            peer: peer_of(&op.kind, self.base).and_then(|key| self.base.roster.peer_ref(key)),
            age: Duration::from_micros(now.saturating_sub(op.started)),
            bytes_moved: op.completion.bytes_moved,
            bytes_total: op.bytes_total,
            cause: self.cause(op),
        };
        let mut list: Vec<_> = self.base.ops.iter().map(describe).collect();
        list.sort_by_key(|op| std::cmp::Reverse(op.age));
        list
    }
}

/// Watches the calls, sends, reads and writes. A receive may wait for ever without anything being wrong.
pub(crate) struct Watchdog {
    next_check: Micros,
    /// The peers that the log has been told of, and that still hold something up.
    warned: BTreeSet<PeerKey>,
    warnings: VecDeque<String>,
}

impl Default for Watchdog {
    fn default() -> Self {
        Self { next_check: NEVER, warned: BTreeSet::new(), warnings: VecDeque::new() }
    }
}

impl Watchdog {
    /// Called for each such operation. With none, nothing is looked at and nothing is sent.
    #[inline]
    pub fn arm(&mut self, now: Micros) {
        self.next_check = self.next_check.min(now + REPORT_EVERY);
    }

    pub fn next_timeout(&self) -> Micros {
        self.next_check
    }

    pub fn poll_warning(&mut self) -> Option<String> {
        self.warnings.pop_front()
    }

    /// Gives the report for the agent, if one is due and the agent can read it.
    pub fn tick(&mut self, now: Micros, layers: Layers) -> Option<ToAgent> {
        if now < self.next_check {
            return None;
        }
        let base = layers.base;
        let mut operations = 0;
        let mut by_peer = BTreeMap::<PeerKey, (u32, &Op)>::new();
        let is_watched = |op: &&Op| matches!(op.verb, Verb::Call | Verb::Send | Verb::Transfer(_));
        for op in base.ops.iter().map(|(_, op)| op).filter(is_watched) {
            operations += 1;
            let Some(peer) = peer_of(&op.kind, base) else { continue };
            let (count, oldest) = by_peer.entry(peer).or_insert((0, op));
            *count += 1;
            if op.started < oldest.started {
                *oldest = op;
            }
        }
        self.next_check = if operations > 0 { now + REPORT_EVERY } else { NEVER };

        let mut oldest_of_all = None::<(&Arc<Identity>, Micros)>;
        let warned_before = std::mem::take(&mut self.warned);
        for (key, (operations, oldest)) in by_peer {
            let Some(peer) = base.roster.get(key).map(|peer| &peer.identity) else { continue };
            let age = now.saturating_sub(oldest.started);
            // A send that the receiver holds back is the receiver's to warn of.
            let is_held_back = matches!(oldest.kind, OpKind::Send(..)) && layers.rpc.backpressure_from(key).is_some();
            if age >= WARN_AFTER && !is_held_back && self.warned.insert(key) && !warned_before.contains(&key) {
                let verb = oldest.verb.name();
                let seconds = age / 1_000_000;
                self.warnings.push_back(format!(
                    "a {verb} has waited {seconds} s for {peer}, with {operations} pending in all: {}",
                    layers.cause(oldest)
                ));
            }
            if oldest_of_all.is_none_or(|(_, other)| other < age) {
                oldest_of_all = Some((peer, age));
            }
        }
        let oldest = oldest_of_all.map(|(peer, age)| (Identity::clone(peer), Duration::from_micros(age)));
        let is_understood = matches!(base.agent.state, AgentState::Connected { version: 2.. });
        is_understood.then_some(ToAgent::Pending(PendingReport { operations, oldest }))
    }
}
