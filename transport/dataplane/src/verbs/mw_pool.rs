//! The idle memory windows (MWs) of one member, on each of its devices.
//!
//! Blocking tasks allocate and free them in batches, and allocate none before the first is asked for.

use std::collections::BTreeSet;
use std::sync::{Arc, mpsc};

use laneway_engine::ConnectionId;
use laneway_engine::provider::Completion;
use laneway_ipc::bulk::RegistrationError;
use rustix::io::Errno;

use super::allocation::{Counted, Counter, RecentFailure, notify, registration_error};
use super::member_device::MemberDevice;
use super::memory_window::Mw;
use crate::blocking::BlockingTasks;

/// This limit is for one member, on all its devices together.
const MAX_WINDOWS: u64 = 1 << 16;
/// This limit is for each device.
pub(super) const MAX_IDLE: usize = 256;
/// A batch is allocated while this many are still idle, so that steady use never waits.
const RESERVE: usize = 8;
const SMALLEST_BATCH: u64 = 32;
const LARGEST_BATCH: u64 = 128;

type Allocation = Result<Vec<Mw>, RegistrationError>;

struct DeviceWindows {
    idle: Vec<Mw>,
    pending: Option<mpsc::Receiver<Allocation>>,
    waiting: BTreeSet<ConnectionId>,
    failure: Option<RecentFailure>,
    device: Arc<MemberDevice>,
}

pub(super) struct MwPool {
    devices: Vec<DeviceWindows>,
    counter: Counter,
    /// False only if [`Self::collect`] has nothing to wait for.
    pub is_awaiting: bool,
    /// Only tests lower it.
    pub max_windows: u64,
}

impl MwPool {
    pub fn new() -> Self {
        Self { devices: Vec::new(), counter: Counter::default(), is_awaiting: false, max_windows: MAX_WINDOWS }
    }

    /// This includes the windows that are in use, and those that other threads are still making or destroying.
    pub fn count(&self) -> u64 {
        self.counter.count()
    }

    pub fn idle(&self) -> u64 {
        self.devices.iter().map(|windows| windows.idle.len() as u64).sum()
    }

    fn position(&self, device: &Arc<MemberDevice>) -> Option<usize> {
        self.devices.iter().position(|windows| Arc::ptr_eq(&windows.device, device))
    }

    fn position_or_add(&mut self, device: &Arc<MemberDevice>) -> usize {
        self.position(device).unwrap_or_else(|| {
            let device = Arc::clone(device);
            self.devices.push(DeviceWindows {
                idle: Vec::new(),
                pending: None,
                waiting: BTreeSet::new(),
                failure: None,
                device,
            });
            self.devices.len() - 1
        })
    }

    /// Gives `Ok(None)` if windows are being allocated. `connection` is told when that has ended.
    pub fn take(
        &mut self,
        device: &Arc<MemberDevice>,
        connection: ConnectionId,
        tasks: &BlockingTasks,
    ) -> Result<Option<Mw>, RegistrationError> {
        let index = self.position_or_add(device);
        let windows = &mut self.devices[index];
        let refill =
            if windows.idle.len() <= RESERVE { windows.refill(&self.counter, self.max_windows, tasks) } else { Ok(()) };
        self.is_awaiting |= windows.pending.is_some();
        if windows.idle.is_empty() {
            refill?;
            windows.waiting.insert(connection);
        }
        Ok(windows.idle.pop())
    }

    /// The window must be unbound, and no peer may hold its rkey.
    pub fn put(&mut self, device: &Arc<MemberDevice>, window: Mw, tasks: &BlockingTasks) {
        let index = self.position_or_add(device);
        self.devices[index].put(window, tasks);
    }

    /// Takes in the batches whose tasks have ended.
    pub fn collect(&mut self, tasks: &BlockingTasks, completions: &mut Vec<Completion>) {
        for windows in &mut self.devices {
            let Some(allocation) = windows.pending.as_ref().and_then(|pending| pending.try_recv().ok()) else {
                continue;
            };
            windows.pending = None;
            windows.failure = allocation.as_ref().err().copied().map(RecentFailure::new);
            for window in allocation.unwrap_or_default() {
                windows.put(window, tasks);
            }
            notify(std::mem::take(&mut windows.waiting), completions);
        }
        self.is_awaiting = self.devices.iter().any(|windows| windows.pending.is_some());
    }

    pub fn remove_connection(&mut self, device: &Arc<MemberDevice>, connection: ConnectionId) {
        if let Some(index) = self.position(device) {
            self.devices[index].waiting.remove(&connection);
        }
    }

    /// Frees the windows of a device that has no connection left.
    pub fn remove_device(&mut self, device: &Arc<MemberDevice>, tasks: &BlockingTasks) {
        if let Some(index) = self.position(device) {
            tasks.discard(self.devices.swap_remove(index));
        }
    }
}

impl DeviceWindows {
    fn put(&mut self, window: Mw, tasks: &BlockingTasks) {
        self.idle.push(window);
        if self.idle.len() > MAX_IDLE {
            tasks.discard(self.idle.split_off(MAX_IDLE / 2));
        }
    }

    /// Makes sure that a batch is being allocated.
    fn refill(&mut self, counter: &Counter, max_windows: u64, tasks: &BlockingTasks) -> Result<(), RegistrationError> {
        if self.pending.is_some() {
            return Ok(());
        }
        if let Some(failure) = self.failure.filter(RecentFailure::is_current) {
            return Err(failure.error);
        }
        let held = counter.count();
        let count = held.clamp(SMALLEST_BATCH, LARGEST_BATCH).min(max_windows.saturating_sub(held));
        if count == 0 {
            return Err(registration_error(&Errno::NOSPC.into()));
        }
        let batch = (0..count).map(|_| counter.add()).collect();
        let device = Arc::clone(&self.device);
        let last_error = self.failure.map(|failure| failure.error);
        self.pending = Some(tasks.spawn(move || allocate(&device, batch, last_error)));
        Ok(())
    }
}

/// Fails only if the device gives no window at all. That is logged unless it repeats `last_error`.
fn allocate(device: &MemberDevice, batch: Vec<Counted>, last_error: Option<RegistrationError>) -> Allocation {
    let mut windows = Vec::new();
    for counted in batch {
        match Mw::new(device.pd(), counted) {
            Ok(window) => windows.push(window),
            Err(_) if !windows.is_empty() => break,
            Err(error) => {
                if last_error != Some(registration_error(&error)) {
                    tracing::warn!(
                        "cannot allocate a memory window on {}: {error}: \
                         keep fewer exports in use, or set fabric.memoryWindows to Disabled",
                        device.name()
                    );
                }
                return Err(registration_error(&error));
            }
        }
    }
    Ok(windows)
}
