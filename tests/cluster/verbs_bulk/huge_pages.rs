//! Blocks on a node that gives shared memory huge pages.

use super::member::{BLANK, OLD, Order, Work};
use super::pair::Pair;

/// No earlier step leaves a block of this size in the pool.
const SIZE: usize = 18 << 20;
const SETTING: &str = "/sys/kernel/mm/transparent_hugepage/shmem_enabled";

pub async fn a_block_gets_them_where_the_node_allows_and_a_peer_reads_it(pair: &Pair<'_>) {
    let Pair { owner, user, .. } = pair;
    let huge_kib = async || -> usize {
        let text = owner.guest.read("/proc/meminfo").await.unwrap();
        let value = text.lines().find_map(|line| line.strip_prefix("ShmemHugePages:")?.strip_suffix("kB"));
        value.unwrap().trim().parse().unwrap()
    };
    assert_eq!(huge_kib().await, 0);
    owner.guest.sh(&format!("echo advise >{SETTING}")).await;
    tokio::join!(owner.order(Order::Alloc(SIZE, OLD)), user.order(Order::Alloc(SIZE, BLANK)), pair.ready());
    owner.guest.sh(&format!("echo never >{SETTING}")).await;
    let huge = huge_kib().await << 10;
    assert!(huge >= SIZE / 2, "only {huge} bytes are in huge pages");
    user.complete(Work::Read(owner.ask(Order::Export).await)).await;
    assert_eq!(user.look().await, [OLD].into());
    owner.complete(Work::Revoke).await;
}
