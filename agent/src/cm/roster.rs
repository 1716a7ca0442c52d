//! Who a member's peers are, from the `TransportMember` objects.
//!
//! Gone is final, so it is said at once only when it is certain: the object says
//! so, or another incarnation has the rank. An object that is merely deleted may be
//! put back by its agent, and gets a moment for that.
//!
//! An incarnation is bound to the name under which it was first seen, since a process can name another's.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use kube::ResourceExt;
use laneway_crds::{self as crds, Connect, End, MAX_WANTS, TransportMember};
use laneway_ipc::message::{Identity, Incarnation, Phase, ToMember};

use super::action::Action;
use super::local_member::LocalMember;

const GRACE: Duration = Duration::from_secs(5);

struct Entry {
    name: String,
    node: String,
    identity: Identity,
    phase: Phase,
    /// The phase and whether it is on demand, as last told to the member.
    told: Option<(Phase, bool)>,
}

#[derive(Default)]
pub struct Roster {
    entries: BTreeMap<Incarnation, Entry>,
    holders: BTreeMap<String, Incarnation>,
    /// When each member whose object is missing is given up.
    missing: BTreeMap<Incarnation, Instant>,
    /// The same, in the order of time.
    expiries: BTreeSet<(Instant, Incarnation)>,
    wanted: BTreeSet<Incarnation>,
    wants_changed: bool,
    complete_at: Option<Instant>,
}

impl Entry {
    fn introduce<C>(&mut self, local: &mut LocalMember<C>) {
        let me = &local.me;
        let peer = &self.identity;
        let current = match local.config.pairs(&me.role, me.rank, &peer.role, peer.rank) {
            Some(connect) => Some((self.phase, connect == Connect::OnDemand)),
            // An edit has parted the two, and another may join them again.
            None => self.told.map(|_| (Phase::Joining, false)),
        };
        if let Some((phase, on_demand)) = current.filter(|_| current != self.told) {
            self.told = current;
            local.act(Action::Tell(ToMember::Present { peer: peer.clone(), phase, on_demand }));
        }
    }
}

impl Roster {
    /// A peer that the member has been told of.
    pub fn identity(&self, peer: Incarnation) -> Option<&Identity> {
        self.entries.get(&peer).filter(|entry| entry.told.is_some()).map(|entry| &entry.identity)
    }

    /// Every peer that the member has been told of.
    pub fn peers(&self) -> impl Iterator<Item = Incarnation> {
        self.entries.iter().filter(|(_, entry)| entry.told.is_some()).map(|(peer, _)| *peer)
    }

    /// A peer as its lane sets name it.
    pub fn end(&self, peer: Incarnation) -> Option<End> {
        let Entry { name, node, identity: Identity { role, rank, .. }, .. } = self.entries.get(&peer)?;
        let incarnation = peer.to_string();
        Some(End { member: name.clone(), role: role.clone(), rank: *rank, incarnation, node: node.clone() })
    }

    pub fn is_wanted(&self, peer: Incarnation) -> bool {
        self.wanted.contains(&peer)
    }

    pub fn phase(&self, peer: Incarnation) -> Option<Phase> {
        self.entries.get(&peer).map(|entry| entry.phase)
    }

    /// Whether some incarnation is known to hold the rank of this name.
    pub fn is_held(&self, name: &str) -> bool {
        self.holders.contains_key(name)
    }

    /// Whether the incarnation is known under another name than this.
    pub fn is_of_another(&self, peer: Incarnation, name: &str) -> bool {
        self.entries.get(&peer).is_some_and(|entry| entry.name != name)
    }

