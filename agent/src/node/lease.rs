//! Renews the Lease by which the operator knows that this node's agent is alive.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use kube::Api;
use kube::api::{ObjectMeta, Patch, PatchParams, PostParams};
use laneway_crds::{AGENT_LEASE_LABEL, agent_lease_name};
use laneway_k8s::{status_code, with_timeout};

use super::shared::Shared;

const DURATION_SECONDS: i32 = 40;
const RENEW_INTERVAL: Duration = Duration::from_secs(10);
const RETRY_INTERVAL: Duration = Duration::from_secs(2);

pub(super) async fn keep(shared: Arc<Shared>) {
    let mut failing = false;
    loop {
        let renewed = renew(&shared).await;
        match &renewed {
            Err(error) if !failing => tracing::warn!("cannot renew this agent's Lease, and will keep trying: {error}"),
            Ok(()) if failing => tracing::info!("renewed this agent's Lease"),
            _ => {}
        }
        failing = renewed.is_err();
        tokio::time::sleep(if failing { RETRY_INTERVAL } else { RENEW_INTERVAL }).await;
    }
}

async fn renew(shared: &Shared) -> kube::Result<()> {
    let leases = Api::<Lease>::namespaced(shared.client.clone(), &shared.settings.namespace);
    let name = agent_lease_name(&shared.settings.name);
    let mut lease = Lease {
        metadata: ObjectMeta {
            name: Some(name.clone()),
            labels: Some([(AGENT_LEASE_LABEL.into(), String::new())].into()),
            ..ObjectMeta::default()
        },
        spec: Some(LeaseSpec {
            holder_identity: Some(shared.settings.name.clone()),
            lease_duration_seconds: Some(DURATION_SECONDS),
            renew_time: Some(MicroTime(Timestamp::now())),
            ..LeaseSpec::default()
        }),
    };
    match with_timeout(leases.patch(&name, &PatchParams::default(), &Patch::Merge(&lease))).await {
        Err(error) if status_code(&error) == Some(404) => {
            lease.metadata.owner_references = shared.owners().await?;
            with_timeout(leases.create(&PostParams::default(), &lease)).await?;
            Ok(())
        }
        Err(error) => Err(error),
        Ok(lease) => {
            shared.has_had_node.fetch_or(lease.metadata.owner_references.is_some(), Ordering::Relaxed);
            Ok(())
        }
    }
}
