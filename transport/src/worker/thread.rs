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
use crate::providers::{Helpers, Job, Providers, Sever};

/// Descriptors taken from one member before the next has its turn.
const BATCH: usize = 256;
/// Enough batches to empty a ring.
const FINAL_BATCHES: usize = 16;
/// Nothing signals room in a full ring, so it is looked at this often.
const BACKED_UP_POLL: Duration = Duration::from_millis(1);

/// A member with this much that it has not read is not listened to until it reads.
const MAX_BACKLOG: usize = 1 << 16;

/// A thread that runs jobs in order.
fn helper(name: String) -> io::Result<mpsc::Sender<Job>> {
    let (sender, jobs) = mpsc::channel::<Job>();
    std::thread::Builder::new().name(name).spawn(move || jobs.into_iter().for_each(|job| job()))?;
    Ok(sender)
}

pub(super) fn spawn(
    name: &str,
    settings: Settings,
    mailbox: Arc<Mailbox>,
    mail: mpsc::Receiver<(u16, Mail)>,
) -> io::Result<()> {
    let epoll = Arc::new(epoll::create(CreateFlags::CLOEXEC)?);
    epoll::add(&epoll, &mailbox.wake, EventData::new_u64(0), EventFlags::IN)?;
    // Two, so that a fence never waits behind the registration of a gigabyte.
    let (reaper, errands) = (helper(format!("{name}-reaper"))?, helper(format!("{name}-errands"))?);
    let worker = Thread { settings, mailbox, mail, epoll, reaper, errands, members: Vec::new() };
    std::thread::Builder::new().name(name.into()).spawn(move || {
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
                self.rings.purge(|it| match *it {
                    Descriptor::Turn { link: of, .. }
                    | Descriptor::Up { link: of, .. }
                    | Descriptor::Down { link: of } => of == link,
                    _ => false,
                });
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
                self.rings.purge(|it| it.link() == Some(link));
            }
            let _ = self.reports.send(report);
        }
        busy || self.engine.wires().has_pending()
    }

    fn take_descriptors(&mut self, now: Instant) -> bool {
        if self.rings.backlog() > MAX_BACKLOG {
            return false;
        }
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
    reaper: mpsc::Sender<Job>,
    errands: mpsc::Sender<Job>,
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
                // Unmapping a large block takes a while.
                let dropped = if let Command::DropBlock { id } = command { member.engine.block(id) } else { None };
                member.engine.command(command, now);
                if let Some(block) = dropped {
                    let _ = self.errands.send(Box::new(move || drop(block)));
                }
            }
            (Mail::Reaped(id), Some(member)) => member.engine.wires().reaped(id),
            (Mail::Read(sender), Some(member)) => drop(sender.send(member.engine.readings())),
            (Mail::Unseat(vacated), member) => {
                // By way of the reaper, which may still have wires of this member's.
                let (member, errands) = (member.take(), self.errands.clone());
                let _ =
                    self.reaper.send(Box::new(move || drop(errands.send(Box::new(move || drop((member, vacated)))))));
            }
            (Mail::Command(_) | Mail::Reaped(_) | Mail::Read(_), None) | (Mail::Wake, _) => {}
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
        let mut engine = Engine::new(Providers::new(poller.clone(), self.helpers(lease)), self.settings.timing, now);
        if let Err(error) = poller.watch(bell.as_fd(), Source::Bell, EventFlags::IN) {
            engine.expel(format!("its bell cannot be watched: {error}"));
        }
        Member { engine, rings, bell, poller, reports }
    }

    fn helpers(&self, lease: Arc<Lease>) -> Helpers {
        let (reaper, errands, fence_lease) = (self.reaper.clone(), self.errands.clone(), lease.clone());
        let fence = move |id, sever: Sever| {
            let (lease, errands) = (fence_lease.clone(), errands.clone());
            let _ = reaper.send(Box::new(move || {
                let rest = sever();
                lease.post(Mail::Reaped(id));
                let _ = errands.send(Box::new(move || drop(rest)));
            }));
        };
        let errands = self.errands.clone();
        let errand = move |job: Job| {
            let lease = lease.clone();
            let _ = errands.send(Box::new(move || {
                job();
                lease.post(Mail::Wake);
            }));
        };
        Helpers { fence: Box::new(fence), errand: Box::new(errand) }
    }
}
