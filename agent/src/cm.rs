//! The connection manager: it decides which lanes a member has, on which ports, and when they connect.
//!
//! Each member has one [`ConnectionManager`]. It has the role that `rdma_cm` has elsewhere. The two ends exchange their
//! halves, which hold their queue pairs' addresses, by two carriers: their agents' control connection, and their
//! `LaneSet`. Nothing here does I/O or reads a clock: observations and the time go in, and [`Action`]s come out, which
//! a session or the simulator carries out.

mod action;
mod ahead;
mod announcement;
mod failback;
mod generations;
mod lane;
mod lane_set_ids;
mod lanes;
mod local_member;
mod manager;
mod pairs;
mod peer_nodes;
mod publish;
mod rails;
mod recorded;
mod roster;
pub mod summary;

pub use self::action::{Action, Attempt, OpenRequest, Progress, Publication};
pub use self::announcement::{Announcement, EndReport, Offer};
pub use self::manager::ConnectionManager;
pub use self::recorded::RecordedPeer;
