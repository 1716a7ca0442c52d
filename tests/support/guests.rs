//! Soft-RoCE guests, by tests/lab/rxe-vm, and a cluster that has two of them as its nodes.
//!
//! A guest runs the test's own program as its [`helper`], which dials the host and does as it is asked. A guest writes
//! its logs to a directory that it shares with the host, so reading them costs the emulator nothing.

mod cluster;
mod container;
mod guest;
pub mod helper;
mod resources;

pub use self::cluster::{Cluster, NODES, Pod, Setup};
pub use self::guest::{GUEST_FAILED, Guest, Process, RAILS};
pub use self::resources::{Qp, Resources};
