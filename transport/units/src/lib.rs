//! Internal to Laneway: sizes and PCI addresses, as people write them. The kubectl plugin needs these on any system.

#![forbid(unsafe_code)]

mod near;
mod size;

pub use near::Near;
pub use size::format_size;
