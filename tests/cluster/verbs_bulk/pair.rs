//! A transport of two members, one in each guest: the owner of an export, and its user.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, ensure};
use kube::Api;
use kube::api::{DeleteParams, ListParams, PostParams};
use laneway_crds::{LaneSet, LaneState, Provider, TRANSPORT_LABEL, Transport};
use laneway_tests::guests::{Cluster, Guest, Process, RAILS};
use laneway_tests::wait;
use serde::de::DeserializeOwned;
use serde_json::json;

use super::member::{ANSWER, Order, TEST, Work};

/// Their nodes.
pub const OWNER: usize = 0;
pub const USER: usize = 1;
/// For the longest order, on a busy host.
const LONGEST: Duration = Duration::from_secs(600);

pub struct Pair<'a> {
    pub cluster: &'a Cluster,
    /// The transport's `fabric.memoryWindows`.
    pub windows: &'static str,
    pub owner: Member<'a>,
    pub user: Member<'a>,
}

pub struct Member<'a> {
    pub node: usize,
    pub guest: &'a Guest,
    process: Process,
    pipe: String,
    answers: Cell<usize>,
    metrics: String,
}

impl<'a> Pair<'a> {
    /// The pods owner-0 and user-0 must exist.
    pub async fn start(cluster: &'a Cluster, windows: &'static str) -> Self {
        let name = windows.to_lowercase();
        let selector = |app| json!({"matchLabels": {"app": app}});
        let spec = json!({
            "roles": [
                {"name": "owner", "selector": selector("owner"), "replicas": 1},
                {"name": "user", "selector": selector("user"), "replicas": 1, "connectsTo": [{"role": "owner"}]},
            ],
            "lanes": RAILS,
            "requestSlotSize": "4Ki",
            "responseSlotSize": "4Ki",
            "requestTimeout": "10m",
            // A queue pair outlasts a hold, so whatever stops a transfer is Laneway's doing.
            "fabric": {"providers": ["Verbs"], "memoryWindows": windows, "ackTimeout": 18},
        });
        let transport = serde_json::from_value(json!({"metadata": {"name": name}, "spec": spec})).unwrap();
        transports(cluster).create(&PostParams::default(), &transport).await.unwrap();
        let (owner, user) =
            tokio::join!(Member::start(cluster, OWNER, "owner", &name), Member::start(cluster, USER, "user", &name));
        Self { cluster, windows, owner, user }
    }

    pub fn has_windows(&self) -> bool {
        self.windows != "Disabled"
    }

    pub fn members(&self) -> [&Member<'a>; 2] {
        [&self.owner, &self.user]
    }

    pub async fn lane_states(&self) -> anyhow::Result<Vec<LaneState>> {
        let ours = ListParams::default().labels(&format!("{TRANSPORT_LABEL}={}", self.windows.to_lowercase()));
        let sets = Api::<LaneSet>::all(self.cluster.client.clone()).list(&ours).await?;
        let set = sets.items.first().context("there is no lane set")?;
        assert_eq!(set.spec.provider, Provider::Verbs);
        Ok((0..RAILS).map(|lane| set.lane_state(lane)).collect())
    }

    pub async fn ready(&self) {
        wait::until("every lane to be Ready", async || {
            let states = self.lane_states().await?;
            ensure!(states == [LaneState::Ready; RAILS], "they are {states:?}");
            Ok(())
        })
        .await;
    }

    /// The pool keeps the windows that it has had, so one look after an exchange tells whether there were any.
    pub async fn assert_windows_as_configured(&self) {
        let mut windows = 0;
        for member in self.members() {
            windows += member.metrics(["memory_windows"]).await[0];
        }
        assert_eq!(windows > 0, self.has_windows(), "there are {windows} windows");
    }

    pub async fn finish(self) {
        for member in self.members() {
            member.order(Order::Close).await;
            assert_eq!(member.guest.wait(&member.process).await, Some(0));
        }
        transports(self.cluster).delete(&self.windows.to_lowercase(), &DeleteParams::default()).await.unwrap();
    }
}

