//! The agent as a CSI driver, with its own kubelet registration.
//!
//! The kubelet registers every socket that it finds in its registry directory, when it starts and whenever one
//! appears. So the agent has only to keep two sockets in place, and binds one again if its file goes.

mod authority;
mod driver;
mod names;
mod registrar;
#[cfg(test)]
mod tests;

use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use futures::{Stream, StreamExt, TryStreamExt};
use rustix::net::SocketType;
use tokio::net::UnixStream;
use tonic::transport::Server;

use self::driver::Driver;
pub use self::names::{DRIVER_NAME, POD_NAME_KEY, POD_NAMESPACE_KEY, POD_UID_KEY};
use self::proto::identity_server::IdentityServer;
use self::proto::node_server::NodeServer;
use self::proto::registration::registration_server::RegistrationServer;
use self::registrar::Registrar;
use crate::volume::{PathListener, Volumes};

/// Generated from `proto/`.
pub mod proto {
    tonic::include_proto!("csi.v1");

    pub mod registration {
        tonic::include_proto!("pluginregistration");
    }
}

/// The CSI socket's name in [`plugin_dir`].
pub const SOCKET_NAME: &str = "csi.sock";
const REGISTRY_DIR: &str = "plugins_registry";
const REGISTRATION_SOCKET_NAME: &str = "laneway.dev-reg.sock";
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// The driver's own directory under the kubelet's.
pub fn plugin_dir(kubelet_dir: &Path) -> PathBuf {
    kubelet_dir.join("plugins").join(DRIVER_NAME)
}

/// Serves the kubelet until dropped. The sockets' files stay, since by then they may be the next agent's.
pub async fn serve(kubelet_dir: &Path, node_name: &str, volumes: Volumes) -> anyhow::Result<()> {
    let kubelet_dir = std::path::absolute(kubelet_dir).context("cannot resolve --kubelet-dir")?;
    let plugin_dir = plugin_dir(&kubelet_dir);
    let registrar = Registrar { endpoint: plugin_dir.join(SOCKET_NAME).display().to_string() };
    let driver = Driver { node_name: node_name.into(), volumes };

    // In this order: the kubelet dials the driver as soon as it has seen the registration socket.
    let to_driver = Socket::bind(plugin_dir, SOCKET_NAME)?.incoming();
    let to_registrar = Socket::bind(kubelet_dir.join(REGISTRY_DIR), REGISTRATION_SOCKET_NAME)?.incoming();
    tokio::try_join!(
        Server::builder()
            .add_service(IdentityServer::new(driver.clone()))
            .add_service(NodeServer::new(driver))
            .serve_with_incoming(to_driver),
        Server::builder()
            .add_service(RegistrationServer::new(registrar))
            .serve_with_incoming(to_registrar.map_ok(authority::relay)),
    )
    .context("cannot serve the kubelet")?;
    Ok(())
}

/// A socket for the kubelet alone, kept in place.
struct Socket {
    dir: PathBuf,
    name: &'static str,
    listener: PathListener,
}

impl Socket {
    fn bind(dir: PathBuf, name: &'static str) -> anyhow::Result<Self> {
        std::fs::create_dir_all(&dir).with_context(|| format!("cannot create {}", dir.display()))?;
        let listener = PathListener::bind(&dir, name, SocketType::STREAM, 0o600)?;
        Ok(Self { dir, name, listener })
    }

    fn incoming(self) -> impl Stream<Item = io::Result<UnixStream>> {
        futures::stream::unfold(self, |mut socket| async { Some((socket.accept().await, socket)) })
            .map(|accepted| UnixStream::from_std(accepted.into()))
    }

    async fn accept(&mut self) -> OwnedFd {
        loop {
            if let Ok(accepted) = tokio::time::timeout(CHECK_INTERVAL, self.listener.accept()).await {
                return accepted;
            }
            if !self.listener.is_in_place() {
                match Self::bind(self.dir.clone(), self.name) {
                    Ok(again) => *self = again,
                    Err(error) => tracing::warn!("{error:#}"),
                }
            }
        }
    }
}
