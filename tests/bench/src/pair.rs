//! A transport of one caller and one server, with traffic, and a watch on its `LaneSet`.

use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use kube::ResourceExt;
use kube::runtime::watcher::{self, watch_object};
use laneway::Member;
use laneway_crds::LaneSet;
use laneway_tests::faults::{Network, Socket};
use laneway_tests::lane_sets::is_ready;
use laneway_tests::wait;
use serde_json::json;

use crate::traffic::{Load, Traffic};
use laneway_tests::daemons::{Cluster, Role, rebuilds};

pub struct Pair {
    pub traffic: Traffic,
    /// As last seen.
    pub set: LaneSet,
    changes: BoxStream<'static, Result<Option<LaneSet>, watcher::Error>>,
    members: [Member; 2],
    name: String,
}

impl Pair {
    /// Each measurement has a transport of its own, and so a full budget for rebuilds.
    pub async fn start(cluster: &Cluster, name: &str, load: Load) -> anyhow::Result<Self> {
        Self::with_lanes(cluster, name, load, 2).await
    }

    pub async fn with_lanes(cluster: &Cluster, name: &str, load: Load, lanes: u32) -> anyhow::Result<Self> {
        let size = load.bytes.max(16384);
        cluster
            .create_transport(name, [1; 2], json!({"lanes": lanes, "requestSlotSize": size, "responseSlotSize": size}))
            .await?;
        let (caller, server) = (cluster.join(name, Role::Caller, 0).await?, cluster.join(name, Role::Server, 0).await?);
        let traffic = Traffic::start(caller.peer(Role::Server.name(), 0).await?, &server, load);
        let set = cluster.ready_lane_sets(name, 1).await.remove(0);
        let changes = watch_object(cluster.lane_sets(), &set.name_any()).boxed();
        let mut this = Self { traffic, set, changes, members: [caller, server], name: name.into() };
        this.watch_until(|_| true).await?;
        this.traffic.reply_after(Instant::now(), 0).await?;
        Ok(this)
    }

    pub async fn stop(self, cluster: &Cluster) -> anyhow::Result<()> {
        self.traffic.reply_after(Instant::now(), 0).await?;
        self.members.iter().for_each(Member::close);
        cluster.delete_transport(&self.name).await
    }

    /// Waits until the watch brings a change that meets `condition`.
    pub async fn watch_until(&mut self, condition: impl Fn(&LaneSet) -> bool) -> anyhow::Result<()> {
        loop {
            let change = wait::done("a change to the LaneSet", self.changes.try_next()).await?;
            self.set = change.flatten().context("the LaneSet is gone")?;
            if condition(&self.set) {
                return Ok(());
            }
        }
    }

    /// Waits until that many more lanes than last seen have been rebuilt, and every lane is Ready.
    pub async fn rebuilt(&mut self, lanes: u32) -> anyhow::Result<()> {
        let wanted = rebuilds(&self.set) + lanes;
        self.watch_until(|set| rebuilds(set) >= wanted && is_ready(set)).await
    }

    /// The caller's end of the lane that carries the calls, which is told by the bytes that it sends.
    pub async fn carrying_lane(&self, network: &Network) -> Socket {
        let lanes = async || Vec::from_iter(network.sockets().await.dialled_to(Role::Server.port()).cloned());
        wait::until("one of two lanes to carry the calls", async || {
            let before = lanes().await;
            tokio::time::sleep(Duration::from_millis(20)).await;
            let sent = |now: Socket| {
                let then = before.iter().find(|then| then.inode == now.inode)?;
                Some((now.bytes_sent - then.bytes_sent, now))
            };
            let mut sent: Vec<_> = lanes().await.into_iter().filter_map(sent).collect();
            sent.sort_by_key(|(bytes, _)| *bytes);
            ensure!(matches!(sent[..], [(idle, _), (busy, _)] if busy > 1000 + 10 * idle), "they sent {sent:?}");
            Ok(sent.remove(1).1)
        })
        .await
    }
}
