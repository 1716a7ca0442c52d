//! The lock around a member's [`State`] and its rings.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use laneway_ipc::ForkGuard;
use laneway_ipc::message::Phase;
use laneway_ipc::ring::{Corrupt, Doorbell, Rings};
use rustix::event::{EventfdFlags, eventfd};
use rustix::rand::{GetRandomFlags, getrandom};

use crate::blocking::{SPIN, is_nobody};
use crate::bulk::pool::Pool;
use crate::calls::Micros;
use crate::state::{Local, State, Ticket, Value, micros};
use crate::{Error, ErrorKind};

/// Nothing signals room in a full ring, so it is looked at this often.
const BACKED_UP_POLL: Micros = 200;

/// While the program has read the ring this recently, the driver looks at it only this often.
pub(crate) const ATTENTION: Micros = 1000;

/// The rings to the present agent.
pub(crate) struct Channel {
    pub rings: Rings,
    pub doorbell: Arc<Doorbell>,
}

pub(crate) struct Locked {
    pub state: State,
    pub channel: Option<Channel>,
    /// When a thread of the program's last read the ring.
    attended: Micros,
}

impl Locked {
    /// What a forked child sees in place of its parent's state, which a thread that it lacks may have locked.
    #[cold]
    fn forked() -> Self {
        let mut state = State::new(Phase::Joining, Pool::new(None), Box::new(|| 0));
        state.close(Error::forked(), 0);
        Self { state, channel: None, attended: 0 }
    }

    /// Handles what the agent has put in the ring. True if there was anything.
    pub fn pump(&mut self, now: Micros) -> bool {
        let mut any = false;
        if self.channel.as_ref().is_some_and(|channel| channel.rings.is_asked_to_rest()) {
            SPIN.rest(Instant::now());
        }
        while let Some(channel) = &mut self.channel {
            match channel.rings.pop() {
                Ok(Some(descriptor)) => self.state.on_descriptor(descriptor, now),
                Ok(None) => break,
                Err(corrupt) => self.fail(corrupt, now),
            }
            any = true;
        }
        self.state.settle(now);
        any
    }

    /// Whether the program is polling for all that it waits for. Waking the driver would then only get in its way.
    pub fn is_attended(&self, now: Micros) -> bool {
        now < self.attended + ATTENTION && !self.state.has_sleepers()
    }

    /// Gives the doorbell if it must be rung.
    fn flush(&mut self, now: Micros) -> Option<Arc<Doorbell>> {
        self.state.settle(now);
        let descriptors = self.state.descriptors();
        let channel = self.channel.as_mut()?;
        descriptors.for_each(|descriptor| channel.rings.push(descriptor));
        let flushed = channel.rings.flush().map(|asleep| asleep.then(|| channel.doorbell.clone()));
        if channel.rings.is_backed_up() {
            self.state.wake_driver_by(now + BACKED_UP_POLL);
        }
        flushed.map_err(|corrupt| self.fail(corrupt, now)).ok()?
    }

    fn fail(&mut self, corrupt: Corrupt, now: Micros) {
        self.channel = None;
        self.state
            .close(Error::new(ErrorKind::Unsupported, format!("this member's memory was overwritten: {corrupt}")), now);
    }
}

pub(crate) struct Shared {
    locked: Mutex<Locked>,
    origin: Instant,
    /// Wakes the driver.
    pub kick: Arc<OwnedFd>,
    pub fork_guard: ForkGuard,
    pub pool: Pool,
}

pub(crate) fn random() -> io::Result<u64> {
    let mut bytes = [0; 8];
    rustix::io::retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))?;
    Ok(u64::from_ne_bytes(bytes))
}

fn ring(kick: &OwnedFd) {
    let _ = rustix::io::write(kick, &1u64.to_ne_bytes());
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.locked.get_mut().unwrap_or_else(PoisonError::into_inner).state.strand();
    }
}

impl Shared {
    pub fn new(phase: Phase) -> io::Result<Self> {
        let kick = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        let for_pool = kick.clone();
        let pool = Pool::new(Some(Box::new(move || ring(&for_pool))));
        let tokens = || random().expect("it gave the incarnation, and cannot fail later");
        let locked =
            Mutex::new(Locked { state: State::new(phase, pool.clone(), Box::new(tokens)), channel: None, attended: 0 });
        Ok(Self { locked, origin: Instant::now(), kick, fork_guard: ForkGuard::here(), pool })
    }

    pub fn instant(&self, time: Micros) -> Option<Instant> {
        self.origin.checked_add(Duration::from_micros(time))
    }

    /// Another member's agent knows nothing of our blocks.
    pub fn check_owner(&self, memory: &Local) -> Result<(), Error> {
        match memory {
            Local::Pooled(extent) if !self.pool.owns(extent) => {
                Err(Error::new(ErrorKind::Denied, "that buffer belongs to another member: use one of this member's"))
            }
            _ => Ok(()),
        }
    }

    /// Runs `step` under the lock, then wakes whoever it gave work to.
    pub fn lock<T>(&self, step: impl FnOnce(&mut Locked, Micros) -> T) -> T {
        if self.fork_guard.is_forked() {
            return step(&mut Locked::forked(), 0);
        }
        // No code of the user's runs under the lock, so only a bug of ours poisons it.
        let mut locked = self.locked.lock().unwrap_or_else(PoisonError::into_inner);
        let now = micros(self.origin.elapsed());
        let result = step(&mut locked, now);
        let doorbell = locked.flush(now);
        let (kick, wakers) = (std::mem::take(&mut locked.state.kick), std::mem::take(&mut locked.state.wakers));
        drop(locked);

        if let Some(doorbell) = doorbell {
            doorbell.ring();
        }
        if kick {
            ring(&self.kick);
        }
        wakers.into_iter().for_each(Waker::wake);
        result
    }

    pub fn poll_result(&self, ticket: Ticket, waker: &Waker) -> Poll<Result<Value, Error>> {
        self.poll(waker, |state, _| state.poll(ticket, waker))
    }

    pub fn with<T>(&self, step: impl FnOnce(&mut State, Micros) -> T) -> T {
        self.lock(|locked, now| step(&mut locked.state, now))
    }

    /// Polls after reading the ring, which saves waiting for the driver to do so. For one who will sleep, it has
    /// the agent wake the driver.
    pub fn poll<T>(&self, waker: &Waker, mut poll: impl FnMut(&mut State, Micros) -> Poll<T>) -> Poll<T> {
        self.lock(|locked, now| {
            locked.attended = now;
            // What has been read already goes first, so that the ring is read in batches.
            if let ready @ Poll::Ready(_) = poll(&mut locked.state, now) {
                return ready;
            }
            loop {
                locked.pump(now);
                let polled = poll(&mut locked.state, now);
                if polled.is_ready() || is_nobody(waker) || locked.channel.iter().all(|channel| channel.rings.arm()) {
                    return polled;
                }
            }
        })
    }
}
