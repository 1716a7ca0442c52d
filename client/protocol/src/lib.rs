//! Internal to Laneway: all that a member knows and decides. It does no I/O and reads no clock, so the simulator
//! drives the code that ships.
//!
//! Each layer owns its state, and uses only those before it:
//!
//! | Layer | Owns |
//! |---|---|
//! | [`memory`] | The pool of blocks that the agent registers, and which of their bytes are in use |
//! | [`ops`] | The operations in progress, their deadlines, and the completion queue |
//! | [`copy`] | The copies that wait for the copy thread |
//! | [`roster`] | The peers, and the operations that wait for one |
//! | [`rma`] | What the agent has been given: ranges of the pool to serve, and one-sided transfers |
//! | [`exports`] | The program's exports |
//! | [`rpc`] | Calls, and the order of each peer's messages |
//! | [`tagged`] | Matching messages with receives, and pushing back on senders |
//! | `staged` | Serving exports by copying them |
//! | [`transfers`] | The program's reads and writes, piece by piece |
//! | [`pending`] | Telling what operations are waiting for |
//! | [`Endpoint`] | Nothing of its own: it routes each input to its layer, and one layer's output to the next |
#![forbid(unsafe_code)]

pub mod agent;
mod base;
pub mod copy;
mod endpoint;
mod error;
pub mod exports;
mod ids;
mod limits;
mod membership;
pub mod memory;
pub mod ops;
pub mod pending;
pub mod rma;
pub mod roster;
pub mod rpc;
mod seq_queue;
mod staged;
pub mod tagged;
pub mod testing;
mod time;
pub mod transfers;

pub use endpoint::Endpoint;
pub use error::{Error, ErrorKind};
pub use ids::{CallId, OpId, PeerKey, PeerQuery, PeerRef, PieceId};
pub use limits::Limits;
pub use membership::Membership;
pub use time::{Micros, NEVER, micros};
