//! Time, which is always passed in.

use std::time::Duration;

/// Microseconds on a clock of the member's own.
pub type Micros = u64;

pub const NEVER: Micros = Micros::MAX;

#[inline]
pub fn micros(duration: Duration) -> Micros {
    duration.as_micros().try_into().unwrap_or(NEVER)
}
