//! Times, counted in buckets that double. Recording one takes a few instructions, and no allocation.

use std::time::Duration;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Histogram {
    /// One bucket for each of [`Self::bounds`], which counts the times up to it, and a last one for longer times.
    pub counts: [u64; Self::BOUNDS + 1],
    /// It wraps after 584 years.
    pub sum_nanos: u64,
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
        self.record_many(time, 1);
    }

    #[inline]
    pub fn record_many(&mut self, time: Duration, count: u8) {
        let nanos = time.as_secs().wrapping_mul(1_000_000_000).wrapping_add(time.subsec_nanos().into());
        let doublings = u64::BITS - (nanos.saturating_sub(1) / Self::FIRST_NANOS).leading_zeros();
        self.counts[Self::BOUNDS.min(doublings as usize)] += u64::from(count);
        self.sum_nanos = self.sum_nanos.wrapping_add(nanos.wrapping_mul(count.into()));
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
