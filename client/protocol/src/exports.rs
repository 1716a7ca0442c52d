//! The program's exports.
//!
//! The agent serves the parts that lie in the pool, and `staged` serves the others by copying. An export has been
//! revoked once the agent has given back all its parts, and no copy of it is under way.

mod handle;

use std::collections::{BTreeMap, BTreeSet};

use laneway_ipc::bulk::{MAX_EXPORTS, Token};
use laneway_ipc::message::Incarnation;

pub use self::handle::{Handle, Run};
use crate::base::Base;
use crate::copy::Holder;
use crate::memory::LocalMemory;
use crate::ops::Output;
use crate::rma::{AgentExports, Rights, Use, too_many};
use crate::{Error, Micros, NEVER, OpId};

pub(crate) struct Export {
    pub memory: LocalMemory,
    pub rights: Rights,
    expires: Micros,
    state: State,
}

enum State {
    /// With the tokens of the parts that the agent serves.
    Live(Vec<Token>),
    Revoking {
        parts_lent: usize,
        waiting: Option<OpId>,
    },
}

#[derive(Default)]
pub(crate) struct Exports {
    entries: BTreeMap<Token, Export>,
    expiries: BTreeSet<(Micros, Token)>,
}

impl Exports {
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// `None` once its revoke has begun.
    pub fn live(&self, token: Token) -> Option<&Export> {
        self.entries.get(&token).filter(|export| matches!(export.state, State::Live(_)))
    }

    /// The operation that waits for an export to be revoked.
    pub fn revoker(&self, token: Token) -> Option<OpId> {
        match self.entries.get(&token)?.state {
            State::Live(_) => None,
            State::Revoking { waiting, .. } => waiting,
        }
    }

    pub fn add(
        &mut self,
        owner: Incarnation,
        memory: LocalMemory,
        rights: Rights,
        expires: Micros,
        lent: &mut AgentExports,
        base: &mut Base,
    ) -> Result<Handle, Error> {
        let parts = || memory.parts().iter().filter(|part| part.size() > 0);
        lent.check_room(parts().filter_map(LocalMemory::extent).count())?;
        if self.entries.len() >= MAX_EXPORTS {
            return Err(too_many());
        }
        let token = lent.new_token();
        let is_plain = parts().count() == 1 && parts().all(|part| matches!(part, LocalMemory::Pooled(_)));
        let mut runs = Vec::<Run>::new();
        let mut start = 0;
        for part in parts() {
            let len = part.size() as u64;
            let direct = part.extent().map(|extent| {
                let direct = if is_plain { token } else { lent.new_token() };
                lent.insert(direct, extent.clone(), rights, Use::PartOf(token), &mut base.agent);
                direct
            });
            match runs.last_mut() {
                Some(last) if last.direct.is_none() && direct.is_none() => last.len += len,
                _ => runs.push(Run { start, len, direct, staged: !matches!(part, LocalMemory::Pooled(_)) }),
            }
            start += len;
        }
        if runs.is_empty() {
            runs.push(Run { start: 0, len: 0, direct: None, staged: true });
        }

        let state = State::Live(runs.iter().filter_map(|run| run.direct).collect());
        self.entries.insert(token, Export { memory, rights, expires, state });
        if expires != NEVER {
            self.expiries.insert((expires, token));
        }
        Ok(Handle { owner, token, runs: if is_plain { Vec::new() } else { runs } })
    }

    /// `op` is completed once nothing can touch the memory.
    pub fn revoke(&mut self, token: Token, op: Option<OpId>, lent: &mut AgentExports, base: &mut Base) {
        let Some(export) = self.entries.get_mut(&token) else {
            return op.map_or((), |op| base.ops.complete(op, Ok(Output::Nothing)));
        };
        match &mut export.state {
            State::Live(parts) => {
                for &part in &*parts {
                    lent.revoke(part, &mut base.agent);
                }
                export.state = State::Revoking { parts_lent: parts.len(), waiting: op };
                self.expiries.remove(&(export.expires, token));
            }
            State::Revoking { waiting, .. } => *waiting = op.or(*waiting),
        }
        self.finish_revoke(token, base);
    }

    pub fn revoke_all(&mut self, lent: &mut AgentExports, base: &mut Base) {
        for token in Vec::from_iter(self.entries.keys().copied()) {
            self.revoke(token, None, lent, base);
        }
    }

    #[inline]
    pub fn revoke_expired(&mut self, now: Micros, lent: &mut AgentExports, base: &mut Base) {
        while let Some(&(time, token)) = self.expiries.first()
            && time <= now
        {
            self.revoke(token, None, lent, base);
        }
    }

    #[inline]
    pub fn next_timeout(&self) -> Micros {
        self.expiries.first().map_or(NEVER, |&(time, _)| time)
    }

    pub fn on_part_revoked(&mut self, token: Token, base: &mut Base) {
        if let Some(Export { state: State::Revoking { parts_lent, .. }, .. }) = self.entries.get_mut(&token) {
            *parts_lent -= 1;
        }
        self.finish_revoke(token, base);
    }

    /// Ends an export that is being revoked, if all of its memory is back.
    pub fn finish_revoke(&mut self, token: Token, base: &mut Base) {
        let is_being_copied = base.copies.under_way() == Some(Holder::Export(token));
        if let Some(&Export { state: State::Revoking { parts_lent: 0, waiting }, .. }) = self.entries.get(&token)
            && !is_being_copied
        {
            self.entries.remove(&token);
            if let Some(op) = waiting {
                base.ops.complete(op, Ok(Output::Nothing));
            }
        }
    }
}
