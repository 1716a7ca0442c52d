//! An agent whose metadata has been loaded, and sending it notifications in order.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures::StreamExt;
use futures::channel::{mpsc, oneshot};
use laneway::{Error, ErrorKind, Member, MemberId, Operation, internal};
use laneway_ipc::bulk::Direction;
use laneway_protocol::exports::Handle;
use laneway_protocol::memory::LocalMemory;

use crate::metadata;
use crate::region::STAGING_REMEDY;
use crate::session::Session;
use crate::status::Status;

/// A body, and who is to be given its send.
type Queued = (Vec<u8>, oneshot::Sender<Result<Operation<()>, Error>>);

pub struct RemoteAgent {
    /// For the log.
    name: String,
    member: Member,
    handle: Handle,
    outbox: mpsc::UnboundedSender<Queued>,
    is_gone: AtomicBool,
}

impl RemoteAgent {
    pub fn parse(session: &Session, name: &[u8], bytes: &[u8]) -> Result<Arc<Self>, String> {
        let handle = metadata::unpack_agent(bytes).ok_or("it is damaged, or is of a later Laneway")?;
        let member = session.member.clone();
        let handle = internal::parse_handle(&member, handle).map_err(|error| error.to_string())?;
        let (outbox, queued) = mpsc::unbounded();
        session.progress.spawn(send_in_order(member.clone(), handle.owner.0.into(), handle.token.0, queued));
        Ok(Arc::new(Self { name: quoted(name), member, handle, outbox, is_gone: AtomicBool::new(false) }))
    }

    pub fn id(&self) -> MemberId {
        self.handle.owner.0.into()
    }

    /// Fails once an operation has found that its process has ended.
    pub fn check(&self) -> Result<(), Status> {
        if self.is_gone.load(Ordering::Relaxed) { Err(self.gone("its process has ended")) } else { Ok(()) }
    }

    fn gone(&self, cause: impl std::fmt::Display) -> Status {
        let name = &self.name;
        Status::RemoteDisconnect.logged(format!("the agent {name} is gone ({cause}): load its successor's metadata"))
    }

    /// The notification takes its place at once. The future tells whether it has arrived, and withdraws it if dropped.
    pub fn notify(&self, body: Vec<u8>) -> impl Future<Output = Result<(), Error>> + use<> {
        let (started, send) = oneshot::channel();
        // The task ends only after this has been dropped.
        let _ = self.outbox.unbounded_send((body, started));
        async { send.await.expect("the task answers all that it is given")?.await }
    }

    /// Logs why `what` has failed.
    pub async fn status_of(&self, what: &str, error: &Error) -> Status {
        let remedy = match error.kind() {
            ErrorKind::PeerGone => {
                self.is_gone.store(true, Ordering::Relaxed);
                return self.gone(error);
            }
            // This is not final, since the news of its member may only be late.
            ErrorKind::Revoked if !self.exists().await => {
                return self.gone(format_args!("or connectsTo does not join its role with ours: {error}"));
            }
            ErrorKind::Revoked => "It has deregistered that memory: load its metadata anew",
            ErrorKind::Unsupported => STAGING_REMEDY,
            _ => "`kubectl laneway status` shows the state of the lanes",
        };
        Status::of(error.kind()).logged(format!("{what} the agent {} has failed: {error}. {remedy}", self.name))
    }

    /// Tells an agent that has been destroyed from a region that has been deregistered.
    async fn exists(&self) -> bool {
        let probe = internal::transfer(&self.member, Direction::Read, &self.handle, LocalMemory::list(Vec::new()), &[]);
        !probe.await.is_err_and(|error| matches!(error.kind(), ErrorKind::Revoked | ErrorKind::PeerGone))
    }
}

/// An agent's name is the user's text.
pub fn quoted(name: &[u8]) -> String {
    format!("{:?}", String::from_utf8_lossy(name))
}

/// The peer may not be ready yet, and no notification may overtake one that waits for that.
async fn send_in_order(member: Member, id: MemberId, tag: u64, mut queued: mpsc::UnboundedReceiver<Queued>) {
    while let Some(first) = queued.next().await {
        let peer = member.peer_by_id(id).await;
        let others = std::iter::from_fn(|| queued.try_recv().ok());
        for (body, started) in std::iter::once(first).chain(others).filter(|(_, started)| !started.is_canceled()) {
            let _ = started.send(peer.as_ref().map(|peer| peer.send(tag, &body)).map_err(Error::clone));
        }
    }
}
