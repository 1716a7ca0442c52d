//! The name of one incarnation of a member.

use std::fmt;

use laneway_ipc::message::Incarnation;

/// Names one incarnation of a member. Send it to others as a `u64`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct MemberId(pub(crate) Incarnation);

impl From<u64> for MemberId {
    fn from(id: u64) -> Self {
        Self(Incarnation(id))
    }
}

impl From<MemberId> for u64 {
    fn from(id: MemberId) -> Self {
        id.0.0
    }
}

impl fmt::Display for MemberId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
