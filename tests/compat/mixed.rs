//! Jobs under `laneway dev` whose operator, agents and libraries are of different versions, through faults.
//!
//! Four members on two nodes exchange traffic, each with all the others: over `Local` within a node, and over `Tcp`
//! between the two. Members are dealt to the nodes in turn.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::ensure;
use laneway_crds::{Epoch, LaneSet, Provider};
use laneway_tests::builds::Mixture;
use laneway_tests::dev::Dev;
use laneway_tests::faults::{self, Network};
use laneway_tests::{Outcome, command, repository, wait};
use rustix::process::{Pid, Signal, kill_process};
use tokio::process::Child;

use self::Library::{Python, Rust};
use crate::traffic::{TRANSPORT, Traffic};
use crate::version::{Released, Version};

const MEMBERS: usize = 4;
const LANE_SETS: usize = MEMBERS * (MEMBERS - 1) / 2;

#[test]
fn the_releases_libraries_run_on_todays_agents() {
    for_each_release(async |old, new, network| {
        survives_faults(Mix { operator: new, agents: [new, new], members: libraries_of(old) }, network).await;
    });
}

#[test]
fn todays_libraries_run_on_the_releases_agents() {
    for_each_release(async |old, new, network| {
        survives_faults(Mix { operator: old, agents: [old, old], members: libraries_of(new) }, network).await;
    });
}

#[test]
fn the_releases_libraries_talk_to_todays() {
    for_each_release(async |old, new, network| {
        survives_faults(Mix { operator: new, agents: [new, new], members: libraries_of_both(old, new) }, network).await;
    });
}

#[test]
fn the_releases_agent_faces_todays_as_either_end() {
    for_each_release(async |old, new, network| {
        survives_faults(Mix { operator: new, agents: [old, new], members: libraries_of_both(old, new) }, network).await;
    });
}

#[test]
fn the_releases_operator_runs_todays_agents() {
    for_each_release(async |old, new, network| {
        survives_faults(Mix { operator: old, agents: [new, new], members: libraries_of(new) }, network).await;
    });
}

#[test]
fn todays_operator_runs_the_releases_agents() {
    for_each_release(async |old, new, network| {
        survives_faults(Mix { operator: new, agents: [old, old], members: libraries_of(old) }, network).await;
    });
}

#[test]
fn a_job_outlives_an_upgrade_and_a_rollback_of_each_daemon() {
    for_each_release(async |old, new, network| {
        let mix = Mix { operator: old, agents: [old, old], members: libraries_of_both(old, new) };
        let mut job = Job::start(mix, network).await;
        for version in [new, old] {
            for node in 0..2 {
                job.mix.agents[node] = version;
                job.survives(Fault::EndAgent(node, Signal::TERM)).await;
            }
            job.mix.operator = version;
            job.survives(Fault::KillOperator).await;
            job.survives(Fault::Rebuild).await;
        }
        job.finish().await;
    });
}

#[test]
fn with_lane_records_unhealthy_only_the_releases_agent_gets_objects_through_an_upgrade_and_a_rollback() {
    for_each_release(async |old, new, network| {
        let mix = Mix { operator: new, agents: [old, new], members: libraries_of_both(old, new) };
        let mut job = Job::start(mix, network).await;
        job.dev.edit(&manifest("laneRecords: Unhealthy"));
        // The pair within node 1 never needs one.
        job.dev.ready_lane_sets(LANE_SETS - 1).await;
        for (version, objects) in [(old, LANE_SETS - 1), (new, 0), (old, LANE_SETS - 1)] {
            job.mix.agents[0] = version;
            job.mix.choose_daemons(&job.mixture);
            for fault in [Fault::EndAgent(0, Signal::TERM), Fault::ResetLanes(2), Fault::EndAgent(1, Signal::KILL)] {
                println!("{fault:?}, with {} on node 0", version.name);
                job.strike(fault).await;
                job.assert_versions().await;
                job.traffic.flows().await;
                job.dev.ready_lane_sets(objects).await;
            }
        }
        job.finish().await;
    });
}

#[test]
fn with_group_by_the_members_of_the_releases_agent_meet_nobody_and_ready_says_why() {
    for_each_release(async |old, new, _| {
        let mixture = Mixture::new(&new.build.program("laneway")).await;
        Mix { operator: new, agents: [old, new], members: libraries_of(new) }.choose_daemons(&mixture);
        let manifest = manifest("groupBy: [app]");
        let dev = Dev::start_program(&mixture.laneway(), &manifest, None, |dev| _ = dev.arg("--nodes=2")).await;
        let mut members = Vec::new();
        for rank in 0..MEMBERS {
            let socket = dev.socket(&format!("member-{rank}"));
            members.push(laneway::join(TRANSPORT).socket(socket).local_rank(0).await.unwrap());
        }
        wait::until("Ready to say why", async || {
            let status = Outcome::of(&mut dev.laneway(&["status", TRANSPORT])).await.stdout;
            ensure!(status.contains("AgentTooOld"), "{status}");
            Ok(())
        })
        .await;
        let set = dev.ready_lane_sets(1).await.remove(0);
        assert_eq!([set.spec.a.node, set.spec.b.node], ["node-1"; 2]);
    });
}

