//! Laneway's operator: it raises epochs and generations, and keeps a lane set between each pair of connected members.
//!
//! Internal to Laneway. [`plan`] decides and does no I/O, and the controller watches and writes.

#![forbid(unsafe_code)]

mod controller;
mod health;
mod leader;
mod metrics;
mod nodes;
pub mod plan;

use std::net::SocketAddr;

use anyhow::Context;
use futures::future::LocalBoxFuture;
use laneway_crds::Policy;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::{mpsc, watch},
};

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
    /// What to do about Nodes: each choice includes those before it [default: nothing]
    #[arg(long, value_name = "WHAT", env = "LANEWAY_NODES")]
    nodes: Option<nodes::Duties>,
}

/// Runs until SIGTERM or SIGINT. It is boxed so that it is compiled with this crate's settings, and not the caller's.
#[inline(never)]
pub fn run(args: Args) -> LocalBoxFuture<'static, anyhow::Result<()>> {
    Box::pin(run_until_signalled(args))
}

async fn run_until_signalled(args: Args) -> anyhow::Result<()> {
    let mut terminate = signal(SignalKind::terminate()).context("cannot handle SIGTERM")?;
    let mut interrupt = signal(SignalKind::interrupt()).context("cannot handle SIGINT")?;
    let client = laneway_k8s::client()
        .await
        .context("cannot find a cluster: set KUBECONFIG, or run in a pod with a service account")?;

    let (set_synced, synced) = watch::channel(false);
    let (set_leading, leading) = watch::channel(false);
    let (ask, scrapes) = mpsc::channel(4);
    let mut election = leader::Election::new(client.clone(), &args.namespace);
    let (set_live_agents, live_agents) = watch::channel(Default::default());
    let outcome = tokio::select! {
        () = nodes::run(client.clone(), args.nodes, leading.clone(), live_agents) => Ok(()),
        outcome = controller::run(client, &args.namespace, args.policy, leading, set_synced, set_live_agents, scrapes) => outcome,
        outcome = health::serve(args.health_address, synced.clone(), ask) => outcome,
        () = election.run(synced, set_leading) => Ok(()),
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
    };
    election.release().await;
    outcome
}
