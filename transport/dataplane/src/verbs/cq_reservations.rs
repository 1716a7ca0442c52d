//! Which queue pairs have room in one shared completion queue (CQ).
//!
//! Each QP reserves an entry for every request that it can have outstanding, so the CQ cannot overrun. A destroyed QP's
//! entries and index are reused only after the worker has seen the CQ empty, so none of its completions can be taken
//! for its successor's.
//!
//! This is where the control half, the event thread and the worker meet. The worker reads two flags on each poll, and
//! takes the lock only when a connection comes, goes or fails. Nobody calls a verb while holding it.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use laneway_engine::Fault;
use rustix::event::{EventfdFlags, eventfd};

use super::completion_queue::WorkCompletion;
use super::wr_id::QpTag;
use crate::sync::lock;

#[derive(Debug, Default)]
struct QpState {
    generation: u16,
    entries: u32,
    /// This is set until the worker has the connection. The peer may be sending already, and these completions came.
    early: Option<Vec<WorkCompletion>>,
    /// What an asynchronous event has reported.
    fault: Option<Fault>,
}

#[derive(Debug, Default)]
struct Table {
    free_entries: u32,
    /// By [`QpTag::index`].
    qps: Vec<QpState>,
    /// The indices of destroyed QPs, whose completions may still be queued.
    destroyed: Vec<u16>,
    /// Those that were destroyed before the worker began its present pass over the CQ.
    draining: Vec<u16>,
    vacant: Vec<u16>,
    /// Why the whole CQ is of no more use.
    broken: Option<Fault>,
}

impl Table {
    fn qp(&mut self, tag: QpTag) -> Option<&mut QpState> {
        self.qps.get_mut(usize::from(tag.index)).filter(|qp| qp.generation == tag.generation)
    }
}

/// It owns no object of the device, so the event thread may be the last to hold it.
#[derive(Debug)]
pub(super) struct CqReservations {
    table: Mutex<Table>,
    any_destroyed: AtomicBool,
    /// Changes with `wakeup` under the lock, so `wakeup` is readable only while this is set.
    has_new_fault: AtomicBool,
    /// Wakes the worker for a fault, since a broken CQ sends no notification.
    wakeup: OwnedFd,
}

impl CqReservations {
    pub fn new(entries: u32) -> io::Result<Self> {
        Ok(Self {
            table: Mutex::new(Table { free_entries: entries, ..Table::default() }),
            any_destroyed: AtomicBool::new(false),
            has_new_fault: AtomicBool::new(false),
            wakeup: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
        })
    }

    /// What the asynchronous events of its CQ carry.
    pub fn label(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    pub fn wakeup(&self) -> BorrowedFd<'_> {
        self.wakeup.as_fd()
    }

    /// Gives `None` if the CQ is broken or has no room.
    pub fn reserve(&self, entries: u32) -> Option<QpTag> {
        let mut table = lock(&self.table);
        let free_entries = table.free_entries.checked_sub(entries).filter(|_| table.broken.is_none())?;
        let index = match table.vacant.pop() {
            Some(index) => index,
            None => {
                let index = table.qps.len().try_into().ok()?;
                table.qps.push(QpState::default());
                index
            }
        };
        table.free_entries = free_entries;
        let qp = &mut table.qps[usize::from(index)];
        let generation = qp.generation.wrapping_add(1);
        *qp = QpState { generation, entries, early: Some(Vec::new()), fault: None };
        Some(QpTag { index, generation })
    }

    /// Must be called once for each reservation, after its QP has been destroyed.
    pub fn release(&self, tag: QpTag) {
        let mut table = lock(&self.table);
        if let Some(qp) = table.qp(tag) {
            qp.early = None;
            table.destroyed.push(tag.index);
            self.any_destroyed.store(true, Ordering::Relaxed);
        }
    }

    /// Takes a completion that belongs to none of the worker's connections. An early one is kept, and a stale one is
    /// not.
    pub fn keep_if_early(&self, tag: QpTag, wc: WorkCompletion) {
        if let Some(QpState { early: Some(early), .. }) = lock(&self.table).qp(tag) {
            early.push(wc);
        }
    }

