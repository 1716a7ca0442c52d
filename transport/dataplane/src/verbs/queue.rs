//! A completion queue that a member's connections on one device share, and its ledger.
//!
//! Each QP rents a share that holds all its requests, so the queue cannot
//! overrun. A dead QP's share and seat are let again only after the worker has
//! seen the queue empty, so none of its entries can meet its successor.
//!
//! The ledger is where the control half, the event thread and the worker meet.
//! The worker reads two flags on each poll, and takes the lock only when a connection
//! comes, goes or fails. Nobody calls a verb while holding it.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use laneway_engine::Fault;
use rustix::event::{EventfdFlags, eventfd};

use super::devices::Device;
use super::lock;
use super::objects::{Cq, Entry};

/// Names a QP among those that ever used a queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Tag {
    pub seat: u16,
    pub generation: u16,
}

impl Tag {
    pub fn label(self) -> usize {
        usize::from(self.seat) << 16 | usize::from(self.generation)
    }
}

/// What a work request was for. A failed completion tells only its id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Work {
    Receive {
        buffer: u16,
    },
    /// Its completion frees this many places in the send queue.
    Send {
        frees: u16,
    },
}

impl Work {
    pub fn id(self, tag: Tag) -> u64 {
        let (kind, number) = match self {
            Self::Receive { buffer } => (0, buffer),
            Self::Send { frees } => (1, frees),
        };
        (tag.label() as u64) << 32 | kind << 16 | u64::from(number)
    }

    #[expect(clippy::cast_possible_truncation, reason = "takes the fields of an id")]
    pub fn of(id: u64) -> (Tag, Self) {
        let [seat, generation, kind, number] = [48, 32, 16, 0].map(|shift| (id >> shift) as u16);
        (
            Tag { seat, generation },
            if kind == 0 { Self::Receive { buffer: number } } else { Self::Send { frees: number } },
        )
    }
}

#[derive(Debug, Default)]
enum Tenancy {
    #[default]
    Vacant,
    /// Not yet with the worker. The peer may be sending already, and these entries came.
    Arriving(Vec<Entry>),
    Adopted,
    /// The QP is destroyed, but entries of its may be queued.
    Left,
    /// It had left before the worker began its present pass over the queue.
    Draining,
}

#[derive(Debug, Default)]
struct Seat {
    generation: u16,
    entries: u32,
    tenancy: Tenancy,
    /// From an asynchronous event.
    fault: Option<Fault>,
}

#[derive(Debug)]
struct Book {
    free: u32,
    seats: Vec<Seat>,
    /// Why the whole queue is of no more use.
    broken: Option<Fault>,
}

impl Book {
    fn seat(&mut self, tag: Tag) -> Option<&mut Seat> {
        self.seats.get_mut(usize::from(tag.seat)).filter(|seat| seat.generation == tag.generation)
    }
}

/// Owns no object of the device, so the event thread may hold it last.
#[derive(Debug)]
pub(super) struct Ledger {
    book: Mutex<Book>,
    any_left: AtomicBool,
    /// Changes with `doorbell` under the lock, so the doorbell is readable only while this is set.
    alarm: AtomicBool,
    /// Wakes the worker for a fault, since a broken queue sends no notice.
    doorbell: OwnedFd,
}

impl Ledger {
    fn new(entries: u32) -> io::Result<Self> {
        Ok(Self {
            book: Mutex::new(Book { free: entries, seats: Vec::new(), broken: None }),
            any_left: AtomicBool::new(false),
            alarm: AtomicBool::new(false),
            doorbell: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
        })
    }

    /// What the events of its queue carry.
    pub fn label(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    pub fn doorbell(&self) -> BorrowedFd<'_> {
        self.doorbell.as_fd()
    }

    fn rent(&self, entries: u32) -> Option<Tag> {
        let mut book = lock(&self.book);
        let free = book.free.checked_sub(entries).filter(|_| book.broken.is_none())?;
        let vacant = book.seats.iter().position(|seat| matches!(seat.tenancy, Tenancy::Vacant));
        let index = vacant.unwrap_or(book.seats.len());
        let seat = index.try_into().ok()?;
        if vacant.is_none() {
            book.seats.push(Seat::default());
        }
        let generation = book.seats[index].generation.wrapping_add(1);
        book.seats[index] = Seat { generation, entries, tenancy: Tenancy::Arriving(Vec::new()), fault: None };
        book.free = free;
        Some(Tag { seat, generation })
    }

    fn leave(&self, tag: Tag) {
        if let Some(seat) = lock(&self.book).seat(tag) {
            seat.tenancy = Tenancy::Left;
            self.any_left.store(true, Ordering::Relaxed);
        }
    }

    /// Takes an entry that belongs to none of the worker's connections: it is early, or stale.
    pub fn stray(&self, tag: Tag, entry: Entry) {
        if let Some(Seat { tenancy: Tenancy::Arriving(early), .. }) = lock(&self.book).seat(tag) {
            early.push(entry);
        }
    }

    /// Gives the worker the entries that came before the connection did.
    pub fn adopt(&self, tag: Tag) -> Vec<Entry> {
        match lock(&self.book).seat(tag).map(|seat| std::mem::replace(&mut seat.tenancy, Tenancy::Adopted)) {
            Some(Tenancy::Arriving(early)) => early,
            _ => Vec::new(),
        }
    }

