//! The backend of one NIXL agent: its regions, the agents that it knows, and its requests in flight.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use futures::StreamExt;
use futures::channel::mpsc;
use laneway::{Access, Export, internal};
use laneway_ipc::bulk::Direction;

use crate::metadata;
use crate::plan::{self, Descriptor, Plan};
use crate::progress::block_on;
use crate::region::{LocalRegion, Place, RegionId, RemoteRegion};
use crate::remote::{RemoteAgent, quoted};
use crate::session::{Session, variable};
use crate::status::{Status, lock};
use crate::transfer::{Operations, Posted};

/// How long an agent that is destroyed waits for its last notifications to arrive, since the process may exit next.
const LINGER: Duration = Duration::from_secs(2);

#[derive(Default)]
struct State {
    last_id: usize,
    agents: HashMap<Vec<u8>, Arc<RemoteAgent>>,
    local: HashMap<RegionId, LocalRegion>,
    remote: HashMap<RegionId, Arc<RemoteRegion>>,
    in_flight: HashMap<usize, (Arc<Plan>, Arc<Posted>)>,
}

impl State {
    fn new_id(&mut self) -> usize {
        self.last_id += 1;
        self.last_id
    }

    fn agent(&self, name: &[u8]) -> Result<&Arc<RemoteAgent>, Status> {
        let unknown = || Status::NotFound.logged(format!("the agent {} is unknown: load its metadata", quoted(name)));
        self.agents.get(name).ok_or_else(unknown)
    }

    fn local(&self, id: RegionId) -> Result<&LocalRegion, Status> {
        self.local.get(&id).ok_or_else(deregistered)
    }
}

fn deregistered() -> Status {
    Status::NotFound.logged("that memory has been deregistered: register it, and make the request anew")
}

fn unusable(name: &[u8], why: &str) -> Status {
    Status::Mismatch.logged(format!(
        "cannot load the metadata of the agent {}: {why}. Fetch it anew, and give both ends the same LANEWAY_TRANSPORT",
        quoted(name)
    ))
}

pub struct Request {
    plan: Arc<Plan>,
    /// Its last post.
    posted: Mutex<Option<Arc<Posted>>>,
}

impl Request {
    pub fn status(&self) -> Status {
        lock(&self.posted).as_ref().map_or(Status::NotPosted, |posted| posted.status())
    }

    /// Cancels it, and blocks until its memory is free.
    pub fn stop(&self) -> Result<(), Status> {
        let Some(posted) = lock(&self.posted).clone() else { return Ok(()) };
        posted.cancel();
        posted.wait()
    }
}

pub struct Backend {
    pub session: Session,
    name: Vec<u8>,
    staging: bool,
    /// Its handle names this agent.
    identity: Export<Vec<u8>>,
    tag: u64,
    state: Arc<Mutex<State>>,
    /// Each notification under way holds a sender, so the receiver ends after the last.
    notifying: (mpsc::UnboundedSender<()>, mpsc::UnboundedReceiver<()>),
}

/// The backend's parameter decides, and else the environment.
fn is_staging(parameter: &[u8]) -> Result<bool, Status> {
    let (name, value) = match parameter {
        b"" => ("LANEWAY_STAGING", variable("LANEWAY_STAGING").unwrap_or("0".into())),
        _ => ("the parameter staging", String::from_utf8_lossy(parameter).into()),
    };
    match &*value.to_lowercase() {
        "1" | "true" => Ok(true),
        "0" | "false" => Ok(false),
        _ => Err(Status::InvalidParam.logged(format!("{name} is {value:?}: make it 1 or 0"))),
    }
}

/// Agents, and what tells one of another.
impl Backend {
    pub fn new(name: &[u8], staging: &[u8]) -> Result<Self, Status> {
        let staging = is_staging(staging)?;
        let session = Session::get()?;
        let failed = |error| Status::Backend.logged(format!("cannot create the agent {}: {error}", quoted(name)));
        let identity = session.member.export(Vec::new(), Access::READ).map_err(failed)?;
        let tag = internal::parse_handle(&session.member, identity.handle()).map_err(failed)?.token.0;
        session.inboxes.open(tag);
        let notifying = mpsc::unbounded();
        let backend = Self { session, name: name.into(), staging, identity, tag, state: Arc::default(), notifying };
        backend.add_agent(name, &backend.connection_info())?;
        Ok(backend)
    }

    pub fn close(self) {
        self.session.inboxes.close(self.tag);
        let (sender, mut last_sent) = self.notifying;
        drop(sender);
        block_on(LINGER, last_sent.next());
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    pub fn connection_info(&self) -> Vec<u8> {
        metadata::pack_agent(self.identity.handle())
    }

    pub fn add_agent(&self, name: &[u8], info: &[u8]) -> Result<(), Status> {
        let agent = RemoteAgent::parse(&self.session, name, info).map_err(|why| unusable(name, &why))?;
        self.state().agents.insert(name.into(), agent);
        Ok(())
    }

    /// The lanes are the Transport's, so there is nothing to make.
    pub fn connect(&self, name: &[u8]) -> Result<(), Status> {
        self.state().agent(name)?.check()
    }

    /// Stops its requests in flight, since NIXL will report those as failed without asking.
    pub fn remove_agent(&self, name: &[u8]) -> Result<(), Status> {
        let Some(agent) = self.state().agents.remove(name) else { return Ok(()) };
        self.stop_requests(&format!("the agent {} is removed", quoted(name)), |plan| Arc::ptr_eq(&plan.agent, &agent))
    }

    /// Cancels some of those in flight, and blocks until their memory is free.
    fn stop_requests(&self, why: &str, is_affected: impl Fn(&Plan) -> bool) -> Result<(), Status> {
        let state = self.state();
        let affected = state
            .in_flight
            .values()
            .filter(|(plan, posted)| posted.status() == Status::InProgress && is_affected(plan));
        let affected: Vec<_> = affected.map(|(_, posted)| posted.clone()).collect();
        drop(state);
        if !affected.is_empty() {
            let count = affected.len();
            Status::Cancelled
                .logged(format!("cancelling {count} in flight, since {why}: let requests end before that"));
        }
        for posted in &affected {
            posted.cancel();
        }
        affected.iter().map(|posted| posted.wait()).fold(Ok(()), Result::and)
    }
}

/// Regions.
impl Backend {
    /// # Safety
    /// The memory must stay allocated and writable until [`Self::deregister`] has returned.
    #[allow(unsafe_code)]
    pub unsafe fn register(&self, address: usize, len: usize, on_gpu: bool) -> Result<RegionId, Status> {
        let place = if on_gpu { Place::Gpu { staging: self.staging } } else { Place::Host };
        // SAFETY: `deregister` waits for the region's transfers, and revokes it.
        let region = unsafe { LocalRegion::new(&self.session.member, address, len, &place) }?;
        let mut state = self.state();
        let id = RegionId(state.new_id());
        state.local.insert(id, region);
        Ok(id)
    }

