//! An index for a pod that has none of its own, such as a Deployment's.

use std::collections::BTreeMap;
use std::time::Instant;

use kube::api::ListParams;
use laneway_crds::{Role, TRANSPORT_LABEL, TransportMember};
use laneway_ipc::message::Refusal;

use super::{Claim, Failure, is_dead};
use crate::agent::Agent;
use crate::api::in_time;

/// How many other indexes a pod tries, from one list, once it has lost the race for the lowest.
const FURTHER_TRIES: usize = 7;

/// The role's members, by the index of their pods.
async fn holders(role: &Role, like: &Claim) -> kube::Result<BTreeMap<u32, Vec<TransportMember>>> {
    let spec = &like.object.spec;
    let listed =
        in_time(like.api.list(&ListParams::default().labels(&format!("{TRANSPORT_LABEL}={}", spec.transport)))).await?;
    let mut holders = BTreeMap::<_, Vec<_>>::new();
    for member in
        listed.into_iter().filter(|it| it.spec.role == role.name && it.spec.transport_uid == spec.transport_uid)
    {
        holders.entry(member.spec.rank / role.processes_per_pod).or_default().push(member);
    }
    Ok(holders)
}

/// `like` is the claim at any index, and `at` makes the one for a given index.
pub async fn take_lowest_free(
    agent: &Agent,
    role: &Role,
    like: &Claim,
    at: impl Fn(u32) -> Result<Claim, Failure>,
    since: Instant,
) -> Result<Claim, Failure> {
    // One at a time, so that the processes of a pod find each other's index.
    let _turn = agent.indexing.lock().await;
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
        return match claim.take(since).await {
            // A pod that lost the race for this index is about to give the rank back.
            Err(Failure::Refused(Refusal::RankTaken, reason)) if !within_pod => Err(Failure::Passing(reason)),
            taken => taken.map(|()| claim),
        };
    }

    let index = match ours {
        Some((&index, _)) => index,
        None => lowest_free(agent, role, &before, &spec.transport_uid).await?,
    };
    // All the pods of a Deployment start at once. If each only ever tried the lowest, one would join in each round.
    let further = random_free(|other| other == index || before.contains_key(&other), role.replicas);
    for index in std::iter::once(index).chain(further) {
        let claim = at(index)?;
        if wins(agent, role, &claim, index).await? {
            return Ok(claim);
        }
    }
    Err(Failure::Passing(format!("another pod is claiming index {index}")))
}

/// Takes an index that looked free. After `false`, nothing of the claim is left.
async fn wins(agent: &Agent, role: &Role, claim: &Claim, index: u32) -> Result<bool, Failure> {
    match claim.take_at_once().await {
        Err(Failure::Refused(Refusal::RankTaken, _)) => return Ok(false),
        other => other?,
    }
    // Two pods can take different ranks of one index at once. At least one of them sees that here.
    if role.processes_per_pod > 1 {
        let spec = &claim.object.spec;
        let mut rivals = holders(role, claim).await?.remove(&index).unwrap_or_default();
        rivals.retain(|member| member.spec.pod_uid != spec.pod_uid);
        if !are_dead(agent, &rivals, &spec.transport_uid).await.unwrap_or(false) {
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
    role: &Role,
    holders: &BTreeMap<u32, Vec<TransportMember>>,
    transport_uid: &str,
) -> Result<u32, Failure> {
    let free = (0..=u32::MAX).find(|index| !holders.contains_key(index)).unwrap_or(u32::MAX);
    // With every declared index held, this pod probably replaces one that is going.
    if role.replicas.is_some_and(|replicas| free >= replicas) {
        for (&held, members) in holders.range(..free) {
            if are_dead(agent, members, transport_uid).await? {
                return Ok(held);
            }
        }
    }
    Ok(free)
}

async fn are_dead(agent: &Agent, members: &[TransportMember], transport_uid: &str) -> Result<bool, Failure> {
    for member in members {
        if !is_dead(agent, member, transport_uid).await? {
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
