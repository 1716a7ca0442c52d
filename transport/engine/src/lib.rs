//! Internal to Laneway: what an agent does for one member, with no I/O and no clock.
//!
//! An [`Engine`] has a lane set for each peer, a lane set has lanes, and a [`provider`] gives each lane its connection.
//! Each layer below owns its state and uses only those after it:
//!
//! 1. `engine` routes commands, descriptors, completions and timers to the lane sets and the exports.
//! 2. `lane_set` carries the member's slots to one peer, and fails over between lanes.
//! 3. `exports` grants and revokes keys to this member's memory. `transfers` reads and writes a peer's memory.
//!    `agreement` decides when a lane set may be Up again after a fence, and `slots` whose turn it is on each slot.
//! 4. `lane` is one lane's handshake, `liveness` is what it has heard, and `heartbeat` judges that beside its siblings.
//! 5. `env` holds the provider, the time, the member's `blocks` and the engine's output.
//! 6. [`provider`] and [`frame`] say what can be asked of a device, and what can be said to the peer's agent.
#![forbid(unsafe_code)]

mod agreement;
mod blocks;
mod command;
mod engine;
mod env;
mod exports;
mod fault;
pub mod frame;
mod heartbeat;
mod histogram;
mod ids;
mod lane;
mod lane_set;
mod lane_sets;
mod liveness;
pub mod provider;
mod slots;
mod stats;
mod transfers;

pub use command::{Command, LaneSetParams, Report};
pub use engine::Engine;
pub use fault::Fault;
pub use histogram::Histogram;
pub use ids::{ConnectionId, Generation, LaneId, MAX_LANES};
pub use liveness::{Timing, idle_ping_interval};
pub use stats::{Stats, Traffic};
