//! How long a thread polls for more work before it sleeps.

use std::time::Duration;

/// Spinning saves a wake-up only while the thread that will answer has a core
/// of its own. On a small machine it takes that core away.
pub fn default_spin() -> Duration {
    match std::thread::available_parallelism().map_or(1, usize::from) {
        ..=3 => Duration::ZERO,
        _ => Duration::from_micros(100),
    }
}
