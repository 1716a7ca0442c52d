//! What all of a member's handles and its driver share, and the one way to take its lock.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use laneway_ipc::message::{Incarnation, Phase};
use laneway_protocol::memory::{Disposer, Extent, LocalMemory, Pool};
use laneway_protocol::ops::Output;
use laneway_protocol::{Endpoint, Error, ErrorKind, Micros};
use rustix::rand::{GetRandomFlags, getrandom};

use crate::blocking::NOBODY;
use crate::blocks::Memfds;
use crate::clock::Clock;
use crate::completions::CompletionKey;
use crate::locked::{CopyThread, Locked, WakeUps};
use crate::threads::Threads;

/// The copy thread ends when it has had no work for this long.
const COPY_THREAD_IDLE: Duration = Duration::from_millis(200);

pub(crate) struct Shared {
    this: Weak<Self>,
    locked: Mutex<Locked>,
    pub clock: Clock,
    pub threads: Arc<Threads>,
    pub disposer: Disposer,
    pub pool: Pool,
}

pub(crate) fn random() -> io::Result<u64> {
    let mut bytes = [0; 8];
    rustix::io::retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))?;
    Ok(u64::from_ne_bytes(bytes))
}

fn new_locked(incarnation: Incarnation, phase: Phase, pool: &Pool) -> Locked {
    let tokens = || random().expect("it gave the incarnation, and cannot fail later");
    Locked::new(Endpoint::new(incarnation, phase, pool.clone(), Box::new(tokens)))
}

impl Shared {
    pub fn new(incarnation: Incarnation, phase: Phase) -> io::Result<Arc<Self>> {
        let threads = Threads::new()?;
        let pool = Pool::new(Box::new(Memfds(threads.clone())));
        Ok(Arc::new_cyclic(|this| Self {
            this: this.clone(),
            locked: Mutex::new(new_locked(incarnation, phase, &pool)),
            clock: Clock::new(),
            disposer: threads.disposer(),
            threads,
            pool,
        }))
    }

    /// Another member's agent knows nothing of our blocks.
    pub fn check_owner(&self, extent: &Extent) -> Result<(), Error> {
        if self.pool.owns(extent) {
            return Ok(());
        }
        Err(Error::new(ErrorKind::Denied, "that buffer belongs to another member: use one of this member's"))
    }

    pub fn check_owner_of_all(&self, memory: &LocalMemory) -> Result<(), Error> {
        memory.parts().iter().filter_map(LocalMemory::extent).try_for_each(|extent| self.check_owner(extent))
    }

    /// Runs `step` under the lock, and then wakes whoever it gave work to.
    #[inline]
    pub fn lock<T>(&self, step: impl FnOnce(&mut Locked, Micros) -> T) -> T {
        match self.guard() {
            Some(locked) => self.step(locked, step),
            None => self.step_after_fork(step),
        }
    }

