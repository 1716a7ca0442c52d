//! The thread that hears a device's asynchronous events.
//!
//! Those of a port or the device go to the agent. Those of a completion queue or a queue pair go to
//! the completion queue's [`CqReservations`], which wake the worker. The thread holds nothing that was
//! made on the device, so it never waits for an acknowledgement of its own.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, Weak};
use std::thread::{self, JoinHandle};

use laneway_engine::Fault;
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

use super::context::{AsyncEvent, Context};
use super::cq_reservations::CqReservations;
use crate::sync::lock;

/// How often to look whether the device is being removed.
const REMOVAL_CHECK: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };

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
pub(super) struct Health(Mutex<HealthState>);

#[derive(Default)]
struct HealthState {
    cqs: Vec<Weak<CqReservations>>,
    fatal: Option<Fault>,
}

impl Health {
    pub fn is_dead(&self) -> bool {
        lock(&self.0).fatal.is_some()
    }

    pub fn add_cq(&self, reservations: &Arc<CqReservations>) {
        let mut state = lock(&self.0);
        state.cqs.retain(|reservations| reservations.strong_count() > 0);
        state.cqs.push(Arc::downgrade(reservations));
        if let Some(fault) = &state.fatal {
            reservations.fail_all(fault.clone());
        }
    }

    fn reservations(&self, label: usize) -> Option<Arc<CqReservations>> {
        lock(&self.0).cqs.iter().filter_map(Weak::upgrade).find(|reservations| reservations.label() == label)
    }

    fn fail_device(&self, fault: Fault) {
        let mut state = lock(&self.0);
        for reservations in state.cqs.iter().filter_map(Weak::upgrade) {
            reservations.fail_all(fault.clone());
        }
        state.fatal = Some(fault);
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
                health.fail_device(Fault::transient(format!("{}: {what}", context.name)));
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
        rustix::io::retry_on_intr(|| poll(&mut ready, Some(&REMOVAL_CHECK)))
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
        match context.take_event(|async_event| heard = Some(pass_on(async_event, health))) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock && ready[1].revents() == PollFlags::IN => {}
            result => result.map_err(|error| format!("cannot read the device's events: {error}"))?,
        }
        match heard {
            Some(AsyncEvent::Port { port, what }) => tell(Some(port), what),
            Some(AsyncEvent::Fatal) => return Err("the device failed or was removed: see the kernel log".into()),
            _ => {}
        }
    }
}

/// Does what must be done before the acknowledgement, while the labels still hold.
fn pass_on(async_event: AsyncEvent, health: &Health) -> AsyncEvent {
    match async_event {
        AsyncEvent::Qp { cq, qp, what } if let Some(reservations) = health.reservations(cq) => {
            reservations.fail_qp(qp, Fault::transient(what));
        }
        AsyncEvent::CqError { cq } if let Some(reservations) = health.reservations(cq) => {
            reservations.fail_all(Fault::transient("the completion queue overran or failed: see the kernel log"));
        }
        _ => {}
    }
    async_event
}