fn transports(cluster: &Cluster) -> Api<Transport> {
    Api::namespaced(cluster.client.clone(), "default")
}

impl<'a> Member<'a> {
    /// Returns once it has found its peer.
    async fn start(cluster: &'a Cluster, node: usize, role: &str, transport: &str) -> Self {
        let (guest, name) = (cluster.guest(node), format!("{transport}-{role}"));
        let pipe = format!("/run/{name}.orders");
        guest.sh(&format!("mkfifo {pipe}")).await;
        let env = [("ORDERS", pipe.as_str()), ("TRANSPORT", transport)];
        let process = guest.run_test(&name, TEST, &format!("{role}-0"), &env).await;
        let mut args = cluster.agent_spec.containers[0].args.iter().flatten();
        let metrics = args.find_map(|arg| arg.strip_prefix("--health-address=")).unwrap().into();
        let member = Self { node, guest, process, pipe, answers: Cell::new(0), metrics };
        member.answer::<()>("its start").await;
        member
    }

    pub async fn ask<T: DeserializeOwned>(&self, order: Order) -> T {
        self.guest.sh(&format!("echo '{}' 1<>{}", json!(order), self.pipe)).await;
        self.answer(&format!("{order:?}")).await
    }

    async fn answer<T: DeserializeOwned>(&self, what: &str) -> T {
        let (number, name) = (self.answers.replace(self.answers.get() + 1), self.guest.name());
        let answer: Result<T, String> = wait::within(LONGEST, &format!("{name} to answer {what}"), async || {
            let output = self.process.output();
            let line = output.lines().filter_map(|line| line.split_once(ANSWER)).nth(number);
            assert!(line.is_some() || !output.contains("panicked"), "the member on {name} failed: {output}");
            Ok(serde_json::from_str(line.context("it has not")?.1).unwrap())
        })
        .await;
        answer.unwrap_or_else(|error| panic!("{name}: {what}: {error}"))
    }

    pub async fn order(&self, order: Order) {
        self.ask(order).await
    }

    pub async fn begin(&self, work: Work) {
        self.order(Order::Start(work, None)).await;
    }

    pub async fn outcome(&self) -> String {
        self.ask(Order::Finish).await
    }

    pub async fn complete(&self, work: Work) {
        self.begin(work).await;
        assert_eq!(self.outcome().await, "Done");
    }

    /// The values of the bytes in its buffer.
    pub async fn look(&self) -> BTreeSet<u8> {
        self.ask(Order::Look).await
    }

    /// Its agent's, each named without the prefix.
    pub async fn metrics<const N: usize>(&self, names: [&str; N]) -> [u64; N] {
        let all: BTreeMap<String, u64> = self.ask(Order::Metrics(self.metrics.clone())).await;
        names.map(|name| *all.get(&format!("laneway_{name}")).unwrap_or_else(|| panic!("{name} is not in {all:?}")))
    }

    /// Runs `tc qdisc VERB dev RAIL REST` for each rail and each (VERB, REST).
    pub async fn qdisc(&self, commands: &[(&str, &str)]) {
        let of = |rail| commands.iter().map(move |(verb, rest)| format!("qdisc {verb} dev fab{rail} {rest}\n"));
        self.guest.sh(&format!("echo '{}' | tc -batch -", (0..RAILS).flat_map(of).collect::<String>())).await;
    }

    /// Limits what leaves by each rail, and loses nothing.
    pub async fn throttle(&self, bytes_a_second: u64) {
        let netem = format!("root netem limit 100000 rate {bytes_a_second}bps");
        self.qdisc(&[("add", netem.as_str())]).await;
    }

    /// Takes away what delays its packets, once all of those have left.
    pub async fn clear(&self) {
        wait::until("the packets that were held to leave", async || {
            let text = self.guest.sh("tc -s -j qdisc show").await;
            let qdiscs: Vec<serde_json::Value> = serde_json::from_str(&text)?;
            ensure!(qdiscs.iter().all(|qdisc| qdisc["backlog"].as_u64() < Some(1000)), "{text}");
            Ok(())
        })
        .await;
        self.qdisc(&[("del", "root")]).await;
    }
}
