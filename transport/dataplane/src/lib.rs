//! Internal to Laneway: the providers that carry lanes, and the workers that drive them.
//!
//! A [`worker`] runs one engine of `laneway-engine` for each of its members. The providers are `verbs`, [`tcp`] and
//! [`local`].

#[cfg_attr(not(feature = "verbs"), expect(dead_code, reason = "only the verbs provider has work that may block"))]
mod blocking;
pub mod heap;
mod key_table;
pub mod local;
mod poller;
mod providers;
pub mod route;
mod sync;
pub mod tcp;
#[cfg(feature = "verbs")]
pub mod verbs;
pub mod worker;

pub use providers::Connection;
