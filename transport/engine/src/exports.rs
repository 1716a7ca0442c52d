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
use crate::frame::{Frame, KeyGrant};
use crate::ids::ConnectionId;
use crate::provider::{Provider, Registration};

/// How long a peer, or a chunk in flight, is waited for before force is used.
pub const GRACE: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Resolve {
    pub connection: ConnectionId,
    pub peer: Incarnation,
    pub token: Token,
    pub offset: u64,
}

#[derive(Debug)]
struct Entry {
    export: Export,
    /// The lanes by which it can be touched.
    holders: Vec<ConnectionId>,
    /// While it is being revoked: when force is next used, and whether that is the last resort.
    force: Option<(Instant, bool)>,
}

#[derive(Debug, Default)]
pub(crate) struct Exports {
    table: BTreeMap<Token, Entry>,
    /// Until they are released, even if they have been invalidated.
    grants: BTreeMap<(ConnectionId, Token), Vec<KeyGrant>>,
    invalidating: BTreeMap<(ConnectionId, u32), Token>,
    /// These wait for the library, a block, or the provider.
    parked: Vec<Resolve>,
    fencing: BTreeSet<ConnectionId>,
}

impl Exports {
    pub fn len(&self) -> usize {
        self.table.len()
    }

    fn tokens_on(&self, connection: ConnectionId) -> impl Iterator<Item = Token> {
        self.grants.range((connection, Token(0))..=(connection, Token(u64::MAX))).map(|(&(_, token), _)| token)
    }

    pub fn any_on(&self, connection: ConnectionId) -> bool {
        self.tokens_on(connection).next().is_some()
    }

    /// Nothing more may be posted to this connection.
    pub fn on_fencing(&mut self, connection: ConnectionId) {
        self.fencing.insert(connection);
        self.parked.retain(|parked| parked.connection != connection);
    }
}

impl<W: Provider> Context<W> {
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
            Ok(Some(grant)) => self.provider.send(resolve.connection, &Frame::Grant(grant)),
            Ok(None) => self.exports.parked.push(resolve),
            Err(status) => self.provider.send(resolve.connection, &Frame::Refuse { token: resolve.token, status }),
        }
    }

    fn grant(&mut self, Resolve { connection, peer, token, offset }: Resolve) -> Result<Option<KeyGrant>, Status> {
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

        let mut given = self.exports.grants.get(&(connection, token)).into_iter().flatten();
        if let Some(grant) = given.find(|grant| (grant.start..grant.end).contains(&offset)) {
            return Ok(Some(*grant));
        }
        let (range, needs_flush) = match self.provider.register(connection, block, export.offset + offset) {
            Registration::Ready { range, needs_flush } => {
                (range.start.max(export.offset)..range.end.min(end), needs_flush)
            }
            Registration::Pending => return Ok(None),
            Registration::Refused(why) => return Err(Status::RemoteMemory(why)),
        };
        let (start, end) = (range.start - export.offset, range.end - export.offset);
        let key = self.provider.grant_key(connection, block, range, export.writable).map_err(Status::RemoteMemory)?;
        let Some(key) = key else { return Ok(None) };
        let grant = KeyGrant { token, len: export.len, writable: export.writable, start, end, key, needs_flush };
        self.exports.grants.entry((connection, token)).or_default().push(grant);
        if !holders.contains(&connection) {
            holders.push(connection);
        }
        Ok(Some(grant))
    }

    pub fn revoke(&mut self, token: Token) {
        for resolve in self.exports.parked.extract_if(.., |parked| parked.token == token) {
            self.provider.send(resolve.connection, &Frame::Refuse { token, status: Status::Revoked });
        }
        match self.exports.table.get_mut(&token) {
            None => self.to_member.push(Descriptor::Revoked(token)),
            Some(Entry { force: Some(_), .. }) => {}
            Some(Entry { holders, force, .. }) => {
                for &connection in holders.iter().filter(|connection| !self.exports.fencing.contains(connection)) {
                    self.provider.send(connection, &Frame::Revoke { token });
                }
                *force = Some((self.now + GRACE, false));
                self.forces.insert((self.now + GRACE, Force::Export(token)));
                self.let_go(token, None);
            }
        }
    }

    /// Notes that `connection` cannot touch the export any more, and ends a revocation that waits for nothing else.
    fn let_go(&mut self, token: Token, connection: Option<ConnectionId>) {
        let Some(Entry { holders, force, .. }) = self.exports.table.get_mut(&token) else { return };
        holders.retain(|&holder| Some(holder) != connection);
        if let (true, Some((time, _))) = (holders.is_empty(), *force) {
            self.exports.table.remove(&token);
            self.forces.remove(&(time, Force::Export(token)));
            self.to_member.push(Descriptor::Revoked(token));
        }
    }

    pub fn on_released(&mut self, connection: ConnectionId, token: Token) {
        for grant in self.exports.grants.remove(&(connection, token)).unwrap_or_default() {
            self.exports.invalidating.remove(&(connection, grant.key.rkey));
            self.provider.release_key(connection, grant.key.rkey);
        }
        self.let_go(token, Some(connection));
    }

    pub fn on_invalidated(&mut self, connection: ConnectionId, key: u32) {
        let Some(token) = self.exports.invalidating.remove(&(connection, key)) else { return };
        let mut grants = self.exports.grants.get(&(connection, token)).into_iter().flatten();
        if !grants.any(|grant| self.exports.invalidating.contains_key(&(connection, grant.key.rkey))) {
            self.let_go(token, Some(connection));
        }
    }

    pub fn on_fenced(&mut self, connection: ConnectionId) {
        self.exports.fencing.remove(&connection);
        self.exports.invalidating.retain(|&(holder, _), _| holder != connection);
        for token in self.exports.tokens_on(connection).collect::<Vec<_>>() {
            self.exports.grants.remove(&(connection, token));
            self.let_go(token, Some(connection));
        }
    }

    /// Takes an export from the peers that have not given it back. Gives the lanes that must be fenced for that.
    pub fn force_export(&mut self, token: Token) -> Vec<ConnectionId> {
        let Exports { table, grants, invalidating, fencing, .. } = &mut self.exports;
        let Some(Entry { holders, force: Some((time, last_resort)), .. }) = table.get_mut(&token) else {
            return Vec::new();
        };
        let mut stubborn: Vec<_> = holders.iter().copied().filter(|connection| !fencing.contains(connection)).collect();
        if !std::mem::replace(last_resort, true) {
            // An invalidation queues behind the lane's other work, which may be stuck too.
            *time = self.now + GRACE / 2;
            self.forces.insert((*time, Force::Export(token)));
            stubborn.retain(|&connection| {
                let keys = grants.get(&(connection, token)).into_iter().flatten().map(|grant| grant.key.rkey);
                let all = keys.clone().all(|key| self.provider.invalidate_key(connection, key));
                invalidating.extend(keys.filter(|_| all).map(|key| ((connection, key), token)));
                !all
            });
        }
        stubborn
    }
}
