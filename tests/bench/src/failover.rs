//! The longest gap in replies when the lane that carries the calls breaks.
//!
//! The window runs from before the fault until the lane is Ready again, so it takes in the lane's return too, and
//! the API server's work for it on the same cores. After each comes a control: as long a window, in which the same is
//! done to a connection that is no lane.

use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use laneway_tests::faults::{Filter, Network, Socket};

use crate::pair::Pair;
use crate::report::{Row, Samples};
use crate::traffic::Load;
use laneway_tests::daemons::Cluster;

#[derive(Clone, Copy)]
pub enum Fault {
    Reset,
    Silence,
}

impl Fault {
    async fn inject<'a>(self, network: &'a Network, socket: &Socket) -> anyhow::Result<Option<Filter<'a>>> {
        match self {
            Self::Reset => {
                ensure!(network.reset(socket), "the connection broke before it was reset");
                Ok(None)
            }
            Self::Silence => Ok(Some(network.silence(socket).await)),
        }
    }
}

pub async fn measure(cluster: &Cluster, network: &Network, fault: Fault, faults: u32) -> anyhow::Result<Vec<Row>> {
    let (name, what, target) = match fault {
        Fault::Reset => ("reset", "Longest gap in replies when one of two lanes is reset", 5),
        Fault::Silence => ("silence", "Longest gap in replies when one of two lanes silently drops everything", 40),
    };
    let mut pair = Pair::start(cluster, name, Load::ONE_CALL).await?;
    let [mut gaps, mut failovers, mut controls]: [Samples; 3] = Default::default();
    for _ in 0..faults {
        let lane = pair.carrying_lane(network).await;
        let window = pair.traffic.open_window();
        let filter = fault.inject(network, &lane).await?;
        let injected = Instant::now();
        pair.rebuilt(1).await?;
        let seen = window.seen().await?;
        lift(filter).await;
        gaps.push(seen.longest_gap);
        failovers.push(window.seen_until(injected).await?.longest_gap);

        let listener = TcpListener::bind("127.0.0.1:0")?;
        let _held = TcpStream::connect(listener.local_addr()?)?;
        let sockets = network.sockets().await;
        let decoy = sockets.dialled_to(listener.local_addr()?.port()).next().context("the decoy is not listed")?;
        let (window, end) = (pair.traffic.open_window(), tokio::time::sleep(seen.length));
        let filter = fault.inject(network, decoy).await?;
        end.await;
        controls.push(window.seen().await?.longest_gap);
        lift(filter).await;
    }
    pair.stop(cluster).await?;
    Ok(vec![
        Row::times_within(what, &gaps, Duration::from_millis(target)),
        Row::times("… the failover alone, without the rebuild that follows", &failovers),
        Row::times("… control, with no fault", &controls),
    ])
}

async fn lift(filter: Option<Filter<'_>>) {
    if let Some(filter) = filter {
        filter.lift().await;
    }
}
