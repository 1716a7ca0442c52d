//! Times, counted in buckets that double. Recording one takes a few instructions, and no allocation.

use std::time::Duration;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Histogram {
    /// One bucket for each of [`Self::bounds`], which counts the times up to it, and a last one for longer times.
    pub counts: [u64; Self::BOUNDS + 1],
    pub sum: Duration,
}

impl Histogram {
    const BOUNDS: usize = 24;
    const FIRST_NANOS: u64 = 250;

    /// From 250 ns to 2.1 s.
    pub fn bounds() -> impl Iterator<Item = Duration> {
        (0..Self::BOUNDS).map(|power| Duration::from_nanos(Self::FIRST_NANOS << power))
    }

    #[inline]
    pub fn record(&mut self, time: Duration) {
        let steps = u64::try_from(time.as_nanos()).unwrap_or(u64::MAX).div_ceil(Self::FIRST_NANOS);
        self.counts[Self::BOUNDS.min(steps.next_power_of_two().trailing_zeros() as usize)] += 1;
        self.sum = self.sum.saturating_add(time);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bound_belongs_to_its_own_bucket() {
        let mut histogram = Histogram::default();
        for bound in Histogram::bounds() {
            histogram.record(bound);
            histogram.record(bound + Duration::from_nanos(1));
        }
        histogram.record(Duration::ZERO);
        histogram.record(Duration::MAX);
        assert_eq!(histogram.counts, [2; Histogram::BOUNDS + 1]);
    }
}