fn for_each_release(test: impl AsyncFn(&Version, &Version, &Network) + Sync) {
    faults::isolated(async |network| {
        for released in Released::all().await {
            println!("with {}", released.version.name);
            test(&released.version, &Version::today(), network).await;
        }
    });
}

async fn survives_faults(mix: Mix<'_>, network: &Network) {
    let mut job = Job::start(mix, network).await;
    for fault in [
        Fault::ResetLanes(1),
        Fault::SilenceLane,
        Fault::ResetLanes(usize::MAX),
        Fault::EndAgent(0, Signal::KILL),
        Fault::Rebuild,
        Fault::EndAgent(1, Signal::KILL),
        Fault::KillOperator,
        Fault::Restart,
        Fault::Edit("lanes: 3\n  slotsPerLane: 2\n  requestSlotSize: 1Ki\n  responseSlotSize: 512"),
        Fault::EndAgent(0, Signal::TERM),
        Fault::ResetLanes(1),
    ] {
        job.survives(fault).await;
    }
    job.finish().await;
}

#[derive(Clone, Copy)]
enum Library<'a> {
    Rust(&'a Version),
    Python(&'a Version),
}

/// Each node has a member in each language.
fn libraries_of(version: &Version) -> [Library<'_>; MEMBERS] {
    [Rust(version), Python(version), Python(version), Rust(version)]
}

/// Each node has a member of each version, and so old meets new over both providers.
fn libraries_of_both<'a>(old: &'a Version, new: &'a Version) -> [Library<'a>; MEMBERS] {
    [Rust(old), Rust(new), Python(new), Python(old)]
}

struct Mix<'a> {
    /// The CRDs are of its version too, as they come with the same chart.
    operator: &'a Version,
    agents: [&'a Version; 2],
    members: [Library<'a>; MEMBERS],
}

impl Mix<'_> {
    fn choose_daemons(&self, mixture: &Mixture) {
        mixture.choose_operator(&self.operator.build, &[]);
        for (node, version) in self.agents.iter().enumerate() {
            mixture.choose_agent(node, &version.build, &[]);
        }
    }
}

#[derive(Clone, Copy, Debug)]
enum Fault {
    /// At most this many.
    ResetLanes(usize),
    SilenceLane,
    EndAgent(usize, Signal),
    KillOperator,
    Rebuild,
    Restart,
    /// Further fields of the spec.
    Edit(&'static str),
}

struct Job<'a> {
    mix: Mix<'a>,
    network: &'a Network,
    members: Vec<Child>,
    traffic: Traffic,
    /// As they were after the last fault.
    lane_sets: Vec<LaneSet>,
    dev: Dev,
    mixture: Mixture,
}

impl<'a> Job<'a> {
    async fn start(mix: Mix<'a>, network: &'a Network) -> Self {
        let mixture = Mixture::new(&mix.operator.build.program("laneway")).await;
        mix.choose_daemons(&mixture);
        let dev = Dev::start_program(&mixture.laneway(), &manifest(""), None, |dev| {
            dev.arg("--nodes=2");
        })
        .await;
        let logs: Vec<_> = (0..MEMBERS).map(|rank| dev.dir().join(format!("member-{rank}.log"))).collect();
        let members = (0..MEMBERS).map(|rank| start_member(&dev, rank, mix.members[rank], &logs[rank])).collect();
        let traffic = Traffic { logs };
        traffic.flows().await;
        let lane_sets = dev.ready_lane_sets(LANE_SETS).await;

        let ends_a = |provider| {
            let sets = lane_sets.iter().filter(|set| set.spec.provider == provider);
            BTreeSet::from_iter(sets.map(|set| &set.spec.a.node)).len()
        };
        assert_eq!([Provider::Tcp, Provider::Local].map(ends_a), [2, 2], "each agent must be end a on each provider");
        let job = Self { mix, network, members, traffic, lane_sets, dev, mixture };
        job.assert_versions().await;
        job
    }

    /// A daemon that the fault ends is followed by one of the version that `mix` has now.
    async fn survives(&mut self, fault: Fault) {
        println!("{fault:?}");
        self.mix.choose_daemons(&self.mixture);
        self.strike(fault).await;
        self.lane_sets = wait::until(&format!("new lanes after {fault:?}"), async || {
            let now = self.dev.ready_lane_sets(LANE_SETS).await;
            let has_bitten = match fault {
                Fault::KillOperator => true,
                Fault::Restart | Fault::Edit(_) => now.iter().all(|set| set.spec.epoch > self.epoch()),
                _ => now.iter().zip(&self.lane_sets).any(|(now, before)| now.spec.lanes != before.spec.lanes),
            };
            ensure!(has_bitten, "they are the old ones");
            Ok(now)
        })
        .await;
        self.traffic.flows().await;
        self.assert_versions().await;
    }

