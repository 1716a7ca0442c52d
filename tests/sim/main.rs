//! A seeded simulator of a whole job.
//!
//! The planner, the agents' lane control, their engines and the libraries' whole
//! state are the ones that ship. The API server, the watches, the control connections, the disk, the network, the rings
//! and the clock are models, which delay and break things at random. The promises are
//! checked as each step happens; then the faults stop, and everything must come back.
//!
//! `LANEWAY_SEEDS=N` runs N seeds, and `LANEWAY_SEED=S` starts at S. With
//! `LANEWAY_TRACE=1` a run prints its steps.

mod agent;
mod api;
mod bulk;
mod control;
mod device;
mod fabric;
mod faults;
mod ledger;
mod member;
mod memory;
mod mesh;
mod operator;
mod ports;
mod program;
mod rails;
mod scenarios;
mod world;

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::world::World;

type Tally = BTreeMap<&'static str, u64>;

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().unwrap_or_else(|_| panic!("{name} must be a number")))
}

#[test]
fn the_promises_hold_whatever_breaks_and_all_comes_back() {
    let (first, count) = (setting("LANEWAY_SEED", 0), setting("LANEWAY_SEEDS", 3000));
    let (next, total, failed) = (AtomicU64::new(first), Mutex::new(Tally::new()), Mutex::new(Vec::new()));
    let run = || {
        while let seed = next.fetch_add(1, Ordering::Relaxed)
            && seed - first < count
            && failed.lock().unwrap().is_empty()
        {
            match std::panic::catch_unwind(|| World::run(seed)) {
                Ok(tally) => {
                    tally.into_iter().for_each(|(what, n)| *total.lock().unwrap().entry(what).or_default() += n)
                }
                Err(_) => failed.lock().unwrap().push(seed),
            }
        }
    };
    std::thread::scope(|scope| {
        (0..std::thread::available_parallelism().unwrap().get()).for_each(|_| drop(scope.spawn(run)))
    });

    if let Some(seed) = failed.into_inner().unwrap().into_iter().min() {
        panic!("seed {seed} failed; see it with LANEWAY_SEED={seed} LANEWAY_SEEDS=1 LANEWAY_TRACE=1");
    }
    let total = total.into_inner().unwrap();
    println!("{count} seeds from {first}: {total:#?}");
    // A simulator that never reaches the hard cases proves nothing.
    let hard = [
        "bytes landed after the sender fenced",
        "bytes landed out of order",
        "call resumed",
        "carried from the record",
        "copy made",
        "failed for its memory",
        "lane fenced to free memory",
        "lane flushed apart from a chunk",
        "message received",
        "object made for lanes that agents made",
        "own export used",
        "pause outlasted",
        "peer gone",
        "read done",
        "repaired with no object",
        "repaired with the API away",
        "refused as revoked",
        "reply fetched",
        "reply lent",
        "request lent",
        "request packed",
        "staged export used",
        "timed out",
        "unfenced",
        "window invalidated",
        "write done",
    ];
    for what in hard {
        assert!(count < 3000 || total.contains_key(what), "no seed reached: {what}");
    }
}

#[test]
fn a_seed_always_runs_the_same_way() {
    for seed in 0..10 {
        assert_eq!(World::run(seed), World::run(seed), "seed {seed}");
    }
}
