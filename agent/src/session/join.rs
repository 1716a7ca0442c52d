//! From a new connection to a member with a rank.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kube::ResourceExt;
use laneway_crds::{Config, Epoch, Limit, Policy, Transport};
use laneway_ipc::message::{Join, Refusal, ToAgent, ToMember};
use laneway_ipc::ring::Rings;
use tokio::sync::mpsc::UnboundedReceiver;

use super::Ending;
use super::line::Line;
use crate::agent::{Agent, Registration, TransportFeeds};
use crate::api::backoff;
use crate::claim::{Claim, Failure};
use crate::feed::Change;
use crate::pins::Memory;
use crate::quota::Share;
use crate::topology::Place;
use crate::volume::PodRef;

/// A library sends its join at once.
const PATIENCE: Duration = Duration::from_secs(30);

pub struct Joined {
    pub join: Join,
    pub near: Place,
    pub rings: Rings,
    /// Counts the rings among the namespace's mappings.
    pub mapping: Arc<Memory>,
    pub registration: Registration,
    pub claim: Claim,
    pub active: (Epoch, Config),
    pub limit: Option<Limit<u64>>,
    pub share: Share,
    pub feeds: Arc<TransportFeeds>,
    pub transport: UnboundedReceiver<Change<Transport>>,
}

fn denied(reason: String) -> Ending {
    Ending::Refused(Refusal::Denied, reason)
}

pub async fn join(agent: &Arc<Agent>, pod: &PodRef, line: &mut Line) -> Result<Joined, Ending> {
    let first = tokio::time::timeout(PATIENCE, async {
        line.greet().await?;
        line.receive().await
    });
    let (ToAgent::Join(join), fds) = first.await.map_err(|_| Ending::Dropped("it sent no join".into()))?? else {
        return Err(denied("the first message must be a join".into()));
    };
    // The name goes into selectors, so nothing else may pass.
    let is_name = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-' || c == '.';
    let edges = join.transport.trim_matches(['-', '.']) == join.transport;
    if !(1..=63).contains(&join.transport.len()) || !join.transport.chars().all(is_name) || !edges {
        return Err(denied(format!("{:?} cannot name a transport: use a-z, 0-9, '-' and '.'", join.transport)));
    }
    let share = agent.quotas.join(&pod.uid, &join.transport).map_err(|limit| {
        Ending::Refused(
            Refusal::LimitExceeded,
            format!("pod {} cannot join transport {}: {limit}", pod.name, join.transport),
        )
    })?;
    let near = match join.near {
        Some(near) => agent.node.locate(near).await,
        None => Ok(Place::default()),
    };
    // A member that only attaches again outlives the loss of its device.
    let near = near.or_else(|reason| match join.granted {
        Some(_) => Ok(Place::default()),
        None => Err(denied(format!("pod {} cannot join near what it named: {reason}", pod.name))),
    })?;
    let mut fds = fds.into_iter();
    let rings = fds.next().ok_or_else(|| denied("the join came without rings".into()))?;
    let mapping: Arc<Memory> = Arc::new(());
    agent.pins.admit(&pod.namespace, None, &mapping, 0).map_err(|why| Ending::Refused(Refusal::LimitExceeded, why))?;
    let rings = Rings::adopt(rings.as_fd()).map_err(|error| denied(format!("cannot use the rings: {error}")))?;
    line.watch_process(fds.next());
    let registration = agent.register(join.incarnation);
    let registration = registration.ok_or_else(|| Ending::Dropped("its incarnation has a session already".into()))?;

    let feeds = agent.feeds(&pod.namespace, &join.transport);
    let mut transport = feeds.transport.subscribe();
    let (mut latest, mut synced, mut said) = (None::<Arc<Transport>>, false, String::new());
    let (mut since, mut failures) = (None, 0);
    loop {
        let active = latest.as_ref().and_then(|transport| Some((transport.uid()?, transport.active_config()?)));
        let (reason, pause) = match active {
            Some((uid, active)) => {
                let since = *since.get_or_insert_with(Instant::now);
                // It is not cancelled if the member goes meanwhile: then the rank would stay claimed.
                match Claim::make(agent, pod, &join, (&uid, &active.1), since).await {
                    Ok(claim) => {
                        let limit = latest.and_then(|transport| transport.limit(Policy::pinned_memory));
                        return Ok(Joined {
                            join,
                            mapping,
                            near,
                            rings,
                            registration,
                            claim,
                            active,
                            limit,
                            share,
                            feeds,
                            transport,
                        });
                    }
                    Err(Failure::Refused(refusal, reason)) => return Err(Ending::Refused(refusal, reason)),
                    Err(Failure::Passing(reason)) => (reason, Some(backoff(failures / 4))),
                }
            }
            None if synced && latest.is_none() && join.granted.is_some() => {
                return Err(denied(format!("transport {} has been deleted", join.transport)));
            }
            None => (holdup(pod, &join.transport, synced, latest.is_some()), None),
        };
        failures += u32::from(pause.is_some());
        if reason != said {
            line.tell(ToMember::Waiting(reason.clone()), Vec::new());
            said = reason;
        }
        tokio::select! {
            // The member must be told before the next try, which may take long.
            biased;
            message = line.receive::<ToAgent>() => {
                message?;
                return Err(denied("a message came before the join was answered".into()));
            }
            Some(change) = transport.recv() => match change {
                Change::Applied(object) => latest = Some(object),
                Change::Deleted(_) => latest = None,
                Change::Synced => synced = true,
            },
            () = tokio::time::sleep(pause.unwrap_or_default()), if pause.is_some() => {}
        }
    }
}

fn holdup(pod: &PodRef, name: &str, synced: bool, exists: bool) -> String {
    match (exists, synced) {
        (true, _) => format!(
            "transport {name} has no epoch yet: is it valid, and does the operator run? See `laneway status {name}`"
        ),
        (false, true) => {
            format!("there is no Transport {name} in namespace {}: apply one, or check the name", pod.namespace)
        }
        (false, false) => "the agent cannot reach the API server: see its log".into(),
    }
}
