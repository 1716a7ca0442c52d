//! Which lane sets a job should have: one for each connected pair of the incarnations present.
//!
//! A lane set is deleted only when its pair is no longer wanted, never because a port or an agent is down.

use std::{collections::HashSet, ops::ControlFlow};

use fastrand::Rng;
use k8s_openapi::{
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference},
    jiff::Timestamp,
};
use kube::{Resource, ResourceExt};
use laneway_crds::{
    Config, Generation, LaneSet, LaneSetSpec, LaneSpec, MAX_LANE_SETS, Provider, TRANSPORT_LABEL, TransportMember,
    condition::reason,
    lane_set_name, node_label,
    pairing::{self, Members, Pair, pair},
};

use super::{
    Guard, Kind, NamespaceQuota, Observed, Plan, TransportObjects, Write, epoch::ActiveEpoch, lanes,
    nodes::MemberNodes, summary::LaneCounts,
};

pub(super) fn plan<'a>(
    observed: &Observed,
    objects: &'a TransportObjects,
    running: &ActiveEpoch,
    nodes: &MemberNodes,
    counts: &mut LaneCounts<'a>,
    now: Timestamp,
    rng: &mut Rng,
) -> Plan {
    let mut plan = Plan::default();
    let members: Members = objects.present().collect();
    let mut pairs = HashSet::new();
    for set in objects.lane_sets.values().filter(|set| objects.owns(&set.spec.transport_uid)) {
        let departed = objects.departed(set);
        let ends = pair(&set.spec.a.member, &set.spec.b.member);
        let is_wanted = departed.is_none() && pairing::is_wanted(running.config, &members, ends) && pairs.insert(ends);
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
    let mut quota = NamespaceQuota::of(observed, &namespace);
    let allowed = observed.policy.check(&namespace, &running.config.fabric);
    let (mut missing, complete) = missing(running.config, &members, pairs);
    if !complete {
        let why =
            format!("a Transport may have {MAX_LANE_SETS} lane sets: use pairing SameLocalRank or connect OnDemand");
        counts.withhold(reason::LIMIT_EXCEEDED, why);
    }
    if !missing.is_empty() {
        quota.reserve_for_older(observed, running.transport);
    }
    missing.sort_unstable();
    for (one, other) in missing.into_iter().filter_map(|(one, other)| objects.member(one).zip(objects.member(other))) {
        let provider = nodes.provider(&one.spec.node, &other.spec.node);
        counts.count_missing(running, provider.is_none().then_some((&one.spec.node, &other.spec.node)));
        let set = provider.map(|provider| new_lane_set(running, one, other, provider));
        // The name may still be held by a lane set of an earlier Transport.
        let Some(set) = set.filter(|set| !objects.lane_sets.contains_key(&set.name_any())) else { continue };
        if let Err(why) = &allowed {
            counts.withhold(reason::NOT_ALLOWED, why.clone());
        } else if let Err(why) = quota.take(&set.spec) {
            counts.withhold(reason::LIMIT_EXCEEDED, why);
        } else {
            plan.writes.push(Write::Create(set));
        }
    }
    plan
}

/// The wanted pairs that are not among `known`, and whether that is all of them. It stops at the limit, so that a huge
/// mesh costs little.
fn missing<'a>(config: &Config, members: &Members<'a>, mut known: HashSet<Pair<'a>>) -> (Vec<Pair<'a>>, bool) {
    let mut missing = Vec::new();
    let visited = pairing::visit_wanted(config, members, |pair| {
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
) -> Box<LaneSet> {
    let ActiveEpoch { transport, config, .. } = running;
    let (a, b) = pairing::ends(config, one, other);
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
        labels: Some(labels.into()),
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
    };
    Box::new(LaneSet { metadata, spec, status: None })
}
