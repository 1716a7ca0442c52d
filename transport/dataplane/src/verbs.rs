//! The `Verbs` provider: each connection is a reliable-connected queue pair (QP).
//!
//! The control half may block. [`Devices`] opens devices and hears their events,
//! a member's [`MemberDevices`] makes an [`UnconnectedQp`] QP, and connecting that gives a
//! [`Connection`]. The data half, `VerbsProvider`, never blocks and belongs to one worker:
//! it has errands register blocks and allocate memory windows.
//! No type of `rdma-sys` leaves this module.
#![allow(unsafe_code)]

mod attributes;
mod backlog;
mod cache;
mod chain;
mod connection;
mod context;
mod depths;
mod devices;
mod domain;
mod errands;
mod events;
mod faults;
mod keys;
mod memory;
mod objects;
mod pieces;
mod policy;
mod pool;
mod provider;
mod queue;
mod stores;
#[cfg(test)]
mod tests;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use attributes::Attributes;
pub use connection::Connection;
pub use devices::Devices;
pub use domain::{MemberDevices, UnconnectedQp};
pub use events::Event;
pub(crate) use provider::VerbsProvider;

/// Ignores poison: all that these locks guard is valid between any two statements.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
