//! Calls between the pods of a Kubernetes job, over RDMA lanes that repair themselves.
//!
//! A process [`join`]s a transport through its node's agent, finds its peers by
//! role and rank, and calls them or serves their calls. A call that succeeds ran
//! exactly once, whatever broke on the way, and every operation ends by its deadline.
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

// Public only so that Laneway's simulator can drive it. It may change in any release.
#[doc(hidden)]
pub mod calls;
mod driver;
mod error;
mod event;
mod join;
mod member;
mod operation;
mod peer;
mod request;
mod shared;
mod state;

pub use error::{Error, ErrorKind};
pub use event::{Event, Events};
pub use join::{Join, join};
pub use member::{Member, MemberId};
pub use operation::Operation;
pub use peer::{Peer, Reply};
pub use request::{Request, Requests};
