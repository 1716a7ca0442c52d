//! What is behind a member's one lock: its endpoint, the rings to its agent, and all who wait for something.

use std::sync::Arc;
use std::task::{Poll, Waker};
use std::thread::Thread;
use std::time::Instant;

use laneway_ipc::ring::{Corrupt, Doorbell, Next, Rings};
use laneway_protocol::ops::Completion;
use laneway_protocol::roster::PeerEvent;
use laneway_protocol::rpc::Incoming;
use laneway_protocol::{Endpoint, Error, ErrorKind, Micros, PeerRef};
use tracing::Level;
use tracing::level_filters::LevelFilter;

use crate::blocking::{SPIN, is_nobody};
use crate::completions::Completions;
use crate::subscribers::Subscribers;

/// Nothing signals room in a full ring, so it is looked at this often.
const FULL_RING_POLL: Micros = 200;
/// While the program has read the ring this recently, the driver looks at it only this often.
const PROGRAM_POLLING: Micros = 1000;

/// The rings to the present agent.
pub(crate) struct AgentRings {
    pub rings: Rings,
    pub doorbell: Arc<Doorbell>,
}

/// How the thread that runs the member's copies stands.
pub(crate) enum CopyThread {
    Absent,
    Busy,
    Parked(Thread),
}

pub(crate) struct Locked {
    pub endpoint: Endpoint,
    pub agent: Option<AgentRings>,
    pub completions: Completions,
    pub subscribers: Subscribers,
    /// Those who wait for a request.
    servers: Vec<Waker>,
    /// To be woken once the lock is released.
    pub wakers: Vec<Waker>,
    /// When a thread of the program's last read the ring.
    polled_at: Micros,
    /// The time of the last step.
    pub stepped_at: Micros,
    /// The driver wakes by this time. Work that cannot wait so long wakes it.
    driver_timeout: Micros,
    /// Set for what the driver must see at once, whatever its timeout.
    wake_driver: bool,
    /// The driver waits for room in the socket, so further messages need not wake it.
    pub socket_is_full: bool,
    pub copy_thread: CopyThread,
    /// Lines for the log at the level INFO, which the driver passes on.
    pub news: Vec<String>,
}

/// Who must be woken after a step.
pub(crate) struct WakeUps {
    pub agent: Option<Arc<Doorbell>>,
    pub driver: bool,
    /// How the copy thread stood, if it has work.
    pub copy_thread: Option<CopyThread>,
    pub wakers: Vec<Waker>,
}

impl Locked {
    pub fn new(endpoint: Endpoint) -> Self {
        Self {
            endpoint,
            agent: None,
            completions: Completions::default(),
            subscribers: Subscribers::default(),
            servers: Vec::new(),
            wakers: Vec::new(),
            polled_at: 0,
            stepped_at: 0,
            driver_timeout: 0,
            wake_driver: false,
            socket_is_full: false,
            copy_thread: CopyThread::Absent,
            news: Vec::new(),
        }
    }

    pub fn is_closed(&self) -> bool {
        self.endpoint.membership().closed.is_some()
    }

    /// Handles what the agent has put in the ring. True if there was anything.
    pub fn read_ring(&mut self, now: Micros) -> bool {
        if self.agent.as_ref().is_some_and(|agent| agent.rings.is_asked_to_rest()) {
            SPIN.rest(Instant::now());
        }
        let mut any = false;
        while let Some(agent) = &mut self.agent {
            match agent.rings.pop_turn() {
                Next::Nothing => break,
                Next::Turn(turn) => self.endpoint.on_descriptor(turn, now),
                Next::Other => match agent.rings.pop() {
                    Ok(descriptor) => descriptor.into_iter().for_each(|it| self.endpoint.on_descriptor(it, now)),
                    Err(corrupt) => self.fail(corrupt, now),
                },
            }
            any = true;
        }
        if any {
            self.settle(now);
        }
        any
    }

    /// Polls after reading the ring, which saves waiting for the driver to do so. For one who will sleep, it has
    /// the agent wake the driver.
    #[inline]
    pub fn poll<T>(
        &mut self,
        waker: &Waker,
        now: Micros,
        mut poll: impl FnMut(&mut Self, Micros) -> Poll<T>,
    ) -> Poll<T> {
        self.polled_at = now;
        loop {
            // What has been read already goes first, so that the ring is read in batches.
            let polled = poll(self, now);
            if polled.is_ready() {
                return polled;
            }
            while !self.read_ring(now) {
                if is_nobody(waker) || self.agent.iter().all(|agent| agent.rings.arm()) {
                    return Poll::Pending;
                }
            }
        }
    }

    /// For a poll that needed no clock. If it went unnoticed, a driver that had once been first to a reply would be woken
    /// for every one.
    #[inline]
    pub fn note_poll(&mut self) {
        self.polled_at = self.stepped_at;
    }

    /// Hands the endpoint's completions, events and requests to those who wait for them.
    #[inline(always)]
    fn settle(&mut self, now: Micros) {
        self.endpoint.settle(now);
        if self.endpoint.has_output() || !self.servers.is_empty() || self.is_closed() {
            self.hand_over(now);
        }
    }

