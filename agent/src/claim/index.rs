//! An index for a pod that has none of its own, such as a Deployment's.

use std::collections::BTreeMap;
use std::time::Instant;

use kube::api::ListParams;
use laneway_crds::{Role, TRANSPORT_LABEL, TransportMember};
use laneway_ipc::message::Refusal;

use super::{Claim, Failure, is_dead};
use crate::agent::Agent;
use crate::api::in_time;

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
    let claim = at(index)?;
    let contested = || Failure::Passing(format!("another pod is claiming index {index}"));
    match claim.take(since).await {
        Err(Failure::Refused(Refusal::RankTaken, _)) => return Err(contested()),
        other => other?,
    }
    // Two pods can take different ranks of one index at once. At least one of them sees that here.
    if role.processes_per_pod > 1 {
        let mut rivals = holders(role, like).await?.remove(&index).unwrap_or_default();
        rivals.retain(|member| !is_sibling(member));
        if !are_dead(agent, &rivals, &spec.transport_uid).await.unwrap_or(false) {
            claim.release().await?;
            return Err(contested());
        }
    }
    Ok(claim)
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
