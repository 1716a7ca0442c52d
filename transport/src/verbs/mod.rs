//! The `Verbs` provider: each wire is a reliable-connected queue pair (QP).
//!
//! The control half may block. [`Devices`] opens devices and hears their events,
//! a member's [`Domain`] makes an [`Opened`] QP, and connecting that gives a
//! [`Wire`]. The data half, `Wires`, never blocks and belongs to one worker.
//! No type of `rdma-sys` leaves this module.
#![allow(unsafe_code)]

mod attributes;
mod cache;
mod chain;
mod context;
mod devices;
mod domain;
mod events;
mod faults;
mod objects;
mod queue;
#[cfg(test)]
mod tests;
mod window;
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
