//! Turns a caller's deadline into ours without synchronised clocks, and counts the time
//! that a request was held up on the way.

use super::header::Header;
use crate::{Micros, NEVER};

/// How far this member's clock is ahead of the caller's, plus the shortest journey seen.
#[derive(Debug, Default)]
pub(super) struct Skew(Option<(i128, Micros)>);

impl Skew {
    /// Clocks are taken to drift apart by at most one part in this many.
    const DRIFT: Micros = 2000;
    /// A clock can also be slewed hard, or paused, so no estimate is trusted for longer than this.
    const MEMORY: Micros = 10_000_000;

    pub fn offset(&mut self, header: &Header, now: Micros) -> Offset {
        let seen = i128::from(now) - i128::from(header.sent_at.get());
        let recent = self.0.filter(|&(_, at)| now.saturating_sub(at) < Self::MEMORY);
        let known = recent.map(|(skew, at)| skew + i128::from(now.saturating_sub(at) / Self::DRIFT));
        Offset(known.filter(|&known| known < seen).unwrap_or_else(|| self.0.insert((seen, now)).0))
    }
}

/// The estimate for one request, or for those of one pack.
#[derive(Clone, Copy, Debug)]
pub(super) struct Offset(i128);

impl Offset {
    #[inline]
    pub fn apply(self, deadline: Micros) -> Micros {
        match deadline {
            NEVER => NEVER,
            _ => Micros::try_from((i128::from(deadline) + self.0).max(0)).unwrap_or(NEVER),
        }
    }
}
