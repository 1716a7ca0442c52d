//! A worker thread, as the control side sees it.
//!
//! One worker owns a member's rings, links and connections, so the path of a message
//! takes no lock. The control side reaches it only by mail.

mod member;
mod profile;
#[cfg(test)]
mod tests;
mod thread;

use std::collections::BTreeSet;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak, mpsc};

use laneway_engine::{Command, ConnectionId, Report, Stats, Timing};
use laneway_ipc::Spin;
use laneway_ipc::ring::{Doorbell, Rings};
use rustix::event::{EventfdFlags, eventfd};
use rustix::thread::{CpuSet, sched_setaffinity};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::oneshot;

pub use self::profile::{CallStage, CallStages};
pub use self::thread::EventLoop;
use crate::providers::Connection;

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub timing: Timing,
    pub spin: Spin,
    /// Whether to time the stages of each call.
    pub profile: bool,
}

enum Mail {
    Seat {
        rings: Rings,
        doorbell: Doorbell,
        reports: UnboundedSender<Report>,
        lease: Arc<Lease>,
    },
    Command(Command<Connection>),
    Reaped(ConnectionId),
    /// An errand has been run, or a local connection has brought something.
    Wake,
    Read(oneshot::Sender<(Stats, Option<CallStages>)>),
    /// The sender is dropped once the member's connections are.
    Unseat(Option<oneshot::Sender<()>>),
}

struct Mailbox {
    sender: mpsc::Sender<(u16, Mail)>,
    /// Lets a spinning worker look for mail without a system call.
    flag: AtomicBool,
    asleep: AtomicBool,
    wake: OwnedFd,
    taken: Mutex<BTreeSet<u16>>,
}

impl Mailbox {
    fn taken(&self) -> MutexGuard<'_, BTreeSet<u16>> {
        self.taken.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Keeps a seat's number from being given out while any mail for it can be sent.
struct Lease {
    seat: u16,
    mailbox: Arc<Mailbox>,
}

impl Lease {
    fn post(&self, mail: Mail) {
        let _ = self.mailbox.sender.send((self.seat, mail));
        self.mailbox.flag.store(true, Ordering::SeqCst);
        if self.mailbox.asleep.load(Ordering::SeqCst) {
            let _ = rustix::io::write(&self.mailbox.wake, &1u64.to_ne_bytes());
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.mailbox.taken().remove(&self.seat);
    }
}

/// Confines the calling thread to one processor.
pub fn pin_to(cpu: usize) -> io::Result<()> {
    let mut cpus = CpuSet::new();
    if cpu < CpuSet::MAX_CPU {
        cpus.set(cpu);
    }
    Ok(sched_setaffinity(None, &cpus)?)
}

/// Its threads run until the process ends.
#[derive(Clone)]
pub struct Worker(Arc<Mailbox>);

impl Worker {
    /// With `cpu`, the worker runs only there. Its helpers run anywhere.
    pub fn spawn(name: &str, settings: Settings, cpu: Option<usize>) -> io::Result<Self> {
        let ((worker, mut turns), (started, start)) = (Self::new(name, settings)?, mpsc::channel());
        std::thread::Builder::new().name(name.into()).spawn(move || {
            let _ = started.send(cpu.map_or(Ok(()), pin_to));
            // A worker that is gone would leave its members hanging. A restarted agent does not.
            let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
                loop {
                    turns.run_once();
                }
            }));
            std::process::abort();
        })?;
        start.recv().map_err(io::Error::other)?.map(|()| worker)
    }

    /// One that works only while its loop is turned.
    pub fn new(name: &str, settings: Settings) -> io::Result<(Self, EventLoop)> {
        let (sender, receiver) = mpsc::channel();
        let wake = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let (flag, asleep, taken) = Default::default();
        let mailbox = Arc::new(Mailbox { sender, flag, asleep, wake, taken });
        Ok((Self(mailbox.clone()), EventLoop::new(name, settings, mailbox, receiver)?))
    }

    /// How many members it serves.
    pub fn load(&self) -> usize {
        self.0.taken().len()
    }

    /// Starts serving a member. `None` if every seat is taken.
    pub fn attach(&self, rings: Rings, doorbell: Doorbell) -> Option<(MemberHandle, UnboundedReceiver<Report>)> {
        let mut taken = self.0.taken();
        let seat = (0..=u16::MAX).find(|&seat| taken.insert(seat))?;
        drop(taken);
        let lease = Arc::new(Lease { seat, mailbox: self.0.clone() });
        let (reports, receiver) = unbounded_channel();
        lease.post(Mail::Seat { rings, doorbell, reports, lease: lease.clone() });
        Some((MemberHandle(lease), receiver))
    }
}

/// A member's place at a worker. Dropping it fences all the member's lanes.
pub struct MemberHandle(Arc<Lease>);

impl MemberHandle {
    pub fn command(&self, command: Command<Connection>) {
        self.0.post(Mail::Command(command));
    }

    pub fn stats_handle(&self) -> StatsHandle {
        StatsHandle(Arc::downgrade(&self.0))
    }

    /// Like dropping it, but ends only when nothing can touch the member's memory.
    pub async fn detach(self) {
        let (sender, vacated) = oneshot::channel();
        self.0.post(Mail::Unseat(Some(sender)));
        let _ = vacated.await;
    }
}

impl Drop for MemberHandle {
    fn drop(&mut self) {
        self.0.post(Mail::Unseat(None));
    }
}

/// Reads a member's engine, at no cost to it between readings.
#[derive(Clone)]
pub struct StatsHandle(Weak<Lease>);

impl StatsHandle {
    /// `None` once the member has gone.
    pub async fn read(&self) -> Option<(Stats, Option<CallStages>)> {
        let (sender, readings) = oneshot::channel();
        self.0.upgrade()?.post(Mail::Read(sender));
        readings.await.ok()
    }
}
