//! The endpoint's clock. It is read at each turn at the lock, where `Instant`'s arithmetic would cost more than the reading.

use std::time::{Duration, Instant};

use laneway_protocol::Micros;
use nix::time::{ClockId, clock_gettime};

pub(crate) struct Clock {
    origin: Instant,
    /// The same moment, or a little earlier.
    zero: Micros,
}

#[inline]
fn read() -> Micros {
    let time = clock_gettime(ClockId::CLOCK_MONOTONIC).expect("Linux has this clock");
    time.tv_sec().cast_unsigned().wrapping_mul(1_000_000).wrapping_add(time.tv_nsec().cast_unsigned() / 1000)
}

impl Clock {
    pub fn new() -> Self {
        Self { zero: read(), origin: Instant::now() }
    }

    #[inline]
    pub fn now(&self) -> Micros {
        read().wrapping_sub(self.zero)
    }

    pub fn instant(&self, time: Micros) -> Option<Instant> {
        self.origin.checked_add(Duration::from_micros(time))
    }
}
