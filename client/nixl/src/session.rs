//! The process's membership, which begins with its first agent and lasts until it exits.

use std::sync::{Arc, Mutex};

use laneway::{Member, internal};

use crate::notifications::Inboxes;
use crate::progress::Progress;
use crate::status::{Status, lock};

#[derive(Clone)]
pub struct Session {
    pub member: Member,
    pub progress: Progress,
    pub inboxes: Arc<Inboxes>,
}

pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

impl Session {
    pub fn get() -> Result<Self, Status> {
        static SESSION: Mutex<Option<Session>> = Mutex::new(None);
        let mut known = lock(&SESSION);
        // A parent's has no threads here, and may have been locked at the fork.
        std::mem::forget(known.take_if(|session| session.is_forked()));
        match known.as_ref().filter(|session| session.member.closed().is_none()) {
            Some(session) => Ok(session.clone()),
            None => Ok(known.insert(Self::join()?).clone()),
        }
    }

    fn join() -> Result<Self, Status> {
        let transport = variable("LANEWAY_TRANSPORT").ok_or_else(|| {
            Status::InvalidParam.logged("LANEWAY_TRANSPORT is not set: set it to the name of the job's Transport")
        })?;
        // Engines number their workers in many ways, and NIXL's metadata names a member by its id.
        let mut join = laneway::join(&transport).any_local_rank();
        if let Some(near) = variable("LANEWAY_NEAR").or_else(laneway_cuda::current_pci_address) {
            join = join.near(near);
        }
        let cannot_join =
            |why: &dyn std::fmt::Display| Status::Backend.logged(format!("cannot join {transport:?}: {why}"));
        let member = join.wait().map_err(|error| cannot_join(&error))?;
        // An engine reuses a request's memory as soon as it sees an error.
        internal::wait_for_fences(&member);
        let progress = Progress::start().map_err(|error| cannot_join(&error))?;
        let inboxes = Arc::<Inboxes>::default();
        progress.spawn(inboxes.clone().fill(member.clone()));
        tracing::info!(target: "laneway", "joined {transport:?} as {}-{}", member.role(), member.rank());
        Ok(Self { member, progress, inboxes })
    }

    pub fn is_forked(&self) -> bool {
        internal::is_forked(&self.member)
    }

    /// Everything else takes locks, which a forked child must not.
    pub fn check_process(&self) -> Result<(), Status> {
        if self.is_forked() {
            return Err(Status::NotAllowed.logged("this NIXL agent is a parent process's: create one after the fork"));
        }
        Ok(())
    }
}
