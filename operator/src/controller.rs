//! Watches the cluster, asks the planner, and writes the differences.
//!
//! One task owns all state. A change to a lane set is planned at once and alone, since a dirty lane is waiting. Whole
//! jobs are planned at a rate that their size sets, so a burst of events costs one pass and not one each.

mod api;
mod cache;
mod creations;
mod liveness;
mod queue;
mod schedule;

use std::time::{Duration, Instant};

use fastrand::Rng;
use futures::StreamExt;
use k8s_openapi::{api::coordination::v1::Lease, jiff::Timestamp};
use kube::{Client, runtime::watcher::Event};
use laneway_crds::{
    FabricNode, LaneSet, LaneState, Policy, Side, Transport, TransportMember,
    condition::{ACCEPTED, WITHIN_LIMITS},
};
use tokio::{
    sync::{mpsc, watch},
    task::JoinSet,
};
use tracing::{info, warn};

use self::{
    api::Outcome,
    cache::{Cache, Cached, Change},
    creations::Creations,
    liveness::Liveness,
    queue::{Queue, Ticket},
    schedule::Schedule,
};
use crate::{
    health::Scrape,
    metrics::Metrics,
    plan::{self, JobKey, Kind, Write},
};

/// How long a job is left alone after one of its writes has failed.
const RETRY_AFTER: Duration = Duration::from_secs(1);

/// Runs until dropped, or fails if the CRDs are missing. A standby keeps its cache, and so takes over at once.
pub async fn run(
    client: Client,
    namespace: &str,
    policy: Policy,
    mut leading: watch::Receiver<bool>,
    synced: watch::Sender<bool>,
    mut scrapes: mpsc::Receiver<Scrape>,
) -> anyhow::Result<()> {
    api::await_crds(&client).await?;
    let mut transports = api::watch::<Transport>(&client);
    let mut members = api::watch::<TransportMember>(&client);
    let mut lane_sets = api::watch::<LaneSet>(&client);
    let mut nodes = api::watch::<FabricNode>(&client);
    let mut leases = api::agent_leases(&client, namespace);
    let mut writing = JoinSet::new();
    let mut state = State::default();
    state.cache.observed.policy = policy;

    loop {
        let mut deadline = None;
        if *leading.borrow() {
            state.plan_due_job();
            while let Some((ticket, write)) = state.queue.start(Instant::now()) {
                if matches!(&write, Write::Create(set) if !state.creations.admit(&state.cache.observed, set, Instant::now()))
                {
                    state.finish((ticket, Outcome::Stale));
                    continue;
                }
                let client = client.clone();
                writing.spawn(async move { (ticket, api::apply(client, write).await) });
            }
            deadline = [state.schedule.next(), state.queue.next()].into_iter().flatten().min();
        }
        tokio::select! {
            Some(event) = transports.next() => state.observe(event),
            Some(event) = members.next() => state.observe(event),
            Some(event) = lane_sets.next() => state.observe_lane_set(event, *leading.borrow()),
            Some(event) = nodes.next() => state.observe(event),
            Some(listed) = leases.next() => state.observe_leases(listed),
            Some(done) = writing.join_next() => {
                let (ticket, outcome) = done?;
                state.metrics.count_write(ticket.kind(), outcome.name());
                state.finish((ticket, outcome));
            }
            Some(scrape) = scrapes.recv() => drop(scrape.send(state.metrics.render(&state.cache.observed, *leading.borrow()))),
            Ok(()) = leading.changed() => state.replan_all(),
            () = sleep_until(deadline) => {}
        }
        if !*synced.borrow() && state.cache.is_synced() {
            info!("watching {} transports", state.cache.observed.jobs.len());
            synced.send_replace(true);
        }
    }
}

async fn sleep_until(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) if deadline <= Instant::now() => tokio::task::yield_now().await,
        Some(deadline) => tokio::time::sleep_until(deadline.into()).await,
        None => std::future::pending().await,
    }
}

#[derive(Default)]
struct State {
    cache: Cache,
    liveness: Liveness,
    schedule: Schedule,
    queue: Queue,
    creations: Creations,
    metrics: Metrics,
    rng: Rng,
}

impl State {
    fn observe<K: Cached>(&mut self, event: Event<K>) {
        for change in self.cache.apply(event) {
            if let Change::Object(job, _) = &change {
                self.offer_room(&job.namespace);
            }
            match change {
                Change::Node => self.replan_all(),
                Change::Object(job, _) if !self.cache.observed.jobs.contains_key(&job) => {
                    self.queue.forget(&job);
                    self.schedule.forget(&job);
                }
                Change::Object(job, target) => {
                    self.queue.changed(&job, &target);
                    self.schedule.ask(&job, Instant::now());
                }
            }
        }
    }

