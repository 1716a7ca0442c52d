//! The worker's loop. It polls the members that have had work lately, and sleeps when there are none.
//!
//! An idle member costs nothing until its doorbell, a connection, a message or its timer wakes it.

use std::collections::BTreeSet;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use laneway_engine::{Command, Engine, Report, Timing, idle_ping_interval};
use laneway_ipc::Spin;
use laneway_ipc::ring::{Doorbell, Rings};
use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};
use tokio::sync::mpsc::UnboundedSender;

use super::helper_threads::HelperThreads;
use super::mailbox::{Mailbox, MemberSender, Messages, WorkerMsg};
use super::member::Member;
use crate::poller::{MemberIndex, Poller, Source};
use crate::providers::{Connection, Providers};

/// While some members keep the worker busy, it asks the kernel about the others this often.
const EPOLL_INTERVAL: Duration = Duration::from_micros(20);
/// Reading the clock is a third of a pass that finds nothing and makes no system call, so this many share a reading.
const PASSES_PER_CLOCK_READING: u8 = 8;
/// So many messages are handled before the members are served again.
const MESSAGES_PER_PASS: usize = 256;
/// How many events are taken without an allocation.
const USUAL_EVENTS: usize = 128;

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub timing: Timing,
    pub spin: Spin,
    /// Whether to time the stages of each call.
    pub profile: bool,
}

pub struct EventLoop {
    settings: Settings,
    mailbox: Arc<Mailbox>,
    messages: Messages,
    helpers: HelperThreads,
    epoll: Arc<OwnedFd>,
    next_epoll: Instant,
    /// The time to use for the next pass, if the last took next to none.
    cached_now: Option<Instant>,
    idle_passes: u8,
    /// By [`MemberIndex`].
    members: Vec<Option<Box<Member>>>,
    member_count: usize,
    /// The lanes of all members together, which share one budget of idle pings.
    lanes: usize,
    awake: Vec<MemberIndex>,
    timers: BTreeSet<(Instant, MemberIndex)>,
}

impl EventLoop {
    pub(super) fn new(name: &str, settings: Settings, mailbox: Arc<Mailbox>, messages: Messages) -> io::Result<Self> {
        let epoll = Arc::new(epoll::create(CreateFlags::CLOEXEC)?);
        epoll::add(&epoll, mailbox.wakeup(), EventData::new_u64(0), EventFlags::IN)?;
        Ok(Self {
            settings,
            mailbox,
            messages,
            helpers: HelperThreads::spawn(name)?,
            epoll,
            next_epoll: Instant::now(),
            cached_now: None,
            idle_passes: 0,
            members: Vec::new(),
            member_count: 0,
            lanes: 0,
            awake: Vec::new(),
            timers: BTreeSet::new(),
        })
    }

    /// Makes one pass: serves each member that is awake once, or sleeps until one wakes.
    pub fn run_once(&mut self) {
        let now = self.cached_now.take().unwrap_or_else(Instant::now);
        if self.mailbox.take_signal() {
            self.handle_messages(now);
        }
        while let Some(&(time, index)) = self.timers.first()
            && time <= now
        {
            self.timers.pop_first();
            self.wake(index);
        }

        let spin = &self.settings.spin;
        let mut busy = false;
        let mut has_sockets = false;
        let mut any_fell_asleep = false;
        for &index in &self.awake {
            let Some(member) = self.members[index.get()].as_deref_mut() else { continue };
            let worked = member.step(now);
            member.awake =
                worked || spin.goes_on(member.active.max(member.engine.last_bulk()), now) || !member.arm(now);
            if member.awake {
                // A transfer can keep the worker busy for seconds. A thread that yields to it then waits out a whole
                // time slice, while a sleeper that is woken gets the core at once.
                if spin.yields && member.engine.last_bulk_beside_calls() == Some(now) {
                    spin.rest(now);
                    member.rings.ask_to_rest();
                }
                busy = busy || worked;
                has_sockets = has_sockets || member.engine.provider().has_sockets();
            } else {
                set_timer(&mut self.timers, index, member, now);
                any_fell_asleep = true;
            }
        }
        if any_fell_asleep {
            self.awake.retain(|index| self.members[index.get()].as_ref().is_some_and(|member| member.awake));
        }

        if self.awake.is_empty() {
            self.sleep(now);
            return;
        }
        if !busy {
            spin.relax();
        }
        if !busy && !has_sockets && !spin.yields {
            self.idle_passes = self.idle_passes.wrapping_add(1);
            if !self.idle_passes.is_multiple_of(PASSES_PER_CLOCK_READING) {
                self.cached_now = Some(now);
            }
        }
        if has_sockets || (self.awake.len() < self.member_count && now >= self.next_epoll) {
            self.next_epoll = now + EPOLL_INTERVAL;
            self.wait(Some(Duration::ZERO));
        }
    }

