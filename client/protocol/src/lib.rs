//! Internal to Laneway: all that a member knows and decides. It does no I/O and reads no clock, so the simulator
//! drives the code that ships.
//!
//! Each layer owns its state, and uses only those before it:
//!
//! | Layer | Owns |
//! |---|---|
//! | [`memory`] | The pool of blocks that the agent registers, and which of their bytes are in use |
//! | [`ops`] | The operations in progress, their deadlines, and the completion queue |
//! | [`roster`] | The peers, and the operations that wait for one |
//! | [`rma`] | Exports, and one-sided reads and writes |
//! | [`rpc`] | Calls, and the order of each peer's messages |
//! | [`tagged`] | Matching messages with receives, and pushing back on senders |
//! | [`Endpoint`] | Nothing of its own: it routes each input to its layer, and one layer's output to the next |
#![forbid(unsafe_code)]

pub mod agent;
mod base;
mod endpoint;
mod error;
mod ids;
mod membership;
pub mod memory;
pub mod ops;
pub mod rma;
pub mod roster;
pub mod rpc;
mod seq_queue;
pub mod tagged;
pub mod testing;
mod time;

pub use endpoint::Endpoint;
pub use error::{Error, ErrorKind};
pub use ids::{CallId, OpId, PeerKey, PeerQuery, PeerRef};
pub use membership::Membership;
pub use time::{Micros, NEVER, micros};
