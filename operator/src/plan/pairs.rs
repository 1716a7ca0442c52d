//! Which lane sets a job should have: one for each connected pair of the incarnations present.
//!
//! A lane set is deleted only when its pair is no longer wanted, never because a port or an agent is down.

use std::collections::{BTreeMap, HashSet};

use fastrand::Rng;
use k8s_openapi::{
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference},
    jiff::Timestamp,
};
use kube::{Resource, ResourceExt};
use laneway_crds::{
    Config, Connect, Generation, LaneSet, LaneSetSpec, LaneSpec, MAX_LANE_SETS, Pairing, Provider, TRANSPORT_LABEL,
    TransportMember, condition::reason, lane_set_name, node_label,
};

use super::{Guard, Job, Kind, Observed, Plan, Room, Running, Write, lanes, nodes::Nodes, summary::Tally};

/// The names of two members, the lesser first.
type Pair<'a> = (&'a str, &'a str);

fn pair<'a>(one: &'a str, other: &'a str) -> Pair<'a> {
    (one.min(other), one.max(other))
}

pub(super) fn plan<'a>(
    observed: &Observed,
    job: &'a Job,
    running: &Running,
    nodes: &Nodes,
    tally: &mut Tally<'a>,
    now: Timestamp,
    rng: &mut Rng,
) -> Plan {
    let mut plan = Plan::default();
    let mut pairs = HashSet::new();
    for set in job.lane_sets.values().filter(|set| job.owns(&set.spec.transport_uid)) {
        let (departed, ends) = (job.departed(set), pair(&set.spec.a.member, &set.spec.b.member));
        let is_wanted = departed.is_none() && is_wanted(job, running.config, ends) && pairs.insert(ends);
        if is_wanted {
            tally.count(set, running);
        }
        // A later epoch than the Transport's means that the view of the Transport is stale.
        if set.spec.epoch > running.epoch || set.metadata.deletion_timestamp.is_some() {
            continue;
        }
        if is_wanted {
            plan.absorb(lanes::maintain(set, running, nodes, now, rng));
        } else {
            let guard =
                departed.map(|end| Guard::Member { name: end.member.clone(), incarnation: end.incarnation.clone() });
            plan.writes.push(Write::delete(Kind::LaneSet, &set.metadata, guard));
        }
    }

    let namespace = running.transport.namespace().unwrap_or_default();
    let mut room = Room::of(observed, &namespace);
    let allowed = observed.policy.check(&namespace, &running.config.fabric);
    let (mut missing, complete) = missing(job, running.config, pairs);
    if !complete {
        let why =
            format!("a Transport may have {MAX_LANE_SETS} lane sets: use pairing SameLocalRank or connect OnDemand");
        tally.withhold(reason::LIMIT_EXCEEDED, why);
    }
    if !missing.is_empty() {
        room.yield_to_older(observed, running.transport);
    }
    missing.sort_unstable();
    for (one, other) in missing.into_iter().filter_map(|(one, other)| job.member(one).zip(job.member(other))) {
        let provider = nodes.provider(&one.spec.node, &other.spec.node);
        tally.count_missing(running, provider.is_none().then_some((&one.spec.node, &other.spec.node)));
        let set = provider.map(|provider| new_lane_set(running, one, other, provider));
        // The name may still be held by a lane set of an earlier Transport.
        let Some(set) = set.filter(|set| !job.lane_sets.contains_key(&set.name_any())) else { continue };
        if let Err(why) = &allowed {
            tally.withhold(reason::NOT_ALLOWED, why.clone());
        } else if let Err(why) = room.take(&set.spec) {
            tally.withhold(reason::LIMIT_EXCEEDED, why);
        } else {
            plan.writes.push(Write::Create(set));
        }
    }
    plan
}

fn is_wanted(job: &Job, config: &Config, (one, other): Pair<'_>) -> bool {
    let Some((x, y)) = job.member(one).zip(job.member(other)).map(|(x, y)| (&x.spec, &y.spec)) else { return false };
    config.pairs(&x.role, x.rank, &y.role, y.rank).is_some_and(|connect| {
        connect == Connect::Eager || x.wants.iter().any(|it| it == other) || y.wants.iter().any(|it| it == one)
    })
}

/// The wanted pairs that are not among `known`, and whether that is all of them. It looks only at pairs that get a
/// lane set, and stops at the limit, so that neither a large sparse job nor a huge mesh costs much.
fn missing<'a>(job: &'a Job, config: &Config, mut known: HashSet<Pair<'a>>) -> (Vec<Pair<'a>>, bool) {
    let mut missing = Vec::new();
    let add = |pair| {
        let is_new = known.insert(pair);
        (!is_new || known.len() as u64 <= MAX_LANE_SETS).then(|| missing.extend(is_new.then_some(pair)))
    };
    let complete = each_wanted(job, config, add).is_some();
    (missing, complete)
}

/// Stops when `visit` gives `None`. A pair may come twice.
fn each_wanted<'a>(job: &'a Job, config: &Config, mut visit: impl FnMut(Pair<'a>) -> Option<()>) -> Option<()> {
    let mut by_role = BTreeMap::<&str, BTreeMap<u32, Vec<&str>>>::new();
    for (name, member) in job.present() {
        let spec = &member.spec;
        let Some(role) = config.role(&spec.role) else { continue };
        by_role.entry(&spec.role).or_default().entry(role.local_rank(spec.rank)).or_default().push(name);
        let allowed =
            |peer: &TransportMember| config.pairs(&spec.role, spec.rank, &peer.spec.role, peer.spec.rank).is_some();
        let mut peers = spec.wants.iter().filter(|peer| job.member(peer).is_some_and(allowed));
        peers.try_for_each(|peer| visit(pair(name, peer)))?;
    }

    for (role, ours) in &by_role {
        for (peer_role, theirs) in by_role.range(*role..) {
            let Some(connection) = config.connection(role, peer_role).filter(|c| c.connect == Connect::Eager) else {
                continue;
            };
            for (&local_rank, members) in ours {
                let local_ranks = match connection.pairing {
                    Pairing::All => 0..=u32::MAX,
                    Pairing::SameLocalRank => local_rank..=local_rank,
                };
                for peer in theirs.range(local_ranks).flat_map(|(_, peers)| peers) {
                    members.iter().filter(|name| *name != peer).try_for_each(|name| visit(pair(name, peer)))?;
                }
            }
        }
    }
    Some(())
}

fn new_lane_set(running: &Running, one: &TransportMember, other: &TransportMember, provider: Provider) -> Box<LaneSet> {
    let Running { transport, config, .. } = running;
    let (mut a, mut b) = (one.end(), other.end());
    if (!config.names(&a.role, &b.role), &a.role, a.rank) > (!config.names(&b.role, &a.role), &b.role, b.rank) {
        std::mem::swap(&mut a, &mut b);
    }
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
