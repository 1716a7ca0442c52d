//! Laneway's custom resources, and what the operator, the agent and the CLI all compute from them.
//!
//! Internal to Laneway: the CRDs are public, these Rust types are not. Nothing here does I/O.

#![forbid(unsafe_code)]
#![allow(clippy::duplicated_attributes, reason = "printer columns of one type look like duplicates")]

pub mod condition;
mod config;
mod digest;
mod fabric_node;
mod lane_set;
pub mod manifest;
mod member;
mod names;
mod policy;
mod rebuild;
mod resolve;
mod schema;
pub mod select;
mod transport;
mod units;

pub use config::*;
pub use fabric_node::*;
pub use lane_set::*;
pub use member::*;
pub use names::*;
pub use policy::{Limit, Policy};
pub use rebuild::{MAX_REBUILD_REQUESTS, RebuildRequest};
pub use resolve::{Invalid, resolve};
pub use schema::crds;
pub use transport::*;
pub use units::{Epoch, Generation, Quantity, parse_duration, size};
