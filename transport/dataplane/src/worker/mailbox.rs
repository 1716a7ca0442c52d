//! How other threads reach a worker. Each message concerns one member, which it names by its index at that worker.
//!
//! An index is given to another member only when nobody can send a message for the last one any more.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, mpsc};

use laneway_engine::{Command, ConnectionId, Report, Stats};
use laneway_ipc::BlockId;
use laneway_ipc::ring::{Doorbell, Rings};
use rustix::event::{EventfdFlags, eventfd};
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::oneshot;

use super::profile::CallStages;
use crate::poller::MemberIndex;
use crate::providers::Connection;
use crate::route::Distances;
use crate::sync::lock;

pub(super) enum WorkerMsg {
    Attach {
        rings: Rings,
        doorbell: Doorbell,
        reports: UnboundedSender<Report>,
        sender: Arc<MemberSender>,
    },
    Command(Command<Connection>),
    #[cfg(feature = "verbs")]
    RegisterAhead(crate::verbs::RegistrationPlan),
    /// How far each device is from a block that is about to be added.
    Distances(BlockId, Distances),
    /// The fence thread has cut this connection off.
    Fenced(ConnectionId),
    /// A blocking task has ended, or a `Local` connection has brought something.
    Wake,
    ReadStats(oneshot::Sender<(Stats, Option<CallStages>)>),
    /// The sender is dropped once all earlier messages have been handled.
    CatchUp(oneshot::Sender<()>),
    /// The sender is dropped once the member's connections are.
    Detach(Option<oneshot::Sender<()>>),
}

pub(super) type Messages = mpsc::Receiver<(MemberIndex, WorkerMsg)>;

#[derive(Default)]
struct Indices {
    ever_used: usize,
    free: Vec<MemberIndex>,
}

pub(super) struct Mailbox {
    sender: mpsc::Sender<(MemberIndex, WorkerMsg)>,
    /// Lets a spinning worker look for messages without a system call.
    has_messages: AtomicBool,
    asleep: AtomicBool,
    wakeup: OwnedFd,
    indices: Mutex<Indices>,
}

impl Mailbox {
    pub fn new() -> io::Result<(Arc<Self>, Messages)> {
        let (sender, messages) = mpsc::channel();
        let mailbox = Self {
            sender,
            has_messages: AtomicBool::new(false),
            asleep: AtomicBool::new(false),
            wakeup: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
            indices: Mutex::default(),
        };
        Ok((Arc::new(mailbox), messages))
    }

    pub fn members(&self) -> usize {
        let indices = lock(&self.indices);
        indices.ever_used - indices.free.len()
    }

    /// Gives `None` if every index is in use.
    pub fn new_member(self: &Arc<Self>) -> Option<Arc<MemberSender>> {
        let mut indices = lock(&self.indices);
        let index = match indices.free.pop() {
            Some(index) => index,
            None => {
                let index = MemberIndex(indices.ever_used.try_into().ok()?);
                indices.ever_used += 1;
                index
            }
        };
        Some(Arc::new(MemberSender { index, mailbox: self.clone() }))
    }

    /// Says whether a message has been sent since the last call.
    pub fn take_signal(&self) -> bool {
        self.has_messages.load(Ordering::Relaxed) && self.has_messages.swap(false, Ordering::Acquire)
    }

    /// For a worker that has left messages for its next pass.
    pub fn keep_signal(&self) {
        self.has_messages.store(true, Ordering::Relaxed);
    }

    /// Says whether the worker may sleep. A message makes [`Self::wakeup`] readable from now until [`Self::end_sleep`].
    pub fn begin_sleep(&self) -> bool {
        // Either this sees the flag of a new message, or its sender sees that we sleep.
        self.asleep.store(true, Ordering::SeqCst);
        !self.has_messages.load(Ordering::SeqCst)
    }

    pub fn end_sleep(&self) {
        self.asleep.store(false, Ordering::Relaxed);
    }

    pub fn wakeup(&self) -> BorrowedFd<'_> {
        self.wakeup.as_fd()
    }

    pub fn clear_wakeup(&self) {
        let _ = rustix::io::read(&self.wakeup, &mut [0; 8]);
    }
}

/// Sends the messages that concern one member, and holds that member's index.
pub(super) struct MemberSender {
    index: MemberIndex,
    mailbox: Arc<Mailbox>,
}

impl MemberSender {
    pub fn index(&self) -> MemberIndex {
        self.index
    }

    pub fn send(&self, message: WorkerMsg) {
        let _ = self.mailbox.sender.send((self.index, message));
        self.mailbox.has_messages.store(true, Ordering::SeqCst);
        if self.mailbox.asleep.load(Ordering::SeqCst) {
            let _ = rustix::io::write(&self.mailbox.wakeup, &1u64.to_ne_bytes());
        }
    }
}

impl Drop for MemberSender {
    fn drop(&mut self) {
        lock(&self.mailbox.indices).free.push(self.index);
    }
}