    /// Gives the worker the completions that came before the connection did.
    pub fn take_early(&self, tag: QpTag) -> Vec<WorkCompletion> {
        lock(&self.table).qp(tag).and_then(|qp| qp.early.take()).unwrap_or_default()
    }

    /// Comes before a pass over the CQ. If it gives true, [`Self::drained`] is due once the CQ is empty.
    #[inline]
    pub fn start_draining(&self) -> bool {
        self.any_destroyed.load(Ordering::Relaxed) && self.take_destroyed()
    }

    #[cold]
    fn take_destroyed(&self) -> bool {
        let Table { destroyed, draining, .. } = &mut *lock(&self.table);
        self.any_destroyed.store(false, Ordering::Relaxed);
        draining.append(destroyed);
        true
    }

    pub fn drained(&self) {
        let Table { free_entries, qps, draining, vacant, .. } = &mut *lock(&self.table);
        for index in draining.drain(..) {
            *free_entries += qps[usize::from(index)].entries;
            vacant.push(index);
        }
    }

    /// Fails every connection of the CQ, and keeps new ones off it.
    pub fn fail_all(&self, fault: Fault) {
        let mut table = lock(&self.table);
        table.broken.get_or_insert(fault);
        self.signal_fault();
    }

    pub fn fail_qp(&self, label: usize, fault: Fault) {
        let mut table = lock(&self.table);
        if let Some(qp) = table.qp(QpTag::from_label(label)) {
            qp.fault.get_or_insert(fault);
            self.signal_fault();
        }
    }

    fn signal_fault(&self) {
        if !self.has_new_fault.swap(true, Ordering::Relaxed) {
            // This cannot fail, because the counter is zero while the flag is clear.
            let _ = rustix::io::write(&self.wakeup, &1u64.to_ne_bytes());
        }
    }

    /// Says whether a [`Self::fault`] has come since the last call.
    #[inline]
    pub fn take_fault_signal(&self) -> bool {
        self.has_new_fault.load(Ordering::Relaxed) && self.clear_fault_signal()
    }

    #[cold]
    fn clear_fault_signal(&self) -> bool {
        let _table = lock(&self.table);
        self.has_new_fault.store(false, Ordering::Relaxed);
        let _ = rustix::io::read(&self.wakeup, &mut [0; 8]);
        true
    }

    pub fn fault(&self, tag: QpTag) -> Option<Fault> {
        let mut table = lock(&self.table);
        table.broken.clone().or_else(|| table.qp(tag)?.fault.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reservation_is_reused_only_after_a_whole_pass_that_began_after_its_release() {
        let cq = CqReservations::new(100).unwrap();
        let first = cq.reserve(50).unwrap();
        let second = cq.reserve(50).unwrap();
        cq.release(first);
        assert!(cq.start_draining());
        cq.release(second);
        assert_eq!(cq.reserve(1), None);
        cq.drained();
        assert_eq!(cq.reserve(51), None);
        let next = cq.reserve(50).unwrap();
        assert!(next.index == first.index && next != first);
    }

    #[test]
    fn early_completions_wait_for_their_connection_and_stale_ones_are_dropped() {
        let cq = CqReservations::new(100).unwrap();
        let tag = cq.reserve(10).unwrap();
        let wc = |len| WorkCompletion { len, ..WorkCompletion::default() };
        cq.keep_if_early(tag, wc(1));
        cq.keep_if_early(QpTag { generation: tag.generation + 1, ..tag }, wc(2));
        cq.keep_if_early(tag, wc(3));
        assert_eq!(cq.take_early(tag), [wc(1), wc(3)]);
    }

    #[test]
    fn a_fault_reaches_only_its_qp_unless_the_queue_broke() {
        let cq = CqReservations::new(100).unwrap();
        let hit = cq.reserve(10).unwrap();
        let other = cq.reserve(10).unwrap();
        cq.fail_qp(hit.label(), Fault::transient("qp"));
        assert!(cq.take_fault_signal() && !cq.take_fault_signal());
        assert_eq!((cq.fault(hit), cq.fault(other)), (Some(Fault::transient("qp")), None));

        cq.fail_all(Fault::transient("queue"));
        assert_eq!((cq.fault(other), cq.reserve(1)), (Some(Fault::transient("queue")), None));
    }
}
