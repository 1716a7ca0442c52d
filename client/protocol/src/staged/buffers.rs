//! The staging buffers, and the bound on their memory.
//!
//! A buffer is exported to one peer, and is kept for that peer's next piece, which then needs no new rkey. The peers
//! share the budget evenly, but each is always granted one piece.

use std::collections::BTreeMap;

use laneway_ipc::bulk::Token;

use super::wire::Refusal;
use crate::base::Base;
use crate::memory::Extent;
use crate::rma::{ExportGuard, Rights, Use};
use crate::rpc::Below;
use crate::{Error, Micros, NEVER, PeerKey};

/// An idle buffer is let go after between one and two of these.
const IDLE: Micros = 100_000;

pub(super) struct StagingBuffer {
    pub memory: Extent,
    export: Option<ExportGuard>,
}

impl StagingBuffer {
    /// A new one has none, and still holds whatever the pool last had there.
    pub fn token(&self) -> Option<Token> {
        self.export.as_ref().map(|export| export.token)
    }

    pub fn export_to(&mut self, peer: PeerKey, below: &mut Below) -> Result<Token, Error> {
        if let Some(token) = self.token() {
            return Ok(token);
        }
        let user = below.base.roster.get(peer).ok_or_else(|| Error::peer_gone("the user"))?;
        let rights = Rights { writable: true, to: Some(user.identity.incarnation) };
        let export = below.rma.exports.add(self.memory.clone(), rights, Use::Staging, &mut below.base.agent)?;
        Ok(self.export.insert(export).token)
    }
}

#[derive(Default)]
struct Share {
    /// Of all the peer's buffers, the idle ones included.
    bytes: usize,
    /// With the time since which each has been idle. It is a stack, so that the warmest is used next.
    idle: Vec<(StagingBuffer, Micros)>,
}

pub(super) struct StagingBuffers {
    /// None is empty.
    shares: BTreeMap<PeerKey, Share>,
    bytes: usize,
    next_sweep: Micros,
    /// No buffer is kept idle any more.
    closed: bool,
}

impl Default for StagingBuffers {
    fn default() -> Self {
        Self { shares: BTreeMap::new(), bytes: 0, next_sweep: NEVER, closed: false }
    }
}

impl StagingBuffers {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn next_sweep(&self) -> Micros {
        self.next_sweep
    }

    pub fn take(&mut self, peer: PeerKey, len: usize, base: &Base) -> Result<StagingBuffer, Refusal> {
        while let Some((buffer, _)) = self.shares.get_mut(&peer).and_then(|share| share.idle.pop()) {
            if buffer.memory.size() >= len {
                return Ok(buffer);
            }
            self.discard(peer, buffer);
        }
        let size = len.next_power_of_two();
        if !self.fits(peer, size, base) {
            return Err(Refusal::Busy);
        }
        let memory = base.pool.alloc(size).map_err(Refusal::Failed)?;
        self.shares.entry(peer).or_default().bytes += size;
        self.bytes += size;
        Ok(StagingBuffer { memory, export: None })
    }

    /// Whether the peer may hold `more` bytes than it does.
    fn fits(&self, peer: PeerKey, more: usize, base: &Base) -> bool {
        let budget = base.limits.staging_budget();
        let is_within = |share: &Share| share.bytes + more <= budget / self.shares.len() && self.bytes + more <= budget;
        self.shares.get(&peer).is_none_or(is_within)
    }

    pub fn put_back(&mut self, peer: PeerKey, buffer: StagingBuffer, below: &Below) {
        let fits = !self.closed && self.fits(peer, 0, below.base);
        match self.shares.get_mut(&peer) {
            Some(share) if fits => {
                share.idle.push((buffer, below.now));
                self.next_sweep = self.next_sweep.min(below.now + IDLE);
            }
            _ => self.discard(peer, buffer),
        }
    }

    /// Its memory goes back to the pool once the agent has revoked it.
    pub fn discard(&mut self, peer: PeerKey, buffer: StagingBuffer) {
        let Some(share) = self.shares.get_mut(&peer) else { return };
        share.bytes -= buffer.memory.size();
        self.bytes -= buffer.memory.size();
        if share.bytes == 0 {
            self.shares.remove(&peer);
        }
    }

    pub fn remove_peer(&mut self, peer: PeerKey) {
        self.bytes -= self.shares.remove(&peer).map_or(0, |share| share.bytes);
    }

    pub fn close(&mut self) {
        self.closed = true;
        self.sweep(NEVER);
    }

    pub fn sweep(&mut self, now: Micros) {
        if now < self.next_sweep {
            return;
        }
        let mut stale = Vec::new();
        for (&peer, share) in &mut self.shares {
            stale
                .extend(share.idle.extract_if(.., |(_, since)| *since + IDLE <= now).map(|(buffer, _)| (peer, buffer)));
        }
        for (peer, buffer) in stale {
            self.discard(peer, buffer);
        }
        let any_idle = self.shares.values().any(|share| !share.idle.is_empty());
        self.next_sweep = if any_idle { now + IDLE } else { NEVER };
    }
}
