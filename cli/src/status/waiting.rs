//! The members whose operations have waited long, from their agents' metrics.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures::{StreamExt, stream};
use kube::ResourceExt;
use laneway_crds::{FabricNode, short_member_name};
use serde::Serialize;

use crate::cluster::Cluster;
use crate::query::Snapshot;
use crate::scrape::{self, MAX_CONCURRENT, Sample, Scraper};

/// Any member that is at work has younger operations.
const LONG: f64 = 1.0;
/// An agent that does not answer must not hold up the rest of the status.
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Waiting {
    #[serde(skip)]
    pub namespace: String,
    #[serde(skip)]
    pub transport: String,
    pub member: String,
    pub operations: f64,
    pub oldest_seconds: f64,
    pub peer: String,
}

/// The longest wait comes first. The nodes that cannot be read are left out.
pub async fn read(cluster: &Cluster, snapshot: &Snapshot, nodes: &[FabricNode]) -> Vec<Waiting> {
    let Ok(scraper) = Scraper::new(cluster) else { return Vec::new() };
    let in_use: BTreeSet<_> = snapshot.members.iter().map(|member| &member.spec.node).collect();
    let nodes = stream::iter(nodes.iter().filter(|node| in_use.contains(&node.name_any())));
    let pages = nodes.map(async |node| scraper.page(node).await.map(|page| on_page(&page)).unwrap_or_default());
    let mut all = pages.buffer_unordered(MAX_CONCURRENT).take_until(tokio::time::sleep(PATIENCE)).concat().await;
    all.sort_by(|a, b| b.oldest_seconds.total_cmp(&a.oldest_seconds));
    all
}

fn on_page(page: &str) -> Vec<Waiting> {
    let named = |name| scrape::samples(page).filter(move |sample| sample.name == name);
    let counts: BTreeMap<_, _> =
        named("pending_operations").filter_map(|it| Some((member_of(&it)?, it.value))).collect();
    let waiting = |sample: Sample| {
        let key @ ([namespace, transport, role, rank], group) = member_of(&sample)?;
        Some(Waiting {
            namespace: namespace.into(),
            transport: transport.into(),
            member: short_member_name(role, rank, group),
            operations: *counts.get(&key)?,
            oldest_seconds: sample.value,
            peer: sample.label("peer")?.into(),
        })
    };
    named("pending_oldest_seconds").filter(|sample| sample.value >= LONG).filter_map(waiting).collect()
}

fn member_of<'a>(sample: &Sample<'a>) -> Option<([&'a str; 4], Option<&'a str>)> {
    Some((
        [sample.label("namespace")?, sample.label("transport")?, sample.label("role")?, sample.label("rank")?],
        sample.label("group"),
    ))
}
