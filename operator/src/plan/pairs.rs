//! Makes and deletes a job's `LaneSet`s: one for each pair of the incarnations present that [should have](super::records)
//! one.
//!
//! A lane set is deleted only when its pair is no longer wanted, never because a port or an agent is down.

use std::collections::{HashMap, HashSet};
use std::ops::ControlFlow;

use fastrand::Rng;
use k8s_openapi::{
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference},
    jiff::Timestamp,
};
use kube::{Resource, ResourceExt};
use laneway_crds::{
    GROUP_LABEL, Generation, LaneSet, LaneSetSpec, LaneSpec, MAX_LANE_SETS, Provider, TRANSPORT_LABEL, TransportMember,
    condition::reason,
    group_of, lane_set_name, node_label,
    pairing::{self, Pair, pair},
};

use super::{
    Guard, Kind, NamespaceQuota, Plan, TransportObjects, Write, epoch::ActiveEpoch, lanes, nodes::MemberNodes,
    records::Records, summary::LaneCounts,
};

pub(super) fn plan<'a>(
    mut quota: NamespaceQuota,
    objects: &'a TransportObjects,
    running: &ActiveEpoch,
    nodes: &MemberNodes,
    counts: &mut LaneCounts<'a>,
    now: Timestamp,
    rng: &mut Rng,
) -> Plan {
    let mut records = Records::new(objects, running, nodes);
    let mut plan = Plan { writes: std::mem::take(&mut records.deletions), wake: None };
    let mut pairs = HashSet::new();
    for set in objects.lane_sets.values().filter(|set| objects.owns(&set.spec.transport_uid)) {
        let departed = objects.departed(set);
        let ends = pair(&set.spec.a.member, &set.spec.b.member);
        // One with a pairId stands for lanes that its ends have made, and they have made none yet in a new epoch.
        let is_right = set.spec.pair_id == records.pair_id(ends)
            && (set.spec.pair_id.is_none() || set.spec.epoch >= running.epoch);
        let is_wanted = departed.is_none() && is_right && records.is_wanted(ends) && pairs.insert(ends);
        if is_wanted {
            counts.count(set, running);
        }
        // A later epoch than the Transport's means that the view of the Transport is stale.
        if set.spec.epoch > running.epoch || set.metadata.deletion_timestamp.is_some() {
            continue;
        }
        if is_wanted {
            plan.merge(lanes::maintain(set, running, nodes, now, rng));
        } else {
            let guard =
                departed.map(|end| Guard::Member { name: end.member.clone(), incarnation: end.incarnation.clone() });
            plan.writes.push(Write::delete(Kind::LaneSet, &set.metadata, guard));
        }
    }

    let namespace = running.transport.namespace().unwrap_or_default();
    let allowed = quota.observed.policy.check(&namespace, &running.config.fabric);
    let mut begun = BegunGroups::of(&pairs, running.config.eager_lane_sets());
    let (mut missing, complete) = missing(&records, pairs);
    if !complete {
        let advice = match records.is_all() {
            true => "use laneRecords Unhealthy, pairing SameLocalRank or connect OnDemand",
            false => "these need one each, since their agents have no control connection; see kubectl get fabricnodes",
        };
        let why = format!("a Transport may have {MAX_LANE_SETS} lane sets as objects: {advice}");
        counts.withhold(reason::LIMIT_EXCEEDED, why);
    }
    if !missing.is_empty() {
        quota.reserve_for_older(running.transport);
    }
    missing.sort_unstable_by_key(|&ends| (!begun.has(group_of(ends.0)), group_of(ends.0), ends));
    for ends in missing {
        let Some((one, other)) = objects.member(ends.0).zip(objects.member(ends.1)) else { continue };
        let provider = records.provider(ends).or_else(|| nodes.provider(&one.spec.node, &other.spec.node));
        let pair_id = records.pair_id(ends);
        if provider.is_none() {
            counts.block(&one.spec.node, &other.spec.node);
        }
        if pair_id.is_none() {
            counts.count_missing(running, group_of(ends.0));
        }
        let set = provider.map(|provider| new_lane_set(running, one, other, provider, pair_id));
        // The name may still be held by a lane set of an earlier Transport.
        let Some(set) = set.filter(|set| !objects.lane_sets.contains_key(&set.name_any())) else { continue };
        if let Err(why) = &allowed {
            counts.withhold(reason::NOT_ALLOWED, why.clone());
        } else if let Err(why) = quota.check_room(begun.room_for(group_of(ends.0))).and_then(|()| quota.take(&set.spec))
        {
            counts.withhold(reason::LIMIT_EXCEEDED, why);
        } else {
            begun.count(group_of(ends.0));
            plan.writes.push(Write::Create(set));
        }
    }
    counts.add_summaries(&records.summaries, records.least_lane_sets(), running);
    plan
}

