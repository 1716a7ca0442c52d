//! `laneway top`: each member's rates and latency, from two readings of its agent's metrics.

use std::collections::{BTreeMap, BTreeSet};
use std::io::IsTerminal;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use futures::{StreamExt, stream};
use kube::ResourceExt;
use laneway_crds::{TransportMember, TransportMemberSpec, parse_duration, short_member_name};
use laneway_units::format_size;
use serde::Serialize;

use crate::cluster::Cluster;
use crate::output::{self, or_dash};
use crate::query::{Query, Scope};
use crate::scrape::{self, MAX_CONCURRENT, Scraper};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    query: Query,
    /// The time that rates are taken over
    #[arg(long, value_name = "DURATION", default_value = "2s", value_parser = interval)]
    interval: Duration,
}

fn interval(text: &str) -> Result<Duration, &'static str> {
    parse_duration(text)
        .filter(|time| time.as_millis() >= 100)
        .ok_or("expected a duration of 100ms or more, such as 5s")
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
struct MemberKey {
    namespace: String,
    transport: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    group: Option<String>,
    role: String,
    rank: u32,
    node: String,
}

/// One member's totals at one time.
#[derive(Default)]
struct Totals {
    counters: BTreeMap<String, f64>,
    /// Calls that took up to so many seconds, in rising order.
    buckets: Vec<(f64, f64)>,
    /// The peer and the age of its oldest operation.
    oldest: Option<(String, f64)>,
}

type Reading = BTreeMap<MemberKey, (Instant, Totals)>;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Rates {
    #[serde(flatten)]
    member_key: MemberKey,
    calls_per_second: f64,
    served_per_second: f64,
    p50_seconds: Option<f64>,
    p99_seconds: Option<f64>,
    slot_bytes_per_second: f64,
    read_bytes_per_second: f64,
    written_bytes_per_second: f64,
    /// Since it attached to this agent.
    lanes_fenced: f64,
    pending_operations: f64,
    oldest_pending_seconds: Option<f64>,
    oldest_pending_peer: Option<String>,
}

pub async fn run(Args { query, interval }: Args) -> anyhow::Result<()> {
    let cluster = query.scope.connect().await?;
    let scraper = Scraper::new(&cluster)?;
    let mut before = read(&query.scope, &cluster, &scraper).await?.0;
    loop {
        tokio::time::sleep(interval).await;
        let (now, errors) = read(&query.scope, &cluster, &scraper).await?;
        let rates: Vec<_> = now
            .iter()
            .filter_map(|(member_key, now)| Some(Rates::new(member_key, before.get(member_key)?, now)))
            .collect();
        ensure!(query.watch || !rates.is_empty() || errors.is_empty(), "{}", errors.join("\n"));
        if query.is_json() {
            output::print(serde_json::to_string_pretty(&rates)?)?;
        } else if rates.is_empty() {
            output::note(format_args!("No members in {}.", cluster.scope()));
        } else {
            let clear = if query.watch && std::io::stdout().is_terminal() { "\x1b[H\x1b[J" } else { "" };
            output::print(format_args!("{clear}{}", table(&rates, query.scope.all_namespaces)))?;
        }
        for error in &errors {
            output::note(error);
        }
        if !query.watch {
            return Ok(());
        }
        before = now;
    }
}

/// Also says which nodes could not be read, and why.
async fn read(scope: &Scope, cluster: &Cluster, scraper: &Scraper<'_>) -> anyhow::Result<(Reading, Vec<String>)> {
    let members = scope.members(cluster).await?;
    let member_key = |member: &Arc<TransportMember>| {
        let TransportMemberSpec { transport, role, rank, node, .. } = member.spec.clone();
        MemberKey {
            namespace: member.namespace().unwrap_or_default(),
            transport,
            group: member.group().map(Into::into),
            role,
            rank,
            node,
        }
    };
    let wanted: BTreeSet<_> = members.iter().map(member_key).collect();
    let mut nodes = cluster.nodes().await.context("top needs the right to list FabricNodes")?;
    let names: BTreeSet<_> = wanted.iter().map(|member_key| &member_key.node).collect();
    nodes.retain(|node| names.contains(&node.name_any()));

    let pages = stream::iter(&nodes).map(async |node| (node.name_any(), scraper.page(node).await, Instant::now()));
    let mut reading = Reading::new();
    let mut errors = Vec::new();
    for (node, page, time) in pages.buffered(MAX_CONCURRENT).collect::<Vec<_>>().await {
        match page {
            Ok(page) => reading
                .extend(totals(&page, &node).into_iter().map(|(member_key, totals)| (member_key, (time, totals)))),
            Err(error) => errors.push(output::plain(&format!("cannot read node {node}: {error:#}"))),
        }
    }
    reading.retain(|member_key, _| wanted.contains(member_key));
    Ok((reading, errors))
}

