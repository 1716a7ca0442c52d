//! Finds the lanes of a link that have gone silent.
//!
//! Pings are quick just after a turn, and slow down to the idle beat as the link
//! stays quiet. Silence on one lane is judged quickly only while another lane keeps
//! answering, so an agent that merely waits for a processor raises no alarm.

use std::time::{Duration, Instant};

use super::Link;
use crate::engine::Context;
use crate::frame::Frame;
use crate::lane::Lane;
use crate::provider::Provider;

/// The slowest that a healthy lane is taken to be: 100 MB/s.
const NANOS_PER_BYTE: u64 = 10;
/// A link gets quick ticks for this long after a turn.
const STIRRING: Duration = Duration::from_millis(800);

impl Link {
    pub fn is_stirring(&self, now: Instant) -> bool {
        now < self.stirred + STIRRING
    }

    /// Pings and judges the lanes. Tells whether it wants quick ticks.
    pub fn tick<W: Provider>(&mut self, cx: &mut Context<W>) -> bool {
        let (now, timing) = (cx.now, cx.timing);
        let interval = ((now - self.stirred) / 4).min(cx.idle_beat).max(timing.tick());
        let mut witness = false;
        for live in self.lanes.iter_mut().filter_map(Lane::live) {
            witness |= std::mem::take(&mut live.pulse.answered);
        }
        let suspect = self.lanes.iter().filter_map(Lane::open).any(|live| live.pulse.is_waiting(now, timing.tick()));

        for lane in self.lane_ids() {
            let connection = self.connection(lane);
            let Some(live) = self.lanes[lane.index()].live() else { continue };
            // A ping can wait behind one message, and behind the chunks of either end.
            let bulk = self.transfers.is_flying(lane) || cx.exports.any_on(connection);
            let ahead = self.params.geometry.largest_message() as u64
                + if bulk { cx.provider.flow_limits(connection).bytes_in_flight } else { 0 };
            let allowance = Duration::from_nanos(ahead * NANOS_PER_BYTE);
            // A handshake takes several round trips, and has no claim to haste.
            if let Err(fault) = live.pulse.check(now, timing, allowance, witness && live.is_open()) {
                self.fail(lane, fault, cx);
            } else if live.is_open() {
                let owes_beat = std::mem::take(&mut live.pulse.owes_beat);
                if live.pulse.is_due(now, if suspect { Duration::ZERO } else { interval }) {
                    live.pulse.ask(now);
                    cx.provider.send(connection, &Frame::Ping);
                } else if owes_beat {
                    cx.provider.send(connection, &Frame::Pong);
                }
            }
        }
        suspect || self.is_stirring(now)
    }
}
