//! The member's exports. This is their one true record: each agent is told of them anew.
//!
//! The library never sees an rkey. To revoke an export it asks its agent, which takes the keys back from the peers,
//! and the export holds its memory until the agent has said that this is done, or is known to be fenced.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::mpsc;

use laneway_ipc::bulk::{Export, MAX_EXPORTS, Token};
use laneway_ipc::descriptor::Descriptor;
use laneway_ipc::message::Incarnation;

use crate::agent::{Agent, AgentState};
use crate::base::Base;
use crate::memory::Extent;
use crate::ops::{Ops, Output};
use crate::{Error, ErrorKind, Micros, NEVER, OpId};

#[derive(Clone, Copy, Debug)]
pub struct Rights {
    pub writable: bool,
    /// The only peer that may use the export.
    pub to: Option<Incarnation>,
    pub expires: Micros,
}

/// Has its export revoked soon after it is dropped.
#[derive(Debug)]
pub struct ExportGuard {
    pub token: Token,
    dropped: Option<mpsc::Sender<Token>>,
}

impl ExportGuard {
    /// Tells whether it was armed.
    pub fn disarm(&mut self) -> bool {
        self.dropped.take().is_some()
    }
}

impl Drop for ExportGuard {
    fn drop(&mut self) {
        if let Some(dropped) = &self.dropped {
            // With no receiver there is no export either.
            let _ = dropped.send(self.token);
        }
    }
}

struct Entry {
    export: Export,
    memory: Extent,
    expires: Micros,
    /// It holds a body that did not fit its slot, and not memory of the program's.
    is_body: bool,
    /// Set while it is being revoked: the operations that wait for that.
    revoking: Option<Vec<OpId>>,
}

pub(crate) struct Exports {
    entries: BTreeMap<Token, Entry>,
    expiries: BTreeSet<(Micros, Token)>,
    random: Box<dyn FnMut() -> u64 + Send>,
    /// The tokens of the guards that have been dropped.
    dropped: mpsc::Receiver<Token>,
    for_guards: mpsc::Sender<Token>,
}

impl Exports {
    pub fn new(random: Box<dyn FnMut() -> u64 + Send>) -> Self {
        let (for_guards, dropped) = mpsc::channel();
        Self { entries: BTreeMap::new(), expiries: BTreeSet::new(), random, dropped, for_guards }
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn memory(&self) -> impl Iterator<Item = &Extent> {
        self.entries.values().map(|entry| &entry.memory)
    }

    pub fn add(
        &mut self,
        memory: Extent,
        rights: Rights,
        is_body: bool,
        agent: &mut Agent,
    ) -> Result<ExportGuard, Error> {
        if self.entries.len() >= MAX_EXPORTS {
            let message = format!("a member may have {MAX_EXPORTS} exports at once");
            return Err(Error::new(ErrorKind::LimitExceeded, message));
        }
        let token = Token((self.random)());
        let export = Export {
            token,
            block: memory.block(),
            offset: memory.range.start as u64,
            len: memory.size() as u64,
            writable: rights.writable,
            to: rights.to,
        };
        self.entries.insert(token, Entry { export, memory, expires: rights.expires, is_body, revoking: None });
        if rights.expires != NEVER {
            self.expiries.insert((rights.expires, token));
        }
        agent.descriptors.push(Descriptor::Export(export));
        Ok(ExportGuard { token, dropped: Some(self.for_guards.clone()) })
    }

    /// `op` is completed once no peer can touch the memory.
    pub fn revoke(&mut self, token: Token, op: Option<OpId>, base: &mut Base) {
        let Some(entry) = self.entries.get_mut(&token) else { return complete_all(op, &mut base.ops) };
        if entry.revoking.is_none() {
            self.expiries.remove(&(entry.expires, token));
            base.agent.descriptors.push(Descriptor::Revoke(token));
        }
        entry.revoking.get_or_insert_default().extend(op);
        if base.agent.state == AgentState::Fenced {
            self.on_revoked(token, &mut base.ops);
        }
    }

    /// Leaves only the bodies that peers have yet to fetch.
    pub fn revoke_all_but_bodies(&mut self, base: &mut Base) {
        let tokens = self.entries.iter().filter(|(_, entry)| !entry.is_body).map(|(&token, _)| token);
        for token in Vec::from_iter(tokens) {
            self.revoke(token, None, base);
        }
    }

    /// Revokes the exports whose guards have been dropped, or whose time is up.
    pub fn revoke_lapsed(&mut self, now: Micros, base: &mut Base) {
        if self.entries.is_empty() {
            return;
        }
        while let Ok(token) = self.dropped.try_recv() {
            self.revoke(token, None, base);
        }
        while let Some(&(time, token)) = self.expiries.first()
            && time <= now
        {
            self.revoke(token, None, base);
        }
    }

    pub fn next_timeout(&self) -> Micros {
        self.expiries.first().map_or(NEVER, |&(time, _)| time)
    }

    pub fn on_revoked(&mut self, token: Token, ops: &mut Ops) {
        if let Some(waiting) = self.entries.get_mut(&token).and_then(|entry| entry.revoking.take()) {
            self.entries.remove(&token);
            complete_all(waiting, ops);
        }
    }

    /// Answers an agent that asks for an export. One that we have is on its way to the agent already.
    pub fn on_ask(&self, token: Token, agent: &mut Agent) {
        if !self.entries.contains_key(&token) {
            agent.descriptors.push(Descriptor::Revoke(token));
        }
    }

    pub fn on_agent_connected(&self, agent: &mut Agent) {
        agent.descriptors.extend(self.entries.values().map(|entry| Descriptor::Export(entry.export)));
    }

    pub fn on_agent_fenced(&mut self, ops: &mut Ops) {
        for token in Vec::from_iter(self.entries.keys().copied()) {
            self.on_revoked(token, ops);
        }
    }
}

fn complete_all(waiting: impl IntoIterator<Item = OpId>, ops: &mut Ops) {
    for op in waiting {
        ops.complete(op, Ok(Output::Nothing));
    }
}
