//! The backend `LANEWAY` of NIXL, as the plugin `libplugin_LANEWAY.so`.
//!
//! A process is one member for all its NIXL agents. A registered region is an export, a request is one transfer for each
//! pair of regions that it names, and a notification is a tagged message that follows those. NIXL drives no backend, so
//! a thread of the plugin's sees requests to their end and takes in notifications.
//!
//! Besides creating the backend, only what takes memory back from a request in flight or from peers ever blocks.
#![allow(non_snake_case, reason = "NIXL finds a plugin by its file's name, which is the crate's")]

mod backend;
mod ffi;
mod metadata;
mod notifications;
mod plan;
mod progress;
mod region;
mod remote;
mod session;
mod status;
mod transfer;
mod version;
