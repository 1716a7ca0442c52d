//! Reaching a cluster with kubectl's flags, reading a transport's objects, and saying what went wrong.

use std::fmt::Debug;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::jiff::Timestamp;
use kube::api::{ListParams, Patch, PatchParams};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::runtime::{WatchStreamExt, reflector, watcher};
use kube::{Api, Client, Config, Resource, ResourceExt};
use laneway_crds::{LaneSet, TRANSPORT_LABEL, Transport, TransportMember};
use serde::de::DeserializeOwned;
use serde_json::json;

use crate::output::{self, Format};

/// How long the API server may take to answer one request.
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct Flags {
    /// The namespace [default: that of the context]
    #[arg(short, long)]
    namespace: Option<String>,
    /// The kubeconfig file [default: $KUBECONFIG, else ~/.kube/config]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig context
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
}

/// The arguments of the commands that only look.
#[derive(clap::Args)]
pub struct Query {
    /// The transport [default: all in the namespace]
    #[arg(value_parser = name)]
    transport: Option<String>,
    /// Look in every namespace
    #[arg(short = 'A', long)]
    pub all_namespaces: bool,
    /// Print JSON instead of text
    #[arg(short, long, value_name = "FORMAT")]
    pub output: Option<Format>,
    /// Go on, and print changes as they happen
    #[arg(short, long)]
    watch: bool,
    #[command(flatten)]
    flags: Flags,
}

/// The objects that a query is about, each kind in the order of namespace and name.
pub struct Snapshot {
    pub transports: Vec<Arc<Transport>>,
    pub members: Vec<Arc<TransportMember>>,
    pub lane_sets: Vec<Arc<LaneSet>>,
}

pub struct Cluster {
    client: Client,
    /// `None` for all namespaces.
    namespace: Option<String>,
    server: String,
}

trait Namespaced:
    Resource<DynamicType = (), Scope = NamespaceResourceScope> + Clone + Debug + DeserializeOwned + Send + Sync + 'static
{
}
impl Namespaced for Transport {}
impl Namespaced for TransportMember {}
impl Namespaced for LaneSet {}

/// Accepts only what can be an object's name, since names go into URLs and selectors.
pub fn name(text: &str) -> Result<String, &'static str> {
    let valid = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-' || c == '.';
    if text.starts_with(|c: char| c.is_ascii_alphanumeric()) && text.chars().all(valid) {
        Ok(text.into())
    } else {
        Err("a name is made of lower-case letters, digits, '-' and '.'")
    }
}

impl Flags {
    pub async fn connect(&self) -> anyhow::Result<Cluster> {
        let config = self.config().await?;
        let namespace = self.namespace.clone().unwrap_or_else(|| config.default_namespace.clone());
        name(&namespace).map_err(|why| anyhow!("{namespace:?} is not a namespace: {why}"))?;
        // Without the URL's password, if it has one.
        let server = config.cluster_url.authority().and_then(|authority| authority.as_str().rsplit('@').next());
        let server = server.unwrap_or_default().to_owned();
        let client = Client::try_from(config).with_context(|| format!("cannot make a client for {server}"))?;
        Ok(Cluster { client, namespace: Some(namespace), server })
    }

    async fn config(&self) -> anyhow::Result<Config> {
        let no_cluster = |why: &dyn std::fmt::Display| {
            anyhow!("no cluster: {why}\nName a kubeconfig with --kubeconfig or KUBECONFIG; `laneway dev` writes one.")
        };
        let kubeconfig = match (&self.kubeconfig, &self.context) {
            (Some(path), _) => Kubeconfig::read_from(path).map_err(|why| no_cluster(&why))?,
            (None, context) => match Kubeconfig::read() {
                Ok(kubeconfig) => kubeconfig,
                Err(why) if context.is_some() => return Err(no_cluster(&why)),
                Err(why) => return Config::incluster().map_err(|_| no_cluster(&why)),
            },
        };
        let options = KubeConfigOptions { context: self.context.clone(), ..KubeConfigOptions::default() };
        Config::from_custom_kubeconfig(kubeconfig, &options).await.map_err(|why| no_cluster(&why))
    }
}

impl Query {
    /// Calls `show` once, and with `--watch` again after every change.
    pub async fn observe(&self, mut show: impl FnMut(&Snapshot) -> anyhow::Result<()>) -> anyhow::Result<()> {
        let mut cluster = self.flags.connect().await?;
        cluster.namespace.take_if(|_| self.all_namespaces);
        let transport = self.transport.as_deref();

        let snapshot = cluster.snapshot(transport).await?;
        if snapshot.transports.is_empty() {
            match transport {
                Some(name) => return Err(cluster.no_such_transport(name)),
                None if self.output.is_none() => output::note(format_args!("No transports in {}.", cluster.scope())),
                None => {}
            }
        }
        show(&snapshot)?;
        if self.watch { cluster.follow(transport, show).await } else { Ok(()) }
    }
}

