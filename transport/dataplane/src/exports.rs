//! A member's exports, and the keys that its peers hold to them.
//!
//! A key belongs to one lane, and everything about it is said on that lane, in order:
//! Resolve, Grant, Revoke, Released. So a key ends with its lane, and a rebuild needs
//! no clean-up between the ends.
//!
//! An export is revoked once no lane has a key to it. The peer is asked first. After
//! [`GRACE`] its windows are invalidated, or where that cannot be done its lane is fenced.
//!
//! The library, not the agent, knows which exports exist: a handle can reach a peer before
//! its export reaches the agent. So a token that is unknown here is put to the library.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use laneway_ipc::bulk::{Export, MAX_EXPORTS, Status, Token};
use laneway_ipc::descriptor::Descriptor;
use laneway_ipc::message::Incarnation;

use crate::engine::{Context, Force};
use crate::frame::{Frame, Grant};
use crate::provider::{Pin, WireId, Wires};

/// How long a peer, or a chunk in flight, is waited for before force is used.
pub const GRACE: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Resolve {
    pub wire: WireId,
    pub peer: Incarnation,
    pub token: Token,
    pub offset: u64,
}

#[derive(Debug)]
struct Entry {
    export: Export,
    /// The lanes by which it can be touched.
    holders: Vec<WireId>,
    /// While it is being revoked: when force is next used, and whether that is the last resort.
    force: Option<(Instant, bool)>,
}

#[derive(Debug, Default)]
pub(crate) struct Exports {
    table: BTreeMap<Token, Entry>,
    /// Until they are released, even if they have been invalidated.
    grants: BTreeMap<(WireId, Token), Vec<Grant>>,
    invalidating: BTreeMap<(WireId, u32), Token>,
    /// These wait for the library, a block, or the provider.
    parked: Vec<Resolve>,
    fencing: BTreeSet<WireId>,
}

impl Exports {
    pub fn len(&self) -> usize {
        self.table.len()
    }

    fn tokens_on(&self, wire: WireId) -> impl Iterator<Item = Token> {
        self.grants.range((wire, Token(0))..=(wire, Token(u64::MAX))).map(|(&(_, token), _)| token)
    }

    pub fn any_on(&self, wire: WireId) -> bool {
        self.tokens_on(wire).next().is_some()
    }

    /// Nothing more may be posted to this wire.
    pub fn on_fencing(&mut self, wire: WireId) {
        self.fencing.insert(wire);
        self.parked.retain(|parked| parked.wire != wire);
    }
}

impl<W: Wires> Context<W> {
    pub fn export(&mut self, export: Export) -> Result<(), String> {
        if self.exports.table.len() >= MAX_EXPORTS {
            return Err(format!("it has more than {MAX_EXPORTS} exports"));
        }
        self.exports.table.entry(export.token).or_insert(Entry { export, holders: Vec::new(), force: None });
        self.retry_resolves();
        Ok(())
    }

    pub fn resolve(&mut self, resolve: Resolve) {
        if !self.exports.table.contains_key(&resolve.token) {
            self.to_member.push(Descriptor::Ask(resolve.token));
        }
        self.answer(resolve);
    }

    pub fn retry_resolves(&mut self) {
        std::mem::take(&mut self.exports.parked).into_iter().for_each(|resolve| self.answer(resolve));
    }

    fn answer(&mut self, resolve: Resolve) {
        match self.grant(resolve) {
            Ok(Some(grant)) => self.wires.send(resolve.wire, &Frame::Grant(grant)),
            Ok(None) => self.exports.parked.push(resolve),
            Err(status) => self.wires.send(resolve.wire, &Frame::Refuse { token: resolve.token, status }),
        }
    }

