//! The epoch that a Transport runs in, with the settings and digests that its lane sets must have.

use laneway_crds::{Config, Epoch, Transport, TransportStatus};

/// The epoch that lane sets should be in.
pub(super) struct ActiveEpoch<'a> {
    pub transport: &'a Transport,
    pub config: &'a Config,
    pub epoch: Epoch,
    pub config_digest: String,
    pub fabric_digest: String,
    pub status: &'a TransportStatus,
}

impl<'a> ActiveEpoch<'a> {
    pub fn new(transport: &'a Transport, status: &'a TransportStatus, config: &'a Config) -> Self {
        Self {
            transport,
            config,
            epoch: status.epoch.unwrap_or_default(),
            config_digest: config.config_digest(),
            fabric_digest: config.fabric_digest(),
            status,
        }
    }
}
