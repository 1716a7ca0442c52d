//! A member's bulk memory and what is lent of it. No I/O with the agent, and no clock.
//!
//! Whatever the agent may touch holds a handle to its memory until the agent has said
//! that it will not. So the pool never gives out memory that a device can still reach.

pub mod exports;
pub mod handle;
pub mod pool;
pub mod transfers;

/// How the member stands with its agent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Contact {
    /// No agent can reach any of our memory.
    #[default]
    None,
    Connected,
    /// The socket has closed, which does not prove that the queue pairs have.
    Lost,
}
