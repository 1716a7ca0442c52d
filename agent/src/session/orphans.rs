//! Deletes this node's members that have no process: those that ended while no
//! agent ran, or while the API server was away.

use std::collections::HashSet;
use std::time::Duration;

use kube::api::ListParams;
use kube::{Api, ResourceExt};
use laneway_crds::{TransportMember, node_label};
use laneway_k8s::with_timeout;

use super::claim;
use crate::agent::Agent;

/// A member is deleted when two sweeps in a row find it absent.
const SWEEP: Duration = Duration::from_secs(30);

pub async fn sweep_orphans(agent: &Agent) {
    let mut absent_before = HashSet::new();
    loop {
        let all = Api::<TransportMember>::all(agent.client.clone());
        let listed = with_timeout(all.list(&ListParams::default().labels(&node_label(&agent.node_name)))).await;
        let listed = listed.inspect_err(|error| tracing::warn!(%error, "cannot list this node's TransportMembers"));
        let mut absent = HashSet::new();
        for member in listed.map(|list| list.items).unwrap_or_default() {
            if member.spec.incarnation.parse().is_ok_and(|incarnation| agent.presence(incarnation).is_some()) {
                continue;
            }
            if absent_before.contains(&member.spec.incarnation) {
                let api = Api::namespaced(agent.client.clone(), &member.namespace().unwrap_or_default());
                let outcome = claim::delete(&api, &member).await;
                tracing::info!(member = member.name_any(), ?outcome, "deleting a member that has no process");
            }
            absent.insert(member.spec.incarnation);
        }
        absent_before = absent;
        tokio::time::sleep(SWEEP).await;
    }
}
