//! Reads, writes and large calls that are cancelled at random moments. LANEWAY_SEED repeats the choices.

use std::time::{Duration, Instant};

use anyhow::{bail, ensure};
use fastrand::Rng;
use laneway::{ErrorKind, Peer};
use laneway_tests::guests::RAILS;
use laneway_tests::wait;
use serde::{Deserialize, Serialize};

use super::member::{BLANK, ECHO, LARGE, OLD, Order, Work};
use super::pair::Pair;

const BATCH: usize = 32;
/// Just over a slot, so that a call's body and its reply are each an export, with a window of its own.
const SIZES: std::ops::Range<usize> = 4200..6000;

/// None of these is held while nothing is exported or moving.
const TRANSIENT: [&str; 4] = ["memory_windows_in_use", "send_entries", "transfers", "exports"];
const CACHED: [&str; 2] = ["blocks", "registrations"];

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Tally {
    cancelled: u32,
    /// Those of the cancelled that had begun to have an effect.
    under_way: u32,
    /// The cancellation came too late.
    finished: u32,
}

pub async fn cancellations_at_random_moments_leak_nothing(pair: &Pair<'_>) {
    let Pair { owner, user, .. } = pair;
    let seed = std::env::var("LANEWAY_SEED").map_or_else(|_| fastrand::u64(..), |seed| seed.parse().unwrap());
    let count = if pair.has_windows() { 10_000 } else { 1000 };
    tokio::join!(owner.order(Order::Alloc(LARGE, OLD)), user.order(Order::Alloc(LARGE, BLANK)), pair.ready());
    // This gives each agent its member's pool.
    user.complete(Work::Read(owner.ask(Order::Export).await)).await;
    owner.complete(Work::Revoke).await;
    let baseline = at_rest(pair).await;

    println!("     LANEWAY_SEED={seed}");
    let tally: Tally = user.ask(Order::Storm { handle: owner.ask(Order::Export).await, count, seed }).await;
    println!("     {tally:?}");
    assert!(tally.under_way > count / 10 && tally.finished > 0, "the moments were not spread over the operations");
    owner.complete(Work::Revoke).await;
    assert_eq!(owner.look().await, [OLD].into());

    // Idle blocks go after a while, so the baseline may have had more of them, or fewer.
    let after = wait::until("no more blocks than before", async || {
        let after = at_rest(pair).await;
        ensure!(after.iter().zip(&baseline).all(|(now, before)| now[0] <= before[0]), "{after:?}, from {baseline:?}");
        Ok(after)
    })
    .await;
    println!("     {CACHED:?} of both agents went from {baseline:?} to {after:?}");
    // A device registers a block at its first use there.
    for [blocks, registrations] in after {
        assert!(registrations <= blocks * RAILS as u64);
    }
    pair.assert_windows_as_configured().await;
}

/// Waits until neither agent holds anything [`TRANSIENT`], and gives what each has [`CACHED`].
async fn at_rest(pair: &Pair<'_>) -> [[u64; 2]; 2] {
    for member in pair.members() {
        wait::until(&format!("the agent of {} to be at rest", member.guest.name()), async || {
            let held = member.metrics(TRANSIENT).await;
            ensure!(held == [0; 4], "{TRANSIENT:?} are {held:?}");
            Ok(())
        })
        .await;
    }
    tokio::join!(pair.owner.metrics(CACHED), pair.user.metrics(CACHED)).into()
}

/// Runs in the guest, until `count` operations have ended as cancelled. The export must be full of [`OLD`].
pub fn storm(me: &laneway::Member, peer: &Peer, handle: &[u8], count: u32, seed: u64) -> anyhow::Result<Tally> {
    let (mut rng, mut tally) = (Rng::with_seed(seed), Tally::default());
    // It follows the guest's speed, so that a few operations of each batch finish first.
    let mut span = Duration::from_millis(20);
    while tally.cancelled < count {
        let (start, finished) = (Instant::now(), tally.finished);
        let mut batch = Vec::new();
        for _ in 0..BATCH {
            let (len, kind, offset) = (rng.usize(SIZES), rng.u8(..5), rng.u64(..(LARGE - SIZES.end) as u64));
            let buffer = me.alloc(len)?;
            buffer.write_at(0, &vec![if kind < 2 { OLD } else { BLANK }; len]);
            let operation = match kind {
                0 | 1 => me.write(handle, buffer, offset, None),
                2 | 3 => me.read(handle, buffer, offset),
                _ => peer.call_into(ECHO, &[&vec![OLD; len]], buffer),
            };
            batch.push((span.mul_f64(rng.f64().powi(3)), operation));
        }
        batch.sort_by_key(|(moment, _)| *moment);
        for (moment, operation) in &batch {
            std::thread::sleep(moment.saturating_sub(start.elapsed()));
            operation.cancel();
        }
        for (_, operation) in batch {
            match operation.wait() {
                Ok(buffer) => {
                    ensure!(buffer.iter().all(|byte| *byte == OLD), "an operation finished with wrong bytes");
                    tally.finished += 1;
                }
                Err(error) if matches!(error.kind(), ErrorKind::Cancelled | ErrorKind::Unfenced) => {
                    tally.cancelled += 1;
                    tally.under_way += u32::from(error.may_have_run());
                }
                Err(error) => bail!("after {tally:?}, an operation failed: {error}"),
            }
        }
        span = span.mul_f64(if tally.finished - finished < 3 { 1.2 } else { 0.8 }).min(Duration::from_secs(1));
    }
    Ok(tally)
}
