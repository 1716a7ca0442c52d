//! Eight loaders, two shards and a pair that moves bulk data, through seeded faults, with traffic seen to flow between
//! one and the next.
//!
//! LANEWAY_CHAOS_VERBS_FAULTS is the number of faults, by default one of each kind. More follow while the heap of the
//! agent that is never killed still grows. LANEWAY_SEED repeats their order. Within a stage, a fault does not wait for
//! the lanes that the last one broke, only for traffic, so recoveries overlap.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::ensure;
use fastrand::Rng;
use laneway_crds::Epoch;
use laneway_tests::guests::{Cluster, NODES, RAILS, Resources, Setup};
use laneway_tests::heap::{self, Counter, History, STAGES};
use laneway_tests::{Outcome, wait};
use rustix::process::Signal;
use serde_json::{Value, json};

use super::job::{Job, SHARDS, TRANSPORT};
use crate::verbs_bulk::churn::{self, Churn};

const LOADERS: usize = 8;
const KEYS: usize = 16;
const MEMBERS_OF_A_NODE: u64 = ((SHARDS + LOADERS) / NODES) as u64;
const BLOCK_KIB: u64 = 16 << 10;
/// The connections to the API server that an agent may keep: one for each lane set end that it writes for.
const POOLED: usize = 2 * SHARDS * LOADERS / NODES;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    FlapLink,
    FlapAllLinks,
    LosePackets,
    MoveGid,
    KillAgent,
    StopAgent,
    KillOperator,
    EditGeometry,
    Restart,
}

const KINDS: [Fault; 9] = [
    Fault::FlapLink,
    Fault::FlapAllLinks,
    Fault::LosePackets,
    Fault::MoveGid,
    Fault::KillAgent,
    Fault::StopAgent,
    Fault::KillOperator,
    Fault::EditGeometry,
    Fault::Restart,
];

struct Run {
    job: Job,
    rng: Rng,
    epoch: Epoch,
    geometry: Value,
    /// The node whose agent is never killed, so that whatever it leaks adds up.
    survivor: usize,
}

#[tokio::test]
async fn chaos_over_verbs_fails_no_call_repeats_no_update_and_leaks_nothing() {
    let seed = setting("LANEWAY_SEED").unwrap_or_else(|| fastrand::u64(..));
    let count = setting("LANEWAY_CHAOS_VERBS_FAULTS").unwrap_or(KINDS.len());
    println!("LANEWAY_SEED={seed} LANEWAY_CHAOS_VERBS_FAULTS={count}");
    let mut rng = Rng::with_seed(seed);
    let mut faults: Vec<_> = KINDS.into_iter().cycle().take(count).collect();
    rng.shuffle(&mut faults);

    let survivor = rng.usize(..NODES);
    let heap_counter = Counter::build().await;
    let cluster = Cluster::start_with(Setup { heap_counter: Some(&heap_counter), ..Setup::default() }).await;
    let mut job = Job::declare(cluster, LOADERS, json!({"ackTimeout": 16})).await;
    churn::add_pods(&job.cluster).await;
    let idle = resources(&job.cluster).await;
    job.start(KEYS).await;
    let mut run = Run { job, rng, epoch: Epoch(1), geometry: default_geometry(), survivor };
    let loaded = run.settle().await;
    run.job.churn = Some(Churn::start(&run.job.cluster, TRANSPORT).await);
    run.settle().await;

    let mut pauses = BTreeMap::<_, Vec<_>>::new();
    let mut heaps = History::default();
    for stage in 0.. {
        for number in count * stage / STAGES..count * (stage + 1) / STAGES {
            let fault = faults[number % count];
            print!("fault {}: {fault:?} ", number + 1);
            run.inject(fault).await;
            let healed = Instant::now();
            run.job.traffic().await;
            println!("- traffic seen {:.1?} later", healed.elapsed());
            pauses.entry(fault).or_default().push(healed.elapsed());
        }
        run.restore().await;
        heaps.record(&format!("the agent of node{}", survivor + 1), run.live_heap().await);
        if heaps.has_levelled_off() {
            break;
        }
    }
    print!("{heaps}");
    for (fault, pauses) in &mut pauses {
        pauses.sort();
        let (times, median, longest) = (pauses.len(), pauses[pauses.len() / 2], pauses[pauses.len() - 1]);
        println!("{fault:?}: {times} times; traffic seen after {median:.1?} (median), {longest:.1?} (longest)");
    }

    run.job.churn.take().unwrap().finish(&run.job.cluster).await;
    run.job.ready("the pair's lanes to go", |_, lane| lane.epoch == run.epoch).await;
    println!("the agent of node{} lived through every fault, up to epoch {}", survivor + 1, run.epoch);
    back_at("under load", &run.job.cluster, loaded, MEMBERS_OF_A_NODE).await;
    run.job.finish().await;
    back_at("with no members", &run.job.cluster, idle, 0).await;
}

impl Run {
    async fn settle(&self) -> [Resources; NODES] {
        self.job.ready("every lane to be Ready", |_, lane| lane.epoch == self.epoch).await;
        self.job.traffic().await;
        resources(&self.job.cluster).await
    }

    /// Brings the job back to its first geometry, so that what it holds can be compared.
    async fn restore(&mut self) {
        // Every lane must come back by itself before anything else is changed.
        self.settle().await;
        if self.geometry != default_geometry() {
            self.set_geometry(default_geometry()).await;
            self.settle().await;
        }
    }

