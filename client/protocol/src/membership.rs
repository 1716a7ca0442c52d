//! This member's own place in its transport, and the operations that wait for that to change.

use std::collections::BTreeSet;
use std::time::Duration;

use laneway_ipc::message::{Incarnation, MemberConfig, Phase, RankGrant, RoleSize};

use crate::ops::{Condition, OpKind, Ops, Output};
use crate::{Error, ErrorKind, OpId};

/// For a program that makes up the names.
const MOST_ROLE_WARNINGS: usize = 16;

pub struct Membership {
    pub incarnation: Incarnation,
    /// It only goes forward.
    pub phase: Phase,
    /// Set by the first join, like `config`.
    pub grant: Option<RankGrant>,
    pub config: MemberConfig,
    /// An agent of protocol version 1 does not tell them.
    pub role_sizes: Option<Vec<RoleSize>>,
    /// Set once, when the membership ends.
    pub closed: Option<Error>,
    waiting: BTreeSet<(Condition, OpId)>,
    /// The unknown roles that the program has been warned of.
    warned: BTreeSet<String>,
}

impl Membership {
    pub(crate) fn new(incarnation: Incarnation, phase: Phase) -> Self {
        let config = MemberConfig { request_timeout: Duration::ZERO, roles: Vec::new(), dma_bufs: false };
        Self {
            incarnation,
            phase,
            grant: None,
            config,
            role_sizes: None,
            closed: None,
            waiting: BTreeSet::new(),
            warned: BTreeSet::new(),
        }
    }

    pub fn check_open(&self) -> Result<(), Error> {
        self.closed.clone().map_or(Ok(()), Err)
    }

    pub fn role_size(&self, role: &str) -> Result<Option<u32>, Error> {
        let Some(sizes) = &self.role_sizes else {
            self.check_open()?;
            return Err(Error::new(
                ErrorKind::Unsupported,
                "this node's agent does not tell a role's size: upgrade it",
            ));
        };
        sizes.iter().find(|size| size.name == role).map(|size| size.members).ok_or_else(|| {
            let known: Vec<_> = sizes.iter().map(|size| &size.name).collect();
            Error::new(ErrorKind::Denied, format!("the Transport has no role {role:?}, only {known:?}"))
        })
    }

    pub(crate) fn warn_once_of_role(&mut self, role: &str) -> Option<String> {
        let is_known = self.config.roles.iter().any(|known| known.name == role);
        if is_known
            || self.closed.is_some()
            || self.warned.len() >= MOST_ROLE_WARNINGS
            || !self.warned.insert(role.into())
        {
            return None;
        }
        let known: Vec<_> = self.config.roles.iter().map(|role| &role.name).collect();
        Some(format!("there are no peers of the role {role:?}: this member's role is connected only to {known:?}"))
    }

    pub(crate) fn wait_until(&mut self, op: OpId, condition: Condition, ops: &mut Ops) {
        ops.assign(op, OpKind::Wait(condition));
        self.waiting.insert((condition, op));
    }

    pub(crate) fn withdraw(&mut self, op: OpId, condition: Condition) {
        self.waiting.remove(&(condition, op));
    }

    #[inline]
    pub(crate) fn has_waits(&self) -> bool {
        !self.waiting.is_empty()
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
