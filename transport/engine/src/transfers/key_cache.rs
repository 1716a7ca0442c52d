//! The keys that one lane holds to a peer's exports.
//!
//! A key is kept until the peer revokes it, and is given back only when no chunk that uses it is in flight.

use std::collections::BTreeMap;

use laneway_ipc::bulk::{Direction, Segment, Status, Token};

use crate::frame::KeyGrant;

/// No Revoke comes for an export that a lane has no key to, so distances are forgotten when there are this many.
const MAX_DISTANCES: usize = 4096;

#[derive(Debug, Default)]
struct HeldKeys {
    grants: Vec<KeyGrant>,
    /// A Resolve has been sent and not answered.
    is_resolving: bool,
    chunks_in_flight: usize,
    is_revoked: bool,
}

#[derive(Debug, Default)]
pub(super) struct KeyCache {
    exports: BTreeMap<Token, HeldKeys>,
    resolves_in_flight: usize,
    /// Of the exports that the peer has called far from this lane.
    distances: BTreeMap<Token, u8>,
}

impl KeyCache {
    /// The key for the start of `segment`, if this lane has it. Fails unless the whole transfer is allowed, which
    /// reaches as far as `reach` into the export.
    #[inline]
    pub fn find(
        &self,
        token: Token,
        direction: Direction,
        reach: u64,
        segment: Segment,
    ) -> Result<Option<KeyGrant>, Status> {
        let Some(held) = self.exports.get(&token) else { return Ok(None) };
        let covers = |grant: &&KeyGrant| segment.len == 0 || (grant.start..grant.end).contains(&segment.remote);
        match held.grants.first() {
            _ if held.is_revoked => Err(Status::Revoked),
            Some(grant) if reach > grant.len => Err(Status::OutOfRange),
            Some(grant) if direction == Direction::Write && !grant.writable => Err(Status::ReadOnly),
            _ => Ok(held.grants.iter().find(covers).copied()),
        }
    }

    pub fn resolves_in_flight(&self) -> usize {
        self.resolves_in_flight
    }

    pub fn is_resolving(&self, token: Token) -> bool {
        self.exports.get(&token).is_some_and(|held| held.is_resolving)
    }

    #[inline]
    pub fn distance(&self, token: Token) -> u8 {
        self.distances.get(&token).copied().unwrap_or(0)
    }

    pub fn on_far(&mut self, token: Token, distance: u8) {
        self.on_refuse(token);
        if self.distances.len() == MAX_DISTANCES {
            self.distances.clear();
        }
        self.distances.insert(token, distance.max(1));
    }

    pub fn is_in_use(&self, token: Token) -> bool {
        self.exports.get(&token).is_some_and(|held| held.chunks_in_flight > 0)
    }

    pub fn on_resolve_sent(&mut self, token: Token) {
        self.exports.entry(token).or_default().is_resolving = true;
        self.resolves_in_flight += 1;
    }

    fn on_answer(&mut self, token: Token) -> &mut HeldKeys {
        self.resolves_in_flight = self.resolves_in_flight.saturating_sub(1);
        let held = self.exports.entry(token).or_default();
        held.is_resolving = false;
        held
    }

    pub fn on_grant(&mut self, grant: KeyGrant) {
        self.on_answer(grant.token).grants.push(grant);
    }

    pub fn on_refuse(&mut self, token: Token) {
        let held = self.on_answer(token);
        if held.grants.is_empty() && !held.is_revoked {
            self.exports.remove(&token);
        }
    }

    #[inline]
    pub fn on_chunks_posted(&mut self, token: Token, chunks: usize) {
        self.exports.entry(token).or_default().chunks_in_flight += chunks;
    }

    /// Says whether the export's keys are now to be given back.
    #[inline]
    #[must_use]
    pub fn on_chunks_completed(&mut self, token: Token, chunks: usize) -> bool {
        let Some(held) = self.exports.get_mut(&token) else { return false };
        held.chunks_in_flight -= chunks;
        held.is_revoked && self.remove_if_unused(token)
    }

    /// Says whether the export's keys are to be given back at once.
    #[must_use]
    pub fn on_revoke(&mut self, token: Token) -> bool {
        self.exports.entry(token).or_default().is_revoked = true;
        self.remove_if_unused(token)
    }

    fn remove_if_unused(&mut self, token: Token) -> bool {
        let is_unused = self.exports.get(&token).is_some_and(|held| held.chunks_in_flight == 0);
        if is_unused {
            self.exports.remove(&token);
        }
        is_unused
    }
}
