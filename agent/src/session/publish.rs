//! Writes one end's half of a `LaneSet` to the API server.

use std::sync::Arc;

use kube::api::{Patch, PatchParams};
use kube::{Api, ResourceExt};
use laneway_crds::LaneSet;
use laneway_ipc::descriptor::LaneSetId;
use laneway_k8s::{status_code, with_timeout};
use serde_json::json;
use tokio::sync::Semaphore;
use tracing::{debug, warn};

use crate::cm::Publication;

/// Writes one half and nothing else. It needs no resourceVersion, since a half names
/// the epoch and generations that it is about; so the two ends never conflict.
pub async fn publish(
    api: Api<LaneSet>,
    permits: Arc<Semaphore>,
    Publication { lane_set, name, uid, side, half }: Publication,
) -> (LaneSetId, Option<String>) {
    let patch = json!([
        {"op": "test", "path": "/metadata/uid", "value": uid},
        {"op": "add", "path": format!("/status/{}", side.field()), "value": half},
    ]);
    let written = async {
        let patch = Patch::<()>::Json(serde_json::from_value(patch).map_err(kube::Error::SerdeError)?);
        // The wait for a turn does not count against the request's time.
        let _permit = permits.acquire().await;
        with_timeout(api.patch_status(&name, &PatchParams::default(), &patch)).await
    };
    let written = written.await.inspect_err(|error| match status_code(error) {
        Some(401 | 403) => warn!(lane_set = name, %error, "cannot publish"),
        _ => debug!(lane_set = name, %error, "cannot publish"),
    });
    (lane_set, written.ok().map(|set| set.resource_version().unwrap_or_default()))
}
