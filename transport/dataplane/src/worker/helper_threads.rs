//! The two threads that do for a worker whatever may block. Each runs its tasks in order.
//!
//! Fences have a thread of their own, so that a failover never waits behind the registration of a gigabyte.

use std::io;
use std::sync::{Arc, mpsc};

use super::mailbox::{MemberSender, WorkerMsg};
use crate::blocking::{BlockingTasks, FenceTask, SpawnFence, Task};

#[derive(Clone)]
struct TaskThread(mpsc::Sender<Task>);

impl TaskThread {
    fn spawn(name: String) -> io::Result<Self> {
        let (sender, tasks) = mpsc::channel::<Task>();
        std::thread::Builder::new().name(name).spawn(move || {
            for task in tasks {
                task();
            }
        })?;
        Ok(Self(sender))
    }

    fn run(&self, task: impl FnOnce() + Send + 'static) {
        // The thread runs for as long as there is a sender.
        let _ = self.0.send(Box::new(task));
    }
}

#[derive(Clone)]
pub(super) struct HelperThreads {
    fences: TaskThread,
    tasks: TaskThread,
}

impl HelperThreads {
    pub fn spawn(worker: &str) -> io::Result<Self> {
        Ok(Self {
            fences: TaskThread::spawn(format!("{worker}-fences"))?,
            tasks: TaskThread::spawn(format!("{worker}-tasks"))?,
        })
    }

    /// Drops a value whose destructor may block.
    pub fn discard(&self, value: impl Send + 'static) {
        self.tasks.run(move || drop(value));
    }

    /// Discards a value once the fences that are under way are done.
    pub fn discard_after_fences(&self, value: impl Send + 'static) {
        let threads = self.clone();
        self.fences.run(move || threads.discard(value));
    }

    pub fn tasks_for(&self, member: Arc<MemberSender>) -> BlockingTasks {
        let thread = self.tasks.clone();
        BlockingTasks::new(move |task| {
            let member = member.clone();
            thread.run(move || {
                task();
                member.send(WorkerMsg::Wake);
            });
        })
    }

    pub fn fences_for(&self, member: Arc<MemberSender>) -> SpawnFence {
        let threads = self.clone();
        Box::new(move |id, fence: FenceTask| {
            let member = member.clone();
            let tasks = threads.tasks.clone();
            threads.fences.run(move || {
                let remains = fence();
                member.send(WorkerMsg::Fenced(id));
                tasks.run(move || drop(remains));
            });
        })
    }
}
