//! The tasks that open one member's connections.

use std::collections::BTreeMap;
use std::sync::Arc;

use laneway_crds::LaneStatus;
use laneway_dataplane::Connection;
use laneway_engine::ConnectionId;
use laneway_ipc::Region;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::oneshot;
use tokio::task::JoinSet;

use super::connector::Connector;
use super::exchange::Exchange;
use super::offload::Offload;
use crate::cm::{Attempt, OpenRequest, Progress};
use crate::node::Node;

struct Running {
    attempt: Attempt,
    answer: Option<oneshot::Sender<LaneStatus>>,
    /// Dropping it ends the task.
    _task: JoinSet<()>,
}

pub struct Attempts {
    /// The last holder of the connector frees its protection domains, and may close devices.
    connector: Arc<Offload<Connector>>,
    node: Node,
    /// The newest attempt of each lane.
    running: BTreeMap<ConnectionId, Running>,
    sender: UnboundedSender<(Attempt, Progress<Offload<Connection>>)>,
    progress: UnboundedReceiver<(Attempt, Progress<Offload<Connection>>)>,
}

impl Attempts {
    pub fn new(connector: Connector, node: Node) -> Self {
        let (sender, progress) = unbounded_channel();
        Self { connector: Arc::new(Offload::new(connector)), node, running: BTreeMap::new(), sender, progress }
    }

    pub fn start(&mut self, request: OpenRequest, region: Arc<Region>) {
        let connector = self.connector.clone();
        let node = self.node.clone();
        let sender = self.sender.clone();
        let attempt = request.attempt;
        let (answer, answered) = oneshot::channel();
        let mut task = JoinSet::new();
        task.spawn(async move {
            let report = |progress| {
                // The session may have ended.
                let _ = sender.send((attempt, progress));
            };
            let exchange = Exchange { opened: |address| report(Progress::Opened(address)), answer: answered };
            let on_device = request.route.is_some();
            match connector.open(request, region, exchange).await {
                Ok(connection) => report(Progress::Connected(connection)),
                Err(fault) => {
                    // The GID may have moved since the last scan, and the next attempt should know.
                    if on_device {
                        node.rescan().await;
                    }
                    report(Progress::Failed(fault));
                }
            }
        });
        self.running.insert(attempt.connection, Running { attempt, answer: Some(answer), _task: task });
    }

    pub fn answer(&mut self, attempt: Attempt, peer: LaneStatus) {
        if let Some(answer) = self.running.get_mut(&attempt.connection).and_then(|running| running.answer.take()) {
            let _ = answer.send(peer);
        }
    }

    pub fn abort(&mut self, attempt: Attempt) {
        self.running.remove(&attempt.connection);
    }

    /// Leaves out the attempts that were aborted or replaced, whose connections must not be dropped here.
    pub async fn next(&mut self) -> Option<(Attempt, Progress<Connection>)> {
        loop {
            let (attempt, progress) = self.progress.recv().await?;
            if self.running.get(&attempt.connection).is_some_and(|running| running.attempt == attempt) {
                let progress = match progress {
                    Progress::Opened(address) => Progress::Opened(address),
                    Progress::Connected(connection) => Progress::Connected(connection.into_inner()),
                    Progress::Failed(fault) => Progress::Failed(fault),
                };
                return Some((attempt, progress));
            }
        }
    }
}
