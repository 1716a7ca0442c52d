//! Which pairs of members have a `LaneSet`, and of which kind.
//!
//! With `laneRecords: All`, each that is wanted. With `Unhealthy` the agents make the lane sets themselves, and there
//! are objects only for those that their summaries name, and between nodes that have no control connection.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::ControlFlow;

use laneway_crds::pairing::{self, Members, Pair, pair};
use laneway_crds::{Config, Connect, LaneSummarySpec, Provider, pair_id};

use super::{Kind, TransportObjects, Write, epoch::ActiveEpoch, nodes::MemberNodes};

pub(super) struct Records<'a, 'r> {
    running: &'r ActiveEpoch<'r>,
    members: Members<'a>,
    /// Nodes whose agents know no control connection, and so no lane set without an object.
    older: BTreeSet<&'a str>,
    /// Pairs of nodes without a control connection.
    apart: BTreeSet<Pair<'a>>,
    unhealthy: BTreeMap<Pair<'a>, Option<Provider>>,
    /// Those of this epoch whose agents are alive.
    pub summaries: Vec<&'a LaneSummarySpec>,
    pub deletions: Vec<Write>,
}

impl<'a, 'r> Records<'a, 'r> {
    pub fn new(objects: &'a TransportObjects, running: &'r ActiveEpoch, nodes: &MemberNodes) -> Self {
        let members: Members = objects.present().collect();
        let (older, apart, unhealthy, summaries, deletions) = Default::default();
        let mut this = Self { running, members, older, apart, unhealthy, summaries, deletions };
        let mut used = BTreeSet::new();
        if !this.is_all() {
            used.extend(objects.present().map(|(_, member)| member.spec.node.as_str()));
            this.older.extend(used.iter().filter(|node| nodes.is_older(node)));
        }
        for summary in objects.summaries.values().filter(|summary| objects.owns(&summary.spec.transport_uid)) {
            let spec = &summary.spec;
            if used.contains(&*spec.node) && !this.older.contains(&*spec.node) {
                this.read(spec, nodes);
            } else if spec.epoch <= running.epoch && summary.metadata.deletion_timestamp.is_none() {
                this.deletions.push(Write::delete(Kind::Summary, &summary.metadata, None));
            }
        }
        this
    }

    /// An agent speaks only for lane sets with an end on its own node.
    fn read(&mut self, summary: &'a LaneSummarySpec, nodes: &MemberNodes) {
        self.apart.extend(summary.unreachable_nodes.iter().map(|node| pair(&summary.node, node)));
        if summary.epoch != self.running.epoch || nodes.is_lost(&summary.node) {
            return;
        }
        self.summaries.push(summary);
        for unhealthy in &summary.unhealthy {
            let ends = pair(&unhealthy.a, &unhealthy.b);
            let Some((x, y)) = self.members.get(ends.0).zip(self.members.get(ends.1)) else { continue };
            let (x, y) = (&x.spec, &y.spec);
            if [&x.node, &y.node].contains(&&summary.node)
                && pairing::connect(self.config(), &self.members, ends).is_some()
            {
                let provider = self.unhealthy.entry(ends).or_default();
                *provider = provider.or(unhealthy.provider);
            }
        }
    }

    fn config(&self) -> &Config {
        self.running.config
    }

    pub fn is_all(&self) -> bool {
        self.config().lane_records.is_all()
    }

    fn nodes(&self, (one, other): Pair<'_>) -> Option<Pair<'a>> {
        Some(pair(&self.members.get(one)?.spec.node, &self.members.get(other)?.spec.node))
    }

    fn has_older_end(&self, ends: Pair<'_>) -> bool {
        self.nodes(ends).is_some_and(|(one, other)| self.older.contains(one) || self.older.contains(other))
    }

    fn needs_api(&self, ends: Pair<'_>) -> bool {
        self.is_all() || self.has_older_end(ends) || self.nodes(ends).is_some_and(|nodes| self.apart.contains(&nodes))
    }

    /// Whether both members are present and should have an object now.
    pub fn is_wanted(&self, ends: Pair<'a>) -> bool {
        self.unhealthy.contains_key(&ends)
            || (self.needs_api(ends) && pairing::is_wanted(self.config(), &self.members, ends))
    }

    /// Visits every pair that should have an object now, until `visit` breaks. A pair may be visited twice.
    pub fn visit_wanted(&self, mut visit: impl FnMut(Pair<'a>) -> ControlFlow<()>) -> ControlFlow<()> {
        if self.is_all() {
            return pairing::visit_wanted(self.config(), &self.members, visit);
        }
        self.unhealthy.keys().copied().try_for_each(&mut visit)?;
        if self.older.is_empty() && self.apart.is_empty() {
            return ControlFlow::Continue(());
        }
        let mut visit_if_needed = |ends| if self.needs_api(ends) { visit(ends) } else { ControlFlow::Continue(()) };
        pairing::visit_on_demand(self.config(), &self.members, &mut visit_if_needed)?;
        if self.config().eager_lane_sets() == 0 {
            return ControlFlow::Continue(());
        }

        // By node, so that one that is lost does not cost a pass over every pair of the job.
        let mut by_node = BTreeMap::<&str, Vec<_>>::new();
        for (&name, member) in &self.members {
            by_node.entry(&member.spec.node).or_default().push(name);
        }
        let with_older = self.older.iter().flat_map(|&older| by_node.keys().map(move |&node| (older, node)));
        for (here, there) in self.apart.iter().copied().chain(with_older) {
            let Some((here, there)) = by_node.get(here).zip(by_node.get(there)) else { continue };
            for (one, other) in here.iter().flat_map(|&one| there.iter().map(move |&other| (one, other))) {
                if pairing::connect(self.config(), &self.members, pair(one, other)) == Some(Connect::Eager) {
                    visit_if_needed(pair(one, other))?;
                }
            }
        }
        ControlFlow::Continue(())
    }

    /// The `pairId` that a pair's object must have.
    pub fn pair_id(&self, ends: Pair<'_>) -> Option<String> {
        if self.is_all() || self.has_older_end(ends) {
            return None;
        }
        let (a, b) = pairing::ends(self.config(), self.members.get(ends.0)?.end(), self.members.get(ends.1)?.end());
        Some(pair_id(self.running.transport.metadata.uid.as_ref()?, &a, &b))
    }

    /// What a pair's lanes run on already, if that is listed.
    pub fn provider(&self, ends: Pair<'a>) -> Option<Provider> {
        let is_local = self.nodes(ends).is_some_and(|(one, other)| one == other);
        let could_carry =
            |it: &Provider| self.config().fabric.providers.contains(it) && (*it != Provider::Local || is_local);
        self.unhealthy.get(&ends).copied().flatten().filter(could_carry)
    }

    /// The lane sets that the members present should have, whatever has been reported of them.
    pub fn least_lane_sets(&self) -> u64 {
        if self.is_all() { 0 } else { pairing::count_eager(self.config(), &self.members) }
    }
}
