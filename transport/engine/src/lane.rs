//! One lane of a link: its handshake, and whether it still answers.
//!
//! The end that connected last speaks first, so nothing is sent to a queue pair
//! that cannot receive yet. Each end sends a Hello, and after the other's Hello a
//! probe of several packets. A lane is *open* once the peer's probe has landed,
//! and *ready* once the peer's first View shows that ours has too.

use std::time::{Duration, Instant};

use crate::fault::Fault;
use crate::frame::{FencedGenerations, Hello};
use crate::ids::Generation;

/// An idle lane is pinged this often, unless its worker would then send more than this many pings a second.
const IDLE_BEAT: Duration = Duration::from_secs(1);
const IDLE_PINGS: u32 = 256;
const SLOWEST_BEAT: Duration = Duration::from_secs(8);
/// Ticks in which another lane must have answered before a silent one is condemned early.
const WITNESSES: u32 = 3;

/// How often to ping each idle lane, on a worker that has this many.
pub fn idle_beat(lanes: usize) -> Duration {
    (Duration::from_secs(lanes as u64) / IDLE_PINGS).clamp(IDLE_BEAT, SLOWEST_BEAT)
}

/// How long silence is put up with.
#[derive(Clone, Copy, Debug)]
pub struct Timing {
    /// For one lane, while another shows that the peer's agent is running.
    pub lane_timeout: Duration,
}

impl Timing {
    pub fn tick(self) -> Duration {
        self.lane_timeout / 4
    }

    /// For all lanes at once, which a busy or stopped peer would also explain.
    pub fn peer_timeout(self) -> Duration {
        (self.lane_timeout * 3).max(Duration::from_secs(3))
    }
}

#[derive(Debug)]
pub enum Lane {
    Absent,
    Live(Box<Live>),
    /// Waits for the provider to confirm. Until then an open lane may still place bytes.
    Fencing {
        generation: Generation,
        fault: Fault,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    AwaitingHello,
    AwaitingProbe,
    Open,
    /// Holds the newest View heard on this lane.
    Ready(FencedGenerations),
}

#[derive(Debug)]
pub struct Live {
    /// Our own.
    pub hello: Hello,
    pub stage: Stage,
    pub heard_bye: bool,
    pub pulse: Pulse,
}

impl Lane {
    pub fn live(&mut self) -> Option<&mut Live> {
        match self {
            Self::Live(live) => Some(live),
            _ => None,
        }
    }

    pub fn open(&self) -> Option<&Live> {
        match self {
            Self::Live(live) if live.is_open() => Some(live),
            _ => None,
        }
    }
}

impl Live {
    pub fn is_open(&self) -> bool {
        matches!(self.stage, Stage::Open | Stage::Ready(_))
    }
}

/// What a lane has heard lately. Anything that arrives counts as a heartbeat.
#[derive(Debug)]
pub struct Pulse {
    heard: Instant,
    /// When we last asked for something, if nothing has come since.
    asked: Option<Instant>,
    witnesses: u32,
    /// A Pong has come since the last tick.
    pub answered: bool,
    /// Turns have come and we have sent nothing since. The peer's ping may be
    /// stuck behind more of them, so we beat without being asked.
    pub owes_beat: bool,
}

impl Pulse {
    pub fn new(now: Instant) -> Self {
        Self { heard: now, asked: None, witnesses: 0, answered: false, owes_beat: false }
    }

    pub fn hear(&mut self, now: Instant) {
        (self.heard, self.asked, self.witnesses) = (now, None, 0);
    }

    pub fn ask(&mut self, now: Instant) {
        self.asked.get_or_insert(now);
    }

    pub fn is_due(&self, now: Instant, interval: Duration) -> bool {
        self.asked.is_none() && now - self.heard >= interval
    }

    pub fn is_waiting(&self, now: Instant, at_least: Duration) -> bool {
        self.asked.is_some_and(|asked| now - asked >= at_least)
    }

    /// Judges a lane at a tick. `witness` says that another lane has just answered;
    /// `allowance` is the time that one large message may take to pass.
    pub fn check(&mut self, now: Instant, timing: Timing, allowance: Duration, witness: bool) -> Result<(), Fault> {
        let Some(waited) = self.asked.map(|asked| now - asked) else { return Ok(()) };
        self.witnesses += u32::from(witness);
        let remark = if self.witnesses >= WITNESSES && waited >= timing.lane_timeout + allowance {
            "though another lane answers: its link is down, or drops packets"
        } else if waited >= timing.peer_timeout() + allowance {
            "from the other end: its agent has stopped, or the network is cut"
        } else {
            return Ok(());
        };
        Err(Fault::transient(format!("no answer for {} ms {remark}", waited.as_millis())))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_idle_beat_slows_only_on_a_crowded_worker_and_only_so_far() {
        assert_eq!([0, 256, 1024, 100_000].map(idle_beat), [1, 1, 4, 8].map(Duration::from_secs));
    }
}