    fn observe_lane_set(&mut self, event: Event<LaneSet>, leading: bool) {
        let (Event::Apply(set) | Event::InitApply(set)) = &event else { return self.observe(event) };
        let (key, name) = set.place();
        self.creations.seen(set);
        self.notice_returned_agents(set, &key, &name);
        self.observe(event);

        let Some(job) = self.cache.observed.jobs.get(&key).filter(|_| leading) else { return };
        let Some(set) = job.lane_sets.get(&name) else { return };
        // A wait that this plan asks for is left to the pass over the job, which has just been asked for.
        let writes = plan::lane_set(job, set, Timestamp::now(), &mut self.rng).writes;
        self.queue.replace_one(&key, &(Kind::LaneSet, name), writes.into_iter().next(), Instant::now());
    }

    /// A job may be waiting for the room that another of its namespace has given up.
    fn offer_room(&mut self, namespace: &str) {
        let (observed, now) = (&self.cache.observed, Instant::now());
        if observed.policy.lane_sets(namespace).or_else(|| observed.policy.queue_pairs(namespace)).is_some() {
            let is_refused = |it: &Transport| {
                [ACCEPTED, WITHIN_LIMITS]
                    .into_iter()
                    .any(|type_| it.condition(type_).is_some_and(|it| it.status == "False"))
            };
            let waiting = observed.jobs_in(namespace).filter(|(_, job)| job.transport.as_ref().is_some_and(is_refused));
            waiting.for_each(|(job, _)| self.schedule.ask(job, now));
        }
    }

    /// An agent that writes its half back is alive, whatever its Lease says yet. Marking it again would start a fight.
    fn notice_returned_agents(&mut self, set: &LaneSet, key: &JobKey, name: &str) {
        for side in Side::BOTH {
            let node = &set.spec.end(side).node;
            let unknown = |set: &LaneSet| set.half(side).map(|half| half.state == LaneState::Unknown);
            let old = self.cache.observed.jobs.get(key).and_then(|job| job.lane_sets.get(name));
            if old.and_then(unknown) == Some(true)
                && unknown(set) == Some(false)
                && self.cache.observed.lost.remove(node)
            {
                info!(node, "the node's agent is back");
                self.liveness.heard(node);
                self.replan_all();
            }
        }
    }

    fn observe_leases(&mut self, listed: Option<Vec<Lease>>) {
        let now = Instant::now();
        self.queue.prune(now);
        let Some(leases) = listed else { return self.liveness.blind() };
        let observed = &mut self.cache.observed;
        let nodes = observed.jobs.values().flat_map(|job| job.members.values()).map(|member| member.spec.node.as_str());
        let lost = self.liveness.observe(nodes, &leases, now);
        if lost != observed.lost {
            lost.difference(&observed.lost).for_each(|node| warn!(node, "the node's agent has let its Lease expire"));
            observed.lost = lost;
            self.replan_all();
        }
    }

    fn replan_all(&mut self) {
        let now = Instant::now();
        self.cache.observed.jobs.keys().for_each(|job| self.schedule.ask(job, now));
    }

    /// One job only, so that events are read between passes.
    fn plan_due_job(&mut self) {
        let (started, now) = (Instant::now(), Timestamp::now());
        let Some(job) = self.schedule.take_due(started) else { return };
        let plan = plan::job(&self.cache.observed, &job, now, &mut self.rng);
        let wake = plan.wake.map(|wake| started + wake.duration_since(now).try_into().unwrap_or(Duration::ZERO));
        let held_until = self.queue.replace_all(&job, plan.writes, started);
        self.schedule.planned(&job, started, Instant::now());
        wake.into_iter().chain(held_until).for_each(|time| self.schedule.ask(&job, time));
    }

    fn finish(&mut self, (ticket, outcome): (Ticket, Outcome)) {
        let now = Instant::now();
        let job = self.queue.finish(ticket, outcome);
        match outcome {
            _ if !self.cache.observed.jobs.contains_key(&job) => {}
            Outcome::Written => {}
            // The watch should bring the newer object. A pass makes sure that the write is not lost if it does not.
            Outcome::Stale => self.schedule.ask(&job, now),
            Outcome::Failed => self.schedule.postpone(&job, now + RETRY_AFTER),
        }
    }
}