    /// Cancels the requests that use the region, and blocks until nothing can touch it.
    pub fn deregister(&self, id: RegionId) -> Result<(), Status> {
        let region = self.state().local.remove(&id).ok_or_else(deregistered)?;
        let uses_it = |plan: &Plan| plan.parts.iter().any(|part| part.local == id);
        self.stop_requests("their memory is deregistered", uses_it).and(region.revoke(&self.session.member))
    }

    pub fn region_info(&self, id: RegionId) -> Result<Vec<u8>, Status> {
        Ok(self.state().local(id)?.to_bytes())
    }

    pub fn load_region(&self, agent: &[u8], address: usize, len: usize, info: &[u8]) -> Result<RegionId, Status> {
        let mut state = self.state();
        let region = RemoteRegion::parse(&self.session.member, state.agent(agent)?.id(), address, len, info)
            .map_err(|why| unusable(agent, &why))?;
        let id = RegionId(state.new_id());
        state.remote.insert(id, Arc::new(region));
        Ok(id)
    }

    /// So that it can be the far end of a transfer to oneself.
    pub fn load_own_region(&self, id: RegionId) -> Result<RegionId, Status> {
        let addresses = self.state().local(id)?.addresses.clone();
        self.load_region(&self.name, addresses.start, addresses.len(), &self.region_info(id)?)
    }

    pub fn unload_region(&self, id: RegionId) {
        self.state().remote.remove(&id);
    }
}

/// Requests and notifications.
impl Backend {
    pub fn prepare(
        &self,
        direction: Direction,
        local: &[Descriptor],
        remote: &[Descriptor],
        agent: &[u8],
    ) -> Result<Request, Status> {
        let agent = self.state().agent(agent)?.clone();
        let parts = plan::sort(local, remote, |ours, theirs| {
            let state = self.state();
            Some((state.local.get(&ours)?.addresses.clone(), state.remote.get(&theirs)?.clone()))
        })?;
        Ok(Request { plan: Arc::new(Plan { direction, agent, parts }), posted: Mutex::default() })
    }

    pub fn post(&self, request: &Request, notification: Option<&[u8]>) -> Result<(), Status> {
        let plan = request.plan.clone();
        let mut last = lock(&request.posted);
        if last.as_ref().is_some_and(|posted| posted.status() == Status::InProgress) {
            return Err(Status::RepostActive.logged("that request is still in progress: wait for its end"));
        }
        plan.agent.check()?;

        // Once it is in flight, a deregistration waits for it.
        let (posted, cancelled) = Posted::new();
        let posted = Arc::new(posted);
        let mut state = self.state();
        let memories = plan.parts.iter().map(|part| Ok(state.local(part.local)?.memory.clone()));
        let memories = memories.collect::<Result<Vec<_>, Status>>()?;
        let has_dma_buf = memories.iter().any(|memory| memory.extent().is_some());
        let id = state.new_id();
        state.in_flight.insert(id, (plan.clone(), posted.clone()));
        drop(state);
        *last = Some(posted.clone());

        let operations: Operations = std::iter::zip(&plan.parts, memories)
            .map(|(part, memory)| {
                internal::transfer(&self.session.member, plan.direction, &part.remote.handle, memory, &part.ranges)
            })
            .collect();
        let notification = notification.map(|message| metadata::pack_notification(&self.name, message));
        let state = self.state.clone();
        let member = self.session.member.clone();
        self.session.progress.spawn(async move {
            posted.run(&member, &plan, has_dma_buf, operations, notification, cancelled).await;
            lock(&state).in_flight.remove(&id);
        });
        Ok(())
    }

    /// It does not wait, so a failure is only logged. Once the agent's process is known to have ended, the next fails.
    pub fn notify(&self, agent: &[u8], message: &[u8]) -> Result<(), Status> {
        let agent = self.state().agent(agent)?.clone();
        agent.check()?;
        let arrived = agent.notify(metadata::pack_notification(&self.name, message));
        let under_way = self.notifying.0.clone();
        self.session.progress.spawn(async move {
            if let Err(error) = arrived.await {
                agent.status_of("a notification to", &error).await;
            }
            drop(under_way);
        });
        Ok(())
    }

    /// Gives each that has arrived to `take`, as its sender's name and its message.
    pub fn take_notifications(&self, mut take: impl FnMut(&[u8], &[u8])) {
        for body in self.session.inboxes.take(self.tag) {
            if let Some((sender, message)) = metadata::unpack_notification(&body) {
                take(sender, message);
            }
        }
    }
}
