//! From starting a new agent that has 1,600 lane sets to the last of one reply over each, beside the release.

use std::time::{Duration, Instant};

use futures::future::{join_all, try_join_all};
use laneway_tests::builds::Release;
use laneway_tests::faults::Network;
use serde_json::json;

use crate::report::Row;
use laneway_tests::daemons::{Cluster, Role, Setup};

const MEMBERS: u32 = 40;
const LANE_SETS: usize = (MEMBERS * MEMBERS) as usize;
const TARGET: f64 = 20.0;
/// The release takes longer than the default deadline.
const DEADLINE: Duration = Duration::from_secs(600);

pub async fn measure(network: &Network) -> anyhow::Result<Vec<Row>> {
    let release = Release::all().remove(0);
    let version = release.version;
    let programs = release.build().await.join("source/target/release");
    let released = Cluster::start_with(Setup { programs: Some(&programs), ..Setup::default() }).await?;
    let released = restarts(released, network, &[false]).await?[0];

    let today = restarts(Cluster::start().await?, network, &[false, true]).await?;
    let row = |(api, time): (&str, Duration)| {
        let ratio = released.div_duration_f64(time);
        let result = format!("**{ratio:.1}×**: {time:.2?} against {released:.1?}");
        Row::new(format!("Restart with 1,600 lane sets, to the last reply, API {api}, against {version}"), result)
            .target(format!("{TARGET}× faster"), ratio >= TARGET)
    };
    Ok(["up", "away"].into_iter().zip(today).map(row).collect())
}

/// Restarts the servers' agent once for each of `rounds`, which says whether the API server is away.
async fn restarts(mut cluster: Cluster, network: &Network, rounds: &[bool]) -> anyhow::Result<Vec<Duration>> {
    let spec = json!({"slotsPerLane": 1, "requestSlotSize": 256, "responseSlotSize": 256});
    cluster.create_transport("many", [MEMBERS; 2], spec).await?;
    let join = |role| try_join_all(Vec::from_iter((0..MEMBERS).map(|rank| cluster.join("many", role, rank))));
    let servers = join(Role::Server).await?;
    let callers = join(Role::Caller).await?;
    for requests in servers.iter().map(laneway::Member::requests) {
        std::thread::spawn(|| requests.for_each(|request| _ = request.reply(b"")));
    }
    let mut peers = Vec::new();
    for (caller, rank) in callers.iter().flat_map(|caller| (0..MEMBERS).map(move |rank| (caller, rank))) {
        peers.push(caller.with_timeout(DEADLINE).peer(Role::Server.name(), rank).await?.with_timeout(DEADLINE));
    }

    let mut times = Vec::new();
    for (&is_away, generation) in rounds.iter().zip(1..) {
        cluster.await_rest(LANE_SETS, generation).await;
        let outage = match is_away {
            true => Some(cluster.take_api_away(network).await?),
            false => None,
        };
        cluster.kill_agent(Role::Server).await?;
        let start = Instant::now();
        cluster.start_agent(Role::Server)?;
        try_join_all(peers.iter().map(|peer| peer.call(0, b"").into_future())).await?;
        times.push(start.elapsed());
        eprintln!("  {:.2?}", start.elapsed());
        join_all(outage.map(|outage| outage.lift())).await;
    }
    Ok(times)
}
