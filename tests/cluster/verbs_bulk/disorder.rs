//! A read whose responses overtake an acknowledgement.

use anyhow::ensure;
use laneway_tests::guests::RAILS;
use laneway_tests::wait;

use super::member::{BLANK, OLD, Order, Work};
use super::pair::Pair;

/// One chunk, which takes a second at the rate below.
const SIZE: usize = 256 << 10;
/// The opcode of an acknowledgement is 0x11, and follows the IP and UDP headers.
const LATE_ACKNOWLEDGEMENTS: [&str; 4] = [
    "qdisc add dev RAIL root handle 1: prio bands 2 priomap 1 1 1 1 1 1 1 1 1 1 1 1 1 1 1 1",
    "qdisc add dev RAIL parent 1:1 netem delay 400ms",
    "qdisc add dev RAIL parent 1:2 netem rate 256kbps",
    "filter add dev RAIL parent 1: protocol ip u32 match u8 0x11 0xff at 28 flowid 1:1",
];

/// Soft-RoCE breaks such a read off and fails its queue pair, but reports the read as a success.
pub async fn a_read_that_succeeds_has_all_its_bytes(pair: &Pair<'_>) {
    let Pair { owner, user, .. } = pair;
    tokio::join!(owner.order(Order::Alloc(SIZE, OLD)), user.order(Order::Alloc(SIZE, BLANK)), pair.ready());
    let handle: Vec<u8> = owner.ask(Order::Export).await;
    // This has both agents pin the memory, so that the next read follows its request for a key at once.
    user.complete(Work::Read(handle)).await;
    tokio::join!(owner.complete(Work::Revoke), user.order(Order::Fill(BLANK)));
    let (handle, fenced) = (owner.ask(Order::Export).await, user.metrics(["lanes_fenced_total"]).await);

    let of = |rail| LATE_ACKNOWLEDGEMENTS.map(|line| line.replace("RAIL", &format!("fab{rail}")) + "\n");
    owner.guest.sh(&format!("echo '{}' | tc -batch -", (0..RAILS).flat_map(of).collect::<String>())).await;
    user.begin(Work::Read(handle)).await;
    wait::until("the read to end, or to lose its lane", async || {
        ensure!(user.ask(Order::IsDone).await || user.metrics(["lanes_fenced_total"]).await > fenced, "it goes on");
        Ok(())
    })
    .await;
    owner.qdisc(&[("del", "root")]).await;
    assert_eq!(user.outcome().await, "Done");
    assert_eq!(user.look().await, [OLD].into());
    owner.complete(Work::Revoke).await;
}
