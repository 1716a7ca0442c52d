//! What the control side holds of a member that a worker serves.

use std::sync::{Arc, Weak};

use laneway_engine::{Command, Stats};
use laneway_ipc::BlockId;
use tokio::sync::oneshot;

use super::mailbox::{MemberSender, WorkerMsg};
use super::profile::CallStages;
use crate::providers::Connection;
use crate::route::Distances;

/// Dropping it fences all the member's lanes.
pub struct MemberHandle(Arc<MemberSender>);

impl MemberHandle {
    pub(super) fn new(sender: Arc<MemberSender>) -> Self {
        Self(sender)
    }

    pub fn command(&self, command: Command<Connection>) {
        self.0.send(WorkerMsg::Command(command));
    }

    /// Comes before the block's [`Command::AddBlock`].
    pub fn set_distances(&self, block: BlockId, distances: Distances) {
        self.0.send(WorkerMsg::Distances(block, distances));
    }

    /// Gives a function that passes on plans, from any thread, for as long as the member is there.
    #[cfg(feature = "verbs")]
    pub fn plan_sender(&self) -> impl Fn(crate::verbs::RegistrationPlan) + Clone + Send + 'static {
        let member = Arc::downgrade(&self.0);
        move |plan| {
            if let Some(member) = member.upgrade() {
                member.send(WorkerMsg::RegisterAhead(plan));
            }
        }
    }

    /// Ends when the worker has handled all that was sent before.
    pub async fn catch_up(&self) {
        let (sender, handled) = oneshot::channel();
        self.0.send(WorkerMsg::CatchUp(sender));
        let _ = handled.await;
    }

    pub fn stats_handle(&self) -> StatsHandle {
        StatsHandle(Arc::downgrade(&self.0))
    }

    /// Does what dropping it does, but ends only when nothing can touch the member's memory.
    pub async fn detach(self) {
        let (sender, detached) = oneshot::channel();
        self.0.send(WorkerMsg::Detach(Some(sender)));
        let _ = detached.await;
    }
}

impl Drop for MemberHandle {
    fn drop(&mut self) {
        self.0.send(WorkerMsg::Detach(None));
    }
}

/// Reads a member's counters. It costs the worker nothing between readings.
#[derive(Clone)]
pub struct StatsHandle(Weak<MemberSender>);

impl StatsHandle {
    /// Gives `None` once the member has gone.
    pub async fn read(&self) -> Option<(Stats, Option<CallStages>)> {
        let (sender, stats) = oneshot::channel();
        self.0.upgrade()?.send(WorkerMsg::ReadStats(sender));
        stats.await.ok()
    }
}