    /// `None` in a forked child.
    #[inline]
    fn guard(&self) -> Option<MutexGuard<'_, Locked>> {
        let is_ours = !self.threads.is_forked();
        is_ours.then(|| self.locked.lock().unwrap_or_else(|poisoned| self.close_poisoned(poisoned)))
    }

    #[inline]
    fn step<T>(&self, mut locked: MutexGuard<'_, Locked>, step: impl FnOnce(&mut Locked, Micros) -> T) -> T {
        let now = self.clock.now();
        let result = step(&mut locked, now);
        self.unlock(locked, now);
        result
    }

    #[inline(never)]
    fn unlock(&self, mut locked: MutexGuard<'_, Locked>, now: Micros) {
        if let Some(wake_ups) = locked.flush(now) {
            drop(locked);
            self.wake(wake_ups);
        }
    }

    #[inline(never)]
    fn wake(&self, wake_ups: WakeUps) {
        if let Some(doorbell) = wake_ups.agent {
            doorbell.ring();
        }
        if wake_ups.driver {
            self.threads.wake_driver();
        }
        match wake_ups.copy_thread {
            Some(CopyThread::Absent) => self.start_copy_thread(),
            Some(CopyThread::Parked(thread)) => thread.unpark(),
            Some(CopyThread::Busy) | None => {}
        }
        wake_all(wake_ups.wakers);
    }

    #[cold]
    fn start_copy_thread(&self) {
        let this = self.this.clone();
        self.threads.run(move || {
            let mut is_idle = false;
            while this.upgrade().is_some_and(|shared| shared.run_copies(is_idle)) {
                let parked_at = Instant::now();
                std::thread::park_timeout(COPY_THREAD_IDLE);
                is_idle = parked_at.elapsed() >= COPY_THREAD_IDLE;
            }
        });
    }

    /// Runs copies until none waits. False if the thread is to end, which it does if it `was_idle` and found none.
    fn run_copies(&self, mut was_idle: bool) -> bool {
        loop {
            let job = self.lock(|locked, _| {
                let job = locked.endpoint.next_copy();
                locked.copy_thread = match job {
                    Some(_) => CopyThread::Busy,
                    None if was_idle => CopyThread::Absent,
                    None => CopyThread::Parked(std::thread::current()),
                };
                job
            });
            let Some(job) = job else { return !was_idle };
            let copied = job.run();
            was_idle = false;
            self.lock(|locked, now| {
                locked.endpoint.on_copied(copied);
                locked.read_ring(now);
            });
        }
    }

    /// A forked child sees a closed member in place of its parent's, which a thread that it lacks may have locked.
    #[cold]
    #[inline(never)]
    fn step_after_fork<T>(&self, step: impl FnOnce(&mut Locked, Micros) -> T) -> T {
        let mut locked = new_locked(Incarnation(0), Phase::Joining, &self.pool);
        locked.close(Error::forked(), 0);
        step(&mut locked, 0)
    }

    /// No code of the program's runs under the lock, so only a bug of ours poisons it. The state may then be half
    /// changed, and no promise can be kept but that every operation ends.
    #[cold]
    fn close_poisoned<'a>(&self, poisoned: PoisonError<MutexGuard<'a, Locked>>) -> MutexGuard<'a, Locked> {
        self.locked.clear_poison();
        let mut locked = poisoned.into_inner();
        let error = Error::new(ErrorKind::Cancelled, "this member was closed, because the library panicked");
        locked.close(error, self.clock.now());
        locked
    }

    pub fn with<T>(&self, step: impl FnOnce(&mut Endpoint, Micros) -> T) -> T {
        self.lock(|locked, now| step(&mut locked.endpoint, now))
    }

    /// Like [`Self::with`], for a step that is as well off with the time of the last. That saves reading the clock.
    #[inline]
    pub fn with_last_time(&self, step: impl FnOnce(&mut Endpoint, Micros)) {
        let Some(mut locked) = self.guard() else { return };
        let last = locked.stepped_at;
        step(&mut locked.endpoint, last);
        let now = if locked.endpoint.is_unsettled(last) { self.clock.now() } else { last };
        self.unlock(locked, now);
    }

    pub fn poll<T>(&self, waker: &Waker, poll: impl FnMut(&mut Locked, Micros) -> Poll<T>) -> Poll<T> {
        self.lock(|locked, now| locked.poll(waker, now, poll))
    }

    /// Takes an operation's completion. One that is there already needs no clock, and gives nobody work.
    pub fn poll_completion(&self, key: CompletionKey, waker: &Waker) -> Poll<Ended> {
        let Some(mut locked) = self.guard() else { return Poll::Ready(missing_completion(Some(Error::forked()))) };
        if locked.completions.poll(key, NOBODY).is_pending() {
            let now = self.clock.now();
            let has_ended = locked.poll(waker, now, |locked, _| locked.completions.poll(key, waker)).is_ready();
            if let Some(wake_ups) = locked.flush(now) {
                drop(locked);
                self.wake(wake_ups);
                return if has_ended { self.poll_completion(key, waker) } else { Poll::Pending };
            }
            if !has_ended {
                return Poll::Pending;
            }
        }
        locked.note_poll();
        Poll::Ready(match locked.completions.take(key) {
            Some(completion) => locked.endpoint.open(completion),
            None => missing_completion(locked.endpoint.membership().closed.clone()),
        })
    }
}

/// An operation's result, and the memory that it gives back.
type Ended = (Result<Output, Error>, Option<LocalMemory>);

/// For a future that is polled after its end, or in a forked child.
#[cold]
fn missing_completion(closed: Option<Error>) -> Ended {
    let error = closed.unwrap_or_else(|| Error::new(ErrorKind::Cancelled, "the result was taken"));
    (Err(error.ran(true)), None)
}

/// A waker is the program's code. If one panics, the others are still woken, or they would sleep for good.
fn wake_all(wakers: Vec<Waker>) {
    let mut first_panic = None;
    for waker in wakers {
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| waker.wake())) {
            first_panic.get_or_insert(panic);
        }
    }
    if let Some(panic) = first_panic {
        resume_unwind(panic);
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.locked.get_mut().unwrap_or_else(PoisonError::into_inner).endpoint.leak_lent_memory();
    }
}
