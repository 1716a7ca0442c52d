//! Internal to Laneway: lanes, their providers and the workers that drive them.
//!
//! A [`worker`] runs one [`engine`] for each of its members. An engine has a link
//! for each peer, a link has lanes, and a [`provider`] gives each lane its wire.

pub mod engine;
mod exports;
mod exposed;
pub mod frame;
pub mod heap;
mod histogram;
mod lane;
mod lane_set;
pub mod local;
mod poller;
pub mod provider;
mod providers;
pub mod route;
pub mod tcp;
#[cfg(feature = "verbs")]
pub mod verbs;
pub mod worker;

pub use histogram::Histogram;
pub use providers::Wire;
