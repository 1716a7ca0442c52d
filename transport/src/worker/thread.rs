//! The worker's loop: serve every member in turn, spin briefly, then sleep.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use laneway_ipc::descriptor::Descriptor;
use laneway_ipc::ring::{Bell, Rings};
use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};
use tokio::sync::mpsc::UnboundedSender;

use super::{Lease, Mail, Mailbox, Settings};
use crate::engine::{Command, Engine, Report};
use crate::poller::{Poller, Source};
use crate::providers::Providers;

/// Descriptors taken from one member before the next has its turn.
const BATCH: usize = 256;
/// Enough batches to empty a ring.
const FINAL_BATCHES: usize = 16;
/// Nothing signals room in a full ring, so it is looked at this often.
const BACKED_UP_POLL: Duration = Duration::from_millis(1);

/// Work that may block: destroying queue pairs, and unmapping.
type Chore = Box<dyn FnOnce() + Send>;

pub(super) fn spawn(
    name: &str,
    settings: Settings,
    mailbox: Arc<Mailbox>,
    mail: mpsc::Receiver<(u16, Mail)>,
) -> io::Result<()> {
    let epoll = Arc::new(epoll::create(CreateFlags::CLOEXEC)?);
    epoll::add(&epoll, &mailbox.wake, EventData::new_u64(0), EventFlags::IN)?;
    let (reaper, chores) = mpsc::channel::<Chore>();
    let thread = |name: String| std::thread::Builder::new().name(name);
    thread(format!("{name}-reaper")).spawn(move || chores.into_iter().for_each(|chore| chore()))?;
    let worker = Thread { settings, mailbox, mail, epoll, reaper, members: Vec::new() };
    thread(name.into()).spawn(move || {
        // A worker that is gone would leave its members hanging. A restarted agent does not.
        let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| worker.run()));
        std::process::abort();
    })?;
    Ok(())
}

struct Member {
    engine: Engine<Providers>,
    rings: Rings,
    bell: Bell,
    poller: Poller,
    reports: UnboundedSender<Report>,
}

impl Member {
    /// True if there was anything to do.
    fn step(&mut self, now: Instant) -> bool {
        let busy = self.take_descriptors(now) | self.engine.step(now);
        for descriptor in self.engine.descriptors() {
            // What has not reached the ring counts as lost, which bounds the backlog of a stopped member.
            if let Descriptor::Down { link } = descriptor {
                self.rings.purge(link);
            }
            self.rings.push(descriptor);
        }
        match self.rings.flush() {
            Ok(true) => self.bell.ring(),
            Ok(false) => {}
            Err(corrupt) => self.engine.expel(corrupt.to_string()),
        }
        for report in self.engine.reports() {
            if let Report::Detached { link } = report {
                self.rings.purge(link);
            }
            let _ = self.reports.send(report);
        }
        busy || self.engine.wires().has_pending()
    }

    fn take_descriptors(&mut self, now: Instant) -> bool {
        for taken in 0..BATCH {
            match self.rings.pop() {
                _ if self.engine.is_expelled() => return false,
                Ok(Some(descriptor)) => self.engine.submit(descriptor, now),
                Ok(None) => return taken > 0,
                Err(corrupt) => self.engine.expel(corrupt.to_string()),
            }
        }
        true
    }

    fn deadline(&self, now: Instant) -> Option<Instant> {
        if self.rings.is_backed_up() { Some(now + BACKED_UP_POLL) } else { self.engine.deadline() }
    }
}

struct Thread {
    settings: Settings,
    mailbox: Arc<Mailbox>,
    mail: mpsc::Receiver<(u16, Mail)>,
    epoll: Arc<OwnedFd>,
    reaper: mpsc::Sender<Chore>,
    /// By seat.
    members: Vec<Option<Box<Member>>>,
}

