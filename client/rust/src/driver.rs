//! The member's one thread. It talks to the agent, joins again when the agent
//! restarts, reads the ring when no caller does, and ends what is overdue.

use std::io::{self, ErrorKind as Io};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use laneway_ipc::message::{Incarnation, Join, ToAgent, ToMember, VERSIONS, Versions};
use laneway_ipc::ring::{Doorbell, Rings};
use laneway_ipc::{Region, socket};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{PidfdFlags, getpid, pidfd_open};

use crate::blocking::SPIN;
use crate::shared::{ATTENTION, Channel, Locked, Shared};
use crate::{Error, ErrorKind};

/// The pause between attempts to reach an agent that is away.
const RETRY: Duration = Duration::from_millis(20);
/// An agent that binds its socket again removes it first, but not for this long.
const MISSING_SOCKET: Duration = Duration::from_millis(500);
/// How long a closing member waits for room for its last replies.
const LINGER: Duration = Duration::from_secs(1);

pub(crate) struct Driver {
    pub shared: Arc<Shared>,
    pub path: PathBuf,
    pub transport: String,
    pub incarnation: Incarnation,
    pub local_rank: u32,
    pub near: Option<laneway_ipc::Near>,
    /// The last agent that we joined.
    pub agent: Option<Agent>,
}

pub(crate) struct Agent {
    id: u64,
    pidfd: Option<OwnedFd>,
}

impl Agent {
    /// Only the end of its process proves that its queue pairs are gone.
    fn has_ended(&self) -> bool {
        let ended = |pidfd| poll(&mut [PollFd::new(pidfd, PollFlags::IN)], Some(&Timespec::default())) == Ok(1);
        self.pidfd.as_ref().is_some_and(ended)
    }
}

/// Why a connection ended.
enum Ended {
    /// The agent went away, and another will take its place.
    Lost(io::Error),
    /// The membership is over.
    Closed(Error),
}

impl From<io::Error> for Ended {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            Io::UnexpectedEof | Io::ConnectionReset | Io::BrokenPipe => Self::Lost(error),
            Io::InvalidData => Self::Closed(Error::new(ErrorKind::Unsupported, format!("from the agent: {error}"))),
            _ => Self::Closed(Error::new(ErrorKind::LimitExceeded, format!("cannot talk to the agent: {error}"))),
        }
    }
}

/// How far a connection has got.
enum Stage {
    Greeting,
    Joining(Rings),
    Joined(Arc<Doorbell>),
}

impl Driver {
    pub fn run(mut self) {
        let start = Instant::now();
        loop {
            let lost = match socket::connect(&self.path).map(|socket| self.attend(socket.as_fd())) {
                Ok(Err(Ended::Closed(error))) => break self.shared.with(|state, now| state.close(error, now)),
                Ok(Err(Ended::Lost(error))) | Err(error) => error,
                Ok(Ok(())) => break,
            };
            let ended = self.agent.take_if(|agent| agent.has_ended()).is_some();
            let path = self.path.display();
            let closed = self.shared.lock(|locked, now| {
                locked.pump(now);
                locked.channel = None;
                let state = &mut locked.state;
                state.on_agent_lost();
                if ended {
                    state.on_agent_fenced();
                }
                state.stalled = format!(
                    "no agent answers at {path} ({lost}); check that the Laneway agent's pod runs on this node"
                );
                let hopeless = matches!(lost.kind(), Io::NotFound | Io::NotADirectory | Io::PermissionDenied);
                if hopeless && state.grant.is_none() && start.elapsed() > MISSING_SOCKET {
                    let message = format!(
                        "cannot reach the agent at {path}: {lost}. In a pod, mount a volume with \
                         `csi: {{driver: laneway.dev}}` at /run/laneway; elsewhere, set LANEWAY_SOCKET"
                    );
                    state.close(Error::new(ErrorKind::Denied, message), now);
                }
                state.tick(now);
                state.closed.is_some()
            });
            if closed {
                break;
            }
            std::thread::sleep(RETRY);
        }
        self.shared.lock(|locked, _| {
            locked.channel = None;
            locked.state.on_agent_lost();
        });
    }

    fn attend(&mut self, socket: BorrowedFd<'_>) -> Result<(), Ended> {
        let ended = self.converse(socket);
        // Closing would not tell the agent while a forked child has the socket too.
        let _ = rustix::net::shutdown(socket, rustix::net::Shutdown::Both);
        ended
    }