/// The groups that have a lane set. Under a limit they are completed first, so that two never wait for each other's half.
struct BegunGroups<'a> {
    lane_sets: HashMap<&'a str, u64>,
    /// The lane sets of a complete group, and how many these lack in all.
    each: u64,
    lacking: u64,
}

impl<'a> BegunGroups<'a> {
    fn of(pairs: &HashSet<Pair<'a>>, each: u64) -> Self {
        let mut groups = Self { lane_sets: HashMap::new(), each, lacking: 0 };
        pairs.iter().for_each(|ends| groups.count(group_of(ends.0)));
        groups
    }

    fn has(&self, group: Option<&str>) -> bool {
        group.is_none_or(|group| self.lane_sets.contains_key(group))
    }

    fn count(&mut self, group: Option<&'a str>) {
        let Some(count) = group.map(|group| self.lane_sets.entry(group).or_default()) else { return };
        *count += 1;
        if *count <= self.each {
            self.lacking = if *count == 1 { self.lacking + self.each } else { self.lacking } - 1;
        }
    }

    /// How many more lane sets the namespace must have room for, if that group is to get one.
    fn room_for(&self, group: Option<&str>) -> u64 {
        if self.has(group) || self.lacking == 0 { 0 } else { self.lacking + self.each }
    }
}

/// The wanted pairs that are not among `known`, and whether that is all of them. It stops at the limit, so that a huge
/// mesh costs little.
fn missing<'a>(records: &Records<'a, '_>, mut known: HashSet<Pair<'a>>) -> (Vec<Pair<'a>>, bool) {
    let mut missing = Vec::new();
    let visited = records.visit_wanted(|pair| {
        if known.insert(pair) {
            if known.len() as u64 > MAX_LANE_SETS {
                return ControlFlow::Break(());
            }
            missing.push(pair);
        }
        ControlFlow::Continue(())
    });
    (missing, visited.is_continue())
}

fn new_lane_set(
    running: &ActiveEpoch,
    one: &TransportMember,
    other: &TransportMember,
    provider: Provider,
    pair_id: Option<String>,
) -> Box<LaneSet> {
    let ActiveEpoch { transport, config, .. } = running;
    let (a, b) = pairing::ends(config, one.end(), other.end());
    let name = transport.name_any();
    let labels = [
        (TRANSPORT_LABEL.into(), name.clone()),
        (node_label(&a.node), String::new()),
        (node_label(&b.node), String::new()),
    ];
    // Without blockOwnerDeletion, which would need a right to the Transport's finalizers.
    let owner = transport.owner_ref(&()).map(|owner| OwnerReference { controller: Some(true), ..owner });
    let metadata = ObjectMeta {
        name: Some(lane_set_name(&name, &a, &b)),
        namespace: transport.namespace(),
        labels: Some(labels.into_iter().chain(one.group().map(|group| (GROUP_LABEL.into(), group.into()))).collect()),
        owner_references: owner.map(|owner| vec![owner]),
        ..ObjectMeta::default()
    };
    let lane = LaneSpec { requested_rebuilds: running.status.requested_rebuilds, ..LaneSpec::new(Generation::FIRST) };
    let spec = LaneSetSpec {
        transport: name,
        transport_uid: transport.uid().unwrap_or_default(),
        epoch: running.epoch,
        config_digest: running.config_digest.clone(),
        fabric_digest: running.fabric_digest.clone(),
        provider,
        a,
        b,
        lanes: vec![lane; config.lanes as usize],
        pair_id,
    };
    Box::new(LaneSet { metadata, spec, status: None })
}
