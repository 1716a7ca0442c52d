//! The worker's loop. It polls the members that have had work lately, and sleeps when there are none.
//! An idle member costs nothing until its doorbell, a connection, mail or its alarm wakes it.

use std::collections::BTreeSet;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use laneway_engine::{Command, Engine, Report};
use laneway_ipc::ring::{Doorbell, Rings};
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};
use tokio::sync::mpsc::UnboundedSender;

use super::member::Member;
use super::{Lease, Mail, Mailbox, Settings};
use crate::poller::{Poller, Source};
use crate::providers::{Helpers, Job, Providers, Sever};

/// Enough batches to empty a ring.
const FINAL_BATCHES: usize = 16;
/// While some members keep the worker busy, it asks the kernel about the others this often.
const GLANCE: Duration = Duration::from_micros(20);
/// Reading the clock is a third of a turn that finds nothing and makes no system call, so this many share a reading.
const TURNS_PER_READING: u8 = 8;

/// A thread that runs jobs in order.
fn helper(name: String) -> io::Result<mpsc::Sender<Job>> {
    let (sender, jobs) = mpsc::channel::<Job>();
    std::thread::Builder::new().name(name).spawn(move || jobs.into_iter().for_each(|job| job()))?;
    Ok(sender)
}

pub struct EventLoop {
    settings: Settings,
    mailbox: Arc<Mailbox>,
    mail: mpsc::Receiver<(u16, Mail)>,
    epoll: Arc<OwnedFd>,
    next_glance: Instant,
    /// The time for the next turn, if the last took next to none.
    recent: Option<Instant>,
    idle_turns: u8,
    reaper: mpsc::Sender<Job>,
    errands: mpsc::Sender<Job>,
    /// By seat.
    members: Vec<Option<Box<Member>>>,
    seated: usize,
    awake: Vec<u16>,
    alarms: BTreeSet<(Instant, u16)>,
}

impl EventLoop {
    pub(super) fn new(
        name: &str,
        settings: Settings,
        mailbox: Arc<Mailbox>,
        mail: mpsc::Receiver<(u16, Mail)>,
    ) -> io::Result<Self> {
        let epoll = Arc::new(epoll::create(CreateFlags::CLOEXEC)?);
        epoll::add(&epoll, &mailbox.wake, EventData::new_u64(0), EventFlags::IN)?;
        // Two, so that a fence never waits behind the registration of a gigabyte.
        let (reaper, errands) = (helper(format!("{name}-reaper"))?, helper(format!("{name}-errands"))?);
        let next_glance = Instant::now();
        let (members, seated, awake, alarms, recent, idle_turns) = Default::default();
        Ok(Self {
            settings,
            mailbox,
            mail,
            epoll,
            next_glance,
            reaper,
            errands,
            members,
            seated,
            awake,
            alarms,
            recent,
            idle_turns,
        })
    }

    /// Serves each member that is awake once, or sleeps until one wakes.
    pub fn run_once(&mut self) {
        let (now, spin) = (self.recent.take().unwrap_or_else(Instant::now), self.settings.spin);
        if self.mailbox.flag.load(Ordering::Relaxed) && self.mailbox.flag.swap(false, Ordering::Acquire) {
            let mut recount = false;
            while let Ok((seat, mail)) = self.mail.try_recv() {
                recount |=
                    matches!(mail, Mail::Command(Command::Attach { .. } | Command::Detach { .. }) | Mail::Unseat(_));
                self.open_mail(seat, mail, now);
                self.wake(seat);
            }
            if recount {
                let lanes = self.members.iter().flatten().map(|member| member.engine.lanes()).sum();
                self.members.iter_mut().flatten().for_each(|member| member.engine.share_thread(lanes));
            }
        }
        while let Some(&(time, seat)) = self.alarms.first()
            && time <= now
        {
            self.alarms.pop_first();
            self.wake(seat);
        }

        let (mut busy, mut sockets) = (false, false);
        self.awake.retain(|&seat| {
            let Some(member) = &mut self.members[usize::from(seat)] else { return false };
            let worked = member.step(now);
            member.awake = worked || spin.goes_on(member.active.max(member.engine.moved), now) || !member.arm(now);
            if member.awake {
                // A transfer can keep the worker busy for seconds. One who yields to it then waits out a whole time
                // slice, while a sleeper that is woken gets the core at once.
                if spin.yields && member.engine.crowded == Some(now) {
                    spin.rest(now);
                    member.rings.ask_to_rest();
                }
                (busy, sockets) = (busy || worked, sockets || member.engine.provider().has_sockets());
            } else if let alarm = member.deadline(now)
                && (alarm != member.alarm || alarm.is_some_and(|time| time <= now))
            {
                std::mem::replace(&mut member.alarm, alarm).map(|time| self.alarms.remove(&(time, seat)));
                self.alarms.extend(alarm.map(|time| (time, seat)));
            }
            member.awake
        });

        if self.awake.is_empty() {
            return self.sleep(now);
        }
        if !busy {
            spin.relax();
        }
        if !busy && !sockets && !spin.yields {
            self.idle_turns = self.idle_turns.wrapping_add(1);
            self.recent = Some(now).filter(|_| !self.idle_turns.is_multiple_of(TURNS_PER_READING));
        }
        if sockets || (self.awake.len() < self.seated && now >= self.next_glance) {
            self.next_glance = now + GLANCE;
            self.wait(Some(Duration::ZERO));
        }
    }