    /// Serves one connection, until it ends or the member is closed.
    fn converse(&mut self, socket: BorrowedFd<'_>) -> Result<(), Ended> {
        socket::send(socket, &VERSIONS, &[])?;
        self.shared.with(|state, _| state.stalled = format!("the agent at {} does not answer", self.path.display()));
        let mut stage = Stage::Greeting;
        let mut closing = None;
        loop {
            self.spin();
            let (alarm, closed, backed_up, sending) = self.shared.lock(|locked, now| {
                locked.pump(now);
                let attended = locked.is_attended(now);
                let Locked { state, channel, .. } = locked;
                state.tick(now);
                while let Some((message, fd)) = state.outbox.front() {
                    // A dead socket shows when it is read, after the agent's last words.
                    match socket::send(socket, message, fd.as_ref().map(|fd| fd.as_fd()).as_slice()) {
                        Err(error) if error.kind() == Io::WouldBlock => break,
                        Err(error) if !matches!(error.kind(), Io::BrokenPipe | Io::ConnectionReset) => {
                            state.close(
                                Error::new(ErrorKind::LimitExceeded, format!("cannot talk to the agent: {error}")),
                                now,
                            );
                            state.outbox.clear();
                        }
                        _ => drop(state.outbox.pop_front()),
                    }
                }
                let rings = channel.as_ref().map(|channel| &channel.rings);
                let alarm = match rings {
                    Some(_) if attended => state.alarm.min(now + ATTENTION),
                    Some(rings) if !rings.arm() => now,
                    _ => state.alarm,
                };
                (alarm, state.closed.is_some(), rings.is_some_and(Rings::is_backed_up), !state.outbox.is_empty())
            });
            if closed && (!backed_up || closing.get_or_insert_with(Instant::now).elapsed() > LINGER) {
                return Ok(());
            }
            if self.sleep(socket, &stage, sending, self.shared.instant(alarm))? {
                match self.receive(socket, &mut stage) {
                    Err(Ended::Lost(error)) if error.kind() == Io::WouldBlock => {}
                    other => other?,
                }
            }
        }
    }

    /// Reads the ring for as long as work keeps coming that somebody sleeps on.
    fn spin(&self) {
        let (spin, start) = (*SPIN, Instant::now());
        let mut last = None;
        // Bounded, so that the socket and the deadlines get their turn under steady load.
        while start.elapsed() < Duration::from_millis(5) {
            let (busy, wanted) = self.shared.lock(|locked, now| {
                let busy = locked.pump(now);
                let wanted = (busy || last.is_some()) && !spin.yields && locked.state.has_sleepers();
                locked.channel.iter().filter(|_| wanted).for_each(|channel| channel.rings.disarm());
                (busy, wanted)
            });
            let now = Instant::now();
            if !wanted || !spin.goes_on(if busy { *last.insert(now) } else { last.unwrap_or(now) }, now) {
                break;
            }
            (0..32).for_each(|_| spin.relax());
        }
    }

    /// Tells whether the socket has something to read.
    fn sleep(&self, socket: BorrowedFd<'_>, stage: &Stage, sending: bool, until: Option<Instant>) -> io::Result<bool> {
        let doorbell = match stage {
            Stage::Joined(doorbell) => Some(doorbell),
            _ => None,
        };
        let kick = self.shared.kick.as_fd();
        let mut fds = [
            PollFd::from_borrowed_fd(socket, if sending { PollFlags::IN | PollFlags::OUT } else { PollFlags::IN }),
            PollFd::from_borrowed_fd(kick, PollFlags::IN),
            PollFd::from_borrowed_fd(doorbell.map_or(kick, AsFd::as_fd), PollFlags::IN),
        ];
        let timeout = until.map(|until| until.saturating_duration_since(Instant::now()).min(Duration::from_secs(3600)));
        match poll(&mut fds, timeout.and_then(|timeout| Timespec::try_from(timeout).ok()).as_ref()) {
            Err(rustix::io::Errno::INTR) => return Ok(false),
            other => other?,
        };
        if !fds[1].revents().is_empty() {
            let _ = rustix::io::read(kick, &mut [0; 8]);
        }
        let readable = !fds[0].revents().difference(PollFlags::OUT).is_empty();
        if !fds[2].revents().is_empty() && doorbell.is_some_and(|doorbell| !doorbell.drain()) && !readable {
            // The agent is going; its socket will say whether for good.
            std::thread::sleep(Duration::from_millis(1));
        }
        Ok(readable)
    }

