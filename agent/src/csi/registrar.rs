//! The service that tells the kubelet where the driver listens.

use tonic::{Request, Response, Status};

use super::names::DRIVER_NAME;
use super::proto::registration::registration_server::Registration;
use super::proto::registration::{InfoRequest, PluginInfo, RegistrationStatus, RegistrationStatusResponse};

pub(super) struct Registrar {
    /// The CSI socket's path, which must be the same for the kubelet as for the agent.
    pub endpoint: String,
}

#[tonic::async_trait]
impl Registration for Registrar {
    async fn get_info(&self, _: Request<InfoRequest>) -> Result<Response<PluginInfo>, Status> {
        Ok(Response::new(PluginInfo {
            r#type: "CSIPlugin".into(),
            name: DRIVER_NAME.into(),
            endpoint: self.endpoint.clone(),
            supported_versions: vec!["1.0.0".into()],
        }))
    }

    async fn notify_registration_status(
        &self,
        request: Request<RegistrationStatus>,
    ) -> Result<Response<RegistrationStatusResponse>, Status> {
        match request.into_inner() {
            RegistrationStatus { plugin_registered: true, .. } => tracing::info!("registered with the kubelet"),
            RegistrationStatus { error, .. } => {
                tracing::warn!("the kubelet did not register the driver, and will try again: {error}");
            }
        }
        Ok(Response::new(RegistrationStatusResponse {}))
    }
}
