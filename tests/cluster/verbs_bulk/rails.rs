//! A file that is read in one operation, while cables are pulled.
//!
//! A rail goes silent after a quota of bytes, so each fault falls within the transfer however slow the host is.

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::ensure;
use laneway_crds::LaneState;
use laneway_tests::guests::RAILS;
use laneway_tests::wait;
use tempfile::NamedTempFile;

use super::member::{BLANK, OLD, Order, Work, checksum};
use super::pair::Pair;

const GENERATED: usize = (24 << 20) + 5;
const FLAPS: usize = 3;

struct Pull<'a> {
    pair: &'a Pair<'a>,
    size: u64,
    checksum: String,
    start: Instant,
}

impl<'a> Pull<'a> {
    /// `rails` is a pattern for the interfaces that share the quota.
    async fn start(pair: &'a Pair<'a>, file: &Path, rails: &str) -> Self {
        let Pair { owner, user, .. } = pair;
        let bytes = std::fs::read(file).unwrap();
        let (size, checksum) = (bytes.len() as u64, checksum(&bytes).unwrap());
        tokio::join!(owner.order(Order::Load(file.into())), user.order(Order::Alloc(bytes.len(), BLANK)), pair.ready());
        let quota = format!("quota bytes_left {{ over {} bytes; }}", size / 6);
        let rule = format!(r#"iifname "{rails}" udp dport 4791 quota name "bytes_left" drop"#);
        let chain = format!("chain in {{ type filter hook input priority 0; {rule}; }}");
        user.guest.sh(&format!("nft 'table ip cap {{ {quota}; {chain}; }}'")).await;
        user.begin(Work::Read(owner.ask(Order::Export).await)).await;
        Self { pair, size, checksum, start: Instant::now() }
    }

    async fn quota_is_spent(&self) {
        wait::until("the quota to be spent", async || {
            let text = self.pair.user.guest.sh("nft -j list quota ip cap bytes_left").await;
            let quota = &serde_json::from_str::<serde_json::Value>(&text)?["nftables"][1]["quota"];
            ensure!(quota["used"].as_u64().unwrap() >= quota["bytes"].as_u64().unwrap(), "{text}");
            Ok(())
        })
        .await;
    }

    async fn finish(self) {
        let Pair { owner, user, .. } = self.pair;
        assert_eq!(user.outcome().await, "Done");
        let took = self.start.elapsed();
        assert_eq!(user.ask::<String>(Order::Checksum).await, self.checksum);
        println!("     {} bytes in {took:.1?}, with SHA-256 {}", self.size, self.checksum);
        owner.complete(Work::Revoke).await;
    }
}

async fn lift_quota(pair: &Pair<'_>) {
    pair.user.guest.sh("nft delete table ip cap").await;
}

fn generate() -> NamedTempFile {
    let (file, mut bytes) = (NamedTempFile::new().unwrap(), vec![0; GENERATED]);
    fastrand::Rng::new().fill(&mut bytes);
    std::fs::write(&file, bytes).unwrap();
    file
}

pub async fn both_rails_carry_a_transfer_and_it_survives_losing_one(pair: &Pair<'_>) {
    let (file, guest) = (generate(), pair.owner.guest);
    let sent = async || -> [u64; RAILS] { tokio::join!(guest.sent(0), guest.sent(1)).into() };
    let before = sent().await;
    let pull = Pull::start(pair, file.path(), "fab1").await;
    pull.quota_is_spent().await;
    pull.finish().await;
    let after = sent().await;
    let carried = [0, 1].map(|rail| after[rail] - before[rail]);
    println!("     the rails sent {carried:?} bytes, and the second was lost");
    assert!(carried.iter().all(|bytes| *bytes >= GENERATED as u64 / 6));
    lift_quota(pair).await;
}

pub async fn a_slow_rail_carries_less_than_a_quick_one(pair: &Pair<'_>) {
    let Pair { owner, user, .. } = pair;
    let sent = async || -> [u64; RAILS] { tokio::join!(owner.guest.sent(0), owner.guest.sent(1)).into() };
    tokio::join!(owner.order(Order::Alloc(GENERATED, OLD)), user.order(Order::Alloc(GENERATED, BLANK)), pair.ready());
    owner.guest.sh("tc qdisc add dev fab1 root netem limit 100000 rate 1mbps").await;
    let before = sent().await;
    user.complete(Work::Read(owner.ask(Order::Export).await)).await;
    let after = sent().await;
    owner.guest.sh("tc qdisc del dev fab1 root").await;
    let [quick, slow] = [0, 1].map(|rail| after[rail] - before[rail]);
    println!("     the quick rail sent {quick} bytes, and the slow one {slow}");
    assert!(quick > slow && slow > 512 << 10);
    assert_eq!(user.look().await, [OLD].into());
    owner.complete(Work::Revoke).await;
}

pub async fn weights_arrive_whole_while_the_link_flaps(pair: &Pair<'_>) {
    let generated = generate();
    let file = std::env::var_os("LANEWAY_TEST_WEIGHTS").map_or_else(|| generated.path().into(), PathBuf::from);
    let pull = Pull::start(pair, &std::path::absolute(file).unwrap(), "fab*").await;
    for (flap, member) in (1..=FLAPS).zip(pair.members().into_iter().cycle()) {
        pull.quota_is_spent().await;
        member.guest.sh("ip link set fab0 down; ip link set fab1 down").await;
        assert!(!pair.user.ask::<bool>(Order::IsDone).await, "the transfer ended before the fault");
        wait::until("the lanes to show as broken", async || {
            let states = pair.lane_states().await?;
            ensure!(!states.contains(&LaneState::Ready), "they are {states:?}");
            Ok(())
        })
        .await;
        if flap < FLAPS {
            pair.user.guest.sh("nft reset quota ip cap bytes_left").await;
        } else {
            lift_quota(pair).await;
        }
        member.guest.sh("ip link set fab0 up; ip link set fab1 up").await;
    }
    pull.finish().await;
}