    fn receive(&mut self, socket: BorrowedFd<'_>, stage: &mut Stage) -> Result<(), Ended> {
        let read = |error: io::Error| if error.kind() == Io::WouldBlock { Ended::Lost(error) } else { error.into() };
        if let Stage::Greeting = stage {
            *stage = Stage::Joining(self.join(socket, socket::receive(socket).map_err(read)?.0)?);
            return Ok(());
        }
        let (message, mut fds) = socket::receive::<ToMember>(socket).map_err(read)?;
        // Allocating can take a while, so it is done outside the lock.
        let region = match &message {
            ToMember::Attach { geometry, .. } => Some(Region::create(*geometry)),
            _ => None,
        };
        if let ToMember::Joined { agent, .. } = message {
            self.succeed(Agent { id: agent, pidfd: (fds.len() > 1).then(|| fds.remove(1)) });
        }
        self.shared.lock(|locked, now| {
            // What the agent put in the ring before it spoke comes first.
            locked.pump(now);
            let state = &mut locked.state;
            match message {
                ToMember::Waiting(reason) => state.stalled = reason,
                ToMember::Joined { grant, config, .. } => {
                    let (Stage::Joining(rings), Some(doorbell)) =
                        (std::mem::replace(stage, Stage::Greeting), fds.pop())
                    else {
                        return Err(io::Error::new(Io::InvalidData, "an unexpected answer to the join").into());
                    };
                    let doorbell = Arc::new(Doorbell::from(doorbell));
                    *stage = Stage::Joined(doorbell.clone());
                    (state.grant, state.config) = (Some(grant), config);
                    state.on_agent_found();
                    locked.channel = Some(Channel { rings, doorbell });
                }
                ToMember::Refused { refusal, reason } => return Err(Ended::Closed(Error::refused(refusal, reason))),
                ToMember::Terms(config) => state.config = config,
                ToMember::Present { peer, phase, on_demand } => state.on_present(peer, phase, on_demand, now),
                ToMember::RosterComplete => state.on_roster_complete(),
                ToMember::Gone { peer } => state.on_gone(peer),
                ToMember::Attach { lane_set, peer, .. } => {
                    region.into_iter().for_each(|region| state.on_attach(lane_set, &peer, region));
                }
                ToMember::Detach { lane_set } => state.on_detach(lane_set),
                ToMember::BlockRefused { id } => state.on_block_refused(id),
                ToMember::DropIdleBlocks => state.on_shortage(),
            }
            Ok(())
        })
    }

    /// Waits until the last agent is fenced. An agent admits a member again only once it has fenced its old session.
    fn succeed(&mut self, next: Agent) {
        let last = self.agent.take().filter(|last| last.id != next.id && last.pidfd.is_some());
        while last.as_ref().is_some_and(|last| !last.has_ended()) {
            std::thread::sleep(Duration::from_millis(1));
            if self.shared.with(|state, now| {
                state.tick(now);
                state.closed.is_some()
            }) {
                break;
            }
        }
        self.agent = Some(next);
    }

    fn join(&self, socket: BorrowedFd<'_>, theirs: Versions) -> Result<Rings, Ended> {
        if VERSIONS.agree(theirs).is_none() {
            let message =
                format!("this library speaks protocol versions {VERSIONS} and the agent {theirs}: upgrade the older");
            return Err(Ended::Closed(Error::new(ErrorKind::Unsupported, message)));
        }
        let (rings, fd) = Rings::create()?;
        let (phase, granted) = self.shared.with(|state, _| (state.phase, state.grant.clone()));
        let (transport, incarnation, local_rank) = (self.transport.clone(), self.incarnation, self.local_rank);
        // A forked child can keep the socket open, so the agent watches the process itself.
        let pidfd: Option<OwnedFd> = pidfd_open(getpid(), PidfdFlags::empty()).ok();
        let fds: Vec<_> = [Some(&fd), pidfd.as_ref()].into_iter().flatten().map(AsFd::as_fd).collect();
        let join = Join { transport, incarnation, local_rank, near: self.near, phase, granted };
        socket::send(socket, &ToAgent::Join(join), &fds)?;
        Ok(rings)
    }
}
