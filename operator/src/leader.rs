//! Leader election by a Lease.
//!
//! It saves work and guards nothing: every write of the operator has a precondition, so two leaders are harmless.
//! So a leader that cannot reach the API server goes on leading until it sees a successor. Expiry is judged by how
//! long this process has seen the Lease unchanged, never by the times written in it.

use std::{path::Path, time::Duration};

use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta},
    jiff::Timestamp,
};
use kube::{Api, Client, api::PostParams};
use laneway_k8s::{status_code, with_timeout};
use tokio::{sync::watch, time::Instant};
use tracing::{info, warn};

const LEASE_NAME: &str = "laneway-operator";
const LEASE_SECONDS: u16 = 10;
const RENEW_EVERY: Duration = Duration::from_secs(3);
const RETRY_EVERY: Duration = Duration::from_secs(1);
const RELEASE_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Election {
    leases: Api<Lease>,
    host: String,
    /// HOST_PID, which a restarted container has again, and so leads again at once.
    identity: String,
    /// The Lease's resourceVersion, and when it was first seen.
    seen: Option<(Option<String>, Instant)>,
}

impl Election {
    pub fn new(client: Client, namespace: &str) -> Self {
        let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_else(|_| "localhost".into());
        let host = host.trim().to_owned();
        let identity = format!("{host}_{}", std::process::id());
        Self { leases: Api::namespaced(client, namespace), host, identity, seen: None }
    }

    /// Keeps `leading` true to the Lease until dropped. It tries to take the Lease only once `synced`, when it
    /// could do the work.
    pub async fn run(&mut self, mut synced: watch::Receiver<bool>, leading: watch::Sender<bool>) {
        if synced.wait_for(|synced| *synced).await.is_err() {
            return;
        }
        loop {
            let mut pause = RETRY_EVERY;
            match with_timeout(self.try_acquire()).await {
                Ok(leads) => {
                    if leading.send_if_modified(|leading| std::mem::replace(leading, leads) != leads) {
                        info!(identity = self.identity, "{}", if leads { "leading" } else { "standing by" });
                    }
                    if leads {
                        pause = RENEW_EVERY;
                    }
                }
                // Another operator wrote first; the next round reads what.
                Err(error) if status_code(&error) == Some(409) => {}
                Err(error) => {
                    warn!("cannot take or renew the Lease {LEASE_NAME} in the namespace given by --namespace: {error}")
                }
            }
            tokio::time::sleep(pause).await;
        }
    }

    /// Takes or renews the Lease if it may, and says whether it did.
    async fn try_acquire(&mut self) -> kube::Result<bool> {
        let Some(mut lease) = self.leases.get_opt(LEASE_NAME).await? else {
            let metadata = ObjectMeta { name: Some(LEASE_NAME.into()), ..ObjectMeta::default() };
            let lease = Lease { metadata, spec: Some(self.claim(LeaseSpec::default())) };
            return self.leases.create(&PostParams::default(), &lease).await.map(|_| true);
        };
        let version = &lease.metadata.resource_version;
        self.seen.take_if(|(seen, _)| seen != version);
        let (_, since) = self.seen.get_or_insert_with(|| (version.clone(), Instant::now()));
        let expired = since.elapsed() >= Duration::from_secs(LEASE_SECONDS.into());

        let spec = lease.spec.take().unwrap_or_default();
        let holder = spec.holder_identity.as_deref().unwrap_or_default();
        if !(expired || holder.is_empty() || holder == self.identity || has_ended(holder, &self.host)) {
            return Ok(false);
        }
        lease.spec = Some(self.claim(spec));
        self.leases.replace(LEASE_NAME, &PostParams::default(), &lease).await.map(|_| true)
    }

    fn claim(&self, mut spec: LeaseSpec) -> LeaseSpec {
        let now = MicroTime(Timestamp::now());
        if spec.holder_identity.as_ref() != Some(&self.identity) {
            spec.holder_identity = Some(self.identity.clone());
            spec.acquire_time = Some(now.clone());
            spec.lease_transitions = Some(spec.lease_transitions.map_or(0, |count| count.saturating_add(1)));
        }
        LeaseSpec { renew_time: Some(now), lease_duration_seconds: Some(LEASE_SECONDS.into()), ..spec }
    }

    /// Frees the Lease if this process holds it, so that a successor need not wait for it to expire.
    pub async fn release(&self) {
        let release = async {
            let Some(mut lease) = self.leases.get_opt(LEASE_NAME).await? else { return Ok(()) };
            let holder = lease.spec.as_mut().and_then(|spec| spec.holder_identity.take());
            if holder.as_ref() == Some(&self.identity) {
                self.leases.replace(LEASE_NAME, &PostParams::default(), &lease).await?;
            }
            Ok::<(), kube::Error>(())
        };
        if !matches!(tokio::time::timeout(RELEASE_TIMEOUT, release).await, Ok(Ok(()))) {
            warn!("could not release the Lease {LEASE_NAME}; it expires in {LEASE_SECONDS} s");
        }
    }
}

/// Whether `holder` was a process of this host that no longer runs.
fn has_ended(holder: &str, host: &str) -> bool {
    let pid =
        holder.rsplit_once('_').filter(|(theirs, _)| *theirs == host).and_then(|(_, pid)| pid.parse::<u32>().ok());
    pid.is_some_and(|pid| Path::new("/proc/self").exists() && !Path::new(&format!("/proc/{pid}")).exists())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[cfg(target_os = "linux")]
    fn only_a_dead_process_of_this_host_loses_the_lease_early() {
        assert!(has_ended(&format!("here_{}", u32::MAX), "here"));
        assert!(!has_ended(&format!("here_{}", std::process::id()), "here"));
        assert!(!has_ended(&format!("there_{}", u32::MAX), "here"));
    }
}
