//! The member's side of its connection to the agent: how that stands, and what is to be sent over it.

use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::sync::Arc;

use laneway_ipc::descriptor::Descriptor;
use laneway_ipc::message::ToAgent;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AgentState {
    /// No agent can reach any of our memory.
    Fenced,
    /// With the protocol version that was negotiated on this socket. A message of a later version must not be sent.
    Connected { version: u16 },
    /// The socket has closed, which does not prove that the queue pairs have.
    Lost,
}

/// A message for the socket, with the file descriptor that goes with it.
pub struct SocketMessage {
    pub message: ToAgent,
    pub fd: Option<Arc<dyn AsFd + Send + Sync>>,
}

pub struct Agent {
    pub state: AgentState,
    /// Why there is no agent, for the errors of the operations that time out meanwhile.
    pub absence: String,
    /// For the ring, in order. With no agent they are to be dropped.
    pub descriptors: Vec<Descriptor>,
    /// For the socket, in order.
    pub messages: VecDeque<SocketMessage>,
}

impl Default for Agent {
    fn default() -> Self {
        Self {
            state: AgentState::Fenced,
            absence: "the agent has not answered".into(),
            descriptors: Vec::new(),
            messages: VecDeque::new(),
        }
    }
}

impl Agent {
    pub(crate) fn reads_version_2(&self) -> bool {
        matches!(self.state, AgentState::Connected { version: 2.. })
    }

    pub fn is_connected(&self) -> bool {
        matches!(self.state, AgentState::Connected { .. })
    }

    /// Queues a message for the present agent, if there is one. The next is told everything anew.
    pub(crate) fn send(&mut self, message: ToAgent, fd: Option<Arc<dyn AsFd + Send + Sync>>) {
        if self.is_connected() {
            self.messages.push_back(SocketMessage { message, fd });
        }
    }

    /// Queues a report, in place of one that has not left yet, so that they cannot pile up for an agent that is stopped.
    pub(crate) fn send_latest(&mut self, report: ToAgent) {
        self.messages.retain(|queued| std::mem::discriminant(&queued.message) != std::mem::discriminant(&report));
        self.send(report, None);
    }
}