    fn epoch(&self) -> Epoch {
        self.lane_sets[0].spec.epoch
    }

    async fn strike(&self, fault: Fault) {
        let Self { dev, network, .. } = self;
        let lanes = async || {
            wait::until("a lane", async || {
                let mut lanes = network.sockets().await.lanes(&dev.other_ports());
                ensure!(!lanes.is_empty(), "there is none");
                fastrand::shuffle(&mut lanes);
                Ok(lanes)
            })
            .await
        };
        match fault {
            Fault::ResetLanes(count) => {
                for lane in lanes().await.iter().take(count) {
                    network.reset(lane);
                }
            }
            Fault::SilenceLane => {
                let lane = lanes().await.remove(0);
                let filter = network.silence(&lane).await;
                wait::until("the agents to give up the lane", async || {
                    ensure!(!network.sockets().await.has_connection(&lane), "it is open");
                    Ok(())
                })
                .await;
                filter.lift().await;
            }
            Fault::EndAgent(node, signal) => replace(|| dev.agent_pid(node), signal).await,
            Fault::KillOperator => replace(|| dev.operator_pid(), Signal::KILL).await,
            Fault::Rebuild => self.laneway("rebuild").await,
            Fault::Restart => self.laneway("restart").await,
            Fault::Edit(fields) => dev.edit(&manifest(fields)),
        }
    }

    async fn laneway(&self, verb: &str) {
        Outcome::of(&mut self.dev.laneway(&[verb, TRANSPORT])).await.success();
    }

    async fn assert_versions(&self) {
        await_program(self.dev.operator_pid().as_raw_pid(), &self.mix.operator.build.program("laneway-operator")).await;
        for (node, version) in self.mix.agents.iter().enumerate() {
            await_program(self.dev.agent_pid(node).as_raw_pid(), &version.build.program("laneway-agent")).await;
        }
    }

    async fn finish(self) {
        for (member, library) in self.members.iter().zip(self.mix.members) {
            let code = match library {
                Rust(version) => fs::canonicalize(&version.member).unwrap(),
                Python(version) => version.native_module().await,
            };
            let maps = fs::read_to_string(format!("/proc/{}/maps", member.id().unwrap())).unwrap();
            assert!(maps.contains(code.to_str().unwrap()), "a member does not run {}", code.display());
        }
        File::create(stop_file(&self.dev)).unwrap();
        self.traffic.finishes().await;
        // `laneway dev` would hide a daemon's crash by starting it again.
        assert!(!self.dev.log().contains("failed"), "{}", self.dev.log());
    }
}

fn manifest(fields: &str) -> String {
    format!(
        "apiVersion: laneway.dev/v1alpha1
kind: Transport
metadata: {{name: {TRANSPORT}}}
spec:
  roles:
    - {{name: member, selector: {{matchLabels: {{app: member}}}}, replicas: {MEMBERS}, connectsTo: [{{role: member}}]}}
  requestTimeout: 10m
  fabric: {{providers: [Local, Tcp]}}
  {fields}
"
    )
}

fn stop_file(dev: &Dev) -> PathBuf {
    dev.dir().join("stop")
}

fn start_member(dev: &Dev, rank: usize, library: Library<'_>, log: &Path) -> Child {
    let mut member = match library {
        Rust(version) => command(&version.member),
        Python(version) => {
            let mut python = version.python();
            python.arg(repository("tests/compat/programs/member.py"));
            python
        }
    };
    member.arg(MEMBERS.to_string()).arg(stop_file(dev));
    member.env("LANEWAY_SOCKET", dev.socket(&format!("member-{rank}"))).env_remove("LOCAL_RANK");
    let log = File::create(log).unwrap();
    member.stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap()
}

/// Signals a daemon, and waits until `laneway dev` has started the next.
async fn replace(pid: impl Fn() -> Pid, signal: Signal) {
    let old = pid();
    kill_process(old, signal).unwrap();
    wait::until("a daemon to be replaced", async || {
        ensure!(pid() != old, "it has no successor");
        Ok(())
    })
    .await;
}

/// A daemon that has just been started is the shim for a moment.
async fn await_program(pid: i32, program: &Path) {
    wait::until(&format!("process {pid} to run {}", program.display()), async || {
        let running = fs::read_link(format!("/proc/{pid}/exe"))?;
        ensure!(running == fs::canonicalize(program)?, "it runs {}", running.display());
        Ok(())
    })
    .await;
}
