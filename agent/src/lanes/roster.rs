//! Who a member's peers are, from the `TransportMember` objects.
//!
//! Gone is final, so it is said at once only when it is certain: the object says
//! so, or another incarnation has the rank. An object that is merely deleted may be
//! put back by its agent, and gets a moment for that.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use kube::ResourceExt;
use laneway_crds::{self as crds, Connect, MAX_WANTS, TransportMember};
use laneway_ipc::message::{Identity, Incarnation, Phase, ToMember};

use super::{Action, Context};

const GRACE: Duration = Duration::from_secs(5);

struct Entry {
    name: String,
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
    wanted: BTreeSet<Incarnation>,
    wants_changed: bool,
    complete_at: Option<Instant>,
}

impl Entry {
    fn introduce<W>(&mut self, cx: &mut Context<W>) {
        let (me, peer) = (&cx.me, &self.identity);
        let news = match cx.config.pairs(&me.role, me.rank, &peer.role, peer.rank) {
            Some(connect) => Some((self.phase, connect == Connect::OnDemand)),
            // An edit has parted the two, and another may join them again.
            None => self.told.map(|_| (Phase::Joining, false)),
        };
        if let Some((phase, on_demand)) = news.filter(|_| news != self.told) {
            self.told = news;
            cx.act(Action::Tell(ToMember::Present { peer: peer.clone(), phase, on_demand }));
        }
    }
}

impl Roster {
    /// A peer that the member has been told of.
    pub fn identity(&self, peer: Incarnation) -> Option<&Identity> {
        self.entries.get(&peer).filter(|entry| entry.told.is_some()).map(|entry| &entry.identity)
    }

    /// Gives the peers that this may have changed.
    pub fn observe<W>(
        &mut self,
        member: &TransportMember,
        exists: bool,
        now: Instant,
        cx: &mut Context<W>,
    ) -> Vec<Incarnation> {
        let spec = &member.spec;
        let Some(incarnation) = spec.incarnation.parse().ok().filter(|_| spec.transport_uid == cx.transport_uid) else {
            return Vec::new();
        };
        let phase = match spec.phase {
            crds::Phase::Gone => {
                self.remove(incarnation, cx);
                return vec![incarnation];
            }
            _ if !exists => {
                self.missing.entry(incarnation).or_insert(now + GRACE);
                return Vec::new();
            }
            crds::Phase::Joining => Phase::Joining,
            crds::Phase::Ready => Phase::Ready,
            crds::Phase::Draining => Phase::Draining,
        };
        let name = member.name_any();
        let replaced = self.holders.get(&name).copied().filter(|&holder| holder != incarnation);
        replaced.into_iter().for_each(|holder| self.remove(holder, cx));
        self.holders.insert(name.clone(), incarnation);
        self.missing.remove(&incarnation);

        let identity = Identity { role: spec.role.clone(), rank: spec.rank, incarnation };
        let entry = self.entries.entry(incarnation).or_insert(Entry { name, identity, phase, told: None });
        entry.phase = phase;
        entry.introduce(cx);
        self.wants_changed |= self.wanted.contains(&incarnation);
        replaced.into_iter().chain([incarnation]).collect()
    }

    fn remove<W>(&mut self, peer: Incarnation, cx: &mut Context<W>) {
        self.missing.remove(&peer);
        self.wants_changed |= self.wanted.remove(&peer);
        if let Some(entry) = self.entries.remove(&peer) {
            self.holders.remove(&entry.name);
            if entry.told.is_some() {
                cx.act(Action::Tell(ToMember::Gone { peer }));
            }
        }
    }

    pub fn introduce_all<W>(&mut self, cx: &mut Context<W>) {
        self.entries.values_mut().for_each(|entry| entry.introduce(cx));
        self.wants_changed = true;
    }

    pub fn synced(&mut self, now: Instant) {
        self.complete_at = Some(now + GRACE);
    }

    /// A wish may come before its peer is known, just after the member has attached again.
    pub fn want(&mut self, peer: Incarnation, wanted: bool) {
        self.wants_changed = true;
        if !wanted {
            self.wanted.remove(&peer);
        } else if self.wanted.len() < MAX_WANTS || self.entries.contains_key(&peer) {
            self.wanted.insert(peer);
        }
    }

    pub fn changed_wants(&mut self) -> Option<Vec<String>> {
        let known = self.wanted.iter().filter_map(|peer| self.entries.get(peer));
        let on_demand = known.filter(|entry| entry.told.is_some_and(|(_, on_demand)| on_demand));
        let names = on_demand.take(MAX_WANTS).map(|entry| entry.name.clone());
        std::mem::take(&mut self.wants_changed).then(|| names.collect())
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.missing.values().copied().chain(self.complete_at).min()
    }

    /// Gives the peers that are now gone.
    pub fn tick<W>(&mut self, now: Instant, cx: &mut Context<W>) -> Vec<Incarnation> {
        let gone: Vec<_> = self.missing.iter().filter(|(_, time)| **time <= now).map(|(&peer, _)| peer).collect();
        gone.iter().for_each(|&peer| self.remove(peer, cx));
        if self.complete_at.take_if(|time| *time <= now).is_some() {
            cx.act(Action::Tell(ToMember::RosterComplete));
        }
        gone
    }
}
