//! Calls between the pods of a Kubernetes job, over RDMA lanes that repair themselves.
//!
//! A process [`join`]s a transport through its node's agent, finds its peers by
//! role and rank, and calls them or serves their calls. A call that succeeds ran
//! exactly once, whatever broke on the way, and every operation ends by its deadline.
//! Bulk data goes by one-sided [`Member::read`] and [`Member::write`] of an [`Export`].
//!
//! Everything here is thread-safe, and works with any async runtime or none:
//! `.await` an operation, or block on it with `wait()`.
//!
//! ```no_run
//! # fn main() -> Result<(), laneway::Error> {
//! let me = laneway::join("embeddings").wait()?;
//! if me.role() == "ps" {
//!     for request in me.requests() {
//!         let answer = request.body().to_ascii_uppercase();
//!         request.reply(&answer)?;
//!     }
//! } else {
//!     let ps = me.peer("ps", 0).wait()?;
//!     let reply = ps.call(1, b"hello").wait()?;
//!     assert_eq!(&*reply, b"HELLO");
//! }
//! # Ok(()) }
//! ```
#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod binding;
mod blocking;
mod blocks;
mod buffer;
mod clock;
mod completions;
mod device_buffer;
mod driver;
mod error;
mod event;
mod export;
mod host;
mod id;
mod join;
mod locked;
mod member;
mod memory;
mod message;
mod operation;
mod peer;
mod presence;
mod request;
mod shared;
mod stats;
mod subscribers;
mod threads;

pub use buffer::Buffer;
pub use device_buffer::DeviceBuffer;
pub use error::Error;
pub use event::{Event, Events};
pub use export::{Access, Export};
pub use host::{Host, ReadOnly};
pub use id::MemberId;
pub use join::{Join, join};
#[doc(inline)]
pub use laneway_cuda::CudaMemory;
#[doc(inline)]
pub use laneway_protocol::{ErrorKind, memory::MAX_BODY};
pub use member::Member;
pub use memory::{List, Memory, Registered};
pub use message::Message;
pub use operation::Operation;
pub use peer::{Peer, Reply};
pub use request::{Request, Requests};
pub use stats::{Pending, Stats};

/// The hooks of Laneway's own bindings. They may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::binding::{
        Foreign, detach, into_local, is_forked, leave_to_expire, parse_handle, poll_ended, revoke, transfer,
        wait_for_fences, wait_for_last_copy,
    };
    pub use crate::blocking::{NOBODY, block_for, is_nobody};
    pub use crate::join::gpu_address;
    pub use crate::threads::spawn;
}
