//! Internal to Laneway: the node agent.
#![forbid(unsafe_code)]

pub mod csi;
pub mod discover;
pub mod node;
pub mod volume;
