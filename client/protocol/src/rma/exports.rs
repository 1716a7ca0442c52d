//! The ranges of the pool that the agent lets peers reach. This is their one true record: each agent is told of them
//! anew.
//!
//! The library never sees an rkey. To revoke an export it asks its agent, which takes the keys back from the peers,
//! and the export holds its memory until the agent has said that this is done, or is known to be fenced.

use std::collections::{BTreeMap, VecDeque};
use std::sync::mpsc;

use laneway_ipc::bulk::{Export, MAX_EXPORTS, Token};
use laneway_ipc::descriptor::Descriptor;
use laneway_ipc::message::Incarnation;

use crate::agent::{Agent, AgentState};
use crate::memory::Extent;
use crate::{Error, ErrorKind};

#[derive(Clone, Copy, Debug)]
pub struct Rights {
    pub writable: bool,
    /// The only peer that may use the export.
    pub to: Option<Incarnation>,
}

/// What an export's memory is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Use {
    /// A body that did not fit its slot.
    Body,
    Staging,
    /// Some or all of the program's export that has this token.
    PartOf(Token),
}

/// Has its export revoked soon after it is dropped.
#[derive(Debug)]
pub(crate) struct ExportGuard {
    pub token: Token,
    dropped: mpsc::Sender<Token>,
}

impl Drop for ExportGuard {
    fn drop(&mut self) {
        // With no receiver there is no export either.
        let _ = self.dropped.send(self.token);
    }
}

struct Entry {
    export: Export,
    memory: Extent,
    used_as: Use,
    revoking: bool,
}

pub(crate) struct AgentExports {
    entries: BTreeMap<Token, Entry>,
    random: Box<dyn FnMut() -> u64 + Send>,
    /// The tokens of the guards that have been dropped.
    dropped: mpsc::Receiver<Token>,
    for_guards: mpsc::Sender<Token>,
    /// How many guards have been given out, and have not been seen dropped.
    guarded: usize,
    /// The program's exports of which a part has come back, once for each part.
    revoked_parts: VecDeque<Token>,
}

pub(crate) fn too_many() -> Error {
    let message = format!("a member may have {MAX_EXPORTS} exports at once, and each zero-copy part of a list is one");
    Error::new(ErrorKind::LimitExceeded, message)
}

impl AgentExports {
    pub fn new(random: Box<dyn FnMut() -> u64 + Send>) -> Self {
        let (for_guards, dropped) = mpsc::channel();
        Self { entries: BTreeMap::new(), random, dropped, for_guards, guarded: 0, revoked_parts: VecDeque::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn memory(&self) -> impl Iterator<Item = &Extent> {
        self.entries.values().map(|entry| &entry.memory)
    }

    pub fn new_token(&mut self) -> Token {
        Token((self.random)())
    }

    pub fn check_room(&self, count: usize) -> Result<(), Error> {
        if self.entries.len() + count > MAX_EXPORTS { Err(too_many()) } else { Ok(()) }
    }

    /// Exports a buffer of the library's own.
    pub fn add(
        &mut self,
        memory: Extent,
        rights: Rights,
        used_as: Use,
        agent: &mut Agent,
    ) -> Result<ExportGuard, Error> {
        self.check_room(1)?;
        let token = self.new_token();
        self.insert(token, memory, rights, used_as, agent);
        self.guarded += 1;
        Ok(ExportGuard { token, dropped: self.for_guards.clone() })
    }

    /// There must be room.
    pub fn insert(&mut self, token: Token, memory: Extent, rights: Rights, used_as: Use, agent: &mut Agent) {
        let export = Export {
            token,
            block: memory.block(),
            offset: memory.range.start as u64,
            len: memory.size() as u64,
            writable: rights.writable,
            to: rights.to,
        };
        self.entries.insert(token, Entry { export, memory, used_as, revoking: false });
        agent.descriptors.push(Descriptor::Export(export));
    }

    pub fn revoke(&mut self, token: Token, agent: &mut Agent) {
        let Some(entry) = self.entries.get_mut(&token) else { return };
        if !std::mem::replace(&mut entry.revoking, true) {
            agent.descriptors.push(match entry.used_as {
                Use::Body | Use::Staging => Descriptor::Withdraw(token),
                Use::PartOf(_) => Descriptor::Revoke(token),
            });
        }
        if agent.state == AgentState::Fenced {
            self.on_revoked(token);
        }
    }

    /// False only if no part has come back, and no guard can have been dropped.
    #[inline]
    pub fn has_news(&self) -> bool {
        !self.revoked_parts.is_empty() || self.guarded > 0
    }

    /// Revokes the exports whose guards have been dropped.
    #[inline]
    pub fn revoke_dropped(&mut self, agent: &mut Agent) {
        while self.guarded > 0
            && let Ok(token) = self.dropped.try_recv()
        {
            self.guarded -= 1;
            self.revoke(token, agent);
        }
    }

    pub fn on_revoked(&mut self, token: Token) {
        if self.entries.get(&token).is_some_and(|entry| entry.revoking)
            && let Some(Entry { used_as: Use::PartOf(whole), .. }) = self.entries.remove(&token)
        {
            self.revoked_parts.push_back(whole);
        }
    }

    #[inline]
    pub fn pop_revoked_part(&mut self) -> Option<Token> {
        self.revoked_parts.pop_front()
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

    pub fn on_agent_fenced(&mut self) {
        for token in Vec::from_iter(self.entries.keys().copied()) {
            self.on_revoked(token);
        }
    }
}