    /// Gives the peers that this may have changed.
    pub fn observe<C>(
        &mut self,
        member: &TransportMember,
        exists: bool,
        now: Instant,
        local: &mut LocalMember<C>,
    ) -> Vec<Incarnation> {
        let spec = &member.spec;
        let Some(incarnation) = spec.incarnation.parse().ok().filter(|_| spec.transport_uid == local.transport_uid)
        else {
            return Vec::new();
        };
        let name = member.name_any();
        let is_copy =
            self.is_of_another(incarnation, &name) || (incarnation == local.me.incarnation && name != local.end.member);
        if is_copy || member.group() != crds::group_of(&local.end.member) {
            return Vec::new();
        }
        let phase = match spec.phase {
            crds::Phase::Gone => {
                self.remove(incarnation, local);
                return vec![incarnation];
            }
            _ if !exists => {
                let expiry = *self.missing.entry(incarnation).or_insert(now + GRACE);
                self.expiries.insert((expiry, incarnation));
                return Vec::new();
            }
            crds::Phase::Joining => Phase::Joining,
            crds::Phase::Ready => Phase::Ready,
            crds::Phase::Draining => Phase::Draining,
        };
        let replaced = self.holders.get(&name).copied().filter(|&holder| holder != incarnation);
        if let Some(holder) = replaced {
            self.remove(holder, local);
        }
        self.holders.insert(name.clone(), incarnation);
        self.cancel_expiry(incarnation);

        let identity = Identity { role: spec.role.clone(), rank: spec.rank, incarnation };
        let node = spec.node.clone();
        let entry = self.entries.entry(incarnation).or_insert(Entry { name, node, identity, phase, told: None });
        entry.phase = phase;
        entry.introduce(local);
        self.wants_changed |= self.wanted.contains(&incarnation);
        replaced.into_iter().chain([incarnation]).collect()
    }

    fn cancel_expiry(&mut self, peer: Incarnation) {
        if let Some(expiry) = self.missing.remove(&peer) {
            self.expiries.remove(&(expiry, peer));
        }
    }

    fn remove<C>(&mut self, peer: Incarnation, local: &mut LocalMember<C>) {
        self.cancel_expiry(peer);
        self.wants_changed |= self.wanted.remove(&peer);
        if let Some(entry) = self.entries.remove(&peer) {
            self.holders.remove(&entry.name);
            if entry.told.is_some() {
                local.act(Action::Tell(ToMember::Gone { peer }));
            }
        }
    }

    pub fn introduce_all<C>(&mut self, local: &mut LocalMember<C>) {
        for entry in self.entries.values_mut() {
            entry.introduce(local);
        }
        self.wants_changed = true;
    }

    pub fn synced(&mut self, now: Instant) {
        self.complete_at = Some(now + GRACE);
    }

    /// A want may come before its peer is known, just after the member has attached again.
    pub fn want(&mut self, peer: Incarnation, wanted: bool) {
        self.wants_changed = true;
        if !wanted {
            self.wanted.remove(&peer);
        } else if self.wanted.len() < MAX_WANTS || self.entries.contains_key(&peer) {
            self.wanted.insert(peer);
        }
    }

    pub fn review_wants(&mut self) {
        self.wants_changed = true;
    }

    /// Leaves out peers on nodes that are not `needed`.
    pub fn changed_wants(&mut self, needed: impl Fn(&str) -> bool) -> Option<Vec<String>> {
        if !std::mem::take(&mut self.wants_changed) {
            return None;
        }
        let known = self.wanted.iter().filter_map(|peer| self.entries.get(peer)).filter(|entry| needed(&entry.node));
        let on_demand = known.filter(|entry| entry.told.is_some_and(|(_, on_demand)| on_demand));
        let names = on_demand.take(MAX_WANTS).map(|entry| entry.name.clone());
        Some(names.collect())
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.expiries.first().map(|&(time, _)| time).into_iter().chain(self.complete_at).min()
    }

    /// Gives the peers that are now gone.
    pub fn tick<C>(&mut self, now: Instant, local: &mut LocalMember<C>) -> Vec<Incarnation> {
        let mut gone = Vec::new();
        while let Some(&(time, peer)) = self.expiries.first()
            && time <= now
        {
            self.remove(peer, local);
            gone.push(peer);
        }
        if self.complete_at.take_if(|time| *time <= now).is_some() {
            local.act(Action::Tell(ToMember::RosterComplete));
        }
        gone
    }
}