    #[inline(never)]
    fn hand_over(&mut self, now: Micros) {
        while let Some(unwanted) = self.completions.collect(&mut self.endpoint, &mut self.wakers) {
            self.discard(unwanted, now);
            self.endpoint.settle(now);
        }
        while let Some((event, peer)) = self.endpoint.poll_event() {
            match event {
                PeerEvent::Down => self.log(format_args!("no lane to {peer} is ready")),
                PeerEvent::Up => self.log(format_args!("the lanes to {peer} are ready")),
                PeerEvent::Gone => self.log(format_args!("{peer} has gone")),
                PeerEvent::Ready | PeerEvent::Draining => {}
            }
            self.subscribers.publish(event, &peer, &mut self.wakers);
        }
        if !self.servers.is_empty() && (self.endpoint.has_requests() || self.endpoint.requests_have_ended()) {
            self.wakers.append(&mut self.servers);
        }
        if self.is_closed() {
            self.subscribers.wake_all(&mut self.wakers);
        }
    }

    /// For a completion that nobody will look at.
    pub fn discard(&mut self, completion: Box<Completion>, now: Micros) {
        if let (Ok(output), _) = self.endpoint.open(completion) {
            self.endpoint.discard(output, now);
        }
    }

    pub fn log(&mut self, line: std::fmt::Arguments) {
        if Level::INFO <= LevelFilter::current() {
            self.news.push(line.to_string());
            self.wake_driver = true;
        }
    }

    /// Ends a step: settles, and puts the endpoint's descriptors in the ring.
    #[inline(always)]
    pub fn flush(&mut self, now: Micros) -> Option<WakeUps> {
        self.stepped_at = now;
        self.settle(now);
        let has_descriptors = !self.endpoint.agent().descriptors.is_empty() || self.ring_is_full();
        let agent = if has_descriptors { self.write_ring(now) } else { None };
        let has_messages = !self.socket_is_full && !self.endpoint.agent().messages.is_empty();
        let timeout = if has_messages { 0 } else { self.next_timeout(now) };
        let driver = std::mem::take(&mut self.wake_driver) || timeout < self.driver_timeout;
        self.driver_timeout = self.driver_timeout.min(timeout);
        (agent.is_some() || driver || self.endpoint.has_copies() || !self.wakers.is_empty()).then(|| WakeUps {
            agent,
            driver,
            copy_thread: self.endpoint.has_copies().then(|| std::mem::replace(&mut self.copy_thread, CopyThread::Busy)),
            wakers: std::mem::take(&mut self.wakers),
        })
    }

    /// Gives the doorbell if it must be rung.
    #[inline(never)]
    fn write_ring(&mut self, now: Micros) -> Option<Arc<Doorbell>> {
        let descriptors = &mut self.endpoint.agent().descriptors;
        if let Some(agent) = &mut self.agent {
            descriptors.iter().for_each(|descriptor| agent.rings.push(descriptor));
        }
        descriptors.clear();
        let agent = self.agent.as_mut()?;
        match agent.rings.flush() {
            Ok(asleep) => asleep.then(|| agent.doorbell.clone()),
            Err(corrupt) => {
                self.fail(corrupt, now);
                self.settle(now);
                None
            }
        }
    }

    #[cold]
    fn fail(&mut self, corrupt: Corrupt, now: Micros) {
        self.agent = None;
        let message = format!("this member's memory was overwritten: {corrupt}");
        self.close(Error::new(ErrorKind::Unsupported, message), now);
    }

    /// Ends the membership. The driver then leaves.
    pub fn close(&mut self, error: Error, now: Micros) {
        self.endpoint.close(error, now);
        self.wake_driver = true;
    }

    #[inline(always)]
    fn next_timeout(&self, now: Micros) -> Micros {
        let timeout = self.endpoint.next_timeout();
        if self.ring_is_full() { timeout.min(now + FULL_RING_POLL) } else { timeout }
    }

    pub fn ring_is_full(&self) -> bool {
        self.agent.as_ref().is_some_and(|agent| agent.rings.is_backed_up())
    }

    /// For the driver: ends what is overdue.
    pub fn tick(&mut self, now: Micros) {
        self.endpoint.tick(now);
        self.settle(now);
    }

    /// For the driver: tells until when it may sleep, and arms the doorbell if that is to wake it.
    pub fn prepare_to_sleep(&mut self, now: Micros) -> Micros {
        // A timeout that is still ahead stays, so that the next call need not wake the driver.
        let timeout = self.next_timeout(now);
        self.driver_timeout = if self.driver_timeout > now { self.driver_timeout.min(timeout) } else { timeout };
        // While the program polls for all that it waits for, waking the driver would only get in its way.
        let program_polls = now < self.polled_at + PROGRAM_POLLING && !self.has_sleepers();
        match &self.agent {
            Some(_) if program_polls => self.driver_timeout.min(now + PROGRAM_POLLING),
            Some(agent) if !agent.rings.arm() => now,
            _ => self.driver_timeout,
        }
    }

    /// Whether anybody has left a waker.
    pub fn has_sleepers(&self) -> bool {
        !self.servers.is_empty() || self.completions.has_sleepers() || self.subscribers.has_sleepers()
    }

    /// The next request of any peer. `None` once no more can come.
    pub fn poll_request(&mut self, waker: &Waker, now: Micros) -> Poll<Option<(PeerRef, Incoming)>> {
        let request = self.endpoint.next_request(now);
        if request.is_some() || self.endpoint.requests_have_ended() {
            return Poll::Ready(request);
        }
        if !is_nobody(waker) && !self.servers.iter().any(|known| known.will_wake(waker)) {
            self.servers.push(waker.clone());
        }
        Poll::Pending
    }
}