    fn wake(&mut self, index: MemberIndex) {
        if let Some(Some(member)) = self.members.get_mut(index.get())
            && !member.awake
        {
            member.awake = true;
            member.rings.disarm();
            self.awake.push(index);
        }
    }

    #[inline(never)]
    fn sleep(&mut self, now: Instant) {
        if self.mailbox.begin_sleep() {
            self.wait(self.timers.first().map(|(time, _)| time.saturating_duration_since(now)));
        }
        self.mailbox.end_sleep();
    }

    #[inline(never)]
    fn wait(&mut self, timeout: Option<Duration>) {
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        let mut buffer = [MaybeUninit::uninit(); USUAL_EVENTS];
        // It fails only when a signal interrupts it.
        let Ok((events, _)) = epoll::wait(&self.epoll, &mut buffer, timeout.as_ref()) else { return };
        self.on_events(events);
        if events.len() == USUAL_EVENTS {
            // The next pass must see all that has come, or it would judge lanes whose answers are waiting here.
            let mut events = Vec::with_capacity(self.lanes + self.member_count + USUAL_EVENTS);
            let _ = epoll::wait(&self.epoll, spare_capacity(&mut events), Some(&Timespec::default()));
            self.on_events(&events);
        }
    }

    fn on_events(&mut self, events: &[Event]) {
        for &Event { data, flags, .. } in events {
            let Some((index, source)) = Poller::source(data.u64()) else {
                self.mailbox.clear_wakeup();
                continue;
            };
            let Some(Some(member)) = self.members.get_mut(index.get()) else { continue };
            if source == Source::Doorbell && !member.doorbell.drain() {
                member.poller.unwatch(member.doorbell.as_fd());
            }
            member.engine.provider().ready(source, flags);
            self.wake(index);
        }
    }

    #[inline(never)]
    fn handle_messages(&mut self, now: Instant) {
        let interval_before = idle_ping_interval(self.lanes);
        for left in (0..MESSAGES_PER_PASS).rev() {
            let Ok((index, message)) = self.messages.try_recv() else { break };
            self.handle(index, message, interval_before, now);
            self.wake(index);
            if left == 0 {
                self.mailbox.keep_signal();
            }
        }
        let interval = idle_ping_interval(self.lanes);
        if interval != interval_before {
            for member in self.members.iter_mut().flatten() {
                member.engine.set_idle_ping_interval(interval);
            }
        }
    }

