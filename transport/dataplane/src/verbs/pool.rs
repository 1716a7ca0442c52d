//! The idle memory windows of one member on one device.
//!
//! Errands allocate and free them, in batches, and none before the first is asked for.

use std::collections::BTreeSet;
use std::sync::{Arc, mpsc};

use laneway_engine::ConnectionId;
use laneway_engine::provider::Completion;
use laneway_ipc::bulk::RegistrationError;
use rustix::io::Errno;

use super::domain::Attachment;
use super::errands::{Errands, Setback, Tally, unpinnable};
use super::memory::Mw;
use super::pieces::wake;

/// Of one member, on all its devices.
pub(super) const MOST_WINDOWS: u64 = 1 << 16;
pub(super) const MOST_IDLE: usize = 256;
/// A batch is ordered while this many are left, so that steady use never waits.
const RESERVE: usize = 8;
const SMALLEST_BATCH: u64 = 32;
const LARGEST_BATCH: u64 = 128;

type Delivery = Result<Vec<Mw>, RegistrationError>;

pub(super) struct Pool {
    attachment: Arc<Attachment>,
    most: u64,
    tally: Tally,
    idle: Vec<Mw>,
    ordered: Option<mpsc::Receiver<Delivery>>,
    waiting: BTreeSet<ConnectionId>,
    setback: Option<Setback>,
}

impl Pool {
    pub fn new(attachment: Arc<Attachment>, most: u64, tally: Tally) -> Self {
        Self { attachment, most, tally, idle: Vec::new(), ordered: None, waiting: BTreeSet::new(), setback: None }
    }

    pub fn idle(&self) -> u64 {
        self.idle.len() as u64
    }

    /// `Ok(None)` if some are on their way, which `connection` will be told of.
    pub fn take(&mut self, connection: ConnectionId, errands: &Errands) -> Result<Option<Mw>, RegistrationError> {
        let supply = if self.idle.len() <= RESERVE { self.order(errands) } else { Ok(()) };
        if self.idle.is_empty() {
            supply?;
            self.waiting.insert(connection);
        }
        Ok(self.idle.pop())
    }

    /// The window must be unbound, and no peer may hold its key.
    pub fn put(&mut self, window: Mw, errands: &Errands) {
        self.idle.push(window);
        if self.idle.len() > MOST_IDLE {
            errands.discard(self.idle.split_off(MOST_IDLE / 2));
        }
    }

    /// Sees to it that a batch is on its way.
    fn order(&mut self, errands: &Errands) -> Result<(), RegistrationError> {
        if self.ordered.is_some() {
            return Ok(());
        }
        if let Some(setback) = self.setback.filter(Setback::stands) {
            return Err(setback.why);
        }
        let held = self.tally.count();
        let count = held.clamp(SMALLEST_BATCH, LARGEST_BATCH).min(self.most.saturating_sub(held));
        if count == 0 {
            return Err(unpinnable(&Errno::NOSPC.into()));
        }
        let (deliver, delivered) = mpsc::channel();
        self.ordered = Some(delivered);
        let (attachment, logged) = (Arc::clone(&self.attachment), self.setback.map(|setback| setback.why));
        let marks: Vec<_> = (0..count).map(|_| self.tally.mark()).collect();
        errands.run(move || {
            let mut windows = Vec::new();
            let made = marks.into_iter().try_for_each(|mark| Mw::new(&attachment.pd, mark).map(|it| windows.push(it)));
            let delivery = match made {
                Err(error) if windows.is_empty() => {
                    if logged != Some(unpinnable(&error)) {
                        let device = &attachment.context().name;
                        tracing::warn!(
                            "cannot allocate a memory window on {device}: {error}: \
                             keep fewer exports in use, or set fabric.memoryWindows to Disabled"
                        );
                    }
                    Err(unpinnable(&error))
                }
                _ => Ok(windows),
            };
            // If nobody is left to take them, they end here.
            let _ = deliver.send(delivery);
        });
        Ok(())
    }

    /// Takes in what an errand has brought.
    pub fn collect(&mut self, errands: &Errands, completions: &mut Vec<Completion>) {
        let Some(delivery) = self.ordered.as_ref().and_then(|ordered| ordered.try_recv().ok()) else { return };
        self.ordered = None;
        self.setback = delivery.as_ref().err().copied().map(Setback::new);
        delivery.into_iter().flatten().for_each(|window| self.put(window, errands));
        wake(std::mem::take(&mut self.waiting), completions);
    }

    pub fn forget(&mut self, connection: ConnectionId) {
        self.waiting.remove(&connection);
    }
}
