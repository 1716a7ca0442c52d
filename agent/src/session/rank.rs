//! Chooses the rank that a joining process claims.
//!
//! A pod with an index of its own gets its ranks from that. A pod without one, such as a Deployment's, takes the lowest
//! free index in its group. A process that asks for any local rank takes the lowest that no live process of its pod has.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use kube::ResourceExt;
use kube::api::ListParams;
use laneway_crds::admission::{self, Admission};
use laneway_crds::{
    Config, GROUP_LABEL, Group, Limit, Pairing, PodState, Role, TRANSPORT_LABEL, TransportMember, node_label,
};
use laneway_ipc::message::{Join, Refusal};
use laneway_k8s::{list_readable, with_timeout};

use super::claim::{Claim, ClaimError, SEEN_AS_DEAD, TAKEN_FOR_DEAD, holder_state, live_pod};
use crate::agent::Agent;
use crate::volume::PodRef;

/// How many other indexes a pod tries, from one list, once it has lost the race for the lowest.
const FURTHER_TRIES: usize = 7;

/// One try at a rank, or at the one that an earlier agent granted. `since` is when the first was made, and
/// `max_lane_sets` is the namespace's limit.
pub async fn claim_rank(
    agent: &Arc<Agent>,
    pod: &PodRef,
    join: &Join,
    (transport_uid, config): (&str, &Config),
    max_lane_sets: Option<Limit<u64>>,
    since: Instant,
) -> Result<Claim, ClaimError> {
    let denied = |why: String| {
        ClaimError::Refused(
            Refusal::Denied,
            format!("pod {} cannot join transport {}: {why}", pod.name, join.transport),
        )
    };
    let found = live_pod(agent, &pod.namespace, &pod.name, &pod.uid).await?;
    let found = found.ok_or_else(|| denied("the pod has been deleted".into()))?;
    let claim = |role: &str, rank| Claim::new(agent, &found, join, transport_uid, role, rank);

    if let Some(grant) = &join.granted {
        if grant.transport_uid != transport_uid {
            return Err(denied("the Transport was deleted and made again; join anew".into()));
        }
        let mut claim = claim(&grant.role, grant.rank);
        if !config.group_by.is_empty() {
            // The pod's labels may have changed since.
            let here = list_readable(&claim.api, &ListParams::default().labels(&on_this_node(agent, &claim))).await?;
            let own = here.iter().find(|stored| claim.is_ours(stored));
            claim = claim.in_group(own.and_then(|own| Group::of_member(&own.metadata)).as_ref());
        }
        return match with_timeout(claim.api.get_opt(&claim.name())).await? {
            Some(stored) => claim.check(&stored).map(|()| claim),
            None => Err(denied(TAKEN_FOR_DEAD.into())),
        };
    }
    let asked_for = Some(join.local_rank).filter(|&local_rank| local_rank != Join::ANY_LOCAL_RANK);
    let Admission { role, group, index } =
        admission::admit(config, found.labels(), asked_for.unwrap_or(0)).map_err(denied)?;
    let claim = |role: &str, rank| claim(role, rank).in_group(group.as_ref());
    // One at a time, so that the processes of a pod find each other's index and local rank.
    let _permit = if index.is_none() || asked_for.is_none() { Some(agent.indexing.lock().await) } else { None };
    let local_rank = match asked_for {
        Some(local_rank) => local_rank,
        None if pairs_by_local_rank(config, role) => {
            let why =
                format!("role {} is paired by SameLocalRank, so \"any\" will not do: give a local rank", role.name);
            return Err(denied(why));
        }
        None => lowest_free_local_rank(agent, config, role, &claim(&role.name, 0), since).await?,
    };
    let at = |index| {
        // The operator has admitted the lane sets of `replicas` pods, and sees no others being made.
        let is_beyond = !config.lane_records.is_all() && role.replicas.is_some_and(|replicas| index >= replicas);
        if let Some(Limit { source, .. }) = max_lane_sets.as_ref().filter(|_| is_beyond) {
            let reason = format!(
                "pod {} would have index {index}, which is beyond the replicas of role {}, and its namespace has a \
                 limit on lane sets ({source}): raise replicas",
                pod.name, role.name
            );
            return Err(ClaimError::Refused(Refusal::LimitExceeded, reason));
        }
        Ok(claim(&role.name, admission::rank(role, index, local_rank).map_err(denied)?))
    };
    match index {
        Some(index) => {
            let claim = at(index)?;
            claim.take(config, since).await.map(|()| claim)
        }
        None => take_lowest_free(agent, config, role, &at(0)?, at, since).await,
    }
}

