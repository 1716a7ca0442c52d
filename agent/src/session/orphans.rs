//! Deletes this node's members that have no process: those that ended while no
//! agent ran, or while the API server was away. Their records go too.

use std::collections::HashSet;
use std::time::Duration;

use kube::api::ListParams;
use kube::{Api, ResourceExt};
use laneway_crds::{TransportMember, node_label};
use laneway_ipc::message::Incarnation;
use laneway_k8s::list_readable;

use super::{claim, record};
use crate::agent::Agent;
use crate::control::forget_contacts;

/// A member is deleted when two sweeps in a row find it absent.
const SWEEP: Duration = Duration::from_secs(30);

pub async fn sweep_orphans(agent: &Agent) {
    let mut absent_before = HashSet::new();
    loop {
        let all = Api::<TransportMember>::all(agent.client.clone());
        let listed = list_readable(&all, &ListParams::default().labels(&node_label(&agent.node_name))).await;
        let listed = listed.inspect_err(|error| tracing::warn!(%error, "cannot list this node's TransportMembers"));
        if let Some(list) = listed.as_ref().ok().filter(|_| agent.started.elapsed() >= SWEEP) {
            sweep_records(agent, list);
        }
        let mut absent = HashSet::new();
        for member in listed.unwrap_or_default() {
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

fn sweep_records(agent: &Agent, members: &[TransportMember]) {
    let listed: HashSet<Incarnation> =
        members.iter().filter_map(|member| member.spec.incarnation.parse().ok()).collect();
    for member in record::recorded_members(&agent.records) {
        if !listed.contains(&member) && agent.presence(member).is_none() {
            record::forget(&agent.records, member);
        }
    }
    forget_contacts(&agent.records, &agent.control.needed_nodes());
}
