//! `/healthz` and `/readyz`.
//!
//! They are served from the controller's own task, so a stuck controller accepts no probe. Neither depends on
//! leading or on the API server being up: a standby must pass a rolling update, and a restart cures no outage.

use std::net::SocketAddr;

use anyhow::Context;
use axum::{Router, http::StatusCode, routing::get};
use tokio::{net::TcpListener, sync::watch};

/// Serves until dropped. Ready means that every kind has been listed once.
pub async fn serve(address: Option<SocketAddr>, synced: watch::Receiver<bool>) -> anyhow::Result<()> {
    let Some(address) = address else { return std::future::pending().await };
    let listener =
        TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address} (--health-address)"))?;
    let ready = move || {
        std::future::ready(match *synced.borrow() {
            true => (StatusCode::OK, "ok\n"),
            false => (StatusCode::SERVICE_UNAVAILABLE, "waiting for the API server\n"),
        })
    };
    let routes = Router::new().route("/healthz", get(async || "ok\n")).route("/readyz", get(ready));
    axum::serve(listener, routes).await.context("the health endpoints failed")
}
