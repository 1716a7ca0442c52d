//! The lock around a member's [`State`], and blocking on it.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use laneway_ipc::message::Phase;
use rustix::event::{EventfdFlags, eventfd};

use crate::calls::Micros;
use crate::state::{State, micros};

pub(crate) struct Shared {
    state: Mutex<State>,
    origin: Instant,
    /// Wakes the driver.
    pub kick: OwnedFd,
    pub spin: Duration,
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

thread_local! {
    static UNPARK: Waker = Arc::new(Unpark(thread::current())).into();
}

impl Shared {
    pub fn new(phase: Phase) -> io::Result<Self> {
        Ok(Self {
            state: Mutex::new(State::new(phase)),
            origin: Instant::now(),
            kick: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
            spin: laneway_ipc::default_spin(),
        })
    }

    pub fn instant(&self, time: Micros) -> Option<Instant> {
        self.origin.checked_add(Duration::from_micros(time))
    }

    /// Runs `step` under the lock, then wakes whoever it gave work to.
    pub fn with<T>(&self, step: impl FnOnce(&mut State, Micros) -> T) -> T {
        // No code of the user's runs under the lock, so only a bug of ours poisons it.
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        let now = micros(self.origin.elapsed());
        let result = step(&mut state, now);
        let bell = state.settle(now);
        let (kick, wakers) = (std::mem::take(&mut state.kick), std::mem::take(&mut state.wakers));
        drop(state);

        if let Some(bell) = bell {
            bell.ring();
        }
        if kick {
            let _ = rustix::io::write(&self.kick, &1u64.to_ne_bytes());
        }
        wakers.into_iter().for_each(Waker::wake);
        result
    }

    /// Polls after reading the ring, which saves waiting for the driver to do so.
    pub fn poll<T>(&self, poll: impl FnOnce(&mut State, Micros) -> Poll<T>) -> Poll<T> {
        self.with(|state, now| {
            state.pump(now);
            state.settle_waits();
            poll(state, now)
        })
    }

    /// Polls until ready: spinning briefly, then asleep.
    pub fn block_on<T>(&self, mut poll: impl FnMut(&Waker) -> Poll<T>) -> T {
        let start = Instant::now();
        loop {
            let spinning = start.elapsed() < self.spin;
            match if spinning { poll(Waker::noop()) } else { UNPARK.with(&mut poll) } {
                Poll::Ready(value) => return value,
                Poll::Pending if spinning => (0..16).for_each(|_| std::hint::spin_loop()),
                Poll::Pending => thread::park(),
            }
        }
    }
}