impl Cluster {
    /// Asks the operator for something, by giving `annotation` a value that it has not had.
    pub async fn request(&self, transport: &str, annotation: &str) -> anyhow::Result<()> {
        let patch = Patch::Merge(json!({"metadata": {"annotations": {annotation: Timestamp::now().to_string()}}}));
        ensure!(!self.list::<Transport>(&named(Some(transport))).await?.is_empty(), self.no_such_transport(transport));
        self.answer(self.api::<Transport>().patch(transport, &PatchParams::default(), &patch)).await.map(drop)
    }

    async fn snapshot(&self, transport: Option<&str>) -> anyhow::Result<Snapshot> {
        let transports = self.list(&named(transport)).await?;
        let labelled = labelled(transport);
        let (members, lane_sets) = tokio::try_join!(self.list(&labelled), self.list(&labelled))?;
        Ok(Snapshot { transports, members, lane_sets })
    }

    async fn follow(
        &self,
        transport: Option<&str>,
        mut show: impl FnMut(&Snapshot) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let (transports, a) = self.reflect(&named(transport));
        let (members, b) = self.reflect(&labelled(transport));
        let (lane_sets, c) = self.reflect(&labelled(transport));
        let mut changes = stream::select_all([a, b, c]).ready_chunks(1024);
        let (mut listed, mut failing) = (false, false);
        while let Some(batch) = changes.next().await {
            match batch.into_iter().collect::<Result<(), _>>() {
                Err(error) if !std::mem::replace(&mut failing, true) => {
                    let cause = anyhow::Error::new(error).root_cause().to_string();
                    output::note(format_args!("The watch of {} broke, and is being resumed: {cause}", self.server));
                }
                Err(_) => {}
                Ok(()) => failing = false,
            }
            listed = listed || is_ready(&transports) && is_ready(&members) && is_ready(&lane_sets);
            if listed {
                let (transports, members, lane_sets) = (transports.state(), members.state(), lane_sets.state());
                show(&Snapshot {
                    transports: sorted(transports),
                    members: sorted(members),
                    lane_sets: sorted(lane_sets),
                })?;
            }
        }
        Ok(())
    }

    fn reflect<K: Namespaced>(
        &self,
        params: &ListParams,
    ) -> (reflector::Store<K>, BoxStream<'static, Result<(), watcher::Error>>) {
        let (label_selector, field_selector) = (params.label_selector.clone(), params.field_selector.clone());
        let config = watcher::Config { label_selector, field_selector, ..watcher::Config::default() };
        let (store, writer) = reflector::store();
        (store, watcher(self.api::<K>(), config).default_backoff().reflect(writer).map_ok(drop).boxed())
    }

    async fn list<K: Namespaced>(&self, params: &ListParams) -> anyhow::Result<Vec<Arc<K>>> {
        Ok(sorted(self.answer(self.api::<K>().list(params)).await?.into_iter().map(Arc::new).collect()))
    }

    fn api<K: Namespaced>(&self) -> Api<K> {
        match &self.namespace {
            Some(namespace) => Api::namespaced(self.client.clone(), namespace),
            None => Api::all(self.client.clone()),
        }
    }

    async fn answer<T>(&self, request: impl Future<Output = kube::Result<T>>) -> anyhow::Result<T> {
        let server = &self.server;
        let answer = tokio::time::timeout(PATIENCE, request).await;
        let answer = answer.map_err(|_| anyhow!("the cluster at {server} did not answer in {PATIENCE:?}"))?;
        answer.map_err(|error| match error {
            kube::Error::Api(status)
                if status.code == 404 && status.details.as_ref().is_none_or(|d| d.name.is_empty()) =>
            {
                anyhow!("the cluster at {server} does not have Laneway's CRDs: install the Helm chart first")
            }
            kube::Error::Api(status) => anyhow!("the cluster at {server} refused the request: {}", status.message),
            kube::Error::SerdeError(why) => anyhow!("cannot read the answer of the cluster at {server}: {why}"),
            other => {
                let cause = anyhow::Error::new(other).root_cause().to_string();
                anyhow!("cannot reach the cluster at {server}: {cause}\nIs it running, and is this the right context?")
            }
        })
    }

    fn scope(&self) -> String {
        self.namespace.as_ref().map_or_else(|| "any namespace".into(), |namespace| format!("namespace {namespace:?}"))
    }

    fn no_such_transport(&self, name: &str) -> anyhow::Error {
        anyhow!("there is no transport {name:?} in {}: `laneway status -A` lists them all", self.scope())
    }
}

fn named(transport: Option<&str>) -> ListParams {
    ListParams { field_selector: transport.map(|name| format!("metadata.name={name}")), ..ListParams::default() }
}

fn labelled(transport: Option<&str>) -> ListParams {
    ListParams { label_selector: transport.map(|name| format!("{TRANSPORT_LABEL}={name}")), ..ListParams::default() }
}

fn is_ready<K: Namespaced>(store: &reflector::Store<K>) -> bool {
    futures::FutureExt::now_or_never(store.wait_until_ready()).is_some()
}

fn sorted<K: Namespaced>(mut objects: Vec<Arc<K>>) -> Vec<Arc<K>> {
    objects.sort_by_cached_key(|object| (object.namespace(), object.name_any()));
    objects
}
