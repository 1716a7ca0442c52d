//! Becoming a member.

use std::future::IntoFuture;
use std::path::PathBuf;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use laneway_ipc::message::{self, Incarnation, Phase};
use laneway_protocol::ops::Condition;

use crate::driver::Driver;
use crate::presence::Presence;
use crate::shared::{Shared, random};
use crate::{Error, ErrorKind, Member, Operation, operation, threads};

/// Joins the transport of that name in the pod's namespace, once awaited or waited for.
pub fn join(transport: impl Into<String>) -> Join {
    Join {
        transport: transport.into(),
        socket: None,
        local_rank: None,
        near: None,
        ready: true,
        timeout: Duration::from_secs(60),
    }
}

/// A join that has not started yet. See [`join`].
#[derive(Clone, Debug)]
#[must_use = "nothing happens until it is awaited or waited for"]
pub struct Join {
    transport: String,
    socket: Option<PathBuf>,
    local_rank: Option<u32>,
    near: Option<String>,
    ready: bool,
    timeout: Duration,
}

impl Join {
    /// The agent's socket. The default is `LANEWAY_SOCKET`, else `/run/laneway/agent.sock`.
    pub fn socket(self, path: impl Into<PathBuf>) -> Self {
        Self { socket: Some(path.into()), ..self }
    }

    /// Which of its pod's processes this is. The default is `LOCAL_RANK`, else 0.
    pub fn local_rank(self, local_rank: u32) -> Self {
        Self { local_rank: Some(local_rank), ..self }
    }

    /// What this member's lanes should be close to: a PCI address, such as its GPU's `"0000:3b:00.0"`, or a NUMA
    /// node, such as `"numa:1"`. Anything else, or one that the node does not have, fails the join as
    /// [`ErrorKind::Denied`]. By default all ports are equally near.
    pub fn near(self, place: impl Into<String>) -> Self {
        Self { near: Some(place.into()), ..self }
    }

    /// With `false`, lanes come up but peers keep waiting for this member until [`Member::ready`].
    pub fn ready(self, ready: bool) -> Self {
        Self { ready, ..self }
    }

    /// How long to wait for the agent and for the transport to exist. The default is a minute.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Joins, blocking this thread.
    pub fn wait(self) -> Result<Member, Error> {
        let (presence, joined) = self.start()?;
        joined.wait().and_then(|()| Member::new(presence))
    }

    fn start(self) -> Result<(Presence, Operation<()>), Error> {
        if self.transport.is_empty() || self.transport.len() > 63 {
            let message = format!("{:?} cannot name a transport: a name has 1 to 63 characters", self.transport);
            return Err(Error::new(ErrorKind::Denied, message));
        }
        let local_rank = match (self.local_rank, std::env::var("LOCAL_RANK")) {
            (Some(given), _) => given,
            (None, Ok(text)) => text.trim().parse().map_err(|_| {
                Error::new(ErrorKind::Denied, format!("LOCAL_RANK is {text:?}, which is not a number from 0 up"))
            })?,
            (None, Err(_)) => 0,
        };
        let near = self.near.as_deref().map(str::parse::<laneway_ipc::Near>).transpose();
        let near = near.map_err(|message| Error::new(ErrorKind::Denied, message))?;
        let from_environment = || std::env::var_os("LANEWAY_SOCKET").filter(|path| !path.is_empty()).map(Into::into);
        let path = self.socket.or_else(from_environment).unwrap_or_else(|| "/run/laneway/agent.sock".into());

        let system = |error: std::io::Error| Error::new(ErrorKind::LimitExceeded, format!("cannot join: {error}"));
        let incarnation = Incarnation(random().map_err(system)?);

        let phase = if self.ready { Phase::Ready } else { Phase::Joining };
        let shared = Arc::new(Shared::new(phase).map_err(system)?);
        let joined = Operation::start(&shared, Some(self.timeout), operation::NOTHING, |endpoint, params, now| {
            endpoint.wait_until(params, Condition::Joined, now)
        });
        let join = message::Join { transport: self.transport, incarnation, local_rank, near, phase, granted: None };
        let driver = Driver::new(shared.clone(), path, join);
        let thread = threads::spawn("laneway", || driver.run()).map_err(system)?;
        Ok((Presence::new(shared, incarnation, thread), joined))
    }
}

impl IntoFuture for Join {
    type Output = Result<Member, Error>;
    type IntoFuture = Pin<Box<dyn Future<Output = Self::Output> + Send>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            let (presence, joined) = self.start()?;
            joined.await.and_then(|()| Member::new(presence))
        })
    }
}