    fn grant(&mut self, Resolve { wire, peer, token, offset }: Resolve) -> Result<Option<Grant>, Status> {
        let Some(Entry { export, holders, force }) = self.exports.table.get_mut(&token) else { return Ok(None) };
        if force.is_some() {
            return Err(Status::Revoked);
        }
        if export.to.is_some_and(|only| only != peer) {
            return Err(Status::NotForUs);
        }
        let Some(block) = self.blocks.get(&export.block) else { return Ok(None) };
        let block = block.as_ref().map_err(|&why| Status::RemoteMemory(why))?;
        let end = export.offset.checked_add(export.len).filter(|&end| end <= block.len && export.len > 0);
        let (end, offset) = (end.ok_or(Status::OutOfRange)?, offset.min(export.len - 1));

        let mut given = self.exports.grants.get(&(wire, token)).into_iter().flatten();
        if let Some(grant) = given.find(|grant| (grant.start..grant.end).contains(&offset)) {
            return Ok(Some(*grant));
        }
        let range = match self.wires.pin(wire, block, export.offset + offset) {
            Pin::Piece(piece) => piece.start.max(export.offset)..piece.end.min(end),
            Pin::Pending => return Ok(None),
            Pin::Refused(why) => return Err(Status::RemoteMemory(why)),
        };
        let (start, end) = (range.start - export.offset, range.end - export.offset);
        let key = self.wires.expose(wire, block, range, export.writable).map_err(Status::RemoteMemory)?;
        let Some(key) = key else { return Ok(None) };
        let grant = Grant { token, len: export.len, writable: export.writable, start, end, key };
        self.exports.grants.entry((wire, token)).or_default().push(grant);
        if !holders.contains(&wire) {
            holders.push(wire);
        }
        Ok(Some(grant))
    }

    pub fn revoke(&mut self, token: Token) {
        for resolve in self.exports.parked.extract_if(.., |parked| parked.token == token) {
            self.wires.send(resolve.wire, &Frame::Refuse { token, status: Status::Revoked });
        }
        match self.exports.table.get_mut(&token) {
            None => self.to_member.push(Descriptor::Revoked(token)),
            Some(Entry { force: Some(_), .. }) => {}
            Some(Entry { holders, force, .. }) => {
                for &wire in holders.iter().filter(|wire| !self.exports.fencing.contains(wire)) {
                    self.wires.send(wire, &Frame::Revoke { token });
                }
                *force = Some((self.now + GRACE, false));
                self.forces.insert((self.now + GRACE, Force::Export(token)));
                self.let_go(token, None);
            }
        }
    }

    /// Notes that `wire` cannot touch the export any more, and ends a revocation that waits for nothing else.
    fn let_go(&mut self, token: Token, wire: Option<WireId>) {
        let Some(Entry { holders, force, .. }) = self.exports.table.get_mut(&token) else { return };
        holders.retain(|&holder| Some(holder) != wire);
        if let (true, Some((time, _))) = (holders.is_empty(), *force) {
            self.exports.table.remove(&token);
            self.forces.remove(&(time, Force::Export(token)));
            self.to_member.push(Descriptor::Revoked(token));
        }
    }

    pub fn on_released(&mut self, wire: WireId, token: Token) {
        for grant in self.exports.grants.remove(&(wire, token)).unwrap_or_default() {
            self.exports.invalidating.remove(&(wire, grant.key.key));
            self.wires.close(wire, grant.key.key);
        }
        self.let_go(token, Some(wire));
    }

    pub fn on_invalidated(&mut self, wire: WireId, key: u32) {
        let Some(token) = self.exports.invalidating.remove(&(wire, key)) else { return };
        let mut grants = self.exports.grants.get(&(wire, token)).into_iter().flatten();
        if !grants.any(|grant| self.exports.invalidating.contains_key(&(wire, grant.key.key))) {
            self.let_go(token, Some(wire));
        }
    }

    pub fn on_fenced(&mut self, wire: WireId) {
        self.exports.fencing.remove(&wire);
        self.exports.invalidating.retain(|&(holder, _), _| holder != wire);
        for token in self.exports.tokens_on(wire).collect::<Vec<_>>() {
            self.exports.grants.remove(&(wire, token));
            self.let_go(token, Some(wire));
        }
    }

    /// Takes an export from the peers that have not given it back. Gives the lanes that must be fenced for that.
    pub fn force_export(&mut self, token: Token) -> Vec<WireId> {
        let Exports { table, grants, invalidating, fencing, .. } = &mut self.exports;
        let Some(Entry { holders, force: Some((time, last_resort)), .. }) = table.get_mut(&token) else {
            return Vec::new();
        };
        let mut stubborn: Vec<_> = holders.iter().copied().filter(|wire| !fencing.contains(wire)).collect();
        if !std::mem::replace(last_resort, true) {
            // An invalidation queues behind the lane's other work, which may be stuck too.
            *time = self.now + GRACE / 2;
            self.forces.insert((*time, Force::Export(token)));
            stubborn.retain(|&wire| {
                let keys = grants.get(&(wire, token)).into_iter().flatten().map(|grant| grant.key.key);
                let all = keys.clone().all(|key| self.wires.invalidate(wire, key));
                invalidating.extend(keys.filter(|_| all).map(|key| ((wire, key), token)));
                !all
            });
        }
        stubborn
    }
}
