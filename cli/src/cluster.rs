//! Reaching a cluster with kubectl's flags, and saying what went wrong.

use std::fmt::Debug;
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::jiff::Timestamp;
use kube::api::{ListParams, Patch, PatchParams};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Api, Client, Config, Resource, ResourceExt};
use laneway_crds::{FabricNode, TRANSPORT_LABEL, Transport};
use laneway_k8s::{Watched, why_unreadable};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::output;

/// How long the API server may take to answer one request.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);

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

#[derive(Clone)]
pub struct Cluster {
    pub client: Client,
    /// `None` for all namespaces.
    pub namespace: Option<String>,
    pub server: String,
}

pub trait Namespaced:
    Resource<DynamicType = (), Scope = NamespaceResourceScope> + Clone + Debug + DeserializeOwned + Send + Sync + 'static
{
}

impl<K> Namespaced for K where
    K: Resource<DynamicType = (), Scope = NamespaceResourceScope>
        + Clone
        + Debug
        + DeserializeOwned
        + Send
        + Sync
        + 'static
{
}

/// Accepts only what can be an object's name, since names go into URLs and selectors.
pub fn name(text: &str) -> Result<String, &'static str> {
    let valid = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-' || c == '.';
    if text.starts_with(|c: char| c.is_ascii_alphanumeric()) && text.chars().all(valid) {
        Ok(text.into())
    } else {
        Err("a name is made of lower-case letters, digits, '-' and '.'")
    }
}

/// Like kubectl, it takes no proxy from the environment for a server on this machine.
fn spare_loopback(config: &mut Config) {
    let host = config.cluster_url.host().unwrap_or_default().trim_matches(['[', ']']);
    if host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback()) {
        let from_environment = ["HTTPS_PROXY", "https_proxy"].map(|name| std::env::var(name).ok()?.parse().ok());
        if from_environment.contains(&config.proxy_url) {
            config.proxy_url = None;
        }
    }
}

impl Flags {
    pub async fn connect(&self) -> anyhow::Result<Cluster> {
        let mut config = self.config().await?;
        spare_loopback(&mut config);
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

impl Cluster {
    pub async fn transport(&self, name: &str) -> anyhow::Result<Arc<Transport>> {
        self.list(&named(Some(name))).await?.pop().ok_or_else(|| self.no_such_transport(name))
    }

    /// False if the patch names a resourceVersion, and the object has changed since.
    pub async fn merge<K: Clone + Debug + DeserializeOwned>(
        &self,
        api: &Api<K>,
        name: &str,
        patch: Value,
    ) -> anyhow::Result<bool> {
        let written = async {
            match api.patch(name, &PatchParams::default(), &Patch::Merge(patch)).await {
                Err(kube::Error::Api(status)) if status.code == 409 => Ok(false),
                other => other.map(|_| true),
            }
        };
        self.request(written).await
    }

    /// Tenants may not read these.
    pub async fn nodes(&self) -> anyhow::Result<Vec<FabricNode>> {
        self.list_of(&Api::all(self.client.clone()), &ListParams::default()).await
    }

    pub async fn list<K: Namespaced>(&self, params: &ListParams) -> anyhow::Result<Vec<Arc<K>>> {
        Ok(sorted(self.list_of(&self.api::<K>(), params).await?.into_iter().map(Arc::new).collect()))
    }

    async fn list_of<K: Watched>(&self, api: &Api<K>, params: &ListParams) -> anyhow::Result<Vec<K>> {
        let listed = self.request(laneway_k8s::list(api, params)).await?;
        for why in listed.iter().filter_map(why_unreadable) {
            output::note(format_args!("warning: {}", output::plain(&why)));
        }
        Ok(listed.into_iter().filter_map(|object| object.0.ok()).collect())
    }

    pub fn api<K: Namespaced>(&self) -> Api<K> {
        match &self.namespace {
            Some(namespace) => Api::namespaced(self.client.clone(), namespace),
            None => Api::all(self.client.clone()),
        }
    }

    pub async fn request<T>(&self, request: impl Future<Output = kube::Result<T>>) -> anyhow::Result<T> {
        let server = &self.server;
        let response = tokio::time::timeout(REQUEST_TIMEOUT, request).await;
        let response =
            response.map_err(|_| anyhow!("the cluster at {server} did not answer in {REQUEST_TIMEOUT:?}"))?;
        response.map_err(|error| match error {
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

    pub fn scope(&self) -> String {
        self.namespace.as_ref().map_or_else(|| "any namespace".into(), |namespace| format!("namespace {namespace:?}"))
    }

    pub fn no_such_transport(&self, name: &str) -> anyhow::Error {
        anyhow!("there is no transport {name:?} in {}: `laneway status -A` lists them all", self.scope())
    }
}

/// A patch that asks the operator for something: it gives `annotation` a value that it has not had, ending in `words`.
pub fn request(annotation: &str, words: impl std::fmt::Display) -> Value {
    json!({"metadata": {"annotations": {annotation: format!("{}{words}", Timestamp::now())}}})
}

pub fn named(transport: Option<&str>) -> ListParams {
    ListParams { field_selector: transport.map(|name| format!("metadata.name={name}")), ..ListParams::default() }
}

pub fn labelled(transport: Option<&str>) -> ListParams {
    ListParams { label_selector: transport.map(|name| format!("{TRANSPORT_LABEL}={name}")), ..ListParams::default() }
}

pub fn sorted<K: Namespaced>(mut objects: Vec<Arc<K>>) -> Vec<Arc<K>> {
    objects.sort_by_cached_key(|object| (object.namespace(), object.name_any()));
    objects
}
