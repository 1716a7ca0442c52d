//! `/healthz`, `/readyz` and `/metrics`.
//!
//! They are served from the controller's own task, so a stuck controller accepts no probe. No probe depends on
//! leading or on the API server being up: a standby must pass a rolling update, and a restart cures no outage.

use std::net::SocketAddr;

use anyhow::Context;
use axum::{
    Router,
    extract::State,
    http::{StatusCode, header},
    routing::get,
};
use tokio::{
    net::TcpListener,
    sync::{mpsc, oneshot, watch},
};

/// Asks the controller for the text of the metrics.
pub type Scrape = oneshot::Sender<prometheus::Result<String>>;

/// Serves until dropped. Ready means that every kind has been listed once.
pub async fn serve(
    address: Option<SocketAddr>,
    synced: watch::Receiver<bool>,
    scrapes: mpsc::Sender<Scrape>,
) -> anyhow::Result<()> {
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
    let metrics = async |State(scrapes): State<mpsc::Sender<Scrape>>| {
        let (scrape, text) = oneshot::channel();
        let _ = scrapes.send(scrape).await;
        let text = text.await.ok().and_then(Result::ok).ok_or(StatusCode::INTERNAL_SERVER_ERROR);
        text.map(|text| ([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], text))
    };
    let routes = routes.route("/metrics", get(metrics)).with_state(scrapes);
    axum::serve(listener, routes).await.context("the health endpoints failed")
}
