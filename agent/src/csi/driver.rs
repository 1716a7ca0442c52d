//! The CSI Identity and Node services: they check the kubelet's requests and pass them to [`Volumes`].

use std::path::PathBuf;

use tonic::{Request, Response, Status};

use super::names::{DRIVER_NAME, POD_NAME_KEY, POD_NAMESPACE_KEY, POD_UID_KEY};
use super::proto;
use super::proto::identity_server::Identity;
use super::proto::node_server::Node;
use crate::volume::{PodRef, Volumes};

type Reply<T> = Result<Response<T>, Status>;

#[derive(Clone)]
pub(super) struct Driver {
    pub node_name: String,
    pub volumes: Volumes,
}

#[tonic::async_trait]
impl Identity for Driver {
    async fn get_plugin_info(&self, _: Request<proto::GetPluginInfoRequest>) -> Reply<proto::GetPluginInfoResponse> {
        let vendor_version = env!("CARGO_PKG_VERSION").into();
        Ok(Response::new(proto::GetPluginInfoResponse { name: DRIVER_NAME.into(), vendor_version }))
    }

    async fn get_plugin_capabilities(
        &self,
        _: Request<proto::GetPluginCapabilitiesRequest>,
    ) -> Reply<proto::GetPluginCapabilitiesResponse> {
        Ok(Response::new(proto::GetPluginCapabilitiesResponse {}))
    }

    async fn probe(&self, _: Request<proto::ProbeRequest>) -> Reply<proto::ProbeResponse> {
        Ok(Response::new(proto::ProbeResponse {}))
    }
}

#[tonic::async_trait]
impl Node for Driver {
    async fn node_publish_volume(
        &self,
        request: Request<proto::NodePublishVolumeRequest>,
    ) -> Reply<proto::NodePublishVolumeResponse> {
        let request = request.into_inner();
        let target = target(&request.volume_id, request.target_path)?;
        let fact = |key: &str| {
            request.volume_context.get(key).filter(|value| !value.is_empty()).cloned().ok_or_else(|| {
                Status::invalid_argument(format!(
                    "the volume context lacks {key}: the CSIDriver {DRIVER_NAME} must set podInfoOnMount"
                ))
            })
        };
        let pod = PodRef { namespace: fact(POD_NAMESPACE_KEY)?, name: fact(POD_NAME_KEY)?, uid: fact(POD_UID_KEY)? };
        tracing::debug!(%pod, target = %target.display(), "publishing a volume");
        self.volumes.publish(target, pod).await.map_err(internal)?;
        Ok(Response::new(proto::NodePublishVolumeResponse {}))
    }

    async fn node_unpublish_volume(
        &self,
        request: Request<proto::NodeUnpublishVolumeRequest>,
    ) -> Reply<proto::NodeUnpublishVolumeResponse> {
        let request = request.into_inner();
        let target = target(&request.volume_id, request.target_path)?;
        tracing::debug!(target = %target.display(), "unpublishing a volume");
        self.volumes.unpublish(target).await.map_err(internal)?;
        Ok(Response::new(proto::NodeUnpublishVolumeResponse {}))
    }

    async fn node_get_capabilities(
        &self,
        _: Request<proto::NodeGetCapabilitiesRequest>,
    ) -> Reply<proto::NodeGetCapabilitiesResponse> {
        Ok(Response::new(proto::NodeGetCapabilitiesResponse {}))
    }

    async fn node_get_info(&self, _: Request<proto::NodeGetInfoRequest>) -> Reply<proto::NodeGetInfoResponse> {
        Ok(Response::new(proto::NodeGetInfoResponse { node_id: self.node_name.clone() }))
    }
}

fn target(volume_id: &str, target_path: String) -> Result<PathBuf, Status> {
    let target = PathBuf::from(target_path);
    if volume_id.is_empty() {
        Err(Status::invalid_argument("volume_id is empty"))
    } else if !target.is_absolute() {
        Err(Status::invalid_argument(format!("target_path {target:?} is not an absolute path")))
    } else {
        Ok(target)
    }
}

fn internal(error: std::io::Error) -> Status {
    tracing::warn!("{error}");
    Status::internal(error.to_string())
}
