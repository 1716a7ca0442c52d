//! The thread that hears a device's asynchronous events.
//!
//! Those of a port or the device go to the agent. Those of a queue or a QP go to
//! the queue's ledger, which wakes the worker. The thread holds nothing that was
//! made on the device, so it never waits for an acknowledgement of its own.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, Weak};
use std::thread::{self, JoinHandle};

use laneway_engine::Fault;
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

use super::context::{Context, Happening};
use super::lock;
use super::queue::Ledger;

/// How often to look whether the device is being removed.
const PATROL: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };

/// A change to a device or to one of its ports.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Event {
    pub device: String,
    pub port: Option<u8>,
    pub what: String,
}

pub(super) type OnEvent = Arc<dyn Fn(Event) + Send + Sync>;

/// Whether a device still works, and whom to tell when it does not.
#[derive(Default)]
pub(super) struct Health(Mutex<Followers>);

#[derive(Default)]
struct Followers {
    ledgers: Vec<Weak<Ledger>>,
    death: Option<Fault>,
}

impl Health {
    pub fn is_dead(&self) -> bool {
        lock(&self.0).death.is_some()
    }

    pub fn follow(&self, ledger: &Arc<Ledger>) {
        let mut followers = lock(&self.0);
        followers.ledgers.retain(|ledger| ledger.strong_count() > 0);
        followers.ledgers.push(Arc::downgrade(ledger));
        if let Some(fault) = &followers.death {
            ledger.fail_all(fault.clone());
        }
    }

    fn ledger(&self, label: usize) -> Option<Arc<Ledger>> {
        lock(&self.0).ledgers.iter().filter_map(Weak::upgrade).find(|ledger| ledger.label() == label)
    }

    fn die(&self, fault: Fault) {
        let mut followers = lock(&self.0);
        followers.ledgers.iter().filter_map(Weak::upgrade).for_each(|ledger| ledger.fail_all(fault.clone()));
        followers.death = Some(fault);
    }
}

/// Stops the thread when dropped.
pub(super) struct EventThread {
    stop: Arc<OwnedFd>,
    thread: Option<JoinHandle<()>>,
}

impl EventThread {
    pub fn start(context: Arc<Context>, health: Arc<Health>, on_event: OnEvent) -> io::Result<Self> {
        let stop = Arc::new(eventfd(0, EventfdFlags::CLOEXEC)?);
        let stopped = Arc::clone(&stop);
        let thread = thread::Builder::new().name("verbs-events".into()).spawn(move || {
            let tell = |port, what: &str| on_event(Event { device: context.name.clone(), port, what: what.into() });
            if let Err(what) = listen(&context, &health, &stopped, &tell) {
                health.die(Fault::transient(format!("{}: {what}", context.name)));
                tell(None, &what);
            }
        })?;
        Ok(Self { stop, thread: Some(thread) })
    }
}

impl Drop for EventThread {
    fn drop(&mut self) {
        // Cannot fail: this is the only write to the counter.
        let _ = rustix::io::write(&self.stop, &1u64.to_ne_bytes());
        // The agent's callback may be what dropped the device's last user.
        if let Some(thread) = self.thread.take().filter(|thread| thread.thread().id() != thread::current().id()) {
            let _ = thread.join();
        }
    }
}

/// Runs until it is stopped, or fails with what became of the device.
fn listen(context: &Context, health: &Health, stop: &OwnedFd, tell: &dyn Fn(Option<u8>, &str)) -> Result<(), String> {
    let events = context.events();
    loop {
        let mut ready = [PollFd::new(stop, PollFlags::IN), PollFd::new(&events, PollFlags::IN)];
        rustix::io::retry_on_intr(|| poll(&mut ready, Some(&PATROL)))
            .map_err(|error| format!("cannot wait for the device's events: {error}"))?;
        if !ready[0].revents().is_empty() {
            return Ok(());
        }
        if context.has_vanished() {
            return Err("the device was removed".into());
        }
        if ready[1].revents().is_empty() {
            continue;
        }
        let mut heard = None;
        match context.take_event(|happening| heard = Some(pass_on(happening, health))) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock && ready[1].revents() == PollFlags::IN => {}
            result => result.map_err(|error| format!("cannot read the device's events: {error}"))?,
        }
        match heard {
            Some(Happening::Port { port, what }) => tell(Some(port), what),
            Some(Happening::Fatal) => return Err("the device failed or was removed: see the kernel log".into()),
            _ => {}
        }
    }
}

/// Does what must be done before the acknowledgement, while the labels still hold.
fn pass_on(happening: Happening, health: &Health) -> Happening {
    match happening {
        Happening::Qp { cq, qp, what } if let Some(ledger) = health.ledger(cq) => {
            ledger.fail_qp(qp, Fault::transient(what));
        }
        Happening::CqError { cq } if let Some(ledger) = health.ledger(cq) => {
            ledger.fail_all(Fault::transient("the completion queue overran or failed: see the kernel log"));
        }
        _ => {}
    }
    happening
}
