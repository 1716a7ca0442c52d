//! The rate and latency of one kind of batch.

use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};

use hdrhistogram::Histogram;

pub struct Meter {
    keys: Cell<u64>,
    micros: RefCell<Histogram<u64>>,
}

impl Meter {
    pub fn new() -> anyhow::Result<Self> {
        const DAY: u64 = 86_400_000_000;
        Ok(Self { keys: Cell::new(0), micros: RefCell::new(Histogram::new_with_max(DAY, 3)?) })
    }

    /// Runs a batch of that many keys, and counts it if it succeeds.
    pub async fn time<E>(&self, keys: usize, batch: impl Future<Output = Result<(), E>>) -> Result<(), E> {
        let start = Instant::now();
        batch.await?;
        self.micros.borrow_mut().saturating_record(start.elapsed().as_micros().try_into().unwrap_or(u64::MAX));
        self.keys.set(self.keys.get() + keys as u64);
        Ok(())
    }

    pub fn batches(&self) -> u64 {
        self.micros.borrow().len()
    }

    pub fn keys(&self) -> u64 {
        self.keys.get()
    }

    pub fn summary(&self, elapsed: Duration) -> String {
        let rate = self.keys() as f64 / elapsed.as_secs_f64().max(1e-9);
        let [p50, p99, max] = [0.5, 0.99, 1.0].map(|at| self.micros.borrow().value_at_quantile(at) as f64 / 1000.0);
        format!("{rate:.0} keys/s, p50 {p50:.3} ms, p99 {p99:.3} ms, max {max:.3} ms")
    }
}
