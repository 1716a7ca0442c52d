//! Polling for a moment before sleeping, which saves a wake-up when the answer is near.
//!
//! On a machine with few cores the thread that will answer may need this one's, so there a
//! spinner yields. If that hands the core to something long-running, a sleeper would get
//! it back sooner than a spinner does, and so the whole process stops spinning for a while.

use std::cell::Cell;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

const DEFAULT_MICROS: u64 = 100;
const FEW_CORES: usize = 3;
const LONG_YIELD: Duration = Duration::from_millis(1);
const LONG_YIELD_DEBT: u32 = 32;
const MOST_DEBT: u32 = 2 * LONG_YIELD_DEBT;
const REST: Duration = Duration::from_millis(100);

static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);
/// In milliseconds from [`ORIGIN`], or zero.
static RESTING_UNTIL: AtomicU64 = AtomicU64::new(0);

thread_local! {
    /// Each short yield pays off one.
    static DEBT: Cell<u32> = const { Cell::new(0) };
}

#[derive(Clone, Copy, Debug)]
pub struct Spin {
    pub limit: Duration,
    pub yields: bool,
}

fn millis(time: Instant) -> u64 {
    time.saturating_duration_since(*ORIGIN).as_millis().try_into().unwrap_or(u64::MAX)
}

impl Spin {
    /// `LANEWAY_SPIN_MICROS` sets the limit, up to a second.
    pub fn for_this_process() -> Self {
        // Now, and not in a thread that a fork could leave halfway through it.
        LazyLock::force(&ORIGIN);
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let chosen = std::env::var("LANEWAY_SPIN_MICROS").ok().and_then(|text| text.parse().ok());
        let micros = chosen.unwrap_or(if cores == 1 { 0 } else { DEFAULT_MICROS });
        Self { limit: Duration::from_micros(micros.min(1_000_000)), yields: cores <= FEW_CORES }
    }

    /// Whether a thread that last had work at `since` should still be polling.
    pub fn goes_on(self, since: Instant, now: Instant) -> bool {
        now < since + self.limit
            && match RESTING_UNTIL.load(Ordering::Relaxed) {
                0 => true,
                until if millis(now) < until => false,
                _ => {
                    RESTING_UNTIL.store(0, Ordering::Relaxed);
                    true
                }
            }
    }

    /// Comes between two polls that found nothing.
    pub fn relax(self) {
        if !self.yields {
            return std::hint::spin_loop();
        }
        let before = Instant::now();
        std::thread::yield_now();
        let waited = before.elapsed();
        // One long yield among many short ones is only the machine's noise.
        let debt = if waited > LONG_YIELD { DEBT.get() + LONG_YIELD_DEBT } else { DEBT.get().saturating_sub(1) };
        DEBT.set(debt.min(MOST_DEBT));
        if debt > MOST_DEBT {
            self.rest(before + waited);
        }
    }

    /// Stops the process from spinning for a while, if it has few cores.
    pub fn rest(self, now: Instant) {
        if self.yields {
            RESTING_UNTIL.store(millis(now + REST), Ordering::Relaxed);
        }
    }
}
