//! The operator's processor time for ten times the lane sets, with both limits set for every namespace.
//!
//! The members are objects alone, so that the lane sets come as fast as the API server takes them.

use std::time::Duration;

use anyhow::ensure;
use futures::{StreamExt, TryStreamExt, stream};
use kube::api::{ListParams, ObjectMeta, PostParams};
use kube::{Api, ResourceExt};
use laneway_crds::{TRANSPORT_LABEL, TransportMember, TransportMemberSpec, member_name};
use laneway_tests::daemons::{Cluster, Role, Setup};
use laneway_tests::wait;
use serde_json::json;

use crate::idle_lanes::processor_seconds;
use crate::report::Row;

const POLICY: &str = r#"--policy={"default": {"laneSets": 100000, "queuePairs": 100000}}"#;
const SERVERS: u32 = 8;

pub async fn measure() -> anyhow::Result<Vec<Row>> {
    let mut rows = Vec::new();
    for (what, small, large) in [("one job", [1, 64], [1, 640]), ("jobs of 8 lane sets each", [32, 1], [320, 1])] {
        let sets = small[0] * small[1] * SERVERS;
        let (small, large) = (seconds(small).await?, seconds(large).await?);
        let what = format!("The operator's CPU for {} lane sets and for {sets}, under limits: {what}", 10 * sets);
        let result = format!("{large:.2} s and {small:.2} s: {:.1}x", large / small);
        rows.push(Row::new(what, result).target("12x", large <= 12.0 * small));
    }
    Ok(rows)
}

async fn seconds([jobs, callers]: [u32; 2]) -> anyhow::Result<f64> {
    let cluster = &Cluster::start_with(Setup { operator_flags: &[POLICY], ..Setup::default() }).await?;
    let before = processor_seconds(cluster.operator_pid()?)?;
    for job in 0..jobs {
        let name = &format!("job-{job}");
        cluster.create_transport(name, [callers, SERVERS], json!({})).await?;
        let uid = &cluster.transports().get(name).await?.uid().unwrap_or_default();
        let ranks = (0..SERVERS).map(|rank| (Role::Server, rank)).chain((0..callers).map(|rank| (Role::Caller, rank)));
        let create = async |(role, rank): (Role, u32)| {
            let members = Api::default_namespaced(cluster.client.clone());
            members.create(&PostParams::default(), &member(name, uid, role.name(), rank)).await.map(drop)
        };
        stream::iter(ranks).map(create).buffer_unordered(8).try_collect::<()>().await?;
    }
    wait::within(10 * wait::PATIENCE, "every lane set", async || {
        tokio::time::sleep(Duration::from_millis(500)).await;
        let first = cluster.lane_sets().list_metadata(&ListParams::default().limit(1)).await?;
        let count = first.metadata.remaining_item_count.unwrap_or(0) + 1;
        ensure!(count == i64::from(jobs * callers * SERVERS), "there are {count}");
        Ok(())
    })
    .await;
    Ok(processor_seconds(cluster.operator_pid()?)? - before)
}

/// It lacks its node's label, so that the agent there does not sweep it up.
fn member(transport: &str, uid: &str, role: &str, rank: u32) -> TransportMember {
    let labels = Some([(TRANSPORT_LABEL.into(), transport.into())].into());
    let spec = TransportMemberSpec {
        transport: transport.into(),
        transport_uid: uid.into(),
        node: role.into(),
        role: role.into(),
        rank,
        incarnation: format!("{:016x}", fastrand::u64(..)),
        ..TransportMemberSpec::default()
    };
    let name = Some(member_name(transport, role, rank));
    TransportMember { metadata: ObjectMeta { name, labels, ..ObjectMeta::default() }, spec }
}
