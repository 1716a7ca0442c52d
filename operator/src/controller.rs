//! Watches the cluster, asks the planner, and writes the differences.
//!
//! One task owns all state. A change to a lane set is planned at once and alone, since a dirty lane is waiting. Whole
//! jobs are planned at a rate that their size sets, so a burst of events costs one pass and not one each.

mod api;
mod cache;
mod creations;
mod liveness;
mod pacer;
mod queue;
mod schedule;

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use fastrand::Rng;
use futures::{StreamExt, stream};
use k8s_openapi::{api::coordination::v1::Lease, jiff::Timestamp};
use kube::{Client, runtime::watcher::Event};
use laneway_crds::{
    FabricNode, LaneSet, LaneState, LaneSummary, Policy, Side, Transport, TransportMember,
    condition::{ACCEPTED, WITHIN_LIMITS},
};
use laneway_k8s::DeserializeGuard;
use tokio::{
    sync::{mpsc, watch},
    task::JoinSet,
};
use tracing::{info, warn};

use self::{
    api::Outcome,
    cache::{Cache, Cached, Change},
    creations::PendingCreations,
    liveness::Liveness,
    queue::{InFlightWrite, WriteQueue},
    schedule::Schedule,
};
use crate::{
    health::Scrape,
    metrics::Metrics,
    plan::{self, Kind, TransportKey, Write},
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
    live_agents: watch::Sender<BTreeMap<String, bool>>,
    mut scrapes: mpsc::Receiver<Scrape>,
) -> anyhow::Result<()> {
    api::await_crds(&client).await?;
    let mut transports = api::watch::<Transport>(&client);
    let mut members = api::watch::<TransportMember>(&client);
    let mut lane_sets = api::watch::<LaneSet>(&client);
    let mut nodes = api::watch::<FabricNode>(&client);
    // A cluster without such a job need not have the CRD, or let the operator read it.
    let mut summaries = stream::pending().boxed();
    let mut unwatched_summaries = Some(api::watch::<LaneSummary>(&client));
    let mut leases = api::agent_leases(&client, namespace);
    let mut writing = JoinSet::new();
    let mut state = State::default();
    state.cache.observed.policy = policy;

    loop {
        let mut deadline = None;
        if *leading.borrow() {
            state.plan_next_due();
            while let Some((started_write, write)) = state.queue.start(Instant::now()) {
                if let Write::Create(set) = &write
                    && !state.creations.admit(&state.cache.observed, &state.cache.usage, set, Instant::now())
                {
                    state.finish(started_write, Outcome::Stale);
                    continue;
                }
                let client = client.clone();
                writing.spawn(async move { (started_write, api::apply(client, write).await) });
            }
            deadline = [state.schedule.next(), state.queue.next()].into_iter().flatten().min();
        }
        tokio::select! {
            Some(event) = transports.next() => {
                if matches!(&event, Event::Apply(it) | Event::InitApply(it) if it.0.as_ref().is_ok_and(Transport::is_summarized)) {
                    summaries = unwatched_summaries.take().unwrap_or(summaries);
                }
                state.observe(event);
            }
            Some(event) = summaries.next() => {
                if matches!(event, Event::InitDone) {
                    state.replan_all();
                }
                state.observe(event);
            }
            Some(event) = members.next() => state.observe(event),
            Some(event) = lane_sets.next() => state.observe_lane_set(event, *leading.borrow()),
            Some(event) = nodes.next() => state.observe(event),
            Some(listed) = leases.next() => {
                state.observe_leases(listed);
                live_agents.send_replace(state.liveness.verdicts());
            }
            Some(done) = writing.join_next() => {
                let (started_write, outcome) = done?;
                state.metrics.count_write(started_write.kind(), outcome.name());
                state.finish(started_write, outcome);
            }
            Some(scrape) = scrapes.recv() => {
                let text = state.metrics.render(&state.cache.observed, *leading.borrow());
                // The client may have gone.
                let _ = scrape.send(text);
            }
            Ok(()) = leading.changed() => state.replan_all(),
            () = sleep_until(deadline) => {}
        }
        if !*synced.borrow() && state.cache.is_synced() {
            info!("watching {} transports", state.cache.observed.transports.len());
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
    queue: WriteQueue,
    creations: PendingCreations,
    /// The jobs that are not Accepted, or not WithinLimits, in namespaces with a limit.
    refused: BTreeSet<TransportKey>,
    metrics: Metrics,
    rng: Rng,
}

impl State {
    fn observe<K: Cached>(&mut self, event: Event<DeserializeGuard<K>>) {
        for change in self.cache.apply(event) {
            if let Change::Object(transport, (kind, _)) = &change {
                if *kind == Kind::Transport {
                    self.note_refusal(transport);
                }
                self.replan_refused(&transport.namespace);
            }
            match change {
                Change::Node => self.replan_all(),
                Change::Object(transport, _) if !self.cache.observed.transports.contains_key(&transport) => {
                    self.queue.forget(&transport);
                    self.schedule.forget(&transport);
                }
                Change::Object(transport, target) => {
                    self.queue.changed(&transport, &target);
                    self.schedule.request(&transport, Instant::now());
                }
            }
        }
    }

    fn observe_lane_set(&mut self, event: Event<DeserializeGuard<LaneSet>>, leading: bool) {
        let (Event::Apply(DeserializeGuard(Ok(set))) | Event::InitApply(DeserializeGuard(Ok(set)))) = &event else {
            return self.observe(event);
        };
        let (key, name) = set.key();
        self.creations.seen(set);
        self.note_returned_agents(set, &key, &name);
        self.observe(event);

        let Some(objects) = self.cache.observed.transports.get(&key).filter(|_| leading) else { return };
        let Some(set) = objects.lane_sets.get(&name) else { return };
        // A wait that this plan asks for is left to the pass over the job, which has just been asked for.
        let writes = plan::lane_set(objects, set, Timestamp::now(), &mut self.rng).writes;
        self.queue.replace_one(&key, &(Kind::LaneSet, name), writes.into_iter().next(), Instant::now());
    }

    fn note_refusal(&mut self, key: &TransportKey) {
        let observed = &self.cache.observed;
        let transport = observed.transports.get(key).and_then(|objects| objects.transport.as_ref());
        let mut conditions = [ACCEPTED, WITHIN_LIMITS].into_iter().filter_map(|type_| transport?.condition(type_));
        if conditions.any(|it| it.status == "False") && observed.limits_lanes(&key.namespace) {
            self.refused.insert(key.clone());
        } else {
            self.refused.remove(key);
        }
    }

    /// A job may be waiting for the quota that another of its namespace has given up.
    fn replan_refused(&mut self, namespace: &str) {
        let first = TransportKey { namespace: namespace.into(), name: String::new() };
        for transport in self.refused.range(first..).take_while(|key| key.namespace == namespace) {
            self.schedule.request(transport, Instant::now());
        }
    }

    /// An agent that writes its half back is alive, whatever its Lease says yet. Marking it again would start a fight.
    fn note_returned_agents(&mut self, set: &LaneSet, key: &TransportKey, name: &str) {
        for side in Side::BOTH {
            let node = &set.spec.end(side).node;
            let unknown = |set: &LaneSet| set.half(side).map(|half| half.state == LaneState::Unknown);
            let old = self.cache.observed.transports.get(key).and_then(|objects| objects.lane_sets.get(name));
            if old.and_then(unknown) == Some(true)
                && unknown(set) == Some(false)
                && self.cache.observed.lost.remove(node)
            {
                info!(node, "the node's agent is back");
                self.liveness.mark_alive(node);
                self.replan_all();
            }
        }
    }

    fn observe_leases(&mut self, listed: Option<Vec<Lease>>) {
        let now = Instant::now();
        self.queue.prune(now);
        let Some(leases) = listed else { return self.liveness.on_list_failed() };
        let observed = &mut self.cache.observed;
        let nodes = observed
            .transports
            .values()
            .flat_map(|objects| objects.members.values())
            .map(|member| member.spec.node.as_str())
            .chain(observed.nodes.keys().map(String::as_str));
        let lost = self.liveness.observe(nodes, &leases, now);
        if lost != observed.lost {
            for node in lost.difference(&observed.lost) {
                warn!(node, "the node's agent has let its Lease expire");
            }
            observed.lost = lost;
            self.replan_all();
        }
    }

    fn replan_all(&mut self) {
        let now = Instant::now();
        for transport in self.cache.observed.transports.keys() {
            self.schedule.request(transport, now);
        }
    }

    /// One job only, so that events are read between passes.
    fn plan_next_due(&mut self) {
        let started = Instant::now();
        let now = Timestamp::now();
        let Some(transport) = self.schedule.take_due(started) else { return };
        if self.cache.lacks_summaries(&transport) {
            return;
        }
        let plan = plan::transport(&self.cache.observed, &self.cache.usage, &transport, now, &mut self.rng);
        let wake = plan.wake.map(|wake| started + wake.duration_since(now).try_into().unwrap_or(Duration::ZERO));
        let held_until = self.queue.replace_all(&transport, plan.writes, started);
        self.schedule.planned(&transport, started, Instant::now());
        for time in wake.into_iter().chain(held_until) {
            self.schedule.request(&transport, time);
        }
    }

    fn finish(&mut self, started_write: InFlightWrite, outcome: Outcome) {
        let now = Instant::now();
        let transport = self.queue.finish(started_write, outcome);
        match outcome {
            _ if !self.cache.observed.transports.contains_key(&transport) => {}
            Outcome::Written => {}
            // The watch should bring the newer object. A pass makes sure that the write is not lost if it does not.
            Outcome::Stale => self.schedule.request(&transport, now),
            Outcome::Failed => self.schedule.postpone(&transport, now + RETRY_AFTER),
        }
    }
}
