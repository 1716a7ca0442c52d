//! Becoming a member.

use std::future::IntoFuture;
use std::path::PathBuf;
use std::pin::Pin;
use std::time::Duration;

use laneway_ipc::Near;
use laneway_ipc::message::{self, Incarnation, Phase};
use laneway_protocol::ops::Condition;

use crate::device_buffer::unsupported;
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

#[derive(Clone, Copy, Debug)]
enum LocalRank {
    Any,
    Given(u32),
}

impl LocalRank {
    fn from_environment() -> Result<Self, Error> {
        let (name, text) = match (std::env::var("LANEWAY_LOCAL_RANK"), std::env::var("LOCAL_RANK")) {
            (Ok(text), _) if !text.is_empty() => ("LANEWAY_LOCAL_RANK", text),
            (_, Ok(text)) => ("LOCAL_RANK", text),
            _ => return Ok(Self::Given(0)),
        };
        match text.trim() {
            "any" => Ok(Self::Any),
            number => number.parse().map(Self::Given).map_err(|_| {
                Error::new(
                    ErrorKind::Denied,
                    format!("{name} is {text:?}, which is not a number from 0 up, or \"any\""),
                )
            }),
        }
    }
}

/// A join that has not started yet. See [`join`].
#[derive(Clone, Debug)]
#[must_use = "nothing happens until it is awaited or waited for"]
pub struct Join {
    transport: String,
    socket: Option<PathBuf>,
    local_rank: Option<LocalRank>,
    near: Option<String>,
    ready: bool,
    timeout: Duration,
}

impl Join {
    /// The agent's socket. The default is `LANEWAY_SOCKET`, else `/run/laneway/agent.sock`.
    pub fn socket(self, path: impl Into<PathBuf>) -> Self {
        Self { socket: Some(path.into()), ..self }
    }

    /// Which of its pod's processes this is. The default is `LANEWAY_LOCAL_RANK`, else `LOCAL_RANK`, else 0.
    pub fn local_rank(self, local_rank: u32) -> Self {
        Self { local_rank: Some(LocalRank::Given(local_rank)), ..self }
    }

    /// Takes the lowest local rank that no live process of this pod has, as `LANEWAY_LOCAL_RANK=any` does.
    pub fn any_local_rank(self) -> Self {
        Self { local_rank: Some(LocalRank::Any), ..self }
    }

    /// What this member's lanes should be close to: a GPU as this process numbers them, such as `"cuda:3"`, a PCI
    /// address, such as `"0000:3b:00.0"`, or a NUMA node, such as `"numa:1"`.
    /// Anything else, or one that the node does not have, fails the join as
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
        let local_rank = match self.local_rank.map_or_else(LocalRank::from_environment, Ok)? {
            LocalRank::Any => message::Join::ANY_LOCAL_RANK,
            LocalRank::Given(local_rank @ message::Join::ANY_LOCAL_RANK) => {
                return Err(Error::new(
                    ErrorKind::Denied,
                    format!("the local rank {local_rank} is beyond any processesPerPod"),
                ));
            }
            LocalRank::Given(local_rank) => local_rank,
        };
        let near = self.near.as_deref().map(place).transpose()?;
        let from_environment = || std::env::var_os("LANEWAY_SOCKET").filter(|path| !path.is_empty()).map(Into::into);
        let path = self.socket.or_else(from_environment).unwrap_or_else(|| "/run/laneway/agent.sock".into());

        let system = |error: std::io::Error| Error::new(ErrorKind::LimitExceeded, format!("cannot join: {error}"));
        let incarnation = Incarnation(random().map_err(system)?);

        let phase = if self.ready { Phase::Ready } else { Phase::Joining };
        let shared = Shared::new(incarnation, phase).map_err(system)?;
        let joined = Operation::start(&shared, Some(self.timeout), operation::NOTHING, |endpoint, params, now| {
            endpoint.wait_until(params, Condition::Joined, now)
        });
        let join = message::Join { transport: self.transport, incarnation, local_rank, near, phase, granted: None };
        let driver = Driver::new(shared.clone(), path, join);
        let thread = threads::spawn("laneway", || driver.run()).map_err(system)?;
        Ok((Presence::new(shared, incarnation, thread), joined))
    }
}

fn place(name: &str) -> Result<Near, Error> {
    let name = if name.starts_with("cuda") { &gpu_address(name)? } else { name };
    name.parse().map_err(|message: String| Error::new(ErrorKind::Denied, message))
}

/// The PCI address of `"cuda:N"`.
pub fn gpu_address(name: &str) -> Result<String, Error> {
    let denied = |message| Error::new(ErrorKind::Denied, message);
    let ordinal = name.strip_prefix("cuda:").and_then(|digits| digits.parse().ok());
    let ordinal =
        ordinal.ok_or_else(|| denied(format!("near must give the number of a GPU, as in \"cuda:0\", not {name:?}")))?;
    let no_driver = |error| Error::of(unsupported(error));
    let count = laneway_cuda::device_count().map_err(no_driver)?;
    if ordinal >= count {
        return Err(denied(format!("near is {name:?}, but this process sees {count} GPUs")));
    }
    laneway_cuda::pci_address(ordinal).map_err(no_driver)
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
