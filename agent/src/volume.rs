//! Pods' volumes: each is a directory that holds that pod's own socket, `agent.sock`.
//!
//! The socket that a connection arrives on says which pod is calling. A volume is known by its target directory,
//! which the kubelet keeps unique. The kubelet does not publish again after the agent restarts, so every volume is
//! recorded on disk before its socket exists, and bound again at start. Nothing here needs the API server.

mod errors;
mod listener;
mod pod;
mod record;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::fs::{self, Permissions};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use rustix::net::SocketType;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::task::JoinHandle;

use self::errors::{failed, unless_missing};
pub(crate) use self::listener::PathListener;
pub use self::pod::PodRef;
use self::record::{Record, Records};
use crate::limits::{DescriptorPermit, DescriptorQuota, MAX_MEMBERS};

/// The socket's name in each volume.
pub const SOCKET_NAME: &str = "agent.sock";

/// Connections that may wait for the agent. Further ones wait in the kernel, where they cost no descriptor.
const QUEUE: usize = 64;

/// A process of `pod` has connected.
pub struct PodConnection {
    pub pod: PodRef,
    /// `SOCK_SEQPACKET`, non-blocking and close-on-exec.
    pub socket: OwnedFd,
    pub permit: ConnectionPermit,
    /// Why its namespace may have no further member.
    pub refusal: Option<String>,
}

/// Counts a connection against its pod and its namespace.
pub struct ConnectionPermit {
    pub _of_pod: OwnedSemaphorePermit,
    pub descriptors: DescriptorPermit,
}

/// The volumes of this node. Dropping the last clone stops listening, and leaves sockets and records for the next agent.
#[derive(Clone)]
pub struct Volumes(Arc<Mutex<Table>>);

impl Volumes {
    /// Binds the volumes recorded under `plugin_dir` again. Needs a tokio runtime, and the caller must be the only
    /// agent that uses the directory.
    pub fn open(plugin_dir: &Path, quota: DescriptorQuota) -> io::Result<(Self, mpsc::Receiver<PodConnection>)> {
        let (connections, receiver) = mpsc::channel(QUEUE);
        let records = Records::open(plugin_dir.join("volumes"))?;
        let mut table = Table { records, volumes: HashMap::new(), connections, quota };
        for record in table.records.load()? {
            let pod = record.pod.clone();
            let restored = if vanished(&record.target) { table.forget(&record.target) } else { table.listen(record) };
            if let Err(error) = restored {
                tracing::warn!("cannot restore the volume of pod {pod}: {error}");
            }
        }
        Ok((Self(Arc::new(Mutex::new(table))), receiver))
    }

    /// Makes `target` the volume of `pod`. Doing so again changes nothing, unless the socket has gone.
    pub async fn publish(&self, target: PathBuf, pod: PodRef) -> io::Result<()> {
        self.change(move |table| table.publish(Record { target, pod })).await
    }

    /// Removes the volume at `target`, if there is one. Connections already made stay open.
    pub async fn unpublish(&self, target: PathBuf) -> io::Result<()> {
        self.change(move |table| table.unpublish(&target)).await
    }

    /// Runs to its end even if the caller gives up, so a change is never left half made.
    async fn change(&self, change: impl FnOnce(&mut Table) -> io::Result<()> + Send + 'static) -> io::Result<()> {
        let table = Arc::clone(&self.0);
        tokio::task::spawn_blocking(move || change(&mut table.lock().unwrap_or_else(PoisonError::into_inner))).await?
    }
}

struct Table {
    records: Records,
    volumes: HashMap<PathBuf, Volume>,
    connections: mpsc::Sender<PodConnection>,
    quota: DescriptorQuota,
}

struct Volume {
    pod: PodRef,
    listener: Arc<PathListener>,
    acceptor: JoinHandle<()>,
}

impl Drop for Volume {
    fn drop(&mut self) {
        self.acceptor.abort();
    }
}

impl Table {
    fn publish(&mut self, record: Record) -> io::Result<()> {
        self.forget_vanished();
        let target = &record.target;
        if self.volumes.get(target).is_some_and(|volume| volume.pod == record.pod && volume.listener.is_in_place()) {
            return Ok(());
        }
        // The mode is set apart, so that the agent's umask cannot shut the pod's user out.
        fs::create_dir_all(target)
            .and_then(|()| fs::set_permissions(target, Permissions::from_mode(0o755)))
            .map_err(|e| failed("create", target, e))?;
        self.records.save(&record)?;
        self.listen(record)
    }

    fn listen(&mut self, Record { target, pod }: Record) -> io::Result<()> {
        let listener = Arc::new(PathListener::bind(&target, SOCKET_NAME, SocketType::SEQPACKET, 0o666)?);
        let acceptor =
            tokio::spawn(accept(Arc::clone(&listener), pod.clone(), self.connections.clone(), self.quota.clone()));
        self.volumes.insert(target, Volume { pod, listener, acceptor });
        Ok(())
    }

    fn unpublish(&mut self, target: &Path) -> io::Result<()> {
        // A pod that runs as root may have left files in its volume. They go too, but only from a directory that is
        // known to be a volume.
        let removed = if self.records.holds(target) { fs::remove_dir_all(target) } else { remove_socket_dir(target) };
        unless_missing(removed).map_err(|e| failed("remove", target, e))?;
        self.forget(target)
    }

    /// The kubelet sometimes removes a dead pod's directory without unpublishing.
    fn forget_vanished(&mut self) {
        let gone: Vec<_> = self.volumes.keys().filter(|target| vanished(target)).cloned().collect();
        for target in gone {
            if let Err(error) = self.forget(&target) {
                tracing::warn!("{error}");
            }
        }
    }

    fn forget(&mut self, target: &Path) -> io::Result<()> {
        self.volumes.remove(target);
        self.records.remove(target)
    }
}

async fn accept(
    listener: Arc<PathListener>,
    pod: PodRef,
    connections: mpsc::Sender<PodConnection>,
    quota: DescriptorQuota,
) {
    // More than its members, so that one member too many can be told why it is refused.
    let permits = Arc::new(Semaphore::new(MAX_MEMBERS + QUEUE));
    // Past the namespace's share of descriptors, they are told one at a time.
    let refusing = Arc::new(Semaphore::new(1));
    while let Ok(of_pod) = Arc::clone(&permits).acquire_owned().await {
        let socket = listener.accept().await;
        let (permit, refusal) = match quota.take_for_member(&pod.namespace) {
            Ok(descriptors) => (ConnectionPermit { _of_pod: of_pod, descriptors }, None),
            Err(why) => {
                let Ok(of_pod) = Arc::clone(&refusing).acquire_owned().await else { return };
                (ConnectionPermit { _of_pod: of_pod, descriptors: quota.charge(&pod.namespace, 0) }, Some(why))
            }
        };
        if connections.send(PodConnection { pod: pod.clone(), socket, permit, refusal }).await.is_err() {
            return;
        }
    }
}

fn remove_socket_dir(target: &Path) -> io::Result<()> {
    unless_missing(fs::remove_file(target.join(SOCKET_NAME)))?;
    fs::remove_dir(target)
}

fn vanished(target: &Path) -> bool {
    matches!(target.try_exists(), Ok(false))
}
