//! The operations in progress, their deadlines, and the one completion queue by which they end.
//!
//! Timing out and being cancelled are one thing: an abort. An operation that has lent the program's memory to the
//! agent or the copy thread does not end then, but when the memory comes back. If that takes too long, it ends as `Unfenced`,
//! without the memory.

mod completion;
mod counters;
mod deadlines;
mod table;

pub use completion::{Completion, LentSlot, Output, TaggedMessage};
pub use counters::{Counters, Verb};
pub use table::{Condition, OpParams};
pub(crate) use table::{Op, OpKind, Ops};
