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
    Config, Connect, Generation, LaneSet, LaneSetSpec, LaneSpec, Pairing, Provider, TRANSPORT_LABEL, TransportMember,
    lane_set_name, node_label,
};

use super::{Guard, Job, Kind, Plan, Running, Write, lanes, nodes::Nodes, summary::Tally};

/// The names of two members, the lesser first.
type Pair<'a> = (&'a str, &'a str);

fn pair<'a>(one: &'a str, other: &'a str) -> Pair<'a> {
    (one.min(other), one.max(other))
}

pub(super) fn plan<'a>(
    job: &'a Job,
    running: &Running,
    nodes: &Nodes,
    tally: &mut Tally<'a>,
    now: Timestamp,
    rng: &mut Rng,
) -> Plan {
    let mut plan = Plan::default();
    let mut missing = wanted(job, running.config);

    for set in job.lane_sets.values().filter(|set| job.owns(&set.spec.transport_uid)) {
        let departed = job.departed(set);
        let is_wanted = departed.is_none() && missing.remove(&pair(&set.spec.a.member, &set.spec.b.member));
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

    let mut missing = Vec::from_iter(missing);
    missing.sort_unstable();
    for (one, other) in missing.into_iter().filter_map(|(one, other)| job.member(one).zip(job.member(other))) {
        let provider = nodes.provider(&one.spec.node, &other.spec.node);
        tally.count_missing(running, provider.is_none().then_some((&one.spec.node, &other.spec.node)));
        let set = provider.map(|provider| new_lane_set(running, one, other, provider));
        // The name may still be held by a lane set of an earlier Transport.
        plan.writes.extend(set.filter(|set| !job.lane_sets.contains_key(&set.name_any())).map(Write::Create));
    }
    plan
}

/// Looks only at pairs that get a lane set, so that a large sparse job stays cheap.
fn wanted<'a>(job: &'a Job, config: &Config) -> HashSet<Pair<'a>> {
    let mut wanted = HashSet::new();
    let mut by_role = BTreeMap::<&str, BTreeMap<u32, Vec<&str>>>::new();
    for (name, member) in job.present() {
        let spec = &member.spec;
        let Some(role) = config.role(&spec.role) else { continue };
        by_role.entry(&spec.role).or_default().entry(role.local_rank(spec.rank)).or_default().push(name);
        let allowed =
            |peer: &TransportMember| config.pairs(&spec.role, spec.rank, &peer.spec.role, peer.spec.rank).is_some();
        let peers = spec.wants.iter().filter(|peer| job.member(peer).is_some_and(allowed));
        wanted.extend(peers.map(|peer| pair(name, peer)));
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
                    wanted.extend(members.iter().filter(|name| *name != peer).map(|name| pair(name, peer)));
                }
            }
        }
    }
    wanted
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
    let lane = LaneSpec { requested_rebuilds: running.requested_rebuilds, ..LaneSpec::new(Generation::FIRST) };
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