    fn wake(&mut self, seat: u16) {
        if let Some(Some(member)) = self.members.get_mut(usize::from(seat))
            && !std::mem::replace(&mut member.awake, true)
        {
            member.rings.disarm();
            self.awake.push(seat);
        }
    }

    fn sleep(&mut self, now: Instant) {
        // Either this sees the flag of new mail, or its sender sees that we sleep.
        self.mailbox.asleep.store(true, Ordering::SeqCst);
        if !self.mailbox.flag.load(Ordering::SeqCst) {
            self.wait(self.alarms.first().map(|(time, _)| time.saturating_duration_since(now)));
        }
        self.mailbox.asleep.store(false, Ordering::Relaxed);
    }

    fn wait(&mut self, timeout: Option<Duration>) {
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        let mut room = [MaybeUninit::uninit(); 128];
        // It fails only when a signal interrupts it.
        let Ok((events, _)) = epoll::wait(&self.epoll, &mut room, timeout.as_ref()) else { return };
        for &Event { data, flags, .. } in &*events {
            let Some((seat, source)) = Poller::source(data.u64()) else {
                let _ = rustix::io::read(&self.mailbox.wake, &mut [0; 8]);
                continue;
            };
            let Some(Some(member)) = self.members.get_mut(usize::from(seat)) else { continue };
            if source == Source::Doorbell && !member.doorbell.drain() {
                member.poller.unwatch(member.doorbell.as_fd());
            }
            member.engine.provider().ready(source, flags);
            self.wake(seat);
        }
    }

    fn open_mail(&mut self, seat: u16, mail: Mail, now: Instant) {
        let index = usize::from(seat);
        if self.members.len() <= index {
            self.members.resize_with(index + 1, || None);
        }
        match (mail, &mut self.members[index]) {
            (Mail::Seat { rings, doorbell, reports, lease }, _) => {
                self.members[index] = Some(Box::new(self.seat(rings, doorbell, reports, lease, now)));
                self.seated += 1;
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
            (Mail::Reaped(id), Some(member)) => member.engine.provider().reaped(id),
            (Mail::Read(sender), Some(member)) => {
                let _ = sender.send((member.engine.stats(), member.profile.as_ref().map(|profile| profile.stages)));
            }
            (Mail::Unseat(vacated), member) => {
                // By way of the reaper, which may still have connections of this member's.
                let (member, errands) = (member.take(), self.errands.clone());
                self.seated -= usize::from(member.is_some());
                self.awake.retain(|&other| other != seat);
                let _ =
                    self.reaper.send(Box::new(move || drop(errands.send(Box::new(move || drop((member, vacated)))))));
            }
            (Mail::Command(_) | Mail::Reaped(_) | Mail::Read(_), None) | (Mail::Wake, _) => {}
        }
    }

    fn seat(
        &self,
        rings: Rings,
        doorbell: Doorbell,
        reports: UnboundedSender<Report>,
        lease: Arc<Lease>,
        now: Instant,
    ) -> Member {
        let poller = Poller { epoll: self.epoll.clone(), seat: lease.seat };
        let mut engine = Engine::new(Providers::new(poller.clone(), self.helpers(lease)), self.settings.timing, now);
        if let Err(error) = poller.watch(doorbell.as_fd(), Source::Doorbell, EventFlags::IN) {
            engine.expel(format!("its bell cannot be watched: {error}"));
        }
        let profile = self.settings.profile.then(|| {
            rings.ask_for_stamps();
            Box::default()
        });
        Member { engine, rings, doorbell, poller, reports, profile, active: now, awake: false, alarm: None }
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
        let (errands, wake_lease) = (self.errands.clone(), lease.clone());
        let wake = Box::new(move || wake_lease.post(Mail::Wake));
        let errand = move |job: Job| {
            let lease = lease.clone();
            let _ = errands.send(Box::new(move || {
                job();
                lease.post(Mail::Wake);
            }));
        };
        Helpers { fence: Box::new(fence), errand: Box::new(errand), wake }
    }
}
