//! The numbers that both the socket and the rings use to name things.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Tells one run of a member from every other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Incarnation(pub u64);

impl fmt::Display for Incarnation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

impl std::str::FromStr for Incarnation {
    type Err = std::num::ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        u64::from_str_radix(text, 16).map(Self)
    }
}

/// Names a member's end of a lane set between the member and its agent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct LaneSetId(pub u32);

impl LaneSetId {
    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// Counts the times that a lane set has come Up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct UpSeq(pub u32);