    fn handle(&mut self, index: MemberIndex, message: WorkerMsg, ping_interval: Duration, now: Instant) {
        if self.members.len() <= index.get() {
            self.members.resize_with(index.get() + 1, || None);
        }
        match (message, &mut self.members[index.get()]) {
            (WorkerMsg::Attach { rings, doorbell, reports, sender }, _) => {
                let mut member = self.new_member(rings, doorbell, reports, sender, now);
                member.engine.set_idle_ping_interval(ping_interval);
                self.members[index.get()] = Some(Box::new(member));
                self.member_count += 1;
            }
            (WorkerMsg::Command(command), Some(member)) => {
                self.lanes -= member.engine.lanes();
                run_command(member, command, &self.helpers, now);
                self.lanes += member.engine.lanes();
            }
            #[cfg(feature = "verbs")]
            (WorkerMsg::RegisterAhead(plan), Some(member)) => member.engine.provider().register_ahead(plan),
            #[cfg(feature = "verbs")]
            (WorkerMsg::RegisterAhead(plan), None) => self.helpers.discard(plan),
            (WorkerMsg::Distances(block, distances), Some(member)) => {
                member.engine.provider().set_distances(block, distances);
            }
            (WorkerMsg::Fenced(id), Some(member)) => member.engine.provider().on_fenced(id),
            (WorkerMsg::ReadStats(sender), Some(member)) => {
                let _ = sender.send((member.engine.stats(), member.profile.as_ref().map(|profile| profile.stages)));
            }
            (WorkerMsg::Detach(detached), member) => {
                let member = member.take();
                if let Some(member) = &member {
                    self.forget(index, member);
                }
                // The fence thread may still hold connections of this member's.
                self.helpers.discard_after_fences((member, detached));
            }
            (WorkerMsg::Command(command), None) => self.helpers.discard(command),
            (WorkerMsg::CatchUp(sender), _) => drop(sender),
            (WorkerMsg::Distances(..) | WorkerMsg::Fenced(_) | WorkerMsg::ReadStats(_), None)
            | (WorkerMsg::Wake, _) => {}
        }
    }

    fn new_member(
        &self,
        rings: Rings,
        doorbell: Doorbell,
        reports: UnboundedSender<Report>,
        sender: Arc<MemberSender>,
        now: Instant,
    ) -> Member {
        let poller = Poller { epoll: self.epoll.clone(), member: sender.index() };
        let spawn_fence = self.helpers.fences_for(sender.clone());
        let tasks = self.helpers.tasks_for(sender.clone());
        let wake = Box::new(move || sender.send(WorkerMsg::Wake));
        let mut engine =
            Engine::new(Providers::new(poller.clone(), spawn_fence, tasks, wake), self.settings.timing, now);
        if let Err(error) = poller.watch(doorbell.as_fd(), Source::Doorbell, EventFlags::IN) {
            engine.expel(format!("its doorbell cannot be watched: {error}"));
        }
        let mut profile = None;
        if self.settings.profile {
            rings.ask_for_stamps();
            profile = Some(Box::default());
        }
        Member { engine, rings, doorbell, poller, reports, profile, active: now, awake: false, timer: None }
    }

    fn forget(&mut self, index: MemberIndex, member: &Member) {
        self.member_count -= 1;
        self.lanes -= member.engine.lanes();
        if member.awake {
            self.awake.retain(|&other| other != index);
        }
        if let Some(time) = member.timer {
            self.timers.remove(&(time, index));
        }
    }
}

fn run_command(member: &mut Member, command: Command<Connection>, helpers: &HelperThreads, now: Instant) {
    // The member's last replies go out ahead of the news that it has left.
    if let Command::Leave = command {
        member.take_last_descriptors(now);
    }
    // Unmapping a large block takes a while, so the engine must not hold its last reference.
    let (id, block) = match &command {
        Command::DropBlock { id } => (Some(*id), member.engine.block(*id)),
        Command::AddBlock { id, block } => (Some(*id), block.clone().ok()),
        _ => (None, None),
    };
    member.engine.command(command, now);
    let kept = id.and_then(|id| member.engine.block(id));
    if let Some(block) = block.filter(|block| kept.is_none_or(|kept| !Arc::ptr_eq(&kept, block))) {
        helpers.discard(block);
    }
}

/// Has a member that is going to sleep woken at its deadline.
#[inline(never)]
fn set_timer(timers: &mut BTreeSet<(Instant, MemberIndex)>, index: MemberIndex, member: &mut Member, now: Instant) {
    let deadline = member.deadline(now);
    // A timer whose time has passed has been taken from the set, and must go back in.
    if deadline == member.timer && deadline.is_none_or(|time| time > now) {
        return;
    }
    if let Some(time) = member.timer {
        timers.remove(&(time, index));
    }
    if let Some(time) = deadline {
        timers.insert((time, index));
    }
    member.timer = deadline;
}
