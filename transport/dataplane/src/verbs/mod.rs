//! The `Verbs` provider: each wire is a reliable-connected queue pair (QP).
//!
//! The control half may block. [`Devices`] opens devices and hears their events,
//! a member's [`Domain`] makes an [`Opened`] QP, and connecting that gives a
//! [`Wire`]. The data half, `Wires`, never blocks and belongs to one worker:
//! it has errands register blocks and allocate memory windows.
//! No type of `rdma-sys` leaves this module.
#![allow(unsafe_code)]

mod attributes;
mod backlog;
mod cache;
mod chain;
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
mod queue;
mod stores;
#[cfg(test)]
mod tests;
mod wire;
mod wires;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use attributes::Attributes;
pub use devices::Devices;
pub use domain::{Domain, Opened};
pub use events::Event;
pub use wire::Wire;
pub(crate) use wires::Wires;

/// Ignores poison: all that these locks guard is valid between any two statements.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