fn pairs_by_local_rank(config: &Config, role: &Role) -> bool {
    let mut connections = config.roles.iter().filter_map(|other| config.connection(&role.name, &other.name));
    connections.any(|connection| connection.pairing == Pairing::SameLocalRank)
}

/// A label selector. A pod's members are all on its node, so a list of these does not grow with the job.
fn on_this_node(agent: &Agent, like: &Claim) -> String {
    format!("{TRANSPORT_LABEL}={},{}", like.object.spec.transport, node_label(&agent.node_name))
}

async fn lowest_free_local_rank(
    agent: &Agent,
    config: &Config,
    role: &Role,
    like: &Claim,
    since: Instant,
) -> Result<u32, ClaimError> {
    let spec = &like.object.spec;
    let members = select_holders(role, like, &on_this_node(agent, like)).await?.into_values().flatten();
    let siblings: BTreeMap<_, _> =
        members.filter(|it| it.spec.pod_uid == spec.pod_uid).map(|it| (role.local_rank(it.spec.rank), it)).collect();
    // This member's own object is what an earlier try left half done.
    if let Some((&local_rank, _)) = siblings.iter().find(|(_, sibling)| like.is_ours(sibling)) {
        return Ok(local_rank);
    }
    let mut may_come_free = since.elapsed() < SEEN_AS_DEAD;
    for local_rank in 0..role.processes_per_pod {
        let Some(sibling) = siblings.get(&local_rank) else { return Ok(local_rank) };
        match holder_state(agent, sibling, &spec.transport_uid, config).await {
            Ok(PodState::Ended) => return Ok(local_rank),
            Ok(PodState::Running | PodState::Draining) => {}
            Err(_) => may_come_free = true,
        }
    }
    let reason = format!(
        "pod {} has a process for each of the {} local ranks of role {}; raise processesPerPod",
        spec.pod, role.processes_per_pod, role.name
    );
    Err(if may_come_free { ClaimError::Transient(reason) } else { ClaimError::Refused(Refusal::RankTaken, reason) })
}

/// The role's members in the claim's group, by the index of their pods.
async fn holders(role: &Role, like: &Claim) -> kube::Result<BTreeMap<u32, Vec<TransportMember>>> {
    select_holders(role, like, &format!("{TRANSPORT_LABEL}={}", like.object.spec.transport)).await
}

async fn select_holders(role: &Role, like: &Claim, labels: &str) -> kube::Result<BTreeMap<u32, Vec<TransportMember>>> {
    let spec = &like.object.spec;
    let group = like.object.group().map_or_else(|| format!("!{GROUP_LABEL}"), |group| format!("{GROUP_LABEL}={group}"));
    let listed = list_readable(&like.api, &ListParams::default().labels(&format!("{labels},{group}"))).await?;
    let mut holders = BTreeMap::<_, Vec<_>>::new();
    for member in
        listed.into_iter().filter(|it| it.spec.role == role.name && it.spec.transport_uid == spec.transport_uid)
    {
        holders.entry(member.spec.rank / role.processes_per_pod).or_default().push(member);
    }
    Ok(holders)
}

