//! Internal to Laneway: what an agent does for one member, with no I/O and no clock.
//!
//! An [`Engine`] has a lane set for each peer, a lane set has lanes, and a [`provider`] gives each lane its connection.
#![forbid(unsafe_code)]

mod engine;
mod exports;
mod fault;
pub mod frame;
mod histogram;
mod ids;
mod lane;
mod lane_set;
pub mod provider;

pub use engine::{Command, Engine, Report, Stats, Traffic};
pub use fault::Fault;
pub use histogram::Histogram;
pub use ids::{ConnectionId, Generation, LaneId, MAX_LANES};
pub use lane::Timing;
pub use lane_set::LaneSetParams;
