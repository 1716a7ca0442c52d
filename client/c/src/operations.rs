//! Starting an operation, polling for completions, cancelling and freeing.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use laneway::{Operation, internal};

use crate::args::{self, LANEWAY_FOREVER, Out, required};
use crate::completion::Completion;
use crate::handles::{self, MemberHandle, Object, OpHandle};
use crate::member::Member;
use crate::queue::lock;
use crate::sources::{Outcome, Single, Source};
use crate::status::{Failure, Status, guard};

/// For any operation. Null means all zeros.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct OpOptions {
    /// It comes back in the completion.
    pub user_data: u64,
    /// Zero means the Transport's requestTimeout. See also LANEWAY_FOREVER.
    pub timeout_ms: u64,
}

pub(crate) fn timeout(options: Option<&OpOptions>) -> Option<Duration> {
    args::duration(options?.timeout_ms)
}

/// The member, with the operation's timeout.
pub(crate) fn timed(member: &Member, options: Option<&OpOptions>) -> laneway::Member {
    timeout(options).map_or_else(|| member.inner.clone(), |timeout| member.inner.with_timeout(timeout))
}

pub(crate) enum State {
    Running(Box<dyn Source>, Waker),
    /// Its completion has yet to be given out.
    Ended(Outcome),
    Polled(Outcome),
}

/// What a `laneway_op` stands for.
pub(crate) struct Op {
    member: Arc<Member>,
    user_data: u64,
    pub state: Mutex<State>,
}

impl Object for Op {
    const NAME: &str = "laneway_op";
}

fn add(member: &Arc<Member>, id: u64, user_data: u64, state: State) -> Result<Arc<Op>, Failure> {
    let op = Arc::new(Op { member: member.clone(), user_data, state: Mutex::new(state) });
    handles::insert(id, member.handle, op.clone())?;
    Ok(op)
}

pub(crate) fn start<T: 'static>(
    member: &Arc<Member>,
    operation: Operation<T>,
    convert: impl Fn(T) -> Outcome + Send + 'static,
    options: Option<&OpOptions>,
    op: Out<OpHandle>,
) -> Result<(), Failure> {
    let id = handles::new_id();
    let waker = member.queue.waker(id);
    // The program may look for its handle as soon as another thread can poll the completion.
    if let Some(op) = op {
        op.write(OpHandle { id });
    }
    // No poll may find the handle missing after the waker has been called, or the state without its operation.
    let added = add(member, id, options.map_or(0, |options| options.user_data), State::Ended(Outcome::Nothing))?;
    let mut state = lock(&added.state);
    if internal::poll_ended(&operation, &waker).is_ready() {
        waker.wake_by_ref();
    }
    *state = State::Running(Box::new(Single(operation, convert)), waker);
    Ok(())
}

pub(crate) fn start_stream(
    member: &Arc<Member>,
    source: impl Source + 'static,
    user_data: u64,
    op: Out<OpHandle>,
) -> Result<(), Failure> {
    let id = handles::new_id();
    add(member, id, user_data, State::Running(Box::new(source), member.queue.waker(id)))?;
    if let Some(op) = op {
        op.write(OpHandle { id });
    }
    member.queue.push(id);
    Ok(())
}

/// A task can be woken for nothing, or after its end.
fn poll_task(member: &Arc<Member>, id: u64) -> Option<Completion> {
    let op = handles::get::<Op>(id).ok()?;
    let mut state = lock(&op.state);
    let outcome = match &mut *state {
        State::Running(source, waker) => match source.poll(member, &mut Context::from_waker(waker)) {
            Poll::Ready(outcome) => outcome,
            Poll::Pending => return None,
        },
        State::Ended(outcome) => std::mem::replace(outcome, Outcome::Nothing),
        State::Polled(_) => return None,
    };
    if matches!(outcome, Outcome::Request(_) | Outcome::Event(..)) {
        member.queue.push(id);
        let id = handles::new_id();
        let completion = outcome.describe(member, id, op.user_data);
        return add(member, id, op.user_data, State::Polled(outcome)).ok().map(|_| completion);
    }
    let completion = outcome.describe(member, id, op.user_data);
    *state = State::Polled(outcome);
    Some(completion)
}

/// Takes up to `capacity` completions, and sets `count`. It waits for the first for up to `wait_ms`, which may be zero
/// or LANEWAY_FOREVER. If there is none, it succeeds with a count of zero. A signal does not end the wait.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_poll(
    member: MemberHandle,
    completions: *mut Completion,
    capacity: usize,
    wait_ms: u64,
    count: Option<&mut MaybeUninit<usize>>,
) -> Status {
    guard(|| {
        let member = handles::get::<Member>(member.id)?;
        let count = required(count, "count")?;
        if completions.is_null() || capacity == 0 {
            return Err(Failure::argument("completions is null, or its capacity is zero"));
        }
        let deadline =
            Instant::now().checked_add(Duration::from_millis(wait_ms)).filter(|_| wait_ms != LANEWAY_FOREVER);
        let mut taken = 0;
        loop {
            while taken < capacity
                && let Some(task) = member.queue.pop()
            {
                if let Some(completion) = poll_task(&member, task) {
                    // SAFETY: the array has room for `capacity` of them.
                    unsafe { completions.add(taken).write(completion) };
                    taken += 1;
                }
            }
            if let Err(left) = handles::get::<Member>(member.handle) {
                // The wake-up is passed on, so that no other thread goes on waiting.
                member.queue.push(member.handle);
                return Err(left);
            }
            if taken > 0 || deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                count.write(taken);
                return Ok(());
            }
            member.queue.wait(deadline);
        }
    })
}

/// Gives a descriptor for poll or epoll, which is readable when laneway_poll() may have a completion. It belongs to the
/// member: do not read, write or close it. With EPOLLET, call laneway_poll() until its count is zero.
#[unsafe(no_mangle)]
pub extern "C" fn laneway_poll_fd(member: MemberHandle, fd: Option<&mut MaybeUninit<c_int>>) -> Status {
    guard(|| {
        let member = handles::get::<Member>(member.id)?;
        required(fd, "fd")?.write(member.queue.fd().as_raw_fd());
        Ok(())
    })
}

/// Asks for an operation to end with LANEWAY_CANCELLED, unless it has ended. Its completion still comes, once its
/// memory is free. A call that has been sent may still run. laneway_serve() and laneway_watch_peers() end with LANEWAY_OK.
#[unsafe(no_mangle)]
pub extern "C" fn laneway_cancel(op: OpHandle) -> Status {
    guard(|| {
        let found = handles::get::<Op>(op.id)?;
        let mut state = lock(&found.state);
        if let State::Running(source, _) = &*state
            && let Some(outcome) = source.cancel()
        {
            *state = State::Ended(outcome);
            found.member.queue.push(op.id);
        }
        Ok(())
    })
}

/// Frees a completion's op, with its body and error. That fails a request which has not been answered.
/// Before the completion has been polled, this gives LANEWAY_IN_PROGRESS.
#[unsafe(no_mangle)]
pub extern "C" fn laneway_op_free(op: OpHandle) -> Status {
    guard(|| {
        if !matches!(*lock(&handles::get::<Op>(op.id)?.state), State::Polled(_)) {
            let message =
                "the operation's completion has not been polled: wait for it, after laneway_cancel() if need be";
            return Err(Failure(Status::LanewayInProgress, message.into()));
        }
        handles::remove::<Op>(op.id).map(drop)
    })
}
