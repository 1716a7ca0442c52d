//! A small in-memory Kubernetes API, on loopback and behind a random token.
//!
//! It stands in for Kubernetes, never for Laneway: the operator and the agents reach it through their
//! ordinary client, and one conformance test holds it to the behaviour of a real API server. It refuses
//! the requests that it would otherwise get wrong (dry runs, server-side apply, orphaning, finalizers).
//! It has no RBAC and no CEL, and every namespace exists.

mod api_error;
mod discovery;
mod http;
mod kind;
mod schema;
mod selector;
mod store;
mod table;
mod watch;

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use anyhow::Context;
use axum::serve::ListenerExt;
use k8s_openapi::ByteString;
use kube::config::{KubeConfigOptions, Kubeconfig};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::task::JoinSet;

/// The name of the cluster, user and context in the kubeconfig.
pub(super) const CONTEXT: &str = "laneway-dev";

/// A running API, which stops listening when dropped.
pub struct Server {
    address: SocketAddr,
    token: String,
    _task: JoinSet<std::io::Result<()>>,
}

impl Server {
    /// Serves Laneway's kinds, pods, leases and events on a free loopback port.
    pub async fn start() -> anyhow::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.context("cannot listen on 127.0.0.1")?;
        let address = listener.local_addr()?;

        let mut random = [0; 16];
        rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::empty()).context("cannot draw a token")?;
        let token = format!("{:032x}", u128::from_ne_bytes(random));
        let base64: String = serde_json::from_value(json!(ByteString(format!("dev:{token}").into_bytes())))?;
        let credentials = [format!("Bearer {token}"), format!("Basic {base64}")];

        let router = http::router(Arc::new(store::Store::new(kind::all())), credentials);
        // Watch events are small writes that nothing answers: Nagle's algorithm would hold each for 40 ms.
        let listener = listener.tap_io(|stream| {
            let _ = stream.set_nodelay(true);
        });
        let mut task = JoinSet::new();
        task.spawn(axum::serve(listener, router).into_future());
        Ok(Self { address, token, _task: task })
    }

    /// A kubeconfig for this server. It holds the token, so keep it private.
    pub fn kubeconfig(&self) -> Value {
        // kubectl sends a user's token only over TLS, but it always sends the password of a URL.
        let server = format!("http://dev:{}@{}", self.token, self.address);
        let name = CONTEXT;
        json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": name,
            "contexts": [{"name": name, "context": {"cluster": name, "user": name, "namespace": "default"}}],
            "clusters": [{"name": name, "cluster": {"server": server}}],
            "users": [{"name": name, "user": {"token": self.token}}],
        })
    }

    /// A client of this server.
    pub async fn client(&self) -> anyhow::Result<kube::Client> {
        let kubeconfig: Kubeconfig = serde_json::from_value(self.kubeconfig())?;
        let mut config = kube::Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await?;
        config.proxy_url = None;
        Ok(config.try_into()?)
    }
}
