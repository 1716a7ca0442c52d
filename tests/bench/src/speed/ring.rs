//! From a member to its agent's worker and back, each spinning on a core of its own.

use std::hint::spin_loop;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use laneway_dataplane::worker::{MemberHandle, Settings, Worker, pin_to};
use laneway_engine::Timing;
use laneway_ipc::Spin;
use laneway_ipc::bulk::Token;
use laneway_ipc::descriptor::Descriptor;
use laneway_ipc::ring::{Doorbell, Rings};

use super::{Comparison, Target, Unit};
use crate::report::Row;

const TRIPS: u32 = 300_000;
/// A virtual machine's cores move, and with them the floor. Short rounds keep the two close in time.
const ROUNDS: usize = 21;

fn settings(spin: Duration) -> Settings {
    let timing = Timing { lane_timeout: Duration::from_millis(20) };
    Settings { timing, spin: Spin { limit: spin, yields: false }, profile: false }
}

/// A member with no library.
fn attach(worker: &Worker) -> anyhow::Result<(MemberHandle, Rings, Doorbell)> {
    let (rings, memory) = Rings::create()?;
    let (doorbell, theirs) = Doorbell::pair()?;
    let (member, _) = worker.attach(Rings::adopt(memory.as_fd())?, doorbell).context("the worker is full")?;
    Ok((member, rings, theirs.into()))
}

/// Seconds for each trip, on processor 0.
fn time(mut trip: impl FnMut(u64) -> anyhow::Result<()> + Send) -> anyhow::Result<f64> {
    let trips = || {
        pin_to(0)?;
        let start = Instant::now();
        (1..=TRIPS.into()).try_for_each(&mut trip)?;
        Ok(start.elapsed().as_secs_f64() / f64::from(TRIPS))
    };
    std::thread::scope(|scope| scope.spawn(trips).join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

pub async fn measure() -> anyhow::Result<Vec<Row>> {
    let worker = Worker::spawn("worker", settings(Duration::from_micros(100)), Some(1))?;
    let (_member, mut rings, doorbell) = attach(&worker)?;
    // The engine answers the revocation of an export that it does not have at once.
    let mut through_the_worker = |number| {
        rings.push(Descriptor::Revoke(Token(number)));
        if rings.flush()? {
            doorbell.ring();
        }
        while rings.is_empty() {
            spin_loop();
        }
        ensure!(rings.pop()? == Some(Descriptor::Revoked(Token(number))), "an answer is wrong");
        Ok(())
    };
    let ours =
        async || Ok((time(&mut through_the_worker)?, "a pinned worker that spins, as on four cores or more".into()));

    let bare = async || {
        #[repr(align(128))]
        struct Line(AtomicU64);
        let [there, back] = &[0, 0].map(|zero| Line(zero.into()));
        let expect = |line: &Line, number| {
            while line.0.load(Ordering::Acquire) != number {
                spin_loop();
            }
        };
        let seconds = std::thread::scope(|scope| {
            scope.spawn(|| {
                let _ = pin_to(1);
                for number in 1..=TRIPS.into() {
                    expect(there, number);
                    back.0.store(number, Ordering::Release);
                }
            });
            time(|number| {
                there.0.store(number, Ordering::Release);
                expect(back, number);
                Ok(())
            })
        });
        Ok((seconds?, "two pinned threads, with a cache line for each way".into()))
    };
    let what = "Member to agent and back";
    let against = "a bare cache-line round trip";
    Ok(vec![
        Comparison { what, against, unit: Unit::Microseconds, target: Target::AtMost(2.5) }
            .run(ROUNDS, ours, bare)
            .await?,
    ])
}
