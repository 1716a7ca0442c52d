//! Laneway's custom resources, and what the operator, the agent and the CLI all compute from them.
//!
//! Internal to Laneway: the CRDs are public, these Rust types are not. Nothing here does I/O.

#![forbid(unsafe_code)]
#![allow(clippy::duplicated_attributes, reason = "printer columns of one type look like duplicates")]

pub mod admission;
pub mod backoff;
pub mod condition;
mod config;
mod digest;
mod display;
mod fabric;
mod fabric_node;
mod group;
mod hash;
mod invalid;
mod lane_set;
mod lane_summary;
mod limit;
pub mod manifest;
mod member;
pub mod metadata;
mod names;
pub mod pairing;
mod policy;
pub mod provider;
mod rebuild_request;
mod resolve;
mod role;
mod schema;
pub mod select;
mod transport;
mod units;

pub use config::*;
pub use fabric::*;
pub use fabric_node::*;
pub use group::{Group, group_of};
pub use hash::sha256_hex;
pub use invalid::Invalid;
pub use lane_set::*;
pub use lane_summary::*;
pub use limit::Limit;
pub use member::*;
pub use names::*;
pub use policy::Policy;
pub use rebuild_request::{MAX_REBUILD_REQUESTS, RebuildRequest, next_requested};
pub use resolve::{TransportExt, resolve};
pub use role::*;
pub use schema::crds;
pub use transport::*;
pub use units::{Epoch, Generation, Quantity, parse_duration};
