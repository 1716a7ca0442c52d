//! Internal to Laneway: the providers that carry lanes, and the workers that drive them.
//!
//! A [`worker`] runs one engine of `laneway-engine` for each of its members. The providers are `verbs`, [`tcp`] and
//! [`local`].

mod exposed;
pub mod heap;
pub mod local;
mod poller;
mod providers;
pub mod route;
pub mod tcp;
#[cfg(feature = "verbs")]
pub mod verbs;
pub mod worker;

pub use providers::Connection;
