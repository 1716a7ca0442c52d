//! This process, as one member of a transport.

use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use laneway_ipc::message::{Incarnation, Phase, RankGrant};

use crate::shared::Shared;
use crate::state::{Goal, Value, closed_by_the_program};
use crate::{Error, ErrorKind, Events, Operation, Peer, Requests};

/// Names one incarnation of a member. Send it to others as a `u64`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct MemberId(pub(crate) Incarnation);

impl From<u64> for MemberId {
    fn from(id: u64) -> Self {
        Self(Incarnation(id))
    }
}

impl From<MemberId> for u64 {
    fn from(id: MemberId) -> Self {
        id.0.0
    }
}

impl fmt::Display for MemberId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// How long a member that closes waits for its memory, and for its large replies to be fetched.
const RELEASE: Duration = Duration::from_secs(5);

/// Leaves the transport when it is dropped.
pub(crate) struct Presence {
    shared: Arc<Shared>,
    incarnation: Incarnation,
    driver: Mutex<Option<JoinHandle<()>>>,
}

impl Presence {
    pub fn new(shared: Arc<Shared>, incarnation: Incarnation, driver: JoinHandle<()>) -> Self {
        Self { shared, incarnation, driver: Mutex::new(Some(driver)) }
    }

    fn close(&self) {
        if self.shared.fork_guard.is_forked() {
            // The thread is the parent's, so it can be neither joined nor detached.
            return std::mem::forget(self.driver.try_lock().map(|mut driver| driver.take()));
        }
        let driver = self.driver.lock().unwrap_or_else(PoisonError::into_inner).take();
        // A waker that the driver calls may drop the last handle.
        let driver = driver.filter(|driver| driver.thread().id() != std::thread::current().id());
        if driver.is_some() {
            self.shared.with(|state, now| state.recall(now));
            let _ = Operation::start(&self.shared, Goal::Released, Some(RELEASE), |_, _| Some(())).wait();
        }
        self.shared.with(|state, now| state.close(closed_by_the_program(), now));
        driver.into_iter().for_each(|driver| drop(driver.join()));
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        self.close();
    }
}

/// A process that has [`join`](crate::join)ed a transport. It leaves when the last clone is dropped.
#[derive(Clone)]
pub struct Member {
    presence: Arc<Presence>,
    pub(crate) grant: Arc<RankGrant>,
    pub(crate) timeout: Option<Duration>,
}

impl Member {
    pub(crate) fn new(presence: Presence) -> Result<Self, Error> {
        let grant = presence.shared.with(|state, _| state.grant.clone());
        let grant = grant.ok_or_else(|| Error::new(ErrorKind::Denied, "the agent granted no rank"))?;
        Ok(Self { presence: Arc::new(presence), grant: Arc::new(grant), timeout: None })
    }

    pub(crate) fn shared(&self) -> &Arc<Shared> {
        &self.presence.shared
    }

    /// This incarnation's id.
    pub fn id(&self) -> MemberId {
        MemberId(self.presence.incarnation)
    }

    /// The role whose selector matched this pod.
    pub fn role(&self) -> &str {
        &self.grant.role
    }

    /// The pod's index times the role's `processesPerPod`, plus the local rank.
    pub fn rank(&self) -> u32 {
        self.grant.rank
    }

    /// A handle whose own operations take this timeout in place of the
    /// transport's `requestTimeout`. [`Duration::MAX`] means none.
    #[must_use]
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self.clone() }
    }

    /// Waits until the member of that role and rank is ready. The [`Peer`] is
    /// bound to the incarnation that holds the rank then.
    pub fn peer(&self, role: &str, rank: u32) -> Operation<Peer> {
        self.find(Goal::Rank { role: role.into(), rank })
    }

    /// Waits until that incarnation is ready.
    pub fn peer_by_id(&self, id: MemberId) -> Operation<Peer> {
        self.find(Goal::Incarnation(id.0))
    }

    fn find(&self, goal: Goal) -> Operation<Peer> {
        Operation::start(self.shared(), goal, self.timeout, |shared, value| match value {
            Value::Peer(key, identity) => Some(Peer::new(shared.clone(), key, identity)),
            _ => None,
        })
    }

    /// The peers of a role that are ready now, in order of rank.
    pub fn peers(&self, role: &str) -> Vec<Peer> {
        let mut peers: Vec<_> = self.shared().with(|state, _| {
            let of_role = state.ready_peers().filter(|(_, identity)| identity.role == role);
            of_role.map(|(key, identity)| Peer::new(self.shared().clone(), key, identity.clone())).collect()
        });
        peers.sort_by_key(Peer::rank);
        peers
    }

    /// The requests that peers make. Several threads or tasks may take from it at once.
    pub fn requests(&self) -> Requests {
        Requests::new(self.shared().clone())
    }

    /// What happens to peers from now on, after an [`Event::Ready`](crate::Event::Ready) for each that is ready.
    pub fn events(&self) -> Events {
        Events::new(self.shared().clone())
    }

    /// Lets peers find a member that joined with [`ready(false)`](crate::Join::ready).
    pub fn ready(&self) {
        self.shared().with(|state, _| state.advance(Phase::Ready));
    }

    /// Refuses new calls with [`ErrorKind::Draining`], for good. The operation ends
    /// when every request that had arrived is answered, and large replies are fetched. This member may still call others.
    pub fn drain(&self) -> Operation<()> {
        self.shared().with(|state, _| state.advance(Phase::Draining));
        Operation::start(self.shared(), Goal::Drained, self.timeout, |_, _| Some(()))
    }

    /// Leaves the transport. Replies already given are still delivered while a
    /// lane is up; operations in progress end with [`ErrorKind::Cancelled`].
    /// It waits, for 5 s at most, until the agent has given back all memory.
    pub fn close(&self) {
        self.presence.close();
    }

    /// Why the membership ended, if it has: by [`close`](Self::close), or because
    /// the transport was deleted or the rank was given to another process. In a forked child it is
    /// [`ErrorKind::Forked`].
    pub fn closed(&self) -> Option<Error> {
        self.shared().with(|state, _| state.closed.clone())
    }
}

impl fmt::Debug for Member {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Member({}-{}, {})", self.role(), self.rank(), self.id())
    }
}
