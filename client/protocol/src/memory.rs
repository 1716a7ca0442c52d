//! A member's memory: the pool of blocks that its agent registers, and the other places where bytes can lie.
//!
//! Whatever the agent may touch holds an [`Extent`] of its memory until the agent has said that it will not. So the
//! pool never gives out memory that a device can still reach.

mod block;
mod block_table;
mod body;
mod deferred;
mod free_list;
mod local;
mod pool;
mod registration;

pub use block::{BlockSource, PoolBlock};
pub use body::{Body, MAX_BODY, alloc_body, gather, total_len};
pub use deferred::{Deferred, Disposer};
pub use local::{CopiedMemory, LocalMemory, PartList};
pub use pool::{Extent, Pool};
pub(crate) use registration::Registrations;
