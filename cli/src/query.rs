//! The objects of the transports that a command is asked about, once or as they change.

use std::future::ready;
use std::sync::Arc;
use std::time::Duration;

use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt, TryStreamExt};
use kube::api::ListParams;
use kube::runtime::watcher::Event;
use kube::runtime::{WatchStreamExt, reflector, watcher};
use laneway_crds::{LaneSet, LaneSummary, Transport, TransportMember};
use laneway_k8s::DeserializeGuard;

use crate::cluster::{self, Cluster, Flags, Namespaced, labelled, named, sorted};
use crate::output;

/// A watch shows its objects at least this often, for the sake of what it does not watch.
pub const REFRESH: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
pub struct Scope {
    /// The transport [default: all in the namespace]
    #[arg(value_parser = cluster::name)]
    transport: Option<String>,
    /// Look in every namespace
    #[arg(short = 'A', long)]
    pub all_namespaces: bool,
    #[command(flatten)]
    flags: Flags,
}

/// The arguments of the commands that only look.
#[derive(clap::Args)]
pub struct Query {
    #[command(flatten)]
    pub scope: Scope,
    /// Print JSON, or more columns where there are any
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Style>,
    /// Go on, and print changes as they happen
    #[arg(short, long)]
    pub watch: bool,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Style {
    Json,
    Wide,
}

/// Each kind is in the order of namespace and name.
pub struct Snapshot {
    pub transports: Vec<Arc<Transport>>,
    pub members: Vec<Arc<TransportMember>>,
    pub lane_sets: Vec<Arc<LaneSet>>,
    pub summaries: Vec<Arc<LaneSummary>>,
}

impl Snapshot {
    /// Reads what belongs to these transports. `name` is that of all of them, if they have one.
    pub async fn of(cluster: &Cluster, transports: Vec<Arc<Transport>>, name: Option<&str>) -> anyhow::Result<Self> {
        let labelled = labelled(name);
        let (members, lane_sets) = tokio::try_join!(cluster.list(&labelled), cluster.list(&labelled))?;
        let summaries = if any_summarized(&transports) { cluster.list(&labelled).await? } else { Vec::new() };
        Ok(Self { transports, members, lane_sets, summaries })
    }
}

/// Without such a transport, the cluster may not know the kind.
fn any_summarized(transports: &[Arc<Transport>]) -> bool {
    transports.iter().any(|transport| transport.is_summarized())
}

impl Scope {
    pub async fn connect(&self) -> anyhow::Result<Cluster> {
        let mut cluster = self.flags.connect().await?;
        cluster.namespace.take_if(|_| self.all_namespaces);
        Ok(cluster)
    }

    async fn transports(&self, cluster: &Cluster) -> anyhow::Result<Vec<Arc<Transport>>> {
        let transports = cluster.list(&named(self.transport.as_deref())).await?;
        match &self.transport {
            Some(name) if transports.is_empty() => Err(cluster.no_such_transport(name)),
            _ => Ok(transports),
        }
    }

    pub async fn members(&self, cluster: &Cluster) -> anyhow::Result<Vec<Arc<TransportMember>>> {
        self.transports(cluster).await?;
        cluster.list(&labelled(self.transport.as_deref())).await
    }

    pub async fn snapshot(&self, cluster: &Cluster) -> anyhow::Result<Snapshot> {
        Snapshot::of(cluster, self.transports(cluster).await?, self.transport.as_deref()).await
    }
}

impl Query {
    pub fn is_json(&self) -> bool {
        self.output == Some(Style::Json)
    }

    pub fn is_wide(&self) -> bool {
        self.output == Some(Style::Wide)
    }

    /// Calls `show` once, and with `--watch` again after every change.
    pub async fn observe(
        &self,
        mut show: impl AsyncFnMut(&Cluster, &Snapshot) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let cluster = self.scope.connect().await?;
        let snapshot = self.scope.snapshot(&cluster).await?;
        if snapshot.transports.is_empty() && !self.is_json() {
            output::note(format_args!("No transports in {}.", cluster.scope()));
        }
        show(&cluster, &snapshot).await?;
        if self.watch { follow(&cluster, self.scope.transport.as_deref(), show).await } else { Ok(()) }
    }
}

async fn follow(
    cluster: &Cluster,
    transport: Option<&str>,
    mut show: impl AsyncFnMut(&Cluster, &Snapshot) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let (transports, a) = reflect(cluster, &named(transport));
    let (members, b) = reflect(cluster, &labelled(transport));
    let (lane_sets, c) = reflect(cluster, &labelled(transport));
    let (summaries, d) = reflect(cluster, &labelled(transport));
    let mut unwatched_summaries = Some(d);
    let mut changes = stream::select_all([a, b, c]).ready_chunks(1024);
    let mut listed = false;
    let mut failing = false;
    loop {
        match tokio::time::timeout(REFRESH, changes.next()).await.map(|batch| batch.map(Result::from_iter)) {
            Ok(None) => return Ok(()),
            Ok(Some(Ok(()))) => failing = false,
            Ok(Some(Err(error))) if !std::mem::replace(&mut failing, true) => {
                let cause = anyhow::Error::new(error).root_cause().to_string();
                output::note(format_args!("The watch of {} broke, and is being resumed: {cause}", cluster.server));
            }
            Ok(Some(Err(_))) | Err(_) => {}
        }
        listed = listed || is_ready(&transports) && is_ready(&members) && is_ready(&lane_sets);
        let transports = sorted(transports.state());
        if any_summarized(&transports) {
            changes.get_mut().extend(unwatched_summaries.take());
        }
        if listed && (unwatched_summaries.is_some() || is_ready(&summaries)) {
            let members = sorted(members.state());
            let lane_sets = sorted(lane_sets.state());
            show(cluster, &Snapshot { transports, members, lane_sets, summaries: sorted(summaries.state()) }).await?;
        }
    }
}

fn reflect<K: Namespaced>(
    cluster: &Cluster,
    params: &ListParams,
) -> (reflector::Store<K>, BoxStream<'static, Result<(), watcher::Error>>) {
    let label_selector = params.label_selector.clone();
    let field_selector = params.field_selector.clone();
    let config = watcher::Config { label_selector, field_selector, ..watcher::Config::default() };
    let (store, writer) = reflector::store();
    // The list that came before has warned of those that do not parse.
    let readable = |event: Event<DeserializeGuard<K>>| {
        ready(Ok(match event {
            Event::Init => Some(Event::Init),
            Event::InitApply(object) => object.0.ok().map(Event::InitApply),
            Event::InitDone => Some(Event::InitDone),
            Event::Apply(object) => object.0.ok().map(Event::Apply),
            Event::Delete(object) => object.0.ok().map(Event::Delete),
        }))
    };
    let events = watcher(cluster.api(), config).default_backoff().try_filter_map(readable);
    (store, events.reflect(writer).map_ok(drop).boxed())
}

fn is_ready<K: Namespaced>(store: &reflector::Store<K>) -> bool {
    store.wait_until_ready().now_or_never().is_some()
}
