//! The state of one lane, from its handshake to its fence.
//!
//! The end that connected last speaks first, so nothing is sent to a queue pair that cannot receive yet. Each end sends
//! a Hello, and after the other's Hello a probe of several packets. A lane is *open* once the peer's probe has landed,
//! and *ready* once the peer's first View shows that ours has landed too.

use crate::fault::Fault;
use crate::frame::{FencedGenerations, Hello};
use crate::ids::Generation;
use crate::liveness::Liveness;

#[derive(Debug)]
pub(crate) enum Lane {
    Absent,
    Live(Box<LiveLane>),
    /// It waits for the provider to confirm the fence. Until then, a lane that was open may still place bytes.
    Fencing {
        generation: Generation,
        fault: Fault,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Handshake {
    AwaitingHello,
    AwaitingProbe,
    Open,
    /// This holds the newest View that was heard on the lane.
    Ready(FencedGenerations),
}

#[derive(Debug)]
pub(crate) struct LiveLane {
    /// The Hello of this end.
    pub hello: Hello,
    pub handshake: Handshake,
    pub heard_bye: bool,
    pub liveness: Liveness,
}

impl Lane {
    #[inline]
    pub fn live(&mut self) -> Option<&mut LiveLane> {
        match self {
            Self::Live(live) => Some(live),
            _ => None,
        }
    }

    #[inline]
    pub fn open(&self) -> Option<&LiveLane> {
        match self {
            Self::Live(live) if live.is_open() => Some(live),
            _ => None,
        }
    }
}

impl LiveLane {
    #[inline]
    pub fn is_open(&self) -> bool {
        matches!(self.handshake, Handshake::Open | Handshake::Ready(_))
    }
}
