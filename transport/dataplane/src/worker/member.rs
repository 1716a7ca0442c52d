//! One member at a worker: moves descriptors between its rings and its engine.

use std::time::{Duration, Instant};

use laneway_engine::provider::Provider;
use laneway_engine::{Engine, Report};
use laneway_ipc::descriptor::Descriptor;
use laneway_ipc::ring::{Doorbell, Next, Rings};
use tokio::sync::mpsc::UnboundedSender;

use super::profile::Profile;
use crate::poller::Poller;
use crate::providers::Providers;

/// Descriptors taken from one member before the next is served.
pub(super) const BATCH: usize = 256;
/// This many batches empty a ring.
const BATCHES_PER_RING: usize = 16;
/// Nothing signals room in a full ring, so it is looked at this often.
const BACKED_UP_POLL: Duration = Duration::from_millis(1);
/// A member with this much that it has not read is not listened to until it reads.
const MAX_BACKLOG: usize = 1 << 16;

pub(super) struct Member {
    pub engine: Engine<Providers>,
    pub rings: Rings,
    pub doorbell: Doorbell,
    pub poller: Poller,
    pub reports: UnboundedSender<Report>,
    pub profile: Option<Box<Profile>>,
    /// When a descriptor last passed. Heartbeats do not count, so they cause no spinning.
    pub active: Instant,
    /// It is among those that the worker polls.
    pub awake: bool,
    /// The time under which it is in the worker's timers.
    pub timer: Option<Instant>,
}

impl Member {
    /// Serves the member once, and says whether there was anything to do.
    #[inline(always)]
    pub fn step(&mut self, now: Instant) -> bool {
        let taken = self.take_descriptors(now);
        if let Some(profile) = &mut self.profile {
            self.engine.provider().flush();
            profile.on_started();
        }
        let completed = self.engine.step(now);
        if self.engine.has_output() || self.rings.is_backed_up() {
            self.deliver(now);
        }
        taken || completed || self.engine.provider().has_pending()
    }

    #[inline(always)]
    fn deliver(&mut self, now: Instant) {
        let descriptors = self.engine.descriptors();
        for descriptor in descriptors.iter() {
            // What has not reached the ring counts as lost, which bounds the backlog of a stopped member.
            if let Descriptor::Down { lane_set } = *descriptor {
                self.rings.purge(|it| match *it {
                    Descriptor::Turn { lane_set: of, .. }
                    | Descriptor::Up { lane_set: of, .. }
                    | Descriptor::Down { lane_set: of } => of == lane_set,
                    _ => false,
                });
            }
            if let Some(profile) = &mut self.profile {
                profile.on_delivered(descriptor);
            }
            self.rings.push(descriptor);
            self.active = now;
        }
        descriptors.clear();
        match self.rings.flush() {
            Ok(true) => self.doorbell.ring(),
            Ok(false) => {}
            Err(corrupt) => self.engine.expel(corrupt.to_string()),
        }
        if self.engine.has_output() {
            self.report();
        }
    }

    #[cold]
    fn report(&mut self) {
        for report in self.engine.reports() {
            if let Report::Detached { lane_set } = report {
                self.rings.purge(|it| it.lane_set() == Some(lane_set));
            }
            let _ = self.reports.send(report);
        }
    }

    /// Takes all that a member which has left can have put in its ring.
    pub fn take_last_descriptors(&mut self, now: Instant) {
        for _ in 0..BATCHES_PER_RING {
            if !self.take_descriptors(now) {
                break;
            }
        }
    }

    #[inline(always)]
    fn take_descriptors(&mut self, now: Instant) -> bool {
        if self.rings.backlog() > MAX_BACKLOG {
            return false;
        }
        for taken in 0..BATCH {
            // The profile needs all of an entry.
            match if self.profile.is_some() { Next::Other } else { self.rings.pop_turn() } {
                Next::Nothing => return taken > 0,
                _ if self.engine.is_expelled() => return false,
                Next::Turn(turn) => self.engine.submit(turn, now),
                Next::Other if self.take_any(now) => {}
                Next::Other => return taken > 0,
            }
            self.active = now;
        }
        true
    }

    /// False if the ring is empty.
    #[inline(never)]
    fn take_any(&mut self, now: Instant) -> bool {
        match self.rings.pop() {
            Ok(Some(descriptor)) => {
                if let Some(profile) = &mut self.profile {
                    profile.on_taken(&descriptor, self.rings.waited());
                }
                self.engine.submit(descriptor, now);
            }
            Ok(None) => return false,
            Err(corrupt) => self.engine.expel(corrupt.to_string()),
        }
        true
    }

    /// Asks to be woken, and looks once more. Says whether the member is still idle.
    #[inline(never)]
    pub fn arm(&mut self, now: Instant) -> bool {
        self.rings.arm();
        self.engine.provider().arm();
        let idle = !self.step(now);
        if !idle {
            self.rings.disarm();
        }
        idle
    }

    pub fn deadline(&self, now: Instant) -> Option<Instant> {
        if self.rings.is_backed_up() { Some(now + BACKED_UP_POLL) } else { self.engine.deadline() }
    }
}
