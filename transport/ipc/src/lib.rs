//! Internal to Laneway: all that a member and its agent share.
//!
//! They talk over a [`socket`] to set things up, and over a pair of [`ring`]s
//! of [`descriptor`]s to move messages. The messages themselves lie in a
//! [`Region`] of shared memory, one for each peer. [`bulk`] data moves between
//! [`Block`]s. The agent trusts none of it.

mod block;
pub mod bulk;
pub mod descriptor;
mod encoding;
mod fork;
mod geometry;
mod ids;
pub mod memcpy;
mod memory;
pub mod message;
pub mod ring;
pub mod socket;
mod spin;

pub use block::{Block, BlockId, BlockKind, Memory};
pub use fork::ForkGuard;
pub use geometry::{Cell, Cells, Geometry, HEADER_SIZE, PROBE_SIZE, Region, SlotIndex, SlotSizes};
pub use laneway_units::{Near, format_size};
pub use memory::SharedMemory;
pub use spin::Spin;
