//! The gRPC peer: tonic, with an echo and the store of laneway-ps.

use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::ensure;
use laneway_ps::store::{Store, TableId};
use laneway_tests::{command, wait};
use tokio::process::Child;
use tonic::transport::{Channel, Endpoint, Server};
use tonic::{Request, Response, Status};

pub use self::proto::Body;
use self::proto::peer_client::PeerClient;
use self::proto::peer_server::{Peer, PeerServer};
use super::job::Job;
use super::rows::{self, ROWS};
use super::{Comparison, ROUNDS, Target, Unit};
use crate::report::Row;

mod proto {
    tonic::include_proto!("peer");
}

const ADDRESS: &str = "127.0.0.1:50051";
const WINDOW: u32 = 16 << 20;
const FRAME: u32 = 1 << 20;
pub const SETTINGS: &str = "tonic on one thread at each end, TCP_NODELAY, 16 MiB windows, 1 MiB frames";

struct Service(Store, TableId);

#[tonic::async_trait]
impl Peer for Service {
    async fn echo(&self, request: Request<Body>) -> Result<Response<Body>, Status> {
        Ok(Response::new(request.into_inner()))
    }

    async fn get(&self, request: Request<Body>) -> Result<Response<Body>, Status> {
        let keys = request.get_ref().bytes.as_chunks().0.iter().map(|&key| u64::from_le_bytes(key));
        let found = self.0.table(self.1).and_then(|table| table.get(keys));
        let found = found.map_err(|error| Status::not_found(error.to_string()))?;
        let mut rows = vec![0; found.bytes()];
        found.gather(&mut rows);
        Ok(Response::new(Body { bytes: rows.into() }))
    }
}

/// Runs in a process of its own, in the benchmark's network namespace.
#[tokio::main(flavor = "current_thread")]
pub async fn serve(with_rows: bool) -> anyhow::Result<()> {
    let (store, id) = rows::store(if with_rows { ROWS } else { 0 })?;
    let server = Server::builder().tcp_nodelay(true).max_frame_size(FRAME);
    let mut server = server.initial_stream_window_size(WINDOW).initial_connection_window_size(WINDOW);
    Ok(server.add_service(PeerServer::new(Service(store, id))).serve(ADDRESS.parse()?).await?)
}

/// `part` is the server's name for [`serve`].
pub async fn start(part: &str) -> anyhow::Result<(Child, PeerClient<Channel>)> {
    let server = command(std::env::current_exe()?).args(["--part", part]).stdout(Stdio::null()).spawn()?;
    let endpoint = Endpoint::from_shared(format!("http://{ADDRESS}"))?.tcp_nodelay(true).max_frame_size(FRAME);
    let endpoint = endpoint.initial_stream_window_size(WINDOW).initial_connection_window_size(WINDOW);
    Ok((server, PeerClient::new(wait::until("the gRPC server", async || Ok(endpoint.connect().await?)).await)))
}

pub async fn calls() -> anyhow::Result<Vec<Row>> {
    let (job, (mut server, mut client)) = (Job::serving("Tcp", "lanes: 1").await?, start("grpc-echo").await?);
    let theirs = async || {
        let (body, start, mut calls) = (Body { bytes: vec![7; 64].into() }, Instant::now(), 0_u32);
        while start.elapsed() < Duration::from_secs(1) {
            ensure!(*client.echo(body.clone()).await?.get_ref() == body, "a reply is wrong");
            calls += 1;
        }
        Ok((start.elapsed().as_secs_f64() / f64::from(calls), SETTINGS.into()))
    };
    let (what, against) = ("`Tcp` 64 B call, one at a time", "gRPC");
    let comparison = Comparison { what, against, unit: Unit::Microseconds, target: Target::AtMost(1.0) };
    let row = comparison.run(ROUNDS, async || job.call_time("1s").await, theirs).await?;
    server.kill().await?;
    Ok(vec![row])
}
