//! A completion queue (CQ) that a member's queue pairs on one device share, so that the worker polls few queues.

use std::io;
use std::sync::Arc;

use super::completion_queue::Cq;
use super::cq_reservations::CqReservations;
use super::devices::Device;
use super::wr_id::QpTag;

pub(super) struct SharedCq {
    pub cq: Arc<Cq>,
    pub reservations: Arc<CqReservations>,
    pub entries: u32,
}

impl SharedCq {
    pub fn new(device: &Device, entries: u32) -> io::Result<Self> {
        let reservations = Arc::new(CqReservations::new(entries)?);
        let cq = Arc::new(Cq::new(&device.context, entries, reservations.label())?);
        device.health.add_cq(&reservations);
        Ok(Self { cq, reservations, entries })
    }

    /// Gives `None` if the queue is broken or has no room.
    pub fn reserve(self: &Arc<Self>, entries: u32) -> Option<CqReservation> {
        self.reservations.reserve(entries).map(|tag| CqReservation { queue: Arc::clone(self), tag })
    }
}

/// One QP's room in a completion queue. It must be dropped after that QP.
pub(super) struct CqReservation {
    pub queue: Arc<SharedCq>,
    pub tag: QpTag,
}

impl Drop for CqReservation {
    fn drop(&mut self) {
        self.queue.reservations.release(self.tag);
    }
}