/// `like` is the claim at any index, and `at` makes the one for a given index.
async fn take_lowest_free(
    agent: &Agent,
    config: &Config,
    role: &Role,
    like: &Claim,
    at: impl Fn(u32) -> Result<Claim, ClaimError>,
    since: Instant,
) -> Result<Claim, ClaimError> {
    let spec = &like.object.spec;
    let is_sibling = |member: &TransportMember| member.spec.pod_uid == spec.pod_uid;
    let before = holders(role, like).await?;
    let ours = before.iter().find(|(_, members)| members.iter().any(is_sibling));
    // This member's own object is what an earlier try left half done, and settles nothing.
    if let Some((&index, members)) = ours
        && members.iter().any(|member| is_sibling(member) && !like.is_ours(member))
    {
        let claim = at(index)?;
        let within_pod = members.iter().any(|member| is_sibling(member) && member.spec.rank == claim.object.spec.rank);
        return match claim.take(config, since).await {
            // A pod that lost the race for this index is about to give the rank back.
            Err(ClaimError::Refused(Refusal::RankTaken, reason)) if !within_pod => Err(ClaimError::Transient(reason)),
            taken => taken.map(|()| claim),
        };
    }

    let index = match ours {
        Some((&index, _)) => index,
        None => lowest_free(agent, config, role, &before, &spec.transport_uid).await?,
    };
    // All the pods of a Deployment start at once. If each only ever tried the lowest, one would join in each round.
    let further = random_free(|other| other == index || before.contains_key(&other), role.replicas);
    for index in std::iter::once(index).chain(further) {
        let claim = at(index)?;
        if wins(agent, config, role, &claim, index).await? {
            return Ok(claim);
        }
    }
    Err(ClaimError::Transient(format!("another pod is claiming index {index}")))
}

/// Takes an index that looked free. After `false`, nothing of the claim is left.
async fn wins(agent: &Agent, config: &Config, role: &Role, claim: &Claim, index: u32) -> Result<bool, ClaimError> {
    match claim.take_at_once(config).await {
        Err(ClaimError::Refused(Refusal::RankTaken, _)) => return Ok(false),
        other => other?,
    }
    // Two pods can take different ranks of one index at once. At least one of them sees that here.
    if role.processes_per_pod > 1 {
        let spec = &claim.object.spec;
        let mut rivals = holders(role, claim).await?.remove(&index).unwrap_or_default();
        rivals.retain(|member| member.spec.pod_uid != spec.pod_uid);
        if !are_dead(agent, config, &rivals, &spec.transport_uid).await.unwrap_or(false) {
            claim.release().await?;
            return Ok(false);
        }
    }
    Ok(true)
}

/// Some free indexes below `replicas`. Without that bound there are none, since the ranks would be left with holes.
fn random_free(is_held: impl Fn(u32) -> bool, replicas: Option<u32>) -> Vec<u32> {
    let mut free: Vec<_> = (0..replicas.unwrap_or(0)).filter(|&index| !is_held(index)).collect();
    fastrand::shuffle(&mut free);
    free.truncate(FURTHER_TRIES);
    free
}

async fn lowest_free(
    agent: &Agent,
    config: &Config,
    role: &Role,
    holders: &BTreeMap<u32, Vec<TransportMember>>,
    transport_uid: &str,
) -> Result<u32, ClaimError> {
    let free = (0..=u32::MAX).find(|index| !holders.contains_key(index)).unwrap_or(u32::MAX);
    // With every declared index held, this pod probably replaces one that is going.
    if role.replicas.is_some_and(|replicas| free >= replicas) {
        for (&held, members) in holders.range(..free) {
            if are_dead(agent, config, members, transport_uid).await? {
                return Ok(held);
            }
        }
    }
    Ok(free)
}

async fn are_dead(
    agent: &Agent,
    config: &Config,
    members: &[TransportMember],
    transport_uid: &str,
) -> Result<bool, ClaimError> {
    for member in members {
        if holder_state(agent, member, transport_uid, config).await? != PodState::Ended {
            return Ok(false);
        }
    }
    Ok(true)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn pods_that_lose_a_race_spread_over_the_free_indexes_below_replicas() {
        let first_tries: BTreeSet<_> = (0..2000).map(|_| random_free(|index| index % 2 == 0, Some(40))[0]).collect();
        assert_eq!(first_tries, (1..40).step_by(2).collect());
        assert_eq!(random_free(|_| false, Some(40)).len(), FURTHER_TRIES);
        assert!(random_free(|_| false, None).is_empty());
    }
}
