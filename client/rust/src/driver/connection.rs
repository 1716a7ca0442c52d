//! The driver's work for as long as it is connected to one agent: the join, the socket, and sleeping.

use std::io::{self, ErrorKind as Io};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use laneway_ipc::descriptor::LaneSetId;
use laneway_ipc::message::{Identity, Join, ToAgent, ToMember, VERSIONS, Versions};
use laneway_ipc::ring::{Doorbell, Rings};
use laneway_ipc::{Geometry, Region, socket};
use laneway_protocol::memory::Deferred;
use laneway_protocol::{Error, ErrorKind, Micros};
use rustix::event::{PollFd, PollFlags};
use rustix::process::{PidfdFlags, getpid, pidfd_open};

use super::event_loop::{Iteration, idle, iterate, poll_until};
use super::process::AgentProcess;
use crate::blocking::SPIN;
use crate::locked::{AgentRings, Locked};
use crate::shared::Shared;

/// How long a closing member waits for room for its last replies.
const LINGER: Duration = Duration::from_secs(1);
/// The longest spin, so that the socket and the deadlines get their turn under steady load.
const LONGEST_SPIN: Duration = Duration::from_millis(5);

/// Why a connection ended.
pub(super) enum Ended {
    /// The agent went away, and another will take its place.
    Lost(io::Error),
    /// The membership must end with this error.
    Failed(Error),
    /// The membership has ended.
    Closed,
}

fn cannot_talk(error: &io::Error) -> Error {
    Error::new(ErrorKind::LimitExceeded, format!("cannot talk to the agent: {error}"))
}

impl From<io::Error> for Ended {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            Io::UnexpectedEof | Io::ConnectionReset | Io::BrokenPipe => Self::Lost(error),
            Io::InvalidData => Self::Failed(Error::new(ErrorKind::Unsupported, format!("from the agent: {error}"))),
            _ => Self::Failed(cannot_talk(&error)),
        }
    }
}

enum State {
    Greeting,
    Joining { version: u16, rings: Rings },
    Joined(Arc<Doorbell>),
}

/// A peer's slots, as a helper thread has made them.
struct NewRegion {
    lane_set: LaneSetId,
    peer: Identity,
    region: io::Result<(Deferred<Region>, OwnedFd)>,
}

pub(super) struct Connection<'a> {
    shared: &'a Shared,
    socket: OwnedFd,
    state: State,
    /// These end with the connection, so a region that is late is never offered to the next agent.
    new_regions: mpsc::Receiver<NewRegion>,
    for_helpers: mpsc::Sender<NewRegion>,
}

impl<'a> Connection<'a> {
    pub fn new(shared: &'a Shared, socket: OwnedFd, path: &Path) -> Self {
        shared
            .with(|endpoint, _| endpoint.agent().absence = format!("the agent at {} does not answer", path.display()));
        let (for_helpers, new_regions) = mpsc::channel();
        Self { shared, socket, state: State::Greeting, new_regions, for_helpers }
    }

    /// `agent` is the last that we joined, and becomes this one.
    pub fn run(mut self, join: &Join, agent: &mut Option<AgentProcess>) -> Ended {
        self.serve(join, agent).err().unwrap_or(Ended::Closed)
    }

    fn serve(&mut self, join: &Join, agent: &mut Option<AgentProcess>) -> Result<(), Ended> {
        socket::send(self.socket.as_fd(), &VERSIONS, &[])?;
        let mut closed_at = None;
        loop {
            self.spin();
            let iteration = iterate(self.shared, |locked, now| self.exchange(locked, now));
            if iteration.closed
                && (!iteration.ring_is_full || closed_at.get_or_insert_with(Instant::now).elapsed() > LINGER)
            {
                return Ok(());
            }
            if self.sleep(&iteration)? {
                self.receive(join, agent)?;
            }
        }
    }

    /// Attaches the regions that are ready, and sends what the endpoint has for the socket.
    fn exchange(&self, locked: &mut Locked, now: Micros) {
        for new in self.new_regions.try_iter() {
            locked.endpoint.attach(new.lane_set, &new.peer, new.region, now);
        }
        locked.socket_is_full = false;
        while let Some(next) = locked.endpoint.agent().messages.front() {
            let fd = next.fd.as_ref().map(|fd| fd.as_fd());
            match socket::send(self.socket.as_fd(), &next.message, fd.as_slice()) {
                Err(error) if error.kind() == Io::WouldBlock => {
                    locked.socket_is_full = true;
                    return;
                }
                // A dead socket shows when it is read, after the agent's last words.
                Err(error) if !matches!(error.kind(), Io::BrokenPipe | Io::ConnectionReset) => {
                    locked.close(cannot_talk(&error), now);
                    locked.endpoint.agent().messages.clear();
                }
                _ => _ = locked.endpoint.agent().messages.pop_front(),
            }
        }
    }

    /// Reads the ring for as long as work keeps coming that somebody sleeps on.
    fn spin(&self) {
        let spin = *SPIN;
        let start = Instant::now();
        let mut last_work = None;
        while start.elapsed() < LONGEST_SPIN {
            let wanted = self.shared.lock(|locked, now| {
                if locked.read_ring(now) {
                    last_work = Some(Instant::now());
                }
                let wanted = last_work.is_some() && !spin.yields && locked.has_sleepers();
                if wanted && let Some(agent) = &locked.agent {
                    agent.rings.disarm();
                }
                wanted
            });
            if !wanted || !last_work.is_some_and(|since| spin.goes_on(since, Instant::now())) {
                break;
            }
            for _ in 0..32 {
                spin.relax();
            }
        }
    }

