//! Writes one end's half of a `LaneSet` to the API server.

use std::sync::Arc;
use std::time::Instant;

use kube::api::{Patch, PatchParams};
use kube::{Api, ResourceExt};
use laneway_crds::LaneSet;
use laneway_ipc::descriptor::LaneSetId;
use laneway_k8s::{status_code, with_timeout};
use serde_json::json;
use tracing::{debug, warn};

use crate::agent::{Agent, TransportWatches};
use crate::cm::Publication;

/// Writes one half and nothing else. It needs no resourceVersion, since a half names
/// the epoch and generations that it is about; so the two ends never conflict.
pub async fn publish(
    api: Api<LaneSet>,
    agent: Arc<Agent>,
    watches: Arc<TransportWatches>,
    Publication { lane_set, name, uid, side, half, in_band_with }: Publication,
) -> (LaneSetId, Option<String>) {
    // The wait for a turn does not count against the request's time.
    let turn = (watches.publishing.acquire().await, agent.publishing.acquire().await);
    let can_wait = || in_band_with.is_some_and(|node| agent.control.is_connected(&node));
    if let Some(until) = agent.burst.hold(Instant::now()).filter(|_| can_wait()) {
        drop(turn);
        tokio::time::sleep_until(until.into()).await;
        // The end tries again, with the half that it has by then.
        return (lane_set, None);
    }
    let patch = json!([
        {"op": "test", "path": "/metadata/uid", "value": uid},
        {"op": "add", "path": format!("/status/{}", side.field()), "value": half},
    ]);
    let written = async {
        let patch = Patch::<()>::Json(serde_json::from_value(patch).map_err(kube::Error::SerdeError)?);
        with_timeout(api.patch_status(&name, &PatchParams::default(), &patch)).await
    };
    let written = written.await.inspect_err(|error| match status_code(error) {
        Some(401 | 403) => warn!(lane_set = name, %error, "cannot publish"),
        _ => debug!(lane_set = name, %error, "cannot publish"),
    });
    (lane_set, written.ok().map(|set| set.resource_version().unwrap_or_default()))
}
