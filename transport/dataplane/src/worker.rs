//! A worker thread, as the control side sees it.
//!
//! One worker owns a member's rings, engine and connections, so the path of a call takes no lock. The control side
//! reaches it only by messages. No thread of a worker handles a panic: the agent's panic hook ends the process.

mod event_loop;
mod handle;
mod helper_threads;
mod mailbox;
mod member;
mod profile;
#[cfg(test)]
mod tests;

use std::io;
use std::sync::{Arc, mpsc};

use laneway_engine::Report;
use laneway_ipc::ring::{Doorbell, Rings};
use rustix::thread::{CpuSet, sched_setaffinity};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

pub use self::event_loop::{EventLoop, Settings};
pub use self::handle::{MemberHandle, StatsHandle};
use self::mailbox::{Mailbox, WorkerMsg};
pub use self::profile::{CallStage, CallStages};

/// Confines the calling thread to one processor.
pub fn pin_to(cpu: usize) -> io::Result<()> {
    let mut cpus = CpuSet::new();
    if cpu < CpuSet::MAX_CPU {
        cpus.set(cpu);
    }
    Ok(sched_setaffinity(None, &cpus)?)
}

/// Its threads run until the process ends.
#[derive(Clone)]
pub struct Worker(Arc<Mailbox>);

impl Worker {
    /// With `cpu`, the worker runs only there. Its helper threads run anywhere.
    pub fn spawn(name: &str, settings: Settings, cpu: Option<usize>) -> io::Result<Self> {
        let (worker, mut event_loop) = Self::new(name, settings)?;
        let (sender, pinned) = mpsc::channel();
        std::thread::Builder::new().name(name.into()).spawn(move || {
            let _ = sender.send(cpu.map_or(Ok(()), pin_to));
            loop {
                event_loop.run_once();
            }
        })?;
        pinned.recv().map_err(io::Error::other)??;
        Ok(worker)
    }

    /// Makes a worker whose event loop the caller runs.
    pub fn new(name: &str, settings: Settings) -> io::Result<(Self, EventLoop)> {
        let (mailbox, messages) = Mailbox::new()?;
        let event_loop = EventLoop::new(name, settings, mailbox.clone(), messages)?;
        Ok((Self(mailbox), event_loop))
    }

    /// How many members it serves.
    pub fn load(&self) -> usize {
        self.0.members()
    }

    /// Starts serving a member. Gives `None` if the worker has as many as it can number.
    pub fn attach(&self, rings: Rings, doorbell: Doorbell) -> Option<(MemberHandle, UnboundedReceiver<Report>)> {
        let sender = self.0.new_member()?;
        let (reports, receiver) = unbounded_channel();
        sender.send(WorkerMsg::Attach { rings, doorbell, reports, sender: sender.clone() });
        Some((MemberHandle::new(sender), receiver))
    }
}
