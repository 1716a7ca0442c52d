//! The `Verbs` provider. Each connection is a reliable-connected queue pair (QP).
//!
//! It has three layers, and no type of `rdma-sys` leaves it.
//!
//! - Each object of libibverbs has a thin owner: `context`, `protection_domain`, `completion_queue` (CQ), `queue_pair`,
//!   `memory_registration` (MR), `memory_window` (MW) and `work_request`. An owner holds a reference to what its object
//!   was made from, so the order of teardown cannot be wrong.
//! - The control half may block. [`Devices`] opens devices and hears their events. In `connect`, a member's
//!   [`MemberDevices`] makes an [`UnconnectedQp`], and connecting that gives a [`Connection`].
//! - The data half, `provider`, never blocks and belongs to one worker. Its `mr_cache` and `mw_pool` have blocking
//!   tasks register blocks and allocate memory windows. Each connection keeps the `rkeys` that its peer holds.
#![allow(unsafe_code)]

mod allocation;
mod attributes;
mod backlog;
mod block_mr;
mod completion_queue;
mod connect;
mod connection;
mod context;
mod cq_reservations;
mod device_limits;
mod devices;
mod events;
mod faults;
mod ffi;
mod member_device;
mod memory_registration;
mod memory_window;
mod mr_cache;
mod mr_scopes;
mod mw_pool;
mod policy;
mod probe;
mod protection_domain;
mod provider;
mod queue_pair;
mod rkeys;
mod shared_cq;
mod sq_credits;
#[cfg(test)]
mod tests;
mod watched_cqs;
mod weak_cache;
mod work_request;
mod wr_id;

pub use attributes::Attributes;
pub use connect::{MemberDevices, UnconnectedQp};
pub use connection::Connection;
pub use devices::Devices;
pub use events::Event;
pub use mr_scopes::RegistrationPlan;
pub use probe::probe;
pub(crate) use provider::VerbsProvider;
pub use sq_credits::frame_bytes;