    /// Comes before a pass over the queue. If true, [`Self::drained`] is due once the queue is empty.
    pub fn start_draining(&self) -> bool {
        if !self.any_left.load(Ordering::Relaxed) {
            return false;
        }
        let mut book = lock(&self.book);
        self.any_left.store(false, Ordering::Relaxed);
        for seat in book.seats.iter_mut().filter(|seat| matches!(seat.tenancy, Tenancy::Left)) {
            seat.tenancy = Tenancy::Draining;
        }
        true
    }

    pub fn drained(&self) {
        let Book { free, seats, .. } = &mut *lock(&self.book);
        for seat in seats.iter_mut().filter(|seat| matches!(seat.tenancy, Tenancy::Draining)) {
            seat.tenancy = Tenancy::Vacant;
            *free += seat.entries;
        }
    }

    /// Fails every connection of the queue, and keeps new ones off it.
    pub fn fail_all(&self, fault: Fault) {
        let mut book = lock(&self.book);
        book.broken.get_or_insert(fault);
        self.ring();
    }

    pub fn fail_qp(&self, label: usize, fault: Fault) {
        let mut book = lock(&self.book);
        let mut seats = (0..=u16::MAX).zip(&mut book.seats);
        if let Some((_, seat)) =
            seats.find(|(seat, it)| Tag { seat: *seat, generation: it.generation }.label() == label)
        {
            seat.fault.get_or_insert(fault);
            self.ring();
        }
    }

    fn ring(&self) {
        if !self.alarm.swap(true, Ordering::Relaxed) {
            // Cannot fail: the counter is zero while the alarm is clear.
            let _ = rustix::io::write(&self.doorbell, &1u64.to_ne_bytes());
        }
    }

    /// Whether a [`Self::fault`] has come since the last call.
    pub fn take_alarm(&self) -> bool {
        if !self.alarm.load(Ordering::Relaxed) {
            return false;
        }
        let _book = lock(&self.book);
        self.alarm.store(false, Ordering::Relaxed);
        let _ = rustix::io::read(&self.doorbell, &mut [0; 8]);
        true
    }

    pub fn fault(&self, tag: Tag) -> Option<Fault> {
        let mut book = lock(&self.book);
        book.broken.clone().or_else(|| book.seat(tag)?.fault.clone())
    }
}

pub(super) struct Queue {
    pub cq: Arc<Cq>,
    pub ledger: Arc<Ledger>,
    pub entries: u32,
}

impl Queue {
    pub fn new(device: &Device, entries: u32) -> io::Result<Self> {
        let ledger = Arc::new(Ledger::new(entries)?);
        let cq = Arc::new(Cq::new(&device.context, entries, ledger.label())?);
        device.health.follow(&ledger);
        Ok(Self { cq, ledger, entries })
    }

    /// `None` if the queue is broken or has no room.
    pub fn rent(self: &Arc<Self>, entries: u32) -> Option<Share> {
        self.ledger.rent(entries).map(|tag| Share { queue: Arc::clone(self), tag })
    }
}

/// One QP's room in a queue. It must be dropped after that QP.
pub(super) struct Share {
    pub queue: Arc<Queue>,
    pub tag: Tag,
}

impl Drop for Share {
    fn drop(&mut self) {
        self.queue.ledger.leave(self.tag);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_gives_back_its_tag_and_its_work() {
        let tag = Tag { seat: 0xfffe, generation: 0x8001 };
        for work in [Work::Receive { buffer: u16::MAX }, Work::Send { frees: 0 }, Work::Send { frees: 32 }] {
            assert_eq!(Work::of(work.id(tag)), (tag, work));
        }
    }

    #[test]
    fn a_share_is_let_again_only_after_a_whole_pass_that_began_after_it_left() {
        let ledger = Ledger::new(100).unwrap();
        let (first, second) = (ledger.rent(50).unwrap(), ledger.rent(50).unwrap());
        ledger.leave(first);
        assert!(ledger.start_draining());
        ledger.leave(second);
        assert_eq!(ledger.rent(1), None);
        ledger.drained();
        assert_eq!(ledger.rent(51), None);
        let next = ledger.rent(50).unwrap();
        assert!(next.seat == first.seat && next != first);
    }

    #[test]
    fn early_entries_wait_for_their_connection_and_stale_ones_are_dropped() {
        let ledger = Ledger::new(100).unwrap();
        let tag = ledger.rent(10).unwrap();
        let entry = |len| Entry { len, ..Entry::default() };
        ledger.stray(tag, entry(1));
        ledger.stray(Tag { generation: tag.generation + 1, ..tag }, entry(2));
        ledger.stray(tag, entry(3));
        assert_eq!(ledger.adopt(tag), [entry(1), entry(3)]);
    }

    #[test]
    fn a_fault_reaches_only_its_qp_unless_the_queue_broke() {
        let ledger = Ledger::new(100).unwrap();
        let (hit, other) = (ledger.rent(10).unwrap(), ledger.rent(10).unwrap());
        ledger.fail_qp(hit.label(), Fault::transient("qp"));
        assert!(ledger.take_alarm() && !ledger.take_alarm());
        assert_eq!((ledger.fault(hit), ledger.fault(other)), (Some(Fault::transient("qp")), None));

        ledger.fail_all(Fault::transient("queue"));
        assert_eq!((ledger.fault(other), ledger.rent(1)), (Some(Fault::transient("queue")), None));
    }
}
