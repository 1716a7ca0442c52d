//! `Config`: a Transport's spec once `resolve` has checked it, and the questions asked of it.
//!
//! Every answer about a pair of roles or members is the same from either end.

use std::time::Duration;

use crate::{Connect, Fabric, LaneRecords, Pairing, Role, TransportSpec, digest};

/// The size of both slots for calls towards a role that the caller's role does not name.
pub const RETURN_SLOT_SIZE: u32 = 4096;

/// A role needs no further resolving once it has been checked.
pub type RoleConfig = Role;

/// A valid spec, with sizes in bytes.
#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub roles: Vec<RoleConfig>,
    /// With any, the counts below are those of one group.
    pub group_by: Vec<String>,
    pub lanes: u32,
    pub slots_per_lane: u32,
    pub request_slot_size: u32,
    pub response_slot_size: u32,
    pub request_timeout: Duration,
    pub fabric: Fabric,
    pub lane_records: LaneRecords,
}

/// How the members of two roles are connected.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Connection {
    pub pairing: Pairing,
    pub connect: Connect,
}

impl Config {
    /// The digest of the lanes and the slot geometry.
    pub fn config_digest(&self) -> String {
        let default = TransportSpec::default();
        let bytes = |size: u32| Some(u64::from(size));
        let lines = [
            digest::line("lanes", Some(self.lanes), Some(default.lanes)),
            digest::line("slotsPerLane", Some(self.slots_per_lane), Some(default.slots_per_lane)),
            digest::line("requestSlotSize", bytes(self.request_slot_size), default.request_slot_size.bytes()),
            digest::line("responseSlotSize", bytes(self.response_slot_size), default.response_slot_size.bytes()),
        ];
        digest::of_lines("config", lines)
    }

    /// The digest of the fabric settings, except for those that name a node's own hardware.
    pub fn fabric_digest(&self) -> String {
        digest::of_fabric(&self.fabric)
    }

    pub fn role(&self, name: &str) -> Option<&RoleConfig> {
        self.roles.iter().find(|role| role.name == name)
    }

    /// Whether a rank is one that its role's `replicas` do not provide for.
    pub fn is_beyond_replicas(&self, role: &str, rank: u32) -> bool {
        self.role(role).and_then(Role::expected_members).is_some_and(|members| u64::from(rank) >= members)
    }

    /// Whether `caller` lists `callee` under connectsTo.
    pub fn names(&self, caller: &str, callee: &str) -> bool {
        self.declared(caller, callee).is_some()
    }

    fn declared(&self, caller: &str, callee: &str) -> Option<Connection> {
        let to = self.role(caller)?.connects_to.iter().find(|to| to.role == callee)?;
        Some(Connection { pairing: to.pairing, connect: to.connect })
    }

    /// The request and response slot sizes for calls in one direction.
    pub fn slot_sizes(&self, caller_role: &str, callee_role: &str) -> (u32, u32) {
        if self.names(caller_role, callee_role) {
            (self.request_slot_size, self.response_slot_size)
        } else {
            (RETURN_SLOT_SIZE, RETURN_SLOT_SIZE)
        }
    }

    /// How two roles are connected. Where each names the other, both get at least what they asked for.
    pub fn connection(&self, role_a: &str, role_b: &str) -> Option<Connection> {
        match (self.declared(role_a, role_b), self.declared(role_b, role_a)) {
            (Some(x), Some(y)) => {
                Some(Connection { pairing: x.pairing.min(y.pairing), connect: x.connect.min(y.connect) })
            }
            (x, y) => x.or(y),
        }
    }

    /// When two members get a lane set, or `None` if they never do.
    pub fn pairs(&self, role_a: &str, rank_a: u32, role_b: &str, rank_b: u32) -> Option<Connect> {
        let connection = self.connection(role_a, role_b)?;
        let paired = match connection.pairing {
            Pairing::All => true,
            Pairing::SameLocalRank => self.role(role_a)?.local_rank(rank_a) == self.role(role_b)?.local_rank(rank_b),
        };
        (paired && (role_a, rank_a) != (role_b, rank_b)).then_some(connection.connect)
    }

    /// The lane sets of the whole job once every member has joined and every on-demand pair is in use.
    /// `None` if a connected role leaves out `replicas`.
    pub fn expected_lane_sets(&self) -> Option<u64> {
        self.lane_sets(|_, _| true)
    }

    /// The lane sets that are sure to be made: those of `Eager` connections between roles with `replicas`.
    pub fn eager_lane_sets(&self) -> u64 {
        let is_eager =
            |a: &Role, b: &Role| self.connection(&a.name, &b.name).is_some_and(|it| it.connect == Connect::Eager);
        self.lane_sets(|a, b| a.replicas.and(b.replicas).is_some() && is_eager(a, b)).unwrap_or(0)
    }

    fn lane_sets(&self, counts: impl Fn(&Role, &Role) -> bool) -> Option<u64> {
        let mut ends = 0_u128;
        let connected = self.roles.iter().flat_map(|role| self.peer_roles(role));
        for (role, peer, pairing) in connected.filter(|(role, peer, _)| counts(role, peer)) {
            let connected = match pairing {
                Pairing::All => role.processes_per_pod,
                Pairing::SameLocalRank => role.processes_per_pod.min(peer.processes_per_pod),
            };
            ends += u128::from(role.replicas?) * u128::from(connected) * u128::from(peers(role, peer, pairing)?);
        }
        Some(u64::try_from(ends / 2).unwrap_or(u64::MAX))
    }

    /// The most bytes of slot bodies that a member of this role holds, over all its lane sets.
    /// `None` if there is no such role, or one that it is connected to leaves out `replicas`.
    pub fn slot_memory(&self, role: &str) -> Option<u64> {
        self.peer_roles(self.role(role)?).try_fold(0_u64, |sum, (role, peer, pairing)| {
            let each = self.slot_memory_per_peer(&role.name, &peer.name);
            Some(sum.saturating_add(peers(role, peer, pairing)?.saturating_mul(each)))
        })
    }

    /// The bytes of slot bodies at each end of one lane set between these roles: both directions' slots.
    pub fn slot_memory_per_peer(&self, role: &str, peer_role: &str) -> u64 {
        let out = self.slot_sizes(role, peer_role);
        let back = self.slot_sizes(peer_role, role);
        let slot: u64 = [out.0, out.1, back.0, back.1].into_iter().map(u64::from).sum();
        u64::from(self.lanes) * u64::from(self.slots_per_lane) * slot
    }

    fn peer_roles<'a>(&'a self, role: &'a Role) -> impl Iterator<Item = (&'a Role, &'a Role, Pairing)> {
        self.roles.iter().filter_map(move |peer| Some((role, peer, self.connection(&role.name, &peer.name)?.pairing)))
    }
}

/// How many members of `peer` a connected member of `role` pairs with.
fn peers(role: &Role, peer: &Role, pairing: Pairing) -> Option<u64> {
    let all = match pairing {
        Pairing::All => peer.expected_members()?,
        Pairing::SameLocalRank => peer.replicas?.into(),
    };
    Some(all.saturating_sub((role.name == peer.name).into()))
}
