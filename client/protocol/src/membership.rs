//! This member's own place in its transport, and the operations that wait for that to change.

use std::collections::BTreeSet;
use std::time::Duration;

use laneway_ipc::message::{MemberConfig, Phase, RankGrant};

use crate::ops::{Condition, OpKind, Ops, Output};
use crate::{Error, OpId};

pub struct Membership {
    /// It only goes forward.
    pub phase: Phase,
    /// Set by the first join, like `config`.
    pub grant: Option<RankGrant>,
    pub config: MemberConfig,
    /// Set once, when the membership ends.
    pub closed: Option<Error>,
    waiting: BTreeSet<(Condition, OpId)>,
}

impl Membership {
    pub(crate) fn new(phase: Phase) -> Self {
        let config = MemberConfig { request_timeout: Duration::ZERO, roles: Vec::new(), dma_bufs: false };
        Self { phase, grant: None, config, closed: None, waiting: BTreeSet::new() }
    }

    pub fn check_open(&self) -> Result<(), Error> {
        self.closed.clone().map_or(Ok(()), Err)
    }

    pub(crate) fn wait_until(&mut self, op: OpId, condition: Condition, ops: &mut Ops) {
        ops.assign(op, OpKind::Wait(condition));
        self.waiting.insert((condition, op));
    }

    pub(crate) fn withdraw(&mut self, op: OpId, condition: Condition) {
        self.waiting.remove(&(condition, op));
    }

    /// Ends the operations whose condition holds. A drain is the only one that a program can wait for many times at
    /// once, and it comes last in the order, so the search stops at the first drain that must go on waiting.
    pub(crate) fn complete_waits(&mut self, holds: impl Fn(Condition) -> bool, ops: &mut Ops) {
        if self.waiting.is_empty() {
            return;
        }
        let candidates =
            self.waiting.iter().take_while(|&&(condition, _)| condition != Condition::Drained || holds(condition));
        let met: Vec<_> = candidates.filter(|&&(condition, _)| holds(condition)).copied().collect();
        for (condition, op) in met {
            self.withdraw(op, condition);
            ops.complete(op, Ok(Output::Nothing));
        }
    }
}
