//! Keeps a process from joining under an incarnation that another member has.
//!
//! A process picks its own, and peers know each other by it. To name another's, it must have heard of that member. So
//! the watch, which keeps the order of writes, shows that member before the newcomer's own object.

use kube::ResourceExt;
use laneway_crds::TransportMember;
use laneway_ipc::message::{Join, Refusal};
use tokio::sync::mpsc::UnboundedReceiver;

use super::ending::Ending;
use crate::agent::TransportWatches;
use crate::volume::PodRef;
use crate::watch::Change;

pub struct IncarnationCheck {
    pod_uid: String,
    /// Of the members that have the incarnation.
    changes: UnboundedReceiver<Change<TransportMember>>,
}

pub fn in_use(by: &str) -> Ending {
    Ending::Refused(Refusal::Denied, format!("its incarnation is that of {by}: each process must draw its own"))
}

impl IncarnationCheck {
    pub fn new(watches: &TransportWatches, pod: &PodRef, join: &Join) -> Self {
        let incarnation = join.incarnation.to_string();
        let changes = watches.members.subscribe_to(move |member| member.spec.incarnation == incarnation);
        Self { pod_uid: pod.uid.clone(), changes }
    }

    /// Judges by the members that are known. It must have ended before the rank is claimed.
    pub async fn before_claim(&mut self) -> Result<(), Ending> {
        while let Some(change) = self.changes.recv().await {
            match change {
                Change::Applied(other) if other.spec.pod_uid != self.pod_uid => return Err(in_use(&other.name_any())),
                Change::Synced => break,
                _ => {}
            }
        }
        Ok(())
    }

    /// Judges by those that the watch had yet to show. It never ends if the member was the first.
    pub async fn after_claim(mut self) -> Ending {
        while let Some(change) = self.changes.recv().await {
            match change {
                Change::Applied(other) if other.spec.pod_uid != self.pod_uid => return in_use(&other.name_any()),
                Change::Applied(_) => break,
                _ => {}
            }
        }
        drop(self);
        std::future::pending().await
    }
}
