//! An agent's process. Only its end proves that its queue pairs are gone.

use std::os::fd::OwnedFd;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

pub(super) struct AgentProcess {
    /// Random for each run of an agent.
    pub id: u64,
    /// `None` on a kernel that gives none.
    pub pidfd: Option<OwnedFd>,
}

impl AgentProcess {
    pub fn has_ended(&self) -> bool {
        let ended = |pidfd| poll(&mut [PollFd::new(pidfd, PollFlags::IN)], Some(&Timespec::default())) == Ok(1);
        self.pidfd.as_ref().is_some_and(ended)
    }
}
