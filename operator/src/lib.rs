//! Laneway's operator: it raises epochs and generations, and keeps a lane set between each pair of connected members.
//!
//! Internal to Laneway. [`plan`] and [`rebuild`] decide and do no I/O; the controller watches and writes.

#![forbid(unsafe_code)]

mod controller;
mod health;
mod leader;
mod metrics;
pub mod plan;
pub mod rebuild;

use std::{net::SocketAddr, time::Duration};

use anyhow::Context;
use laneway_crds::Policy;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::{mpsc, watch},
};

/// How long any one request to the API server may take.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

/// Laneway's operator. It finds the cluster by KUBECONFIG, else by its pod's service account.
#[derive(Clone, Debug, clap::Parser)]
#[command(name = "laneway-operator", version)]
pub struct Args {
    /// The namespace of Laneway's daemons, which holds their Leases
    #[arg(long, env = "POD_NAMESPACE")]
    pub namespace: String,
    /// Serve /healthz, /readyz and /metrics on this address
    #[arg(long, value_name = "ADDR")]
    pub health_address: Option<SocketAddr>,
    /// What each namespace may use: the chart's value "policy"
    #[arg(long, value_name = "JSON", env = "LANEWAY_POLICY", default_value = "{}", hide_env_values = true)]
    pub policy: Policy,
}

/// Runs until SIGTERM or SIGINT.
pub async fn run(args: Args) -> anyhow::Result<()> {
    let mut terminate = signal(SignalKind::terminate()).context("cannot handle SIGTERM")?;
    let mut interrupt = signal(SignalKind::interrupt()).context("cannot handle SIGINT")?;
    let client = kube::Client::try_default()
        .await
        .context("cannot find a cluster: set KUBECONFIG, or run in a pod with a service account")?;

    let (set_synced, synced) = watch::channel(false);
    let (set_leading, leading) = watch::channel(false);
    let (ask, scrapes) = mpsc::channel(4);
    let mut election = leader::Election::new(client.clone(), &args.namespace);
    let outcome = tokio::select! {
        outcome = controller::run(client, &args.namespace, args.policy, leading, set_synced, scrapes) => outcome,
        outcome = health::serve(args.health_address, synced.clone(), ask) => outcome,
        () = election.run(synced, set_leading) => Ok(()),
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
    };
    election.resign().await;
    outcome
}

/// Gives a request its deadline, since a connection to a lost API server can stay silent for minutes.
async fn in_time<T>(request: impl Future<Output = kube::Result<T>>) -> kube::Result<T> {
    tokio::time::timeout(REQUEST_TIMEOUT, request).await.map_err(|elapsed| kube::Error::Service(elapsed.into()))?
}

/// The HTTP status with which the API server refused a request.
fn refusal(error: &kube::Error) -> Option<u16> {
    match error {
        kube::Error::Api(status) => Some(status.code),
        _ => None,
    }
}