fn totals(page: &str, node: &str) -> BTreeMap<MemberKey, Totals> {
    let mut all = BTreeMap::<_, Totals>::new();
    let mut add = |sample: scrape::Sample| {
        let [namespace, transport, role] =
            ["namespace", "transport", "role"].map(|name| sample.label(name).map(String::from));
        let rank = sample.label("rank")?.parse().ok()?;
        let member_key = MemberKey {
            namespace: namespace?,
            transport: transport?,
            group: sample.label("group").map(Into::into),
            role: role?,
            rank,
            node: node.into(),
        };
        let totals = all.entry(member_key).or_default();
        match sample.name {
            "call_seconds_bucket" => totals.buckets.push((sample.label("le")?.parse().ok()?, sample.value)),
            "pending_oldest_seconds" => totals.oldest = Some((sample.label("peer")?.into(), sample.value)),
            name => {
                totals.counters.insert(name.into(), sample.value);
            }
        }
        Some(())
    };
    for sample in scrape::samples(page) {
        // A sample without the labels of a member is skipped.
        add(sample);
    }
    all
}

impl Rates {
    fn new(member_key: &MemberKey, (then, old): &(Instant, Totals), (now, new): &(Instant, Totals)) -> Self {
        let total = |totals: &Totals, name: &str| totals.counters.get(name).copied().unwrap_or_default();
        // A member or an agent that restarts counts from zero.
        let restarted = new.counters.iter().any(|(name, value)| name.ends_with("_total") && *value < total(old, name));
        let old = if restarted { &Totals::default() } else { old };
        let rate = |name| (total(new, name) - total(old, name)) / (*now - *then).as_secs_f64();
        let earlier = old.buckets.iter().map(|(_, count)| *count).chain(std::iter::repeat(0.0));
        let buckets: Vec<_> =
            new.buckets.iter().zip(earlier).map(|((bound, count), old)| (*bound, count - old)).collect();
        Self {
            member_key: member_key.clone(),
            calls_per_second: rate("call_seconds_count"),
            served_per_second: rate("calls_served_total"),
            p50_seconds: quantile(&buckets, 0.5),
            p99_seconds: quantile(&buckets, 0.99),
            slot_bytes_per_second: rate("slot_bytes_total"),
            read_bytes_per_second: rate("read_bytes_total"),
            written_bytes_per_second: rate("written_bytes_total"),
            lanes_fenced: total(new, "lanes_fenced_total"),
            pending_operations: total(new, "pending_operations"),
            oldest_pending_seconds: new.oldest.as_ref().map(|(_, age)| *age),
            oldest_pending_peer: new.oldest.as_ref().map(|(peer, _)| peer.clone()),
        }
    }
}

/// As Prometheus estimates it: in a straight line within its bucket, and no higher than the last finite bound.
fn quantile(buckets: &[(f64, f64)], share: f64) -> Option<f64> {
    let rank = Some(buckets.last()?.1 * share).filter(|rank| *rank > 0.0)?;
    let index = buckets.iter().position(|(_, count)| *count >= rank)?;
    let (low, below) = index.checked_sub(1).map_or((0.0, 0.0), |last| buckets[last]);
    let (high, count) = buckets[index];
    Some(if high.is_finite() { low + (high - low) * (rank - below) / (count - below) } else { low })
}

fn table(all: &[Rates], namespaces: bool) -> String {
    let header = [
        "NAMESPACE",
        "TRANSPORT",
        "MEMBER",
        "NODE",
        "CALLS/S",
        "SERVED/S",
        "P50",
        "P99",
        "SLOTS/S",
        "READ/S",
        "WRITTEN/S",
        "FENCED",
        "PENDING",
        "OLDEST",
        "WAITS FOR",
    ];
    let time = |seconds: Option<f64>| {
        or_dash(seconds.and_then(|it| Some(format!("{:.1?}", Duration::try_from_secs_f64(it).ok()?))))
    };
    #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "it is only shown")]
    let bytes = |rate: f64| format_size(rate as u64);
    let skip = usize::from(!namespaces);
    let row = |it: &Rates| {
        let MemberKey { namespace, transport, group, role, rank, node } = it.member_key.clone();
        let mut row = vec![namespace, transport, short_member_name(&role, rank, group.as_deref()), node];
        row.extend([it.calls_per_second, it.served_per_second].map(|rate| format!("{rate:.0}")));
        row.extend([it.p50_seconds, it.p99_seconds].map(time));
        row.extend([it.slot_bytes_per_second, it.read_bytes_per_second, it.written_bytes_per_second].map(bytes));
        row.push(it.lanes_fenced.to_string());
        row.extend([
            it.pending_operations.to_string(),
            time(it.oldest_pending_seconds),
            or_dash(it.oldest_pending_peer.as_ref()),
        ]);
        row.split_off(skip)
    };
    output::table(&header[skip..], all.iter().map(row))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quantile_lies_within_its_bucket() {
        let buckets = [(1.0, 0.0), (2.0, 80.0), (4.0, 90.0), (f64::INFINITY, 100.0)];
        assert_eq!([0.4, 0.85, 0.99].map(|share| quantile(&buckets, share)), [1.5, 3.0, 4.0].map(Some));
        assert_eq!(quantile(&[(1.0, 0.0)], 0.5), None);
    }
}