    /// That of the agent that is never killed.
    async fn live_heap(&self) -> i64 {
        let cluster = &self.job.cluster;
        let file = heap::counter_file(cluster.agent(self.survivor).pid);
        heap::floor(async || cluster.guest(self.survivor).read_number(&file).await).await
    }

    /// Returns once the cause of the fault is over.
    async fn inject(&mut self, fault: Fault) {
        let (node, rail) = (self.rng.usize(..NODES), self.rng.usize(..RAILS));
        // From less than any timeout to more than all of them.
        let length = Duration::from_millis(50 << self.rng.u32(..8));
        let lasts = async || {
            print!("for {length:?} ");
            tokio::time::sleep(length).await;
        };
        let (cluster, guest) = (&self.job.cluster, self.job.cluster.guest(node));
        match fault {
            Fault::FlapLink | Fault::FlapAllLinks => {
                let rails = if fault == Fault::FlapLink { rail..rail + 1 } else { 0..RAILS };
                print!("rails {rails:?} of {} ", guest.name());
                for rail in rails.clone() {
                    guest.cut(rail).await;
                }
                lasts().await;
                for rail in rails {
                    guest.mend(rail).await;
                }
            }
            Fault::LosePackets => {
                let percent = [2, 10, 40, 100][self.rng.usize(..4)];
                print!("{percent}% on rail {rail} from {} ", guest.name());
                guest.sh(&format!("tc qdisc add dev fab{rail} root netem loss {percent}%")).await;
                lasts().await;
                guest.sh(&format!("tc qdisc del dev fab{rail} root")).await;
            }
            Fault::MoveGid => {
                let index = guest.move_gid(rail, self.rng.bool()).await;
                print!("on rail {rail} of {} to {index} ", guest.name());
            }
            Fault::KillAgent => {
                cluster.kill_agent(1 - self.survivor).await;
                self.job.cluster.start_agent(1 - self.survivor).await;
            }
            Fault::StopAgent => {
                print!("of {} ", guest.name());
                guest.signal(cluster.agent(node), Signal::STOP).await;
                lasts().await;
                guest.signal(cluster.agent(node), Signal::CONT).await;
            }
            // An idle operator would not be missed, so it is given rebuilds to do.
            Fault::KillOperator => {
                Outcome::of(&mut cluster.laneway(&["rebuild", TRANSPORT])).await.success();
                tokio::time::sleep(length / 16).await;
                self.job.cluster.restart_operator().await;
            }
            Fault::EditGeometry => {
                let mut next = self.geometry.clone();
                while next == self.geometry {
                    next = geometry(self.rng.u32(1..=3), 2 << self.rng.u32(..4), 2048 << self.rng.u32(..5));
                }
                print!("{next} ");
                self.set_geometry(next).await;
            }
            Fault::Restart => {
                Outcome::of(&mut cluster.laneway(&["restart", TRANSPORT])).await.success();
                self.epoch = self.job.epoch_after(self.epoch).await;
            }
        }
    }

    async fn set_geometry(&mut self, geometry: Value) {
        self.job.edit(geometry.clone()).await;
        self.geometry = geometry;
        self.epoch = self.job.epoch_after(self.epoch).await;
    }
}

fn geometry(lanes: u32, slots: u32, size: u32) -> Value {
    let (request, response) = (format!("{}Ki", size >> 10), format!("{}Ki", size >> 8));
    json!({"lanes": lanes, "slotsPerLane": slots, "requestSlotSize": request, "responseSlotSize": response})
}

fn default_geometry() -> Value {
    geometry(2, 8, 16 << 10)
}

async fn resources(cluster: &Cluster) -> [Resources; NODES] {
    let of = async |node| Resources::of(cluster.guest(node), cluster.agent(node)).await;
    tokio::join!(of(0), of(1)).into()
}

/// Waits until no node holds more than it did at `baseline`. Each of `members` may keep one block in its pool,
/// registered on each rail: a body that was on its way while the slots shrank went through there. It may also have a
/// further completion queue on each rail, with two descriptors: a lane that was opened while its forerunners filled one
/// queue stays on the next.
async fn back_at(what: &str, cluster: &Cluster, baseline: [Resources; NODES], members: u64) {
    let counts = |it: &Resources| [it.qps, it.pds, it.contexts, it.regions];
    let now = wait::until(&format!("resources to be back at their baseline {what}"), async || {
        let now = resources(cluster).await;
        for (now, baseline) in now.iter().zip(&baseline) {
            let within = counts(now).into_iter().zip(counts(baseline)).all(|(now, baseline)| now <= baseline);
            let further = now.cqs.saturating_sub(baseline.cqs);
            let queues = further <= members * RAILS as u64 && now.fds <= baseline.fds + 2 * further;
            let pools = now.connections <= baseline.connections + POOLED;
            let registered = now.mrs.saturating_sub(baseline.mrs);
            let cached = now.blocks <= members
                && registered <= now.blocks * RAILS as u64
                && now.pinned_kib <= baseline.pinned_kib + registered * BLOCK_KIB;
            ensure!(within && queues && pools && cached, "{baseline:?} became {now:?}");
        }
        Ok(now)
    })
    .await;
    for node in 0..NODES {
        println!("node{} {what}:\n  before {:?}\n  after  {:?}", node + 1, baseline[node], now[node]);
    }
}

fn setting<T: std::str::FromStr>(name: &str) -> Option<T> {
    let text = std::env::var(name).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{name} must be a number, not {text:?}")))
}