impl Thread {
    fn run(mut self) {
        let mut events = Vec::with_capacity(256);
        let mut last_busy = Instant::now();
        loop {
            let now = Instant::now();
            if self.mailbox.flag.load(Ordering::Relaxed) && self.mailbox.flag.swap(false, Ordering::Acquire) {
                while let Ok((seat, mail)) = self.mail.try_recv() {
                    self.open_mail(seat, mail, now);
                }
            }
            if self.step(now) {
                last_busy = now;
            }
            if now - last_busy >= self.settings.spin {
                self.sleep(&mut events);
            } else if self.members.iter_mut().flatten().any(|member| member.engine.wires().has_sockets()) {
                self.wait(&mut events, Some(Duration::ZERO));
            }
        }
    }

    fn step(&mut self, now: Instant) -> bool {
        self.members.iter_mut().flatten().fold(false, |busy, member| busy | member.step(now))
    }

    /// Asks to be woken, looks once more, and sleeps if there is still nothing.
    fn sleep(&mut self, events: &mut Vec<Event>) {
        for member in self.members.iter_mut().flatten() {
            member.rings.doze();
            member.engine.wires().arm();
        }
        let now = Instant::now();
        let deadline = match self.step(now) {
            true => Some(now),
            false => self.members.iter().flatten().filter_map(|member| member.deadline(now)).min(),
        };
        self.wait(events, deadline.map(|deadline| deadline.saturating_duration_since(now)));
        self.members.iter().flatten().for_each(|member| member.rings.rouse());
    }

    fn wait(&mut self, events: &mut Vec<Event>, timeout: Option<Duration>) {
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        // It fails only when a signal interrupts it.
        let _ = epoll::wait(&self.epoll, spare_capacity(events), timeout.as_ref());
        for Event { data, flags, .. } in events.drain(..) {
            let Some((seat, source)) = Poller::source(data.u64()) else {
                let _ = rustix::io::read(&self.mailbox.wake, &mut [0; 8]);
                continue;
            };
            let Some(Some(member)) = self.members.get_mut(usize::from(seat)) else { continue };
            if source == Source::Bell && !member.bell.silence() {
                member.poller.unwatch(member.bell.as_fd());
            }
            member.engine.wires().ready(source, flags);
        }
    }

    fn open_mail(&mut self, seat: u16, mail: Mail, now: Instant) {
        let index = usize::from(seat);
        if self.members.len() <= index {
            self.members.resize_with(index + 1, || None);
        }
        match (mail, &mut self.members[index]) {
            (Mail::Seat { rings, bell, reports, lease }, _) => {
                self.members[index] = Some(Box::new(self.seat(rings, bell, reports, lease, now)));
            }
            (Mail::Command(command), Some(member)) => {
                // The member's last replies go out ahead of the news that it has left.
                if let Command::Leave = command {
                    (0..FINAL_BATCHES).take_while(|_| member.take_descriptors(now)).for_each(drop);
                }
                member.engine.command(command, now);
            }
            (Mail::Reaped(id), Some(member)) => member.engine.wires().reaped(id),
            (Mail::Unseat, member) => {
                let member = member.take();
                let _ = self.reaper.send(Box::new(move || drop(member)));
            }
            (Mail::Command(_) | Mail::Reaped(_), None) => {}
        }
    }

    fn seat(
        &self,
        rings: Rings,
        bell: Bell,
        reports: UnboundedSender<Report>,
        lease: Arc<Lease>,
        now: Instant,
    ) -> Member {
        let poller = Poller { epoll: self.epoll.clone(), seat: lease.seat };
        let reaper = self.reaper.clone();
        let reap = move |id, wire: Box<dyn Send>| {
            let lease = lease.clone();
            let _ = reaper.send(Box::new(move || {
                drop(wire);
                lease.post(Mail::Reaped(id));
            }));
        };
        let mut engine = Engine::new(Providers::new(poller.clone(), Box::new(reap)), self.settings.timing, now);
        if let Err(error) = poller.watch(bell.as_fd(), Source::Bell, EventFlags::IN) {
            engine.expel(format!("its bell cannot be watched: {error}"));
        }
        Member { engine, rings, bell, poller, reports }
    }
}
