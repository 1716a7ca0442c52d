//! Internal to Laneway: lanes, their providers and the workers that drive them.

pub mod frame;
mod poller;
pub mod provider;
pub mod route;
#[cfg(feature = "verbs")]
pub mod verbs;