    /// Tells whether the socket has something to read.
    fn sleep(&self, iteration: &Iteration) -> io::Result<bool> {
        let doorbell = match &self.state {
            State::Joined(doorbell) => Some(doorbell),
            _ => None,
        };
        let wake_up = self.shared.threads.wake_up();
        let on_socket = if iteration.socket_is_full { PollFlags::IN | PollFlags::OUT } else { PollFlags::IN };
        let mut fds = [
            PollFd::new(&self.socket, on_socket),
            PollFd::from_borrowed_fd(wake_up, PollFlags::IN),
            PollFd::from_borrowed_fd(doorbell.map_or(wake_up, AsFd::as_fd), PollFlags::IN),
        ];
        poll_until(&mut fds, iteration.sleep_until)?;
        let [on_socket, woken, rung] = fds.map(|fd| fd.revents());
        if !woken.is_empty() {
            self.shared.threads.clear_wake_up();
        }
        let readable = !on_socket.difference(PollFlags::OUT).is_empty();
        if !rung.is_empty() && doorbell.is_some_and(|doorbell| !doorbell.drain()) && !readable {
            // The agent is going, and its socket will say whether for good.
            std::thread::sleep(Duration::from_millis(1));
        }
        Ok(readable)
    }

    fn receive(&mut self, join: &Join, agent: &mut Option<AgentProcess>) -> Result<(), Ended> {
        let socket = self.socket.as_fd();
        if let State::Greeting = self.state {
            if let Some((versions, _)) = unless_empty(socket::receive(socket))? {
                self.state = self.join(join, versions)?;
            }
            return Ok(());
        }
        let Some((message, mut fds)) = unless_empty(socket::receive::<ToMember>(socket))? else { return Ok(()) };
        match message {
            ToMember::Joined { agent: id, grant, config } => {
                let pidfd = (fds.len() > 1).then(|| fds.remove(1));
                let joining = std::mem::replace(&mut self.state, State::Greeting);
                let (State::Joining { version, rings }, Some(doorbell)) = (joining, fds.pop()) else {
                    return Err(io::Error::new(Io::InvalidData, "an unexpected answer to the join").into());
                };
                self.await_fence(agent.replace(AgentProcess { id, pidfd }), id);
                let doorbell = Arc::new(Doorbell::from(doorbell));
                self.state = State::Joined(doorbell.clone());
                self.shared.lock(|locked, _| {
                    locked.log(format_args!("joined as {}-{}", grant.role, grant.rank));
                    locked.endpoint.on_agent_connected(version, grant, config);
                    locked.agent = Some(AgentRings { rings, doorbell });
                });
            }
            ToMember::Attach { lane_set, peer, geometry } => self.make_region(lane_set, peer, geometry),
            message => self.shared.lock(|locked, now| {
                // What the agent put in the ring before it spoke comes first.
                locked.read_ring(now);
                locked.endpoint.on_message(message, now);
            }),
        }
        Ok(())
    }

    fn join(&self, join: &Join, theirs: Versions) -> Result<State, Ended> {
        let Some(version) = VERSIONS.agree(theirs) else {
            let message =
                format!("this library speaks protocol versions {VERSIONS} and the agent {theirs}: upgrade the older");
            return Err(Ended::Failed(Error::new(ErrorKind::Unsupported, message)));
        };
        let (rings, memfd) = Rings::create()?;
        let join = self.shared.with(|endpoint, _| {
            let membership = endpoint.membership();
            Join { phase: membership.phase, granted: membership.grant.clone(), ..join.clone() }
        });
        if version < 2 && join.granted.is_none() && join.local_rank == Join::ANY_LOCAL_RANK {
            let message = "this node's agent cannot choose a local rank: upgrade it, or give one";
            return Err(Ended::Failed(Error::new(ErrorKind::Unsupported, message)));
        }
        // A forked child can keep the socket open, so the agent watches the process itself.
        let pidfd = pidfd_open(getpid(), PidfdFlags::empty()).ok();
        let fds: Vec<BorrowedFd> = [Some(&memfd), pidfd.as_ref()].into_iter().flatten().map(AsFd::as_fd).collect();
        socket::send(self.socket.as_fd(), &ToAgent::Join(join), &fds)?;
        Ok(State::Joining { version, rings })
    }

    /// Waits until the last agent's process has ended. If that is the agent with this `id`, there is no need: an agent
    /// admits a member again only once it has fenced its old session.
    fn await_fence(&self, last: Option<AgentProcess>, id: u64) {
        let Some(last) = last.filter(|last| last.id != id && last.pidfd.is_some()) else { return };
        while !last.has_ended() && idle(self.shared, Duration::from_millis(1)).is_continue() {}
    }

    /// Large slots take seconds to make. The agent leaves the lane set's id alone until it has our answer.
    fn make_region(&self, lane_set: LaneSetId, peer: Identity, geometry: Geometry) {
        let threads = self.shared.threads.clone();
        let connection = self.for_helpers.clone();
        self.shared.threads.run(move || {
            let region = Region::create(geometry)
                .map(|(region, memfd)| (Deferred::new(region, Some(threads.disposer())), memfd));
            if connection.send(NewRegion { lane_set, peer, region }).is_ok() {
                threads.wake_driver();
            }
        });
    }
}

impl Drop for Connection<'_> {
    fn drop(&mut self) {
        // Closing would not tell the agent while a forked child has the socket too.
        let _ = rustix::net::shutdown(&self.socket, rustix::net::Shutdown::Both);
    }
}

fn unless_empty<T>(received: io::Result<T>) -> io::Result<Option<T>> {
    match received {
        Err(error) if error.kind() == Io::WouldBlock => Ok(None),
        other => other.map(Some),
    }
}
